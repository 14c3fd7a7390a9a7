"""The head's end of a link, with a real link at the other, on a wire whose speed the test sets."""

from collections import deque

import pytest

from clusterctl.head.dispatch import Handler, RequestDispatcher
from clusterctl.head.sessions import Sessions
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import ClientHello, Find
from clusterctl.protocol.codec import Vocabulary
from clusterctl.protocol.stored import Error
from clusterctl.transport.coroutines import Coroutines
from clusterctl.transport.link import Ask, Link

STEP = 0.05


class Wire:
    """A client that asks a head, which answers with `answer`, at 1 Mbit/s each way."""

    def __init__(self, answer):
        self.now, self.log, self.connections = 0.0, [], 0
        self._up, self._down = deque(), deque()
        self._sessions = Sessions(self._on_messages, None, None)
        handlers = {Find: Handler(answer)}
        self._requests = RequestDispatcher(self._sessions, Coroutines(), handlers, lambda *_: (), self.log.append)
        self._link = Link(self._connect, lambda: ClientHello(0), 0.5, Vocabulary(Ok, Error))

    def ask(self, text):
        answers = []
        self._link.ask(Find(text), answers.append)
        while not answers:
            assert self.now < 100
            self._link.flush(self.now)
            for frame in self._arrived(self._up):
                session = self._sessions.by_identity.get(1) or self._sessions.accept(1, self, None)
                self._sessions.receive(session, frame)
            self._requests.send_answers(recorded=True)
            self._sessions.flush(recorded=True)
            for frame in self._arrived(self._down):
                self._link.receive(frame)
            self.now += STEP
        return answers[0]

    def reply(self, frame):
        self._send(self._down, frame)

    def _connect(self):
        self.connections += 1
        return lambda frame: self._send(self._up, frame)

    def _send(self, way, frame):
        way.append((max(self.now, way[-1][0] if way else 0) + len(frame) * 8 / 1e6, frame))

    def _arrived(self, way):
        while way and way[0][0] <= self.now:
            yield way.popleft()[1]

    def _on_messages(self, session, messages):
        for message in messages:
            self._requests.on_ask(session, message) if type(message) is Ask else self._sessions.name(session, 0)


@pytest.mark.parametrize(("asked", "answered"), [(2_000_000, 0), (0, 2_000_000)])
def test_a_long_message_crosses_a_slow_link_once_and_at_its_speed(asked, answered):
    wire = Wire(lambda _: Ok("x" * answered))
    assert len(wire.ask("x" * asked).text) == answered
    assert wire.connections == 1 and 16 < wire.now < 17


def test_a_fault_in_one_answer_costs_only_that_answer():
    wire = Wire(lambda find: Ok(str(1 / int(find.text))))
    assert "ZeroDivisionError" in wire.ask("0").message
    assert (wire.ask("2"), wire.connections, "Traceback" in wire.log[0]) == (Ok("0.5"), 1, True)

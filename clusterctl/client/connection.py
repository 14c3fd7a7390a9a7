"""A client's connection to the head, kept up by a thread of its own.

Asking for a cluster's status, again and again, while heads come and go.
"""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

from clusterctl.base.limits import RECONNECT_SECONDS
from clusterctl.base.processes import Process
from clusterctl.client.echo import OutputEcho
from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.folders import ClusterFolder, head_address, owns_sockets
from clusterctl.protocol.client import ClientHello, GetStatus, Settled, Status
from clusterctl.protocol.codec import Message
from clusterctl.protocol.model import Error
from clusterctl.protocol.node import Printed
from clusterctl.transport import sockets
from clusterctl.transport.link import Uplink
from clusterctl.transport.loop import EventLoop, Socket

T = TypeVar("T")
PING_SECONDS = 0.5


class ConnectionListener(Protocol):
    """A Python client's job. All of this is called on the connection's thread."""

    def before_blocking(self) -> None:
        """Unlike the rest, this is called on a thread that is about to wait for the connection's."""

    def greet(self) -> ClientHello: ...
    def on_settled(self, settled: Settled) -> None: ...
    def on_turn(self, uplink: Uplink) -> None: ...
    def on_answer(self) -> None: ...
    def on_lost(self, error: ClusterUnavailable) -> None: ...


class Connection:
    def __init__(self, folder: ClusterFolder, patient: bool = False, tenant: ConnectionListener | None = None) -> None:
        """If `patient`, a head that has crashed is waited for from the start, as it would be later."""
        if not folder.head() and not (patient and folder.config().members):
            raise folder.absence()
        self.folder = folder
        self.lost: ClusterUnavailable | None = None
        self._tenant = tenant
        self._reactor = EventLoop()
        self.wake = self._reactor.wake
        greet = tenant.greet if tenant else lambda: ClientHello(0)
        self._uplink = Uplink(self._reactor, self._dial, greet, PING_SECONDS)
        if tenant:
            self._uplink.expect({Settled: tenant.on_settled, Printed: OutputEcho().show})
        self._askers: dict[object, Callable[[Any], object]] = {}
        self._lock = threading.RLock()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="clusterctl connection", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ask(self, question: Message, kind: type[T], timeout: float | None = None) -> T:
        """Raises the head's refusal as an exception, and `TimeoutError` if no answer comes in time."""
        answer = self.answer(question, timeout)
        if isinstance(answer, Error):
            from clusterctl.client.failures import exception_for

            raise exception_for(answer)
        assert isinstance(answer, kind)
        return answer

    def answer(self, question: Message, timeout: float | None = None) -> Message:
        """Like `ask`, but a refusal is returned as its `Error`."""
        answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        if self._tenant:
            self._tenant.before_blocking()
        self.request(question, answers.put)
        try:
            return answers.get(timeout=None if timeout is None else max(0, timeout))
        except queue.Empty:
            raise TimeoutError from None

    def request(self, question: Message, then: Callable[[Any], object]) -> None:
        """Ask without waiting. `then` must not block."""
        ticket = object()

        def send() -> None:
            if self._tenant:  # The question may be about calls that it has yet to send.
                self._tenant.on_turn(self._uplink)
            self._uplink.ask(question, receive)

        def receive(answer: Message) -> None:
            if self._tenant:
                self._tenant.on_answer()
            self._askers.pop(ticket)(answer)

        with self._lock:
            if self.lost:
                then(Error("unavailable", "ClusterUnavailable", str(self.lost), "client"))
            else:
                self._askers[ticket] = then
                self._reactor.soon(send)

    def close(self) -> None:
        self._closing = True
        self.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _dial(self, identity: bytes) -> Socket:
        config = self.folder.config()
        return sockets.dial(
            self._reactor, head_address(config) if owns_sockets(config) else "ipc:///dev/null/", identity
        )

    def _run(self) -> None:
        lost = ClusterUnavailable("the connection to the cluster has been closed")
        try:
            self._serve()
        except ClusterUnavailable as error:
            lost = error
        finally:
            with self._lock:
                self.lost = lost
            if self._tenant:
                self._tenant.on_lost(lost)
            for then in self._askers.values():
                then(Error("unavailable", "ClusterUnavailable", str(lost), "client"))
            self._reactor.close()

    def _serve(self) -> None:
        uplink, tenant = self._uplink, self._tenant
        silence, before = 0.0, time.monotonic()
        while not self._closing:
            if tenant:
                tenant.on_turn(uplink)
            uplink.flush(now := time.monotonic())
            # Time in which this process was itself stopped does not count against the head.
            silence = 0.0 if uplink.heard == now else silence + min(now - before, 2 * PING_SECONDS)
            before = now
            if silence > 1.5 * PING_SECONDS:
                self._check(silence)
            self._reactor.turn(PING_SECONDS)

    def _check(self, silence: float) -> None:
        name = self.folder.name
        if self._uplink.refusal:
            raise ClusterUnavailable(f"the head of cluster {name} is of another release: {self._uplink.refusal}")
        if not self.folder.head():
            config = self.folder.config()
            if config.owner or not config.members or silence > RECONNECT_SECONDS:
                raise self.folder.absence()
        elif silence > RECONNECT_SECONDS:
            raise ClusterUnavailable(f"the head of cluster {name} has not answered for {RECONNECT_SECONDS:.0f} s")


class StatusPoller:
    def __init__(self, folder: ClusterFolder) -> None:
        self._folder = folder
        self._head: Process | None = None
        self._connection: Connection | None = None
        self._answers: queue.SimpleQueue[Status | Error] = queue.SimpleQueue()
        self._asked: float | None = None  # When, if the question is still open. A hung head is not asked twice.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up()

    def look(self, seconds: float) -> Status:
        """Raises `ClusterUnavailable` if there is no head, or no answer within that time."""
        if (head := self._folder.head()) != self._head:
            self._hang_up()
        self._head = head
        self._connection = self._connection or Connection(self._folder)
        if self._asked is None:
            self._asked = time.monotonic()
            self._connection.request(GetStatus(), self._answers.put)
        try:
            answer = self._answers.get(timeout=seconds)
        except queue.Empty:
            problem = (
                f"the head of cluster {self._folder.name} has not answered for {time.monotonic() - self._asked:.0f} s"
            )
            raise ClusterUnavailable(f"{problem}\nIts log is {self._folder.head_log}.") from None
        self._asked = None
        if isinstance(answer, Error):
            self._hang_up()
            raise ClusterUnavailable(answer.message)
        return answer

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._answers, self._asked = None, queue.SimpleQueue(), None

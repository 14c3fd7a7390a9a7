"""A link delivers in order, or else starts again and repeats what the head has not confirmed."""

import random

import pytest
import zmq

from clusterctl.base.limits import CHUNK_BYTES
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.codec import Malformed, Vocabulary, encode
from clusterctl.protocol.node import Forget, Logged, Ping, Stored
from clusterctl.transport import sockets
from clusterctl.transport.link import (
    PING,
    REDIAL_SECONDS,
    Answer,
    Ask,
    FrameSequence,
    Link,
    Uplink,
    WrongVersion,
)
from clusterctl.transport.loop import EventLoop

PING_SECONDS = 0.5
GREETING, KEPT, LOOSE = Ping(), Logged("kept"), Stored("loose")
UPWARD = Vocabulary(Ping, Logged, Stored, Ask)


class Pair:
    """This is a link and a head's end for it, with the frames that are on their way between them."""

    def __init__(self):
        self.now = 100.0
        self.up, self.down = [], []
        self.connections = []  # Each is the list of the messages that the head has received on it.
        self.orders = []
        self.recording = True
        self.head = None
        self.link = Link(self._connect, lambda: GREETING, PING_SECONDS, Vocabulary(Ok))
        self.link.expect({Forget: self.orders.append})
        self.turn()

    def _connect(self):
        self.up, self.down, self.head = [], [], None
        self.connections.append([])
        return self.up.append

    def reply(self, *messages):
        if self.recording:
            self.head.confirmed = self.head.received
        self.down += self.head.frames(encode(messages))

    def flush(self, seconds=0.0):
        self.now += seconds
        self.link.flush(self.now)

    def deliver(self):
        while self.up:
            frame = self.up.pop(0)
            self.head = self.head or FrameSequence()
            try:
                kind, _, body = self.head.accept(frame)
            except Malformed:
                self.down.append(self.head.reset_frame())
                continue
            self.connections[-1] += UPWARD.decode(body) if body else ()
            if kind == PING:
                self.reply()
        while self.down:
            self.link.receive(self.down.pop(0))

    def turn(self, seconds=0.0, count=1):
        for _ in range(count):
            self.flush(seconds)
            self.deliver()


@pytest.fixture
def pair():
    return Pair()


def test_a_lost_frame_starts_a_connection_that_repeats_what_was_kept_and_asked(pair):
    answers = []
    pair.link.keep(KEPT)
    pair.link.send(LOOSE)
    pair.link.ask(Ping(), answers.append)
    pair.flush()
    pair.up.clear()
    pair.turn(PING_SECONDS, count=3)
    assert pair.connections == [[GREETING], [GREETING, KEPT, Ask(0, encode([Ping()]))]]
    pair.reply(Answer(0, encode([Ok("once")])), Answer(0, encode([Ok("twice")])))
    pair.deliver()
    assert answers == [Ok("once")]


def test_nothing_after_a_lost_frame_of_the_head_is_acted_on(pair):
    for spec in 1, 2, 3:
        pair.reply(Forget(spec))
    del pair.down[1]
    pair.deliver()
    assert pair.orders == [Forget(1)]
    assert len(pair.connections) == 2


def test_a_message_is_kept_until_it_is_recorded_and_not_merely_received(pair):
    pair.recording = False
    pair.link.keep(KEPT)
    pair.turn(PING_SECONDS, count=2)
    assert pair.link.kept() == [KEPT]
    assert pair.link.unconfirmed_bytes
    pair.recording = True
    pair.turn(PING_SECONDS)
    assert (pair.link.kept(), pair.link.unconfirmed_bytes) == ([], 0)


@pytest.mark.parametrize("lost", range(3))
def test_a_long_message_that_loses_a_part_arrives_whole_or_not_at_all(pair, lost):
    long = Logged("x" * (2 * CHUNK_BYTES + 1))
    pair.link.keep(long)
    pair.flush()
    del pair.up[lost]
    pair.turn(PING_SECONDS, count=3)
    assert pair.connections == [[GREETING], [GREETING, long]]


def test_a_silent_head_is_dialled_again_and_gets_nothing_before_it_replies(pair):
    pair.flush()
    pair.flush(REDIAL_SECONDS + 0.1)
    pair.link.keep(KEPT)
    pair.flush()
    assert (len(pair.connections), len(pair.up), pair.link.connected) == (2, 1, False)
    pair.turn(count=2)
    assert pair.connections[-1] == [GREETING, KEPT]


@pytest.mark.parametrize("seed", range(10))
def test_kept_messages_arrive_in_order_whichever_frames_are_lost(seed):
    pair, dice = Pair(), random.Random(seed)
    sent = [Logged(str(number)) for number in range(200)]
    for message in sent:
        pair.link.keep(message)
        pair.flush(0.2)
        pair.up[:] = [frame for frame in pair.up if dice.random() > 0.2]
        pair.deliver()
    pair.turn(PING_SECONDS, count=20)
    received = [message for connection in pair.connections for message in connection if message != GREETING]
    assert list(dict.fromkeys(received)) == sent
    assert len(pair.connections) > 1
    assert not pair.link.kept()


def test_a_head_of_another_release_is_noted_and_not_dialled_at_once(pair):
    assert not pair.link.receive(b"\x09" + FrameSequence().reset_frame()[1:])
    assert pair.link.is_refused
    assert len(pair.connections) == 1


def test_the_head_refuses_a_version_that_it_does_not_speak():
    [frame] = FrameSequence().frames(b"")
    with pytest.raises(WrongVersion):
        FrameSequence().accept(b"\x09" + frame[1:])


def test_an_uplink_that_is_reset_greets_from_a_new_socket(tmp_path_factory):
    loop, address = EventLoop(), f"ipc://{tmp_path_factory.mktemp('l')}/s"
    try:
        head = sockets.listen(loop, address, sockets.Keys("", ""))
        head.setsockopt(zmq.RCVTIMEO, 30_000)
        link = Uplink(loop, lambda name: sockets.dial(loop, address, name), Ping, PING_SECONDS, Vocabulary(Ok))
        link.flush(100.0)
        first, greeting = head.recv_multipart()
        head.send_multipart([first, FrameSequence().reset_frame()])
        loop.turn(30)
        second, again = head.recv_multipart()
        assert (again, second != first) == (greeting, True)
    finally:
        loop.close()


@pytest.mark.parametrize(("near", "count"), [(False, 33), (True, 3)])
def test_a_long_body_arrives_whole_in_frames_that_are_larger_on_the_heads_own_machine(near, count):
    body, receiver = bytes(range(256)) * 8193, FrameSequence()
    frames = list(FrameSequence(near=near).frames(body))
    assert [bytes(receiver.accept(frame)[2]) for frame in frames] == [b""] * (count - 1) + [body]

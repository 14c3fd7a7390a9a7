"""A link carries messages between the head and a node or client, in order, or else it visibly ends.

ZeroMQ loses messages when it reconnects, so frames are numbered. A gap, a silence, or a head that does not know the
connection makes the dialling side start a new one. Sending again what was lost would not do, since the head may be a
new one that remembers nothing. So each connection begins with a greeting that states what its side has: a node's
attempts and values, or the outcomes that a client waits for. Then come the *kept* messages that the head has not
confirmed as recorded, and the open questions.

A turn's messages are sent together, cut into frames that are small enough to be a sign of life on a slow link, unless
both ends share a machine.

The heartbeat and bulk transfers can bear losses, so they travel as datagrams instead, which the head relays unopened.
"""

import itertools
import math
import os
import struct
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from clusterctl.base.limits import CHUNK_BYTES, KIB, MESSAGE_BYTES
from clusterctl.protocol.codec import PROTOCOL, Malformed, Message, Vocabulary, encode, pack, unpack
from clusterctl.protocol.node import Ack, BlobMissing, Chunk, Fetch, Free, Ping, Token
from clusterctl.protocol.trees import GivePieces, Pieces
from clusterctl.transport import sockets
from clusterctl.transport.loop import EventLoop, Socket

# A header holds the version, the kind, the frame's number, and how many frames were received and made durable.
HEADER = struct.Struct("!BBQQ")
# A PING is a WHOLE frame that asks for a reply. A PART is continued by the next frame.
WHOLE, PART, PING, RESET, DATAGRAM = range(5)
DATAGRAM_PREFIX = bytes([PROTOCOL, DATAGRAM])
BULK = b"+bulk"  # A node's second socket to the head has the identity of its first, with this suffix.
# A cut cable never shows, and TCP's back-off is slow to recover from one.
REDIAL_SECONDS = 5.0
# Only a whole frame is a sign of life, and one of this size takes half a second at 1 Mbit/s.
FRAME_BYTES = 64 * KIB
# The identity of a peer on the head's own machine begins with this. Each frame costs a turn, so theirs are larger.
NEAR = b"near-"
_IN_DATAGRAMS = Vocabulary(Token, Ack, Ping, Fetch, Chunk, BlobMissing, Free, GivePieces, Pieces)

Data = bytes | memoryview
SendFrame = Callable[[bytes], object]


class Ask(NamedTuple):
    """An encoded question, either way. The dialling side repeats its own on each connection until it is answered."""

    id: int
    question: bytes


class Answer(NamedTuple):
    """The encoded answer to the `Ask` with the same id."""

    id: int
    answer: bytes


class WrongVersion(Malformed):
    """The other end frames its messages as another release does."""


class FrameSequence:
    """A frame sequence numbers what one end of one connection sends, and checks what it receives."""

    def __init__(self, near: bool = False) -> None:
        self.near = near
        self.sent = 0
        self.received = 0
        self.confirmed = 0  # The other end is told that it may forget this many of its frames.
        self._parts: list[Data] = []
        self._part_bytes = 0

    def reset_frame(self) -> bytes:
        """Make the frame that tells the other end to start a new connection."""
        return HEADER.pack(PROTOCOL, RESET, 0, 0)

    def frames(self, body: bytes, kind: int = WHOLE) -> Iterator[bytes]:
        """Cut a body into numbered frames, of which the last has the given kind."""
        size, whole = CHUNK_BYTES if self.near else FRAME_BYTES, memoryview(body)
        for start in range(0, len(body) or 1, size):
            self.sent += 1
            header = HEADER.pack(PROTOCOL, kind if start + size >= len(body) else PART, self.sent, self.confirmed)
            yield header + whole[start : start + size]

    def accept(self, frame: Data) -> tuple[int, int, Data]:
        """Return the frame's kind, what it confirms, and the body that it completes, if any."""
        if frame and frame[0] != PROTOCOL:
            raise WrongVersion
        if len(frame) < HEADER.size:
            raise Malformed("a frame without a header")
        _, kind, number, confirmed = HEADER.unpack_from(frame)
        if kind not in (WHOLE, PART, PING) or number != self.received + 1:
            raise Malformed("frames were lost")
        self.received = number
        body: Data = memoryview(frame)[HEADER.size :]
        if kind == PART:
            self._parts.append(body)
            self._part_bytes += len(body)
            if self._part_bytes > MESSAGE_BYTES:
                raise Malformed("an oversized message")
            return kind, confirmed, b""
        if self._parts:
            body, self._parts, self._part_bytes = b"".join([*self._parts, body]), [], 0
        return kind, confirmed, body


class Link:
    """A link is the dialling side of a series of connections. It does no I/O, and is told the time.

    `connect` replaces the connection, and returns the function that sends a frame on the new one. The frames that
    arrive on that connection go to `receive`.
    """

    def __init__(
        self,
        connect: Callable[[], SendFrame],
        greet: Callable[[], Message],
        ping_seconds: float,
        answers: Vocabulary,
        near: bool = False,
    ) -> None:
        self.connected = False  # The head has replied on this connection.
        self.heard = 0.0  # The time of the last turn in which a frame arrived.
        self.round_trip = math.inf  # No ping has been answered sooner than this.
        self.unconfirmed_bytes = 0
        self.is_refused = False  # The head is of another release.
        self._connect = connect
        self._greet = greet
        self._ping_seconds = ping_seconds
        self._answers = answers
        self._handlers: dict[type, Callable[[Any], object]] = {Answer: self._on_answer}
        self._vocabulary = Vocabulary(Answer)
        self._send_frame: SendFrame | None = None
        self._sequence = FrameSequence(near)
        self._outbox: list[Message] = []
        self._kept: list[Message] = []  # These messages of the outbox must outlast the connection.
        # Each entry has the number of a body's last frame, the body's size, and its kept messages.
        self._unconfirmed: deque[tuple[int, int, list[Message]]] = deque()
        self._questions: dict[int, tuple[Ask, Callable[[Any], object]]] = {}
        self._ids = itertools.count()
        self._heard_this_turn = False
        self._ping = self._confirmed = 0  # The numbers of the last ping's frame, and of the last confirmed one.
        self._pinged = self._dialled = self._now = 0.0

    def expect(self, handlers: Mapping[Any, Any]) -> None:
        """Say what else the head may send, and what to call with each kind."""
        self._handlers.update(handlers)
        self._vocabulary = Vocabulary(*self._handlers)

    def send(self, message: Message) -> None:
        """Send something that the next greeting makes up for, if it is lost."""
        self._outbox.append(message)

    def keep(self, message: Message) -> None:
        """Send something, on this connection and each later one, until the head has recorded it."""
        self._outbox.append(message)
        self._kept.append(message)

    def kept(self) -> list[Message]:
        """Return the kept messages that the head has not yet confirmed, oldest first."""
        return [message for _, _, messages in self._unconfirmed for message in messages] + self._kept

    def ask(self, question: Message, then: Callable[[Any], object]) -> None:
        """Send a question, on this connection and each later one, until `then` has been called with its answer."""
        ask = Ask(next(self._ids), encode([question]))
        self._questions[ask.id] = ask, then
        self.send(ask)

    def redial(self) -> None:
        """Start a new connection with a greeting. What is unconfirmed or unanswered follows once the head replies."""
        self._send_frame = self._connect()
        self._sequence = FrameSequence(self._sequence.near)
        self.connected, self._confirmed = False, 0
        self._dialled = self._now
        self._kept = self.kept()
        self._unconfirmed.clear()
        self.unconfirmed_bytes = 0
        self._outbox = [*self._kept, *(ask for ask, _ in self._questions.values())]
        self._transmit(encode([self._greet()]), PING)

    def flush(self, now: float) -> None:
        """End a turn: send what was queued, and look after the connection."""
        self._now = now
        if 0 < self._ping <= self._confirmed:
            self.round_trip = min(self.round_trip, now - self._pinged)
        if self._heard_this_turn or not self.heard:
            self._heard_this_turn, self.heard = False, now
        if not self._send_frame or now - max(self.heard, self._dialled) > REDIAL_SECONDS:
            self.redial()
        ping_is_due = now - self._pinged >= self._ping_seconds
        if self.connected and self._outbox:
            body = encode(self._outbox)
            # The head confirms only when it replies, so a reply is asked for as soon as much is at stake.
            much = max(len(body), self.unconfirmed_bytes) > CHUNK_BYTES
            self._transmit(body, PING if ping_is_due or much else WHOLE)
            if self._kept:
                self._unconfirmed.append((self._sequence.sent, len(body), self._kept))
                self.unconfirmed_bytes += len(body)
            self._outbox, self._kept = [], []
        elif ping_is_due:
            self._transmit(b"", PING)

    def receive(self, frame: Data) -> bool:
        """Hand a frame's messages to their handlers. Return whether the connection's later frames are wanted."""
        try:
            _, confirmed, body = self._sequence.accept(frame)
            messages = self._vocabulary.decode(body) if body else ()
        except WrongVersion:
            self.is_refused = True
            return False
        except Malformed:
            self.redial()
            return False
        self.connected = self._heard_this_turn = True
        self._confirmed = confirmed
        while self._unconfirmed and self._unconfirmed[0][0] <= confirmed:
            self.unconfirmed_bytes -= self._unconfirmed.popleft()[1]
        handlers = self._handlers
        for message in messages:
            handlers[type(message)](message)
        return True

    def _transmit(self, body: bytes, kind: int) -> None:
        assert self._send_frame is not None
        for frame in self._sequence.frames(body, kind):
            self._send_frame(frame)
        if kind == PING:
            self._ping, self._pinged = self._sequence.sent, self._now

    def _on_answer(self, answer: Answer) -> None:
        if answer.id in self._questions:
            _, then = self._questions.pop(answer.id)
            then(self._answers.decode_one(answer.answer))


class Uplink(Link):
    """An uplink is a link whose connections are ZeroMQ sockets, which `dial` makes for a given identity."""

    def __init__(
        self,
        loop: EventLoop,
        dial: Callable[[bytes], Socket],
        greet: Callable[[], Message],
        ping_seconds: float,
        answers: Vocabulary,
        near: bool = False,
    ) -> None:
        super().__init__(self._replace_socket, greet, ping_seconds, answers, near)
        self._loop = loop
        self._dial = dial
        self._socket: Socket | None = None

    def _replace_socket(self) -> SendFrame:
        if self._socket:
            self._loop.ignore(self._socket)
            self._socket.close()
        self._socket = socket = self._dial((NEAR if self._sequence.near else b"") + os.urandom(8).hex().encode())
        self._loop.watch(socket, lambda: self._read(socket))
        return lambda frame: sockets.send(socket, frame)

    def _read(self, socket: Socket) -> None:
        for frames in sockets.drain(socket):
            if not self.receive(frames[0].buffer):
                return


class Datagram(NamedTuple):
    """A datagram is one message from one member to another, which may be lost. Any bulk data follows it."""

    to: str
    sender: str
    content: bytes

    def open(self) -> Message:
        """Decode the message."""
        return _IN_DATAGRAMS.decode_one(self.content)


def wrap(to: str, sender: str, message: Message, data: Data = b"") -> list[Data]:
    """Make the two frames of a datagram."""
    return [DATAGRAM_PREFIX + pack(Datagram(to, sender, encode([message]))), data]


def unwrap(frames: Sequence[Any]) -> tuple[Datagram, Data]:
    """Return the datagram that `wrap` put in these frames, which may be any buffers, and its data, uncopied."""
    if len(frames) != 2 or not bytes(frames[0]).startswith(DATAGRAM_PREFIX):
        raise Malformed("not a datagram")
    return unpack(bytes(frames[0])[len(DATAGRAM_PREFIX) :], Datagram), memoryview(frames[1])

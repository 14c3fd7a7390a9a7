"""Connections to the head, in which messages arrive in order or the connection visibly ends.

ZeroMQ loses messages when it reconnects, so frames are numbered. A gap, or a head that does not know the connection,
makes the dialling side start a new one, which begins with a greeting that states what it has. A turn's messages are
sent together, cut into frames of at most `CHUNK_BYTES`.

Messages between members that may be lost: the ring's, and bulk transfers. The head relays them unopened.
"""

import itertools
import os
import struct
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import zmq

from clusterctl.base.limits import CHUNK_BYTES, MESSAGE_BYTES
from clusterctl.protocol.client import ANSWERS
from clusterctl.protocol.codec import Malformed, Message, Vocabulary, encode, pack, unpack
from clusterctl.protocol.node import Ack, BlobMissing, Chunk, Fetch, Free, Ping, Token
from clusterctl.transport import sockets
from clusterctl.transport.loop import EventLoop, Socket

VERSION = 1  # Nodes speak this version, so that a head can adopt those of an earlier release.
CLIENT_VERSION = 2
HEADER = struct.Struct("!BBQQ")  # Version, kind, this frame's number, and frames received and made durable.
WHOLE, PART, PING, RESET, POST = range(5)
# A cut cable never shows, and TCP's back-off is slow to recover from one.
REDIAL_SECONDS = 5.0
_ANSWERS = Vocabulary(*ANSWERS)


class Ask(NamedTuple):
    id: int
    question: bytes


class Answer(NamedTuple):
    id: int
    answer: bytes


class WrongVersion(Malformed):
    pass


class FrameSequence:
    """One end of one connection."""

    def __init__(self, version: int = VERSION) -> None:
        self.version = version
        self.sent = 0
        self.received = 0
        self.confirmed = 0  # How many of the received frames we tell the other end to forget.
        self._parts: list[bytes] = []

    @classmethod
    def answering(cls, frame: bytes) -> "FrameSequence":
        """Make the head's end of a connection, in the version of the peer's first frame if the head speaks it."""
        return cls(CLIENT_VERSION if frame and frame[0] == CLIENT_VERSION else VERSION)

    def reset_frame(self) -> bytes:
        """Make the frame that tells the other end to start a new connection."""
        return HEADER.pack(self.version, RESET, 0, 0)

    def frames(self, body: bytes, kind: int = WHOLE) -> Iterator[bytes]:
        for start in range(0, len(body) or 1, CHUNK_BYTES):
            self.sent += 1
            last = start + CHUNK_BYTES >= len(body)
            header = HEADER.pack(self.version, kind if last else PART, self.sent, self.confirmed)
            yield header + body[start : start + CHUNK_BYTES]

    def accept(self, frame: bytes) -> tuple[int, int, bytes]:
        """The frame's kind, what it confirms, and the body that it completes, if any."""
        if frame and frame[0] != self.version:
            raise WrongVersion(f"it speaks protocol {frame[0]}, and this release speaks {self.version}")
        if len(frame) < HEADER.size:
            raise Malformed("a frame without a header")
        _, kind, number, confirmed = HEADER.unpack_from(frame)
        if kind not in (WHOLE, PART, PING) or number != self.received + 1:
            raise Malformed("frames were lost")
        self.received = number
        body = frame[HEADER.size :]
        if kind == PART:
            self._parts.append(body)
            if len(self._parts) * CHUNK_BYTES > MESSAGE_BYTES:
                raise Malformed("an oversized message")
            return kind, confirmed, b""
        if self._parts:
            body, self._parts = b"".join([*self._parts, body]), []
        return kind, confirmed, body


class Uplink:
    """The dialling side, in a node or a client."""

    def __init__(
        self,
        reactor: EventLoop,
        dial: Callable[[bytes], Socket],
        greet: Callable[[], Message],
        ping_seconds: float,
        answers: Vocabulary = _ANSWERS,
        version: int = VERSION,
    ) -> None:
        self._answers = answers
        self._version = version
        self._reactor = reactor
        self._dial = dial
        self._greet = greet
        self._handlers: dict[type, Callable[[Any], object]] = {Answer: self._on_answer}
        self._vocabulary = Vocabulary(Answer)
        self._ping_seconds = ping_seconds
        self._socket: Socket | None = None
        self._stream = FrameSequence(self._version)
        self._outbox: list[Message] = []
        self._kept: list[Message] = []  # Those of the outbox that must outlast this connection.
        self._unconfirmed: deque[tuple[int, int, list[Message]]] = deque()  # Last frame, bytes, messages.
        self._questions: dict[int, tuple[Ask, Callable[[Any], object]]] = {}
        self._ids = itertools.count()
        self._stirred = False
        self._pinged = self._dialled = self._now = 0.0
        self.unconfirmed_bytes = 0
        self.connected = False
        self.heard = 0.0
        self.refusal = ""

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
        return [message for _, _, messages in self._unconfirmed for message in messages] + self._kept

    def ask(self, question: Message, then: Callable[[Any], object]) -> None:
        ask = Ask(next(self._ids), encode([question]))
        self._questions[ask.id] = ask, then
        self.send(ask)

    def redial(self) -> None:
        if self._socket:
            self._reactor.ignore(self._socket)
            self._socket.close()
        self._socket = self._dial(os.urandom(8).hex().encode())
        self._reactor.watch(self._socket, self._receive)
        self._stream = FrameSequence(self._version)
        self.connected = False
        self._dialled = self._now
        self._kept = self.kept()
        self._unconfirmed.clear()
        self.unconfirmed_bytes = 0
        self._outbox = [*self._kept, *(ask for ask, _ in self._questions.values())]
        self._transmit(encode([self._greet()]), PING)

    def flush(self, now: float) -> None:
        """End a turn: send what was queued, and look after the connection."""
        self._now = now
        if self._stirred or not self.heard:
            self._stirred, self.heard = False, now
        if not self._socket or now - max(self.heard, self._dialled) > REDIAL_SECONDS:
            self.redial()
        kind = PING if now - self._pinged >= self._ping_seconds or self.unconfirmed_bytes > CHUNK_BYTES else WHOLE
        if self.connected and self._outbox:
            body = encode(self._outbox)
            self._transmit(body, PING if len(body) > CHUNK_BYTES else kind)
            if self._kept:
                self._unconfirmed.append((self._stream.sent, len(body), self._kept))
                self.unconfirmed_bytes += len(body)
            self._outbox, self._kept = [], []
        elif now - self._pinged >= self._ping_seconds:
            self._transmit(b"", PING)

    def _transmit(self, body: bytes, kind: int) -> None:
        assert self._socket is not None
        if kind == PING:  # It asks for a reply.
            self._pinged = self._now
        for frame in self._stream.frames(body, kind):
            sockets.send(self._socket, frame)

    def _receive(self) -> None:
        assert self._socket is not None
        for frames in sockets.drain(self._socket):
            try:
                _, confirmed, body = self._stream.accept(frames[0].bytes)
                messages = self._vocabulary.decode(body) if body else ()
            except WrongVersion as error:
                self.refusal = str(error)
                return
            except Malformed:
                self.redial()
                return
            self.connected = self._stirred = True
            while self._unconfirmed and self._unconfirmed[0][0] <= confirmed:
                self.unconfirmed_bytes -= self._unconfirmed.popleft()[1]
            handlers = self._handlers
            for message in messages:
                handlers[type(message)](message)

    def _on_answer(self, message: Answer) -> None:
        if asked := self._questions.pop(message.id, None):
            asked[1](self._answers.decode(message.answer)[0])


PREFIX = bytes([VERSION, POST])
BULK = b"+bulk"  # A node's second socket to the head has the identity of its first, and this.
_CONTENTS = Vocabulary(Token, Ack, Ping, Fetch, Chunk, BlobMissing, Free)
Data = bytes | memoryview


class Datagram(NamedTuple):
    to: str
    sender: str
    content: bytes

    def open(self) -> Message:
        messages = _CONTENTS.decode(self.content)
        if len(messages) != 1:
            raise Malformed("a post holds one message")
        return messages[0]


def wrap(to: str, sender: str, message: Message, data: Data = b"") -> list[Data]:
    return [PREFIX + pack(Datagram(to, sender, encode([message]))), data]


def unwrap(frames: Sequence[zmq.Frame]) -> tuple[Datagram, Data]:
    if len(frames) != 2 or not frames[0].bytes.startswith(PREFIX):
        raise Malformed("not a post")
    return unpack(frames[0].bytes[len(PREFIX) :], Datagram), frames[1].buffer

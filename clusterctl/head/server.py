"""The head's end of every connection, and the relay for members that cannot reach each other."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import zmq

from clusterctl.protocol.client import CLIENT_PREFIX, ClientHello, Release, Submit
from clusterctl.protocol.codec import Malformed, Message, Vocabulary, encode
from clusterctl.protocol.model import HEAD, Spec
from clusterctl.protocol.node import (
    Ack,
    Done,
    Dropped,
    Forget,
    Hello,
    JobEnded,
    Logged,
    Printed,
    ProbeResult,
    Retiring,
    Returned,
    SlotReport,
    Stack,
    Stored,
    Stuck,
    Token,
)
from clusterctl.transport import sockets
from clusterctl.transport.link import (
    BULK,
    CLIENT_VERSION,
    PING,
    Ask,
    Data,
    FrameSequence,
    unwrap,
    wrap,
)
from clusterctl.transport.loop import EventLoop, Socket

# A socket does not say when its peer has gone. One that was merely stopped dials again.
FORGET_SECONDS = 30.0
_GREETINGS = Vocabulary(Hello, ClientHello)
_FROM_CLIENTS = Vocabulary(Ask, Spec, Forget, Submit, Release)
_FROM_NODES = Vocabulary(
    Ask,
    Done,
    Returned,
    Printed,
    Stored,
    Dropped,
    SlotReport,
    Retiring,
    Logged,
    ProbeResult,
    Stack,
    Token,
    Ack,
    Stuck,
    JobEnded,
)


class PeerSession:
    def __init__(self, socket: Socket, identity: bytes, proven: str | None, stream: FrameSequence) -> None:
        self.socket = socket
        self.identity = identity
        self.proven = proven  # Over TCP, the node whose key it has.
        self.stream = stream
        self.vocabulary = _GREETINGS
        self.node = ""
        self.job = 0
        self.leased = False  # Its client has yet to be told that the job is no longer open.
        self.outbox: list[Message] = []
        self.silence = 0.0
        self.open = True


class Server:
    def __init__(
        self,
        reactor: EventLoop,
        on_messages: Callable[[PeerSession, Sequence[Message]], None],
        on_post: Callable[[str, Message, Data], None],
    ) -> None:
        self._reactor = reactor
        self._on_messages = on_messages
        self._on_post = on_post
        self._sessions: dict[bytes, PeerSession] = {}
        self._due: dict[PeerSession, None] = {}
        self.parties: dict[str | int, PeerSession] = {}  # Nodes by name, and Python clients by job.

    def listen(self, address: str, keys: sockets.Keys) -> str:
        socket = sockets.listen(self._reactor, address, keys)
        if not address.startswith("tcp:"):
            self._local = socket
        self._reactor.watch(socket, functools.partial(self._receive, socket, address.startswith("tcp:")))
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def name(self, session: PeerSession, party: str | int) -> None:
        """Say who is on a connection, which ends any earlier one of theirs."""
        if (earlier := self.parties.get(party)) and earlier is not session:
            self.drop(earlier)
        if isinstance(party, str):
            session.node, session.vocabulary = party, _FROM_NODES
        else:
            session.job, session.leased, session.vocabulary = party, bool(party), _FROM_CLIENTS
        if party:
            self.parties[party] = session

    def drop(self, session: PeerSession) -> None:
        """Its next frame will be told to start again."""
        session.open = False
        self._sessions.pop(session.identity, None)
        self._due.pop(session, None)
        if self.parties.get(party := session.node or session.job) is session:
            del self.parties[party]

    def send(self, session: PeerSession | None, message: Message) -> None:
        if session and session.open:
            session.outbox.append(message)
            self._due[session] = None

    def post(self, to: str, message: Message, data: Data = b"") -> None:
        frames = wrap(to, HEAD, message, data)
        if to.startswith(CLIENT_PREFIX):
            sockets.send(self._local, to.encode() + BULK, *frames)
        else:
            self._forward(to, frames)

    def flush(self, recorded: bool) -> None:
        due, self._due = self._due, {}
        for session in due:
            if recorded:
                session.stream.confirmed = session.stream.received
            for frame in session.stream.frames(encode(session.outbox) if session.outbox else b""):
                sockets.send(session.socket, session.identity, frame)
            session.outbox = []

    def age(self, seconds: float) -> None:
        for session in list(self._sessions.values()):
            session.silence += seconds
            if session.silence > FORGET_SECONDS:
                self.drop(session)

    def _receive(self, socket: Socket, encrypted: bool) -> None:
        for first, *frames in sockets.drain(socket):
            identity = first.bytes
            if identity.endswith(BULK):
                with contextlib.suppress(Malformed):
                    if identity.startswith(CLIENT_PREFIX.encode()) and not encrypted:
                        datagram, data = unwrap(frames)
                        self._on_post(datagram.sender, datagram.open(), data)
                    else:
                        self._relay(self._sessions.get(identity.removesuffix(BULK)), frames)
                continue
            session = self._sessions.get(identity)
            if session is None:
                proven = str(frames[0].get("User-Id")) if encrypted else None
                session = PeerSession(socket, identity, proven, FrameSequence.answering(frames[0].bytes))
                self._sessions[identity] = session
            try:
                kind, _, body = session.stream.accept(frames[0].bytes)
                session.silence = 0.0
                if kind == PING:
                    self._due[session] = None
                received = session.vocabulary.decode(body) if body else ()
                if received and type(received[0]) is ClientHello and session.stream.version != CLIENT_VERSION:
                    session.stream.version = CLIENT_VERSION  # The reset then tells it that this is another release.
                    raise Malformed("a client of an earlier release")
                self._on_messages(session, received)
            except Malformed:
                self.drop(session)
                sockets.send(socket, identity, session.stream.reset_frame())

    def _relay(self, session: PeerSession | None, frames: list[zmq.Frame]) -> None:
        post, data = unwrap(frames)
        if session and session.node == post.sender:
            if post.to == HEAD:
                self._on_post(post.sender, post.open(), data)
            else:
                self._forward(post.to, [frame.buffer for frame in frames])

    def _forward(self, to: str, frames: Sequence[Data]) -> None:
        if session := self.parties.get(to):
            sockets.send(session.socket, session.identity + BULK, *frames)

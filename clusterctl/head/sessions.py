"""The head's end of every link, and the relay for nodes that cannot reach each other. There is no I/O here."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from clusterctl.protocol import node as nodes
from clusterctl.protocol.client import CLIENT_PREFIX, ClientHello, Release, Submit
from clusterctl.protocol.codec import Malformed, Message, Vocabulary, encode
from clusterctl.protocol.leases import Made, Relayed, Relinquished
from clusterctl.protocol.stored import HEAD, Spec
from clusterctl.transport.coroutines import Background
from clusterctl.transport.link import WHOLE, Answer, Ask, Data, FrameSequence, unwrap, wrap

# A socket does not say when its peer has gone. One that was merely stopped dials again.
FORGET_SECONDS = 30.0
_GREETINGS = Vocabulary(nodes.Hello, ClientHello)
_FROM_CLIENTS = Vocabulary(Ask, Spec, nodes.Forget, Submit, Release, Made, Relinquished)
_FROM_NODES = Vocabulary(
    Ask,
    Answer,
    *(nodes.Done, nodes.HeldAttempt, nodes.Returned, nodes.Printed, nodes.Stored, nodes.Dropped),
    *(nodes.SlotReport, nodes.Retiring, nodes.Logged, nodes.Activity, Relayed),
    *(nodes.Token, nodes.Ack, nodes.Stuck),
)


class Route(Protocol):
    """A route leads back to the peer that a frame came from."""

    def reply(self, frame: bytes) -> object: ...
    def reply_datagram(self, frames: Sequence[Data]) -> object: ...


class PeerSession:
    """A session is one connection of a node or a client, from its greeting until either side gives it up."""

    def __init__(self, identity: Hashable, route: Route, proven: str | None, sequence: FrameSequence) -> None:
        self.identity = identity
        self.route = route
        self.proven = proven  # A peer that came over TCP has shown the key of this node.
        self.sequence = sequence
        self.vocabulary = _GREETINGS
        self.node = ""
        self.job = 0
        self.seems_open = False  # Its client has yet to be told that the job is no longer open.
        self.echo = False  # Its client shows what its tasks print.
        self.told = 0  # Its client has been told of its job's files up to this generation.
        self.pinned: Sequence[str] = ()  # Its client has offered these trees, and may be about to name them.
        self.answering: dict[Background[None], None] = {}  # The work on its open questions ends with it.
        self.outbox: list[Message] = []
        self.silence = 0.0
        self.open = True


class Sessions:
    """Turns frames into messages, and sends each peer what a turn has for it in one go."""

    def __init__(
        self,
        on_messages: Callable[[PeerSession, Sequence[Message]], None],
        on_datagram: Callable[[str, Message, Data], None],
        send_to_client: Callable[[str, Sequence[Data]], object],
    ) -> None:
        self.by_identity: dict[Hashable, PeerSession] = {}
        self.peers: dict[str | int, PeerSession] = {}  # Nodes are here by name, and clients by job.
        self._on_messages = on_messages
        self._on_datagram = on_datagram
        self._send_to_client = send_to_client
        self._due: dict[PeerSession, None] = {}

    def accept(self, identity: Hashable, route: Route, proven: str | None, near: bool = False) -> PeerSession:
        """Begin a session with a new identity."""
        self.by_identity[identity] = PeerSession(identity, route, proven, FrameSequence(near))
        return self.by_identity[identity]

    def receive(self, session: PeerSession, frame: Data) -> None:
        """Hand on a frame's messages. If anything is wrong with them, tell the peer to start again."""
        sequence = session.sequence
        try:
            kind, _, body = sequence.accept(frame)
            session.silence = 0.0
            if kind != WHOLE:  # On a slow link, a peer's next ping is far behind the parts of a long message.
                self._due[session] = None
            received = session.vocabulary.decode(body) if body else ()
            self._on_messages(session, received)
        except Malformed:
            self.drop(session)
            session.route.reply(sequence.reset_frame())

    def receive_from_node(self, identity: Hashable, frames: Sequence[Any]) -> None:
        """Take in or relay a datagram, if it came from the node that it names as its sender."""
        session = self.by_identity.get(identity)
        with contextlib.suppress(Malformed):
            datagram, data = unwrap(frames)
            if session is None or session.node != datagram.sender:
                return
            if datagram.to == HEAD:
                self._on_datagram(datagram.sender, datagram.open(), data)
            elif receiver := self.peers.get(datagram.to):
                receiver.route.reply_datagram([memoryview(frame) for frame in frames])

    def receive_from_client(self, name: bytes, frames: Sequence[Any]) -> None:
        """Take in a datagram of a transfer, if it came from the client that it names as its sender."""
        with contextlib.suppress(Malformed):
            datagram, data = unwrap(frames)
            if datagram.sender.encode(errors="replace") == name:
                self._on_datagram(datagram.sender, datagram.open(), data)

    def name(self, session: PeerSession, peer: str | int) -> None:
        """Say which node or which job's client is on a connection, which ends any earlier one of theirs."""
        if (earlier := self.peers.get(peer)) and earlier is not session:
            self.drop(earlier)
        if isinstance(peer, str):
            session.node, session.vocabulary = peer, _FROM_NODES
        else:
            session.job, session.seems_open, session.vocabulary = peer, bool(peer), _FROM_CLIENTS
        if peer:
            self.peers[peer] = session

    def drop(self, session: PeerSession) -> None:
        """End a session. Its peer is told to start again when its next frame arrives."""
        session.open = False
        self.by_identity.pop(session.identity, None)
        self._due.pop(session, None)
        if self.peers.get(peer := session.node or session.job) is session:
            del self.peers[peer]
        for answering in list(session.answering):
            answering.cancel()

    def send(self, session: PeerSession | None, message: Message) -> None:
        """Queue a message for the next `flush`. A peer that is not connected makes up for it with its greeting."""
        if session and session.open:
            session.outbox.append(message)
            self._due[session] = None

    def send_datagram(self, to: str, message: Message, data: Data = b"") -> None:
        frames = wrap(to, HEAD, message, data)
        if to.startswith(CLIENT_PREFIX):
            self._send_to_client(to, frames)
        elif session := self.peers.get(to):
            session.route.reply_datagram(frames)

    def flush(self, recorded: bool) -> None:
        """Send what is queued. If the turn is recorded, also tell the peers that they may forget what they sent."""
        due, self._due = self._due, {}
        for session in due:
            if recorded:
                session.sequence.confirmed = session.sequence.received
            for frame in session.sequence.frames(encode(session.outbox) if session.outbox else b""):
                session.route.reply(frame)
            session.outbox = []

    def age(self, seconds: float) -> None:
        """Count that much more silence against each session, and drop those that have had too much."""
        for session in list(self.by_identity.values()):
            session.silence += seconds
            if session.silence > FORGET_SECONDS:
                self.drop(session)

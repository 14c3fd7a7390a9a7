"""The heartbeat is a token that goes from the head through every node and back, gathering a row from each."""

from clusterctl.base.limits import HEARTBEAT_SECONDS
from clusterctl.core.model import Node
from clusterctl.core.rows import HEALTHY
from clusterctl.core.state import State
from clusterctl.protocol.codec import Malformed, Message, pack, unpack
from clusterctl.protocol.model import HEAD
from clusterctl.protocol.node import Ack, Health, Peer, Ping, Stuck, Successor, Token

ACKNOWLEDGE_SECONDS = 0.45
PING_SECONDS = 2.0
_ROUNDS_IN_FLIGHT = 16


class Heartbeat:
    """The head starts each round, relays over broken links, and reads the rows."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.view = 0
        self.order: list[Node] = []
        self.rounds = 0  # Only the rounds that every member was in count.
        self.closed = False
        self.latency_ms = self.first_hop_ms = 0.0
        self._stale = True
        self._next: dict[Node, Node] = {}
        self._told: dict[Node, Peer] = {}
        self._serial = self._returned = 0
        self._started: dict[int, float] = {}
        self._relayed: dict[Node, int] = {}  # Each node could not pass on this round by itself.
        self._probed: dict[Node, tuple[Node, float]] = {}  # Each suspect was reported by this node, then.

    def on_reshaped(self, node: Node) -> None:
        """Note that a node has entered or left the ring."""
        self._stale, self.closed = True, False
        for table in (self._told, self._probed, self._relayed):
            table.pop(node, None)

    def link(self, node: Node) -> str:
        """Say how the node reaches its successor."""
        if node.liveness != HEALTHY:
            return ""
        if self._next.get(node) in self._probed:
            return "broken"
        return "relayed" if self._relayed.get(node, -1) >= self._returned else "direct"

    def advance(self) -> None:
        """Start a round if one is due, or at once if the ring has changed."""
        state = self._state
        if self._stale:
            self._reshape()
        elif 0 <= state.now - self._started[self._serial] < HEARTBEAT_SECONDS:
            return
        self._serial += 1
        self._started[self._serial] = state.now
        self._started.pop(self._serial - _ROUNDS_IN_FLIGHT, None)
        if self.order:
            row = pack(Health(HEAD, state.epoch, hop_ms=self.first_hop_ms))
            state.heartbeats.append((self.order[0].name, Token(self.view, self._serial, len(self.order) + 1, [row])))

    def on_token(self, node: Node, token: Token) -> None:
        self._state.heartbeats.append((node.name, Ack(token.round)))
        if node in self._next and token.view == self.view:
            self._relayed[node] = token.round
        self._forward(node, token)

    def on_stuck(self, node: Node, stuck: Stuck) -> None:
        """Ask the suspect directly, and meanwhile go round it."""
        suspect = self._next.get(node)
        if suspect and suspect.name == stuck.successor:
            self._probed[suspect] = node, self._state.now
            self._state.heartbeats.append((suspect.name, Ping()))
        self._forward(node, stuck.token)

    def on_ack(self, node: Node, ack: Ack) -> None:
        now = self._state.now
        if ack.round in self._started and self.order[:1] == [node]:
            self.first_hop_ms = 1000 * (now - self._started[ack.round])
        elif probe := self._probed.pop(node, None):
            reporter, asked = probe
            if now - asked < ACKNOWLEDGE_SECONDS:
                self._state.notice(reporter.name, f"link only: it cannot reach {node.name}, so the head relays")

    def _reshape(self) -> None:
        self._stale = False
        self.view += 1
        self.order = [node for node in self._state.nodes.values() if node.liveness == HEALTHY]
        self._next = dict(zip(self.order, self.order[1:], strict=False))
        for node in self.order:
            peer = self._next[node].peer if node in self._next else Peer(HEAD)
            if self._told.get(node) != peer:
                self._told[node] = peer
                self._relayed.pop(node, None)
                self._state.heartbeats.append((node.name, Successor(peer)))

    def _forward(self, node: Node, token: Token) -> None:
        if token.view != self.view or self._stale:
            return
        following = self._next.get(node)
        while following in self._probed:
            following = self._next.get(following)
        if following and len(token.rows) < token.size:
            self._state.heartbeats.append((following.name, token))
        elif token.round > self._returned and token.round in self._started:
            self._read(token)

    def _read(self, token: Token) -> None:
        state, present = self._state, set()
        self._returned = token.round
        for row in token.rows:
            try:
                health = unpack(row, Health)
            except Malformed:
                continue
            if (node := state.nodes.get(health.name)) and node.incarnation == health.incarnation:
                node.health = health
                node.loads.append(health.cpu)
                present.add(node)
        if present.issuperset(self.order):
            self.rounds += 1
            self.closed = True
            self.latency_ms = 1000 * (state.now - self._started[token.round])


class HeartbeatMember:
    """A node adds its row and passes the token on, by itself if it can and through the head if not."""

    def __init__(self) -> None:
        self.hop_ms = 0.0
        self._successor = Peer(HEAD)
        self._direct: bool | None = False  # This is None until the link to the successor has been tried.
        self._pinged = 0.0
        self._passed: dict[int, tuple[Token, float]] = {}  # The successor has yet to acknowledge these tokens.
        self._relayed: tuple[int, float] = (0, 0.0)

    def on_successor(self, peer: Peer, reachable: bool, now: float) -> list[tuple[Peer, Message]]:
        self._successor = peer if reachable else Peer(HEAD)
        self._direct = None if reachable else False
        self._passed.clear()
        self._pinged = now
        return [(peer, Ping())] if reachable else []

    def on_token(self, token: Token, row: Health, now: float) -> list[tuple[Peer, Message]]:
        token = token._replace(rows=(*token.rows, pack(row._replace(hop_ms=self.hop_ms))))
        if self._direct is False or len(token.rows) >= token.size:
            self._relayed = token.round, now
            return [(Peer(HEAD), token)]
        self._passed[token.round] = token, now
        return [(self._successor, token)]

    def on_ack(self, sender: str, ack: Ack, now: float) -> None:
        if sender == HEAD:
            if ack.round == self._relayed[0]:
                self.hop_ms = 1000 * (now - self._relayed[1])
        elif sender == self._successor.name:
            self._direct = True
            if passed := self._passed.pop(ack.round, None):
                self.hop_ms = 1000 * (now - passed[1])

    def tick(self, now: float) -> list[tuple[Peer, Message]]:
        outgoing: list[tuple[Peer, Message]] = []
        for round, (token, since) in list(self._passed.items()):
            # New links are all tried from when they were announced, so that their delays do not add up.
            if now - (since if self._direct else self._pinged) > ACKNOWLEDGE_SECONDS:
                del self._passed[round]
                outgoing.append((Peer(HEAD), Stuck(token, self._successor.name) if self._direct else token))
                self._direct = False
        if self._direct is False and self._successor.name != HEAD and now - self._pinged > PING_SECONDS:
            self._pinged = now
            outgoing.append((self._successor, Ping()))
        return outgoing

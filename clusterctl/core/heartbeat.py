"""The heartbeat: a token that goes from the head through every node and back, gathering a row from each.

The ring is the healthy nodes, in order. Whenever it changes it gets a new `view`, and tokens of an older one are
dropped. A node whose successor does not acknowledge the token returns it as `Stuck`. The head then pings the successor
itself and sends the token round it, which tells a broken link from a silent node.

The ring only measures. Whether a node is alive is decided in `membership.py`, from when the head last heard it.
"""

from clusterctl.base.limits import ACKNOWLEDGE_SECONDS, HEARTBEAT_SECONDS
from clusterctl.core.model import Node
from clusterctl.core.rows import HEALTHY
from clusterctl.core.state import State
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.node import Ack, Health, Peer, Ping, Stuck, Successor, Token
from clusterctl.protocol.stored import HEAD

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
        self._relayed: dict[Node, int] = {}  # The last round that each node could not pass on by itself.
        self._probed: dict[Node, tuple[Node, float]] = {}  # For each suspect, who reported it and when.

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

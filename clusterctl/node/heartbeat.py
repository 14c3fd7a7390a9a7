"""A node's part in the heartbeat (`core/heartbeat.py`). It does no I/O: each method says what to send to whom."""

from clusterctl.base.limits import ACKNOWLEDGE_SECONDS
from clusterctl.protocol.codec import Message, pack
from clusterctl.protocol.node import Ack, Health, Peer, Ping, Stuck, Token
from clusterctl.protocol.stored import HEAD

# A successor that cannot be reached directly is tried again this often.
PING_SECONDS = 2.0


class HeartbeatMember:
    """A node adds its row and passes the token on, by itself if it can and through the head if not."""

    def __init__(self) -> None:
        self.hop_ms = 0.0
        self._successor = Peer(HEAD)
        self._direct: bool | None = False  # Whether the link to the successor works, or None if untried.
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

"""The node's place in the ring, connected to its sockets."""

import time
from collections.abc import Callable
from typing import Any

from clusterctl.core.ring import RingMember
from clusterctl.node.peers import Peers
from clusterctl.protocol.codec import Message
from clusterctl.protocol.links import Uplink
from clusterctl.protocol.messages import Health, Knock, Peer, Successor, Token, Took
from clusterctl.protocol.work import HEAD


class Heartbeat:
    def __init__(self, uplink: Uplink, peers: Peers, health: Callable[[], Health]) -> None:
        self._uplink = uplink
        self._peers = peers
        self._health = health
        self._member = RingMember()

    def handlers(self) -> dict[type, Callable[[Any], object]]:
        """For what the head sends."""
        return {
            Successor: self._on_successor,
            Knock: lambda _: self._uplink.send(Took(0)),
            Token: self._on_heads_token,
            Took: lambda took: self.on_took(HEAD, took),
        }

    def on_token(self, token: Token) -> None:
        self._send(self._member.on_token(token, self._health(), time.monotonic()))

    def on_took(self, sender: str, took: Took) -> None:
        self._member.on_took(sender, took, time.monotonic())

    def tick(self, now: float) -> None:
        self._send(self._member.tick(now))

    def _on_heads_token(self, token: Token) -> None:
        self._uplink.send(Took(token.round))
        self.on_token(token)

    def _on_successor(self, successor: Successor) -> None:
        self._send(self._member.on_successor(successor.peer, self._peers.can_dial(successor.peer), time.monotonic()))

    def _send(self, outgoing: list[tuple[Peer, Message]]) -> None:
        for peer, message in outgoing:
            if peer.name == HEAD:
                self._uplink.send(message)
            else:
                self._peers.pass_on(peer, message)

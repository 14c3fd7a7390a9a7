"""A node's datagrams to other nodes: straight to them where that works, and otherwise through the head.

A firewall may drop packets without a word, and a link that worked may stop. So a link that has been quiet is pinged as
it is used, and messages take the head's relay for as long as that ping is overdue.
"""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from clusterctl.launch.folders import NodeConfig
from clusterctl.protocol.codec import Malformed, Message
from clusterctl.protocol.node import Ack, Peer, Ping, Token
from clusterctl.transport import sockets
from clusterctl.transport.link import REDIAL_SECONDS, Data, unwrap, wrap
from clusterctl.transport.loop import EventLoop, Socket
from clusterctl.transport.transfers import Reply

# A link that has been quiet this long is tested with a ping, and one that leaves a ping unanswered is not used.
DOUBT_SECONDS = 1.0
UNUSED_SECONDS = 120.0


class _PeerLink:
    """A socket that was dialled to another node, with the times that show whether it works."""

    def __init__(self, socket: Socket, now: float) -> None:
        self.socket = socket
        self.dialled = self.used = now
        self.heard = 0.0
        self.pinged: float | None = None  # It has owed an answer since this time.


class Peers:
    """Listens for other nodes and dials them. It passes each datagram for this node to `receive`."""

    def __init__(
        self,
        loop: EventLoop,
        config: NodeConfig,
        folder: Path,
        receive: Callable[[Message, Data, str, Reply], object],
    ) -> None:
        self._loop = loop
        self._name = config.name
        self._local = bool(config.head_folder)
        self._keys = sockets.Keys(config.peer_public_key, config.peer_secret_key)
        self._receive = receive
        self._links: dict[tuple[Peer, bool], _PeerLink] = {}  # The ring has links of its own, free of bulk.
        self._relay: Socket | None = None
        self.host = "" if self._local else config.listen or _address_toward(config.head)
        self.address = self._listen(config.listen if self._local else "", folder / "port")

    def can_dial(self, peer: Peer) -> bool:
        return peer.address.startswith("tcp:") or (self._local and bool(peer.address))

    def use_relay(self, relay: Socket) -> None:
        """Relay through this socket to the head, in place of any earlier one."""
        if self._relay:
            self._close(self._relay)
        self._relay = relay
        self._loop.watch(relay, functools.partial(self._read, relay, None))

    def pass_on(self, peer: Peer, message: Message) -> None:
        """Send a message of the heartbeat, which finds out by itself whether the link works."""
        link = self._link(peer, ring=True)
        link.pinged = link.pinged or time.monotonic()
        self._send(link.socket, peer.name, message)

    def send(self, peer: Peer, message: Message) -> None:
        """Send a message directly unless that link is in doubt, and otherwise through the head."""
        if self.can_dial(peer):
            link, now = self._link(peer, ring=False), time.monotonic()
            if link.pinged is None and now - link.heard > DOUBT_SECONDS:
                link.pinged = now
                self._send(link.socket, peer.name, Ping())
            if link.pinged is None or now - link.pinged < DOUBT_SECONDS:
                self._send(link.socket, peer.name, message)
                return
        if self._relay:
            self._send(self._relay, peer.name, message)

    def tick(self, now: float) -> None:
        """Close the links that have long been unused."""
        for key in [key for key, link in self._links.items() if now - link.used > UNUSED_SECONDS]:
            self._close(self._links.pop(key).socket)

    def _link(self, peer: Peer, ring: bool) -> _PeerLink:
        """Return the link to a peer, which is dialled anew if it has owed an answer for too long."""
        now, old = time.monotonic(), self._links.get((peer, ring))
        if old and (old.pinged is None or now - max(old.pinged, old.dialled) < REDIAL_SECONDS):
            old.used = now
            return old
        dialler = sockets.dial(self._loop, peer.address, os.urandom(8).hex().encode(), self._keys, self._keys.public)
        link = self._links[peer, ring] = _PeerLink(dialler, now)
        self._loop.watch(dialler, functools.partial(self._read, dialler, link))
        if old:
            self._close(old.socket)
            link.pinged = old.pinged
            self._send(dialler, peer.name, Ping())
        return link

    def _listen(self, address: str, port_file: Path) -> str:
        """Listen on the same port as before a restart. Return the address, or nothing if all must be relayed."""
        addresses = [address]
        if not address:
            sockets.Gate(self._loop, lambda key: "peer" if key == self._keys.public else None)
            host = f"[{self.host}]" if ":" in self.host else self.host
            ports = [port_file.read_text(), "0"] if port_file.exists() else ["0"]
            addresses = [f"tcp://{host}:{port}" for port in ports]
        for candidate in addresses:
            with contextlib.suppress(sockets.SocketError):
                router = sockets.listen(self._loop, candidate, self._keys)
                self._loop.watch(router, functools.partial(self._read, router, None, routed=True))
                bound = sockets.bound_address(router)
                if not address:
                    with contextlib.suppress(OSError):
                        port_file.write_text(bound.rpartition(":")[2])
                return bound
        return ""

    def _read(self, source: Socket, link: _PeerLink | None, routed: bool = False) -> None:
        for frames in sockets.drain(source):
            route = [frames.pop(0).bytes] if routed else []
            try:
                datagram, data = unwrap(frames)
                message = datagram.open()
            except Malformed:
                continue
            if datagram.to != self._name:  # Its address means another host to the sender.
                continue
            if link:
                link.heard, link.pinged = time.monotonic(), None
            reply = functools.partial(self._send, source, datagram.sender, route=route)
            if isinstance(message, Ping | Token):
                reply(Ack(message.round if isinstance(message, Token) else 0))
            # An answer on a bulk link says nothing about the ring's.
            if not isinstance(message, Ack) or any(link is ours for (_, ring), ours in self._links.items() if ring):
                self._receive(message, data, datagram.sender, reply)

    def _send(self, via: Socket, to: str, message: Message, data: Data = b"", route: list[bytes] | None = None) -> None:
        sockets.send(via, *route or (), *wrap(to, self._name, message, data))

    def _close(self, dialler: Socket) -> None:
        self._loop.ignore(dialler)
        dialler.close()


def _address_toward(head: str) -> str:
    """Return this host's address on the way to the head. Connecting a datagram socket sends nothing."""
    host, _, port = head.removeprefix("tcp://").rpartition(":")
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError:
        return socket.gethostname()

"""The head's sockets, from which frames pass to its sessions."""

import contextlib
import functools
from collections.abc import Callable, Sequence

from clusterctl.head.sessions import Sessions
from clusterctl.protocol.client import CLIENT_PREFIX
from clusterctl.transport import sockets
from clusterctl.transport.link import BULK, NEAR, Data
from clusterctl.transport.loop import EventLoop, Socket


class _SocketRoute:
    """The way back to one identity on one of the head's sockets."""

    def __init__(self, socket: Socket, identity: bytes) -> None:
        self._socket = socket
        self._identity = identity

    def reply(self, frame: bytes) -> None:
        sockets.send(self._socket, self._identity, frame)

    def reply_datagram(self, frames: Sequence[Data]) -> None:
        sockets.send(self._socket, self._identity + BULK, *frames)


class Server:
    """The server has a local socket from the start, and TCP sockets once a node needs them."""

    def __init__(self, loop: EventLoop, sessions: Sessions, address: str, identify: Callable[[str], str | None]):
        self._loop = loop
        self._sessions = sessions
        self._identify = identify
        self._gate: sockets.Gate | None = None
        self._sockets: list[Socket] = []
        self._listen(address, sockets.Keys("", ""))

    def listen_on_tcp(self, everywhere: bool, port: int, keys: sockets.Keys) -> int:
        """Listen on loopback or on every interface, on that port if possible, and give the port."""
        self._gate = self._gate or sockets.Gate(self._loop, self._identify)
        hosts = ["[::]", "0.0.0.0"] if everywhere else ["127.0.0.1"]
        addresses = [f"tcp://{host}:{number}" for number in (port, 0) for host in hosts]
        for address in addresses[:-1]:
            with contextlib.suppress(sockets.SocketError):
                socket = self._listen(address, keys)
                break
        else:
            socket = self._listen(addresses[-1], keys)
        return int(sockets.bound_address(socket).rpartition(":")[2])

    def send_to_client(self, name: str, frames: Sequence[Data]) -> None:
        """Send on whichever socket the client is connected to. One in a task on a host comes over TCP."""
        for socket in self._sockets:
            if sockets.send(socket, name.encode() + BULK, *frames):
                return

    def _listen(self, address: str, keys: sockets.Keys) -> Socket:
        socket = sockets.listen(self._loop, address, keys)
        self._sockets.append(socket)
        self._loop.watch(socket, functools.partial(self._receive, socket, address.startswith("tcp:")))
        return socket

    def _receive(self, socket: Socket, encrypted: bool) -> None:
        sessions = self._sessions
        for first, *frames in sockets.drain(socket):
            identity = first.bytes
            if not identity.endswith(BULK):
                session, frame = sessions.by_identity.get(identity), frames[0].buffer
                if session is None:
                    proven = str(frames[0].get("User-Id")) if encrypted else None
                    route = _SocketRoute(socket, identity)
                    session = sessions.accept(identity, route, proven, near=identity.startswith(NEAR))
                sessions.receive(session, frame)
            elif identity.startswith(CLIENT_PREFIX.encode()):
                sessions.receive_from_client(identity.removesuffix(BULK), frames)
            else:
                sessions.receive_from_node(identity.removesuffix(BULK), frames)

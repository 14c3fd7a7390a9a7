"""Making and using ZeroMQ sockets. TCP has CURVE and an allow-list; ipc relies on a private folder."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import zmq

from clusterctl.base.limits import CHUNK_BYTES, KIB
from clusterctl.transport.loop import EventLoop, Socket

_NOBLOCK, _MORE, _READ = int(zmq.NOBLOCK), int(zmq.SNDMORE), int(zmq.POLLIN)
# One busy socket must not keep the loop from the others.
_FRAMES_PER_TURN = 64
# To send a frame without copying it, pyzmq must wake a thread to free it, which takes longer than copying this much.
_COPIED_BYTES = 512 * KIB

SocketError = zmq.ZMQError


class Keys(NamedTuple):
    """A CURVE key pair, as text."""

    public: str
    secret: str

    @classmethod
    def make(cls) -> "Keys":
        return cls(*(key.decode() for key in zmq.curve_keypair()))


class Gate:
    """A gate admits to this process's TCP sockets only those whose public key `identify` can name."""

    def __init__(self, loop: EventLoop, identify: Callable[[str], str | None]) -> None:
        self._identify = identify
        self._socket = loop.context.socket(zmq.REP)
        self._socket.bind("inproc://zeromq.zap.01")
        loop.watch(self._socket, self._decide)

    def _decide(self) -> None:
        from zmq.utils import z85

        version, request, _domain, _address, _identity, mechanism, *credentials = self._socket.recv_multipart()
        name = self._identify(z85.encode(credentials[0]).decode()) if mechanism == b"CURVE" else None
        verdict = [b"200", b"", name.encode()] if name else [b"400", b"not a member", b""]
        self._socket.send_multipart([version, request, *verdict, b""])


def _socket(loop: EventLoop, kind: int) -> Socket:
    socket = loop.context.socket(kind)
    socket.setsockopt(zmq.SNDHWM, 0)  # That limit counts messages, and we bound bytes ourselves.
    socket.setsockopt(zmq.MAXMSGSIZE, CHUNK_BYTES + KIB)
    socket.copy_threshold = _COPIED_BYTES
    return socket


def listen(loop: EventLoop, address: str, keys: Keys) -> Socket:
    """Bind a ROUTER. For TCP, the process must already have its `Gate`."""
    socket = _socket(loop, zmq.ROUTER)
    socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
    socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
    socket.setsockopt(zmq.BACKLOG, 1024)
    if address.startswith("tcp:"):
        socket.setsockopt(zmq.IPV6, "[" in address)
        socket.setsockopt(zmq.CURVE_SERVER, 1)
        socket.setsockopt(zmq.CURVE_SECRETKEY, keys.secret.encode())
        socket.setsockopt(zmq.ZAP_DOMAIN, b"clusterctl")
        with contextlib.suppress(zmq.ZMQError):
            socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
    try:
        socket.bind(address)
    except zmq.ZMQError:
        socket.close()
        raise
    return socket


def bound_address(socket: Socket) -> str:
    """Return the address that a socket listens on, with the port that was chosen for it."""
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def dial(loop: EventLoop, address: str, identity: bytes, keys: Keys | None = None, server_key: str = "") -> Socket:
    """Connect a DEALER. TCP needs both our own keys and the public key of the server."""
    socket = _socket(loop, zmq.DEALER)
    socket.setsockopt(zmq.ROUTING_ID, identity)
    if address.startswith("tcp:"):
        assert keys is not None
        socket.setsockopt(zmq.IPV6, "[" in address)
        socket.setsockopt(zmq.CURVE_SERVERKEY, server_key.encode())
        socket.setsockopt(zmq.CURVE_PUBLICKEY, keys.public.encode())
        socket.setsockopt(zmq.CURVE_SECRETKEY, keys.secret.encode())
    socket.connect(address)
    return socket


def send(socket: Socket, *frames: bytes | memoryview) -> bool:
    """Send a message without blocking, and return whether the peer is connected."""
    try:
        for frame in frames[:-1]:
            socket.send(frame, _NOBLOCK | _MORE)
        socket.send(frames[-1], _NOBLOCK, copy=False)
    except zmq.ZMQError:
        return False
    return True


def drain(socket: Socket) -> Iterator[list[zmq.Frame]]:
    """Yield the frames of each message that is waiting."""
    for _ in range(_FRAMES_PER_TURN):
        try:
            frames = [socket.recv(_NOBLOCK, copy=False)]
        except zmq.Again:
            return
        while frames[-1].more:
            frames.append(socket.recv(_NOBLOCK, copy=False))
        yield frames
        if socket.closed or not zmq.zmq_poll([(socket, _READ)], 0):  # Polling costs less than an exception.
            return

"""How `down` asks a head to save its values and end: the one exchange that every release understands.

The nodes of a cluster that an earlier release left running may hold the only copy of a kept value, and only their own
head can still talk to them. So `down` must be able to talk to that head. The frames are spelled out here, and not built
from today's messages, so that the rest of the protocol is free to change. Only their first byte differs by release.
"""

import itertools
import os
import struct
import time

import msgpack

from clusterctl.base.processes import Process
from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.folders import ClusterConfig, head_address, owns_sockets
from clusterctl.protocol.client import Gone
from clusterctl.transport import sockets
from clusterctl.transport.link import NEAR
from clusterctl.transport.loop import EventLoop

# A head that has not answered the first frame in this time is hung.
HUNG_SECONDS = 10.0
_PING_SECONDS = 0.25
_HEADER = struct.Struct("!BBQQ")
_PING = 2


def dismiss(head: Process, config: ClusterConfig, discard: bool) -> Gone | None:
    """Raise if the head would rather stay up. Give None if it is hung, or has died without answering."""
    if not owns_sockets(config):
        return None
    loop, numbers = EventLoop(), itertools.count(1)
    socket = sockets.dial(loop, head_address(config), NEAR + os.urandom(8).hex().encode())
    bodies: list[bytes] = []
    loop.watch(socket, lambda: bodies.extend(frames[0].bytes[_HEADER.size :] for frames in sockets.drain(socket)))

    def send(*messages: object) -> None:
        sockets.send(socket, _HEADER.pack(config.protocol, _PING, next(numbers), 0) + msgpack.packb(messages))

    try:
        send(["ClientHello", [0]])
        send(["Ask", [0, msgpack.packb([["Down", [discard]]])]])
        began = pinged = time.monotonic()
        was_alive = True  # Its last words may still be on their way when it has exited.
        while was_alive and not any(bodies) and (bodies or time.monotonic() - began < HUNG_SECONDS):
            was_alive = head.alive()
            loop.turn(_PING_SECONDS)
            if time.monotonic() - pinged > _PING_SECONDS:
                pinged = time.monotonic()
                send()
    finally:
        loop.close()
    return _read_answer(b"".join(bodies)) if any(bodies) else None


def _read_answer(body: bytes) -> Gone:
    [(_, (_, answer))] = msgpack.unpackb(body)
    [(kind, fields)] = msgpack.unpackb(answer, unicode_errors="surrogatepass")
    if kind == "Error":
        raise ClusterUnavailable(fields[2])
    return Gone(*fields[:2])

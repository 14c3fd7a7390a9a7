"""A wire carries plain data both ways between two Pythons of one version. A message may have bulk data after it."""

import contextlib
import marshal
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

from clusterctl.base.arena import NOTHING, Arena, SharedArena
from clusterctl.base.limits import KIB, MIB

# Data of this size is better sent as bulk than in its message.
BULK_BYTES = 16 * KIB
_HEADER = struct.Struct("=II")


class Wire:
    """Each method raises `OSError` once the other end has gone, or has kept it waiting past its patience."""

    def __init__(self, connected: socket.socket, arena: Arena, patience_seconds: int = 0) -> None:
        self._socket = connected
        self._arena = arena
        self.fileno = connected.fileno
        connected.setblocking(True)
        widen(connected)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", patience_seconds, 0))

    def offer_memory(self, is_near: bool) -> SharedArena | None:
        """Begin with an empty message, which brings memory to share if the other end is on this machine."""
        with contextlib.ExitStack() as stack:
            descriptors, shared = [], None
            with contextlib.suppress(OSError):
                if is_near:
                    stack.callback(os.close, descriptor := SharedArena.new_file())
                    descriptors, shared = [descriptor], SharedArena(descriptor)
            socket.send_fds(self._socket, [_HEADER.pack(0, 0)], descriptors)
            return shared

    def take_memory(self) -> SharedArena | None:
        _, descriptors, _, _ = socket.recv_fds(self._socket, _HEADER.size, 1)
        try:
            return SharedArena(descriptors[0]) if descriptors else None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def send(self, message: Any, bulk: Sequence[bytes] = ()) -> None:
        data = marshal.dumps(message)
        self._socket.sendall(_HEADER.pack(len(data), sum(map(len, bulk)) if bulk else 0) + data, socket.MSG_NOSIGNAL)
        for part in bulk:
            self._socket.sendall(part, socket.MSG_NOSIGNAL)

    def receive(self) -> list[tuple[Any, memoryview]]:
        """Give the messages that have begun to arrive, which must be at least one, each with its bulk."""
        data, at = self._socket.recv(BULK_BYTES), 0
        messages: list[tuple[Any, memoryview]] = []
        while at < len(data) or not messages:
            if len(data) < at + _HEADER.size:
                data, at = bytes(self._complete(data[at:], memoryview(bytearray(_HEADER.size)))), 0
            size, bulk_size = _HEADER.unpack_from(data, at)
            start = at + _HEADER.size
            end = start + size
            at = end + bulk_size
            message = data[start:end] if end <= len(data) else self._complete(data[start:], memoryview(bytearray(size)))
            bulk = self._complete(data[end:at], self._arena.take(bulk_size)) if bulk_size else NOTHING
            messages.append((marshal.loads(message), bulk))
        return messages

    def _complete(self, start: bytes, room: memoryview) -> memoryview:
        room[: (filled := len(start))] = start
        while filled < len(room):
            if not (more := self._socket.recv_into(room[filled:], 0, socket.MSG_WAITALL)):
                raise ConnectionResetError
            filled += more
        return room

    def close(self) -> None:
        """Tell the other end, even if a forked child has a copy of this one."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def widen(connected: socket.socket) -> None:
    with contextlib.suppress(OSError):  # The system grants what it can.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)


def whole_messages(data: bytes | bytearray) -> int:
    """Give the length of the messages that are complete."""
    at = 0
    while at + _HEADER.size <= len(data):
        if (end := at + _HEADER.size + sum(_HEADER.unpack_from(data, at))) > len(data):
            break
        at = end
    return at

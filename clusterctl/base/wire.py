"""A wire carries plain data both ways between two Pythons of one version on one machine.

A message may have bulk data after it, which is read straight into memory that stays mapped. Touching a fresh page
takes several times as long as filling it, and malloc hands large blocks back to the system as soon as they are free.
"""

import contextlib
import ctypes
import marshal
import mmap
import socket
import struct
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from clusterctl.base.limits import KIB, MIB

# Data of this size is better sent as bulk than in its message.
BULK_BYTES = 16 * KIB
_HEADER = struct.Struct("=II")
_BLOCK_BYTES, _SPARE_BLOCKS = 8 * MIB, 32
_NO_BULK = memoryview(b"")


class Arena:
    """An arena hands out parts of blocks, and takes a block back once nothing refers to any part of it."""

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=_SPARE_BLOCKS)
        self._rest = _NO_BULK

    def take(self, size: int) -> memoryview:
        if size > _BLOCK_BYTES:
            return memoryview(bytearray(size))
        if size > len(self._rest):
            self._rest = _NO_BULK
            block = self._spare.pop() if self._spare else mmap.mmap(-1, _BLOCK_BYTES, mmap.MAP_PRIVATE)
            loan = (ctypes.c_char * _BLOCK_BYTES).from_buffer(block)
            weakref.finalize(loan, self._spare.append, block).atexit = False
            self._rest = memoryview(loan).cast("B")
        part, self._rest = self._rest[:size], self._rest[size:]
        return part


class Wire:
    """Each method raises `OSError` once the other end has gone, or has kept it waiting past its patience."""

    def __init__(self, connected: socket.socket, arena: Arena, patience_seconds: int = 0) -> None:
        self._socket = connected
        self._arena = arena
        self.fileno = connected.fileno
        connected.setblocking(True)
        with contextlib.suppress(OSError):  # The system grants what it can.
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", patience_seconds, 0))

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
            bulk = self._complete(data[end:at], self._arena.take(bulk_size)) if bulk_size else _NO_BULK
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

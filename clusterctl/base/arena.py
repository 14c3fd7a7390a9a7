"""Arenas hold the bulk of leased calls in memory that stays mapped.

Touching a fresh page takes several times as long as filling it, and malloc hands large blocks back to the system as
soon as they are free. A result stays in its arena until the head has heard of it, so a ring buffer would not do.
"""

import ctypes
import mmap
import os
import weakref
from collections import deque
from typing import TypeVar

from clusterctl.base.limits import MIB

T = TypeVar("T")
_BLOCK_BYTES, _SPARE_BLOCKS, _SHARED_BLOCKS = 8 * MIB, 32, 16
NOTHING = memoryview(b"")


class Arena:
    """An arena hands out parts of blocks, and takes a block back once nothing refers to any part of it."""

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=_SPARE_BLOCKS)
        self._rest = NOTHING

    def take(self, size: int) -> memoryview:
        if size > _BLOCK_BYTES:
            return memoryview(bytearray(size))
        if size > len(self._rest):
            self._rest = NOTHING
            block = self._spare.pop() if self._spare else mmap.mmap(-1, _BLOCK_BYTES, mmap.MAP_PRIVATE)
            self._rest = _lent(block, 0, self._spare, block)
        part, self._rest = self._rest[:size], self._rest[size:]
        return part


class SharedArena:
    """A client and a runner on one machine both map this. The first block holds the arguments of the present batch.

    With each batch the client offers the runner some `room`. The runner fills that from its start, and the client
    takes the results in the same order.
    """

    def __init__(self, descriptor: int) -> None:
        self._map = mmap.mmap(descriptor, _SHARED_BLOCKS * _BLOCK_BYTES)
        self.whole = memoryview(self._map)
        self._spare = deque(range(len(self._map) - _BLOCK_BYTES, 0, -_BLOCK_BYTES))
        self._rest, self._end = NOTHING, 0

    @staticmethod
    def new_file() -> int:
        """Give a descriptor for one. Pages take memory only once they are touched."""
        descriptor = os.memfd_create("clusterctl")
        try:
            os.ftruncate(descriptor, _SHARED_BLOCKS * _BLOCK_BYTES)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def room(self) -> tuple[int, int]:
        if len(self._rest) < _BLOCK_BYTES // 4:
            self._rest = NOTHING
            if self._spare:
                start = self._spare.pop()
                self._rest, self._end = _lent(self._map, start, self._spare, start), start + _BLOCK_BYTES
        return self._end - len(self._rest), self._end

    def take(self, size: int) -> memoryview:
        part, self._rest = self._rest[:size], self._rest[size:]
        return part


def _lent(memory: mmap.mmap, start: int, spare: deque[T], block: T) -> memoryview:
    """Give a block's bytes, and have it become spare again once nothing refers to any of them."""
    loan = (ctypes.c_char * _BLOCK_BYTES).from_buffer(memory, start)
    weakref.finalize(loan, spare.append, block).atexit = False
    return memoryview(loan).cast("B")

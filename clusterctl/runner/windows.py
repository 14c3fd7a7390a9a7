"""Ranks on one machine reduce a large array in memory that all of them have mapped.

Each rank has a *window*, which it alone writes. It shows there the shares that the others are to combine, and then the
one that it has combined itself. The ring carries only the barriers in between, so errors and mismatches are still its
business. Shares are combined in the ring's order, so the bits do not depend on where the ranks run.
"""

import contextlib
import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from clusterctl.base import system
from clusterctl.base.limits import MIB

_WINDOW_BYTES = 64 * MIB


def open_windows(all_gather: Callable[[Any], list[Any]]) -> list[mmap.mmap]:
    """Give each rank's window, or none unless all ranks have them all. They have no names, so nothing is left."""
    windows: list[mmap.mmap] = []
    with contextlib.ExitStack() as stack:
        path, name = "", f"clusterctl-{os.urandom(16).hex()}"
        with contextlib.suppress(OSError):
            if system.LINUX:
                stack.callback(os.close, descriptor := os.memfd_create(name))
                os.ftruncate(descriptor, _WINDOW_BYTES)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
        offers = all_gather((path, name))
        with contextlib.suppress(OSError):
            for path, name in offers:
                if name in os.readlink(path):  # On another machine, that path means something else.
                    with open(path, "r+b") as file:
                        windows.append(mmap.mmap(file.fileno(), _WINDOW_BYTES))
        return windows if all(all_gather(len(windows) == len(offers))) else []


def reduce(windows: Sequence[mmap.mmap], rank: int, mine: Any, combine: Any, barrier: Callable[[], object]) -> Any:
    size, total = len(windows), numpy.empty_like(mine)
    step = _WINDOW_BYTES // mine.itemsize // size
    places = [numpy.frombuffer(window, mine.dtype, size * step).reshape(size, step) for window in windows]
    own, shares = numpy.array_split(mine, size), numpy.array_split(total, size)
    others = [(rank + n) % size for n in range(1, size)]
    for start in range(0, len(own[0]), step):
        pieces = [share[start : start + step] for share in own]
        for other in others:
            places[rank][other, : len(pieces[other])] = pieces[other]
        barrier()
        combined, length = pieces[rank], len(pieces[rank])
        for other in others:
            combined = combine(combined, places[other][rank, :length], out=places[rank][rank, :length])
        barrier()
        # A rank writes its own place again only after the next barrier, which none reaches before it has read this.
        for each in range(size):
            shares[each][start : start + step] = places[each][each, : len(pieces[each])]
    return total

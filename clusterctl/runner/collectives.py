"""The ranks of a gang form a ring, in which each stores messages for the next and takes those of the one before.

Every rank must call the same collectives in the same order. Each message is labelled with the collective that it
belongs to, and if any two ranks disagree, then some neighbours do.

A message is a file in the node's value store, which the next rank's node pulls (`node/mailbox.py`). Ranks have no
sockets to each other, since a runner may be in any Python, with no ZeroMQ and so no CURVE.
"""

import contextlib
import functools
import mmap
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar

from clusterctl.base.limits import KIB
from clusterctl.data import valuefile
from clusterctl.data.valuefile import Part
from clusterctl.errors import PeerFailed
from clusterctl.protocol.ids import collective_key
from clusterctl.protocol.node import RankAssignment
from clusterctl.protocol.runner import Want
from clusterctl.runner.channel import Channel

T = TypeVar("T")
_UFUNCS = {"sum": "add", "mean": "add", "min": "minimum", "max": "maximum"}
_RETURNED = "returned"
_LARGE_BYTES = 256 * KIB


class Communicator:
    """One rank's pair of links in the ring."""

    def __init__(self, channel: Channel, spec: int, gang: RankAssignment) -> None:
        self.rank = gang.rank
        self.size = len(gang.nodes)
        self.windows: list[mmap.mmap] | None = None  # They are opened for the first large reduction.
        self._channel = channel
        self._gang = spec, gang.id
        self._previous = gang.previous
        self._sent = self._received = 0

    def send(self, label: str, parts: Sequence[Part] = ()) -> None:
        """Leave a message for the next rank, without waiting for it to be taken."""
        self._sent += 1
        self._channel.store(collective_key(*self._gang, self.rank, self._sent), [label.encode(), *parts])
        self._channel.tell()

    def receive(self, label: str) -> list[memoryview]:
        """Wait for the next message of the rank before, which must belong to the same collective."""
        self._received += 1
        sender = (self.rank - 1) % self.size
        path, error = self._channel.path(Want(collective_key(*self._gang, sender, self._received), self._previous))
        if error:
            failure = PeerFailed(error.message)
            failure.__dict__["_error"] = error  # If it ends the task, it does so with its cause.
            raise failure
        theirs, *parts = valuefile.read(path)
        if (other := bytes(theirs).decode()) != label:
            did = "returned" if other == _RETURNED else f"called {other}"
            raise PeerFailed(f"rank {self.rank} called {label}, but rank {sender} {did}")
        return parts

    def gather(self, label: str, value: T) -> list[T]:
        gathered, parts = [value] * self.size, _dump(value)
        for step in range(1, self.size):
            self.send(label, parts)
            parts = self.receive(label)
            gathered[self.rank - step] = _load(parts)
        return gathered

    def barrier(self, label: str) -> None:
        for _ in range(1, self.size):
            self.send(label)
            self.receive(label)


_active: Communicator | None = None


@contextlib.contextmanager
def joined(channel: Channel, spec: int, gang: RankAssignment) -> Iterator[None]:
    """Let the collectives work while a rank's call runs."""
    global _active
    _active = ring = Communicator(channel, spec, gang)
    try:
        yield
        if ring.size > 1:  # A rank that expects more must not be left waiting.
            ring.send(_RETURNED)
    finally:
        _active = None


def _dump(value: object) -> Sequence[Part]:
    from clusterctl.serialization.pickler import dumps

    buffers: list[pickle.PickleBuffer] = []
    return [dumps(value, buffers.append), *(buffer.raw() for buffer in buffers)]


def _load(parts: Sequence[Part]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def all_reduce(x: T, op: Literal["sum", "mean", "min", "max"] = "sum") -> T:
    """Combine every rank's array or number, element by element. Every rank gets the same bits, and `x` is unchanged."""
    import numpy

    if op not in _UFUNCS:
        raise ValueError(f"op must be sum, mean, min or max, not {op!r}")
    ring, given = _ring("all_reduce"), numpy.asarray(x)
    if given.dtype.kind not in "biufc":
        raise TypeError(f"all_reduce takes numbers, not {given.dtype}")
    label = f"all_reduce({op}) on {given.dtype}{list(given.shape)}"
    dtype = given.dtype.newbyteorder("=")
    if op == "mean" and dtype.kind in "biu":
        dtype = numpy.dtype(float)
    elif op == "mean" and dtype == "float16":  # The sum can overflow though the mean cannot.
        dtype = numpy.dtype("float32")
    elif op == "sum" and dtype.kind == "b":
        dtype = numpy.dtype(int)
    mine = given.astype(dtype, copy=False).ravel()
    total = _reduce(ring, label, mine, getattr(numpy, _UFUNCS[op]))
    if op == "mean":
        total /= ring.size
        if given.dtype.char == "e":
            total = total.astype("float16")
    result = total.reshape(given.shape)
    if given.ndim or isinstance(x, numpy.ndarray):
        return result  # type: ignore[no-any-return]
    return result[()] if isinstance(x, numpy.generic) else result.item()  # type: ignore[no-any-return]


def all_gather(x: T) -> list[T]:
    """Return every rank's value, in rank order."""
    return _ring("all_gather").gather("all_gather", x)


def broadcast(x: T, root: int = 0) -> T:
    """Return the value that rank `root` gave. What the others give is ignored."""
    ring = _ring("broadcast")
    if root not in range(ring.size):
        raise ValueError(f"root must be a rank from 0 to {ring.size - 1}, not {root!r}")
    if ring.size == 1:
        return x
    label = f"broadcast(root={int(root)})"
    ring.send(label)  # First agree on the root, since ranks that each took another for it would wait for ever.
    ring.receive(label)
    parts = _dump(x) if ring.rank == root else ring.receive(label)
    if (ring.rank + 1) % ring.size != root:
        ring.send(label, parts)
    return x if ring.rank == root else _load(parts)


def barrier() -> None:
    """Wait until every rank has come this far."""
    _ring("barrier").barrier("barrier")


def _ring(name: str) -> Communicator:
    if _active is None:
        raise RuntimeError(f"clusterctl.{name}() works only in a gang: use run_on_all, --all-workers or --all-nodes")
    return _active


def _reduce(ring: Communicator, label: str, mine: Any, combine: Any) -> Any:
    if ring.size == 1:
        return mine.copy()
    if mine.nbytes >= _LARGE_BYTES:
        from clusterctl.runner import windows

        if ring.windows is None:
            ring.windows = windows.open_windows(functools.partial(ring.gather, label))
        if ring.windows:
            return windows.reduce(ring.windows, ring.rank, mine, combine, functools.partial(ring.barrier, label))
    return _ring_reduce(ring, label, mine, combine)


def _ring_reduce(ring: Communicator, label: str, mine: Any, combine: Any) -> Any:
    """Each share is combined once, on its way round the ring, and then copied to all on a second way round."""
    import numpy

    rank, size = ring.rank, ring.size
    total = numpy.empty_like(mine)
    own, shares = numpy.array_split(mine, size), numpy.array_split(total, size)
    outgoing = own[rank]
    for step in range(1, 2 * size - 1):
        ring.send(label, [outgoing.view("u1").data])
        incoming, at = numpy.frombuffer(ring.receive(label)[0], mine.dtype), (rank - step) % size
        if step < size:
            combine(incoming, own[at], out=shares[at])
        else:
            shares[at][...] = incoming
        outgoing = shares[at]
    return total

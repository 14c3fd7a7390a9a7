"""Collectives over a gang's ring. Every rank must call the same ones in the same order."""

from typing import Any, Literal, TypeVar

from clusterctl.worker.context import current
from clusterctl.worker.parcels import Ring, dump, load

T = TypeVar("T")
_UFUNCS = {"sum": "add", "mean": "add", "min": "minimum", "max": "maximum"}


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
    total = _ring_reduce(ring, label, mine, getattr(numpy, _UFUNCS[op]))
    if op == "mean":
        total /= ring.size
        total = total.astype("float16") if given.dtype.char == "e" else total
    result = total.reshape(given.shape)
    if given.ndim or isinstance(x, numpy.ndarray):
        return result  # type: ignore[no-any-return]
    return result[()] if isinstance(x, numpy.generic) else result.item()  # type: ignore[no-any-return]


def all_gather(x: T) -> list[T]:
    """Every rank's value, in rank order."""
    ring = _ring("all_gather")
    gathered, parts = [x] * ring.size, dump(x)
    for step in range(1, ring.size):
        ring.send("all_gather", parts)
        parts = ring.receive("all_gather")
        gathered[ring.rank - step] = load(parts)
    return gathered


def broadcast(x: T, root: int = 0) -> T:
    """The value that rank `root` gave. What the others give is ignored."""
    ring = _ring("broadcast")
    if root not in range(ring.size):
        raise ValueError(f"root must be a rank from 0 to {ring.size - 1}, not {root!r}")
    return ring.broadcast(x, int(root))  # type: ignore[no-any-return]


def barrier() -> None:
    """Wait until every rank has come this far."""
    ring = _ring("barrier")
    for _ in range(1, ring.size):
        ring.send("barrier")
        ring.receive("barrier")


def _ring(name: str) -> Ring:
    if current.ring is None:
        raise RuntimeError(f"clusterctl.{name}() works only in a gang: use run_on_all, --all-workers or --all-nodes")
    return current.ring


def _ring_reduce(ring: Ring, label: str, mine: Any, combine: Any) -> Any:
    """Each share is combined once, on its way round the ring, and then copied to all on a second way round."""
    import numpy

    rank, size = ring.rank, ring.size
    if size == 1:
        return mine.copy()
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

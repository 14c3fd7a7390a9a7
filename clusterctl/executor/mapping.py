"""Sending a long `map` in chunks, a few for each worker, as `multiprocessing.Pool` does.

A chunk is an ordinary task, so the head knows nothing of items. All of a map is submitted before `map` returns, when
nobody knows how long a call takes. Timing some calls first would make `map` block. Instead a chunk ends early if its
calls turn out slow, and the client submits those that it has left. After a crash they are submitted singly, to find the
one that is to blame. So each call keeps its own result and error.
"""

import contextlib
import gc
import itertools
import math
import pickle
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from clusterctl.base.limits import BATCH_BYTES, CHUNK_SECONDS
from clusterctl.client.failures import exception_for
from clusterctl.data.chunks import Results, Rows
from clusterctl.data.values import from_parts
from clusterctl.errors import ClusterUnavailable
from clusterctl.executor.calls import CallMaker, SentFunction
from clusterctl.executor.handles import Handle, changed, read_ahead
from clusterctl.executor.job import ClientJob
from clusterctl.protocol.stored import NPY, Error, Options, Value
from clusterctl.serialization import unpickling
from clusterctl.serialization.contents import ATOMS

# A shorter map has little to gain.
_FEWEST_ITEMS = 200
# A smaller chunk saves less than it costs.
_FEWEST_IN_CHUNK = 16
_CHUNKS_PER_WORKER = 4
_MOST_OBJECTS_IN_ROW, _DEEPEST = 1000, 20
_CONTAINERS = frozenset((list, tuple, dict, set, frozenset, bytearray))


def columns_for(iterables: Sequence[Any], options: Options, chunksize: int) -> Sequence[Sequence[Any]]:
    """Give the arguments by parameter, unless taking them could have effects or an option is about single calls."""
    if options._replace(cpus=1, on=None, priority=0, max_parallel=0) != Options():
        return ()
    if chunksize > 1 and iterables:
        return list(zip(*zip(*iterables, strict=False), strict=True)) or [()]
    if not iterables or not all(type(each) in (list, tuple, range) for each in iterables):
        return ()
    with contextlib.suppress(OverflowError):
        if (size := min(map(len, iterables))) >= _FEWEST_ITEMS:
            return [each[:size] for each in iterables]
    return ()


class MapChunk:
    """A task that makes several calls. Once it is over, its `rest` makes those that it has not."""

    def __init__(self, map: "Map", handle: Handle[bytes], payload: bytes, size: int) -> None:
        self.map = map
        self.handle = handle
        self.payload = payload  # The caller may have changed the arguments themselves by the time they are needed.
        self.size = size
        self.results = Results([], {}, 0.0)
        self.rest: list[MapChunk | Handle[Any]] = []
        self.failure: BaseException | None = None  # Why there is no rest.

    def __iter__(self) -> Iterator[Any]:
        return self._one_by_one() if self.results.others or self.failure else iter(self.results.values)

    def _one_by_one(self) -> Iterator[Any]:
        for place, value in enumerate(self.results.values):
            other = self.results.others.get(place)
            if isinstance(other, Error):
                raise exception_for(other, self.handle._key)
            yield value if other is None else _decoded(other)
        if self.failure:
            raise self.failure


class Map:
    """What the chunks of one `map` share."""

    def __init__(self, function: SentFunction, chunksize: int) -> None:
        self.function = function
        self.is_timed = chunksize == 1  # A chunk that the caller has sized is run to its end.
        self.is_abandoned = False


class Chunks:
    """One client's chunks. Whichever thread first finds that one is over submits its rest."""

    def __init__(self, call_maker: CallMaker, job: ClientJob) -> None:
        self._call_maker = call_maker
        self._job = job
        self._lock = threading.RLock()
        self._open: dict[MapChunk, None] = {}

    def map(
        self, function: Any, columns: Sequence[Sequence[Any]], options: Options, chunksize: int, workers: int
    ) -> Iterator[Any]:
        """Unless the caller sizes the chunks, each worker begins with a single call, as if they might all be slow."""
        call_maker, everything = self._call_maker, Rows(columns)
        first = workers if chunksize == 1 else 0
        singles = [call_maker.call(function, args, {}, options)[0] for args in everything.part(0, first).arguments()]
        rest = everything.part(first, everything.size)
        if chunksize > 1:  # The first pickle of a script's generator is meant for one call alone.
            call_maker.function(function, options)
        if not (sent := call_maker.function(function, options)) or (rows := self._rows(rest)) is None:
            singles += [call_maker.call(function, args, {}, options)[0] for args in rest.arguments()]
            return self._results(deque(singles), None)
        map, size = Map(sent, chunksize), math.ceil(rows.size / (_CHUNKS_PER_WORKER * workers))
        return self._results(deque([*singles, *self._submit(map, rows, size if map.is_timed else chunksize)]), map)

    def finish(self) -> None:
        """Wait until all that remains of the maps is single calls."""
        while chunks := list(self._open):
            for chunk in chunks:
                self._conclude(chunk)

    def abandon(self) -> None:
        for chunk in list(self._open):  # A thread that has the lock may be waiting for room in the queue.
            chunk.map.is_abandoned = True

    def _rows(self, rows: Rows) -> Rows | None:
        """Give None unless the arguments are small plain data that names no file."""
        columns = [column for column in rows.columns if type(column) is not range]
        if not (survey := _survey(columns, _MOST_OBJECTS_IN_ROW * rows.size)):
            return None
        if survey.has_text and self._call_maker.names_files(rows.arguments()):
            return None
        if survey.has_shared:  # Each call must get a copy of its own.
            return Rows([[pickle.dumps(args, 5) for args in rows.arguments()]], are_pickled=True)
        return rows

    def _submit(self, map: Map, rows: Rows, size: int) -> list[MapChunk | Handle[Any]]:
        """Submit calls in chunks of at most that size, or with a size of 0 singly."""
        if size < (_FEWEST_IN_CHUNK if map.is_timed else 2):
            return [*self._call_maker.call_sent(map.function, rows.arguments())]
        pieces: list[MapChunk | Handle[Any]] = []
        for part in (rows.part(start, start + size) for start in range(0, rows.size, size)):
            if len(payload := part.payload(map.is_timed)) > BATCH_BYTES:
                pieces += self._submit(map, part, part.size // (len(payload) // BATCH_BYTES + 1))
                continue
            handle = self._call_maker.call_chunk(map.function, payload)
            pieces.append(chunk := MapChunk(map, handle, payload, part.size))
            with self._lock:
                self._open[chunk] = None
            handle.add_done_callback(lambda _, chunk=chunk: self._conclude(chunk))  # type: ignore[misc]
        return pieces

    def _conclude(self, chunk: MapChunk) -> None:
        """Wait for a chunk, and submit what it has left."""
        with changed:
            changed.wait_for(chunk.handle.done)
        with self._lock:
            if chunk not in self._open:
                return
            try:
                chunk.rest = self._submit_rest(chunk)
            except (CancelledError, ClusterUnavailable) as error:
                chunk.failure = error
            del self._open[chunk]

    def _submit_rest(self, chunk: MapChunk) -> list[MapChunk | Handle[Any]]:
        try:
            chunk.results = pickle.loads(chunk.handle.result())
        except CancelledError:
            raise
        except Exception:  # Only single calls can tell which of them is to blame.
            size = 0
        else:
            size = done = len(chunk.results.values)
            if chunk.map.is_timed:
                size = min(done, _chunk_size(chunk.results.seconds / done))
        if len(chunk.results.values) == chunk.size:
            return []
        if chunk.map.is_abandoned:
            raise CancelledError
        return self._submit(chunk.map, Rows.of(chunk.payload).part(len(chunk.results.values), chunk.size), size)

    def _results(self, pieces: deque[MapChunk | Handle[Any]], map: Map | None) -> Iterator[Any]:
        is_interrupted = False
        try:
            while pieces:
                if isinstance(pieces[0], MapChunk):
                    self._conclude(pieces[0])
                    chunk: Any = pieces.popleft()
                    pieces.extendleft(reversed(chunk.rest))
                    yield from chunk
                else:
                    read_ahead(pieces)
                    ready = [pieces[0].result()]
                    pieces.popleft()
                    yield ready.pop()
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            if map:
                map.is_abandoned = True
            self._job.cancel(_handles(pieces), running=is_interrupted, wait=False)


class _Survey(NamedTuple):
    has_text: bool
    has_shared: bool  # Some container is there twice.


def _survey(columns: Sequence[Sequence[object]], most: int) -> _Survey | None:
    """Give None unless there are only atoms and built-in containers, and not too many. Each loop here runs in C."""
    level = list(itertools.chain(*columns))
    has_text, met = False, 0
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        kinds, most = set(map(type, level)), most - len(level)
        has_text |= str in kinds or bytes in kinds or dict in kinds
        if kinds <= ATOMS:
            return _Survey(has_text, met > len(seen))
        if most < 0 or not kinds <= ATOMS | _CONTAINERS:
            break
        if not kinds <= _CONTAINERS:
            level = list(itertools.compress(level, map(_CONTAINERS.__contains__, map(type, level))))
        met += len(level)
        seen.update(map(id, level))
        level = gc.get_referents(*level)
    return None


def _decoded(data: bytes) -> object:
    return unpickling.loads(data) if data.startswith(pickle.PROTO) else from_parts(Value(NPY, "ndarray", 0), [data])


def _chunk_size(seconds: float) -> int:
    """Say how many calls of that length make a chunk, or give 0 if they are better off single."""
    size = int(CHUNK_SECONDS / 10 / (seconds + 1e-7))
    return size if size >= _FEWEST_IN_CHUNK else 0


def _handles(pieces: Iterable[MapChunk | Handle[Any]]) -> Iterator[Handle[Any]]:
    for piece in pieces:
        if isinstance(piece, MapChunk):
            yield piece.handle
            yield from _handles(piece.rest)
        else:
            yield piece

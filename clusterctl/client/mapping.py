"""A long `map` begins with single calls. Once those have proved quick, the rest go in chunks.

All of it is submitted before `map` returns. The calls that a chunk leaves undone, or takes with it in a crash, are
submitted again as soon as that is known, so each call keeps its own result, error and blame.
"""

import contextlib
import io
import pickle
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from clusterctl.base.limits import CHUNK_SECONDS, INLINE_BYTES
from clusterctl.client.failures import exception_for
from clusterctl.client.futures import ClientJob
from clusterctl.client.handles import Handle, changed, read_ahead
from clusterctl.client.submitter import KnownFunction, Submitter
from clusterctl.data.chunks import Results, Rows
from clusterctl.data.values import from_parts
from clusterctl.errors import ClusterUnavailable
from clusterctl.protocol.stored import NPY, Error, Options, Value
from clusterctl.serialization import unpickling
from clusterctl.serialization.fingerprints import ATOMS

# A shorter map has little to gain.
_FEWEST_ITEMS = 200
# A smaller chunk saves less than it costs.
_FEWEST_IN_CHUNK = 16
# This many single calls go first, and `map` waits this long to learn their pace.
_TRIAL_CALLS, _TRIAL_SECONDS = 4, 0.01
# Workers may be new or busy, so a long map waits for as long as its calls would take as single ones.
_TRIAL_SECONDS_PER_ITEM = 3e-5
# The pace is taken from this many single calls, since the first of them may be held up on a node that is not ready.
_TIMED_CALLS = 128
# Chunks grow no further than to leave this many, so that the workers end at about the same time.
_ENOUGH_CHUNKS = 64
_NUMBERS = ATOMS - {str, bytes}


def columns_for(iterables: Sequence[Any], options: Options) -> Sequence[Sequence[Any]]:
    """Give the arguments by parameter, unless taking them could have effects or an option is about single calls."""
    if options._replace(cpus=1, on=None, priority=0, max_parallel=0) != Options():
        return ()
    if not iterables or not all(type(each) in (list, tuple, range) for each in iterables):
        return ()
    with contextlib.suppress(OverflowError):
        if (size := min(map(len, iterables))) >= _FEWEST_ITEMS:
            return [each[:size] for each in iterables]
    return ()


class Chunk:
    """This is a task that makes several calls. Once it is over, its `rest` makes those that it has not."""

    def __init__(self, map: "Map", handle: Handle[bytes], rows: Rows) -> None:
        self.map = map
        self.handle = handle
        self.rows = rows
        self.results = Results([], {}, 0.0)
        self.rest: list[Chunk | Handle[Any]] = []
        self.failure: BaseException | None = None  # This is why there is no rest.

    def __iter__(self) -> Iterator[Any]:
        values, others, _ = self.results
        for place, value in enumerate(values) if others else ():
            other = others.get(place)
            if isinstance(other, Error):
                raise exception_for(other, self.handle._key)
            yield value if other is None else _decoded(other)
        yield from () if others else values
        if self.failure:
            raise self.failure


class Map:
    """This is what the chunks of one `map` share."""

    def __init__(self, function: KnownFunction) -> None:
        self.function = function
        self.is_abandoned = False


class Chunks:
    """These are one client's chunks. Whichever thread first finds that one is over submits its rest."""

    def __init__(self, submitter: Submitter, job: ClientJob) -> None:
        self._submitter = submitter
        self._job = job
        self._lock = threading.RLock()
        self._open: dict[Chunk, None] = {}

    def map(self, function: Any, columns: Sequence[Sequence[Any]], options: Options) -> Iterator[Any]:
        submitter, everything = self._submitter, Rows(columns)
        first, rest = everything.part(0, _TRIAL_CALLS), everything.part(_TRIAL_CALLS, everything.size)
        submitter.expect_many(function)
        singles = [submitter.call(function, args, {}, options)[0] for args in first.arguments()]
        known = submitter.known(function, options)
        if known is None or (rows := self._rows(rest, known)) is None:
            singles += [submitter.call(function, args, {}, options)[0] for args in rest.arguments()]
            return self._results(deque(singles), None)
        _is_done_soon(singles[-1], rows)
        map, timed = Map(known), 0
        for start in range(0, rows.size, _FEWEST_IN_CHUNK):
            while timed < len(singles) and singles[timed].done():
                timed += 1
            first_timed = max(0, timed - _TRIAL_CALLS)
            latest = [each._seconds for each in singles[first_timed : first_timed + _TIMED_CALLS] if each._seconds]
            if latest and (size := _chunk_size(min(latest))):
                return self._results(deque([*singles, *self._begin(map, rows.part(start, rows.size), size)]), map)
            singles += submitter.call_known(known, rows.part(start, start + _FEWEST_IN_CHUNK).payloads(), False)
        return self._results(deque(singles), map)

    def finish(self) -> None:
        """Wait until all that remains of the maps is single calls."""
        while chunks := list(self._open):
            for chunk in chunks:
                self._conclude(chunk)

    def abandon(self) -> None:
        for chunk in list(self._open):  # A thread that has the lock may be waiting for room in the queue.
            chunk.map.is_abandoned = True

    def _rows(self, rows: Rows, known: KnownFunction) -> Rows | None:
        """Take the arguments as they are now. Give None unless they are small plain data that names no file."""
        kinds = {kind for column in rows.columns if type(column) is not range for kind in set(map(type, column))}
        if kinds <= _NUMBERS:
            return rows
        if self._submitter.names_files(rows.arguments()):
            return None
        pickler, payloads = _PlainPickler(file := io.BytesIO(), 5), []
        for args in rows.arguments():
            try:
                pickler.dump((args, {}))
            except (pickle.PicklingError, RecursionError):
                return None
            shared = known.fingerprint.mutable and not known.fingerprint.mutable.isdisjoint(pickler.memo.copy())
            if shared or file.tell() > INLINE_BYTES:
                return None
            payloads.append(file.getvalue())
            pickler.clear_memo()
            file.seek(0)
            file.truncate()
        return Rows([payloads], are_pickled=True)

    def _begin(self, map: Map, rows: Rows, size: int) -> list[Chunk | Handle[Any]]:
        """Submit calls in chunks. If there would be many, time one first, since a single call is mostly overhead."""
        if rows.size < 2 * _ENOUGH_CHUNKS * size:
            return self._submit(map, rows, size)
        first, rest = self._submit(map, rows.part(0, size), size), rows.part(size, rows.size)
        if isinstance(chunk := first[0], Chunk) and _is_done_soon(chunk.handle, rest):
            self._conclude(chunk)
            if done := len(chunk.results.values):
                size = max(size, min(_chunk_size(chunk.results.seconds / done), rest.size // _ENOUGH_CHUNKS))
        return first + self._submit(map, rest, size)

    def _submit(self, map: Map, rows: Rows, size: int) -> list[Chunk | Handle[Any]]:
        """Submit calls in chunks of at most that size, or with a size of 0 singly."""
        if size < _FEWEST_IN_CHUNK:
            return [*self._submitter.call_known(map.function, rows.payloads(), in_chunks=False)]
        pieces: list[Chunk | Handle[Any]] = []
        for part in (rows.part(start, start + size) for start in range(0, rows.size, size)):
            if len(payload := part.payload()) > INLINE_BYTES:
                pieces += self._submit(map, part, part.size // (len(payload) // INLINE_BYTES + 1))
                continue
            [handle] = self._submitter.call_known(map.function, [payload], in_chunks=True)
            pieces.append(chunk := Chunk(map, handle, part))
            with self._lock:
                self._open[chunk] = None
            handle.add_done_callback(lambda _, chunk=chunk: self._conclude(chunk))  # type: ignore[misc]
        return pieces

    def _conclude(self, chunk: Chunk) -> None:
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

    def _submit_rest(self, chunk: Chunk) -> list[Chunk | Handle[Any]]:
        try:
            chunk.results = pickle.loads(chunk.handle.result())
        except CancelledError:
            raise
        except Exception:  # Only single calls can tell which of them is to blame.
            size = 0
        else:
            size = min(done := len(chunk.results.values), _chunk_size(chunk.results.seconds / done))
        if not (rest := chunk.rows.part(len(chunk.results.values), chunk.rows.size)).size:
            return []
        if chunk.map.is_abandoned:
            raise CancelledError
        return self._submit(chunk.map, rest, size)

    def _results(self, pieces: deque[Chunk | Handle[Any]], map: Map | None) -> Iterator[Any]:
        try:
            while pieces:
                if isinstance(pieces[0], Chunk):
                    self._conclude(pieces[0])
                    chunk: Any = pieces.popleft()
                    pieces.extendleft(reversed(chunk.rest))
                    yield from chunk
                else:
                    read_ahead(pieces)
                    ready = [pieces[0].result()]
                    pieces.popleft()
                    yield ready.pop()
        finally:
            if map:
                map.is_abandoned = True
            self._job.cancel(_handles(pieces), running=False, wait=False)


class _PlainPickler(pickle.Pickler):
    """This refuses all but atoms and the built-in containers, for which pickle does not ask."""

    def reducer_override(self, value: object) -> Any:
        raise pickle.PicklingError


def _is_done_soon(handle: Handle[Any], waiting: Rows) -> bool:
    with changed:
        return changed.wait_for(handle.done, max(_TRIAL_SECONDS, waiting.size * _TRIAL_SECONDS_PER_ITEM))


def _decoded(data: bytes) -> object:
    return unpickling.loads(data) if data.startswith(pickle.PROTO) else from_parts(Value(NPY, "ndarray", 0), [data])


def _chunk_size(seconds: float) -> int:
    """Say how many calls of that length make a chunk, or give 0 if they are better off single."""
    size = int(CHUNK_SECONDS / 10 / (seconds + 1e-7))
    return size if size >= _FEWEST_IN_CHUNK else 0


def _handles(pieces: Iterable[Chunk | Handle[Any]]) -> Iterator[Handle[Any]]:
    for piece in pieces:
        yield from [piece.handle, *_handles(piece.rest)] if isinstance(piece, Chunk) else [piece]

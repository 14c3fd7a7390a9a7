"""Fetching blocks from other machines, and serving ours to them.

The receiver asks for everything, and the sender keeps no state, so a lost message or a relay needs no special care. One
request names many small blocks or a part of a large one, and several are on their way at once. Their size and number
follow the link's speed, so that little is ever queued ahead of the heartbeat, and a link that is slower than zlib gets
them compressed. Every block is checked against its key, wherever it came from. A fetch costs a round trip, so a few new
blocks come unasked with the question that names them (`Scanner.small_blocks`).

A fetch is ordinary blocking code in the thread that wants the blocks. The event loop only carries its messages.
"""

import contextlib
import functools
import itertools
import queue
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from clusterctl.base.limits import CHUNK_BYTES, KIB, MIB
from clusterctl.protocol.codec import Message
from clusterctl.protocol.node import Peer
from clusterctl.protocol.trees import ABSENT, GivePieces, Piece, Pieces
from clusterctl.trees.entries import HOLE, UNKNOWN_SIZE, Block, key_of
from clusterctl.trees.lent import BlockSource

T = TypeVar("T")
# A link that is fast enough gets more requests at once, so that it stays busy while a block is checked and written.
_FEWEST_REQUESTS, _MOST_REQUESTS = 4, 12
_FIRST_BYTES, _FEWEST_BYTES = 64 * KIB, 16 * KIB
# Naming a block costs about this much, so a request for tiny ones is bounded too.
_NAME_BYTES = 64
_MOST_PIECES = 2000
_QUEUED_SECONDS = 0.25
_ASK_AGAIN_SECONDS = 1.5
_LONGEST_WAITS = 4  # Each silence adds that time to the wait, up to this many times.
# Below this many bytes a second, zlib at its quickest keeps well ahead of the link.
_SLOW_RATE = 15e6
# A reply is compressed only if this many of its bytes, in that many stretches, shrink by a tenth.
_SAMPLE_BYTES, _SAMPLES = 16 * KIB, 8
_FETCHES_PER_PEER = 4
_PEERS_REMEMBERED = 1024
# A disk that hangs holds up at most this many threads.
_MOST_SERVED = 256
# A block that a tree has several times is fetched once, as long as all such blocks fit in this.
_REPEATED_BYTES = 64 * MIB


class Unavailable(OSError):
    """A block cannot be had, or is not what its key says. Usually its file has changed since it was scanned."""

    def __init__(self, key: str) -> None:
        super().__init__(f"the block {key} is no longer there")


class Abandoned(OSError):
    """Nobody waits for the fetch any more, or its sender has gone."""


class Origin:
    """Says whom a fetch asks, and what it does about trouble. This one has a single holder."""

    def __init__(self, holder: Peer, is_abandoned: Callable[[], object] = lambda: False) -> None:
        self.holder = holder
        self.is_abandoned = is_abandoned

    def begin(self, total: int) -> None:
        """Note that this many bytes have to travel."""

    def on_block(self, size: int) -> None:
        """Note that a block has arrived."""

    def on_silence(self, times: int) -> None:
        """Note that the holder has not answered that many times in a row. It may come back, so it is asked again."""

    def on_missing(self, key: str) -> None:
        """Raise, or return to have the block asked for again."""
        raise Unavailable(key)


class _Pace:
    """What is known of the link to one peer."""

    def __init__(self) -> None:
        self.request_bytes = _FIRST_BYTES
        self.window = _FEWEST_REQUESTS
        self.is_slow = False
        self.turns = threading.Semaphore(_FETCHES_PER_PEER)

    def note(self, size: int, wire_size: int, seconds: float, serving_seconds: float = 0.0) -> None:
        """Adjust the requests to a reply that took so long, of which the holder spent `serving_seconds` on it."""
        if seconds < _QUEUED_SECONDS / 2:
            self.request_bytes = min(max(2 * size, self.request_bytes), CHUNK_BYTES)
            if wire_size > CHUNK_BYTES // 2:
                self.window = min(self.window + 1, _MOST_REQUESTS)
        elif seconds > _QUEUED_SECONDS:
            self.request_bytes = max(min(size, self.request_bytes) // 2, _FEWEST_BYTES)
            self.window = _FEWEST_REQUESTS
        travel = seconds - serving_seconds  # Or the time that zlib takes would pass for a reason to go on using it.
        if travel > _QUEUED_SECONDS / 4 or wire_size > _FIRST_BYTES:  # Otherwise it shows only the latency.
            self.is_slow = self.window * wire_size < _SLOW_RATE * travel


_Arrival = tuple[Pieces, bytes | memoryview, float]
Reply = Callable[[Message, bytes], object]


class Loop(Protocol):
    def in_thread(self, work: Callable[[], T], then: Callable[[T | Exception], object]) -> None: ...


class BlockExchange:
    """One process's blocks, and its fetches. `send` must be safe to call from any thread."""

    def __init__(self, send: Callable[[Peer, Message], object], *sources: BlockSource) -> None:
        self.send = send
        self.sources = sources
        self._lock = threading.Lock()
        self._serving = 0
        self.serials = itertools.count(int(time.time() * 1e6))  # A reply to an earlier process must match nothing.
        self.awaited: dict[int, queue.SimpleQueue[_Arrival]] = {}
        self.pace_of = functools.lru_cache(_PEERS_REMEMBERED)(lambda _: _Pace())

    def lend(self, source: BlockSource) -> None:
        with self._lock:
            self.sources = (*self.sources, source)

    def take_back(self, source: BlockSource) -> None:
        with self._lock:
            self.sources = tuple(each for each in self.sources if each is not source)

    @contextlib.contextmanager
    def lending(self, source: BlockSource) -> Iterator[None]:
        self.lend(source)
        try:
            yield
        finally:
            self.take_back(source)

    def serve(self, request: GivePieces) -> tuple[Pieces, bytes]:
        """Make the reply to another process's request."""
        sizes, parts, room, began = [], [], CHUNK_BYTES, time.monotonic()
        for key, offset, length in request.pieces:
            holding = (source.read(key, max(0, offset), max(0, min(length, room))) for source in self.sources)
            data, size = next(filter(None, holding), (b"", ABSENT))
            sizes.append(size)
            parts.append(data)
            room -= len(data)
        data = b"".join(parts)
        wire = _compressed(data) if request.compress else data
        return Pieces(request.serial, sizes, len(wire) < len(data), time.monotonic() - began), wire

    def receive(self, message: GivePieces | Pieces, data: bytes | memoryview, reply: Reply, loop: Loop) -> None:
        """Take a datagram, on the event loop. A request is served in a thread, since the disk may be slow."""

        def on_served(served: tuple[Pieces, bytes] | Exception) -> None:
            self._serving -= 1
            if not isinstance(served, Exception):
                reply(*served)

        if isinstance(message, Pieces):
            if arrivals := self.awaited.get(message.serial):
                arrivals.put((message, data, time.monotonic()))
        elif self._serving < _MOST_SERVED:  # Its sender will ask again.
            self._serving += 1
            loop.in_thread(functools.partial(self.serve, message), on_served)

    def fetch_one(self, key: str, origin: Origin | None, *also: BlockSource) -> bytes:
        """Give a block whose size is not known, such as a tree's list of files."""
        if (data := _read_checked(key, (*also, *self.sources))) is not None:
            return data
        while origin:
            with contextlib.closing(_Requests(self, origin)) as requests:
                requests.send([Piece(key, 0, requests.pace.request_bytes)])
                if not (reply := requests.next_reply()):
                    continue
            _, [size], start = reply
            if size > len(start):
                return b"".join(self._pull([Block(key, size)], origin))
            if key_of(data := bytes(start)) == key:
                return data
            origin.on_missing(key)
        raise Unavailable(key)

    def fetch(self, blocks: Iterable[Block], origin: Origin | None, *also: BlockSource) -> Generator[bytes, None, None]:
        """Yield the blocks in order, from this process's sources and those given if they have them. A hole is empty."""
        blocks, sources = list(blocks), (*also, *self.sources)
        absent = [each for each in blocks if each.key != HOLE and each.size != UNKNOWN_SIZE]
        for source in sources:
            absent = [block for block in absent if not source.has(block.key)]
        repeated, travelling = _plan(absent)
        kept: dict[str, bytes] = {}
        with contextlib.closing(self._pull_in_turn(list(travelling), origin)) as arriving:
            for block in blocks:
                if block.key == HOLE:
                    yield b""
                elif travelling and travelling[0] == block:
                    travelling.popleft()
                    data = next(arriving)
                    if block.key in repeated:
                        kept[block.key] = data
                    yield data
                else:
                    yield kept.get(block.key) or self.fetch_one(block.key, origin, *also)

    def _pull_in_turn(self, blocks: Sequence[Block], origin: Origin | None) -> Generator[bytes, None, None]:
        if origin is None:
            raise Unavailable(blocks[0].key)
        with self.pace_of(origin.holder.name).turns:
            origin.begin(sum(block.size for block in blocks))
            for data in self._pull(blocks, origin):
                origin.on_block(len(data))
                yield data

    def _pull(self, blocks: Sequence[Block], origin: Origin) -> Iterator[bytes]:
        waiting = deque(blocks)
        while waiting:
            with contextlib.closing(_Requests(self, origin)) as requests:
                yield from _pull_from(requests, waiting)


class _Requests:
    """The requests that one fetch has open with the origin's present holder, oldest first."""

    def __init__(self, exchange: BlockExchange, origin: Origin) -> None:
        self.origin = origin
        self.open: dict[int, tuple[Sequence[Piece], float]] = {}  # Each has the time when it was sent, by serial.
        self._holder = origin.holder
        self.pace = exchange.pace_of(self._holder.name)
        self._exchange = exchange
        self._arrivals: queue.SimpleQueue[_Arrival] = queue.SimpleQueue()
        self._early: dict[int, _Arrival] = {}

    def send(self, pieces: Sequence[Piece]) -> None:
        serial = next(self._exchange.serials)
        self.open[serial] = pieces, time.monotonic()
        self._exchange.awaited[serial] = self._arrivals
        self._ask(serial)

    def next_reply(self) -> tuple[Sequence[Piece], Sequence[int], memoryview] | None:
        """Give the oldest request with its blocks' sizes and its data, or None if the origin has turned elsewhere."""
        serial, silences = next(iter(self.open)), 0
        while serial not in self._early:
            if self.origin.is_abandoned():
                raise Abandoned("nobody waits for the files any more")
            if self.origin.holder != self._holder:
                return None
            try:
                arrival = self._arrivals.get(timeout=_ASK_AGAIN_SECONDS * min(1 + silences, _LONGEST_WAITS))
                self._early[arrival[0].serial], silences = arrival, 0
            except queue.Empty:
                self.origin.on_silence(silences := silences + 1)
                for unanswered in sorted(self.open.keys() - self._early.keys()):
                    self._ask(unanswered)
        (pieces, sent), (reply, wire, arrived) = self.open.pop(serial), self._early.pop(serial)
        del self._exchange.awaited[serial]
        data = wire
        if reply.compressed:
            with contextlib.suppress(zlib.error):  # The blocks then fail their check.
                data = zlib.decompressobj().decompress(wire, CHUNK_BYTES)
        self.pace.note(len(data) + _NAME_BYTES * len(pieces), len(wire), arrived - sent, reply.seconds)
        sizes = reply.sizes if len(reply.sizes) == len(pieces) else [ABSENT] * len(pieces)
        return pieces, sizes, memoryview(data)

    def close(self) -> None:
        for serial in self.open:
            del self._exchange.awaited[serial]

    def _ask(self, serial: int) -> None:
        self._exchange.send(self._holder, GivePieces(serial, self.open[serial][0], self.pace.is_slow))


def _pull_from(requests: _Requests, waiting: deque[Block]) -> Iterator[bytes]:
    """Yield blocks and take them off the queue, until the holder lacks one or the origin turns to another."""
    uncut, parts = _cut(list(waiting), requests.pace), []
    while waiting:
        for request in itertools.islice(uncut, max(0, requests.pace.window - len(requests.open))):
            requests.send(request)
        if not (reply := requests.next_reply()):
            return
        pieces, sizes, data = reply
        for (key, offset, length), size in zip(pieces, sizes, strict=True):
            parts.append(data[:length])
            data = data[length:]
            if size == waiting[0].size and offset + length < size:
                continue
            if size != waiting[0].size or key_of(block := b"".join(parts)) != key:
                requests.origin.on_missing(key)
                return
            waiting.popleft()
            parts.clear()
            yield block


def _cut(blocks: Iterable[Block], pace: _Pace) -> Iterator[list[Piece]]:
    """Cut blocks into requests, each as large as the link allows at the time."""
    pieces: list[Piece] = []
    room = pace.request_bytes
    for key, size in blocks:
        offset = 0
        while offset < size:
            pieces.append(Piece(key, offset, length := min(size - offset, room)))
            offset += length
            room -= length + _NAME_BYTES
            if room <= 0 or len(pieces) == _MOST_PIECES:
                yield pieces
                pieces, room = [], pace.request_bytes
    if pieces:
        yield pieces


def _compressed(data: bytes) -> bytes:
    """Compress data if that makes it smaller. zlib is slowest on what it cannot shrink, so a sample goes first."""
    if len(data) > _SAMPLE_BYTES:
        starts = range(0, len(data), len(data) // _SAMPLES)
        sample = b"".join(data[start : start + _SAMPLE_BYTES // _SAMPLES] for start in starts)
        if len(zlib.compress(sample, 1)) > 0.9 * len(sample):
            return data
    return min(data, zlib.compress(data, 1), key=len)


def _plan(absent: Sequence[Block]) -> tuple[set[str], deque[Block]]:
    """Give the keys of the blocks to keep for when they come up again, and the blocks that have to travel."""
    repeated, room = set(), _REPEATED_BYTES
    for block, count in Counter(absent).items():
        if count > 1 and block.size <= room:
            repeated.add(block.key)
            room -= block.size
    travelling: deque[Block] = deque()
    seen = set()
    for block in absent:
        if block.key not in seen:
            travelling.append(block)
        if block.key in repeated:
            seen.add(block.key)
    return repeated, travelling


def _read_checked(key: str, sources: Iterable[BlockSource]) -> bytes | None:
    for source in sources:
        if (found := source.read(key)) and key_of(found[0]) == key:
            return found[0]
    return None

"""A transfer copies a large value from file to file in chunks, which the receiver asks for a few at a time.

A sender that pushed would have to know who has what, and would fill a slow link ahead of the heartbeat. Here the
receiver pulls: up to `WINDOW_CHUNKS` requests at once, for chunks that grow to 1 MiB or shrink with the link's speed.
The sender keeps no state and any request can be repeated, so a lost message, a change of holder and a relay through the
head need no special care.
"""

import functools
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from clusterctl.base.limits import CHUNK_BYTES, KIB
from clusterctl.protocol.codec import Message
from clusterctl.protocol.node import BlobMissing, Chunk, Fetch, Peer
from clusterctl.transport.coroutines import Clock, Coroutine
from clusterctl.transport.link import Data

WINDOW_CHUNKS = 4
FIRST_CHUNK_BYTES = 64 * KIB
# Each pull counts against this for its first chunk, so 8 large blobs travel at once, or up to 512 tiny ones.
STARTED_BYTES = 8 * FIRST_CHUNK_BYTES
# Chunks shrink on a slow link, so that little is ever queued ahead of the heartbeat.
SMALLEST_CHUNK_BYTES = 16 * KIB
QUEUED_SECONDS = 0.25
ASK_AGAIN_SECONDS = 1.5
# This many requests in a row may go unanswered before the head is asked who holds the value now.
SILENCES = 4
# Clients come and go, so the speeds of holders are remembered only up to this many.
REMEMBERED_HOLDERS = 1024

Reply = Callable[[Message, Data], object]


class BlobStore(Protocol):
    """A blob store names the file of each blob. A blob is written where `reserve` says, and appears with `add`."""

    def find(self, key: str) -> Path | None: ...
    def reserve(self, key: str, size: int) -> Path: ...
    def add(self, key: str) -> None: ...
    def discard(self, key: str) -> None: ...


class Disk:
    """A disk reads and writes the chunks of files. A simulation has one of its own."""

    def read(self, path: Path, offset: int, length: int) -> tuple[bytes, int]:
        """Return a chunk of a file, and the size of the whole."""
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset), os.fstat(file.fileno()).st_size

    def create(self, path: Path) -> int:
        return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)

    def write(self, file: int, offset: int, data: Data) -> None:
        if os.pwrite(file, data, offset) != len(data):
            raise OSError("no space left on the device")

    def close(self, file: int) -> None:
        os.close(file)


class PullFailed(NamedTuple):
    """Why a blob could not be copied. If both fields are empty, no holder answered."""

    missing: list[str]  # These holders said that they do not have it.
    error: OSError | None = None  # This kept it from being written here.


class _Pull:
    """A pull is one blob on its way here."""

    def __init__(self, key: str, holders: Sequence[Peer], wait: bool, size: int) -> None:
        self.key = key
        self.weight = min(max(size, KIB), FIRST_CHUNK_BYTES)
        self.holders = deque(holders)
        self.wait = wait
        self.callbacks: list[Callable[[PullFailed | None], object]] = []
        self.missing: list[str] = []
        self.file: int | None = None
        self.total: int | None = None
        self.asked: dict[int, tuple[int, float]] = {}  # Each open request has its length and time, by offset.
        self.next = 0
        self.heard = 0.0
        self.silences = 0


class Transfers:
    """Pulls blobs into one store, and serves that store's blobs to others."""

    def __init__(
        self, store: BlobStore, send: Callable[[Peer, Message], None], clock: Clock, disk: Disk | None = None
    ) -> None:
        self._disk = Disk() if disk is None else disk
        self._store = store
        self._send = send
        self._clock = clock
        self._pulls: dict[str, _Pull] = {}
        self._active: dict[str, _Pull] = {}
        self._weight = 0
        self._queue: deque[_Pull] = deque()
        self._awaited: dict[str, Callable[[], None]] = {}
        self._chunk_bytes: dict[str, int] = {}
        self._served = 0.0

    def pull(
        self,
        key: str,
        holders: Sequence[Peer],
        then: Callable[[PullFailed | None], object],
        wait: bool = False,
        size: int = FIRST_CHUNK_BYTES,
    ) -> None:
        """Copy a blob here, once however many want it. With `wait`, keep asking until its holder has written it."""
        if key not in self._pulls:
            if not holders:
                then(PullFailed([]))
                return
            self._pulls[key] = _Pull(key, holders, wait, size)
            self._queue.append(self._pulls[key])
        pull = self._pulls[key]
        pull.callbacks.append(then)
        # The holders that it began with may be gone, like a client that was killed.
        pull.holders += [holder for holder in holders if holder not in pull.holders and holder.name not in pull.missing]
        self._start()

    def pull_all(self, sizes: Mapping[str, int], holder: Peer) -> Coroutine[dict[str, PullFailed]]:
        """Copy blobs of about these sizes here from one holder, and return the failures by key."""
        outcomes: dict[str, PullFailed | None] = {}
        for key, size in sizes.items():
            self.pull(key, [holder], functools.partial(outcomes.__setitem__, key), size=size)
        while len(outcomes) < len(sizes):
            yield
        return {key: failure for key, failure in outcomes.items() if failure}

    def cancel(self, matches: Callable[[str], bool]) -> None:
        """Give up pulling, or waiting to serve, the blobs whose keys match."""
        for key in [key for key in self._awaited if matches(key)]:
            del self._awaited[key]
        for pull in reversed([pull for key, pull in self._pulls.items() if matches(key)]):  # The queued go first.
            self._finish(pull, PullFailed([]))

    def offer(self, key: str) -> None:
        """Serve a blob that has just been written, if a peer is waiting for it."""
        if serve := self._awaited.pop(key, None):
            serve()

    def busy(self, now: float) -> bool:
        """Return whether anything is being fetched, or has just been served."""
        return bool(self._active) or now - self._served < QUEUED_SECONDS

    def tick(self) -> None:
        """Ask the next holder for each blob whose holder is silent, or else give up."""
        now = self._clock()
        for pull in list(self._active.values()):
            if now - pull.heard > ASK_AGAIN_SECONDS * (1 if pull.wait else 1 + pull.silences):
                pull.silences += 1
                if pull.silences > SILENCES and not pull.wait:
                    self._finish(pull, PullFailed(pull.missing))
                else:
                    pull.holders.rotate(-1)
                    self._ask_again(pull)

    def receive(self, message: Message, data: Data, sender: str, reply: Reply) -> None:
        """Handle a datagram from another store."""
        if isinstance(message, Fetch):
            self._serve(message, reply)
        elif isinstance(message, Chunk) and message.key in self._active:
            pull = self._active[message.key]
            try:
                self._take(pull, message, data, sender)
            except OSError as error:
                self._finish(pull, PullFailed([], error))
        elif isinstance(message, BlobMissing) and message.key in self._active:
            pull = self._active[message.key]
            if sender not in pull.missing:
                pull.missing.append(sender)
                pull.holders = deque(holder for holder in pull.holders if holder.name != sender)
                self._ask_again(pull)

    def _serve(self, request: Fetch, reply: Reply) -> None:
        place, self._served = self._store.find(request.key), self._clock()
        if place:
            try:
                data, total = self._disk.read(place, request.offset, min(request.length, CHUNK_BYTES))
            except OSError:
                reply(BlobMissing(request.key), b"")
            else:
                reply(Chunk(request.key, request.offset, total), data)
        elif request.wait:
            self._awaited[request.key] = lambda: self._serve(request, reply)
        else:
            reply(BlobMissing(request.key), b"")

    def _start(self) -> None:
        while self._queue and (self._weight < STARTED_BYTES or self._queue[0].wait):
            pull = self._queue.popleft()
            if self._pulls.get(pull.key) is pull:
                self._active[pull.key] = pull
                self._weight += pull.weight
                self._ask_again(pull)

    def _ask_again(self, pull: _Pull) -> None:
        if not pull.holders:
            self._finish(pull, PullFailed(pull.missing))
            return
        pull.heard = self._clock()
        for offset, (length, _) in pull.asked.items():
            self._send(pull.holders[0], Fetch(pull.key, offset, length, pull.wait))
        self._ask(pull)

    def _ask(self, pull: _Pull) -> None:
        """Fill the window of requests. The first is sent alone, since its reply gives the size."""
        holder = pull.holders[0]
        length = self._chunk_bytes.get(holder.name, FIRST_CHUNK_BYTES)
        while len(pull.asked) < WINDOW_CHUNKS and pull.next < (1 if pull.total is None else pull.total):
            pull.asked[pull.next] = length, self._clock()
            self._send(holder, Fetch(pull.key, pull.next, length, pull.wait))
            pull.next += length

    def _take(self, pull: _Pull, chunk: Chunk, data: Data, sender: str) -> None:
        """Write a chunk that was asked for, and fit the size of later chunks to the sender's speed."""
        if chunk.offset not in pull.asked or len(data) != min(pull.asked[chunk.offset][0], chunk.total - chunk.offset):
            return
        length, asked = pull.asked.pop(chunk.offset)
        pull.heard, pull.silences = self._clock(), 0
        if pull.file is None:
            pull.total = chunk.total
            pull.file = self._disk.create(self._store.reserve(pull.key, chunk.total))
        self._disk.write(pull.file, chunk.offset, data)
        if len(self._chunk_bytes) > REMEMBERED_HOLDERS:
            self._chunk_bytes.clear()
        if pull.heard - asked < QUEUED_SECONDS / 2:
            self._chunk_bytes[sender] = min(max(2 * len(data), length), CHUNK_BYTES)
        elif pull.heard - asked > QUEUED_SECONDS and not pull.wait:
            self._chunk_bytes[sender] = max(length // 2, SMALLEST_CHUNK_BYTES)
        self._ask(pull)
        if not pull.asked:
            self._store.add(pull.key)
            self._finish(pull, None)

    def _finish(self, pull: _Pull, failure: PullFailed | None) -> None:
        if self._pulls.pop(pull.key, None) is None:
            return
        if self._active.pop(pull.key, None):
            self._weight -= pull.weight
        if pull.file is not None:
            self._disk.close(pull.file)
        if failure and pull.total is not None:
            self._store.discard(pull.key)
        for callback in pull.callbacks:
            callback(failure)
        self._start()

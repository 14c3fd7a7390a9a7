"""Copying files between stores in chunks, which the receiver asks for a few at a time.

The sender keeps no state and any request can be repeated, so lost messages and relays need no special care.
"""

import os
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from clusterctl.base.limits import CHUNK_BYTES, KIB
from clusterctl.protocol.codec import Message
from clusterctl.protocol.node import BlobMissing, Chunk, Fetch, Peer
from clusterctl.transport.link import Data

WINDOW_CHUNKS = 4
PULLS_AT_ONCE = 8
# Chunks shrink on a slow link, so that little is ever queued ahead of the heartbeat.
SMALLEST_CHUNK_BYTES = 16 * KIB
QUEUED_SECONDS = 0.25
ASK_AGAIN_SECONDS = 1.5
# Requests in a row that may go unanswered before the head is asked who holds the value now.
SILENCES = 4


class BlobStore(Protocol):
    def find(self, key: str) -> Path | None: ...
    def reserve(self, key: str, size: int) -> Path: ...
    def add(self, key: str) -> None: ...
    def discard(self, key: str) -> None: ...


class PullFailed(NamedTuple):
    missing: list[str]  # Holders that said they do not have it.
    error: OSError | None = None  # Why it could not be written here.


class _Pull:
    def __init__(self, key: str, holders: Sequence[Peer], wait: bool) -> None:
        self.key = key
        self.holders = deque(holders)
        self.wait = wait
        self.callbacks: list[Callable[[PullFailed | None], object]] = []
        self.missing: list[str] = []
        self.file: int | None = None
        self.total: int | None = None
        self.asked: dict[int, tuple[int, float]] = {}  # Offset: length, and when.
        self.next = 0
        self.heard = 0.0
        self.silences = 0


class Transfers:
    def __init__(self, store: BlobStore, post: Callable[[Peer, Message], None], clock: Callable[[], float]) -> None:
        self._store = store
        self._post = post
        self._clock = clock
        self._pulls: dict[str, _Pull] = {}
        self._active: dict[str, _Pull] = {}
        self._queue: deque[_Pull] = deque()
        self._awaited: dict[str, Callable[[], None]] = {}
        self._chunk_bytes: dict[str, int] = {}
        self._served = 0.0

    def pull(
        self, key: str, holders: Sequence[Peer], then: Callable[[PullFailed | None], object], wait: bool = False
    ) -> None:
        """Copy a value here, once however many want it. With `wait`, keep asking until its holder has written it."""
        if key not in self._pulls and not holders:
            then(PullFailed([]))
            return
        if key not in self._pulls:
            self._pulls[key] = _Pull(key, holders, wait)
            self._queue.append(self._pulls[key])
        self._pulls[key].callbacks.append(then)
        self._start()

    def cancel(self, matches: Callable[[str], bool]) -> None:
        for key in [key for key in self._awaited if matches(key)]:
            del self._awaited[key]
        for pull in [pull for key, pull in self._pulls.items() if matches(key)]:
            self._finish(pull, PullFailed([]))

    def offer(self, key: str) -> None:
        """A value has been written that a peer may be waiting for."""
        if serve := self._awaited.pop(key, None):
            serve()

    def busy(self, now: float) -> bool:
        """Whether anything is being fetched, or has just been served."""
        return bool(self._active) or now - self._served < QUEUED_SECONDS

    def tick(self) -> None:
        now = self._clock()
        for pull in list(self._active.values()):
            if now - pull.heard > ASK_AGAIN_SECONDS * (1 if pull.wait else 1 + pull.silences):
                pull.silences += 1
                if pull.silences > SILENCES and not pull.wait:
                    self._finish(pull, PullFailed(pull.missing))
                else:
                    pull.holders.rotate(-1)
                    self._ask_again(pull)

    def receive(self, message: Message, data: Data, sender: str, reply: Callable[[Message, Data], object]) -> None:
        if isinstance(message, Fetch):
            self._serve(message, reply)
        elif isinstance(message, Chunk) and (pull := self._active.get(message.key)):
            try:
                self._take(pull, message, data, sender)
            except OSError as error:
                self._finish(pull, PullFailed([], error))
        elif (
            isinstance(message, BlobMissing) and (pull := self._active.get(message.key)) and sender not in pull.missing
        ):
            pull.missing.append(sender)
            pull.holders = deque(holder for holder in pull.holders if holder.name != sender)
            self._ask_again(pull)

    def _serve(self, request: Fetch, reply: Callable[[Message, Data], object]) -> None:
        path, self._served = self._store.find(request.key), self._clock()
        if not path and request.wait:
            self._awaited[request.key] = lambda: self._serve(request, reply)
            return
        try:
            with open(path or "", "rb", buffering=0) as file:
                data = os.pread(file.fileno(), min(request.length, CHUNK_BYTES), request.offset)
                reply(Chunk(request.key, request.offset, os.fstat(file.fileno()).st_size), data)
        except OSError:
            reply(BlobMissing(request.key), b"")

    def _start(self) -> None:
        while self._queue and (len(self._active) < PULLS_AT_ONCE or self._queue[0].wait):
            pull = self._queue.popleft()
            if self._pulls.get(pull.key) is pull:
                self._active[pull.key] = pull
                self._ask_again(pull)

    def _ask_again(self, pull: _Pull) -> None:
        if not pull.holders:
            self._finish(pull, PullFailed(pull.missing))
            return
        pull.heard = self._clock()
        for offset, (length, _) in pull.asked.items():
            self._post(pull.holders[0], Fetch(pull.key, offset, length, pull.wait))
        self._ask(pull)

    def _ask(self, pull: _Pull) -> None:
        holder = pull.holders[0]
        length = self._chunk_bytes.get(holder.name, 4 * SMALLEST_CHUNK_BYTES)
        while len(pull.asked) < WINDOW_CHUNKS and pull.next < (1 if pull.total is None else pull.total):
            pull.asked[pull.next] = length, self._clock()
            self._post(holder, Fetch(pull.key, pull.next, length, pull.wait))
            pull.next += length

    def _take(self, pull: _Pull, chunk: Chunk, data: Data, sender: str) -> None:
        if chunk.offset not in pull.asked or len(data) != min(pull.asked[chunk.offset][0], chunk.total - chunk.offset):
            return
        length, asked = pull.asked.pop(chunk.offset)
        pull.heard, pull.silences = self._clock(), 0
        if pull.file is None:
            pull.total = chunk.total
            pull.file = os.open(self._store.reserve(pull.key, chunk.total), os.O_WRONLY | os.O_CREAT, 0o600)
        if os.pwrite(pull.file, data, chunk.offset) != len(data):
            raise OSError("no space left on the device")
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
        self._active.pop(pull.key, None)
        if pull.file is not None:
            os.close(pull.file)
        if failure and pull.total is not None:
            self._store.discard(pull.key)
        for callback in pull.callbacks:
            callback(failure)
        self._start()

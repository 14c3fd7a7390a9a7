"""A node keeps each file of a data set once, and gives tasks a read-only tree of hard links to those files."""

import contextlib
import functools
import heapq
import itertools
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import check_room, free_bytes, private_folder, remove, tree
from clusterctl.base.limits import DATA_SECONDS, MIB
from clusterctl.data.blobs import BlobDirectory, apply_metadata, checked
from clusterctl.data.datasets import blocks_of, fingerprint, read_data_manifest
from clusterctl.node.directories import JobDirectories
from clusterctl.node.store import Blocks
from clusterctl.protocol.answers import RequestError, host_trouble, unavailable
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.node import COMPLETE, FETCHING, GIVEN_UP, DataProgress, DataSource, FindData, Peer
from clusterctl.protocol.stored import HEAD, DataFile, DataSet, Error, File, Spec
from clusterctl.transport.coroutines import Coroutine, Memo, answer_to, run_in_thread
from clusterctl.transport.link import Link
from clusterctl.transport.loop import EventLoop
from clusterctl.transport.transfers import Extent, PullFailed, Transfers

REPORT_SECONDS = 0.5
# A node that has caught up with the one before it asks again after this long.
_CATCH_UP_SECONDS = 0.05
_PENDING_BYTES, _PENDING_BLOCKS = 16 * MIB, 512
# Whoever was writing a partial file this long ago has died.
_ABANDONED_SECONDS = 3600.0


class _Tree(NamedTuple):
    """This describes one version of a data set that is here."""

    source: str
    manifest: str
    entries: Sequence[DataFile]


class DataSets:
    """This brings data sets to a node, one at a time. A node on the head's machine has no `folder` for their trees."""

    def __init__(
        self,
        loop: EventLoop,
        link: Link,
        transfers: Transfers,
        directories: JobDirectories,
        blocks: Blocks,
        peer: Peer,
        cache: Path,
        folder: Path,
    ) -> None:
        self._loop = loop
        self._link = link
        self._transfers = transfers
        self._directories = directories
        self._blocks = blocks
        self._peer = peer
        self._files = BlobDirectory(cache)
        self._folder = folder
        self._places: Memo[tuple[int, DataSet], str] = Memo()
        self._users: dict[tuple[int, DataSet], Path] = {}  # Each job's data set has this tree.
        self._trees: dict[Path, _Tree] = {}  # The one used longest ago comes first.
        self._names = itertools.count(1)
        self._busy = False

    def places(self, spec: Spec) -> Coroutine[list[str]]:
        """Give the place of each of a spec's data sets, once all are here."""
        places = []
        for data in spec.data:
            places.append((yield from self._places.get((job_of(spec.id), data), self._bring(spec.id, data))))
        return places

    def prune(self, specs: Iterable[Spec]) -> None:
        """Keep the trees that these specs use, and the latest of each data set."""
        wanted = {(job_of(spec.id), data) for spec in specs for data in spec.data}
        self._places.keep(wanted.__contains__)
        self._users = {key: root for key, root in self._users.items() if key in wanted}
        latest = {each.source: root for root, each in self._trees.items()}
        if not self._busy and (stale := self._trees.keys() - self._users.values() - set(latest.values())):
            files = [entry.file.key for root in stale for entry in self._trees.pop(root).entries if entry.file.key]
            self._busy = True
            self._loop.in_thread(lambda: self._drop(stale, files), lambda _: setattr(self, "_busy", False))

    def trim(self) -> None:
        if not self._busy:
            self._loop.in_thread(lambda: self._evict(0, set()))

    def _bring(self, spec: int, data: DataSet) -> Coroutine[str]:
        try:
            seen = yield from run_in_thread(self._loop, lambda: fingerprint(data.path))
            if not (manifest := (yield from answer_to(self._link, FindData(spec, data, seen))).text):
                return data.path
            root = next((root for root, each in reversed(self._trees.items()) if each.manifest == manifest), None)
            if root:
                self._users[job_of(spec), data] = root
                self._trees[root] = self._trees.pop(root)
            if root and (
                yield from run_in_thread(self._loop, functools.partial(_is_intact, root, self._trees[root].entries))
            ):
                self._tell(spec, data, COMPLETE)
            else:
                root = yield from self._build(spec, data, manifest)
        except OSError as error:
            raise RequestError(host_trouble(f"store the data set {data.path}", error)) from None
        return str(root / os.path.basename(data.path))

    def _build(self, spec: int, data: DataSet, manifest: str) -> Coroutine[Path]:
        path = yield from self._directories.fetch_blob(manifest)
        entries = yield from run_in_thread(self._loop, lambda: read_data_manifest(path))
        while self._busy:
            yield
        self._busy, root = True, self._folder / str(next(self._names))
        lacking: list[DataFile] = []
        try:
            lacking = yield from run_in_thread(self._loop, lambda: self._take_stock(entries))
            if free_bytes(self._files.path) < (size := sum(entry.file.size for entry in lacking)):
                idle = list(self._trees.keys() - self._users.values())
                self._trees = {root: each for root, each in self._trees.items() if root not in idle}
                yield from run_in_thread(self._loop, lambda: self._make_room(idle, size, entries))
            wanted = yield from run_in_thread(self._loop, lambda: self._begin(lacking))
            yield from _Download(
                self._link, self._transfers, self._blocks, wanted, DataProgress(spec, data, self._peer, FETCHING)
            ).run()
            yield from run_in_thread(self._loop, lambda: self._finish(lacking, entries, root))
        except BaseException:
            self._loop.in_thread(lambda: self._drop([root], [], lacking), lambda _: setattr(self, "_busy", False))
            self._tell(spec, data, GIVEN_UP)
            raise
        self._trees[root], self._users[job_of(spec), data] = _Tree(data.path, manifest, entries), root
        self._busy = False
        self._tell(spec, data, COMPLETE)
        return root

    def _tell(self, spec: int, data: DataSet, stage: int) -> None:
        self._link.ask(DataProgress(spec, data, self._peer, stage), lambda _: None)

    # These run in a thread, one at a time.

    def _take_stock(self, entries: Sequence[DataFile]) -> list[DataFile]:
        """Note the blocks that are here, and give the files that are not. One that a task has changed is dropped."""
        private_folder(self._files.path)
        lacking: dict[str, DataFile] = {}
        held: dict[str, Extent] = {}
        for entry in itertools.chain(*[each.entries for each in list(self._trees.values())], entries):
            if entry.file.key and _matches(path := self._files.path / checked(entry.file.key), entry.file):
                held |= {key: Extent(path, start, size) for key, start, size in blocks_of(entry)}
        for entry in entries:
            if entry.file.key and not _matches(self._files.path / entry.file.key, entry.file):
                lacking[entry.file.key] = entry
        self._blocks.held = held
        return list(lacking.values())

    def _make_room(self, roots: list[Path], size: int, entries: Sequence[DataFile]) -> None:
        self._drop(roots, [])
        self._evict(size, {entry.file.key for entry in entries})
        check_room(self._files.path, size)

    def _evict(self, size: int, keep: set[str]) -> None:
        """Remove the files that no tree has: the old ones, and then as many as it takes to make room for that size."""
        now = time.time()
        for name, found in sorted(self._files.listing().items(), key=lambda file: file[1].st_ctime):
            partial = name.endswith(".partial")
            old = now - found.st_ctime > (_ABANDONED_SECONDS if partial else DATA_SECONDS)
            if (
                found.st_nlink == 1
                and name not in keep
                and (old or (not partial and free_bytes(self._files.path) < size))
            ):
                remove(self._files.path / name)

    def _begin(self, lacking: Sequence[DataFile]) -> dict[str, Extent]:
        """Make the partial files, and give a place for each block that has to be pulled."""
        wanted: dict[str, Extent] = {}
        for entry in lacking:
            partial = self._files.reserve(entry.file.key)
            partial.touch(0o600)
            for key, start, size in blocks_of(entry):
                if key not in self._blocks.held or not self._blocks.held[key].path.exists():
                    wanted.setdefault(key, Extent(partial, start, size))
        return wanted

    def _finish(self, lacking: Sequence[DataFile], entries: Sequence[DataFile], root: Path) -> None:
        """Copy the blocks that were here already, put the files in place, and link them into a new tree."""
        held = self._blocks.held
        for entry in lacking:
            partial = self._files.reserve(entry.file.key)
            with partial.open("r+b") as target:
                for key, start, size in blocks_of(entry):
                    if held[key] != (partial, start, size):
                        with held[key].path.open("rb") as source:
                            os.pwrite(target.fileno(), os.pread(source.fileno(), size, held[key].start), start)
        for entry in lacking:
            apply_metadata(self._files.reserve(entry.file.key), _read_only(entry.file))
            self._files.add(entry.file.key)
            path = self._files.path / entry.file.key
            held.update((key, Extent(path, start, size)) for key, start, size in blocks_of(entry))
        root.mkdir(parents=True)
        for file in (entry.file for entry in entries):
            if file.is_folder:
                (root / file.path).mkdir()
            elif file.link:
                (root / file.path).symlink_to(file.link)
            else:
                (root / file.path).hardlink_to(self._files.path / file.key)
        for file in (entry.file for entry in entries if entry.file.is_folder):
            apply_metadata(root / file.path, _read_only(file))
        root.chmod(0o555)

    def _drop(self, roots: Iterable[Path], files: Iterable[str], partial: Iterable[DataFile] = ()) -> None:
        """Remove trees, those of the files that no other tree has, and partial files."""
        for root in roots:
            remove(root)
        for key in files:
            with contextlib.suppress(OSError):
                if (self._files.path / key).stat().st_nlink == 1:
                    self._files.remove(key)
        for entry in partial:
            self._files.discard(entry.file.key)


class _Download:
    """A download pulls blocks in order from the member that the head names, which may still be pulling them itself."""

    def __init__(
        self, link: Link, transfers: Transfers, blocks: Blocks, wanted: dict[str, Extent], progress: DataProgress
    ) -> None:
        self._progress = progress._replace(total=sum(extent.size for extent in wanted.values()))
        self._link = link
        self._transfers = transfers
        self._blocks = blocks
        self._wanted = wanted
        self._queue = list(enumerate(wanted))  # This is a heap.
        self._pending: dict[str, int] = {}  # Each block that is on its way has its size.
        self._done = 0
        self._shunned: set[str] = set()
        self._resume_at = 0.0
        self._source: DataSource | None = None
        self._failure: Exception | None = None

    def run(self) -> Coroutine[None]:
        progress, asked = self._progress, 0.0
        self._blocks.expected = self._wanted
        try:
            while self._queue or self._pending:
                if self._failure:
                    raise self._failure
                if time.monotonic() - asked > REPORT_SECONDS and self._link.connected:
                    asked = time.monotonic()
                    self._link.ask(progress._replace(done=self._done, shunned=sorted(self._shunned)), self._on_answer)
                self._pull_more()
                yield
        finally:
            self._transfers.cancel(self._wanted.__contains__)

    def _on_answer(self, answer: DataSource | Error) -> None:
        if isinstance(answer, Error):
            self._failure = RequestError(answer)
        else:
            self._source = answer

    def _pull_more(self) -> None:
        source, pending = self._source, self._pending
        if source is None or source.holder.name in self._shunned or time.monotonic() < self._resume_at:
            return
        room = _PENDING_BYTES - sum(pending.values())
        while self._queue and room > 0 and len(pending) < _PENDING_BLOCKS:
            place, key = heapq.heappop(self._queue)
            size = pending[key] = self._wanted[key].size
            room -= size
            self._transfers.pull(
                key, [source.holder], functools.partial(self._on_pulled, place, key, source), size=size
            )

    def _on_pulled(self, place: int, key: str, source: DataSource, failure: PullFailed | None) -> None:
        size = self._pending.pop(key)
        if failure is None:
            self._done += size
            return
        heapq.heappush(self._queue, (place, key))
        if failure.error:
            self._failure = failure.error
        elif failure.missing and not source.complete:
            self._resume_at = time.monotonic() + _CATCH_UP_SECONDS
        elif source.holder.name != HEAD:
            self._shunned.add(source.holder.name)
        elif failure.missing:
            self._failure = unavailable(
                f"{self._progress.data.path} changed while it was being sent\nSubmit the job again."
            )


def _read_only(file: File) -> File:
    return file._replace(mode=0o555 if file.executable or file.is_folder else 0o444)


def _matches(path: Path | str, file: File) -> bool:
    """Say whether a stored file is as it was made. Some disks keep times only to the second."""
    try:
        found = os.lstat(path)
    except OSError:
        return False
    times = (file.modified_ns, (file.modified_ns or 0) // 10**9 * 10**9)
    return found.st_size == file.size and found.st_mtime_ns in times and not found.st_mode & 0o222


def _is_intact(root: Path, entries: Sequence[DataFile]) -> bool:
    """Say whether no task has changed a tree, as one that runs as root or changes modes can."""
    same_names = set(tree(str(root))) == {str(root), *(f"{root}/{entry.file.path}" for entry in entries)}
    return same_names and all(_matches(f"{root}/{entry.file.path}", entry.file) for entry in entries if entry.file.key)

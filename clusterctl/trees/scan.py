"""A scan turns files into the entries of a tree, and lends their blocks from where they lie.

Hashing is what takes time, so an index remembers each file's content by its stamp. A file that has just been written
could be written again within one step of its disk's clock, and keep its stamp. So a young file is never indexed.

A file may also change between its scan and the moment when its blocks are fetched. The fetch notices, since it checks
every block, and `until_steady` then scans again, this time copying the young files as it hashes them.
"""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from clusterctl.base.files import Stamp, clock_step, has_stamp, is_young, replacing, stamp_of
from clusterctl.base.limits import BLOCK_BYTES, KIB, MIB
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.stored import STDIN, UNREAD, File
from clusterctl.trees.entries import HOLE, Block, blocks_in, describe, is_tree_entry, key_of, with_content
from clusterctl.trees.fetch import Unavailable
from clusterctl.trees.lent import Lent

T = TypeVar("T")
_HASHING_THREADS = 4
_SCANS = 4
_UNASKED_BYTES = 128 * KIB
# Small files that have had to be read stay in memory, since opening each again would cost as much as sending it.
_HELD_FILE_BYTES, _HELD_BYTES = 32 * KIB, 16 * MIB
# An index drops the files that a scan has not met once they outnumber the others by this many.
_SPARE_ENTRIES = 10_000


class _Indexed(NamedTuple):
    path: str
    stamp: Stamp
    key: str
    blocks: Sequence[str]


class StampIndex:
    """Which content each file had when it had a certain stamp. Losing it costs only time."""

    def __init__(self, folder: Path | None = None, name: str = "") -> None:
        """It is kept in that folder, if one is given, under a name such as the path of a project."""
        self._path = folder / key_of(os.fsencode(name)) if folder else None
        self._entries: dict[str, _Indexed] = {}
        self._used: set[str] = set()
        self._is_changed = False
        if self._path:
            with contextlib.suppress(OSError, Malformed):
                self._entries = {each.path: each for each in unpack(self._path.read_bytes(), Sequence[_Indexed])}  # type: ignore[type-abstract]

    def look_up(self, path: str, found: os.stat_result) -> _Indexed | None:
        self._used.add(path)
        entry = self._entries.get(path)
        return entry if entry and has_stamp(found, entry.stamp) else None

    def add(self, file: File, stamp: Stamp) -> None:
        self._entries[file.path] = _Indexed(file.path, stamp, file.key, file.blocks)
        self._is_changed = True

    def save(self) -> None:
        if self._path is None or not self._is_changed:
            return
        self._is_changed, entries = False, list(self._entries.values())
        if len(entries) > 2 * len(self._used) + _SPARE_ENTRIES:
            entries = [each for each in entries if each.path in self._used]
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            with replacing(self._path, flushed=False) as file:
                file.write(pack(entries))


class Scanner:
    """Reads files into entries. With `copies`, the young ones are copied, so that a later change cannot spoil them."""

    def __init__(self, index: StampIndex | None = None, copies: bool = False, copies_in: str | None = None) -> None:
        self.lent = Lent(copies_in=copies_in)
        self.fresh: list[File] = []  # These had to be read, so nobody is likely to have them yet.
        self._index = index or StampIndex()
        self._copies = copies
        self._room = _HELD_BYTES

    def scan(self, paths: Iterable[str], follow: bool = False) -> list[File]:
        """Describe files, links and folders. One that has gone, is not ours to read or is a socket is left out."""
        return self.entries(look_at(paths, follow))

    def entries(self, looked_at: Iterable[tuple[str, os.stat_result]]) -> list[File]:
        files = []
        for path, found in looked_at:
            try:
                files.append(self.entry(path, found))
            except OSError as error:
                if error.filename != path:
                    raise
        return files

    def entry(self, path: str, found: os.stat_result, copy: bool = False) -> File:
        """Describe what was found at a path, with its content if it is a file."""
        if not stat.S_ISREG(found.st_mode):
            return describe(path, found)
        if not copy and (known := self._index.look_up(path, found)):
            file = describe(path, found, known.key, known.blocks)
            self.lent.spare.append(file)
            return file
        young = is_young(stamp := stamp_of(found), time.time())
        keep: Callable[[str, bytes], object] | None = None
        if found.st_size <= min(_HELD_FILE_BYTES, self._room):
            keep, self._room = self.lent.places.__setitem__, self._room - found.st_size
        elif copy or (self._copies and young):
            keep = self.lent.add_copy
        file = with_content(describe(path, found), read_blocks(path, keep=keep))
        self.fresh.append(file)
        if not young and file.size == stamp.size:
            self._index.add(file, stamp)
        if not keep:
            self.lent.add_file(file, path)
        return file

    def of_stream(self, chunks: Iterable[bytes]) -> File:
        """Describe data that has no file."""
        blocks, pending = [], bytearray()

        def cut() -> None:
            data = bytes(pending[:BLOCK_BYTES])
            key = key_of(data)
            self.lent.add_copy(key, data)
            blocks.append(Block(key, len(data)))
            del pending[:BLOCK_BYTES]

        for chunk in chunks:
            pending += chunk
            while len(pending) >= BLOCK_BYTES:
                cut()
        if pending:
            cut()
        self.fresh.append(with_content(File(STDIN, "", 0), blocks))
        return self.fresh[-1]

    def small_blocks(self, manifests: Iterable[str]) -> list[bytes]:
        """Give those lists of files, and the blocks that are new, as far as it is quicker to send them unasked."""
        lists = [found[0] for found in map(self.lent.read, manifests) if found and found[1] <= _UNASKED_BYTES]
        if sum(file.size for file in self.fresh) > _UNASKED_BYTES:
            return lists
        return lists + [found[0] for found in (self.lent.read(block.key) for block in blocks_in(self.fresh)) if found]

    def stand_ins(self, paths: Iterable[str]) -> list[File]:
        """Describe files without reading them, except those whose next change their times might not show."""
        files, now = [], time.time()
        for path in paths:
            with contextlib.suppress(OSError):
                found = os.lstat(path)
                if stat.S_ISREG(found.st_mode) and now - found.st_mtime < clock_step(stamp_of(found)):
                    files.append(self.entry(path, found))
                elif stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
                    files.append(describe(path, found))
        return files


def look_at(paths: Iterable[str], follow: bool = False) -> Iterator[tuple[str, os.stat_result]]:
    """Yield those of the paths that are files, links or folders, each with its status."""
    for path in paths:
        try:
            found = os.stat(path, follow_symlinks=follow)
        except OSError:
            continue
        if is_tree_entry(found):
            yield path, found


def read_blocks(path: str, size: int | None = None, keep: Callable[[str, bytes], object] | None = None) -> list[Block]:
    """Hash a file, or only its first `size` bytes. `keep` is given each block that is not a hole."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    end = os.fstat(descriptor).st_size if size is None else size

    def read(start: int) -> Block:
        length = min(BLOCK_BYTES, end - start)
        may_be_hole = end > BLOCK_BYTES
        if may_be_hole and _next_data(descriptor, start) >= start + length:
            return Block(HOLE, length)
        data = os.pread(descriptor, length, start)
        if may_be_hole:  # Blocks must keep their places, even if the file has just shrunk.
            data = data.ljust(length, b"\0")
        key = key_of(data)
        if keep:
            keep(key, data)
        return Block(key, len(data))

    try:
        if end <= BLOCK_BYTES:
            return [read(0)]
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_HASHING_THREADS) as pool:
            return list(pool.map(read, range(0, end, BLOCK_BYTES)))
    finally:
        os.close(descriptor)


def begins_with(path: str, version: File) -> bool:
    """Say whether a file has that version's content at its start."""
    if version.key in ("", UNREAD) or os.path.islink(path) or not os.path.isfile(path):
        return False
    return os.path.getsize(path) >= version.size and with_content(version, read_blocks(path, version.size)) == version


def until_steady(index: StampIndex, send: Callable[[Scanner], T]) -> T:
    """Have `send` scan files and hand them on, and again if any has changed between the two."""
    try:
        for attempt in range(_SCANS - 1):
            with contextlib.suppress(Unavailable):
                return send(Scanner(index, copies=attempt > 0))
        return send(Scanner(index, copies=True))
    finally:
        index.save()


def _next_data(descriptor: int, start: int) -> float:
    """Give the offset at which the hole at `start` ends, or `start` itself if there is none."""
    try:
        return os.lseek(descriptor, start, os.SEEK_DATA)
    except OSError as error:
        return float("inf") if error.errno == errno.ENXIO else start

"""A store keeps blocks on disk, in packs that never change.

A file for each block would cost a project of small files a create, a flush and a rename apiece. A pack holds all that
arrived together: its blocks, their list, and last the size of that list. It is flushed before it gets its name, so a
power cut leaves all of it or nothing. Disks and people damage files all the same, so a pack is checked against its keys
before its first use and after any change, and rewritten without what is wrong. That can then be fetched again.

Several processes may share a store, even on several hosts, with no lock: the worst that they can do to each other is to
remove a block, which is then missing, and never wrong.
"""

import contextlib
import errno
import itertools
import os
import struct
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from clusterctl.base.files import Stamp, check_room, flush, lasting_folder, stamp
from clusterctl.base.limits import KIB, MIB
from clusterctl.base.system import start_flush
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.stored import File
from clusterctl.trees.entries import HOLE, Block, files_in, key_of
from clusterctl.trees.lent import Extent

_SUFFIX = ".pack"
# A pack is the unit of collection, so a block that is in use keeps up to this much beside it.
_PACK_BYTES = 32 * MIB
# An upload that is cut off loses at most this much.
_ROUND_BYTES = 256 * MIB
# Small blocks are mostly read in the order in which they came, so many are read at once.
_SMALL_BYTES, _AHEAD_BYTES = 16 * KIB, 128 * KIB
_LENGTH = struct.Struct("<Q")


class Store:
    """A folder of packs. Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._packs: dict[str, Sequence[Block]] = {}  # By path.
        self._checked: dict[str, Stamp] = {}  # By path, the stamp that each pack had when it was found sound.
        self._places: dict[str, Extent] = {}  # By key.
        self._ahead = Extent("", 0, 0), b""  # This stretch of a sound pack was read last.
        self._is_listed = False
        self._lock = threading.RLock()

    def refresh(self) -> None:
        """Notice the packs that other processes have added or removed."""
        with self._lock:
            self._is_listed = True
            present = {str(path) for path in self.path.glob(f"[!.]*{_SUFFIX}")}
            if not present >= self._packs.keys():
                self._forget(self._packs.keys() - present)
            for path in present - self._packs.keys():
                self._add(path, _read_listing(path))

    def has(self, key: str) -> bool:
        if not self._is_listed:
            self.refresh()
        return key in self._places

    def read(self, key: str, offset: int = 0, length: int | None = None) -> tuple[bytes, int] | None:
        while self.has(key) and (place := self._places.get(key)):
            ahead, data = self._ahead
            start = place.start - ahead.start
            if place.file == ahead.file and start >= 0 and start + place.size <= len(data):
                return data[start : start + place.size][offset:][:length], place.size
            path = str(place.file)
            if not self._is_sound(path) or not (checked := self._checked.get(path)):  # Another thread may remove it.
                continue
            if place.size > _SMALL_BYTES:
                return None if (part := place.read(offset, length)) is None else (part, place.size)
            ahead = place._replace(size=min(_AHEAD_BYTES, checked.size - place.start))
            if (part := ahead.read()) is None:
                return None
            self._ahead = ahead, part
        return None

    def tree(self, key: str) -> Sequence[File] | None:
        """Give a tree's files, if its list is here."""
        return files_in(found[0]) if (found := self.read(key)) else None

    def lacking(self, blocks: Iterable[Block], check: bool = True) -> list[Block]:
        """Give those of the blocks that are not here, each once, and mark the others as just used."""
        wanted = {block.key: block for block in blocks if block.key != HOLE}
        unseen = self.packs_of(wanted)
        seen: set[str] = set()
        while unseen:
            for path in unseen:
                self._touch(path, check)
            seen |= unseen
            unseen = self.packs_of(wanted) - seen  # A damaged pack has been rewritten.
        return [block for key, block in wanted.items() if key not in self._places]

    def packs_of(self, keys: Iterable[str]) -> set[str]:
        if not self._is_listed:
            self.refresh()
        return {str(place.file) for place in map(self._places.get, keys) if place}

    def fill(self, blocks: Sequence[Block], content: Iterator[bytes]) -> None:
        """Add blocks that are being fetched. If that is cut off, much of it stays, unless it is for lack of room."""
        check_room(self.path, sum(block.size for block in blocks))
        before, arriving = set(self._packs), zip(blocks, content, strict=True)
        try:
            for first in arriving:
                with self.adding() as writer:
                    for block, data in itertools.chain([first], arriving):
                        writer.add(block.key, data)
                        if writer.size >= _ROUND_BYTES:
                            break
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._remove(self.packs_of(block.key for block in blocks) - before)
            raise

    @contextlib.contextmanager
    def adding(self) -> Iterator["PackWriter"]:
        """Add blocks, all of them or none."""
        writer = PackWriter(self.path)
        try:
            yield writer
            packs = writer.finish()
        except BaseException:
            writer.abandon()
            raise
        with self._lock:
            for path, blocks in packs.items():
                self._add(path, blocks)
                self._note_checked(path)

    def _add(self, path: str, blocks: Sequence[Block]) -> None:
        self._packs[path], start = blocks, 0
        for key, size in blocks:
            self._places[key] = Extent(path, start, size)
            start += size

    def _forget(self, paths: Iterable[str]) -> None:
        """Forget packs. Another may have some of their blocks too."""
        gone: set[str] = set()
        for path in paths:
            gone.update(block.key for block in self._packs.pop(path, ()))
            self._checked.pop(path, None)
        for path, blocks in self._packs.items():
            if not gone.isdisjoint(block.key for block in blocks):
                self._add(path, blocks)
        for key in gone:
            if self._places[key].file not in self._packs:
                del self._places[key]

    def _note_checked(self, path: str) -> None:
        if now := stamp(path):
            self._checked[path] = now

    def _touch(self, path: str, check: bool) -> None:
        was_sound = self._is_sound(path) if check else self._checked.get(path) == stamp(path)
        with self._lock:
            with contextlib.suppress(OSError):
                os.utime(path)
            if was_sound:
                self._note_checked(path)
            elif not check and not _read_listing(path):
                self._remove([path])

    def _is_sound(self, path: str) -> bool:
        """Check a pack unless it is as it was at its last check. One that is not sound is replaced by what is."""
        if (now := stamp(path)) and self._checked.get(path) == now:
            return True
        blocks = self._packs.get(path, ())
        if now and sum(1 for _ in _sound_blocks(path, blocks)) == len(blocks) > 0:
            self._checked[path] = now
            return True
        try:
            with self.adding() as writer:
                for key, data in _sound_blocks(path, blocks):
                    writer.add(key, data)
        except OSError:  # The disk may be full. The sound blocks are then read from where they are.
            sound = {key for key, _ in _sound_blocks(path, blocks)}
            with self._lock:
                self._forget([path])
                self._add(path, [block if block.key in sound else block._replace(key=HOLE) for block in blocks])
                self._note_checked(path)
        else:
            self._remove([path])
        return False

    def _remove(self, paths: Collection[str]) -> None:
        with self._lock:
            for path in paths:
                with contextlib.suppress(OSError):
                    os.unlink(path)
            self._forget(paths)


class PackWriter:
    """Writes blocks to new packs, which get their names together, once all are on the disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None
        self.size = 0
        self._packs: dict[str, list[Block]] = {}  # By the hidden names that they have meanwhile.
        self._blocks: list[Block] = []

    def add(self, key: str, data: bytes) -> None:
        if self._file is None:
            path = lasting_folder(self._folder) / f".{os.urandom(8).hex()}{_SUFFIX}"
            self._blocks = self._packs[str(path)] = []
            self._file = open(path, "xb", MIB)  # noqa: SIM115
        self._file.write(data)
        self._blocks.append(Block(key, len(data)))
        self.size += len(data)
        if self._file.tell() >= _PACK_BYTES:
            self._end_pack()

    def finish(self) -> dict[str, list[Block]]:
        self._end_pack()
        flush(self._packs)
        named = {}
        for hidden, blocks in self._packs.items():
            os.rename(hidden, path := os.path.join(self._folder, os.path.basename(hidden)[1:]))
            named[path] = blocks
        if named:
            flush([self._folder])
        return named

    def abandon(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        for hidden in self._packs:
            Path(hidden).unlink(missing_ok=True)

    def _end_pack(self) -> None:
        if self._file:
            self._file.write((listing := pack(self._blocks)) + _LENGTH.pack(len(listing)))
            self._file.flush()
            start_flush(self._file.fileno(), 0, 0)
            self._file.close()
            self._file = None


def _read_listing(path: str) -> Sequence[Block]:
    """Give the blocks that a pack lists, or none if that list is damaged."""
    with contextlib.suppress(OSError, Malformed, struct.error), open(path, "rb") as file:
        end = file.seek(-_LENGTH.size, os.SEEK_END)
        [length] = _LENGTH.unpack(file.read())
        if length <= end:
            file.seek(end - length)
            return unpack(file.read(length), Sequence[Block])  # type: ignore[type-abstract]
    return ()


def _sound_blocks(path: str, blocks: Sequence[Block]) -> Iterator[tuple[str, bytes]]:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for key, size in blocks:
            if key_of(data := file.read(size)) == key:
                yield key, data

"""Blocks that are served from where they lie, so that a file need not be copied in order to be sent."""

import os
import threading
from collections.abc import Iterable
from typing import IO, NamedTuple, Protocol

from clusterctl.protocol.stored import File
from clusterctl.trees.entries import blocks_of, key_of, manifest_of


class BlockSource(Protocol):
    """Something that has blocks. What it gives may have gone bad, which only the block's key can tell."""

    def has(self, key: str) -> bool: ...

    def read(self, key: str, offset: int = 0, length: int | None = None) -> tuple[bytes, int] | None:
        """Give a stretch of a block and the size of the whole, or None if it is not here."""


class Extent(NamedTuple):
    """A block's place in a file, which is given by its path or its descriptor."""

    file: str | int
    start: int
    size: int

    def read(self, offset: int = 0, length: int | None = None) -> bytes | None:
        """Give None if the file has gone or shrunk."""
        wanted = max(0, self.size - offset if length is None else min(length, self.size - offset))
        try:
            if isinstance(self.file, int):
                data = os.pread(self.file, wanted, self.start + offset)
            else:
                descriptor = os.open(self.file, os.O_RDONLY | os.O_NONBLOCK)  # It may have become a pipe.
                try:
                    data = os.pread(descriptor, wanted, self.start + offset)
                finally:
                    os.close(descriptor)
        except OSError:
            return None
        return data if len(data) == wanted else None


class Lent:
    """A source whose blocks lie in other people's files, in memory, or in a temporary file of its own."""

    def __init__(self, blocks: Iterable[bytes] = (), copies_in: str | None = None) -> None:
        self._copies_in = copies_in
        self.places: dict[str, Extent | bytes] = {key_of(data): data for data in blocks}
        self.spare: list[File] = []  # These lie at their own paths, and are seldom asked for, so they wait unlisted.
        self._copies: IO[bytes] | None = None
        self._lock = threading.Lock()

    def has(self, key: str) -> bool:
        if self.spare and key not in self.places:
            with self._lock:
                for file in self.spare:
                    self.add_file(file, file.path)
                self.spare = []
        return key in self.places

    def read(self, key: str, offset: int = 0, length: int | None = None) -> tuple[bytes, int] | None:
        place = self.places.get(key) if self.has(key) else None
        if isinstance(place, bytes):
            end = None if length is None else offset + length
            return place[offset:end], len(place)
        if place is None or (data := place.read(offset, length)) is None:
            return None
        return data, place.size

    def read_whole(self, key: str) -> bytes:
        """Give a block that was added as bytes."""
        block = self.places[key]
        assert isinstance(block, bytes)
        return block

    def add_file(self, file: File, path: str) -> None:
        start = 0
        for key, size in blocks_of(file):
            if not self._is_copied(key):
                self.places[key] = Extent(path, start, size)
            start += size

    def add_bytes(self, data: bytes) -> str:
        """Keep a block in memory, and give its key."""
        self.places[key := key_of(data)] = data
        return key

    def add_tree(self, files: Iterable[File]) -> str:
        """Name a tree, whose files' blocks have been added."""
        return self.add_bytes(manifest_of(files))

    def add_copy(self, key: str, data: bytes) -> None:
        """Keep a copy of a block whose file may change, or that has none."""
        with self._lock:
            if self._copies is None:
                import tempfile

                self._copies = tempfile.TemporaryFile(dir=self._copies_in)  # noqa: SIM115
            start = self._copies.tell()
            self._copies.write(data)
            self._copies.flush()
            self.places[key] = Extent(self._copies.fileno(), start, len(data))

    def _is_copied(self, key: str) -> bool:
        place = self.places.get(key)
        return isinstance(place, bytes) or (place is not None and isinstance(place.file, int))

    def __del__(self) -> None:
        if self._copies:
            self._copies.close()

"""A node's large values: in shared memory while there is room, and otherwise on its disk."""

import os
from pathlib import Path

from clusterctl.base import system
from clusterctl.base.limits import MIB
from clusterctl.data.blobs import FILE_PREFIX, BlobDirectory
from clusterctl.launch.folders import NodeConfig, NodeFolder

MEMORY_SHARE = 0.3  # Of the machine's, unless --store-memory says otherwise.
# Other programs need shared memory too, and a container may have only 64 MiB.
_SPARED_BYTES = 16 * MIB


class NodeStore:
    def __init__(self, folder: NodeFolder, config: NodeConfig) -> None:
        *memory, disk = map(BlobDirectory, folder.value_folders())
        self.files = BlobDirectory(Path(config.cache))
        self.exports: dict[str, Path] = {}  # Output files, while the head fetches them.
        self._memory = memory[0] if memory else None
        self._disk = disk
        self._heads = BlobDirectory(Path(config.head_folder, "values")) if config.head_folder else None
        default = int(MEMORY_SHARE * system.usable_memory())
        self._room = default if config.store_memory is None else config.store_memory
        self._writing: dict[str, tuple[BlobDirectory, int]] = {}
        self.held: dict[str, tuple[BlobDirectory, int]] = {}

    def size(self) -> int:
        return sum(size for _, size in self.held.values())

    def find(self, key: str) -> Path | None:
        if key in self.held:
            if os.path.exists(path := self.held[key][0].path / key):
                return path
            self.discard(key)  # Such as by systemd, which empties shared memory when its owner logs out.
        if key.startswith(FILE_PREFIX):
            return self.files.find(key)
        return self.exports.get(key) or (self._heads.find(key) if self._heads else None)

    def reserve(self, key: str, size: int, on_disk: bool = False) -> Path:
        if key.startswith(FILE_PREFIX):
            return self.files.reserve(key)
        self.discard(key)
        shelf = self._memory if self._memory and not on_disk and self._fits(self._memory, size) else self._disk
        path = shelf.reserve(key)
        self._writing[key] = shelf, size
        if shelf is self._memory:
            self._room -= size
        return path

    def add(self, key: str) -> None:
        if key.startswith(FILE_PREFIX):
            self.files.add(key)
        elif key in self._writing:
            self._writing[key][0].add(key)
            self.held[key] = self._writing.pop(key)

    def discard(self, key: str) -> None:
        """Remove a value, whether or not it has been written in full."""
        if key.startswith(FILE_PREFIX):
            self.files.discard(key)
        for table in (self._writing, self.held):
            if key in table:
                shelf, size = table.pop(key)
                shelf.discard(key)
                shelf.remove(key)
                if shelf is self._memory:
                    self._room += size

    def starting_with(self, prefixes: tuple[str, ...]) -> list[str]:
        return [key for key in (*self.held, *self._writing) if key.startswith(prefixes)] if prefixes else []

    def _fits(self, memory: BlobDirectory, size: int) -> bool:
        disk = os.statvfs(memory.path.parent)
        promised = sum(size for shelf, size in self._writing.values() if shelf is memory)
        return size <= min(self._room, disk.f_bavail * disk.f_frsize - promised - _SPARED_BYTES)

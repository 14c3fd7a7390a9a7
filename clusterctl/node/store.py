"""A node's store keeps its large values in shared memory while there is room, and otherwise on its disk."""

import os
from pathlib import Path

from clusterctl.base import system
from clusterctl.base.limits import MIB
from clusterctl.data.blobs import BlobDirectory
from clusterctl.launch.folders import NodeConfig, NodeFolder

MEMORY_SHARE = 0.3  # Values may take this share of the machine's memory, unless --store-memory says otherwise.
# Other programs need shared memory too, and a container may have only 64 MiB.
_SPARED_BYTES = 16 * MIB


class NodeStore:
    """A node's own values. It also finds those of a head on the same machine."""

    def __init__(self, folder: NodeFolder, config: NodeConfig) -> None:
        *memory, disk = map(BlobDirectory, folder.value_folders())
        self._memory = memory[0] if memory else None
        self._disk = disk
        self._heads = BlobDirectory(Path(config.head_folder, "values")) if config.head_folder else None
        default = int(MEMORY_SHARE * system.usable_memory())
        self._room = default if config.store_memory is None else config.store_memory
        self._writing: dict[str, tuple[BlobDirectory, int]] = {}
        self.held: dict[str, tuple[BlobDirectory, int]] = {}

    def size(self) -> int:
        """Return the bytes of all the values that are held."""
        return sum(size for _, size in self.held.values())

    def find(self, key: str) -> Path | None:
        if key in self.held:
            if os.path.exists(path := self.held[key][0].path / key):
                return path
            self.discard(key)  # It was removed, as systemd does in shared memory when its owner logs out.
        return self._heads.find(key) if self._heads else None

    def reserve(self, key: str, size: int, on_disk: bool = False) -> Path:
        """Return the place at which to write a blob before `add`."""
        self.discard(key)
        blobs = self._memory if self._memory and not on_disk and self._fits(self._memory, size) else self._disk
        path = blobs.reserve(key)
        self._writing[key] = blobs, size
        if blobs is self._memory:
            self._room -= size
        return path

    def add(self, key: str) -> None:
        if key in self._writing:
            self._writing[key][0].add(key)
            self.held[key] = self._writing.pop(key)

    def discard(self, key: str) -> None:
        """Remove a value, whether or not it has been written in full."""
        for table in (self._writing, self.held):
            if key in table:
                blobs, size = table.pop(key)
                blobs.discard(key)
                blobs.remove(key)
                if blobs is self._memory:
                    self._room += size

    def starting_with(self, prefixes: tuple[str, ...]) -> list[str]:
        return [key for key in (*self.held, *self._writing) if key.startswith(prefixes)] if prefixes else []

    def _fits(self, memory: BlobDirectory, size: int) -> bool:
        disk = os.statvfs(memory.path.parent)
        promised = sum(size for blobs, size in self._writing.values() if blobs is memory)
        return size <= min(self._room, disk.f_bavail * disk.f_frsize - promised - _SPARED_BYTES)

"""A folder of files by key, each of which appears whole or not at all: values, and project files by content.

Reading the list of a snapshot's files, which is all that nodes and runners need of snapshots.
"""

import contextlib
import os
import re
from collections.abc import Container, Sequence
from pathlib import Path

from clusterctl.base.files import private_folder
from clusterctl.base.limits import CACHE_BYTES
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.model import File

_KEY = re.compile(r"[a-z0-9][a-z0-9-]{0,120}")
FILE_PREFIX = "f-"  # Of the keys of project files and manifests.


def checked(key: str) -> str:
    """Keys come from other processes, and become file names."""
    if not _KEY.fullmatch(key):
        raise OSError(f"{key[:40]!r} is not a key")
    return key


class BlobDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer = os.urandom(4).hex()  # Several processes, even on several hosts, may fill one shelf.

    def find(self, key: str) -> Path | None:
        return path if _KEY.fullmatch(key) and (path := self.path / key).exists() else None

    def reserve(self, key: str, size: int = 0) -> Path:
        """Where to write it before `add`."""
        if not self.path.exists():
            private_folder(self.path)
        return self._partial(key)

    def add(self, key: str) -> None:
        self._partial(key).replace(self.path / key)

    def discard(self, key: str) -> None:
        """Give up writing it."""
        with contextlib.suppress(OSError):
            self._partial(key).unlink()

    def remove(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / checked(key)).unlink()

    def touch(self, key: str) -> bool:
        """Mark it as just used. False if it is not there."""
        try:
            os.utime(os.path.join(self.path, checked(key)))
        except OSError:
            return False
        return True

    def listing(self) -> dict[str, os.stat_result]:
        """Partial files too."""
        found = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    found[entry.name] = entry.stat()
        return found

    def trim(self, before: float, keep: Container[str] = (), limit: int = CACHE_BYTES) -> None:
        """Remove what was used longest ago, and before that time, until the rest is within the limit."""
        files = sorted(self.listing().items(), key=lambda file: file[1].st_mtime)
        excess = sum(stat.st_size for _, stat in files) - limit
        for name, stat in files:
            if stat.st_mtime < before and name not in keep and (excess > 0 or name.endswith(".partial")):
                (self.path / name).unlink(missing_ok=True)
                excess -= stat.st_size

    def _partial(self, key: str) -> Path:
        return self.path / f".{checked(key)}.{self._writer}.partial"


def read_manifest(shelf: BlobDirectory, key: str) -> Sequence[File]:
    return unpack((shelf.path / key).read_bytes(), Sequence[File]) if key else ()  # type: ignore[type-abstract]

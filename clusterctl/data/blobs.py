"""A blob is a file that is named by a key: a large value, or a message between ranks."""

import contextlib
import os
import re
from pathlib import Path

from clusterctl.base.files import private_folder

_KEY = re.compile(r"[a-z0-9][a-z0-9-]{0,120}")


def checked(key: str) -> str:
    """Refuse a key that could not be a file's name, since keys come from other processes."""
    if not _KEY.fullmatch(key):
        raise OSError(f"{key[:40]!r} is not a key")
    return key


def put_prefix(job: int) -> str:
    """Give the start of the keys of the values that a job's client uploads."""
    return f"put-{job}-"


class BlobDirectory:
    """A folder of blobs, each of which appears whole or not at all."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer = os.urandom(4).hex()  # Several processes, even on several hosts, may fill one folder.

    def find(self, key: str) -> Path | None:
        return path if _KEY.fullmatch(key) and (path := self.path / key).exists() else None

    def reserve(self, key: str, size: int = 0) -> Path:
        """Give the path at which to write a blob before `add`."""
        if not self.path.exists():
            private_folder(self.path)
        return self._partial(key)

    def add(self, key: str) -> None:
        self._partial(key).replace(self.path / key)

    def write(self, key: str, data: bytes) -> None:
        try:
            with open(os.open(self.reserve(key), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(data)
        except OSError:
            self.discard(key)
            raise
        self.add(key)

    def discard(self, key: str) -> None:
        """Give up writing a blob."""
        with contextlib.suppress(OSError):
            self._partial(key).unlink()

    def remove(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / checked(key)).unlink()

    def touch(self, key: str) -> bool:
        """Mark a blob as just used, and say whether it is there."""
        try:
            os.utime(os.path.join(self.path, checked(key)))
        except OSError:
            return False
        return True

    def listing(self) -> dict[str, os.stat_result]:
        """Describe every file in the folder, partial ones included."""
        found = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    found[entry.name] = entry.stat()
        return found

    def trim(self, before: float, limit: int) -> None:
        """Remove what was used longest ago, and before that time, until the rest is within the limit."""
        files = sorted(self.listing().items(), key=lambda file: file[1].st_mtime)
        excess = sum(found.st_size for _, found in files) - limit
        for name, found in files:
            if found.st_mtime < before and (excess > 0 or name.endswith(".partial")):
                (self.path / name).unlink(missing_ok=True)
                excess -= found.st_size

    def _partial(self, key: str) -> Path:
        return self.path / f".{checked(key)}.{self._writer}.partial"

"""A blob is a file that is named by a key: a large value, a project's file by its content, or a manifest."""

import contextlib
import os
import re
import stat
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import IO

from clusterctl.base.files import private_folder
from clusterctl.base.limits import CACHE_BYTES
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.stored import File, FileStamp

_KEY = re.compile(r"[a-z0-9][a-z0-9-]{0,120}")
FILE_PREFIX = "f-"  # The keys of project files and manifests begin with this.


def checked(key: str) -> str:
    """Refuse a key that could not be a file's name, since keys come from other processes."""
    if not _KEY.fullmatch(key):
        raise OSError(f"{key[:40]!r} is not a key")
    return key


def put_prefix(job: int) -> str:
    """Give the start of the keys of the values that a job's client uploads."""
    return f"put-{job}-"


def copy_hashing(chunks: Iterable[bytes], file: IO[bytes]) -> str:
    """Write a project file's content, and give its key."""
    import hashlib  # A node never hashes, and is smaller without OpenSSL.

    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        file.write(chunk)
    return FILE_PREFIX + digest.hexdigest()[:40]


class BlobDirectory:
    """This is a folder of blobs, each of which appears whole or not at all."""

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

    def trim(self, before: float, keep: Container[str] = (), limit: int = CACHE_BYTES) -> None:
        """Remove what was used longest ago, and before that time, until the rest is within the limit."""
        files = sorted(self.listing().items(), key=lambda file: file[1].st_mtime)
        excess = sum(found.st_size for _, found in files) - limit
        for name, found in files:
            if found.st_mtime < before and name not in keep and (excess > 0 or name.endswith(".partial")):
                (self.path / name).unlink(missing_ok=True)
                excess -= found.st_size

    def _partial(self, key: str) -> Path:
        return self.path / f".{checked(key)}.{self._writer}.partial"


def describe(path: str, found: os.stat_result, key: str = "") -> File:
    """Describe a link, a folder, or a file whose content has that key."""
    if stat.S_ISLNK(found.st_mode):
        return File(path, "", 0, modified_ns=found.st_mtime_ns, link=os.readlink(path))
    mode, size = stat.S_IMODE(found.st_mode), found.st_size if key else 0
    return File(path, key, size, bool(mode & stat.S_IXUSR), mode, found.st_mtime_ns)


def apply_metadata(path: str | Path, file: File, umask: int = 0o022) -> None:
    """Give what is at the path the mode and the time that are listed for it. `umask` serves if no mode is."""
    if not file.link:
        usual = (0o777 if file.executable or file.is_folder else 0o666) & ~umask
        os.chmod(path, usual if file.mode is None else file.mode)
    if file.modified_ns is not None:
        os.utime(path, ns=(file.modified_ns, file.modified_ns), follow_symlinks=False)


def read_manifest(blobs: BlobDirectory, key: str) -> Sequence[File]:
    """Give the files of a snapshot, which is all that nodes and runners need of snapshots."""
    return unpack((blobs.path / key).read_bytes(), Sequence[File]) if key else ()  # type: ignore[type-abstract]


class FileCache:
    """The head keeps project files by content, with a link for each path that says which content it last had."""

    def __init__(self, blobs: BlobDirectory, stamps: Path) -> None:
        self.blobs = blobs
        self._stamps = stamps

    def match(self, files: Sequence[FileStamp]) -> Sequence[str]:
        return [self._match(file) for file in files]

    def add(self, chunks: Iterable[bytes]) -> str:
        partial = self.blobs.reserve(os.urandom(8).hex())
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                key = copy_hashing(chunks, file)
            if not self.blobs.touch(key):
                partial.replace(self.blobs.path / key)
        finally:
            partial.unlink(missing_ok=True)
        return key

    def commit(self, files: Sequence[FileStamp]) -> None:
        with contextlib.suppress(OSError):  # Without its link, a file is merely read again.
            if files:
                private_folder(self._stamps)
            for file in files:
                link = self._stamps / checked(file.name)
                link.unlink(missing_ok=True)
                link.symlink_to(f"{file.stamp}.{file.key}")

    def trim(self, before: float, limit: int = CACHE_BYTES) -> None:
        """Bring the cache within a limit by removing files that were last used before that time."""
        self.blobs.trim(before, limit=limit)
        with contextlib.suppress(OSError):
            for link in self._stamps.iterdir():
                if not self.blobs.find(os.readlink(link).partition(".")[2]):
                    link.unlink()

    def _match(self, file: FileStamp) -> str:
        try:
            stamp, _, key = os.readlink(os.path.join(self._stamps, checked(file.name))).partition(".")
        except OSError:
            return ""
        return key if stamp == file.stamp and self.blobs.touch(key) else ""

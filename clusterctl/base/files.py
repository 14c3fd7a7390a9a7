"""These functions write files so that others cannot read them and nobody sees half of one, and look at files."""

import contextlib
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

NAME_MAX_BYTES = 255
# Room is kept for any 64-bit number, so that a stand-in for the attempt can be replaced later.
_ATTEMPT_BYTES = 20
_PREFIX = ".attempt"
_TAIL_LINES = 10

Stamp = tuple[int, int, int]


def private_folder(path: Path) -> Path:
    """Make a folder that only its owner can enter, or check that the one there is ours."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.lstat().st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user")
    path.chmod(0o700)
    return path


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    partial = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def stamp(path: str | Path) -> Stamp | None:
    """Return what changes whenever the file does, first the time in nanoseconds, or None if there is no file."""
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return None
    return stat.st_ctime_ns, stat.st_size, stat.st_ino


def exists(path: Path) -> bool:
    """Tell whether the path is there, and raise if it cannot be looked at, which `Path.exists` hides from 3.14."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def size_of(path: Path) -> int:
    """Return the file's size, or 0 if it is not there."""
    try:
        return path.stat().st_size
    except OSError:
        return 0


def log(text: str) -> str:
    """Add a line to a daemon's log, which is its stderr, and return that line. A full disk only loses it."""
    line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n"
    with contextlib.suppress(OSError):
        os.write(2, line.encode(errors="replace"))
    return line


def tail(path: Path, start: int = 0) -> str:
    """Return the end of a text file past that offset, or nothing if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(start, path.stat().st_size - 8192))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
    except OSError:
        return ""


def staging_path(path: str, attempt: str) -> str:
    """Return the hidden name beside `path` where an attempt writes its output until that is accepted.

    It ends as `path` does, since programs choose a format by the extension.
    """
    folder, name = os.path.split(path.rstrip("/"))
    room = NAME_MAX_BYTES - len(_PREFIX) - _ATTEMPT_BYTES - len("-")
    if len(encoded := os.fsencode(name)) > room:
        checksum = f"{zlib.crc32(encoded):08x}"  # This keeps apart the names that differ only in what is cut.
        name = name[-room:]
        while len(os.fsencode(checksum + name)) > room:
            name = name[1:]
        name = checksum + name
    return os.path.join(folder, f"{_PREFIX}{attempt}-{name}")

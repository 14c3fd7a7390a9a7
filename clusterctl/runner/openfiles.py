"""Finds and flushes the files that tasks have left open in this process."""

import contextlib
import fcntl
import gc
import io
import os
from collections.abc import Iterable


def _descriptors() -> list[int]:
    with contextlib.suppress(OSError):
        return [int(name) for name in os.listdir("/dev/fd")]
    return []


def _identity(file: int | str) -> tuple[int, ...] | None:
    """Return what tells a file from any other, by its descriptor or its path."""
    with contextlib.suppress(OSError):
        found = os.stat(file)
        return found.st_ino, found.st_dev
    return None


def _flush_all() -> list[io.IOBase]:
    """Flush every file object, and return those that are open."""
    files = []
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with contextlib.suppress(Exception):
                each.flush()
                each.fileno()
                files.append(each)
    return files


def finish_all() -> None:
    """Complete every file at exit. Python may finalise a file before the buffer or the compressor that writes to it."""
    for file in _flush_all():
        if any(base.__name__ == "BaseStream" for base in type(file).__mro__):  # All its compressors derive from this.
            with contextlib.suppress(Exception):
                file.close()


def unfinished(paths: Iterable[str]) -> list[str]:
    """Flush those of these files that are open, and return the ones that only closing would complete, such as a .gz."""
    writing = {_identity(each) for each in _descriptors() if _is_writable(each)}
    if not (still_open := [path for path in paths if _identity(path) in writing]):
        return []
    files = _flush_all()
    wrapped = {_identity(each.fileno()) for each in files if type(each).__module__ != "_io"}
    plain = {_identity(each.fileno()) for each in files} - wrapped
    return [path for path in still_open if _identity(path) not in plain]


def _is_writable(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    return False

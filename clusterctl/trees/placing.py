"""What a landing does to the user's files and folders, once it has decided."""

import contextlib
import os
import shutil
import stat
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from clusterctl.base import system
from clusterctl.base.files import flush, folders_to_gain, link_or_copy, remove
from clusterctl.base.limits import MIB
from clusterctl.protocol.stored import File
from clusterctl.trees.entries import apply_metadata

# Landings are staged side by side, so a read-only folder gets its mode back only from the last that needs it.
_modes: dict[str, int] = {}
_users: Counter[str] = Counter()
_lock = threading.Lock()


def above(path: str) -> Iterator[str]:
    """Yield the folders above a path, the nearest first, but not the root."""
    while path := path.rpartition("/")[0]:
        yield path


@contextlib.contextmanager
def writable(folders: Iterable[str]) -> Iterator[None]:
    """Let the user write for a while in those folders of theirs. For one that is missing, the nearest above counts."""
    opened = []
    with _lock:
        for folder in {next(filter(os.path.isdir, (each, *above(each))), "/") for each in set(folders)}:
            with contextlib.suppress(OSError):
                found = os.stat(folder)
                if found.st_uid == os.getuid() and not found.st_mode & stat.S_IWUSR:
                    os.chmod(folder, found.st_mode | stat.S_IWUSR)
                    _modes[folder] = found.st_mode
            if folder in _modes:
                _users[folder] += 1
                opened.append(folder)
    try:
        yield
    finally:
        with _lock:
            for folder in opened:
                _users[folder] -= 1
                if not _users[folder]:
                    del _users[folder]
                    mode = _modes.pop(folder)
                    with contextlib.suppress(OSError):
                        if os.path.isdir(folder):
                            os.chmod(folder, mode)


def make_folder(path: str, like: File | None = None) -> list[str]:
    """Make a folder that its owner can fill, unless it is there. Give the folders that have gained a name."""
    if grown := folders_to_gain(path):
        os.makedirs(path, exist_ok=True)
        if like and like.mode is not None:
            apply_metadata(path, like._replace(mode=like.mode | 0o700))
    return grown


def put(hidden: str, path: str) -> None:
    """Give a staged file its name. One in another folder stays there too, until both folders have been flushed."""
    near = os.path.join(os.path.dirname(path), os.path.basename(hidden))
    if near == hidden:
        os.replace(hidden, path)
        return
    remove(near)
    try:
        link_or_copy(hidden, near)
        if os.lstat(near).st_nlink == 1:  # It is a copy, whose content is new to the disk.
            flush([near])
        os.replace(near, path)
    finally:
        remove(near)


def exchange(ours: str, theirs: str, aside: str) -> None:
    """Exchange two folders. A disk that cannot do so in one step has `theirs` at `aside` for a moment."""
    if not system.swap(ours, theirs):
        os.rename(theirs, aside)
        os.rename(ours, theirs)
        os.rename(aside, ours)
    flush(map(os.path.dirname, (theirs, ours)))


def join(hidden: str, path: str, start: int, is_resumed: bool) -> None:
    """Append a staged file from that offset, in place, since another program may be appending too."""
    with open(hidden, "rb") as new:
        new.seek(start)
        if not (is_resumed and _ends_with(path, new)):
            size = os.path.getsize(path)
            try:
                with open(path, "ab") as ours:
                    shutil.copyfileobj(new, ours, MIB)
            except OSError:
                os.truncate(path, size)  # Or the next try would repeat the part that did fit.
                raise
    flush([path])


def extend(hidden: str, path: str, least: int, is_resumed: bool) -> bool:
    """Make a file into the staged one by appending, if it is a beginning of that with at `least` that many bytes.

    A power cut in an earlier try may have left zeros in place of what was appended.
    """
    if any(os.path.islink(each) or not os.path.isfile(each) for each in (hidden, path)):
        return False
    if not os.access(path, os.R_OK | os.W_OK) or not least <= os.path.getsize(path) <= os.path.getsize(hidden):
        return False
    with open(hidden, "rb") as new, open(path, "r+b") as ours:
        shared = 0
        while (data := ours.read(MIB)) == (wanted := new.read(len(data))) and data:
            shared += len(data)
        if data:
            written = data.rstrip(b"\0")
            if not is_resumed or not wanted.startswith(written):
                return False
            shared += len(written)
            if shared < least or any(rest.strip(b"\0") for rest in iter(lambda: ours.read(MIB), b"")):
                return False
            ours.truncate(shared)
    join(hidden, path, shared, is_resumed=False)
    with contextlib.suppress(PermissionError):  # Only its owner may.
        shutil.copystat(hidden, path)
    flush([path])
    return True


def _ends_with(path: str, rest: BinaryIO) -> bool:
    """Say whether a file ends with what is left to read of another, which stays where it is."""
    start, tail = rest.tell(), rest.read()
    rest.seek(start)
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - len(tail)))
        return file.read() == tail

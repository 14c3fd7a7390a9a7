"""A watcher learns from inotify what may have changed in some folders, so that nobody need look at all their files.

The system queues an event before the call that causes it returns. So whoever asks after a task has ended hears of all
that the task has done. Where there is no inotify, or it runs out, the watcher says that anything may have changed.
"""

import errno
import os
import select
import struct
import threading
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from clusterctl.base import system

_MODIFY, _ATTRIB, _CLOSE_WRITE, _OPEN = 0x2, 0x4, 0x8, 0x20
_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _IS_FOLDER = 0x4000, 0x8000, 0x40000000
_ONLY_FOLDER, _DONT_FOLLOW, _ADD_TO_MASK = 0x1000000, 0x2000000, 0x20000000
_NAMING = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_CHANGES = _MODIFY | _ATTRIB | _CLOSE_WRITE | _NAMING
_EVENT = struct.Struct("iIII")
WRITES = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVED_TO | _CREATE
GAPS = _OVERFLOW | _IGNORED  # After one of these, events have been or will be missed.


def events_in(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the number of the watch, the mask and the name of each event that has been read from inotify."""
    at = 0
    while at < len(data):
        number, mask, _, length = _EVENT.unpack_from(data, at)
        at += _EVENT.size + length
        yield number, mask, data[at - length : at].rstrip(b"\0")


class Suspects(NamedTuple):
    """What may have changed."""

    paths: set[str]
    trees: set[str]  # So may all that is or was below these. The empty path stands for everything.


class Watcher:
    """Watches folders below `root`, for any thread. Of the `guarded` paths, it also notes which are opened."""

    def __init__(self, root: str = "", guarded: Container[str] = ()) -> None:
        self._root = root
        self._guarded = guarded
        self._folders: dict[int, str] = {}  # By the number of the watch.
        self._suspects = Suspects(set(), set())
        self._opened: set[str] = set()
        self._lock = threading.Lock()
        self._events = system.libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if system.LINUX else -1
        self._is_broken = self._events < 0
        self._unread = select.poll()  # Asking this costs less than a read that fails.
        if not self._is_broken:
            self._unread.register(self._events, select.POLLIN)

    def watch(self, folder: str, opens: bool = False) -> None:
        """Watch a folder, or tell the watcher its new path. Do so before listing it."""
        mask = _CHANGES | _ONLY_FOLDER | _DONT_FOLLOW | _ADD_TO_MASK | (_OPEN if opens else 0)
        with self._lock:
            if self._is_broken:
                return
            number = system.libc().inotify_add_watch(self._events, os.fsencode(self._root + folder), mask)
            if number >= 0:
                self._folders[number] = folder
            elif system.last_errno() not in (errno.ENOENT, errno.ENOTDIR):
                self._is_broken = True

    def watch_all(self, folders: Iterable[str], suspecting_new: bool = False, opens: bool = False) -> None:
        """Watch those that are not watched. Folders that have been listed already may have changed since."""
        for folder in set(folders).difference(list(self._folders.values())):
            self.watch(folder, opens)
            if suspecting_new:
                self._suspects.trees.add(folder)

    def has_news(self) -> bool:
        with self._lock:
            self._read()
            return self._is_broken or any((*self._suspects, self._opened))

    def take(self) -> Suspects:
        with self._lock:
            self._read()
            suspects, self._suspects = self._suspects, Suspects(set(), set())
            return Suspects(suspects.paths, {""}) if self._is_broken else suspects

    def take_opened(self) -> set[str]:
        with self._lock:
            self._read()
            opened, self._opened = self._opened, set()
            return opened

    def forget_opens(self, path: str) -> None:
        with self._lock:
            self._read()
            self._opened.discard(path)

    def close(self) -> None:
        with self._lock:
            if self._events >= 0:
                os.close(self._events)
            self._events, self._is_broken = -1, True

    def _read(self) -> None:
        while self._events >= 0 and self._unread.poll(0):
            for number, mask, name in events_in(os.read(self._events, 1 << 16)):
                self._note(number, mask, name)

    def _note(self, number: int, mask: int, name: bytes) -> None:
        if mask & _OVERFLOW:
            self._suspects.trees.add("")
        elif mask & _IGNORED:
            self._folders.pop(number, None)
        elif name and number in self._folders:
            path = f"{self._folders[number].rstrip('/')}/{os.fsdecode(name)}"
            if mask & _OPEN:
                if path in self._guarded:
                    self._opened.add(path)
            elif mask & _IS_FOLDER and mask & _NAMING:
                self._suspects.trees.add(path)
            else:
                self._suspects.paths.add(path)

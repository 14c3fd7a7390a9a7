"""Finds what has been written under an output's name since some moment.

It compares stamps before and after, since a disk's clock need not agree with ours. A glob in a large folder would cost
two listings for each task, so on Linux such a folder is watched through inotify instead.
"""

import contextlib
import fnmatch
import functools
import os
import threading
import time
from collections.abc import Iterable
from itertools import islice, takewhile

from clusterctl.base import system
from clusterctl.base.files import Stamp, clock_step, is_ours, stamp, tree
from clusterctl.data.outputs import existing, fixed_folder
from clusterctl.data.watcher import GAPS, WRITES, events_in
from clusterctl.protocol.stored import Output

LARGE_FOLDER_NAMES = 1000
# Each watch takes one of the 128 inotify instances that a user has by default.
_WATCHES_KEPT = 4

_Stamps = dict[str, tuple[Stamp | None, Stamp | None]]  # Each path has its own stamp, and that of what it leads to.


class OutputChanges:
    """Notes how an anchored output looks when this is made, and can then tell what has changed."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._watch = _watch_for(output)
        self._began = time.time()
        self._mark = self._watch.mark() if self._watch else 0
        self._before = _stamps(self._matching(self._watch.folders()) if self._watch else existing(output))
        # A file that is younger than a step of its disk's clock could be rewritten unnoticed.
        if youngest := max((each for stamps in self._before.values() for each in stamps if each), default=None):
            step = clock_step(youngest)
            time.sleep(min(max(0.0, youngest.changed_ns / 1e9 + step - time.time()), step))

    def written(self) -> list[str]:
        """Give the files, links and folders that are new or have changed, each folder before what it holds."""
        if self._watch is None:
            return self._changed(existing(self._output))
        names = self._watch.since(self._mark)
        if names is not None and (written := self._changed(self._matching({*names, *self._watch.folders()}))):
            return written
        # The watch has missed events, or another machine may have done the writing.
        stamps = {path: stamp(path, follow=False) for path in self._changed(existing(self._output))}
        began = int(self._began * 1e9)  # A disk with whole seconds would date a new file before that.
        return [path for path, now in stamps.items() if now and now.changed_ns >= began - began % _unit(now)]

    def is_new_link(self, path: str) -> bool:
        """Tell a link that has been made since from one that has only been written through."""
        return os.path.islink(path) and stamp(path, follow=False) != self._before.get(path, (None,))[0]

    def is_new_file(self, path: str) -> bool:
        """Say whether a file, which may be anywhere, has been written since."""
        found = stamp(path) if os.path.isfile(path) else None
        return found is not None and found.modified_ns / 1e9 > self._began - clock_step(found)

    def _changed(self, tops: Iterable[str]) -> list[str]:
        changed = [path for path, now in _stamps(tops).items() if now != self._before.get(path)]
        behind_new_links = tuple(os.path.join(path, "") for path in changed if self.is_new_link(path))
        return [path for path in changed if not path.startswith(behind_new_links)]

    def _matching(self, names: Iterable[str]) -> list[str]:
        folder, pattern = fixed_folder(self._output), os.path.basename(self._output.pattern)
        visible = (name for name in names if pattern.startswith(".") or not name.startswith("."))
        return [os.path.join(folder, name) for name in sorted(fnmatch.filter(visible, pattern))]


def _unit(found: Stamp) -> int:
    """Give the nanoseconds to which a file's disk seems to round its times."""
    return 1 if found.changed_ns % 10**9 else 10**9


def _stamps(tops: Iterable[str]) -> _Stamps:
    stamps: _Stamps = {}
    for top in (top.rstrip("/") for top in tops):
        for path in tree(top):
            is_others = path != top and any(map(is_ours, path[len(top) :].split("/")))
            if not is_others and (own := stamp(path, follow=False)):
                stamps[path] = own, stamp(path) if path == top else None
    return stamps


class _Watch:
    """Knows which names in one folder have been written, and in which order. Any thread may use it."""

    def __init__(self, folder: str) -> None:
        libc = system.libc()
        self._folder = folder
        self._events = open(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "rb", buffering=0)  # noqa: SIM115
        if libc.inotify_add_watch(self._events.fileno(), os.fsencode(folder), WRITES) < 0:
            self._events.close()
            raise OSError("the folder cannot be watched")
        self._lock = threading.Lock()
        self._serial = 0
        self._written: dict[str, int] = {}  # Each name has the serial of its last event, and the latest comes last.
        self._broken = False
        self._folders = {entry.name for entry in os.scandir(folder) if entry.is_dir() or entry.is_symlink()}

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):
            self._events.close()

    def mark(self) -> int:
        """Take in the events so far, and give their number, or -1 once any has been missed."""
        with self._lock:
            fresh = set()
            while events := self._events.read(1 << 16):
                for _, mask, spelled in events_in(events):
                    name = os.fsdecode(spelled)
                    if mask & GAPS:
                        self._broken = True
                    self._serial += 1
                    self._written.pop(name, None)
                    self._written[name] = self._serial
                    fresh.add(name)
            paths = {name: os.path.join(self._folder, name) for name in fresh if name}
            self._folders.update(name for name, path in paths.items() if os.path.isdir(path) or os.path.islink(path))
            return -1 if self._broken else self._serial

    def since(self, mark: int) -> list[str] | None:
        """Give the names that have been written since that mark, unless that is not known."""
        if self.mark() < 0:
            return None
        with self._lock:
            return list(takewhile(lambda name: self._written[name] > mark, reversed(self._written)))

    def folders(self) -> list[str]:
        """Give the folders and links, behind which a change makes no event."""
        with self._lock:
            return list(self._folders)


def _watch_for(output: Output) -> _Watch | None:
    """Give a working watch on the folder of a glob, if that is large and all of the glob's matches are right in it."""
    folder, (above, name) = fixed_folder(output), os.path.split(output.pattern)
    if not output.glob or not system.LINUX or name == "**" or above.count("/") != folder.count("/"):
        return None
    with contextlib.suppress(OSError, ValueError):  # The user may have run out of watches.
        identity = folder, os.stat(folder).st_ino
        if _watching(*identity).mark() < 0:
            _watching.cache_clear()
        return _watching(*identity)
    return None


@functools.lru_cache(_WATCHES_KEPT)
def _watching(folder: str, inode: int) -> _Watch:
    with os.scandir(folder) as entries:
        if next(islice(entries, LARGE_FOLDER_NAMES, None), None) is None:
            raise ValueError("listing the folder costs little")
    return _Watch(folder)

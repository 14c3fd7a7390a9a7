"""A client on a cluster with bare hosts must know at each call whether its folder has changed, without listing it.

inotify can say that nothing has, but only of a disk that no other machine writes to, and only while no file is mapped
into memory. Wherever it cannot say so, the folder counts as changed, which costs a listing.
"""

import contextlib
import os
import stat
import time
import weakref
from collections.abc import Iterable, Iterator

from clusterctl.base import processes, system
from clusterctl.base.files import Stamp, stamp
from clusterctl.data import datasets
from clusterctl.data.project import ignore_files_above
from clusterctl.data.watcher import Watcher
from clusterctl.protocol.stored import File

# A path that takes longer than this to look at is worth watching.
_QUICK_SECONDS = 0.005
# Linux gives a user 128 watchers, which the nodes need too.
_MOST_WATCHED = 8


class _Everything:
    def __contains__(self, path: object) -> bool:
        return True


class FolderWatch:
    """A watch on the folders of a project's last listing. Any file that is opened may be about to be mapped."""

    def __init__(self, folder: str) -> None:
        self._above = ignore_files_above(folder)
        self._watcher = Watcher(guarded=_Everything())
        self._is_local = True
        self._folders: set[str] = set()
        self._has_mappable: bool | None = True  # With None, nobody has looked since the last listing.
        weakref.finalize(self, self._watcher.close)

    def is_unchanged(self) -> bool:
        if not self._is_local or self._has_mappable or self._watcher.has_news():
            return False
        if self._has_mappable is None:
            mappable = processes.mappable([processes.Process.current(), *processes.descendants()])
            self._has_mappable = any(os.path.dirname(path) in self._folders for path in mappable)
        return not self._has_mappable

    @contextlib.contextmanager
    def listing(self) -> Iterator[list[File]]:
        """Give a list that the block fills with the project's entries. A new folder takes one more listing."""
        self._has_mappable = True
        self._watcher.take()
        entries: list[File] = []
        yield entries
        folders = {*self._above, *_folders_of(entries)}
        self._is_local = self._is_local and all(map(system.is_on_own_disk, folders - self._folders))
        self._folders = folders
        self._watcher.watch_all(folders, suspecting_new=True, opens=True)
        self._watcher.take_opened()
        self._has_mappable = None


class FileVersions:
    """The fingerprints of the data sets and `send` paths that calls take, so that a changed one gets a new version.

    A path is looked at for each call. If that is slow, it is watched, and within a round of calls it is looked at again
    only once this machine may have changed it.
    """

    def __init__(self) -> None:
        self._watched: dict[str, _WatchedPath] = {}

    def of(self, path: str, idle: bool) -> int:
        if watched := self._watched.get(path):
            return watched.version(idle)
        began, version = time.monotonic(), datasets.fingerprint(path) or 0
        if time.monotonic() - began > _QUICK_SECONDS and len(self._watched) < _MOST_WATCHED:
            self._watched[path] = _WatchedPath(path)
        return version


class _WatchedPath:
    def __init__(self, path: str) -> None:
        self._path = path
        self._watcher = Watcher()
        self._folders: set[str] = set()
        self._stamp: Stamp | None = None
        self._version = 0
        weakref.finalize(self, self._watcher.close)

    def version(self, idle: bool) -> int:
        if idle or stamp(self._path) != self._stamp or self._watcher.has_news() or self._is_mappable():
            self._stamp, changed = stamp(self._path), self._watcher.take()
            if any(changed) or not self._folders:
                self._watch_folders()
            self._version = datasets.fingerprint(self._path) or 0
        return self._version

    def _watch_folders(self) -> None:
        self._folders = set()
        with contextlib.suppress(OSError):
            for path, found in datasets.entries(self._path):
                if stat.S_ISDIR(found.st_mode):
                    self._folders.add(os.path.realpath(path))
                elif path == self._path or os.path.islink(path):
                    self._folders.add(os.path.dirname(os.path.realpath(path)))
        self._watcher.watch_all(self._folders, suspecting_new=True)

    def _is_mappable(self) -> bool:
        return any(os.path.dirname(path) in self._folders for path in processes.mappable([processes.Process.current()]))


def _folders_of(entries: Iterable[File]) -> Iterator[str]:
    for entry in entries:
        if entry.path:
            yield entry.path if entry.is_folder else os.path.dirname(entry.path)
        if entry.link and not os.path.exists(entry.path):  # What it leads to may yet be made.
            yield os.path.dirname(os.path.realpath(entry.path))

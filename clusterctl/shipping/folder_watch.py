"""A client on a cluster with bare hosts must know at each call whether its folder has changed, without listing it.

inotify can say that nothing has, but only of a disk that no other machine writes to, and only while no file is mapped
into memory. Wherever it cannot say so, the folder counts as changed, which costs a listing.
"""

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator

from clusterctl.base import processes, system
from clusterctl.data.project import ignore_files_above
from clusterctl.data.watcher import Watcher
from clusterctl.protocol.stored import File


class _Everything:
    def __contains__(self, path: object) -> bool:
        return True


class Stillness:
    """This watches the folders of a project's last listing. Any file that is opened may be about to be mapped."""

    def __init__(self, folder: str) -> None:
        self._above = ignore_files_above(folder)
        self._watcher = Watcher(guarded=_Everything())
        self._is_local = True
        self._folders: set[str] = set()
        self._has_mappable: bool | None = True  # With None, nobody has looked since the last listing.
        weakref.finalize(self, self._watcher.close)

    def is_still(self) -> bool:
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


def _folders_of(entries: Iterable[File]) -> Iterator[str]:
    for entry in entries:
        if entry.path:
            yield entry.path if entry.is_folder else os.path.dirname(entry.path)
        if entry.link and not os.path.exists(entry.path):  # What it leads to may yet be made.
            yield os.path.dirname(os.path.realpath(entry.path))

"""A stand-in is a file of a workspace that has its name, size, mode and time, and a hole in place of its content.

It is filled in place when a task opens it (`node/tracer.py`). Tasks may move or link one without opening it, so it is
known by its inode. A disk soon gives a deleted file's inode to another, which only its time of birth then tells apart.

Everything here blocks, and any thread may call it.
"""

import bisect
import contextlib
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from clusterctl.base import system
from clusterctl.base.files import Stamp, stamp_of
from clusterctl.base.limits import MIB
from clusterctl.protocol.stored import File
from clusterctl.trees.checkout import write_content
from clusterctl.trees.entries import apply_metadata
from clusterctl.trees.fetch import Unavailable

# Each further file that is opened in an ignored folder brings this many times as many others, up to these limits.
_GROWTH, _MOST_AHEAD, _AHEAD_BYTES = 24, 16384, 32 * MIB
# A file is asked for this often, if it keeps changing at home while it travels.
_ASKINGS = 3
_COARSE_CLOCK = 5  # Linux dates files by this clock.
_Group = tuple[str, str]  # Files that are fetched ahead together have a folder, and perhaps an extension, in common.


class Unfilled(OSError):
    """A stand-in's content cannot be had, or a process has seen its emptiness."""


class StandInSource(Protocol):
    def look_up(self, paths: Sequence[str]) -> Sequence[File]:
        """Describe those files as they are at home now. One that is no longer there is left out."""

    def filling(self, files: Sequence[File]) -> contextlib.AbstractContextManager[Iterator[bytes]]:
        """Give their blocks in order, for as long as they are being written."""


class StandIn:
    """One stand-in. `file` is as it was listed, and `stamp` is what it had when it was made."""

    __slots__ = ("file", "filling", "is_orphan", "may_be_emptied", "stamp", "was_held")

    def __init__(self, file: File, stamp: Stamp) -> None:
        self.file = file
        self.stamp = stamp
        self.was_held = False  # We have opened it ourselves, or have let a process do so.
        self.may_be_emptied: tuple[int, int] | None = None  # It had this size and time when O_TRUNC was let through.
        self.is_orphan = False  # Its path at home has other content by now, so it can no longer be filled.
        self.filling: threading.Event | None = None


class StandIns:
    """A workspace's stand-ins. `on_filled` is told each one's content, and its stamp if no task has touched it."""

    home: StandInSource

    def __init__(self, root: str, on_filled: Callable[[File, Stamp | None], object]) -> None:
        self.by_path: dict[str, StandIn] = {}  # By where they were put.
        self.by_inode: dict[int, StandIn] = {}
        self.sources: dict[str, str] = {}  # These paths have their content from those other paths at home.
        self.sent_folders: set[str] = set()  # These hold, at any depth, a file that came with its content.
        self._root = root
        self._on_filled = on_filled
        self._device = self._newest_ns = 0
        self._lock = threading.Lock()
        self._groups: dict[_Group, list[str]] = {}
        self._opens: dict[_Group, int] = {}

    def make(self, path: str, file: File) -> Stamp:
        """Make one where there is nothing."""
        found = make_hole(path, file)
        self.by_path[file.path] = self.by_inode[found.st_ino] = stand_in = StandIn(file, stamp_of(found))
        self._device, self._newest_ns, self._groups = found.st_dev, found.st_ctime_ns, {}
        return stand_in.stamp

    def settle(self) -> None:
        """Wait until any file that a task makes is born later than the stand-ins were."""
        while system.LINUX and self._newest_ns and 0 <= self._newest_ns - time.clock_gettime_ns(_COARSE_CLOCK) < 10**8:
            time.sleep(0.001)

    def keep(self, is_wanted: Callable[[str], bool]) -> None:
        """Forget the others, and all that an earlier job has done."""
        self.by_inode = {each.stamp.inode: each for path, each in self.by_path.items() if is_wanted(path)}
        for path in self.by_path.keys() - {each.file.path for each in self.by_inode.values()}:
            del self.by_path[path]
        self._groups, self._opens = {}, {}

    def find(self, path: str | bytes, found: os.stat_result) -> StandIn | None:
        """Give the stand-in that a file is, if it is one."""
        stand_in = self.by_inode.get(found.st_ino)
        if stand_in is None or found.st_dev != self._device or not stat.S_ISREG(found.st_mode):
            return None
        then, now = stand_in.stamp, stamp_of(found)
        if stand_in.filling or now == then:
            return stand_in
        is_emptied = stand_in.may_be_emptied not in (None, (now.size, now.modified_ns))
        if (born := system.birth_ns(path)) is None:
            is_same = now.size == then.size and not found.st_blocks
            if is_same and not is_emptied and now.modified_ns != then.modified_ns:
                raise Unfilled(f"this host's disk cannot tell whether {stand_in.file.path} has been made anew")
        else:
            is_same = born <= then.changed_ns
        if is_emptied or not is_same:
            self._forget(stand_in)
            return None
        if now.size != then.size and not stand_in.was_held:
            raise opened_untraced(stand_in)
        return stand_in

    def note_replaced(self, path: str) -> None:
        """Note that a path at home no longer has what was listed. Its stand-in may have been moved out of the copy."""
        if stand_in := self.by_path.pop(path, None):
            stand_in.is_orphan = True

    def is_being_filled(self, inode: int) -> bool:
        return bool((stand_in := self.by_inode.get(inode)) and stand_in.filling)

    def fill(self, path: str | bytes, stand_in: StandIn) -> None:
        """Return once the stand-in at a path has its content. Others in its folder may come with it.

        If a task takes it away meanwhile, this raises as if there had been nothing at the path.
        """
        while True:
            with self._lock:
                if self.by_inode.get(stand_in.stamp.inode) is not stand_in:
                    return
                if not (others := stand_in.filling):
                    places = {stand_in: path, **{each: self._root + each.file.path for each in self._ahead(stand_in)}}
                    done = threading.Event()
                    for each in places:
                        each.filling, each.was_held = done, True
                    break
            others.wait()
        problem = None
        try:
            self._fill_all(places, stand_in)
        except OSError as error:
            problem = error if stand_in.filling else None
        finally:
            for each in places:
                each.filling = None
            done.set()
        if problem and self.find(path, os.stat(path)) is not stand_in:
            raise FileNotFoundError(path)
        if problem:
            raise Unfilled(f"cannot fetch {stand_in.file.path}: {problem.strerror or problem}")

    def _fill_all(self, places: dict[StandIn, str | bytes], wanted: StandIn) -> None:
        if wanted.is_orphan:
            raise OSError("the task had moved it out of the project, and it has been replaced at home")
        for _ in range(_ASKINGS):
            due = {self.source_of(each): each for each in (*places, wanted) if each.filling}
            files = [file for file in self.home.look_up(list(due)) if file.path in due]
            if wanted.filling and self.source_of(wanted) not in (file.path for file in files):
                raise OSError("it is no longer in the submitter's folder, or cannot be read there")
            with contextlib.suppress(Unavailable), self.home.filling(files) as content:
                for file in files:
                    self._fill_one(places[due[file.path]], due[file.path], file, content)
                return
        raise OSError("it keeps changing while it is sent")

    def source_of(self, stand_in: StandIn) -> str:
        """Give the path at home that has a stand-in's content."""
        return self.sources.get(stand_in.file.path, stand_in.file.path)

    def _fill_one(self, path: str | bytes, stand_in: StandIn, file: File, content: Iterator[bytes]) -> None:
        found = os.stat(path)
        if found.st_ino != stand_in.stamp.inode or self.by_inode.get(found.st_ino) is not stand_in:
            raise OSError("it has just been replaced")
        is_untouched = stamp_of(found) == stand_in.stamp
        if not is_untouched and (born := system.birth_ns(path)) and born > stand_in.stamp.changed_ns:
            raise OSError("it has just been replaced")
        descriptor, size = _open_to_write(path, found), found.st_size
        try:
            write_content(descriptor, file, content)
            size = file.size
        except BaseException:
            os.ftruncate(descriptor, 0)
            raise
        finally:
            os.ftruncate(descriptor, size)
            os.utime(descriptor, ns=(found.st_atime_ns, found.st_mtime_ns))
            now = stamp_of(os.fstat(descriptor))
            os.close(descriptor)
        is_as_listed = (file.size, file.modified_ns) == (stand_in.file.size, stand_in.file.modified_ns)
        changed_ns = stand_in.file.changed_ns if is_as_listed else 0
        self._on_filled(
            stand_in.file._replace(key=file.key, size=size, blocks=file.blocks, changed_ns=changed_ns),
            now if is_untouched else None,
        )
        self._forget(stand_in)
        stand_in.filling = None

    def _forget(self, stand_in: StandIn) -> None:
        self.by_inode.pop(stand_in.stamp.inode, None)
        if self.by_path.get(stand_in.file.path) is stand_in:
            self.by_path.pop(stand_in.file.path, None)

    # Fetching ahead.

    def _ahead(self, opened: StandIn) -> list[StandIn]:
        """Choose what to fetch with a file. The first in a folder comes alone, and so does any hidden one."""
        group = self._group_of(opened.file.path)
        count = min(self._opens[group] * _GROWTH, _MOST_AHEAD) if group in self._opens else 1
        self._opens[group] = count
        if count == 1 or not group[0]:
            return []
        if not self._groups:
            for path in sorted(self.by_path):
                self._groups.setdefault(self._group_of(path), []).append(path)
        paths, room = self._groups.get(group, []), _AHEAD_BYTES
        chosen: list[StandIn] = []
        start = bisect.bisect(paths, opened.file.path)
        for each in filter(None, map(self.by_path.get, (*paths[start:], *paths[:start]))):
            if len(chosen) == count or room < 0:
                break
            if each is not opened and not each.was_held:
                room -= each.file.size
                if room >= 0:
                    chosen.append(each)
        return chosen

    def _group_of(self, path: str) -> _Group:
        """Give the outermost folder of which nothing was sent, or else the file's own folder and its extension."""
        folder, name = os.path.split(path)
        if name.startswith("."):
            return "", ""
        if folder in self.sent_folders:
            return folder, os.path.splitext(name)[1] or name
        while (above := os.path.dirname(folder)) not in self.sent_folders and above != folder:
            folder = above
        return folder, ""


def make_hole(path: str, file: File) -> os.stat_result:
    """Make a file that is all a hole. It is not opened for that, since every `open` of a stand-in is looked into."""
    if system.LINUX:
        try:
            os.mknod(path, stat.S_IFREG | 0o600)
        except OSError as error:  # It names no file by itself.
            raise OSError(error.errno, error.strerror, path) from None
    else:  # It will be refused, with the paths named.
        open(path, "xb").close()
    os.truncate(path, file.size)
    apply_metadata(path, file)
    return os.lstat(path)


def opened_untraced(stand_in: StandIn) -> Unfilled:
    return Unfilled(f"{stand_in.file.path} was opened before it had come, by a process that cannot be made to wait")


def _open_to_write(path: str | bytes, found: os.stat_result) -> int:
    if found.st_mode & stat.S_IWUSR:
        return os.open(path, os.O_WRONLY)
    os.chmod(path, found.st_mode | stat.S_IWUSR)
    try:
        return os.open(path, os.O_WRONLY)
    finally:
        os.chmod(path, found.st_mode)

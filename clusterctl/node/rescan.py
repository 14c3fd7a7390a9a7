"""A rescan finds what tasks have created, changed or deleted in a workspace, and is due at home. It blocks.

While tasks run, it leaves for later what might be seen half written, and what would cost too much to send each time.
"""

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Container
from typing import NamedTuple

from clusterctl.base.files import Stamp, stamp
from clusterctl.data.outputs import OutputPaths, is_within
from clusterctl.data.reach import Inherited, real_folders, repository_of_ref
from clusterctl.node.versions import Seen
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.stored import UNREAD, Environment
from clusterctl.trees.entries import is_tree_entry
from clusterctl.trees.scan import Scanner, begins_with

# A running task's file is sent only so often that reading it comes to this many bytes a second.
_FOLLOWED_RATE = 25e6


class Claims(NamedTuple):
    """What attempts have declared. The rescan asks for these after it has looked, so that none is missed."""

    withheld: OutputPaths  # They land with their attempt, or as a checkpoint.
    collected: Container[str]  # They are about to land with an attempt that has succeeded.
    given_up: OutputPaths  # These were to land with an attempt that has failed.
    declared: OutputPaths  # These may lie outside the project.


class Rescan:
    """One look at a workspace. `writers` gives the files that tasks have open for writing, if any is running."""

    def __init__(
        self,
        workspace: Workspace,
        environment: Environment,
        scanner: Scanner,
        writers: Callable[[], Container[str]] | None,
        is_due: Callable[[str, float], bool],
    ) -> None:
        self.strays: list[str] = []  # These files lie outside the project or are git's refs, and so cannot go home.
        self.waiting: set[str] = set()  # These are left for a later rescan, whether or not any attempt ends.
        self._workspace = workspace
        self.open: set[str] = set()  # These were sent while a task had them open.
        self.sources: dict[str, str] = {}  # Each change is of the file at that path here.
        self._environment = environment
        self._new_folders = Inherited("", self._outermost_new)
        self._scanner = scanner
        self._writers = writers and functools.cache(writers)
        self._is_due = is_due
        self._is_marked = workspace.marked_folders()
        self._is_real = real_folders()

    def changes(self, claims: Callable[[], Claims]) -> list[Seen]:
        workspace = self._workspace
        workspace.check_opens()
        with workspace.lock:
            paths = workspace.maybe_changed(self._is_entered)
            workspace.unsent |= paths  # Until they are settled below, in case this fails.
            changed = [path for path in sorted(paths) if not self._is_settled(path)]
            workspace.unsent -= paths.difference(changed)
            workspace.fill_moved(changed)
            now = claims()
            return [seen for path in changed if (seen := self._judge(path, now))]

    def _is_entered(self, folder: str) -> bool:
        reach = self._workspace.reach
        return (reach.may_write(folder, is_folder=True) or reach.is_outside(folder)) and not self._is_marked[folder]

    def _is_settled(self, path: str) -> bool:
        """Say whether a path has nothing new to send or to judge."""
        workspace = self._workspace
        if path in workspace.left_out and workspace.left_out[path] == self._stamp(path):
            return True
        if path not in workspace.known:
            return path in workspace.links or self._look_at(path) is None
        return self._is_real[os.path.dirname(workspace.root + path)] and workspace.is_untouched(path)

    def _judge(self, path: str, claims: Claims) -> Seen | None:
        """Give the change to send for a path now, if there is one, and otherwise note why not."""
        workspace, found = self._workspace, self._look_at(path)
        had = workspace.known.get(path)
        is_folder = stat.S_ISDIR(found.st_mode) if found else bool(had and had.file.is_folder)
        if path in claims.withheld or path in claims.collected:
            return None
        may_go_home = workspace.reach.may_write(path, is_folder)
        is_outside = not may_go_home and workspace.reach.is_outside(path) and path not in claims.declared
        if not is_folder and (is_outside or repository_of_ref(path) in workspace.listed):
            self.strays.append(path)
        is_special = found and not is_tree_entry(found)
        is_cache = self._is_marked[path if is_folder else os.path.dirname(path)]
        if not may_go_home or is_special or is_cache or path in claims.given_up:
            workspace.left_out[path] = self._stamp(path)
        elif found is None:
            if had:
                return self._deletion(path)
        elif self._must_wait(path, found):
            self.waiting.add(path)
            return None
        elif not workspace.is_untouched(path):  # It may just have been filled.
            return self._read(path)
        workspace.unsent.discard(path)
        return None

    def _must_wait(self, path: str, found: os.stat_result) -> bool:
        workspace, here = self._workspace, self._workspace.root + path
        if not stat.S_ISREG(found.st_mode):
            return False
        if workspace.stand_ins.is_being_filled(found.st_ino) or not self._is_due(path, found.st_size / _FOLLOWED_RATE):
            return True
        # An open file may be in the middle of a change, as a database is, unless it has only grown or has begun anew.
        had = workspace.known.get(path)
        if had is None or not self._writers or here not in self._writers():
            return False
        return had.file.key != UNREAD and found.st_size >= had.file.size and not begins_with(here, had.file)

    def _read(self, path: str) -> Seen | None:
        try:
            file, then = self._workspace.read(self._workspace.root + path, self._scanner)
        except (FileNotFoundError, NotADirectoryError):  # The watcher has noted that too.
            return None
        change = self._workspace.change(path, file, path, self._stamp(path))
        if (target := self._target(path)) != path:
            change = self._workspace.versions.change(target, file._replace(path=target))._replace(is_rewritten=True)
        elif file.key and not change.origin:
            change = change._replace(new_folder=self._new_folders[os.path.dirname(path)])
        if self._workspace.was_appended_to(path) and not change.is_rewritten:
            change = change._replace(is_appended=file.size > (change.bases[-1].size if change.bases else 0))
        elif not self._workspace.is_watched:
            change = change._replace(is_unwatched=True)
        self.sources[target] = path
        if then and file.key and self._writers:  # A write through a memory map may change no time, and tell no watcher.
            then = then._replace(changed_ns=0)
            if self._workspace.root + path in self._writers():
                self.open.add(path)
        return change, then

    def _deletion(self, path: str) -> Seen | None:
        """Give a deletion to send. A task with a folder of its own (`--into`) deletes nothing outside that."""
        workspace, target = self._workspace, self._target(path)
        if target == path or workspace.versions.has_sent(target) or path in workspace.stand_ins.sources:
            self.sources[target] = path
            return workspace.versions.change(target, None), None
        workspace.left_out[path] = None
        workspace.unsent.discard(path)
        return None

    def _target(self, path: str) -> str:
        """Give the path at home at which a file lands, which differs only under `--into`."""
        folder, into = self._environment.folder, self._environment.into
        return into + path[len(folder) :] if into and is_within(path, folder) and not is_within(path, into) else path

    def _outermost_new(self, folder: str, above: str) -> str:
        """Give the outermost folder on the way to that one which the job has made, and which has a file right in it."""
        if above or folder in self._workspace.listed or folder == "/":
            return above
        with contextlib.suppress(OSError), os.scandir(self._workspace.root + folder) as entries:
            return folder if any(entry.is_file(follow_symlinks=False) for entry in entries) else ""
        return ""

    def _look_at(self, path: str) -> os.stat_result | None:
        """Give a path's status, or None if there is nothing there or it lies behind a link."""
        here = self._workspace.root + path
        try:
            return os.lstat(here) if self._is_real[os.path.dirname(here)] else None
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _stamp(self, path: str) -> Stamp | None:
        return stamp(self._workspace.root + path, follow=False)

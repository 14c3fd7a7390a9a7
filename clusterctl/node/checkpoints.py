"""A node takes copies of a running task's checkpoint, at moments when that is whole."""

import os
import shutil
import time
from collections.abc import Callable, Iterable

from clusterctl.base.files import Stamp, is_folder, remove, stamp, tree
from clusterctl.data.blobs import describe
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.model import File

_Stamps = dict[str, Stamp | None]


class Checkpoint:
    """This is one attempt's checkpoint in its workspace. Its methods block.

    `writers` gives the files that the job's tasks have open for writing.
    """

    def __init__(self, workspace: Workspace, path: str, run: int, writers: Callable[[], set[str]]) -> None:
        self.spool = f"{workspace.root}.checkpoint-{run}"  # A copy waits here while it travels.
        self._workspace = workspace
        self._path = workspace.here(path)
        self._writers = writers
        self._seen = self._saved = self._closed = self._stamps()
        self.closed_at = 0.0  # Its last version that no process had open was first seen so at this time.
        self._at_home = self._describe(self._saved)
        self._taken: tuple[_Stamps, dict[str, File]] = self._saved, self._at_home

    def look(self) -> bool:
        """Note how it is now, and say whether that is as at the last look."""
        stamps = self._stamps()
        unchanged, self._seen = stamps == self._seen, stamps
        if stamps != self._closed and self._writers().isdisjoint(map(os.path.realpath, stamps)):
            self._closed, self.closed_at = stamps, time.monotonic()
        return unchanged

    def is_whole_after_a_kill(self, alive_at: float) -> bool:
        """A file counts only if it was seen closed while its task was surely alive, or was renamed into place."""
        sure = self._closed if self.closed_at < alive_at else self._saved
        changed = [now for path, now in self._stamps().items() if now != sure.get(path) and not is_folder(path)]
        return all(now and now[0] > now[3] for now in changed)

    def take(self) -> tuple[dict[str, str], list[File]] | None:
        """Copy what has changed to the spool, unless it is being written.

        Give the copy of each path, and the files that have been removed.
        """
        self.look()
        stamps = self._seen
        if stamps != self._closed:
            return None
        if stamps == self._saved or not stamps:
            return {}, []
        remove(self.spool)
        os.mkdir(self.spool)
        copies = {}
        try:
            files = self._describe(stamps)
            for number, path in enumerate(path for path in stamps if stamps[path] != self._saved.get(path)):
                copy = copies[path] = f"{self.spool}/{number}"
                os.mkdir(copy) if is_folder(path) else shutil.copy2(path, copy, follow_symlinks=False)
        except FileNotFoundError:
            return None
        if self._stamps() != stamps:
            return None
        self._taken = stamps, files
        return copies, [file for path, file in reversed(self._at_home.items()) if path not in stamps]

    def note_saved(self) -> None:
        """Note that the copy which was taken last has been put in place at home."""
        self._saved, self._at_home = self._taken
        remove(self.spool)

    def _stamps(self) -> _Stamps:
        return {path: found for path in tree(self._path) if (found := stamp(path, follow=False))}

    def _describe(self, paths: Iterable[str]) -> dict[str, File]:
        start = len(self._workspace.root)
        return {
            path: describe(path, os.lstat(path), "" if is_folder(path) else "file")._replace(path=path[start:])
            for path in paths
        }

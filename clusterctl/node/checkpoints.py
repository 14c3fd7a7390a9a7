"""A node copies a running task's checkpoint home, at moments when that is whole."""

import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence

from clusterctl.base.files import Stamp, is_folder, remove, stamp, tree
from clusterctl.data.blobs import describe
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.stored import Error, File
from clusterctl.transport.coroutines import Coroutine, run_in_thread, until
from clusterctl.transport.loop import EventLoop

# A checkpoint is looked at this often, and more often while a copy of it is due.
LOOK_SECONDS = 0.5
# A process that is killed closes its files too, and its node may not hear of that for this long.
_DOUBT_SECONDS = 1.25
# A copy waits for a pause in the writing of this share of the interval, or this long at most.
_PAUSE_SHARE, _LONGEST_PAUSE_SECONDS = 0.05, 2.0

_Stamps = dict[str, Stamp]  # They are by the paths at home.
Writers = Callable[[], Mapping[str, bool]]  # This is `open_for_writing` for all of a node's tasks.
Deliver = Callable[[Mapping[str, str], Sequence[File]], Coroutine[object]]


class CheckpointFiles:
    """This follows the files of one attempt's checkpoint in its workspace. Its methods block."""

    def __init__(self, workspace: Workspace, path: str, run: int, writers: Writers) -> None:
        self.spool = f"{workspace.root}.checkpoint-{run}"  # A copy waits here while it travels.
        self.held = ""  # A process had this file open at the last look.
        self.closed_at = 0.0  # Its last version that no process had open was first seen so at this time.
        self._home, self._top = path, os.path.realpath(workspace.here(path))
        self._writers = writers
        self._logs: set[str] = set()  # These files of a folder are open for appending, and wait for the last copy.
        self._saved: _Stamps = {}
        self._seen = self._saved = self._closed = self._stamps()
        self._at_home = self._describe(self._saved)
        self._taken = self._saved, self._at_home

    def look(self) -> bool:
        """Note how it is now, and say whether that is as at the last look."""
        stamps = self._stamps()
        if stamps != self._closed or self._logs:
            writers = self._writers()
            held = {path: writers[self._here(path)] for path in (*stamps, *self._logs) if self._here(path) in writers}
            self._logs = {path for path, appends in held.items() if appends and path != self._home}
            self.held = min(held.keys() - self._logs, default="")
            stamps = self._without_logs(stamps)
            if not self.held and stamps != self._closed:
                self._closed, self.closed_at = stamps, time.monotonic()
        unchanged, self._seen = stamps == self._seen, stamps
        return unchanged

    def is_whole(self, error: Error | None, alive_at: float) -> bool:
        """Say whether an attempt that has ended, and was surely alive at that time, has left it whole."""
        stamps = self._stamps()
        if error is None or error.kind in ("raised", "invalid"):
            return True
        if error.kind == "exited" and (error.status or 0) <= 128:  # A child of the command may have been killed.
            return not self.held or stamps.get(self.held) != self._seen.get(self.held)
        sure = self._closed if self.closed_at < alive_at else self._saved
        changed = [now for path, now in stamps.items() if now != sure.get(path) and not is_folder(self._here(path))]
        return all(now.changed_ns > now.modified_ns for now in changed)  # Such a file was renamed into place.

    def take(self, last: bool) -> tuple[dict[str, str], list[File]] | None:
        """Copy what has changed to the spool, unless it is being written, which cannot be if this is the `last` copy.

        Give the copy of each path, and the files that have been removed.
        """
        if last:
            self._logs = set()
            self._seen = self._closed = self._stamps()
        else:
            self.look()
        if (stamps := self._seen) != self._closed:
            return None
        if stamps == self._saved or not (stamps or last):
            return {}, []
        remove(self.spool)
        os.mkdir(self.spool)
        changed = {path: now for path, now in stamps.items() if now != self._saved.get(path)}
        copies = {path: f"{self.spool}/{number}" for number, path in enumerate(changed)}
        try:
            files = {path: self._at_home[path] for path in stamps if path not in changed} | self._describe(changed)
            for path, copy in copies.items():
                self._copy(self._here(path), copy)
        except FileNotFoundError:
            return None
        if self._stamps() != stamps:
            return None
        self._taken = stamps, files
        return copies, [self._at_home[path] for path in sorted(self._at_home.keys() - stamps.keys(), reverse=True)]

    def note_saved(self) -> None:
        """Note that the copy which was taken last has been put in place at home."""
        self._saved, self._at_home = self._taken
        remove(self.spool)

    def _here(self, path: str) -> str:
        return self._top + path[len(self._home) :]

    def _stamps(self) -> _Stamps:
        stamps = {self._home + path[len(self._top) :]: stamp(path, follow=False) for path in tree(self._top)}
        return self._without_logs({path: now for path, now in stamps.items() if now})

    def _without_logs(self, stamps: _Stamps) -> _Stamps:
        """Have each open log count as it was last saved."""
        others = {path: now for path, now in stamps.items() if path not in self._logs}
        return others | {path: self._saved[path] for path in self._logs if path in self._saved}

    def _describe(self, stamps: _Stamps) -> dict[str, File]:
        places = {path: self._here(path) for path in stamps}
        return {
            path: describe(here, os.lstat(here), "" if is_folder(here) else "file")._replace(path=path)
            for path, here in places.items()
        }

    def _copy(self, path: str, copy: str) -> None:
        if is_folder(path):
            os.mkdir(copy)
            shutil.copymode(path, copy)
        elif os.path.isfile(path) or os.path.islink(path):
            shutil.copy2(path, copy, follow_symlinks=False)


class Checkpointer:
    """This decides when an attempt's checkpoint is copied, and has `deliver` send it."""

    def __init__(self, loop: EventLoop, files: CheckpointFiles, deliver: Deliver) -> None:
        self._loop = loop
        self._files = files
        self._deliver = deliver
        self._busy = False
        self._ended = 0.0

    def stop(self) -> None:
        """Note that the attempt has ended, or is being killed."""
        self._ended = self._ended or time.monotonic()

    def keep_saving(self, every: float, complain: Callable[[str], object]) -> Coroutine[None]:
        """Copy the checkpoint home at that interval, until the attempt ends."""
        files, pause, complained = self._files, min(every * _PAUSE_SHARE, _LONGEST_PAUSE_SECONDS), False
        saved = looked = changed = time.monotonic()
        while not self._ended:
            now = time.monotonic()
            if now - looked > (pause if now - saved > every else LOOK_SECONDS):
                self._busy, looked = True, now
                try:
                    if not (yield from run_in_thread(self._loop, files.look)):
                        changed = now
                    # One that is written without a pause is taken all the same after a second interval.
                    if now - saved > every * (1 if now - changed >= pause else 2) and (yield from self._save(False)):
                        saved = now
                    elif files.held and now - saved > 3 * every + _DOUBT_SECONDS and not complained:
                        complained = True
                        complain(f"the checkpoint is not copied while {files.held} is open for writing")
                except (OSError, RequestError) as error:
                    saved = now
                    complain(f"cannot save the checkpoint: {error}")
                finally:
                    self._busy = False
            yield

    def save_at_last(self, error: Error | None, alone: bool) -> Coroutine[None]:
        """Copy the checkpoint home unless the attempt's end may have cut it short. Other ranks may still use it."""
        self.stop()
        while self._busy:
            yield
        try:
            alive_at = self._ended - _DOUBT_SECONDS
            if (yield from run_in_thread(self._loop, lambda: self._files.is_whole(error, alive_at))):
                yield from self._save(last=alone)
        finally:
            self._loop.in_thread(lambda: remove(self._files.spool))

    def _save(self, last: bool) -> Coroutine[bool]:
        """Take a copy and send it. Say whether all is saved."""
        files, running = self._files, not self._ended
        if (taken := (yield from run_in_thread(self._loop, lambda: files.take(last)))) is None:
            return False
        if any(taken):
            doubt = files.closed_at + _DOUBT_SECONDS - time.monotonic()
            if running and (yield from until(lambda: self._ended, doubt)):
                return False
            yield from self._deliver(*taken)
            yield from run_in_thread(self._loop, files.note_saved)
        return True

"""A node copies a running task's checkpoint home, at moments when that is whole."""

import os
import stat
import time
from collections.abc import Callable, Mapping, Sequence

from clusterctl.base.files import Stamp, is_folder, stamp, tree
from clusterctl.node.versions import Seen, Versions
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.stored import Error, File
from clusterctl.transport.coroutines import Coroutine, run_in_thread, until
from clusterctl.transport.loop import EventLoop
from clusterctl.trees.scan import Scanner

# A checkpoint is looked at this often, and more often while a copy of it is due.
LOOK_SECONDS = 0.5
# A process that is killed closes its files too, and its node may not hear of that for this long.
_DOUBT_SECONDS = 1.25
# A copy waits for a pause in the writing of this share of the interval, or this long at most.
_PAUSE_SHARE, _LONGEST_PAUSE_SECONDS = 0.05, 2.0

_Stamps = dict[str, Stamp]  # They are by the paths at home.
Writers = Callable[[], Mapping[str, bool]]  # This is `open_for_writing` for all of a node's tasks.
Deliver = Callable[[Scanner, Sequence[Seen]], Coroutine[object]]


class CheckpointFiles:
    """This follows the files of one attempt's checkpoint in its workspace. Its methods block."""

    def __init__(self, workspace: Workspace, path: str, writers: Writers) -> None:
        self.path = path
        self.spool = os.path.dirname(workspace.root)  # A copy waits on this disk while it travels.
        self.held = ""  # A process had this file open at the last look.
        self.closed_at = 0.0  # Its last version that no process had open was first seen so at this time.
        self._top = os.path.realpath(workspace.here(path))
        self._writers = writers
        self._logs: set[str] = set()  # These files of a folder are open for appending, and wait for the last copy.
        self._saved: _Stamps = {}
        self._seen = self._saved = self._closed = self._stamps()
        self._taken = self._saved
        self._workspace = workspace

    def look(self) -> bool:
        """Note how it is now, and say whether that is as at the last look."""
        stamps = self._stamps()
        if stamps != self._closed or self._logs:
            writers = self._writers()
            held = {path: writers[self._here(path)] for path in (*stamps, *self._logs) if self._here(path) in writers}
            self._logs = {path for path, appends in held.items() if appends and path != self.path}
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

    def take(self, scanner: Scanner, versions: Versions, last: bool) -> list[Seen] | None:
        """List all of it and copy what has changed, unless it is being written, which cannot be for the `last` copy."""
        if last:
            self._logs = set()
            self._seen = self._closed = self._stamps()
        else:
            self.look()
        if (stamps := self._seen) != self._closed:
            return None
        if stamps == self._saved or not (stamps or last):
            return []
        changes: list[Seen] = []
        for path, then in stamps.items():
            file = versions.latest(path)
            if file is None or then != self._saved.get(path):
                try:
                    file = self._copy(scanner, path)
                except FileNotFoundError:
                    return None
            else:  # It is needed only if it is missing at home.
                scanner.lent.add_file(file, self._here(path))
            changes += [(versions.change(path, file), then)] if file else []
        if self._stamps() != stamps:
            return None
        self._taken = stamps
        removed = set(versions.within(self.path)).difference(stamps, self._logs)
        return changes + [(versions.change(path, None), None) for path in sorted(removed)]

    def note_saved(self, changes: Sequence[Seen]) -> None:
        """Note that the copy which was taken last has landed."""
        self._saved = self._taken
        for change, then in changes:
            self._workspace.note_sent(self._here(change.path).removeprefix(self._workspace.root), change.new, then)

    def _here(self, path: str) -> str:
        return self._top + path[len(self.path) :]

    def _stamps(self) -> _Stamps:
        stamps = {self.path + path[len(self._top) :]: stamp(path, follow=False) for path in tree(self._top)}
        return self._without_logs({path: now for path, now in stamps.items() if now})

    def _without_logs(self, stamps: _Stamps) -> _Stamps:
        """Have each open log count as it was last saved."""
        others = {path: now for path, now in stamps.items() if path not in self._logs}
        return others | {path: self._saved[path] for path in self._logs if path in self._saved}

    def _copy(self, scanner: Scanner, path: str) -> File | None:
        found = os.lstat(here := self._here(path))
        if stat.S_IFMT(found.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return None
        return self._workspace.read(here, scanner, copy=True)[0]._replace(path=path)


class Checkpointer:
    """This decides when an attempt's checkpoint is copied, and has `deliver` send it."""

    def __init__(self, loop: EventLoop, files: CheckpointFiles, versions: Versions, deliver: Deliver) -> None:
        self._versions = versions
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
        alive_at = self._ended - _DOUBT_SECONDS
        if (yield from run_in_thread(self._loop, lambda: self._files.is_whole(error, alive_at))):
            yield from self._save(last=alone)

    def _save(self, last: bool) -> Coroutine[bool]:
        """Take a copy and send it. Say whether all is saved."""
        files, running, versions = self._files, not self._ended, self._versions
        with versions.sending() as claim:
            yield from until(lambda: claim([files.path]))
            scanner = Scanner(copies_in=files.spool)
            changes = yield from run_in_thread(self._loop, lambda: files.take(scanner, versions, last))
            if changes is None:
                return False
            if changes:
                doubt = files.closed_at + _DOUBT_SECONDS - time.monotonic()
                if running and (yield from until(lambda: self._ended, doubt)):
                    return False
                yield from self._deliver(scanner, changes)
                files.note_saved(changes)
        return True

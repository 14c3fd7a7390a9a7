"""Checkpoints: a file or folder of a task's (`--checkpoint`) that is copied home while it runs, to resume from.

The task does not say when it has finished saving, and a copy at any fixed moment could replace a good checkpoint with
half of one. So the node copies it only while it is whole: when no process has a file of it open for writing, logs
apart. A log is a file in a checkpoint's folder that is open for appending, or that is lines of text and has only grown
for a while. It is copied as far as it has come. A process that is killed closes its files too, so after a kill each
changed file needs a reason to count as whole. A node that sees the real folder copies nothing.

The other parts:

    cli/job_flags.py, client/options.py      The option, which `sweep/outputs.py` checks, and its interval
    protocol/stored.py                       `CHECKPOINT`, the role of such an output, and `Delivery.whole`
    node/staging.py, head/projects.py        Bring the last copy to the next attempt, by `Workspace.bring`
    shipping/files.py                        Sends one that is there already to a head elsewhere
    node/task_files.py, node/reporter.py     Send each copy, and the last when the attempt ends
    head/outputs.py, trees/landing.py        Land a copy as one, so that nobody sees a mix of two
    head/deliveries.py, trees/overlay.py     Keep only the latest at a head elsewhere, for `client/arrivals.py`
    node/controller.py, core/outcomes.py     Stop an attempt before its allocation ends, at no cost to its retries
"""

import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from clusterctl.base import processes, system
from clusterctl.base.files import Stamp, is_folder, stamp, tree
from clusterctl.base.limits import KIB
from clusterctl.node.versions import Seen, Versions
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.stored import Error, File
from clusterctl.transport.coroutines import Coroutine, run_in_thread, until
from clusterctl.transport.loop import EventLoop
from clusterctl.trees.entries import is_tree_entry
from clusterctl.trees.scan import Scanner

# A checkpoint is looked at this often, and more often while a copy of it is due.
LOOK_SECONDS = 0.5
# A process that is killed closes its files too, and its node may not hear of that for this long.
_DOUBT_SECONDS = 1.25
# A copy waits for a pause in the writing of this share of the interval, or this long at most.
_PAUSE_SHARE, _LONGEST_PAUSE_SECONDS = 0.05, 2.0
# A file that is not open for appending can be a log once it has been open for this long.
_LOG_SECONDS = 1.5
# A process that does not catch SIGTERM may write for this long after its node has decided to send that.
_SIGNAL_SECONDS = 0.25

_Stamps = dict[str, Stamp]  # By the paths at home.
# Gives the files that the node's tasks have open for writing, and for each whether that is for appending.
Writers = Callable[[], Mapping[str, bool]]
SendCopy = Callable[[Scanner, Sequence[Seen]], Coroutine[object]]


class _Kill(NamedTuple):
    """How a checkpoint was just before its task got SIGTERM."""

    at: float  # By the clock that dates files.
    grace: float
    stamps: _Stamps
    held: set[str]
    is_caught: bool  # Some process would outlive the signal.


class CheckpointFiles:
    """Follows the files of one attempt's checkpoint in its workspace. Its methods block."""

    def __init__(self, workspace: Workspace, path: str, writers: Writers) -> None:
        self.path = path
        self.spool = workspace.spool
        self.held = ""  # A file that some process had open for writing at the last look.
        self.closed_at = 0.0  # When `_closed` was first seen.
        self._top = os.path.realpath(workspace.here(path))
        self._writers = writers
        self._logs: set[str] = set()
        self._growing: dict[str, tuple[float, Stamp]] = {}  # Each has been open, and has only grown, since that time.
        self._kill: _Kill | None = None
        self._seen = self._stamps()  # At the last look.
        self._closed = self._seen  # At the last look that found no file open.
        self._taken = self._seen  # Of the last copy.
        self._saved = self._seen  # Of the last copy that has landed.
        self._workspace = workspace

    def look(self) -> bool:
        """Note how it is now, and say whether that is as at the last look."""
        stamps = self._stamps()
        if stamps != self._closed or self._logs:
            writers, now = self._writers(), time.monotonic()
            held = {path: then for path, then in stamps.items() if self._here(path) in writers}
            growing = {path: since for path, (since, then) in self._growing.items() if _grew(then, held.get(path))}
            self._growing = {path: (growing.get(path, now), then) for path, then in held.items()}
            lasting = {path for path, since in growing.items() if now - since > _LOG_SECONDS}
            self._logs = {
                path
                for path in held.keys() - {self.path}
                if writers[self._here(path)] or (path in lasting and is_log(self._here(path)))
            }
            self.held = min(held.keys() - self._logs, default="")
            stamps = self._without_logs(stamps)
            if not self.held and stamps != self._closed:
                self._closed, self.closed_at = stamps, time.monotonic()
        unchanged, self._seen = stamps == self._seen, stamps
        return unchanged

    def note_kill(self, grace: float) -> None:
        """Note how it is, since its task is about to get SIGTERM, and after that many seconds SIGKILL."""
        stamps, writers = self._without_logs(self._stamps()), self._writers()
        held = {path for path in stamps if self._here(path) in writers}
        self._logs = self._logs | {path for path in held - {self.path} if writers[self._here(path)]}
        self._kill = _Kill(time.time(), grace, stamps, held, any(map(_outlives_sigterm, processes.descendants())))

    def is_whole(self, error: Error | None, alive_at: float) -> bool:
        """Say whether an attempt that has ended, and was surely alive at that time, has left it whole."""
        stamps = self._without_logs(self._stamps())
        if error is None or error.kind in ("raised", "invalid"):
            self._logs = set()
            return True
        if error.kind == "exited" and (error.status or 0) <= 128:  # A child of the command may have been killed.
            return not self.held or stamps.get(self.held) != self._seen.get(self.held)
        sure = self._closed if self.closed_at < alive_at else self._saved
        changed = (path for path, now in stamps.items() if now != sure.get(path) and not is_folder(self._here(path)))
        return all(self._was_finished(path, stamps[path]) for path in changed)

    def _was_finished(self, path: str, now: Stamp) -> bool:
        """Say whether a file that has changed was complete before its task was killed."""
        if now.changed_ns > now.modified_ns:  # It was renamed into place.
            return True
        if (kill := self._kill) is None:
            return False
        if now == kill.stamps.get(path):
            return path not in kill.held
        has_left_by_itself = kill.is_caught and time.time() < kill.at + kill.grace
        return has_left_by_itself and (path not in kill.held or now.modified_ns / 1e9 > kill.at + _SIGNAL_SECONDS)

    def take(self, scanner: Scanner, versions: Versions, last: bool) -> list[Seen] | None:
        """List all of it and copy what has changed, unless it is being written, which cannot be for the `last` copy."""
        if last:
            self._seen = self._closed = self._without_logs(self._stamps())
        else:
            self.look()
        if self._seen != self._closed:
            return None
        # An empty log replaces nothing, since it may be a file of the checkpoint that is about to be written.
        logs = {path: now for path, now in self._stamps().items() if path in self._logs}
        kept = {path: self._saved[path] for path, now in logs.items() if not now.size and path in self._saved}
        stamps = self._seen | logs | kept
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
            if file:
                changes.append((versions.change(path, file), then))
        if self._without_logs(self._stamps()) != self._seen:
            return None
        self._taken = stamps
        removed = set(versions.within(self.path)).difference(stamps)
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
        return {path: now for path, now in stamps.items() if now}

    def _without_logs(self, stamps: _Stamps) -> _Stamps:
        return {path: now for path, now in stamps.items() if path not in self._logs}

    def _copy(self, scanner: Scanner, path: str) -> File | None:
        here = self._here(path)
        if not is_tree_entry(os.lstat(here)):
            return None
        return self._workspace.read(here, scanner, copy=True)[0]._replace(path=path)


def _grew(then: Stamp, now: Stamp | None) -> bool:
    return now is not None and (now == then or (now.inode == then.inode and now.size > then.size))


def is_log(path: str) -> bool:
    """Say whether a file is empty, begins with lines of text, or is one of TensorBoard's."""
    try:
        with open(path, "rb") as file:
            start = file.read(64 * KIB)
    except OSError:
        return False
    return not start or (b"\n" in start and b"\0" not in start) or ".tfevents." in os.path.basename(path)


def _outlives_sigterm(process: processes.Process) -> bool:
    """Only Linux says which signals a process catches or ignores, so elsewhere any may."""
    if not system.LINUX:
        return True
    try:
        with open(f"/proc/{process.pid}/status", "rb") as file:
            masks = [int(line.split()[1], 16) for line in file if line.startswith((b"SigCgt:", b"SigIgn:"))]
    except OSError:
        return False
    return any(mask >> (signal.SIGTERM - 1) & 1 for mask in masks)


class Checkpointer:
    """Decides when an attempt's checkpoint is copied, and has `deliver` send it."""

    def __init__(self, loop: EventLoop, files: CheckpointFiles, versions: Versions, deliver: SendCopy) -> None:
        self._versions = versions
        self._loop = loop
        self._files = files
        self._deliver = deliver
        self._busy = False
        self._ended = 0.0  # When the attempt ended or got SIGTERM, and 0 while it runs.
        self._grace = 0.0
        self._is_gone = False  # Its processes have exited, which after SIGTERM may take a while.

    def stop(self, grace: float) -> None:
        """Note that the attempt is about to be killed, unless it has ended."""
        if not self._ended:
            self._ended, self._grace = time.monotonic(), grace
            self._files.note_kill(grace)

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
                    interval = every if now - changed >= pause else 2 * every
                    if now - saved > interval and (yield from self._save(last=False)):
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
        while not self._is_gone and (now := time.monotonic()) < self._ended + self._grace:
            if now - looked > LOOK_SECONDS:  # A task may save on SIGTERM, and yet not end.
                self._busy, looked = True, now
                try:
                    yield from run_in_thread(self._loop, files.look)
                finally:
                    self._busy = False
            yield

    def save_at_last(self, error: Error | None, alone: bool) -> Coroutine[None]:
        """Copy the checkpoint home unless the attempt's end may have cut it short. Other ranks may still use it."""
        alive_at = time.monotonic() - _DOUBT_SECONDS
        self._ended, self._is_gone = self._ended or time.monotonic(), True
        while self._busy:
            yield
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

"""This module sends an attempt's outputs, artifacts and checkpoint to the head, and says what a failed one lacked."""

import functools
import glob
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import Stamp, remove, stamp, stamp_of
from clusterctl.base.limits import REPORT_BYTES
from clusterctl.data.blobs import describe
from clusterctl.data.changes import Changes
from clusterctl.data.outputs import Whereabouts, anchored, covers, invocation_for
from clusterctl.node.checkpoints import Checkpoint
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.ids import output_key
from clusterctl.protocol.model import ARTIFACT, CHECKPOINT, REPORT, Attachment, Error, File, RequestError, Spec
from clusterctl.protocol.node import Attempt, Contested, Deliver, FindLeftOut, Peer
from clusterctl.transport.coroutines import Coroutine, answer_to, run_in_thread, until
from clusterctl.transport.link import Link
from clusterctl.transport.loop import EventLoop

# A checkpoint is looked at this often, and while a copy of it is due, at every tick.
LOOK_SECONDS = 0.5
# A process that is killed closes its files too, and its node may not hear of that for this long.
_DOUBT_SECONDS = 1.25
# A copy waits for a pause in the writing of this share of the interval, or this long at most.
_PAUSE_SHARE, _LONGEST_PAUSE_SECONDS = 0.05, 2.0
# A message may have a path in quotes, between colons, or as a word.
_PATH_FORMS = (r"'([^']+)'", r'"([^"]+)"', r"\u2018([^\u2019]+)", r": ([^:]+)(?=:)", r"""([^\s'"`:;,()<>|=]*[\w*])""")
_MOST_WORDS = 200


class FileIO(NamedTuple):
    """The files of all of a node's attempts are sent through these."""

    loop: EventLoop
    link: Link
    peer: Peer
    exports: dict[str, Path]  # The head can pull these files, by key.
    remote: bool
    writers: Callable[[], set[str]]  # This gives the files that the node's tasks have open for writing, and blocks.


class _Export(NamedTuple):
    """This is a file that is offered to the head, with how it looked at that time."""

    file: File
    path: str
    stamp: Stamp


class TaskFiles:
    """This holds what a node knows of the files of one attempt."""

    def __init__(self, io: FileIO, spec: Spec, attempt: Attempt, workspace: Workspace | None) -> None:
        self.invocation = invocation = invocation_for(spec, attempt.payload)
        self.task = attempt.task
        self.outputs = anchored(invocation.outputs, spec.environment.folder)  # These are the paths at home.
        self.checkpoint = next((out.pattern for out in self.outputs if out.role == CHECKPOINT and workspace), "")
        self.failed_neighbours: list[TaskFiles] = []  # These failed beside it, and may have left files unfinished.
        self._io = io
        self._run = attempt.id
        self._every = spec.options.checkpoint_every
        self._workspace = workspace
        self._where = Whereabouts(spec.environment.folder, workspace.root if workspace else "", io.remote)
        self._artifacts: list[tuple[str, Changes]] = []  # Each has its role.
        self._checkpoint: Checkpoint | None = None
        self._sent: dict[str, _Export] = {}
        self._exported = 0
        self._saving = False
        self._ended = 0.0

    def begin(self) -> Coroutine[None]:
        """Note how the artifacts and the checkpoint look before the attempt starts."""

        def look() -> None:
            outputs = self._where.here(self.invocation.outputs)
            self._artifacts = [(out.role, Changes(out)) for out in outputs if out.role in (ARTIFACT, REPORT)]
            if self._workspace and self.checkpoint:
                self._checkpoint = Checkpoint(self._workspace, self.checkpoint, self._run, self._io.writers)

        return run_in_thread(self._io.loop, look)

    def close(self) -> None:
        """Note that the attempt has ended, or is being killed."""
        self._ended = self._ended or time.monotonic()

    # Checkpoints.

    def keep_saving(self, complain: Callable[[str], object]) -> Coroutine[None]:
        """Copy the checkpoint home at each interval, until the attempt ends."""
        checkpoint, pause = self._checkpoint, min(self._every * _PAUSE_SHARE, _LONGEST_PAUSE_SECONDS)
        saved = looked = changed = time.monotonic()
        while checkpoint and not self._ended:
            now = time.monotonic()
            if now - looked > (pause if now - saved > self._every else LOOK_SECONDS):
                self._saving, looked = True, now
                try:
                    if not (yield from run_in_thread(self._io.loop, checkpoint.look)):
                        changed = now
                    # One that is written without a pause is taken all the same after a second interval.
                    due = now - saved > self._every * (1 if now - changed >= pause else 2)
                    if due and (yield from self._save(checkpoint, _DOUBT_SECONDS)):
                        saved = now
                except (OSError, RequestError) as error:
                    saved = now
                    complain(f"cannot save the checkpoint: {error}")
                finally:
                    self._saving = False
            yield

    def save_at_last(self, error: Error | None) -> Coroutine[None]:
        """Copy the checkpoint home now that the attempt has ended, unless that may have cut it short."""
        self.close()
        while self._saving:
            yield
        if checkpoint := self._checkpoint:
            killed = error is not None and (
                error.kind not in ("raised", "exited", "invalid") or (error.status or 0) > 128
            )
            is_whole = functools.partial(checkpoint.is_whole_after_a_kill, self._ended - _DOUBT_SECONDS)
            try:
                if not killed or (yield from run_in_thread(self._io.loop, is_whole)):
                    yield from self._save(checkpoint, 0)
            finally:
                self._io.loop.in_thread(functools.partial(remove, checkpoint.spool))

    def _save(self, checkpoint: Checkpoint, doubt: float) -> Coroutine[bool]:
        """Send a copy, if the attempt lives that long after the copy's files were closed. Say whether all is saved."""
        if (taken := (yield from run_in_thread(self._io.loop, checkpoint.take))) is None:
            return False
        copies, removed = taken
        if copies or removed:
            if doubt and (yield from until(lambda: self._ended, checkpoint.closed_at + doubt - time.monotonic())):
                return False
            sources = {self._where.at_home(path): copy for path, copy in copies.items()}
            yield from self._deliver(sources, checkpoint=True, removed=removed)
            yield from run_in_thread(self._io.loop, checkpoint.note_saved)
        return True

    # Outputs and artifacts.

    def send(self, sources: Mapping[str, str], needed: bool) -> Coroutine[None]:
        """Have the head stage the files that these paths at home have here. Only those that stay as they are count."""
        exports = yield from self._deliver({home: path for home, path in sources.items() if home not in self._sent})
        changed = yield from run_in_thread(
            self._io.loop, lambda: {e.file.path for e in exports if e.file.key and stamp(e.path, False) != e.stamp}
        )
        self._sent |= {export.file.path: export for export in exports if export.file.path not in changed}
        for path in changed if needed else ():
            if not any(output.glob and covers(output, path) for output in self.outputs):  # Or it is a neighbour's.
                raise OSError(0, "it changed after the task had ended", path)

    def find_artifacts(self) -> tuple[dict[str, str], list[Attachment]]:
        """Give the artifacts that have to travel, by their paths at home, and the test reports. This blocks."""
        sources, reports = {}, {}
        for role, changes in self._artifacts:
            for path in changes.written():
                home = self._where.at_home(path)
                if self._where.travels(path):
                    sources[home] = path if changes.is_new_link(path) else os.path.realpath(path)
                if role == REPORT and os.path.isfile(path):
                    with open(path, "rb") as file:
                        reports[home] = Attachment(home, file.read(REPORT_BYTES))
        return sources, list(reports.values())

    def settle_contests(self, neighbours: Callable[[], Iterable["TaskFiles"]]) -> Coroutine[Contested | None]:
        """Leave out the files that a neighbour has open, and name those that one may have yet to finish."""
        if self._contested(neighbours()):
            held = yield from run_in_thread(self._io.loop, self._io.writers)
            for path in self._contested(neighbours()) if held else ():
                if os.path.realpath(self._sent[path].path) in held:
                    del self._sent[path]
        contested = self._contested(neighbours())
        rivals = sorted({task for tasks in contested.values() for task in tasks})
        return Contested(self._run, list(contested), rivals) if contested else None

    def staged(self) -> list[str]:
        """Give the paths at home that wait for the attempt to be accepted."""
        for file, _, then in self._sent.values():
            if self._workspace and not file.is_folder:
                self._workspace.note_sent(file, then)
        return [path for path, export in self._sent.items() if not export.file.is_folder]

    def _contested(self, running: Iterable["TaskFiles"]) -> dict[str, list[int]]:
        others = [other for other in (*running, *self.failed_neighbours) if other.task != self.task]
        files = [path for path, export in self._sent.items() if export.file.key] if others else []
        rivals = {
            path: [other.task for other in others if any(covers(output, path) for output in other.outputs)]
            for path in files
        }
        return {path: tasks for path, tasks in rivals.items() if tasks}

    def _deliver(
        self, sources: Mapping[str, str], checkpoint: bool = False, removed: Sequence[File] = ()
    ) -> Coroutine[list[_Export]]:
        if not sources and not removed:
            return []
        io, exports = self._io, (yield from run_in_thread(self._io.loop, lambda: self._export_all(sources)))
        io.exports.update((file.key, Path(path)) for file, path, _ in exports if file.key)
        try:
            files = [export.file for export in exports]
            yield from answer_to(io.link, Deliver(self._run, self.task, files, io.peer, checkpoint, removed))
        finally:
            for export in exports:
                io.exports.pop(export.file.key, None)
        return exports

    def _export_all(self, sources: Mapping[str, str]) -> list[_Export]:
        exports = []
        for home, path in sources.items():
            found = os.lstat(path)
            if stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):  # A socket cannot travel.
                self._exported += 1
                file = describe(path, found, output_key(self._run, self._exported) * stat.S_ISREG(found.st_mode))
                exports.append(
                    _Export(file._replace(path=home, link=self._where.at_home(file.link)), path, stamp_of(found))
                )
        return exports

    # Failures.

    def explain(self, error: Error, last_words: bytes) -> Coroutine[Error]:
        """Add to an error if the task has spoken of a path that is at home, but not here."""
        where = self._where
        texts = error.message, last_words.decode(errors="replace"), *map(os.fsdecode, self.invocation.argv[1:])
        words = [word for text in (*texts, self.invocation.arguments) for word in _words(text)][:_MOST_WORDS]

        def missing() -> list[str]:
            paths = dict.fromkeys(os.path.normpath(os.path.join(where.root + where.folder, word)) for word in words)
            return [where.at_home(path) for path in paths if not os.path.lexists(path) and not glob.glob(path)]

        paths = [path for path in (yield from run_in_thread(self._io.loop, missing)) if not self._is_output(path)]
        advice = (yield from answer_to(self._io.link, FindLeftOut(where.folder, paths))).text if paths else ""
        if not advice:
            return error
        traceback = f"{error.traceback.rstrip()}\n{advice}\n" if error.pickled else error.traceback
        return error._replace(message=f"{error.message}\n{advice}", traceback=traceback)

    def _is_output(self, path: str) -> bool:
        return any(covers(output, path) for output in self.outputs)


def _words(text: str) -> list[str]:
    """Give all that could be a path in a message, the last line first."""
    lines = reversed(text.replace("\0", "").splitlines())
    return [word for line in lines for form in _PATH_FORMS for word in re.findall(form, line)]

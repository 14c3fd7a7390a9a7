"""This module sends an attempt's outputs, artifacts and checkpoint to the head, and says what a failed one lacked."""

import contextlib
import functools
import glob
import itertools
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import Stamp, stamp, stamp_of
from clusterctl.base.limits import REPORT_BYTES
from clusterctl.data.blobs import describe
from clusterctl.data.changes import Changes
from clusterctl.data.outputs import Whereabouts, anchored, covers, invocation_for, is_within
from clusterctl.node.checkpoints import Checkpointer, CheckpointFiles, Writers
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.ids import output_key
from clusterctl.protocol.node import Attempt, Contested, Deliver, FindLeftOut, Peer
from clusterctl.protocol.stored import ARTIFACT, CHECKPOINT, REPORT, REQUIRED, Attachment, Error, File, Spec
from clusterctl.transport.coroutines import Coroutine, answer_to, run_in_thread
from clusterctl.transport.link import Link
from clusterctl.transport.loop import EventLoop

# A message may have a path in quotes, between colons, or as a word.
_PATH_FORMS = (r"'([^']+)'", r'"([^"]+)"', r"\u2018([^\u2019]+)", r": ([^:]+)(?=:)", r"""([^\s'"`:;,()<>|=]*[\w*])""")
_MOST_WORDS = 200
_WRITING_SECONDS = 15.0


class FileIO(NamedTuple):
    """The files of all of a node's attempts are sent through these."""

    loop: EventLoop
    link: Link
    peer: Peer
    exports: dict[str, Path]  # The head can pull these files, by key.
    remote: bool
    writers: Writers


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
        self.can_resume = not spec.options.at_most_once and any(out.role == CHECKPOINT for out in self.outputs)
        self.failed_neighbours: list[TaskFiles] = []  # These failed beside it, and may have left files unfinished.
        self.checkpointer: Checkpointer | None = None
        self.data_paths: dict[str, str] = {}  # The place of each data set here has its path at home.
        self._io = io
        self._run = attempt.id
        self._workspace = workspace
        self._where = Whereabouts(spec.environment.folder, workspace.root if workspace else "", io.remote)
        self._artifacts: list[tuple[str, Changes]] = []  # Each has its role.
        self._sent: dict[str, _Export] = {}
        self._numbers = itertools.count()

    def begin(self) -> Coroutine[None]:
        """Note how the artifacts and the checkpoint look before the attempt starts."""

        def look() -> None:
            outputs = self._where.here(self.invocation.outputs)
            self._artifacts = [(out.role, Changes(out)) for out in outputs if out.role in (ARTIFACT, REPORT)]
            if self._workspace and self.checkpoint:
                files = CheckpointFiles(self._workspace, self.checkpoint, self._run, self._io.writers)
                self.checkpointer = Checkpointer(
                    self._io.loop, files, functools.partial(self._deliver, checkpoint=True)
                )

        return run_in_thread(self._io.loop, look)

    def await_whole_checkpoint(self) -> Coroutine[None]:
        """Wait a while for a moment at which no process is writing the checkpoint, other than by adding to a log."""
        paths = [output.pattern for output in self._where.here(self.invocation.outputs) if output.role == CHECKPOINT]

        def wait() -> None:
            tops, deadline = list(map(os.path.realpath, paths)), time.monotonic() + _WRITING_SECONDS
            while time.monotonic() < deadline:
                held = [path for path, appends in self._io.writers().items() if not appends]
                if not any(is_within(path, top) for path in held for top in tops):
                    return
                time.sleep(0.05)

        with contextlib.suppress(OSError):
            yield from run_in_thread(self._io.loop, wait)

    def close(self) -> None:
        """Note that the attempt has ended, or is being killed."""
        if self.checkpointer:
            self.checkpointer.stop()

    # Outputs and artifacts.

    def send(self, sources: Mapping[str, str]) -> Coroutine[None]:
        """Have the head stage the files that these paths at home have here. Only those that stay as they are count."""
        sources = {home: path for home, path in sources.items() if home not in self._sent}
        exports = {export.file.path: export for export in (yield from self._deliver(sources))}

        def find_changed() -> list[str]:
            gone = [home for home, path in sources.items() if home not in exports and not os.path.lexists(path)]
            return gone + [
                home for home, (file, path, then) in exports.items() if file.key and stamp(path, False) != then
            ]

        for home in (yield from run_in_thread(self._io.loop, find_changed)):
            exports.pop(home, None)
            named = (output for output in self.outputs if output.role == REQUIRED and not output.glob)
            if any(covers(output, home) for output in named):  # Any other file may be a neighbour's.
                raise OSError(0, "it changed after the task had ended", home)
        self._sent |= exports

    def find_artifacts(self) -> tuple[dict[str, str], list[Attachment]]:
        """Give the artifacts that have to travel, by their paths at home, and the test reports. This blocks."""
        sources, reports = {}, {}
        for role, changes in self._artifacts:
            for path in changes.written():
                home = self._where.at_home(path)
                if self._where.travels(path):
                    sources[home] = path if changes.is_new_link(path) else os.path.realpath(path)
                if role == REPORT and os.path.isfile(path):
                    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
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
        self, sources: Mapping[str, str], removed: Sequence[File] = (), checkpoint: bool = False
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
        """Describe the files, links and folders that are still there. A socket or a pipe cannot travel."""
        exports = []
        for home, path in sources.items():
            with contextlib.suppress(FileNotFoundError):
                found, key = os.lstat(path), ""
                if stat.S_ISREG(found.st_mode):
                    os.close(os.open(path, os.O_RDONLY))  # The head would only be told that it is missing.
                    key = output_key(self._run, next(self._numbers))
                if key or stat.S_ISDIR(found.st_mode) or stat.S_ISLNK(found.st_mode):
                    file = describe(path, found, key)
                    exports.append(
                        _Export(file._replace(path=home, link=self._link_at_home(file.link)), path, stamp_of(found))
                    )
        return exports

    def _link_at_home(self, link: str) -> str:
        for place, path in self.data_paths.items():
            if is_within(link, place):
                return path + link[len(place) :]
        return self._where.at_home(link)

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

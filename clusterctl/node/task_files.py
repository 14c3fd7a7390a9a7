"""The files that an attempt has declared: its outputs, artifacts, test reports and checkpoint.

The runner checks the required outputs, since they count only if the task succeeds (`runner/outputs.py`). Artifacts and
checkpoints matter most when it does not, so they must outlast a killed runner, and the node looks after them: it notes
how they look before the attempt starts, and sends what differs afterwards. Tasks that have any are never sent ahead, or
the next could overwrite a file before it has been read.
"""

import contextlib
import functools
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from clusterctl.base.files import Stamp, is_folder, is_ours, size_of, stamp_of
from clusterctl.base.limits import KILL_GRACE_SECONDS, REPORT_BYTES
from clusterctl.data.changes import OutputChanges
from clusterctl.data.copy_paths import project_tops
from clusterctl.data.outputs import OutputPaths, Whereabouts, anchored, invocation_for, is_within
from clusterctl.data.reach import VERSION_CONTROL
from clusterctl.node.checkpoints import Checkpointer, CheckpointFiles, is_log
from clusterctl.node.copies import FileIO, deliver
from clusterctl.node.directories import JobDirectory
from clusterctl.node.versions import Seen
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.node import Attempt, Done
from clusterctl.protocol.stored import ARTIFACT, CHECKPOINT, REPORT, REQUIRED, Attachment, File, Spec
from clusterctl.protocol.trees import CHANGED, Deliver
from clusterctl.transport.coroutines import Coroutine, run_in_thread, until
from clusterctl.trees.entries import is_tree_entry
from clusterctl.trees.scan import Scanner

_WRITING_SECONDS = 15.0
_SCANS = 3


class TaskFiles:
    """What a node knows of the declared files of one attempt."""

    def __init__(self, io: FileIO, spec: Spec, attempt: Attempt, directory: JobDirectory) -> None:
        workspace = directory.workspace
        self.invocation = invocation = invocation_for(spec, attempt.payload)
        self.task = attempt.task
        self.outputs = anchored(invocation.outputs, spec.environment.folder)  # By their paths at home.
        self.checkpoint = next((out.pattern for out in self.outputs if out.role == CHECKPOINT and workspace), "")
        self.can_resume = not spec.options.at_most_once and any(out.role == CHECKPOINT for out in self.outputs)
        self.checkpointer: Checkpointer | None = None
        self._real_paths: dict[str, str] = {}  # Each output that is on its way lies at that path, behind any links.
        self._io = io
        self._run = attempt.id
        self._workspace = workspace
        root = workspace.root if workspace else ""
        self._where = Whereabouts(spec.environment.folder, root, io.remote, project_tops(spec.environment))
        self._artifacts: list[tuple[str, OutputChanges]] = []  # Each has its role.
        self._versions = directory.versions
        self._real_folder = functools.cache(os.path.realpath)

    def begin(self) -> Coroutine[None]:
        """Note how the artifacts and the checkpoint look before the attempt starts."""

        def look() -> None:
            outputs = self._where.here(self.invocation.outputs)
            self._artifacts = [(out.role, OutputChanges(out)) for out in outputs if out.role in (ARTIFACT, REPORT)]
            if self._workspace and self.checkpoint:
                files = CheckpointFiles(self._workspace, self.checkpoint, self._io.writers)
                self.checkpointer = Checkpointer(self._io.loop, files, self._versions, self._deliver)

        return run_in_thread(self._io.loop, look)

    def await_whole_checkpoint(self) -> Coroutine[None]:
        """Wait a while for a moment at which no process is writing the checkpoint, other than by adding to a log."""
        paths = [output.pattern for output in self._where.here(self.invocation.outputs) if output.role == CHECKPOINT]

        def wait() -> None:
            tops, deadline = list(map(os.path.realpath, paths)), time.monotonic() + _WRITING_SECONDS
            while time.monotonic() < deadline:
                held = [path for path, appends in self._io.writers().items() if not appends]
                inside = [path for path in held if any(is_within(path, top) for top in tops)]
                if all(path not in tops and size_of(Path(path)) and is_log(path) for path in inside):
                    return
                time.sleep(0.05)

        with contextlib.suppress(OSError):
            yield from run_in_thread(self._io.loop, wait)

    def close(self, grace: float = KILL_GRACE_SECONDS) -> None:
        """Note that the attempt has ended, or is being killed with that many seconds of grace."""
        if self.checkpointer:
            self.checkpointer.stop(grace)

    # Outputs and artifacts.

    def send(self, sources: Mapping[str, str], done: Done) -> Coroutine[bool]:
        """Have the head land the files that these paths at home have here, and with them take the attempt's outcome.

        Say whether it has, which is not needed if there is nothing to land.
        """
        with self._versions.sending() as claim:
            yield from until(lambda: claim(sources))
            for attempt in range(_SCANS):
                scanner = Scanner(copies=attempt > 0)
                scan = functools.partial(self._scan, scanner, sources)
                changes = yield from run_in_thread(self._io.loop, scan)
                if not changes and not done.staged:
                    return False
                try:
                    yield from self._deliver(scanner, changes, done)
                    return True
                except RequestError as refusal:
                    if refusal.error.type != CHANGED:
                        raise
        raise OSError(0, "they kept changing after the task had ended")

    def find_artifacts(self) -> tuple[dict[str, str], list[Attachment]]:
        """Give the artifacts that have to travel, by their paths at home, and the test reports. This blocks."""
        sources, reports = {}, {}
        is_marked = self._workspace.marked_folders() if self._workspace else {}
        for role, changes in self._artifacts:
            for path in changes.written():
                home = self._where.at_home(path)
                if self._where.travels(path) and not self._is_rescanned(path, is_marked):
                    sources[home] = path if changes.is_new_link(path) else os.path.realpath(path)
                if role == REPORT and os.path.isfile(path):
                    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                        reports[home] = Attachment(home, file.read(REPORT_BYTES))
        return sources, list(reports.values())

    def _is_rescanned(self, path: str, is_marked: Mapping[str, bool]) -> bool:
        """Say whether an artifact goes home as any file would, or is one that never does."""
        workspace, real = self._workspace, self._behind_links(path)
        if not workspace or not is_within(real, workspace.root):
            return False
        home = self._where.at_home(real)
        if is_ours(os.path.basename(home)) or not VERSION_CONTROL.isdisjoint(home.split("/")):
            return True
        return workspace.reach.may_write(home, is_folder(real)) and not is_marked[os.path.dirname(home)]

    def _scan(self, scanner: Scanner, sources: Mapping[str, str]) -> list[Seen]:
        """Describe the files, links and folders to send, each with its stamp. A socket or a pipe cannot travel."""
        required = OutputPaths(output for output in self.outputs if output.role == REQUIRED and not output.glob)
        globbed = OutputPaths(output for output in self.outputs if output.role == REQUIRED and output.glob)
        writers = functools.cache(self._io.writers)
        changes: list[Seen] = []
        for home, path in sources.items():
            try:
                found = os.lstat(path)
                if not is_tree_entry(found):
                    continue
                if home in globbed and os.path.realpath(path) in writers():
                    continue  # This attempt has closed its outputs, so the file is another task's.
                file, then = self._read(path, found, scanner)
            except FileNotFoundError:
                if home in required:  # Any other file may have been a neighbour's.
                    raise OSError(0, "it changed after the task had ended", home) from None
                continue
            real = self._behind_links(path)
            if self._workspace:
                change = self._workspace.change(home, file, self._where.at_home(real), stamp_of(found))
            else:
                change = self._versions.change(home, file._replace(path=home), real)
            if change.is_real:
                changes.append((change, then))
                if self._where.root and is_within(real, self._where.root):
                    self._real_paths[home] = self._where.at_home(real)
        return changes

    def _deliver(self, scanner: Scanner, changes: Sequence[Seen], done: Done | None = None) -> Coroutine[None]:
        question = Deliver(self._run, self.task, self._io.blocks.itself, done=done, copy=self._where.root)
        yield from deliver(self._io, scanner, changes, question)
        self._versions.note_sent(change for change, _ in changes)
        for change, then in changes:
            if self._workspace and change.path in self._real_paths:
                self._workspace.note_sent(self._real_paths.pop(change.path), change.new, then)

    def _behind_links(self, path: str) -> str:
        """Resolve the links above a path, but not the path itself."""
        folder, name = os.path.split(path)
        return os.path.join(self._real_folder(folder), name)

    def _read(self, path: str, found: os.stat_result, scanner: Scanner) -> tuple[File, Stamp | None]:
        return self._workspace.read(path, scanner) if self._workspace else (scanner.entry(path, found), None)

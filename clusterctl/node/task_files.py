"""This module sends an attempt's outputs, artifacts and checkpoint to the head, and says what a failed one lacked."""

import contextlib
import functools
import glob
import os
import re
import stat
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from clusterctl.base.files import stamp_of
from clusterctl.base.limits import REPORT_BYTES
from clusterctl.data.changes import Changes
from clusterctl.data.outputs import Selection, Whereabouts, anchored, covers, invocation_for, is_within
from clusterctl.node.blocks import NodeBlocks
from clusterctl.node.checkpoints import Checkpointer, CheckpointFiles, Writers
from clusterctl.node.directories import JobDirectory
from clusterctl.node.versions import Seen
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.codec import pack
from clusterctl.protocol.node import Attempt, Done, FindLeftOut
from clusterctl.protocol.stored import ARTIFACT, CHECKPOINT, REPORT, REQUIRED, Attachment, Error, Spec
from clusterctl.protocol.trees import CHANGED, Deliver
from clusterctl.transport.coroutines import Coroutine, answer_to, run_in_thread, until
from clusterctl.transport.link import Link
from clusterctl.transport.loop import EventLoop
from clusterctl.trees.scan import Scanner

# A message may have a path in quotes, between colons, or as a word.
_PATH_FORMS = (r"'([^']+)'", r'"([^"]+)"', r"\u2018([^\u2019]+)", r": ([^:]+)(?=:)", r"""([^\s'"`:;,()<>|=]*[\w*])""")
_MOST_WORDS = 200
_WRITING_SECONDS = 15.0
_SCANS = 3


class FileIO(NamedTuple):
    """The files of all of a node's attempts are sent through these."""

    loop: EventLoop
    link: Link
    blocks: NodeBlocks
    remote: bool
    writers: Writers


class TaskFiles:
    """This holds what a node knows of the files of one attempt."""

    def __init__(self, io: FileIO, spec: Spec, attempt: Attempt, directory: JobDirectory) -> None:
        workspace = directory.workspace
        self.invocation = invocation = invocation_for(spec, attempt.payload)
        self.task = attempt.task
        self.outputs = anchored(invocation.outputs, spec.environment.folder)  # These are the paths at home.
        self.checkpoint = next((out.pattern for out in self.outputs if out.role == CHECKPOINT and workspace), "")
        self.can_resume = not spec.options.at_most_once and any(out.role == CHECKPOINT for out in self.outputs)
        self.checkpointer: Checkpointer | None = None
        self.data_paths: dict[str, str] = {}  # The place of each data set here has its path at home.
        self._io = io
        self._run = attempt.id
        self._workspace = workspace
        self._where = Whereabouts(spec.environment.folder, workspace.root if workspace else "", io.remote)
        self._artifacts: list[tuple[str, Changes]] = []  # Each has its role.
        self._versions = directory.versions
        self._real_folder = functools.cache(os.path.realpath)

    def begin(self) -> Coroutine[None]:
        """Note how the artifacts and the checkpoint look before the attempt starts."""

        def look() -> None:
            outputs = self._where.here(self.invocation.outputs)
            self._artifacts = [(out.role, Changes(out)) for out in outputs if out.role in (ARTIFACT, REPORT)]
            if self._workspace and self.checkpoint:
                files = CheckpointFiles(self._workspace, self.checkpoint, self._io.writers, self._link_at_home)
                self.checkpointer = Checkpointer(self._io.loop, files, self._versions, self._deliver)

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

    def send(self, sources: Mapping[str, str], done: Done, neighbours: Sequence["TaskFiles"]) -> Coroutine[bool]:
        """Have the head land the files that these paths at home have here, and with them take the attempt's outcome.

        Say whether it has, which is not needed if there is nothing to land.
        """
        with self._versions.sending() as claim:
            yield from until(lambda: claim(sources))
            for attempt in range(_SCANS):
                scanner = Scanner(copies=attempt > 0)
                scan = functools.partial(self._scan, scanner, sources, neighbours)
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
        for role, changes in self._artifacts:
            for path in changes.written():
                home = self._where.at_home(path)
                if self._where.travels(path):
                    sources[home] = path if changes.is_new_link(path) else os.path.realpath(path)
                if role == REPORT and os.path.isfile(path):
                    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                        reports[home] = Attachment(home, file.read(REPORT_BYTES))
        return sources, list(reports.values())

    def _scan(self, scanner: Scanner, sources: Mapping[str, str], neighbours: Sequence["TaskFiles"]) -> list[Seen]:
        """Describe the files, links and folders to send, each with its stamp. A socket or a pipe cannot travel."""
        required = Selection(output for output in self.outputs if output.role == REQUIRED and not output.glob)
        shared = Selection(output for other in neighbours for output in other.outputs)
        writers = functools.cache(self._io.writers)
        changes: list[Seen] = []
        for home, path in sources.items():
            try:
                found = os.lstat(path)
                if stat.S_IFMT(found.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                    continue
                if home in shared and os.path.realpath(path) in writers():
                    continue  # The neighbour that has it open will send it.
                file = scanner.entry(path, found)
            except FileNotFoundError:
                if home in required:  # Any other file may have been a neighbour's.
                    raise OSError(0, "it changed after the task had ended", home) from None
                continue
            file = file._replace(path=home, link=self._link_at_home(file.link))
            real = os.path.join(self._real_folder(os.path.dirname(path)), os.path.basename(path))
            change = self._versions.change(home, file, self._where.at_home(real))
            if change.is_real:
                changes.append((change, stamp_of(found)))
        return changes

    def _deliver(self, scanner: Scanner, changes: Sequence[Seen], done: Done | None = None) -> Coroutine[None]:
        io = self._io

        def listed() -> tuple[str, list[bytes]]:
            key = scanner.lent.add_bytes(pack([change for change, _ in changes])) if changes else ""
            return key, scanner.small_blocks([key])

        key, given = yield from run_in_thread(io.loop, listed)
        with io.blocks.exchange.lending(scanner.lent):
            yield from answer_to(io.link, Deliver(self._run, self.task, io.blocks.itself, key, given, done))
        self._versions.note_sent(change for change, _ in changes)
        for change, then in changes:
            if done and self._workspace and change.new and not change.new.is_folder:
                self._workspace.note_sent(change.new, then)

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

"""Keeps a job's copy and the folder at home in step: its tasks' writes go home, and other nodes' come here.

A task's outcome must not be known before the files that it wrote are at home. So an attempt that ends waits for a
rescan (`node/rescan.py`) that began after its end. Attempts that end together share one, and one that has written
nothing waits for none. One rescan or update runs at a time.

The other way, a copy catches up only when it must. Sending each write to every node would make independent tasks pay
for outputs that they never read. So the head numbers the states of the folder as *generations*, and says which one an
attempt needs (`head/copies.py`).
"""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from clusterctl.base import processes
from clusterctl.data.outputs import OutputPaths, fixed_folder, moved
from clusterctl.data.reach import repository_of_ref
from clusterctl.node.blocks import NodeBlocks, ask_and_wait
from clusterctl.node.checkpoints import Writers
from clusterctl.node.rescan import Claims, Rescan
from clusterctl.node.stand_ins import Unfilled
from clusterctl.node.tracer import why_untraceable
from clusterctl.node.versions import Seen
from clusterctl.node.workspace import Holders, Workspace
from clusterctl.protocol.answers import Ok, RequestError, unavailable
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.stored import CHECKPOINT, REQUIRED, Error, File, Output, Spec
from clusterctl.protocol.trees import CHANGED, UNATTENDED, Deliver, FindContent, FindProject, FoundFiles, FoundProject
from clusterctl.transport.coroutines import Coroutine, Future, answer_to, run_in_thread
from clusterctl.transport.link import Link
from clusterctl.transport.loop import EventLoop
from clusterctl.trees.entries import files_in
from clusterctl.trees.scan import Scanner

# What running tasks write is sent this often, or less often while it could only wait at a head elsewhere.
_FOLLOW_SECONDS, _UNATTENDED_SECONDS = 1.5, 30.0
_SCANS = 3  # Files that change while they are sent are scanned this often.
_NAMED = 3  # An error names this many files.
WAYS_OUT = "Add --eager to send everything first, or name what the job does not need in .clusterctlignore."


class FileIO(NamedTuple):
    """What a node sends and fetches its attempts' files through."""

    loop: EventLoop
    link: Link
    blocks: NodeBlocks
    remote: bool  # The node is not on the head's machine.
    writers: Writers


class AttemptDeclarations(NamedTuple):
    """One attempt's anchored outputs. Once it has ended, it says how, and which files go home with its outcome."""

    outputs: Sequence[Output]
    has_failed: bool = False
    collected: Collection[str] | None = None


class Copy:
    """One job's use of a workspace. `is_busy` says whether any attempt is running in it."""

    def __init__(self, io: FileIO, spec: Spec, workspace: Workspace, is_busy: Callable[[], bool]) -> None:
        self.workspace = workspace
        self.spec = spec  # One of the job's specs that the head still knows.
        self.generation = 0  # It has all that had landed by this generation.
        self.awaited = 0  # The head may take it to have this generation, which is still on its way.
        self.declared: dict[int, AttemptDeclarations] = {}  # By run.
        self.ending: Future[None] | None = None  # Pending while its job's runners exit, and may yet write.
        self.fatal_error: RequestError | None = None  # Nothing more may land from it, for this reason.
        self._io = io
        self._is_busy = is_busy
        self._grant = 0  # The head's permission for its deliveries.
        self._working: Future[None] | None = None  # Pending while a rescan or an update is under way.
        self._begun = self._rescanned = 0  # Counts of full rescans, which put off no file.
        self._failure: RequestError | None = None
        self._strays: list[str] = []  # Changed files that may not go home.
        self._is_waiting = False  # The last rescan put off some file.
        self._open: set[str] = set()  # Sent while open, so looked at again after each attempt, until none runs.
        self._sent_at: dict[str, float] = {}
        self._follow_at = 0.0

    # From home to here.

    def apply_tree(self, found: FoundProject, is_new: bool) -> Coroutine[None]:
        """Make the workspace a copy of that tree, or bring the job's own up to it."""
        workspace, io, folder = self.workspace, self._io, self.spec.environment.folder

        def place() -> None:
            entries = files_in(io.blocks.read(found.tree))
            workspace.stand_ins.home = self
            if is_new:
                workspace.reset(entries, io.blocks.fetch, folder, self.spec.environment.into)
            else:
                workspace.update(entries, io.blocks.fetch, folder, self._holders)
            self.check_traceable()

        if is_new or found.tree != workspace.manifest:
            workspace.manifest = ""
            yield from run_in_thread(io.loop, place)
        workspace.manifest, self.generation, self._grant = found.tree, found.generation, self._grant or found.grant

    def _holders(self) -> Holders:
        if self._is_busy():
            return Holders(writing=self._io.writers())
        return Holders(idle=processes.open_files(processes.descendants()))

    def catch_up(self, spec: Spec, generation: int) -> Coroutine[None]:
        """Bring what other nodes have written, unless it has all up to that generation."""
        if self.generation < generation:
            self.awaited = max(self.awaited, generation)
            with (yield from self._exclusive()):
                if self.generation < generation:
                    self.workspace.expect_update()
                    is_untraced = not self.workspace.is_traced
                    question = FindProject(spec.id, self.workspace.root, is_current=True, is_untraced=is_untraced)
                    yield from self.apply_tree((yield from answer_to(self._io.link, question)), is_new=False)
                    self.generation = max(self.generation, generation)

    def check_traceable(self) -> None:
        """Refuse stand-ins on a host that cannot fill them. This blocks."""
        paths = list(self.workspace.stand_ins.by_path)
        if paths and (obstacle := why_untraceable()):
            names = ", ".join(sorted(paths)[:_NAMED])
            if len(paths) > _NAMED:
                names += f" and {len(paths) - _NAMED:,} more"
            raise Unfilled(f"this host cannot fetch {names} on demand, since {obstacle}\n{WAYS_OUT}")

    def look_up(self, paths: Sequence[str]) -> Sequence[File]:
        """Ask the head for the content of stand-ins. This blocks."""
        found: FoundFiles = ask_and_wait(self._io.blocks.ask, FindContent(self.spec.family, self.spec.id, paths))
        return found.files

    def filling(self, files: Sequence[File]) -> contextlib.AbstractContextManager[Iterator[bytes]]:
        return self._io.blocks.filling({self.workspace.root + file.path: file for file in files})

    # From here to home.

    def is_in_step(self) -> bool:
        """Say whether all that has been written here so far is known to be at home."""
        is_unsettled = (
            self._working or self._failure or self._is_waiting or self._open or self._strays or self.fatal_error
        )
        return self.spec.family < 0 or not (is_unsettled or self.workspace.watcher.has_news())

    def send_all(self) -> Coroutine[None]:
        """Return once what has been written here so far has landed, or raise why it cannot."""
        wanted = self._begun + 1
        with (yield from self._exclusive()):
            if self._rescanned < wanted and self.spec.family > 0:
                self._begun += 1
                self.workspace.unsent |= self._open
                if not self._is_busy():
                    self._open = set()
                yield from self._rescan(lambda *_: True)
                self._rescanned = self._begun
        if self._failure:
            raise self._failure
        here, strays, self._strays = self.workspace.here, self._strays, []
        if strays := [path for path in strays if os.path.lexists(here(path)) or path in self.workspace.known]:
            where, advice = "outside the project", "Name it with --out or --artifact."
            if repository_of_ref(strays[0]):
                where, advice = "in version control", "Commit, check out, tag or stash before or after the job."
            problem = f"it changed {strays[0]}, which is {where}, so that cannot come home"
            raise RequestError(Error("invalid", "OutputMismatch", f"{problem}\n{advice}"))

    def is_due(self, now: float) -> bool:
        """Say whether it is time to send what running tasks have written."""
        if self._working or self.is_in_step():
            self._follow_at = max(self._follow_at, now + _FOLLOW_SECONDS / 3)
        return now > self._follow_at

    def send_some(self) -> Coroutine[None]:
        """Send what running tasks have written. A failure is left for the end of one of them to report."""
        now = time.monotonic()
        self._follow_at = now + _FOLLOW_SECONDS

        def is_due(path: str, seconds: float) -> bool:
            return seconds < _FOLLOW_SECONDS or now - self._sent_at.setdefault(path, now) > seconds

        with (yield from self._exclusive()):
            yield from self._rescan(is_due)

    def _rescan(self, is_due: Callable[[str, float], bool]) -> Coroutine[None]:
        self._failure = None
        try:
            if self.fatal_error:
                raise self.fatal_error
            for attempt in range(_SCANS):
                if (yield from self._try_to_send(Scanner(copies=attempt > 0, copies_in=self.workspace.spool), is_due)):
                    return
            raise OSError("they keep changing while they are sent")
        except RequestError as refusal:
            self._failure = refusal
        except Unfilled as error:
            self._failure = self.fatal_error = unavailable(f"{error}\n{WAYS_OUT}")
        except OSError as error:
            self._failure = unavailable(f"cannot send home {error.filename or 'its files'}: {error.strerror or error}")

    def _try_to_send(self, scanner: Scanner, is_due: Callable[[str, float], bool]) -> Coroutine[bool]:
        rescan = Rescan(
            self.workspace, self.spec.environment, scanner, self._io.writers if self._is_busy() else None, is_due
        )
        changes = yield from run_in_thread(self._io.loop, lambda: rescan.changes(self._claims))
        self._strays += rescan.strays
        self._open |= rescan.open
        self._is_waiting = bool(rescan.waiting)
        for part in filter(None, _in_order(changes)):
            try:
                answer = yield from deliver(self._io, scanner, part, self._question())
            except RequestError as refusal:
                if refusal.error.type != CHANGED:
                    self.workspace.appended.clear()  # Some additions may have landed, and must not be joined again.
                    raise
                return False
            if answer.text == UNATTENDED:
                self._follow_at = time.monotonic() + _UNATTENDED_SECONDS
            self.workspace.versions.note_sent(change for change, _ in part)
            for change, then in part:
                path = rescan.sources[change.path]
                self.workspace.note_sent(path, change.new, then)
                self.workspace.unsent.discard(path)
                self._sent_at.pop(path, None)
        return True

    def _question(self) -> Deliver:
        task = task_id(self.spec.family, 0)
        return Deliver(self._grant, task, self._io.blocks.itself, copy=self.workspace.root, spec=self.spec.id)

    def _claims(self) -> Claims:
        withheld: list[Output] = []
        given_up: list[Output] = []
        declared: list[Output] = []
        sent: set[str] = set()
        for outputs, has_failed, collected in list(self.declared.values()):
            outputs = [*outputs, *map(self._behind_links, outputs)]
            own = [output for output in outputs if output.role in (REQUIRED, CHECKPOINT)]
            declared += outputs
            if collected is None:
                withheld += own
            elif has_failed:
                given_up += own
            else:
                folders = {folder: self.workspace.resolved(folder) for folder in set(map(os.path.dirname, collected))}
                sent.update(os.path.join(folders[folder], name) for folder, name in map(os.path.split, collected))
                given_up += (output for output in own if output.role == CHECKPOINT)
        return Claims(OutputPaths(withheld), sent, OutputPaths(given_up), OutputPaths(declared))

    def _behind_links(self, output: Output) -> Output:
        start = fixed_folder(output) if output.glob else output.pattern
        return moved(output, start, self.workspace.resolved(start) or start)

    def _exclusive(self) -> Coroutine[contextlib.AbstractContextManager[object]]:
        """Wait until no rescan or update is under way, and give the block in which none can begin."""
        while self._working:
            yield from self._working.wait()
        self._working, block = Future(), contextlib.ExitStack()
        block.callback(self._working.set, None)
        block.callback(setattr, self, "_working", None)
        return block


def deliver(io: FileIO, scanner: Scanner, changes: Sequence[Seen], question: Deliver) -> Coroutine[Ok]:
    """Have the head land those changes, whose blocks the scanner has."""

    def listed() -> Deliver:
        key = scanner.lent.add_bytes(pack([change for change, _ in changes])) if changes else ""
        return question._replace(changes=key, given=scanner.small_blocks([key]))

    question = yield from run_in_thread(io.loop, listed)
    with io.blocks.exchange.lending(scanner.lent):
        answer: Ok = yield from answer_to(io.link, question)
    return answer


def _in_order(changes: Sequence[Seen]) -> tuple[Sequence[Seen], Sequence[Seen]]:
    """Where a folder and a file trade places, the deletions must land before anything can be staged."""
    turned = [
        change
        for change, _ in changes
        if change.new and change.bases and change.new.is_folder != change.bases[-1].is_folder
    ]
    if not turned:
        return (), changes
    deletions = [(change._replace(new=None), None) for change in turned]
    deletions += [(change, None) for change, _ in changes if change.new is None]
    return deletions, [seen for seen in changes if seen[0].new]

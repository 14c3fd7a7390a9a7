"""The head stages what an attempt sends back beside where it belongs, and renames it into place if that counts."""

import contextlib
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import current_umask, is_folder, merge, remove, replacing, staging_path, stamp
from clusterctl.core.rows import TaskInfo
from clusterctl.core.scheduler import Scheduler
from clusterctl.data.blobs import apply_metadata
from clusterctl.data.outputs import anchored, covers, fixed_folder, invocation_for, is_within
from clusterctl.head.host import Host
from clusterctl.head.mirror import Mirror, below
from clusterctl.head.store import HeadStore
from clusterctl.protocol.answers import Ok, invalid, unavailable
from clusterctl.protocol.codec import pack, unpack_all
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.node import Assign, Contested, Deliver, Done
from clusterctl.protocol.stored import (
    ARTIFACT,
    CALL,
    CHECKPOINT,
    REPORT,
    REQUIRED,
    RUNNING,
    WAITING,
    Error,
    File,
    Output,
)
from clusterctl.transport.coroutines import Coroutine

# The list of staged files is written afresh once it has this many entries that are out of date.
_STALE_ENTRIES = 10_000


class Staged(NamedTuple):
    """An attempt has, or may have, these files under its own name. This is a stored format."""

    run: int
    task: int
    paths: Sequence[str]
    rivals: Sequence[int] = ()  # The attempt was accepted, and the files wait until these tasks have settled.
    node: str = ""


class StagedFiles:
    """This lists what is staged, also in a file, so that the next head can clear up after a crash."""

    def __init__(self, path: Path) -> None:
        self.attempts: dict[int, Staged] = {}  # These have yet to be accepted.
        self.held: dict[int, Staged] = {}
        self.waiting_for: dict[int, list[int]] = {}  # Each rival task holds up these runs.
        self._path = path
        self._entries = 0
        with contextlib.suppress(OSError):
            for staged in unpack_all(path.read_bytes(), Staged):
                self._note(staged)

    def add(self, staged: Staged) -> None:
        self._note(staged)
        with contextlib.suppress(OSError), self._path.open("ab") as file:  # A full disk only risks some litter.
            file.write(pack(staged))

    def compact(self) -> None:
        current = [*self.attempts.values(), *self.held.values()]
        if self._entries > (len(current) + _STALE_ENTRIES if current else 0):
            self._entries = len(current)
            with contextlib.suppress(OSError), replacing(self._path) as file:
                file.writelines(map(pack, current))

    def _note(self, staged: Staged) -> None:
        self._entries += 1
        if staged.rivals:
            self.attempts.pop(staged.run, None)
            self.held[staged.run] = staged
            for rival in staged.rivals:
                self.waiting_for.setdefault(rival, []).append(staged.run)
        else:
            earlier = self.attempts[staged.run].paths if staged.run in self.attempts else ()
            self.attempts[staged.run] = staged._replace(paths=list({*earlier, *staged.paths}))


class Outputs:
    """This lets a node write only what its tasks name, and lets no file land that another task has yet to finish."""

    def __init__(self, host: Host, core: Scheduler, store: HeadStore, mirror: Mirror) -> None:
        self._mirror = mirror
        self._host = host
        self._view = core.view
        self._store = store
        self._staged = StagedFiles(host.folder.staged)
        self._holders = {path: run for run, held in self._staged.held.items() for path in held.paths}
        self._contested: dict[int, Contested] = {}
        self._repeats: dict[int, int] = {}  # Each of these runs is not the first attempt at its task.
        self._redone: dict[int, dict[str, str]] = {}  # Such runs of each job have written these paths, on those nodes.
        self._earlier = core.new_run()  # Runs below this one were started by an earlier head.
        self._umask = current_umask()

    def on_assigned(self, assign: Assign) -> None:
        """Note where attempts may stage their outputs, so that those can be removed even if a node is lost."""
        for run in assign.runs:
            if task := self._view.task(run.task):
                if paths := [output.pattern for output in _outputs_of(task, self._root(task)) if output.staged]:
                    self._staged.add(Staged(run.id, task.id, paths))
                if run.attempt > 1:
                    self._repeats[run.id] = task.id

    def deliver(self, node: str, delivery: Deliver) -> Coroutine[Ok]:
        """Pull an attempt's files from its node, and stage them. A checkpoint is then put in place."""
        task, run = self._current(node, delivery.task, delivery.run), delivery.run
        if task is None:
            raise invalid("the task has been settled or started elsewhere")
        if root := self._root(task):
            delivery = delivery._replace(files=_moved(delivery.files, root), removed=_moved(delivery.removed, root))
        declared = _Declared(task, root, (CHECKPOINT,) if delivery.checkpoint else (REQUIRED, ARTIFACT, REPORT))
        for file in (*delivery.files, *delivery.removed):
            if file.path not in declared:
                raise invalid(f"{file.path} is not among the task's outputs")
        if delivery.checkpoint:  # It may be a link, through which the task would have written.
            delivery = delivery._replace(files=[_behind_link(file, task, root) for file in delivery.files])
        files = [file for file in delivery.files if not file.is_folder]
        self._staged.add(Staged(run, task.id, [file.path for file in files]))
        try:
            for file in delivery.files:
                if file.is_folder or delivery.checkpoint:
                    self._mirror.note_output(job_of(task.id), file.path)
            yield from self._receive(delivery)
            if delivery.checkpoint and self._current(node, task.id, run):
                for file in files:
                    os.replace(staging_path(file.path, str(run)), file.path)
                for file in delivery.removed:
                    self._mirror.note_output(job_of(task.id), file.path, removed=True)
                _remove_unchanged(delivery.removed)
        except OSError as error:
            path = error.filename2 or error.filename
            raise unavailable(f"cannot write the output {path}: {error.strerror or error}") from None
        return Ok()

    def on_contested(self, contested: Contested, _: str) -> None:
        self._contested[contested.run] = contested

    def accept(self, node: str, done: Done) -> Done:
        """Rename an attempt's outputs into place if it counts, or only its artifacts if it failed. Remove the rest."""
        task, contested = self._current(node, done.task, done.run), self._contested.pop(done.run, None)
        held: list[str] = []
        root = self._root(task) if task else ""
        staged = [root + path for path in done.staged]
        if task:
            declared = _Declared(task, root, (ARTIFACT, REPORT) if done.error else (REQUIRED, ARTIFACT, REPORT))
            paths = [path for path in staged if not done.error or path in declared]
            # A Python caller may open a file as soon as its call is done, so that cannot wait for other calls.
            doubtful = {root + path for path in contested.paths} if contested and task.spec.kind != CALL else set()
            redone = self._redone.setdefault(job_of(task.id), {})
            for path in paths:
                try:
                    if path not in declared:
                        raise OSError("it is not among the task's outputs")
                    if self._is_outdated(path, done.run, node) or (path in doubtful and redone.get(path, node) != node):
                        continue
                    if (holder := self._holders.pop(path, done.run)) != done.run:
                        _remove_staged([path], holder)
                    if path in doubtful:
                        held.append(path)
                    else:
                        self._rename(path, done.run, done.task)
                except (OSError, RecursionError) as error:
                    message = f"cannot put the output {path} in place: {getattr(error, 'strerror', '') or error}"
                    done = done._replace(error=done.error or Error("invalid", "OutputMismatch", message))
            redone.update(dict.fromkeys(paths if done.run in self._repeats else (), node))
        if contested and held:
            self._holders.update(dict.fromkeys(held, done.run))
        noted = self._staged.attempts.pop(done.run, Staged(0, 0, ())).paths
        _remove_staged((path for path in {*staged, *noted} if self._holders.get(path) != done.run), done.run)
        if contested and held:
            self._staged.add(Staged(done.run, done.task, held, contested.rivals, node))
        return done

    def release(self) -> None:
        """Put the files in place whose rivals have all settled without sending a newer version."""
        staged = self._staged
        for rival in [rival for rival in staged.waiting_for if not self._is_unsettled(rival)]:
            for run in staged.waiting_for.pop(rival):
                if run in staged.held and not any(map(self._is_unsettled, staged.held[run].rivals)):
                    self._land_held(staged.held.pop(run))

    def _land_held(self, held: Staged) -> None:
        for path in (path for path in held.paths if self._holders.get(path) == held.run):
            del self._holders[path]
            try:
                self._rename(path, held.run, held.task)
            except OSError as error:
                self._host.log(f"cannot put the output {path} in place: {error.strerror or error}")

    def tick(self) -> None:
        """Remove what was staged by the attempts of tasks that have settled since."""
        for staged in [staged for staged in self._staged.attempts.values() if not self._is_unsettled(staged.task)]:
            _remove_staged(self._staged.attempts.pop(staged.run).paths, staged.run)
        self._repeats = {run: task for run, task in self._repeats.items() if self._is_unsettled(task)}
        self._redone = {job: paths for job, paths in self._redone.items() if self._view.is_active(job)}
        self._staged.compact()

    def _is_unsettled(self, id: int) -> bool:
        task = self._view.task(id)
        return task is not None and task.state in (WAITING, RUNNING)

    def _current(self, node: str, id: int, run: int) -> TaskInfo | None:
        """Give the task, if its current attempt is that one on that node."""
        task = self._view.task(id)
        return task if task and (task.node, task.run) == (node, run) else None

    def _is_outdated(self, path: str, run: int, node: str) -> bool:
        """Say whether a version of a file is being held that is no older, by their node's own clock."""
        if (holder := self._holders.get(path, run)) == run or self._staged.held[holder].node != node:
            return False
        theirs, ours = (stamp(staging_path(path, str(each)), follow=False) for each in (holder, run))
        return bool(theirs and ours and theirs.modified_ns >= ours.modified_ns)

    def _receive(self, delivery: Deliver) -> Coroutine[None]:
        staged = {
            file: Path(staging_path(file.path, str(delivery.run))) for file in delivery.files if not file.is_folder
        }
        for file in delivery.files:
            if file.is_folder and not os.path.isdir(file.path):
                os.makedirs(file.path)
                apply_metadata(file.path, file._replace(mode=file.mode and file.mode | 0o700), self._umask)
        for folder in {path.parent for path in staged.values()}:
            folder.mkdir(parents=True, exist_ok=True)
        for file, path in staged.items():
            path.unlink(missing_ok=True)
            if file.link:
                path.symlink_to(file.link)
        store, files = self._store, {file.key: file for file in staged if file.key}
        lacking = {key: file.size for key, file in files.items()}
        try:
            while lacking:
                store.destinations.update((key, staged[files[key]]) for key in lacking)
                failures = yield from store.transfers.pull_all(lacking, delivery.holder)
                for key, failure in failures.items():
                    if failure.error:
                        raise OSError(0, failure.error.strerror or str(failure.error), files[key].path)
                    if failure.missing:  # Its node judges whether that matters.
                        staged.pop(files[key]).unlink(missing_ok=True)
                lacking = {key: lacking[key] for key, failure in failures.items() if not failure.missing}
        finally:
            store.transfers.cancel(files.__contains__)
            for key in files:
                store.destinations.pop(key, None)
        now = time.time_ns()
        for file, path in staged.items():  # A host's clock may be ahead, and `make` would trust such a file too long.
            apply_metadata(
                path, file._replace(modified_ns=file.modified_ns and min(file.modified_ns, now)), self._umask
            )

    def _root(self, task: TaskInfo) -> str:
        return self._mirror.root_for(task.spec)

    def _rename(self, path: str, run: int, task: int) -> None:
        self._mirror.note_output(job_of(task), path)
        staged = staging_path(path, str(run))
        # The last head may have done it, and died before it could record that.
        if os.path.lexists(staged) or run >= self._earlier or not os.path.lexists(path):
            merge(staged, path)


class _Declared:
    """These are the paths among a task's outputs of some roles. A node does not choose where its files land."""

    def __init__(self, task: TaskInfo, root: str, roles: Sequence[str]) -> None:
        self._outputs = [output for output in _outputs_of(task, root) if output.role in roles]
        # A task writes through the links that its outputs name, but no link below those may lead anywhere else.
        self._real = [os.path.realpath(fixed_folder(out) if out.glob else out.pattern) for out in self._outputs]
        self._root = root
        self._folder = root + task.spec.environment.folder
        self._safe: dict[str, bool] = {}

    def __contains__(self, path: str) -> bool:
        if path != os.path.normpath(path) or "\0" in path:
            return False
        if self._root and not is_within(os.path.realpath(os.path.dirname(path)), self._root):
            return False
        pairs = zip(self._outputs, self._real, strict=True)
        if any(path in (output.pattern, real) for output, real in pairs if not output.glob):
            return True
        folder = os.path.dirname(path)
        if folder not in self._safe:
            real = os.path.realpath(folder)
            self._safe[folder] = any(is_within(real, top) for top in (self._folder, *self._real))
        return self._safe[folder] and any(covers(output, path) for output in self._outputs)


def _outputs_of(task: TaskInfo, root: str) -> list[Output]:
    outputs = invocation_for(task.spec, task.payload).outputs if task.spec.files else ()
    return [below(root, output) for output in anchored(outputs, task.spec.environment.folder)]


def _moved(files: Iterable[File], root: str) -> list[File]:
    return [file._replace(path=root + file.path) for file in files]


def _behind_link(file: File, task: TaskInfo, root: str) -> File:
    is_link = not file.link and os.path.islink(file.path)
    is_top = is_link and any(output.pattern == file.path for output in _outputs_of(task, root))
    return file._replace(path=os.path.realpath(file.path)) if is_top else file


def _remove_staged(paths: Iterable[str], run: int) -> None:
    for path in paths:
        remove(staging_path(path, str(run)))


def _remove_unchanged(files: Iterable[File]) -> None:
    """Remove the files that are here just as the task had them, and the folders that are empty."""
    for file in files:
        with contextlib.suppress(OSError):
            if file.is_folder and is_folder(file.path):
                os.rmdir(file.path)
            elif (found := os.lstat(file.path)).st_mtime_ns <= (file.modified_ns or 0) and (
                file.link or found.st_size == file.size
            ):
                os.unlink(file.path)

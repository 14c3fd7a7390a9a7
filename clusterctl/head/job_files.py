"""Tasks' files on the head's machine: the project and inputs that go out, and the outputs that come back."""

import contextlib
import fnmatch
import os
import shutil
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, TypeVar

from clusterctl.base.files import staging_path
from clusterctl.core.model import UNSETTLED, Node, Task
from clusterctl.core.scheduler import Scheduler
from clusterctl.data.blobs import read_manifest
from clusterctl.errors import InvalidRequest
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.store import UNCLAIMED_SECONDS, HeadStore
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.model import Error, File, Invocation, Ok, Output, invalid, unavailable
from clusterctl.protocol.node import Assign, Deliver, Done, FindFiles, FindProject, FoundFiles
from clusterctl.transport.coroutines import Coroutine, run_in_thread
from clusterctl.transport.loop import EventLoop

if TYPE_CHECKING:
    from clusterctl.data.snapshots import Snapshots

T = TypeVar("T")


class JobFiles:
    def __init__(self, reactor: EventLoop, core: Scheduler, store: HeadStore, errands: NodeRpc) -> None:
        self._reactor = reactor
        self._core = core
        self._store = store
        self._errands = errands
        self._staged: dict[int, tuple[Task, set[str]]] = {}  # By run: where it may have left staged files.
        self._earlier = core.state.new_run()  # Runs below this one were started by an earlier head.
        os.umask(umask := os.umask(0o077))
        self._permitted = ~umask

    # Going out.

    def find_project(self, node: Node, question: FindProject) -> Coroutine[Ok]:
        environment = question.environment
        specs = [*(recipe.spec for recipe in self._core.state.recipes.values()), *self._errands.specs.values()]
        if all(spec.environment != environment for spec in specs):  # Or a node could read any folder of the head's.
            raise invalid("no job has that project")
        while (sees := (yield from self._errands.sights([node], environment.folder))[0]) is None:
            yield
        if sees:
            return Ok()
        return Ok(
            environment.data or (yield from self._snapshot(lambda s: s.with_data(environment).data, environment.code))
        )

    def find_files(self, node: Node, question: FindFiles) -> Coroutine[FoundFiles]:
        allowed = {path for task in node.tasks() if task.recipe.spec.files for path in _invocation(task).sends}
        paths = [path for path in question.paths if path in allowed]
        return FoundFiles((yield from self._snapshot(lambda snapshots: snapshots.add_trees(paths))))

    def trim(self) -> None:
        state = self._core.state
        oldest = min((job.opening.created for job in state.active.values()), default=state.now)
        if self._store.files.path.exists():
            self._reactor.aside(lambda: self._store.cache.trim(before=oldest - UNCLAIMED_SECONDS))

    def _snapshot(self, take: "Callable[[Snapshots], T]", code: str = "") -> Coroutine[T]:
        from clusterctl.data.snapshots import Snapshots

        try:
            return (
                yield from run_in_thread(
                    self._reactor, lambda: take(Snapshots(self._store.cache, read_manifest(self._store.files, code)))
                )
            )
        except InvalidRequest as error:
            raise invalid(str(error)) from None
        except OSError as error:
            raise unavailable(f"cannot take a copy of the project: {error}") from None

    # Coming back.

    def on_assigned(self, assign: Assign) -> None:
        for run in assign.runs:
            if task := self._core.state.tasks.get(run.task):
                self._staged[run.id] = task, {_place(task, out) for out in _invocation(task).outputs if out.staged}

    def deliver(self, node: Node, delivery: Deliver) -> Coroutine[Ok]:
        task = self._core.outcomes.holder(node, delivery.task, delivery.run)
        if task is None:
            raise invalid("the task has been settled or started elsewhere")
        for file in delivery.files:
            if not _declared(task, file.path):
                raise invalid(f"{file.path} is not among the task's outputs")
            self._staged.setdefault(delivery.run, (task, set()))[1].add(file.path)
            try:
                yield from self._receive(file, delivery)
            except OSError as error:
                raise unavailable(f"cannot write the output {file.path}: {error.strerror or error}") from None
        return Ok()

    def accept(self, node: Node, done: Done) -> Done:
        """Rename an attempt's outputs into place if it counts, and otherwise remove them."""
        task = self._core.outcomes.holder(node, done.task, done.run)
        for path in done.staged if task and not done.error else ():
            try:
                assert task is not None
                self._rename(task, path, done.run)
            except OSError as error:
                message = f"cannot put the output {path} in place: {error.strerror or error}"
                done = done._replace(error=Error("invalid", "OutputMismatch", message))
        _remove_staged({*done.staged, *self._staged.pop(done.run, (None, ()))[1]}, done.run)
        return done

    def tick(self) -> None:
        for run in [run for run, (task, _) in self._staged.items() if task.state not in UNSETTLED]:
            _remove_staged(self._staged.pop(run)[1], run)

    def _receive(self, file: File, delivery: Deliver) -> Coroutine[None]:
        staged = Path(staging_path(file.path, str(delivery.run)))
        staged.parent.mkdir(parents=True, exist_ok=True)
        if not file.key:
            staged.mkdir(exist_ok=True)
            return
        self._store.destinations[file.key] = staged
        try:
            while failure := (yield from self._store.pull(file.key, [delivery.holder])):
                if failure.error or failure.missing:
                    raise failure.error or OSError("the node no longer has it")
        finally:
            self._store.transfers.cancel(lambda key: key == file.key)
            self._store.destinations.pop(file.key, None)
        staged.chmod((0o777 if file.executable else 0o666) & self._permitted)

    def _rename(self, task: Task, path: str, run: int) -> None:
        if not _declared(task, path):
            raise OSError("it is not among the task's outputs")
        staged = staging_path(path, str(run))
        if run < self._earlier and not os.path.lexists(staged) and os.path.lexists(path):
            return  # The last head did it, and died before it could record that.
        if os.path.isdir(staged) and os.path.isdir(path):
            shutil.copytree(staged, path, symlinks=True, copy_function=os.replace, dirs_exist_ok=True)
        else:
            os.replace(staged, path)


def _remove_staged(paths: set[str], run: int) -> None:
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if os.path.isdir(staged := staging_path(path, str(run))) and not os.path.islink(staged):
                shutil.rmtree(staged, ignore_errors=True)
            else:
                os.unlink(staged)


def _invocation(task: Task) -> Invocation:
    return unpack(task.payload, Invocation)


def _place(task: Task, output: Output) -> str:
    return os.path.normpath(os.path.join(task.recipe.spec.environment.folder, output.pattern))


def _declared(task: Task, path: str) -> bool:
    """A node chooses what it sends, but not where that may land."""
    if not task.recipe.spec.files or path != os.path.normpath(path) or "\0" in path:
        return False
    parts = PurePath(path).parts
    for output in _invocation(task).outputs:
        if not output.glob:
            if PurePath(path).is_relative_to(_place(task, output)):
                return True
            continue
        folder = task.recipe.spec.environment.folder.replace("[", "[[]").replace("*", "[*]").replace("?", "[?]")
        patterns = PurePath(os.path.normpath(os.path.join(folder, output.pattern))).parts
        fixed = patterns[: patterns.index("**")] if "**" in patterns else patterns
        if len(parts) >= len(fixed) and all(map(fnmatch.fnmatchcase, parts, fixed)):
            return True
    return False

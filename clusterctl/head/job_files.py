"""This module moves tasks' files on the head's machine: projects and inputs go out, and outputs come back."""

import contextlib
import fnmatch
import os
import shutil
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, TypeVar

from clusterctl.base.files import staging_path
from clusterctl.core.rows import HEALTHY, NodeInfo, TaskInfo
from clusterctl.core.scheduler import Scheduler
from clusterctl.data.blobs import read_manifest
from clusterctl.errors import InvalidRequest
from clusterctl.head.host import Host
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.store import UNCLAIMED_SECONDS, HeadStore
from clusterctl.protocol.client import CheckSharedFolder, SharedFolder
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.model import RUNNING, WAITING, Error, File, Invocation, Ok, Output, invalid, unavailable
from clusterctl.protocol.node import Assign, Deliver, Done, FindFiles, FindProject, FoundFiles, ProbePath, ProbeResult
from clusterctl.transport.coroutines import Coroutine, run_in_thread

if TYPE_CHECKING:
    from clusterctl.data.snapshots import Snapshots

T = TypeVar("T")
PROBE_SECONDS = 5.0
# A disk can be mounted or unmounted, so the result of a probe is trusted only for this long.
TRUST_SECONDS = 60.0


class JobFiles:
    """This answers nodes' questions about files, and lets them read and write only what their tasks name."""

    def __init__(self, host: Host, core: Scheduler, store: HeadStore, rpc: NodeRpc) -> None:
        self._host = host
        self._view = core.view
        self._store = store
        self._rpc = rpc
        self._probed: dict[tuple[int, str], tuple[bool, float]] = {}  # The key is an incarnation and a folder.
        self._staged: dict[int, tuple[int, set[str]]] = {}  # Each run has its task, and the paths it may have staged.
        self._earlier = core.new_run()  # Runs below this one were started by an earlier head.
        os.umask(umask := os.umask(0o077))
        self._permitted = ~umask

    # Projects and inputs go out.

    def check_shared(self, question: CheckSharedFolder) -> Coroutine[SharedFolder]:
        """Name the nodes that do not see a folder. Those that cannot say now ask for the project when they need it."""
        nodes = [node for node in self._view.nodes() if node.remote and node.liveness == HEALTHY]
        answers = yield from self._see(nodes, question.folder)
        return SharedFolder([node.name for node, sees in zip(nodes, answers, strict=True) if sees is False])

    def find_project(self, node: str, question: FindProject) -> Coroutine[Ok]:
        environment, asker = question.environment, self._view.node(node)
        specs = [*self._view.specs(), *self._rpc.specs.values()]
        if all(spec.environment != environment for spec in specs):  # Or a node could read any folder of the head's.
            raise invalid("no job has that project")
        while (sees := (yield from self._see([asker], environment.folder))[0]) is None:
            yield
        if sees:
            return Ok()
        if not environment.data:
            environment = yield from self._snapshot(lambda taker: taker.with_data(environment), environment.code)
        return Ok(environment.data)

    def find_files(self, node: str, question: FindFiles) -> Coroutine[FoundFiles]:
        tasks = map(self._view.task, self._view.tasks_on(node))
        allowed = {path for task in tasks if task and task.spec.files for path in _invocation(task).sends}
        paths = [path for path in question.paths if path in allowed]
        return FoundFiles((yield from self._snapshot(lambda taker: taker.add_trees(paths))))

    def trim(self) -> None:
        """Bring the cache of project files within its limit, sparing all that an unfinished job may need."""
        oldest = min((job.created for job in self._view.active_jobs()), default=self._view.now)
        if self._store.files.path.exists():
            self._host.loop.in_thread(lambda: self._store.cache.trim(before=oldest - UNCLAIMED_SECONDS))

    def _see(self, nodes: list[NodeInfo], folder: str) -> Coroutine[list[bool | None]]:
        """Say of each node whether it sees this very folder, or give None if it did not answer."""
        now = self._view.now
        self._probed = {key: result for key, result in self._probed.items() if now - result[1] < TRUST_SECONDS}
        probes = [self._probe(node, folder) for node in nodes if (node.incarnation, folder) not in self._probed]
        while probes := [probe for probe in probes if next(probe, True) is None]:
            yield
        return [self._probed.get((node.incarnation, folder), [None])[0] for node in nodes]

    def _probe(self, node: NodeInfo, folder: str) -> Coroutine[None]:
        """Ask a node whether it sees a new file in a folder, since an equal path may be another disk."""
        path = Path(folder, f".clusterctl-{os.urandom(8).hex()}")
        try:
            path.touch(0o600)
            key = ProbeResult, str(path)
            result = yield from self._rpc.call(node.name, key, ProbePath(str(path)), seconds=PROBE_SECONDS)
        except OSError:
            result = ProbeResult("", False)
        finally:
            with contextlib.suppress(OSError):
                path.unlink()
        if isinstance(result, ProbeResult):
            self._probed[node.incarnation, folder] = result.exists, self._view.now

    def _snapshot(self, take: "Callable[[Snapshots], T]", code: str = "") -> Coroutine[T]:
        """Store files in a thread. `code` is the manifest of those that were frozen earlier."""
        from clusterctl.data.snapshots import Snapshots

        def work() -> T:
            return take(Snapshots(self._store.cache, read_manifest(self._store.files, code)))

        try:
            return (yield from run_in_thread(self._host.loop, work))
        except InvalidRequest as error:
            raise invalid(str(error)) from None
        except OSError as error:
            raise unavailable(f"cannot take a copy of the project: {error}") from None

    # Outputs come back.

    def on_assigned(self, assign: Assign) -> None:
        """Note where attempts may stage their outputs, so that those can be removed even if a node is lost."""
        for run in assign.runs:
            if task := self._view.task(run.task):
                self._staged[run.id] = task.id, {_place(task, out) for out in _invocation(task).outputs if out.staged}

    def deliver(self, node: str, delivery: Deliver) -> Coroutine[Ok]:
        """Pull an attempt's outputs from its node, and stage them beside where they belong."""
        task = self._current(node, delivery.task, delivery.run)
        if task is None:
            raise invalid("the task has been settled or started elsewhere")
        for file in delivery.files:
            if not _declared(task, file.path):
                raise invalid(f"{file.path} is not among the task's outputs")
            self._staged.setdefault(delivery.run, (task.id, set()))[1].add(file.path)
            try:
                yield from self._receive(file, delivery)
            except OSError as error:
                raise unavailable(f"cannot write the output {file.path}: {error.strerror or error}") from None
        return Ok()

    def accept(self, node: str, done: Done) -> Done:
        """Rename an attempt's outputs into place if it counts, and otherwise remove them."""
        task = self._current(node, done.task, done.run)
        if task and not done.error:
            for path in done.staged:
                try:
                    self._rename(task, path, done.run)
                except OSError as error:
                    message = f"cannot put the output {path} in place: {error.strerror or error}"
                    done = done._replace(error=Error("invalid", "OutputMismatch", message))
        _remove_staged({*done.staged, *self._staged.pop(done.run, (0, ()))[1]}, done.run)
        return done

    def tick(self) -> None:
        """Remove what was staged by the attempts of tasks that have settled since."""
        for run, (id, paths) in list(self._staged.items()):
            task = self._view.task(id)
            if task is None or task.state not in (WAITING, RUNNING):
                del self._staged[run]
                _remove_staged(paths, run)

    def _current(self, node: str, id: int, run: int) -> TaskInfo | None:
        """Give the task, if its current attempt is that one on that node."""
        task = self._view.task(id)
        return task if task and (task.node, task.run) == (node, run) else None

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

    def _rename(self, task: TaskInfo, path: str, run: int) -> None:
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


def _invocation(task: TaskInfo) -> Invocation:
    return unpack(task.payload, Invocation)


def _place(task: TaskInfo, output: Output) -> str:
    return os.path.normpath(os.path.join(task.spec.environment.folder, output.pattern))


def _declared(task: TaskInfo, path: str) -> bool:
    """Say whether a path is among a task's outputs. A node chooses what it sends, but not where that may land."""
    if not task.spec.files or path != os.path.normpath(path) or "\0" in path:
        return False
    parts = PurePath(path).parts
    for output in _invocation(task).outputs:
        if not output.glob:
            if PurePath(path).is_relative_to(_place(task, output)):
                return True
            continue
        folder = task.spec.environment.folder.replace("[", "[[]").replace("*", "[*]").replace("?", "[?]")
        patterns = PurePath(os.path.normpath(os.path.join(folder, output.pattern))).parts
        fixed = patterns[: patterns.index("**")] if "**" in patterns else patterns
        if len(parts) >= len(fixed) and all(map(fnmatch.fnmatchcase, parts, fixed)):
            return True
    return False

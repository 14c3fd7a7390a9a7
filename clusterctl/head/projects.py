"""The head tells nodes whether they see a job's folder, and otherwise which files to copy."""

import glob
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from clusterctl.base.files import hidden_name
from clusterctl.core.rows import HEALTHY, NodeInfo, TaskInfo
from clusterctl.core.scheduler import Scheduler
from clusterctl.data.outputs import anchored, invocation_for, is_within
from clusterctl.errors import InvalidRequest
from clusterctl.head.blocks import HeadBlocks
from clusterctl.head.homes import Folder, Home, Trees
from clusterctl.head.host import Host
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.outputs import Outputs
from clusterctl.protocol.answers import Ok, invalid, unavailable
from clusterctl.protocol.client import CheckSharedFolder, SharedFolder
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.node import FindLeftOut, ProbePath, ProbeResult
from clusterctl.protocol.stored import CHECKPOINT, Output, Spec
from clusterctl.protocol.trees import FindFiles, FindProject, FoundFiles
from clusterctl.transport.coroutines import Coroutine, Future, Memo, gather, run_in_thread
from clusterctl.trees.lent import Lent

T = TypeVar("T")
PROBE_SECONDS = 5.0
# A disk can be mounted or unmounted, so the result of a probe is trusted only for this long.
TRUST_SECONDS = 60.0
_LEFT_OUT_NAMED = 3


class Projects:
    """This answers nodes' questions about files, and lets them read only what their tasks name."""

    def __init__(self, host: Host, core: Scheduler, blocks: HeadBlocks, rpc: NodeRpc, outputs: Outputs) -> None:
        self._blocks = blocks
        self._outputs = outputs
        self._homes: dict[bool, Home] = {}  # By whether the submitter is away.
        self._lent: dict[int, Lent] = {}  # Each task's own files are served from this.
        self._host = host
        self._view = core.view
        self._rpc = rpc
        self._probed: dict[tuple[int, str], tuple[bool, float]] = {}  # The key is an incarnation and a folder.
        self._streams: dict[tuple[int, str], tuple[int, dict[Output, None]]] = {}  # Each has its node and outputs.
        self._manifests: Memo[tuple[int, str], str] = Memo()  # All nodes get the same one for a spec.

    def home_of(self, spec: Spec) -> Home:
        away = spec.environment.away
        if away not in self._homes:
            self._homes[away] = (Trees if away else Folder)(self._host.folder, self._blocks)
        return self._homes[away]

    def tidy(self) -> None:
        """Forget what was known of the files of tasks and jobs that are over."""
        for id in [id for id in self._lent if not ((task := self._view.task(id)) and task.node)]:
            self._blocks.exchange.take_back(self._lent.pop(id))
        if self._homes and not self._view.active_jobs():
            self._homes.clear()

    def check_shared(self, question: CheckSharedFolder) -> Coroutine[SharedFolder]:
        """Name the nodes that do not see a folder. Those that cannot say now ask for the project when they need it."""
        nodes = [node for node in self._view.nodes() if node.remote and node.liveness == HEALTHY]
        answers = yield from self._see(nodes, question.folder)
        return SharedFolder([node.name for node, sees in zip(nodes, answers, strict=True) if sees is False])

    def find_project(self, node: str, question: FindProject) -> Coroutine[Ok]:
        spec = self._view.spec(question.spec) or self._rpc.specs.get(-question.spec)
        if spec is None:  # Or a node could read any folder of the head's.
            raise invalid("no job has that project")
        # A family shares its copy, which must be the same whichever of them comes to a node first.
        ancestors = (task.spec for task in map(self._view.task, spec.ancestors) if task)
        spec = next((each for each in ancestors if each.environment.data == spec.environment.data), spec)
        sees: bool | None = False
        while (
            not spec.environment.away
            and (sees := (yield from self._see([self._view.node(node)], spec.environment.folder))[0]) is None
        ):
            yield
        if sees:
            return Ok()
        self._manifests.keep(lambda key: self._view.spec(key[0]) is not None)
        # A stream that moves to another node needs what its earlier tasks have written.
        key, home = (spec.id, "" if spec.options.stream is None else node), self.home_of(spec)
        return Ok((yield from self._manifests.get(key, self._read(lambda: home.project(spec)))))

    def find_files(self, node: str, question: FindFiles) -> Coroutine[FoundFiles]:
        task = self._tasks_on(node).get(question.task)
        if task is None or not task.spec.files:
            return FoundFiles(())
        spec, invocation = task.spec, invocation_for(task.spec, task.payload)
        own = (out for out in invocation.outputs if out.role == CHECKPOINT or question.is_repeat)
        named = map(Output, set(invocation.sends).intersection(question.paths))
        wanted = [*named, *self._awaited_by(spec, invocation.awaits, node), *anchored(own, spec.environment.folder)]
        home = self.home_of(spec)
        files, lent = yield from self._read(lambda: home.files(spec, wanted))
        if earlier := self._lent.get(task.id):
            self._blocks.exchange.take_back(earlier)
        self._lent[task.id] = lent
        self._blocks.exchange.lend(lent)
        return FoundFiles(files)

    def find_left_out(self, node: str, question: FindLeftOut) -> Coroutine[Ok]:
        """Say how to send those of the paths that a failed task lacked on its node, but would have found here."""
        folder = question.folder
        if not any(task.spec.environment.folder == folder for task in self._tasks_on(node).values()):
            return Ok()

        def advise() -> str:
            found = dict.fromkeys(filter(None, (_to_send(path, folder) for path in question.paths)))
            lines = []
            for path in list(found)[:_LEFT_OUT_NAMED]:
                if any((parent / "pyvenv.cfg").exists() for parent in Path(path, "x").parents):
                    problem = f"{os.path.relpath(path, folder)} belongs to a virtual environment, which is not copied."
                    lines.append(f"{problem} Submit with it activated, and name `python` or its scripts with no path.")
                elif is_within(path, os.path.dirname(folder)):
                    name = shlex.quote(os.path.relpath(path, folder))
                    lines.append(f"{name} was not sent to {node}. If the task needs it, add --send {name}")
                else:
                    name = shlex.quote(path)
                    lines.append(f"{name} is not on {node}. If the task needs it, pass it with --data NAME={name}")
            return "\n".join(lines)

        return Ok((yield from run_in_thread(self._host.loop, advise)))

    def _tasks_on(self, node: str) -> dict[int, TaskInfo]:
        return {task.id: task for task in map(self._view.task, self._view.tasks_on(node)) if task}

    def _awaited_by(self, spec: Spec, outputs: Sequence[Output], node: str) -> Sequence[Output]:
        """A call in a stream names only the latest outputs before it. A node that takes it over gets them all."""
        if spec.options.stream is None or not outputs:
            return outputs
        self._streams = {key: stream for key, stream in self._streams.items() if self._view.is_active(key[0])}
        key, incarnation = (job_of(spec.id), spec.options.stream), self._view.node(node).incarnation
        last, earlier = self._streams.get(key, (incarnation, {}))
        earlier.update(dict.fromkeys(outputs))
        self._streams[key] = incarnation, earlier
        return outputs if last == incarnation else list(earlier)

    def _see(self, nodes: list[NodeInfo], folder: str) -> Coroutine[list[bool | None]]:
        """Say of each node whether it sees this very folder, or give None if it did not answer."""
        now = self._view.now
        self._probed = {key: result for key, result in self._probed.items() if now - result[1] < TRUST_SECONDS}
        healthy = (node for node in nodes if node.liveness == HEALTHY)
        if unknown := [node for node in healthy if (node.incarnation, folder) not in self._probed]:
            for node, result in zip(unknown, (yield from self._probe(unknown, folder)), strict=True):
                if result:
                    self._probed[node.incarnation, folder] = result.exists, self._view.now
        return [self._probed.get((node.incarnation, folder), [None])[0] for node in nodes]

    def _probe(self, nodes: list[NodeInfo], folder: str) -> Coroutine[list[ProbeResult | None]]:
        """Ask nodes whether they see a new file in a folder, since an equal path may be another disk."""
        loop, path = self._host.loop, Path(folder, hidden_name())
        made: Future[None] = Future()
        removed: Future[None] = Future()
        loop.in_thread(lambda: path.touch(0o600), made.set)
        try:
            yield from made.wait()
            asked = [self._rpc.ask(node.name, ProbePath(str(path)), ProbeResult, PROBE_SECONDS) for node in nodes]
            results = yield from gather(each.wait() for each in asked)
        except OSError:
            results = [ProbeResult(exists=False) for _ in nodes]
        finally:  # The file also goes if the question is given up while it is being made.
            made.then(lambda: loop.in_thread(path.unlink, lambda _: removed.set(None)))
        yield from removed.wait()
        return results

    def _read(self, work: Callable[[], T]) -> Coroutine[T]:
        def after_landings() -> T:
            self._outputs.await_landings()
            return work()

        try:
            return (yield from self._blocks.making_room(after_landings))
        except InvalidRequest as error:
            raise invalid(str(error)) from None
        except OSError as error:
            raise unavailable(f"cannot take a copy of the project: {error}") from None


def _to_send(path: str, folder: str) -> str:
    """Give what a path or a glob needs from this machine, if anything, besides the project's folder."""
    if not os.path.exists(path):
        match = next(glob.iglob(path), "") if is_within(path, folder) else ""
        path = match if os.path.dirname(match) == folder else os.path.dirname(match)
    return "" if is_within(folder, path) or is_within(path, "/dev") else path

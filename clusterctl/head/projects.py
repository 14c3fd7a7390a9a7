"""This module reads files on the head's machine for the nodes that do not see them: projects, and tasks' own files."""

import contextlib
import glob
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from clusterctl.base.files import hidden_name
from clusterctl.core.rows import HEALTHY, NodeInfo, TaskInfo
from clusterctl.core.scheduler import Scheduler
from clusterctl.data.blobs import read_manifest
from clusterctl.data.outputs import anchored, existing, invocation_for, is_within
from clusterctl.errors import InvalidRequest
from clusterctl.head.host import Host
from clusterctl.head.mirror import Mirror
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.store import UNCLAIMED_SECONDS, HeadStore
from clusterctl.protocol.answers import Ok, invalid, unavailable
from clusterctl.protocol.client import CheckSharedFolder, SharedFolder
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.node import FindFiles, FindLeftOut, FindProject, FoundFiles, ProbePath, ProbeResult
from clusterctl.protocol.stored import CALL, CHECKPOINT, File, Output, Spec
from clusterctl.record.awaited import awaited_outputs
from clusterctl.record.reader import Record
from clusterctl.transport.coroutines import Coroutine, Memo, run_in_thread

if TYPE_CHECKING:
    from clusterctl.data.snapshots import Snapshots

T = TypeVar("T")
PROBE_SECONDS = 5.0
# A disk can be mounted or unmounted, so the result of a probe is trusted only for this long.
TRUST_SECONDS = 60.0
_LEFT_OUT_NAMED = 3


class Projects:
    """This answers nodes' questions about files, and lets them read only what their tasks name."""

    def __init__(
        self, host: Host, core: Scheduler, record: Record, store: HeadStore, rpc: NodeRpc, mirror: Mirror
    ) -> None:
        self._mirror = mirror
        self._host = host
        self._view = core.view
        self._record = record
        self._store = store
        self._rpc = rpc
        self._probed: dict[tuple[int, str], tuple[bool, float]] = {}  # The key is an incarnation and a folder.
        self._streams: dict[tuple[int, str], tuple[int, dict[Output, None]]] = {}  # Each has its node and outputs.
        self._manifests: Memo[tuple[int, str], str] = Memo()  # All nodes get the same one for a spec.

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
        key = spec.id, "" if spec.options.stream is None else node
        return Ok((yield from self._manifests.get(key, self._manifest_for(spec))))

    def find_files(self, node: str, question: FindFiles) -> Coroutine[FoundFiles]:
        task = self._tasks_on(node).get(question.task)
        if task is None or not task.spec.files:
            return FoundFiles(())
        spec, invocation = task.spec, invocation_for(task.spec, task.payload)
        paths = set(invocation.sends).intersection(question.paths)
        checkpoints = (output for output in invocation.outputs if output.role == CHECKPOINT)
        outputs = [*self._awaited_by(spec, invocation.awaits, node), *anchored(checkpoints, spec.environment.folder)]

        def take(taker: "Snapshots") -> list[File]:
            if spec.environment.away:
                return self._mirror.files(taker, outputs, paths)
            return taker.add_trees([*paths, *_existing(outputs)])

        return FoundFiles((yield from self._snapshot(take)))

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

    def _manifest_for(self, spec: Spec) -> Coroutine[str]:
        """Give the project as it was submitted, or as it is now if the job has waited for other work."""
        environment, outputs = spec.environment, None
        if spec.family > 0 and spec.kind != CALL:
            outputs = yield from awaited_outputs(self._record, spec.family)
        if environment.data and outputs is None and not environment.away:
            return environment.data

        def take(taker: "Snapshots") -> str:
            if environment.away:  # The project can only be as it was submitted, with what the other work has written.
                submitted = read_manifest(self._store.files, environment.data)
                return taker.manifest_of(self._mirror.files(taker, outputs or (), project=submitted))
            return taker.with_data(environment, spec.named, _existing(outputs or ())).data

        return (yield from self._snapshot(take, environment.data or environment.code))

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
        path = Path(folder, hidden_name())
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

    def _snapshot(self, take: "Callable[[Snapshots], T]", earlier: str = "") -> Coroutine[T]:
        """Store files in a thread. The Python files of the `earlier` manifest stay as they were."""
        from clusterctl.data.snapshots import Snapshots

        def work() -> T:
            files = read_manifest(self._store.files, earlier)
            return take(
                Snapshots(self._store.cache, [file for file in files if file.key and file.path.endswith(".py")])
            )

        try:
            return (yield from run_in_thread(self._host.loop, work))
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


def _existing(outputs: Sequence[Output]) -> list[str]:
    return [path for output in dict.fromkeys(outputs) for path in existing(output)]

"""What the head asks of a node outside any job: a trial call, a signature, a stack, a look at a folder."""

import contextlib
import os
from pathlib import Path

from clusterctl.base.limits import EXIT_SECONDS
from clusterctl.core.model import HEALTHY, Job, Node, State
from clusterctl.core.scheduler import CANCELLATION
from clusterctl.head.server import PeerSession, Server
from clusterctl.protocol.client import CheckSharedFolder, GetStack, Located, RunAtOnce, SharedFolder
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.model import RUNNING, Ok, RequestError, Spec, invalid, unavailable
from clusterctl.protocol.node import (
    NO_WORKER,
    Abort,
    Assign,
    Attempt,
    Done,
    EndJob,
    JobEnded,
    ProbePath,
    ProbeResult,
    ShowStack,
    Stack,
)
from clusterctl.transport.coroutines import Coroutine, until

REPLY_SECONDS = 5.0
# A disk can be mounted or unmounted, so a look is trusted only for so long.
SIGHT_SECONDS = 60.0


class NodeRpc:
    def __init__(self, state: State, switchboard: Server) -> None:
        self._state = state
        self._switchboard = switchboard
        self._calls: list[tuple[object, list[Message]]] = []  # Which reply each awaits, and a place for it.
        self._sights: dict[tuple[int, str], tuple[bool, float]] = {}  # By incarnation and folder.
        self._ending: dict[int, dict[str, PeerSession]] = {}  # By job: the nodes whose answers are awaited.
        self.warnings: dict[int, str] = {}  # By job.
        self.waiting = 0  # For a live node.
        self.specs: dict[int, Spec] = {}  # Of those that are under way, by run.

    def on_reply(self, reply: Done | ProbeResult | Stack) -> None:
        for key, replies in self._calls:
            if key == (type(reply), reply[0]):
                replies.append(reply)

    def end_job(self, job: Job) -> None:
        """Have the job's runners finish what it left for their exit. Those who wait for the job wait for that too."""
        sessions = (self._switchboard.parties.get(name) for name in job.nodes)
        self._ending[job.id] = {session.node: session for session in sessions if session}
        for session in self._ending[job.id].values():
            self._switchboard.send(session, EndJob(job.id))
        job.nodes.clear()

    def on_job_ended(self, node: Node, ended: JobEnded) -> None:
        self._ending.get(ended.job, {}).pop(node.name, None)
        if ended.killed:
            self.warnings[ended.job] = (
                f"a runner on {node.name} was killed {EXIT_SECONDS:g} s after the job's last task, "
                "because a thread or an exit handler had not finished"
            )

    def is_ending(self, job: Job) -> bool:
        """Whether the job has no more tasks, but a node that can answer has yet to say that its runners are done."""
        nodes = self._state.nodes
        for id, sessions in list(self._ending.items()):
            if not any(
                each.open and name in nodes and nodes[name].liveness == HEALTHY for name, each in sessions.items()
            ):
                del self._ending[id]
        ends_this_turn = job.id in self._state.active and not (job.unsettled or job.open)
        return ends_this_turn or job.id in self._ending

    def run(self, errand: RunAtOnce) -> Coroutine[Located]:
        state = self._state
        patience = state.settings.start_timeout
        while (yield from self._await_node(errand.node, patience)):
            node, run = self._choose(errand.node), state.new_run()
            assert node is not None
            spec = self.specs[run] = errand.spec._replace(
                id=-run, options=errand.spec.options._replace(timeout=patience)
            )
            try:
                done = yield from self._call(
                    node, (Done, run), spec, Assign(NO_WORKER, -run, [Attempt(run, 0, 1, b"")])
                )
            except GeneratorExit:
                self._switchboard.send(self._switchboard.parties.get(node.name), Abort(run, CANCELLATION))
                raise
            finally:
                del self.specs[run]
            if isinstance(done, Done):
                if done.error:
                    raise RequestError(done.error)
                return Located(done.values[0])
        whys = [f"{node.name} is {node.state}: {node.reason}" for node in state.nodes.values()][:3]
        raise unavailable("\n".join([f"the cluster has had no live node for {patience:g} s", *whys]))

    def stack(self, question: GetStack) -> Coroutine[Ok]:
        task = self._state.tasks.get(question.task)
        if task is None or task.state != RUNNING or task.worker is None:
            raise invalid(f"task {task_text(question.task)} is not running, so it has no stack")
        node = task.worker.node
        stack = yield from self._call(node, (Stack, task.run), ShowStack(task.run))
        if not isinstance(stack, Stack):
            raise unavailable(f"{node.name} did not answer")
        return Ok(stack.text)

    def survey(self, survey: CheckSharedFolder) -> Coroutine[SharedFolder]:
        """Nodes that cannot say now will ask for the project when they need it."""
        nodes = [node for node in self._state.nodes.values() if node.remote and node.liveness == HEALTHY]
        sights = yield from self.sights(nodes, survey.folder)
        return SharedFolder([node.name for node, sees in zip(nodes, sights, strict=True) if sees is False])

    def sights(self, nodes: list[Node], folder: str) -> Coroutine[list[bool | None]]:
        """Whether each sees this very folder. An equal path may be another disk, so a new file has to prove it."""
        state = self._state
        self._sights = {key: sight for key, sight in self._sights.items() if state.now - sight[1] < SIGHT_SECONDS}
        probes = {node: Path(folder, f".clusterctl-{os.urandom(8).hex()}") for node in nodes}
        probes = {node: probe for node, probe in probes.items() if (node.incarnation, folder) not in self._sights}
        looks = [self._look(node, folder, probe) for node, probe in probes.items()]
        while looks := [look for look in looks if next(look, True) is None]:
            yield
        return [self._sights.get((node.incarnation, folder), [None])[0] for node in nodes]

    def _look(self, node: Node, folder: str, probe: Path) -> Coroutine[None]:
        try:
            probe.touch(0o600)
            saw = yield from self._call(node, (ProbeResult, str(probe)), ProbePath(str(probe)), seconds=REPLY_SECONDS)
        except OSError:
            saw = ProbeResult("", False)
        finally:
            with contextlib.suppress(OSError):
                probe.unlink()
        if isinstance(saw, ProbeResult):
            self._sights[node.incarnation, folder] = saw.exists, self._state.now

    def _await_node(self, name: str, seconds: float) -> Coroutine[bool]:
        self.waiting += 1
        try:
            return (yield from until(lambda: self._choose(name), seconds))
        finally:
            self.waiting -= 1

    def _choose(self, name: str) -> Node | None:
        nodes = [node for node in self._state.nodes.values() if node.liveness == HEALTHY and name in ("", node.name)]
        # An earlier release's files may be gone, so its nodes could not start a runner.
        connected = [node for node in nodes if node.name in self._switchboard.parties and not node.returns]
        return min(connected, key=lambda node: (node.state != HEALTHY, not node.idle), default=None)

    def _call(
        self, node: Node, key: object, *messages: Message, seconds: float = float("inf")
    ) -> Coroutine[Message | None]:
        """None if the node or its connection is lost first."""
        session = self._switchboard.parties.get(node.name)
        replies: list[Message] = []
        self._calls.append((key, replies))
        try:
            for message in messages:
                self._switchboard.send(session, message)
            yield from until(lambda: replies or not (session and session.open and node.liveness == HEALTHY), seconds)
            return replies[0] if replies else None
        finally:
            self._calls = [call for call in self._calls if call[1] is not replies]

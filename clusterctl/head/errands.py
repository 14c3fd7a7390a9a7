"""What the head asks of a node outside any job: a trial call, a signature, a stack, a look at a folder."""

import contextlib
import os
from pathlib import Path

from clusterctl.core.nodes import HEALTHY, Node
from clusterctl.core.scheduler import CANCELLATION
from clusterctl.core.state import State
from clusterctl.head.switchboard import Switchboard
from clusterctl.protocol.chores import Chore, Refusal, invalid, unavailable, until
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.messages import ERRAND, Abort, Assign, Done, Look, Run, Saw, ShowStack, Stack
from clusterctl.protocol.questions import Errand, GetStack, Located, Ok, Survey, Surveyed
from clusterctl.protocol.work import RUNNING

REPLY_SECONDS = 5.0
# A disk can be mounted or unmounted, so a look is trusted only for so long.
SIGHT_SECONDS = 60.0


class Errands:
    def __init__(self, state: State, switchboard: Switchboard) -> None:
        self._state = state
        self._switchboard = switchboard
        self._replies: dict[object, Message | None] = {}
        self._sights: dict[tuple[int, str], tuple[bool, float]] = {}  # By incarnation and folder.
        self.waiting = 0  # For a live node.

    def on_reply(self, reply: Done | Saw | Stack) -> None:
        if (key := (type(reply), reply[0])) in self._replies:
            self._replies[key] = reply

    def run(self, errand: Errand) -> Chore[Located]:
        state = self._state
        patience = state.settings.start_timeout
        while (yield from self._await_node(errand.node, patience)):
            node, run = self._choose(errand.node), state.new_run()
            assert node is not None
            spec = errand.spec._replace(id=-run, options=errand.spec.options._replace(timeout=patience))
            try:
                done = yield from self._call(node, (Done, run), spec, Assign(ERRAND, -run, [Run(run, 0, 1, b"")]))
            except GeneratorExit:
                self._switchboard.send(self._switchboard.parties.get(node.name), Abort(run, CANCELLATION))
                raise
            if isinstance(done, Done):
                if done.error:
                    raise Refusal(done.error)
                return Located(done.values[0])
        whys = [f"{node.name} is {node.state}: {node.reason}" for node in state.nodes.values()][:3]
        raise unavailable("\n".join([f"the cluster has had no live node for {patience:g} s", *whys]))

    def stack(self, question: GetStack) -> Chore[Ok]:
        task = self._state.tasks.get(question.task)
        if task is None or task.state != RUNNING or task.worker is None:
            raise invalid(f"task {task_text(question.task)} is not running, so it has no stack")
        node = task.worker.node
        stack = yield from self._call(node, (Stack, task.run), ShowStack(task.run))
        if not isinstance(stack, Stack):
            raise unavailable(f"{node.name} did not answer")
        return Ok(stack.text)

    def survey(self, survey: Survey) -> Chore[Surveyed]:
        """Nodes that cannot say now will ask for the project when they need it."""
        nodes = [node for node in self._state.nodes.values() if node.remote and node.liveness == HEALTHY]
        sights = yield from self.sights(nodes, survey.folder)
        return Surveyed([node.name for node, sees in zip(nodes, sights, strict=True) if sees is False])

    def sights(self, nodes: list[Node], folder: str) -> Chore[list[bool | None]]:
        """Whether each sees this very folder. An equal path may be another disk, so a new file has to prove it."""
        state = self._state
        self._sights = {key: sight for key, sight in self._sights.items() if state.now - sight[1] < SIGHT_SECONDS}
        probes = {node: Path(folder, f".clusterctl-{os.urandom(8).hex()}") for node in nodes}
        probes = {node: probe for node, probe in probes.items() if (node.incarnation, folder) not in self._sights}
        looks = [self._look(node, folder, probe) for node, probe in probes.items()]
        while looks := [look for look in looks if next(look, True) is None]:
            yield
        return [self._sights.get((node.incarnation, folder), [None])[0] for node in nodes]

    def _look(self, node: Node, folder: str, probe: Path) -> Chore[None]:
        try:
            probe.touch(0o600)
            saw = yield from self._call(node, (Saw, str(probe)), Look(str(probe)), seconds=REPLY_SECONDS)
        except OSError:
            saw = Saw("", False)
        finally:
            with contextlib.suppress(OSError):
                probe.unlink()
        if isinstance(saw, Saw):
            self._sights[node.incarnation, folder] = saw.exists, self._state.now

    def _await_node(self, name: str, seconds: float) -> Chore[bool]:
        self.waiting += 1
        try:
            return (yield from until(lambda: self._choose(name), seconds))
        finally:
            self.waiting -= 1

    def _choose(self, name: str) -> Node | None:
        nodes = [node for node in self._state.nodes.values() if node.liveness == HEALTHY and name in ("", node.name)]
        connected = [node for node in nodes if node.name in self._switchboard.parties]
        return min(connected, key=lambda node: (node.state != HEALTHY, not node.idle), default=None)

    def _call(
        self, node: Node, key: object, *messages: Message, seconds: float = float("inf")
    ) -> Chore[Message | None]:
        """None if the node or its connection is lost first."""
        session = self._switchboard.parties.get(node.name)
        self._replies[key] = None
        try:
            for message in messages:
                self._switchboard.send(session, message)
            yield from until(
                lambda: self._replies.get(key) or not (session and session.open and node.liveness == HEALTHY),
                seconds,
            )
            return self._replies.get(key)
        finally:
            self._replies.pop(key, None)

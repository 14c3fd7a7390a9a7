"""Which nodes are there, as they join, fall silent, die, return and leave.

    starting ──▶ healthy ◀──▶ suspect ──▶ dead        A `Hello` makes a node healthy from any of them.

A silent node may be dead, or cut off and still working. The core cannot know which, so it gives the node up after
`dead_after` and lets its tasks run elsewhere. If the node returns, it keeps each attempt whose task has not started
again meanwhile, and is told to abort the rest.

Messages are lost with a connection, and a new head knows nothing of what runs. One rule covers both: a node begins each
connection by stating its attempts and values, and `on_hello` brings the core into line with that. A new head places
nothing until each node that it awaits has spoken or been given up.

Silence is no evidence when the head itself was paused, or when all of several hosts fall silent together.
"""

from collections.abc import Sequence

from clusterctl.base.limits import SUSPECT_SECONDS
from clusterctl.core.assignments import Assignments
from clusterctl.core.heartbeat import Heartbeat
from clusterctl.core.model import Claim, Node, Task, Worker
from clusterctl.core.outcomes import Outcomes
from clusterctl.core.rows import DEAD, HEALTHY, STARTING, SUSPECT, NodeRow
from clusterctl.core.state import State
from clusterctl.core.task_states import UNPLACED
from clusterctl.core.values import ValueTable
from clusterctl.protocol.ids import job_of, number_of, task_of, value_key
from clusterctl.protocol.leases import Claimed
from clusterctl.protocol.node import Abort, HeldAttempt, Hello, SetAside, SlotReport, Welcome
from clusterctl.protocol.stored import RECOMPUTED, STRANDED, Error

# A longer gap between two ticks means that the head itself was not running, or that its clock was set.
PAUSE_SECONDS = 1.0
_RESTING = "it has given back its allocation, and asks for another when there is work"
_REMOVED = "removed"
_SUPERSEDED = Error("cancelled", "Cancelled", "the task has been settled or started elsewhere")


class Membership:
    """Sets each node's liveness, and squares the core's tables with a node that greets the head or is lost."""

    def __init__(
        self, state: State, values: ValueTable, assignments: Assignments, outcomes: Outcomes, heartbeat: Heartbeat
    ) -> None:
        self._state = state
        self._values = values
        self._assignments = assignments
        self._outcomes = outcomes
        self._heartbeat = heartbeat
        self._ticked = state.now

    def add(self, row: NodeRow, workers: int | None = None) -> None:
        """Add a node. One that an earlier head knew is awaited, since it may still be running tasks."""
        state = self._state
        node = state.nodes[row.name] = state.changes.nodes[row.name] = Node(row, state.now)
        state.workers.update((worker.index, worker) for worker in node.workers)
        self.reserve_indexes(max(row.indexes, default=-1) + 1)
        if workers and not row.indexes:
            self._resize(node, workers)
        if row.is_resting:
            node.cause = _RESTING
        elif row.incarnation:
            node.liveness, node.cause = SUSPECT, "it has not reconnected since the head restarted"
            state.awaited.add(node)

    def label(self, name: str, labels: Sequence[str]) -> None:
        node = self._state.nodes[name]
        if node.labels != tuple(labels):
            node.labels = tuple(labels)
            self._state.changes.nodes[name] = node

    def reserve_indexes(self, end: int) -> None:
        self._state.next_index = max(self._state.next_index, end)

    def remove(self, node: Node) -> None:
        state = self._state
        self._write_off(node, f"{node.name} was removed")
        self._become(node, DEAD, _REMOVED)
        self._resize(node, 0)
        del state.nodes[node.name]
        state.changes.nodes[node.name] = None
        state.outbox = [each for each in state.outbox if each[0] != node.name]  # A full disk may have held some back.

    def on_hello(self, hello: Hello) -> None:
        """Bring what the core believes of a node into line with what the node says that it has."""
        state, node = self._state, self._state.nodes[hello.name]
        # Whatever was held back while the record could not be written belongs to the node's last connection.
        state.outbox = [each for each in state.outbox if each[0] != node.name]
        state.heartbeats = [each for each in state.heartbeats if each[0] != node.name]
        if not node.incarnation:
            news = "joined"
        elif hello.incarnation == node.incarnation:
            news = "" if node.liveness == HEALTHY else "is back"
        else:
            self._write_off(node, f"{node.name} was restarted")
            node.past_incarnations.append(node.incarnation)
            news = "is back"
            if not node.was_released:
                news = "restarted"
                node.restarts += 1
        node.incarnation, node.connection, node.machine = hello.incarnation, hello.connection, hello.machine
        node.heard = node.worked = state.now
        node.gpus.update(hello.machine.cards)
        node.was_released = node.is_pending = False
        self._resize(node, hello.machine.workers)
        state.changes.nodes[node.name] = node
        for group in state.groups.values():
            group.nodes.discard(node.name)
        state.heartbeats.append((node.name, Welcome([w.index for w in node.workers], state.settings.orphan_timeout)))
        runs = {held.run for held in hello.runs}
        for task in reversed(node.tasks()):
            if task.run not in runs:
                self._outcomes.take_back(task)
        for held in hello.runs:
            self.reconcile(node, held)
        unreported = {value_key(task.run, output) for task in node.tasks() for output in range(len(task.holders))}
        self._values.on_stated(node.name, set(hello.keys) - unreported, f"{node.name} no longer has it")
        for task in node.holders:  # A new head has only now learnt which values they run beside.
            if task.gpus and task.worker:
                node.gpus.running[task.id] = self._values.reservation_of(task, task.worker)
        self._outcomes.gangs.on_messages_stated(node, set(hello.keys))
        self._become(node, HEALTHY, "")
        if news:
            state.notice(node.name, news)

    def on_heard(self, node: Node) -> None:
        node.heard = self._state.now
        if node.liveness == SUSPECT:
            self._become(node, HEALTHY, "")
            self._state.notice(node.name, "is back")

    def on_slots(self, node: Node, report: SlotReport) -> None:
        node.pids, node.can_lease = report.pids, report.can_lease
        node.gpus.update(report.cards)
        self._assignments.refile(node)

    def on_launching(self, node: Node, stage: str, pending: bool) -> None:
        """Note how far a node's launch has come. Time spent in Slurm's queue does not count against it."""
        if node.is_resting:
            node.is_resting, node.since = False, self._state.now
            self._state.changes.nodes[node.name] = node
        node.is_pending = pending
        if node.liveness == STARTING or (pending and node.liveness == DEAD):
            node.cause, node.never_joined = stage, False
        if pending:
            node.since = self._state.now

    def on_released(self, node: Node) -> None:
        """Note that an idle node has given back its allocation, which is no trouble."""
        self._write_off(node, f"{node.name} gave back its allocation")
        node.was_released = True
        self._become(node, STARTING, _RESTING, is_resting=True)
        self._state.changes.nodes[node.name] = node

    def on_launch_failed(self, node: Node, cause: str) -> None:
        if node.liveness == STARTING:
            self.on_gone(node, cause)
        elif node.liveness != HEALTHY:
            node.cause = f"unreachable: {cause}" if node.incarnation else cause
            node.never_joined = not node.incarnation

    def on_gone(self, node: Node, cause: str) -> None:
        """Give up a node that is known to have exited, or that has been silent for too long."""
        if node.liveness == DEAD:
            node.cause, node.never_joined = cause, not node.incarnation
            return
        brief = cause.partition("\n")[0]  # The rest is the end of its log, which tasks' errors need not repeat.
        self._write_off(node, f"{node.name} died ({brief})")
        self._become(node, DEAD, cause)

    def tick(self) -> None:
        """Suspect the nodes that have fallen silent, and give up those that are past their deadline."""
        state = self._state
        nodes, gap = list(state.nodes.values()), state.now - self._ticked
        self._ticked = state.now
        if not 0 <= gap <= PAUSE_SECONDS:
            for node in nodes:
                node.heard = state.now
                node.since += gap
        expected = [node for node in nodes if node.liveness in (HEALTHY, SUSPECT)]
        silent = [node for node in expected if state.now - node.heard > SUSPECT_SECONDS]
        # Several hosts that fall silent together say more about the head's own cable than about theirs.
        cut_off = len(silent) == len(expected) > 1 and all(node.remote and not node.is_pending for node in silent)
        for node in silent:
            if node.liveness == HEALTHY:
                self._become(node, SUSPECT, "unreachable: it has stopped answering")
            if cut_off:
                node.heard = state.now - SUSPECT_SECONDS
                node.cause = "unreachable, like every other node: the head may be cut off"
            elif state.now - node.heard > state.settings.dead_after:
                self.on_gone(node, f"unreachable for {state.settings.dead_after:g} s")
        for node in nodes:
            if node.state == STARTING and state.now - node.since > state.settings.start_timeout:
                self.on_gone(node, node.cause or "it did not report in time")
            elif node.quarantine and (state.now > node.quarantine_ends or all(each.state != HEALTHY for each in nodes)):
                self._assignments.quarantine(node, "")

    def _become(self, node: Node, liveness: str, cause: str, is_resting: bool = False) -> None:
        node.liveness, node.since, node.is_resting = liveness, self._state.now, is_resting
        node.cause, node.never_joined = cause, liveness == DEAD and not node.incarnation and cause != _REMOVED
        self._state.awaited.discard(node)
        self._assignments.refile(node)
        self._heartbeat.on_reshaped(node)
        if liveness != HEALTHY:
            self._state.notice(node.name, f"{node.state}: {node.reason}")

    def _write_off(self, node: Node, why: str) -> None:
        """Write off the attempts and values that a node had."""
        self._outcomes.on_stranded(node, why)
        self._values.on_dropped(node.name, list(self._values.keys_at[node.name]), why)
        node.pids, node.health = (), None

    def _resize(self, node: Node, size: int) -> None:
        """Give a node that many workers. Those that it has keep their indexes."""
        state, workers = self._state, self._state.workers
        for worker in node.workers[size:]:
            del workers[worker.index], node.idle[worker]
        added = [Worker(state.next_index + n, node) for n in range(size - len(node.workers))]
        state.next_index += len(added)
        workers.update((worker.index, worker) for worker in added)
        node.workers = node.workers[:size] + added
        node.idle = {**dict.fromkeys(reversed(added)), **node.idle}

    def reconcile(self, node: Node, held: HeldAttempt) -> None:
        """Let a node keep an attempt unless its task has been started elsewhere."""
        state = self._state
        task = self._outcomes.current(node.name, held.task, held.run)
        if task is None:
            task, worker = state.tasks.get(held.task), state.workers.get(held.worker)
            job = state.active.get(job_of(held.task))
            if job and job.open and number_of(held.task) > job.size and worker and worker.node is node:
                self._assignments.hold(Claim(held, worker))
                state.outbox.append((job.id, Claimed(held.task)))
                return
            if not (task and worker and worker.node is node and self._adoptable(task, held)):
                state.outbox.append((node.name, Abort(held.run, _SUPERSEDED)))
                return
            task.adopt(held)
            self._assignments.occupy(task, worker, held.run, held.gpus)
        if held.aside:
            self._assignments.set_aside(task)
        elif task.is_set_aside:
            state.outbox.append((node.name, SetAside(task.run)))
        self._outcomes.remind(task)

    def _adoptable(self, task: Task, held: HeldAttempt) -> bool:
        """Say whether an attempt that the core had given up, or never knew of, may still count for its task."""
        tasks, run = self._state.tasks, held.run
        if task.state not in UNPLACED or task.group.gang is not None:
            return False
        # Its report has been counted before, its children are gone, or it may have read an input since replaced.
        repeat = any(event.run >= run and event.what != STRANDED for event in task.history)
        producers = [tasks.get(task_of(handle)) for handle in task.sources]
        replaced = any(not p or any(event.what == RECOMPUTED for event in p.history) for p in producers)
        # In a chain it has read the value of one particular run, which counts only if that was adopted too.
        orphaned = held.after and not any(p and p.worker and p.run == held.after for p in producers)
        return not (repeat or replaced or orphaned)

"""Which nodes are there: joining, falling silent, dying, returning and leaving."""

from collections.abc import Callable

from clusterctl.base.limits import QUARANTINE_STRIKES, SUSPECT_SECONDS
from clusterctl.core.assignments import Assignments
from clusterctl.core.model import DEAD, HEALTHY, STARTING, SUSPECT, Node, State, Task, Worker
from clusterctl.core.outcomes import Outcomes
from clusterctl.core.rows import NodeRow
from clusterctl.core.values import ValueTable
from clusterctl.protocol.ids import task_of, value_key
from clusterctl.protocol.model import RECOMPUTED, STRANDED, WAITING, Error
from clusterctl.protocol.node import Abort, HeldAttempt, Hello, Welcome

# A longer gap between two ticks means that the head itself was not running, or that its clock was set.
PAUSE_SECONDS = 1.0
_SUPERSEDED = Error("cancelled", "Cancelled", "the task has been settled or started elsewhere")


class Membership:
    def __init__(
        self, state: State, handles: ValueTable, crew: Assignments, outcomes: Outcomes, reshaped: Callable[[Node], None]
    ) -> None:
        self._state = state
        self._handles = handles
        self._crew = crew
        self._outcomes = outcomes
        self._reshaped = reshaped
        self._ticked = state.now
        self.next_index = 0
        self.awaited: set[Node] = set()  # They outlived the last head, and nothing is placed until they have spoken.

    def add(self, row: NodeRow, workers: int | None = None) -> Node:
        state = self._state
        node = state.nodes[row.name] = state.changes.nodes[row.name] = Node(row, state.now)
        state.workers.update((worker.index, worker) for worker in node.workers)
        self.next_index = max([self.next_index, *(index + 1 for index in row.indexes)])
        if workers and not row.indexes:
            self._resize(node, workers)
        if row.incarnation:
            node.liveness, node.reason = SUSPECT, "it has not reconnected since the head restarted"
            self.awaited.add(node)
        return node

    def remove(self, node: Node) -> None:
        state = self._state
        self._bury(node, f"{node.name} was removed")
        self._become(node, DEAD, "removed")
        self._resize(node, 0)
        del state.nodes[node.name]
        state.changes.nodes[node.name] = None

    def admits(self, hello: Hello) -> bool:
        node = self._state.nodes.get(hello.name)
        if node is None or hello.incarnation in node.past_incarnations:
            return False
        return hello.incarnation != node.incarnation or hello.connection > node.connection

    def on_hello(self, hello: Hello) -> None:
        state, node = self._state, self._state.nodes[hello.name]
        news = "joined" if not node.incarnation else "is back" if node.liveness != HEALTHY else ""
        if node.incarnation and hello.incarnation != node.incarnation:
            self._bury(node, f"{node.name} was restarted")
            node.past_incarnations.append(node.incarnation)
            node.restarts += 1
            news = "restarted"
        node.incarnation, node.connection, node.machine = hello.incarnation, hello.connection, hello.machine
        node.heard = state.now
        self._resize(node, hello.machine.workers)
        state.changes.nodes[node.name] = node
        for recipe in state.recipes.values():
            recipe.nodes.discard(node.name)
        state.outbox.append((node.name, Welcome([w.index for w in node.workers], state.settings.orphan_timeout)))
        held = {holding.run for holding in hello.runs}
        for task in reversed(node.tasks()):
            if task.run not in held:
                self._outcomes.take_back(task)
        for holding in hello.runs:
            self._reconcile(node, holding)
        unreported = {value_key(task.run, output) for task in node.tasks() for output in range(len(task.holders))}
        self._handles.on_stated(node.name, set(hello.keys) - unreported, f"{node.name} no longer has it")
        self._become(node, HEALTHY, "", news)

    def on_heard(self, node: Node) -> None:
        node.heard = self._state.now
        if node.liveness == SUSPECT:
            self._become(node, HEALTHY, "", "is back")

    def on_gone(self, node: Node, reason: str) -> None:
        """It is known to have exited, or has been silent for too long."""
        if node.liveness != DEAD:
            cause = reason.partition("\n")[0]  # The rest is the end of its log, which tasks' errors need not repeat.
            self._bury(node, f"{node.name} died ({cause})")
            self._become(node, DEAD, reason if node.incarnation else f"never joined: {reason}")

    def drain(self, node: Node, reason: str, returns: bool = False) -> None:
        node.draining, node.returns = reason, returns
        self._crew.refile(node)
        if reason:
            self._state.notice(node.name, f"draining: {reason}")

    def quarantine(self, node: Node, reason: str) -> None:
        if reason or node.quarantine:
            self._state.notice(node.name, f"quarantined: {reason}" if reason else "is out of quarantine")
        node.quarantine, node.strikes = reason, 0
        self._state.changes.nodes[node.name] = node
        self._crew.refile(node)

    def strike(self, name: str, failed_at: float) -> None:
        """A task that failed on that node has succeeded on another."""
        nodes = self._state.nodes
        node = nodes.get(name)
        if node and failed_at >= node.succeeded and not node.quarantine:
            node.strikes += 1
            if node.strikes >= QUARANTINE_STRIKES and any(o.state == HEALTHY for o in nodes.values() if o is not node):
                self.quarantine(node, f"{node.strikes} tasks in a row failed here and then succeeded elsewhere")

    def tick(self) -> None:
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
        cut_off = len(silent) == len(expected) > 1 and all(node.remote for node in silent)
        for node in silent:
            if node.liveness == HEALTHY:
                self._become(node, SUSPECT, "unreachable: it has stopped answering")
            if cut_off:
                node.heard = state.now - SUSPECT_SECONDS
                node.reason = "unreachable, like every other node: the head may be cut off"
            elif state.now - node.heard > state.settings.dead_after:
                self.on_gone(node, f"unreachable for {state.settings.dead_after:g} s")
        for node in nodes:
            if node.liveness == STARTING and state.now - node.since > state.settings.start_timeout:
                self.on_gone(node, node.reason or "it did not report in time")
            elif node.quarantine and all(other.state != HEALTHY for other in nodes):
                self.quarantine(node, "")

    def _become(self, node: Node, liveness: str, reason: str, news: str | None = None) -> None:
        node.liveness, node.reason, node.since = liveness, reason, self._state.now
        self.awaited.discard(node)
        self._crew.refile(node)
        self._reshaped(node)
        if news != "":
            self._state.notice(node.name, news or f"{liveness}: {reason}")

    def _bury(self, node: Node, why: str) -> None:
        self._outcomes.on_stranded(node, why)
        self._handles.on_dropped(node.name, list(self._handles.copies), why)
        node.pids, node.health = (), None

    def _resize(self, node: Node, size: int) -> None:
        """Workers keep their indexes through restarts."""
        workers = self._state.workers
        for worker in node.workers[size:]:
            del workers[worker.index], node.idle[worker]
        added = [Worker(self.next_index + n, node) for n in range(size - len(node.workers))]
        self.next_index += len(added)
        workers.update((worker.index, worker) for worker in added)
        node.workers = node.workers[:size] + added
        node.idle = {**dict.fromkeys(reversed(added)), **node.idle}

    def _reconcile(self, node: Node, holding: HeldAttempt) -> None:
        """A node keeps the work that has not been started elsewhere."""
        state = self._state
        if task := self._outcomes.holder(node, holding.task, holding.run):
            if task.stopping:
                state.outbox.append((node.name, Abort(task.run, task.stopping)))
            return
        task, worker = state.tasks.get(holding.task), state.workers.get(holding.worker)
        if not (task and worker and worker.node is node and self._adoptable(task, holding)):
            state.outbox.append((node.name, Abort(holding.run, _SUPERSEDED)))
            return
        task.history = tuple(event for event in task.history if (event.what, event.run) != (STRANDED, holding.run))
        task.run, task.attempts, task.lane = holding.run, holding.attempt - 1, None
        self._crew.occupy(task, worker, holding.gpus)
        if task.stopping:
            state.outbox.append((node.name, Abort(task.run, task.stopping)))

    def _adoptable(self, task: Task, holding: HeldAttempt) -> bool:
        tasks, run = self._state.tasks, holding.run
        if task.state != WAITING or task.worker or task.recipe.gang is not None:
            return False
        # Its report has been counted before, or it may have read an input that has since been replaced.
        repeat = any(event.run >= run and event.what != STRANDED for event in task.history)
        producers = [tasks.get(task_of(handle)) for handle in task.sources]
        replaced = any(not p or any(event.what == RECOMPUTED for event in p.history) for p in producers)
        # In a chain it has read the value of one particular run, which counts only if that was adopted too.
        orphaned = holding.after and not any(p and p.worker and p.run == holding.after for p in producers)
        return not (repeat or replaced or orphaned)

"""Which ready task goes to which worker, and which tasks are sent ahead.

Only the first task of each ready queue is looked at, in the order of work, so a turn does not pay for what is queued
behind it. Giving each free worker to whichever task fits would starve a wide task or a gang, since room for it would
never come free all at once. So a task that must wait *saves up* what it waits for: workers, a node's GPUs and memory,
or a limit. Later tasks cannot have that, and the saving is worked out anew in each turn.

Nothing is saved up for a task that waits for more than the ends of ordinary tasks. Parents and resident values let go
only when other calls have run, and saving up would hold back those very calls.

A round trip to the head takes longer than a short task. So a worker is *sent ahead* up to `PREFETCH_SECONDS` of tasks
whose function has been measured to be short. Its node can take back whatever has not started (`protocol/runner.py`), so
only the running task is blamed for a crash, and a cancel is exact. `chains.py` sends ahead a call that waits only for
the one in front.
"""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from clusterctl.base.limits import PREFETCH_BYTES
from clusterctl.core.assignments import Assignments
from clusterctl.core.chains import Chains
from clusterctl.core.model import ORDER_BITS, Node, Task, Worker
from clusterctl.core.queues import ReadyQueue, ReadyQueues
from clusterctl.core.requirements import Requirements
from clusterctl.core.room import fits, may_be_pinned_to, reserved_on, shortfall
from clusterctl.core.rows import DRAINING, HEALTHY, PAUSED
from clusterctl.core.state import State
from clusterctl.core.streams import Streams
from clusterctl.core.values import ValueTable
from clusterctl.protocol.node import RankAssignment
from clusterctl.protocol.stored import HEAD, RUNNING

# A retry waits this long for another node before it goes back to the one where it failed.
AVOID_SECONDS = 10.0


class Placement:
    """Takes the ready tasks in order. One that must wait keeps later ones off what it waits for."""

    def __init__(
        self, state: State, values: ValueTable, queues: ReadyQueues, assignments: Assignments, streams: Streams
    ) -> None:
        self._state = state
        self._values = values
        self._queues = queues
        self._assignments = assignments
        self._streams = streams
        self._chains = Chains(state, values, assignments)
        # What waiting tasks are saving up in the present turn.
        self._saved_workers: dict[Node, int] = {}  # How many idle workers of each node.
        self._saved_nodes: dict[Node, None] = {}  # The nodes whose GPUs and memory are saved up.
        self._saved_limits: set[str] = set()
        self._no_prefetch: set[str] = set()  # Nodes on which a worker must come free. "" stands for all.
        self._clearing: dict[Worker, int] = {}  # Workers being cleared of parents, each for a task of that depth.
        self._gang_waits = False

    def place(self) -> None:
        self._state.next_start = math.inf
        awake = self._queues.awake()
        is_all_placed = not awake or self._contend(awake)
        if is_all_placed and self._values.readers:
            for worker in list(self._assignments.progressing):
                self._chains.extend(worker)
        self._assignments.end_turn()

    def _contend(self, queues: list[ReadyQueue]) -> bool:
        """Place the tasks of these queues in order, and say whether all were placed."""
        fair = self._state.settings.fair and len(queues) > 1
        sort_key = _fair_key if fair else _order_key  # Either ends with the task's order.
        contenders = [(sort_key(task), tie, queue) for tie, queue in enumerate(queues) if (task := queue.first())]
        heapq.heapify(contenders)
        placed = True
        self._saved_workers, self._saved_nodes, self._clearing = {}, {}, {}
        self._saved_limits, self._no_prefetch, self._gang_waits = set(), set(), False
        while contenders:
            key, tie, queue = heapq.heappop(contenders)
            if fair:  # Each task that starts changes whose turn it is.
                last_of_its_priority = key[-1] | (1 << ORDER_BITS) - 1
                moved = self._advance(queue, last_of_its_priority, once=True)
            else:
                next_rivals_order = contenders[0][0][-1] if contenders else None
                moved = self._advance(queue, next_rivals_order)
            if not moved:
                placed = False
            elif task := queue.first():
                heapq.heappush(contenders, (sort_key(task), tie, queue))
        # What holds these back can end without anything happening on them.
        for node in (*self._saved_workers, *self._saved_nodes, *(worker.node for worker in self._clearing)):
            self._queues.changed_nodes[node.name] = None
        return placed

    def _advance(self, queue: ReadyQueue, until: int | None, once: bool = False) -> bool:
        """Place a queue's tasks up to that order, and return False if one could not be placed."""
        needs = queue.needs
        while (task := queue.first()) and (until is None or task.order <= until):
            if (needs.job and self._is_held_by_its_job(task)) or (needs.uses and self._lacks_a_share(needs)):
                self._queues.changed_nodes[queue.home] = None  # Its turn may come with the end of a task on any node.
                return False
            if needs.ranks:
                if self._gang_waits or not self._start_gang(task, needs):
                    return False
            elif worker := self._choose(task, queue):
                queue.claim = None
                self._dispatch(task, worker, needs)
            elif not self._prefetch(queue, until):
                self._wait(queue, task)
                return False
            if once:
                break
        return True

    def _is_held_by_its_job(self, task: Task) -> bool:
        state = self._state
        if left := task.group.delay_left(state.now):
            state.next_start = min(state.next_start, state.now + left)
        # A new head does not know which numbers the last one gave out for `{%}`, so it waits for those tasks to end.
        has_unknown_slots = task.group.numbered and task.job.counts[RUNNING] > len(task.job.slots)
        return bool(left) or task.group.is_at_limit() or has_unknown_slots

    def _lacks_a_share(self, needs: Requirements) -> bool:
        """Say whether a task must wait for a limit, and if so keep later tasks from taking what comes free of it."""
        limits = self._state.limits
        if not (lacking := limits.lacking(needs)):
            return bool(self._saved_limits and self._saved_limits & limits.drawn_on(needs))
        # Saving up for a share that parents have would hold up the very children that are to free it.
        if not limits.lacking(needs, (task for task in limits.holders if task.is_set_aside)):
            self._saved_limits.update(share.name for share in lacking)
        return True

    def _dispatch(self, task: Task, worker: Worker, needs: Requirements, rank: RankAssignment | None = None) -> None:
        if streaks := self._state.streaks_of(task):
            streaks.on_dispatched(task, worker.node, self._state.now)
        self._assignments.dispatch(task, worker, _cards_for(needs, worker) if needs.gpus else (), rank)
        self._streams.on_dispatched(task, worker)
        task.job.served = task.run

    def _choose(self, task: Task, queue: ReadyQueue) -> Worker | None:
        """Find the best idle worker for a task, if any will do."""
        needs = queue.needs
        if queue.home:
            node = self._state.nodes.get(queue.home)
            if node is None or not may_be_pinned_to(needs, node):
                return None
            return self._worker_on(node, needs, needs.worker)
        fallback = None
        closed = self._closed_parent(task) if needs.ancestors else ()
        if not (self._assignments.vacant or closed):
            return None
        for node in itertools.chain(self._by_input_bytes(task), self._assignments.vacancies(), closed):
            if self._suits(node, task, needs) and (worker := self._worker_on(node, needs)):
                if task.group.options.stream is not None:  # Streams overlap only on workers of their own.
                    unused = (other for other in node.idle if not other.streams and self._allows(needs, other))
                    worker = next(unused, worker)
                    if worker.streams:
                        fallback = fallback or worker
                        continue
                if node.name != needs.avoid:
                    return worker
                if not self._better_to_wait(task, needs):
                    fallback = worker
        return fallback

    def _suits(self, node: Node, task: Task, needs: Requirements) -> bool:
        """Say whether a node is large enough for a task, and is not set aside for it."""
        streaks = self._state.streaks_of(task)
        return not (shortfall(needs, node) or (streaks and streaks.bars(node, task, self._state.now)))

    def _closed_parent(self, task: Task) -> Sequence[Node]:
        """Give the node of a task's parent if it is draining or paused, since the parent could not end without it."""
        parent = task.job.opening.parent
        node = self._state.nodes.get(parent.node) if parent and task.job.open else None
        return [node] if node and node.state in (DRAINING, PAUSED) else ()

    def _better_to_wait(self, task: Task, needs: Requirements) -> bool:
        """Say whether a retry should still wait for a node other than the one where it failed."""
        others = (node for node in self._state.nodes.values() if node.name != needs.avoid and node.state == HEALTHY)
        recent = self._state.now - task.history[-1].at < AVOID_SECONDS
        return recent and any(self._suits(node, task, needs) for node in others)

    def _by_input_bytes(self, task: Task) -> Iterable[Node]:
        """Give the healthy nodes that have some of a task's inputs, those with the most bytes first."""
        if not task.has_placed_inputs:
            return ()
        sizes: Counter[str] = Counter()
        for value in map(self._values.value, task.inputs):
            for place in self._values.places(value):
                sizes[place] += value.size
        nodes = (self._state.nodes.get(place) for place, _ in sizes.most_common())
        return [node for node in nodes if node and node.state == HEALTHY]

    def _worker_on(self, node: Node, needs: Requirements, index: int | None = None, times: int = 1) -> Worker | None:
        """Find an idle worker, or that very one, on a node that has room for that many such tasks."""
        if len(node.idle) - self._saved_workers.get(node, 0) < needs.cpus * times or not self._has_room(
            node, needs, times
        ):
            return None
        if index is not None:
            worker = self._state.workers.get(index)
            return worker if worker and worker in node.idle and self._is_open_to(needs, worker) else None
        return next((worker for worker in reversed(node.idle) if self._allows(needs, worker)), None)

    def _allows(self, needs: Requirements, worker: Worker) -> bool:
        return (needs.among is None or worker.index in needs.among) and self._is_open_to(needs, worker)

    def _is_open_to(self, needs: Requirements, worker: Worker) -> bool:
        return not worker.parents or not (worker.shuns(needs) or len(needs.ancestors) <= self._clearing.get(worker, -1))

    def _keep_workers(self, needs: Requirements) -> None:
        """Let no more parents start on the workers that a task must have, and that shun it for theirs."""
        for pin in needs.ranks or [needs.worker]:
            if isinstance(pin, int) and (worker := self._state.workers.get(pin)) and worker.shuns(needs):
                self._clearing.setdefault(worker, len(needs.ancestors))

    def _has_room(self, node: Node, needs: Requirements, times: int = 1) -> bool:
        return not (needs.gpus or needs.memory) or (fits(needs, node, times) and node not in self._saved_nodes)

    def _prefetch(self, queue: ReadyQueue, until: int | None) -> bool:
        """Send short tasks ahead to workers that are getting through short tasks, and say whether any went."""
        needs, assignments, dealt = queue.needs, self._assignments, False
        if needs.avoid or "" in self._no_prefetch or not assignments.progressing:
            return False
        progressing = deque(worker for worker in assignments.progressing if self._may_feed(worker, queue))
        group, depth = None, 0
        while progressing and (task := queue.first()) and (until is None or task.order <= until):
            if task.group is not group:
                group = task.group
                depth = group.duration.depth() if group.may_go_ahead else 0
            if task.solo or not depth:
                break
            worker = progressing.popleft()
            if not queue.home and (streaks := self._state.streaks_of(task)) and streaks.doubts(worker.node):
                continue
            room = len(worker.queue) < depth and len(worker.queue) * len(task.payload) < PREFETCH_BYTES
            if room and (not task.has_placed_inputs or self._inputs_are_on(task, worker.node)):
                assignments.dispatch(task, worker)
                progressing.append(worker)
                dealt = True
        return dealt

    def _may_feed(self, worker: Worker, queue: ReadyQueue) -> bool:
        node, needs = worker.node, queue.needs
        if not worker.queue or node.state != HEALTHY or node.name in self._no_prefetch or shortfall(needs, node):
            return False
        last = worker.queue[-1]
        if worker.resumed or last.solo or not last.group.prefetches or last.group.duration.depth() <= 1:
            return False
        return self._allows(needs, worker) and queue.home in ("", node.name) and needs.worker in (None, worker.index)

    def _inputs_are_on(self, task: Task, node: Node) -> bool:
        here = {node.name} if node.remote else {node.name, HEAD}
        values = map(self._values.value, task.sources)
        return all(not here.isdisjoint(self._values.places(value)) for value in values if value.stored)

    def _wait(self, queue: ReadyQueue, task: Task) -> None:
        """Keep later tasks from taking what the first of this queue is waiting for."""

        def is_able(node: Node) -> bool:
            return node.state == HEALTHY and self._suits(node, task, needs)

        needs, nodes = queue.needs, self._state.nodes
        self._keep_workers(needs)
        if needs.cpus == 1 and not (needs.gpus or needs.memory):
            self._no_prefetch.add(queue.home)
            return
        if queue.home:
            queue.claim = nodes.get(queue.home)
            self._queues.changed_nodes[queue.home] = None  # A resident value can go without any task ending there.
        elif not (old := queue.claim) or not is_able(old) or old.name not in nodes or _may_wait_long(old, needs):
            # A wide task keeps to the node that it has begun to clear, for as long as that will do.
            able = filter(is_able, nodes.values())
            queue.claim = max(able, key=lambda node: (not _may_wait_long(node, needs), len(node.idle)), default=None)
        if queue.claim and queue.claim.liveness == HEALTHY and not _may_wait_long(queue.claim, needs):
            self._reserve(queue.claim, needs)

    def _reserve(self, node: Node, needs: Requirements, times: int = 1) -> None:
        if self._has_room(node, needs, times):
            self._saved_workers[node] = self._saved_workers.get(node, 0) + needs.cpus * times
            self._no_prefetch.add(node.name)
        if needs.gpus or needs.memory:
            self._saved_nodes[node] = None

    def _start_gang(self, leader: Task, needs: Requirements) -> bool:
        """Start every rank, or none."""
        nodes = [node for pin in needs.ranks if (node := self._queues.node_of(pin)) and may_be_pinned_to(needs, node)]
        if len(nodes) < len(needs.ranks):
            return False
        counts = Counter(nodes)
        pins = [pin if isinstance(pin, int) else None for pin in needs.ranks]
        if not all(self._worker_on(node, needs, pin, counts[node]) for node, pin in zip(nodes, pins, strict=True)):
            self._keep_workers(needs)
            if not any(_may_wait_long(node, needs, times) for node, times in counts.items()):
                self._gang_waits = True
                for node, times in counts.items():
                    self._reserve(node, needs, times)
            return False
        gang, names = next(self._state.runs), [node.name for node in nodes]
        ranks: Sequence[Task] = leader.group.gang or ()
        for rank, (task, node, pin) in enumerate(zip(ranks, nodes, pins, strict=True)):
            worker = self._worker_on(node, needs, pin)
            assert worker is not None
            self._dispatch(task, worker, needs, RankAssignment(gang, rank, names, nodes[rank - 1].peer))
        return True


def _order_key(task: Task) -> tuple[int, ...]:
    return (task.order,)


def _fair_key(task: Task) -> tuple[int, ...]:
    """Among equal priorities, the job with the fewest workers goes first, and then the one that has waited longest."""
    job = task.job
    return task.order >> ORDER_BITS, job.counts[RUNNING] * task.group.options.cpus, job.served, task.order


def _cards_for(needs: Requirements, worker: Worker) -> Sequence[str]:
    """Choose a task's cards. One that takes a per-worker value gets those of its worker's part, to share its runner."""
    gpus, reserved = worker.node.gpus, reserved_on(needs, worker.node)
    assert needs.gpus is not None
    kept = (each.cards for each in gpus.kept_by(needs.borrows) if each.worker == worker.index)
    for among in [needs.devices] if needs.devices else [*kept, ()]:
        if chosen := gpus.choose(needs.gpus, reserved, among):
            return among if len(among) == len(chosen) else chosen
    return ()


def _may_wait_long(node: Node, needs: Requirements, times: int = 1) -> bool:
    """Say whether a task waits for more than the ends of ordinary tasks: for parents, resident values or other people.

    Saving up the node would then hold up the very calls that are to free it, or hold up all for nothing.
    """
    ordinary = (task for task in node.holders if not task.is_set_aside)
    return any(worker.shuns(needs) for worker in node.workers) or not fits(needs, node, times, ordinary)

"""Gives tasks to workers, takes them off again, and knows which nodes are free to take more.

Several tables say the same thing in different ways, so that placement never has to search: a worker's queue, its node's
`idle`, `holders` and GPU reservations, the holders of shared limits, and the buckets of nodes by load. `occupy` and
`vacate` change all of them together, and any other change to a node's state or idle workers must be followed by
`refile`.

A turn's consecutive attempts at one spec on one worker travel as one `Assign`, the worker's `draft`.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from clusterctl.core.model import Claim, Node, Task, TaskGroup, Worker, new_tuple
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.rows import HEALTHY
from clusterctl.core.state import State
from clusterctl.core.values import ValueTable
from clusterctl.protocol.codec import pack, unpack
from clusterctl.protocol.node import Assign, Attempt, Input, RankAssignment
from clusterctl.protocol.stored import COMMAND, SLOT_MARK, Invocation

# Nodes with an idle worker are filed under this many levels of load.
_BUCKETS = 16


class Assignments:
    """Finds a free worker in constant time, and never on a node that is draining or in quarantine."""

    def __init__(self, state: State, values: ValueTable, queues: ReadyQueues) -> None:
        self._state = state
        self._values = values
        self._queues = queues
        self._buckets: list[OrderedDict[Node, None]] = [OrderedDict() for _ in range(_BUCKETS + 1)]
        self.vacant = 0  # How many nodes are in the buckets.
        self.progressing: dict[Worker, None] = {}  # Busy workers that have started a task in this turn.
        self.lenders: dict[Task, None] = {}  # Tasks that have unfinished children, and leave their workers to others.
        self._drafting: list[Worker] = []

    def vacancies(self) -> Iterator[Node]:
        """Give the healthy nodes that have an idle worker, the least loaded first."""
        for bucket in filter(None, self._buckets):
            yield from bucket

    def refile(self, node: Node) -> None:
        """File a node afresh, as is needed after any change to its state or its idle workers."""
        if node.bucket is not None:
            del self._buckets[node.bucket][node]
            self.vacant -= 1
        node.bucket = None
        if node.idle and node.state == HEALTHY:
            node.bucket = _BUCKETS - _BUCKETS * len(node.idle) // len(node.workers)
            self._buckets[node.bucket][node] = None
            self.vacant += 1
        self._queues.changed_nodes[node.name] = None

    def drain(self, node: Node, reason: str, returns: bool = False) -> None:
        """Give a node no more work for that reason, or with no reason, give it work again."""
        node.draining, node.returns = reason, returns
        self.refile(node)
        if reason:
            self._state.notice(node.name, f"draining: {reason}")

    def pause(self, node: Node, paused: bool) -> None:
        if paused != node.paused:
            self._state.notice(node.name, "paused: it takes no new work" if paused else "resumed")
        node.paused = paused
        self._state.changes.nodes[node.name] = node
        self.refile(node)

    def quarantine(self, node: Node, reason: str, seconds: float = math.inf) -> None:
        """Shun a node for that reason and that long, or with no reason, stop shunning it."""
        if reason != node.quarantine:
            self._state.notice(node.name, f"quarantined: {reason}" if reason else "is out of quarantine")
        node.quarantine, node.quarantine_ends, node.strikes = reason, self._state.now + seconds, 0
        self._state.changes.nodes[node.name] = node
        self.refile(node)

    def dispatch(
        self,
        task: Task,
        worker: Worker,
        gpus: Sequence[str] = (),
        rank: RankAssignment | None = None,
        inputs: Sequence[Input] = (),
    ) -> None:
        """Begin a new attempt at a task on that worker, and tell its node."""
        state, group, draft = self._state, task.group, worker.draft
        run = next(state.runs)
        if task.inputs and not inputs:
            inputs = self._values.inputs_for(task, worker.index)
        payload = _with_slot_number(task) if group.numbered else task.payload
        attempt = new_tuple(Attempt, (run, task.id, task.attempts + 1, payload, inputs))
        self.occupy(task, worker, run, gpus)
        if draft and draft.spec == group.spec.id:
            draft.runs.append(attempt)  # type: ignore[attr-defined]
            return
        self.introduce(group, worker.node.name)
        worker.draft = Assign(worker.index, group.spec.id, [attempt], len(state.workers), gpus, rank, b"", task.memory)
        state.outbox.append((worker.node.name, worker.draft))
        self._drafting.append(worker)

    def introduce(self, group: TaskGroup, node: str) -> None:
        """See that a node has a spec, and will be told of the end of its job."""
        if group.spec.kind != COMMAND:
            self._state.active.get(group.spec.family, group.job).nodes.add(node)
        if node not in group.nodes:
            group.nodes.add(node)
            self._state.outbox.append((node, group.spec))

    def hold(self, claim: Claim) -> None:
        """Keep other tasks off the worker of a claimed call."""
        worker = claim.worker
        self._state.claims[claim.held.task] = worker.claim = claim
        worker.node.idle.pop(worker, None)
        self.refile(worker.node)

    def release(self, claim: Claim) -> None:
        if (worker := claim.worker).claim is claim:
            worker.claim = None
            if worker.is_idle and worker in worker.node.workers:
                worker.node.idle[worker] = None
            self.refile(worker.node)

    def end_turn(self) -> None:
        for worker in self._drafting:
            worker.draft = None
        self._drafting.clear()
        self.progressing.clear()

    def occupy(self, task: Task, worker: Worker, run: int, gpus: Sequence[str]) -> None:
        """Put an attempt on a worker, and set aside all that it needs unless it only queues there."""
        if worker.queue and task.group.prefetches:
            task.send_ahead(worker, run)
            return
        task.assign(worker, run, gpus)
        node = worker.node
        self._take_workers(task, worker)
        if task.group.reserves:
            node.holders[task] = None
            if task.group.options.uses:
                self._state.limits.holders[task] = None
        if task.group.options.delay:
            task.job.last_start = self._state.now
        if gpus:
            node.gpus.running[task.id] = self._values.reservation_of(task, worker)
        self.progressing[worker] = None
        task.start(self._state.now)
        if task.group.records_start:
            if task.group.gang is not None:
                task.group.ranks_out += 1
            self._state.save(task)

    def vacate(self, task: Task, advance: bool = True) -> Worker:
        """Take a task off its worker. With `advance`, the one behind it is now running."""
        worker = task.unassign()
        node, queue = worker.node, worker.queue
        if task.sources:
            self._values.on_unassigned(task)
        if worker.resumed:
            worker.resumed.discard(task)
        if task.id in self._state.nested:
            self._state.jobs_to_review.update(self._state.nested[task.id])
        if self.lenders:
            self.lenders.pop(task, None)
        if not task.group.prefetches:
            task.job.slots.pop(task, None)
            node.holders.pop(task, None)
            self._state.limits.holders.pop(task, None)
            node.gpus.running.pop(task.id, None)
        if queue and advance:
            queue[0].start(self._state.now)
            self.progressing[worker] = self._queues.changed_nodes[node.name] = None
        if not (queue and task.group.prefetches):
            self._give_back_workers(task, worker)
        return worker

    # Tasks that have children.

    def set_aside(self, task: Task) -> None:
        """Take a task that is known to be running out of its worker's queue, for the rest of its attempt."""
        worker = task.worker
        assert worker is not None
        if task not in worker.parents:
            task.start(self._state.now)
            worker.queue.remove(task)
            worker.parents.append(task)
            worker.resumed.add(task)
            if worker.queue:
                worker.queue[0].start(self._state.now)

    def lend(self, task: Task) -> None:
        """Let other tasks use the workers of one that has been set aside. It keeps its GPUs, memory and shares."""
        assert task.worker is not None
        self.lenders[task] = None
        task.worker.resumed.remove(task)
        self._give_back_workers(task, task.worker)

    def reclaim(self, task: Task) -> None:
        """Give a task its workers back. It does not wait for whatever has started on them meanwhile."""
        assert task.worker is not None
        del self.lenders[task]
        task.worker.resumed.add(task)
        self._take_workers(task, task.worker)

    def _take_workers(self, task: Task, worker: Worker) -> None:
        node, cpus = worker.node, task.group.options.cpus
        node.idle.pop(worker, None)
        if cpus > 1:  # Only spares the usual task the calls below.
            for _ in range(min(cpus - 1, len(node.idle))):
                node.idle.popitem()[0].serving = task
        self.refile(node)

    def _give_back_workers(self, task: Task, worker: Worker) -> None:
        node = worker.node
        node.worked = self._state.now
        if task.group.options.cpus > 1:
            for other in node.workers:
                if other.serving is task:
                    other.serving = None
                    if other.is_idle:
                        node.idle[other] = None
        if worker.is_idle:
            node.idle[worker] = None
        self.refile(node)


def _with_slot_number(task: Task) -> bytes:
    """Give a command the lowest number that no running task of its job has, and its payload with that filled in."""
    mark, taken = SLOT_MARK.encode(), set(task.job.slots.values())
    slot = task.job.slots[task] = next(number for number in itertools.count(1) if number not in taken)
    invocation = unpack(task.payload, Invocation)
    return pack(invocation._replace(argv=[word.replace(mark, b"%d" % slot) for word in invocation.argv]))

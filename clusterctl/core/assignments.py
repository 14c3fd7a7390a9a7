"""Which workers have which tasks: giving them out, taking them back, and finding a free one in constant time."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from clusterctl.core.model import HEALTHY, Node, State, Task, Worker, made
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.values import ValueTable
from clusterctl.protocol.codec import pack, unpack
from clusterctl.protocol.model import COMMAND, RUNNING, SLOT_MARK, Invocation
from clusterctl.protocol.node import Assign, Attempt, Input, RankAssignment

_SHELVES = 16


class Assignments:
    def __init__(self, state: State, handles: ValueTable, lanes: ReadyQueues) -> None:
        self._state = state
        self._handles = handles
        self._lanes = lanes
        self._shelves: list[OrderedDict[Node, None]] = [OrderedDict() for _ in range(_SHELVES + 1)]
        self.vacant = 0  # How many nodes are on the shelves.
        self.hungry: dict[Worker, None] = {}  # Busy workers that have made progress in this turn.
        self._drafting: list[Worker] = []

    def vacancies(self) -> Iterator[Node]:
        """Healthy nodes with an idle worker, the least loaded first."""
        for shelf in filter(None, self._shelves):
            yield from shelf

    def refile(self, node: Node) -> None:
        """Call after any change to a node's state or to its idle workers."""
        if node.shelf is not None:
            del self._shelves[node.shelf][node]
            self.vacant -= 1
        node.shelf = None
        if node.idle and node.state == HEALTHY:
            node.shelf = _SHELVES - _SHELVES * len(node.idle) // len(node.workers)
            self._shelves[node.shelf][node] = None
            self.vacant += 1
        self._lanes.stirred[node.name] = None

    def dispatch(
        self,
        task: Task,
        worker: Worker,
        gpus: Sequence[str] = (),
        seat: RankAssignment | None = None,
        inputs: Sequence[Input] = (),
    ) -> None:
        state, recipe, draft = self._state, task.recipe, worker.draft
        task.lane = None
        task.run = state.new_run()
        if task.inputs and not inputs:
            inputs = self._handles.inputs_for(task, worker.index)
        payload = _in_a_slot(task) if recipe.numbered else task.payload
        run = made(Attempt, (task.run, task.id, task.attempts + 1, payload, inputs))
        self.occupy(task, worker, gpus)
        if draft and draft.spec == recipe.spec.id:
            draft.runs.append(run)  # type: ignore[attr-defined]
            return
        name = worker.node.name
        if recipe.spec.kind != COMMAND:
            task.job.nodes.add(name)
        if name not in recipe.nodes:
            recipe.nodes.add(name)
            state.outbox.append((name, recipe.spec))
        worker.draft = Assign(worker.index, recipe.spec.id, [run], len(state.workers), gpus, seat)
        state.outbox.append((name, worker.draft))
        self._drafting.append(worker)

    def end_turn(self) -> None:
        for worker in self._drafting:
            worker.draft = None
        self._drafting.clear()
        self.hungry.clear()

    def occupy(self, task: Task, worker: Worker, gpus: Sequence[str] = ()) -> None:
        task.worker = worker
        worker.queue.append(task)
        if len(worker.queue) > 1 and task.recipe.prefetches:
            return
        node, options = worker.node, task.recipe.options
        node.idle.pop(worker, None)
        if options.cpus > 1:
            task.lent = [node.idle.popitem()[0] for _ in range(min(options.cpus - 1, len(node.idle)))]
            for other in task.lent:
                other.serving = task
        task.gpus = gpus
        node.taken_gpus.update(gpus)
        node.taken_memory += options.memory
        self.refile(node)
        self.hungry[worker] = None
        self.start(task)
        if task.recipe.once:
            task.home = worker.index
            task.recipe.ranks_out += task.recipe.gang is not None
            self._state.save(task)

    def start(self, task: Task) -> None:
        assert task.worker is not None
        if task.state != RUNNING:
            task.attempts += 1
            task.started = self._state.now
            task.node = task.worker.node.name
            self._state.move(task, RUNNING)

    def vacate(self, task: Task, advance: bool = True) -> Worker:
        """Take a task off its worker. With `advance`, the one behind it is now running."""
        worker = task.worker
        assert worker is not None
        node, queue = worker.node, worker.queue
        queue.remove(task)
        task.worker = None
        if task.sources:
            self._handles.on_unassigned(task)
        if not task.recipe.prefetches:
            task.job.slots.pop(task, None)
            node.taken_gpus.difference_update(task.gpus)
            node.taken_memory -= task.recipe.options.memory
            for other in task.lent:
                other.serving = None
                if not other.queue:
                    node.idle[other] = None
            task.lent = ()
        elif queue:
            if advance:
                self.start(queue[0])
                self.hungry[worker] = self._lanes.stirred[node.name] = None
            return worker
        if not queue and not worker.serving:
            node.idle[worker] = None
        self.refile(node)
        return worker


def _in_a_slot(task: Task) -> bytes:
    """Give a command the lowest number that no running task of its job has, and its payload with that filled in."""
    mark, taken = SLOT_MARK.encode(), set(task.job.slots.values())
    slot = task.job.slots[task] = next(number for number in itertools.count(1) if number not in taken)
    invocation = unpack(task.payload, Invocation)
    return pack(invocation._replace(argv=[word.replace(mark, b"%d" % slot) for word in invocation.argv]))

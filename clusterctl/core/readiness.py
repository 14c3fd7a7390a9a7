"""Whether a task whose inputs are ready can be queued, and what it needs if so."""

from collections.abc import Iterator

from clusterctl.core.model import Task
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.requirements import Requirements
from clusterctl.core.state import State
from clusterctl.core.streams import Streams
from clusterctl.protocol.answers import invalid
from clusterctl.protocol.ids import STEP, handle_text, task_of
from clusterctl.protocol.stored import PACK, RESIDENT


class Readiness:
    """Readiness narrows a spec's requirements by a task's own inputs, stream and history."""

    def __init__(self, state: State, queues: ReadyQueues, streams: Streams) -> None:
        self._state = state
        self._queues = queues
        self._streams = streams

    def queue(self, task: Task) -> None:
        """Queue a task whose inputs are ready, unless it must wait for its stream or the rest of its gang.

        Raises `RequestError` if the task could never run.
        """
        group = task.group
        needs = group.needs
        if gang := group.gang:
            task = gang[0]  # The first rank stands in the queue for them all.
            if task.queued or len(gang) < len(needs.ranks):
                return
            if any(rank.sources and rank.blockers != set() for rank in reversed(gang)):
                return
        if group.options.stream is not None and self._streams.ahead_of(task):
            return
        if self._state.lines:
            if self._state.ahead_in_line(task):
                return
            self._state.leave_lines(task)
        if task.has_placed_inputs and (self._takes_per_worker(task) or any(self._residents(task))):
            lenders = set(map(task_of, task.sources)) if needs.gpus else set()
            groups = ((id, self._state.tasks[id].group) for id in sorted(lenders))
            borrows = tuple(id for id, its in groups if its.per_worker or its.options.resident)
            needs = needs._replace(resident=True, borrows=borrows)
        if gang:
            ranks = tuple(self._pin_rank(rank, pin) for rank, pin in zip(gang, needs.ranks, strict=True))
            needs = needs._replace(ranks=ranks, among=self._among(task))
        elif task.has_placed_inputs or task.history or group.options.stream is not None:
            needs = self._narrow(task, needs)
        self._queues.push(task, needs)

    def _pin_rank(self, rank: Task, pin: int | str) -> int | str:
        """Pin a rank to the worker that has its resident inputs, even if it may run anywhere on its node."""
        if not rank.inputs:
            return pin
        needs = self._narrow(rank, Requirements.of(rank.group.options._replace(on=pin), self._state.nodes))
        return pin if needs.worker is None else needs.worker

    def _takes_per_worker(self, task: Task) -> bool:
        return any(self._state.tasks[task_of(handle)].group.per_worker for handle in task.sources)

    def _among(self, task: Task) -> frozenset[int] | None:
        """Give the workers that have a part of each per-worker value that a task takes, or None if it takes none."""
        groups = (self._state.tasks[task_of(handle)].group for handle in task.sources)
        members = [frozenset(map(int, group.spec.ranks)) for group in groups if group.per_worker and group.spec.ranks]
        return frozenset.intersection(*members) if members else None

    def _narrow(self, task: Task, needs: Requirements) -> Requirements:
        options = task.group.options
        for handle, member_of in self._residents(task):
            producer, name = self._state.tasks[task_of(handle)], f"resident value {handle_text(handle)}"
            if member_of is not None:
                if member_of != producer.home:
                    raise invalid(f"{name} lives on worker {producer.home}, but is packed for worker {member_of}")
                continue
            made = producer.group.options
            asked, there = options.gpu_need, made.gpu_need
            if options.fresh or options.cpus not in (1, made.cpus) or asked.cards not in (0, there.cards):
                raise invalid(f"{name} lives in a runner with {made.cpus} CPU(s) and {there.cards} GPU(s)")
            needs = self._pin(needs, producer.home, name)._replace(devices=tuple(producer.gpus) if asked.cards else ())
        worker = None if options.stream is None else self._streams.of(task).worker
        if worker and needs.places and not worker.node.is_among(needs.places):
            worker = None
        if worker and needs.worker is None and needs.node in (None, worker.node.name):
            needs = needs._replace(worker=worker.index)
        if (among := self._among(task)) is not None:
            if needs.worker is not None and needs.worker not in among:
                raise invalid(f"worker {needs.worker} has no part of a per-worker value that the task takes")
            needs = needs._replace(among=among)
        last = task.history[-1] if task.history else None
        if last and needs.pin is None and task.is_own_failure(last):
            needs = needs._replace(avoid=last.node)
        return needs._replace(memory=task.memory)

    def _residents(self, task: Task) -> Iterator[tuple[int, int | str | None]]:
        """Give the resident values that a task takes, also through per-worker values.

        A member of a pack comes with the worker that it is packed for.
        """
        unvisited: list[tuple[int, int | str | None]] = [(handle, None) for handle in task.inputs]
        visited = set()
        while unvisited:
            handle, worker = item = unvisited.pop()
            producer = self._state.tasks[task_of(handle)]
            spec = producer.group.spec
            if producer.group.per_worker and item not in visited:
                visited.add(item)
                if spec.kind == PACK:
                    members = zip(producer.inputs, spec.ranks, strict=False)
                    unvisited += (member for member in members if worker in (None, member[1]))
                else:
                    unvisited += ((input, worker) for input in producer.inputs)
            elif producer.values[handle % STEP].form == RESIDENT:
                yield item

    def _pin(self, needs: Requirements, index: int | None, name: str) -> Requirements:
        node = self._queues.node_of(index)
        if needs.worker not in (None, index) or (node and needs.node not in (None, node.name)):
            wanted = needs.node if needs.worker is None else f"worker {needs.worker}"
            raise invalid(f"{name} lives on worker {index}, but the task must also run on {wanted}")
        return needs._replace(worker=index)

"""Deciding whether a waiting task can be queued, and what it needs if so."""

from collections.abc import Iterator

from clusterctl.core.model import State, Task, TaskGroup
from clusterctl.core.queues import ReadyQueues, Requirements
from clusterctl.core.streams import Streams
from clusterctl.core.values import ValueTable
from clusterctl.protocol.ids import STEP, handle_text, task_of
from clusterctl.protocol.model import CRASHED, ERRED, PACK, RESIDENT, Error, Options


class Contradiction(Exception):
    pass


def needs_of(options: Options, python: str, job: int = 0, ranks: tuple[int | str, ...] = ()) -> Requirements:
    """What follows from a spec alone."""
    node, worker = (None, options.on) if isinstance(options.on, int) else (options.on, None)
    limited = job if options.max_parallel and not ranks else 0
    return Requirements(options.cpus, options.gpus, options.memory, python, limited, node, worker, ranks=ranks)


class Readiness:
    def __init__(self, state: State, handles: ValueTable, lanes: ReadyQueues, streams: Streams) -> None:
        self._state = state
        self._handles = handles
        self._lanes = lanes
        self._streams = streams

    def inputs_ready(self, task: Task) -> bool | Error:
        task.blockers = set()
        for handle in task.sources:
            verdict = self._handles.demand(handle)
            if isinstance(verdict, Error):
                return verdict
            if not verdict:
                task.blockers.add(handle)
            elif (producer := self._state.tasks[task_of(handle)]).keyed or producer.recipe.grouping:
                task.tied = True
        return not task.blockers

    def queue(self, task: Task) -> Error | None:
        """Put a task whose inputs are ready in its lane, unless it must wait for its stream or the rest of its gang."""
        recipe = task.recipe
        needs = recipe.needs or self._shared_needs(recipe)
        if recipe.plain and not (task.tied or task.history):
            return self._lanes.push(task, needs)
        if gang := recipe.gang:
            task = gang[0]  # It stands in the lane for them all.
            if task.lane or len(gang) < len(needs.ranks):
                return None
            if any(rank.sources and rank.blockers != set() for rank in reversed(gang)):
                return None
        if recipe.options.stream is not None and self._streams.ahead_of(task):
            return None
        try:
            if gang:
                ranks = tuple(self._seat(rank, pin) for rank, pin in zip(gang, needs.ranks, strict=True))
                needs = needs._replace(ranks=ranks, among=self._among(task))
            elif task.tied or task.history or recipe.options.stream is not None:
                needs = self._narrow(task, needs)
        except Contradiction as contradiction:
            return Error("invalid", "InvalidRequest", str(contradiction))
        return self._lanes.push(task, needs)

    def _shared_needs(self, recipe: TaskGroup) -> Requirements:
        spec = recipe.spec
        recipe.needs = needs_of(spec.options, spec.environment.python, recipe.job.id, tuple(spec.ranks))
        return recipe.needs

    def _seat(self, rank: Task, pin: int | str) -> int | str:
        """A rank that may run anywhere on its node must still run where its resident inputs are."""
        if not rank.inputs:
            return pin
        needs = self._narrow(rank, needs_of(rank.recipe.options._replace(on=pin), ""))
        return pin if needs.worker is None else needs.worker

    def _among(self, task: Task) -> frozenset[int] | None:
        recipes = (self._state.tasks[task_of(handle)].recipe for handle in task.sources)
        groups = [frozenset(map(int, recipe.spec.ranks)) for recipe in recipes if recipe.grouping and recipe.spec.ranks]
        return frozenset.intersection(*groups) if groups else None

    def _narrow(self, task: Task, needs: Requirements) -> Requirements:
        options = task.recipe.options
        for handle, member_of in self._residents(task):
            producer, name = self._state.tasks[task_of(handle)], f"resident value {handle_text(handle)}"
            if member_of is not None:
                if member_of != producer.home:
                    raise Contradiction(f"{name} lives on worker {producer.home}, but is packed for worker {member_of}")
                continue
            made = producer.recipe.options
            if options.fresh or options.cpus not in (1, made.cpus) or options.gpus not in (0, made.gpus):
                raise Contradiction(f"{name} lives in a runner with {made.cpus} CPU(s) and {made.gpus} GPU(s)")
            needs = self._pin(needs, producer.home, name)._replace(devices=tuple(producer.gpus) if options.gpus else ())
        worker = None if options.stream is None else self._streams.of(task).worker
        if worker and needs.worker is None and needs.node in (None, worker.node.name):
            needs = needs._replace(worker=worker.index)
        if (among := self._among(task)) is not None:
            if needs.worker is not None and needs.worker not in among:
                raise Contradiction(f"worker {needs.worker} has no part of a per-worker value that the task takes")
            needs = needs._replace(among=among)
        if task.history and task.history[-1].what in (ERRED, CRASHED) and needs.worker is None and not needs.node:
            needs = needs._replace(avoid=task.history[-1].node)
        return needs

    def _residents(self, task: Task) -> Iterator[tuple[int, int | str | None]]:
        """Those that it takes, also through per-worker values. A member of a pack comes with the worker it is for."""
        unvisited: list[tuple[int, int | str | None]] = [(handle, None) for handle in task.inputs]
        visited = set()
        while unvisited:
            handle, worker = item = unvisited.pop()
            producer = self._state.tasks[task_of(handle)]
            spec = producer.recipe.spec
            if producer.recipe.grouping and item not in visited:
                visited.add(item)
                if spec.kind == PACK:
                    members = zip(producer.inputs, spec.ranks, strict=False)
                    unvisited += (member for member in members if worker in (None, member[1]))
                else:
                    unvisited += ((input, worker) for input in producer.inputs)
            elif producer.values[handle % STEP].form == RESIDENT:
                yield item

    def _pin(self, needs: Requirements, index: int | None, name: str) -> Requirements:
        node = self._lanes.node_of(index)
        if needs.worker not in (None, index) or (node and needs.node not in (None, node.name)):
            wanted = needs.node if needs.worker is None else f"worker {needs.worker}"
            raise Contradiction(f"{name} lives on worker {index}, but the task must also run on {wanted}")
        return needs._replace(worker=index)

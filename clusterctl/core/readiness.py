"""Deciding whether a waiting task can be queued, and what it needs if so."""

from clusterctl.core.handles import Handles
from clusterctl.core.lanes import Lanes, Needs
from clusterctl.core.rows import CRASHED, ERRED
from clusterctl.core.state import State
from clusterctl.core.streams import Streams
from clusterctl.core.tasks import Recipe, Task
from clusterctl.protocol.ids import handle_text, task_of
from clusterctl.protocol.work import RESIDENT, Error, Options


class Contradiction(Exception):
    pass


def needs_of(options: Options, python: str, job: int = 0, ranks: tuple[int | str, ...] = ()) -> Needs:
    """What follows from a spec alone."""
    node, worker = (None, options.on) if isinstance(options.on, int) else (options.on, None)
    limited = job if options.max_parallel and not ranks else 0
    return Needs(options.cpus, options.gpus, options.memory, python, limited, node, worker, ranks=ranks)


class Readiness:
    def __init__(self, state: State, handles: Handles, lanes: Lanes, streams: Streams) -> None:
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
        return not task.blockers

    def queue(self, task: Task) -> Error | None:
        """Put a task whose inputs are ready in its lane, unless it must wait for its stream or the rest of its gang."""
        recipe = task.recipe
        needs = recipe.needs or self._shared_needs(recipe)
        if recipe.options.stream is not None and self._streams.ahead_of(task):
            return None
        try:
            if recipe.gang is not None:
                if len(recipe.gang) < len(needs.ranks) or any(r.sources and r.blockers != set() for r in recipe.gang):
                    return None
                for rank, pin in zip(recipe.gang, needs.ranks, strict=True):
                    self._narrow(rank, needs_of(recipe.options._replace(on=pin), needs.python))
                task = recipe.gang[0]
                needs = needs._replace(among=self._among(task))
            elif task.sources or task.history or recipe.options.stream is not None:
                needs = self._narrow(task, needs)
        except Contradiction as contradiction:
            return Error("invalid", "InvalidRequest", str(contradiction))
        return self._lanes.push(task, needs)

    def _shared_needs(self, recipe: Recipe) -> Needs:
        spec = recipe.spec
        recipe.needs = needs_of(spec.options, spec.environment.python, recipe.job.id, tuple(spec.ranks))
        return recipe.needs

    def _among(self, task: Task) -> frozenset[int] | None:
        recipes = (self._state.tasks[task_of(handle)].recipe for handle in task.sources)
        groups = [frozenset(map(int, recipe.spec.ranks)) for recipe in recipes if recipe.grouping and recipe.spec.ranks]
        return frozenset.intersection(*groups) if groups else None

    def _narrow(self, task: Task, needs: Needs) -> Needs:
        options = task.recipe.options
        for handle in task.inputs:
            if self._handles.value(handle).form != RESIDENT:
                continue
            producer, name = self._state.tasks[task_of(handle)], f"resident value {handle_text(handle)}"
            made = producer.recipe.options
            if options.fresh or options.cpus not in (1, made.cpus) or options.gpus not in (0, made.gpus):
                raise Contradiction(f"{name} lives in a runner with {made.cpus} CPU(s) and {made.gpus} GPU(s)")
            needs = self._pin(needs, producer.home, name)._replace(devices=tuple(producer.gpus) if options.gpus else ())
        if options.stream is not None and (worker := self._streams.of(task).worker):
            if needs.worker is None and needs.node in (None, worker.node.name):
                needs = needs._replace(worker=worker.index)
        if (among := self._among(task)) is not None:
            if needs.worker is not None and needs.worker not in among:
                raise Contradiction(f"worker {needs.worker} has no part of a per-worker value that the task takes")
            needs = needs._replace(among=among)
        if task.history and task.history[-1].what in (ERRED, CRASHED) and needs.worker is None and not needs.node:
            needs = needs._replace(avoid=task.history[-1].node)
        return needs

    def _pin(self, needs: Needs, index: int | None, name: str) -> Needs:
        node = self._lanes.node_of(index)
        if needs.worker not in (None, index) or (node and needs.node not in (None, node.name)):
            wanted = needs.node if needs.worker is None else f"worker {needs.worker}"
            raise Contradiction(f"{name} lives on worker {index}, but the task must also run on {wanted}")
        return needs._replace(worker=index)

"""Sending a short call ahead behind the very call that it waits for, so that a chain does not wait for the head.

The runner passes the value from one to the next. If that value is an error or is large, the second call comes back
unstarted, and waits like any other.
"""

from clusterctl.core.crew import Crew
from clusterctl.core.handles import Handles
from clusterctl.core.nodes import HEALTHY, Worker
from clusterctl.core.state import State
from clusterctl.core.tasks import Task
from clusterctl.limits import PREFETCH_BYTES
from clusterctl.protocol.ids import task_of
from clusterctl.protocol.messages import Input
from clusterctl.protocol.work import CALL, DONE, JSON, WAITING, Value

_FORTHCOMING = Value(JSON, "", 0)


class Chains:
    def __init__(self, state: State, handles: Handles, crew: Crew) -> None:
        self._state = state
        self._handles = handles
        self._crew = crew

    def extend(self, worker: Worker) -> None:
        queue = worker.queue
        while queue and (task := self._follower(last := queue[-1])) and worker.node.state == HEALTHY:
            depth = min(last.recipe.pace.depth(), task.recipe.pace.depth())
            if len(queue) >= depth or len(queue) * len(task.payload) >= PREFETCH_BYTES:
                return
            others = [Input(handle, self._handles.value(handle)) for handle in task.sources if handle != last.id]
            task.followed = True
            self._crew.dispatch(task, worker, inputs=[Input(last.id, _FORTHCOMING, after=last.run), *others])

    def _follower(self, last: Task) -> Task | None:
        """Its one reader. Several are better spread over the workers."""
        readers = self._handles.readers.get(last.id, ())
        if len(readers) != 1 or not _ordinary(last) or last.recipe.options.outputs:
            return None
        [task] = readers
        if task.blockers != {last.id} or task.state != WAITING or task.followed or task.job is not last.job:
            return None
        producers = (self._state.tasks[task_of(handle)] for handle in task.sources if handle != last.id)
        small = all(each.state == DONE and not each.keyed and not each.recipe.grouping for each in producers)
        return task if small and not task.worker and task.recipe.options.on is None and _ordinary(task) else None


def _ordinary(task: Task) -> bool:
    recipe = task.recipe
    usual = recipe.prefetches and recipe.spec.kind == CALL and not recipe.options.resident
    return usual and not (task.solo or task.stopping or task.history)

"""Chains: a short call is sent ahead behind the very call that it waits for, so that it need not wait for the head.

The runner passes the value from one to the next. If that value is an error or is large, the second call comes back
unstarted, and waits like any other. So a chain only ever saves time, and is tried once for each task.
"""

from clusterctl.base.limits import PREFETCH_BYTES
from clusterctl.core.assignments import Assignments
from clusterctl.core.model import Task, Worker
from clusterctl.core.rows import HEALTHY
from clusterctl.core.state import State
from clusterctl.core.values import ValueTable
from clusterctl.protocol.ids import task_of
from clusterctl.protocol.node import Input
from clusterctl.protocol.stored import CALL, DONE, JSON, WAITING, Value

# The placeholder for an input that the runner itself will pass on from the call ahead.
_FORTHCOMING = Value(JSON, "", 0)


class Chains:
    def __init__(self, state: State, values: ValueTable, assignments: Assignments) -> None:
        self._state = state
        self._values = values
        self._assignments = assignments

    def extend(self, worker: Worker) -> None:
        queue = worker.queue
        while queue and (task := self._follower(queue[-1])) and worker.node.state == HEALTHY:
            last = queue[-1]
            depth = min(last.group.duration.depth(), task.group.duration.depth())
            if len(queue) >= depth or len(queue) * len(task.payload) >= PREFETCH_BYTES:
                return
            others = [Input(handle, self._values.value(handle)) for handle in task.sources if handle != last.id]
            task.note_chained()
            self._assignments.dispatch(task, worker, inputs=[Input(last.id, _FORTHCOMING, after=last.run), *others])

    def _follower(self, last: Task) -> Task | None:
        """Give the task's only reader, if that can be chained. Several readers are better spread over the workers."""
        readers = self._values.readers.get(last.id, ())
        if len(readers) != 1 or not _is_chainable(last) or last.group.options.outputs:
            return None
        [task] = readers
        if task.blockers != {last.id} or task.state != WAITING or task.chained or task.job is not last.job:
            return None
        producers = (self._state.tasks[task_of(handle)] for handle in task.sources if handle != last.id)
        small = all(
            each.state == DONE and not each.has_keyed_values and not each.group.per_worker for each in producers
        )
        return task if small and task.group.options.on is None and _is_chainable(task) else None


def _is_chainable(task: Task) -> bool:
    group = task.group
    is_plain_call = group.may_go_ahead and group.spec.kind == CALL and not group.options.resident
    return is_plain_call and not (task.job.steering.paused or task.solo or task.stop_error or task.history)

"""This module ties each job that was opened in a task to that attempt, and frees the worker of a task that waits.

A task counts as waiting for as long as it has unfinished children. The task itself says nothing, so it makes no
difference whether it blocks on a handle, polls, or waits in an event loop or in another process.
"""

from clusterctl.core.assignments import Assignments
from clusterctl.core.jobs import JobTable
from clusterctl.core.model import UNSETTLED, Job, Task
from clusterctl.core.outcomes import Outcomes
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.rows import DEAD, HEALTHY
from clusterctl.core.state import State
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.model import CHILDREN_CANCELLED, STRANDED, Error, Parent
from clusterctl.protocol.node import SetAside


class Nesting:
    """Nesting looks at the open jobs that have a parent, once in each turn."""

    def __init__(
        self, state: State, queues: ReadyQueues, assignments: Assignments, outcomes: Outcomes, jobs: JobTable
    ) -> None:
        self._state = state
        self._queues = queues
        self._assignments = assignments
        self._outcomes = outcomes
        self._jobs = jobs

    def review(self) -> None:
        """End the jobs whose attempt has ended, and lend or reclaim the workers of the others' parents."""
        state, assignments = self._state, self._assignments
        waiting: dict[Task, None] = {}
        for job in list(state.nested.values()):
            parent = job.opening.parent
            assert parent is not None
            task = self._outcomes.current(parent.node, parent.task, parent.run)
            if task is None and job.open:
                self._end(job, parent)
            if not job.open:
                del state.nested[job.id]
            elif task and job.unsettled:
                # The other ranks of a gang may be waiting for this one, on workers that its children need.
                waiting.update((each, None) for each in task.group.gang or [task] if each.worker)
        for task in [task for task in assignments.lenders if task not in waiting]:
            assignments.reclaim(task)
        for task in [task for task in waiting if task not in assignments.lenders]:
            assert task.worker is not None
            if task not in task.worker.parents:
                state.outbox.append((task.worker.node.name, SetAside(task.run)))
                assignments.set_aside(task)
            assignments.lend(task)

    def break_deadlock(self) -> None:
        """Fail one child if nothing runs, and every child needs GPUs or memory that other children's parents hold."""
        nodes = [node for node in self._state.nodes.values() if node.liveness != DEAD]
        if any(len(node.idle) < len(node.workers) or node.state != HEALTHY or node.filled_gpus for node in nodes):
            return
        children = [(task, needs) for task, needs in self._queues.firsts() if needs.ancestors]
        if not children or not all((needs.gpus or needs.memory) and not needs.avoid for _, needs in children):
            return
        task, needs = children[-1]
        if holders := [each.id for node in nodes for each in node.holders if each.id not in needs.ancestors]:
            problem = (
                f"it needs {'GPUs' if needs.gpus else 'memory'} that task {task_text(holders[0])} holds while it waits "
                "for its own children\nA child can use what its ancestors hold, so give the parent as much as it needs."
            )
            self._outcomes.stop(task, Error("invalid", "InvalidRequest", problem))

    def _end(self, job: Job, parent: Parent) -> None:
        message = f"the attempt at task {task_text(parent.task)} that submitted it has ended"
        self._jobs.seal(job.id, error=Error("cancelled", "Cancelled", message, derived=True))
        task = self._state.tasks.get(parent.task)
        # The attempt may be running on a node that was given up. This keeps it from being adopted if that returns.
        if task and task.state in UNSETTLED and all(e.run < parent.run or e.what == STRANDED for e in task.history):
            self._state.remember(task, CHILDREN_CANCELLED, parent.node, run=parent.run)

"""Nesting: a task opens a job of its own. The task is the *parent*, and that job's tasks are its *children*.

Parents that kept their workers while they waited would soon fill the cluster, and no child could start. So a task lends
out its workers for as long as it has unfinished children, as with make's jobserver. Having the task say when it waits
would miss polling, event loops and other processes. It is *set aside*: it runs on beside its worker's queue, and keeps
its GPUs, memory and shares of limits, which its descendants may use. Deeper tasks go first.

A job ends with its parent's attempt. One that must outlast its command, as with `--detach` or `--cache`, has a
`submitter` and no parent: its tasks count as children here, but go on when the attempt ends.

This module ties jobs to attempts, lends workers and breaks deadlocks. The other parts:

- `executor/session.py` and `batch/nesting.py` open a job from a task, in Python and on the command line.
- `head/nested.py` finds the attempt behind such a client, and `head/confinement.py` limits one that has only its node's
  key. `Parent` in `protocol/stored.py` is what the job records of that attempt.
- `core/assignments.py` sets a task aside, which `node/controller.py` carries out. `Worker.shuns` in `core/model.py`
  bounds the parents on a worker, and `core/shared_limits.py` lends shares.
- A *family*, the outermost job with its descendants, shares workspaces and runners (`Spec.family`). `head/copies.py`
  shows a child what its ancestors have written.
"""

from collections.abc import Iterable

from clusterctl.core.assignments import Assignments
from clusterctl.core.jobs import JobTable
from clusterctl.core.model import Job, Node, Task
from clusterctl.core.outcomes import Outcomes
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.room import fits, shortfall
from clusterctl.core.rows import DEAD
from clusterctl.core.state import State
from clusterctl.core.task_states import UNSETTLED
from clusterctl.protocol.answers import invalid
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.node import SetAside
from clusterctl.protocol.stored import CHILDREN_CANCELLED, STRANDED, Error, Parent


class Nesting:
    """Looks at an open job that has a parent whenever the job changes, or its parent leaves a worker."""

    def __init__(
        self, state: State, queues: ReadyQueues, assignments: Assignments, outcomes: Outcomes, jobs: JobTable
    ) -> None:
        self._state = state
        self._queues = queues
        self._assignments = assignments
        self._outcomes = outcomes
        self._jobs = jobs
        self.ended: list[Job] = []  # These may leave memory before the next review.

    def review(self, changed: Iterable[int]) -> None:
        """End those jobs whose attempt has ended, and lend or reclaim the workers of the others' parents."""
        state, assignments = self._state, self._assignments
        parents: dict[Task, None] = {}
        ended, self.ended = self.ended, []
        for job in (*ended, *filter(None, map(state.jobs.get, sorted(changed)))):
            if (parent := job.opening.origin) and job.id in state.nested.get(parent.task, ()):
                is_current = self._outcomes.current(parent.node, parent.task, parent.run)
                if job.open and job.opening.parent and not is_current:
                    self._end(job, parent)
                if not (is_current and job.is_awaited):
                    del state.nested[parent.task][job.id]
                    if not state.nested[parent.task]:
                        del state.nested[parent.task]
                if task := state.tasks.get(parent.task):
                    parents[task.gang_or_self[0]] = None
        waiting: list[Task] = []
        # The other ranks of a gang may be waiting for a parent, on workers that its children need.
        for ranks in (task.gang_or_self for task in parents):
            if any(job.unsettled for job in state.children_of(ranks)):
                waiting += (task for task in ranks if task.worker and task not in assignments.lenders)
            else:
                for task in ranks:
                    if task in assignments.lenders:
                        assignments.reclaim(task)
        for task in waiting:
            assert task.worker is not None
            if not task.is_set_aside:
                state.outbox.append((task.worker.node.name, SetAside(task.run)))
                assignments.set_aside(task)
            assignments.lend(task)

    def break_deadlock(self) -> None:
        """Fail a child if parents wait for each other in a circle, through what they hold.

        Every parent is suspect at first. One is cleared if any child of it runs, or could run once all the tasks that
        are not suspect have ended, and that may clear others.
        """
        suspects = set(self._assignments.lenders)
        if not suspects:
            return
        children: dict[int, list[Task]] = {}
        placed = (task for node in self._state.nodes.values() for task in node.tasks())
        for task in (*placed, *self._queues.firsts()):
            if ancestors := task.group.needs.ancestors:
                children.setdefault(ancestors[-1], []).append(task)

        def children_of(parent: Task) -> list[Task]:
            return [child for each in parent.gang_or_self for child in children.get(each.id, ())]

        def is_stuck(child: Task) -> bool:
            return child in suspects if child.worker else self._is_shut_out(child, suspects)

        deepest_first = sorted(suspects, key=lambda task: -len(task.group.needs.ancestors))
        before = 0
        while before != len(suspects):
            before = len(suspects)
            for parent in deepest_first:
                if parent in suspects and not ((own := children_of(parent)) and all(map(is_stuck, own))):
                    suspects.remove(parent)
        holders = {task.id for task in suspects if task.group.reserves}
        waiting = [child for parent in deepest_first if parent in suspects for child in children_of(parent)]
        # Failing a child helps only if that frees something. A bystander's parent holds nothing.
        if culprits := [each for each in waiting if not each.worker and holders & set(each.group.needs.ancestors)]:
            others = ", ".join(map(task_text, sorted(holders.difference(culprits[-1].group.needs.ancestors))[:3]))
            problem = (
                f"it is in a deadlock: it needs what waiting tasks hold ({others or 'its worker'}), whose children "
                "need what its ancestors hold\n"
                "A child can use its ancestors' GPUs, memory and shares of limits, so give those enough."
            )
            self._outcomes.stop(culprits[-1], invalid(problem).error)

    def _is_shut_out(self, task: Task, staying: set[Task]) -> bool:
        """Say whether a queued task could not start for as long as those tasks stay, however the others end."""
        needs, parent = task.queued, task.job.opening.origin
        assert needs is not None and parent is not None

        def has_room(node: Node, pin: int | str | None, times: int = 1) -> bool:
            # Where it would not fit even without any task, it waits for other people or for values, which may yet go.
            may_fit = fits(needs, node, times, node.holders.keys() - staying) or not fits(
                needs, node, times, node.holders
            )
            workers = [worker for worker in node.workers if not isinstance(pin, int) or worker.index == pin]
            return may_fit and not all(worker.shuns(needs, staying) for worker in workers)

        if task.group.is_at_limit() or self._state.limits.lacking(needs, staying):
            return True
        if pins := needs.pins:
            nodes = list(map(self._queues.node_of, pins))
            places = zip(nodes, pins, strict=True)
            return any(node and node.machine and not has_room(node, pin, nodes.count(node)) for node, pin in places)
        usable = (n for n in self._state.nodes.values() if n.liveness != DEAD and not shortfall(needs, n))
        able = [node for node in usable if not node.draining or node.returns or node.name == parent.node]
        return bool(able) and not any(not node.machine or has_room(node, None) for node in able)

    def _end(self, job: Job, parent: Parent) -> None:
        message = f"the attempt at task {task_text(parent.task)} that submitted it has ended"
        self._jobs.seal(job.id, error=Error("cancelled", "Cancelled", message, derived=True))
        task = self._state.tasks.get(parent.task)
        # The attempt may be running on a node that was given up. This keeps it from being adopted if that returns.
        if task and task.state in UNSETTLED and all(e.run < parent.run or e.what == STRANDED for e in task.history):
            self._state.remember(task, CHILDREN_CANCELLED, parent.node, run=parent.run)

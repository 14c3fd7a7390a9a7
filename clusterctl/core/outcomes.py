"""What the end of an attempt means for its task: an outcome, or another attempt.

A node repeats a report until it is recorded, and may have been given up meanwhile. So a report counts only if its
attempt is the task's current one, and each task gets one outcome.

A failure is not always the task's fault, so one count of retries for everything would let a bad node fail good tasks.
`Error.event` names the budget that a retry comes from:

| erred    | The task failed                  | Its `retries`, and one for each time that its memory is raised |
| crashed  | Its runner died                  | `CRASH_ATTEMPTS` in all                                        |
| stranded | Its node was lost                | `CRASH_ATTEMPTS` in all                                        |
| moved    | Its node's allocation was ending | Free                                                           |

An attempt that is known not to have started costs nothing. What has been spent is counted from the task's history, as
is the memory that it has grown to, so a new head has nothing else to read back. `gangs.py` ends the ranks of a gang.
"""

import json
from collections.abc import Sequence

from clusterctl.base.limits import CRASH_ATTEMPTS, QUARANTINE_STRIKES, TROUBLE_SECONDS
from clusterctl.core.assignments import Assignments
from clusterctl.core.gangs import Gangs
from clusterctl.core.model import Job, Node, Task, new_tuple
from clusterctl.core.room import shortfall
from clusterctl.core.rows import EARLY_END, HEALTHY
from clusterctl.core.state import State
from clusterctl.core.streaks import Streaks, kind_of, notice_start
from clusterctl.core.streams import Streams
from clusterctl.core.task_states import STARTED, STOPPED, UNPLACED, UNSTARTED
from clusterctl.core.values import ValueTable
from clusterctl.protocol.client import Settled
from clusterctl.protocol.ids import task_of, task_text
from clusterctl.protocol.node import Abort, Done, Returned
from clusterctl.protocol.stored import (
    CANCELLED,
    ERRED,
    JSON,
    KEPT,
    MOVED,
    RESIDENT,
    WAITING,
    Error,
    Value,
)


class Outcomes:
    """Outcomes settle tasks, retry them within their budgets, and spread a failure to the tasks bound up with it."""

    def __init__(self, state: State, values: ValueTable, assignments: Assignments, streams: Streams) -> None:
        self._state = state
        self._values = values
        self._assignments = assignments
        self._streams = streams
        self.gangs = Gangs(state, values, self)

    def on_done(self, report: Done, sender: str) -> None:
        run, id, seconds, values, error = report[:5]
        task = self.current(sender, id, run)
        if task is None and (claim := self._state.claims.get(id)) and claim.held.run == run:
            claim.done = report
            self._assignments.release(claim)
            return
        if task is None:  # The report is a repeat, or its attempt has been superseded.
            for value in values:
                if value.key:
                    self._values.on_stored(sender, value.key)
            return
        if error and error.is_host_trouble and self._move_away(task, self._state.nodes[sender], error):
            return
        group = task.group
        if task.state in UNSTARTED:
            task.start(self._state.now)
        worker = self._assignments.vacate(task)
        node = worker.node
        task.end_attempt(worker, report)
        group.duration.measure(seconds)
        if task.inputs:
            for handle in self._values.used_by(task, worker.index).values():
                self._values.on_read(handle)
        if error is None and len(values) != len(task.holders):
            error = Error("invalid", "OutputMismatch", "the node reported the wrong number of outputs", "node")
        if error is None:
            node.succeeded, node.strikes = self._state.now, 0
            for event in task.history:
                if event.node != node.name and task.is_own_failure(event):
                    self._strike(event.node, event.at)
        if (error or self._state.streaks) and not task.grows_after(error):
            self._count_in_streak(task, node, error, seconds)
        if error is None and group.gang is None:
            self.settle(task, values, None, node.name)
        else:
            self._conclude(task, () if error else values, error)

    def on_returned(self, report: Returned, sender: str) -> None:
        if task := self.current(sender, report.task, report.run):
            task.group.duration.seconds = None
            self.take_back(task)

    def current(self, node: str, id: int, run: int) -> Task | None:
        """Give the task, if its current attempt is that one on that node."""
        task = self._state.tasks.get(id)
        return task if task and task.run == run and task.worker and task.worker.node.name == node else None

    def take_back(self, task: Task) -> None:
        """Undo an attempt that is known not to have started, at no cost to its task."""
        self._assignments.vacate(task, advance=task.state in STARTED)
        task.refund()
        if task.group.gang is None:
            self.requeue(task)
        else:
            self._conclude(task, (), task.stop_error or _lost(task, "its inputs or its order did not reach the node"))

    def on_stranded(self, node: Node, why: str) -> None:
        """End the attempts of a node that is gone. Only those that were running there are charged for it."""
        tasks = node.tasks()
        for task in tasks:
            self._assignments.vacate(task, advance=False)
            task.keep_solo()  # If one of them killed the node, the next time will show which.
        for task in tasks:
            if task.state in STARTED:
                self._conclude(task, (), task.stop_error or _lost(task, why))
            elif task.state in UNPLACED:
                self.requeue(task)
        self.gangs.on_messages_stated(node, ())

    def remind(self, task: Task) -> None:
        """Tell a task's node if the task is to stop, or if its collectives are to fail while it goes on."""
        assert task.worker is not None
        if task.stop_error:
            self._state.outbox.append((task.worker.node.name, Abort(task.run, task.stop_error)))
        else:
            self.gangs.remind(task)

    def stop(self, task: Task, error: Error, grace: float = 0.0) -> None:
        """Give a task this outcome, as soon as it is certain not to be running."""
        if task.state == WAITING:
            self.settle(task, (), error)
        elif task.state in STOPPED:
            task.stop(error)
            self._state.save(task)
            if task.worker:
                self._state.outbox.append((task.worker.node.name, Abort(task.run, error, grace)))

    def stop_job(self, job: Job, error: Error, round: int = 0) -> None:
        """Stop a job's tasks, or only those of one fail-fast round."""
        if job.holder == KEPT:
            unfed = job.unfed
            job.counts[WAITING] -= unfed
            job.counts[CANCELLED] += unfed
        job.error, job.failed_round = error, round
        job.save()
        # Those sent ahead go first, so that they do not start when the running one ends.
        for task in reversed(self._state.tasks_of(job.id)):
            if round in (0, task.group.options.round):
                self.stop(task, error)

    def settle(self, task: Task, values: Sequence[Value], error: Error | None, place: str = "") -> None:
        """Give a task its outcome and tell its holders. Its large values are in the store of `place`."""
        state = self._state
        if error and error.is_cancellation and error.type == EARLY_END.type and not error.derived:
            data = json.dumps(dict(task.metrics)).encode()
            values, error = [Value(JSON, "dict", len(data), data)] * len(task.holders), None
        if error:
            error = error._replace(task=error.task or task.id)
            task.job.first_failure = task.job.first_failure or error.task
            if not error.is_cancellation and not error.derived:
                state.failures.append((state.now, error.brief()))
        task.settle(values, error, state.now)
        state.changes.tasks[task.id] = task
        state.settled += 1
        self._values.on_settled(task, place)
        holders = task.holders  # Nearly every task has one output, whose holders need no merging.
        for holder in holders[0] if len(holders) == 1 else sorted(set().union(*holders)):
            if holder != KEPT:
                state.outbox.append((holder, new_tuple(Settled, (task.id, task.state, values, error, task.seconds))))
        if task.group.options.stream is not None:
            if error and not error.is_cancellation:
                self._stop_stream(task)
            self._streams.on_settled(task)
        if error:
            self._spread(task, error)

    def _stop_stream(self, failed: Task) -> None:
        """Cancel all that is behind a failed task in its stream, also what is only in the record."""
        behind, error = self._streams.behind(failed), _because(failed, "ahead of it in its stream")
        for job in dict.fromkeys(task.job for task in reversed([failed, *behind])):
            if job.unfed:
                self.stop_job(job, error)
        for task in reversed(behind):
            self.stop(task, error)

    def _move_away(self, task: Task, node: Node, error: Error) -> bool:
        """Shun a node that could not stage a task for a while. Say whether the task is to go elsewhere, uncharged."""
        state, needs = self._state, task.group.needs
        others = [other for other in state.nodes.values() if other is not node and other.state == HEALTHY]
        if others and not node.quarantine:
            self._assignments.quarantine(node, f"job {task.job.id}: {error.message}", TROUBLE_SECONDS)
        producers = (state.tasks[task_of(handle)].group for handle in task.sources)
        bound = needs.pin is not None or needs.ranks or any(p.per_worker or p.options.resident for p in producers)
        troubled = task.group.troubled
        troubled[node.name] = state.now
        if bound or all(shortfall(needs, other) or other.succeeded < troubled.get(other.name, 0) for other in others):
            return False
        self.take_back(task)
        return True

    def _count_in_streak(self, task: Task, node: Node, error: Error | None, seconds: float) -> None:
        """Note how a task did that could have run elsewhere, and tell the user of nodes that are set aside."""
        state, group = self._state, task.group
        if group.needs.pin is not None or group.gang or (error and error.is_interruption):
            return
        if error and not state.streaks_of(task):
            state.streaks[kind_of(task)] = Streaks(state.nodes, has_retries=group.options.retries > 0)
        if streaks := state.streaks_of(task):
            for subject, text in streaks.on_ended(task, node, error, seconds, state.now):
                state.notice(subject.name, notice_start(task.job.id) + text)

    def _strike(self, name: str, failed_at: float) -> None:
        """Count against a node that a task which failed there has succeeded on another."""
        nodes = self._state.nodes
        node = nodes.get(name)
        if node and failed_at >= node.succeeded and not node.quarantine:
            node.strikes += 1
            if node.strikes >= QUARANTINE_STRIKES and any(o.state == HEALTHY for o in nodes.values() if o is not node):
                reason = f"{node.strikes} tasks in a row failed here and then succeeded elsewhere"
                self._assignments.quarantine(node, reason)

    def _spread(self, task: Task, error: Error) -> None:
        """Stop the rest of a failed task's gang, and of its fail-fast round."""
        self.gangs.on_failed(task, error)
        job, round = task.job, task.group.options.round
        if round > job.failed_round and not error.is_cancellation and (job.unsettled or job.open):
            self.stop_job(job, _because(task, "and the job fails fast"), round)

    def _conclude(self, task: Task, values: Sequence[Value], error: Error | None) -> None:
        """Settle or retry a task whose attempt has ended."""
        if error:
            error = error._replace(task=error.task or task.id, node=error.node or task.node)
        if task.group.gang is not None:
            self.gangs.on_attempt_ended(task, values, error)
        elif error and self._may_retry(task, error):
            self._state.remember(task, error.event, task.node, error)
            self.requeue(task)
        else:
            self.settle(task, values, error, task.node)

    def _may_retry(self, task: Task, error: Error) -> bool:
        """Say whether anything is left of the budget that another attempt would come from."""
        options, budget = task.group.options, error.event
        if task.stop_error or options.at_most_once or error.is_final:
            return False
        if error.has_killed_runner and self._takes_resident(task):
            return False  # The value died with the runner, and this is the cause worth reporting.
        if budget == MOVED or task.grows_after(error):
            return True
        allowed = options.retries + len(task.growths()) if budget == ERRED else CRASH_ATTEMPTS - 1
        return sum(event.what == budget for event in task.history) < allowed

    def _takes_resident(self, task: Task) -> bool:
        producers = (self._state.tasks[task_of(handle)] for handle in task.inputs)
        return any(p.values and p.values[0].form == RESIDENT and not p.group.keeps_inputs for p in producers)

    def requeue(self, task: Task) -> None:
        """Have a task that is on no worker wait for another attempt, unless it has been told to stop."""
        if task.stop_error:
            self.settle(task, (), task.stop_error)
            return
        task.requeue()
        if task.group.records_start:
            self._state.save(task)
        self._state.agenda.append(task)


def _lost(task: Task, why: str) -> Error:
    doubt = "; it may have run, and is at-most-once" if task.group.options.at_most_once else ""
    return Error("lost", "WorkerLost", f"lost with {task.node}: {why}{doubt}", "node")


def _because(failed: Task, how: str) -> Error:
    root = failed.error.task if failed.error else failed.id
    return Error("cancelled", "Cancelled", f"task {task_text(failed.id)} failed, {how}", task=root, derived=True)

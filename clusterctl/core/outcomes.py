"""This module decides what the end of an attempt means for its task: an outcome, or another attempt."""

import json
import math
from collections.abc import Container, Sequence

from clusterctl.base.limits import CRASH_ATTEMPTS, QUARANTINE_STRIKES, TROUBLE_SECONDS
from clusterctl.core.assignments import Assignments
from clusterctl.core.model import STARTED, STOPPED, UNPLACED, UNSTARTED, Job, Node, Task, new_tuple
from clusterctl.core.rows import EARLY_END, HEALTHY
from clusterctl.core.state import State
from clusterctl.core.streaks import Streaks, kind_of, notice_start
from clusterctl.core.streams import Streams
from clusterctl.core.values import ValueTable
from clusterctl.protocol.answers import is_host_trouble
from clusterctl.protocol.client import Settled
from clusterctl.protocol.ids import collective_prefix, task_of, task_text
from clusterctl.protocol.node import Abort, Done, Free, Returned
from clusterctl.protocol.stored import (
    ALLOCATION_ENDED,
    CANCELLED,
    CRASHED,
    ERRED,
    JSON,
    KEPT,
    MOVED,
    RESIDENT,
    STRANDED,
    WAITING,
    Error,
    Value,
)

# When a rank fails the others get this long to end by themselves, which spares their runners and their own errors.
GANG_GRACE_SECONDS = 1.0


class Outcomes:
    """Outcomes settle tasks, retry them within their budgets, and spread a failure to the tasks bound up with it."""

    def __init__(self, state: State, values: ValueTable, assignments: Assignments, streams: Streams) -> None:
        self._state = state
        self._values = values
        self._assignments = assignments
        self._streams = streams
        self._cut_off: dict[Task, Error] = {}  # These ranks can get no more messages from the rank before.

    def on_done(self, report: Done, sender: str) -> None:
        run, id, seconds, values, error, _, _, _, _, _ = report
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
        if error and is_host_trouble(error) and self._move_away(task, self._state.nodes[sender], error):
            return
        group = task.group
        if task.state in UNSTARTED:
            task.start(self._state.now)
        worker = self._assignments.vacate(task)
        node = worker.node
        task.end_attempt(worker, report)
        group.duration.measure(seconds)
        for handle in self._values.used_by(task, worker.index).values() if task.inputs else ():
            self._values.on_read(handle)
        if error is None and len(values) != len(task.holders):
            error = Error("invalid", "OutputMismatch", "the node reported the wrong number of outputs", "node")
        if error is None:
            node.succeeded, node.strikes = self._state.now, 0
            for event in task.history:
                if event.what in (ERRED, CRASHED) and event.node != node.name and event not in task.growths():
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
            self._again(task)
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
                self._again(task)
        self.on_messages_stated(node, ())

    def on_messages_stated(self, node: Node, keys: Container[str]) -> None:
        """Keep ranks from waiting for ever for those that have returned on a node, if their messages there are gone."""
        for group in self._state.groups.values():
            if group.gang and group.ranks_out and collective_prefix(group.spec.id) not in keys:
                for index, rank in enumerate(group.gang):
                    before = group.gang[index - 1]
                    if rank.worker and not rank.stop_error and not before.worker and before.node == node.name:
                        message = f"cannot take a rank's data: {node.name} no longer has it"
                        self._cut_off[rank] = Error("unavailable", "PeerFailed", message, "node")
                        self.remind(rank)

    def remind(self, task: Task) -> None:
        """Tell a task's node if the task is to stop, or if its collectives are to fail while it goes on."""
        assert task.worker is not None
        if task.stop_error:
            self._state.outbox.append((task.worker.node.name, Abort(task.run, task.stop_error)))
        elif task in self._cut_off:
            self._state.outbox.append((task.worker.node.name, Abort(task.run, self._cut_off[task], grace=math.inf)))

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
        if error and error[:2] == EARLY_END[:2] and not error.derived:
            data = json.dumps(dict(task.metrics)).encode()
            values, error = [Value(JSON, "dict", len(data), data)] * len(task.holders), None
        if error:
            error = error._replace(task=error.task or task.id)
            task.job.first_failure = task.job.first_failure or error.task
            if error.kind != "cancelled" and not error.derived:
                state.failures.append((state.now, error._replace(traceback="", pickled=b"")))
        task.settle(values, error, state.now)
        state.changes.tasks[task.id] = task
        state.settled += 1
        self._values.on_settled(task, place)
        holders = task.holders
        for holder in holders[0] if len(holders) == 1 else sorted(set().union(*holders)):
            if holder != KEPT:
                state.outbox.append((holder, new_tuple(Settled, (task.id, task.state, values, error, task.seconds))))
        if task.group.options.stream is not None:
            if error and error.kind != "cancelled":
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
        if bound or all(needs.shortfall(other) or other.succeeded < troubled.get(other.name, 0) for other in others):
            return False
        self.take_back(task)
        return True

    def _count_in_streak(self, task: Task, node: Node, error: Error | None, seconds: float) -> None:
        """Note how a task did that could have run elsewhere, and tell the user of nodes that are set aside."""
        state, group = self._state, task.group
        if group.needs.pin is not None or group.gang or (error and error.kind in ("cancelled", "lost", "timeout")):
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
        gang, round = task.group.gang or (), task.group.options.round
        if gang and not task.group.abandoned:
            task.group.abandoned = error if error.derived else _peer_failed(task, gang.index(task), error)
            for rank in gang:
                if rank.state == WAITING:
                    self.stop(rank, task.group.abandoned)
        job = task.job
        if round > job.failed_round and error.kind != "cancelled" and (job.unsettled or job.open):
            self.stop_job(job, _because(task, "and the job fails fast"), round)

    def _conclude(self, task: Task, values: Sequence[Value], error: Error | None) -> None:
        """Settle or retry a task whose attempt has ended."""
        if error:
            error = error._replace(task=error.task or task.id, node=error.node or task.node)
        if task.group.gang is not None:
            self._conclude_rank(task, task.group.gang, values, error)
        elif error and (budget := self._budget(task, error)):
            self._state.remember(task, budget, task.node, error)
            self._again(task)
        else:
            self.settle(task, values, error, task.node)

    def _budget(self, task: Task, error: Error) -> str | None:
        """Name the budget that another attempt would come from, if the task has any of it left."""
        options = task.group.options
        if task.stop_error or options.at_most_once or error.kind in ("invalid", "cancelled"):
            return None
        if error.type == ALLOCATION_ENDED and error.source == "node":
            return MOVED
        budget = {("crashed", "runner"): CRASHED, ("lost", "node"): STRANDED}.get((error.kind, error.source), ERRED)
        if error.kind in ("crashed", "timeout", "memory") and self._takes_resident(task):
            return None  # The value died with it, and this is the cause worth reporting.
        if task.grows_after(error):
            return ERRED
        allowed = options.retries + len(task.growths()) if budget == ERRED else CRASH_ATTEMPTS - 1
        return budget if sum(event.what == budget for event in task.history) < allowed else None

    def _takes_resident(self, task: Task) -> bool:
        producers = (self._state.tasks[task_of(handle)] for handle in task.inputs)
        return any(p.values and p.values[0].form == RESIDENT and not p.group.lasting for p in producers)

    def _again(self, task: Task) -> None:
        if task.stop_error:
            self.settle(task, (), task.stop_error)
            return
        task.requeue()
        if task.group.once:
            self._state.save(task)
        self._state.agenda.append(task)

    def _conclude_rank(self, task: Task, gang: list[Task], values: Sequence[Value], error: Error | None) -> None:
        """Park a rank's outcome until all have one, since a gang is retried whole or not at all."""
        task.park(values, error)
        self._cut_off.pop(task, None)
        self._state.save(task)
        self._values.on_made(task, task.node)
        if error and not (task.stop_error and task.stop_error.type == "PeerFailed"):
            cause = _peer_failed(task, gang.index(task), error)
            for rank in gang:
                if rank.worker:
                    self.stop(rank, cause, GANG_GRACE_SECONDS)
        task.group.ranks_out -= 1
        if not task.group.ranks_out:
            self._conclude_gang(gang)

    def _conclude_gang(self, gang: list[Task]) -> None:
        """Settle or retry a gang whose ranks have all ended."""
        free = Free([collective_prefix(gang[0].group.spec.id)])
        self._state.outbox += [(name, free) for name in dict.fromkeys(rank.node for rank in gang)]
        causes = [rank.error for rank in gang if rank.error and not rank.error.derived]
        retried, moves = (sum(event.what == what for event in gang[0].history) for what in (ERRED, MOVED))
        started = any(rank.attempts > retried + moves for rank in gang)
        stopped = any(rank.stop_error and rank.stop_error.type != "PeerFailed" for rank in gang)
        retry = causes and not stopped and all(cause.kind not in ("invalid", "cancelled") for cause in causes)
        # The other ranks may well fail by themselves when one is stopped.
        moved = next((cause for cause in causes if (cause.type, cause.source) == (ALLOCATION_ENDED, "node")), None)
        if retry and (moved or not started or retried < gang[0].group.options.retries):
            for rank in gang:
                self._values.discard(rank)
                if started:
                    error = moved or rank.error or causes[0]._replace(derived=True)
                    self._state.remember(rank, MOVED if moved else ERRED, rank.node, error)
                rank.unpark(retried + moves + 1 if started else rank.attempts)
                self._again(rank)
        else:
            for rank in gang:
                self.settle(rank, rank.values, rank.error)


def _lost(task: Task, why: str) -> Error:
    doubt = "; it may have run, and is at-most-once" if task.group.options.at_most_once else ""
    return Error("lost", "WorkerLost", f"lost with {task.node}: {why}{doubt}", "node")


def _because(failed: Task, how: str) -> Error:
    root = failed.error.task if failed.error else failed.id
    return Error("cancelled", "Cancelled", f"task {task_text(failed.id)} failed, {how}", task=root, derived=True)


def _peer_failed(failed: Task, rank: int, error: Error) -> Error:
    where = f" on {failed.node}" if failed.node else ""
    message = f"rank {rank} (task {task_text(failed.id)}{where}) failed: {error.type}: {error.message}"
    return Error("cancelled", "PeerFailed", message, task=failed.id, node=failed.node, derived=True)

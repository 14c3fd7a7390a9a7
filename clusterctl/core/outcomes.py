"""What the end of an attempt means for its task: an outcome, or another attempt."""

from collections.abc import Callable, Sequence

from clusterctl.base.limits import CRASH_ATTEMPTS
from clusterctl.core.assignments import Assignments
from clusterctl.core.model import UNSETTLED, Job, Node, State, Task, made
from clusterctl.core.streams import Streams
from clusterctl.core.values import ValueTable
from clusterctl.protocol.client import Settled
from clusterctl.protocol.ids import parcel_prefix, task_of, task_text
from clusterctl.protocol.model import (
    CANCELLED,
    CRASHED,
    DONE,
    ERRED,
    FAILED,
    KEPT,
    RESIDENT,
    RUNNING,
    STRANDED,
    WAITING,
    Error,
    Value,
)
from clusterctl.protocol.node import Abort, Done, Free, Returned

# When a rank fails the others get this long to end by themselves, which spares their runners and their own errors.
GANG_GRACE_SECONDS = 1.0


class Outcomes:
    def __init__(
        self,
        state: State,
        handles: ValueTable,
        crew: Assignments,
        streams: Streams,
        strike: Callable[[str, float], None],
    ) -> None:
        self._state = state
        self._handles = handles
        self._crew = crew
        self._streams = streams
        self._strike = strike

    def on_done(self, node: Node, report: Done) -> None:
        run, id, seconds, values, error, _ = report
        task = self.holder(node, id, run)
        if task is None:  # A repeat, or a superseded attempt.
            for value in values:
                if value.key:
                    self._handles.on_stored(node.name, value.key)
            return
        recipe = task.recipe
        if task.state != RUNNING:
            self._crew.start(task)
        worker = self._crew.vacate(task)
        task.seconds = seconds
        recipe.pace.measure(seconds)
        for handle in self._handles.used_by(task, worker.index).values() if task.inputs else ():
            self._handles.on_read(handle)
        if error is None and len(values) != len(task.holders):
            error = Error("invalid", "OutputMismatch", "the node reported the wrong number of outputs", "node")
        task.home = worker.index if recipe.options.resident else None
        if error is None:
            node.succeeded, node.strikes = self._state.now, 0
            for event in task.history:
                if event.what in (ERRED, CRASHED) and event.node != node.name:
                    self._strike(event.node, event.at)
        if error is None and recipe.gang is None:
            self.settle(task, values, None, node.name)
        else:
            self._conclude(task, () if error else values, error)

    def on_returned(self, node: Node, report: Returned) -> None:
        if task := self.holder(node, report.task, report.run):
            task.recipe.pace.seconds = None
            self.take_back(task)

    def holder(self, node: Node, id: int, run: int) -> Task | None:
        """The task, if that run on that node is its current one."""
        task = self._state.tasks.get(id)
        return task if task and task.run == run and task.worker and task.worker.node is node else None

    def take_back(self, task: Task) -> None:
        """A run that is known not to have started costs nothing."""
        self._crew.vacate(task, advance=task.state == RUNNING)
        if task.state == RUNNING:
            task.attempts -= 1
        task.run = 0
        if task.recipe.gang is None:
            self._again(task)
        else:
            self._conclude(task, (), task.stopping or _lost(task, "its inputs or its order did not reach the node"))

    def on_stranded(self, node: Node, why: str) -> None:
        """The node is gone. Only what was running there is charged for it."""
        tasks = node.tasks()
        for task in tasks:
            self._crew.vacate(task, advance=False)
            task.solo = True  # If one of them killed the node, the next time will show which.
        for task in tasks:
            if task.state == RUNNING:
                self._conclude(task, (), task.stopping or _lost(task, why))
            elif task.state == WAITING:
                self._again(task)

    def stop(self, task: Task, error: Error, grace: float = 0.0) -> None:
        """Give a task this outcome, as soon as it is certain not to be running."""
        if task.state not in UNSETTLED or task.stopping:
            return
        if task.worker is None and task.state == WAITING:
            self.settle(task, (), error)
            return
        task.stopping = error
        self._state.save(task)
        if task.worker:
            self._state.outbox.append((task.worker.node.name, Abort(task.run, error, grace)))

    def stop_job(self, job: Job, error: Error, round: int = 0) -> None:
        """Stop a job's tasks, or only those of one fail-fast round."""
        if job.holder == KEPT:
            job.counts[WAITING], job.counts[CANCELLED] = (
                job.counts[WAITING] - job.unfed,
                job.counts[CANCELLED] + job.unfed,
            )
        job.error, job.failed_round = error, round
        self._state.changes.jobs[job.id] = job
        tasks = [task for task in self._state.tasks.values() if task.job is job]
        for task in reversed(tasks):  # Those sent ahead go first, so that they do not start when the running one ends.
            if round in (0, task.recipe.options.round):
                self.stop(task, error)

    def settle(self, task: Task, values: Sequence[Value], error: Error | None, place: str = "") -> None:
        state = self._state
        if error:
            error = task.error = error._replace(task=error.task or task.id)
        task.values, task.finished, task.lane = values, state.now, None
        state.move(task, DONE if error is None else CANCELLED if error.kind == "cancelled" else FAILED)
        state.changes.tasks[task.id] = task
        state.settled += 1
        self._handles.on_settled(task, place)
        holders = task.holders
        for holder in holders[0] if len(holders) == 1 else sorted(set().union(*holders)):
            if holder != KEPT:
                state.outbox.append((holder, made(Settled, (task.id, task.state, values, error))))
        if task.recipe.options.stream is not None:
            for behind in reversed(self._streams.on_settled(task)):
                self.stop(behind, _because(task, "ahead of it in its stream"))
        if error:
            self._spread(task, error)

    def _spread(self, task: Task, error: Error) -> None:
        gang, round = task.recipe.gang or (), task.recipe.options.round
        if gang and not task.recipe.abandoned:
            task.recipe.abandoned = error if error.derived else _peer_failed(task, gang.index(task), error)
            for rank in gang:
                if rank.state == WAITING:
                    self.stop(rank, task.recipe.abandoned)
        job = task.job
        if round > job.failed_round and error.kind != "cancelled" and (job.unsettled or job.open):
            self.stop_job(job, _because(task, "and the job fails fast"), round)

    def _conclude(self, task: Task, values: Sequence[Value], error: Error | None) -> None:
        if error:
            error = error._replace(task=error.task or task.id, node=error.node or task.node)
        if task.recipe.gang is not None:
            self._conclude_rank(task, task.recipe.gang, values, error)
        elif error and (budget := self._budget(task, error)):
            self._state.remember(task, budget, task.node, error)
            self._again(task)
        else:
            self.settle(task, values, error, task.node)

    def _budget(self, task: Task, error: Error) -> str | None:
        """Which budget another attempt would come from, if it has any left."""
        options = task.recipe.options
        if task.stopping or options.at_most_once or error.kind in ("invalid", "cancelled"):
            return None
        budget = {("crashed", "runner"): CRASHED, ("lost", "node"): STRANDED}.get((error.kind, error.source), ERRED)
        if error.kind in ("crashed", "timeout", "memory") and self._takes_resident(task):
            return None  # The value died with it, and this is the cause worth reporting.
        allowed = options.retries if budget == ERRED else CRASH_ATTEMPTS - 1
        return budget if sum(event.what == budget for event in task.history) < allowed else None

    def _takes_resident(self, task: Task) -> bool:
        producers = (self._state.tasks[task_of(handle)] for handle in task.inputs)
        return any(p.values and p.values[0].form == RESIDENT and not p.recipe.lasting for p in producers)

    def _again(self, task: Task) -> None:
        task.home = None
        if task.stopping:
            self.settle(task, (), task.stopping)
            return
        if task.state == RUNNING:
            self._state.move(task, WAITING)
        if task.recipe.once:
            self._state.save(task)
        self._state.agenda.append(task)

    def _conclude_rank(self, task: Task, gang: list[Task], values: Sequence[Value], error: Error | None) -> None:
        """A rank's outcome is parked until all have one, since the gang is retried whole or not at all."""
        task.values, task.error, task.run = values, error, 0
        self._state.save(task)
        self._handles.on_made(task, task.node)
        if error and not (task.stopping and task.stopping.type == "PeerFailed"):
            cause = _peer_failed(task, gang.index(task), error)
            for rank in gang:
                if rank.worker:
                    self.stop(rank, cause, GANG_GRACE_SECONDS)
        task.recipe.ranks_out -= 1
        if not task.recipe.ranks_out:
            self._conclude_gang(gang)

    def _conclude_gang(self, gang: list[Task]) -> None:
        parcels = Free([parcel_prefix(gang[0].recipe.spec.id)])
        self._state.outbox += [(name, parcels) for name in dict.fromkeys(rank.node for rank in gang)]
        causes = [rank.error for rank in gang if rank.error and not rank.error.derived]
        retried = sum(event.what == ERRED for event in gang[0].history)
        started = any(rank.attempts > retried for rank in gang)
        stopped = any(rank.stopping and rank.stopping.type != "PeerFailed" for rank in gang)
        retry = causes and not stopped and all(cause.kind not in ("invalid", "cancelled") for cause in causes)
        if retry and (not started or retried < gang[0].recipe.options.retries):
            for rank in gang:
                self._handles.discard(rank)
                if started:
                    rank.attempts = retried + 1
                    self._state.remember(rank, ERRED, rank.node, rank.error or causes[0]._replace(derived=True))
                rank.error = rank.stopping = rank.blockers = None
                self._again(rank)
        else:
            for rank in gang:
                self.settle(rank, rank.values, rank.error)


def _lost(task: Task, why: str) -> Error:
    doubt = "; it may have run, and is at-most-once" if task.recipe.options.at_most_once else ""
    return Error("lost", "WorkerLost", f"lost with {task.node}: {why}{doubt}", "node")


def _because(failed: Task, how: str) -> Error:
    root = failed.error.task if failed.error else failed.id
    return Error("cancelled", "Cancelled", f"task {task_text(failed.id)} failed, {how}", task=root, derived=True)


def _peer_failed(failed: Task, rank: int, error: Error) -> Error:
    where = f" on {failed.node}" if failed.node else ""
    message = f"rank {rank} (task {task_text(failed.id)}{where}) failed: {error.type}: {error.message}"
    return Error("cancelled", "PeerFailed", message, task=failed.id, node=failed.node, derived=True)

"""This module grants leases, and takes in the calls that were made or begun under them (`protocol/leases.py`)."""

from clusterctl.core.assignments import Assignments
from clusterctl.core.membership import Membership
from clusterctl.core.outcomes import Outcomes
from clusterctl.core.paging import Pager
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.rows import HEALTHY, IN_MEMORY, BatchRow, Detail, Progress
from clusterctl.core.state import State
from clusterctl.core.values import ValueTable
from clusterctl.protocol.codec import Malformed
from clusterctl.protocol.ids import STEP, job_of, task_id
from clusterctl.protocol.leases import Granted, Lease, Made
from clusterctl.protocol.node import Assign, Attempt
from clusterctl.protocol.stored import CALL, DONE, HEAD, KEPT, Options, Steering


class LeaseClaims:
    """The core keeps no track of a lease. It knows only of claims, each until its task has been submitted."""

    def __init__(
        self,
        state: State,
        values: ValueTable,
        queues: ReadyQueues,
        assignments: Assignments,
        outcomes: Outcomes,
        members: Membership,
        pager: Pager,
    ) -> None:
        self._state = state
        self._values = values
        self._queues = queues
        self._assignments = assignments
        self._outcomes = outcomes
        self._members = members
        self._pager = pager

    def may_have(self, id: int) -> bool:
        """Say whether nothing that a lease would pass by applies to a job: steering, or a sick or far node."""
        state, job = self._state, self._state.active.get(id)
        if not (job and job.open and job.holder != KEPT and not job.opening.parent and job.steering == Steering()):
            return False
        return all(node.state == HEALTHY and node.can_lease for node in state.nodes.values())

    def grant(self, request: Lease) -> Granted:
        """Lease the idle workers, unless any task is waiting."""
        state, group = self._state, self._state.groups.get(request.spec)
        if not (group and self.may_have(group.job.id)) or state.agenda or self._queues.firsts():
            return Granted(0)
        if group.spec.kind != CALL or group.options != Options():
            return Granted(0)
        nodes = (node for node in state.nodes.values() if not group.needs.shortfall(node))
        workers = [worker for node in nodes for worker in node.idle if not worker.parents]
        for worker in workers:
            self._assignments.introduce(group, worker.node.name)
            runs = [Attempt(next(state.runs), 0, 1, b"")]
            assign = Assign(worker.index, group.spec.id, runs, len(state.workers), lease=request.address)
            state.outbox.append((worker.node.name, assign))
        return Granted(len(workers), len(state.workers))

    def on_made(self, made: Made, sender: int) -> None:
        state, job = self._state, self._state.active.get(sender)
        if job is None or not job.open or made.first < task_id(job.id, job.size + 1):  # It may be a repeat.
            return
        calls = [each.call for each in made.calls]
        is_whole = made.size > 0 and len(calls) in (0, made.size) and made.first == task_id(job.id, job.size + 1)
        if not is_whole or job.holder == KEPT or any(call.spec not in state.groups or call.inputs for call in calls):
            raise Malformed("calls out of sequence")
        job.counts[DONE] += made.size
        job.cpu_seconds += made.cpu_seconds
        job.fed = job.size
        job.save()
        state.settled += made.size
        if calls:
            self._load(made, BatchRow(made.first, state.order, state.now, calls))
        state.order += made.size

    def _load(self, made: Made, row: BatchRow) -> None:
        state, progress = self._state, {}
        for id, (_, value, node, seconds) in zip(
            range(made.first, made.first + made.size * STEP, STEP), made.calls, strict=True
        ):
            detail = Detail(read=True) if value.key else None
            progress[id] = Progress(id, DONE, IN_MEMORY, node, 1, seconds, state.now, (value,), detail)
        state.changes.batches[row.first] = row
        self._pager.load(row, progress, range(made.size))
        for id, saved in progress.items():
            state.save(state.tasks[id])
            if saved.detail:
                self._values.on_stored(HEAD, saved.values[0].key)

    def review(self) -> None:
        """Make an attempt of each claim whose task has come, and give up those whose job or node has gone."""
        state = self._state
        for id, claim in list(state.claims.items()):
            node, job = claim.worker.node, state.active.get(job_of(id))
            is_there = node.name in state.nodes and claim.connection == (node.incarnation, node.connection)
            is_there = is_there and not node.is_dead
            is_awaited = job and job.open and id >= task_id(job.id, job.size + 1)
            if not (is_there and is_awaited):
                self._assignments.release(state.claims.pop(id))
            if is_there and not is_awaited:
                self._members.reconcile(node, claim.held)
                if claim.done:
                    self._outcomes.on_done(claim.done, node.name)

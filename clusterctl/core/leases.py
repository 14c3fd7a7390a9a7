"""Leases: a client sends quick calls straight to runners, past the head's scheduler and its record.

The way through the head and a node takes far longer than such a call. A second scheduler for them would need its own
logs, errors, crashes, `why` and `cancel`. So a lease reserves nothing: the worker counts as idle, and its node ends the
lease as soon as the head sends it a task. Only calls that succeed quickly and quietly stay between the client and the
runner. The node *claims* any other, which is then an ordinary attempt from where it stands. The head hears of a job's
calls in order, a moment later: of those that were `Made`, and of the rest by `Submit`.

A lease may also be of the one runner in which a resident value lives, for calls on that. Such a call changes the value,
so it must neither overtake an earlier one nor run twice. The lease is granted only while no task waits for the value,
and the runner keeps its last answers, in case the client has lost them and sends those calls by the head.

This module grants leases, and takes in the calls that were made or claimed. The other parts:

- `protocol/leases.py` has the messages, and the token by which a node and a runner agree on a claim.
- `executor/leases.py` asks for leases and sends the calls, for `executor/job.py`. `executor/ledger.py` puts them back
  in order for the head. The client must be on the head's machine.
- `head/leases.py` lets one client at a time hold leases, and recalls them before the head acts on calls. With
  `node/leases.py` and `transport/relay.py`, it relays for runners on hosts.
- `runner/leases.py` serves the calls, `node/slot.py` claims one, and `core/membership.py` notes that claim.
"""

from clusterctl.core.assignments import Assignments
from clusterctl.core.membership import Membership
from clusterctl.core.outcomes import Outcomes
from clusterctl.core.paging import Pager
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.room import shortfall
from clusterctl.core.rows import DEAD, HEALTHY, IN_MEMORY, BatchRow, Detail, Progress
from clusterctl.core.state import State
from clusterctl.core.values import ValueTable
from clusterctl.protocol.codec import Malformed
from clusterctl.protocol.ids import STEP, job_of, task_of
from clusterctl.protocol.leases import Granted, Lease, Made
from clusterctl.protocol.node import Assign, Attempt, Input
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
        nodes = (node for node in state.nodes.values() if not shortfall(group.needs, node))
        workers = [worker for node in nodes for worker in node.idle if not worker.parents]
        inputs: list[Input] = []
        if handle := request.resident:
            producer = state.tasks.get(task_of(handle))
            if not (producer and producer.state == DONE) or handle in self._values.readers:
                return Granted(0)
            inputs = [Input(handle, self._values.value(handle))]
            is_there = self._values.places(inputs[0].value)
            workers = [worker for worker in workers if is_there and worker.index == producer.home]
        for worker in workers:
            self._assignments.introduce(group, worker.node.name)
            runs = [Attempt(next(state.runs), 0, 1, b"", inputs)]
            assign = Assign(worker.index, group.spec.id, runs, len(state.workers), lease=request.address)
            state.outbox.append((worker.node.name, assign))
        return Granted(len(workers), 1 if inputs else len(state.workers))

    def on_made(self, made: Made, sender: int) -> None:
        state, job = self._state, self._state.active.get(sender)
        if job is None or not job.open or made.first < job.next_task:  # It may be a repeat.
            return
        calls = [each.call for each in made.calls]
        is_whole = made.size > 0 and len(calls) in (0, made.size) and made.first == job.next_task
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
        for n, each in enumerate(made.calls):
            id, detail = made.first + n * STEP, Detail(read=True) if each.value.key else None
            progress[id] = Progress(id, DONE, IN_MEMORY, each.node, 1, each.seconds, state.now, (each.value,), detail)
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
            is_same_connection = claim.connection == (node.incarnation, node.connection)
            is_there = node.name in state.nodes and is_same_connection and node.liveness != DEAD
            is_awaited = job and job.open and id >= job.next_task
            if not (is_there and is_awaited):
                self._assignments.release(state.claims.pop(id))
            if is_there and not is_awaited:
                self._members.reconcile(node, claim.held)
                if claim.done:
                    self._outcomes.on_done(claim.done, node.name)

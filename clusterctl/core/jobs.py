"""What clients ask for their jobs and handles, from the first call to the removal.

There are two kinds of job. They differ in who holds the values, and so in when they start:

|                          | Kept job (`holder == KEPT`)              | Python client's job                     |
| Starts                   | Once it is sealed, and flushed to disk   | With each call                          |
| In the head's memory     | A few thousand tasks (`paging.py`)       | Each task that has a handle             |
| Its values last          | Until `rm`                               | As long as their handles, unless kept   |
| Sealing it               | Starts it                                | Ends it, and frees what the client held |
| If its client goes first | It is dropped, and nothing has run       | As for sealing                          |
| Equal `pure` calls       | Are recorded as aliases of the first     | Get the same handle                     |

The command line's jobs are kept, except that of `--follow` or `--pipe` (`batch/streaming.py`) and that of a `submit` in
a task (`batch/nesting.py`). Starting a kept job with its first batch would leave half a sweep running if its command
were interrupted.

A client repeats whatever the head has not confirmed, so every request here is harmless the second time.
"""

from collections.abc import Iterable, Sequence

from clusterctl.core.model import Job, Task
from clusterctl.core.outcomes import Outcomes
from clusterctl.core.paging import Pager
from clusterctl.core.rows import CANCELLATION, EARLY_END, BatchRow, Storage
from clusterctl.core.state import State
from clusterctl.core.task_states import UNPLACED, UNSETTLED, UNSTARTED
from clusterctl.core.values import ValueTable
from clusterctl.protocol.answers import invalid, unavailable
from clusterctl.protocol.client import Hold, Release, Remove, Settled, Submit
from clusterctl.protocol.codec import Malformed
from clusterctl.protocol.ids import STEP, handle_text, job_of, number_of, task_id, task_of
from clusterctl.protocol.leases import Claimed
from clusterctl.protocol.stored import KEPT, WAITING, Error, Spec

_ABANDONED = Error("cancelled", "Cancelled", "its client has ended", "client")


class JobTable:
    """The job table takes in calls, and seals, cancels and removes jobs. It ignores a job that has left the record."""

    def __init__(self, state: State, storage: Storage, pager: Pager, values: ValueTable, outcomes: Outcomes) -> None:
        self._state = state
        self._storage = storage
        self._pager = pager
        self._values = values
        self._outcomes = outcomes

    # A job is given specs and calls for as long as it is open, and an open job is always in memory.

    def on_spec(self, spec: Spec, sender: int) -> None:
        if job_of(spec.id) != sender:
            raise Malformed("a spec of another job")
        job = self._state.active.get(sender)
        if job and job.open:
            if parent := job.opening.parent:
                spec = spec._replace(ancestors=parent.ancestors)
            self._state.changes.specs[spec.id] = spec
            if job.holder != KEPT:
                group = self._pager.add_spec(spec)
                group.defined, group.is_checked = True, False

    def forget(self, spec: int) -> None:
        """Note that a client will submit no more calls of a spec."""
        if group := self._state.groups.get(spec):
            group.defined = False
            self._values.retire(group)

    def on_submit(self, submit: Submit, sender: int) -> None:
        state, job = self._state, self._state.active.get(sender)
        if job is None or not job.open:
            return
        first = job.next_task
        calls = submit.calls[max(0, first - submit.first) // STEP :]  # The others are repeats.
        if not calls:
            return
        held_back = job.holder == KEPT  # Such a job starts whole or not at all, so it is fed only once it is sealed.
        named = {call.spec for call in calls}
        if submit.first > first or not (held_back or state.groups.keys() >= named):
            raise Malformed("calls out of sequence")
        row = BatchRow(first, state.order, state.now, calls)
        state.changes.batches[first] = row
        state.order += len(calls)
        job.counts[WAITING] += len(calls)
        job.save()
        if held_back:
            job.named |= named
        else:
            for call in calls:
                if call.inputs:
                    self._pager.load_inputs(call.inputs, job)
            self._pager.load(row, {}, range(len(calls)))

    def seal(self, id: int, borrows: Sequence[int] = (), error: Error = _ABANDONED) -> None:
        """Take no more calls for a job, and let go of what its client held. Tasks that are kept go on, or start."""
        state, job = self._state, self._state.active.get(id)
        if job is None or not job.open:
            return
        if not job.removed and not all(self._has_spec(job, spec) for spec in job.named):
            self.abandon(id)
            raise invalid(f"a call of job {id} names a spec that was never sent, so nothing ran")
        job.open = False
        job.save()
        if job.holder == KEPT:  # To its user, it begins only now.
            job.opening = job.opening._replace(created=state.now, borrows=borrows, newest=self._storage.jobs_ever())
            state.changes.durable = True
            return
        state.catch_up()
        own = state.tasks_of(id)
        for task in list(state.tasks.values()) if job.may_hold_others else own:
            for handle, holders in zip(task.handles(), task.holders, strict=True):
                if job.id in holders:
                    self._values.release(handle, job.id)
        for task in reversed(own):
            if task.state in UNSETTLED and not any(map(self._values.wanted, task.gang_or_self)):
                self._outcomes.stop(task, error)
        for spec in [spec for spec in state.groups if job_of(spec) == job.id]:
            self.forget(spec)

    def borrow(self, id: int, lender: int) -> None:
        """Keep an earlier job's results for as long as this one is listed."""
        if (job := self._state.active.get(id)) and lender not in (id, *job.opening.borrows):
            job.opening = job.opening._replace(borrows=[*job.opening.borrows, lender])
            job.save()
            self._state.changes.durable = True

    def abandon(self, id: int) -> None:
        """End an open job whose client has gone. One that was held back never starts, and leaves no trace."""
        job = self._state.active.get(id)
        if job and job.open and job.holder == KEPT:
            job.counts[WAITING], job.removed = 0, True
            batches = self._state.changes.batches
            for first in [first for first in batches if job_of(first) == job.id]:
                del batches[first]
        self.seal(id)

    def note_saving(self, id: int, pending: bool) -> None:
        """Note that a job's results are to be written to files when it ends, or have been. Later jobs wait for that."""
        if pending:
            self._state.saving.add(id)
        else:
            self._state.saving.discard(id)
        self._state.jobs_to_review.add(id)

    def open_gates(self, changed: Iterable[int]) -> None:
        """Look at those of the jobs that wait for others, and at all that wait for one that has ended or failed."""
        state, ids = self._state, sorted(changed)
        for id in ids:
            job = state.jobs.get(id)
            if job and job.awaits:
                self._open_gate(job)
            if id not in state.jobs_awaiting:
                continue
            may_yet_succeed = job and (job.unsettled or job.open) and not job.row().unsuccessful
            if not may_yet_succeed:
                later = [each for each in state.jobs_awaiting.pop(id) if each.awaits]
                for each in later:
                    self._open_gate(each)
                ids += [each.id for each in later if not each.unsettled]  # A failure goes down a chain in one turn.

    def _open_gate(self, job: Job) -> None:
        """Start a job if its earlier jobs have succeeded, and cancel it if one has not."""
        state = self._state
        if job.open:
            return
        # A job that is no longer recorded was over, and would have cancelled this one if it had failed.
        rows = [
            row for id in job.awaits if (row := state.jobs[id].row() if id in state.jobs else self._storage.job(id))
        ]
        job.awaits = [row.id for row in rows if row.unsettled or row.open or row.id in state.saving]
        if job.unsettled and (failed := next((row for row in rows if row.unsuccessful), None)):
            cause = failed.first_failure or task_id(failed.id, 1)
            message = f"job {failed.id}, which it comes after, did not succeed"
            self._outcomes.stop_job(job, Error("cancelled", "Cancelled", message, task=cause, derived=True))
        if not job.awaits or not job.unsettled:
            state.agenda += job.held_tasks
            job.awaits, job.held_tasks = [], []
        for id in job.awaits:
            state.jobs_awaiting.setdefault(id, {})[job] = None

    def _has_spec(self, job: Job, id: int) -> bool:
        return job_of(id) == job.id and bool(self._state.changes.specs.get(id) or self._storage.spec(id))

    # Cancelling and removing.

    def stop(self, id: int, error: Error) -> None:
        """Stop all of a job's tasks. A job that is held back has none yet, so it is abandoned."""
        job = self._state.active.get(id)
        if job and job.open and job.holder == KEPT:
            self.abandon(id)
        elif job and job.unsettled:
            self._outcomes.stop_job(job, error)

    def cancel(self, id: int, running: bool, as_success: bool = False) -> None:
        """Cancel a task. Without `running`, one that was sent ahead is left to start or to come back."""
        task = self._pager.task(id)
        if task is None or (not running and task.state in UNSTARTED and task.may_have_started()):
            return
        if running or task.state in UNPLACED:
            self._outcomes.stop(task, EARLY_END if as_success else CANCELLATION)
        task.keep_solo()

    def on_remove(self, remove: Remove) -> None:
        for handle in remove.handles:
            if self._producer(handle).state in UNSETTLED:
                raise invalid(f"handle {handle_text(handle)} is still pending\nWait for its task, or cancel that.")
        for handle in remove.handles:
            self._values.release(handle, KEPT)
        if not remove.handles and (job := self._pager.job(remove.job)):
            if job.unsettled or job.open:
                raise invalid(f"job {job.id} has not finished\nStop it first with `clusterctl cancel {job.id}`.")
            job.removed = True
            job.save()
            self.release_removed([job])

    def release_removed(self, jobs: Iterable[Job | None]) -> None:
        """Free the kept values of those of the jobs that are removed, and whose results no other job shares."""
        for job in jobs:
            if job and job.removed and job.loaded and not self._storage.is_borrowed(job.id):
                for task in self._state.tasks_of(job.id):
                    for handle in task.handles():
                        self._values.release(handle, KEPT)

    def unload(self, id: int, purged: bool) -> None:
        """Let a job that is over leave memory. With it may go the last use of a removed job's results."""
        job = self._state.jobs.pop(id)
        if purged:
            self.release_removed(map(self._pager.job, job.opening.borrows))

    # Handles.

    def report(self, job: int, tasks: Sequence[int]) -> None:
        """Send a client the outcomes that it waits for, if they are there already."""
        for id in tasks:
            if id in self._state.claims:
                self._state.outbox.append((job, Claimed(id)))
            elif (task := self._state.tasks.get(id)) and task.state not in UNSETTLED and not task.freed:
                self._state.outbox.append((job, Settled(id, task.state, task.values, task.error, task.seconds)))

    def on_hold(self, hold: Hold) -> None:
        job = self._state.active.get(hold.job)
        if hold.job != KEPT and not (job and job.open):  # Nothing would ever let go of the handle.
            raise unavailable(f"job {hold.job} has ended, so it cannot hold a handle")
        task = self._producer(hold.handle)
        if not task.holders[hold.handle % STEP] and hold.handle not in self._values.readers:
            raise invalid(f"handle {handle_text(hold.handle)} was freed", "HandleNotFound")
        self._values.hold(hold.handle, hold.job)
        if job:
            job.may_hold_others = True
            self.report(hold.job, [task.id])

    def on_release(self, release: Release, sender: int) -> None:
        for handle in release.handles:
            self._values.release(handle, sender)

    def demand(self, handle: int) -> None:
        """Note that a client waits for a value, so that a lost one is computed again."""
        self._producer(handle)
        self._values.demand(handle)

    def _producer(self, handle: int) -> Task:
        """Give the task behind a handle, or raise an error that says which kind of miss it is."""
        task, job = self._pager.task(task_of(handle)), self._pager.job(job_of(handle))
        if task and not task.freed and handle in task.handles():
            return task
        if task:
            existed = handle in task.handles()
        elif job:
            existed = 1 <= number_of(handle) <= job.size
        else:
            existed = 0 < job_of(handle) <= self._storage.jobs_ever()
        fate = "was freed" if existed else "never existed in this cluster"
        raise invalid(f"handle {handle_text(handle)} {fate}", "HandleNotFound")

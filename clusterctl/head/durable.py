"""The core and its journal together: what is recorded each turn, and which tasks are in memory.

A kept job is whole in the journal before it starts. Its tasks are fed to the core a batch at a time, and leave
memory once settled, so a job's size costs the head nothing.
"""

from collections.abc import Iterable, Sequence

from clusterctl.base.limits import BATCH_CALLS
from clusterctl.core.model import Job, Outgoing, State, Task
from clusterctl.core.rows import IN_MEMORY, ON_DISK, BatchRow, JobRow
from clusterctl.core.scheduler import Scheduler
from clusterctl.protocol.client import OpenJob, Submit
from clusterctl.protocol.ids import STEP, job_of, number_of, task_id, task_of
from clusterctl.protocol.model import ALIAS, KEPT, Settings
from clusterctl.protocol.node import Printed
from clusterctl.record.journal import Journal
from clusterctl.transport.coroutines import Coroutine

# A job has this many unsettled tasks in memory, beyond two for each worker.
FED_AHEAD = 4 * BATCH_CALLS


class DurableScheduler:
    def __init__(self, journal: Journal, settings: Settings, now: float) -> None:
        self.journal = journal
        self.state = State(settings, *journal.begin_epoch(), now)
        self.core = Scheduler(self.state)
        self.printed: list[Printed] = []
        self._turns = 0
        self._resume()

    # The turn.

    def commit(self) -> list[Outgoing]:
        """Record the turn, and give its messages. If the journal raises, nothing is lost by trying again."""
        state = self.state
        self._turns += 1
        if state.changes or self.printed or state.fresh_notices:
            self.journal.write(state, self.printed)
            self.printed, state.fresh_notices = [], []
        return self.core.on_recorded()

    def recorded(self) -> Coroutine[None]:
        """Wait until the journal has been given all that has happened so far, whether or not it could take it."""
        turn = self._turns
        while self.state.changes and self._turns == turn:
            yield

    def feed(self) -> None:
        state = self.state
        for job in state.active.values():
            if job.unfed and job.unsettled - job.unfed < FED_AHEAD + 2 * len(state.workers):
                self._feed(job)

    def tidy(self) -> None:
        """After a commit: let go of the jobs that are over."""
        state = self.state
        for job in [job for job in state.jobs.values() if job.id not in state.active]:
            if job.loaded or job.id in state.changes.jobs:
                continue
            if job.removed and not self._borrowed(job):
                self.journal.purge(job.id)
                self._release(lender for id in job.opening.borrows if (lender := self.job(id)) and lender.removed)
            else:
                self.journal.shelve(job.id, freed=job.holder != KEPT)
            del state.jobs[job.id]

    # Jobs.

    def job(self, id: int) -> Job | None:
        if id not in self.state.jobs and (row := self.journal.job(id)):
            self.core.add_job(row)
        return self.state.jobs.get(id)

    def open(self, request: OpenJob) -> Job:
        """Record a new job, or give the one that an earlier copy of this question opened."""
        row = self.journal.with_token(request.token)
        if row is None:
            id, owner = self.journal.jobs_ever() + 1, () if request.kept else tuple(request.owner)
            row = JobRow(id, request.name, request.what, request.token, self.state.now, owner, open=True)
            self.journal.open_job(row, request.request)
        return self.state.jobs.get(row.id) or self.core.add_job(row)

    def remove(self, job: Job) -> None:
        job.removed = True
        self.state.changes.jobs[job.id] = job
        self._release([job])

    def _borrowed(self, job: Job) -> bool:
        return any(job.id in row.borrows for row in self.journal.jobs())

    def _release(self, removed: Iterable[Job]) -> None:
        jobs = {job for job in removed if not self._borrowed(job)}
        for task in list(self.state.tasks.values()) if jobs else ():
            if task.job in jobs:
                for handle in task.handles():
                    self.core.handles.hold(handle, KEPT, False)

    # Tasks.

    def recall(self, id: int) -> Task | None:
        """The task, unless it was freed or never existed. One that nothing uses leaves memory again this turn."""
        tasks = self.state.tasks
        if id in tasks:
            return tasks[id]
        job = self.job(job_of(id))
        if job is None or job.holder != KEPT or not 1 <= number_of(id) <= job.size:
            return None
        while job.unfed and number_of(id) > job.fed:
            self._feed(job)
        if id not in tasks and (batch := self.journal.batch(id)):
            self._load(batch, [(id - batch.first) // STEP])
            self.state.changes.jobs[job.id] = job
        return tasks.get(id)

    def on_submit(self, job: Job, submit: Submit) -> None:
        for call in submit.calls:
            if call.inputs and job.holder != KEPT:
                self._recall_inputs(call.inputs, job)
        self.core.on_submit(job, submit)

    def _recall_inputs(self, handles: Iterable[int], reader: Job) -> None:
        for handle in handles:
            if job_of(handle) != reader.id:
                self.recall(task_of(handle))

    def _feed(self, job: Job) -> None:
        """One batch, except that a gang or a stream comes in whole, since its tasks' fates are bound together."""
        while job.unfed:
            batch = self.journal.batch(task_id(job.id, job.fed + 1))
            assert batch is not None
            self._load(batch, range(job.fed + 1 - number_of(batch.first), len(batch.calls)))
            recipe = self.state.recipes.get(batch.calls[-1].spec)
            if recipe is None or (recipe.gang is None and recipe.options.stream is None):
                return

    def _load(self, batch: BatchRow, which: Sequence[int], resuming: bool = False) -> None:
        state, job = self.state, self.state.jobs[job_of(batch.first)]
        progress = self.journal.progress(batch.first + which[0] * STEP, batch.first + which[-1] * STEP + 1)
        if resuming:
            ids = ((n, batch.first + n * STEP) for n in which)
            which = [
                n for n, id in ids if id not in state.tasks and (id not in progress or progress[id].life == IN_MEMORY)
            ]
        specs = {batch.calls[n].spec for n in which}
        for id in sorted(specs):
            if spec := state.recipes[id].spec if id in state.recipes else self.journal.spec(id):
                self.core.add_spec(spec)
                self._recall_inputs(spec.inputs, job)
            else:  # It went with the last of its tasks, whose own rows had yet to follow.
                specs.remove(id)
                which = [n for n in which if batch.calls[n].spec != id]
        batch = self._with_originals(batch, which)
        for n in which:
            saved = progress.get(batch.first + n * STEP)
            if batch.calls[n].inputs and not (saved and saved.life == ON_DISK):
                self._recall_inputs(batch.calls[n].inputs, job)
        self.core.load(batch, progress, which)
        for id in sorted(specs):
            self.core.handles.retire(state.recipes[id])

    def _with_originals(self, batch: BatchRow, which: Sequence[int]) -> BatchRow:
        """A task that shares the outcome of an equal one in its job takes that as an input, and so ends as it does."""
        recipes, start = self.state.recipes, task_id(job_of(batch.first), 0)
        aliases = [n for n in which if recipes[batch.calls[n].spec].spec.kind == ALIAS]
        if not aliases:
            return batch
        calls, loading = list(batch.calls), {batch.first + n * STEP for n in which}
        for n in aliases:
            if not job_of(original := int(calls[n].payload)):
                calls[n] = calls[n]._replace(inputs=(start + original,))
                if start + original not in loading:
                    self.recall(start + original)
        return batch._replace(calls=calls)

    def _resume(self) -> None:
        journal, core = self.journal, self.core
        self.state.notices.extend(journal.notices())
        for node in journal.nodes():
            core.members.add(node)
        jobs = journal.live_jobs()
        for row in jobs:
            core.add_job(row)
            for spec in journal.specs(row.id).values() if row.open and row.owner else ():
                core.add_spec(spec).defined = True
        for _, first in sorted(batch for row in jobs for batch in journal.live_batches(row)):
            batch = journal.batch(first)
            assert batch is not None
            self._load(batch, range(len(batch.calls)), resuming=True)
        self._release(job for job in self.state.jobs.values() if job.removed)

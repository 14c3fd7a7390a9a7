"""Brings jobs and tasks into memory, from clients or from the record.

A kept job is whole in the record before it starts. Its tasks are fed to the scheduler a batch at a time, and leave
memory once settled, so a job's size costs the head nothing. A task that someone names before its turn is loaded alone.
"""

from collections.abc import Iterable, Sequence

from clusterctl.base.limits import BATCH_CALLS
from clusterctl.core.assignments import Assignments
from clusterctl.core.model import Batch, Job, Task, TaskGroup
from clusterctl.core.outcomes import Outcomes
from clusterctl.core.rows import FREED, IN_MEMORY, ON_DISK, BatchRow, Detail, JobRow, Progress, Storage
from clusterctl.core.state import State
from clusterctl.core.streams import Streams
from clusterctl.core.task_states import STARTED, UNSETTLED
from clusterctl.core.values import ValueTable
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.ids import STEP, job_of, number_of, per_worker_key, task_id, task_of
from clusterctl.protocol.stored import ALIAS, CANCELLED, EACH, HEAD, KEPT, PACK, PUT, WAITING, Spec, Value

# A kept job has this many unsettled tasks in memory, beyond two for each worker.
FED_AHEAD = 4 * BATCH_CALLS


class Pager:
    """The pager makes the core's jobs, task groups and tasks out of their rows."""

    def __init__(
        self,
        state: State,
        storage: Storage,
        values: ValueTable,
        assignments: Assignments,
        streams: Streams,
        outcomes: Outcomes,
    ) -> None:
        self._state = state
        self._storage = storage
        self._values = values
        self._assignments = assignments
        self._streams = streams
        self._outcomes = outcomes

    def resume(self) -> None:
        """Load all that the last head had in memory."""
        storage = self._storage
        jobs = storage.live_jobs()
        for row in jobs:
            self.add_job(row)
            if row.open:
                self._reopen(self._state.jobs[row.id])
        for _, first in sorted(batch for row in jobs for batch in storage.live_batches(row)):
            batch = storage.batch(first)
            assert batch is not None
            self._read(batch, range(len(batch.calls)), resuming=True)
        for id in sorted(id for row in jobs for id in self._state.jobs[row.id].early):
            self._read_one(id, resuming=True)

    def feed(self) -> None:
        """Load more of each kept job that is running short of tasks."""
        state = self._state
        for job in filter(None, map(state.active.get, sorted(state.jobs_to_review))):
            # Tasks that were loaded early do not count, since in a stream they wait for those that are not loaded.
            if job.unfed and job.unsettled - job.unfed - len(job.early) < FED_AHEAD + 2 * len(state.workers):
                self._feed(job)

    # Jobs and specs.

    def job(self, id: int) -> Job | None:
        """Give a job, loading it if need be."""
        if id not in self._state.jobs and (row := self._storage.job(id)):
            self.add_job(row)
        return self._state.jobs.get(id)

    def add_job(self, row: JobRow) -> None:
        state = self._state
        job = state.jobs[row.id] = Job(row, state.changes.jobs)
        if job.unsettled or job.open:
            state.active[job.id] = job
        if job.holder == KEPT and job.fed < job.size:
            job.early = set(self._storage.progress(task_id(job.id, job.fed + 1), task_id(job.id + 1, 0)))
        if row.origin and job.is_awaited:
            state.nested.setdefault(row.origin.task, {})[job.id] = job
        if job.id in state.active:
            state.jobs_to_review.add(job.id)
        else:
            job.awaits.clear()

    def add_spec(self, spec: Spec) -> TaskGroup:
        state = self._state
        if spec.id not in state.groups:
            state.groups[spec.id] = TaskGroup(spec, state.jobs[job_of(spec.id)], state.settings.fair, state.nodes)
        return state.groups[spec.id]

    # Tasks.

    def task(self, id: int) -> Task | None:
        """Give a task, unless it was freed or never existed. One that nothing uses leaves memory again this turn."""
        tasks = self._state.tasks
        if id in tasks:
            return tasks[id]
        job = self.job(job_of(id))
        if job is None or job.holder != KEPT or job.open or not 1 <= number_of(id) <= job.size:
            return None
        if job.unfed and number_of(id) > job.fed and id not in job.early:
            self._feed_early(job, id)
        if id not in tasks:
            self._read_one(id)
            job.save()
        return tasks.get(id)

    def load_inputs(self, handles: Iterable[int], reader: Job) -> None:
        """Load the tasks of other jobs that these handles come from."""
        for handle in handles:
            if job_of(handle) != reader.id:
                self.task(task_of(handle))

    def load(self, row: BatchRow, progress: dict[int, Progress], which: Sequence[int]) -> None:
        """Make some of a batch's tasks. Their specs and their inputs' tasks must be in memory already."""
        state, first, order, calls = self._state, row.first, row.order, row.calls
        batch, job = Batch(row), state.jobs[job_of(first)]
        tasks, groups, agenda = state.tasks, state.groups, state.agenda
        for n in which:
            id, call = first + n * STEP, calls[n]
            saved = progress.get(id)
            if saved and saved.life == FREED:
                continue
            group = groups[call.spec]
            task = tasks[id] = Task(id, group, batch, call, order + n)
            group.users += 1
            batch.loaded += 1
            if saved:
                task.restore(saved, state.now)
            elif job.error and not job.open and number_of(id) > job.fed:
                task.restore(Progress(id, CANCELLED, ON_DISK, "", 0, 0.0, 0.0, (), Detail(job.error)), state.now)
            if task.inputs:
                self._values.attach(task)
            if task.state == WAITING and group.plain:
                agenda.append(task)
            elif task.state in UNSETTLED:
                self._admit(task)
            else:
                self._values.on_settled(task)
        job.loaded += batch.loaded
        if batch.loaded:
            if job.open:
                job.fed = max(job.fed, number_of(first) + which[-1])
            job.save()

    def _reopen(self, job: Job) -> None:
        """Recall what is needed in order to take more calls for a job that was open under the last head."""
        if job.holder != KEPT:
            job.may_hold_others = True
            for spec in self._storage.specs(job.id).values():
                self.add_spec(spec).defined = True
            return
        number = 1
        while batch := self._storage.batch(task_id(job.id, number)):
            job.named.update(call.spec for call in batch.calls)
            number += len(batch.calls)

    def _admit(self, task: Task) -> None:
        """Take in an unsettled task that is not simply to be queued."""
        group, job = task.group, task.job
        kind = group.spec.kind
        if group.gang is not None:
            group.gang.append(task)
        if group.options.stream is not None:
            self._streams.of(task).add(task)
        if task.state in STARTED:
            self._resume(task)
        elif kind == PUT:
            self._outcomes.settle(task, [unpack(task.payload, Value)], None, HEAD)
        elif kind in (EACH, PACK):
            key = per_worker_key(task.id) if kind == EACH else ""
            self._outcomes.settle(task, [Value(kind, "PerWorker", 0, task.payload, key)], None)
        else:
            error = job.error if job.error and group.options.round == job.failed_round > 0 else group.abandoned
            if error and task.state == WAITING:
                task.stop(error)
            self._state.agenda.append(task)

    def _resume(self, task: Task) -> None:
        """Put a task whose start an earlier head recorded on its worker, until the node says otherwise."""
        self._values.on_made(task)  # A rank may have ended before the rest of its gang.
        if task.run:
            assert task.home is not None
            worker = self._state.workers[task.home]
            self._assignments.occupy(task, worker, task.run, task.gpus)
            self._streams.on_dispatched(task, worker)

    def _feed(self, job: Job) -> None:
        """Load one batch, except that a gang comes in whole, since its tasks' fates are bound together."""
        while job.unfed:
            batch = self._storage.batch(start := task_id(job.id, job.fed + 1))
            assert batch is not None
            ids = range(start, batch.first + len(batch.calls) * STEP, STEP)
            which = [(id - batch.first) // STEP for id in ids if id not in job.early]
            job.fed = number_of(ids[-1])
            job.early.difference_update(ids)
            job.save()
            if which:
                self._read(batch, which)
            group = self._state.groups.get(batch.calls[-1].spec)
            if group is None or not group.spec.ranks:
                return

    def _feed_early(self, job: Job, id: int) -> None:
        """Load a task before its turn. It is recorded at once, which tells the next head that it was loaded."""
        batch = self._storage.batch(id)
        spec = batch and self._storage.spec(batch.calls[(id - batch.first) // STEP].spec)
        if spec and not spec.ranks:
            job.early.add(id)
            self._read_one(id)
            self._state.save(self._state.tasks[id])
        while job.unfed and number_of(id) > job.fed and id not in job.early:
            self._feed(job)

    def _read_one(self, id: int, resuming: bool = False) -> None:
        if batch := self._storage.batch(id):
            self._read(batch, [(id - batch.first) // STEP], resuming)

    def _read(self, batch: BatchRow, which: Sequence[int], resuming: bool = False) -> None:
        """Load some tasks of a recorded batch, with their progress, their specs and their inputs' tasks."""
        state, job = self._state, self._state.jobs[job_of(batch.first)]
        progress = self._storage.progress(batch.first + which[0] * STEP, batch.first + which[-1] * STEP + 1)
        if resuming:
            at_rest = {id for id, saved in progress.items() if saved.life != IN_MEMORY}
            ids = {n: batch.first + n * STEP for n in which}
            which = [n for n, id in ids.items() if id not in state.tasks and id not in at_rest]
        specs = {batch.calls[n].spec for n in which}
        for id in sorted(specs):
            spec = state.groups[id].spec if id in state.groups else self._storage.spec(id)
            if spec:
                self.add_spec(spec)
                self.load_inputs(spec.inputs, job)
            else:  # The spec went with the last of its tasks, whose own rows had yet to follow.
                specs.remove(id)
                which = [n for n in which if batch.calls[n].spec != id]
        batch = self._with_originals(batch, which)
        for n in which:
            saved = progress.get(batch.first + n * STEP)
            if batch.calls[n].inputs and not (saved and saved.life == ON_DISK):
                self.load_inputs(batch.calls[n].inputs, job)
        self.load(batch, progress, which)
        for id in sorted(specs):
            self._values.retire(state.groups[id])

    def _with_originals(self, batch: BatchRow, which: Sequence[int]) -> BatchRow:
        """Give each alias of an equal task in its own job that task as an input, so that both end alike."""
        groups, start = self._state.groups, task_id(job_of(batch.first), 0)
        aliases = [n for n in which if groups[batch.calls[n].spec].spec.kind == ALIAS]
        if not aliases:
            return batch
        calls, loading = list(batch.calls), {batch.first + n * STEP for n in which}
        for n in aliases:
            if not job_of(original := int(calls[n].payload)):
                calls[n] = calls[n]._replace(inputs=(start + original,))
                if start + original not in loading:
                    self.task(start + original)
        return batch._replace(calls=calls)

"""The core as a whole. Each turn: set the time, report events, then `decide` what to record and send."""

from collections.abc import Sequence

from clusterctl.core.assignments import Assignments
from clusterctl.core.heartbeat import Heartbeat
from clusterctl.core.membership import Membership
from clusterctl.core.model import UNSETTLED, Batch, Changes, Job, Outgoing, State, Task, TaskGroup
from clusterctl.core.outcomes import Outcomes
from clusterctl.core.placement import Placement
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.readiness import Readiness
from clusterctl.core.rows import FREED, BatchRow, JobRow, Progress
from clusterctl.core.streams import Streams
from clusterctl.core.values import ValueTable
from clusterctl.protocol.client import Settled, Submit
from clusterctl.protocol.codec import Malformed, unpack
from clusterctl.protocol.ids import STEP, job_of, number_of, task_id
from clusterctl.protocol.model import CANCELLED, EACH, HEAD, JSON, KEPT, PACK, PUT, RUNNING, WAITING, Error, Spec, Value

CANCELLATION = Error("cancelled", "Cancelled", "cancelled on request", "client")
_ABANDONED = Error("cancelled", "Cancelled", "its client has ended", "client")


class Scheduler:
    def __init__(self, state: State) -> None:
        self.state = state
        self.handles = ValueTable(state)
        self.lanes = ReadyQueues(state)
        self.streams = Streams(state)
        self.crew = Assignments(state, self.handles, self.lanes)
        self.ring = Heartbeat(state)
        self.outcomes = Outcomes(state, self.handles, self.crew, self.streams, lambda *a: self.members.strike(*a))
        self.members: Membership = Membership(state, self.handles, self.crew, self.outcomes, self.ring.on_reshaped)
        self._readiness = Readiness(state, self.handles, self.lanes, self.streams)
        self._placement = Placement(state, self.handles, self.lanes, self.crew, self.streams)

    # The turn.

    def tick(self) -> None:
        """A few times a second."""
        self.members.tick()
        self.streams.tick()
        self.state.catch_up()
        self.lanes.close_empty()
        for node in self.lanes.last_resorts():
            self.members.quarantine(node, "")
        for task, refusal in self.lanes.hopeless():
            self.outcomes.stop(task, refusal)

    def decide(self) -> None:
        state = self.state
        if not self.members.awaited:
            agenda = state.agenda
            while agenda:
                task = agenda.popleft()
                if task.state == WAITING and not task.worker:
                    self._consider(task)
            self._placement.place()
            self.handles.sweep()
        self.ring.advance()
        for job in state.changes.jobs.values():
            if job.unsettled or job.open:
                state.active[job.id], job.finished = job, 0.0
            elif state.active.pop(job.id, None):
                job.finished = state.now
                state.ended.append(job)

    def on_recorded(self) -> list[Outgoing]:
        """The journal has the turn's changes, so its messages may leave."""
        state = self.state
        state.changes = Changes()
        self.handles.on_recorded()
        outbox, state.outbox = state.outbox, []
        return outbox

    def _consider(self, task: Task) -> None:
        task.lane = None
        error = task.stopping
        if not error and task.sources:
            verdict = self._readiness.inputs_ready(task)
            if verdict is False:
                if task.recipe.gang:
                    task.recipe.gang[0].lane = None
                return
            error = verdict if isinstance(verdict, Error) else None
        if not error and not task.recipe.runs:
            self.outcomes.settle(task, [Value(JSON, "NoneType", 4, b"null")], None)
        elif error := error or self._readiness.queue(task):
            self.outcomes.settle(task, (), error)

    # Jobs and their calls.

    def add_job(self, row: JobRow) -> Job:
        job = self.state.jobs[row.id] = Job(row)
        if job.unsettled or job.open:
            self.state.active[job.id] = job
        return job

    def add_spec(self, spec: Spec) -> TaskGroup:
        state = self.state
        if spec.id not in state.recipes:
            state.recipes[spec.id] = TaskGroup(spec, state.jobs[job_of(spec.id)])
        return state.recipes[spec.id]

    def on_spec(self, job: Job, spec: Spec) -> None:
        if job_of(spec.id) != job.id:
            raise Malformed("a spec of another job")
        if job.open:
            self.state.changes.specs[spec.id] = spec
            if job.holder != KEPT:
                self.add_spec(spec).defined = True

    def on_forget(self, id: int) -> None:
        if recipe := self.state.recipes.get(id):
            recipe.defined = False
            self.handles.retire(recipe)

    def on_submit(self, job: Job, submit: Submit) -> None:
        state = self.state
        first = task_id(job.id, job.size + 1)
        calls = submit.calls[max(0, first - submit.first) // STEP :]  # The others are repeats.
        if not calls or not job.open:
            return
        held_back = job.holder == KEPT  # Such a job starts whole or not at all, so it is fed only once it is sealed.
        if submit.first > first or not (held_back or state.recipes.keys() >= {call.spec for call in calls}):
            raise Malformed("calls out of sequence")
        row = state.changes.batches[first] = BatchRow(first, state.order, state.now, calls)
        state.order += len(calls)
        job.counts[WAITING] += len(calls)
        state.changes.jobs[job.id] = job
        if not held_back:
            self.load(row, {}, range(len(calls)))

    def load(self, row: BatchRow, progress: dict[int, Progress], which: Sequence[int]) -> None:
        """Bring some of a batch's tasks into memory. Their specs and their inputs' tasks must be there already."""
        state, batch, job = self.state, Batch(row.first), self.state.jobs[job_of(row.first)]
        first, order, _, calls = row
        tasks, recipes, agenda = state.tasks, state.recipes, state.agenda
        for n in which:
            id, call = first + n * STEP, calls[n]
            saved = progress.get(id)
            if saved and saved.life == FREED:
                continue
            recipe = recipes[call.spec]
            task = tasks[id] = Task(id, recipe, batch, call, order + n)
            recipe.users += 1
            batch.loaded += 1
            if saved:
                task.restore(saved)
            elif job.error and not job.open and number_of(id) > job.fed:
                task.state, task.error = CANCELLED, job.error
            if task.inputs:
                self.handles.attach(task)
            if task.state == WAITING and recipe.plain:
                agenda.append(task)
            elif task.state in UNSETTLED:
                self._admit(task)
            else:
                self.handles.on_settled(task)
        job.loaded += batch.loaded
        if batch.loaded and (job.open or not job.error):
            job.fed = max(job.fed, number_of(row.first) + which[-1])
            state.changes.jobs[job.id] = job

    def _admit(self, task: Task) -> None:
        recipe, job = task.recipe, task.job
        kind = recipe.spec.kind
        if recipe.gang is not None:
            recipe.gang.append(task)
        if recipe.options.stream is not None:
            self.streams.of(task).queue[task] = None
        if task.state == RUNNING:
            self._resume(task)
        elif kind == PUT:
            self.outcomes.settle(task, [unpack(task.payload, Value)], None, HEAD)
        elif kind in (EACH, PACK):
            key = f"each-{task.id}" if kind == EACH else ""
            self.outcomes.settle(task, [Value(kind, "PerWorker", 0, task.payload, key)], None)
        else:
            if job.error and recipe.options.round == job.failed_round > 0:
                task.stopping = job.error
            elif recipe.abandoned:
                task.stopping = recipe.abandoned
            self.state.agenda.append(task)

    def _resume(self, task: Task) -> None:
        """Its start was journalled by an earlier head, so it is on its worker until the node says otherwise."""
        task.job.counts[WAITING] -= 1
        task.job.counts[RUNNING] += 1
        task.started = self.state.now
        self.handles.on_made(task)  # A rank may have ended before the rest of its gang.
        if task.run:
            assert task.home is not None
            worker = self.state.workers[task.home]
            self.crew.occupy(task, worker, task.gpus)
            self.streams.on_dispatched(task, worker)

    # Clients.

    def on_awaited(self, job: Job, ids: Sequence[int]) -> None:
        for id in ids:
            if (task := self.state.tasks.get(id)) and task.state not in UNSETTLED and not task.freed:
                self.state.outbox.append((job.id, Settled(id, task.state, task.values, task.error)))

    def cancel(self, task: Task, running: bool) -> bool | None:
        """Whether the task is cancelled. None: it was sent ahead, and will soon have started or come back."""
        if not running and task.state == WAITING and (task.attempts or (task.run and not task.worker)):
            return False  # It has started before, or it is with a node that was given up and may still be running.
        if running or (task.state == WAITING and not task.worker):
            self.outcomes.stop(task, CANCELLATION)
        task.solo = True
        return None if task.state == WAITING or (running and task.state == RUNNING) else task.state == CANCELLED

    def abandon(self, job: Job) -> None:
        """End an open job whose client has gone. One that was held back never starts, and leaves no trace."""
        if job.holder == KEPT:
            job.counts[WAITING], job.removed = 0, True
            batches = self.state.changes.batches
            for first in [first for first in batches if job_of(first) == job.id]:
                del batches[first]
        self.seal(job)

    def seal(self, job: Job, borrows: Sequence[int] = ()) -> None:
        """Take no more calls for a job, and let go of what its client held. Tasks that are kept go on, or start."""
        state = self.state
        job.open = False
        job.opening = job.opening._replace(borrows=borrows)
        state.changes.jobs[job.id] = job
        if job.holder == KEPT:
            state.changes.durable = True
            return
        state.catch_up()
        for task in list(state.tasks.values()):
            for handle, holders in zip(task.handles(), task.holders, strict=True):
                if job.id in holders:
                    self.handles.hold(handle, job.id, False)
        for task in reversed([task for task in state.tasks.values() if task.job is job]):
            if task.state in UNSETTLED and not any(map(self.handles.wanted, task.recipe.gang or [task])):
                self.outcomes.stop(task, _ABANDONED)
        for id in [id for id in state.recipes if job_of(id) == job.id]:
            self.on_forget(id)

"""The witness sees all that happens in a simulation, and objects as soon as a promise is broken."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from clusterctl.base.limits import CRASH_ATTEMPTS
from clusterctl.core.rows import HEALTHY
from clusterctl.core.task_states import (
    PARKED,
    RETRACTING,
    SENT_AHEAD,
    STARTED,
    STOPPING,
    UNPLACED,
    UNSETTLED,
    UNSTARTED,
    WITHDRAWN,
)
from clusterctl.protocol.ids import job_of, task_of, task_text
from clusterctl.protocol.stored import CALL, COMMAND, DONE, EACH, PACK, RECOMPUTED, RUNNING, STRANDED, WAITING, Error
from tests.core.simulation.scripts import origin


def labels_of(node):
    return ("odd" if ord(node[-1]) % 2 else "even",)


class Start(NamedTuple):
    at: float
    node: str
    worker: int
    gpus: tuple
    memory: int


class Outcome(NamedTuple):
    state: str
    error: Error | None
    attempts: int
    history: list
    at: float


class Witness:
    def __init__(self, thorough):
        self._thorough = thorough
        self.starts = defaultdict(list)
        self.outcomes = {}  # These are as they were last recorded.
        self._cancelled = set()  # Someone was told that they will not start.
        self._specs = {}  # They are by task.
        self._inputs = {}  # They are by run.
        self._seen = {}  # Each task's value was read from this run.
        self._taken = set()  # These tasks' values were given to some run.
        self._ranks_started = Counter()
        self._last_in_stream = {}
        self._held_back = set()  # No task of these jobs may start.

    def on_started(self, node, attempt):
        run, assign, options = attempt.run, attempt.assign, attempt.spec.options
        starts = self.starts[run.task]
        starts.append(Start(attempt.started, node, assign.worker, tuple(assign.gpus), assign.memory))
        name = task_text(run.task)
        assert len(starts) == 1 or not options.at_most_once, f"{name} is at-most-once, and started twice"
        assert run.task not in self._cancelled, f"{name} started after it was said that it never would"
        assert job_of(run.task) not in self._held_back, f"{name} started though its job was not accepted"
        assert run.id not in self._inputs, f"a run of {name} started twice"
        places = options.on.split(",") if isinstance(options.on, str) else [options.on]
        assert {None, node, assign.worker, *labels_of(node)} & set(places), f"{name} ran in the wrong place"
        assert options.memory <= assign.memory <= max(options.memory, options.most_memory)
        assert len(assign.gpus) == options.gpu_need.cards
        for input in run.inputs:
            if input.after or (input.value.form != EACH and self._specs[task_of(input.handle)].kind != PACK):
                assert origin(input.value)[0] == task_of(input.handle), f"{name} was given another task's value"
        self._inputs[run.id] = run.inputs
        self._taken.update(origin(input.value)[0] for input in run.inputs if input.value.form != EACH)
        if assign.gang:
            self._ranks_started[assign.gang.id] += 1
        return len(starts)

    def watch(self, core):
        """Look at each task as a head gives it to a worker, since what nodes still run may exceed any limit."""
        dispatch, started = core._assignments.dispatch, {}

        def checked(task, *arguments, **more):
            state = core._state
            if delay := task.group.options.delay:
                assert state.now - started.get(task.job.id, -math.inf) >= delay, "it starts too soon"
                started[task.job.id] = state.now
            _check_shares(state, task)
            dispatch(task, *arguments, **more)

        core._assignments.dispatch = checked

    def on_made(self, run):
        """Note that a lease goes on to its next call."""
        del self._inputs[run]

    def on_held_back(self, job):
        """Note that a kept job is not whole yet, or that its client was told that nothing of it ran."""
        assert not any(starts for task, starts in self.starts.items() if job_of(task) == job), f"job {job} ran"
        self._held_back.add(job)

    def on_sealing(self, job):
        self._held_back.remove(job)

    def on_promised(self, task):
        self._cancelled.add(task)

    def all_ranks_started(self, gang):
        return self._ranks_started[gang.id] == len(gang.nodes)

    def on_seen(self, value):
        if value.form not in (EACH, PACK):
            task, run = origin(value)
            same = self._seen.setdefault(task, run) == run
            assert same or self._specs[task].options.pure, f"two values of {task_text(task)} were read"

    def on_refused(self, error):
        """Check that a value is lost for good only if computing it again could be wrong."""
        if error.type == "HandleLost" and (spec := self._specs[error.task]).kind in (CALL, COMMAND):
            options = spec.options
            repeatable = not (options.at_most_once or options.stream or options.resident or spec.ranks)
            unread = error.task not in self._taken and error.task not in self._seen and not options.outputs
            assert not (repeatable and (options.pure or unread)), error.message

    def on_reported(self, settled):
        outcome = self.outcomes.get(settled.task)
        assert outcome, f"{task_text(settled.task)} was reported before it was recorded"
        assert outcome.state == settled.state or RECOMPUTED in outcome.history
        for value in settled.values:
            if not value.key:
                self.on_seen(value)

    def on_recorded(self, core):
        tasks = core._state.changes.tasks.values()
        for task in tasks:
            self._specs[task.id] = task.group.spec
        for task in tasks:
            if task.state not in UNSETTLED:
                self._on_outcome(task)
            elif RECOMPUTED in (history := [event.what for event in task.history]):
                assert task.id not in self.outcomes or self.outcomes[task.id].state in (DONE, WAITING)
                self.outcomes[task.id] = Outcome(WAITING, None, task.attempts, history, task.finished)
            else:
                assert task.id not in self.outcomes, f"{task_text(task.id)} lost its outcome"
        if tasks and self._thorough:
            check_invariants(core)

    def _on_outcome(self, task):
        history, error, name = [event.what for event in task.history], task.error, task_text(task.id)
        before = self.outcomes.get(task.id)
        self.outcomes[task.id] = Outcome(task.state, error, task.attempts, history, task.finished)
        if before and before.state != WAITING and before.history.count(RECOMPUTED) == history.count(RECOMPUTED):
            assert (before.state, before.error, before.at) == (task.state, error, task.finished), f"{name}: 2 outcomes"
        elif error is None and task.group.runs:
            assert self.starts[task.id], f"{name} is done, and never ran"
            for input in self._inputs[task.run] if task.run else ():
                self.on_seen(input.value)
            if task.group.options.stream and task.group.gang is None:
                stream = task.job.id, task.group.options.stream
                assert self._last_in_stream.get(stream, 0) < task.id, f"{name} was overtaken in its stream"
                self._last_in_stream[stream] = task.id
        elif error:
            self.on_refused(error)
            if error.kind == "memory" and not (error.derived or task.stop_error or task.group.gang or task.inputs):
                options = task.group.options
                assert options.at_most_once or task.memory >= options.most_memory, f"{name} could have grown"
            assert error.type != "OutlivedItsJob" or task.stop_error, f"{name} failed for losing its children"
            if error.type == "HandleNotFound":  # Only a command line's inputs can be removed while it waits.
                assert task.job.opening.owner == () or job_of(error.task) != task.job.id, f"{name}: {error.message}"
            if error.type == "WorkerLost" and error.kind == "lost" and not error.derived:
                spent = history.count(STRANDED) == CRASH_ATTEMPTS - 1
                assert spent or task.group.records_start or task.stop_error, f"{name} was given up too soon"


def _check_shares(state, new):
    """A task either stays within each limit, or within what one of its ancestors has."""
    for name, amount in new.group.options.uses:
        tasks = [new, *(task for node in state.nodes.values() for task in node.tasks())]
        shares = {task: share for task in tasks if (share := dict(task.group.options.uses).get(name))}
        parents = {id for task in shares for id in task.group.spec.ancestors}
        working = sum(share for task, share in shares.items() if task.id not in parents)
        lent = max((share for task, share in shares.items() if task.id in new.group.spec.ancestors), default=0)
        assert amount <= lent or working <= dict(state.settings.limits)[name], f"{working} of {name} are in use"


def check_invariants(core):
    """Check that what the core keeps in two places agrees."""
    state = core._state
    running = Counter(task.job for task in state.tasks.values() if task.state in STARTED)
    waiting = Counter(task.job for task in state.tasks.values() if task.state in UNSTARTED)
    loaded = Counter(task.job for task in state.tasks.values())
    for job in state.jobs.values():
        unloaded = job.size if job.open and not job.opening.owner else job.unfed
        assert (job.counts[RUNNING], job.counts[WAITING]) == (running[job], waiting[job] + unloaded), job.id
        assert job.loaded == loaded[job]
    for task in state.tasks.values():
        if task.state not in UNSETTLED or task.state in UNPLACED or task.state == PARKED:
            assert task.worker is None
        elif task.worker or task.state != STOPPING or not task.group.gang:
            assert (task in task.worker.queue) != (task in task.worker.parents)
            assert task.state not in (SENT_AHEAD, RETRACTING) or task in list(task.worker.queue)[1:]
        if task.state in UNSETTLED:
            assert bool(task.stop_error) == (task.state in (WITHDRAWN, RETRACTING, STOPPING))
        assert task.state not in UNSTARTED or core.view._reasons.explain(task)
    values = core._values
    copies = {(place, key) for key, each in values.copies.items() for place in each.places}
    assert copies == {(place, key) for place, keys in values.keys_at.items() for key in keys}
    assert +values.residents_at == Counter(place for place, key in copies if values.copies[key].is_resident)
    placed = (task for node in state.nodes.values() for task in node.tasks())
    assert set(state.limits.holders) == {task for task in placed if task.group.options.uses}
    vacancies = set(core._assignments.vacancies())
    for node in state.nodes.values():
        assert set(node.idle) == {worker for worker in node.workers if worker.is_idle}
        assert (node in vacancies) == bool(node.idle and node.state == HEALTHY)
        assert set(node.holders) == {task for task in node.tasks() if task.group.reserves}
        assert set(node.gpus.running) == {task.id for task in node.holders if task.gpus}
        assert all(state.tasks[id].values for id in node.gpus.resident), "a value that is gone keeps a GPU"
        for worker in node.workers:
            assert worker.resumed == set(worker.parents).difference(core._assignments.lenders)
        assert all(worker.queue[0].state in STARTED for worker in node.workers if worker.queue)
    for job in [job for jobs in state.nested.values() for job in jobs.values()] if not state.awaited else ():
        parent = state.tasks[job.opening.parent.task]
        assert parent.run == job.opening.parent.run, f"job {job.id} has outlived its attempt"

"""Jobs, tasks, workers and nodes, as the core holds them in memory.

A job has task groups, one for each spec, and a task belongs to one. A node has workers, and a worker has a queue of
tasks, of which the first is running. The four refer to each other, which is why they share a file.

A task changes state only through `Task.move`, which checks the move against `task_states.py` and keeps its job's counts
in step. Whatever can be worked out from a spec is worked out once, in its `TaskGroup`, because the head handles each
task several times and pays for every line that it runs for one.

The record does not say which tasks are running, except for those that must start at most once. Writing each start would
add a row to every task's cost, and a new head has to ask the nodes anyway (`membership.py`).
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Container, Sequence

from clusterctl.base.limits import PARENTS_PER_WORKER, PREFETCH_SECONDS, PREFETCH_TASKS
from clusterctl.core.gpus import Cards
from clusterctl.core.requirements import Requirements
from clusterctl.core.rows import (
    DRAINING,
    FREED,
    HEALTHY,
    IDLE,
    IN_MEMORY,
    ON_DISK,
    PAUSED,
    QUARANTINED,
    STARTING,
    BatchRow,
    Detail,
    JobRow,
    NodeRow,
    Progress,
)
from clusterctl.core.task_states import (
    PARKED,
    PUBLIC,
    PUBLIC_MOVES,
    RETRACTING,
    SENT_AHEAD,
    STARTED,
    STOPPED,
    STOPPING,
    UNSETTLED,
    UNSTARTED,
    WITHDRAWN,
)
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.node import UNMEASURED, Assign, Done, Health, HeldAttempt, Peer, Usage
from clusterctl.protocol.stored import (
    CALL,
    CANCELLED,
    COMMAND,
    CRASHED,
    DONE,
    EACH,
    ERRED,
    FAILED,
    KEPT,
    PACK,
    RUNNING,
    SLOT_MARK,
    STATES,
    STRANDED,
    TARGET,
    WAITING,
    Call,
    Error,
    Event,
    Metric,
    Spec,
    Value,
)

# A task's `order` is one integer. Its lowest bits count the calls submitted before it, and the higher ones hold its
# depth of nesting and then its priority.
ORDER_BITS = 40
# One slow call should not be remembered for long.
_SLOWEST_SECONDS = 10 * PREFETCH_SECONDS
_LOADS_KEPT = 16


# Makes a named tuple from all of its fields in half the time, which matters for those that every task has.
new_tuple = tuple.__new__


class Job:
    """A job is in memory while it is unfinished, or has tasks there."""

    def __init__(self, row: JobRow, changed: dict[int, Job]) -> None:
        self.id = row.id
        self.opening = row  # The row that it was loaded from. Fields that have an attribute here are stale in it.
        self.changed = changed  # The jobs to record in this turn, shared by all.
        self.counts = dict(zip(STATES, row.counts, strict=True))
        self.counts[WAITING] += self.counts[RUNNING]  # No task counts as running until a node says so.
        self.counts[RUNNING] = 0
        self.fed = row.fed
        self.early: set[int] = set()  # Tasks beyond `fed` that were loaded because someone named them.
        self.open = row.open
        self.finished = row.finished
        self.failed_round = row.failed_round
        self.error = row.error
        self.removed = row.removed
        self.first_failure = row.first_failure
        self.cpu_seconds = row.cpu_seconds
        self.peak_bytes = row.peak_bytes
        self.steering = row.steering
        self.last_start = row.last_start
        self.served = 0  # The id of its latest attempt that was given a worker of its own.
        self.awaits = list(row.after)  # The earlier jobs that are not yet known to have succeeded.
        self.held_tasks: list[Task] = []  # Tasks that wait for those jobs, or for the end of a pause.
        self.holder = row.id if row.owner else KEPT  # The first holder of each of its handles.
        self.loaded = 0  # How many of its tasks are in memory.
        self.named: set[int] = set()  # The specs that a kept job's calls name, until it is sealed.
        self.nodes: set[str] = set()  # The nodes that have been sent its functions.
        self.may_hold_others = False  # Its client may hold handles of other jobs.
        self.slots: dict[Task, int] = {}  # The number of each running task whose command has `{%}`.
        self.durations: dict[str, DurationEstimate] = {}

    @property
    def size(self) -> int:
        return sum(self.counts.values())

    @property
    def next_task(self) -> int:
        return task_id(self.id, self.size + 1)

    @property
    def unsettled(self) -> int:
        return self.counts[WAITING] + self.counts[RUNNING]

    @property
    def unfed(self) -> int:
        """Count the tasks that may start, but that are only in the journal as yet."""
        return 0 if self.error or self.open else self.size - self.fed - len(self.early)

    @property
    def is_awaited(self) -> bool:
        """Say whether the task that opened it may still be waiting for it."""
        return self.open or bool(self.opening.submitter and self.unsettled)

    def save(self) -> None:
        self.changed[self.id] = self

    def row(self) -> JobRow:
        opening = self.opening
        # By position, since most turns record a job and `_replace` is slower.
        return JobRow(
            self.id, opening.name, opening.what, opening.token, opening.created, opening.owner, opening.borrows,
            tuple(self.counts.values()), self.fed, self.open, self.finished, self.failed_round, self.error,
            self.removed, opening.newest, opening.after, self.first_failure, opening.parent, self.cpu_seconds,
            self.peak_bytes, self.steering, opening.is_debugging, self.last_start, opening.submitter,
        )  # fmt: skip


class DurationEstimate:
    """How long a job's calls of one function take, and so how many a worker may be sent ahead."""

    def __init__(self) -> None:
        self.seconds: float | None = None

    def measure(self, seconds: float) -> None:
        if seconds > _SLOWEST_SECONDS:
            seconds = _SLOWEST_SECONDS
        self.seconds = seconds if self.seconds is None else 0.8 * self.seconds + 0.2 * seconds

    def depth(self) -> int:
        return 0 if self.seconds is None else min(PREFETCH_TASKS, int(PREFETCH_SECONDS / (self.seconds + 1e-9)))


class TaskGroup:
    """A spec, and what follows from it for each of its tasks."""

    def __init__(self, spec: Spec, job: Job, fair: bool, nodes: Container[str]) -> None:
        options = spec.options
        self.spec = spec
        self.options = options
        self.job = job
        self.inputs = tuple(spec.inputs)
        self.runs = spec.kind in (CALL, TARGET, COMMAND)
        self.per_worker = spec.kind in (EACH, PACK)
        self.gang: list[Task] | None = [] if self.runs and spec.ranks else None
        self.ranks_out = 0  # How many ranks have an attempt that has yet to end.
        self.abandoned: Error | None = None  # Why the rest of its gang will not start.
        # Such a task's start is recorded before it is sent, and it never runs again for the sake of a lost value.
        self.records_start = options.at_most_once or self.gang is not None or options.stream is not None
        # Such a task's inputs are needed for as long as its value is, since that is built from them again and again.
        self.keeps_inputs = self.per_worker or (options.resident and options.pure and not self.records_start)
        self.reserves = bool(options.memory or options.gpu_need.cards or options.uses)
        is_wide = options.cpus > 1 or self.reserves
        is_paced = options.max_parallel or options.delay
        # Such a task needs nothing but a place in a worker's queue. Unlike `may_go_ahead`, this never changes.
        self.prefetches = not (self.records_start or is_wide or is_paced or options.fresh or spec.watched)
        self.memories = [options.memory]  # Each kill for memory moves a task on to the next size.
        while 0 < self.memories[-1] < options.most_memory:
            self.memories.append(min(2 * self.memories[-1], options.most_memory))
        self.is_checked = True  # Its options have been compared with what the cluster has.
        self.numbered = spec.kind == COMMAND and spec.code == SLOT_MARK.encode()  # Its command has `{%}`.
        # Its tasks are in no gang, stream or fail-fast round, so they take the shortest path into a ready queue.
        self.plain = self.runs and self.gang is None and options.stream is None and not options.round
        self.duration = job.durations.setdefault(spec.name, DurationEstimate())
        self.holders: tuple[tuple[int, ...], ...] = ((job.holder,),) * (options.outputs or 1)
        self.needs = Requirements.of(options, nodes, spec.ranks)
        self.steer(fair)
        self.troubled: dict[str, float] = {}  # When each node last failed to stage one of its tasks.
        self.users = 0  # How many of its tasks are in memory.
        self.defined = False  # Its client may submit more calls of it.
        self.nodes: set[str] = set()  # The nodes that have been sent its spec.

    def starts_left(self) -> float:
        """Count the further tasks that `max_parallel` lets its job run now."""
        return self.max_parallel - self.job.counts[RUNNING] if self.max_parallel else math.inf

    def is_at_limit(self) -> bool:
        return self.starts_left() <= 0

    def delay_left(self, now: float) -> float:
        """Count the seconds until its job may start another task. A clock that was set back adds none."""
        waited = now - self.job.last_start
        return self.options.delay - waited if 0 <= waited < self.options.delay else 0.0

    def steer(self, fair: bool) -> None:
        """Work out its place in the order of work, and what its tasks need, as its job is steered now."""
        spec, parent, steering = self.spec, self.job.opening.parent, self.job.steering
        own = self.options.priority + (parent.priority if parent else 0)
        self.priority = own if steering.priority is None else steering.priority
        # One step of priority outweighs any depth, and one of depth all the calls that there will ever be. Deeper tasks
        # go first, so that parents are finished before more are begun.
        origin = self.job.opening.origin
        ancestors = (*origin.above, *origin.ancestors) if origin else tuple(spec.ancestors)
        self.head_start = (self.priority << 48) + (len(ancestors) << ORDER_BITS)
        self.max_parallel = 0 if spec.ranks else steering.max_parallel or self.options.max_parallel
        self.may_go_ahead = self.prefetches and not self.max_parallel
        python = spec.environment.python
        if spec.environment.software:  # Any node can be sent that version, unless the packages are a parent's.
            python = parent.python if parent else ""
        job = self.job.id if fair or self.max_parallel or self.options.delay else 0
        self.needs = self.needs._replace(python=python, job=job, ancestors=ancestors)


class Batch:
    """A batch counts the tasks in memory that were recorded together, since they are deleted together."""

    def __init__(self, row: BatchRow) -> None:
        self.first = row.first
        self.loaded = 0


class Task:
    """A task's own methods write its life cycle, and `ValueTable` writes what concerns values."""

    __slots__ = (
        "attempts", "batch", "blockers", "chained", "dependents", "error", "finished", "freed", "gpus", "group",
        "has_keyed_values", "has_placed_inputs", "history", "holders", "home", "id", "inputs", "job", "lineage",
        "metrics", "node", "order", "payload", "queued", "read", "run", "seconds", "solo", "sources", "started",
        "state", "stop_error", "usage", "values", "worker",
    )  # fmt: skip

    def __init__(self, id: int, group: TaskGroup, batch: Batch, call: Call, order: int) -> None:
        self.id = id
        self.job = group.job
        self.group = group
        self.batch = batch
        self.payload = call.payload
        self.inputs = (*group.inputs, *call.inputs) if call.inputs else group.inputs
        self.order = order - group.head_start  # The lowest goes first.

        # The methods below write these.
        self.state = WAITING
        self.history: Sequence[Event] = ()
        self.queued: Requirements | None = None  # The key of the ready queue that it is in.
        self.solo = False  # It must not be sent ahead.
        self.chained = False  # It has been sent behind the task that it waits for, which is tried only once.
        self.worker: Worker | None = None
        self.gpus: Sequence[str] = ()
        self.home: int | None = None  # The worker that holds its resident value, or on which its start was recorded.
        self.run = self.attempts = 0  # `run` is the id of its latest attempt.
        self.node = ""
        self.started = self.seconds = self.finished = 0.0
        self.usage = UNMEASURED
        self.metrics: Sequence[Metric] = ()
        self.stop_error: Error | None = None
        self.error: Error | None = None
        self.values: Sequence[Value] = ()

        # `ValueTable` writes these, and empties `values` when it frees them.
        self.sources: Sequence[int] = ()  # Its inputs, and what the per-worker ones stand for.
        self.blockers: set[int] | None = None  # The sources that are not ready, once it has been looked at.
        self.has_placed_inputs = False  # A source is in a store or a runner, and so has a say in where it runs.
        self.has_keyed_values = False  # A value of its own is in a store or a runner.
        self.holders = group.holders
        self.read = False  # Someone has seen its value, so a second run could contradict that.
        self.lineage = False  # It could be run again, and so counts among its sources' `dependents`.
        self.dependents = 0  # How many settled tasks would need it in order to run again.
        self.freed = False

    @property
    def gang_or_self(self) -> list[Task]:
        return self.group.gang or [self]

    @property
    def is_set_aside(self) -> bool:
        """Say whether it runs beside its worker's queue, because it has or had children."""
        return self.worker is not None and self in self.worker.parents

    def handles(self) -> range:
        return range(self.id, self.id + len(self.holders))

    @property
    def memory(self) -> int:
        """Give the bytes that its present or next attempt reserves."""
        return self.group.memories[len(self.growths()) if self.history else 0]

    def growths(self) -> list[Event]:
        """List the kills after which it was given more memory. They count against neither its retries nor a node."""
        kills = [each for each in self.history if each.what == ERRED and each.error and each.error.is_out_of_memory]
        return kills[: len(self.group.memories) - 1]

    def is_own_failure(self, event: Event) -> bool:
        """Say whether an event was a failure or a crash, and not a lost node or a kill that raised its memory."""
        return event.what in (ERRED, CRASHED) and event not in self.growths()

    def grows_after(self, error: Error | None) -> bool:
        return error is not None and error.is_out_of_memory and self.memory < self.group.memories[-1]

    def self_contained(self) -> bool:
        """Say whether its row is all there is to it, so that it need not stay in memory."""
        settled = self.state not in UNSETTLED
        return self.job.holder == KEPT and settled and not self.has_keyed_values and self.holders == self.group.holders

    def may_have_started(self) -> bool:
        """Say whether it has started before, or is with a node that was given up and may still be running."""
        return bool(self.attempts or (self.run and not self.worker))

    def move(self, state: str) -> None:
        """Make one of the `MOVES`, which also takes it out of its ready queue. Any other raises `KeyError`."""
        before, after = PUBLIC_MOVES[self.state][state]
        self.state = state
        self.queued = None
        if before is not after:
            job = self.job
            counts = job.counts
            counts[before] -= 1
            counts[after] += 1
            job.changed[job.id] = job

    def enqueue(self, needs: Requirements | None) -> None:
        """Note the ready queue that it joins. A queue drops the tasks that name another or none."""
        self.queued = needs

    def reorder(self, by: int) -> None:
        """Move it forward in the order of work, while it is in no ready queue."""
        self.order -= by

    def keep_solo(self) -> None:
        self.solo = True

    def note_chained(self) -> None:
        self.chained = True

    def note(self, event: Event) -> None:
        self.history = (*self.history, event)

    def send_ahead(self, worker: Worker, run: int) -> None:
        """Queue an attempt on a worker that is busy."""
        self.worker, self.run = worker, run
        worker.queue.append(self)
        self.move(SENT_AHEAD if self.state == WAITING else RETRACTING)

    def assign(self, worker: Worker, run: int, gpus: Sequence[str]) -> None:
        """Give an attempt a worker of its own, on which `start` follows."""
        self.worker, self.run, self.gpus = worker, run, gpus
        worker.queue.append(self)
        if self.group.records_start:
            self.home = worker.index

    def adopt(self, held: HeldAttempt) -> None:
        """Take up an attempt that a node still has, and forget having given it up."""
        self.history = tuple(event for event in self.history if (event.what, event.run) != (STRANDED, held.run))
        self.attempts = held.attempt - 1

    def start(self, now: float) -> None:
        """Count an attempt as begun, unless it is already."""
        assert self.worker is not None
        if self.state in UNSTARTED:
            self.attempts += 1
            self.started = now
            self.node = self.worker.node.name
            self.move(STOPPING if self.stop_error else RUNNING)

    def unassign(self) -> Worker:
        """Take it off its worker. The caller decides what becomes of one that had started."""
        worker = self.worker
        assert worker is not None
        (worker.parents if self in worker.parents else worker.queue).remove(self)
        self.worker = None
        if self.state in UNSTARTED:
            self.move(WAITING if self.state == SENT_AHEAD else WITHDRAWN)
        return worker

    def refund(self) -> None:
        """Forget an attempt that is known not to have begun."""
        if self.state in STARTED:
            self.attempts -= 1
        self.run = 0

    def end_attempt(self, worker: Worker, report: Done) -> None:
        self.seconds, self.metrics, self.usage = report.seconds, report.metrics, report.usage
        job, usage = self.job, report.usage
        job.cpu_seconds += usage.cpu_seconds
        if usage.peak_bytes > job.peak_bytes:
            job.peak_bytes = usage.peak_bytes
        self.home = worker.index if self.group.options.resident else None

    def stop(self, error: Error) -> None:
        self.stop_error = error
        self.move(STOPPED[self.state])

    def park(self, values: Sequence[Value], error: Error | None) -> None:
        """Hold a rank's outcome until its whole gang has one."""
        self.values, self.error, self.run = values, error, 0
        if self.state == RUNNING:
            self.move(PARKED)

    def unpark(self, attempts: int) -> None:
        """Drop a rank's outcome, because its gang is to run again."""
        self.error = self.stop_error = self.blockers = None
        self.attempts = attempts

    def requeue(self) -> None:
        """Make it wait for another attempt."""
        self.home, self.metrics, self.usage = None, (), UNMEASURED
        if self.state != WAITING:
            self.move(WAITING)

    def settle(self, values: Sequence[Value], error: Error | None, now: float) -> None:
        self.values, self.error, self.finished = values, error, now
        if error is None:
            self.move(DONE)
        else:
            self.move(CANCELLED if error.is_cancellation else FAILED)

    def row(self) -> Message:
        """Give the fields of its `Progress` as a plain tuple, which is quicker to make."""
        if self.freed:
            life = FREED
        elif self.job.holder == KEPT and self.self_contained():  # The first test spares a client's task the call.
            life = ON_DISK
        else:
            life = IN_MEMORY
        holders = None if self.freed or self.holders is self.group.holders else self.holders
        state, attempts, run = PUBLIC[self.state], self.attempts, 0
        if state == RUNNING and self.group.records_start:
            run = self.run
        elif state == RUNNING:  # A new head finds such a task again by asking the nodes.
            state, attempts = WAITING, attempts - 1
        detail = None
        cpu, peak, gpu = self.usage  # A row keeps the rare one of these in its detail.
        notable = self.error or holders or self.history or self.read or self.stop_error or self.metrics
        if notable or gpu or self.home is not None:
            attempt = run, self.home, self.gpus, self.metrics, gpu
            detail = Detail(self.error, holders, self.history, self.read, self.stop_error, *attempt)
        return self.id, state, life, self.node, attempts, self.seconds, self.finished, self.values, detail, cpu, peak

    def restore(self, row: Progress, now: float) -> None:
        """Take up what was recorded. Its job has counted it already, though as waiting if it was running."""
        state, detail = row.state, row.detail
        self.node, self.attempts, self.values = row.node, row.attempts, row.values
        self.seconds, self.finished = row.seconds, row.finished
        self.usage = Usage(row.cpu_seconds, row.peak_bytes, detail.peak_gpu_bytes if detail else 0)
        if detail:
            self.error, self.stop_error = detail.error, detail.stop_error
            self.history, self.read = detail.history, detail.read
            self.run, self.home, self.gpus = detail.run, detail.home, detail.gpus
            self.metrics = detail.metrics
            if detail.holders:
                self.holders = tuple(map(tuple, detail.holders))
        if state not in UNSETTLED:
            self.state = state
            return
        if state == RUNNING:
            self.started = now
            self.move(RUNNING)
            if not self.run:
                self.move(PARKED)
        if self.stop_error:
            self.stop(self.stop_error)


class Claim:
    """A node has claimed a call that began under a lease, and the client has yet to submit it."""

    def __init__(self, held: HeldAttempt, worker: Worker) -> None:
        self.held = held
        self.worker = worker
        self.connection = worker.node.incarnation, worker.node.connection
        self.done: Done | None = None


class Worker:
    """A worker is one CPU of a node, and has an index that is unique in the cluster."""

    def __init__(self, index: int, node: Node) -> None:
        self.index = index
        self.node = node
        self.queue: deque[Task] = deque()  # The first is running, and the rest were sent ahead.
        self.serving: Task | None = None  # A task with several CPUs that occupies it, but runs on another worker.
        self.draft: Assign | None = None  # Further attempts can join this message until the turn ends.
        self.streams = 0
        self.claim: Claim | None = None
        self.parents: list[Task] = []  # Tasks that have been set aside, and run on beside its queue.
        self.resumed: set[Task] = set()  # Those with no unfinished children, which occupy it again.

    @property
    def is_idle(self) -> bool:
        return not (self.queue or self.serving or self.resumed or self.claim)

    def shuns(self, needs: Requirements, among: Container[Task] | None = None) -> bool:
        """Say whether such a task must stay away, because of the parents here, or of those `among` some tasks.

        One that is deeper than all of them never must, so the deepest can always run. Any other would add to their
        number, might need a value in a runner that one of them is in, or would slow a rank that is not waiting at all.
        """
        groups = [task.group for task in self.parents if among is None or task in among]
        crowded = needs.resident or len(groups) >= PARENTS_PER_WORKER or any(group.gang for group in groups)
        return crowded and any(len(needs.ancestors) <= len(group.needs.ancestors) for group in groups)


class Node:
    """A node has a liveness, which says whether it is there, and apart from that it may be unwanted."""

    def __init__(self, row: NodeRow, now: float) -> None:
        self.name = row.name
        self.remote = row.remote
        self.incarnation = row.incarnation
        self.restarts = row.restarts
        self.machine = row.machine
        self.labels = tuple(row.labels)
        self.workers = [Worker(index, self) for index in row.indexes]

        self.liveness = STARTING
        self.cause = ""  # Why it is not healthy.
        self.never_joined = False  # The cause is why it has not once reached the head.
        self.since = self.heard = now
        self.quarantine = row.quarantine
        self.quarantine_ends = math.inf
        self.paused = row.paused
        self.draining = ""
        self.returns = False  # It is draining only to be restarted, so the tasks that are pinned to it wait.
        self.was_released = row.is_resting  # It has given back its allocation, and has not joined since.
        self.is_resting = row.is_resting  # It was released, and Slurm has not been asked for it again.
        self.is_pending = False  # Slurm accounts for its silence.
        self.connection = 0
        self.past_incarnations: deque[int] = deque(maxlen=16)
        self.succeeded = 0.0  # When a task last succeeded on it.
        self.strikes = 0  # How many tasks since then have failed on it and succeeded elsewhere.

        self.idle = dict.fromkeys(reversed(self.workers))  # The last is used first, since its runner is warm.
        self.holders: dict[Task, None] = {}  # Tasks that have some of its GPUs or memory, or a share of a limit.
        self.gpus = Cards()
        self.gpus.update(row.machine.cards if row.machine else ())
        self.worked = now  # A task last left it at this time.
        self.bucket: int | None = None  # `Assignments` files the nodes with idle workers by their load.

        self.pids: Sequence[int | None] = ()
        self.can_lease = not row.remote
        self.health: Health | None = None
        self.loads: deque[float] = deque(maxlen=_LOADS_KEPT)

    @property
    def state(self) -> str:
        if self.liveness != HEALTHY:
            return IDLE if self.is_resting else self.liveness
        if self.draining:
            return DRAINING
        if self.paused:
            return PAUSED
        return QUARANTINED if self.quarantine else HEALTHY

    @property
    def takes_pinned(self) -> bool:
        """Say whether tasks that can run nowhere else may start on it."""
        return self.liveness == HEALTHY and not (self.returns or self.paused)

    @property
    def reason(self) -> str:
        return f"never joined: {self.cause}" if self.never_joined else self.cause

    @property
    def complaint(self) -> str:
        """Say why it is absent or unwanted, if it is."""
        return self.reason or self.draining or self.quarantine

    @property
    def peer(self) -> Peer:
        return Peer(self.name, self.machine.address if self.machine else "")

    def is_among(self, places: Sequence[str]) -> bool:
        """Say whether its name or one of its labels is listed."""
        return self.name in places or any(label in places for label in self.labels)

    def free_memory(self, lenders: Sequence[int] = ()) -> int:
        """Count the bytes that nobody has reserved, or only the tasks with these ids."""
        taken = sum(task.memory for task in self.holders if task.id not in lenders)
        return self.machine.memory - taken if self.machine else 0

    def tasks(self) -> list[Task]:
        return [task for worker in self.workers for task in (*worker.parents, *worker.queue)]

    def row(self) -> NodeRow:
        indexes = [worker.index for worker in self.workers]
        quarantine = self.quarantine if self.quarantine_ends == math.inf else ""
        return NodeRow(
            self.name, self.remote, indexes, self.incarnation, self.restarts, quarantine, self.machine, self.paused,
            self.is_resting, self.labels,
        )  # fmt: skip

"""The core holds jobs, tasks, workers and nodes in memory in these forms, and lets a task make only these moves."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from clusterctl.base.limits import GIB, PARENTS_PER_WORKER, PREFETCH_SECONDS, PREFETCH_TASKS
from clusterctl.base.units import format_size
from clusterctl.core.gpus import Cards
from clusterctl.core.rows import (
    DEAD,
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
from clusterctl.protocol.codec import Message
from clusterctl.protocol.node import Assign, Done, Health, HeldAttempt, Peer
from clusterctl.protocol.stored import (
    CALL,
    CANCELLED,
    COMMAND,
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
    GpuNeed,
    Metric,
    Options,
    Share,
    Spec,
    Value,
)

# Only the core knows these states. Everyone else sees the one of the five public states that `PUBLIC` gives.
SENT_AHEAD = "sent ahead"  # The task is queued on a worker, behind a running one.
RETRACTING = "retracting"  # The task was sent ahead, and its node has been told to give it up.
STOPPING = "stopping"  # The task has started, and is to end with its `stop_error`.
WITHDRAWN = "withdrawn"  # The task is to end with its `stop_error`, unless a node turns out to be running it.
PARKED = "parked"  # The task is a rank whose attempt has ended, and it waits for the rest of its gang.

MOVES = {
    WAITING: {SENT_AHEAD, RUNNING, WITHDRAWN, DONE, FAILED, CANCELLED},  # It is done at once if it needs no runner.
    SENT_AHEAD: {RUNNING, RETRACTING, WAITING},
    RETRACTING: {STOPPING, WITHDRAWN},
    WITHDRAWN: {RETRACTING, STOPPING, FAILED, CANCELLED},
    RUNNING: {STOPPING, PARKED, WAITING, DONE, FAILED, CANCELLED},
    STOPPING: {WAITING, DONE, FAILED, CANCELLED},  # It waits again only if its whole gang is retried.
    PARKED: {STOPPING, WAITING, DONE, FAILED, CANCELLED},
    DONE: {WAITING},  # Its value was lost with a node.
    FAILED: set(),
    CANCELLED: set(),
}
PUBLIC = {
    **{state: state for state in STATES},
    **dict.fromkeys((SENT_AHEAD, RETRACTING, WITHDRAWN), WAITING),
    **dict.fromkeys((STOPPING, PARKED), RUNNING),
}
# Every task moves several times, so one look-up both checks a move and says how it changes the job's counts.
_PUBLIC_MOVES = {old: {new: (PUBLIC[old], PUBLIC[new]) for new in MOVES[old]} for old in MOVES}
UNSTARTED = frozenset(state for state in MOVES if PUBLIC[state] == WAITING)
STARTED = frozenset(state for state in MOVES if PUBLIC[state] == RUNNING)
UNSETTLED = UNSTARTED | STARTED
UNPLACED = frozenset((WAITING, WITHDRAWN))
# This gives the state that a task moves to when it is told to stop. A task in any other state ignores the order.
STOPPED = {WAITING: WITHDRAWN, SENT_AHEAD: RETRACTING, RUNNING: STOPPING, PARKED: STOPPING}

# The calls that were submitted before a task take up this many of the lowest bits of its order.
ORDER_BITS = 40
# One slow call should not be remembered for long.
_SLOWEST_SECONDS = 10 * PREFETCH_SECONDS
_LOADS_KEPT = 16

# This makes a named tuple from all of its fields in half the time, which matters for those that every task has.
new_tuple = tuple.__new__


class Job:
    """A job is in memory while it is unfinished, or has tasks there."""

    def __init__(self, row: JobRow, changed: dict[int, Job]) -> None:
        self.id = row.id
        self.opening = row  # Only the fields that never change are read from this.
        self.changed = changed  # These jobs are to be recorded in this turn.
        self.counts = dict(zip(STATES, row.counts, strict=True))
        self.counts[WAITING] += self.counts[RUNNING]  # No task counts as running until a node says so.
        self.counts[RUNNING] = 0
        self.fed = row.fed
        self.early: set[int] = set()  # These tasks lie beyond `fed`, and were loaded because someone named them.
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
        self.served = 0  # This is the id of the latest attempt that was given a worker of its own.
        self.awaits = list(row.after)  # These jobs are not yet known to have succeeded.
        self.gated: list[Task] = []  # These tasks wait for that, or for the end of its pause.
        self.holder = row.id if row.owner else KEPT  # This holds each of its handles at first.
        self.loaded = 0  # This many of its tasks are in memory.
        self.named: set[int] = set()  # While it is held back, its calls name these specs.
        self.nodes: set[str] = set()  # These have been sent its functions.
        self.may_hold_others = False  # Its client may hold handles of other jobs.
        self.slots: dict[Task, int] = {}  # Each running task has a number here if its command has `{%}`.
        self.durations: dict[str, DurationEstimate] = {}

    @property
    def size(self) -> int:
        return sum(self.counts.values())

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
        counts = tuple(self.counts.values())
        changing = counts, self.fed, self.open, self.finished, self.failed_round, self.error, self.removed
        opening = self.opening
        later = opening.newest, opening.after, self.first_failure, opening.parent
        latest = self.cpu_seconds, self.peak_bytes, self.steering, opening.is_debugging, self.last_start
        return JobRow._make((*opening[:7], *changing, *later, *latest, opening.submitter))


class DurationEstimate:
    """This tracks how long a job's calls of one function take, and so how many a worker may be sent ahead."""

    def __init__(self) -> None:
        self.seconds: float | None = None

    def measure(self, seconds: float) -> None:
        if seconds > _SLOWEST_SECONDS:
            seconds = _SLOWEST_SECONDS
        self.seconds = seconds if self.seconds is None else 0.8 * self.seconds + 0.2 * seconds

    def depth(self) -> int:
        return 0 if self.seconds is None else min(PREFETCH_TASKS, int(PREFETCH_SECONDS / (self.seconds + 1e-9)))


class Requirements(NamedTuple):
    """This is what a task needs of a node and a worker. Tasks with equal requirements share a queue."""

    cpus: int
    gpus: GpuNeed | None
    memory: int
    python: str = ""
    job: int = 0  # This job has queues of its own, because it has a limit or is to get a fair share.
    node: str | None = None
    worker: int | None = None
    among: frozenset[int] | None = None  # Its per-worker inputs exist on these workers.
    devices: tuple[str, ...] = ()  # Its resident input's runner has these GPUs.
    avoid: str = ""  # Its last attempt failed on this node.
    ranks: tuple[int | str, ...] = ()
    ancestors: tuple[int, ...] = ()  # It may use the GPUs and memory of these tasks.
    resident: bool = False  # It makes or takes a value that lives in a runner.
    borrows: tuple[int, ...] = ()  # It takes the values of these tasks, and so may use the GPUs that those keep.
    places: tuple[str, ...] = ()  # Its node has one of these names or labels.
    uses: tuple[Share, ...] = ()

    @classmethod
    def of(cls, options: Options, nodes: Container[str], ranks: Sequence[int | str] = ()) -> Requirements:
        """Give the requirements that follow from a spec alone, in a cluster that has nodes of those names."""
        gpus, on = options.gpu_need, options.on
        size = options.cpus, gpus if gpus.cards else None, options.memory
        needs = cls(*size, ranks=tuple(ranks), resident=options.resident, uses=tuple(options.uses))
        if not isinstance(on, str):
            return needs._replace(worker=on)
        return needs._replace(node=on) if on in nodes else needs._replace(places=tuple(on.split(",")))

    @property
    def shares(self) -> list[Share]:
        """Give what it uses of each limit, or for a gang what all its ranks do."""
        return [Share(name, amount * (len(self.ranks) or 1)) for name, amount in self.uses]

    @property
    def pin(self) -> int | str | None:
        """Give the worker or else the node that the task must run on, if there is one."""
        return self.node if self.worker is None else self.worker

    @property
    def pins(self) -> Sequence[int | str]:
        """Give that, or for a gang the pin of each rank."""
        return self.ranks if self.ranks or self.pin is None else [self.pin]

    def shortfall(self, node: Node, times: int = 1) -> str:
        """Say why the node could not take that many such tasks even if it were idle, or nothing if it could."""
        if self.places and not node.is_among(self.places):
            return f"must run on {' or '.join(self.places)}, which leaves out {node.name}"
        machine = node.machine
        if machine is None:
            return ""
        if self.cpus * times > len(node.workers):
            return f"needs {self.cpus * times} CPUs, and {node.name} has {len(node.workers)}"
        if (gpus := self.gpus) and not node.gpus.could_fit(gpus, times):
            sizes = [card.size for card in node.gpus.cards]
            if gpus.size and sizes:
                each = f"{times} times " * (times > 1) + f"{format_size(gpus.size)} on {gpus.cards} GPU(s)"
                return f"needs {each}, and {node.name} has {', '.join(map(format_size, sizes))}"
            return f"needs {gpus.cards * gpus.share * times:g} GPU(s), and {node.name} has {len(sizes)}"
        if self.memory * times > machine.memory:
            wanted, there = self.memory * times / GIB, machine.memory / GIB
            return f"needs {wanted:.1f} GiB of memory, and {node.name} has {there:.1f} GiB"
        if self.python and self.python != machine.python:
            return f"comes from Python {self.python}, and {node.name} has Python {machine.python}"
        if self.among is not None and not any(worker.index in self.among for worker in node.workers):
            return f"takes a per-worker value that no worker of {node.name} has"
        return ""

    def fits(self, node: Node, times: int = 1, ending: Iterable[Task] = ()) -> bool:
        """Say whether a node has the GPUs and memory free for that many such tasks, once some tasks have ended."""
        ids = [task.id for task in ending]
        if self.gpus and not node.gpus.fit(self.gpus, times, self.reserved_on(node, ids), self.devices):
            return False
        return self.memory * times <= node.free_memory((*self.ancestors, *ids))

    def reserved_on(self, node: Node, ending: Container[int] = ()) -> dict[str, float]:
        """Give the share of each of a node's cards that such a task cannot have."""
        return node.gpus.reserved(self.ancestors, self.borrows, ending)

    def may_be_pinned_to(self, node: Node) -> bool:
        """A node that takes no more work must still take the children of the tasks that it is waiting for."""
        return node.takes_pinned or (node.liveness == HEALTHY and self.has_ancestor_on(node))

    def has_ancestor_on(self, node: Node) -> bool:
        """Say whether an ancestor is there, or a rank of an ancestor's gang, which waits just as long."""
        ranks = (rank for task in node.tasks() for rank in task.group.gang or [task])
        return bool(self.ancestors) and any(rank.id in self.ancestors for rank in ranks)


class TaskGroup:
    """A task group holds a spec, and what follows from it for each of its tasks."""

    def __init__(self, spec: Spec, job: Job, fair: bool, nodes: Container[str]) -> None:
        options = spec.options
        self.spec = spec
        self.options = options
        self.job = job
        self.inputs = tuple(spec.inputs)
        self.runs = spec.kind in (CALL, TARGET, COMMAND)
        self.per_worker = spec.kind in (EACH, PACK)
        self.gang: list[Task] | None = [] if self.runs and spec.ranks else None
        self.ranks_out = 0  # This many ranks of its gang have an attempt that has yet to end.
        self.abandoned: Error | None = None  # This says why the rest of its gang will not start.
        # Such a task's start is recorded before it is sent, and it never runs again for the sake of a lost value.
        self.once = options.at_most_once or self.gang is not None or options.stream is not None
        # Such a task's inputs are needed for as long as its value is, since that is built from them again and again.
        self.lasting = self.per_worker or (options.resident and options.pure and not self.once)
        self.reserves = bool(options.memory or options.gpu_need.cards or options.uses)
        wide = options.cpus > 1 or self.reserves
        paced = options.max_parallel or options.delay
        self.prefetches = not (self.once or wide or paced or options.fresh or spec.watched)
        self.memories = [options.memory]  # Each kill for memory moves a task on to the next of these.
        while 0 < self.memories[-1] < options.most_memory:
            self.memories.append(min(2 * self.memories[-1], options.most_memory))
        self.is_checked = True  # Its options have been compared with what the cluster has.
        self.numbered = spec.kind == COMMAND and spec.code == SLOT_MARK.encode()  # Its command has `{%}`.
        self.plain = self.runs and self.gang is None and options.stream is None and not options.round
        self.duration = job.durations.setdefault(spec.name, DurationEstimate())
        self.holders: tuple[tuple[int, ...], ...] = ((job.holder,),) * (options.outputs or 1)
        self.needs = Requirements.of(options, nodes, spec.ranks)
        self.steer(fair)
        self.troubled: dict[str, float] = {}  # Each of these nodes last failed to stage one of its tasks at that time.
        self.users = 0  # This many of its tasks are in memory.
        self.defined = False  # Its client may submit more calls of it.
        self.nodes: set[str] = set()  # These have been sent its spec.

    def is_at_limit(self) -> bool:
        return 0 < self.max_parallel <= self.job.counts[RUNNING]

    def delay_left(self, now: float) -> float:
        """Count the seconds until its job may start another task. A clock that was set back adds none."""
        waited = now - self.job.last_start
        return self.options.delay - waited if 0 <= waited < self.options.delay else 0.0

    def steer(self, fair: bool) -> None:
        """Work out its place in the order of work, and what its tasks need, as its job is steered now."""
        spec, parent, (_, priority, max_parallel) = self.spec, self.job.opening.parent, self.job.steering
        own = self.options.priority + (parent.priority if parent else 0)
        self.priority = own if priority is None else priority
        # One step of priority outweighs any depth, and one of depth all the calls that there will ever be. Deeper tasks
        # go first, so that parents are finished before more are begun.
        origin = self.job.opening.origin
        ancestors = (*origin.above, *origin.ancestors) if origin else tuple(spec.ancestors)
        self.head_start = (self.priority << 48) + (len(ancestors) << ORDER_BITS)
        self.max_parallel = 0 if spec.ranks else max_parallel or self.options.max_parallel
        python = spec.environment.python
        if spec.environment.software:  # Any node can be sent that version, unless the packages are a parent's.
            python = parent.python if parent else ""
        job = self.job.id if fair or self.max_parallel or self.options.delay else 0
        self.needs = self.needs._replace(python=python, job=job, ancestors=ancestors)


class Batch:
    """A batch counts the tasks in memory that were recorded together, since they are deleted together."""

    def __init__(self, row: BatchRow) -> None:
        self.first, self.order, self.submitted, _ = row
        self.size = len(row.calls)
        self.loaded = 0


class Task:
    """A task's own methods write its life cycle, and `ValueTable` writes what concerns values."""

    __slots__ = (
        "attempts", "batch", "blockers", "chained", "cpu_seconds", "error", "finished", "freed", "gpus", "group",
        "heirs", "history", "holders", "home", "id", "inputs", "job", "keyed", "lineage", "metrics", "node", "order",
        "payload", "peak_bytes", "peak_gpu_bytes", "queued", "read", "run", "seconds", "solo", "sources", "started",
        "state", "stop_error", "tied", "values", "worker",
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
        self.queued: Requirements | None = None  # This names the ready queue that it is in.
        self.solo = False  # It must not be sent ahead.
        self.chained = False  # It has been sent behind the task that it waits for, which is tried only once.
        self.worker: Worker | None = None
        self.gpus: Sequence[str] = ()
        self.home: int | None = None  # This worker holds its resident value, or its start there was recorded.
        self.run = self.attempts = 0  # `run` is the id of its latest attempt.
        self.node = ""
        self.started = self.seconds = self.finished = self.cpu_seconds = 0.0
        self.peak_bytes = self.peak_gpu_bytes = 0
        self.metrics: Sequence[Metric] = ()
        self.stop_error: Error | None = None
        self.error: Error | None = None
        self.values: Sequence[Value] = ()

        # `ValueTable` writes these, and empties `values` when it frees them.
        self.sources: Sequence[int] = ()  # These are its inputs, and what the per-worker ones stand for.
        self.blockers: set[int] | None = None  # These sources are not ready.
        self.tied = False  # Some source cannot simply travel with it, and so has a say in where it runs.
        self.keyed = False  # Some value of it is in a store or a runner.
        self.holders = group.holders
        self.read = False  # Someone has seen its value, so a second run could contradict that.
        self.lineage = False  # It counts among its sources' heirs.
        self.heirs = 0  # This many settled tasks would need it in order to run again.
        self.freed = False

    def handles(self) -> range:
        return range(self.id, self.id + len(self.holders))

    @property
    def memory(self) -> int:
        """Give the bytes that its present or next attempt reserves."""
        return self.group.memories[len(self.growths()) if self.history else 0]

    def growths(self) -> list[Event]:
        """List the kills after which it was given more memory. They count against neither its retries nor a node."""
        kills = [
            event for event in self.history if event.what == ERRED and event.error and event.error.kind == "memory"
        ]
        return kills[: len(self.group.memories) - 1]

    def grows_after(self, error: Error | None) -> bool:
        return error is not None and error.kind == "memory" and self.memory < self.group.memories[-1]

    def self_contained(self) -> bool:
        """Say whether its row is all there is to it, so that it need not stay in memory."""
        settled = self.state not in UNSETTLED
        return self.job.holder == KEPT and settled and not self.keyed and self.holders == self.group.holders

    def may_have_started(self) -> bool:
        """Say whether it has started before, or is with a node that was given up and may still be running."""
        return bool(self.attempts or (self.run and not self.worker))

    def move(self, state: str) -> None:
        """Make one of the `MOVES`, which also takes it out of its ready queue. Any other raises `KeyError`."""
        before, after = _PUBLIC_MOVES[self.state][state]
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
        if self.group.once:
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
        _, _, self.seconds, _, _, _, self.cpu_seconds, self.peak_bytes, self.metrics, self.peak_gpu_bytes = report
        job = self.job
        job.cpu_seconds += self.cpu_seconds
        if self.peak_bytes > job.peak_bytes:
            job.peak_bytes = self.peak_bytes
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
        self.home, self.cpu_seconds, self.peak_bytes, self.metrics, self.peak_gpu_bytes = None, 0.0, 0, (), 0
        if self.state != WAITING:
            self.move(WAITING)

    def settle(self, values: Sequence[Value], error: Error | None, now: float) -> None:
        self.values, self.error, self.finished = values, error, now
        self.move(DONE if error is None else CANCELLED if error.kind == "cancelled" else FAILED)

    def row(self) -> Message:
        """Give the fields of its `Progress` as a plain tuple, which is quicker to make."""
        life = FREED if self.freed else ON_DISK if self.job.holder == KEPT and self.self_contained() else IN_MEMORY
        holders = None if self.freed or self.holders is self.group.holders else self.holders
        state, attempts, run = PUBLIC[self.state], self.attempts, 0
        if state == RUNNING and self.group.once:
            run = self.run
        elif state == RUNNING:  # A new head finds such a task again by asking the nodes.
            state, attempts = WAITING, attempts - 1
        detail = None
        notable = self.error or holders or self.history or self.read or self.stop_error or self.metrics
        if notable or self.peak_gpu_bytes or self.home is not None:
            attempt = run, self.home, self.gpus, self.metrics, self.peak_gpu_bytes
            detail = Detail(self.error, holders, self.history, self.read, self.stop_error, *attempt)
        cpu, peak = self.cpu_seconds, self.peak_bytes
        return self.id, state, life, self.node, attempts, self.seconds, self.finished, self.values, detail, cpu, peak

    def restore(self, row: Progress, now: float) -> None:
        """Take up what was recorded. Its job has counted it already, though as waiting if it was running."""
        _, state, _, self.node, self.attempts, self.seconds, self.finished, self.values, detail = row[:9]
        self.cpu_seconds, self.peak_bytes = row.cpu_seconds, row.peak_bytes
        if detail:
            self.error, holders, self.history, self.read, self.stop_error, self.run, self.home = detail[:7]
            self.gpus, self.metrics, self.peak_gpu_bytes = detail[7:]
            self.holders = tuple(map(tuple, holders)) if holders else self.holders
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
        self.serving: Task | None = None  # This wide task occupies it, but runs on another worker.
        self.draft: Assign | None = None  # Further attempts can join this message until the turn ends.
        self.streams = 0
        self.claim: Claim | None = None
        self.parents: list[Task] = []  # These have been set aside, and run on beside its queue.
        self.resumed: set[Task] = set()  # These of them have no unfinished children, and so occupy it again.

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
        self.cause = ""  # This says why it is not healthy.
        self.never_joined = False  # The cause is why it has not once reached the head.
        self.since = self.heard = now
        self.quarantine = row.quarantine
        self.quarantine_ends = math.inf
        self.paused = row.paused
        self.draining = ""
        self.returns = False  # It is draining only to be restarted, so the tasks that are pinned to it wait.
        self.was_released = row.is_resting  # It has given back its allocation, and has not been here since...
        self.is_resting = row.is_resting  # ...nor been asked for.
        self.is_pending = False  # Slurm accounts for its silence.
        self.connection = 0
        self.past_incarnations: deque[int] = deque(maxlen=16)
        self.succeeded = 0.0
        self.strikes = 0

        self.idle = dict.fromkeys(reversed(self.workers))  # The last is used first, since its runner is warm.
        self.holders: dict[Task, None] = {}  # These tasks have some of its GPUs or memory, or a share of a limit.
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
        return DRAINING if self.draining else PAUSED if self.paused else QUARANTINED if self.quarantine else HEALTHY

    @property
    def is_dead(self) -> bool:
        return self.liveness == DEAD

    @property
    def takes_pinned(self) -> bool:
        """Say whether tasks that can run nowhere else may start on it."""
        return self.liveness == HEALTHY and not (self.returns or self.paused)

    @property
    def reason(self) -> str:
        return f"never joined: {self.cause}" if self.never_joined else self.cause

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
        history = self.incarnation, self.restarts, quarantine
        return NodeRow(
            self.name, self.remote, indexes, *history, self.machine, self.paused, self.is_resting, self.labels
        )

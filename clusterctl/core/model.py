"""Jobs and tasks, as the head holds them in memory.

Nodes and workers, as the head knows them.

Everything the head knows, and what the present turn has yet to record and send.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from clusterctl.base.limits import PREFETCH_SECONDS, PREFETCH_TASKS
from clusterctl.core.rows import FREED, IN_MEMORY, ON_DISK, BatchRow, Detail, JobRow, NodeRow, Progress
from clusterctl.protocol.client import Notice
from clusterctl.protocol.codec import Message
from clusterctl.protocol.model import (
    CALL,
    CANCELLED,
    COMMAND,
    DONE,
    EACH,
    FAILED,
    KEPT,
    PACK,
    RUNNING,
    SLOT_MARK,
    STATES,
    TARGET,
    WAITING,
    Call,
    Error,
    Event,
    Settings,
    Spec,
    Value,
)
from clusterctl.protocol.node import Assign, Health, Peer

if TYPE_CHECKING:
    from clusterctl.core.queues import ReadyQueue, Requirements

MOVES = {
    WAITING: {RUNNING, DONE, FAILED, CANCELLED},  # Done at once if it needs no runner.
    RUNNING: {DONE, FAILED, CANCELLED, WAITING},
    DONE: {WAITING},  # Its value was lost with a node.
    FAILED: set(),
    CANCELLED: set(),
}
UNSETTLED = frozenset((WAITING, RUNNING))
# One slow call should not be remembered for long.
_SLOWEST_SECONDS = 10 * PREFETCH_SECONDS
Holders = tuple[tuple[int, ...], ...]


class Job:
    def __init__(self, row: JobRow) -> None:
        self.id = row.id
        self.opening = row  # For what never changes.
        self.counts = dict(zip(STATES, row.counts, strict=True))
        self.counts[WAITING] += self.counts[RUNNING]  # Until a node says otherwise.
        self.counts[RUNNING] = 0
        self.fed = row.fed
        self.open = row.open
        self.finished = row.finished
        self.failed_round = row.failed_round
        self.error = row.error
        self.removed = row.removed
        self.holder = row.id if row.owner else KEPT  # Who holds its handles at first.
        self.loaded = 0  # Tasks in memory.
        self.nodes: set[str] = set()  # Those that have been sent its functions.
        self.slots: dict[Task, int] = {}  # The slot of each running task, if its command has `{%}`.
        self.paces: dict[str, DurationEstimate] = {}

    @property
    def size(self) -> int:
        return sum(self.counts.values())

    @property
    def unsettled(self) -> int:
        return self.counts[WAITING] + self.counts[RUNNING]

    @property
    def unfed(self) -> int:
        """Count the tasks that may start, but that are only in the journal as yet."""
        return 0 if self.error or self.open else self.size - self.fed

    def row(self) -> JobRow:
        counts = tuple(self.counts.values())
        changing = counts, self.fed, self.open, self.finished, self.failed_round, self.error, self.removed
        return JobRow._make(self.opening[:7] + changing)


class DurationEstimate:
    """How long a job's calls of one function take, and so how many a worker may be sent in advance."""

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

    def __init__(self, spec: Spec, job: Job) -> None:
        options = spec.options
        self.spec = spec
        self.options = options
        self.job = job
        self.inputs = tuple(spec.inputs)
        self.head_start = options.priority << 48  # More than there will ever be calls.
        self.runs = spec.kind in (CALL, TARGET, COMMAND)
        self.grouping = spec.kind in (EACH, PACK)
        self.gang: list[Task] | None = [] if self.runs and spec.ranks else None
        self.ranks_out = 0  # Those of its gang whose attempt has yet to end.
        self.abandoned: Error | None = None  # Why the rest of its gang will not start.
        # Its start is journalled before it is sent, and it is never run again for the sake of a lost value.
        self.once = options.at_most_once or self.gang is not None or options.stream is not None
        # Its inputs are needed for as long as its value is, since that is built from them again and again.
        self.lasting = self.grouping or (options.resident and options.pure and not self.once)
        wide = options.cpus > 1 or options.gpus or options.memory
        self.prefetches = not (self.once or wide or options.fresh or options.max_parallel)
        self.numbered = spec.kind == COMMAND and spec.code == SLOT_MARK.encode()  # Each running task has a slot.
        self.plain = self.runs and self.gang is None and options.stream is None and not options.round
        self.pace = job.paces.setdefault(spec.name, DurationEstimate())
        self.holders: Holders = ((job.holder,),) * (options.outputs or 1)
        self.needs: Requirements | None = None
        self.users = 0
        self.defined = False  # Its client may submit more calls of it.
        self.nodes: set[str] = set()  # Those that have been sent it.


class Batch:
    """Calls that were journalled together, and are deleted together."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.loaded = 0


class Task:
    __slots__ = (
        "attempts", "batch", "blockers", "error", "finished", "followed", "freed", "gpus", "heirs", "history",
        "holders", "home", "id", "inputs", "job", "keyed", "lane", "lent", "lineage", "node", "payload", "rank", "read",
        "recipe", "run", "seconds", "solo", "sources", "started", "state", "stopping", "tied", "values", "worker",
    )  # fmt: skip

    def __init__(self, id: int, recipe: TaskGroup, batch: Batch, call: Call, order: int) -> None:
        self.id = id
        self.job = recipe.job
        self.recipe = recipe
        self.batch = batch
        self.payload = call.payload
        self.state = WAITING
        self.history: Sequence[Event] = ()

        # Waiting.
        self.inputs = (*recipe.inputs, *call.inputs) if call.inputs else recipe.inputs
        self.sources: Sequence[int] = ()  # Its inputs, and what those that are groups stand for.
        self.blockers: set[int] | None = None  # Sources that are not ready.
        self.followed = False  # It has been sent behind the task that it waits for, which is tried only once.
        self.tied = False  # Some source cannot simply travel with it, and so has a say in where it runs.
        self.rank = order - recipe.head_start  # Lower goes first.
        self.lane: ReadyQueue | None = None
        self.solo = False  # It must not be sent ahead.

        # Running.
        self.worker: Worker | None = None  # While it is still waiting: it has been sent ahead.
        self.lent: Sequence[Worker] = ()  # The further workers that a wide task occupies.
        self.gpus: Sequence[str] = ()
        self.home: int | None = None
        self.run = self.attempts = 0
        self.stopping: Error | None = None
        self.node = ""
        self.started = self.seconds = self.finished = 0.0

        # Settled.
        self.values: Sequence[Value] = ()
        self.keyed = False  # Some value of it is in a store or a runner.
        self.error: Error | None = None
        self.holders = recipe.holders
        self.read = False  # Someone has seen its value, so a second run could contradict that.
        self.lineage = False  # It counts among its sources' heirs.
        self.heirs = 0  # Settled tasks that would need this one in order to run again.
        self.freed = False

    def handles(self) -> range:
        return range(self.id, self.id + len(self.holders))

    def self_contained(self) -> bool:
        """Whether its row is all there is to it, so that it need not stay in memory."""
        settled = self.state not in UNSETTLED
        return self.job.holder == KEPT and settled and not self.keyed and self.holders == self.recipe.holders

    def row(self) -> Message:
        """The fields of a `Progress`, which is slower to make."""
        life = FREED if self.freed else ON_DISK if self.job.holder == KEPT and self.self_contained() else IN_MEMORY
        holders = None if self.freed or self.holders is self.recipe.holders else self.holders
        # Any other task that is running is found again by asking the nodes.
        recorded = self.state == RUNNING and self.recipe.once
        detail = None
        if self.error or holders or self.history or self.read or self.stopping or self.home is not None:
            run = self.run if recorded else 0
            detail = Detail(self.error, holders, self.history, self.read, self.stopping, run, self.home, self.gpus)
        state, attempts = self.state, self.attempts
        if state == RUNNING and not recorded:
            state, attempts = WAITING, attempts - 1
        return self.id, state, life, self.node, attempts, self.seconds, self.finished, self.values, detail

    def restore(self, row: Progress) -> None:
        _, self.state, _, self.node, self.attempts, self.seconds, self.finished, self.values, detail = row
        if detail:
            self.error, holders, self.history, self.read, self.stopping, self.run, self.home, self.gpus = detail
            self.holders = tuple(map(tuple, holders)) if holders else self.holders


STARTING, HEALTHY, SUSPECT, DEAD = "starting", "healthy", "suspect", "dead"
DRAINING, QUARANTINED = "draining", "quarantined"
LOADS_KEPT = 16


class Worker:
    def __init__(self, index: int, node: Node) -> None:
        self.index = index
        self.node = node
        self.queue: deque[Task] = deque()  # The first is running, and the rest were sent ahead.
        self.serving: Task | None = None  # A wide task that runs on another worker.
        self.draft: Assign | None = None  # This turn's message, which further runs can join.
        self.streams = 0


class Node:
    def __init__(self, row: NodeRow, now: float) -> None:
        self.name = row.name
        self.remote = row.remote
        self.incarnation = row.incarnation
        self.restarts = row.restarts
        self.machine = row.machine
        self.workers = [Worker(index, self) for index in row.indexes]

        # Whether it is there, and apart from that whether it is wanted.
        self.liveness = STARTING
        self.reason = ""
        self.since = self.heard = now
        self.quarantine = row.quarantine
        self.draining = ""
        self.returns = False  # It is draining only to be restarted, so the tasks that are pinned to it wait.
        self.connection = 0
        self.past_incarnations: deque[int] = deque(maxlen=16)
        self.succeeded = 0.0
        self.strikes = 0

        self.idle = dict.fromkeys(reversed(self.workers))  # The last is used first, since its runner is warm.
        self.taken_gpus: set[str] = set()
        self.filled_gpus: Sequence[str] = ()
        self.taken_memory = 0
        self.shelf: int | None = None  # Where `Vacancies` has it.

        self.pids: Sequence[int | None] = ()
        self.health: Health | None = None
        self.loads: deque[float] = deque(maxlen=LOADS_KEPT)

    @property
    def state(self) -> str:
        if self.liveness != HEALTHY:
            return self.liveness
        return DRAINING if self.draining else QUARANTINED if self.quarantine else HEALTHY

    @property
    def peer(self) -> Peer:
        return Peer(self.name, self.machine.address if self.machine else "")

    def free_gpus(self) -> list[str]:
        gpus = self.machine.gpus if self.machine else ()
        return [gpu for gpu in gpus if gpu not in self.taken_gpus and gpu not in self.filled_gpus]

    def tasks(self) -> list[Task]:
        return [task for worker in self.workers for task in worker.queue]

    def row(self) -> NodeRow:
        indexes = [worker.index for worker in self.workers]
        return NodeRow(self.name, self.remote, indexes, self.incarnation, self.restarts, self.quarantine, self.machine)


Outgoing = tuple[str | int, Message]  # To a node or the head's own store by name, or to a client by its job.
NOTICES_KEPT = 200
_RUNS_PER_HEAD = 1 << 40
# Makes a named tuple from all of its fields in half the time, which matters for those that every task has.
made = tuple.__new__


class Changes:
    """What the journal must hold before the turn's messages may leave."""

    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        self.tasks: dict[int, Task] = {}
        self.nodes: dict[str, Node | None] = {}
        self.specs: dict[int, Spec | None] = {}
        self.batches: dict[int, BatchRow | None] = {}
        self.durable = False  # A job has been accepted, so the changes must also survive a power cut.

    def __bool__(self) -> bool:
        return bool(self.jobs or self.tasks or self.nodes or self.specs or self.batches)


class State:
    def __init__(self, settings: Settings, epoch: int, order: int, now: float) -> None:
        self.settings = settings
        self.epoch = epoch  # Counts the heads that this record has had.
        self.order = order  # Counts the calls ever submitted.
        self.now = now
        self.jobs: dict[int, Job] = {}
        self.active: dict[int, Job] = {}  # Those that have not finished.
        self.recipes: dict[int, TaskGroup] = {}
        self.tasks: dict[int, Task] = {}
        self.nodes: dict[str, Node] = {}
        self.workers: dict[int, Worker] = {}
        self.agenda: deque[Task] = deque()  # Waiting tasks whose situation has changed.
        self.changes = Changes()
        # Letting go of small values is recorded at the next tick, by when most can be deleted a batch at a time.
        # A head that dies before that merely keeps them until their client ends.
        self.released: dict[int, Task] = {}
        self.emptied: list[int] = []  # Batches with no task left.
        self.ended: deque[Job] = deque()  # Their runners have yet to be told.
        self.outbox: list[Outgoing] = []
        self.notices: deque[Notice] = deque(maxlen=NOTICES_KEPT)
        self.fresh_notices: list[Notice] = []
        self.settled = 0
        self._run = epoch * _RUNS_PER_HEAD

    def new_run(self) -> int:
        self._run += 1
        return self._run

    def move(self, task: Task, state: str) -> None:
        assert state in MOVES[task.state], f"{task.state} to {state}"
        job = task.job
        counts = job.counts
        counts[task.state] -= 1
        counts[state] += 1
        task.state = state
        self.changes.jobs[job.id] = job

    def save(self, task: Task) -> None:
        self.changes.tasks[task.id] = task

    def catch_up(self) -> None:
        """Add what could wait to this turn's changes."""
        self.changes.tasks.update((id, task) for id, task in self.released.items() if task.batch.loaded)
        self.changes.batches.update(dict.fromkeys(self.emptied))
        self.released, self.emptied = {}, []

    def remember(self, task: Task, what: str, node: str = "", error: Error | None = None) -> None:
        brief = error and error._replace(traceback="", pickled=b"")
        task.history = (*task.history, Event(self.now, what, node, task.run, brief))
        self.save(task)

    def notice(self, subject: str, text: str) -> None:
        self.notices.append(Notice(self.now, subject, text))
        self.fresh_notices.append(self.notices[-1])

"""The plain data that passes through the core's door: rows to record, and what the core says of itself."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from clusterctl.protocol.codec import Message
from clusterctl.protocol.stored import Call, Error, Event, Machine, Metric, Notice, Parent, Spec, Steering, Value

# A task's `life`: its values are gone, or its row is all there is to it, or a new head must load it.
FREED, ON_DISK, IN_MEMORY = range(3)
# A node's liveness is one of the first four. Its state is the same, unless it is healthy but unwanted.
STARTING, HEALTHY, SUSPECT, DEAD = "starting", "healthy", "suspect", "dead"
DRAINING, PAUSED, QUARANTINED = "draining", "paused", "quarantined"
IDLE = "idle"  # It has given back its allocation, and counts as starting.
EARLY_END = Error("cancelled", "Stopped", "it was stopped early")  # Its task succeeds, with its metrics.
CANCELLATION = Error("cancelled", "Cancelled", "cancelled on request", "client")

# A message goes to a node or the head's own store by name, or to a client by its job.
Outgoing = tuple[str | int, Message]


# These are stored formats, so fields are added only at the end, and with defaults.


class Detail(NamedTuple):
    """The part of a task's progress that most tasks never have."""

    error: Error | None = None
    holders: Sequence[Sequence[int]] | None = None  # By output, and None means its job's default.
    history: Sequence[Event] = ()
    read: bool = False
    stop_error: Error | None = None
    run: int = 0
    home: int | None = None  # This worker runs it, or holds its resident value.
    gpus: Sequence[str] = ()
    metrics: Sequence[Metric] = ()
    peak_gpu_bytes: int = 0


class Progress(NamedTuple):
    """How far a task has come. One with no such row is waiting, or was cancelled with its job."""

    task: int
    state: str
    life: int
    node: str
    attempts: int
    seconds: float
    finished: float
    values: Sequence[Value]
    detail: Detail | None
    cpu_seconds: float = 0.0
    peak_bytes: int = 0


class BatchRow(NamedTuple):
    """Calls that were submitted together. Their tasks are numbered on from `first`."""

    first: int
    order: int  # This many calls were ever submitted before its first.
    submitted: float
    calls: Sequence[Call]


class JobRow(NamedTuple):
    """What is recorded of a job."""

    id: int
    name: str
    what: str
    token: str
    created: float
    owner: Sequence[int | float] = ()  # The `Owner` whose handles hold its values. Without one, they are kept.
    borrows: Sequence[int] = ()
    counts: Sequence[int] = (0, 0, 0, 0, 0)  # In the order of `STATES`.
    fed: int = 0  # This many of its tasks have been loaded into the core.
    open: bool = False  # Its client may submit more.
    finished: float = 0.0
    failed_round: int = 0
    error: Error | None = None  # Why the rest of it, or of that round, was cancelled.
    removed: bool = False
    newest: int = 0  # This was the highest job id when a kept job was sealed. Format 1 ends before it.
    after: Sequence[int] = ()  # It starts once these jobs have succeeded.
    first_failure: int = 0  # Its first error began in this task.
    parent: Parent | None = None
    cpu_seconds: float = 0.0
    peak_bytes: int = 0
    steering: Steering = Steering()
    is_debugging: bool = False
    last_start: float = 0.0  # This is kept only for a job that has a delay.
    submitter: Parent | None = None  # An attempt that may wait for it, though it is no child and outlasts that.

    @property
    def origin(self) -> Parent | None:
        """Give the attempt that opened it, if any did."""
        return self.parent or self.submitter

    @property
    def listed(self) -> bool:
        """Say whether users are shown the job. One without an owner does not exist for them until it is sealed."""
        return not self.removed and bool(self.owner or not self.open)

    @property
    def unsettled(self) -> int:
        return self.counts[0] + self.counts[1]

    @property
    def unsuccessful(self) -> int:
        return self.counts[3] + self.counts[4]


class NodeRow(NamedTuple):
    """What is recorded of a node."""

    name: str
    remote: bool
    indexes: Sequence[int] = ()
    incarnation: int = 0
    restarts: int = 0
    quarantine: str = ""
    machine: Machine | None = None
    paused: bool = False
    is_resting: bool = False  # It has given back its allocation.
    labels: Sequence[str] = ()


def job_state(counts: Sequence[int], open: bool) -> str:
    """Sum up the states of a job's tasks in one word."""
    waiting, running, done, failed, cancelled = counts
    if waiting or running or open:
        return "running" if running or done or failed or open else "waiting"
    if failed:
        return "failed"
    return "cancelled" if cancelled else "done"


class Storage(Protocol):
    """The record, as the core reads back what it has let go of. The core never writes to it."""

    def nodes(self) -> list[NodeRow]: ...
    def notices(self) -> list[Notice]: ...
    def jobs_ever(self) -> int: ...
    def live_jobs(self) -> list[JobRow]: ...
    def job(self, id: int) -> JobRow | None: ...
    def is_borrowed(self, job: int) -> bool: ...
    def specs(self, job: int) -> dict[int, Spec]: ...
    def spec(self, id: int) -> Spec | None: ...
    def live_batches(self, job: JobRow) -> list[tuple[int, int]]: ...
    def batch(self, task: int) -> BatchRow | None: ...
    def progress(self, first: int, end: int) -> dict[int, Progress]: ...


class Changes(NamedTuple):
    """The rows to record in one transaction. None stands for a row to delete."""

    jobs: Sequence[JobRow] = ()
    specs: Mapping[int, Spec | None] = {}
    tasks: Sequence[Message] = ()  # Each has the fields of a `Progress`.
    batches: Mapping[int, BatchRow | None] = {}
    nodes: Mapping[str, NodeRow | None] = {}
    notices: Sequence[Notice] = ()
    durable: bool = False  # A kept job has been sealed, so these must also survive a power cut.


class Decisions(NamedTuple):
    """What the core has decided in a turn."""

    changes: Changes | None
    messages: Sequence[Outgoing]  # These may leave only once the changes are recorded.
    heartbeats: Sequence[Outgoing]  # These leave at once, and before the others.
    ended: Sequence[tuple[int, Sequence[str]]]  # These jobs have finished, and those nodes have runners of theirs.


# The core's view answers with these.


class TaskInfo(NamedTuple):
    """A task that is in memory."""

    id: int
    spec: Spec
    payload: bytes
    holders: Sequence[Sequence[int]]  # By output.
    state: str
    node: str  # This and `run` name its current attempt, and are empty while it is on no worker.
    run: int
    may_have_started: bool


class NodeInfo(NamedTuple):
    """A node that is a member."""

    name: str
    remote: bool
    incarnation: int  # This is 0 until it has joined.
    liveness: str
    state: str
    reason: str
    returns: bool  # It is draining only to be restarted.
    workers: int
    idle: int


class StoredValue(NamedTuple):
    """A large value, and names the stores that have it."""

    handle: int
    value: Value
    places: Sequence[str]
    kept: bool


class HeartbeatInfo(NamedTuple):
    """The ring, with the fields that `Status` has for it."""

    round: int
    closed: bool
    latency_ms: float
    first_hop_ms: float
    order: Sequence[str]

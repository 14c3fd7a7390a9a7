"""The messages between a client and the head, for the command line and for Python alike.

The head is the only way in: a client reads the state folder only to find the head's socket, or to run the head's own
queries where there is no head. So the same messages serve a client on another machine.

Each question names its answer, and may instead be answered by an `Error`. Every question is safe to repeat, because it
is asked again after a reconnection. An answer that could be long comes in pages.
"""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.base.limits import BATCH_CALLS
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.leases import Granted
from clusterctl.protocol.node import Activity, Health
from clusterctl.protocol.software import Surveys
from clusterctl.protocol.stored import (
    COMMAND,
    CRASHED,
    ERRED,
    MOVED,
    RUNNING,
    STRANDED,
    WAITING,
    Call,
    Card,
    Ending,
    Environment,
    Error,
    Event,
    Metric,
    NodeSpec,
    Notice,
    Owner,
    Settings,
    Spec,
    Steering,
    Value,
)
from clusterctl.protocol.terminal import Exchanged, FoundServer
from clusterctl.protocol.trees import DeliveryPage, Wanted

# A client's name on the transfer channel begins with this, which no node's name does.
CLIENT_PREFIX = "@"


class ClientHello(NamedTuple):
    """A client's greeting on each connection, with the outcomes that it still waits for."""

    job: int  # This is 0 until the client has opened one.
    awaited: Sequence[int] = ()
    echo: bool = False  # It is sent what the job's tasks print.


# A job is opened, given specs and batches of calls, and sealed.


class OpenJob(NamedTuple):
    """Start a job, which the client owns for as long as it keeps talking. The answer is a `JobStatus`.

    The calls of a `kept` job start only once it is sealed, and their values stay until they are removed. Otherwise
    each call starts at once, and its values last as long as the client holds them.
    """

    token: str  # It is random, and tells a repeated question from another job.
    what: str
    owner: Owner
    kept: bool = False
    name: str = ""
    request: bytes = b""  # The command line notes here how to show the job and how to submit it again.
    specs: Sequence[Spec] = ()  # The job is refused if the cluster could never run one of these.
    after: Sequence[int] = ()  # It starts once these jobs have succeeded.
    on_end: Ending | None = None
    echo: bool = False  # This is as in `ClientHello`.
    parent: Sequence[int] = ()  # A client in a task gives that task and its attempt's id.
    secrets: Sequence[str] = ()  # Each is NAME=VALUE.
    is_independent: bool = False  # It is no child of that task, which only lends it its worker.


class FindParent(NamedTuple):
    """A client in a task asks which task that is, by its runner's process id. The answer is `FoundParent`."""

    node: str
    runner: int


class FoundParent(NamedTuple):
    """The attempt that a client runs in, and what its calls inherit."""

    task: int
    run: int
    root: str  # This goes before the paths of the project on its node.
    environment: Environment
    cluster: str  # The cluster's name.


class Submit(NamedTuple):
    """A client sends a batch of calls, whose tasks are numbered on from `first`."""

    first: int
    calls: Sequence[Call]


class Confirm(NamedTuple):
    """Wait until all that was sent for the job is in the record. The answer is `Ok`."""

    job: int


class SealJob(NamedTuple):
    """Say that a job has all its calls, and let go of what its client holds. The answer is a `JobStatus`."""

    job: int
    borrows: Sequence[int] = ()  # The job shares results with these earlier ones.
    abandon: bool = False  # A kept job is dropped instead of started.


class Release(NamedTuple):
    """A client has no more use for these handles."""

    handles: Sequence[int]


class Settled(NamedTuple):
    """The head tells a client the outcome of a task whose handles it holds."""

    task: int
    state: str
    values: Sequence[Value]
    error: Error | None
    seconds: float = 0.0


class JobClosed(NamedTuple):
    """The head tells a client that its job is no longer open."""

    job: int


# Jobs are watched, cancelled and removed.


class JobStatus(NamedTuple):
    """A job as users are shown it."""

    id: int
    name: str
    what: str
    state: str
    counts: Sequence[int]  # In the order of `STATES`.
    created: float
    finished: float
    client: int | None = None  # The process id of the client whose handles hold its values.
    open: bool = False
    borrows: Sequence[int] = ()
    error: Error | None = None  # Why the rest of it was cancelled.
    fed: int = 0  # The scheduler has looked at this many of its tasks.
    after: Sequence[int] = ()
    parent: int = 0  # This task opened it.
    cpu_seconds: float = 0.0  # The attempts that have ended used this in all...
    peak_bytes: int = 0  # ...and the largest had this much memory.
    steering: Steering = Steering()
    # Only a running head knows the rest.
    progress: float = 0.0  # The progress that its running tasks have reported adds up to this many tasks.
    seconds_left: float | None = None
    printed: int = 0  # The serial of the cluster's latest output.
    live_nodes: int = 0
    start_timeout: float = 0.0
    warning: str = ""  # What went wrong after the last task.
    transfer: str = ""  # How far the job's packages and data sets have come.

    @property
    def size(self) -> int:
        return sum(self.counts)

    @property
    def over(self) -> bool:
        return self.state not in (WAITING, RUNNING)


class Watch(NamedTuple):
    """Wait until more tasks than these have settled, more is printed, or a while has passed, for a `JobStatus`."""

    job: int
    settled: int
    printed: int  # With -1, output is no reason to answer.


class Cancel(NamedTuple):
    """Cancel tasks, or with none the whole job. The answer is `Cancelled`."""

    job: int
    tasks: Sequence[int]
    running: bool  # Without this, only tasks that are certain not to have started are cancelled.
    as_success: bool = False  # Each ends with its last metrics as its value.


class Cancelled(NamedTuple):
    """The tasks that were cancelled."""

    tasks: Sequence[int]


class Steer(NamedTuple):
    """Change an unfinished job, in each field that is not None. The answer is a `JobStatus`."""

    job: int
    paused: bool | None = None
    priority: int | None = None
    max_parallel: int | None = None


class PauseNode(NamedTuple):
    """Keep new work off a node, or let it have some again. The answer is `Ok`."""

    node: str
    paused: bool


class Remove(NamedTuple):
    """Free kept handles, or with none forget the whole job. The answer is `Ok`."""

    job: int
    handles: Sequence[int]


class Clean(NamedTuple):
    """Forget finished jobs, and the project files that were last used before that time. The answer is `Cleaned`."""

    jobs: Sequence[int]
    before: float
    dry_run: bool
    removed: Sequence[int] = ()  # Earlier questions have removed these jobs, or would have.


class Cleaned(NamedTuple):
    """The jobs that `Clean` has removed and the bytes that it has freed, or would."""

    jobs: Sequence[int]
    job_bytes: int
    cache_bytes: int


# Values and files.


class Hold(NamedTuple):
    """Hold a handle for a client's job, or with job 0 until it is removed. The answer is `Held`."""

    handle: int
    job: int


class Held(NamedTuple):
    """The handle is held."""

    before: bool  # That job was holding it already.


class Locate(NamedTuple):
    """Wait until a value is ready and can be pulled from the head. The answer is `Located`."""

    handle: int
    machine: int = 0  # A client on the head's own machine is also told where it can map the value.


class Located(NamedTuple):
    """A value, with its data if it is small."""

    value: Value
    path: str = ""


class Upload(NamedTuple):
    """Have the head pull from the client whichever of these blobs it lacks. The answer is `Ok`."""

    holder: str
    keys: Sequence[str]
    contents: Sequence[bytes | None]  # A small blob comes with the question, which spares asking for it.


class CheckSharedFolder(NamedTuple):
    """Ask which nodes see a folder. The answer is `SharedFolder`."""

    folder: str


class SharedFolder(NamedTuple):
    """The nodes that do not see the folder, and so need a copy."""

    copying: Sequence[str]


# The record is read with these, whether or not there is a head.


class OutputPiece(NamedTuple):
    """A part of what a task printed."""

    serial: int
    task: int
    run: int
    part: int
    stream: int
    data: bytes


class TaskView(NamedTuple):
    """All that is known of a task: its record, and what a running head adds to that."""

    id: int
    listed_as: int  # This differs from `id` where a job's task shares the outcome of an equal one.
    spec: int
    kind: str
    name: str
    outputs: int
    payload: bytes  # The packed `Invocation`, unless it is a Python call that has no files.
    label: bytes
    inputs: Sequence[int]
    submitted: float
    state: str
    node: str
    attempts: int
    seconds: float | None
    finished: float
    values: Sequence[Value]
    error: Error | None = None
    history: Sequence[Event] = ()
    holders: Sequence[Sequence[int]] | None = None  # By output. None means its job's default.
    places: Sequence[Sequence[str]] = ()  # By output, and are given if any value is not inline.
    readers: Sequence[int] = ()
    reason: str = ""  # Why the task waits.
    printed: Sequence[OutputPiece] | None = None  # With None, the output must be asked for.
    cpu_seconds: float = 0.0  # These three are of its latest attempt.
    peak_bytes: int = 0
    metrics: Sequence[Metric] = ()
    log_end: bytes = b""  # Its output ends with this, if that was asked for.
    peak_gpu_bytes: int = 0
    named: bytes = b""  # The packed `Sighting`s of the files that it names, if those were asked for.

    @property
    def settled(self) -> bool:
        return self.state not in (WAITING, RUNNING)

    @property
    def is_command(self) -> bool:
        return self.kind == COMMAND

    @property
    def failed_attempts(self) -> list[Event]:
        """Give the attempts that were followed by another."""
        return [event for event in self.history if event.what in (ERRED, CRASHED, STRANDED, MOVED)]

    def is_freed(self, output: int = 0) -> bool:
        return self.holders is not None and not self.holders[output]


class Find(NamedTuple):
    """Look up an id as a user typed it. The answer is `Subject`."""

    text: str


class Subject(NamedTuple):
    """An id names a job, one of its tasks, or one of that task's outputs."""

    job: JobStatus
    task: TaskView | None = None
    output: int | None = None


class GetJob(NamedTuple):
    """Ask how a job is now. The answer is a `Subject`."""

    job: int


class GetRequest(NamedTuple):
    """Ask for the `request` that a job was opened with. The answer is `Bytes`."""

    job: int


class GetTask(NamedTuple):
    """Ask for the task with that id or handle. The answer is a `TaskView`."""

    id: int


class GetClusterId(NamedTuple):
    """Ask for the random id that tells the cluster from an earlier one of its name. The answer is `Bytes`."""


class GetSpec(NamedTuple):
    """Ask for the spec that a task names. The answer is that `Spec`, without its code."""

    id: int


class GetCall(NamedTuple):
    """Ask for all that it takes to run a task again. The answer is a `TaskCall`."""

    id: int


class TaskCall(NamedTuple):
    """A task as it was submitted."""

    spec: Spec
    call: Call


class ListJobs(NamedTuple):
    """Ask for the latest jobs below that id, or with 0 for the latest of all. The answer is a `JobPage`."""

    before: int


class JobPage(NamedTuple):
    """A page of jobs, the newest first. An empty page is the last."""

    jobs: Sequence[JobStatus]


class ListTasks(NamedTuple):
    """Ask for a job's tasks in input order, from that number on. The answer is a `TaskPage`."""

    job: int
    start: int
    settled: bool = False  # Stop before the first task that has no outcome.
    printed: bool = False  # Include what each task printed, if that is little.
    reasons: bool = False  # Say why each waiting task waits.
    log_ends: bool = False
    only: str = ""  # With `running` or `failed`, tasks in any other state are left out.
    most: int = BATCH_CALLS
    named: bool = False


class GetTasks(NamedTuple):
    """Ask for those of these tasks that are not forgotten, with the ends of their logs. The answer is a `TaskPage`."""

    ids: Sequence[int]


class TaskPage(NamedTuple):
    """A page of tasks, in input order."""

    tasks: Sequence[TaskView]
    next: int  # The next page starts at this number, which is 0 after the last.


class ReadOutput(NamedTuple):
    """Ask what a range of tasks printed after that serial, in order of arrival. The answer is an `OutputPage`."""

    first: int
    last: int
    after: int


class ReadAttempts(NamedTuple):
    """Ask what a task printed after that run and part, a run at a time. The answer is an `OutputPage`."""

    task: int
    run: int  # With -1, start at the last run that printed anything.
    part: int = -1  # Below -1, this counts back from the run's last part.


class OutputPage(NamedTuple):
    """A page of pieces of output."""

    pieces: Sequence[OutputPiece]
    more: bool
    end: int = 0  # For `ReadOutput`, nothing is left to give up to this serial...
    newest: int = 0  # ...and this is the serial of the cluster's latest output.


class GetDaemon(NamedTuple):
    """Ask what the record has on a node or the head. The answer is a `DaemonRecord`."""

    name: str


class DaemonRecord(NamedTuple):
    """What the record has on a name that may be a daemon's."""

    known: bool  # It is the head, or is or was a node.
    member: bool
    log: str  # The path of its log on the head's machine.
    history: Sequence[Notice]


class ReadLog(NamedTuple):
    """Ask for a daemon's log from an offset, which counts from the end if it is negative. The answer is `Bytes`."""

    name: str
    offset: int


class Bytes(NamedTuple):
    """Bytes, with the offset at which they end."""

    data: bytes
    end: int = 0


# Only a running head can answer the rest.


class Inspect(NamedTuple):
    """Ask how the tasks are that the head has in memory. The answer is an `Inspection`."""

    job: int
    tasks: Sequence[int]  # With none, the question is about the job's running tasks.


class Live(NamedTuple):
    """What the head knows of a task beyond its record."""

    task: int
    state: str
    node: str
    attempts: int
    seconds: float
    reason: str  # Why the task waits.
    places: Sequence[Sequence[str]]  # By output.
    readers: Sequence[int]
    activity: Activity | None = None


class Inspection(NamedTuple):
    """Those of the tasks that are in the head's memory."""

    tasks: Sequence[Live]


class GetStack(NamedTuple):
    """Ask where a running task is. The answer is `Ok`, with the stack as its text."""

    task: int


class RunAtOnce(NamedTuple):
    """Run a spec's one call without a job or a worker. The answer is `Located`."""

    spec: Spec
    node: str = ""


class Join(NamedTuple):
    """Make these nodes members, and start them. The answer is `Ok`."""

    members: Sequence[NodeSpec]
    settings: Settings
    agent_socket: str = ""


class GetNodeConfig(NamedTuple):
    """Ask what a node needs to be started from elsewhere. The answer is `Bytes`, with that and the port as JSON."""

    name: str


class Leave(NamedTuple):
    """Remove nodes. The answer is `Ok`, once they are gone."""

    nodes: Sequence[str]
    force: bool


class Down(NamedTuple):
    """Take the cluster down. The answer is `Gone`, and after an `Error` the cluster is still up."""

    discard: bool


class Gone(NamedTuple):
    """The cluster is down."""

    unchecked: str = ""  # This names hosts that could not be checked, with the reasons.
    unsaved: Sequence[int] = ()  # The only copies of these kept handles were on nodes that did not answer.


class GetStatus(NamedTuple):
    """Ask how the cluster is. The answer is `Status`."""


class WorkerStatus(NamedTuple):
    """One worker of a node, with its runner and its task."""

    number: int
    pid: int | None
    task: int | None


class NodeStatus(NamedTuple):
    """A node as users are shown it."""

    name: str
    kind: str
    state: str
    reason: str
    pid: int | None
    python: str
    restarts: int
    failures: int  # This many attempts to start it have failed since it was last asked for.
    workers: Sequence[WorkerStatus]
    health: Health | None
    loads: Sequence[float]
    link: str  # Its link to its successor is direct, relayed or broken, or empty outside the ring.
    cause: str = ""  # The reason, without saying that the node never joined.
    manual: bool = False  # Only `up` can restart it.
    cards: Sequence[Card] | None = ()  # With None, it is still looking for them.
    reserved: Sequence[float] = ()  # Tasks and resident values have this share of each.
    labels: Sequence[str] = ()


class Status(NamedTuple):
    """The cluster as users are shown it."""

    pid: int
    now: float
    healthy: bool
    trouble: str  # What is wrong with the head itself.
    round: int
    closed: bool  # A full round has been made of the present ring.
    latency_ms: float
    first_hop_ms: float
    order: Sequence[str]
    counts: Sequence[int]
    tasks_per_second: float
    nodes: Sequence[NodeStatus]
    jobs: Sequence[JobStatus]
    notices: Sequence[Notice]
    settings: Settings
    failures: Sequence[Notice] = ()  # The latest under this head, each with a task as its subject.
    in_use: Sequence[int] = ()  # Tasks have this much of each of the limits in `settings`.


ANSWERS = (
    *(Ok, Error, Gone, JobStatus, Cancelled, Held, Located, SharedFolder, Inspection, Status),
    *(Subject, TaskView, Spec, JobPage, TaskPage, OutputPage, DaemonRecord, Bytes, Surveys, DeliveryPage),
    *(FoundParent, Cleaned, Exchanged, TaskCall, Wanted, Granted, FoundServer),
)

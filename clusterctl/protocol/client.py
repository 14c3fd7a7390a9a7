"""What can be asked of the head, each with its answer. Any may instead be answered by an `Error`.

Every question is safe to repeat, because it is asked again after a reconnection.
"""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.model import Call, Error, NodeSpec, Ok, Settings, Spec, Value
from clusterctl.protocol.node import FoundFiles, Health


class OpenJob(NamedTuple):
    """Start a Python client's job, which lasts as long as that process. Answered by `JobStatus`."""

    token: str
    what: str
    pid: int
    started: float


class CloseJob(NamedTuple):
    job: int


class NewJob(NamedTuple):
    """Accept the job spooled under this token. Answered by `JobStatus`."""

    token: str
    name: str
    what: str
    size: int
    specs: Sequence[Spec]  # Numbered as if in job 0, like the specs of its calls.
    borrows: Sequence[int] = ()  # Earlier jobs whose results it keeps.


class Watch(NamedTuple):
    """Answered by `JobStatus`: when more tasks than these have settled, the log has grown, or after a while."""

    job: int
    settled: int
    printed: int


class JobStatus(NamedTuple):
    id: int
    name: str
    what: str
    state: str
    counts: Sequence[int]  # In the order of `STATES`.
    created: float
    finished: float
    seconds_left: float | None = None
    printed: int = 0
    live_nodes: int = 0
    start_timeout: float = 0.0
    warning: str = ""  # Says what went wrong after its last task.


class Cancel(NamedTuple):
    """Answered by `Cancelled`. Without `running`, only tasks that are certain not to have started are cancelled."""

    job: int
    tasks: Sequence[int]  # None of them: the whole job.
    running: bool


class Cancelled(NamedTuple):
    tasks: Sequence[int]


class Hold(NamedTuple):
    """Keep a handle for a client's job, or with job 0 until it is removed. `Ok` has a text if it held it before."""

    handle: int
    job: int


class Remove(NamedTuple):
    job: int
    handles: Sequence[int]  # None of them: the whole job.


class Locate(NamedTuple):
    """Answered by `Located` once the value is ready and, if it is large, in a file on the head's machine."""

    handle: int


class Located(NamedTuple):
    value: Value
    path: str = ""


class Inspect(NamedTuple):
    """Answered by `Inspection`, with what the record lacks about those of the tasks that the head has in memory."""

    job: int  # 0: every job.
    tasks: Sequence[int]  # None of them: the running ones, and those with large or resident values.


class Live(NamedTuple):
    task: int
    state: str
    node: str
    attempts: int
    seconds: float
    reason: str  # Why it waits.
    places: Sequence[Sequence[str]]  # By output.
    readers: Sequence[int]


class Inspection(NamedTuple):
    tasks: Sequence[Live]


class GetStack(NamedTuple):
    task: int


class RunAtOnce(NamedTuple):
    """Run a spec's one call without a job or a worker. Answered by `Located`."""

    spec: Spec
    node: str = ""


class CheckSharedFolder(NamedTuple):
    """Answered by `SharedFolder`."""

    folder: str


class SharedFolder(NamedTuple):
    copying: Sequence[str]  # Nodes that do not see that folder.
    current: bool = False  # A head that release 0.1.0 started leaves this out.


class Join(NamedTuple):
    members: Sequence[NodeSpec]
    settings: Settings
    agent_socket: str = ""


class Leave(NamedTuple):
    """Answered once those nodes are gone."""

    nodes: Sequence[str]
    force: bool


class Down(NamedTuple):
    """Answered by `Gone`. After an `Error` the cluster is still up."""

    discard: bool


class Gone(NamedTuple):
    unchecked: str = ""  # Hosts, with the reasons.
    unsaved: Sequence[int] = ()  # Kept handles whose only copies were on nodes that did not answer.


class GetStatus(NamedTuple):
    pass


class WorkerStatus(NamedTuple):
    number: int
    pid: int | None
    task: int | None


class NodeStatus(NamedTuple):
    name: str
    kind: str
    state: str
    reason: str
    pid: int | None
    python: str
    restarts: int
    failures: int  # Of attempts to start it, since it was last asked for.
    workers: Sequence[WorkerStatus]
    health: Health | None
    loads: Sequence[float]
    link: str  # To its successor: direct, relayed, broken, or empty outside the ring.


class Notice(NamedTuple):
    at: float
    subject: str
    text: str


class Status(NamedTuple):
    pid: int
    now: float
    healthy: bool
    trouble: str  # Of the head itself.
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


# Asked by nodes.


ANSWERS = (Ok, Error, Gone, JobStatus, Cancelled, Located, Inspection, SharedFolder, Status, FoundFiles)


class ClientHello(NamedTuple):
    job: int  # 0 for a client that only asks questions.
    awaited: Sequence[int] = ()


class Submit(NamedTuple):
    first: int
    calls: Sequence[Call]


class Release(NamedTuple):
    handles: Sequence[int]


class Settled(NamedTuple):
    task: int
    state: str
    values: Sequence[Value]
    error: Error | None

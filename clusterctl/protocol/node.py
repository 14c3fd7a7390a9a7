"""The messages between the head and nodes, of which some go on to runners or come from them.

A field named `run` holds the id of an attempt. A worker is a slot of a node, known by its index in the cluster.
"""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import Card, Error, Machine, Metric, Value

NO_WORKER = -1  # An attempt that is assigned to this worker belongs to no job, and runs at once.


class Peer(NamedTuple):
    """A peer is a member of the cluster, as other members reach it."""

    name: str
    address: str = ""  # If this is empty, the member is reached through the head.


# The head sends these to a node, which passes some on to a runner. `Spec` and `Forget` also come from clients.


class Welcome(NamedTuple):
    """The answer to `Hello`, which gives each of the node's slots its index in the cluster."""

    indexes: Sequence[int]
    orphan_timeout: float


class Forget(NamedTuple):
    """No more tasks will use a spec."""

    spec: int


class Input(NamedTuple):
    """An input is a value that an attempt takes, with the members that it can be pulled from."""

    handle: int
    value: Value
    holders: Sequence[Peer] = ()
    path: str = ""  # The node fills this in.
    after: int = 0  # A first input may be the value of the attempt with this id, just ahead in the same runner.


class Attempt(NamedTuple):
    """One attempt at a task. Its id is never used again, even by a later head."""

    id: int
    task: int
    attempt: int
    payload: bytes
    inputs: Sequence[Input] = ()

    @property
    def after(self) -> int:
        return self.inputs[0].after if self.inputs else 0


class RankAssignment(NamedTuple):
    """A rank's place in one attempt at a gang."""

    id: int  # All the ranks of this attempt at the gang share it.
    rank: int
    nodes: Sequence[str]  # In the order of the ranks.
    previous: Peer


class Assign(NamedTuple):
    """An order to queue attempts that share a spec on one worker."""

    worker: int
    spec: int
    runs: Sequence[Attempt]
    num_workers: int = 0
    gpus: Sequence[str] = ()
    gang: RankAssignment | None = None
    lease: bytes = b""  # Its one attempt has no task, and serves the client at this address.
    memory: int = 0  # An attempt that uses more bytes is killed, unless this is 0.


class Abort(NamedTuple):
    """An order to stop an attempt, or to take it back if it has not started."""

    run: int
    error: Error
    grace: float = 0.0  # The task has this many seconds to end by itself. A collective raises the error at once.


class SetAside(NamedTuple):
    """An order to let a running attempt go on beside its worker's queue, since its task waits for children."""

    run: int


class FindAttempt(NamedTuple):
    """Which attempt is a runner in? The answer is `FoundAttempt`."""

    runner: int  # Its process id.


class Free(NamedTuple):
    """An order to remove values from a node's store and runners."""

    keys: Sequence[str]  # A prefix among these stands for all the keys that start with it.


class EndJob(NamedTuple):
    """A job has no more tasks, so its runners exit. A node answers `JobEnded`."""

    job: int


class ProbePath(NamedTuple):
    """Does a file that the head has just made exist on the node too? The answer is `ProbeResult`."""

    path: str


class ShowStack(NamedTuple):
    """Where is a running attempt in its code? The answer is `Ok`, with the stack."""

    run: int


# A node sends these to the head. `Done` and `Returned` may start at a runner.


class HeldAttempt(NamedTuple):
    """An attempt that a node still holds, or whose outcome the head has not confirmed.

    By itself, it says that the node has claimed a call that began under a lease.
    """

    run: int
    task: int
    attempt: int
    worker: int
    gpus: Sequence[str] = ()
    after: int = 0  # This is as in its first `Input`.
    aside: bool = False


class Hello(NamedTuple):
    """A node's greeting on each connection, which states all that it has."""

    name: str
    incarnation: int
    connection: int  # This counts up, so that a greeting that was delayed cannot undo a later one.
    machine: Machine
    runs: Sequence[HeldAttempt]
    keys: Sequence[str]  # The messages of a gang are listed by their prefix alone.


class Usage(NamedTuple):
    """What an attempt has used. Its runner and its node each measure a part."""

    cpu_seconds: float = 0.0
    peak_bytes: int = 0  # With 0, nothing was measured.
    peak_gpu_bytes: int = 0


UNMEASURED = Usage()


class Done(NamedTuple):
    """The outcome of an attempt."""

    run: int
    task: int
    seconds: float
    values: Sequence[Value] = ()
    error: Error | None = None
    staged: Sequence[str] = ()  # Its outputs wait to be renamed to these paths.
    usage: Usage = UNMEASURED
    metrics: Sequence[Metric] = ()


class Activity(NamedTuple):
    """How a running attempt is doing."""

    run: int
    task: int
    usage: Usage
    metrics: Sequence[Metric]
    fetching: str = ""  # It is waiting for the content of this file.


class Returned(NamedTuple):
    """An attempt that never started and never will."""

    run: int
    task: int


class Printed(NamedTuple):
    """A numbered part of an attempt's output."""

    task: int
    run: int
    part: int
    stream: int
    data: bytes


class Stored(NamedTuple):
    """The node has pulled a copy of a value."""

    key: str


class Dropped(NamedTuple):
    """A member, which may be the sender, no longer has these values."""

    keys: Sequence[str]
    place: str
    why: str


class SlotReport(NamedTuple):
    """The process id of each slot's runner, and how the node's GPUs are."""

    pids: Sequence[int | None]
    cards: Sequence[Card] | None = ()  # This is as in `Machine`.
    can_lease: bool = True


class Retiring(NamedTuple):
    """The node is about to end, and should get no new work."""

    reason: str


class Logged(NamedTuple):
    """A line of the node's log."""

    text: str


class JobEnded(NamedTuple):
    """The answer to `EndJob`."""

    killed: int  # This many runners did not exit in time.
    problem: str = ""  # What they wrote as they exited has not come home, for this reason.


class ProbeResult(NamedTuple):
    """The answer to `ProbePath`."""

    exists: bool


class FoundAttempt(NamedTuple):
    """The answer to `FindAttempt`. Its task is 0 if the runner is in none."""

    task: int = 0
    run: int = 0
    root: str = ""  # This goes before the paths of its project.


# These make up the heartbeat, which goes round a ring of all the members.


class Health(NamedTuple):
    """One member's row in the token."""

    name: str
    incarnation: int = 0
    cpu: float = 0.0  # Like `memory` and each of `gpus`, this is a share of the whole.
    memory: float = 0.0
    gpus: Sequence[float] = ()
    busy: int = 0
    stored: int = 0
    hop_ms: float = 0.0  # The time to its successor and back.


class Successor(NamedTuple):
    """The member to which a node passes the token."""

    peer: Peer


class Token(NamedTuple):
    """The token goes round the ring, and gathers a row from each member."""

    view: int
    round: int
    size: int  # With this many rows it goes back to the head, so it cannot circle while a view changes.
    rows: Sequence[bytes]  # Each is a packed `Health`, which only the head reads.


class Ack(NamedTuple):
    """The acknowledgement of a token or a ping."""

    round: int  # Round 0 answers a `Ping`.


class Ping(NamedTuple):
    """A test of a link."""


class Stuck(NamedTuple):
    """A token that the node's successor did not acknowledge."""

    token: Token
    successor: str


# These carry blobs between stores.


class Fetch(NamedTuple):
    """A request for a chunk of a blob."""

    key: str
    offset: int
    length: int
    wait: bool  # It may not have been written yet.


class Chunk(NamedTuple):
    """The answer to `Fetch`. The chunk's bytes follow in a frame of their own."""

    key: str
    offset: int
    total: int


class BlobMissing(NamedTuple):
    """The answer to `Fetch` if the store lacks the blob."""

    key: str

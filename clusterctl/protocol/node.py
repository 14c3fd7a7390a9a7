"""What the head, nodes and runners tell each other. What clients ask is in `questions`."""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.model import Environment, Error, File, Value


class Peer(NamedTuple):
    name: str
    address: str = ""  # Empty: reach it through the head.


# From a client to the head, and back.


# From the head to a node, and on to a runner. `Spec` and `Forget` also come from clients.


class Welcome(NamedTuple):
    indexes: Sequence[int]
    orphan_timeout: float


class Forget(NamedTuple):
    spec: int


class Input(NamedTuple):
    handle: int
    value: Value
    holders: Sequence[Peer] = ()
    path: str = ""  # Filled in by the node.
    after: int = 0  # For a run's first input: the value is that of this run, which is just ahead in the same runner.


class Attempt(NamedTuple):
    """One attempt at a task. Its id is never used again, also by a later head."""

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

    gang: int
    rank: int
    nodes: Sequence[str]  # By rank.
    previous: Peer


class Assign(NamedTuple):
    worker: int  # ERRAND: on no worker, at once.
    spec: int
    runs: Sequence[Attempt]
    num_workers: int = 0
    gpus: Sequence[str] = ()
    seat: RankAssignment | None = None


NO_WORKER = -1


class Abort(NamedTuple):
    run: int
    error: Error
    grace: float = 0.0  # Seconds in which the task may end by itself. A collective raises the error at once.


class Free(NamedTuple):
    keys: Sequence[str]  # One that ends in "-" stands for all that start with it.


class EndJob(NamedTuple):
    """Says that a job has no more tasks, so that its runners can finish what it left for their exit."""

    job: int


class ProbePath(NamedTuple):
    """Does this file, just made on the head's machine, exist there too?"""

    path: str


class ShowStack(NamedTuple):
    run: int


# From a node to the head. `Done` starts at a runner.


class HeldAttempt(NamedTuple):
    run: int
    task: int
    attempt: int
    worker: int
    gpus: Sequence[str] = ()
    after: int = 0  # As in its first `Input`.


class Machine(NamedTuple):
    pid: int
    python: str
    workers: int
    memory: int
    gpus: Sequence[str]
    address: str


class Hello(NamedTuple):
    """Begins each of a node's connections, and states all that it has."""

    name: str
    incarnation: int
    connection: int  # Counts up, so that a greeting that was delayed cannot undo a later one.
    machine: Machine
    runs: Sequence[HeldAttempt]
    keys: Sequence[str]
    current: bool = False  # A node of an earlier release leaves this out, and is replaced once it is empty.


class Done(NamedTuple):
    run: int
    task: int
    seconds: float
    values: Sequence[Value] = ()
    error: Error | None = None
    staged: Sequence[str] = ()  # Outputs that await the rename to these paths.


class Returned(NamedTuple):
    """A run that never started and never will."""

    run: int
    task: int


class Printed(NamedTuple):
    task: int
    run: int
    part: int
    stream: int
    data: bytes


class Stored(NamedTuple):
    key: str


class Dropped(NamedTuple):
    keys: Sequence[str]
    place: str
    why: str


class SlotReport(NamedTuple):
    pids: Sequence[int | None]
    filled_gpus: Sequence[str]  # By someone else.


class Retiring(NamedTuple):
    reason: str


class Logged(NamedTuple):
    text: str


class JobEnded(NamedTuple):
    """Answers `EndJob`."""

    job: int
    killed: int  # This many runners did not exit in time.


class ProbeResult(NamedTuple):
    path: str
    exists: bool


class Stack(NamedTuple):
    run: int
    text: str


# The ring.


class Health(NamedTuple):
    name: str
    incarnation: int = 0
    cpu: float = 0.0  # Like `memory` and each of `gpus`, a share of the whole.
    memory: float = 0.0
    gpus: Sequence[float] = ()
    busy: int = 0
    stored: int = 0
    hop_ms: float = 0.0  # To its successor and back.


class Successor(NamedTuple):
    peer: Peer


class Token(NamedTuple):
    view: int
    round: int
    size: int  # With this many rows it goes back to the head, so it cannot circle while a view changes.
    rows: Sequence[bytes]  # Each a packed `Health`, which only the head reads.


class Ack(NamedTuple):
    round: int  # 0 answers a `Ping`.


class Ping(NamedTuple):
    pass


class Stuck(NamedTuple):
    token: Token
    successor: str


# Bulk transfers between stores.


class Fetch(NamedTuple):
    key: str
    offset: int
    length: int
    wait: bool  # It may not have been written yet.


class Chunk(NamedTuple):
    """Its bytes follow in a frame of their own."""

    key: str
    offset: int
    total: int


class BlobMissing(NamedTuple):
    key: str


class FindProject(NamedTuple):
    """Answered by `Ok` with the manifest to copy, or with nothing if the node sees the real folder."""

    environment: Environment


class FindFiles(NamedTuple):
    """Answered by `FoundFiles`, once those that exist are on the head's shelf."""

    paths: Sequence[str]


class FoundFiles(NamedTuple):
    files: Sequence[File]


class Deliver(NamedTuple):
    """Fetch a run's output files, and stage them beside where they belong."""

    run: int
    task: int
    files: Sequence[File]
    holder: Peer

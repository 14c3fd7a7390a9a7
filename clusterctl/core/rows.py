"""What the core needs to be remembered. These are stored formats: add fields only at the end, with defaults."""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.model import Call, Error, Event, Value
from clusterctl.protocol.node import Machine

# How much of a task lives on.
FREED, ON_DISK, IN_MEMORY = range(3)


class Detail(NamedTuple):
    """The part of a task's progress that most tasks never have."""

    error: Error | None = None
    holders: Sequence[Sequence[int]] | None = None  # By output. None: its job's default.
    history: Sequence[Event] = ()
    read: bool = False
    stopping: Error | None = None
    run: int = 0
    home: int | None = None  # The worker that it runs on, or that holds its resident value.
    gpus: Sequence[str] = ()


class Progress(NamedTuple):
    """A task with no such row is waiting, or was cancelled with its job."""

    task: int
    state: str
    life: int
    node: str
    attempts: int
    seconds: float
    finished: float
    values: Sequence[Value]
    detail: Detail | None


class BatchRow(NamedTuple):
    first: int
    order: int  # Of its first call, among all that were ever submitted.
    submitted: float
    calls: Sequence[Call]


class JobRow(NamedTuple):
    id: int
    name: str
    what: str
    token: str
    created: float
    owner: Sequence[int | float] = ()  # The `Owner` whose handles hold its values. Without one, they are kept.
    borrows: Sequence[int] = ()
    counts: Sequence[int] = (0, 0, 0, 0, 0)  # In the order of `STATES`.
    fed: int = 0  # How many of its tasks have been loaded into the core.
    open: bool = False  # Its client may submit more.
    finished: float = 0.0
    failed_round: int = 0
    error: Error | None = None  # Why the rest of it, or of that round, was cancelled.
    removed: bool = False

    @property
    def listed(self) -> bool:
        """Say whether users are shown the job. One without an owner does not exist for them until it is sealed."""
        return not self.removed and bool(self.owner or not self.open)


class NodeRow(NamedTuple):
    name: str
    remote: bool
    indexes: Sequence[int] = ()
    incarnation: int = 0
    restarts: int = 0
    quarantine: str = ""
    machine: Machine | None = None


def job_state(counts: Sequence[int], open: bool) -> str:
    waiting, running, done, failed, cancelled = counts
    if waiting or running or open:
        return "running" if running or done or failed or open else "waiting"
    return "failed" if failed else "cancelled" if cancelled else "done"

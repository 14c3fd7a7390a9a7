"""What a task can know about where it runs."""

from typing import TYPE_CHECKING, NamedTuple

from clusterctl.protocol.ids import task_text
from clusterctl.protocol.node import Assign, Attempt

if TYPE_CHECKING:
    from clusterctl.runner.collectives import Communicator


class Context(NamedTuple):
    worker_index: int
    num_workers: int
    rank: int
    size: int
    node: str
    task: str
    attempt: int


class _Current:
    """A runner is in one task at a time, so the task's threads see the same."""

    node = ""
    task: tuple[Assign, Attempt] | None = None
    place: tuple[int, int] | None = None  # The rank and size of a per-worker value, while it is being built.
    ring: "Communicator | None" = None


current = _Current()


def context() -> Context:
    """Where the running task is. An ordinary task is rank 0 of 1."""
    if current.task is None:
        raise RuntimeError("clusterctl.context() and worker_index() work only inside a task")
    assign, run = current.task
    rank, size = current.place or ((assign.seat.rank, len(assign.seat.nodes)) if assign.seat else (0, 1))
    return Context(assign.worker, assign.num_workers, rank, size, current.node, task_text(run.task), run.attempt)


def worker_index() -> int:
    """The cluster-wide index of the worker that the task runs on."""
    return context().worker_index

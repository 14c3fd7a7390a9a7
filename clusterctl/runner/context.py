"""A task can ask these functions where it runs."""

from collections.abc import Sized
from typing import NamedTuple

from clusterctl.protocol.ids import task_text
from clusterctl.protocol.node import Assign, Attempt


class Context(NamedTuple):
    """A context says where a task runs, and which attempt at which task it is."""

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
    root = ""  # This goes before the paths of the project, if the runner works in a copy.
    task: tuple[Assign, Attempt] | None = None
    place: tuple[int, int] | None = None  # While a per-worker value is being built, this is its rank and size.
    chunk: Sized | None = None  # In a chunk of a `map`, these are the results so far.


current = _Current()


def context() -> Context:
    """Return where the running task is. An ordinary task is rank 0 of 1."""
    if current.task is None:
        raise RuntimeError("clusterctl.context() and worker_index() work only inside a task")
    assign, attempt = current.task
    rank, size = current.place or ((assign.gang.rank, len(assign.gang.nodes)) if assign.gang else (0, 1))
    task = task_text(attempt.task) + ("" if current.chunk is None else f"-{len(current.chunk) + 1}")
    return Context(assign.worker, assign.num_workers, rank, size, current.node, task, attempt.attempt)


def worker_index() -> int:
    """Return the cluster-wide index of the worker that the task runs on."""
    return context().worker_index

"""Where the running task is: what `clusterctl.context()` and `worker_index()` give."""

from collections.abc import Sized
from typing import NamedTuple

from clusterctl.protocol.ids import task_text
from clusterctl.protocol.node import Assign, Attempt


class Context(NamedTuple):
    """Where a task runs, and which attempt at which task it is."""

    worker_index: int
    num_workers: int
    rank: int
    size: int
    node: str
    task: str
    attempt: int


class _Current:
    """The running task. A runner is in one at a time, so all of the task's threads see the same."""

    node = ""
    root = ""  # What goes before the project's paths, if the runner works in a copy.
    task: tuple[Assign, Attempt] | None = None
    place: tuple[int, int] | None = None  # While a per-worker value is being built, this is its rank and size.
    chunk: Sized | None = None  # In a chunk of a `map`, these are the results so far.


current = _Current()


def context() -> Context:
    """Return where the running task is. An ordinary task is rank 0 of 1."""
    if current.task is None:
        raise RuntimeError("clusterctl.context() and worker_index() work only inside a task")
    assign, attempt = current.task
    if current.place:
        rank, size = current.place
    elif assign.gang:
        rank, size = assign.gang.rank, len(assign.gang.nodes)
    else:
        rank, size = 0, 1
    task = task_text(attempt.task)
    if current.chunk is not None:
        task += f"-{len(current.chunk) + 1}"
    return Context(assign.worker, assign.num_workers, rank, size, current.node, task, attempt.attempt)


def worker_index() -> int:
    """Return the cluster-wide index of the worker that the task runs on."""
    return context().worker_index

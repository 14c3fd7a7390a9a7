"""The public fields of an error and of a handle, which are the same in Python and in `--json`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from clusterctl.protocol.client import TaskView
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.ids import handle_text, task_of, task_text
from clusterctl.protocol.stored import DONE, HEAD, VALUE_LOST, Error, Event, Invocation, Value


class HandleInfo(NamedTuple):
    """What can be told of a value without moving it."""

    id: str
    state: str  # It is pending, ready, failed or lost
    type: str | None
    dtype: str | None
    shape: tuple[int, ...] | None
    bytes: int | None
    nodes: list[str]
    error: dict[str, Any] | None
    preview: str = ""
    progress: float | None = None
    metrics: dict[str, Any] = {}  # noqa: RUF012


def handle_info(handle: int, state: str, value: Value | None, nodes: Sequence[str], error: Error | None) -> HandleInfo:
    if state == "lost" and error is None:
        error = Error("lost", "HandleLost", "no copy of it is left", task=task_of(handle))
    id, fields = handle_text(handle), error_json(error)
    if value is None:
        return HandleInfo(id, state, None, None, None, None, [], fields)
    shape = None if value.shape is None else tuple(value.shape)
    return HandleInfo(id, state, value.type, value.dtype or None, shape, value.size, list(nodes), fields)


def error_json(error: Error | None) -> dict[str, Any] | None:
    if error is None:
        return None
    return {
        "kind": error.kind,
        "type": error.type,
        "message": error.message,
        "source": error.source,
        "task": task_text(error.task) if error.task else None,
        "node": error.node or None,
        "derived": error.derived,
        "traceback": error.traceback or None,
    }


def handle_state(task: TaskView, output: int = 0) -> tuple[str, Sequence[str]]:
    """Say whether a handle is pending, ready, failed, lost or freed, and where its copies are."""
    if task.is_freed(output):
        return "freed", ()
    if task.state != DONE:
        return "failed" if task.settled else "pending", ()
    places = task.places[output] if task.places else [HEAD]
    return "ready" if places else "lost", places


def handle_json(task: TaskView, output: int = 0) -> dict[str, Any]:
    state, places = handle_state(task, output)
    value = task.values[output] if state in ("ready", "lost") else None
    error = task.error
    if state == "lost" and (loss := loss_of(task)) and loss.error:
        error = loss.error._replace(message=f"lost because {loss.error.message}", task=task.id, node=loss.node)
    fields = handle_info(task.id + output, state, value, places, error)._asdict()
    del fields["progress"], fields["metrics"]
    del fields["preview"]  # Making one can mean loading NumPy, so only `inspect` does.
    return fields


def loss_of(task: TaskView) -> Event | None:
    """Give the latest event in which the task's value was lost."""
    return next((event for event in reversed(task.history) if event.what == VALUE_LOST and event.error), None)


def invocation_of(task: TaskView) -> Invocation:
    """Give a task's command or arguments. Those of a Python call are pickled, so it has only its files."""
    return unpack(task.payload, Invocation) if task.payload else Invocation()

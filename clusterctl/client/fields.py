"""The public fields of an error and of a handle, which are the same in Python and in `--json`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from clusterctl.protocol.ids import handle_text, task_of, task_text
from clusterctl.protocol.model import Error, Value


class HandleInfo(NamedTuple):
    id: str
    state: str  # pending, ready, failed or lost
    type: str | None
    dtype: str | None
    shape: tuple[int, ...] | None
    bytes: int | None
    nodes: list[str]
    error: dict[str, Any] | None
    preview: str = ""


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

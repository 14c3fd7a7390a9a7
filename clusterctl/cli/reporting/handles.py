"""A handle's metadata, which is told without moving its data."""

from collections.abc import Sequence
from typing import Any

from clusterctl.cli.reporting.lookup import Lookup
from clusterctl.cli.reporting.results import Result, error_json
from clusterctl.core.rows import VALUE_LOST
from clusterctl.protocol.ids import handle_text
from clusterctl.protocol.work import DONE, EACH, HEAD, Error


def handle_state(lookup: Lookup, task: Result, output: int = 0) -> tuple[str, Sequence[str]]:
    """Pending, ready, failed, lost or freed, and where its copies are."""
    if task.is_freed(output):
        return "freed", ()
    if task.state != DONE:
        return "failed" if task.settled else "pending", ()
    value = task.progress.values[output]
    if not value.key or value.form == EACH:
        places: Sequence[str] = [HEAD]
    elif task.live and task.live.places:
        places = task.live.places[output]
    elif (lookup.folder.values / value.key).exists():
        places = [HEAD]
    else:  # With no head to ask, a node that may be running is taken to have it still.
        places = [task.node] if any(member.name == task.node for member in lookup.config.members) else []
    return "ready" if places else "lost", places


def handle_json(lookup: Lookup, task: Result, output: int = 0) -> dict[str, Any]:
    state, places = handle_state(lookup, task, output)
    value = task.progress.values[output] if state in ("ready", "lost") else None
    return {
        "id": handle_text(task.id + output),
        "state": state,
        "type": value and value.type,
        "dtype": (value and value.dtype) or None,
        "shape": value and value.shape,
        "bytes": value and value.size,
        "nodes": places,
        "error": error_json(_loss(task) if state == "lost" else task.error),
    }


def _loss(task: Result) -> Error:
    for event in reversed(task.history):
        if event.what == VALUE_LOST and event.error:
            return event.error._replace(message=f"lost because {event.error.message}", task=task.id, node=event.node)
    return Error("lost", "HandleLost", "no copy of it is left", task=task.id, node=task.node)

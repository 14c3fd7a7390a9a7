"""A handle's metadata, which is told without moving its data."""

from collections.abc import Sequence
from typing import Any

from clusterctl.cli.reporting.lookup import Lookup
from clusterctl.cli.reporting.tasks import Task
from clusterctl.core.rows import VALUE_LOST
from clusterctl.protocol.fields import handle_info
from clusterctl.protocol.work import DONE, EACH, HEAD, Error


def handle_state(lookup: Lookup, task: Task, output: int = 0) -> tuple[str, Sequence[str]]:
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


def handle_json(lookup: Lookup, task: Task, output: int = 0) -> dict[str, Any]:
    state, places = handle_state(lookup, task, output)
    value = task.progress.values[output] if state in ("ready", "lost") else None
    error = _loss(task) if state == "lost" else task.error
    fields = handle_info(task.id + output, state, value, places, error)._asdict()
    del fields["preview"]  # Making one can mean loading NumPy, so only `inspect` does.
    return fields


def _loss(task: Task) -> Error | None:
    for event in reversed(task.history):
        if event.what == VALUE_LOST and event.error:
            return event.error._replace(message=f"lost because {event.error.message}", task=task.id, node=event.node)
    return None

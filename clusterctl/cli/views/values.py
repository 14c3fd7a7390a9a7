"""What a handle holds, as far as that can be told without unpickling.

A handle's metadata, which is told without moving its data.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from clusterctl.base.limits import MIB
from clusterctl.base.units import format_size
from clusterctl.cli.views.tasks import TaskView
from clusterctl.client.api import Client
from clusterctl.client.fields import handle_info
from clusterctl.data import valuefile
from clusterctl.data.valuefile import Part
from clusterctl.errors import ClusterError, ClusterUnavailable, InvalidRequest
from clusterctl.protocol.client import Locate, Located
from clusterctl.protocol.ids import handle_text
from clusterctl.protocol.model import DONE, EACH, HEAD, JSON, NPY, PACK, PICKLE, RESIDENT, VALUE_LOST, Error, Value

# A larger pickle is fetched to look for plain data only if its type promises some.
_HOPEFUL_BYTES = 16 * MIB
_CONTAINERS = ("dict", "list", "tuple", "int", "OrderedDict", "defaultdict", "Counter")


class ValueMissing(ClusterError):
    """A value that was computed, but is not to be had."""

    def __init__(self, error: Error) -> None:
        super().__init__(error.message)
        self.error = error


class EqualKeys(InvalidRequest):
    """Keys such as 1 and "1" are the same in JSON, which would drop one of them."""


class Contents(NamedTuple):
    handle: int
    value: Value
    parts: Sequence[Part]  # As in a value's file.

    @property
    def json(self) -> Part:
        """Empty unless it is plain data."""
        return self.parts[{JSON: 0, PICKLE: 1}[self.value.form]] if self.value.form in (JSON, PICKLE) else b""

    def data(self) -> Any:
        return json.loads(str(self.json, "utf-8", "surrogatepass"), object_pairs_hook=self._dict)

    def _dict(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(whole := dict(pairs)) < len(pairs):
            problem = f"{summary(self.handle, self.value)} has keys that are equal as text"
            raise EqualKeys(f"{problem}\nGive -o a name that ends in .pkl.")
        return whole


class Shown(NamedTuple):
    """A task's value for a table or a line of JSON."""

    data: Any = None
    summary: str = ""  # In its place, if it is not plain data.
    error: Error | None = None  # Why there is neither.


def lives_in_runner(value: Value) -> bool:
    """Whether it is an object in one or more runners, which only a task can get at."""
    return value.form in (RESIDENT, EACH, PACK)


def fetch(lookup: Client, handle: int, value: Value) -> Contents:
    if lives_in_runner(value):
        advice = f"`{lookup.command('submit', 'copy:copy', f'@{handle_text(handle)}')}` makes a value of it."
        raise InvalidRequest(f"handle {handle_text(handle)} is a live object in a worker\n{advice}")
    path = ""
    if value.key and lookup.folder.head():
        answer = lookup.connection.answer(Locate(handle))
        if isinstance(answer, Error):
            raise ClusterUnavailable(answer.message) if answer.kind == "unavailable" else ValueMissing(answer)
        assert isinstance(answer, Located)
        value, path = answer
    elif value.key:
        path = _saved(lookup, handle, value)
    try:
        return Contents(handle, value, valuefile.read(path) if path else [value.data, value.view])
    except OSError as error:
        raise ValueMissing(_lost(handle, f"cannot be read: {error}")) from None


def shown(lookup: Client, task: TaskView, output: int = 0) -> Shown:
    if task.state != DONE:
        return Shown(error=task.error)
    handle = task.id + output
    if task.is_freed(output):
        return Shown(error=Error("invalid", "HandleNotFound", f"handle {handle_text(handle)} was freed", "client"))
    value = task.progress.values[output]
    try:
        # Asking for a lost value has it computed again, or else tells why it cannot be.
        lost = value.stored and handle_state(lookup, task, output)[0] == "lost"
        if (lost or _may_be_plain(value)) and (contents := fetch(lookup, handle, value)).json:
            return Shown(contents.data())
    except ValueMissing as missing:
        return Shown(error=missing.error)
    except EqualKeys:
        pass
    return Shown(summary=summary(handle, value))


def _may_be_plain(value: Value) -> bool:
    if value.form != PICKLE:
        return value.form == JSON
    return value.size <= _HOPEFUL_BYTES or value.type in _CONTAINERS


def type_text(value: Value) -> str:
    """Like `dict`, or for an array `float32[3,4]`."""
    return value.type if value.shape is None else f"{value.dtype}[{','.join(map(str, value.shape))}]"


def summary(handle: int, value: Value) -> str:
    array = "" if value.shape is None else f"{value.type} "
    return f"<{array}{type_text(value)}, {format_size(value.size)}, handle {handle_text(handle)}>"


def preview(value: Value) -> str:
    """The start of a value, from what the record has of it."""
    if value.preview or value.key:
        return value.preview
    if value.form == NPY:
        from clusterctl.data import values

        return values.preview(values.decode(value))
    if value.form in (JSON, PICKLE):
        return (value.data if value.form == JSON else value.view)[:200].decode(errors="replace")
    return repr(value.data[:50]) if value.size else ""


def _saved(lookup: Client, handle: int, value: Value) -> str:
    if value.stored and (path := lookup.folder.values / value.key).exists():
        return str(path)
    if lookup.config.members:  # A node may still have it.
        raise lookup.folder.absence()
    raise ValueMissing(_lost(handle, "was lost: it was not saved when the cluster went down"))


def _lost(handle: int, how: str) -> Error:
    return Error("lost", "HandleLost", f"handle {handle_text(handle)} {how}", "client")


def handle_state(lookup: Client, task: TaskView, output: int = 0) -> tuple[str, Sequence[str]]:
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


def handle_json(lookup: Client, task: TaskView, output: int = 0) -> dict[str, Any]:
    state, places = handle_state(lookup, task, output)
    value = task.progress.values[output] if state in ("ready", "lost") else None
    error = _loss(task) if state == "lost" else task.error
    fields = handle_info(task.id + output, state, value, places, error)._asdict()
    del fields["preview"]  # Making one can mean loading NumPy, so only `inspect` does.
    return fields


def _loss(task: TaskView) -> Error | None:
    for event in reversed(task.history):
        if event.what == VALUE_LOST and event.error:
            return event.error._replace(message=f"lost because {event.error.message}", task=task.id, node=event.node)
    return None

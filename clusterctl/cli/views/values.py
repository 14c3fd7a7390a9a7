"""What a handle holds, as far as that can be told without unpickling."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from clusterctl.base.limits import MIB
from clusterctl.base.units import format_size
from clusterctl.client.api import Client, ValueMissing
from clusterctl.client.fields import handle_state
from clusterctl.data.valuefile import Part
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.protocol.client import TaskView
from clusterctl.protocol.ids import handle_text
from clusterctl.protocol.stored import DONE, EACH, JSON, NPY, PACK, PICKLE, RESIDENT, Error, Value

# A larger pickle is fetched to look for plain data only if its type promises some.
_SMALL_PICKLE_BYTES = 16 * MIB
_CONTAINERS = ("dict", "list", "tuple", "int", "OrderedDict", "defaultdict", "Counter")


class EqualKeys(InvalidRequest):
    """Keys such as 1 and "1" are the same in JSON, which would drop one of them."""


class LoadedValue(NamedTuple):
    """A value with its data at hand."""

    handle: int
    value: Value
    parts: Sequence[Part]  # They are as in a value's file.

    @property
    def json(self) -> Part:
        """The value as JSON, or nothing if it is not plain data."""
        if self.value.form == JSON:
            return self.parts[0]
        return self.parts[1] if self.value.form == PICKLE else b""

    def data(self) -> Any:
        return json.loads(str(self.json, "utf-8", "surrogatepass"), object_pairs_hook=self._dict)

    def _dict(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(whole := dict(pairs)) < len(pairs):
            problem = f"{summary(self.handle, self.value)} has keys that are equal as text"
            raise EqualKeys(f"{problem}\nGive -o a name that ends in .pkl.")
        return whole


class ShownValue(NamedTuple):
    """A task's value for a table or a line of JSON."""

    data: Any = None
    summary: str = ""  # What stands in its place if it is not plain data.
    error: Error | None = None  # Why there is neither.


def lives_in_runner(value: Value) -> bool:
    """Say whether it is an object in one or more runners, which only a task can get at."""
    return value.form in (RESIDENT, EACH, PACK)


def fetch(client: Client, handle: int, value: Value) -> LoadedValue:
    if lives_in_runner(value):
        advice = f"`{client.command('submit', 'copy:copy', f'@{handle_text(handle)}')}` makes a value of it."
        raise InvalidRequest(f"handle {handle_text(handle)} is a live object in a worker\n{advice}")
    if not value.key:
        return LoadedValue(handle, value, [value.data, value.view])
    try:
        return LoadedValue(handle, *client.fetch(handle))
    except ValueMissing as missing:
        if missing.error.kind == "unavailable":
            raise ClusterUnavailable(missing.error.message) from None
        raise
    except OSError as error:
        message = f"handle {handle_text(handle)} cannot be read: {error}"
        raise ValueMissing(Error("lost", "HandleLost", message, "client")) from None


def shown(client: Client, task: TaskView, output: int = 0) -> ShownValue:
    if task.state != DONE:
        return ShownValue(error=task.error)
    handle = task.id + output
    if task.is_freed(output):
        return ShownValue(error=Error("invalid", "HandleNotFound", f"handle {handle_text(handle)} was freed", "client"))
    value = task.values[output]
    try:
        # Asking for a lost value has it computed again, or else tells why it cannot be.
        lost = value.stored and handle_state(task, output)[0] == "lost"
        if (lost or _may_be_plain(value)) and (contents := fetch(client, handle, value)).json:
            return ShownValue(contents.data())
    except ValueMissing as missing:
        return ShownValue(error=missing.error)
    except EqualKeys:
        pass
    return ShownValue(summary=summary(handle, value))


def _may_be_plain(value: Value) -> bool:
    if value.form != PICKLE:
        return value.form == JSON
    return value.size <= _SMALL_PICKLE_BYTES or value.type in _CONTAINERS


def type_text(value: Value) -> str:
    """Name a type, like `dict`, or for an array `float32[3,4]`."""
    return value.type if value.shape is None else f"{value.dtype}[{','.join(map(str, value.shape))}]"


def summary(handle: int, value: Value) -> str:
    array = "" if value.shape is None else f"{value.type} "
    return f"<{array}{type_text(value)}, {format_size(value.size)}, handle {handle_text(handle)}>"


def preview(value: Value) -> str:
    """Give the start of a value, from what the record has of it."""
    if value.preview or value.key:
        return value.preview
    if value.form == NPY:
        from clusterctl.data import values

        return values.preview(values.decode(value))
    if value.form in (JSON, PICKLE):
        return (value.data if value.form == JSON else value.view)[:200].decode(errors="replace")
    return repr(value.data[:50]) if value.size else ""

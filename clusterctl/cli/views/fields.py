"""Fields: what can be told of a task, a job or a node, declared once for every command that shows it.

`--json`, tables, `inspect`, `tasks --sort` and the dashboard each choose fields by name from one list. So a value is
worked out and spelled in one place, and they cannot come to disagree. The lists are in `tasks.py`, `jobs.py` and
`nodes.py`, beside this module.

A field's name is its key in JSON, which scripts depend on (`tests/cli/jobs/test_json_keys.py`). Each command names the
keys that it prints, rather than printing them all, so a new field changes no output until a command asks for it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from clusterctl.base.units import format_duration, format_size
from clusterctl.cli.views.wording import first_few
from clusterctl.sweep.sources import cell_text

T = TypeVar("T")
Format = Callable[[Any], str]
# `inspect` shows this many items of a list.
ITEMS_SHOWN = 20


def plain_text(value: object) -> str:
    return first_few(value, ITEMS_SHOWN) if isinstance(value, list | tuple) else str(value)


def percentage(share: float) -> str:
    return f"{share:.0%}"


def exact_size(size: int) -> str:
    return f"{size:,} ({format_size(size)})" if size >= 1024 else f"{size:,}"


def pairs_text(pairs: Mapping[str, object]) -> str:
    return " ".join(f"{name}={cell_text(value)}" for name, value in pairs.items() if value is not None)


def line_each(format: Format) -> Format:
    """Make the format of a list that has a line for each item."""
    return lambda items: "\n".join(map(format, items))


class Field(NamedTuple, Generic[T]):
    """One thing that can be told of a subject."""

    name: str
    title: str  # Of its column in a table.
    get: Callable[[T], Any]  # Gives the value as JSON has it, or None.
    format: Format = plain_text  # Spells a value other than None for people.
    in_full: Format | None = None  # Takes the place of `format` in `inspect`, which has more room.
    is_amount: bool = False  # An amount is aligned to the right, and sorted largest first.

    def text(self, subject: T) -> str:
        value = self.get(subject)
        return "" if value is None else self.format(value)


class FieldValue(NamedTuple):
    """A field as `inspect` shows it for one subject. It is left out of the text if it comes to nothing."""

    name: str
    value: Any
    format: Format = plain_text


class Fields(dict[str, Field[T]]):
    """The fields of one kind of subject, by name."""

    def __init__(self, *fields: Field[T]) -> None:
        super().__init__((field.name, field) for field in fields)

    def pick(self, *names: str) -> list[Field[T]]:
        return [self[name] for name in names]

    def json(self, subject: T, *names: str) -> dict[str, Any]:
        return {name: self[name].get(subject) for name in names}

    def inspected(self, subject: T, *names: str) -> list[FieldValue]:
        return [FieldValue(each.name, each.get(subject), each.in_full or each.format) for each in self.pick(*names)]


def tabulated(
    columns: Sequence[Field[T]], subjects: Collection[T], optional: Collection[str] = ()
) -> tuple[list[str], list[list[str]], list[str]]:
    """Give the arguments of `terminal.table`. An `optional` column is left out if it is empty."""
    columns = [each for each in columns if each.name not in optional or any(map(each.text, subjects))]
    rows = [[column.text(subject) for column in columns] for subject in subjects]
    return [column.title for column in columns], rows, [column.title for column in columns if column.is_amount]


# Tasks and jobs both have these. Without a peak, nothing was measured.
USAGE_FIELDS: list[Field[Any]] = [
    Field(
        "cpu_seconds",
        "CPU",
        lambda subject: round(subject.cpu_seconds, 6) if subject.peak_bytes else None,
        format_duration,
        is_amount=True,
    ),
    Field("peak_bytes", "MEMORY", lambda subject: subject.peak_bytes or None, format_size, exact_size, is_amount=True),
]

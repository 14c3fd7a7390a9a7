"""One source of a job's inputs, and the limits that all of them share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from clusterctl.base.limits import CELL_BYTES, MIB, TASKS_PER_JOB
from clusterctl.errors import InvalidRequest

# Text as it was written, or any JSON value from JSON Lines.
Cell = Any


class _Absent(str):
    """Empty text to everything but the code that needs to tell the difference."""


# The cell of a JSON Lines row that lacks the key.
ABSENT = _Absent()


class Source(NamedTuple):
    """A file, a `--grid` or a `:::` group, held column by column."""

    origin: str
    columns: tuple[str, ...]  # Empty for bare items, and for a table without a header.
    cells: Sequence[Sequence[Cell]]
    lines: Sequence[int] = ()  # Where each row starts, if the source has lines.
    typed: bool = False  # Whether the cells are JSON values.
    separator: str = ""  # Tables only...
    decimal_mark: str = ""  # ...and likewise.
    notices: Sequence[str] = ()
    header_line: int = 0  # The line of a table that was taken for its header.
    linked: bool = False  # Its rows go with those of the source before it, and do not multiply them.

    @property
    def size(self) -> int:
        return len(self.cells[0]) if self.cells else 0

    def place(self, row: int, column: int) -> str:
        """Where a cell is, for the start of a message."""
        if not self.lines:
            return self.origin if self.size == 1 else f"{self.origin}, {'value' if self.columns else 'item'} {row + 1}"
        line = f"{self.origin}, line {self.lines[row]}"
        if not self.columns and len(self.cells) == 1:
            return line
        return f"{line}, column {self.columns[column] if self.columns else column + 1}"


def check_count(origin: str, tasks: int) -> None:
    if tasks > TASKS_PER_JOB:
        raise too_many(f"{origin}: {tasks:,} tasks")


def too_many(what: str) -> InvalidRequest:
    return InvalidRequest(
        f"{what} are more than the {TASKS_PER_JOB:,} that a job may have\n"
        "Split it into several jobs, or give each task more to do."
    )


def oversized(place: str) -> InvalidRequest:
    return InvalidRequest(
        f"{place}: a cell is larger than the limit of {CELL_BYTES // MIB} MiB\n"
        "Look for a quote that is never closed, or put the data in a file and pass its name."
    )


def is_oversized(text: str) -> bool:
    return len(text) > CELL_BYTES // 4 and len(text.encode(errors="replace")) > CELL_BYTES


def excerpt(cell: Cell) -> str:
    """A cell as a message shows it: quoted, on one line, and short."""
    shown = repr(cell)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."

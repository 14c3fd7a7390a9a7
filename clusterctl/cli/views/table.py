"""The table of a job with many tasks has its inputs, then its results, then how each task fared."""

import io
import marshal
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from clusterctl.base.limits import MIB
from clusterctl.cli.views import terminal
from clusterctl.cli.views.formats import write_table
from clusterctl.cli.views.saving import Unsaved, extension, writing
from clusterctl.cli.views.tasks import cells_of
from clusterctl.cli.views.values import ShownValue
from clusterctl.cli.views.wording import error_text
from clusterctl.protocol.client import TaskView
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.stored import DONE
from clusterctl.sweep.request import Report
from clusterctl.sweep.sources import cell_text

_OURS = ("_task", "_state", "_error")
# On a terminal, a cell is cut to this width.
_CELL_COLUMNS = 60


class Table:
    """The rows of a job's results. The last may bring a new column, so all wait in a temporary file."""

    def __init__(self, inputs: Sequence[str]) -> None:
        self._inputs = inputs
        self._keys: dict[str | None, object] = {}  # None stands for the results that are not dicts.

    def __enter__(self) -> Self:
        self._file = tempfile.SpooledTemporaryFile(4 * MIB)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, task: TaskView, shown: ShownValue) -> None:
        state, fields = task.state, shown.data
        if not isinstance(fields, dict):
            fields = {None: shown.summary or fields} if state == DONE else {}
        self._keys.update(fields)
        error = error_text(shown.error) if shown.error else None
        row = marshal.dumps((cells_of(task), fields, (task_text(task.id), state, error)))
        try:
            self._file.write(len(row).to_bytes(8) + row)
        except OSError as full:
            raise Unsaved(f"cannot write the table to {tempfile.gettempdir()}: {full.strerror}") from None

    def write(self, report: Report) -> None:
        """Save the table as the report's -o file, or else print it."""
        if report.output:
            with writing(report.output) as file:
                text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
                write_table(text, extension(report.output), self._columns(), self._rows(), verbatim=report.verbatim)
                text.detach()
        elif terminal.is_terminal(sys.stdout):
            for page in terminal.pages(self._rows()):
                _print_aligned(self._columns(), page)
        else:
            write_table(sys.stdout, "csv", self._columns(), self._rows(), verbatim=report.verbatim)

    def _columns(self) -> list[str]:
        taken = set(_OURS)

        def distinct(name: str, prefix: str) -> str:
            while name in taken:
                name = f"{prefix}.{name}"
            taken.add(name)
            return name

        inputs = [distinct(name, "input") for name in self._inputs]
        return [*inputs, *(distinct("result" if key is None else key, "result") for key in self._result_keys()), *_OURS]

    def _result_keys(self) -> list[str | None]:
        return list(self._keys) or [None]

    def _rows(self) -> Iterator[list[Any]]:
        keys = self._result_keys()
        self._file.seek(0)
        while length := self._file.read(8):
            cells, fields, ours = marshal.loads(self._file.read(int.from_bytes(length)))
            yield [*cells, *map(fields.get, keys), *ours]


def _print_aligned(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    numeric = [name for name, cells in zip(columns, zip(*rows, strict=True), strict=True) if _are_numbers(cells)]
    texts = [[terminal.clipped(terminal.one_line(cell_text(cell)), _CELL_COLUMNS) for cell in row] for row in rows]
    terminal.print_table(columns, texts, numeric)


def _are_numbers(cells: Iterable[Any]) -> bool:
    return {type(cell) for cell in cells} - {type(None)} in ({int}, {float}, {int, float})

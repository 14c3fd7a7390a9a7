"""Printing: data on stdout, and notices, errors and a line of progress on stderr."""

import contextlib
import itertools
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TextIO, TypeVar

from clusterctl.cli.views.formats import json_line
from clusterctl.protocol.stored import STDERR, STDOUT

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")
_ERASE_REST = "\x1b[K"
_PAGE_ROWS = 10_000  # This many rows of a table are held in memory, and aligned together.
_BAR_COLUMNS = 30

_GAP = "  "
# Controls other than tab and newline, marks that reorder text, and surrogates.
_HARMFUL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def is_terminal(stream: TextIO | None) -> bool:
    """Tell whether someone is watching the stream, on a screen that can redraw."""
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def harmless(text: str) -> str:
    """Spell out whatever a terminal would act on, as `\\x1b`. Tabs and newlines stay."""
    text = re.sub("[\udc80-\udcff]+", lambda raw: os.fsencode(raw[0]).decode(errors="surrogateescape"), text)
    return _HARMFUL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Make the text harmless and fit for a cell of a table."""
    return harmless(text).replace("\n", "\\n").replace("\t", "\\t")


def notice(text: str) -> None:
    """Tell the user. Lines after the first are indented."""
    print(harmless(text).rstrip().replace("\n", "\n  "), file=sys.stderr, flush=True)


def error(text: str) -> None:
    notice(f"error: {text}")


def print_json(value: object) -> None:
    print(json_line(value))


def print_outcome(json: bool, fields: object, text: str) -> None:
    """Say what a command has done: as JSON on stdout, or else in words on stderr."""
    if json:
        print_json(fields)
    else:
        notice(text)


def fatal(kind: str, type: str, message: str, *, json: bool) -> None:
    """Print an error of this command's own, as its last line."""
    if not json:
        error(message)
        return
    from clusterctl.client.fields import error_json
    from clusterctl.protocol.stored import Error

    print_json({"error": error_json(Error(kind, type, message, "client"))})


def size(stream: TextIO) -> tuple[int, int]:
    """Return a terminal's columns and rows, or the usual ones if nobody has sized it."""
    columns, rows = os.get_terminal_size(stream.fileno())
    return columns or 80, rows or 24


def counted(number: int, noun: str) -> str:
    """Return words like `1 node` or `1,200 tasks`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def width(text: str) -> int:
    """Return the number of columns that the text takes up."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text if not unicodedata.combining(c))


def clipped(text: str, columns: int) -> str:
    """Cut the text to that many columns, with an ellipsis if any of it is lost."""
    if width(text) <= columns:
        return text
    text = text[:columns]
    while text and width(text) >= columns:
        text = text[:-1]
    return f"{text}…"


def pages(rows: Iterator[T]) -> Iterator[list[T]]:
    """Cut the rows of a table of any length into lists that can be aligned."""
    while page := list(itertools.islice(rows, _PAGE_ROWS)):
        yield page


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = (), fit: int = 0
) -> list[str]:
    """Return aligned lines of plain text, with None as an empty cell. Columns named in `right` align to the right.

    The last column is cut short if that makes the lines `fit` in so many columns.
    """
    cells = [["" if cell is None else one_line(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(width, column)) for column in zip(*cells, strict=True)]
    room = fit - sum(each + len(_GAP) for each in widths[:-1])
    if width(cells[0][-1]) <= room < widths[-1]:
        widths[-1] = room

    def padded(cell: str, name: str, columns: int) -> str:
        cell = clipped(cell, columns)
        padding = " " * (columns - width(cell))
        return padding + cell if name in right else cell + padding

    return [_GAP.join(map(padded, row, header, widths)).rstrip() for row in cells]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    """Print a table. On a terminal, it has a bold header and is made to fit."""
    if is_terminal(sys.stdout):
        titles, *lines = table(header, rows, right, fit=size(sys.stdout)[0])
        print(f"\x1b[1m{titles}\x1b[0m", *lines, sep="\n")
    else:
        print("\n".join(table(header, rows, right)))


def console(stream: TextIO) -> "Console":
    """Return a rich console for a terminal, which reads no text as markup. Rich is slow to load."""
    from rich.console import Console

    columns, rows = size(stream)
    return Console(file=stream, width=columns, height=rows, markup=False, emoji=False, highlight=False)


class Screen:
    """The screen has tasks' output on our own two streams and, on a terminal, a line of progress below it.

    Only a failure to write stdout is raised, since a job must not suffer for a reader of its progress that has gone.
    """

    def __init__(self) -> None:
        self.redraws = is_terminal(sys.stderr)
        self._one_device = self.redraws and is_terminal(sys.stdout)
        self._drawn = False
        self._mid_line = False

    def __enter__(self) -> "Screen":
        return self

    def __exit__(self, *_: object) -> None:
        self.erase()

    def write(self, stream: int, data: bytes) -> None:
        if not data:
            return
        self.erase()
        if stream != STDOUT or self._one_device:
            self._mid_line = not data.endswith(b"\n")
        if stream == STDOUT:
            sys.stdout.buffer.write(data)
            return
        sys.stdout.flush()  # This keeps the order where both streams go to one place.
        with contextlib.suppress(OSError):
            sys.stderr.buffer.write(data)
            sys.stderr.flush()

    def notice(self, text: str) -> None:
        if self._mid_line:
            self.write(STDERR, b"\n")
        self.erase()
        sys.stdout.flush()
        with contextlib.suppress(OSError):
            notice(text)

    def draw(self, text: str, done: float | None = None, failed: float = 0.0) -> None:
        """Replace the line of progress. `done` and `failed` are shares of a bar, which comes first."""
        if not self.redraws or self._mid_line:
            return
        with contextlib.suppress(OSError):
            screen = console(sys.stderr)
            room = screen.width - 1
            text = clipped(one_line(text), room)
            columns = min(_BAR_COLUMNS, room // 4, room - width(text) - 1)
            with screen.capture() as line:
                if done is not None and columns >= 5:
                    _print_bar(screen, columns, done, failed)
                screen.out(text, end="")
            self._drawn = True
            print(f"\r{line.get()}{_ERASE_REST}", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._drawn:
            self._drawn = False
            with contextlib.suppress(OSError):
                print(f"\r{_ERASE_REST}", end="", file=sys.stderr, flush=True)


def _print_bar(screen: "Console", columns: int, done: float, failed: float) -> None:
    settled = int((done + failed) * columns)
    bad = min(settled, max(1, int(failed * columns))) if failed else 0
    full, empty = "#." if screen.options.ascii_only else "█░"
    screen.out(full * (settled - bad), style="green", end="")
    screen.out(full * bad, style="red", end="")
    screen.out(empty * (columns - settled), style="dim", end=" ")

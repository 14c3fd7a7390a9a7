"""Printing: data on stdout, and everything else on stderr.

Tasks' output on our own two streams and, on a terminal, a line of progress below it.
"""

import contextlib
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TextIO

from clusterctl.cli.views.formats import json_line
from clusterctl.protocol.model import STDERR, STDOUT

# Controls other than tab and newline, marks that reorder text, and surrogates.
_HARMFUL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def is_terminal(stream: TextIO | None) -> bool:
    """Whether someone is watching it, on a screen that can redraw."""
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def harmless(text: str) -> str:
    """With whatever a terminal would act on spelled out, as `\\x1b`. Tabs and newlines stay."""
    return _HARMFUL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Harmless, and fit for a cell of a table."""
    return harmless(text).replace("\n", "\\n").replace("\t", "\\t")


def notice(text: str) -> None:
    """Tell the user. Lines after the first are indented."""
    print(harmless(text).rstrip().replace("\n", "\n  "), file=sys.stderr, flush=True)


def error(text: str) -> None:
    notice(f"error: {text}")


def print_json(value: object) -> None:
    print(json_line(value))


def fatal(kind: str, type: str, message: str, json: bool) -> None:
    """An error of this command's own, as its last line."""
    if not json:
        return error(message)
    from clusterctl.client.fields import error_json
    from clusterctl.protocol.model import Error

    return print_json({"error": error_json(Error(kind, type, message, "client"))})


def size(stream: TextIO) -> tuple[int, int]:
    """Columns and rows. A terminal that nobody has sized reports none."""
    columns, rows = os.get_terminal_size(stream.fileno())
    return columns or 80, rows or 24


def counted(number: int, noun: str) -> str:
    """Like `1 node` or `1,200 tasks`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def width(text: str) -> int:
    """The columns that it takes up."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def clipped(text: str, columns: int) -> str:
    if width(text) <= columns:
        return text
    text = text[:columns]
    while text and width(text) >= columns:
        text = text[:-1]
    return f"{text}…"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> list[str]:
    """Aligned lines, with None as an empty cell. The columns named in `right` are aligned to the right."""
    cells = [["" if cell is None else one_line(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(width, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, name: str, columns: int) -> str:
        padding = " " * (columns - width(cell))
        return padding + cell if name in right else cell + padding

    return ["  ".join(map(padded, row, header, widths)).rstrip() for row in cells]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    print("\n".join(table(header, rows, right)))


_ERASE = "\r\x1b[K"
_BAR_COLUMNS = 30
_PLAIN, _DIM, _GREEN, _RED = "\x1b[0m", "\x1b[2m", "\x1b[32m", "\x1b[31m"


class Screen:
    """Only a failure to write stdout is raised: a job must not suffer for a reader of its progress that has gone."""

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
        sys.stdout.flush()  # Keeps the order where both streams go to one place.
        with contextlib.suppress(OSError):
            sys.stderr.buffer.write(data)
            sys.stderr.flush()

    def notice(self, text: str) -> None:
        self.write(STDERR, b"\n" * self._mid_line)
        self.erase()
        sys.stdout.flush()
        with contextlib.suppress(OSError):
            notice(text)

    def draw(self, text: str, done: float | None = None, failed: float = 0.0) -> None:
        """Replace the line of progress. `done` and `failed` are shares of a bar, which comes first."""
        if not self.redraws or self._mid_line:
            return
        with contextlib.suppress(OSError):
            room = size(sys.stderr)[0] - 1
            text = clipped(one_line(text), room)
            columns = min(_BAR_COLUMNS, room // 4, room - width(text) - 1)
            bar = f"{_bar(columns, done, failed)} " if done is not None and columns >= 5 else ""
            self._drawn = True
            print(f"\r{bar}{text}\x1b[K", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._drawn:
            self._drawn = False
            with contextlib.suppress(OSError):
                print(_ERASE, end="", file=sys.stderr, flush=True)


def _bar(columns: int, done: float, failed: float) -> str:
    settled = int((done + failed) * columns)
    bad = min(settled, max(1, int(failed * columns))) if failed else 0
    full, empty = "█░" if "utf" in sys.stderr.encoding.lower() else "#."
    if os.environ.get("NO_COLOR"):
        return full * settled + empty * (columns - settled)
    return f"{_GREEN}{full * (settled - bad)}{_RED}{full * bad}{_PLAIN}{_DIM}{empty * (columns - settled)}{_PLAIN}"

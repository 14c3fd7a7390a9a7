"""Printing: data on stdout, and everything else on stderr."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TextIO

from clusterctl.cli.formats import json_line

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
    from clusterctl.protocol.fields import error_json
    from clusterctl.protocol.work import Error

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

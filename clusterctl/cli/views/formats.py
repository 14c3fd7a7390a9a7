"""Results for other programs: CSV, TSV and strict JSON."""

import csv
import json
import math
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from types import SimpleNamespace
from typing import TextIO

from clusterctl.base.text import encodable

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
# Surrogates cannot be written as UTF-8, and some readers end a line at the other three.
_UNSAFE_IN_JSON = re.compile("[\ud800-\udfff\x85\u2028\u2029]")
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_NUMBER = re.compile(r" *[-+](?:(?:[0-9]+[.,]?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|Infinity) *")


def json_line(value: object) -> str:
    """Return strict JSON on one line, without the newline. Numbers that are not finite become text."""
    try:
        line = _encode(value)
    except ValueError:
        line = _encode(_finite(value))
    return line if line.isascii() else _UNSAFE_IN_JSON.sub(_as_escape, line)


def _as_escape(character: re.Match[str]) -> str:
    return f"\\u{ord(character[0]):04x}"


def _finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {_finite(key): _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def write_table(
    file: TextIO, format: str, columns: Sequence[str], rows: Iterable[Sequence[object]], verbatim: bool
) -> None:
    """Write csv, tsv or jsonl to a file that encodes with `surrogateescape`.

    Unless `verbatim`, text that a spreadsheet would run as a formula gets an apostrophe before it.
    """
    if format == "jsonl":
        for row in rows:
            file.write(json_line(dict(zip(columns, row, strict=True))) + "\n")
        return

    def write_line(line: str) -> None:
        file.write(encodable(line.removesuffix("\r\n")) + "\n")

    # Before Python 3.13, the writer quotes a carriage return only if that is part of its own line ending.
    writer = csv.writer(SimpleNamespace(write=write_line), delimiter={"csv": ",", "tsv": "\t"}[format])
    writer.writerows([_spelled(cell, verbatim) for cell in row] for row in chain([columns], rows))


def _spelled(cell: object, verbatim: bool) -> object:
    """Return a cell in a form that `csv` writes as we want it."""
    if isinstance(cell, str):
        if not verbatim and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
            return f"'{cell}"
        return cell
    if cell is None or type(cell) is int:
        return cell
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else json.dumps(cell)
    return json_line(cell)

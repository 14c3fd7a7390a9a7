"""Writing results for other programs: CSV, TSV and strict JSON."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TextIO

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
# Surrogates cannot be written as UTF-8, and some readers end a line at the other three.
_UNSAFE_IN_JSON = re.compile("[\ud800-\udfff\x85\u2028\u2029]")
_SURROGATES = re.compile("[\ud800-\udfff]")
_SURROGATES_BUT_NOT_BYTES = re.compile("[\ud800-\udc7f\udd00-\udfff]")
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_NUMBER = re.compile(r" *[-+](?:(?:[0-9]+[.,]?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|Infinity) *")


def json_line(value: object) -> str:
    """Strict JSON on one line, without the newline. Numbers that are not finite become text."""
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
    """Write csv, tsv or jsonl. Unless `verbatim`, text that a spreadsheet would run gets an apostrophe before it."""
    if format == "jsonl":
        for row in rows:
            file.write(json_line(dict(zip(columns, row, strict=True))) + "\n")
        return

    separator = {"csv": ",", "tsv": "\t"}[format]
    needs_quotes = re.compile(f'["\r\n{separator}]').search
    unwritable = _SURROGATES_BUT_NOT_BYTES if file.errors == "surrogateescape" else _SURROGATES

    def spell(cell: object) -> str:
        if isinstance(cell, str):
            text = cell if verbatim or not _FORMULA.match(cell) or _NUMBER.fullmatch(cell) else f"'{cell}"
        elif cell is None:
            return ""
        elif type(cell) is int or isinstance(cell, float):
            return str(cell) if type(cell) is int or math.isfinite(cell) else json.dumps(cell)
        else:
            text = json_line(cell)
        return '"' + text.replace('"', '""') + '"' if needs_quotes(text) else text

    for row in chain([columns], rows):
        line = separator.join(map(spell, row)) or '""'  # Readers skip a line with nothing on it.
        file.write((line if line.isascii() else unwritable.sub(_as_escape, line)) + "\n")

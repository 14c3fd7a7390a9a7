"""The type of a column that feeds a parameter with no annotation.

The guess is for the whole column: all numbers, all booleans, all JSON, or else all text. Guessing for each cell would
give one task the number 7 and the next the text `7b`.

A cell must stay itself. `007` and `2310009e13` are labels, and `3.1` beside `3.10` are two versions, so such a column
stays text. A notice says so where most of its cells do look like numbers.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from clusterctl.errors import InvalidRequest
from clusterctl.sweep.numerals import Ambiguous, is_grouped, plain_number
from clusterctl.sweep.sources import MISFITS, Source, excerpt, is_readable

# These are stricter than Python, since `007`, `+49`, `1_000`, `1E2` and `2310009e13` are more likely labels.
_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]*)")
_FLOAT = re.compile(r"-?(?![0-9]{4,}e[0-9]|[0-9]+E[0-9])((?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"nan|NaN|-?(?:inf|Inf|Infinity)")
# From here on, a float cannot hold every integer.
_EXACT_FLOATS = 1 << 53


def ambiguous(place: str, cell: str, error: Ambiguous) -> InvalidRequest:
    return InvalidRequest(f"{place}: {excerpt(cell)} {error}\nWrite it in one of those two ways.")


def guess_column(source: Source, column: int, name: str, notices: list[str]) -> dict[str, Any] | None:
    """Return the value of each distinct cell if all are numbers, all booleans or all JSON, or None for text."""
    cells = source.cells[column]
    distinct = [cell for cell in dict.fromkeys(cells) if cell.strip()]
    if not distinct:
        return None
    # Where commas also separate the cells, a quoted "1,2" is as likely to be a list as a number.
    mark = "" if source.separator == "," else source.decimal_mark
    number = _number_reader(mark)

    def keep_as_text(cell: str, reason: str) -> None:
        notices.append(
            f"{source.place(cells.index(cell), column)}: {excerpt(cell)} {reason}, so the whole column is passed as "
            "text\nFor numbers, annotate the parameter as int or float."
        )

    for read in (number, _boolean, _structure):
        try:
            values = {cell: read(cell) for cell in distinct}
        except MISFITS:
            continue
        for cell, value in values.items():
            if isinstance(value, Ambiguous):
                raise ambiguous(source.place(cells.index(cell), column), cell, value)
        if read is number and (change := _changed_identity(values, mark)):
            keep_as_text(*change)
            return None
        if any(type(value) is float for value in values.values()):
            if short := next((cell for cell, value in values.items() if _drops_digits(cell, value, mark)), None):
                notices.append(
                    f"{source.place(cells.index(short), column)}: {excerpt(short)} is passed as the number "
                    f"{values[short]}\nTo keep the text, annotate the parameter as `{name}: str`."
                )
            return {cell: float(value) if abs(value) < _EXACT_FLOATS else value for cell, value in values.items()}
        return values

    # One slip in a column of numbers turns them all into text, which should not go unremarked.
    if sum(is_readable(number, cell) or is_grouped(cell) for cell in distinct[:100]) * 2 > len(distinct[:100]):
        keep_as_text(next(cell for cell in distinct if not is_readable(number, cell)), "is not a plain number")
    return None


def _changed_identity(numbers: dict[str, Any], mark: str) -> tuple[str, str] | None:
    """Find a cell that would no longer be itself as a number, and say why."""
    firsts: dict[object, str] = {}
    for cell, number in numbers.items():
        first = firsts.setdefault(number, cell)
        if first.strip() != cell.strip() and str(numbers[first]).startswith("-") == str(number).startswith("-"):
            return cell, f"and {excerpt(first.strip())} would be one number"
    # A column that pads its numbers pads them all, so the zero of 3.10 beside 3.9 is part of a version or an id.
    texts = {cell: plain_number(cell, mark) for cell, number in numbers.items() if type(number) is float}
    unpadded = {text[:-2]: text for text in texts.values() if re.fullmatch(r"[1-9][0-9]*\.[1-9]", text)}
    for cell, text in texts.items():
        if text.endswith("0") and text[-3:-2] == "." and text[-2] != "0" and text[:-3] in unpadded:
            return cell, f"beside {excerpt(unpadded[text[:-3]])} would lose its last zero"
    return None


def _drops_digits(cell: str, number: float, mark: str) -> bool:
    """Tell whether a cell has decimal places that its number does not show, as `3.10` has."""
    if type(number) is not float or not math.isfinite(number) or cell == repr(number):
        return False
    from decimal import Decimal

    written, kept = (int(Decimal(text).as_tuple().exponent) for text in (plain_number(cell, mark), repr(number)))
    return written < kept


def _number_reader(mark: str) -> Callable[[str], Any]:
    def read(cell: str) -> int | float | Ambiguous:
        try:
            text = plain_number(cell, mark)
        except Ambiguous as doubt:
            return doubt  # It matters only if the rest of the column turns out to be numbers.
        if _INTEGER.fullmatch(text):
            if is_grouped(cell):  # So are 192.168.100.101 and 555 123 456.
                raise ValueError
            return int(text)
        if _NOT_FINITE.fullmatch(text):
            return float(text)
        if not (found := _FLOAT.fullmatch(text)):
            raise ValueError
        number, (digits, exponent) = float(text), found.groups()
        is_too_small = not number and float(digits) > 0
        if math.isinf(number) or is_too_small or (abs(number) >= _EXACT_FLOATS and not exponent):
            raise ValueError
        return number

    return read


def _boolean(cell: str) -> bool:
    return {"true": True, "false": False}[cell.strip().lower()]


def _structure(cell: str) -> Any:
    if not cell.lstrip().startswith(("[", "{")):
        raise ValueError
    return json.loads(cell)

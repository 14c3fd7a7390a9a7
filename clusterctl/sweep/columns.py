"""Typing a whole column for the parameter that it feeds: guesses, empty cells, and naming the cell that is wrong."""

import json
import math
import re
from typing import Any

from clusterctl.errors import InvalidRequest
from clusterctl.protocol.signature import ANY, NONE, Parameter, Type
from clusterctl.sweep.converters import MISFITS, Converter, converter, in_words
from clusterctl.sweep.numerals import Ambiguous, plain_number
from clusterctl.sweep.sources import ABSENT, Cell, Source, excerpt

# Stands for an empty cell that leaves its parameter to the default.
OMITTED: Any = object()

# Stricter than Python: `007`, `+49` and `1_000` are more likely labels than numbers.
_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]*)")
_FLOAT = re.compile(r"-?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"nan|NaN|-?(?:inf|Inf|Infinity)")
# From here on, a float cannot hold every integer.
_EXACT_FLOATS = 1 << 53
# How Python, JSON, SQL and R write that there is no value.
_NOTHING = ("None", "none", "null", "NULL", "NA")
_TEXT = Type("str")


def convert_column(source: Source, column: int, parameter: Parameter, notices: list[str]) -> list[Any]:
    """A JSON value, or OMITTED, for each cell."""
    members = parameter.type.members if parameter.type.kind == "union" else (parameter.type,)
    optional = NONE in members
    members = tuple(member for member in members if member != NONE) or members
    is_text = _TEXT in members or Type("bytes") in members
    convert = converter(members[0] if len(members) == 1 else Type("union", members), source.decimal_mark)
    cells = source.cells[column]

    if ANY in members and not source.typed:
        guessed = _guess(source, column, notices)
        is_text = guessed is None
        convert = converter(ANY) if guessed is None else guessed.__getitem__
    # JSON has its own ways to say that there is no value, so its "" and null mean what they say where they can.
    keeps_null = source.typed and ANY in members
    keeps_empty_text = keeps_null or (is_text and (source.typed or not optional))

    def is_empty(cell: Cell) -> bool:
        if not isinstance(cell, str):
            return cell is None and not keeps_null
        if keeps_empty_text:
            return cell is ABSENT
        return not (cell if is_text else cell.strip())

    values = []
    for row, cell in enumerate(cells):
        if not is_empty(cell):
            try:
                values.append(convert(cell))
            except MISFITS as error:
                if not optional or str(cell).strip() not in _NOTHING:
                    raise _misfit(source.place(row, column), cell, parameter, error) from None
                values.append(None)
        elif optional and (parameter.required or cell is not ABSENT):
            values.append(None)
        elif not parameter.required:
            values.append(OMITTED)
        else:
            needs = "a value" if ANY in members else in_words(parameter.type)
            raise InvalidRequest(
                f"{source.place(row, column)}: it is empty, but {parameter.name} needs {needs}\n"
                f"Fill it in, or give {parameter.name} a default."
            )
    return values


def _misfit(place: str, cell: Cell, parameter: Parameter, error: Exception) -> InvalidRequest:
    if isinstance(error, Ambiguous):
        return _ambiguous(place, cell, error)
    return InvalidRequest(f"{place}: {parameter.name} needs {in_words(parameter.type)}, not {excerpt(cell)}")


def _ambiguous(place: str, cell: str, error: Ambiguous) -> InvalidRequest:
    return InvalidRequest(f"{place}: {excerpt(cell)} {error}\nWrite it in one of those two ways.")


def _guess(source: Source, column: int, notices: list[str]) -> dict[str, Any] | None:
    """The value of each distinct cell, if all are numbers, all are booleans or all are JSON. None means text."""
    cells = source.cells[column]
    distinct = [cell for cell in dict.fromkeys(cells) if cell.strip()]
    if not distinct:
        return None
    # Where commas also separate the cells, a quoted "1,2" is as likely to be a list as a number.
    number = _number_reader("" if source.separator == "," else source.decimal_mark)
    for read in (number, _boolean, _structure):
        try:
            values = {cell: read(cell) for cell in distinct}
        except MISFITS:
            continue
        for cell, value in values.items():
            if isinstance(value, Ambiguous):
                raise _ambiguous(source.place(cells.index(cell), column), cell, value)
        if any(type(value) is float for value in values.values()):
            return {cell: float(value) if abs(value) < _EXACT_FLOATS else value for cell, value in values.items()}
        return values

    # One slip in a column of numbers turns them all into text, which should not go unremarked.
    if sum(_reads(number, cell) for cell in distinct[:100]) * 2 > len(distinct[:100]):
        odd = next(cell for cell in distinct if not _reads(number, cell))
        place = source.place(cells.index(odd), column)
        notices.append(f"{place}: {excerpt(odd)} is not a plain number, so the whole column is passed as text")
    return None


def _reads(read: Converter, cell: str) -> bool:
    try:
        read(cell)
    except MISFITS:
        return False
    return True


def _number_reader(mark: str) -> Converter:
    def read(cell: str) -> int | float | Ambiguous:
        try:
            text = plain_number(cell, mark)
        except Ambiguous as doubt:
            return doubt  # It matters only if the rest of the column turns out to be numbers.
        if _INTEGER.fullmatch(text):
            return int(text)
        if (_FLOAT.fullmatch(text) and math.isfinite(float(text))) or _NOT_FINITE.fullmatch(text):
            return float(text)
        raise ValueError

    return read


def _boolean(cell: str) -> bool:
    return {"true": True, "false": False}[cell.strip().lower()]


def _structure(cell: str) -> Any:
    if not cell.lstrip().startswith(("[", "{")):
        raise ValueError
    return json.loads(cell)

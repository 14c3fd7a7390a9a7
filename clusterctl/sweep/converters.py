"""Cells, converted to the type of the parameter that they feed. `protocol/signature.py` says why that happens here.

The results are JSON values, which a runner turns into the real thing. A whole column is converted before anything runs,
and the first cell that does not fit is named with its place. `guessing.py` has the parameters without annotations.
"""

import json
import math
import os
from collections.abc import Callable
from typing import Any

from clusterctl.errors import InvalidRequest
from clusterctl.protocol.signature import ANY, NONE, Parameter, Type, builder_of
from clusterctl.sweep import dates
from clusterctl.sweep.guessing import ambiguous, guess_column
from clusterctl.sweep.numerals import Ambiguous, plain_number
from clusterctl.sweep.sources import ABSENT, MISFITS, Cell, Source, excerpt

# A converter raises one of MISFITS for a cell that is not of its type.
Converter = Callable[[Cell], Any]

_TRUTH = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "off", "0"], False),
}
_WORDS = {
    "any": "any value",
    "none": "none",
    "str": "text",
    "int": "an integer",
    "float": "a number",
    "bool": "true or false",
    "path": "a path",
    "bytes": "text",
    "complex": "a complex number such as 1+2j",
    "decimal": "a decimal number",
    "fraction": "a fraction such as 2/3",
    "date": "a date such as 2024-12-31",
    "datetime": "a date and time such as 2024-12-31T23:59",
    "time": "a time such as 23:59",
    "uuid": "a UUID",
}
# Of a union's members, those that accept less are tried first. The rest rank between `float` and `bool`.
_RANKS = {"none": -3, "int": -2, "float": -1, "bool": 1, "any": 2, "str": 3, "path": 4, "bytes": 5}
# This stands for an empty cell that leaves its parameter to the default.
OMITTED: Any = object()

# These are how Python, JSON, SQL and R write that there is no value.
_NOTHING = ("None", "none", "null", "NULL", "NA")
_TEXT = Type("str")
_DATE_KINDS = ("date", "datetime", "time")


def convert_column(source: Source, column: int, parameter: Parameter, notices: list[str]) -> list[Any]:
    """Return a JSON value, or OMITTED, for each cell, and name the first cell that does not fit."""
    members = parameter.type.alternatives
    optional = NONE in members
    members = tuple(member for member in members if member != NONE) or members
    is_text = _TEXT in members or Type("bytes") in members
    cells = source.cells[column]
    order = dates.order_of(cells) if any(member.kind in _DATE_KINDS for member in members) else "unknown"
    convert = converter(members[0] if len(members) == 1 else Type("union", members), source.decimal_mark, order)

    if ANY in members and not source.typed:
        guessed = guess_column(source, column, parameter.name, notices)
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
        return ambiguous(place, cell, error)
    problem = f"{place}: {parameter.name} needs {in_words(parameter.type)}, not {excerpt(cell)}"
    if isinstance(error, dates.UnclearDate):
        return InvalidRequest(f"{problem}\n{error}")
    kinds = [member.kind for member in parameter.type.alternatives]
    if not parameter.required and set(kinds) <= {"int", "float", "bool"}:  # Its default may be all that says so.
        annotation = " | ".join([*kinds, "str"])
        problem += f"\nIf it takes text too, annotate it as `{parameter.name}: {annotation}`."
    return InvalidRequest(problem)


def in_words(expected: Type) -> str:
    """Return what a type is called in a message."""
    kind, members = expected.kind, expected.members
    if kind == "union":
        implied = {"none", "int"} if "float" in expected.kinds else {"none"}
        return " or ".join(in_words(member) for member in members if member.kind not in implied) or "none"
    if kind == "choice":
        return "one of " + ", ".join(dict.fromkeys(str(value) for _, value in expected.choices))
    if kind == "tuple":
        return f"a JSON list of {len(members)} items ({', '.join(map(in_words, members))})"
    if kind in _WORDS:
        return _WORDS[kind]
    whole = {"dict": "a JSON object", "array": "a rectangular JSON list"}.get(kind, "a JSON list")
    return whole if members[-1].kind == "any" else f"{whole} in which each value is {in_words(members[-1])}"


def converter(expected: Type, mark: str = "", order: dates.Order = "unknown") -> Converter:
    """Return a converter for the type, given its table's decimal mark and its column's order of day and month."""
    kind = expected.kind
    if kind in _SIMPLE:
        return _SIMPLE[kind]
    if kind in _NUMBERS:
        read = _NUMBERS[kind]
        return lambda cell: read(plain_number(_text(cell), mark))
    if kind in _DATE_KINDS:
        read_moment = dates.reader(kind, order)
        return lambda cell: read_moment(_text(cell).strip())
    if kind == "choice":
        return _choice(expected, mark)
    if kind == "union":
        members = sorted(expected.members, key=lambda member: _RANKS.get(member.kind, 0))
        return _first_of([converter(member, mark, order) for member in members])
    return _container(expected)


def _text(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, int | float):
        return json.dumps(cell)
    raise TypeError


def _encodable_text(cell: Cell) -> str:
    os.fsencode(text := _text(cell))
    return text


def _none(cell: Cell) -> None:
    if cell is not None:
        raise ValueError


def _integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        from decimal import Decimal

        # Spreadsheets write 3.0, and people 1e6.
        number = Decimal(text)
        if number.adjusted() > 308 or number != number.to_integral_value():
            raise
        return int(number)


def _float(text: str) -> float:
    number = float(text)
    if math.isinf(number) and "inf" not in text.lower():
        raise OverflowError
    return number


def _by_way_of(kind: str) -> Converter:
    """Make a converter that checks a text by building its value, and gives the value's own spelling."""
    return lambda cell: str(builder_of(kind)(_text(cell).strip()))


def _complex(text: str) -> str:
    return str(complex(text.replace(" ", ""))).strip("()")


_SIMPLE: dict[str, Converter] = {
    "any": lambda cell: cell,
    "none": _none,
    "str": _text,
    "path": _encodable_text,
    "bytes": _encodable_text,
    "bool": lambda cell: _TRUTH[_text(cell).strip().lower()],
    "uuid": _by_way_of("uuid"),
}
_NUMBERS: dict[str, Callable[[str], object]] = {
    "int": _integer,
    "float": _float,
    "decimal": _by_way_of("decimal"),
    "fraction": _by_way_of("fraction"),
    "complex": _complex,
}


def _choice(expected: Type, mark: str) -> Converter:
    exact = dict(reversed(expected.choices))
    loose = {spelling.casefold(): value for spelling, value in reversed(expected.choices)}

    def convert(cell: Cell) -> Any:
        text = _text(cell)
        return exact[text] if text in exact else loose[plain_number(text, mark).casefold()]

    return convert


def _first_of(converters: list[Converter]) -> Converter:
    def convert(cell: Cell) -> Any:
        doubt: ValueError = ValueError()
        for attempt in converters:
            try:
                return attempt(cell)
            except (Ambiguous, dates.UnclearDate) as error:
                doubt = error
            except MISFITS:
                continue
        raise doubt

    return convert


def _container(expected: Type) -> Converter:
    kind, members = expected.kind, [converter(member) for member in expected.members]
    is_typed = all(member.kind != "any" for member in expected.members)

    def as_dict(cell: Cell) -> Any:
        value = json.loads(cell) if isinstance(cell, str) else cell
        if not isinstance(value, dict):
            raise TypeError
        return {_text(members[0](key)): members[1](item) for key, item in value.items()}

    def as_list(cell: Cell) -> Any:
        items = _items(cell, is_typed=is_typed)
        if kind == "tuple":
            return [convert(item) for convert, item in zip(members, items, strict=True)]
        if kind == "array":
            return _rectangular(items, members[0])[0]
        if kind == "set" and not is_typed:
            set(items)  # Lists and objects cannot be members.
        return list(map(members[0], items))

    return as_dict if kind == "dict" else as_list


def _items(cell: Cell, *, is_typed: bool) -> list[Any]:
    """Read a JSON list or, where the type of the items is known, just the items with commas between them."""
    if isinstance(cell, str):
        text = cell.strip()
        if text.startswith("(") and text.endswith(")"):
            text = f"[{text[1:-1].rstrip(', ')}]"
        if text.startswith("["):
            cell = json.loads(text)
        elif is_typed:
            cell = [item.strip() for item in text.split(",")]
    if not isinstance(cell, list):
        raise TypeError
    return cell


def _rectangular(value: Any, convert: Converter) -> tuple[Any, tuple[int, ...]]:
    """Return nested lists with their items converted, and their shape."""
    if not isinstance(value, list):
        return convert(value), ()
    parts = [_rectangular(item, convert) for item in value]
    if len({shape for _, shape in parts}) > 1:
        raise ValueError
    return [item for item, _ in parts], (len(parts), *(parts[0][1] if parts else ()))

"""This module converts cells to the type of the parameter that they feed, or guesses one for a whole column.

The results are JSON values, which a runner turns into the real thing.
"""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from clusterctl.errors import InvalidRequest
from clusterctl.protocol.signature import ANY, NONE, Parameter, Type
from clusterctl.sweep import dates
from clusterctl.sweep.formats import UNKNOWN
from clusterctl.sweep.sources import ABSENT, Cell, Source, excerpt
from clusterctl.sweep.tables import Ambiguous, is_grouped, plain_number

# A converter raises one of MISFITS for a cell that is not of its type.
Converter = Callable[[Cell], Any]
MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)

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

# These are stricter than Python, since `007`, `+49`, `1_000`, `1E2` and `2310009e13` are more likely labels.
_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]*)")
_FLOAT = re.compile(r"-?(?![0-9]{4,}e[0-9]|[0-9]+E[0-9])((?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"nan|NaN|-?(?:inf|Inf|Infinity)")
# From here on, a float cannot hold every integer.
_EXACT_FLOATS = 1 << 53
# These are how Python, JSON, SQL and R write that there is no value.
_NOTHING = ("None", "none", "null", "NULL", "NA")
_TEXT = Type("str")
_MOMENTS = ("date", "datetime", "time")


def convert_column(source: Source, column: int, parameter: Parameter, notices: list[str]) -> list[Any]:
    """Return a JSON value, or OMITTED, for each cell, and name the first cell that does not fit."""
    members = _alternatives(parameter.type)
    optional = NONE in members
    members = tuple(member for member in members if member != NONE) or members
    is_text = _TEXT in members or Type("bytes") in members
    cells = source.cells[column]
    order = dates.order_of(cells) if any(member.kind in _MOMENTS for member in members) else "unknown"
    convert = converter(members[0] if len(members) == 1 else Type("union", members), source.decimal_mark, order)

    if ANY in members and not source.typed:
        guessed = _guess(source, column, parameter.name, notices)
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
    problem = f"{place}: {parameter.name} needs {in_words(parameter.type)}, not {excerpt(cell)}"
    if isinstance(error, dates.UnclearDate):
        return InvalidRequest(f"{problem}\n{error}")
    kinds = [member.kind for member in _alternatives(parameter.type)]
    if not parameter.required and set(kinds) <= {"int", "float", "bool"}:  # Its default may be all that says so.
        annotation = " | ".join([*kinds, "str"])
        problem += f"\nIf it takes text too, annotate it as `{parameter.name}: {annotation}`."
    return InvalidRequest(problem)


def _alternatives(expected: Type) -> tuple[Type, ...]:
    return expected.members if expected.kind == "union" else (expected,)


def _ambiguous(place: str, cell: str, error: Ambiguous) -> InvalidRequest:
    return InvalidRequest(f"{place}: {excerpt(cell)} {error}\nWrite it in one of those two ways.")


def _guess(source: Source, column: int, name: str, notices: list[str]) -> dict[str, Any] | None:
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
                raise _ambiguous(source.place(cells.index(cell), column), cell, value)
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
    if sum(_reads(number, cell) or is_grouped(cell) for cell in distinct[:100]) * 2 > len(distinct[:100]):
        keep_as_text(next(cell for cell in distinct if not _reads(number, cell)), "is not a plain number")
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


def as_text(value: Any, expected: Type) -> str | None:
    """Give what an f-string makes of a converted value once a runner has restored it, if that can be known here."""
    members = _alternatives(expected)
    kinds = {member.kind for member in members}
    if isinstance(value, list | dict) and "any" not in kinds:
        containers = [member for member in members if member.members]
        if len(containers) != 1 or containers[0].kind in ("set", "array"):
            return None
        if any(item.kind not in ("any", "str", "int", "float", "bool") for item in containers[0].members):
            return None
        return str(tuple(value) if containers[0].is_tuple else value)
    if not isinstance(value, str) or kinds & {"str", "any"}:
        return str(value)
    texts = dict(pair for member in members for pair in member.texts)
    if value in texts:
        return texts[value]
    if "datetime" in kinds:
        return value.replace("T", " ")
    if "complex" in kinds:
        return str(complex(value))
    return str(PurePath(value)) if "path" in kinds else value


def as_value(value: Any, expected: Type) -> object:
    """Give a converted value as a runner restores it, or UNKNOWN. It must be one for which `as_text` has a text."""
    members = [member for member in _alternatives(expected) if member != NONE]
    kinds = {member.kind for member in members}
    if isinstance(value, list) and "any" not in kinds and any(member.is_tuple for member in members):
        return tuple(value)
    if not isinstance(value, str) or kinds & {"str", "any"}:
        return value
    if len(kinds) > 1 or any(member.texts for member in members):
        return UNKNOWN
    import datetime
    from decimal import Decimal
    from fractions import Fraction
    from uuid import UUID

    makers: dict[str, Converter] = {kind: getattr(datetime, kind).fromisoformat for kind in _MOMENTS}
    makers |= {"choice": str, "path": Path, "complex": complex, "decimal": Decimal, "fraction": Fraction, "uuid": UUID}
    return makers.get(members[0].kind, lambda _: UNKNOWN)(value)


def default_value(text: str, expected: Type) -> object:
    """Give the default that an f-string shows as this text, or UNKNOWN."""
    import ast

    kinds = {member.kind for member in _alternatives(expected)}
    if text == "None" and "none" in kinds:
        return None
    if kinds - {"none"} == {"str"}:
        return text
    with contextlib.suppress(*MISFITS, SyntaxError):
        if kinds <= {"none", "int", "float", "bool", "list", "tuple"}:
            return ast.literal_eval(text)
        if not kinds & {"str", "any"}:
            return as_value(converter(expected)(text), expected)
    return UNKNOWN


def in_words(expected: Type) -> str:
    """Return what a type is called in a message."""
    kind, members = expected.kind, expected.members
    if kind == "union":
        kinds = {member.kind for member in members}
        implied = {"none", "int"} if "float" in kinds else {"none"}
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
    if kind in _MOMENTS:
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


def _bytes(cell: Cell) -> str:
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


def _decimal(text: str) -> str:
    from decimal import Decimal

    return str(Decimal(text))


def _fraction(text: str) -> str:
    from fractions import Fraction

    return str(Fraction(text))


def _complex(text: str) -> str:
    return str(complex(text.replace(" ", ""))).strip("()")


def _uuid(cell: Cell) -> str:
    from uuid import UUID

    return str(UUID(_text(cell).strip()))


_SIMPLE: dict[str, Converter] = {
    "any": lambda cell: cell,
    "none": _none,
    "str": _text,
    "path": _bytes,
    "bytes": _bytes,
    "bool": lambda cell: _TRUTH[_text(cell).strip().lower()],
    "uuid": _uuid,
}
_NUMBERS: dict[str, Callable[[str], object]] = {
    "int": _integer,
    "float": _float,
    "decimal": _decimal,
    "fraction": _fraction,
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
        items = _items(cell, is_typed)
        if kind == "tuple":
            return [convert(item) for convert, item in zip(members, items, strict=True)]
        if kind == "array":
            return _rectangular(items, members[0])[0]
        if kind == "set" and not is_typed:
            set(items)  # Lists and objects cannot be members.
        return list(map(members[0], items))

    return as_dict if kind == "dict" else as_list


def _items(cell: Cell, is_typed: bool) -> list[Any]:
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

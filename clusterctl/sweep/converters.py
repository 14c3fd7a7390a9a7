"""Reading one cell as a given type. The results are JSON values, which a runner turns into the real thing."""

import json
import math
import os
import re
from collections.abc import Callable
from typing import Any

from clusterctl.protocol.signature import Type
from clusterctl.sweep.numerals import Ambiguous, plain_number
from clusterctl.sweep.sources import Cell

# Each raises one of MISFITS for a cell that is not of its type.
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


def in_words(expected: Type) -> str:
    """What a type is called in a message."""
    kind, members, choices = expected
    if kind == "union":
        kinds = {member.kind for member in members}
        implied = {"none", "int"} if "float" in kinds else {"none"}
        return " or ".join(in_words(member) for member in members if member.kind not in implied) or "none"
    if kind == "choice":
        return "one of " + ", ".join(dict.fromkeys(str(value) for _, value in choices))
    if kind == "tuple":
        return f"a JSON list of {len(members)} items ({', '.join(map(in_words, members))})"
    if kind in _WORDS:
        return _WORDS[kind]
    whole = {"dict": "a JSON object", "array": "a rectangular JSON list"}.get(kind, "a JSON list")
    return whole if members[-1].kind == "any" else f"{whole} in which each value is {in_words(members[-1])}"


def converter(expected: Type, mark: str = "") -> Converter:
    """`mark` is the decimal mark of the table that the cells come from, if they come from one."""
    kind = expected.kind
    if kind in _SIMPLE:
        return _SIMPLE[kind]
    if kind in _NUMBERS:
        read = _NUMBERS[kind]
        return lambda cell: read(plain_number(_text(cell), mark))
    if kind in ("date", "datetime", "time"):
        return _moment(kind)
    if kind == "choice":
        return _choice(expected, mark)
    if kind == "union":
        members = sorted(expected.members, key=lambda member: _RANKS.get(member.kind, 0))
        return _first_of([converter(member, mark) for member in members])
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


def _moment(kind: str) -> Converter:
    """ISO 8601, and the two other orders that cannot be misread: 2024/12/31 and 31.12.2024."""
    import datetime

    parse = getattr(datetime, kind).fromisoformat
    other_orders = re.compile(r"(\d{4})/(\d\d?)/(\d\d?)|(\d\d?)\.(\d\d?)\.(\d{4})")

    def convert(cell: Cell) -> Any:
        text = _text(cell).strip()
        if found := other_orders.match(text):
            year, month, day = found.group(1, 2, 3) if found[1] else found.group(6, 5, 4)
            text = f"{year}-{month:0>2}-{day:0>2}{text[found.end() :]}"
        return parse(text).isoformat()

    return convert


def _choice(expected: Type, mark: str) -> Converter:
    exact = dict(reversed(expected.choices))
    loose = {spelling.casefold(): value for spelling, value in reversed(expected.choices)}

    def convert(cell: Cell) -> Any:
        text = _text(cell)
        return exact[text] if text in exact else loose[plain_number(text, mark).casefold()]

    return convert


def _first_of(converters: list[Converter]) -> Converter:
    def convert(cell: Cell) -> Any:
        doubt = ValueError()
        for attempt in converters:
            try:
                return attempt(cell)
            except Ambiguous as error:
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
    """A JSON list, or, where the type of the items is known, just the items with commas between them."""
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
    """Nested lists with their items converted, and their shape."""
    if not isinstance(value, list):
        return convert(value), ()
    parts = [_rectangular(item, convert) for item in value]
    if len({shape for _, shape in parts}) > 1:
        raise ValueError
    return [item for item, _ in parts], (len(parts), *(parts[0][1] if parts else ()))

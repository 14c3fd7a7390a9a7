"""The f-string part of placeholders: an output's braces, and formats such as the `:03d` of `{seed:03d}`.

A function's argument is formatted as the value that the function gets. Any other cell is text, so it takes only the
formats of numbers, and is read as a number for them.
"""

import re
from collections.abc import Callable

from clusterctl.errors import InvalidRequest
from clusterctl.sweep.sources import Cell, cell_text, excerpt

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_FORMATTED = re.compile(r"(.*?)((?:![rsa])?(?::.*)?)", re.DOTALL)
_SPEC = r":(?=.)(?:.?[<>=^])?[-+]?#?[0-9]*[,_]?(?:\.[0-9]+)?"
# Among a command's own braces, only these count as formats.
USUAL_FORMAT = re.compile(rf"![rsa](?::.*)?|{_SPEC}[bdeEfFgGosxX%]?")
_NUMBER_FORMAT = re.compile(rf"{_SPEC}[bdeEfFgGoxX%]|:0[0-9]+")
UNKNOWN = object()


class Spelled(str):
    """The text of a function's argument, with the value itself unless that is UNKNOWN outside a runner."""

    value: object

    @classmethod
    def of(cls, text: str, value: object) -> "Spelled":
        spelled = cls(text)
        spelled.value = value
        return spelled


def split_output(template: str) -> tuple[list[str], list[str]]:
    """Give the text round an output's placeholders, and what each has in its braces. Doubled braces are text."""
    pieces, bodies, position = [""], [], 0
    for found in _BRACES.finditer(template):
        pieces[-1] += template[position : found.start()]
        position = found.end()
        if found[1] is not None:
            bodies.append(found[1])
            pieces.append("")
        elif len(found[0]) == 2:
            pieces[-1] += found[0][0]
        else:
            raise InvalidRequest(
                f"{excerpt(template)}: a {found[0]} has no partner, or has other braces inside it\n"
                f"For a name with that brace, write {found[0] * 2}."
            )
    pieces[-1] += template[position:]
    return pieces, bodies


def split_format(body: str) -> tuple[str, str]:
    """Split `x!r:>5` into `x` and `!r:>5`."""
    found = _FORMATTED.fullmatch(body)
    assert found is not None
    return found[1], found[2]


def formatted(placeholder: str, cell: Cell, modifier: Callable[[str], str], format: str) -> str:
    """Give what a placeholder that has a format makes of a cell."""
    text = modifier(cell_text(cell))
    plain = f"{placeholder[: -len(format) - 1]}}}"
    advice = f"Write {plain} for the value as it is, or {{{placeholder}}} to keep the braces as text."
    is_argument = isinstance(cell, Spelled) and modifier is str
    if is_argument and cell.value is UNKNOWN:
        raise InvalidRequest(f"{placeholder}: only a runner could tell what that format makes of {text}\n{advice}")
    if not is_argument and not _NUMBER_FORMAT.fullmatch(format):
        raise InvalidRequest(f"{placeholder}: a cell takes only a number's format, such as :03d or :.2f\n{advice}")
    try:
        return f"{{0{format}}}".format(cell.value if is_argument else _number(text))
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidRequest(f"{placeholder}: {excerpt(text)} does not take that format ({error})\n{advice}") from None


def _number(text: str) -> int | float:
    try:
        return int(text)
    except ValueError:
        return float(text)

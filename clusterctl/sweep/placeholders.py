"""Placeholders: which braces in a command, an output or a variable are ours, and what each stands for."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import SLOT_MARK
from clusterctl.sweep.inputs import Inputs, match_name, near_miss
from clusterctl.sweep.sources import Cell, cell_text

_BRACES = re.compile(r"(?<!\$)\{\{([^{}]*)\}\}|(?<!\$)\{([^{}]*)\}")
_MODIFIED = re.compile(r"(.*?)(/\.|//|/|\.|)", re.DOTALL)
_NAME = re.compile(r"[^\W\d][\w-]*")
# GNU parallel gives these a meaning, some only with its --plus: Perl, positions from the end, and bash's expansions.
_FOREIGN = re.compile(
    r"(?:-?[0-9]+ ?)?=.*=|-[0-9]+[/.]{0,2}|##|0[#%]"
    r"|[0-9]?(?:\+/|\+?/?\.{2,3}|\+\.|:-[\w/.]+|%%?[^\s%]+|##?[^\s#]+|//?[^\s/]+/[^\s/]*)",
    re.DOTALL,
)
# A number in braces after one of these is a count in a regular expression.
_BEFORE_A_COUNT = re.compile(r"(?:[])]|\\[dswDSW])\Z")


def _base(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


MODIFIERS: dict[str, Callable[[str], str]] = {
    "": str,
    ".": lambda path: os.path.splitext(path)[0],
    "/": _base,
    "//": lambda path: os.path.dirname(path.rstrip("/") or path) or ".",
    "/.": lambda path: os.path.splitext(_base(path))[0],
}


class Placeholder(NamedTuple):
    """A placeholder stands for a column's cell, or else is `{#}`, `{%}`, `{out}` or a data set's name."""

    text: str
    column: int | None = None
    modifier: Callable[[str], str] = str
    by_name: bool = False
    mark: str = ""  # This stands for a data set's place, until a runner knows that.

    def value(self, cells: tuple[Cell, ...], number: int, out: str) -> str:
        if self.column is not None:
            return self.modifier(cell_text(cells[self.column]))
        return self.mark or (out if self is OUT else SLOT_MARK if self is SLOT else str(number))


NUMBER = Placeholder("{#}")
OUT = Placeholder("{out}")
SLOT = Placeholder("{%}")


class Pattern(NamedTuple):
    """A pattern is text with placeholders. There is a piece before each of them, and one after the last."""

    pieces: list[str]
    placeholders: list[Placeholder]

    @property
    def has_cells(self) -> bool:
        return any(each.column is not None for each in self.placeholders)

    def repeated(self, rows: int, width: int) -> "Pattern":
        """Give this pattern for several rows of that width. Cells that stand side by side are repeated together."""
        pattern = Pattern([self.pieces[0]], [])
        run: list[Placeholder] = []
        for index, each in enumerate(self.placeholders, start=1):
            run.append(each)
            following = self.placeholders[index : index + 1]
            if self.pieces[index] == " " and following and None not in (each.column, following[0].column):
                continue
            if each.column is not None:
                run = [one._replace(column=(one.column or 0) + row * width) for row in range(rows) for one in run]
            pattern.placeholders.extend(run)
            pattern.pieces.extend([*[" "] * (len(run) - 1), self.pieces[index]])
            run = []
        return pattern

    def fill(self, cells: tuple[Cell, ...], number: int, out: str = "", escape: Callable[[str], str] = str) -> str:
        text = self.pieces[0]
        for index, placeholder in enumerate(self.placeholders, start=1):
            text += escape(placeholder.value(cells, number, out)) + self.pieces[index]
        return text


def parse(text: str, inputs: Inputs | None, named: Mapping[str, Placeholder]) -> Pattern:
    """Split the text. The `named` placeholders come before any columns of their names."""
    pattern, position = Pattern([""], []), 0
    for found in _BRACES.finditer(text):
        escaped, body = found.groups()
        if escaped is not None:
            if escaped not in named and not _is_special(escaped, inputs):
                continue
            pattern.pieces[-1] += f"{text[position : found.start()]}{{{escaped}}}"
        elif body in named or (_is_special(body, inputs) and not _is_a_count(found, inputs)):
            pattern.pieces[-1] += text[position : found.start()]
            for placeholder in [named[body]] if body in named else _resolve(body, inputs):
                pattern.placeholders.append(placeholder)
                pattern.pieces.append(" ")  # Several items stand side by side.
            pattern.pieces[-1] = ""
        else:
            continue
        position = found.end()
    pattern.pieces[-1] += text[position:]
    return pattern


def whole_row(inputs: Inputs, passed: Collection[int | None]) -> list[Placeholder]:
    """Return what is appended to a command that has no placeholder: the items, or else every cell not yet `passed`."""
    columns = inputs.bare or range(len(inputs.columns))
    return [Placeholder("{}", column) for column in columns if column not in passed and not inputs.only_repeats(column)]


def columns_in(patterns: Iterable[Pattern]) -> set[int]:
    return {each.column for pattern in patterns for each in pattern.placeholders if each.column is not None}


def alone(placeholder: Placeholder) -> Pattern:
    return Pattern(["", ""], [placeholder])


def for_arguments(texts: Iterable[str], inputs: Inputs | None) -> tuple[list[str], dict[str, Placeholder]]:
    """Give the names in a function's outputs that are no columns, and placeholders for them as further columns."""
    names: list[str] = []
    placeholders = {}
    for body in (found[2] for text in texts for found in _BRACES.finditer(text) if found[2]):
        parts = _MODIFIED.fullmatch(body)
        assert parts is not None
        name, modifier = parts.groups()
        if name.isidentifier() and name != "out" and not (inputs and _column(name, inputs) is not None):
            column = (len(inputs.columns) if inputs else 0) + len(names)
            placeholders[body] = Placeholder(f"{{{body}}}", column, MODIFIERS[modifier])
            names.append(name)
    return names, placeholders


def _split_modifier(body: str, inputs: Inputs) -> tuple[str, str]:
    found = _MODIFIED.fullmatch(body)
    return (found[1], found[2]) if found and body not in inputs.columns else (body, "")


def _column(name: str, inputs: Inputs) -> int | None:
    """Find a column by its name or its number. Other numbers belong to patterns like `[0-9]{4}`."""
    if name == name.strip() and (header := match_name(name, inputs.columns)) is not None:
        return inputs.columns.index(header)
    return {str(number): column for number, column in enumerate(numbered(inputs), start=1)}.get(name)


def numbered(inputs: Inputs) -> list[int]:
    """Give the columns that `{1}`, `{2}` and so on stand for: the items, and then the columns of tables."""
    in_tables = [column for column, (source, _) in enumerate(inputs.homes) if source.columns and source.lines]
    return [*inputs.bare, *in_tables]


def _is_a_count(found: re.Match[str], inputs: Inputs | None) -> bool:
    """Tell whether a number that could be a table's column belongs to a regular expression or a format string."""
    body, text = found[2], found.string
    if inputs is None or not body.isdigit() or body in inputs.columns or _column(body, inputs) in inputs.bare:
        return False
    return bool(_BEFORE_A_COUNT.search(text, 0, found.start())) or "{0}" in text


def _is_special(body: str, inputs: Inputs | None) -> bool:
    """Tell whether braces round this text make a placeholder, rather than being the command's own."""
    if inputs is None:
        return body == "out"
    name, _ = _split_modifier(body, inputs)
    return (
        body in ("#", "%")
        or bool(_FOREIGN.fullmatch(body))
        or not name
        or bool(_NAME.fullmatch(name))
        or _column(name, inputs) is not None
    )


def _resolve(body: str, inputs: Inputs | None) -> list[Placeholder]:
    """Return the placeholders that the text between braces stands for, or refuse it."""
    if inputs is None:
        raise _misplaced_out()
    if body in ("#", "%"):
        return [NUMBER if body == "#" else SLOT]
    name, modifier = _split_modifier(body, inputs)
    text, known = f"{{{body}}}", ", ".join(f"{{{header}}}" for header in inputs.columns)
    if not name:
        if not inputs.bare and len(inputs.columns) > 1:
            raise InvalidRequest(f"{text}: the inputs have several columns and no bare item\nName one of {known}.")
        return [Placeholder(text, column, MODIFIERS[modifier]) for column in inputs.bare or (0,)]
    if (column := _column(name, inputs)) is not None:
        return [Placeholder(text, column, MODIFIERS[modifier], by_name=not name.isdigit())]
    if body == "out":
        raise _misplaced_out()
    if _FOREIGN.fullmatch(body):
        raise InvalidRequest(
            f"{text}: this is a replacement string of GNU parallel that clusterctl does not have\n"
            f"Under --shell, set x={{}} and use bash's own ${{x...}}. To keep the braces as text, write {{{text}}}."
        )
    meant = near_miss(name, inputs.columns)
    advice = f"Did you mean {{{meant}{modifier}}}?" if meant else f"The columns are {known}."
    raise InvalidRequest(f"{text}: there is no such column\n{advice} To keep the braces as text, write {{{text}}}.")


def _misplaced_out() -> InvalidRequest:
    return InvalidRequest(
        "{out}: it has a meaning only in a command that has an --out\n"
        "Add --out PATH to the command, or write {{out}} to keep the braces as text."
    )

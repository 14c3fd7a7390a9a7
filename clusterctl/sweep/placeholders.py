"""Placeholders: which braces in a command, an output or a variable are ours, and what each stands for.

There are two rules. In an output, every single brace is ours, as in an f-string (`parse_output`). A command has braces
of its own, as in `awk '{print $1}'`, `${HOME}` and `[0-9]{4}`, and having people double them all was rejected. So
there, only what could be a placeholder is ours (`parse`). What looks like one but names no column is refused, since
otherwise a slip would run every task with the same text.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import SLOT_MARK
from clusterctl.sweep.formats import USUAL_FORMAT, formatted, split_format, split_output
from clusterctl.sweep.inputs import Inputs
from clusterctl.sweep.sources import Cell, cell_text
from clusterctl.sweep.spelling import match_name, near_miss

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
    """What stands for a column's cell, or else `{#}`, `{%}`, `{out}`, `{cpus}` or a data set's name."""

    text: str
    column: int | None = None
    modifier: Callable[[str], str] = str
    by_name: bool = False
    mark: str = ""  # All tasks have this text: the number of CPUs, or what stands for a data set's place.
    format: str = ""  # As in an f-string, with its ! or colon.

    def value(self, cells: tuple[Cell, ...], number: int, out: str) -> str:
        if self.format:
            cell = number if self.column is None else cells[self.column]
            return formatted(self.text, cell, self.modifier, self.format)
        if self.column is not None:
            return self.modifier(cell_text(cells[self.column]))
        if self is OUT:
            return out
        if self is SLOT:
            return SLOT_MARK
        return self.mark or str(number)


NUMBER = Placeholder("{#}")
OUT = Placeholder("{out}")
SLOT = Placeholder("{%}")


class Pattern(NamedTuple):
    """Text with placeholders. There is a piece before each of them, and one after the last."""

    pieces: list[str]
    placeholders: list[Placeholder]

    @property
    def has_cells(self) -> bool:
        return any(each.column is not None for each in self.placeholders)

    def add(self, placeholders: Sequence[Placeholder], piece: str) -> None:
        """Append placeholders, with a space between each two, and then the text that follows them."""
        self.placeholders.extend(placeholders)
        self.pieces.extend([*[" "] * (len(placeholders) - 1), piece])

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
            pattern.add(run, self.pieces[index])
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
            if body not in named:
                _refuse_unnamed_format(body, inputs)
            pattern.pieces[-1] += text[position : found.start()]
            pattern.add([named[body]] if body in named else _resolve(body, inputs), "")
        else:
            continue
        position = found.end()
    pattern.pieces[-1] += text[position:]
    return pattern


def parse_output(text: str, inputs: Inputs | None, arguments: list[str] | None) -> Pattern:
    """Split an output, in which all single braces are ours.

    A function's output may name parameters that are no columns. They are added to `arguments`, as further columns.
    """
    pieces, bodies = split_output(text)
    pattern = Pattern(pieces[:1], [])
    for body, piece in zip(bodies, pieces[1:], strict=True):
        name, modifier, format = split_body(body, inputs)
        if arguments is not None and name != "out" and _is_parameter(name, inputs):
            column = (len(inputs.columns) if inputs else 0) + len(arguments)
            placeholders = [Placeholder(f"{{{body}}}", column, MODIFIERS[modifier], format=format)]
            arguments.append(name)
        elif inputs or body == "out":
            placeholders = _resolve(body, inputs)
        else:
            advice = "Name one of the function's parameters" if arguments is not None else "Add --grid, --each or :::"
            raise InvalidRequest(
                f"{{{body}}}: the job has no inputs that could fill it in\n"
                f"{advice}, or write {{{{{body}}}}} to keep the braces as text."
            )
        pattern.add(placeholders, piece)
    return pattern


def whole_row(inputs: Inputs, passed: Collection[int | None]) -> list[Placeholder]:
    """Return what is appended to a command that has no placeholder: the items, or else every cell not yet `passed`."""
    columns = inputs.bare or range(len(inputs.columns))
    return [Placeholder("{}", column) for column in columns if column not in passed and not inputs.only_repeats(column)]


def columns_in(patterns: Iterable[Pattern]) -> set[int]:
    return {each.column for pattern in patterns for each in pattern.placeholders if each.column is not None}


def alone(placeholder: Placeholder) -> Pattern:
    return Pattern(["", ""], [placeholder])


def parameters_in(text: str, inputs: Inputs | None) -> dict[str, Placeholder]:
    """Give a placeholder for all braces, single or doubled, that name no column but could name a parameter."""
    bodies = (found[1] or found[2] or "" for found in _BRACES.finditer(text))
    parts = {body: split_body(body, inputs) for body in bodies}
    return {
        body: Placeholder(f"{{{body}}}")
        for body, (name, _, format) in parts.items()
        if name != "out" and _is_parameter(name, inputs) and (not format or USUAL_FORMAT.fullmatch(format))
    }


def _is_parameter(name: str, inputs: Inputs | None) -> bool:
    return name.isidentifier() and not (inputs and _column(name, inputs) is not None)


def split_body(body: str, inputs: Inputs | None) -> tuple[str, str, str]:
    """Split what is between braces into a name, a modifier and a format. A column's name may hold any sign."""
    if inputs and body in inputs.columns:
        return body, "", ""
    found = _MODIFIED.fullmatch(body)
    assert found is not None
    field, format = split_format(body)
    if not format or (inputs and _column(found[1], inputs) is not None):
        return found[1], found[2], ""
    return *split_body(field, inputs)[:2], format


def _refuse_unnamed_format(body: str, inputs: Inputs | None) -> None:
    """In a command, `{:.2f}` is as likely to be Python's own as to be meant for the item."""
    name, modifier, format = split_body(body, inputs)
    if inputs and format and (not name or name.isdigit()) and not _FOREIGN.fullmatch(body):
        index = _column(name, inputs) if name else next(iter(inputs.bare), None)
        column = inputs.columns[index or 0]
        raise InvalidRequest(
            f"{{{body}}}: here a format needs its column's name\n"
            f"Write {{{column}{modifier}{format}}}, or {{{{{body}}}}} to keep the braces as text."
        )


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
    name, _, format = split_body(body, inputs)
    if format and not _FOREIGN.fullmatch(body):
        is_ours = name in ("", "%") or _column(name, inputs) is not None or near_miss(name, inputs.columns)
        return bool(is_ours and USUAL_FORMAT.fullmatch(format))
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
    name, modifier, format = split_body(body, inputs)
    if name == "#" and not modifier:
        return [Placeholder(f"{{{body}}}", format=format)]
    text, known = f"{{{body}}}", ", ".join(f"{{{header}}}" for header in inputs.columns)
    if not name and not _FOREIGN.fullmatch(body):
        if not inputs.bare and len(inputs.columns) > 1:
            raise InvalidRequest(f"{text}: the inputs have several columns and no bare item\nName one of {known}.")
        return [Placeholder(text, column, MODIFIERS[modifier], format=format) for column in inputs.bare or (0,)]
    if (column := _column(name, inputs)) is not None and not (format and _FOREIGN.fullmatch(body)):
        return [Placeholder(text, column, MODIFIERS[modifier], by_name=not name.isdigit(), format=format)]
    if body == "out":
        raise _misplaced_out()
    if _FOREIGN.fullmatch(body):
        raise InvalidRequest(
            f"{text}: this is a replacement string of GNU parallel that clusterctl does not have\n"
            f"Under --shell, set x={{}} and use bash's own ${{x...}}. To keep the braces as text, write {{{text}}}."
        )
    meant = near_miss(name, inputs.columns)
    advice = f"Did you mean {{{meant}{modifier}{format}}}?" if meant else f"The columns are {known}."
    raise InvalidRequest(f"{text}: there is no such column\n{advice} To keep the braces as text, write {{{text}}}.")


def _misplaced_out() -> InvalidRequest:
    return InvalidRequest(
        "{out}: it has a meaning only in a command that has an --out\n"
        "Add --out PATH to the command, or write {{out}} to keep the braces as text."
    )

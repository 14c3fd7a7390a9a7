"""This module finds the placeholders in a job's command and outputs, and fills them in for each row of its inputs."""

import glob
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from clusterctl.base.files import NAME_MAX_BYTES, staging_path
from clusterctl.base.limits import KIB
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.model import (
    ARTIFACT,
    CHECKPOINT,
    DATA_MARK,
    QUOTED_DATA_MARK,
    REPORT,
    REQUIRED,
    SLOT_MARK,
    DataSet,
    Output,
)
from clusterctl.sweep.inputs import Inputs, match_name, near_miss
from clusterctl.sweep.scripts import ShellScript, Unsafe, quote
from clusterctl.sweep.sources import Cell, cell_text, excerpt

# Linux starts no program with an argument this long, and a script is one argument.
ARGUMENT_BYTES = 128 * KIB
# This stands for the number of the attempt in `{out}`, until a runner knows it.
ATTEMPT = "\0"

FLAGS = {REQUIRED: "--out", ARTIFACT: "--artifact", REPORT: "--junit-from", CHECKPOINT: "--checkpoint"}

_BASH = ("bash", "-o", "pipefail", "-c")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
# Surrogates, other than those that stand for the bytes of a file name, have no encoding.
_UNUSABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
_UNSAFE = {
    "integer": "%s an integer, and bash would evaluate it where %s stands\n"
    "Only integers can go in arithmetic, in numeric tests, in subscripts and after >&.",
    "word": "%s a plain word, and from where %s stands it could be read as code\n"
    """Keep it out of eval, a trap's text, a second shell's script and names of variables. Write, for example,\n"""
    """x={}; trap 'rm -f "$x"' EXIT   or   bash -c 'wc "$1"' _ {}""",
}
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


def is_glob(template: str) -> bool:
    return bool(_WILDCARD.search(template))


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


def _parse(text: str, inputs: Inputs | None, named: Mapping[str, Placeholder]) -> Pattern:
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


def _whole_row(inputs: Inputs) -> list[Placeholder]:
    """Return what is appended to a command that has no placeholder: the items, or else every cell."""
    return [Placeholder("{}", column) for column in inputs.bare or range(len(inputs.columns))]


def _split_modifier(body: str, inputs: Inputs) -> tuple[str, str]:
    found = _MODIFIED.fullmatch(body)
    return (found[1], found[2]) if found and body not in inputs.columns else (body, "")


def _column(name: str, inputs: Inputs) -> int | None:
    """Find a column by its name or its number. Other numbers belong to patterns like `[0-9]{4}`."""
    if name == name.strip() and (header := match_name(name, inputs.columns)) is not None:
        return inputs.columns.index(header)
    return {str(number): column for number, column in enumerate(_numbered(inputs), start=1)}.get(name)


def _numbered(inputs: Inputs) -> list[int]:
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


class Expanded(NamedTuple):
    """This is one task's command and the names of its outputs."""

    argv: list[str]
    outs: list[str]


class Template:
    """A template has a job's outputs and its command: argv, one script if `shell`, or nothing for a function."""

    def __init__(
        self,
        command: Sequence[str],
        shell: bool,
        outs: Sequence[str],
        inputs: Inputs | None,
        batch: int = 0,
        extras: Sequence[Output] = (),
        data: Sequence[DataSet] = (),
    ) -> None:
        """Parse the command and the outputs. With a `batch`, each task gets that many rows, and each cell is a list."""
        declared = [*map(Output, outs), *extras]
        if any(_UNUSABLE.search(text) for text in (*command, *(output.pattern for output in declared))):
            raise InvalidRequest("the command or an --out holds a NUL or another character that no program can take")
        self._inputs = inputs
        self._outs = [_parse(output.pattern, inputs, {}) for output in declared]
        self._kinds = [
            output._replace(glob=is_glob("x".join(out.pieces)))
            for output, out in zip(declared, self._outs, strict=True)
        ]
        self.globs = tuple(kind.glob for kind in self._kinds if kind.role == REQUIRED)
        mark = QUOTED_DATA_MARK if shell else DATA_MARK
        self._data = {mark.format(each.name): each.path for each in data}
        named = {each.name: Placeholder(f"{{{each.name}}}", mark=mark.format(each.name)) for each in data}
        if clash := next((name for name in named if inputs and name in inputs.columns), None):
            raise InvalidRequest(f"--data {clash}: the inputs have a column of that name\nChoose another.")
        named |= {"out": OUT} if outs else {}
        self._script: ShellScript | None = None
        if shell:
            self._script, pattern = _parse_script(" ".join(command), inputs, named)
            self._words = [pattern]
        else:
            self._words = _parse_argv(command, inputs, named)
        self._batch = batch
        self._batched: dict[int, tuple[ShellScript | None, list[Pattern]]] = {}  # The key is the number of rows.
        self.notices = [*self._header_notices(), *self._text_notices()] if command and inputs else []
        self.uses_slots = any(SLOT in word.placeholders for word in self._words)
        for kind, out in zip(self._kinds, self._outs, strict=True):
            if SLOT in out.placeholders:
                problem = f"{FLAGS[kind.role]}: {{%}} is not known until the task starts"
                raise InvalidRequest(f"{problem}\nUse {{#}}, the task's number.")
        used = {each.text for word in self._words for each in word.placeholders}
        for name in (each.name for each in data if command and f"{{{each.name}}}" not in used):
            raise InvalidRequest(
                f"--data {name}: the command does not use it\nWrite {{{name}}} where its path should go."
            )
        if batch:
            self._check_batch()
        self.staged = any(OUT in word.placeholders for word in self._words)
        if self.staged and self.globs != (False,):
            raise InvalidRequest(
                "{out}: it needs exactly one --out, and one that is not a glob\n"
                "Write the names of the outputs in the command instead."
            )

    def tasks(self) -> Iterator[tuple[Cell, ...]]:
        """Give the cells of each task."""
        rows = iter(self._inputs or [()])
        if not self._batch:
            return rows
        batches = iter(lambda: list(itertools.islice(rows, self._batch)), [])
        return (tuple(map(list, zip(*batch, strict=True))) for batch in batches)

    def expand(self, cells: tuple[Cell, ...], number: int) -> Expanded:
        """Fill in the template for a task, whose number is counted from 1."""
        rows = list(zip(*cells, strict=True)) if self._batch else [cells]
        outs = [
            out.fill(row, number, escape=glob.escape if kind.glob else str)
            for out, kind in zip(self._outs, self._kinds, strict=True)
            for row in (rows if out.has_cells else rows[:1])
        ]
        staged = staging_path(outs[0], ATTEMPT) if self.staged else ""
        script, words = self._for_rows(len(rows))
        cells = tuple(itertools.chain.from_iterable(rows))
        if script is None:
            return Expanded([word.fill(cells, number, staged) for word in words], outs)
        placeholders = words[0].placeholders
        values = [placeholder.value(cells, number, staged) for placeholder in placeholders]
        try:
            return Expanded([*_BASH, script.fill(values)], outs)
        except Unsafe as error:
            index, wanted = error.args
            if placeholders[index].mark:
                problem = f"{placeholders[index].text}: bash would read the path as code where it stands"
                advice = f"Pass it as an argument, as in: bash -c 'ls \"$1\"' _ {placeholders[index].text}"
                raise InvalidRequest(f"{problem}\n{advice}") from None
            problem = f"{self._place(placeholders[index], number)}: {excerpt(values[index])} is not"
            raise InvalidRequest(_UNSAFE[wanted] % (problem, placeholders[index].text)) from None

    def outputs(self, cells: tuple[Cell, ...], outs: Sequence[str]) -> list[Output]:
        """Describe the outputs that `expand` gave for those cells."""
        rows = len(cells[0]) if self._batch else 1
        pairs = zip(self._outs, self._kinds, strict=True)
        kinds = [kind for out, kind in pairs for _ in range(rows if out.has_cells else 1)]
        return [
            Output(out, kind.glob, self.staged and kind.role == REQUIRED, kind.role)
            for out, kind in zip(outs, kinds, strict=True)
        ]

    def shared_outputs(self) -> list[Output]:
        """Describe the outputs that are the same for every task."""
        pairs = zip(self._outs, self._kinds, strict=True)
        return [
            kind._replace(pattern=out.pieces[0], staged=self.staged and kind.role == REQUIRED)
            for out, kind in pairs
            if not out.placeholders
        ]

    def _for_rows(self, count: int) -> tuple[ShellScript | None, list[Pattern]]:
        """Give the command for that many rows, whose cells stand one after another."""
        if count == 1:
            return self._script, self._words
        if count not in self._batched:
            assert self._inputs is not None
            joined = self._words if self._script else _joined(self._words)
            words = [word.repeated(count, len(self._inputs.columns)) for word in joined]
            if self._script:
                self._batched[count] = ShellScript(words[0].pieces), words
            else:
                split = (map(_alone, word.placeholders) if word.has_cells else [word] for word in words)
                self._batched[count] = None, list(itertools.chain.from_iterable(split))
        return self._batched[count]

    def _check_batch(self) -> None:
        """Refuse a placeholder for several values, unless each would become an argument of its own."""
        assert self._inputs is not None
        for word in self._words:
            for index, each in enumerate(word.placeholders):
                if each.column is None:
                    continue
                before, after = word.pieces[index : index + 2]
                if self._script:
                    after += " " * (index + 1 == len(word.placeholders))
                    apart = re.search(r"(?:[^<>\s]\s+|\()\Z|\A\s+\Z", before) and re.match(r"[\s;|&)]", after)
                    alone = self._script.contexts[index] == "word" and bool(apart)
                else:
                    alone = word.pieces == ["", ""]
                if len(self._inputs.columns) == 1 and each.text[1].isdigit():
                    raise InvalidRequest(
                        f"--batch: {each.text} is a column, not one item of a batch\nWrite {{}} for all."
                    )
                if not alone:
                    raise InvalidRequest(
                        f"--batch: {each.text} stands for several items, so it must be an argument by itself\n"
                        'Write {} with nothing round it, or loop under --shell: for x in {}; do ... "$x"; done'
                    )
        if any(out.has_cells for out, kind in zip(self._outs, self._kinds, strict=True) if kind.role == CHECKPOINT):
            raise InvalidRequest(
                "--batch: a task has one --checkpoint, but this names one for each item\nUse {#} in it."
            )
        required = self._outs[: len(self.globs)]
        if any(OUT in word.placeholders for word in self._words) and any(out.has_cells for out in required):
            raise InvalidRequest("--batch: {out} is one file, but this --out names one for each item\nUse {#} in it.")

    def _header_notices(self) -> list[str]:
        """Point out a header that no placeholder names, since the user may have meant that line to run."""
        inputs = self._inputs
        assert inputs is not None
        used = [each for word in (*self._words, *self._outs) for each in word.placeholders if each.column is not None]
        named = [inputs.homes[each.column or 0][0] for each in used if each.by_name]
        notices = [
            f"{source.origin}: line {source.header_line} ({excerpt(', '.join(source.columns))}) is taken as the "
            "header, and does not run\nIf it is a row like the others, add --no-header."
            for source in inputs.sources
            if source.header_line and not any(source is other for other in named)
        ]
        if inputs.bare and any(each.column not in inputs.bare and each.text[1].isdigit() for each in used):
            order = ", ".join(f"{{{n}}} is {inputs.columns[column]}" for n, column in enumerate(_numbered(inputs), 1))
            notices.append(f"items are numbered before a table's columns: {order}")
        return notices

    def _text_notices(self) -> Iterator[str]:
        """Point out the words that go to the command as they are, though they look as if they meant more."""
        for piece in (piece for word in self._words for piece in word.pieces):
            if found := re.search(r"(?<!\S)\{[1-9][0-9]?[/.]*\}(?!\S)", piece):
                yield f"{found[0]} is not the number of a column, so it stays as text"
            elif not self._script and piece in (">", ">>", "<", "|", "&&"):
                yield f"{piece} is an argument, since a command after -- has no shell. For one, use --shell 'SCRIPT'."

    def shown(self, expanded: Expanded) -> str:
        """Return a line to paste in a shell, which writes straight to the real output."""
        expanded = expanded._replace(argv=[word.replace(SLOT_MARK, "1") for word in expanded.argv])
        for mark, path in self._data.items():
            text = path.replace("'", r"'\''") if self._script else path
            expanded = expanded._replace(argv=[word.replace(mark, text) for word in expanded.argv])
        real = expanded.outs[0] if self.staged else ""
        staged = staging_path(real, ATTEMPT)
        if self._script is None:
            return " ".join(quote(word.replace(staged, real)) for word in expanded.argv)
        script = expanded.argv[-1]
        places = zip(self._script.quoters, self._words[0].placeholders, strict=True)
        spellings = {quoter(staged): quoter(real) for quoter, placeholder in places if placeholder is OUT}
        for spelling in sorted(spellings, key=len, reverse=True):  # A bare one is also part of a quoted one.
            script = script.replace(spelling, spellings[spelling])
        return script if script.isprintable() else " ".join(map(quote, [*_BASH, script]))

    def check(self) -> None:
        """Refuse, before anything runs, a row that could not run and outputs that collide."""
        self._check_cells()
        here, shared = os.getcwd(), set()
        writers: dict[tuple[str, str], int] = {}
        for number, cells in enumerate(self.tasks(), start=1):
            argv, outs = self.expand(cells, number)
            if any(len(word) >= ARGUMENT_BYTES // 4 and len(os.fsencode(word)) >= ARGUMENT_BYTES for word in argv):
                raise InvalidRequest(
                    f"task {number}: an argument is longer than the {ARGUMENT_BYTES // KIB} KiB that a command can "
                    "take\nPut the data in a file and pass its name."
                )
            for output in self.outputs(cells, outs):
                out, flag, optional = output.pattern, FLAGS[output.role], output.role in (ARTIFACT, REPORT)
                check_output(output, f"{flag}: for task {number}")
                key = flag, os.path.normpath(out if out.startswith("/") else f"{here}/{out}")
                if key not in writers:
                    writers[key] = number
                elif not output.glob and not optional:
                    raise _collision(flag, out, writers[key], number)
                elif writers[key] != number and flag not in shared and not (optional and output.glob):
                    shared.add(flag)  # They may well write different files that match.
                    risk = "one that writes nothing can pass on the other's files"
                    self.notices.append(
                        f"{flag}: tasks {writers[key]} and {number} share {excerpt(out)}, so "
                        f"{'one may overwrite that of the other' if optional else risk}\n"
                        "A placeholder in it, such as {#}, tells them apart."
                    )

    def _check_cells(self) -> None:
        if self._inputs is None:
            return
        used = {each.column for pattern in (*self._words, *self._outs) for each in pattern.placeholders}
        for column, (source, index) in enumerate(self._inputs.homes):
            if column not in used:
                continue
            for row, cell in enumerate(source.cells[index]):
                if found := _UNUSABLE.search(text := cell_text(cell)):
                    what = "a NUL character" if found[0] == "\0" else f"the broken character {found[0]!a}"
                    raise InvalidRequest(f"{source.place(row, index)}: it holds {what}, which no command or path can")
                try:
                    os.fsencode(text)
                except UnicodeEncodeError as error:
                    problem = f"{source.place(row, index)}: this locale's encoding, {error.encoding}, cannot hold it"
                    raise InvalidRequest(f"{problem}\nSet LC_ALL=C.UTF-8.") from None

    def _place(self, placeholder: Placeholder, number: int) -> str:
        if self._inputs is None or placeholder.column is None:
            return f"task {number}"
        row, column = divmod(placeholder.column, len(self._inputs.columns))
        return self._inputs.place((number - 1) * (self._batch or 1) + row, column)


def _parse_argv(command: Sequence[str], inputs: Inputs | None, named: Mapping[str, Placeholder]) -> list[Pattern]:
    """Parse each word of a command, and append the row if none has a placeholder."""
    words: list[Pattern] = []
    for text in command:
        pattern = _parse(text, inputs, named)
        if pattern.placeholders and pattern.placeholders[0].text == text:
            words += map(_alone, pattern.placeholders)  # `{}` gives an argument for each group of items.
        else:
            words.append(pattern)
    if words and inputs and all(each.mark for word in words for each in word.placeholders):
        words += map(_alone, _whole_row(inputs))
    return words


def _joined(words: Sequence[Pattern]) -> list[Pattern]:
    """Make one pattern of each run of arguments that are cells, so that a batch gives them row by row."""
    joined: list[Pattern] = []
    for has_cells, run in itertools.groupby(words, lambda word: word.has_cells):
        if has_cells:
            placeholders = [word.placeholders[0] for word in run]
            joined.append(Pattern(["", *[" "] * (len(placeholders) - 1), ""], placeholders))
        else:
            joined += run
    return joined


def _alone(placeholder: Placeholder) -> Pattern:
    return Pattern(["", ""], [placeholder])


def _parse_script(text: str, inputs: Inputs | None, named: Mapping[str, Placeholder]) -> tuple[ShellScript, Pattern]:
    """Parse a script, and append the row if it has no placeholder."""
    if not text.strip():
        raise InvalidRequest("--shell: the script is empty")
    pattern = _parse(text, inputs, named)
    if inputs is None or not all(each.mark for each in pattern.placeholders):
        return ShellScript(pattern.pieces), pattern

    row, start = _whole_row(inputs), pattern.pieces[-1].rstrip()
    pattern = Pattern([*pattern.pieces[:-1], f"{start} ", *[" "] * (len(row) - 1), ""], [*pattern.placeholders, *row])
    script = ShellScript(pattern.pieces)
    if set(script.contexts[-len(row) :]) != {"word"} or re.search(r"(?<!\\)[;&|]\Z", start):
        raise InvalidRequest(
            "--shell: the script has no placeholder, and an item added at its end would not be an argument\n"
            "Write {} where the item should go."
        )
    return script, pattern


def check_output(output: Output, where: str) -> None:
    """Refuse an output that names no file, or a checkpoint that could not be put in place on a host."""
    out = output.pattern
    name = out.rstrip("/").rpartition("/")[2]
    if _UNUSABLE.search(out):
        raise InvalidRequest(f"{where} it holds a NUL or another character that no path can")
    if output.role == CHECKPOINT and output.glob:
        raise InvalidRequest(
            f"{where} it is the glob {excerpt(out)}\nName the one file, or the folder that holds them."
        )
    if name in ("", ".", "..") and not output.glob:
        raise InvalidRequest(f"{where} it is {excerpt(out)}, which does not name a file")
    if len(name) > NAME_MAX_BYTES // 4 and len(os.fsencode(name)) > NAME_MAX_BYTES and not output.glob:
        raise InvalidRequest(f"{where} the name {excerpt(name)} is over {NAME_MAX_BYTES} bytes long")
    if output.role == CHECKPOINT and os.path.normpath(out).partition("/")[0] in ("", ".."):
        raise InvalidRequest(f"{where} it is {excerpt(out)}\nGive a relative path within the project's folder.")


def _collision(flag: str, out: str, first: int, second: int) -> InvalidRequest:
    if first == second:
        return InvalidRequest(f"{flag}: task {first} names {excerpt(out)} twice\nLeave out one of them.")
    return InvalidRequest(
        f"{flag}: tasks {first} and {second} would both write {excerpt(out)}\n"
        "Put a placeholder in it that differs for every task, such as {#}."
    )

"""A job's command, outputs and variables as templates, which are checked once and filled in for each row.

`placeholders.py` finds the placeholders, and `scripts.py` quotes the values that a shell will read. A command with no
placeholder gets its row appended, as with xargs. With `--batch`, a task's cells are lists, and the command is made anew
for each number of rows.

Some things are known only in the runner: the attempt's number in `{out}`, the slot of `{%}`, and where a data set lies.
They are filled in here as marks that begin with NUL, which no command can hold otherwise, and the runner replaces
those.
"""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from clusterctl.base.files import staging_path
from clusterctl.base.limits import KIB
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.signature import Signature
from clusterctl.protocol.stored import CHECKPOINT, DATA_MARK, QUOTED_DATA_MARK, REQUIRED, SLOT_MARK, DataSet, Output
from clusterctl.sweep.inputs import Inputs
from clusterctl.sweep.outputs import FLAGS, UNUSABLE, Writers, is_glob
from clusterctl.sweep.placeholders import (
    OUT,
    SLOT,
    Pattern,
    Placeholder,
    alone,
    columns_in,
    numbered,
    parameters_in,
    parse,
    parse_output,
    split_body,
    whole_row,
)
from clusterctl.sweep.scripts import PlainWords, ShellScript, Unsafe, quote, scripts_in
from clusterctl.sweep.sources import Cell, cell_text, excerpt
from clusterctl.sweep.spelling import match_name

# Linux starts no program with an argument this long, and a script is one argument.
_ARGUMENT_BYTES = 128 * KIB
# The mark for the number of the attempt in `{out}`, until a runner knows it.
ATTEMPT = "\0"

_BASH = ("bash", "-o", "pipefail", "-c")
_UNSAFE = {
    "printable": "%s printable, and only bash could quote it where %s stands\n"
    """Pass it as an argument, as in: sh -c 'wc "$1"' _ {}""",
    "integer": "%s an integer, and bash would evaluate it where %s stands\n"
    "Only integers can go in arithmetic, in numeric tests, in subscripts and after >&.",
    "word": "%s a plain word, and from where %s stands it could be read as code\n"
    """Keep it out of eval, a trap's text, a second shell's script and names of variables. Write, for example,\n"""
    """x={}; trap 'rm -f "$x"' EXIT   or   bash -c 'wc "$1"' _ {}   or, under --shell,   """
    """x={}; ssh HOST wc "${x@Q}\"""",
}


class Expanded(NamedTuple):
    """One task's command and the names of its outputs."""

    argv: list[str]
    outs: list[str]


class _CommandPattern(NamedTuple):
    """A command for some number of rows."""

    script: ShellScript | None  # With --shell, the one word is this script.
    words: list[Pattern]
    inner_scripts: Mapping[int, ShellScript | PlainWords]  # Without it, a shell reads the words at these indexes.


class Template:
    """A job's outputs and variables, and its command: argv, one script if `shell`, or nothing for a function."""

    def __init__(
        self,
        command: Sequence[str],
        inputs: Inputs | None,
        *,
        shell: bool = False,
        outs: Sequence[str] = (),
        batch: int = 0,
        extras: Sequence[Output] = (),
        data: Sequence[DataSet] = (),
        variables: Sequence[str] = (),
        cpus: int | None = None,
    ) -> None:
        """Parse it all. With a `batch`, each task gets that many rows, and each cell is a list.

        `variables` has the entries of `--env` that may have placeholders, as NAME=VALUE. `cpus` fills in `{cpus}`,
        unless a column or a data set has that name.
        """
        declared = [*map(Output, outs), *extras]
        if any(UNUSABLE.search(text) for text in (*command, *(output.pattern for output in declared))):
            raise InvalidRequest("the command or an --out holds a NUL or another character that no program can take")
        self._inputs = inputs
        # A function's outputs may also name arguments that are not columns. Their values follow the cells of a row.
        self.arguments: list[str] = []
        self._outs = [parse_output(output.pattern, inputs, None if command else self.arguments) for output in declared]
        self.output_columns = columns_in(self._outs)
        self._kinds = [
            output._replace(glob=is_glob("x".join(out.pieces)))
            for output, out in zip(declared, self._outs, strict=True)
        ]
        self.globs = tuple(kind.glob for kind in self._kinds if kind.role == REQUIRED)
        self._data = data
        self._batch = batch
        named = _named_placeholders(inputs, data, cpus)
        if outs:
            named["out"] = OUT
        self.variables = _parse_variables(variables, inputs, named, for_command=bool(command))
        in_variables = [each for pattern in self.variables.values() for each in pattern.placeholders]
        marks = {each.mark for each in in_variables}
        self.data_in_variables = [each for each in data if DATA_MARK.format(each.name) in marks]
        passed = {each.column for each in in_variables if each.modifier is str}
        row = whole_row(inputs, passed) if inputs else []
        for_one_row = self._parse_command(command, named, row, shell=shell)
        self._script, self._words, _ = for_one_row
        self._commands = {1: for_one_row}  # The key is the number of rows.
        in_command = [*in_variables, *(each for word in self._words for each in word.placeholders)]
        self._patterns = [*self._words, *self._outs, *self.variables.values()]
        self.uses_slots = SLOT in in_command
        self.staged = OUT in in_command
        self.notices = [*self._header_notices(inputs), *self._text_notices()] if command and inputs else []
        self._check_placeholders(in_command, for_command=bool(command))

    def _parse_command(
        self, command: Sequence[str], named: Mapping[str, Placeholder], row: Sequence[Placeholder], *, shell: bool
    ) -> _CommandPattern:
        inputs = self._inputs
        quoted_marks = {DATA_MARK.format(each.name): QUOTED_DATA_MARK.format(each.name) for each in self._data}
        if shell and not _is_one_cell(" ".join(command), inputs, named):
            script, pattern = _parse_script(" ".join(command), inputs, named, row)
            return _CommandPattern(script, [_with_quoted_marks(pattern, quoted_marks)], {})
        words = _parse_argv([*_BASH, command[0].strip()] if shell else command, inputs, named, row)
        inner_scripts = scripts_in([word.pieces for word in words])
        for index, inner in inner_scripts.items():
            if isinstance(inner, ShellScript):
                words[index] = _with_quoted_marks(words[index], quoted_marks)
        return _CommandPattern(None, words, inner_scripts)

    def _check_placeholders(self, in_command: Sequence[Placeholder], *, for_command: bool) -> None:
        """Refuse a placeholder that cannot be where it is, and an input that lacks one."""
        for kind, out in zip(self._kinds, self._outs, strict=True):
            if SLOT in out.placeholders:
                problem = f"{FLAGS[kind.role]}: {{%}} is not known until the task starts"
                raise InvalidRequest(f"{problem}\nUse {{#}}, the task's number.")
        used = {each.text for each in in_command}
        for name, *_ in self._data:
            if for_command and f"{{{name}}}" not in used:
                raise InvalidRequest(
                    f"--data {name}: the command does not use it\nWrite {{{name}}} where its path should go."
                )
        if self._batch:
            self._check_batch()
        if for_command and self._inputs:
            self._check_grids(self._inputs)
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
        script, words, inner_scripts = self._for_rows(len(rows))
        cells = tuple(itertools.chain.from_iterable(rows))
        if script is not None:
            argv = [*_BASH, self._fill_script(script, words[0], cells, number, staged)]
        else:
            argv = [word.fill(cells, number, staged) for word in words]
            for index, inner in inner_scripts.items():
                argv[index] = self._fill_script(inner, words[index], cells, number, staged)
        if not (argv and self.variables):
            return Expanded(argv, outs)
        if "=" in argv[0]:
            raise InvalidRequest(f"task {number}: {excerpt(argv[0])} would be taken for a variable\nUse --shell.")
        return Expanded(["env", *self.filled_variables(cells, number, staged), *argv], outs)

    def filled_variables(self, cells: tuple[Cell, ...], number: int, staged: str = "") -> list[str]:
        """Give a task's own variables as NAME=VALUE."""
        return [f"{name}={value.fill(cells, number, staged)}" for name, value in self.variables.items()]

    def data_arguments(self, signature: Signature) -> list[str]:
        """Name the data sets that a function is passed. One that a variable takes needs no parameter."""
        parameters = {each.name for each in signature.parameters}
        return [each.name for each in self._data if each.name in parameters or each not in self.data_in_variables]

    def _fill_script(
        self, script: ShellScript | PlainWords, word: Pattern, cells: tuple[Cell, ...], number: int, staged: str
    ) -> str:
        placeholders = word.placeholders
        values = [placeholder.value(cells, number, staged) for placeholder in placeholders]
        try:
            return script.fill(values)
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

    def _for_rows(self, count: int) -> _CommandPattern:
        """Give the command for that many rows, whose cells stand one after another."""
        if count not in self._commands:
            assert self._inputs is not None
            joined = self._words if self._script else _joined(self._words)
            words = [word.repeated(count, len(self._inputs.columns)) for word in joined]
            if self._script:
                self._commands[count] = _CommandPattern(ShellScript(words[0].pieces), words, {})
            else:
                split = (map(alone, word.placeholders) if word.has_cells else [word] for word in words)
                words = list(itertools.chain.from_iterable(split))
                self._commands[count] = _CommandPattern(None, words, scripts_in([word.pieces for word in words]))
        return self._commands[count]

    def _check_batch(self) -> None:
        """Refuse a placeholder for several values, unless each would become an argument of its own."""
        assert self._inputs is not None
        for name, value in self.variables.items():
            if value.has_cells:
                raise InvalidRequest(
                    f"--batch: --env {name} is one value, but a task has several items\nUse {{#}} in it."
                )
        for word in self._words:
            for index, each in enumerate(word.placeholders):
                if each.column is None:
                    continue
                before, after = word.pieces[index : index + 2]
                if self._script:
                    if index + 1 == len(word.placeholders):  # The script's end sets a word apart too.
                        after += " "
                    apart = re.search(r"(?:[^<>\s]\s+|\()\Z|\A\s+\Z", before) and re.match(r"[\s;|&)]", after)
                    is_alone = self._script.contexts[index] == "word" and bool(apart)
                else:
                    is_alone = word.pieces == ["", ""]
                if len(self._inputs.columns) == 1 and each.text[1].isdigit():
                    raise InvalidRequest(
                        f"--batch: {each.text} is a column, not one item of a batch\nWrite {{}} for all."
                    )
                if not is_alone:
                    raise InvalidRequest(
                        f"--batch: {each.text} stands for several items, so it must be an argument by itself\n"
                        'Write {} with nothing round it, or loop under --shell: for x in {}; do ... "$x"; done'
                    )
        if any(out.has_cells for out, kind in zip(self._outs, self._kinds, strict=True) if kind.role == CHECKPOINT):
            raise InvalidRequest(
                "--batch: a task has one --checkpoint, but this names one for each item\nUse {#} in it."
            )
        required = self._outs[: len(self.globs)]
        if self.staged and any(out.has_cells for out in required):
            raise InvalidRequest("--batch: {out} is one file, but this --out names one for each item\nUse {#} in it.")

    def _header_notices(self, inputs: Inputs) -> list[str]:
        """Point out a header that no placeholder names, since the user may have meant that line to run."""
        used = [each for pattern in self._patterns for each in pattern.placeholders if each.column is not None]
        named = [inputs.homes[each.column or 0][0] for each in used if each.by_name]
        notices = [
            f"{source.origin}: line {source.header_line} ({excerpt(', '.join(source.columns))}) is taken as the "
            "header, and does not run\nIf it is a row like the others, add --no-header."
            for source in inputs.sources
            if source.header_line and not any(source is other for other in named)
        ]
        if inputs.bare and any(each.column not in inputs.bare and each.text[1].isdigit() for each in used):
            order = ", ".join(f"{{{n}}} is {inputs.columns[column]}" for n, column in enumerate(numbered(inputs), 1))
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
        argv = [word.replace(SLOT_MARK, "1") for word in expanded.argv]
        for name, path, *_ in self._data:
            for mark, text in (DATA_MARK, path), (QUOTED_DATA_MARK, path.replace("'", r"'\''")):
                argv = [word.replace(mark.format(name), text) for word in argv]
        real = expanded.outs[0] if self.staged else ""
        staged = staging_path(real, ATTEMPT)
        if self._script is None:
            return " ".join(quote(word.replace(staged, real)) for word in argv)
        script = argv[-1]
        places = zip(self._script.quoters, self._words[0].placeholders, strict=True)
        spellings = {quoter(staged): quoter(real) for quoter, placeholder in places if placeholder is OUT}
        for spelling in sorted(spellings, key=len, reverse=True):  # A bare one is also part of a quoted one.
            script = script.replace(spelling, spellings[spelling])
        if script.isprintable() and not self.variables:
            return script
        return " ".join(quote(word.replace(staged, real)) for word in [*argv[:-1], script])

    def check(self, tasks: Iterable[tuple[Cell, ...]] | None = None) -> None:
        """Refuse a row that could not run and outputs that collide. `tasks` has a function's values as text."""
        if self._inputs:
            self._check_cells(self._inputs)
        writers = Writers()
        for number, cells in enumerate(self.tasks() if tasks is None else tasks, start=1):
            argv, outs = self.expand(cells, number)
            if any(len(word) >= _ARGUMENT_BYTES // 4 and len(os.fsencode(word)) >= _ARGUMENT_BYTES for word in argv):
                raise InvalidRequest(
                    f"task {number}: an argument is longer than the {_ARGUMENT_BYTES // KIB} KiB that a command can "
                    "take\nPut the data in a file and pass its name."
                )
            for output in self.outputs(cells, outs):
                writers.add(output, number)
        self.notices += writers.notices.values()

    def _check_grids(self, inputs: Inputs) -> None:
        """Refuse a `--grid` that the command would never see, though its table would list the values."""
        used = columns_in(self._patterns)
        for column, name in enumerate(inputs.columns):
            if used and column not in used and inputs.is_grid(column) and not inputs.only_repeats(column):
                raise InvalidRequest(
                    f"--grid {name}: no placeholder uses it, so its tasks would all do the same\n"
                    f"Write {{{name}}} where it should go. To repeat each task on purpose, write --grid _{name}=..."
                )

    def _check_cells(self, inputs: Inputs) -> None:
        used = columns_in(self._patterns)  # It may also have a function's other arguments, after the columns.
        for source, index in (home for column, home in enumerate(inputs.homes) if column in used):
            for row, text in enumerate(map(cell_text, source.cells[index])):
                if found := UNUSABLE.search(text):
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


def _named_placeholders(inputs: Inputs | None, data: Sequence[DataSet], cpus: int | None) -> dict[str, Placeholder]:
    """Give the placeholders that are the same for all tasks: those of the data sets, and `{cpus}`."""
    named = {each.name: Placeholder(f"{{{each.name}}}", mark=DATA_MARK.format(each.name)) for each in data}
    if clash := next((name for name in named if inputs and name in inputs.columns), None):
        raise InvalidRequest(f"--data {clash}: the inputs have a column of that name\nChoose another.")
    if cpus and not (inputs and match_name("cpus", inputs.columns)):
        named.setdefault("cpus", Placeholder("{cpus}", mark=str(cpus)))
    return named


def _parse_variables(
    variables: Sequence[str], inputs: Inputs | None, named: Mapping[str, Placeholder], *, for_command: bool
) -> dict[str, Pattern]:
    """Give the values, by name, of the variables that have placeholders or escaped braces."""
    patterns = {}
    for name, _, text in (variable.partition("=") for variable in variables):
        parameters = {} if for_command else parameters_in(text, inputs)
        try:
            pattern = parse(text, inputs, {**parameters, **named})
        except InvalidRequest as error:
            raise InvalidRequest(f"--env {name}: {error}") from None
        if pattern.pieces == [text]:
            continue
        if name in ("PATH", "PYTHONPATH"):
            raise InvalidRequest(
                f"--env {name}: it says which code the whole job has, so it takes no placeholder\n"
                f"Set it in a script, as in --shell '{name}={{}}:${name} COMMAND'."
            )
        for each in pattern.placeholders:
            if each in parameters.values():
                column = split_body(each.text[1:-1], inputs)[0]
                raise InvalidRequest(
                    f"--env {name}: {each.text} is no column, and variables are set before the arguments are read\n"
                    f"Give it as --grid {column}=VALUE, or write {{{each.text}}} to keep the braces as text."
                )
            if not for_command and each in (OUT, SLOT):
                raise InvalidRequest(
                    f"--env {name}: {each.text} is known only to a command\n"
                    "A function's variables take columns, data sets, {#} and {cpus}."
                )
        patterns[name] = pattern
    return patterns


def _parse_argv(
    command: Sequence[str], inputs: Inputs | None, named: Mapping[str, Placeholder], row: Sequence[Placeholder]
) -> list[Pattern]:
    """Parse each word of a command, and append the row if none has a placeholder."""
    words: list[Pattern] = []
    for text in command:
        pattern = parse(text, inputs, named)
        if pattern.placeholders and pattern.placeholders[0].text == text:
            words += map(alone, pattern.placeholders)  # `{}` gives an argument for each group of items.
        else:
            words.append(pattern)
    if words and all(each.mark for word in words for each in word.placeholders):
        words += map(alone, row)
    return words


def _is_one_cell(script: str, inputs: Inputs | None, named: Mapping[str, Placeholder]) -> bool:
    """Tell whether a script is nothing but a placeholder, so that each cell is meant as a script."""
    pattern = parse(script.strip(), inputs, named)
    return pattern.pieces == ["", ""] and pattern.has_cells


def _with_quoted_marks(word: Pattern, marks: Mapping[str, str]) -> Pattern:
    placeholders = [each._replace(mark=marks[each.mark]) if each.mark in marks else each for each in word.placeholders]
    return Pattern(word.pieces, placeholders)


def _joined(words: Sequence[Pattern]) -> list[Pattern]:
    """Make one pattern of each run of arguments that are cells, so that a batch gives them row by row."""
    joined: list[Pattern] = []
    for has_cells, run in itertools.groupby(words, lambda word: word.has_cells):
        if has_cells:
            joined.append(Pattern([""], []))
            joined[-1].add([word.placeholders[0] for word in run], "")
        else:
            joined += run
    return joined


def _parse_script(
    text: str, inputs: Inputs | None, named: Mapping[str, Placeholder], row: Sequence[Placeholder]
) -> tuple[ShellScript, Pattern]:
    """Parse a script, and append the row if it has no placeholder."""
    if not text.strip():
        raise InvalidRequest("--shell: the script is empty")
    pattern = parse(text, inputs, named)
    if not row or not all(each.mark for each in pattern.placeholders):
        return ShellScript(pattern.pieces), pattern

    start = pattern.pieces[-1].rstrip()
    pattern.pieces[-1] = f"{start} "
    pattern.add(row, "")
    script = ShellScript(pattern.pieces)
    if set(script.contexts[-len(row) :]) != {"word"} or re.search(r"(?<!\\)[;&|]\Z", start):
        raise InvalidRequest(
            "--shell: the script has no placeholder, and an item added at its end would not be an argument\n"
            "Write {} where the item should go."
        )
    return script, pattern

"""A job's command and outputs, filled in for each row of its inputs."""

import glob
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.cli.planning.inputs import Inputs
from clusterctl.cli.planning.placeholders import OUT, Pattern, Placeholder, cell_text, parse, whole_row
from clusterctl.cli.planning.scripts import NotAnInteger, Script, quote
from clusterctl.cli.planning.sources import Cell, excerpt
from clusterctl.errors import InvalidRequest
from clusterctl.limits import KIB
from clusterctl.protocol.staging import NAME_MAX_BYTES, staging_path

# Linux starts no program with an argument this long, and a script is one argument.
ARGUMENT_BYTES = 128 * KIB
# Stands for the number of the attempt in `{out}`, until a runner knows it.
ATTEMPT = "\0"

_BASH = ("bash", "-o", "pipefail", "-c")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
# Surrogates, other than those that stand for the bytes of a file name, have no encoding.
_UNUSABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


class Expanded(NamedTuple):
    argv: list[str]
    outs: list[str]


class Template:
    """`command` is argv, or one script if `shell`, or empty for a job that runs a function."""

    def __init__(self, command: Sequence[str], shell: bool, outs: Sequence[str], inputs: Inputs | None) -> None:
        if any(_UNUSABLE.search(text) for text in (*command, *outs)):
            raise InvalidRequest("the command or an --out holds a NUL or another character that no program can take")
        self._inputs = inputs
        self._outs = [parse(out, inputs, has_out=False) for out in outs]
        self.globs = tuple(bool(_WILDCARD.search("x".join(out.pieces))) for out in self._outs)
        self._script: Script | None = None
        if shell:
            self._script, pattern = _parse_script(" ".join(command), inputs, bool(outs))
            self._words = [pattern]
        else:
            self._words = _parse_argv(command, inputs, bool(outs))
        self.notices: list[str] = []
        self.staged = any(OUT in word.placeholders for word in self._words)
        if self.staged and self.globs != (False,):
            raise InvalidRequest(
                "{out}: it needs exactly one --out, and one that is not a glob\n"
                "Write the names of the outputs in the command instead."
            )

    def expand(self, cells: tuple[Cell, ...], number: int) -> Expanded:
        """`number` is the task's, counted from 1."""
        outs = [
            out.fill(cells, number, escape=glob.escape if is_glob else str)
            for out, is_glob in zip(self._outs, self.globs, strict=True)
        ]
        staged = staging_path(outs[0], ATTEMPT) if self.staged else ""
        if self._script is None:
            return Expanded([word.fill(cells, number, staged) for word in self._words], outs)
        placeholders = self._words[0].placeholders
        values = [placeholder.value(cells, number, staged) for placeholder in placeholders]
        try:
            return Expanded([*_BASH, self._script.fill(values)], outs)
        except NotAnInteger as error:
            [index] = error.args
            raise InvalidRequest(
                f"{self._place(placeholders[index], number)}: {excerpt(values[index])} is not an integer, "
                f"and bash would evaluate it where {placeholders[index].text} stands\n"
                "Only integers can go in arithmetic, in numeric tests, in subscripts and after >&."
            ) from None

    def shown(self, expanded: Expanded) -> str:
        """A line to paste in a shell. It writes straight to the real output."""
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
        here = os.getcwd()
        writers: dict[str, int] = {}
        for number, cells in enumerate(self._inputs or [()], start=1):
            argv, outs = self.expand(cells, number)
            if any(len(word) >= ARGUMENT_BYTES // 4 and len(os.fsencode(word)) >= ARGUMENT_BYTES for word in argv):
                raise InvalidRequest(
                    f"task {number}: an argument is longer than the {ARGUMENT_BYTES // KIB} KiB that a command can "
                    "take\nPut the data in a file and pass its name."
                )
            for out, is_glob in zip(outs, self.globs, strict=True):
                if not is_glob:
                    _check_name(out, number)
                path = os.path.normpath(out if out.startswith("/") else f"{here}/{out}")
                if path not in writers:
                    writers[path] = number
                elif not is_glob:
                    raise _collision(out, writers[path], number)
                elif writers[path] != number and not self.notices:  # They may well write different files that match.
                    self.notices.append(
                        f"--out: tasks {writers[path]} and {number} share {excerpt(out)}, so one that writes nothing "
                        "can pass on the other's files\nA placeholder in it, such as {#}, tells them apart."
                    )

    def _check_cells(self) -> None:
        if self._inputs is None:
            return
        used = {each.column for pattern in (*self._words, *self._outs) for each in pattern.placeholders}
        for column, (source, index) in enumerate(self._inputs.homes):
            if column not in used:
                continue
            for row, cell in enumerate(source.cells[index]):
                if found := _UNUSABLE.search(cell_text(cell)):
                    what = "a NUL character" if found[0] == "\0" else f"the broken character {found[0]!a}"
                    raise InvalidRequest(f"{source.place(row, index)}: it holds {what}, which no command or path can")

    def _place(self, placeholder: Placeholder, number: int) -> str:
        if self._inputs is None or placeholder.column is None:
            return f"task {number}"
        return self._inputs.place(number - 1, placeholder.column)


def _parse_argv(command: Sequence[str], inputs: Inputs | None, has_out: bool) -> list[Pattern]:
    words: list[Pattern] = []
    for text in command:
        pattern = parse(text, inputs, has_out)
        if pattern.placeholders and pattern.placeholders[0].text == text:
            words += map(_alone, pattern.placeholders)  # `{}` gives an argument for each group of items.
        else:
            words.append(pattern)
    if words and inputs and not any(word.placeholders for word in words):
        words += map(_alone, whole_row(inputs))
    return words


def _alone(placeholder: Placeholder) -> Pattern:
    return Pattern(["", ""], [placeholder])


def _parse_script(text: str, inputs: Inputs | None, has_out: bool) -> tuple[Script, Pattern]:
    if not text.strip():
        raise InvalidRequest("--shell: the script is empty")
    pattern = parse(text, inputs, has_out)
    if pattern.placeholders or inputs is None:
        return Script(pattern.pieces), pattern

    row, start = whole_row(inputs), pattern.pieces[0].rstrip()
    pattern = Pattern([f"{start} ", *[" "] * (len(row) - 1), ""], row)
    script = Script(pattern.pieces)
    if set(script.contexts) != {"word"} or re.search(r"(?<!\\)[;&|]\Z", start):
        raise InvalidRequest(
            "--shell: the script has no placeholder, and an item added at its end would not be an argument\n"
            "Write {} where the item should go."
        )
    return script, pattern


def _check_name(out: str, number: int) -> None:
    name = out.rstrip("/").rpartition("/")[2]
    if name in ("", ".", ".."):
        raise InvalidRequest(f"--out: for task {number} it is {excerpt(out)}, which does not name a file")
    if len(name) > NAME_MAX_BYTES // 4 and len(os.fsencode(name)) > NAME_MAX_BYTES:
        raise InvalidRequest(f"--out: for task {number} the name {excerpt(name)} is over {NAME_MAX_BYTES} bytes long")


def _collision(out: str, first: int, second: int) -> InvalidRequest:
    if first == second:
        return InvalidRequest(f"--out: task {first} names {excerpt(out)} twice\nLeave out one of them.")
    return InvalidRequest(
        f"--out: tasks {first} and {second} would both write {excerpt(out)}\n"
        "Put a placeholder in it that differs for every task, such as {#}."
    )

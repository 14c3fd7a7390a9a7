"""Putting values into a shell's script so that they stay text.

A cell may come from anywhere, and must never run as code. `shlex.quote` alone does not see to that: it is wrong between
the user's own quotes, and no quoting helps where bash reads a word twice, as in `eval` and in arithmetic.

So `shellscan.py` says how bash will read each place, and `shellflow.py` which values could be read again. Such a place
takes only an integer or a plain word. Where only words and quotes come before a place, its value is quoted right there,
which keeps the script readable. Any other value is assigned to a variable at the script's start, and the place refers
to that, so a mistake of the scanner's about quoting cannot turn it into code.
"""

import contextlib
import os
import re
from collections.abc import Callable, Sequence

from clusterctl.errors import InvalidRequest
from clusterctl.sweep.shellflow import code_in_argv, defines_functions, read_as_code
from clusterctl.sweep.shellscan import HOLE, Context, scan

# NUL counts as harmless here, because it stands for the number of the attempt.
_HARMLESS = re.compile(r"[A-Za-z0-9_./:+@%\0-]+")
_HARMLESS_ARGUMENT = re.compile(r"[A-Za-z0-9_./:+@%=,\0-]+")
_PLAIN_WORD = re.compile(r"[\w./:+@%=,\0-]+")
_SPECIAL_IN_QUOTES = re.compile(r"""['"`$\\!]""")
_INTEGER = re.compile(r"[-+]?[0-9]+|\0%")  # The second is the mark of a slot's number.
_KEYWORDS = frozenset(
    {"case", "coproc", "do", "done", "elif", "else", "esac", "fi", "for", "function"}
    | {"if", "in", "select", "then", "time", "until", "while"}
)
# These shells quote as bash does, except that only bash surely has $'...'.
_LIKE_BASH = frozenset(("ash", "bash", "dash", "ksh", "mksh", "sh", "zsh"))
_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", "'": r"\'", "\\": r"\\", "\0": "\0"}
# These refer to a variable in each context, so that it is neither split nor matched against files.
_REFERENCES: dict[Context, str] = {
    "word": '"${%s}"',
    "single": "'\"${%s}\"'",
    "ansi": "'\"${%s}\"$'",
    "double": "${%s}",
    "heredoc": "${%s}",
}


class Unsafe(ValueError):
    """A value would be evaluated by bash. The arguments are the index of its place, and what that place takes."""


def quote(text: str) -> str:
    """Return one word, on one line, that bash reads as this text."""
    return text if _HARMLESS_ARGUMENT.fullmatch(text) else _always_quote(text)


def _is_printable(text: str) -> bool:
    return text.replace("\0", "").isprintable()


def _always_quote(text: str) -> str:
    if _is_printable(text):
        return "'" + text.replace("'", r"'\''") + "'"
    return "$'" + "".join(map(_escape, text)) + "'"


def _escape(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    return character if character.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))


def _quote_if_needed(text: str) -> str:
    return text if _HARMLESS.fullmatch(text) and text not in _KEYWORDS else _always_quote(text)


def _inside(mark: str, *, may_stay_bare: bool) -> Callable[[str], str]:
    """Make a quoter for a place between the user's own quotes, which it leaves and enters again where it must."""

    def quoter(text: str) -> str:
        if may_stay_bare and _is_printable(text) and not _SPECIAL_IN_QUOTES.search(text):
            return text
        return mark + _always_quote(text) + mark

    return quoter


def _integer(index: int) -> Callable[[str], str]:
    def quoter(text: str) -> str:
        if not _INTEGER.fullmatch(text):
            raise Unsafe(index, "integer")
        return text

    return quoter


def _plain_word(index: int, quote: Callable[[str], str]) -> Callable[[str], str]:
    """Make a quoter for a place that is read twice. Only a value that means the same both times can go there."""

    def quoter(text: str) -> str:
        if not _PLAIN_WORD.fullmatch(text):
            raise Unsafe(index, "word")
        return quote(text)

    return quoter


class ShellScript:
    """A script with places for values between its literal pieces, and a way to quote for each place."""

    def __init__(self, pieces: Sequence[str], shell: str = "bash") -> None:
        self._shell = shell
        script = HOLE.join(pieces)
        places, commands = scan(script)
        evaluated = read_as_code(script, commands)
        self.contexts = [place.context for place in places.values()]
        # An exported function runs in another bash, which has only the exported variables.
        export = "export " if defines_functions(script) else ""
        self.quoters: list[Callable[[str], str]] = []
        assignments, body = "", _for_format(pieces[0])
        for index, (position, (context, plain)) in enumerate(places.items()):
            before, after = HOLE.join(pieces[: index + 1]), HOLE.join(pieces[index + 1 :])
            field = f"{{{index}}}"
            if context == "comment":
                self.quoters.append(lambda text: "")
            elif context == "integer":
                self.quoters.append(_integer(index))
            elif position in evaluated:
                self.quoters.append(_plain_word(index, _inline_quoter(context, before, after)))
            elif plain and context != "ansi":
                self.quoters.append(_inline_quoter(context, before, after))
            else:
                self.quoters.append(_quote_if_needed)
                variable = f"_value{index + 1}"
                assignments += f"{export}{variable}={field}; "
                field = _for_format(_REFERENCES[context] % variable)
            body += field + _for_format(pieces[index + 1])
        self._format = (assignments + body).format

    def fill(self, values: Sequence[str]) -> str:
        if self._shell != "bash":
            for index, value in enumerate(values):
                if not _is_printable(value):
                    raise Unsafe(index, "printable")
        return self._format(*[quoter(value) for quoter, value in zip(self.quoters, values, strict=True)])


class PlainWords:
    """Code in which values cannot be quoted, because it is read twice or by another kind of shell."""

    def __init__(self, pieces: Sequence[str]) -> None:
        self._pieces = pieces

    def fill(self, values: Sequence[str]) -> str:
        text = self._pieces[0]
        for index, value in enumerate(values):
            text += _plain_word(index, str)(value) + self._pieces[index + 1]
        return text


def scripts_in(argv: Sequence[Sequence[str]]) -> dict[int, ShellScript | PlainWords]:
    """Give a way to fill each word of a command that a shell will read as code. A word is given as its pieces."""
    scripts: dict[int, ShellScript | PlainWords] = {}
    for index, shell in code_in_argv([HOLE.join(pieces) for pieces in argv]).items():
        scripts[index] = PlainWords(argv[index])
        if shell in _LIKE_BASH:
            with contextlib.suppress(InvalidRequest):  # It has a place where no quoting is safe.
                scripts[index] = ShellScript(argv[index], shell)
    return scripts


def _inline_quoter(context: Context, before: str, after: str) -> Callable[[str], str]:
    """Make a quoter that leaves harmless values as they are, unless they could merge with what is beside them."""
    if context == "heredoc":
        return str
    if context in ("single", "ansi"):
        return _inside("'", may_stay_bare=True)
    if context == "double":
        return _inside('"', may_stay_bare=not re.search(r"\$[\w\0]*\Z", before))
    stands_alone = re.search(r"(?:^|\s)[\w./:=<>\0-]*\Z", before) and re.match(r"[\w./:\0-]*(?:[\s;|&]|\Z)", after)
    return _quote_if_needed if stands_alone else _always_quote


def _for_format(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")

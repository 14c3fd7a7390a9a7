"""How bash will read each place in a script where a value is to go (`scripts.py`).

The reader follows only as much of bash's grammar as decides quoting, and which words make up each simple command.
A place is `plain` if nothing but words and quotes comes before it. Values reach the other places through variables, so
a mistake about quoting cannot turn one into code.
"""

import dataclasses
import re
from typing import Literal, NamedTuple

from clusterctl.errors import InvalidRequest

# The mark of a place in the script. No argument of a command can hold one.
HOLE = "\0"

Context = Literal["word", "single", "double", "ansi", "heredoc", "integer", "comment"]

# The text of a word comes from a hole, known by its position, or from a variable, known by its name.
TextSource = int | str
ARGUMENTS = "@"  # Any positional parameter. Before a `shift` or a loop, each has its own number.

_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*|[0-9@*])")
_DESCRIPTOR = re.compile(r"[0-9]+(?=[<>])")
_REDIRECTION = re.compile(r"(?:&>>?|>>|[<>]&|<>|>\||[<>])(?!\()")
_HEREDOC = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()])+)""")
_CASE_OR_ESAC = re.compile(r"(case|esac)(?![^\s;&|)])")
_COMMAND_START = r"(?:^|[;&|({\n!]|\b(?:if|then|elif|else|while|until|do))\s*"
_IN_TEST = r"\[\[\s(?:(?!\]\]).)*"
_SAME_CLAUSE = r"(?:(?!\]\]|&&|\|\|).)*"
_NUMERIC_OPERATOR = r"\s-(?:eq|ne|lt|le|gt|ge|v)\s"
# As in arithmetic, bash evaluates even quoted text between any of these pairs of patterns.
_EVALUATED = [
    (rf"(?={_IN_TEST}\Z).*{_NUMERIC_OPERATOR}{_SAME_CLAUSE}\Z", ""),
    (rf"{_IN_TEST}\Z", _SAME_CLAUSE + _NUMERIC_OPERATOR),
    (r"[\w(\s]\[[^\]\n]*\Z", r"[^\[\]\n]*\]\+?="),
    (rf"{_COMMAND_START}(?:let|(?:declare|local|typeset)\s+-\w*i\w*)\s[^;&|\n]*\Z", ""),
    (r">&\s*[^\s;&|]*\Z", ""),
]


class ShellPosition(NamedTuple):
    """How bash will read one hole."""

    context: Context
    plain: bool


@dataclasses.dataclass
class Word:
    """A word of a command, with where its text can come from."""

    text: str = ""  # The text is as it is written, with its quotes.
    sources: list[TextSource] = dataclasses.field(default_factory=list)
    inner: list["ShellCommand"] = dataclasses.field(default_factory=list)  # The commands that are substituted in it.


@dataclasses.dataclass
class ShellCommand:
    """A simple command, without the files that it redirects."""

    words: list[Word] = dataclasses.field(default_factory=list)
    inputs: list[Word] = dataclasses.field(default_factory=list)  # Its here-strings and here-documents.
    piped: bool = False  # Another command reads its output.


def scan(script: str) -> tuple[dict[int, ShellPosition], list[ShellCommand]]:
    """Give the place of each HOLE by its position, in order, and every simple command at any depth."""
    reader = _ScriptReader(script)
    reader.commands()
    return {found.start(): reader.places[found.start()] for found in re.finditer(HOLE, script)}, reader.found


def variable_source(name: str) -> str:
    """Return the name under which a variable is followed. All positional parameters share one."""
    return name if name[0].isalpha() or name[0] == "_" else ARGUMENTS


def _refusal(where: str, advice: str) -> InvalidRequest:
    return InvalidRequest(f"--shell: a placeholder {where} cannot be filled in safely\n{advice}")


class _ScriptReader:
    """One pass over a script, which notes each place and each simple command."""

    def __init__(self, script: str) -> None:
        self.places: dict[int, ShellPosition] = {}
        self._script = script
        self._at = 0
        self._start = 0  # The innermost command substitution begins here.
        self._end = len(script)
        self._plain = True
        self._in_arithmetic = 0
        self._heredocs: list[tuple[re.Match[str], ShellCommand]] = []
        self.found: list[ShellCommand] = []
        self._word = Word()  # The word that is being read.

    def commands(self, *, nested: bool = False) -> None:
        """Read commands up to the end, or if `nested` past the parenthesis that closes a substitution."""
        parentheses = cases = 0
        outer = self._word
        command = self._begin(outer)
        while self._at < self._end:
            if keyword := _CASE_OR_ESAC.match(self._script, self._at):
                if re.search(rf"{_COMMAND_START}\Z", self._script[self._start : self._at]):
                    cases += 1 if keyword[0] == "case" else -1
                command.words.append(self._read_word())
            elif self._take(" ") or self._take("\t") or self._take("\\\n"):
                pass
            elif self._take("#"):
                self._comment()
            elif self._take("(("):
                self._word = Word()
                self._arithmetic("(", ")", depth=2)
            elif self._take("("):
                self._plain = False
                parentheses += 1
                command = self._begin(outer)
            elif self._take(")"):
                if nested and not parentheses and cases <= 0:
                    break
                parentheses = max(0, parentheses - 1)
                command = self._begin(outer)
            elif descriptor := _DESCRIPTOR.match(self._script, self._at, self._end):
                self._at = descriptor.end()
            elif self._take("<<<"):
                command.inputs.append(self._read_word())
            elif heredoc := _HEREDOC.match(self._script, self._at, self._end):
                self._refuse_holes(heredoc.end(), "in the delimiter of a here-document", "Use a fixed word there.")
                self._heredocs.append((heredoc, command))
            elif redirection := _REDIRECTION.match(self._script, self._at, self._end):
                self._at = redirection.end()
                target = self._read_word()
                if target.text.startswith("<("):
                    command.inputs.append(Word(inner=target.inner))
            elif self._script[self._at] in "\n;&|":
                if self._take("\n"):
                    while self._heredocs:
                        self._heredoc(*self._heredocs.pop(0))
                elif not self._take("||"):
                    command.piped = self._script[self._at] == "|"
                    self._at += 1
                command = self._begin(outer)
            else:
                command.words.append(self._read_word())
        self._word = outer

    def _begin(self, outer: Word) -> ShellCommand:
        command = ShellCommand()
        self.found.append(command)
        outer.inner.append(command)
        return command

    def _read_word(self) -> Word:
        while self._take(" ") or self._take("\t"):
            pass
        start, word = self._at, Word()
        self._word = word
        while self._at < self._end:
            if self._take("<(") or self._take(">("):
                self._substitution(nested=True)
            elif self._take("=("):  # The items of an array follow.
                self._plain = False
                while self._at < self._end and not self._take(")"):
                    if self._script[self._at - 1].isspace() and self._take("#"):
                        self._comment()
                    else:
                        self._word_part()
            elif self._take("[["):
                self._plain = False
            elif self._script[self._at] in " \t\n;&|()<>":
                break
            else:
                self._word_part()
        word.text = self._script[start : self._at]
        return word

    def _take(self, text: str) -> bool:
        found = self._script.startswith(text, self._at, self._end)
        if found:
            self._at += len(text)
        return found

    def _word_part(self) -> None:
        if self._take("'"):
            while self._at < self._end and not self._take("'"):
                self._character("single")
        elif self._take("$'"):
            while self._at < self._end and not self._take("'"):
                if self._take("\\"):
                    self._escape()
                else:
                    self._character("ansi")
        elif self._take('"'):
            while self._at < self._end and not self._take('"'):
                self._expansion("double")
        else:
            self._expansion("word")

    def _expansion(self, context: Context) -> None:
        """Read one character, or one of the constructs that also work inside double quotes."""
        if variable := _VARIABLE.match(self._script, self._at, self._end):
            shifted = re.search(r"\b(?:shift|while|until|getopts)\b", self._script[: self._at])
            if not self._script.startswith("@Q}", variable.end()):  # That form quotes the value.
                name = variable[1]
                self._word.sources.append(name if name.isdigit() and not shifted else variable_source(name))
        if self._take("\\"):
            self._escape()
        elif self._take("$$"):
            pass
        elif self._take("$(("):
            self._arithmetic("(", ")", depth=2)
        elif self._take("$["):
            self._arithmetic("[", "]", depth=1)
        elif self._take("$("):
            self._substitution(nested=True)
        elif self._take("${"):
            self._parameter()
        elif self._take("`"):
            self._backticks()
        else:
            self._character(context)

    def _substitution(self, *, nested: bool) -> None:
        """Read a substitution, whose commands take text even inside arithmetic, as in `$(( $(wc -l < {}) - 1 ))`."""
        outside = self._start, self._in_arithmetic
        self._start, self._in_arithmetic, self._plain = self._at, 0, False
        self.commands(nested=nested)
        self._start, self._in_arithmetic = outside
        if self._in_arithmetic:  # Its output is evaluated, as if by `let`.
            self.found.append(ShellCommand([Word("let"), Word(inner=self._word.inner)]))

    def _character(self, context: Context) -> None:
        """Step over one character, and note its place if it is a hole."""
        if self._script[self._at] == HOLE:
            before, after = self._script[self._start : self._at], self._script[self._at + 1 :]
            evaluated = any(
                re.search(left, before, re.S) and re.match(right, after, re.S) for left, right in _EVALUATED
            )
            if context != "comment" and (self._in_arithmetic or evaluated):
                context = "integer"
            self.places[self._at] = ShellPosition(context, self._plain)
            if context != "comment":
                self._word.sources.append(self._at)
        self._at += 1

    def _escape(self) -> None:
        self._refuse_holes(self._at + 1, "after a backslash", "Remove the backslash; values are quoted for you.")

    def _refuse_holes(self, end: int, where: str, advice: str) -> None:
        """Skip to `end`, which must not pass a place."""
        if HOLE in self._script[self._at : end]:
            raise _refusal(where, advice)
        self._at = end

    def _comment(self) -> None:
        self._plain = False
        while self._at < self._end and self._script[self._at] != "\n":
            self._character("comment")

    def _arithmetic(self, opening: str, closing: str, depth: int) -> None:
        self._plain = False
        self._in_arithmetic += 1
        while depth and self._at < self._end:
            if self._take(opening):
                depth += 1
            elif self._take(closing):
                depth -= 1
            else:
                self._word_part()
        self._in_arithmetic -= 1

    def _parameter(self) -> None:
        start = self._at
        while self._at < self._end and not self._take("}"):
            self._word_part()
        inside = self._script[start : self._at]
        if HOLE in inside:
            raise _refusal("inside ${...}", 'Set a variable first, as in x={}; and write "$x" there.')
        self._plain &= bool(re.fullmatch(r"\w+\}", inside))

    def _backticks(self) -> None:
        inside = re.compile(r"(?:\\.|[^`])*", re.DOTALL).match(self._script, self._at, self._end)
        assert inside
        if re.search(r'\\[\\`$"]', inside[0]):
            self._refuse_holes(inside.end(), "between backticks that also hold backslashes", "Write $(...) instead.")
        end, self._end = self._end, inside.end()
        self._substitution(nested=False)
        self._at, self._end = inside.end() + 1, end

    def _heredoc(self, opening: re.Match[str], command: ShellCommand) -> None:
        self._word = Word()
        command.inputs.append(self._word)
        self._plain = False
        tabs = r"\t*" if opening[1] else ""  # After <<-, tabs may come before the delimiter.
        delimiter = re.sub(r"""['"\\]""", "", opening[2])
        closing = re.compile(rf"^{tabs}{re.escape(delimiter)}$\n?", re.MULTILINE).search(self._script, self._at)
        body_end, after = closing.span() if closing else (self._end, self._end)
        if delimiter != opening[2]:
            self._refuse_holes(body_end, "in a quoted here-document", f"Write <<{delimiter}, without quotes.")
        end, self._end = self._end, body_end
        waiting, self._heredocs = self._heredocs, []
        while self._at < self._end:
            self._expansion("heredoc")
        self._at, self._end, self._heredocs = after, end, waiting

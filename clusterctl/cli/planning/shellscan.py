"""Finding out how bash will read each place in a script where a value is to go.

This follows only as much of bash's grammar as decides quoting. A place is `plain` if nothing but words and quotes comes
before it. Values reach the other places through variables, so a mistake here cannot turn one into code.
"""

import re
from typing import Literal, NamedTuple

from clusterctl.errors import InvalidRequest

# Marks a place in the script. No argument of a command can hold one.
HOLE = "\0"

Context = Literal["word", "single", "double", "ansi", "heredoc", "integer", "comment"]

_HEREDOC = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()])+)""")
_CASE_OR_ESAC = re.compile(r"(case|esac)(?![^\s;&|)])")
_COMMAND_START = r"(?:^|[;&|({\n!]|\b(?:if|then|elif|else|while|until|do))\s*"
_IN_TEST = r"\[\[\s(?:(?!\]\]).)*"
_SAME_CLAUSE = r"(?:(?!\]\]|&&|\|\|).)*"
_NUMERIC_OPERATOR = r"\s-(?:eq|ne|lt|le|gt|ge|v)\s"
# Besides arithmetic, where bash evaluates text even if it is quoted: patterns for what comes before and after.
_EVALUATED = [
    (rf"(?={_IN_TEST}\Z).*{_NUMERIC_OPERATOR}{_SAME_CLAUSE}\Z", ""),
    (rf"{_IN_TEST}\Z", _SAME_CLAUSE + _NUMERIC_OPERATOR),
    (r"[\w(\s]\[[^\]\n]*\Z", r"[^\[\]\n]*\]\+?="),
    (rf"{_COMMAND_START}(?:let|(?:declare|local|typeset)\s+-\w*i\w*)\s[^;&|\n]*\Z", ""),
    (r">&\s*[^\s;&|]*\Z", ""),
]


class Place(NamedTuple):
    context: Context
    plain: bool


def find_places(script: str) -> list[Place]:
    """One for each HOLE, in order."""
    scanner = _Scanner(script)
    scanner.commands()
    return [scanner.places[found.start()] for found in re.finditer(HOLE, script)]


def _refusal(where: str, advice: str) -> InvalidRequest:
    return InvalidRequest(f"--shell: a placeholder {where} cannot be filled in safely\n{advice}")


class _Scanner:
    def __init__(self, script: str) -> None:
        self.places: dict[int, Place] = {}
        self._script = script
        self._at = 0
        self._start = 0  # Of the innermost command substitution.
        self._end = len(script)
        self._plain = True
        self._in_arithmetic = 0
        self._heredocs: list[re.Match[str]] = []

    def commands(self, nested: bool = False) -> None:
        """Up to the end, or if `nested` past the parenthesis that closes a substitution."""
        parentheses = cases = 0
        while self._at < self._end:
            starts_word = self._at == 0 or self._script[self._at - 1] in " \t\n;&|()`"
            if starts_word and (keyword := _CASE_OR_ESAC.match(self._script, self._at)):
                if re.search(rf"{_COMMAND_START}\Z", self._script[self._start : self._at]):
                    cases += 1 if keyword[0] == "case" else -1
                self._at = keyword.end()
            elif starts_word and self._take("#"):
                self._comment()
            elif self._take("(("):
                self._arithmetic("(", ")", depth=2)
            elif self._take("("):
                self._plain = False
                parentheses += 1
            elif self._take(")"):
                if nested and not parentheses and cases <= 0:
                    return
                parentheses = max(0, parentheses - 1)
            elif self._take("<<<"):
                pass
            elif heredoc := _HEREDOC.match(self._script, self._at, self._end):
                self._refuse_holes(heredoc.end(), "in the delimiter of a here-document", "Use a fixed word there.")
                self._heredocs.append(heredoc)
            elif self._take("\n"):
                while self._heredocs:
                    self._heredoc(self._heredocs.pop(0))
            elif self._take("[["):
                self._plain = False
            else:
                self._word_part()

    def _take(self, text: str) -> bool:
        found = self._script.startswith(text, self._at, self._end)
        self._at += len(text) * found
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
        """One character, or one of the constructs that also work inside double quotes."""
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

    def _substitution(self, nested: bool) -> None:
        """Its commands take text even where their output is a number, as in `$(( $(wc -l < {}) - 1 ))`."""
        outside = self._start, self._in_arithmetic
        self._start, self._in_arithmetic, self._plain = self._at, 0, False
        self.commands(nested)
        self._start, self._in_arithmetic = outside

    def _character(self, context: Context) -> None:
        if self._script[self._at] == HOLE:
            before, after = self._script[self._start : self._at], self._script[self._at + 1 :]
            evaluated = any(
                re.search(left, before, re.S) and re.match(right, after, re.S) for left, right in _EVALUATED
            )
            if context != "comment" and (self._in_arithmetic or evaluated):
                context = "integer"
            self.places[self._at] = Place(context, self._plain)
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

    def _heredoc(self, opening: re.Match[str]) -> None:
        self._plain = False
        tabs, delimiter = r"\t*" * len(opening[1]), re.sub(r"""['"\\]""", "", opening[2])
        closing = re.compile(rf"^{tabs}{re.escape(delimiter)}$\n?", re.MULTILINE).search(self._script, self._at)
        body_end, after = closing.span() if closing else (self._end, self._end)
        if delimiter != opening[2]:
            self._refuse_holes(body_end, "in a quoted here-document", f"Write <<{delimiter}, without quotes.")
        end, self._end = self._end, body_end
        waiting, self._heredocs = self._heredocs, []
        while self._at < self._end:
            self._expansion("heredoc")
        self._at, self._end, self._heredocs = after, end, waiting

"""The flow of values through a bash script, to find those that could end up being read as code (`scripts.py`).

A value is known to stay text as an argument of another program or of the builtins listed here, as a file's name, in a
comparison, and in a variable that goes only to such places. Every other builtin is taken to evaluate it.

Any program may run its arguments as a command, as `timeout` and `docker` do, so a shell is looked for among the
arguments of every program. A script that is nothing but one value is meant as code, and is left alone.
"""

import itertools
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from clusterctl.sweep.shellscan import ARGUMENTS, HOLE, ShellCommand, TextSource, Word, variable_source

_BUILTINS = frozenset(
    ". : [ alias bg bind break builtin caller cd command compgen complete compopt continue declare dirs disown echo "
    "enable eval exec exit export false fc fg getopts hash help history jobs kill let local logout mapfile popd printf "
    "pushd pwd read readarray readonly return set shift shopt source suspend test times trap true type typeset ulimit "
    "umask unalias unset wait".split()
)
_TAKE_TEXT = frozenset(": cd echo exit false kill pushd pwd return set shift true type ulimit umask".split())
_DECLARE = frozenset(("declare", "export", "local", "readonly", "typeset"))
_KEYWORDS = frozenset("! { } coproc do elif else if then time until while".split())
_SHELL = re.compile(r"(ash|bash|csh|dash|fish|ksh|mksh|posh|rbash|sh|tcsh|yash|zsh)(?:-?[0-9][0-9.]*)?")
# After such an option, a program's name is a setting, as in `rsync -e ssh` and `--mode parallel`.
_TAKES_A_VALUE = re.compile(r"-[a-z]*e|--[\w-]+")
_ENDS_WITH_C = re.compile(r"-[a-z]*c")
_ONLY_A_HOLE = re.compile(rf"""(["']?)\s*{HOLE}\s*\1""")
# These give a shell the word after -c or --wrap, and the next ones give it all their arguments.
_SHELL_OPTION = frozenset("flock runuser sbatch script sg su".split())
_SHELL_ARGUMENTS = frozenset("parallel rsh ssh tmux watch".split())
# These print their arguments: always, or with some options. The digests print nothing of their input.
_ECHOES = frozenset("basename dirname echo file find ls printf readlink realpath".split())
_ECHOING_OPTIONS = {"grep": r"(^| )-\w*[lH]", "stat": r"%[nN]"}
_DIGESTS = re.compile(r"wc|\w+sum")
# Bash evaluates what these variables are set to.
_ACTIVE_VARIABLES = "BASH_ENV ENV HISTCMD OPTIND PROMPT_COMMAND PS0 PS1 PS2 PS4 RANDOM SECONDS SRANDOM".split()
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[[^]]*\])?\+?=")
_FUNCTION = re.compile(r"\bfunction\s+([\w:.-]+)|([\w:.-]+)\s*\(\s*\)")
_NAME = re.compile(r"(?<![\w#])[A-Za-z_]\w*|(?<=\$)[0-9@*]|(?<=\$\{)[0-9@*]")
_SUBSTITUTION = re.compile(r"\$\((?!\()[^()]*\)|`[^`]*`|\$\{#[^}]*\}")
_OPERAND = r"[^\s&|]+"
_COMPARISON = r"-(?:eq|ne|lt|le|gt|ge)"
# Bash evaluates the variables that are named in the group of any of these, whatever quotes are round them.
_EVALUATING = [
    r"\(\((.*?)\)\)",
    r"\$\[(.*?)\]",
    r"\blet\s([^;&|\n]*)",
    r"\$\{!(\w+)\}",
    r"\$\{(\w+)@P\}",
    r"\$\{\w+(?:\[[^]]*\])?:(?![-=?+])([^}]*)\}",
    r"\b(?:declare|local|typeset)\s+-\w*[in]\w*\s([^;&|\n]*)",
    r">&\s*([^\s;&|]*)",
]

# What can be read from stdin is in INPUT. PIPED has the arguments of every other command in a pipe.
CODE, INPUT, PIPED = "<code>", "<input>", "<piped>"


def defines_functions(script: str) -> bool:
    return bool(_FUNCTION.search(script))


def read_as_code(script: str, commands: Sequence[ShellCommand]) -> set[int]:
    """Give the positions of the holes whose values could be evaluated."""
    if re.search(r"\b(?:declare|typeset)\s+-f\s", script):  # A function's text goes to a shell without our variables.
        return {found.start() for found in re.finditer(HOLE, script)}
    flow = _Flow(script)
    for command in commands:
        flow.add(command)
    for _, word in flow.scripts:
        flow.into[CODE].update(_carried(word))
    return flow.evaluated()


def code_in_argv(argv: Sequence[str]) -> dict[int, str]:
    """Give the index of each word with holes that is read as code, with its shell's name if it is read only once."""
    words = [Word(shlex.quote(text), [index] if HOLE in text else []) for index, text in enumerate(argv)]
    flow = _Flow("")
    if words:
        flow.add_program(words)
    shells = {index: shell for shell, word in flow.scripts for index in word.sources if isinstance(index, int)}
    return shells | dict.fromkeys(flow.evaluated(), "")


class _Flow:
    """A graph of what flows into each variable, into the positional parameters, into stdin, and into code."""

    def __init__(self, script: str) -> None:
        self.into: defaultdict[str, set[TextSource]] = defaultdict(set)
        self.scripts: list[tuple[str, Word]] = []  # Each is a shell's name and the script after its -c.
        self._functions = {first or second for first, second in _FUNCTION.findall(script)}
        assigned = re.findall(r"""(\w+)=["']?([\w/]+)""", script)
        self._shell_variables = {"SHELL", "BASH", *(name for name, to in assigned if _shell_name(to))}
        self._arrays = set(re.findall(r"(\w+)\+?=\(", script))
        self.into[CODE].update(_ACTIVE_VARIABLES)
        bare = _SUBSTITUTION.sub("", script)
        evaluated = [text for pattern in _EVALUATING for text in re.findall(pattern, bare, re.DOTALL)]
        if not re.search(r"\b(?:declare|local|typeset)\s+-\w*A", script):  # The key of such an array is text.
            evaluated += re.findall(r"\$\{\w+\[([^]]*)\]", bare) + re.findall(r"\w\[([^]\n]*)\]\+?=", bare)
        for test in re.findall(r"\[\[\s(.*?)\s\]\]", bare, re.DOTALL):
            evaluated += re.findall(rf"{_OPERAND}\s+{_COMPARISON}\s+{_OPERAND}|-[vR]\s+\S*\$\S+", test)
        self.into[CODE].update(map(variable_source, _NAME.findall(" ".join(evaluated))))

    def evaluated(self) -> set[int]:
        """Give the holes from which something flows into code."""
        reaching, unvisited = set[TextSource](), [CODE]
        while unvisited:
            fresh = self.into[unvisited.pop()] - reaching
            reaching |= fresh
            unvisited += (source for source in fresh if isinstance(source, str))
        return {source for source in reaching if isinstance(source, int)}

    def add(self, command: ShellCommand) -> None:
        words = _without_keywords(command.words)
        self._send(command.inputs, INPUT)
        while words and (assignment := _ASSIGNMENT.match(words[0].text)):
            self._send(words[:1], assignment[1])
            words = words[1:]
        if not words:
            return
        if command.piped:
            self._send(words[1:], INPUT if _prints_arguments(words) else PIPED)
        self._send(words[-1:], "_")
        if words[0].text.startswith("$"):  # An unquoted variable is split into a command and its arguments.
            self.into[CODE].update(source for source in words[0].sources if isinstance(source, str))
        self._run(words)

    def _run(self, words: Sequence[Word]) -> None:
        name, arguments = _name(words[0]), words[1:]
        if name in self._functions or name == "set":
            self._pass(arguments, numbered=name != "set")
            self._indirect(arguments)  # It may run them, as a function that retries does.
        elif words[0].text.lstrip('"').startswith("$"):
            if self._shell_variables.intersection(words[0].sources):
                self._shell("", arguments)
            else:
                self._indirect(arguments)
        elif name in ("for", "select") and arguments:
            self._send(arguments[1:], arguments[0].text)
        elif name == "[[":
            self._send(arguments, "BASH_REMATCH")
        elif name in ("builtin", "command", "exec"):
            if command := list(itertools.dropwhile(lambda word: word.text.startswith("-"), arguments)):
                self._run(command)
            self._wrapped(words)
        elif name in _BUILTINS:
            self._builtin(name, arguments)
        else:
            self.add_program(words)

    def _builtin(self, name: str, arguments: Sequence[Word]) -> None:
        texts = [word.text for word in arguments]
        if name in ("cd", "pushd"):
            self._send(arguments, "PWD")
        elif name in _DECLARE:
            plain = all(re.fullmatch(r"-[xrg-]+", text) for text in texts if text.startswith("-"))
            for word in arguments:
                found = _ASSIGNMENT.match(word.text)
                is_list = found and word.text[found.end() :].startswith("(")
                # Text that is given to an array is read again as a list of words.
                safe = found and (is_list or (plain and found[1] not in self._arrays))
                self._send([word], found[1] if found and safe else CODE)
        elif name in ("[", "test"):
            for before, word in zip([None, *arguments], arguments, strict=False):
                # Either operator takes the name of a variable, and a value could be the operator.
                is_operand = word.text.strip("\"'") != "]" and before and before.text.strip("\"'") in ("-v", "-R", HOLE)
                if is_operand or word.text.startswith("$"):
                    self._send([word], CODE)
        elif name == "printf":
            if texts[:1] == ["-v"] and len(texts) > 1:
                self._send(arguments[1:2], CODE)
                self._send(arguments[2:], texts[1])
            elif len(texts) > 1 and texts[0].lstrip("\"'").startswith(HOLE):  # That value could be -v.
                self._send(arguments[:1], CODE)
        elif name in ("read", "mapfile", "readarray"):
            self._send(arguments, CODE)
            for variable in [*texts, "REPLY", "MAPFILE"]:
                self.into[variable].add(INPUT)
        elif name in ("source", "."):
            self._shell("", arguments)
        elif name not in _TAKE_TEXT:
            self._send(arguments, CODE)

    def add_program(self, words: Sequence[Word]) -> None:
        """Follow the arguments of a command that is no builtin or function."""
        name, arguments = _name(words[0]), words[1:]
        if shell := _shell_name(name):
            self._shell(shell, arguments)
        elif name == HOLE and "c" in _split_options(arguments)[0]:  # The value may name a shell.
            self._shell("", arguments)
        self._wrapped(words)

    def _shell(self, shell: str, arguments: Sequence[Word], piped: Sequence[str] = (INPUT, PIPED)) -> None:
        """Follow the arguments of a second shell, which reads its script as code and the words after that as text."""
        options, rest = _split_options(arguments)
        if "c" in options and rest:
            if not _ONLY_A_HOLE.fullmatch(rest[0].text):
                self.scripts.append((shell, rest[0]))
        elif rest and rest[0].inner:
            self._send(rest[:1], CODE)
        elif not rest or "s" in options or rest[0].text == "/dev/stdin":
            self.into[CODE].update(piped)
        self._pass(rest if "s" in options else rest[1:], numbered=False)

    def _pass(self, arguments: Sequence[Word], *, numbered: bool) -> None:
        """Make them positional parameters. From the first that may be several words on, any could have any number."""
        self._send(arguments, ARGUMENTS)
        for position, word in enumerate(arguments, start=1):
            numbered = numbered and not re.search(r"[@*?]|^\$", word.text)
            for number in [position] if numbered else range(1, 10):
                self._send([word], str(number))

    def _indirect(self, arguments: Sequence[Word]) -> None:
        """Follow the arguments of a function or of a command in a variable, which may also run a builtin."""
        names = list(map(_name, arguments))
        if "eval" in names:
            self._send(arguments[names.index("eval") :], CODE)
        self._wrapped([Word(), *arguments])

    def _wrapped(self, words: Sequence[Word]) -> None:
        """Follow each word of a command that may start a shell. It may also be only text, as in `grep ssh FILE`."""
        for n, word in enumerate(words):
            name, before, after = _name(word), words[:n], words[n + 1 :]
            if name in _SHELL_ARGUMENTS:
                if not (before and _TAKES_A_VALUE.fullmatch(before[-1].text)):
                    self._shell_arguments(name, after, is_program=not before)
            elif name in _SHELL_OPTION:
                self._shell_option(after)
            elif before and (shell := _shell_name(_unquoted(word).removeprefix("--entrypoint="))):
                if "--entrypoint" in before[-1].text + word.text:  # A container's image comes before its arguments.
                    after = list(itertools.dropwhile(lambda each: not _ENDS_WITH_C.fullmatch(_unquoted(each)), after))
                self._shell(shell, after, piped=[INPUT])
                self._replacements(before, after)
            elif before and self._shell_variables.intersection(word.sources):
                self._shell("", after, piped=[INPUT])

    def _shell_arguments(self, name: str, arguments: Sequence[Word], *, is_program: bool) -> None:
        """Follow a program that joins its arguments into a script for a shell."""
        if name in ("rsh", "ssh") and len(arguments) == 2 and _ONLY_A_HOLE.fullmatch(arguments[1].text):
            arguments = arguments[:1]  # After the host comes the whole script.
        if len(arguments) > 1 or is_program:
            self._send(arguments, CODE)

    def _shell_option(self, arguments: Sequence[Word]) -> None:
        for n, word in enumerate(arguments):
            if found := re.match(r"(?:-\w*c|--command|--wrap)(=|$)", _unquoted(word)):
                script = [word] if found[1] else arguments[n + 1 : n + 2]
                self._send([each for each in script if not _ONLY_A_HOLE.fullmatch(each.text)], CODE)
                return

    def _replacements(self, before: Sequence[Word], arguments: Sequence[Word]) -> None:
        """Follow what `find` or `xargs` may write into the script of a shell that has these arguments."""
        options, rest = _split_options(arguments)
        if "c" not in options or not {"find", "xargs"}.intersection(map(_name, before)):
            return
        if (
            not rest
            or "{}" in rest[0].text
            or any(re.match(r"-(?:[0rt]*I|i$|i\W|-replace)", _unquoted(each)) for each in before)
        ):
            self.into[CODE].add(INPUT)
            self._send(before, CODE)

    def _send(self, words: Sequence[Word], target: str) -> None:
        for word in words:
            self.into[target].update(_carried(word))


def _carried(word: Word) -> Iterator[TextSource]:
    """Give the holes and variables whose text the word can hold, also by way of a command that prints it."""
    yield from word.sources
    last = word.inner[-1].words if word.inner else []
    if last and _DIGESTS.fullmatch(_name(last[0])):
        yield from (source for part in last[1:] for source in _carried(part))  # It prints the names of its files.
        return
    for command in word.inner:
        words = _without_keywords(command.words)
        for part in [*command.inputs, *(words[1:] if words and _prints_arguments(words) else ())]:
            yield from _carried(part)


def _prints_arguments(words: Sequence[Word]) -> bool:
    """Tell whether the command prints its arguments as they are."""
    name, texts = _name(words[0]), " ".join(word.text for word in words[1:])
    if name == "printf" and re.fullmatch(r"""["']?(%q ?)+["']? .*""", texts, re.DOTALL):
        return False
    return name in _ECHOES or (name in _ECHOING_OPTIONS and bool(re.search(_ECHOING_OPTIONS[name], texts)))


def _without_keywords(words: Sequence[Word]) -> Sequence[Word]:
    while words and (words[0].text in _KEYWORDS or words[0].text == "function"):
        words = words[2 if words[0].text == "function" else 1 :]
    return words


def _name(word: Word) -> str:
    return os.path.basename(_unquoted(word))


def _unquoted(word: Word) -> str:
    return re.sub(r"""["'\\]""", "", word.text)


def _shell_name(path: str) -> str:
    """Give the kind of shell that this program is, or nothing if it is none."""
    found = _SHELL.fullmatch(os.path.basename(path))
    return found[1] if found else ""


def _split_options(arguments: Sequence[Word]) -> tuple[str, Sequence[Word]]:
    """Give the letters of a shell's options, and the words after them."""
    letters, count = "", 0
    while count < len(arguments) and (text := _unquoted(arguments[count])).startswith(("-", "+")):
        if text.startswith("--command="):
            return letters + "c", arguments[count:]
        if text.startswith("--"):
            if text == "--command":
                letters += "c"
            count += 2 if text in ("--rcfile", "--init-file", "--emulate") else 1
        else:
            letters += text
            count += 1 + text.lower().count("o")  # Each of -o and -O takes a name.
    return letters, arguments[count:]

"""This module makes a typer command of a function, with its help.

The function returns its exit status, or None for 0. Its docstring is its help: a line of purpose, any paragraphs, and
examples as lines that start with `$ `. Besides typer's own kinds of parameter it may have, by annotation:

- a `Tail`, which gets the words after `--` and `:::`;
- an `Argv`, which gets the words after `--`;
- any other NamedTuple, whose fields are options that several commands share.
"""

import inspect
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, get_type_hints

import typer
from typer.core import TyperArgument, TyperCommand, TyperOption

from clusterctl.cli.views import terminal
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.request import names_a_file

_NEGATIVE_NUMBER = re.compile(r"-(\.?[0-9]|inf$|infinity$)", re.IGNORECASE)
TARGET = re.compile(r"(.+\.py|[\w.-]+):([\w.]+)", re.DOTALL)
MARKS = (":::", ":::+", "::::", "::::+")
_TEXT = (str, str | None, list[str], list[str] | None)
_HELP_COLUMNS = 100  # Longer lines are hard to read.
# People type these options of GNU parallel from habit. Each has what to write here instead.
_INSTEAD = {
    "-a --arg-file": "Use --each FILE, or :::: FILE.",
    "-C --colsep --csv": "Use --each FILE --each-format csv or tsv, with --no-header if it has none.",
    "--header": "A table's first line is its header already: write {name} for a column.",
    "--link --xapply": "Write :::+ or ::::+ before the source that is linked.",
    "-N -L -X -m --max-args --max-lines --max-replace-args --xargs": "Use --batch N.",
    "--group": "Output is in input order already.",
    "-u --ungroup --lb --line-buffer --tagstring": "Use --tag.",
    "--pipepart --pipe-part --spreadstdin": "Use --pipe, with the file as stdin.",
    "--block-size": "Use --block SIZE.",
    "--halt --halt-on-error": "Use --fail-fast.",
    "--joblog --results": "Use -o FILE, or --json.",
    "--resume --resume-failed --retry-failed": "Use `clusterctl retry JOB`.",
    "-S --sshlogin --sshloginfile --slf": "Use `clusterctl up HOST...`, or `run --hosts`.",
    "--trc --return --transfer --transferfile --basefile": "Use --out and --send.",
    "--bar --eta --progress": "Progress is shown on a terminal already.",
    "-I --replace --plus --rpl": "The placeholders are {} {.} {/} {//} {/.} {#} {%} and columns.",
    "-q --quote": "Values are always quoted.",
    "-P --max-procs": "Use -j N.",
    "--dryrun": "Use --dry-run.",
    "--nice": "Use `clusterctl up --nice N`.",
    "--shuf --delay --load --memfree --workdir --wd": "It has no counterpart.",
}
_ADVICE = {spelling: advice for spellings, advice in _INSTEAD.items() for spelling in spellings.split()}
# These options of `run` and `up` say which nodes to start.
_FOR_NEW_NODES = ("--hosts", "--hostfile", "--nodes", "--slurm", "--workers", "-n")
_SEVERAL_VALUES = re.compile(r"[^=]+=(?:[^\[{(].*,.*|.+[]}],.*|[-+]?[0-9]+\.\.[-+]?[0-9.]+)", re.DOTALL)

# Given the names of the parameters that were typed, this gives further options and arguments.
Defaults = Callable[[Collection[str]], tuple[list[str], list[str]]]


class Tail(NamedTuple):
    """The tail has the words that are not ours to interpret."""

    command: list[str] | None  # These follow `--`. It is None if there was no `--`.
    items: list[list[str]]  # A group follows each `:::`, and each file after `::::` is a group of one.
    marks: Sequence[str] = ()  # These are the words before the groups, unless they are all `:::`.


class Argv(NamedTuple):
    """This is a command that follows `--`, in which no word is ours."""

    words: list[str]


class Words(NamedTuple):
    """This is a command line, sorted by what each word is."""

    options: list[str]
    arguments: list[str]
    tail: Tail
    unfinished: TyperOption | None  # The last word is this option, which lacks its value.


class Description(NamedTuple):
    """This is what the help, the reference and the completion scripts say of a command."""

    usage: str
    paragraphs: list[str]  # The first is the purpose.
    terms: Mapping[str, Sequence[tuple[str, str]]]  # Each heading has arguments or options with their meanings.
    examples: list[str]


class Command(TyperCommand):
    """This is a typer command that also takes negative numbers, a command after `--` and items after `:::`."""

    takes_tail = takes_argv = False
    text_parameters: Collection[str] = ()
    integer_parameters: Collection[str] = ()

    @property
    def options(self) -> list[TyperOption]:
        return [parameter for parameter in self.params if isinstance(parameter, TyperOption)]

    @property
    def arguments(self) -> list[TyperArgument]:
        return [parameter for parameter in self.params if isinstance(parameter, TyperArgument)]

    @property
    def spellings(self) -> dict[str, TyperOption]:
        return {spelling: option for option in self.options for spelling in spellings_of(option)}

    def run(self, words: Sequence[str], defaults: Defaults | None = None) -> int:
        """Run the command with the words after its name, and return the exit status."""
        options, arguments, tail, unfinished = self.sort(words)
        if "--help" in options or "-h" in options:
            print(help_text(describe(self)))
            return 0
        hint = as_argument = ""
        if self.takes_tail:
            is_bare = tail.command is None and arguments and "--shell" not in options and ":" not in arguments[0]
            if is_bare and any(
                word in _FOR_NEW_NODES and word not in self.spellings for word in words[: words.index(arguments[0])]
            ):
                is_bare = False  # The first argument is that option's value, and no program.
            meant = _with_dashes(str(self.name), words, arguments[0]) if is_bare else ""
            hint = f"\nIf it is {arguments[0]}'s own option, put -- before the command: `{meant}`" if is_bare else ""
            if target := next((word for word in arguments[:1] if TARGET.fullmatch(word)), None):
                hint = as_argument = self._argument_hint(words, target)
            _refuse_grid_without_flag(words)
            _refuse_foreign_options(
                options, {spelling: each.is_flag for spelling, each in self.spellings.items()}, hint
            )
        self._refuse_second_value(words, arguments, tail, is_script="--shell" in options)
        for item in [item for group in tail.items for item in group if item.partition("=")[0] in self.spellings][:1]:
            terminal.notice(
                f"{item} is an item, like all that follows :::\nAs an option, it goes before any -- and :::."
            )
        if self.takes_argv and arguments and tail.command:
            advice = "The command goes after --, and several nodes are written like --on lab1,lab2."
            raise InvalidRequest(f"{arguments[0]} comes before --, but is not an option\n{advice}")
        if self.takes_argv and not tail.command:
            meant = (
                _with_dashes(str(self.name), words, arguments[0]) if arguments else f"clusterctl {self.name} -- uptime"
            )
            raise InvalidRequest(f"there is no command after --\nWrite it like `{meant}`.")
        if defaults and not unfinished:
            parser = self.make_parser(self.make_context("", [], resilient_parsing=True))
            typed = parser.parse_args([*options, "--", *arguments])[0]
            more_options, more_arguments = defaults([name for name, value in typed.items() if value not in (None, ())])
            options, arguments = [*more_options, *options], [*more_arguments, *arguments]
        ordered = options if unfinished else [*options, "--", *arguments]
        try:
            context = self.make_context(f"clusterctl {self.name}", ordered, obj=tail)
        except typer.TyperException as error:
            is_clear = as_argument or not getattr(error, "possibilities", None)
            if hint and type(error).__name__ == "NoSuchOption" and is_clear:
                raise InvalidRequest(error.format_message() + hint) from None
            raise
        with context:
            return int(self.invoke(context) or 0)

    def _argument_hint(self, words: Sequence[str], target: str) -> str:
        """Say how the first option that is not ours would be written as an argument of the function."""
        for word, following in zip(words, [*words[1:], "--"], strict=True):
            name, equals, value = word.partition("=")
            if re.fullmatch(r"--?[^\W\d][\w-]*", name) and name not in self.spellings:
                if not equals:
                    value = "true" if following.startswith(("--", ":::")) or following == target else following
                argument = shlex.quote(f"{name.lstrip('-')}={value}")
                return f"\nIf it is an argument of {target}, write {argument}."
        return ""

    def _refuse_second_value(self, words: Sequence[str], arguments: list[str], tail: Tail, *, is_script: bool) -> None:
        """Refuse `--env A=1 B=2` where B=2 can be nothing else, since a repeatable option takes one value each time."""
        if not self.takes_tail:
            fits = any(each.nargs == -1 for each in self.arguments) or len(arguments) <= len(self.arguments)
            strays = [] if fits or self.takes_argv else arguments
        elif is_script:
            strays = [word for word in arguments if " " not in word] if [*arguments, *(tail.command or ())][1:] else []
        elif tail.command or any(map(TARGET.fullmatch, arguments[1:2])) or "=" in "".join(arguments[:1]):
            strays = [word for word in arguments[:1] if not TARGET.fullmatch(word)]
        else:
            strays = []
        for n, word in reversed(list(enumerate(words))) if strays else ():
            flag = words[n - 1].partition("=")[0] if words[n - 1].startswith("--") else words[n - 2] if n > 1 else ""
            if (
                word in strays
                and n
                and "--" not in words[:n]
                and flag in self.spellings
                and self.spellings[flag].multiple
            ):
                raise InvalidRequest(
                    f"{word} follows {flag}, which takes one value each time\nWrite {flag} {shlex.quote(word)}."
                )

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Validate only the values that need it, since loading typer's validators takes as long as a quick command.

        Text, defaults and numbers in range are taken as they are, which also lets through words that are not UTF-8.
        """
        given, extra, _ = self.make_parser(ctx).parse_args(args)
        for parameter in self.params:
            value = given.get(str(parameter.name))
            if value in (None, ()) and not parameter.required:
                ctx.params[parameter.name] = parameter.default
            elif value and parameter.name in self.text_parameters:
                ctx.params[parameter.name] = value if isinstance(value, str) else list(value)
            elif parameter.name in self.integer_parameters and _is_in_range(str(value), parameter):
                ctx.params[parameter.name] = int(str(value))
            else:
                parameter.handle_parse_result(ctx, given, extra)
        if extra and not ctx.resilient_parsing:
            ctx.fail(f"Got unexpected extra argument(s) ({' '.join(extra)})")
        return extra

    def sort(self, words: Sequence[str]) -> Words:
        """Sort the words, since typer would drop `--` and take `-3` for an option."""
        known = self.spellings
        options: list[str] = []
        arguments: list[str] = []
        unfinished = None
        for n, word in enumerate(words):
            if unfinished:
                options.append(word)
                unfinished = None
            elif self.takes_tail and word in ("--", *MARKS):
                return Words(options, arguments, _tail(words[n:]), None)
            elif self.takes_argv and word == "--":
                return Words(options, arguments, Tail(list(words[n + 1 :]), []), None)
            elif word == "--":
                arguments += words[n + 1 :]
                break
            elif word in known or (word.startswith("-") and word != "-" and not _NEGATIVE_NUMBER.match(word)):
                options.append(word)
                unfinished = known[word] if word in known and not known[word].is_flag else None
            else:
                arguments.append(word)
        return Words(options, arguments, Tail(None, []), unfinished)


def build(name: str, function: Callable[..., int | None]) -> Command:
    """Make the command, with the fields of each NamedTuple parameter spread out as options of its own."""
    declared = inspect.signature(function, eval_str=True).parameters
    groups = {key: parameter.annotation for key, parameter in declared.items() if _is_group(parameter.annotation)}
    flat = [inspect.Parameter("_context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)]
    for key, parameter in declared.items():
        if key not in groups:
            flat.append(parameter)
        elif groups[key] not in (Tail, Argv):
            flat += inspect.signature(groups[key]).parameters.values()

    def call(_context: typer.Context, **given: Any) -> int | None:
        tails = {Tail: _context.obj, Argv: Argv(_context.obj.command)}
        gathered = {key: tails.get(group) or group(*map(given.pop, group._fields)) for key, group in groups.items()}
        return function(**given, **gathered)

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat])
    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(name, cls=Command, help=function.__doc__, add_help_option=False)(call)
    command = typer.main.get_command(app)
    assert isinstance(command, Command)
    command.takes_tail, command.takes_argv = Tail in groups.values(), Argv in groups.values()
    hints = get_type_hints(call)
    command.text_parameters = {name for name, hint in hints.items() if hint in _TEXT}
    command.integer_parameters = {name for name, hint in hints.items() if hint == int | None}
    return command


def _is_in_range(word: str, parameter: object) -> bool:
    """Tell whether a word is a number in plain digits that lies within an option's bounds."""
    if not isinstance(parameter, TyperOption) or not re.fullmatch(r"[0-9]{1,9}", word):
        return False
    number, least, most = int(word), parameter.min, parameter.max
    return (least is None or number >= least) and (most is None or number <= most)


def _is_group(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, tuple) and hasattr(annotation, "_fields")


def _tail(words: Sequence[str]) -> Tail:
    """Split words that begin with `--` or `:::` into the command and the groups of items."""
    runs: list[list[str]] = [[]]
    marks: list[str] = []
    for word in words:
        if word in MARKS:
            marks.append(word)
            runs.append([])
        elif marks and names_a_file(marks[-1]) and runs[-1]:
            marks.append(marks[-1])
            runs.append([word])
        else:
            runs[-1].append(word)
    return Tail(runs[0][1:] if runs[0] else None, runs[1:], marks if set(marks) - {":::"} else ())


def _with_dashes(name: str, words: Sequence[str], program: str) -> str:
    """Spell a command line with the `--` that it lacks before a program."""
    start = words.index(program)
    return shlex.join(["clusterctl", name, *words[:start], "--", *words[start:]])


def _refuse_grid_without_flag(words: Sequence[str]) -> None:
    """Refuse `--grid a=1,2 b=3,4`, in which b would be one argument."""
    remaining, follows_grid = iter(words), False
    for word in remaining:
        if word in ("--", *MARKS):
            return
        if word.partition("=")[0] == "--grid":
            follows_grid = "=" in word or bool(next(remaining, ""))
        elif word.startswith("-") or "=" not in word:
            follows_grid = False
        elif follows_grid and _SEVERAL_VALUES.fullmatch(word):
            raise InvalidRequest(
                f"{word} follows a --grid, which takes only one column\n"
                f"Write --grid {shlex.quote(word)}. If it is one argument of the function, put it before --grid."
            )


def _refuse_foreign_options(words: Sequence[str], ours: Mapping[str, bool], hint: str) -> None:
    """Refuse the options of GNU parallel and `run` by name. `ours` says of each of our own whether it is a flag."""
    remaining = iter(words)
    for word in remaining:
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        value = next(remaining, "") if ours.get(word) is False else word[len(name) :].removeprefix("=")
        if name in ("-j", "--jobs") and name in ours and re.fullmatch(r"0|[-+][0-9]+|[0-9]+%", value):
            problem = f"{name} {value}: GNU parallel's counts that are relative to the CPUs are not supported"
            raise InvalidRequest(f"{problem}\nGive a number, or leave it out to use every worker.")
        if name not in ours and name in _FOR_NEW_NODES:
            raise InvalidRequest(
                f"{name}: `submit` uses the nodes of a cluster that is up, and --on NODE picks one of them\n"
                f"For nodes that last only for this job, use `clusterctl run {name} ...` instead.{hint}"
            )
        if name not in ours and name in _ADVICE:
            problem = f"{name} is an option of GNU parallel that clusterctl does not have"
            raise InvalidRequest(f"{problem}\n{_ADVICE[name]}{hint}")


def describe(command: Command) -> Description:
    """Gather a command's help from its docstring and its parameters."""
    lines = (command.help or "").splitlines()
    examples = [line.strip().removeprefix("$ ") for line in lines if line.lstrip().startswith("$ ")]
    prose = "\n".join(line for line in lines if not line.lstrip().startswith("$ "))
    paragraphs = [" ".join(paragraph.split()) for paragraph in prose.split("\n\n") if paragraph.strip()]
    terms = {"Arguments": [(_argument(argument), argument.help or "") for argument in command.arguments]}
    for option in sorted(command.options, key=lambda option: not option.rich_help_panel):
        if not option.hidden:
            terms.setdefault(option.rich_help_panel or "Options", []).append((_option(option), option.help or ""))
    usage = ["clusterctl", str(command.name), "[OPTIONS]", *map(_argument, command.arguments)]
    if command.takes_tail:
        usage.append("[-- COMMAND...] [::: ITEM...]")
    if command.takes_argv:
        usage.append("-- COMMAND...")
    return Description(" ".join(usage), paragraphs, terms, examples)


def _argument(argument: TyperArgument) -> str:
    name = argument.metavar or str(argument.name).upper()
    if argument.nargs == -1 and "..." not in name:
        name += "..."
    return name if argument.required or name.startswith("[") else f"[{name}]"


def spellings_of(option: TyperOption) -> list[str]:
    """Give an option's names, and then those of its opposite."""
    return [*option.opts, *option.secondary_opts]


def _option(option: TyperOption) -> str:
    spellings = ", ".join(sorted(spellings_of(option), key=len))
    return spellings if option.is_flag else f"{spellings} {option.metavar or 'VALUE'}"


def help_text(description: Description) -> str:
    """Lay out a page of help for this terminal."""
    page = typer.Context(TyperCommand(None), max_content_width=_HELP_COLUMNS).make_formatter()
    page.write(f"Usage: {description.usage}\n\n")
    page.write_text("\n\n".join(description.paragraphs))
    for heading, rows in description.terms.items():
        if rows:
            with page.section(heading):
                page.write_dl(rows)
    page.write("\n  ".join(["\nExamples:", *description.examples]))
    return page.getvalue()

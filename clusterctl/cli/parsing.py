"""A typer command, made of a function, with its help.

The function returns its exit status, or None for 0. Its docstring is its help: a line of purpose, any paragraphs, and
examples as lines that start with `$ `. Besides typer's own kinds of parameter it may have, by annotation:

- a `Tail`, which gets the words after `--` and `:::`;
- an `Argv`, which gets the words after `--`;
- any other NamedTuple, whose fields are options that several commands share.

Typer cannot be given the words as they were typed: it would drop `--`, and take `-3` for an option. So they are sorted
first, and typer sees only our options and arguments. `slips.py` looks at them in between.
"""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, get_type_hints

import typer
from typer.core import TyperArgument, TyperCommand, TyperOption

from clusterctl.cli import slips
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.request import MARKS, names_a_file

_NEGATIVE_NUMBER = re.compile(r"-(\.?[0-9]|inf$|infinity$)", re.IGNORECASE)
_TEXT = (str, str | None, list[str], list[str] | None)
_HELP_COLUMNS = 100  # Longer lines are hard to read.

# Given the names of the parameters that were typed, this gives further options and arguments.
Defaults = Callable[[Collection[str]], tuple[list[str], list[str]]]


class Tail(NamedTuple):
    """The words that are not ours to interpret."""

    command: list[str] | None  # What follows `--`, or None if there was no `--`.
    items: list[list[str]]  # A group follows each `:::`, and each file after `::::` is a group of one.
    marks: Sequence[str] = ()  # The words before the groups, unless they are all `:::`.


class Argv(NamedTuple):
    """A command that follows `--`, in which no word is ours."""

    words: list[str]


class Words(NamedTuple):
    """A command line, sorted by what each word is."""

    options: list[str]
    arguments: list[str]
    tail: Tail
    unfinished: TyperOption | None  # The last word is this option, which lacks its value.


class Description(NamedTuple):
    """What the help, the reference and the completion scripts say of a command."""

    usage: str
    paragraphs: list[str]  # The first is the purpose.
    terms: Mapping[str, Sequence[tuple[str, str]]]  # Each heading has arguments or options with their meanings.
    examples: list[str]


class Command(TyperCommand):
    """A typer command that also takes negative numbers, a command after `--` and items after `:::`."""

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
        spellings, name = self.spellings, str(self.name)
        as_argument = hint = ""
        if self.takes_tail:
            as_argument = slips.argument_hint(words, arguments, spellings)
            hint = as_argument
            if tail.command is None and "--shell" not in options:
                hint = hint or slips.dashes_hint(name, words, arguments, spellings)
            slips.refuse_grid_without_flag(words)
            slips.refuse_foreign_options(options, spellings, hint)
            strays = slips.strays_before_work(arguments, tail.command, is_script="--shell" in options)
            slips.refuse_second_value(words, strays, spellings)
            slips.note_option_among_items(tail.items, spellings)
        elif self.takes_argv:
            slips.check_command_follows(name, words, arguments, tail.command)
        elif len(arguments) > len(self.arguments) and all(each.nargs != -1 for each in self.arguments):
            slips.refuse_second_value(words, arguments, spellings)
        if defaults and not unfinished:
            parser = self.make_parser(self.make_context("", [], resilient_parsing=True))
            typed = parser.parse_args([*options, "--", *arguments])[0]
            more_options, more_arguments = defaults([key for key, value in typed.items() if value not in (None, ())])
            options, arguments = [*more_options, *options], [*more_arguments, *arguments]
        ordered = options if unfinished else [*options, "--", *arguments]
        try:
            context = self.make_context(f"clusterctl {self.name}", ordered, obj=tail)
        except typer.TyperException as error:
            has_own_guess = getattr(error, "possibilities", None)
            if hint and type(error).__name__ == "NoSuchOption" and (as_argument or not has_own_guess):
                raise InvalidRequest(error.format_message() + hint) from None
            raise
        with context:
            return int(self.invoke(context) or 0)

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
        """Sort the words by what each is."""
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

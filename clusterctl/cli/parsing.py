"""Making a typer command of a function.

The function returns its exit status, or None for 0. Its docstring is its help: a line of purpose, any paragraphs, and
examples as lines that start with `$ `. Besides typer's own kinds of parameter it may have, by annotation:

- a `Tail`, which gets the words after `--` and `:::`;
- any other NamedTuple, whose fields are options that several commands share.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_type_hints

import typer
from typer.core import TyperArgument, TyperCommand, TyperOption

from clusterctl.cli.gnu_parallel import refuse_foreign_options

_NEGATIVE_NUMBER = re.compile(r"-(\.?[0-9]|inf$|infinity$)", re.IGNORECASE)
MARKS = (":::", ":::+", "::::", "::::+")
_TEXT = (str, str | None, list[str], list[str] | None)


class Tail(NamedTuple):
    """Words that are not ours to interpret."""

    command: list[str] | None  # After `--`. None if there was no `--`.
    items: list[list[str]]  # After each `:::` or `:::+`. Each file after `::::` or `::::+` is a group of one.
    marks: Sequence[str] = ()  # The word before each group, unless they are all `:::`.


class Words(NamedTuple):
    """A command line, sorted."""

    options: list[str]
    arguments: list[str]
    tail: Tail
    unfinished: TyperOption | None  # The last word is this option, which lacks its value.


class Command(TyperCommand):
    takes_tail = False

    @property
    def options(self) -> list[TyperOption]:
        return [parameter for parameter in self.params if isinstance(parameter, TyperOption)]

    @property
    def arguments(self) -> list[TyperArgument]:
        return [parameter for parameter in self.params if isinstance(parameter, TyperArgument)]

    def run(self, words: Sequence[str]) -> int:
        options, arguments, tail, unfinished = self.sort(words)
        if "--help" in options or "-h" in options:
            from clusterctl.cli.manual import page

            print(page(self))
            return 0
        if self.takes_tail:
            refuse_foreign_options(options, {spelling: each.is_flag for each in self.options for spelling in each.opts})
        ordered = options if unfinished else [*options, "--", *arguments]
        with self.make_context(f"clusterctl {self.name}", ordered, obj=tail) as context:
            return int(self.invoke(context) or 0)

    def sort(self, words: Sequence[str]) -> Words:
        """Left to itself, typer would drop `--` and take `-3` for an option."""
        known = {spelling: option for option in self.options for spelling in option.opts}
        options: list[str] = []
        arguments: list[str] = []
        unfinished = None
        for n, word in enumerate(words):
            if unfinished:
                options.append(word)
                unfinished = None
            elif self.takes_tail and word in ("--", *MARKS):
                return Words(options, arguments, _tail(words[n:]), None)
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
    declared = inspect.signature(function, eval_str=True).parameters
    groups = {key: parameter.annotation for key, parameter in declared.items() if _is_group(parameter.annotation)}
    flat = [inspect.Parameter("_context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)]
    for key, parameter in declared.items():
        if key not in groups:
            flat.append(parameter)
        elif groups[key] is not Tail:
            flat += inspect.signature(groups[key]).parameters.values()

    def call(_context: typer.Context, **given: Any) -> int | None:
        gathered = {
            key: _context.obj if group is Tail else group(*map(given.pop, group._fields))
            for key, group in groups.items()
        }
        return function(**given, **gathered)

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat])
    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(name, cls=Command, help=function.__doc__, add_help_option=False)(call)
    command = typer.main.get_command(app)
    assert isinstance(command, Command)
    command.takes_tail = Tail in groups.values()
    types = get_type_hints(call)
    parameters: list[TyperOption | TyperArgument] = [*command.options, *command.arguments]
    for each in parameters:
        _spare_validation(each, is_text=types[str(each.name)] in _TEXT)
    return command


def _spare_validation(parameter: TyperOption | TyperArgument, is_text: bool) -> None:
    """Text and defaults need none, and loading typer's validators takes as long as all the rest of a quick command."""
    validate = parameter.process_value

    def process(context: Any, value: Any) -> Any:
        missing = parameter.required and parameter.value_is_missing(value)
        trusted = (is_text or value is parameter.default) and not missing and not parameter.callback
        return value if trusted else validate(context, value)

    parameter.process_value = process  # type: ignore[method-assign, assignment]


def _is_group(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, tuple) and hasattr(annotation, "_fields")


def _tail(words: Sequence[str]) -> Tail:
    """Of words that begin with `--` or `:::`."""
    runs: list[list[str]] = [[]]
    marks: list[str] = []
    for word in words:
        if word in MARKS:
            marks.append(word)
            runs.append([])
        elif marks and marks[-1].startswith("::::") and runs[-1]:
            marks.append(marks[-1])
            runs.append([word])
        else:
            runs[-1].append(word)
    return Tail(runs[0][1:] if runs[0] else None, runs[1:], marks if set(marks) - {":::"} else ())

"""What `--help` prints."""

import shutil
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from typer.core import TyperArgument, TyperOption

from clusterctl.cli.parsing import Command

PURPOSE = "Run Python functions and commands on this machine, on SSH hosts or under Slurm."
EXAMPLES = (
    "clusterctl run math:factorial 20",
    "clusterctl up lab1 lab2 lab3",
    "clusterctl submit model.py:simulate --each params.csv -o results.csv",
    "clusterctl status --watch",
    "clusterctl down",
)
_WIDEST = 100  # Longer lines are hard to read.
_WIDEST_TERM = 28

Terms = Mapping[str, Sequence[tuple[str, str]]]


class Description(NamedTuple):
    usage: str
    paragraphs: list[str]  # The first is the purpose.
    terms: Terms  # By heading: arguments and options, each with its meaning.
    examples: list[str]


def describe(command: Command) -> Description:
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
    return Description(" ".join(usage), paragraphs, terms, examples)


def page(command: Command) -> str:
    return _lay_out(describe(command))


def overview(sections: Mapping[str, Sequence[Command]]) -> str:
    terms = {
        heading: [(str(command.name), describe(command).paragraphs[0]) for command in commands]
        for heading, commands in sections.items()
    }
    terms["Options"] = [
        ("--help", "Show this, or after a command, its own help."),
        ("--version", "Show the version."),
        ("--completion SHELL", "Print the completion script for bash, zsh or fish."),
    ]
    return _lay_out(Description("clusterctl COMMAND [OPTIONS] [ARGUMENT...]", [PURPOSE], terms, list(EXAMPLES)))


def _argument(argument: TyperArgument) -> str:
    name = argument.metavar or str(argument.name).upper()
    if argument.nargs == -1 and "..." not in name:
        name += "..."
    return name if argument.required or name.startswith("[") else f"[{name}]"


def _option(option: TyperOption) -> str:
    spellings = ", ".join(sorted(option.opts, key=len))
    return spellings if option.is_flag else f"{spellings} {option.metavar or 'VALUE'}"


def _lay_out(description: Description) -> str:
    width = max(60, min(shutil.get_terminal_size().columns, _WIDEST))
    terms = [term for rows in description.terms.values() for term, _ in rows]
    margin = " " * (min(max(map(len, terms), default=0), _WIDEST_TERM) + 4)
    blocks = [f"Usage: {description.usage}", *(_fill(paragraph, width, "") for paragraph in description.paragraphs)]
    for heading, rows in description.terms.items():
        if rows:
            blocks.append("\n".join([f"{heading}:", *(_entry(term, meaning, width, margin) for term, meaning in rows)]))
    blocks.append("\n  ".join(["Examples:", *description.examples]))
    return "\n\n".join(blocks)


def _entry(term: str, meaning: str, width: int, margin: str) -> str:
    start, text = f"  {term}  ", _fill(meaning, width, margin)
    return (start + text[len(start) :] if len(start) <= len(margin) else f"  {term}\n{text}").rstrip()


def _fill(text: str, width: int, margin: str) -> str:
    return textwrap.fill(text, width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)

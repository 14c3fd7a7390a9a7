"""This module turns the options in a project's file into the words that the user would otherwise have typed."""

import os
from collections.abc import Callable, Collection, Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

import typer
from typer.core import TyperOption

from clusterctl.base.units import parse_duration, parse_size
from clusterctl.cli.parsing import Command, spellings_of
from clusterctl.errors import InvalidRequest
from clusterctl.launch.project_file import ProjectFile

_SUBMIT = "submit"
# All of these say which nodes there are, so one that is typed replaces them all.
_NODES = {"hosts", "hostfile", "nodes", "slurm"}
_READ_FROM_THE_FILES_FOLDER = ("hostfile", "ssh-config", "requirements", "send", "data")


class _Default(NamedTuple):
    """This is one key of the file, as words."""

    table: str
    key: str
    values: list[str]  # A switch has none.


def default_words(
    file: ProjectFile, command: Command, typed: Collection[str], load: Callable[[str], Command]
) -> tuple[list[str], list[str]]:
    """Give the options and arguments that the file adds to a command, whose `typed` parameters keep their values."""
    typed = {*typed, *(_NODES if _NODES.intersection(typed) else ())} - {"env", "secret"}  # Variables add up.
    options, hosts, spellings = [], [], command.spellings
    tables = [""] * (command.name != _SUBMIT) + [_SUBMIT] * command.takes_tail  # The top level has no name.
    for table, key, values in _checked(file, load):
        option = spellings.get(f"--{key}")
        name = option.name if option else key
        is_only_ups = key == "json" and command.name != "up" and not table
        if table not in tables or name in typed or key == "cluster" or is_only_ups:
            continue
        if option:
            options += [f"--{key}={value}" for value in values] or [f"--{key}"]
        elif key == "hosts":
            hosts += values
    return options, hosts


def _checked(file: ProjectFile, load: Callable[[str], Command]) -> Iterator[_Default]:
    """Go through the whole file, so that any command finds a mistake in it."""
    top = dict(file.table)
    if not isinstance(for_submit := top.pop(_SUBMIT, {}), dict):
        raise file.refusal(_SUBMIT, f"{_SUBMIT} is a table, which begins with a line [{_SUBMIT}]")
    commands = {"": load("up"), _SUBMIT: load(_SUBMIT)}
    keys = {table: _keys(command) for table, command in commands.items()}
    keys[""]["hosts"] = load("run").spellings["--hosts"]
    del keys[""]["print-unit"], keys[_SUBMIT]["cluster"]
    for table, entries in ("", top), (_SUBMIT, for_submit):
        for key, value in entries.items():
            if key not in keys[table]:
                raise file.refusal(key, f"there is no option {key}\n{_guess(key, table, keys)}", table)
            try:
                yield from _as_words(table, key, value, keys[table][key], file.folder)
                if type(value) is int and key != "hosts":  # Only numbers have limits that are checked while parsing.
                    commands[table].make_context(key, [f"--{key}={value}"])
            except (InvalidRequest, typer.TyperException) as error:
                raise file.refusal(key, getattr(error, "format_message", error.__str__)(), table) from None


def _keys(command: Command) -> dict[str, TyperOption]:
    return {spelling[2:]: option for spelling, option in command.spellings.items() if spelling.startswith("--")}


def _guess(key: str, table: str, keys: dict[str, dict[str, TyperOption]]) -> str:
    if key in keys["" if table else _SUBMIT]:
        return f"It belongs {'above' if table else 'under'} [{_SUBMIT}]."
    known = [*keys[table], *([] if table else [_SUBMIT])]

    def likeness(other: str) -> float:
        return SequenceMatcher(None, key.lower(), other).ratio() + (key[:4] == other[:4]) / 5

    return f"Did you mean {max(known, key=likeness)}?"


def _as_words(table: str, key: str, value: object, option: TyperOption, folder: str) -> Iterator[_Default]:
    if option.is_flag:
        if not isinstance(value, bool):
            raise InvalidRequest(f"{key} takes true or false, without quotes")
        others = [spelling[2:] for spelling in spellings_of(option) if spelling[2:] != key]
        if value or option.secondary_opts:
            yield _Default(table, key if value else others[0], [])
        return
    if isinstance(value, dict) and "=" in (option.metavar or ""):
        value = [f"{name}={each}" if type(each) in (str, int, float) else None for name, each in value.items()]
    values = value if isinstance(value, list) and option.multiple else [value]
    if not all(type(each) in (str, int, float) for each in values):
        raise InvalidRequest(f"{key} takes {'a list of texts' if option.multiple else 'one text or number'}")
    if parse := {"TIME": parse_duration, "SIZE": parse_size}.get(option.metavar or ""):
        parse(str(value), key)
    texts = [_from(folder, key, str(each)) if key in _READ_FROM_THE_FILES_FOLDER else str(each) for each in values]
    if texts:
        yield _Default(table, key, texts)


def _from(folder: str, key: str, text: str) -> str:
    """Make the path in an option's value absolute."""
    name, equals, path = text.partition("=") if key == "data" else ("", "", text)
    if not path or (key, path) == ("ssh-config", "none"):
        return text
    return name + equals + os.path.join(folder, os.path.expanduser(path))

"""The options in a project's file, turned into the words that the user would otherwise have typed.

As words they pass through the same parser and checks as typed ones, so the file needs no schema of its own, and a new
option of `up` or `submit` can go in it at once. An option that is typed replaces the file's, except that variables add
up.
"""

import os
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import typer
from typer.core import TyperOption

from clusterctl.base.units import parse_duration, parse_size
from clusterctl.cli.parsing import Command, spellings_of
from clusterctl.errors import InvalidRequest
from clusterctl.launch.project_file import ProjectFile
from clusterctl.sweep.spelling import closest

_TOP, _SUBMIT = "", "submit"  # The file's two tables.
# All of these say which nodes there are, so one that is typed replaces them all.
_NODES = {"hosts", "hostfile", "nodes", "slurm"}
_READ_FROM_THE_FILES_FOLDER = ("hostfile", "ssh-config", "requirements", "send", "data")


class _Default(NamedTuple):
    """One key of the file, as words."""

    table: str
    key: str
    values: list[str]  # A switch has none.


def default_words(
    file: ProjectFile, command: Command, typed: Collection[str], load: Callable[[str], Command]
) -> tuple[list[str], list[str]]:
    """Give the options and arguments that the file adds to a command, whose `typed` parameters keep their values."""
    typed = {*typed, *(_NODES if _NODES.intersection(typed) else ())} - {"env", "secret"}  # Variables add up.
    options, hosts, spellings = [], [], command.spellings
    tables = {_SUBMIT: [_SUBMIT], "run": [_TOP, _SUBMIT]}.get(str(command.name), [_TOP])
    for table, key, values in _checked(file, load):
        option = spellings.get(f"--{key}")
        name = option.name if option else key
        is_for_up_alone = key == "json" and table == _TOP and command.name != "up"
        if table not in tables or name in typed or key == "cluster" or is_for_up_alone:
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
    commands = {_TOP: load("up"), _SUBMIT: load(_SUBMIT)}
    keys = {table: _keys(command) for table, command in commands.items()}
    keys[_TOP]["hosts"] = load("run").spellings["--hosts"]
    del keys[_TOP]["print-unit"], keys[_SUBMIT]["cluster"]
    for table, entries in (_TOP, top), (_SUBMIT, for_submit):
        for key, value in entries.items():
            if key not in keys[table]:
                raise file.refusal(key, f"there is no option {key}\n{_guess(key, table, keys)}", table)
            try:
                yield from _as_words(table, key, value, keys[table][key], file.folder)
                if type(value) is int and key != "hosts":  # Only numbers have limits that are checked while parsing.
                    commands[table].make_context(key, [f"--{key}={value}"])
            except InvalidRequest as error:
                raise file.refusal(key, str(error), table) from None
            except typer.TyperException as error:
                raise file.refusal(key, error.format_message(), table) from None


def _keys(command: Command) -> dict[str, TyperOption]:
    return {spelling[2:]: option for spelling, option in command.spellings.items() if spelling.startswith("--")}


def _guess(key: str, table: str, keys: dict[str, dict[str, TyperOption]]) -> str:
    if table == _SUBMIT and key in keys[_TOP]:
        return f"It belongs above [{_SUBMIT}]."
    if table == _TOP and key in keys[_SUBMIT]:
        return f"It belongs under [{_SUBMIT}]."
    known = [*keys[_TOP], _SUBMIT] if table == _TOP else keys[_SUBMIT]
    return f"Did you mean {closest(key, known, least=0)}?"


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
    texts = [
        _with_absolute_path(folder, key, str(each)) if key in _READ_FROM_THE_FILES_FOLDER else str(each)
        for each in values
    ]
    if texts:
        yield _Default(table, key, texts)


def _with_absolute_path(folder: str, key: str, text: str) -> str:
    """Make the path in an option's value absolute."""
    name, equals, path = text.partition("=") if key == "data" else ("", "", text)
    if not path or (key, path) == ("ssh-config", "none"):
        return text
    return name + equals + os.path.join(folder, os.path.expanduser(path))

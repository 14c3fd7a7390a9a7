"""A function's parameters as a runner describes them, so that arguments given as text can be converted.

An argument gets from a cell to its function in two steps, which meet in the `Type` of its parameter:

    cell ──sweep/converters.py──▶ JSON, which is recorded ──runner/parameters.py──▶ object
           on the submitter                                 in the runner

The first step makes every decision, and refuses what does not fit. The second only builds what JSON cannot hold.

Converting once, in the runner, was rejected. What a cell means depends on its whole column: its guessed type, its
decimal mark, its order of day and month. Reading dates takes dateutil, which hosts lack. And the submitter needs each
value itself, for the names of outputs, the results table, `--pure` and `retry`, so every distinct cell would travel to
a runner and back, and under `--follow` every row would wait for that.
"""

import functools
import importlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

# An argument that is an object with just one of these keys is not data.
HANDLE = "$handle"  # It stands for the value of the handle with this id.
DATA = "$data"  # It stands for the place of the data set with this name.
DEFAULT = "$default"  # It stands for the default of the named parameter, where a position cannot be left out.
LITERAL = "$literal"  # It wraps data that would otherwise be taken for one of these.
_MARKERS = frozenset((HANDLE, DATA, DEFAULT, LITERAL))


def is_marker(argument: object) -> bool:
    return type(argument) is dict and len(argument) == 1 and not _MARKERS.isdisjoint(argument)


# These kinds travel as text. Each has the module and the name of its class.
TEXT_CLASSES = {
    "complex": ("builtins", "complex"),
    "decimal": ("decimal", "Decimal"),
    "fraction": ("fractions", "Fraction"),
    "uuid": ("uuid", "UUID"),
    "path": ("pathlib", "Path"),
    "date": ("datetime", "date"),
    "datetime": ("datetime", "datetime"),
    "time": ("datetime", "time"),
}


@functools.cache
def builder_of(kind: str) -> Callable[[str], object]:
    """Give what builds a value of one of the `TEXT_CLASSES` from its text. Only that class's module is imported."""
    module, name = TEXT_CLASSES[kind]
    cls: Callable[[str], object] = getattr(importlib.import_module(module), name)
    return getattr(cls, "fromisoformat", cls)


class Type(NamedTuple):
    """What a parameter takes.

    | kind | members |
    | --- | --- |
    | any, none, str, int, float, bool | |
    | path, bytes, complex, decimal, fraction, date, datetime, time, uuid (all travel as text) | |
    | choice | |
    | list, set, array | the type of the items |
    | tuple | the type of each item |
    | dict | the types of the keys and of the values |
    | union | the alternatives |
    """

    kind: str
    members: tuple["Type", ...] = ()
    choices: tuple[tuple[str, Any], ...] = ()  # Each pairs an accepted spelling with its JSON value.
    texts: tuple[tuple[str, str], ...] = ()  # Each pairs the name of an enum's member with how an f-string shows it.
    is_tuple: bool = False  # A list arrives as a tuple.

    @property
    def alternatives(self) -> tuple["Type", ...]:
        return self.members if self.kind == "union" else (self,)

    @property
    def kinds(self) -> set[str]:
        return {each.kind for each in self.alternatives}


ANY = Type("any")
NONE = Type("none")


class Parameter(NamedTuple):
    """One named parameter, with the ways in which it can be passed."""

    name: str
    type: Type = ANY
    required: bool = False
    by_position: bool = True
    by_name: bool = True
    default_text: str | None = None  # The default as an f-string shows it, if it is plain data.


class Signature(NamedTuple):
    """A function's parameters."""

    parameters: tuple[Parameter, ...] = ()
    more_positional: Type | None = None  # The type of *args, if the function has it.
    more_named: Type | None = None  # The type of **kwargs, if the function has it.

    def to_json(self) -> str:
        return json.dumps(self)

    @staticmethod
    def from_json(text: str) -> "Signature":
        parameters, positional, named = json.loads(text)
        return Signature(
            tuple(Parameter(name, _type(expected), *flags) for name, expected, *flags in parameters),
            positional and _type(positional),
            named and _type(named),
        )


def _type(fields: list[Any]) -> Type:
    kind, members, choices, texts, is_tuple = fields
    return Type(kind, tuple(map(_type, members)), tuple(map(tuple, choices)), tuple(map(tuple, texts)), is_tuple)

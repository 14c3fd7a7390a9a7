"""A runner describes a function's parameters in these terms, so that arguments given as text can be converted."""

import json
from typing import Any, NamedTuple

# An argument that is an object with just one of these keys is not data.
HANDLE = "$handle"  # It stands for the value of the handle with this id.
DATA = "$data"  # It stands for the place of the data set with this name.
DEFAULT = "$default"  # It stands for the default of the named parameter, where a position cannot be left out.
LITERAL = "$literal"  # It wraps data that would otherwise be taken for one of these.
_MARKERS = frozenset((HANDLE, DATA, DEFAULT, LITERAL))


def is_marker(argument: object) -> bool:
    return type(argument) is dict and len(argument) == 1 and not _MARKERS.isdisjoint(argument)


class Type(NamedTuple):
    """A type says what a parameter takes.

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


ANY = Type("any")
NONE = Type("none")


class Parameter(NamedTuple):
    """This is one named parameter, with the ways in which it can be passed."""

    name: str
    type: Type = ANY
    required: bool = False
    by_position: bool = True
    by_name: bool = True
    default_text: str | None = None  # An f-string shows the default so, if it is plain data.


class Signature(NamedTuple):
    """A signature lists a function's parameters."""

    parameters: tuple[Parameter, ...] = ()
    more_positional: Type | None = None  # This is the type of *args, if the function has it.
    more_named: Type | None = None  # This is the type of **kwargs, if the function has it.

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

"""What an annotation asks for: a type to tell the command line, and the way back from JSON to the real thing."""

import builtins
import collections
import collections.abc
import datetime
import enum
import importlib
import numbers
import os
import pathlib
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from clusterctl.protocol.signature import ANY, NONE, Type

# A recursive alias, such as the usual one for JSON, is followed only this far.
MAX_DEPTH = 6

_PLAIN: dict[object, str] = {str: "str", int: "int", float: "float", bool: "bool", types.NoneType: "none"}
# Known by name, so that a runner need not import their modules. Each is built from its text.
_FROM_TEXT = {
    ("builtins", "complex"): "complex",
    ("decimal", "Decimal"): "decimal",
    ("fractions", "Fraction"): "fraction",
    ("uuid", "UUID"): "uuid",
}
_JSON_TYPES: dict[str, type] = {
    **{kind: plain for plain, kind in _PLAIN.items() if isinstance(plain, type)},
    **dict.fromkeys(["list", "set", "tuple", "array"], list),
    "dict": dict,
    "choice": object,
}
# Names that annotations often use although they are imported only for type checkers.
_USUAL_HOMES = {
    **dict.fromkeys(["Path", "PurePath"], "pathlib"),
    **dict.fromkeys(["date", "datetime"], "datetime"),
    **dict.fromkeys(typing.__all__, "typing"),
    "Decimal": "decimal",
    "Fraction": "fractions",
    "NDArray": "numpy.typing",
    "PathLike": "os",
    "UUID": "uuid",
}
_USUAL_MODULES = {"np": "numpy", "numpy": "numpy", "npt": "numpy.typing", "pathlib": "pathlib", "os": "os"}


def unchanged(value: Any) -> Any:
    return value


class TypeConverter(NamedTuple):
    type: Type
    restore: Callable[[Any], object] = unchanged


UNKNOWN = TypeConverter(ANY)


class _Names(dict[str, object]):
    """A module's names for evaluating annotations in. One that is missing spoils only its own part."""

    def __missing__(self, name: str) -> object:
        if hasattr(builtins, name):
            return getattr(builtins, name)
        if name in _USUAL_MODULES:
            return importlib.import_module(_USUAL_MODULES[name])
        return getattr(importlib.import_module(_USUAL_HOMES[name]), name) if name in _USUAL_HOMES else Any


def read_annotation(annotation: Any, names: dict[str, object], depth: int = 0) -> TypeConverter:
    if depth > MAX_DEPTH:
        return UNKNOWN

    def read(inner: object) -> TypeConverter:
        return read_annotation(inner, names, depth + 1)

    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        try:
            return read(eval(annotation, {}, _Names(names)))
        except Exception:  # An annotation may be any expression, or a remark in words.
            return UNKNOWN
    if annotation is None:
        return TypeConverter(NONE)

    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Annotated:
        return read(arguments[0])
    if origin is typing.Union or origin is types.UnionType:
        return union([read(argument) for argument in arguments])
    if origin is typing.Literal:
        return _literal(arguments)
    if isinstance(origin, typing.NewType):
        return read(origin.__supertype__)
    if type(origin).__name__ == "TypeAliasType":
        value = origin.__value__
        return read(value[arguments] if arguments and getattr(value, "__parameters__", ()) else value)
    if not isinstance(origin, type):
        return UNKNOWN
    return _scalar(origin) or _array(origin, arguments) or _container(origin, arguments, read) or UNKNOWN


def read_default(default: object) -> TypeConverter:
    """What a parameter with no annotation takes, judging by its default."""
    if type(default) is int:
        # People write `scale=1` for a number that need not be whole.
        return union([TypeConverter(Type("int")), TypeConverter(Type("float"))])
    if default is None:
        return UNKNOWN
    return read_annotation(type(default), {})


def union(alternatives: Sequence[TypeConverter]) -> TypeConverter:
    kinds = [member for each in alternatives for member in _alternatives(each.type)]
    expected = Type("union", tuple(dict.fromkeys(kinds)))
    if all(each.restore is unchanged for each in alternatives):
        return TypeConverter(expected)
    # A value that is acceptable as it stands is left so, and a path, which any text is, comes last.
    ordered = sorted(alternatives, key=lambda each: (each.restore is not unchanged, each.type.kind == "path"))

    def restore(value: object) -> object:
        for each in ordered:
            if any(_may_be(member, value) for member in _alternatives(each.type)):
                try:
                    return each.restore(value)
                except (ValueError, TypeError, LookupError, ArithmeticError):
                    continue
        return value

    return TypeConverter(expected, restore)


def _alternatives(expected: Type) -> tuple[Type, ...]:
    return expected.members if expected.kind == "union" else (expected,)


def _may_be(expected: Type, value: object) -> bool:
    if expected.kind == "choice":
        return any(value == choice for _, choice in expected.choices)
    return expected.kind != "any" and isinstance(value, _JSON_TYPES.get(expected.kind, str))


def _literal(values: Sequence[object]) -> TypeConverter:
    plain = tuple((str(value), value) for value in values if type(value) in _PLAIN and value is not None)
    alternatives = [TypeConverter(Type("choice", choices=plain))] if plain else []
    if members := {value.name: value for value in values if isinstance(value, enum.Enum)}:
        alternatives.append(_enum(members))
    if None in values:
        alternatives.append(TypeConverter(NONE))
    return union(alternatives) if len(alternatives) > 1 else next(iter(alternatives), UNKNOWN)


def _enum(members: dict[str, enum.Enum]) -> TypeConverter:
    """A member travels as its name, and may be typed as its name or its value."""
    by_name = [(name, name) for name in members]
    by_value = [(str(member.value), name) for name, member in members.items() if type(member.value) in _PLAIN]
    return TypeConverter(Type("choice", choices=(*by_name, *by_value)), members.__getitem__)


def _scalar(cls: type) -> TypeConverter | None:
    if cls in _PLAIN:
        return TypeConverter(Type(_PLAIN[cls]))
    if issubclass(cls, enum.Enum):
        return _enum(dict(cls.__members__))
    if kind := _FROM_TEXT.get((cls.__module__, cls.__name__)):
        return TypeConverter(Type(kind), cls)
    if issubclass(cls, os.PathLike):
        return TypeConverter(Type("path"), cls if issubclass(cls, pathlib.PurePath) else pathlib.Path)
    if cls in (bytes, bytearray):
        return TypeConverter(Type("bytes"), lambda text: cls(os.fsencode(text)))
    if cls is datetime.datetime or cls is datetime.date or cls is datetime.time:
        return TypeConverter(Type(cls.__name__), cls.fromisoformat)
    if cls.__module__ == "numpy" and cls.__name__ in ("bool", "bool_"):
        return TypeConverter(Type("bool"), cls)
    if cls.__module__ in ("numpy", "numbers") and issubclass(cls, numbers.Real):
        is_concrete = cls.__name__[-1].isdigit()
        return TypeConverter(
            Type("int" if issubclass(cls, numbers.Integral) else "float"), cls if is_concrete else unchanged
        )
    return None


def _array(cls: type, arguments: Sequence[object]) -> TypeConverter | None:
    if (cls.__module__, cls.__name__) != ("numpy", "ndarray"):
        return None
    import numpy

    scalar = next(iter(typing.get_args(arguments[1])), None) if len(arguments) == 2 else None
    items = (isinstance(scalar, type) and _scalar(scalar)) or UNKNOWN
    dtype: Any = None if items.restore is unchanged else scalar
    return TypeConverter(Type("array", (items.type,)), lambda value: numpy.array(value, dtype))


def _container(cls: type, arguments: Sequence[object], read: Callable[[object], TypeConverter]) -> TypeConverter | None:
    if cls is tuple and arguments and arguments[-1] is not Ellipsis:
        fields = [read(argument) for argument in arguments]
        return TypeConverter(
            Type("tuple", tuple(field.type for field in fields)),
            lambda value: tuple(field.restore(item) for field, item in zip(fields, value, strict=True)),
        )
    if cls in (dict, collections.abc.Mapping, collections.abc.MutableMapping) or typing.is_typeddict(cls):
        keys, values = map(read, arguments) if len(arguments) == 2 else (UNKNOWN, UNKNOWN)
        return TypeConverter(
            Type("dict", (keys.type, values.type)),
            lambda value: {_restore_key(keys, key): values.restore(item) for key, item in value.items()},
        )
    build: Callable[[Any], object]
    if cls in (list, tuple, set, frozenset, collections.deque):
        build = cls
    elif cls in (collections.abc.Set, collections.abc.MutableSet):
        build = set
    elif cls.__module__ == "collections.abc" and cls is not collections.abc.Sized and issubclass(list, cls):
        build = list
    else:
        return None
    items = read(arguments[0]) if arguments else UNKNOWN
    return TypeConverter(
        Type("set" if build in (set, frozenset) else "list", (items.type,)),
        lambda value: build(map(items.restore, value)),
    )


def _restore_key(keys: TypeConverter, key: str) -> object:
    """JSON's keys are always text, even where the annotation asks for numbers."""
    number = {"int": int, "float": float}.get(keys.type.kind, unchanged)
    if keys.type.kind == "bool":
        return key == "true"
    return keys.restore(number(key))

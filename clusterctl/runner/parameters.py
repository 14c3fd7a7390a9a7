"""A function's parameters, as a runner describes them and restores its arguments (`protocol/signature.py`).

Each annotation gives a `TypeConverter`: a type to tell the submitter, and the way back from JSON to the real thing. One
walk over the annotation makes both, so they cannot disagree. An annotation that is not understood takes anything.

`typing.get_type_hints` was rejected, since one name that is imported only for type checkers fails the whole function.
Annotations are evaluated one at a time here, and a missing name spoils only its own part.
"""

import builtins
import collections
import collections.abc
import datetime
import enum
import functools
import importlib
import inspect
import numbers
import os
import pathlib
import sys
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from clusterctl.data.values import data_place
from clusterctl.protocol.signature import (
    ANY,
    DATA,
    DEFAULT,
    HANDLE,
    LITERAL,
    NONE,
    TEXT_CLASSES,
    Parameter,
    Signature,
    Type,
    builder_of,
    is_marker,
)

Function = Callable[..., object]
Restorer = Callable[[Any], object]
# A recursive alias, such as the usual one for JSON, is followed only this far.
_MAX_DEPTH = 6

_PLAIN: dict[object, str] = {str: "str", int: "int", float: "float", bool: "bool", types.NoneType: "none"}
# A default of these types can be part of a file's name.
_SHOWN = (str, numbers.Number, types.NoneType, pathlib.PurePath, enum.Enum, datetime.date, tuple, list)
# These are known by name, so that a runner need not import their modules.
_KINDS_BY_CLASS = {home: kind for kind, home in TEXT_CLASSES.items()}
_JSON_TYPES: dict[str, type] = {
    **{kind: plain for plain, kind in _PLAIN.items() if isinstance(plain, type)},
    **dict.fromkeys(["list", "set", "tuple", "array"], list),
    "dict": dict,
    "choice": object,
}
# Annotations often use these names although they are imported only for type checkers.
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


def _unchanged(value: Any) -> Any:
    return value


class TypeConverter(NamedTuple):
    """The type that a parameter takes, and the function that restores an argument from JSON."""

    type: Type
    restore: Callable[[Any], object] = _unchanged


_UNKNOWN = TypeConverter(ANY)


class _AnnotationScope(dict[str, object]):
    """A module's names, for evaluating annotations. A missing one is looked for in its usual home, or is `Any`."""

    def __missing__(self, name: str) -> object:
        if hasattr(builtins, name):
            return getattr(builtins, name)
        if name in _USUAL_MODULES:
            return importlib.import_module(_USUAL_MODULES[name])
        return getattr(importlib.import_module(_USUAL_HOMES[name]), name) if name in _USUAL_HOMES else Any


def _read_annotation(annotation: Any, names: dict[str, object], depth: int = 0) -> TypeConverter:
    """Return the converter for an annotation. One that is not understood takes anything."""
    if depth > _MAX_DEPTH:
        return _UNKNOWN

    def read(inner: object) -> TypeConverter:
        return _read_annotation(inner, names, depth + 1)

    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        try:
            return read(eval(annotation, {}, _AnnotationScope(names)))
        except Exception:  # An annotation may be any expression, or a remark in words.
            return _UNKNOWN
    if annotation is None:
        return TypeConverter(NONE)

    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Annotated:
        return read(arguments[0])
    if origin is typing.Union or origin is types.UnionType:
        return _union([read(argument) for argument in arguments])
    if origin is typing.Literal:
        return _literal(arguments)
    if isinstance(origin, typing.NewType):
        return read(origin.__supertype__)
    if type(origin).__name__ == "TypeAliasType":
        value = origin.__value__
        return read(value[arguments] if arguments and getattr(value, "__parameters__", ()) else value)
    if not isinstance(origin, type):
        return _UNKNOWN
    return _scalar(origin) or _array(origin, arguments) or _container(origin, arguments, read) or _UNKNOWN


def _read_default(default: object) -> TypeConverter:
    """Return the converter for a parameter with no annotation, judging by its default."""
    if type(default) is int:
        # People write `scale=1` for a number that need not be whole.
        return _union([TypeConverter(Type("int")), TypeConverter(Type("float"))])
    if default is None:
        return _UNKNOWN
    return _read_annotation(type(default), {})


def _union(alternatives: Sequence[TypeConverter]) -> TypeConverter:
    """Return a converter that restores a value by the first alternative that accepts it."""
    kinds = [member for each in alternatives for member in each.type.alternatives]
    expected = Type("union", tuple(dict.fromkeys(kinds)))
    if all(each.restore is _unchanged for each in alternatives):
        return TypeConverter(expected)
    # A value that is acceptable as it stands is left so, and a path, which any text is, comes last.
    ordered = sorted(alternatives, key=lambda each: (each.restore is not _unchanged, each.type.kind == "path"))

    def restore(value: object) -> object:
        for each in ordered:
            if any(_may_be(member, value) for member in each.type.alternatives):
                try:
                    return each.restore(value)
                except (ValueError, TypeError, LookupError, ArithmeticError):
                    continue
        return value

    return TypeConverter(expected, restore)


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
    if len(alternatives) > 1:
        return _union(alternatives)
    return alternatives[0] if alternatives else _UNKNOWN


def _enum(members: dict[str, enum.Enum]) -> TypeConverter:
    """Return the converter for an enum. A member travels as its name, and may be given as its name or its value."""
    by_name = [(name, name) for name in members]
    by_value = [(str(member.value), name) for name, member in members.items() if type(member.value) in _PLAIN]
    texts = tuple((name, f"{member}") for name, member in members.items())
    return TypeConverter(Type("choice", choices=(*by_name, *by_value), texts=texts), members.__getitem__)


def _scalar(cls: type) -> TypeConverter | None:
    if cls in _PLAIN:
        return TypeConverter(Type(_PLAIN[cls]))
    if issubclass(cls, enum.Enum):
        return _enum(dict(cls.__members__))
    if kind := _KINDS_BY_CLASS.get((cls.__module__, cls.__name__)):
        return TypeConverter(Type(kind), builder_of(kind))
    if issubclass(cls, os.PathLike):
        return TypeConverter(Type("path"), cls if issubclass(cls, pathlib.PurePath) else pathlib.Path)
    if cls in (bytes, bytearray):
        return TypeConverter(Type("bytes"), lambda text: cls(os.fsencode(text)))
    if cls.__module__ == "numpy" and cls.__name__ in ("bool", "bool_"):
        return TypeConverter(Type("bool"), cls)
    if cls.__module__ in ("numpy", "numbers") and issubclass(cls, numbers.Real):
        kind = "int" if issubclass(cls, numbers.Integral) else "float"
        has_size = cls.__name__[-1].isdigit()  # `float32` can be built, and `floating` cannot.
        return TypeConverter(Type(kind), cls if has_size else _unchanged)
    return None


def _array(cls: type, arguments: Sequence[object]) -> TypeConverter | None:
    if (cls.__module__, cls.__name__) != ("numpy", "ndarray"):
        return None
    import numpy

    scalar = next(iter(typing.get_args(arguments[1])), None) if len(arguments) == 2 else None
    items = (isinstance(scalar, type) and _scalar(scalar)) or _UNKNOWN
    dtype: Any = None if items.restore is _unchanged else scalar
    return TypeConverter(Type("array", (items.type,)), lambda value: numpy.array(value, dtype))


def _container(cls: type, arguments: Sequence[object], read: Callable[[object], TypeConverter]) -> TypeConverter | None:
    if cls is tuple and arguments and arguments[-1] is not Ellipsis:
        fields = [read(argument) for argument in arguments]
        return TypeConverter(
            Type("tuple", tuple(field.type for field in fields), is_tuple=True),
            lambda value: tuple(field.restore(item) for field, item in zip(fields, value, strict=True)),
        )
    if cls in (dict, collections.abc.Mapping, collections.abc.MutableMapping) or typing.is_typeddict(cls):
        keys, values = map(read, arguments) if len(arguments) == 2 else (_UNKNOWN, _UNKNOWN)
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
    items = read(arguments[0]) if arguments else _UNKNOWN
    return TypeConverter(
        Type("set" if build in (set, frozenset) else "list", (items.type,), is_tuple=build is tuple),
        lambda value: build(map(items.restore, value)),
    )


def _restore_key(keys: TypeConverter, key: str) -> object:
    """Restore a key, which in JSON is text even where the annotation asks for a number."""
    if keys.type.kind == "bool":
        return key == "true"
    number = {"int": int, "float": float}.get(keys.type.kind, _unchanged)
    return keys.restore(number(key))


# Whole functions.


class _Restorers(NamedTuple):
    """A function's signature, and the restorer of each of its parameters."""

    signature: Signature
    positional: list[Restorer]
    named: dict[str, Restorer]
    more_positional: Restorer
    more_named: Restorer
    defaults: dict[str, object]

    def takes_only_text(self, name: str) -> bool:
        """Tell whether a parameter takes text and no path."""
        kinds = next((each.type.kinds for each in self.signature.parameters if each.name == name), set())
        return "str" in kinds and "path" not in kinds


def describe(function: Function) -> str:
    """Return the function's signature as JSON. One that has none takes anything."""
    return _restorers_of(function).signature.to_json()


def restore(
    function: Function, positional: list[Any], named: dict[str, Any], handle: Callable[[str], object]
) -> tuple[list[object], dict[str, object]]:
    """Return the arguments to call the function with. `handle` gives the value of a handle from its id."""
    known = _restorers_of(function)

    def one(argument: Any, restorer: Restorer) -> object:
        if not is_marker(argument):
            return restorer(argument)
        if HANDLE in argument:
            return handle(argument[HANDLE])
        if DATA in argument:
            place = data_place(argument[DATA])
            return str(place) if known.takes_only_text(argument[DATA]) else place
        return known.defaults[argument[DEFAULT]] if DEFAULT in argument else restorer(argument[LITERAL])

    restorers = known.positional + [known.more_positional] * (len(positional) - len(known.positional))
    return (
        list(map(one, positional, restorers)),
        {name: one(argument, known.named.get(name, known.more_named)) for name, argument in named.items()},
    )


def _restorers_of(function: Function) -> _Restorers:
    try:
        return _remembered_restorers(function)
    except TypeError:  # A callable object need not be hashable.
        return _make_restorers(function)


def _make_restorers(function: Function) -> _Restorers:
    try:
        declared = list(_signature(function).parameters.values())
    except (ValueError, TypeError):
        return _Restorers(Signature((), ANY, ANY), [], {}, _unchanged, _unchanged, {})

    names = _module_names(function)
    parameters, positional, named, more = [], [], {}, {}
    for each in declared:
        converter = _read(each, names)
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            more[each.kind] = converter
            continue
        by_position, by_name = each.kind != each.KEYWORD_ONLY, each.kind != each.POSITIONAL_ONLY
        required = each.default is each.empty
        default_text = f"{each.default}" if isinstance(each.default, _SHOWN) else None
        parameters.append(Parameter(each.name, converter.type, required, by_position, by_name, default_text))
        if by_position:
            positional.append(converter.restore)
        if by_name:
            named[each.name] = converter.restore
    args, kwargs = more.get(inspect.Parameter.VAR_POSITIONAL), more.get(inspect.Parameter.VAR_KEYWORD)
    return _Restorers(
        Signature(tuple(parameters), args.type if args else None, kwargs.type if kwargs else None),
        positional,
        named,
        args.restore if args else _unchanged,
        kwargs.restore if kwargs else _unchanged,
        {each.name: each.default for each in declared},
    )


_remembered_restorers = functools.lru_cache(maxsize=32)(_make_restorers)


def _signature(function: Function) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        import annotationlib

        # Annotations are evaluated on demand there, and one undefined name would fail them all.
        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def _read(parameter: inspect.Parameter, names: dict[str, object]) -> TypeConverter:
    if parameter.annotation is not parameter.empty:
        converter = _read_annotation(parameter.annotation, names)
    else:
        converter = _read_default(None if parameter.default is parameter.empty else parameter.default)
    return _union([converter, TypeConverter(NONE)]) if parameter.default is None else converter


def _module_names(function: Any) -> dict[str, object]:
    """Return the globals among which the function's annotations were written."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        method = inspect.getattr_static(function, "__init__" if inspect.isclass(function) else "__call__")
        if names := getattr(inspect.unwrap(method), "__globals__", None):
            return dict(names)
    module = sys.modules.get(getattr(function, "__module__", ""))
    return dict(getattr(function, "__globals__", None) or getattr(module, "__dict__", {}))

"""The runner's half of typed arguments: describing a function, and turning JSON back into what it asks for."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from clusterctl.protocol.signature import ANY, DEFAULT, HANDLE, LITERAL, NONE, Parameter, Signature, is_marker
from clusterctl.runner.annotations import TypeConverter, read_annotation, read_default, unchanged, union

Function = Callable[..., object]
Restorer = Callable[[Any], object]


class _Plan(NamedTuple):
    signature: Signature
    positional: list[Restorer]
    named: dict[str, Restorer]
    more_positional: Restorer
    more_named: Restorer
    defaults: dict[str, object]


def describe(function: Function) -> str:
    """The function's signature as JSON. One that has none takes anything."""
    return _plan(function).signature.to_json()


def restore(
    function: Function, positional: list[Any], named: dict[str, Any], handle: Callable[[str], object]
) -> tuple[list[object], dict[str, object]]:
    """The arguments to call the function with. `handle` gives the value of a handle from its id."""
    plan = _plan(function)

    def one(argument: Any, restorer: Restorer) -> object:
        if not is_marker(argument):
            return restorer(argument)
        if HANDLE in argument:
            return handle(argument[HANDLE])
        return plan.defaults[argument[DEFAULT]] if DEFAULT in argument else restorer(argument[LITERAL])

    restorers = plan.positional + [plan.more_positional] * (len(positional) - len(plan.positional))
    return (
        list(map(one, positional, restorers)),
        {name: one(argument, plan.named.get(name, plan.more_named)) for name, argument in named.items()},
    )


def _plan(function: Function) -> _Plan:
    try:
        return _remembered_plan(function)
    except TypeError:  # A callable object need not be hashable.
        return _make_plan(function)


def _make_plan(function: Function) -> _Plan:
    try:
        declared = list(_signature(function).parameters.values())
    except (ValueError, TypeError):
        return _Plan(Signature((), ANY, ANY), [], {}, unchanged, unchanged, {})

    names = _module_names(function)
    parameters, positional, named, more = [], [], {}, {}
    for each in declared:
        reading = _read(each, names)
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            more[each.kind] = reading
            continue
        by_position, by_name = each.kind != each.KEYWORD_ONLY, each.kind != each.POSITIONAL_ONLY
        parameters.append(Parameter(each.name, reading.type, each.default is each.empty, by_position, by_name))
        if by_position:
            positional.append(reading.restore)
        if by_name:
            named[each.name] = reading.restore
    args, kwargs = more.get(inspect.Parameter.VAR_POSITIONAL), more.get(inspect.Parameter.VAR_KEYWORD)
    return _Plan(
        Signature(tuple(parameters), args.type if args else None, kwargs.type if kwargs else None),
        positional,
        named,
        args.restore if args else unchanged,
        kwargs.restore if kwargs else unchanged,
        {each.name: each.default for each in declared},
    )


_remembered_plan = functools.lru_cache(maxsize=32)(_make_plan)


def _signature(function: Function) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        import annotationlib

        # Annotations are evaluated on demand there, and one undefined name would fail them all.
        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def _read(parameter: inspect.Parameter, names: dict[str, object]) -> TypeConverter:
    if parameter.annotation is not parameter.empty:
        reading = read_annotation(parameter.annotation, names)
    else:
        reading = read_default(None if parameter.default is parameter.empty else parameter.default)
    return union([reading, TypeConverter(NONE)]) if parameter.default is None else reading


def _module_names(function: Any) -> dict[str, object]:
    """The globals among which the function's annotations were written."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        method = inspect.getattr_static(function, "__init__" if inspect.isclass(function) else "__call__")
        if names := getattr(inspect.unwrap(method), "__globals__", None):
            return dict(names)
    module = sys.modules.get(getattr(function, "__module__", ""))
    return dict(getattr(function, "__globals__", None) or getattr(module, "__dict__", {}))

"""The tasks behind `vjp`. They run on a worker, where the tape is a resident value."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from clusterctl.errors import ClusterError


class Tape(NamedTuple):
    """A function's value, and the way back from it."""

    backward: Callable[[Any], Any]  # It takes a cotangent for each of the leaves that depend on the arguments.
    value: Any
    traced: list[bool]  # It says for each leaf of the value whether it does.


def record(function: Callable[..., Any], *args: Any) -> Tape:
    try:
        import autograd
        from autograd.tracer import getval, isbox
    except ImportError:
        raise ClusterError("vjp needs the autograd package on the workers: install clusterctl[autograd]") from None
    values: list[Any] = []
    traced: list[bool] = []

    def flat(*inputs: Any) -> Any:
        """Autograd takes a plain container for a constant, so the traced leaves go into one of its own."""
        result = function(*inputs)
        leaves = list(_leaves(result))
        for leaf in leaves:
            if not isbox(leaf):
                _check_constant(leaf)
        values.append(_mapped(getval, result))
        traced.extend(map(isbox, leaves))
        return autograd.builtins.tuple(list(filter(isbox, leaves)))

    backward, _ = autograd.make_vjp(flat, tuple(range(len(args))))(*map(_real, args))
    return Tape(backward, values[0], traced)


def value(tape: Tape) -> Any:
    return tape.value


def pull_back(tape: Tape, cotangent: Any) -> tuple[Any, ...]:
    leaves = _matching(tape.value, cotangent)
    return tuple(tape.backward(tuple(_real(leaf) for leaf, used in zip(leaves, tape.traced, strict=True) if used)))


def _parts(item: Any) -> dict[Any, Any] | None:
    """Give the parts of a container by key, or None for a leaf. Autograd's own containers count as containers."""
    from autograd.builtins import DictBox, SequenceBox

    if isinstance(item, dict | DictBox):
        return dict(item.items())
    if isinstance(item, tuple | list | SequenceBox):
        return {index: item[index] for index in range(len(item))}
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return None


def _leaves(item: Any) -> Iterator[Any]:
    parts = _parts(item)
    if parts is None:
        yield item
    for part in (parts or {}).values():
        yield from _leaves(part)


def _mapped(change: Callable[[Any], Any], item: Any) -> Any:
    """Give the same containers with each leaf changed."""
    from autograd.tracer import isbox

    parts = None if isbox(item) else _parts(item)
    if parts is None:
        return change(item)
    parts = {key: _mapped(change, part) for key, part in parts.items()}
    if isinstance(item, tuple | list):
        return getattr(type(item), "_make", type(item))(parts.values())
    twin = copy.copy(item)
    for key, part in parts.items():
        if isinstance(item, dict):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)
    return twin


def _matching(value: Any, cotangent: Any) -> Iterator[Any]:
    """Give the cotangent of each of the value's leaves. Autograd would broadcast one of the wrong shape."""
    import numpy

    parts = _parts(value)
    if parts is None:
        if (given := numpy.shape(cotangent)) != numpy.shape(value):
            raise ValueError(
                f"the cotangent has shape {given}, but the function's value has shape {numpy.shape(value)}"
            )
        yield cotangent
        return
    is_array = isinstance(cotangent, numpy.ndarray) and cotangent.ndim
    given_parts = _parts(list(cotangent) if is_array else cotangent)
    if given_parts is None or given_parts.keys() != parts.keys():
        raise ValueError(f"the value is a {type(value).__name__} of {len(parts)} parts, and its cotangent must be too")
    for key, part in parts.items():
        yield from _matching(part, given_parts[key])


def _check_constant(leaf: Any) -> None:
    """Refuse an object that could hold traced numbers, whose gradients would silently be zero."""
    plain = leaf is None or isinstance(leaf, numbers.Number | str | bytes)
    if not plain and getattr(getattr(leaf, "dtype", None), "hasobject", True):
        raise TypeError(
            f"vjp cannot see into a result of type {type(leaf).__name__}: "
            "return numbers or autograd.numpy arrays, alone or in tuples, lists, dicts and dataclasses"
        )


def _real(x: Any) -> Any:
    """Whole numbers have no gradient, but whoever passes 3 means 3.0."""
    integral = isinstance(x, int) or getattr(getattr(x, "dtype", None), "kind", "") in ("i", "u")
    return x * 1.0 if integral else x

"""The tasks behind `vjp`. They run on a worker, where the tape is a resident value."""

from collections.abc import Callable
from typing import Any

from clusterctl.errors import ClusterError

Tape = tuple[Callable[[Any], Any], Any]  # The pullback, and the function's value.


def record(function: Callable[..., Any], *args: Any) -> Tape:
    try:
        import autograd
    except ImportError:
        raise ClusterError("vjp needs the autograd package on the workers: install clusterctl[autograd]") from None
    return autograd.make_vjp(function, tuple(range(len(args))))(*map(_real, args))  # type: ignore[no-any-return]


def value(tape: Tape) -> Any:
    return tape[1]


def pull_back(tape: Tape, cotangent: Any) -> tuple[Any, ...]:
    import numpy

    backward, result = tape
    # Autograd would broadcast, and give the gradients of something else.
    if not isinstance(result, tuple | list | dict) and (given := numpy.shape(cotangent)) != numpy.shape(result):
        raise ValueError(f"the cotangent has shape {given}, but the function's value has shape {numpy.shape(result)}")
    return tuple(backward(_real(cotangent)))


def _real(x: Any) -> Any:
    """Whole numbers have no gradient, but whoever passes 3 means 3.0."""
    integral = isinstance(x, int) or getattr(getattr(x, "dtype", None), "kind", "") in ("i", "u")
    return x * 1.0 if integral else x

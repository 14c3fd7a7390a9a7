"""The calls that prepare a runner before its first task, so that it resembles a worker that its caller had forked."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

Step = tuple[Callable[..., object], Sequence[object]]


def like_this_process(is_near: bool) -> list[Step]:
    """Return the steps that pass on this process's own settings. A runner that `is_near` is on this machine."""
    steps: list[Step] = [(set_interpreter, (sys.argv, sys.getrecursionlimit(), sys.get_int_max_str_digits()))]
    # Only the builtin categories are passed on, since any other would make each runner import its library.
    steps.append((set_warnings, ([each for each in warnings.filters if each[2].__module__ == "builtins"],)))
    if decimal := sys.modules.get("decimal"):
        steps.append((decimal.setcontext, (decimal.getcontext(),)))
    if (numpy := sys.modules.get("numpy")) and set(numpy.geterr().values()) - {"warn", "ignore"}:
        steps.append((functools.partial(numpy.seterr, **numpy.geterr()), ()))
    if "multiprocessing" in sys.modules:
        import multiprocessing

        from clusterctl.serialization import sharing

        # Merely using the default sets it, and then a call could not choose another.
        method = multiprocessing.get_start_method(allow_none=True)
        if method not in (None, multiprocessing.get_all_start_methods()[0]):
            steps.append((set_start_method, (method,)))
        if is_near and (tracker := sharing.lend_resource_tracker()):
            steps.append((sharing.use_resource_tracker, (tracker,)))
    return steps


def set_interpreter(argv: list[str], recursion_limit: int, int_digits: int) -> None:
    sys.argv = argv
    sys.setrecursionlimit(recursion_limit)
    sys.set_int_max_str_digits(int_digits)


def set_warnings(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def set_start_method(method: Any) -> None:
    import multiprocessing

    multiprocessing.set_start_method(method, force=True)

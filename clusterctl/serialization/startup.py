"""The calls that prepare a runner before its first task, so that it resembles a worker that its caller had forked."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

Step = tuple[Callable[..., object], Sequence[object]]


def like_this_process() -> list[Step]:
    """Give the steps that pass on what a forked worker would have of this process's own settings."""
    steps: list[Step] = [(set_interpreter, (sys.argv, sys.getrecursionlimit(), sys.get_int_max_str_digits()))]
    if "multiprocessing" in sys.modules:
        import multiprocessing

        from clusterctl.serialization import sharing

        if method := multiprocessing.get_start_method(allow_none=True):
            steps.append((set_start_method, (method,)))
        if tracker := sharing.lend_resource_tracker():
            steps.append((sharing.use_resource_tracker, (tracker,)))
    return steps


def set_interpreter(argv: list[str], recursion_limit: int, int_digits: int) -> None:
    sys.argv = argv
    sys.setrecursionlimit(recursion_limit)
    sys.set_int_max_str_digits(int_digits)


def set_start_method(method: Any) -> None:
    import multiprocessing

    multiprocessing.set_start_method(method, force=True)

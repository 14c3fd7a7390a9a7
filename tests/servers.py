"""What the fixtures that start real servers have in common."""

import os
import shutil
import time
from collections.abc import Callable
from typing import NoReturn

import pytest


def unavailable(reason: str) -> NoReturn:
    """Skip the test, except in CI, where everything is meant to be installed."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def required(program: str) -> str:
    """The path of a program that the test cannot do without."""
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    return shutil.which(program, path=path) or unavailable(f"{program} is not installed")


def wait_until(condition: Callable[[], object], explain: Callable[[], str] = lambda: "", seconds: float = 30) -> None:
    """Look less often as the wait goes on, since many a condition runs a command."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s\n{explain()}"
        time.sleep(pause)
        pause = min(pause * 1.3, 0.2)

"""Knowing processes by id and start time, and ending whole trees of them."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from clusterctl.base import system
from clusterctl.base.limits import KILL_GRACE_SECONDS

# How the path of each of our own files begins.
PACKAGE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "")
# Each process that we start inherits `cluster-id/node/runner/` here, which finds it after its ancestors have died.
MARK = "CLUSTERCTL_MARK"
# A process that outlasts SIGKILL this long is stuck in the kernel, and is reported instead.
UNKILLABLE_SECONDS = 10.0


class Process(NamedTuple):
    pid: int
    started: float

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        started = system.start_time(pid)
        return None if started is None else cls(pid, started)

    @classmethod
    def current(cls) -> "Process":
        return cls(os.getpid(), system.start_time(os.getpid()) or 0.0)

    def alive(self) -> bool:
        return system.start_time(self.pid) == self.started

    def send(self, number: int) -> None:
        if self.alive():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)

    def wait(self, seconds: float) -> bool:
        """Whether it has exited within that time."""
        return not _outlasting([self], seconds)


def command(role: str, *arguments: str, python: str = sys.executable) -> list[str]:
    """The command line of a head, node or runner from this installation."""
    return [python, "-P", f"{PACKAGE}_start.py", role, *arguments]


def describe_exit(status: int) -> str:
    """A `subprocess` return code, in words."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def trees(roots: Iterable[Process] = (), mark: str | None = None) -> list[Process]:
    """The roots, our user's processes whose mark starts with `mark`, and all their descendants; never the caller."""
    found = {root.pid for root in roots if root.alive()}
    children: dict[int, list[int]] = {}
    for pid, parent, its_mark in system.every_process(MARK if mark else None):
        children.setdefault(parent, []).append(pid)
        if mark and its_mark.startswith(mark):
            found.add(pid)
    found.discard(os.getpid())
    unvisited = list(found)
    while unvisited:
        fresh = set(children.get(unvisited.pop(), ())) - found - {os.getpid()}
        found |= fresh
        unvisited += fresh
    return list(filter(None, map(Process.find, found)))


def descendants() -> list[Process]:
    """Give the processes below this one."""
    own = os.getpid()
    return trees(filter(None, (Process.find(pid) for pid, parent, _ in system.every_process(None) if parent == own)))


def end(find: Callable[[], list[Process]], grace: float = KILL_GRACE_SECONDS) -> list[Process]:
    """End what `find` gives, and what that starts meanwhile: SIGTERM, then SIGKILL. Returns any survivors."""
    victims = find()
    if victims and grace:
        for process in victims:
            process.send(signal.SIGTERM)
            process.send(signal.SIGCONT)
        victims = list({*trees(_outlasting(victims, grace)), *find()})
    deadline = time.monotonic() + UNKILLABLE_SECONDS
    while victims and time.monotonic() < deadline:
        for process in victims:
            process.send(signal.SIGKILL)
        victims = list({*_outlasting(victims, 0.2), *find()})
    return victims


def _outlasting(processes: list[Process], seconds: float) -> list[Process]:
    deadline = time.monotonic() + seconds
    while (processes := [process for process in processes if process.alive()]) and time.monotonic() < deadline:
        time.sleep(0.005)
    return processes

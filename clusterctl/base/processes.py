"""Knowing processes by id and start time, and ending whole trees of them."""

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from clusterctl.base import system
from clusterctl.base.limits import KILL_GRACE_SECONDS

# The path of each of our own files begins with this.
PACKAGE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "")
# Each process that we start inherits `cluster-id/node/runner/` here, which finds it after its ancestors have died.
MARK = "CLUSTERCTL_MARK"
# A process that outlasts SIGKILL this long is stuck in the kernel, and is reported instead.
UNKILLABLE_SECONDS = 10.0
# A process is looked at this often where the system cannot tell of its exit.
_POLL_MS = 250


class Process(NamedTuple):
    """A process is known by its start time as well as its id, which the system may give to another."""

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
        """Wait for it to exit, and return whether it did within that time."""
        return not _outlasting([self], seconds)

    def wait_unless_readable(self, descriptor: int) -> bool:
        """Wait for it to exit or for the descriptor to become readable, and return whether it was the exit."""
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        exit_descriptor = system.exit_descriptor(self.pid)
        if exit_descriptor is not None:
            poll.register(exit_descriptor, select.POLLIN)
        try:
            while self.alive():
                if descriptor in dict(poll.poll(_POLL_MS if exit_descriptor is None else None)):
                    return False
            return True
        finally:
            if exit_descriptor is not None:
                os.close(exit_descriptor)


def command(role: str, *arguments: str, python: str = sys.executable, package: str = PACKAGE) -> list[str]:
    """Return the command line of a head, node or runner from this installation, or from a link to it."""
    return [python, "-P", f"{package}_start.py", role, *arguments]


def is_bundled() -> bool:
    """Tell whether this installation is a runtime that was sent to a host."""
    return os.path.exists(f"{PACKAGE}../.contents.json")


def describe_exit(status: int) -> str:
    """Put a `subprocess` return code in words."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def trees(roots: Iterable[Process] = (), mark: str | None = None) -> list[Process]:
    """Return the roots, our processes whose mark starts with `mark`, and their descendants, but never the caller."""
    table = list(system.every_process(MARK if mark else None))
    pids = {root.pid for root in roots if root.alive()}
    pids.update(pid for pid, _, its_mark in table if mark and its_mark.startswith(mark))
    return _with_descendants(pids, table)


def descendants() -> list[Process]:
    """Return the processes below this one."""
    return below([os.getpid()])[0]


def below(roots: Iterable[int]) -> list[list[Process]]:
    """Return the processes below each of those."""
    table = list(system.every_process(None))
    return [_with_descendants({pid for pid, parent, _ in table if parent == root}, table) for root in roots]


def in_group(group: int) -> list[Process]:
    """Return the members of a process group and their descendants. Its id is only sure while a member lives."""
    table = list(system.every_process(None))
    return _with_descendants({pid for pid, _, _ in table if is_in_group(pid, group)}, table)


def is_in_group(pid: int, group: int) -> bool:
    try:
        return os.getpgid(pid) == group
    except OSError:
        return False


def open_for_writing(processes: Iterable[Process]) -> dict[str, bool]:
    """Return the real paths of the files that these processes have open for writing, and whether only to append."""
    paths: dict[str, bool] = {}
    for path, mode in _open_files(processes):
        if mode != "r":
            paths[path] = paths.get(path, True) and mode.startswith("a")
    return paths


def open_files(processes: Iterable[Process]) -> set[str]:
    return {path for path, _ in _open_files(processes)}


def mappable(processes: Iterable[Process]) -> list[str]:
    """Return the real paths of the files that these processes could be writing to through memory."""
    return [path for path, mode in _open_files(processes) if mode not in ("r", "w", "a")]


def _open_files(processes: Iterable[Process]) -> Iterator[tuple[str, str]]:
    """Yield paths with their modes. Only Linux says how a file was opened."""
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            for file in psutil.Process(process.pid).open_files():
                yield file.path, getattr(file, "mode", "")


def _with_descendants(pids: set[int], table: list[tuple[int, int, str]]) -> list[Process]:
    children: dict[int, list[int]] = {}
    for pid, parent, _ in table:
        children.setdefault(parent, []).append(pid)
    found = pids - {os.getpid()}
    unvisited = list(found)
    while unvisited:
        fresh = set(children.get(unvisited.pop(), ())) - found - {os.getpid()}
        found |= fresh
        unvisited += fresh
    return list(filter(None, map(Process.find, found)))


def end(find: Callable[[], list[Process]], grace: float = KILL_GRACE_SECONDS) -> list[Process]:
    """End what `find` gives, and what that starts meanwhile, by SIGTERM and then SIGKILL. Return any survivors."""
    victims = find()
    if victims and grace:
        # Parents go first, since a shell whose child had ended would go on, or exit without running its trap.
        for process in sorted(victims, key=lambda each: (each.started, each.pid)):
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
    """Wait that long for the processes to exit, and return those that have not."""
    deadline = time.monotonic() + seconds
    while (processes := [process for process in processes if process.alive()]) and time.monotonic() < deadline:
        time.sleep(0.005)
    return processes

"""Work that takes a daemon several turns, written as generators that yield while they wait."""

import time
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

from clusterctl.protocol.reactor import Reactor
from clusterctl.protocol.work import Error

T = TypeVar("T")
Chore = Generator[None, None, T]


class Refusal(Exception):
    """Ends a chore, and is the answer to the question that began it."""

    def __init__(self, error: Error) -> None:
        super().__init__(error.message)
        self.error = error


def invalid(message: str, type: str = "InvalidRequest") -> Refusal:
    return Refusal(Error("invalid", type, message))


def unavailable(message: str) -> Refusal:
    return Refusal(Error("unavailable", "ClusterUnavailable", message))


class Running(Generic[T]):
    """A chore that goes on whether or not anyone still waits for it."""

    def __init__(self, chore: Chore[T]) -> None:
        self._chore = chore
        self._outcome: list[T | Refusal] = []

    def step(self) -> bool:
        """Whether there is more to do."""
        try:
            next(self._chore)
        except StopIteration as stop:
            self._outcome.append(stop.value)
        except Refusal as refusal:
            self._outcome.append(refusal)
        return not self._outcome

    def wait(self) -> Chore[T]:
        while not self._outcome:
            yield
        if isinstance(outcome := self._outcome[0], Refusal):
            raise outcome
        return outcome


class Chores:
    """Those whose outcome nobody waits for."""

    def __init__(self) -> None:
        self.fresh = False  # One has yet to take its first step.
        self._chores: list[Chore[None]] = []

    def start(self, chore: Chore[None]) -> None:
        self._chores.append(chore)
        self.fresh = True

    def step(self) -> None:
        chores, self._chores, self.fresh = self._chores, [], False
        self._chores[:0] = [chore for chore in chores if next(chore, True) is None]


def until(condition: Callable[[], object], seconds: float = float("inf")) -> Chore[bool]:
    """Whether it came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        yield
    return True


def called_back(start: Callable[[Callable[[T], object]], object]) -> Chore[T]:
    results: list[T] = []
    start(results.append)
    while not results:
        yield
    return results[0]


def aside(reactor: Reactor, work: Callable[[], T]) -> Chore[T]:
    """Blocking work, in a thread."""
    results: list[T | Exception] = []
    reactor.aside(work, results.append)
    while not results:
        yield
    if isinstance(result := results[0], Exception):
        raise result
    return result

"""Work that takes a daemon several turns, written as generators that yield while they wait."""

import time
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

from clusterctl.protocol.model import RequestError
from clusterctl.transport.loop import EventLoop

T = TypeVar("T")
Coroutine = Generator[None, None, T]


class Background(Generic[T]):
    """A chore that goes on whether or not anyone still waits for it."""

    def __init__(self, chore: Coroutine[T]) -> None:
        self._chore = chore
        self._outcome: list[T | RequestError] = []

    def step(self) -> bool:
        """Whether there is more to do."""
        try:
            next(self._chore)
        except StopIteration as stop:
            self._outcome.append(stop.value)
        except RequestError as refusal:
            self._outcome.append(refusal)
        return not self._outcome

    def wait(self) -> Coroutine[T]:
        while not self._outcome:
            yield
        if isinstance(outcome := self._outcome[0], RequestError):
            raise outcome
        return outcome


class Coroutines:
    """Those whose outcome nobody waits for."""

    def __init__(self) -> None:
        self.fresh = False  # One has yet to take its first step.
        self._chores: list[Coroutine[None]] = []

    def start(self, chore: Coroutine[None]) -> None:
        self._chores.append(chore)
        self.fresh = True

    def step(self) -> None:
        chores, self._chores, self.fresh = self._chores, [], False
        self._chores[:0] = [chore for chore in chores if next(chore, True) is None]


def until(condition: Callable[[], object], seconds: float = float("inf")) -> Coroutine[bool]:
    """Whether it came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        yield
    return True


def called_back(start: Callable[[Callable[[T], object]], object]) -> Coroutine[T]:
    results: list[T] = []
    start(results.append)
    while not results:
        yield
    return results[0]


def run_in_thread(reactor: EventLoop, work: Callable[[], T]) -> Coroutine[T]:
    """Blocking work, in a thread."""
    results: list[T | Exception] = []
    reactor.aside(work, results.append)
    while not results:
        yield
    if isinstance(result := results[0], Exception):
        raise result
    return result

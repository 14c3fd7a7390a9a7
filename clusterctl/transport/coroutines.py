"""Work that takes a daemon several turns is written as a generator that yields while it waits."""

import errno
import time
import traceback
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from clusterctl.base.files import log
from clusterctl.errors import ClusterError
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.codec import Message
from clusterctl.protocol.stored import Error
from clusterctl.transport.link import Link
from clusterctl.transport.loop import EventLoop

K = TypeVar("K")
T = TypeVar("T")
Coroutine = Generator[None, None, T]
Clock = Callable[[], float]


class Background(Generic[T]):
    """This wrapper lets a coroutine go on whether or not anyone still waits for its outcome."""

    def __init__(self, coroutine: Coroutine[T]) -> None:
        self._coroutine = coroutine
        self._outcome: list[T | RequestError] = []

    def step(self) -> bool:
        """Run the coroutine until it yields, and return whether it has more to do."""
        try:
            if not self._outcome:
                next(self._coroutine)
        except StopIteration as stop:
            self._outcome.append(stop.value)
        except RequestError as error:
            self._outcome.append(error)
        return not self._outcome

    def wait(self) -> Coroutine[T]:
        """Wait for the coroutine's result, or raise its error."""
        while not self._outcome:
            yield
        if isinstance(outcome := self._outcome[0], RequestError):
            raise outcome
        return outcome


class Memo(Generic[K, T]):
    """A memo runs one coroutine for each key, however many wait for it, and keeps what it gives unless it fails."""

    def __init__(self) -> None:
        self._started: dict[K, Background[T | Exception]] = {}

    def get(self, key: K, coroutine: Coroutine[T]) -> Coroutine[T]:
        """Wait for the key's result. The coroutine is run only if the key has none yet."""
        background = self._started.setdefault(key, Background(_outcome_of(coroutine)))
        while background.step():
            yield
        if isinstance(outcome := (yield from background.wait()), Exception):
            self._started.pop(key, None)
            raise outcome
        return outcome

    def keep(self, wanted: Callable[[K], bool]) -> None:
        """Forget the results of all other keys."""
        self._started = {key: background for key, background in self._started.items() if wanted(key)}


def _outcome_of(coroutine: Coroutine[T]) -> Coroutine[T | Exception]:
    try:
        return (yield from coroutine)
    except Exception as error:
        return error


class Coroutines:
    """This collection runs the coroutines whose outcome nobody waits for."""

    def __init__(self) -> None:
        self.fresh = False  # One of them has yet to take its first step.
        self._running: list[Coroutine[None]] = []

    def start(self, coroutine: Coroutine[None]) -> None:
        self._running.append(coroutine)
        self.fresh = True

    def step(self) -> None:
        """Run each coroutine until it yields or ends. A fault in one must not cost everyone the daemon."""
        running, self._running, self.fresh = self._running, [], False
        self._running[:0] = [coroutine for coroutine in running if _has_more(coroutine)]


def _has_more(coroutine: Coroutine[None]) -> bool:
    try:
        return next(coroutine, True) is None
    except Exception:
        log(traceback.format_exc())
        return False


def node_fault(action: str, cause: Exception) -> Error:
    """Make the error for an exception that a node's coroutine did not expect, so that nothing is left waiting."""
    message = f"its node failed to {action}: {cause!r}\nThat is a bug in clusterctl. Please report the traceback."
    return Error("crashed", "WorkerLost", message, "node", traceback="".join(traceback.format_exception(cause)))


def until(
    condition: Callable[[], object], seconds: float = float("inf"), clock: Clock = time.monotonic
) -> Coroutine[bool]:
    """Wait for a condition, and return whether it came true in time."""
    deadline = clock() + seconds
    while not condition():
        if clock() > deadline:
            return False
        yield
    return True


def called_back(start: Callable[[Callable[[T], object]], object]) -> Coroutine[T]:
    """Call `start` with a callback, and wait for the value that the callback is given."""
    results: list[T] = []
    start(results.append)
    while not results:
        yield
    return results[0]


def answer_to(link: Link, question: Message) -> Coroutine[Any]:
    """Ask the head, and return its answer or raise its refusal."""
    answer: Message = yield from called_back(lambda then: link.ask(question, then))
    if isinstance(answer, Error):
        raise RequestError(answer)
    return answer


def run_in_thread(loop: EventLoop, work: Callable[[], T]) -> Coroutine[T]:
    """Do blocking work in a thread, and return its result or raise its exception.

    The work is on users' files, whose names and depth can upset it in many ways. Those all become an `OSError`.
    """
    results: list[T | Exception] = []
    loop.in_thread(work, results.append)
    while not results:
        yield
    if isinstance(result := results[0], Exception):
        raise result if isinstance(result, OSError | ClusterError) else OSError(errno.EIO, repr(result))
    return result

"""Work that takes a daemon several turns is written as a generator that yields while it waits.

A coroutine that yields a `Future` sleeps until that is set, and costs nothing meanwhile. A bare `yield` means "look
again next turn", and is for waits that are short or few. A coroutine may be resumed early, so it waits in a loop.

asyncio would not do: a turn is the barrier for the commit, the simulation needs one clock, and a node imports little.
"""

from __future__ import annotations

import errno
import time
import traceback
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from clusterctl.base.files import log
from clusterctl.errors import ClusterError
from clusterctl.protocol.answers import RequestError, unavailable
from clusterctl.protocol.codec import Message, Vocabulary, encode
from clusterctl.protocol.stored import Error
from clusterctl.transport.link import Answer, Ask, Link
from clusterctl.transport.loop import EventLoop

K = TypeVar("K")
T = TypeVar("T")
Coroutine = Generator[Any, None, T]  # mypy allows a bare `yield` only with `Any`.
Clock = Callable[[], float]


class Future(Generic[T]):
    """An outcome that is set once, in the loop's thread, and then wakes those who wait for it."""

    def __init__(self) -> None:
        self.done = False
        self._callbacks: list[Callable[[], object]] = []

    def set(self, outcome: T | Exception) -> None:
        if not self.done:
            self.done, self._outcome = True, outcome
            for callback in self._callbacks:
                callback()
            self._callbacks = []

    def then(self, callback: Callable[[], object]) -> None:
        if self.done:
            callback()
        else:
            self._callbacks.append(callback)

    def wait(self) -> Coroutine[T]:
        """Wait for the result, or raise the error."""
        while not self.done:
            yield self
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


class Background(Future[T]):
    """The outcome of a coroutine, which goes on whether or not anyone still waits for it."""

    def __init__(self, coroutine: Coroutine[T | Exception]) -> None:
        super().__init__()
        self.awaited: Future[Any] | None = None
        self._coroutine = coroutine

    def step(self) -> bool:
        """Run the coroutine until it yields, unless it sleeps, and return whether it has more to do."""
        try:
            if not self.done and (self.awaited is None or self.awaited.done):
                self.awaited = next(self._coroutine)
        except StopIteration as stop:
            self.set(stop.value)
        except RequestError as error:
            self.set(error)
        return not self.done

    def cancel(self) -> None:
        self._coroutine.close()
        self.set(unavailable("it was given up"))


class Coroutines:
    """Runs coroutines, each in the turns in which it has something to do."""

    def __init__(self) -> None:
        self.woken: Future[None] = Future()  # Set once some coroutine should be stepped without delay.
        self.due: list[Background[Any]] = []  # These are not asleep.

    @property
    def fresh(self) -> bool:
        return self.woken.done

    def start(self, coroutine: Coroutine[None]) -> None:
        """Have a coroutine begin at the next `step`."""
        self._wake(Background(coroutine))

    def run(self, coroutine: Coroutine[T | Exception]) -> Background[T]:
        """Begin a coroutine now."""
        self._step(background := Background(coroutine))
        return background

    def step(self) -> None:
        """Run each coroutine that is not asleep until it yields or ends."""
        if self.due:
            due, self.due = self.due, []
            if self.woken.done:
                self.woken = Future()
            for background in due:
                self._step(background)

    def _step(self, background: Background[Any]) -> None:
        try:
            if not background.step():
                return
        except Exception as error:  # A fault in one must not cost everyone the daemon.
            log(traceback.format_exc())
            background.set(error)
            return
        if background.awaited:
            background.awaited.then(lambda: self._wake(background))
        else:
            self.due.append(background)

    def _wake(self, background: Background[Any]) -> None:
        self.due.append(background)
        self.woken.set(None)


def gather(coroutines: Iterable[Coroutine[T]]) -> Coroutine[list[T]]:
    """Run coroutines side by side, and give their results in order, or raise the first one's error."""
    group, results = Coroutines(), []
    parts: list[Background[T]] = [group.run(_outcome_of(coroutine)) for coroutine in coroutines]
    try:
        for part in parts:
            while not part.done:
                yield group.woken if group.fresh or not group.due else None
                group.step()
            results.append((yield from part.wait()))
    finally:
        for part in parts:
            part.cancel()
    return results


class Memo(Generic[K, T]):
    """A memo runs one coroutine for each key, however many wait for it, and keeps what it gives unless it fails."""

    def __init__(self) -> None:
        self._started: dict[K, Background[T]] = {}

    def get(self, key: K, coroutine: Coroutine[T]) -> Coroutine[T]:
        """Wait for the key's result. The coroutine is run only if the key has none yet."""
        background = self._started.setdefault(key, Background(_outcome_of(coroutine)))
        while background.step():
            yield background.awaited
        try:
            return (yield from background.wait())
        except Exception:
            self._started.pop(key, None)
            raise

    def keep(self, wanted: Callable[[K], bool]) -> None:
        """Forget the results of all other keys."""
        self._started = {key: background for key, background in self._started.items() if wanted(key)}


def _outcome_of(coroutine: Coroutine[T]) -> Coroutine[T | Exception]:
    try:
        return (yield from coroutine)
    except Exception as error:
        return error


class News:
    """Wakes the coroutines that wait to hear of some subject. Its owner wakes all at each tick, for their deadlines."""

    def __init__(self) -> None:
        self.awaited: dict[Hashable, list[Future[None]]] = {}

    def of(self, *subjects: Hashable) -> Future[None]:
        future: Future[None] = Future()
        for subject in subjects:
            self.awaited.setdefault(subject, []).append(future)
        return future

    def tell(self, subjects: Iterable[Hashable]) -> None:
        for subject in list(subjects):
            for future in self.awaited.pop(subject, ()):
                future.set(None)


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
    future: Future[T] = Future()
    start(future.set)
    return (yield from future.wait())


def answer_to(link: Link, question: Message) -> Coroutine[Any]:
    """Ask the head, and return its answer or raise its refusal."""
    answer: Message = yield from called_back(lambda then: link.ask(question, then))
    if isinstance(answer, Error):
        raise RequestError(answer)
    return answer


def answer_head(link: Link, handlers: Mapping[type, Any], ask: Ask) -> Coroutine[None]:
    """Answer a question of the head's. Each handler gives its answer, or a coroutine that does."""
    try:
        question = Vocabulary(*handlers).decode_one(ask.question)
        outcome = handlers[type(question)](question)
        answer = (yield from outcome) if isinstance(outcome, Generator) else outcome
    except Exception as cause:
        answer = node_fault("answer the head", cause)
    link.send(Answer(ask.id, encode([answer])))


def run_in_thread(loop: EventLoop, work: Callable[[], T]) -> Coroutine[T]:
    """Do blocking work in a thread, and return its result or raise its exception.

    The work is on users' files, whose names and depth can upset it in many ways. Those all become an `OSError`.
    """
    future: Future[T] = Future()
    loop.in_thread(work, future.set)
    try:
        return (yield from future.wait())
    except (OSError, ClusterError):
        raise
    except Exception as error:
        raise OSError(errno.EIO, repr(error)) from error

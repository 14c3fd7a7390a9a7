"""Actors and generators are resident values, whose calls run in the order of their submission."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

from clusterctl.base.limits import CRASH_ATTEMPTS
from clusterctl.data.residents import TAKES_AT_ONCE, Producer, YieldedItems, call_method
from clusterctl.errors import HandleLost, WorkerLost
from clusterctl.executor.handles import Handle
from clusterctl.serialization import unpickling

Submit = Callable[..., Handle[Any]]


class _Calls(Protocol):
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Handle[Any]: ...

    @property
    def options(self) -> Callable[..., Any]: ...


class Method(functools.partial[Handle[Any]]):
    def __repr__(self) -> str:
        return f"<method {self.args[2]} of an actor; for an attribute, submit(getattr, actor, name)>"


class Actor:
    """An object that lives in a worker. Calling a method of it gives a handle."""

    def __init__(self, handle: Handle[Any], calls: _Calls) -> None:
        self._handle = handle
        self._calls = calls
        self._submit = calls.submit

    @property
    def id(self) -> str:
        return self._handle.id

    def keep(self, name: str | None = None) -> Self:
        """Let it outlive this client, so that another can find it by its id or that name."""
        self._handle.keep(name)
        return self

    def options(self, **choices: Any) -> "Actor":
        """Give a view of it whose calls have those options."""
        return Actor(self._handle, self._calls.options(**choices))

    def __getattr__(self, name: str) -> Callable[..., Handle[Any]]:
        if name.startswith("_"):
            raise AttributeError(f"only an actor's public methods can be called, and not {name}")
        return Method(self._submit, call_method, self._handle, name)

    def __call__(self, /, *args: object, **kwargs: object) -> Handle[Any]:
        return self._submit(call_method, self._handle, "__call__", *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """As an argument it is the object itself, and so the call runs where that lives."""
        return getattr, (self._handle, "own")

    def __repr__(self) -> str:
        return f"<Actor {self.id}>"


def items_of(start: Callable[[int], Handle[Any]], submit: Submit, is_pure: bool) -> Iterator[Any]:
    """Yield what a generator does. `start` makes a producer of it that skips so many items."""
    return _items(_batches(start(0), submit), lambda skipped: _batches(start(skipped), submit), is_pure)


def _items(batches: Iterator[list[Any]], restart: Callable[[int], Iterator[list[Any]]], is_pure: bool) -> Iterator[Any]:
    delivered, losses = 0, 0
    while True:
        try:
            for items in batches:
                if items:
                    delivered, losses = delivered + len(items), 0
                yield from (unpickling.loads(item[0]) if type(item) is tuple else item for item in items)
            return
        except (WorkerLost, HandleLost) as loss:
            losses += 1
            if not is_pure or losses == CRASH_ATTEMPTS:
                if isinstance(loss, WorkerLost):
                    raise
                raise WorkerLost(f"the generator's worker died after {delivered:,} items") from loss
            batches = restart(delivered)


def _batches(producer: Handle[Any], submit: Submit) -> Iterator[list[Any]]:
    takes: deque[Handle[YieldedItems]] = deque()
    numbers = itertools.count()
    try:
        while True:
            while len(takes) < TAKES_AT_ONCE:
                takes.append(submit(Producer.take, producer, next(numbers)))
            items, is_last = takes[0].result()
            takes.popleft()
            yield items
            if is_last:
                return
    finally:  # Its runner ends once nothing holds the producer.
        producer._job.cancel([producer, *takes], running=True, wait=False)
        takes.clear()
        del producer

"""Resident values: objects that stay alive in the runner that made them, while calls come to them.

A model on a GPU or an open connection is too costly to pickle for each call, or cannot be pickled. So a task with
`resident=True` leaves its result in its runner, the head knows only a key and a worker, and each call that takes it is
sent there, in the order of submission. It is lost with its runner, so a call on it is interrupted before it is killed.
Other features are built on this, and need no machinery of their own: an actor and a generator (this module, which
runners run), a gradient tape, and a per-worker value, which is a builder that each runner calls on first use.

The other parts:

    executor/cluster.py, residents.py, gradients.py   `per_worker`, actors, generators and `vjp` for the client
    protocol/stored.py, ids.py                        The forms `RESIDENT` and `EACH`, and their keys
    core/values.py, outcomes.py                       Where each value is, and what follows from its loss
    core/readiness.py, state.py                       Pinning calls to its worker, and keeping them in order
    core/gpus.py, placement.py                        It keeps its task's GPUs, which calls on it share
    node/slot.py, pool.py, controller.py              Finding its runner, keeping that alive, and freeing it
    runner/calls.py, main.py                          Holding and building the objects, and interrupting a call
    batch/submission.py, cli/commands/values.py       Fetching a copy for the command line
"""

import atexit
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any, NamedTuple

from clusterctl.base.limits import MIB
from clusterctl.data import values
from clusterctl.serialization import paths
from clusterctl.serialization.contents import ATOMS
from clusterctl.serialization.pickler import dumps

# A generator waits once it is this far ahead of the batches that have been taken.
_AHEAD_ITEMS, _AHEAD_BYTES = 256, MIB
# A client asks for this many batches at once, so that a take is nearly always there to occupy the worker.
TAKES_AT_ONCE = 2
_CLOSING_SECONDS = 1.0


class ResidentActor:
    """The wrapper of an actor's object, by which any client that finds the value knows it for an actor."""

    def __init__(self, make: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        self.own = make(*args, **kwargs)


def call_method(actor: ResidentActor, name: str, /, *args: object, **kwargs: object) -> Any:
    return getattr(actor.own, name)(*args, **kwargs)


class YieldedItems(NamedTuple):
    items: list[Any]  # Any but an atom is a pickle in a tuple, since the generator may go on to change it.
    is_last: bool


class Producer:
    """Runs a generator on a thread, so that what it has yielded can be taken while it works on the next item."""

    def __init__(self, skipped: int, function: Callable[..., Any], /, *args: object, **kwargs: object) -> None:
        """The first items are `skipped`, since an earlier run has delivered them."""
        self._skipped = skipped
        self._items: list[Any] = []
        self._size = 0
        self._is_over = self._is_closed = False
        self._error: BaseException | None = None
        self._taken: deque[tuple[int, YieldedItems]] = deque(maxlen=TAKES_AT_ONCE)
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._produce, args=[function, args, kwargs], daemon=True)

    def take(self, number: int) -> YieldedItems:
        """Wait for the batch of that number. A take may be run again, and then gives the same."""
        if number == 0 and self._thread.ident is None:
            atexit.register(self._close)
            self._thread.start()
        with self._changed:
            for earlier, batch in self._taken:
                if earlier == number:
                    return batch
            self._changed.wait_for(lambda: self._items or self._is_over)
            if self._error and not self._items:
                raise self._error
            batch = YieldedItems(self._items, is_last=self._is_over and not self._error)
            self._taken.append((number, batch))
            self._items, self._size = [], 0
            self._changed.notify()
            return batch

    def _produce(self, function: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        try:
            if isinstance(source := function(*args, **kwargs), AsyncIterable):
                import asyncio

                asyncio.run(self._add_all_async(source))
            else:
                self._add_all(source)
        except BaseException as error:
            self._error = error
        with self._changed:
            self._is_over = True
            self._changed.notify()

    def _add_all(self, source: Iterable[object]) -> None:
        for item in source:
            if not self._add(item):
                if hasattr(source, "close"):
                    source.close()
                return

    async def _add_all_async(self, source: AsyncIterable[object]) -> None:
        async for item in source:
            if not self._add(item):
                return

    def _add(self, item: object) -> bool:
        """Queue an item, wait while the queue is full, and say whether more are wanted."""
        if self._skipped:
            self._skipped -= 1
            return True
        if values.at_home:
            item = values.at_home(item)
        data = item if type(item) in ATOMS else paths.leaving(dumps(item))
        with self._changed:
            self._items.append(item if data is item else (data,))
            if isinstance(data, str | bytes):
                self._size += len(data)
            self._changed.notify()
            while not self._is_closed and (len(self._items) >= _AHEAD_ITEMS or self._size >= _AHEAD_BYTES):
                self._changed.wait()
            return not self._is_closed

    def _close(self) -> None:
        """Let the generator run its `finally`, if it is at a `yield` or soon comes to one."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join(_CLOSING_SECONDS)

"""Handles: futures whose values may stay on the workers.

A handle is a real `concurrent.futures.Future`, so that `wait`, `as_completed` and asyncio take it. But it is done as
soon as its task is, and a large value is fetched only by `result`. The head keeps the value for as long as the handle
lives: `__del__` only notes the release, since it may run on any thread and at any moment, and the job sends it.

A standard future makes a condition and two lists of its own, which would cost more than the rest of a `submit`. So all
handles share the condition `changed`, which guards their job's state too, and a handle's fields have class defaults.
"""

import contextlib
import functools
import itertools
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from typing import Any, Generic, Protocol, Self, TypeVar

from clusterctl.base.limits import MIB
from clusterctl.client.api import Client, ValueMissing
from clusterctl.client.connection import Connection, Reply
from clusterctl.client.failures import exception_for
from clusterctl.client.fields import HandleInfo, handle_info
from clusterctl.data import values
from clusterctl.data.valuefile import Part
from clusterctl.errors import ClusterError
from clusterctl.protocol.client import FoundParent, Live
from clusterctl.protocol.ids import STEP, handle_text, task_of, task_text
from clusterctl.protocol.stored import DONE, HEAD, RESIDENT, RUNNING, WAITING, Error, Metric, Value, progress_in
from clusterctl.serialization import unpickling

T = TypeVar("T")
UNREAD: Any = object()
# Asking where a value is takes longer than reading one of up to this size.
_MIDDLING_BYTES = MIB
# So this many such values are asked for together.
_READ_AHEAD = 32
_lock = threading.RLock()
# A forked child must not inherit it from a thread that it does not have.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Changed(threading.Condition):
    """The standard condition enters and exits through Python code, where Ctrl-C can strike and leave its lock held."""

    __enter__ = _lock.__enter__
    __exit__ = _lock.__exit__


changed = _Changed(_lock)


def release_after_interrupt() -> None:
    """Let go of the lock. In Python 3.14, Ctrl-C can strike between taking it and the block that releases it."""
    with contextlib.suppress(RuntimeError):
        while True:
            _lock.release()


class HandleSession(Protocol):
    """Each handle keeps its client's session alive, and needs it for whatever takes a new call or a new client."""

    def snapshot(self, handle: "Handle[T]") -> "Handle[T]": ...

    def keep_as(self, handle: "Handle[Any]", name: str) -> None: ...

    def reduce(self, info: HandleInfo) -> tuple[Any, ...]: ...

    def tidy(self, everything: bool = False) -> None: ...

    def collect(self) -> None: ...


class HandleLeases(Protocol):
    def wait(self, is_done: Callable[[], bool], deadline: float) -> None: ...

    def expect_waiters(self) -> None: ...


class HandleJob(Protocol):
    """What a handle needs of the job that holds it."""

    cluster: str
    client: Client
    connection: Connection
    released: deque[int]
    parent: FoundParent | None

    @property
    def session(self) -> Callable[[], HandleSession | None]: ...

    @property
    def leases(self) -> HandleLeases: ...

    @property
    def later(self) -> Callable[[Callable[[], object]], object]: ...

    def hurry(self) -> None: ...

    def keep(self, key: int) -> None: ...

    def inspect(self, task: int) -> Live | None: ...

    def cancel(self, handles: Iterable["Handle[Any]"], running: bool, wait: bool = True) -> None: ...


class Handle(Future[T]):
    """A task's output, wherever it lives. Pass it to another call, and that call gets the value."""

    _condition = changed
    _state = PENDING
    _result: Any = UNREAD
    _exception: BaseException | None = None
    _callbacks: Sequence[Callable[[Any], object]] = ()
    _value: Value | None = None
    _error: Error | None = None
    _kept = False
    _lent: list[object] | None = None  # What its call borrows from this process stays alive until the call is done.
    _data: Sequence[str] = ()  # A per-worker value is built from these data sets, in whichever call first takes it.
    _watchers: list[Any] | None = None
    _located: Reply | None = None  # The head has been asked where its value is.

    def __init__(self, job: HandleJob, key: int) -> None:
        self._job = job
        self._key = key
        self._session = job.session()  # The session ends once nothing refers to it.

    @property
    def id(self) -> str:
        """An id such as `7.3:0`, which the command line and `Cluster.handle` take."""
        return handle_text(self._key)

    def info(self) -> HandleInfo:
        """Give what is known about the value, without moving it."""
        live = self._job.inspect(task_of(self._key))
        value, error = self._value, self._error
        nodes = list(live.places[self._key % STEP]) if live and live.places else []
        outlives = self._job.connection.lost and (self._kept or self._result is not UNREAD)
        if value is None:
            state = "failed" if error else "pending"
        elif live and live.state in (WAITING, RUNNING):  # It was lost, and is being computed again.
            state = "pending"
        elif value.key and not nodes and (not live or live.state == DONE) and not outlives:
            state = "lost"
        else:
            state = "failed" if error else "ready"
        info = handle_info(self._key, state, value, nodes if value and value.key else [HEAD], error)
        metrics = self._metrics(live)
        info = info._replace(progress=progress_in(metrics), metrics=dict(metrics))
        if value is None:
            return info
        return info._replace(preview=value.preview or ("" if value.key else values.preview(self.result())))

    def keep(self, name: str | None = None) -> Self:
        """Let the value outlive this handle and this client, until `clusterctl rm`. A `name` serves as its id."""
        if name is not None and self._session:
            self._session.keep_as(self, name)
        else:
            self._job.keep(self._key)
            self._kept = True
        return self

    def _metrics(self, live: Live | None) -> Sequence[Metric]:
        if live and live.state in (WAITING, RUNNING):
            return live.activity.metrics if live.activity else ()
        with contextlib.suppress(ClusterError):
            return self._job.client.task(task_of(self._key)).metrics if live else ()
        return ()

    def _repr_html_(self) -> str:
        from clusterctl.executor.display import handle_html

        return handle_html(repr(self).strip("<>"), self.info())

    # A handle is a future.

    def result(self, timeout: float | None = None) -> T:
        try:
            deadline = None if timeout is None else time.monotonic() + timeout
            if (exception := self.exception(timeout)) is not None:
                raise exception
            if self._result is UNREAD:
                return self._fetch(None if deadline is None else deadline - time.monotonic())
            return self._result  # type: ignore[no-any-return]
        finally:
            del self  # The exception's traceback would otherwise keep the value alive.
            exception = None

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state is PENDING:
            deadline = math.inf if timeout is None else time.monotonic() + timeout
            self._job.leases.wait(self._is_settled, deadline)
            if self._state is PENDING:
                with changed:
                    if not changed.wait_for(self._is_settled, timeout and deadline - time.monotonic()):
                        raise TimeoutError(f"{self.id} is not done yet")
        if self._session:
            self._session.collect()
        if self._state is CANCELLED_AND_NOTIFIED:
            raise CancelledError(self._error.message if self._error else "")
        if self._exception is None and self._result is UNREAD:
            if self._error:
                self._exception = exception_for(self._error, task_of(self._key))
                if self._job.parent and self._error.node:  # The parent's own error will name only the parent.
                    self._exception.add_note(f"This is from its child {task_text(self._key)} on {self._error.node}.")
            elif (value := self._value) and not value.key:
                self._read(value, [value.data])
        return self._exception

    def cancel(self) -> bool:
        """Give true only if the call will never start. `Cluster.cancel` also stops one that is running."""
        if self._state is PENDING:
            self._job.cancel([self], running=False)
        return self.cancelled()

    def running(self) -> bool:
        live = self._job.inspect(task_of(self._key)) if self._state is PENDING else None
        return self._state is PENDING and live is not None and live.state != WAITING

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        with changed:
            if self._state is PENDING:
                self._job.leases.expect_waiters()
                self._callbacks = (*self._callbacks, fn)
                return
        self._call(fn)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def set_result(self, result: T) -> None:
        raise InvalidStateError("only the cluster settles a handle")

    def set_exception(self, exception: BaseException | None) -> None:
        raise InvalidStateError("only the cluster settles a handle")

    def __repr__(self) -> str:
        value = self._value
        if self.cancelled():
            return f"<Handle {self.id} cancelled>"
        if value is None:
            return f"<Handle {self.id} {'failed' if self._error else 'pending'}>"
        return f"<Handle {self.id} {value.dtype or value.type}{'' if value.shape is None else list(value.shape)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        assert self._session is not None
        return self._session.reduce(self.info())

    def __del__(self) -> None:
        if self._state is PENDING:  # Its job never took it, because of Ctrl-C, and the next call gets its id.
            return
        self._job.released.append(self._key)
        if self._value and self._value.key:
            self._job.hurry()

    # Only its job uses the rest.

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        """`wait` and `as_completed` sign up here. Most handles never need the list."""
        self._job.leases.expect_waiters()
        if self._watchers is None:
            self._watchers = []
        return self._watchers

    def _is_settled(self) -> bool:
        return self._state is not PENDING

    def _settle(self, value: Value | None, error: Error | None) -> None:
        """Give the handle its outcome. The caller holds `changed`."""
        self._value, self._error = value, error
        if self._lent:
            self._job.later(self._lent.clear)  # Letting go of a proxy talks to its manager.
        cancelled = error is not None and error.kind == "cancelled" and error.type != "PeerFailed"
        self._state = CANCELLED_AND_NOTIFIED if cancelled else FINISHED
        for waiter in self._watchers or ():
            if cancelled:
                waiter.add_cancelled(self)
            elif error or self._exception is not None:
                waiter.add_exception(self)
            else:
                waiter.add_result(self)
        if self._callbacks:
            for callback in self._callbacks:
                self._job.later(functools.partial(self._call, callback))
            self._callbacks = ()

    def _call(self, callback: Callable[[Any], object]) -> None:
        try:
            callback(self)
        except Exception:
            logging.getLogger("concurrent.futures").exception("exception calling callback for %r", self)

    def _fetch(self, timeout: float | None) -> T:
        assert self._value is not None
        if self._value.form == RESIDENT:  # It lives on and may change, so each look at it is a new one.
            assert self._session is not None
            return self._session.snapshot(self).result(timeout)
        self._download(timeout)
        return self.result()

    def _download(self, timeout: float | None) -> None:
        if self._result is not UNREAD or self._exception is not None:
            return
        located, self._located = self._located, None
        try:
            fetched = self._job.client.fetch(self._key, timeout, located)
        except ValueMissing as missing:
            if self._result is UNREAD:  # Else another thread has fetched it, and then shut the cluster down.
                raise exception_for(missing.error, task_of(self._key))  # noqa: B904 (it has its own cause)
        except TimeoutError:
            raise
        except OSError as error:
            self._note_unreadable(error)
        else:
            self._read(*fetched)

    def _read(self, value: Value, parts: Sequence[Part]) -> None:
        try:
            result = values.from_parts(value, parts, unpickling.loads)
        except Exception as error:
            self._note_unreadable(error)
            return
        if self._result is UNREAD:  # Threads that read it at once all get the same object.
            self._result = result

    def _note_unreadable(self, error: Exception) -> None:
        error.add_note(f"The result of {self.id} could not be read here.")
        self._exception = error

    def _secure(self) -> None:
        """Fetch the value now, so that `result` will not need the cluster."""
        try:
            self._download(None)
        except Exception as error:  # It may be of any kind, since a lost value is computed again and that can fail.
            self._exception = error


def read_ahead(items: deque[Any]) -> None:
    """Ask for the next few middling values among items that are to be read in order, and wait only for the first."""
    if not _is_middling(items[0]):
        return
    first, *others = handles = dict.fromkeys(filter(_is_middling, itertools.islice(items, _READ_AHEAD)))
    for handle in handles:
        handle._located = handle._job.client.locate(handle._key)
    with contextlib.suppress(Exception):  # Its own `result` will try again, and raise that.
        first._download(None)
    if first._job.connection.address.is_remote:  # That head has made copies of the others.
        return
    for handle in others:  # They now count as read, so they would not be computed again if their node died.
        if (located := handle._located) and located.is_ready():
            with contextlib.suppress(Exception):
                handle._download(None)


def _is_middling(item: object) -> bool:
    value = item._value if isinstance(item, Handle) and item._result is UNREAD and not item._located else None
    return bool(value and value.key and value.stored and value.size <= _MIDDLING_BYTES)


def in_order(items: Iterable[T]) -> Iterator[T]:
    """Give items that are all about to be read, and read ahead."""
    rest = deque(items)
    while rest:
        read_ahead(rest)
        yield rest.popleft()


class PerWorker(Generic[T]):
    """A value for each worker. A call gets the running worker's own, and `pw[i]` is worker i's."""

    def __init__(
        self, group: Handle[Any], members: Mapping[int, Handle[T]], add: Callable[[int], Handle[T]] | None = None
    ) -> None:
        self._group = group
        self._members = dict(members)
        self._add = add  # An elastic one has a part for any worker.

    @property
    def id(self) -> str:
        return self._group.id

    def __getitem__(self, worker: int) -> Handle[T]:
        if worker not in self._members:
            if self._add is None or not isinstance(worker, int):
                raise IndexError(f"there is no part for worker {worker}; the workers are {list(self._members)}")
            self._members[worker] = self._add(worker)
        return self._members[worker]

    def __iter__(self) -> Iterator[Handle[T]]:
        """Give the handles in rank order."""
        return iter(self._members.values())

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return f"<PerWorker {self.id} on workers {list(self._members)}>"

    def _results(self) -> list[T]:
        """Give the values. If several failed, raise the first real cause, with notes on the rest."""
        for member in self:
            with contextlib.suppress(CancelledError):
                member.exception()
        failed = [(rank, member) for rank, member in enumerate(self) if member._error]
        causes = [(rank, member) for rank, member in failed if member._error and not member._error.derived]
        if not failed:
            return [member.result() for member in in_order(self)]
        rank, first = (causes or failed)[0]
        assert first._error is not None
        exception = exception_for(first._error, task_of(first._key))
        exception.add_note(f"This is rank {rank}, task {task_text(first._key)}.")
        for rank, other in causes[1:]:
            assert other._error is not None
            exception.add_note(f"Rank {rank} also failed: {other._error.type}: {other._error.message}")
        if derived := len(failed) - max(len(causes), 1):
            exception.add_note(f"{derived} more {'ranks' if derived > 1 else 'rank'} failed as a result.")
        raise exception

"""`Cluster`, and the three ways to get one: `local()`, `connect()` and `ClusterExecutor`."""

import copy
import dataclasses
import functools
import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import (
    AsyncIterable,
    Callable,
    Coroutine,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from concurrent.futures import Executor
from typing import Any, Self, TypeVar, Unpack, overload

from clusterctl.admin import lifecycle
from clusterctl.client import options
from clusterctl.client.address import HeadAddress
from clusterctl.client.failures import exception_for
from clusterctl.client.options import Choices, ChoicesButOutputs, Surroundings
from clusterctl.client.task_address import TaskAddress
from clusterctl.data.residents import Producer, ResidentActor
from clusterctl.errors import InvalidRequest
from clusterctl.executor import gradients, mapping, residents
from clusterctl.executor.handles import Handle, PerWorker, changed, in_order, read_ahead
from clusterctl.executor.job import Round
from clusterctl.executor.pickling import initializer_for
from clusterctl.executor.residents import Actor
from clusterctl.executor.session import Session, TaskSessions
from clusterctl.integrations import dask
from clusterctl.protocol.client import GetStatus, Status
from clusterctl.protocol.ids import task_of
from clusterctl.protocol.stored import Options
from clusterctl.serialization import startup

T = TypeVar("T")


class Cluster(Executor):
    """An executor that runs calls on a cluster's workers. Get one from `local()` or `connect()`."""

    def __init__(
        self,
        source: Session | TaskSessions,
        options: Options = Options(),  # noqa: B008
        around: Surroundings | None = None,
    ) -> None:
        self._source = source
        self._options = options
        self._around = around
        self._scheduled = options  # The same, with the round that `schedule` used last.
        dask.shuffle_through_tasks()

    @property
    def _session(self) -> Session:
        source = self._source
        return source if isinstance(source, Session) else source()

    @property
    def name(self) -> str:
        """What `--cluster` takes to show this cluster from a shell."""
        return self._session.job.connection.address.name

    @property
    def _max_workers(self) -> int:
        """Dask reads this before it plans a graph, to know how many tasks to keep submitted."""
        dask.shuffle_through_tasks()
        return len(self._session.workers())

    # With `outputs`, a call gives a tuple of handles whose types no annotation can derive.
    @overload
    def options(self, *, outputs: int, **choices: Unpack[ChoicesButOutputs]) -> Any: ...
    @overload
    def options(self, *, outputs: None = None, **choices: Unpack[ChoicesButOutputs]) -> "Cluster": ...
    def options(self, **choices: Unpack[Choices]) -> Any:
        """Give a view of this cluster whose calls have those options."""
        chosen, around = options.changed(self._options, self._around or Surroundings(), choices)
        return Cluster(self._source, chosen, around if any(around) else None)

    # Calls.

    @overload
    def submit(self, fn: Callable[..., Coroutine[Any, Any, T]], /, *args: Any, **kwargs: Any) -> Handle[T]: ...
    @overload
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Handle[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn` on a worker. Handles among the arguments become their values. With `outputs=N`, gives N handles."""
        handles = self._open().call_maker.call(fn, args, kwargs, self._options, around=self._around)
        return handles[0] if self._options.outputs is None else tuple(handles)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Map as the standard library does. Without a `chunksize`, chunks follow the calls' pace."""
        options.whole("chunksize", chunksize, 1, 1 << 62)
        ahead = None if buffersize is None else options.whole("buffersize", buffersize, 1, 1 << 62)
        session = self._open()
        may_chunk = timeout is None and ahead is None and not self._around
        if may_chunk and (columns := mapping.columns_for(iterables, self._options, chunksize)):
            return session.chunks.map(fn, columns, self._options, chunksize, session.size())
        calls = (self.submit(fn, *args) for args in zip(*iterables, strict=False))
        handles = deque(itertools.islice(calls, 1))  # The timeout leaves out the packing of the environment for this.
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            handles.extend(itertools.islice(calls, None if ahead is None else ahead - 1))
        except KeyboardInterrupt:
            session.job.cancel(_firsts(handles), running=True, wait=False)
            raise
        return self._results(handles, calls, deadline)

    def iterate(self, fn: Callable[..., Iterable[T] | AsyncIterable[T]], /, *args: Any, **kwargs: Any) -> Iterator[T]:
        """Run a generator on a worker, and yield as it does. Leaving the loop stops it."""
        if any(isinstance(each, Actor | residents.Method) for each in (fn, *args, *kwargs.values())):
            raise InvalidRequest(
                "a generator has a process of its own, so it cannot use an actor\nReturn a list instead."
            )
        making, taking = self._for_resident(fresh=True)
        start = functools.partial(making.submit, Producer)
        return residents.items_of(lambda skip: start(skip, fn, *args, **kwargs), taking.submit, self._options.pure)

    def actor(self, cls: Callable[..., object], /, *args: Any, **kwargs: Any) -> Actor:
        """Make an object that lives in a worker. Its methods run there, in the order in which they are called."""
        making, calling = self._for_resident(fresh=self._options.fresh)
        return Actor(making.submit(ResidentActor, cls, *args, **kwargs), calling)

    def _for_resident(self, fresh: bool) -> "tuple[Cluster, Cluster]":
        """Give the view that makes a resident value, and the one for calls on it, which must never be shared."""
        making = self._options._replace(resident=True, pure=False, outputs=None, returns=(), fresh=fresh)
        calling = making._replace(resident=False, fresh=False, on=None, retries=0)
        return Cluster(self._source, making, self._around), Cluster(self._source, calling, self._around)

    def gather(self, structure: Any) -> Any:
        """Give the same lists, tuples, dicts and dataclasses, with values in place of handles."""
        return _gathered(structure)

    def cancel(self, handle: Handle[Any] | PerWorker[Any] | Iterable[Handle[Any]]) -> None:
        """Stop a task, even while it runs. Returns once its processes are gone."""
        handles = list(handle) if isinstance(handle, Iterable) else [handle]
        if not all(isinstance(each, Handle) for each in handles):
            raise TypeError("cancel takes handles; `handle` picks one up by its id")
        for job in {each._job for each in handles}:
            job.cancel([each for each in handles if each._job is job], running=True)

    def stop(self, handle: Handle[Any]) -> None:
        """End a running call early as a success. Its value is a dict of the metrics that it last reported."""
        handle._job.client.stop(task_of(handle._key))

    def get(self, graph: Any, keys: Any, **_: object) -> Any:
        """Compute a Dask graph, whose intermediate results stay on the workers. Pass this as `scheduler=`."""
        calls = Cluster(self._source, self._options._replace(pure=not self._options.at_most_once), self._around)
        return dask.compute(graph, keys, calls.submit, self.cancel)

    # Failing fast.

    def schedule(
        self, fn: Callable[..., T], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Handle[T]:
        """Submit a call whose error cancels this client's other scheduled calls."""
        session = self._open()
        if session.round.error:
            self.join()
        round = session.round
        if self._scheduled.round != round.number:
            self._scheduled = self._options._replace(round=round.number)
        handles = session.call_maker.call(
            fn, tuple(args), dict(kwargs or {}), self._scheduled, round, around=self._around
        )
        return handles[0] if self._options.outputs is None else tuple(handles)  # type: ignore[return-value]

    def join(self, timeout: float | None = None) -> None:
        """Wait for the scheduled calls. Their first error is raised once, and the next round starts clean."""
        session = self._session
        with changed:
            round = session.round
            if not changed.wait_for(lambda: not round.pending, timeout):
                raise TimeoutError(f"{round.pending} scheduled calls are not done yet")
            if round.error is None or round is not session.round:
                return
            session.round = Round(round.number + 1)
        exception = exception_for(round.error, round.error.task)
        for note in round.notes:
            exception.add_note(note)
        raise exception

    def done(self) -> bool:
        """Say whether all the scheduled calls are done. Raise their first error, as `join` does."""
        if self._session.round.error:
            self.join()
        with changed:
            if self._session.round.pending:
                return False
        self.join()
        return True

    # Values.

    def put(self, value: T) -> Handle[T]:
        """Store a value for calls to take."""
        return self._open().call_maker.arguments.put(value)

    def handle(self, id: str | int) -> Any:
        """Pick up a handle, or an actor, by its id or name, such as one that another client kept."""
        handle = self._open().handle(str(id))
        if handle._job.client.task(task_of(handle._key)).name == ResidentActor.__qualname__:
            return Actor(handle, self._for_resident(fresh=False)[1])
        return handle

    def per_worker(self, builder: Callable[..., T], *args: Any, elastic: bool = False) -> PerWorker[T]:
        """Build one live object in each worker, and build it afresh after a restart."""
        session = self._open()
        chosen = self._single("per_worker")
        return session.call_maker.each(builder, args, chosen, session.workers(), elastic=elastic, around=self._around)

    def pack(self, handles: Iterable[Handle[T]]) -> PerWorker[T]:
        """Join handles of one dtype and shape, one for each worker in index order. Waits for them."""
        session, members = self._open(), list(handles)
        if not all(isinstance(member, Handle) for member in members):
            raise TypeError("pack takes handles; `put` makes one of a value")
        if len(members) != len(workers := sorted(session.workers())):
            raise ValueError(f"pack takes one handle for each of the {len(workers)} workers, not {len(members)}")
        for member in members:
            if (exception := member.exception()) is not None:
                raise exception
        if len(kinds := {(value.dtype, value.shape) for member in members if (value := member._value)}) > 1:
            found = ", ".join(sorted(f"{dtype or 'no array'}{list(shape or ())}" for dtype, shape in kinds))
            raise ValueError(f"pack takes handles of one dtype and shape, not {found}")
        return session.call_maker.pack(dict(zip(workers, members, strict=True)))

    def run_on_all(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> PerWorker[T]:
        """Start a gang: one call on each worker, all together, which can use the collectives."""
        session = self._open()
        return session.call_maker.gang(fn, args, kwargs, self._single("run_on_all"), session.workers(), self._around)

    def vjp(self, fn: Callable[..., T], *args: Any) -> tuple[Handle[T], Callable[..., Handle[tuple[Any, ...]]]]:
        """Give the value of `fn(*args)`, and its pullback. The tape stays on the worker while that is held."""
        call_maker = self._open().call_maker
        taped = self._options._replace(resident=True, outputs=None)
        tape = call_maker.call(gradients.record, (fn, *args), {}, taped, around=self._around)[0]

        def pullback(cotangent: Any = 1.0) -> Handle[tuple[Any, ...]]:
            return self._open().call_maker.call(gradients.pull_back, (tape, cotangent), {}, Options())[0]

        return call_maker.call(gradients.value, (tape,), {}, Options())[0], pullback

    # Ending.

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End as a standard executor does. Values that are still referenced are fetched, and so outlive it."""
        session = self._session
        session.closing = True
        if cancel_futures:
            session.chunks.abandon()
            session.job.cancel(session.own_calls(), running=False)
        if wait:
            session.finish()
        else:
            threading.Thread(target=session.finish, name="clusterctl shutdown").start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._session.end(patient=False)
        else:
            self.shutdown()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        import asyncio

        await asyncio.to_thread(self.__exit__, KeyboardInterrupt if kind is asyncio.CancelledError else kind)

    def _repr_html_(self) -> str:
        from clusterctl.executor.display import cluster_html

        return cluster_html(repr(self).strip("<>"), self._session.job.connection.ask(GetStatus(), Status))

    def __repr__(self) -> str:
        return f"<Cluster {self.name}, job {self._session.job.id}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Cluster cannot be pickled; in a task, clusterctl.connect() gives its own cluster")

    def _open(self) -> Session:
        if (session := self._session).closing:
            raise RuntimeError("cannot schedule new futures after shutdown")
        return session

    def _single(self, what: str) -> Options:
        """Give the options for one call on each worker."""
        options.check_for_gang(self._options, what)
        return self._options

    def _results(self, handles: deque[Any], rest: Iterator[Any], deadline: float | None) -> Iterator[Any]:
        job, is_interrupted = self._session.job, False
        try:
            while handles:
                if deadline is None:
                    read_ahead(handles)
                timeout = None if deadline is None else deadline - time.monotonic()
                if self._options.outputs is None:
                    ready = [handles[0].result(timeout)]  # In a list, so that no name here keeps it alive.
                else:
                    ready = [tuple(output.result(timeout) for output in handles[0])]
                handles.popleft()
                handles.extend(itertools.islice(rest, 1))
                yield ready.pop()
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            job.cancel(_firsts(handles), running=is_interrupted, wait=False)


class ClusterExecutor(Cluster):
    """A drop-in for `ProcessPoolExecutor`, on a local cluster of its own."""

    def __init__(
        self,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[Any] = (),
        *,
        mp_context: object = None,
        max_tasks_per_child: int | None = None,
    ) -> None:
        """`mp_context` has no effect. With any `max_tasks_per_child`, each call gets a new process."""
        if max_tasks_per_child is not None:
            options.whole("max_tasks_per_child", max_tasks_per_child, 1, 1 << 62)
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        session = _private(max_workers, 1, eager=True, steps=_steps_of(initializer, initargs))
        super().__init__(session, Options(fresh=max_tasks_per_child is not None))


def local(workers: int | None = None, nodes: int = 1) -> Cluster:
    """Start a cluster on this machine that ends with its caller. `workers` is per node, by default the CPUs."""
    return Cluster(_private(workers, nodes))


def connect(
    name: str | None = None,
    echo: bool | None = None,
    initializer: Callable[..., object] | None = None,
    initargs: Sequence[Any] = (),
) -> Cluster:
    """Use a cluster that `clusterctl up` started, and leave it running. `name` may be `HOST:NAME`.

    In a task, this gives the task's own cluster. With `echo`, which is the default in a notebook, what tasks print is
    shown here. Each process calls `initializer(*initargs)` before the first of this client's calls.
    """
    steps = _steps_of(initializer, initargs)
    if address := TaskAddress.find(name):
        if steps:
            raise InvalidRequest("a task's own calls have its initializer, and cannot be given another")
        return Cluster(TaskSessions(address, bool(echo)))
    echo = "ipykernel" in sys.modules if echo is None else echo
    lent: list[object] = []
    preparation = initializer_for([*startup.like_this_process(is_near=False), *steps], lent)
    session = Session(HeadAddress.named(name), private=False, initializer=preparation, echo=echo)
    session.call_maker.lent += lent
    return Cluster(session)


def _steps_of(initializer: Callable[..., object] | None, initargs: Sequence[Any]) -> list[startup.Step]:
    if initializer is not None and not callable(initializer):
        raise TypeError("initializer must be a callable")
    return [(initializer, tuple(initargs))] if initializer else []


def _private(workers: int | None, nodes: int, eager: bool = False, steps: Sequence[startup.Step] = ()) -> Session:
    """Start a cluster whose runners are like this process, and have then taken those further steps."""
    size = None if workers is None else options.whole("workers", workers, 1)
    members = lifecycle.local_members(options.whole("nodes", nodes, 1), size)
    request = lifecycle.ClusterRequest(members, private=True, trial=False)
    lent: list[object] = []
    initializer = initializer_for([*startup.like_this_process(is_near=True), *steps], lent)
    lifecycle.bring_up(folder := lifecycle.private_cluster("local"), request)
    session = Session(HeadAddress(folder), private=True, eager=eager, initializer=initializer)
    session.call_maker.lent += lent
    return session


def _firsts(calls: Iterable[Any]) -> list[Handle[Any]]:
    return [call[0] if isinstance(call, tuple) else call for call in calls]


def _gathered(item: Any) -> Any:
    if isinstance(item, Handle):
        return item.result()
    if isinstance(item, PerWorker):
        return item._results()
    if isinstance(item, dict):
        filled = copy.copy(item)
        filled.update(zip(item, map(_gathered, in_order(item.values())), strict=True))
        return filled
    if isinstance(item, list | tuple | set | frozenset | deque):
        return getattr(type(item), "_make", type(item))([_gathered(each) for each in in_order(item)])
    if isinstance(item, Iterator | KeysView | ValuesView | ItemsView):
        return [_gathered(each) for each in in_order(item)]
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        twin = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(twin, field.name, _gathered(getattr(item, field.name)))
        return twin
    return item

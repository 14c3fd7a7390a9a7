"""Calls can take the shared objects of `multiprocessing`: locks, values, queues, pipes and managers' proxies.

A standard worker inherits them when it is forked. A runner was not forked by its caller, so it borrows them over a
socket: a descriptor is passed, and a semaphore stays with the lender, who acquires and releases it on request.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from multiprocessing import connection, context, reduction
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

_SEMAPHORE_METHODS = ("acquire", "release", "_count", "_is_mine", "_get_value", "_is_zero")
_DESCRIPTOR = "descriptor"

_lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # These are filed by id.
_borrowed: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()  # Each has its reduction.
_connections: dict[tuple[int, int, str], Connection] = {}  # These are filed by process, thread and lender.


class Loan(NamedTuple):
    """A loan names an object in the process that lends it."""

    address: str
    authkey: bytes
    id: int

    def ask(self, request: str, *arguments: object) -> Any:
        # Each thread has its own connection, and so its own thread in the lender to block or to own a recursive lock.
        key = os.getpid(), threading.get_ident(), self.address
        link = _connections.pop(key, None) or self._connect()
        link.send((self.id, request, arguments))
        answer = link.recv()
        if request == _DESCRIPTOR and not isinstance(answer, Exception):
            answer = reduction.recv_handle(link)
        _connections[key] = link  # One that was interrupted is dropped instead, since its answer is still to come.
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _connect(self) -> Connection:
        try:
            return connection.Client(self.address, authkey=self.authkey)
        except OSError:
            raise RuntimeError(
                "a multiprocessing lock, queue, pipe or shared value works only on the machine of the process "
                "that made it, and only while that process runs"
            ) from None


def reduce(value: Any, inherited: bool) -> tuple[Any, ...] | None:
    """Reduce one of those objects, or return None for any other. Most can be passed only if they are `inherited`."""
    kind = type(value)
    if isinstance(value, Connection):
        return _borrowed.get(value) or (borrow_connection, (_lend(value), value.readable, value.writable))
    if isinstance(value, _loaded("managers", "BaseProxy")):
        return borrow_proxy, (bytes(multiprocessing.current_process().authkey), *_as_for_child(value.__reduce__))
    if kind.__name__ == "AuthenticationString" and kind.__module__ == "multiprocessing.process":
        return bytes, (bytes(value),)
    if not inherited:
        return None
    if isinstance(value, _loaded("synchronize", "SemLock")):
        return _borrowed.get(value) or (borrow_lock, (_lend(value), kind, value._semlock.kind, value._semlock.maxvalue))
    if isinstance(value, _loaded("heap", "Arena")):
        return _borrowed.get(value) or (borrow_memory, (_lend(value), value.size))
    special = reduction.ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]
    if special and special.__module__ == "multiprocessing.sharedctypes":
        return _as_for_child(lambda: special(value))
    if kind.__module__ in ("multiprocessing.queues", "multiprocessing.synchronize", "multiprocessing.sharedctypes"):
        return _as_for_child(lambda: value.__reduce_ex__(5))
    return None


def _loaded(module: str, name: str) -> Any:
    """Return a class for `isinstance`. Nothing is an instance of one whose module has not been imported."""
    return getattr(sys.modules.get(f"multiprocessing.{module}"), name, ())


def _as_for_child(reducer: Callable[[], Any]) -> tuple[Any, ...]:
    """Reduce an object that refuses to be pickled unless a child is being started."""
    outer = context.get_spawning_popen()
    context.set_spawning_popen(outer or reducer)  # type: ignore[arg-type]
    try:
        return tuple(reducer())
    finally:
        context.set_spawning_popen(outer)


# The lender's side.


def _lend(value: object) -> Loan:
    _lent[id(value)] = value
    return Loan(*_listen(os.getpid()), id(value))


@functools.cache
def _listen(pid: int) -> tuple[str, bytes]:
    """Start this process's server, which lasts as long as it does. A forked child starts its own."""
    authkey = os.urandom(32)
    listener = connection.Listener(family="AF_UNIX", backlog=128, authkey=authkey)

    def accept() -> None:
        while True:
            with contextlib.suppress(EOFError, ConnectionError, multiprocessing.AuthenticationError):
                threading.Thread(target=_serve, args=[listener.accept()], daemon=True).start()

    threading.Thread(target=accept, name="clusterctl lender", daemon=True).start()
    return str(listener.address), authkey


def _serve(link: Connection) -> None:
    """Carry out one borrower's requests, and release the locks that it holds when it goes."""
    held: Counter[Any] = Counter()
    with contextlib.suppress(EOFError, OSError), link:
        while True:
            id, request, arguments = link.recv()
            try:
                answer = _carry_out(_lent[id], request, arguments, held)
            except Exception as error:
                answer = error
            link.send(answer)
            if request == _DESCRIPTOR and not isinstance(answer, Exception):
                reduction.send_handle(link, answer, 0)
    # A call whose runner died is run again, and would wait for ever for the lock that it held.
    for lock in held.elements():
        with contextlib.suppress(ValueError, AssertionError):
            lock.release()


def _carry_out(target: Any, request: str, arguments: tuple[object, ...], held: Counter[Any]) -> Any:
    if request == _DESCRIPTOR:
        return target.fileno() if isinstance(target, Connection) else target.fd
    answer = getattr(target._semlock, request)(*arguments)
    if target._semlock.maxvalue == 1:
        if request == "acquire" and answer:
            held[target] += 1
        elif request == "release":
            held[target] -= 1
    return answer


# The borrower's side.


class _RemoteSemaphore:
    """A stand-in for the semaphore inside a lock of `multiprocessing`."""

    def __init__(self, loan: Loan, kind: int, maxvalue: int) -> None:
        self.kind = kind
        self.maxvalue = maxvalue
        self._loan = loan

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _SEMAPHORE_METHODS:
            raise AttributeError(name)
        return functools.partial(self._loan.ask, name)

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        return bool(self._loan.ask("acquire", block, timeout))

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self._loan.ask("release")


def borrow_lock(loan: Loan, lock_class: Any, kind: int, maxvalue: int) -> object:
    lock = lock_class.__new__(lock_class)
    lock._semlock = _RemoteSemaphore(loan, kind, maxvalue)
    lock._make_methods()
    _borrowed[lock] = borrow_lock, (loan, lock_class, kind, maxvalue)
    return lock


def borrow_connection(loan: Loan, readable: bool, writable: bool) -> Connection:
    link = Connection(loan.ask(_DESCRIPTOR), readable, writable)
    _borrowed[link] = borrow_connection, (loan, readable, writable)
    return link


def borrow_memory(loan: Loan, size: int) -> object:
    from multiprocessing.heap import Arena

    arena = Arena(size, loan.ask(_DESCRIPTOR))
    weakref.finalize(arena, os.close, arena.fd)
    _borrowed[arena] = borrow_memory, (loan, size)
    return arena


def borrow_proxy(authkey: bytes, rebuild: Callable[..., object], arguments: tuple[object, ...]) -> object:
    # The proxies that a manager hands out later, such as that of a list inside a dict, log in with the process's key.
    multiprocessing.current_process().authkey = authkey
    try:
        return rebuild(*arguments)
    except (FileNotFoundError, ConnectionRefusedError) as error:
        error.add_note("A manager's proxy works only while its manager runs, and on a machine that can reach it.")
        raise


def lend_resource_tracker() -> Connection | None:
    """Return the pipe to this process's resource tracker, if the program uses shared memory by name."""
    if "multiprocessing.shared_memory" not in sys.modules:
        return None
    from multiprocessing import resource_tracker

    return Connection(os.dup(resource_tracker.getfd() or 0), readable=False)


def use_resource_tracker(pipe: Connection) -> None:
    """Use the caller's tracker, since one of the runner's own would remove the shared memory at the runner's exit."""
    from multiprocessing import resource_tracker

    resource_tracker._resource_tracker._fd = os.dup(pipe.fileno())  # type: ignore[attr-defined]

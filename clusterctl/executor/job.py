"""A Python client's job, which gives a handle for each call and settles it when the outcome comes.

Callers' threads only queue calls and releases, and the connection's thread sends them in batches. Two rules hold:

- A task's id is its place in the queue, so a handle has its id at once, with no answer from the head. The head must
  therefore hear of every call, in order, even of those that went by a lease (`ledger.py`).
- A release never overtakes a call that takes the value.

Ctrl-C may strike a caller anywhere, so `submit` changes its state in one stretch that has no call or loop. Whatever may
block, such as a user's callback or a download, runs on a `SerialExecutor` and never on the connection's thread.
"""

import codecs
import contextlib
import functools
import logging
import os
import queue
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from clusterctl.base.limits import EXIT_SECONDS, INLINE_BYTES, KILL_GRACE_SECONDS, MIB, QUEUE_BYTES
from clusterctl.client.address import HeadAddress
from clusterctl.client.api import Client
from clusterctl.client.blobs import Blob, small_content
from clusterctl.client.connection import expected
from clusterctl.client.job_writer import JobWriter, QueuedQuestion, opening
from clusterctl.data import valuefile, values
from clusterctl.errors import ClusterError, ClusterUnavailable
from clusterctl.executor.handles import UNREAD, Handle, HandleSession, changed, release_after_interrupt
from clusterctl.executor.leases import ClientLeases
from clusterctl.executor.ledger import LeasedCall, LeasedFunction
from clusterctl.protocol.client import (
    Bytes,
    Cancel,
    ClientHello,
    FoundParent,
    GetClusterId,
    Held,
    Hold,
    Inspect,
    Inspection,
    JobStatus,
    Live,
    Release,
    Settled,
    Upload,
    Watch,
)
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import STEP, task_id, task_of, task_text
from clusterctl.protocol.leases import Claimed, Lease, Recall, Relinquished
from clusterctl.protocol.node import Printed
from clusterctl.protocol.stored import KEPT, Call, Error, Value
from clusterctl.transport.link import Uplink

# The head needs this much for a task, besides its payload.
_TASK_BYTES = 600
# Both ends hold blobs in memory that are on their way, so a client waits once it has sent this much.
_UNCONFIRMED_BYTES = 2 * MIB
# A client with unfinished calls makes sure this often that the cluster has a node.
_CHECK_SECONDS = 2.0
# A head that takes longer closes the job when this process has gone.
_CLOSE_SECONDS = EXIT_SECONDS + 10.0


class Round:
    """The calls that were scheduled since the last error was raised."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.pending = 0
        self.error: Error | None = None
        self.notes: dict[str, None] = {}  # These say what else the cancelling of its calls has done.


# An entry has the handles that wait for a task, what it weighs in the queue, and its round.
_Entry = tuple[list[Handle[Any]], int, Round | None]


class SerialExecutor:
    """A thread for work that may block, which the thread that talks to the head must never do."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.later = self._queue.put  # This is safe from any thread, and from a finalizer.
        self._thread = threading.Thread(target=self._run, name=f"clusterctl {name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread after the work that it has been given."""
        self._queue.put(None)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        while work := self._queue.get():
            try:
                work()
            except BaseException:  # A callback that calls `sys.exit` must not end the later ones.
                logging.getLogger("concurrent.futures").exception("exception on thread %s", self._thread.name)
            del work


class OutputEcho:
    """Shows what tasks print, as if they were the caller's own processes."""

    def __init__(self) -> None:
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in (1, 2)}

    def show(self, printed: Printed) -> None:
        file = sys.stdout if printed.stream == 1 else sys.stderr
        with contextlib.suppress(OSError, ValueError, AttributeError):  # The caller may have closed it, or have none.
            file.write(self._decoders[printed.stream].decode(printed.data))
            file.flush()


class ClientJob(JobWriter):
    """A job whose calls start at once, and whose values last as long as their handles."""

    def __init__(self, address: HeadAddress, session: HandleSession, eager: bool, echo: bool) -> None:
        """If `eager`, a handle is not done until its value has been fetched. With `echo`, tasks print here."""
        self._echoes = echo
        self.session = weakref.ref(session)
        self.client = Client(address, answer_seconds=None)
        self.pending: dict[int, _Entry] = {}
        self.released: deque[int] = deque()
        self.remote: weakref.WeakSet[Handle[Any]] = weakref.WeakSet()  # Their values have yet to be fetched.
        self.downloads = 0
        self._dropped: set[int] = set()  # These handles were released before the head had been told of their calls.
        self._awaiting_head: weakref.WeakValueDictionary[int, Handle[Any]] = weakref.WeakValueDictionary()
        self._arrived: list[Settled] = []
        self._extra_handles: Counter[int] = Counter()  # Each further handle to one value delays its release.
        self._refusals: dict[int, Error] = {}
        self._echo = OutputEcho()
        self._queued_bytes = self._unconfirmed_bytes = 0
        self._woken = self._closing = False
        self._fatal: ClusterUnavailable | None = None
        connection = self.client.connection
        try:
            identity = connection.begin(GetClusterId())
            question = opening(f"python {os.path.basename(sys.argv[0]) if sys.argv else ''}".strip())
            self.parent = parent = connection.ask(address.in_task, FoundParent) if address.in_task else None
            if parent and address.name not in ("", parent.cluster):
                problem = f"there is no cluster named {address.name} on this host"
                raise ClusterUnavailable(f"{problem}\nIn a task, `connect()` gives its own, which is {parent.cluster}.")
            if parent:
                address.name = parent.cluster
            if parent and parent.task:
                question = question._replace(what=f"children of {task_text(parent.task)}", parent=parent[:2])
            super().__init__(connection, question._replace(echo=echo))
            self.cluster = expected(identity.get(), Bytes).data.decode()
        except BaseException:
            connection.close()
            raise
        self._next = task_id(self.id, 1)
        lease_socket = ""  # Runners can dial only a client on the head's machine.
        if address.folder and not address.in_task:
            lease_socket = f"{address.folder.config().sockets}/{self.id}"
        self.leases = ClientLeases(self, lease_socket)
        self._checked = self._had_node = time.monotonic()
        self.callbacks = SerialExecutor("callbacks")
        self.later = self.callbacks.later
        self._fetcher = SerialExecutor("downloads") if eager else None  # A callback may wait for a value.
        connection.listen(self)

    # From the caller's threads.

    def submit(
        self,
        call: Call,
        outputs: int = 1,
        stored: int = 0,
        round: Round | None = None,
        plain: LeasedFunction | None = None,
    ) -> list[Handle[Any]]:
        """Queue a call, and block while the queue is full. Its large arguments take `stored` of the queue.

        One that needs nothing of the head comes with its function as `plain`, and may go by a lease.
        """
        leases = self.leases
        weight = len(call.payload) + _TASK_BYTES + stored
        with changed:
            while self._queued_bytes > QUEUE_BYTES and not self.connection.lost:
                changed.wait()
            if self.connection.lost:
                raise ClusterUnavailable(str(self.connection.lost))
            try:
                is_leased = plain is not None and leases.is_wanted and leases.accepts(plain, call.spec)
                if not is_leased and leases.is_on:
                    self._end_leases()
                task = self._next
                entry: Any = LeasedCall(task, call, plain) if plain and is_leased else call
                queue: deque[Any] = leases.ledger.entries if is_leased or leases.is_active else self._outgoing
                handles: list[Handle[Any]] = (
                    [Handle(self, task)] if outputs == 1 else [Handle(self, task + n) for n in range(outputs)]
                )
                # Python raises KeyboardInterrupt only at calls and loops, so up to the next this is all or nothing.
                self.pending[task] = handles, weight, round
                self._next = task + STEP
                self._queued_bytes += weight
                if round:
                    round.pending += 1
                queue.append(entry)
                if is_leased:
                    leases.dispatch(entry)
                    return handles[:]
            except BaseException:
                leases.recover()
                raise
        if not self._woken:
            self.hurry()
        return handles[:]

    def send(self, message: Message) -> None:
        with changed:
            if self.leases.is_active:
                self.leases.ledger.entries.append(message)
            else:
                self._outgoing.append(message)

    def ask_for(self, request: Lease, then: Callable[[Any], object]) -> None:
        self._outgoing.append(QueuedQuestion(request, then))
        self.hurry()

    def on_leased_result(self, task: int, value: Value) -> None:
        if entry := self.pending.get(task):
            handles, weight, _ = entry
            for handle in handles:
                handle._settle(value, None)
                if type(value.data) is not bytes:
                    self._awaiting_head[task] = handle
            self._queued_bytes -= weight
            del self.pending[task]

    def value_for_head(self, task: int, value: Value) -> Value:
        """Move a result out of the arena. A large one is stored, so that the head need not keep it in memory."""
        if type(value.data) is bytes:
            return value
        handle, key = self._awaiting_head.pop(task, None), self._new_key()
        if len(value.data) > INLINE_BYTES and self._write_in_place(key, values.parts_of(value)):
            stored = value._replace(data=b"", view=b"", key=key)
        else:
            stored = value._replace(data=bytes(value.data))
        if handle and stored.key and self._fetcher and handle._result is UNREAD:
            handle._value = value._replace(data=bytes(value.data))
        elif handle:
            handle._value = stored
            if stored.key:
                self.remote.add(handle)
        return stored

    def dropped(self) -> set[int]:
        """Give the handles that have been released unknown to the head. Only call this while leases are on."""
        self._dropped.update(self._take_released())
        return self._dropped

    def _end_leases(self) -> None:
        """A call for the head is about to join the ledger. It cannot take a handle that has been released by now."""
        if self.leases.is_on:
            self.dropped()
            self.leases.end()

    def _take_released(self) -> list[int]:
        released = [self.released.popleft() for _ in range(len(self.released))]
        return self._last_releases(released) if self._extra_handles else released

    def store_ahead(self, parts: Blob) -> tuple[str, Path | None]:
        """Store a value for the very next call to put, and give its key, and its file if that is on this machine.

        If it is small, a run of calls need not wait for each upload.
        """
        if path := self._write_in_place(key := self._new_key(), parts):
            return key, path
        content = small_content(blob := valuefile.layout(parts))
        if content is None or self._unconfirmed_bytes > _UNCONFIRMED_BYTES:
            self.connection.upload({key: blob})  # Its answer confirms the earlier ones too.
            self._unconfirmed_bytes = 0
        else:
            self.send(QueuedQuestion(Upload("", [key], [content]), functools.partial(self._on_uploaded, self._next)))
            self._unconfirmed_bytes += len(content)
        return key, None

    def before_blocking(self) -> None:
        release_after_interrupt()

    def hurry(self) -> None:
        self._woken = True
        self.connection.wake()

    def adopt(self, key: int) -> Handle[Any]:
        """Make a handle to a value that exists already."""
        handle: Handle[Any] = Handle(self, key)
        with changed:
            self._extra_handles[key] += 1
            self.pending.setdefault(task_of(key), ([], 0, None))[0].append(handle)
        try:
            held_before = self.connection.ask(Hold(key, self.id), Held).before
        except BaseException:
            with changed:
                waiting = self.pending.get(task_of(key), ([], 0, None))[0]
                waiting[:] = [other for other in waiting if other is not handle]
                if not waiting:
                    self.pending.pop(task_of(key), None)
                if not handle.done():
                    self.released.append(key)
            raise
        with changed:
            if not held_before:
                self._extra_handles[key] -= 1
        return handle

    def keep(self, key: int) -> None:
        self.connection.ask(Hold(key, KEPT), Held)

    def inspect(self, task: int) -> Live | None:
        answer = self.connection.begin(Inspect(self.id, [task])).get()
        return answer.tasks[0] if isinstance(answer, Inspection) and answer.tasks else None

    def cancel(self, handles: Iterable[Handle[Any]], running: bool, wait: bool = True) -> None:
        if tasks := list({task_of(handle._key) for handle in handles if not handle.done()}):
            question = Cancel(self.id, tasks, running)
            if wait:
                self.connection.begin(question).get()
            else:
                self.connection.request(question, lambda _: None)

    def unfinished(self) -> list[Handle[Any]]:
        with changed:
            return [handle for handles, _, _ in self.pending.values() for handle in handles]

    def close(self, patient: bool) -> None:
        """If `patient`, return only once the job's runners have finished what it left for their exit."""
        try:
            self._closing = True
            self._hand_over(patient)
            with contextlib.suppress(TimeoutError, ClusterError):
                if warning := self.seal(timeout=_CLOSE_SECONDS if patient else KILL_GRACE_SECONDS).warning:
                    print(f"clusterctl: {warning}", file=sys.stderr)
        finally:
            self.connection.close()
            if self._fetcher:
                self._fetcher.stop()
                self._fetcher.join()
            self.callbacks.stop()

    def _hand_over(self, patient: bool) -> None:
        """Tell the head of all calls before the job is sealed. It has no more use for their values."""
        with changed:
            if self.leases.is_on:
                self._dropped.update(each.task for each in self.leases.ledger.calls())
            self.leases.end()
            changed.wait_for(lambda: not self.leases.is_active, _CLOSE_SECONDS if patient else KILL_GRACE_SECONDS)
            self.leases.abandon()

    def disown(self) -> None:
        """Fail everything in a forked child, which has none of the threads and would wait for them for ever."""
        self._fetcher = None
        self.leases.disown()
        self.connection.lost = ClusterUnavailable(
            "a cluster cannot be used across a fork; the child process can call connect() or local() itself"
        )
        self.on_lost(self.connection.lost)

    # On the connection's thread.

    def greet(self) -> ClientHello:
        with changed:
            self._end_leases()  # The head may be a new one, which would not know to recall them.
            return ClientHello(self.id, list(self.pending), self._echoes)

    def on_message(self, message: Message) -> None:
        if type(message) is Settled:
            self._arrived.append(message)
        elif type(message) is Printed:
            self._echo.show(message)
        elif type(message) in (Claimed, Recall):
            with changed:
                self._end_leases()
                if type(message) is Claimed:
                    self.leases.on_claimed(message.task)
                elif not self.leases.is_active:
                    self._outgoing.append(Relinquished())
        elif not self._closing:
            raise ClusterUnavailable(
                f"the head ended job {self.id}, since it had not heard from this client for too long"
            )

    def on_turn(self, uplink: Uplink) -> None:
        self._woken = False
        self.on_answer()
        # Take releases before sending calls, and send them after, so that none overtakes a call that needs its value.
        with changed:
            released = self._tell_of_leases() if self.leases.is_active or self._dropped else self._take_released()
        if self._outgoing:
            super().on_turn(uplink)
        if released:
            uplink.keep(Release(released))
        if (now := time.monotonic()) - self._checked > _CHECK_SECONDS:
            self._check_nodes(uplink, now)

    def _tell_of_leases(self) -> list[int]:
        """Queue what the ledger has for the head, and give the handles that can be released after that."""
        leases = self.leases
        dropped = self.dropped() if leases.is_on else self._dropped
        self._outgoing += leases.tell(dropped)
        if leases.is_active:
            untold = next((each.task for each in leases.ledger.calls()), self._next)
            released = [key for key in dropped if not untold <= key < self._next] if leases.is_on else []
            leases.on_released(released)
        else:
            released = [*dropped, *self._take_released()]
            changed.notify_all()
        dropped.difference_update(released)
        return released

    def on_answer(self) -> None:
        """Outcomes are applied together, and ahead of any answer that came after them."""
        if self._arrived:
            arrived, self._arrived = self._arrived, []
            with changed:
                for task, _, outputs, error, seconds in arrived:
                    if entry := self.pending.pop(task, None):
                        self.leases.note_outcome(seconds, error is not None)
                        self._settle(entry, outputs, error)
                changed.notify_all()

    def on_lost(self, error: ClusterUnavailable) -> None:
        self.on_answer()
        with changed:
            self.leases.abandon()
            for task in list(self.pending):
                self._settle(self.pending.pop(task), (), Error("unavailable", "", str(error), "client", task))
            changed.notify_all()

    def _on_uploaded(self, task: int, answer: Message) -> None:
        """The head finds a value lost that it refused to store, so keep the cause for the calls that take it."""
        if isinstance(answer, Error) and (session := self.session()):
            self._refusals[task] = answer
            session.tidy(everything=True)

    def _last_releases(self, released: list[int]) -> list[int]:
        """Leave out each release of a value that still has another handle."""
        last = []
        with changed:
            for key in released:
                if self._extra_handles[key] > 0:
                    self._extra_handles[key] -= 1
                else:
                    del self._extra_handles[key]
                    last.append(key)
        return last

    def _settle(self, entry: _Entry, values: Sequence[Any], error: Error | None) -> None:
        handles, weight, round = entry
        self._queued_bytes -= weight
        if error and error.task in self._refusals:
            error = self._refusals[error.task]
        if round:
            round.pending -= 1
            if error and error.kind != "cancelled":
                round.error = round.error or error
            elif error:
                round.notes.update(dict.fromkeys(error.message.splitlines()[1:]))
        for handle in handles:
            value = values[handle._key % STEP] if handle._key % STEP < len(values) else None
            if value and value.key and value.stored:
                if self._fetcher:
                    self.downloads += 1
                    self._fetcher.later(functools.partial(self._download, handle, value))
                    continue
                self.remote.add(handle)
            handle._settle(value, error)

    def _download(self, handle: Handle[Any], value: Any) -> None:
        handle._secure()
        with changed:
            handle._settle(value, None)
            self.downloads -= 1
            changed.notify_all()

    def _check_nodes(self, uplink: Uplink, now: float) -> None:
        def judge(status: JobStatus | Error) -> None:
            self._checked = time.monotonic()
            if isinstance(status, Error) or status.live_nodes:
                self._had_node = self._checked
            elif self._checked - self._had_node > status.start_timeout:
                self._fatal = ClusterUnavailable(f"the cluster has had no live node for {status.start_timeout:g} s")

        if session := self.session():
            session.tidy()
        if self._fatal:
            raise self._fatal
        if self.pending:
            self._checked = float("inf")
            uplink.ask(Watch(self.id, -1, -1), judge)
        else:
            self._checked = self._had_node = now

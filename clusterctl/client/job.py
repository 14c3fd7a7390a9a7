"""A Python client's job: the calls on their way to the head, and the handles that wait for it."""

import contextlib
import functools
import os
import sys
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from clusterctl.base.limits import BATCH_BYTES, BATCH_CALLS, EXIT_SECONDS, KILL_GRACE_SECONDS, QUEUE_BYTES
from clusterctl.base.processes import Process
from clusterctl.client.connection import Connection
from clusterctl.client.failures import exception_for
from clusterctl.client.handles import Handle, changed, release_after_interrupt
from clusterctl.client.helper import SerialExecutor
from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.client import (
    Cancel,
    ClientHello,
    CloseJob,
    Hold,
    Inspect,
    Inspection,
    JobStatus,
    Live,
    Locate,
    Located,
    OpenJob,
    Release,
    Settled,
    Submit,
    Watch,
)
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import STEP, task_id, task_of
from clusterctl.protocol.model import KEPT, Call, Error, Ok
from clusterctl.protocol.node import Forget
from clusterctl.transport.link import Uplink

# What the head needs for a task, besides its payload.
_TASK_BYTES = 600
# How often a client with unfinished calls makes sure that the cluster has a node.
_CHECK_SECONDS = 2.0
# A head that takes longer closes the job when this process has gone.
_CLOSE_SECONDS = EXIT_SECONDS + 10.0


class Round:
    """The calls that were scheduled since the last error was raised."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.pending = 0
        self.error: Error | None = None
        self.notes: dict[str, None] = {}  # What else the cancelling of its calls has done.


# The handles that wait for a task, what it weighs in the queue, and its round.
_Entry = tuple[list[Handle[Any]], int, Round | None]


class ClientJob:
    snapshot_of: Callable[[Handle[Any]], Handle[Any]]  # Of a resident value.
    housekeeping: Callable[[], object] | None = None

    def __init__(self, folder: ClusterFolder, session: object, eager: bool) -> None:
        """If `eager`, a handle is not done until its value has been fetched."""
        self.session = weakref.ref(session)
        self.folder = folder
        self.cluster = folder.config().id
        self.id = 0
        self.pending: dict[int, _Entry] = {}
        self.released: deque[int] = deque()
        self.remote: weakref.WeakSet[Handle[Any]] = weakref.WeakSet()  # Those whose values have to be fetched.
        self.downloads = 0
        self._outgoing: deque[Call | Message] = deque()
        self._arrived: list[Settled] = []
        self._twins: Counter[int] = Counter()  # Further handles to one value, each of which delays its release.
        self._queued_bytes = 0
        self._woken = False
        self._checked = self._served = time.monotonic()
        self._starving: ClusterUnavailable | None = None
        self.connection = Connection(folder, tenant=self)
        what = f"python {os.path.basename(sys.argv[0]) if sys.argv else ''}".strip()
        try:
            opening = OpenJob(os.urandom(8).hex(), what, *Process.current())
            self.id = self.connection.ask(opening, JobStatus).id
        except BaseException:
            self.connection.close()
            raise
        self._next = self._next_sent = task_id(self.id, 1)
        self.callbacks = SerialExecutor("callbacks")
        self._fetcher = (
            SerialExecutor("downloads") if eager else None
        )  # Its own thread, since a callback may wait for a value.

    # From the caller's threads.

    def send(self, message: Message) -> None:
        """In order with the calls."""
        self._outgoing.append(message)

    def submit(self, call: Call, outputs: int = 1, stored: int = 0, round: Round | None = None) -> list[Handle[Any]]:
        """Blocks while the queue is full. `stored` is the share of it that the call's large arguments take."""
        weight = len(call.payload) + _TASK_BYTES + stored
        with changed:
            while self._queued_bytes > QUEUE_BYTES and not self.connection.lost:
                changed.wait()
            if self.connection.lost:
                raise ClusterUnavailable(str(self.connection.lost))
            task = self._next
            handles: list[Handle[Any]] = (
                [Handle(self, task)] if outputs == 1 else [Handle(self, task + n) for n in range(outputs)]
            )
            # Python raises KeyboardInterrupt only at calls and loops, so with the one call last this is all or nothing.
            self.pending[task] = handles, weight, round
            self._next = task + STEP
            self._queued_bytes += weight
            if round:
                round.pending += 1
            self._outgoing.append(call)
        if not self._woken:
            self.hurry()
        return handles[:]

    def before_blocking(self) -> None:
        release_after_interrupt()

    def hurry(self) -> None:
        self._woken = True
        self.connection.wake()

    def adopt(self, key: int) -> Handle[Any]:
        """A handle to a value that exists already."""
        handle: Handle[Any] = Handle(self, key)
        with changed:
            self._twins[key] += 1
            self.pending.setdefault(task_of(key), ([], 0, None))[0].append(handle)
        try:
            held_before = self.connection.ask(Hold(key, self.id), Ok).text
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
            self._twins[key] -= not held_before
        return handle

    def keep(self, key: int) -> None:
        self.connection.ask(Hold(key, KEPT), Ok)

    def inspect(self, task: int) -> Live | None:
        answer = self.connection.answer(Inspect(self.id, [task]))
        return answer.tasks[0] if isinstance(answer, Inspection) and answer.tasks else None

    def locate(self, key: int, timeout: float | None) -> Located:
        answer = self.connection.answer(Locate(key), timeout)
        if isinstance(answer, Error):
            raise exception_for(answer, task_of(key))
        assert isinstance(answer, Located)
        return answer

    def cancel(self, handles: Iterable[Handle[Any]], running: bool, wait: bool = True) -> None:
        if tasks := list({task_of(handle._key) for handle in handles if not handle.done()}):
            question = Cancel(self.id, tasks, running)
            self.connection.answer(question) if wait else self.connection.request(question, lambda _: None)

    def unfinished(self) -> list[Handle[Any]]:
        with changed:
            return [handle for handles, _, _ in self.pending.values() for handle in handles]

    def close(self, patient: bool) -> None:
        """If `patient`, return only once the job's runners have finished what it left for their exit."""
        try:
            with contextlib.suppress(TimeoutError):
                seconds = _CLOSE_SECONDS if patient else KILL_GRACE_SECONDS
                answer = self.connection.answer(CloseJob(self.id), seconds)
                if isinstance(answer, Ok) and answer.text:
                    print(f"clusterctl: {answer.text}", file=sys.stderr)
        finally:
            self.connection.close()
            if self._fetcher:
                self._fetcher.stop()
                self._fetcher.join()
            self.callbacks.stop()

    def disown(self) -> None:
        """In a forked child, which has none of the threads, so that whatever waited for them would wait for ever."""
        self._fetcher = None
        self.connection.lost = ClusterUnavailable(
            "a cluster cannot be used across a fork; the child process can call connect() or local() itself"
        )
        self.on_lost(self.connection.lost)

    # On the connection's thread.

    def greet(self) -> ClientHello:
        with changed:
            return ClientHello(self.id, list(self.pending))

    def on_settled(self, settled: Settled) -> None:
        self._arrived.append(settled)

    def on_turn(self, uplink: Uplink) -> None:
        self._woken = False
        self.on_answer()
        # A handle that is released now was not yet when it went into any call that is queued now.
        released = [self.released.popleft() for _ in range(len(self.released))]
        if self._outgoing:
            self._send_outgoing(uplink)
        if released := self._without_twins(released) if self._twins else released:
            uplink.keep(Release(released))
        if (now := time.monotonic()) - self._checked > _CHECK_SECONDS:
            self._check_nodes(uplink, now)

    def on_answer(self) -> None:
        """Outcomes are applied together, and ahead of any answer that came after them."""
        if self._arrived:
            arrived, self._arrived = self._arrived, []
            with changed:
                for task, _, values, error in arrived:
                    if entry := self.pending.pop(task, None):
                        self._settle(entry, values, error)
                changed.notify_all()

    def on_lost(self, error: ClusterUnavailable) -> None:
        self.on_answer()
        with changed:
            for task in list(self.pending):
                self._settle(self.pending.pop(task), (), Error("unavailable", "", str(error), "client", task))
            changed.notify_all()

    def _send_outgoing(self, uplink: Uplink) -> None:
        """A spec may overtake calls, but the order to forget it may not."""
        calls: list[Call] = []
        weight = 0
        for _ in range(len(self._outgoing)):
            item = self._outgoing.popleft()
            if calls and (len(calls) == BATCH_CALLS or weight > BATCH_BYTES or type(item) is Forget):
                self._send_calls(uplink, calls)
                calls, weight = [], 0
            if type(item) is Call:
                calls.append(item)
                weight += len(item.payload)
            else:
                uplink.keep(item)
        if calls:
            self._send_calls(uplink, calls)

    def _send_calls(self, uplink: Uplink, calls: list[Call]) -> None:
        uplink.keep(Submit(self._next_sent, calls))
        self._next_sent += STEP * len(calls)

    def _without_twins(self, released: list[int]) -> list[int]:
        last = []
        with changed:
            for key in released:
                if self._twins[key] > 0:
                    self._twins[key] -= 1
                else:
                    del self._twins[key]
                    last.append(key)
        return last

    def _settle(self, entry: _Entry, values: Sequence[Any], error: Error | None) -> None:
        handles, weight, round = entry
        self._queued_bytes -= weight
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
                self._served = self._checked
            elif self._checked - self._served > status.start_timeout:
                self._starving = ClusterUnavailable(f"the cluster has had no live node for {status.start_timeout:g} s")

        if self.housekeeping:
            self.housekeeping()
        if self._starving:
            raise self._starving
        if self.pending:
            self._checked = float("inf")
            uplink.ask(Watch(self.id, -1, -1), judge)
        else:
            self._checked = self._served = now

"""Every job reaches the head in one way: it is opened, given specs and batches of calls, and sealed."""

import contextlib
import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from clusterctl.base.limits import BATCH_BYTES, BATCH_CALLS, INLINE_BYTES
from clusterctl.base.processes import Process
from clusterctl.base.system import machine_id
from clusterctl.client.blobs import Blob
from clusterctl.client.connection import Connection, expected
from clusterctl.data import valuefile
from clusterctl.data.blobs import put_prefix
from clusterctl.data.valuefile import Part
from clusterctl.errors import ClusterUnavailable
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import (
    ClientHello,
    Confirm,
    JobStatus,
    OpenJob,
    SealJob,
    Submit,
)
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import STEP, task_id
from clusterctl.protocol.leases import Made
from clusterctl.protocol.stored import Call, Owner, Spec, Value
from clusterctl.transport.link import Uplink


def opening(what: str, kept: bool = False, name: str = "", request: bytes = b"", specs: Sequence[Spec] = ()) -> OpenJob:
    """Make the question that opens a job for this process."""
    specs = [spec._replace(environment=spec.environment._replace(inherited=())) for spec in specs]
    return OpenJob(os.urandom(12).hex(), what, Owner(*Process.current(), machine_id()), kept, name, request, specs)


def call_key(spec: int, payload: bytes) -> bytes:
    """Give what two pure calls have in common if they may share one run."""
    return hashlib.blake2b(b"%d " % spec + payload, digest_size=16).digest()


class QueuedQuestion(NamedTuple):
    """A question that is asked in order with a job's calls. `then` gets the answer on the connection's thread."""

    question: Message
    then: Callable[[Any], object]


class JobWriter:
    """An open job. What is queued for it is sent in batches, whenever the connection's thread has a turn."""

    def __init__(self, connection: Connection, question: OpenJob) -> None:
        self.connection = connection
        self.id = connection.ask(question, JobStatus).id
        self._outgoing: deque[Call | Message] = deque()
        self._next_sent = task_id(self.id, 1)
        self._last_spec = task_id(self.id, 0)

    # From the caller's threads.

    def new_spec_id(self) -> int:
        self._last_spec += 1
        return self._last_spec

    def send(self, message: Message) -> None:
        """Queue a spec, or the order to forget one, in order with the calls."""
        self._outgoing.append(message)

    def send_all(self, calls: Iterable[Call]) -> None:
        """Send any number of calls, staying at most two batches ahead of the record."""
        previous = None
        count = weight = 0
        for call in calls:
            self._outgoing.append(call)
            count += 1
            weight += len(call.payload) + len(call.label)
            if count == BATCH_CALLS or weight > BATCH_BYTES:
                if previous:
                    expected(previous.get(), Ok)
                previous = self.connection.begin(Confirm(self.id))
                count = weight = 0

    def store(self, parts: Blob) -> str:
        """Upload a large value for a task of this job to put, and give its key."""
        key = self._new_key()
        if not self._write_in_place(key, parts):
            self.connection.upload({key: valuefile.layout(parts)})
        return key

    def value_of(self, value: Value, parts: Blob) -> Value:
        """Give a value its data, for a task of this job to put: within it if that is small, and otherwise stored."""
        if sum(map(len, parts)) <= INLINE_BYTES:
            return value._replace(data=b"".join(part[:] for part in parts))
        return value._replace(key=self.store(parts))

    def _write_in_place(self, key: str, parts: Blob) -> Path | None:
        """Write a value where the head would, if its folder is here. After a failure, an upload will find the cause.

        Nobody knows the key yet, so nobody can see the file half written.
        """
        folder = self.connection.address.folder
        if folder and all(isinstance(part, Part) for part in parts):
            with contextlib.suppress(OSError):
                valuefile.write(path := folder.values / key, cast(Sequence[Part], parts))
                return path
        return None

    def _new_key(self) -> str:
        return put_prefix(self.id) + os.urandom(8).hex()

    def seal(self, borrows: Sequence[int] = (), abandon: bool = False, timeout: float | None = None) -> JobStatus:
        """Say that the job has all its calls. A kept one then starts, unless it is abandoned."""
        return self.connection.ask(SealJob(self.id, borrows, abandon), JobStatus, timeout)

    def before_blocking(self) -> None:
        pass

    # On the connection's thread.

    def greet(self) -> ClientHello:
        return ClientHello(self.id)

    def on_message(self, message: Message) -> None:
        pass

    def on_answer(self) -> None:
        pass

    def on_lost(self, error: ClusterUnavailable) -> None:
        pass

    def on_turn(self, uplink: Uplink) -> None:
        """Send what is queued. Only a spec may overtake calls."""
        calls: list[Call] = []
        weight = 0
        for _ in range(len(self._outgoing)):
            item = self._outgoing.popleft()
            if calls and (len(calls) == BATCH_CALLS or weight > BATCH_BYTES or type(item) not in (Call, Spec)):
                self._send_batch(uplink, calls)
                calls, weight = [], 0
            if type(item) is Call:
                calls.append(item)
                weight += len(item.payload) + len(item.label)
            elif type(item) is QueuedQuestion:
                uplink.ask(*item)
            else:
                uplink.keep(item)
                if type(item) is Made:
                    self._next_sent += STEP * item.size
        if calls:
            self._send_batch(uplink, calls)

    def _send_batch(self, uplink: Uplink, calls: list[Call]) -> None:
        uplink.keep(Submit(self._next_sent, calls))
        self._next_sent += STEP * len(calls)

"""The job of `--follow` or `--pipe` takes tasks for as long as its input lasts.

A kept job starts only once it is whole, so this is a job as a Python client has: each call starts at once, is forgotten
when it is released, and ends with this process. A thread reads the stream and submits, at most a window ahead of what
has been shown. So memory is bounded here and in the head, and a slow reader of our output holds the producer back.

The other parts are `sweep/streams.py`, `cli/views/stream.py` and `runner/blocks.py`.
"""

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, Self

from clusterctl.base.limits import BATCH_CALLS
from clusterctl.batch.submission import Submission
from clusterctl.client.api import Client
from clusterctl.client.connection import Reply
from clusterctl.errors import ClusterError, InvalidRequest
from clusterctl.protocol.client import GetStatus, JobStatus, OutputPiece, Release, Status, TaskView
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import number_of, task_id
from clusterctl.protocol.node import Forget
from clusterctl.protocol.stored import BYTES, COMMAND, PUT, STDOUT, Call, Error, Invocation, Options, Spec, Value
from clusterctl.sweep.plan import Planned
from clusterctl.sweep.streams import InputStream, StreamItem

# Each worker has a block, and the next ones are ready while the oldest is being shown.
_BLOCKS_PER_WORKER = 4
# Rows are small, so one slow task need not hold up the workers.
_ROWS_AHEAD = 4 * BATCH_CALLS
# A bad row's task runs this, so that the cluster too counts the job as failed, and its log says why.
_REFUSE = b"sh", b"-c", b'printf "%s\\n" "$0" >&2; exit 2'


class _Pending(NamedTuple):
    """A task that has yet to be shown."""

    id: int
    problem: str


class StreamJob:
    """The job of a stream. Entering it starts to feed it, and leaving it ends it with any tasks that are left."""

    def __init__(self, client: Client, submission: Submission, stream: InputStream) -> None:
        self.shortfall = ""  # Why the stream was not run to its end.
        self.blocks = 0  # How many of the job's tasks only hold a block.
        self._client = client
        self._submission = submission
        self._stream = stream
        self._pending: deque[_Pending] = deque()
        self._shown = threading.Condition()
        self._specs: dict[str, Spec] = {}  # The latest of each name.
        self._size = 0
        self._is_fed = False  # No more tasks will come.
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        self._writer = self._submission.open_live()
        self.id = self._writer.id
        self.opened = self._client.job(self.id)
        threading.Thread(target=self._feed, name="clusterctl stream", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ClusterError, TimeoutError):  # It ends with this process in any case.
            if warning := self._writer.seal().warning:
                self._client.notify(warning)

    def watch(self) -> Iterator[JobStatus]:
        """Yield whenever tasks may have ended, until the last has been shown or the job has been stopped."""
        for status in self._client.watch(self.opened, printing=False, eager=True):
            yield status
            self.shortfall = status.error.message if status.error else ""
            if (self._is_fed or self.shortfall) and not self._pending:
                break
        else:
            self.shortfall = "the job was cancelled"
        if self._failure:
            raise self._failure

    def settled(self) -> Iterator[TaskView]:
        """Give the tasks that have ended, in order up to the first that has not, and then let go of them."""
        if not self._pending:
            return
        listed = self._client.tasks(self.id, number_of(self._pending[0].id), settled=True, printed=True)
        tasks = [task for task in listed if task.kind != PUT]
        # The head fetches all of these from their nodes while the first is being shown.
        located = {task.id: self._client.locate(task.id) for task in tasks if _has_stdout(task) and task.values[0].key}
        for task in tasks:
            if not self._pending or task.id != self._pending[0].id:
                return  # The job has been ended from outside, and its tasks are being forgotten.
            if _has_stdout(task):
                task = self._with_stdout(task, located.get(task.id))
            if problem := self._pending[0].problem:
                error = Error("invalid", "InvalidRequest", problem, "client", task.id)
                task = task._replace(kind=self._submission.spec.kind, payload=pack(Invocation()), error=error)
                task = task._replace(printed=(), node="")
            yield task
            self._writer.send(Release([task.id]))
            with self._shown:
                self._pending.popleft()
                self._shown.notify()

    def _with_stdout(self, task: TaskView, located: Reply | None) -> TaskView:
        """Show a block's value as what its command has printed."""
        data = self._client.fetch(task.id, located=located)[1][0] if located else task.values[0].data
        stderr = list(self._client.printed(task, last_attempt=True))
        run = stderr[0].run if stderr else sys.maxsize  # It is of no attempt that was given up.
        return task._replace(printed=[OutputPiece(0, task.id, run, 0, STDOUT, bytes(data)), *stderr])

    # On the feeding thread.

    def _feed(self) -> None:
        try:
            window = self._window()
            for number, item in enumerate(self._stream, start=1):
                if self.shortfall:
                    return
                self._submit(item, number)
                self._client.connection.wake()
                with self._shown:
                    self._shown.wait_for(lambda: len(self._pending) < window)
        except BaseException as error:
            self._failure = error
        self._is_fed = True

    def _window(self) -> int:
        if self._submission.request.sources.follow:
            return _ROWS_AHEAD
        nodes = self._client.connection.ask(GetStatus(), Status).nodes
        return _BLOCKS_PER_WORKER * max(1, sum(len(node.workers) for node in nodes))

    def _submit(self, item: StreamItem, number: int) -> None:
        submission = self._submission
        try:
            if item.row is None:
                raise InvalidRequest(item.problem)
            task, spec, inputs = submission.task_for(item.row, number)
        except InvalidRequest as error:
            cells = [column[0] for column in item.row.cells] if item.row else []
            self._refuse(str(error), cells or [None] * len(submission.request.columns))
            return
        blocks = [self._put(item.block)] if item.block else []
        if blocks:  # If its output is lost with a node before it has been shown, it runs again.
            spec = spec._replace(options=spec.options._replace(pure=True))
        self._add(spec, pack(task.invocation), [*inputs, *blocks], task.label)
        if blocks:  # The task keeps it for as long as it may need it.
            self._writer.send(Release(blocks))

    def _refuse(self, problem: str, cells: list[object]) -> None:
        usual = self._submission.spec
        options = Options(round=usual.options.round, on=usual.options.on)
        task = Planned(Invocation([*_REFUSE, os.fsencode(problem)]), cells)
        spec = Spec(0, COMMAND, "a bad row", environment=usual.environment._replace(into=""), options=options)
        self._add(spec, pack(task.invocation), [], task.label, problem)

    def _put(self, block: bytes) -> int:
        value = self._writer.value_of(Value(BYTES, "bytes", len(block)), [block])
        self._writer.send(Call(self._id_of(Spec(0, PUT, "a block")), pack(value)))
        self._size += 1
        self.blocks += 1
        return task_id(self.id, self._size)

    def _add(self, spec: Spec, payload: bytes, inputs: list[int], label: bytes, problem: str = "") -> None:
        self._size += 1
        self._pending.append(_Pending(task_id(self.id, self._size), problem))
        self._writer.send(Call(self._id_of(spec), payload, inputs, label))

    def _id_of(self, spec: Spec) -> int:
        """Send a spec unless it is the last one over again. The head forgets that one when its tasks have gone."""
        latest = self._specs.get(spec.name)
        if latest is None or latest != spec._replace(id=latest.id):
            if latest:
                self._writer.send(Forget(latest.id))
            latest = self._specs[spec.name] = spec._replace(id=self._writer.new_spec_id())
            self._writer.send(latest)
        return latest.id


def _has_stdout(task: TaskView) -> bool:
    return task.is_command and bool(task.values) and task.values[0].form == BYTES

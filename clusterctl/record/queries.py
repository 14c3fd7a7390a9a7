"""The answers to clients' questions about the record.

The head gives them over the wire, and adds what only it knows. Where there is no head to ask, as after `down`, the
client runs the same code on the record itself.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from clusterctl.base.limits import BATCH_BYTES, BATCH_CALLS, CHUNK_BYTES, INLINE_BYTES
from clusterctl.core.rows import FREED, Detail, JobRow, job_state
from clusterctl.errors import HandleNotFound, InvalidRequest
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol import client as asked
from clusterctl.protocol.answers import RequestError, invalid, unavailable
from clusterctl.protocol.client import (
    Bytes,
    DaemonRecord,
    JobPage,
    JobStatus,
    Live,
    Located,
    OutputPage,
    Subject,
    TaskPage,
    TaskView,
)
from clusterctl.protocol.codec import Message, pack
from clusterctl.protocol.ids import STEP, ParsedId, handle_text, number_of, task_id, task_of
from clusterctl.protocol.node import UNMEASURED
from clusterctl.protocol.stored import (
    COMMAND,
    EACH,
    FAILED,
    HEAD,
    KEPT,
    RUNNING,
    TARGET,
    WAITING,
    Error,
    Spec,
    Value,
)
from clusterctl.record import database
from clusterctl.record.reader import Record, TaskRecord

# A page is made on the head's loop, and each task that shares an outcome may cost a batch to be read.
_CALLS_READ_PER_PAGE = 10 * BATCH_CALLS
_SEARCHED_PER_PAGE = 100_000
_NO_DETAIL = Detail()


class Running(Protocol):
    """What a running head knows beyond its record."""

    def job(self, row: JobRow) -> JobStatus: ...

    def live(self, task: int, reasons: bool) -> Live | None: ...

    def running(self, job: int) -> list[int]: ...


def job_status(row: JobRow) -> JobStatus:
    """Describe a job as far as its row goes."""
    return JobStatus(
        row.id, row.name, row.what, job_state(row.counts, row.open), row.counts, row.created, row.finished,
        client=int(row.owner[0]) if row.owner else None,
        open=row.open, borrows=row.borrows, error=row.error, fed=row.fed, after=row.after,
        parent=row.parent.task if row.parent else 0,
        cpu_seconds=row.cpu_seconds, peak_bytes=row.peak_bytes, steering=row.steering,
    )  # fmt: skip


@contextlib.contextmanager
def without_head(folder: ClusterFolder) -> Iterator["Queries"]:
    """Open a cluster's record only to read it."""
    with database.reading(folder.record), Record.open(folder.record) as record:
        yield Queries(folder, record)


class Queries:
    """Answers each question that needs only the record, the logs and the values that were saved."""

    def __init__(self, folder: ClusterFolder, record: Record, head: Running | None = None) -> None:
        self._folder = folder
        self._record = record
        self._head = head
        self.handlers: dict[type, Callable[[Any], Message]] = {
            asked.GetClusterId: lambda _: Bytes(folder.config().id.encode()),
            asked.Find: self._find,
            asked.GetJob: lambda question: Subject(self._status(self._job(question.job))),
            asked.GetRequest: lambda question: Bytes(record.request(question.job)),
            asked.GetTask: lambda question: self._task(question.id),
            asked.GetSpec: self._spec,
            asked.GetCall: self._call,
            asked.GetTasks: self._tasks,
            asked.ListJobs: self._list_jobs,
            asked.ListTasks: self._list_tasks,
            asked.ReadOutput: lambda question: record.output(*question),
            asked.ReadAttempts: self._read_attempts,
            asked.GetDaemon: self._daemon,
            asked.ReadLog: self._read_log,
        }
        if head is None:
            self.handlers[asked.Locate] = self._locate_saved

    def answer(self, question: Message) -> Message:
        """Give the answer, or the `Error` that stands for it."""
        try:
            return self.handlers[type(question)](question)
        except RequestError as refusal:
            return refusal.error
        except (InvalidRequest, HandleNotFound) as error:
            return invalid(str(error), type(error).__name__).error

    # Jobs and ids.

    def _job(self, id: int) -> JobRow:
        job = self._record.job(id)
        if job is None:
            raise InvalidRequest(f"job {id} was removed")
        return job

    def _status(self, job: JobRow) -> JobStatus:
        if self._head:
            return self._head.job(job)
        if self._folder.head():
            return job_status(job)
        waiting, running, *settled = job.counts  # Only a head would know which tasks are running.
        return job_status(job._replace(counts=[waiting + running, 0, *settled]))

    def _list_jobs(self, question: asked.ListJobs) -> JobPage:
        return JobPage([self._status(job) for job in reversed(self._record.jobs(BATCH_CALLS, question.before))])

    def _find(self, question: asked.Find) -> Subject:
        typed = ParsedId.parse(question.text)
        job = self._status(self._record.find_job(typed))
        if typed.number is None:
            return Subject(job)
        if not 1 <= typed.number <= job.size:
            size = f"{job.size:,} task{'' if job.size == 1 else 's'}"
            raise InvalidRequest(f"task {job.id}.{typed.number} never existed: job {job.id} has {size}")
        task = self._task(task_id(job.id, typed.number))
        if (typed.output or 0) >= task.outputs:
            outputs = f"{task.outputs:,} output{'' if task.outputs == 1 else 's'}"
            raise HandleNotFound(f"handle {question.text} never existed: its task has {outputs}, counted from 0")
        return Subject(job, task, typed.output)

    # Tasks.

    def _recorded(self, id: int) -> TaskRecord:
        task = self._record.task(task_of(id))
        if task is None:
            raise HandleNotFound(f"handle {handle_text(id)} was freed, and its task is forgotten")
        return task

    def _task(self, id: int) -> TaskView:
        return self._view(self._recorded(id), printed=True, reasons=True, log_end=True)

    def _tasks(self, question: asked.GetTasks) -> TaskPage:
        tasks = filter(None, map(self._record.task, question.ids[:BATCH_CALLS]))
        return TaskPage([self._view(task, printed=False, reasons=True, log_end=True) for task in tasks], 0)

    def _call(self, question: asked.GetCall) -> asked.TaskCall:
        task = self._recorded(question.id)
        return asked.TaskCall(task.spec, task.call)

    def _spec(self, question: asked.GetSpec) -> Spec:
        spec = self._record.spec(question.id)
        if spec is None:
            raise HandleNotFound("that task was freed, and is forgotten")
        return spec._replace(code=b"", environment=spec.environment._replace(initializer=b""))

    def _list_tasks(self, question: asked.ListTasks) -> TaskPage:
        views: list[TaskView] = []
        size, most_read = 0, self._record.calls_read + _CALLS_READ_PER_PAGE
        tasks, rest = self._candidates(question)
        for task in tasks:
            if len(views) == question.most or size > BATCH_BYTES or self._record.calls_read > most_read:
                return TaskPage(views, number_of(task.id))
            view = self._view(task, question.printed, question.reasons, question.log_ends)
            if question.settled and not view.settled:
                break
            if question.only not in ("", view.state):
                continue
            if question.named:
                view = view._replace(named=self._record.named(view.id))
            views.append(view)
            size += _size_of(view)
        return TaskPage(views, rest)

    def _candidates(self, question: asked.ListTasks) -> tuple[Iterable[TaskRecord], int]:
        """Give tasks among which are all that are asked for, and the number from which to look further, or 0."""
        job, start, rest = self._job(question.job), question.start, 0
        if question.only == RUNNING:
            ids = [id for id in self._head.running(job.id) if number_of(id) >= start] if self._head else []
        elif question.only == FAILED:
            ids = self._record.perhaps_failed(task_id(job.id, start), task_id(job.id, start + _SEARCHED_PER_PAGE))
            rest = start + _SEARCHED_PER_PAGE if start + _SEARCHED_PER_PAGE <= sum(job.counts) else 0
        else:
            return self._record.tasks(job, start), 0
        return filter(None, map(self._record.task, ids)), rest

    def _view(self, listed: TaskRecord, printed: bool, reasons: bool, log_end: bool = False) -> TaskView:
        """Describe a task. A table may need a million, so the fields are read and written by position."""
        id, spec, call, submitted, progress = self._record.original(listed)
        _, state, life, node, attempts, seconds, finished, values, detail, cpu, peak = progress
        detail = detail or _NO_DETAIL
        metrics, gpu = detail.metrics, detail.peak_gpu_bytes
        settled, outputs = state not in (WAITING, RUNNING), spec.options.outputs or 1
        keyed = any(value.key for value in values)
        live = self._head.live(id, reasons) if self._head and (keyed or reasons or not settled) else None
        # The head's word counts only while neither it nor the record has an outcome.
        if live and not settled and live.state in (WAITING, RUNNING):
            state, node, attempts, seconds = live.state, live.node, live.attempts, live.seconds
            cpu, peak, gpu = live.activity.usage if live.activity else UNMEASURED
            metrics = live.activity.metrics if live.activity else ()
        payload = b""
        if spec.kind in (COMMAND, TARGET):
            payload = call.payload
        elif spec.files:
            payload = pack(spec.invocation)
        pieces = None
        if printed and settled:
            size = self._record.printed_bytes(id)
            if not size:
                pieces = []
            elif size <= INLINE_BYTES and not (page := self._record.printed(id)).more:
                pieces = list(page.pieces)
        return TaskView(
            id,
            listed.id,
            spec.id,
            spec.kind,
            spec.name,
            outputs,
            payload,
            listed.call.label,
            (*spec.inputs, *call.inputs),
            submitted,
            state,
            node,
            attempts,
            seconds if attempts and state != WAITING else None,
            finished,
            values,
            detail.error if settled else None,
            detail.history,
            [()] * outputs if life == FREED else detail.holders or None,
            [self._places(value, node, live, output) for output, value in enumerate(values)] if keyed else (),
            live.readers if live else (),
            live.reason if live else "",
            pieces,
            cpu,
            peak,
            metrics,
            self._record.log_end(id) if log_end and attempts else b"",
            gpu,
        )

    def _places(self, value: Value, node: str, live: Live | None, output: int) -> list[str]:
        if not value.key or value.form == EACH:
            return [HEAD]
        if live and live.places:
            return list(live.places[output])
        if (self._folder.values / value.key).exists():
            return [HEAD]
        return [node] if self._is_member(node) else []  # A node that may be running is taken to have it still.

    def _read_attempts(self, question: asked.ReadAttempts) -> OutputPage:
        run = self._record.last_run(question.task) if question.run < 0 else question.run
        part = question.part + self._record.last_part(question.task, run) if question.part < -1 else question.part
        return self._record.printed(question.task, run, part)

    def _locate_saved(self, question: asked.Locate) -> Located:
        value = self._task(question.handle).values[question.handle % STEP]
        path = self._folder.values / value.key
        if value.stored and path.exists():
            return Located(value, str(path))
        if self._folder.config().members:  # A node may still have it.
            raise unavailable(str(self._folder.absence()))
        message = f"handle {handle_text(question.handle)} was lost: it was not saved when the cluster went down"
        raise RequestError(Error("lost", "HandleLost", message, "client"))

    def unsaved_values(self) -> Iterator[tuple[int, str, str]]:
        for job in self._record.live_jobs():
            for task in self._record.tasks(job):
                progress = task.progress
                holders = (progress.detail or _NO_DETAIL).holders
                for output, value in enumerate(progress.values):
                    is_kept = KEPT in holders[output] if holders else not job.owner
                    if value.stored and is_kept and not (self._folder.values / value.key).exists():
                        yield task.id + output, progress.node, value.key

    # Nodes and the head.

    def _is_member(self, name: str) -> bool:
        return any(member.name == name for member in self._folder.config().members)

    def _daemon(self, question: asked.GetDaemon) -> DaemonRecord:
        name, member = question.name, self._is_member(question.name)
        history = [notice for notice in self._record.notices() if notice.subject == name]
        was_a_node = bool(name and history) or any(row.name == name for row in self._record.nodes())
        known = name == HEAD or member or was_a_node
        return DaemonRecord(known, member, str(self._folder.log(name)), history)

    def _read_log(self, question: asked.ReadLog) -> Bytes:
        try:
            file = self._folder.log(question.name).open("rb")
        except FileNotFoundError:
            return Bytes(b"")
        with file:
            size = file.seek(0, os.SEEK_END)
            if question.offset <= size:
                file.seek(max(0, size + question.offset) if question.offset < 0 else question.offset)
            else:  # A log that grew too long has started afresh.
                file.seek(0)
            return Bytes(file.read(CHUNK_BYTES), file.tell())


def _size_of(view: TaskView) -> int:
    """Count the bytes of those of a task's fields that can be large."""
    size = len(view.named) + len(view.payload) + len(view.label) + (len(view.error.traceback) if view.error else 0)
    for value in view.values:
        size += len(value.data) + len(value.view)
    for piece in view.printed or ():
        size += len(piece.data)
    return size

"""A source fetches what one screen shows. It runs on the feed's thread, and asks only for the rows that are in view."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from clusterctl.cli.dashboard.rows import JOB, NODE, Item, matches
from clusterctl.cli.views.lines import as_shown, last_version
from clusterctl.cli.views.tasks import inputs_text, last_words, metrics_of, metrics_text
from clusterctl.cli.views.terminal import harmless
from clusterctl.client.api import Client
from clusterctl.errors import HandleNotFound
from clusterctl.protocol.client import GetTasks, JobStatus, OutputPage, ReadAttempts, Status, TaskPage, TaskView
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.ids import (
    ParsedId,
    attachments_of,
    handle_text,
    job_of,
    number_of,
    task_id,
    task_of,
    task_text,
)
from clusterctl.protocol.stored import FAILED, METRICS, RUNNING, Sample
from clusterctl.sweep.request import Request

T = TypeVar("T")
# A search goes on for this long between two refreshes, and stops when it has found this many.
_SEARCH_SECONDS = 0.2
_MOST_FOUND = 10_000
_LOG_LINES = 5000
_LINE_BYTES = 4096
# A log is read from this many pieces before its end, and from this many if it grows faster than it can be read.
_FIRST_PIECES, _LATEST_PIECES = 2000, 16


class Search(Generic[T]):
    """A search goes through something long a little at a time, and again after a rest. None in it is no find."""

    def __init__(self, begin: Callable[[Client], Iterator[T | None]]) -> None:
        self.found: list[T] = []
        self.is_first = True  # It has yet to reach its end, so more may be found.
        self._begin = begin
        self._rest: Iterator[T | None] | None = None
        self._client: Client | None = None
        self._finding = self.found
        self._began = self._due = 0.0

    def step(self, client: Client) -> None:
        now = time.monotonic()
        if self._rest is None or client is not self._client:
            if now < self._due:
                return
            self._rest, self._client, self._began, self._finding = self._begin(client), client, now, []
            self.found = self._finding if self.is_first else self.found
        for each in self._rest:
            if each is not None:
                self._finding.append(each)
            if len(self._finding) == _MOST_FOUND:
                break
            if time.monotonic() > now + _SEARCH_SECONDS:
                return
        self.found, self.is_first, self._rest = self._finding, False, None
        self._due = time.monotonic() + 10 * (time.monotonic() - self._began)

    @property
    def remark(self) -> str:
        return "searching…" if self.is_first else f"the first {_MOST_FOUND:,}" * (len(self.found) == _MOST_FOUND)


class Tasks(NamedTuple):
    """These are some rows of a list of tasks."""

    views: Sequence[TaskView]
    requests: dict[int, Request]
    start: int
    length: int
    job: JobStatus | None = None
    remark: str = ""
    first_running: int | None = None  # This is its row.


class TaskSource:
    """This lists the tasks of a job, or those that are running on a node. The screen sets `filter` and `window`."""

    def __init__(self, subject: Item | None) -> None:
        self.subject = subject
        self.filter = ""
        self.window = range(50)
        self._requests: dict[int, Request] = {}
        self._search: tuple[str, Search[int]] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._search and self._search[1].is_first)

    def load(self, client: Client, status: Status) -> Tasks:
        subject, filter, window = self.subject, self.filter.strip(), self.window
        if subject is None or subject.kind == NODE:
            tasks = self._fetch(client, _running_on(status, subject))
            found = [task for task in tasks if self._matches(filter, task)]
            return Tasks(found, self._requests, 0, len(found))
        job = client.job(int(subject.id))
        if not (filter or job.client):
            self._search = None
            views = self._fetch(client, [task_id(job.id, n + 1) for n in window if n < job.size])
            running = [task for task in _running_on(status, None) if job_of(task) == job.id]
            first = number_of(min(running)) - 1 if running else None
            return Tasks(views, self._requests, window.start, job.size, job, "", first)
        if self._search is None or self._search[0] != filter:
            self._search = filter, Search(lambda client: self._look(client, job, filter))
        search = self._search[1]
        search.step(client)
        views = self._fetch(client, search.found[window.start : window.stop])
        return Tasks(views, self._requests, window.start, len(search.found), job, search.remark)

    def glance(self, client: Client, status: Status, rows: int) -> Tasks:
        """Give the few that matter most: those that are running, then those that have just failed, then the next."""
        subject = self.subject
        if subject is None or subject.kind != JOB:
            ids = _running_on(status, subject)
            return Tasks(self._fetch(client, ids[:rows]), self._requests, 0, len(ids))
        job = client.job(int(subject.id))
        running = [task for task in _running_on(status, None) if job_of(task) == job.id]
        failed = [ParsedId.parse(notice.subject) for notice in reversed(status.failures)]
        ids = [*running, *(task_id(job.id, each.number or 0) for each in failed if each.job_number == job.id)]
        following = number_of(max(running)) if running else 0 if job.over else sum(job.counts[2:])
        first = max(1, min(following + 1, job.size - rows + 1))
        ids = list(dict.fromkeys([*ids, *(task_id(job.id, n) for n in range(first, min(job.size + 1, first + rows)))]))
        views = self._fetch(client, sorted(ids) if job.size <= rows else ids[:rows])
        return Tasks(views, self._requests, 0, job.size, job)

    def _look(self, client: Client, job: JobStatus, filter: str) -> Iterator[int | None]:
        """The head finds running and failed tasks by itself. Any other word has every task read."""
        only = next((word for word in filter.casefold().split() if word in (RUNNING, FAILED)), "")
        self._requests[job.id] = client.request(job)
        for task in client.tasks(job.id, only=only, log_ends=filter != only):
            yield task.listed_as if self._matches(filter, task) else None

    def _matches(self, filter: str, task: TaskView) -> bool:
        if not filter:
            return True
        inputs = inputs_text(task, self._requests[job_of(task.listed_as)])
        return matches(
            filter, task_text(task.id), task.state, task.node, inputs, metrics_text(task.metrics), last_words(task)
        )

    def _fetch(self, client: Client, ids: Sequence[int]) -> Sequence[TaskView]:
        for job in {job_of(id) for id in ids} - self._requests.keys():
            self._requests[job] = client.request(client.job(job))
        return client.query(GetTasks(ids), TaskPage).tasks if ids else ()


def _running_on(status: Status, node: Item | None) -> list[int]:
    nodes = (each for each in status.nodes if node is None or each.name == node.id)
    return sorted({worker.task for each in nodes for worker in each.workers if worker.task})


class Handles(NamedTuple):
    """These are some rows of a list of handles, each a task and one of its outputs."""

    outputs: Sequence[tuple[TaskView, int]]
    start: int
    length: int
    remark: str


class HandleSource:
    """This lists the handles of a job, or of all jobs from the latest on."""

    def __init__(self, job: int | None) -> None:
        self.filter = ""
        self.window = range(50)
        self._job = job
        self._search: tuple[str, Search[int]] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._search and self._search[1].is_first)

    def load(self, client: Client, _: Status) -> Handles:
        filter, window = self.filter, self.window
        if self._search is None or self._search[0] != filter:
            self._search = filter, Search(lambda client: self._look(client, filter))
        search = self._search[1]
        search.step(client)
        handles = search.found[window.start : window.stop]
        tasks = {task.id: task for task in client.query(GetTasks(list(map(task_of, handles))), TaskPage).tasks}
        outputs = [(task, handle - task.id) for handle in handles if (task := tasks.get(task_of(handle)))]
        return Handles(
            [each for each in outputs if not each[0].is_freed(each[1])], window.start, len(search.found), search.remark
        )

    def _look(self, client: Client, filter: str) -> Iterator[int | None]:
        for job in [client.job(self._job)] if self._job else client.jobs():
            yield None
            for task in () if client.request(job).is_command else client.tasks(job.id):
                for output in range(task.outputs):
                    texts = [(value.type, value.dtype, value.preview) for value in task.values[output : output + 1]]
                    is_listed = not task.is_freed(output) and matches(filter, handle_text(task.id + output), texts)
                    yield task.id + output if is_listed else None


class Log(NamedTuple):
    """This is a task with the end of its log, and the curves of its latest attempt."""

    task: TaskView | None  # A Python client may have let go of it.
    request: Request
    lines: Sequence[str]
    curves: dict[str, list[tuple[float, float]]]


class LogSource:
    """This follows one task."""

    def __init__(self, id: str) -> None:
        typed = ParsedId.parse(id)
        self._task = task_id(typed.job_number or 0, typed.number or 0)
        self._request: Request | None = None
        self._lines: deque[str] = deque(maxlen=_LOG_LINES)
        self._partial = b""
        self._printed = ReadAttempts(self._task, -1, -_FIRST_PIECES)
        self._sampled = ReadAttempts(attachments_of(self._task), -1)
        self._curves: dict[str, list[tuple[float, float]]] = {}

    def load(self, client: Client, _: Status) -> Log:
        task = None
        with contextlib.suppress(HandleNotFound):
            task = client.task(self._task)
        self._request = self._request or client.request(client.job(job_of(self._task)))
        self._read_log(client)
        self._read_curves(client)
        error = task.error.traceback or task.error.message if task and task.error else ""
        lines = [*self._lines, *_lines_of(self._partial)[: bool(self._partial)], *harmless(error).splitlines()]
        return Log(task, self._request, lines, {name: list(points) for name, points in self._curves.items()})

    def _read_log(self, client: Client) -> None:
        page = client.query(self._printed, OutputPage)
        if page.more and page.pieces:
            self._add(page)
            if (page := client.query(self._printed, OutputPage)).more:
                self._lines.append("[…] `clusterctl logs` has what is left out here")
                page, self._partial = client.query(ReadAttempts(self._task, -1, -_LATEST_PIECES), OutputPage), b""
        self._add(page)

    def _add(self, page: OutputPage) -> None:
        for run, pieces in itertools.groupby(page.pieces, lambda piece: piece.run):
            again = b"\n[it is running again]\n" * (self._printed.run not in (-1, run))
            whole, newline, rest = b"".join([self._partial, again, *(each.data for each in pieces)]).rpartition(b"\n")
            self._lines += _lines_of(b"\n".join(whole.rsplit(b"\n", _LOG_LINES)[-_LOG_LINES:])) if newline else ()
            self._partial, self._printed = last_version(rest)[-_LINE_BYTES:], self._printed._replace(run=run)
        if page.pieces:
            self._printed = self._printed._replace(part=page.pieces[-1].part)

    def _read_curves(self, client: Client) -> None:
        for piece in client.query(self._sampled, OutputPage).pieces:
            if piece.run != self._sampled.run:
                self._curves = {}
            self._sampled = self._sampled._replace(run=piece.run, part=piece.part)
            if piece.stream == METRICS:
                seconds, metrics = unpack(piece.data, Sample)
                for name, value in metrics_of(metrics).items():
                    if isinstance(value, int | float):
                        self._curves.setdefault(name, []).append((seconds, value))


def _lines_of(data: bytes) -> list[str]:
    return [harmless(line[:_LINE_BYTES]).expandtabs() for line in as_shown(data)]

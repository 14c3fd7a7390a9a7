"""A source fetches what one screen shows. It runs on the feed's thread, and asks only for the rows that are in view."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from clusterctl.cli.dashboard.rows import JOB, NODE, Selection, matches
from clusterctl.cli.views.jobs import count_of
from clusterctl.cli.views.lines import LogTail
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
from clusterctl.protocol.stored import CANCELLED, DONE, FAILED, METRICS, RUNNING, Sample
from clusterctl.sweep.request import Request

# A search goes on for this long between two refreshes, and stops when it has found this many.
_SEARCH_SECONDS = 0.2
_MOST_FOUND = 10_000
_LOG_LINES = 5000
_LINE_CHARACTERS = 4096
# A log is read from this many pieces before its end, and from this many if it grows faster than it can be read.
_FIRST_PIECES, _LATEST_PIECES = 2000, 16


class Search:
    """A search through something long, a little at a time, which is repeated after a rest.

    `begin` yields None for what does not match, so that the search can pause there too.
    """

    def __init__(self, begin: Callable[[Client], Iterator[int | None]]) -> None:
        self.found: list[int] = []
        self.is_incomplete = True  # Its first pass has yet to end.
        self._begin = begin
        self._candidates: Iterator[int | None] | None = None
        self._client: Client | None = None
        self._finding = self.found
        self._began = self._due = 0.0

    def step(self, client: Client) -> None:
        now = time.monotonic()
        if self._candidates is None or client is not self._client:
            if now < self._due:
                return
            self._candidates, self._client, self._began, self._finding = self._begin(client), client, now, []
            if self.is_incomplete:  # A later pass is shown only once it is whole.
                self.found = self._finding
        for each in self._candidates:
            if each is not None:
                self._finding.append(each)
            if len(self._finding) == _MOST_FOUND:
                break
            if time.monotonic() > now + _SEARCH_SECONDS:
                return
        self.found, self.is_incomplete, self._candidates = self._finding, False, None
        self._due = time.monotonic() + 10 * (time.monotonic() - self._began)

    @property
    def remark(self) -> str:
        if self.is_incomplete:
            return "searching…"
        return f"the first {_MOST_FOUND:,}" if len(self.found) == _MOST_FOUND else ""


class Tasks(NamedTuple):
    """Some rows of a list of tasks."""

    views: Sequence[TaskView]
    requests: dict[int, Request]
    start: int
    length: int
    job: JobStatus | None = None
    remark: str = ""
    first_running: int | None = None  # Its row.


class PagedSource:
    """The source of a list of any length. The screen sets `filter`, and `window` to the rows that it wants."""

    def __init__(self) -> None:
        self.filter = ""
        self.window = range(50)
        self._search: Search | None = None
        self._search_filter = ""

    @property
    def is_busy(self) -> bool:
        return bool(self._search and self._search.is_incomplete)

    def _searched(self, client: Client, filter: str, begin: Callable[[Client], Iterator[int | None]]) -> Search:
        """Take the search a step further, or begin another if the filter has changed."""
        if self._search is None or self._search_filter != filter:
            self._search, self._search_filter = Search(begin), filter
        self._search.step(client)
        return self._search


class TaskSource(PagedSource):
    """The tasks of a job, or those that are running on a node."""

    def __init__(self, subject: Selection | None) -> None:
        super().__init__()
        self.subject = subject
        self._requests: dict[int, Request] = {}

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
            return Tasks(views, self._requests, window.start, job.size, job, first_running=first)
        search = self._searched(client, filter, lambda client: self._look(client, job, filter))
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
        passed = 0 if job.over else count_of(job, DONE, FAILED, CANCELLED)
        if running:
            passed = number_of(max(running))
        first = max(1, min(passed + 1, job.size - rows + 1))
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


def _running_on(status: Status, node: Selection | None) -> list[int]:
    nodes = (each for each in status.nodes if node is None or each.name == node.id)
    return sorted({worker.task for each in nodes for worker in each.workers if worker.task})


class Handles(NamedTuple):
    """Some rows of a list of handles, each a task and one of its outputs."""

    outputs: Sequence[tuple[TaskView, int]]
    start: int
    length: int
    remark: str


class HandleSource(PagedSource):
    """The handles of a job, or of all jobs from the latest on."""

    def __init__(self, job: int | None) -> None:
        super().__init__()
        self._job = job

    def load(self, client: Client, _: Status) -> Handles:
        filter, window = self.filter, self.window
        search = self._searched(client, filter, lambda client: self._look(client, filter))
        handles = search.found[window.start : window.stop]
        tasks = {task.id: task for task in client.query(GetTasks(list(map(task_of, handles))), TaskPage).tasks}
        outputs = [(task, handle - task.id) for handle in handles if (task := tasks.get(task_of(handle)))]
        held = [(task, output) for task, output in outputs if not task.is_freed(output)]
        return Handles(held, window.start, len(search.found), search.remark)

    def _look(self, client: Client, filter: str) -> Iterator[int | None]:
        for job in [client.job(self._job)] if self._job else client.jobs():
            yield None
            if client.request(job).is_command:
                continue
            for task in client.tasks(job.id):
                for output in range(task.outputs):
                    texts = [(value.type, value.dtype, value.preview) for value in task.values[output : output + 1]]
                    is_listed = not task.is_freed(output) and matches(filter, handle_text(task.id + output), texts)
                    yield task.id + output if is_listed else None


class Log(NamedTuple):
    """A task with the end of its log, and the curves of its latest attempt."""

    task: TaskView | None  # A Python client may have let go of it.
    request: Request
    lines: Sequence[str]
    curves: dict[str, list[tuple[float, float]]]


class LogSource:
    """The log and the curves of one task, of which each load reads only what is new."""

    def __init__(self, id: str) -> None:
        typed = ParsedId.parse(id)
        self._task = task_id(typed.job_number or 0, typed.number or 0)
        self._request: Request | None = None
        self._tail = LogTail(_LOG_LINES, _LINE_CHARACTERS)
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
        lines = [line.expandtabs() for line in self._tail.lines()]
        if task and task.error:
            lines += harmless(task.error.traceback or task.error.message).splitlines()
        return Log(task, self._request, lines, {name: list(points) for name, points in self._curves.items()})

    def _read_log(self, client: Client) -> None:
        page = client.query(self._printed, OutputPage)
        if page.more and page.pieces:
            self._add(page)
            if (page := client.query(self._printed, OutputPage)).more:
                self._tail.add("\r[…] `clusterctl logs` has what is left out here\n".encode())
                page = client.query(ReadAttempts(self._task, -1, -_LATEST_PIECES), OutputPage)
        self._add(page)

    def _add(self, page: OutputPage) -> None:
        for run, pieces in itertools.groupby(page.pieces, lambda piece: piece.run):
            if self._printed.run not in (-1, run):
                self._tail.add(b"\n[it is running again]\n")
            self._tail.add(b"".join(piece.data for piece in pieces))
            self._printed = self._printed._replace(run=run, part=page.pieces[-1].part)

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

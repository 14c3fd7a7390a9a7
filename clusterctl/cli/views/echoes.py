"""Echoes: the ways to show what a job's tasks print while the job runs.

A task may run more than once, and only its last attempt's stdout is its result. A person can tell attempts apart by a
notice between them. A program that reads our stdout cannot, and what it has been given cannot be taken back.

So when stdout is no terminal, it gets only the last attempt's bytes, or else the command says so and exits 1. Holding
all output until its task ends would always be right, but nobody could then follow a long task through `tee`. It is held
only where another attempt is likely, as with --retries. Otherwise it is passed on at once, and checked at the end.
"""

import itertools
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Protocol

from clusterctl.cli.views import terminal
from clusterctl.cli.views.output import OutputFeed, Prefixer
from clusterctl.cli.views.printing import TaskPrinter
from clusterctl.cli.views.terminal import Screen
from clusterctl.client.api import Client
from clusterctl.protocol.client import JobStatus, TaskView
from clusterctl.protocol.ids import job_of, number_of, task_id, task_text
from clusterctl.protocol.stored import STDERR, STDOUT


class Echo(Protocol):
    """One way to show output as it arrives."""

    live: bool  # Whether it shows the output of tasks that are still running.

    def advance(self) -> None: ...

    def finish(self) -> bool:
        """Show the rest. Give false if stdout has been given something that is not part of the result."""


def echoes_for(client: Client, job: JobStatus, printer: TaskPrinter, *, logs: bool) -> list[Echo]:
    """Choose how a job is shown. Without `logs`, only results are: JSON, or the stdout of a job's one command."""
    request, screen = printer.request, printer.screen
    is_result = printer.stdout_is_result
    echoes: list[Echo] = []
    if printer.json:
        echoes.append(InOrder(client, job.id, printer.print_json, printed=request.is_command))
    if not request.many:
        if is_result or (logs and not request.is_command):
            echoes.insert(0, OneTask(client, screen, client.task(task_id(job.id, 1)), request.options.retries))
    elif logs and request.report.tag:
        must_wait = is_result and request.options.retries and not terminal.is_terminal(sys.stdout)
        if must_wait or job.borrows or request.cache or job.over:
            echoes.append(InOrder(client, job.id, printer.print_tagged))
        else:
            echoes.append(Tagged(client, screen, job.id, printer.tag, is_result=is_result))
    elif logs and is_result:
        echoes.append(InOrder(client, job.id, printer.print_output))
    return echoes


class InOrder:
    """An echo of each task once it and all before it have settled, and at the end of the rest."""

    live = False

    def __init__(self, client: Client, job: int, show: Callable[[TaskView], object], printed: bool = True) -> None:
        """`printed` says whether showing a task takes its output."""
        self._printed = printed
        self._client = client
        self._job = job
        self._show = show
        self._next = 1

    def advance(self) -> None:
        for task in self._client.tasks(self._job, self._next, settled=True, printed=self._printed):
            self._next = number_of(task.listed_as) + 1
            self._show(task)

    def finish(self) -> bool:
        for task in self._client.tasks(self._job, self._next, printed=self._printed):
            self._show(task)
        return True


class OneTask:
    """The echo of a job's only task. All that a function prints goes to stderr, since stdout is for its value."""

    live = True

    def __init__(self, client: Client, screen: Screen, task: TaskView, retries: int) -> None:
        self._client = client
        self._screen = screen
        self._task = task
        self._feed = OutputFeed(client, job_of(task.id), task.id)
        self._run = 0
        self._is_piped = task.is_command and not terminal.is_terminal(sys.stdout)
        self._holding = self._is_piped and bool(retries or task.history or task.settled)
        self._written = self._checksum = 0  # Of the bytes that stdout has been given.

    def advance(self) -> None:
        for piece in self._feed:
            if self._run not in (0, piece.run):
                self._screen.notice(f"task {task_text(piece.task)} is running again")
                self._holding = self._is_piped
            self._run = piece.run
            if piece.stream != STDOUT or not self._task.is_command:
                self._screen.write(STDERR, piece.data)
            elif not self._holding:
                self._written += len(piece.data)
                self._checksum = zlib.crc32(piece.data, self._checksum)
                self._screen.write(STDOUT, piece.data)

    def finish(self) -> bool:
        self.advance()
        task = self._client.task(self._task.id)
        if task.id != self._task.id:  # The cache has given it an earlier task's outcome.
            self._task, self._feed = task, OutputFeed(self._client, job_of(task.id), task.id)
            self._holding = self._is_piped
            self.advance()
        if not self._holding and not (self._is_piped and task.failed_attempts):
            return True
        return self._write_rest(task)

    def _write_rest(self, task: TaskView) -> bool:
        """Carry on with the last attempt's stdout, if that begins with all that has been written."""
        checksum = position = 0
        for data in self._stdout(task):
            checksum = zlib.crc32(data[: max(0, self._written - position)], checksum)
            position += len(data)
        if position < self._written or checksum != self._checksum:
            return False
        position = 0
        for data in self._stdout(task):
            self._screen.write(STDOUT, data[max(0, self._written - position) :])
            position += len(data)
        return True

    def _stdout(self, task: TaskView) -> Iterator[bytes]:
        return (piece.data for piece in self._client.printed(task, last_attempt=True) if piece.stream == STDOUT)


class Tagged:
    """An echo of every task's lines as they come, each after its task's tag."""

    live = True

    def __init__(
        self, client: Client, screen: Screen, job: int, tag: Callable[[TaskView], str], *, is_result: bool
    ) -> None:
        """Unless the tasks' stdout `is_result`, all goes to stderr."""
        self._client = client
        self._screen = screen
        self._tag = tag
        self._job = job
        self._page: dict[int, TaskView] = {}
        self._is_piped = is_result and not terminal.is_terminal(sys.stdout)
        self._feed = OutputFeed(client, job)
        self._lines = Prefixer(screen.write if is_result else lambda _, line: screen.write(STDERR, line))
        self._latest: dict[int, tuple[int, str]] = {}  # By task that has printed: its latest run, and its tag.
        self._first_writers: dict[int, int] = {}  # By task: the first of its runs that wrote to a piped stdout.

    def advance(self) -> None:
        for piece in self._feed:
            run, tag = self._latest.get(piece.task) or (piece.run, self._tag(self._task(piece.task)))
            if run != piece.run:
                self._screen.notice(f"task {task_text(piece.task)} ({tag}) is running again")
            self._latest[piece.task] = piece.run, tag
            if self._is_piped and piece.stream == STDOUT:
                self._first_writers.setdefault(piece.task, piece.run)
            self._lines.add(piece, tag)

    def finish(self) -> bool:
        self.advance()
        self._lines.flush()
        writers = self._first_writers
        if not writers:
            return True
        if any(run != self._latest[task][0] for task, run in writers.items()):
            return False
        # A later attempt may have printed nothing.
        tasks = (task for task in self._client.tasks(self._job) if task.id in writers)
        return not any(writers[task.id] <= event.run for task in tasks for event in task.failed_attempts)

    def _task(self, id: int) -> TaskView:
        """Look up a task with its neighbours, which are likely to print next."""
        if id not in self._page:
            self._page.clear()
            for task in itertools.islice(self._client.tasks(self._job, max(1, number_of(id) - 100)), 500):
                self._page[task.listed_as] = task
        return self._page.get(id) or self._client.task(id)

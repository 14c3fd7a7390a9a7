"""This shows a job while it runs: how far it is, and what its tasks print, live, tagged or a task at a time."""

import itertools
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from clusterctl.cli.views import terminal
from clusterctl.cli.views.terminal import Screen
from clusterctl.cli.views.wording import counts_text, whole_seconds
from clusterctl.client.api import Client
from clusterctl.protocol.client import JobStatus, OutputPiece, TaskView
from clusterctl.protocol.ids import job_of, number_of, task_id, task_text
from clusterctl.protocol.stored import STDERR, STDOUT
from clusterctl.sweep.request import Request

_QUIET_SECONDS = 0.3  # A job that is over sooner shows no progress.
_STALLED_SECONDS = 3.0  # With nothing running for this long, the reason is given.
_PLAIN_LINE_SECONDS = 10.0


class Echo(Protocol):
    """This is one way to show output as it arrives."""

    live: bool  # It says whether it has a use for output of tasks that are still running.

    def advance(self) -> None: ...

    def finish(self) -> bool:
        """Show the rest. Give false if stdout has been given something that is not part of the result."""


class OutputFeed:
    """Each iteration gives what a job or one task has printed since the last."""

    def __init__(self, client: Client, job: int, task: int = 0) -> None:
        self._client = client
        self._span = (task, task) if task else (task_id(job, 0), task_id(job + 1, 0) - 1)
        self._after = 0

    def __iter__(self) -> Iterator[OutputPiece]:
        newest = None
        while newest is None or self._after < newest:
            page = self._client.output(*self._span, self._after)
            # A task can print faster than this is read, and removing a job can lower the newest serial.
            newest = page.newest if newest is None else min(newest, page.newest)
            self._after = page.end
            yield from page.pieces

    def skip(self) -> int:
        """Pass over what there is so far, and give the serial where that ends."""
        self._after = self._client.output(0, 0, 0).newest
        return self._after


class Prefixer:
    """This puts a prefix before each line, and holds a line back until it is whole."""

    def __init__(self, write: Callable[[int, bytes], object]) -> None:
        self._write = write
        self._held: dict[tuple[int, int, int], tuple[bytes, bytearray]] = {}

    def add(self, piece: OutputPiece, prefix: str) -> None:
        key = piece.task, piece.run, piece.stream
        start, held = self._held.pop(key, (f"{prefix}\t".encode(), bytearray()))
        whole, newline, rest = piece.data.rpartition(b"\n")
        if newline:
            self._write(piece.stream, start + (held + whole).replace(b"\n", b"\n" + start) + newline)
            held.clear()
        held += rest
        if held:
            self._held[key] = start, held

    def add_all(self, pieces: Iterable[OutputPiece], prefix: str) -> None:
        for piece in pieces:
            self.add(piece, prefix)
        self.flush()

    def flush(self) -> None:
        for (_, _, stream), (start, held) in self._held.items():
            self._write(stream, start + held + b"\n")
        self._held.clear()


class InOrder:
    """This shows each task once it and all before it have settled, and at the end the rest."""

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


class Solo:
    """This shows the output of a job's only task. A function's all goes to stderr, since stdout is for its value."""

    live = True

    def __init__(self, client: Client, screen: Screen, task: TaskView, retries: int) -> None:
        self._client = client
        self._screen = screen
        self._task = task
        self._feed = OutputFeed(client, job_of(task.id), task.id)
        self._run = 0
        # A person can tell one attempt from the next, but a program must get the last one's stdout only.
        self._exact = task.is_command and not terminal.is_terminal(sys.stdout)
        self._holding = self._exact and bool(retries or task.history or task.settled)
        self._written = self._checksum = 0

    def advance(self) -> None:
        for piece in self._feed:
            if self._run not in (0, piece.run):
                self._screen.notice(f"task {task_text(piece.task)} is running again")
                self._holding = self._exact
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
        if task.id != self._task.id:  # It has been skipped for that earlier one.
            self._task, self._feed = task, OutputFeed(self._client, job_of(task.id), task.id)
            self._holding = self._exact
            self.advance()
        if not self._holding and not (self._exact and task.failed_attempts):
            return True
        checksum = position = 0
        for data in self._stdout(task):
            checksum = zlib.crc32(data[: max(0, self._written - position)], checksum)
            position += len(data)
        if position < self._written or checksum != self._checksum:
            return False
        position = 0
        for data in self._stdout(task):  # The last attempt began as the lost one did, so it can carry on from there.
            self._screen.write(STDOUT, data[max(0, self._written - position) :])
            position += len(data)
        return True

    def _stdout(self, task: TaskView) -> Iterator[bytes]:
        return (piece.data for piece in self._client.printed(task, last_attempt=True) if piece.stream == STDOUT)


class Tagged:
    """This shows every task's lines as they come, each after its task's tag."""

    live = True

    def __init__(self, client: Client, screen: Screen, job: int, tag: Callable[[TaskView], str], data: bool) -> None:
        """Without `data`, it all goes to stderr."""
        self._client = client
        self._screen = screen
        self._tag = tag
        self._job = job
        self._page: dict[int, TaskView] = {}
        self._exact = data and not terminal.is_terminal(sys.stdout)
        self._feed = OutputFeed(client, job)
        self._lines = Prefixer(screen.write if data else lambda _, line: screen.write(STDERR, line))
        self._tasks: dict[int, tuple[int, str]] = {}  # Each that has printed has its latest run and tag.
        self._spoken: dict[int, int] = {}  # Each that wrote to stdout has the first run that did.

    def advance(self) -> None:
        for piece in self._feed:
            run, tag = self._tasks.get(piece.task) or (piece.run, self._tag(self._task(piece.task)))
            if run != piece.run:
                self._screen.notice(f"task {task_text(piece.task)} ({tag}) is running again")
            self._tasks[piece.task] = piece.run, tag
            if self._exact and piece.stream == STDOUT:
                self._spoken.setdefault(piece.task, piece.run)
            self._lines.add(piece, tag)

    def finish(self) -> bool:
        self.advance()
        self._lines.flush()
        if any(run != self._tasks[task][0] for task, run in self._spoken.items()):
            return False
        tasks = (task for task in self._client.tasks(self._job) if task.id in self._spoken) if self._spoken else ()
        return not any(self._spoken[task.id] <= event.run for task in tasks for event in task.failed_attempts)

    def _task(self, id: int) -> TaskView:
        """Look up a task with its neighbours, which are likely to print next."""
        if id not in self._page:
            self._page.clear()
            for task in itertools.islice(self._client.tasks(self._job, max(1, number_of(id) - 100)), 500):
                self._page[task.listed_as] = task
        return self._page.get(id) or self._client.task(id)


class ProgressLine:
    """On a terminal this is a line that is redrawn, and elsewhere a plain line now and then."""

    def __init__(self, client: Client, screen: Screen, request: Request) -> None:
        self._client = client
        self._screen = screen
        self._request = request
        self._began = self._moved = self._spoke = time.monotonic()
        self._said: Sequence[int] = ()
        self._told = 0.0  # A transfer was last spoken of at this time.
        self._reason = ""
        self._settled = 0

    def show(self, status: JobStatus) -> None:
        now = time.monotonic()
        _, running, done, failed, cancelled = status.counts
        if running or done + failed + cancelled != self._settled:
            self._moved, self._reason, self._settled = now, "", done + failed + cancelled
        elif now - self._moved > _STALLED_SECONDS:
            self._moved = now
            self._explain(status)
        if now - self._began < _QUIET_SECONDS:
            return
        if self._screen.redraws:
            self._draw(status)
        elif status.transfer and now - self._told > _PLAIN_LINE_SECONDS and now - self._began > _STALLED_SECONDS:
            self._told = now
            self._screen.notice(f"job {status.id}: {status.transfer}")
        elif self._request.many and now - self._spoke > _PLAIN_LINE_SECONDS and status.counts != self._said:
            self._spoke, self._said = now, status.counts
            self._screen.notice(f"job {status.id}: {counts_text(status.counts)}{_time_left(status)}")

    def _explain(self, job: JobStatus) -> None:
        reason = next(iter(self._client.waiting_reasons(job, 1).values()), "")
        if reason and reason != self._reason and not self._screen.redraws:
            self._screen.notice(f"job {job.id} is waiting: {reason}")
        self._reason = reason

    def _draw(self, status: JobStatus) -> None:
        _, running, done, failed, cancelled = status.counts
        size, reason = sum(status.counts), f": {self._reason}" if self._reason else ""
        if status.transfer and not self._request.many:
            self._screen.draw(f"job {status.id}: {status.transfer}")
        elif self._request.many and size:
            parts = [f"{done + failed + cancelled:,}/{size:,}"]
            parts += [f"{failed:,} failed"] if failed else []
            parts += [status.transfer or (f"{running:,} running" if running else f"waiting{reason}")]
            text = f"job {status.id}: {', '.join(parts)}{_time_left(status)}"
            self._screen.draw(text, (done + status.progress) / size, (failed + cancelled) / size)
        elif running and self._request.is_command:  # The terminal is the command's.
            self._screen.erase()
        else:
            elapsed = whole_seconds(time.time() - status.created)
            progress = f", {status.progress:.0%}{_time_left(status)}" if status.progress else ""
            self._screen.draw(f"job {status.id}: {status.state}, {elapsed}{reason}{progress}")


def _time_left(status: JobStatus) -> str:
    return "" if status.seconds_left is None else f", {whole_seconds(status.seconds_left)} left"

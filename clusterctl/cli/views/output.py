"""Passing on what a job's tasks print while it runs: live, tagged, or a task at a time."""

import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from clusterctl.cli.views import terminal
from clusterctl.cli.views.tasks import TaskView
from clusterctl.cli.views.terminal import Screen
from clusterctl.client.api import Client, is_over
from clusterctl.protocol.ids import STEP, job_of, number_of, task_text
from clusterctl.protocol.model import STDERR, STDOUT
from clusterctl.record.reader import Piece, Record, span


class Echo(Protocol):
    live: bool  # Whether it has a use for output of tasks that are still running.

    def advance(self) -> None: ...

    def finish(self) -> bool:
        """False if stdout has been given something that is not part of the result."""


class Feed:
    """Each iteration gives what a job or one task has printed since the last."""

    def __init__(self, record: Record, job: int, task: int = 0) -> None:
        self._record = record
        self._span = (task, task + STEP - 1) if task else span(job)
        newest = record.last_serial()
        self._after = min(newest, (record.first_serial(*self._span) or newest + 1) - 1)

    def __iter__(self) -> Iterator[Piece]:
        newest = self._record.last_serial()
        for piece in self._record.output(*self._span, self._after):
            if piece.serial > newest:  # A task can print faster than this is read.
                break
            self._after = piece.serial
            yield piece
        self._after = newest

    def skip(self) -> int:
        """Pass over what there is so far, and give the serial where that ends."""
        self._after = self._record.last_serial()
        return self._after


class Prefixer:
    """Puts a prefix before each line, and holds a line back until it is whole."""

    def __init__(self, write: Callable[[int, bytes], object]) -> None:
        self._write = write
        self._held: dict[tuple[int, int, int], tuple[bytes, bytearray]] = {}

    def add(self, piece: Piece, prefix: str) -> None:
        key = piece.task, piece.run, piece.stream
        start, held = self._held.pop(key, (f"{prefix}\t".encode(), bytearray()))
        whole, newline, rest = piece.data.rpartition(b"\n")
        if newline:
            self._write(piece.stream, start + (held + whole).replace(b"\n", b"\n" + start) + newline)
            held.clear()
        held += rest
        if held:
            self._held[key] = start, held

    def add_all(self, pieces: Iterable[Piece], prefix: str) -> None:
        for piece in pieces:
            self.add(piece, prefix)
        self.flush()

    def flush(self) -> None:
        for (_, _, stream), (start, held) in self._held.items():
            self._write(stream, start + held + b"\n")
        self._held.clear()


class InOrder:
    """Shows each task once it and all before it have settled, and at the end the rest."""

    live = False

    def __init__(self, lookup: Client, job: int, show: Callable[[TaskView], object]) -> None:
        self._lookup = lookup
        self._job = job
        self._show = show
        self._next = 1

    def advance(self) -> None:
        for task in self._lookup.tasks(self._lookup.job(self._job), self._next):
            if not task.settled:
                return
            self._next = number_of(task.own.id) + 1
            self._show(task)

    def finish(self) -> bool:
        job = self._lookup.job(self._job)
        for task in self._lookup.tasks(job, self._next, None if is_over(job) else self._lookup.live(job.id)):
            self._show(task)
        return True


class Solo:
    """The output of a job's only task. A function's all goes to stderr, since stdout is for its value."""

    live = True

    def __init__(self, lookup: Client, screen: Screen, task: TaskView) -> None:
        self._lookup = lookup
        self._screen = screen
        self._task = task
        self._feed = Feed(lookup.record, job_of(task.id), task.id)
        self._run = 0
        # A person can tell one attempt from the next, but a program must get the last one's stdout only.
        self._exact = task.is_command and not terminal.is_terminal(sys.stdout)
        self._holding = self._exact and bool(task.original.spec.options.retries or task.history or task.settled)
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
        task = self._lookup.task(self._task.id)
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
        return (piece.data for piece in task.last_attempt(self._lookup.record) if piece.stream == STDOUT)


class Tagged:
    """Every task's lines as they come, each after its task's tag."""

    live = True

    def __init__(self, lookup: Client, screen: Screen, job: int, tag: Callable[[TaskView], str], data: bool) -> None:
        """Without `data`, it all goes to stderr."""
        self._lookup = lookup
        self._screen = screen
        self._tag = tag
        self._exact = data and not terminal.is_terminal(sys.stdout)
        self._feed = Feed(lookup.record, job)
        self._lines = Prefixer(screen.write if data else lambda _, line: screen.write(STDERR, line))
        self._tasks: dict[int, tuple[int, str]] = {}  # The latest run and the tag of each that has printed.
        self._spoken: dict[int, int] = {}  # The first run of each that wrote to stdout.

    def advance(self) -> None:
        for piece in self._feed:
            run, tag = self._tasks.get(piece.task) or (piece.run, self._tag(self._recorded(piece.task)))
            if run != piece.run:
                self._screen.notice(f"task {task_text(piece.task)} ({tag}) is running again")
            self._tasks[piece.task] = piece.run, tag
            if self._exact and piece.stream == STDOUT:
                self._spoken.setdefault(piece.task, piece.run)
            self._lines.add(piece, tag)

    def finish(self) -> bool:
        self.advance()
        self._lines.flush()
        return not any(
            run != self._tasks[task][0] or any(run <= event.run for event in self._recorded(task).failed_attempts)
            for task, run in self._spoken.items()
        )

    def _recorded(self, id: int) -> TaskView:
        task = self._lookup.record.task(id)
        assert task is not None
        return TaskView(task, task)

"""The `logs` command."""

import codecs
import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

from clusterctl.cli.clients import open_client
from clusterctl.cli.declaring import option
from clusterctl.cli.shared_flags import AnyId, ClusterName, Json
from clusterctl.cli.views import terminal
from clusterctl.cli.views.lines import last_lines
from clusterctl.cli.views.output import OutputFeed, Prefixer
from clusterctl.cli.views.wording import error_text
from clusterctl.client.api import Client
from clusterctl.errors import HandleNotFound, InvalidRequest
from clusterctl.protocol.client import JobStatus, OutputPiece, TaskView
from clusterctl.protocol.ids import ParsedId, task_id, task_text
from clusterctl.protocol.stored import FAILED, STDERR, STDOUT

_POLL_SECONDS = 0.2


def logs(
    id: AnyId = "last",
    follow: Annotated[bool, option("-f --follow", "Go on until it has finished.")] = False,
    failed: Annotated[bool, option("--failed", "Only the tasks that failed.")] = False,
    tail: Annotated[int | None, option("--tail N", "Only the last N lines of each task.", min=0, max=1 << 30)] = None,
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Print what a job or a task printed, or the log of a node or the head.

    Both streams of every attempt go to stdout. In a job with many tasks, each line comes after its task's id.

    $ clusterctl logs -f last
    $ clusterctl logs 7 --failed --tail 20
    """
    with open_client(cluster, patient=follow) as client:
        if not client.is_daemon(id):
            _TaskLogs(client, *_find(client, id), failed=failed, tail=tail, json=json).print(follow)
        elif failed:
            raise InvalidRequest(f"--failed picks among a job's tasks, and {id} is not a job")
        else:
            _print_daemon_log(client, id, follow=follow, tail=tail, json=json)


def _find(client: Client, text: str) -> tuple[JobStatus, int]:
    """Give the job and any task that an id names. The output of a Python client's task outlasts the task's record."""
    try:
        job, task, _ = client.find(text)
    except HandleNotFound:
        typed = ParsedId.parse(text)
        if not (job := client.find_job(typed.job)).client or typed.number is None:
            raise
        return job, task_id(job.id, typed.number)
    return job, task.id if task else 0


class _TaskLogs:
    """The printer of the output of a job, or of one task."""

    def __init__(
        self, client: Client, job: JobStatus, task: int, *, failed: bool, tail: int | None, json: bool
    ) -> None:
        self._client = client
        self._job, self._task = job, task
        self._failed = failed
        self._tail = tail
        self._json = json
        self._prefixed = not self._task and client.request(self._job).many
        self._lines = Prefixer(lambda _, data: sys.stdout.buffer.write(data))
        self._decoders: dict[tuple[int, int], codecs.IncrementalDecoder] = {}
        self._last = b"\n"  # The last byte that was written without a prefix.

    def print(self, follow: bool) -> None:
        if self._failed:
            if follow:
                self._follow(lambda: None)
            for task in self._tasks():
                if task.state == FAILED:
                    self._write_task(self._client.printed(task), task)
        elif follow:
            feed = OutputFeed(self._client, self._job.id, self._task)
            newest = feed.skip()
            for pieces, _ in self._outputs():
                self._write_tail(piece for piece in pieces if piece.serial <= newest)
            self._follow(lambda: self._write_all(feed))
            for task in self._tasks():
                self._write_error(task)
            self._lines.flush()
        else:
            for pieces, known in self._outputs():
                self._write_task(pieces, known)

    def _write_task(self, pieces: Iterable[OutputPiece], task: TaskView | None) -> None:
        self._write_tail(pieces)
        if task:
            self._write_error(task)
        self._lines.flush()

    def _tasks(self) -> Iterator[TaskView]:
        if not self._task:
            yield from self._client.tasks(self._job.id, printed=True)
            return
        with contextlib.suppress(HandleNotFound):  # Its Python client has let go of it.
            yield self._client.task(self._task)

    def _outputs(self) -> Iterator[tuple[Iterable[OutputPiece], TaskView | None]]:
        """Give what each task has printed, with the task unless its Python client has let go of it."""
        client = self._client
        if not self._job.client:
            yield from ((client.printed(task), task) for task in self._tasks())
            return
        known = {task.id: task for task in self._tasks() if task.error}
        for id in sorted({*known, *(piece.task for piece in OutputFeed(client, self._job.id, self._task))}):
            yield client.attempts(id), known.get(id)

    def _follow(self, advance: Callable[[], object]) -> None:
        def has_ended() -> bool:
            return bool(self._task) and all(task.settled for task in self._tasks())

        if not has_ended():
            sys.stdout.flush()
            for _ in self._client.watch(self._job, printing=not self._failed):
                advance()
                sys.stdout.flush()
                if has_ended():
                    break
        advance()

    def _write_tail(self, pieces: Iterable[OutputPiece]) -> None:
        self._write_all(pieces if self._tail is None else last_lines(pieces, self._tail))

    def _write_all(self, pieces: Iterable[OutputPiece]) -> None:
        for piece in pieces:
            self._write(piece)

    def _write_error(self, task: TaskView) -> None:
        """A function's traceback is what it would have printed last. With --failed, any error is worth a line."""
        if (error := task.error) and (error.traceback or self._failed) and self._tail != 0:
            self._lines.flush()
            text = terminal.harmless(error.traceback.rstrip() or f"error: {error_text(error)}")
            start = "" if self._last == b"\n" else "\n"
            self._write_tail([OutputPiece(0, task.id, 0, 0, STDERR, f"{start}{text}\n".encode())])

    def _write(self, piece: OutputPiece) -> None:
        if self._json:
            key = piece.task, piece.stream
            decoder = self._decoders.pop(key, None) or codecs.getincrementaldecoder("utf-8")("replace")
            text, stream = decoder.decode(piece.data), "stdout" if piece.stream == STDOUT else "stderr"
            if decoder.getstate()[0]:  # The piece ends in the middle of a character.
                self._decoders[key] = decoder
            terminal.print_json({"id": task_text(piece.task), "stream": stream, "text": text})
        elif self._prefixed:
            self._lines.add(piece, task_text(piece.task))
        elif piece.data:
            sys.stdout.buffer.write(piece.data)
            self._last = piece.data[-1:]


def _print_daemon_log(client: Client, name: str, *, follow: bool, tail: int | None, json: bool) -> None:
    def write(lines: Iterable[bytes]) -> None:
        for line in lines:
            text = line.decode(errors="replace")
            if json:
                terminal.print_json({"id": name, "stream": "stderr", "text": text})
            else:
                sys.stdout.write(terminal.harmless(text))
        sys.stdout.flush()

    offset = 0

    def lines() -> Iterator[bytes]:
        """Give the lines that have been added since the last time."""
        nonlocal offset
        unfinished = b""
        while (page := client.log(name, offset)).data:
            offset = page.end
            *whole, unfinished = (unfinished + page.data).split(b"\n")
            yield from (line + b"\n" for line in whole)
        if unfinished:
            yield unfinished

    write(lines() if tail is None else deque(lines(), tail))
    while follow and (client.address.has_head() or client.address.is_resumable()):
        time.sleep(_POLL_SECONDS)
        write(lines())

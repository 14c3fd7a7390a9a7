"""Reading what tasks have printed: as it comes, whole, or only its end. `lines.py` cuts it into lines."""

from collections.abc import Callable, Iterable, Iterator

from clusterctl.cli.views.lines import LogTail
from clusterctl.cli.views.terminal import clipped
from clusterctl.client.api import Client
from clusterctl.protocol.client import OutputPiece, TaskView
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.stored import STDERR, STDOUT

_END_LINES = 10
# This many lines are kept in order to find those, since a log may end in blank ones.
_KEPT_LINES = 100
_LINE_COLUMNS = 300


def printed_text(client: Client, task: TaskView) -> dict[str, str]:
    """Give the stdout and the stderr of a task's last attempt, under those names."""
    data = {STDOUT: bytearray(), STDERR: bytearray()}
    for piece in client.printed(task, last_attempt=True):
        data[piece.stream] += piece.data
    return {"stdout": data[STDOUT].decode(errors="replace"), "stderr": data[STDERR].decode(errors="replace")}


def log_end(client: Client, task: TaskView) -> list[str]:
    """Give the last lines that a task's last attempt printed."""
    tail = LogTail(_KEPT_LINES, 2 * _LINE_COLUMNS)
    for piece in client.printed(task, last_attempt=True):
        tail.add(piece.data)
    text = "\n".join(tail.lines()).rstrip()
    return [clipped(line, _LINE_COLUMNS) for line in text.split("\n")[-_END_LINES:]] if text else []


class OutputFeed:
    """The output of a job or of one task. Each iteration gives what has been printed since the last."""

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
    """A writer that puts a prefix before each line, and holds a line back until it is whole."""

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

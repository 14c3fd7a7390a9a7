"""Tasks' output on our own two streams and, on a terminal, a line of progress below it."""

import contextlib
import os
import sys

from clusterctl.cli import terminal
from clusterctl.cli.reporting.tasks import STDERR, STDOUT

_ERASE = "\r\x1b[K"
_BAR_COLUMNS = 30
_PLAIN, _DIM, _GREEN, _RED = "\x1b[0m", "\x1b[2m", "\x1b[32m", "\x1b[31m"


class Screen:
    """Only a failure to write stdout is raised: a job must not suffer for a reader of its progress that has gone."""

    def __init__(self) -> None:
        self.redraws = terminal.is_terminal(sys.stderr)
        self._one_device = self.redraws and terminal.is_terminal(sys.stdout)
        self._drawn = False
        self._mid_line = False

    def __enter__(self) -> "Screen":
        return self

    def __exit__(self, *_: object) -> None:
        self.erase()

    def write(self, stream: int, data: bytes) -> None:
        if not data:
            return
        self.erase()
        if stream != STDOUT or self._one_device:
            self._mid_line = not data.endswith(b"\n")
        if stream == STDOUT:
            sys.stdout.buffer.write(data)
            return
        sys.stdout.flush()  # Keeps the order where both streams go to one place.
        with contextlib.suppress(OSError):
            sys.stderr.buffer.write(data)
            sys.stderr.flush()

    def notice(self, text: str) -> None:
        self.write(STDERR, b"\n" * self._mid_line)
        self.erase()
        sys.stdout.flush()
        with contextlib.suppress(OSError):
            terminal.notice(text)

    def draw(self, text: str, done: float | None = None, failed: float = 0.0) -> None:
        """Replace the line of progress. `done` and `failed` are shares of a bar, which comes first."""
        if not self.redraws or self._mid_line:
            return
        with contextlib.suppress(OSError):
            room = terminal.size(sys.stderr)[0] - 1
            text = terminal.clipped(terminal.one_line(text), room)
            columns = min(_BAR_COLUMNS, room // 4, room - terminal.width(text) - 1)
            bar = f"{_bar(columns, done, failed)} " if done is not None and columns >= 5 else ""
            self._drawn = True
            print(f"\r{bar}{text}\x1b[K", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._drawn:
            self._drawn = False
            with contextlib.suppress(OSError):
                print(_ERASE, end="", file=sys.stderr, flush=True)


def _bar(columns: int, done: float, failed: float) -> str:
    settled = int((done + failed) * columns)
    bad = min(settled, max(1, int(failed * columns))) if failed else 0
    full, empty = "█░" if "utf" in sys.stderr.encoding.lower() else "#."
    if os.environ.get("NO_COLOR"):
        return full * settled + empty * (columns - settled)
    return f"{_GREEN}{full * (settled - bad)}{_RED}{full * bad}{_PLAIN}{_DIM}{empty * (columns - settled)}{_PLAIN}"

"""`report` passes a task's progress and metrics to its node, from the runner or from any process below it.

Each metric goes down a named pipe as a line of JSON, which is short enough to arrive whole. The pipe has a name, since
a descriptor would not reach the children of a program that closes those it does not know. Like printed output, it is
read before the next task starts.
"""

import contextlib
import json
import operator
import os
import sys
import threading
import time
from typing import Any

from clusterctl.base import attempts
from clusterctl.base.limits import METRIC_CHARACTERS, METRICS_PER_ATTEMPT

# Reports that follow each other more closely are merged.
_MERGE_SECONDS = 0.1
_LARGEST_INTEGER = 1 << 63


def report(progress: float | None = None, **metrics: object) -> None:
    """Set the running task's progress, from 0 to 1, and its metrics. Outside a task this does nothing."""
    if _sender.pipe is None:
        folder = attempts.node_folder()
        _sender.pipe = folder and attempts.pipe_path(folder, os.environ[attempts.RUNNER])
    if _sender.pipe:
        _sender.add(metrics if progress is None else {"progress": progress, **metrics})


class _Sender:
    """Writes metrics at once, or else by a timer. That is no daemon thread, so a process that exits waits for it.

    A pool's process may be killed, or outlive the attempt, so it always writes at once and waits for room in the pipe.
    """

    def __init__(self) -> None:
        self.pipe: str | None = None  # It is empty outside a task.
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._unsent: dict[str, object] = {}
        self._timer: threading.Timer | None = None
        self._next = 0.0

    def add(self, metrics: dict[str, object]) -> None:
        with self._lock:
            unsent = self._unsent
            for name, value in metrics.items():
                if name in unsent or len(unsent) < METRICS_PER_ATTEMPT:
                    unsent[name] = value if type(value) is float else _plain(value)
            if self._timer:
                return
            attempts.on_end.add(self._finish)
            if (wait := self._next - time.monotonic()) > 0:
                with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
                    timer = threading.Timer(wait, self._send)
                    timer.daemon = False
                    timer.start()
                    self._timer = timer
                    return
            self._send()

    def _send(self) -> None:
        with self._lock:
            unsent, self._unsent, self._timer = self._unsent, {}, None
            is_pooled = "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None
            self._next = 0.0 if is_pooled else time.monotonic() + _MERGE_SECONDS
            with contextlib.suppress(OSError):  # A node that has gone, or is behind, must not hold up the task.
                descriptor = os.open(self.pipe or "", os.O_WRONLY | os.O_NONBLOCK)
                try:
                    os.set_blocking(descriptor, is_pooled)
                    for name, value in unsent.items():
                        os.write(descriptor, json.dumps([_cut(name), value]).encode() + b"\n")
                finally:
                    os.close(descriptor)

    def _finish(self) -> None:
        """Send the rest, before it could be taken for the next attempt's."""
        if timer := self._timer:
            timer.cancel()
            timer.join()
            self._send()
        self._next = 0.0


def _plain(value: Any) -> object:
    """Make a number of whatever is one, such as a tensor of one element, and a short text of anything else."""
    if value is None or type(value) is bool:
        return value
    if isinstance(value, str | bytes):
        return _cut(value if isinstance(value, str) else repr(value[:METRIC_CHARACTERS]))
    with contextlib.suppress(Exception):
        if abs(whole := operator.index(value)) < _LARGEST_INTEGER:
            return whole
    with contextlib.suppress(Exception):
        return float(value.item() if hasattr(value, "item") else value)
    import reprlib

    shortener = reprlib.Repr()  # It cuts in the middle, and must not do so where the halves of a secret would show.
    shortener.maxstring = shortener.maxother = 3 * METRIC_CHARACTERS
    try:
        return _cut(shortener.repr(value))
    except Exception:
        return f"<{type(value).__name__}>"


def _cut(text: str) -> str:
    return text if len(text) <= METRIC_CHARACTERS else text[: METRIC_CHARACTERS - 1] + "…"


_sender = _Sender()

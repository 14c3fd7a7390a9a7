"""A runner carries out a task of `--cache` in a forked copy of itself, which it traces (`protocol/cache.py`)."""

import atexit
import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence

from clusterctl.base import ptrace, system
from clusterctl.data.sightings import LISTED, PROBED, READ, STATTED, WRITTEN
from clusterctl.data.touches import ARRIVED, UNSEEN, Touches
from clusterctl.protocol.cache import Touched
from clusterctl.protocol.codec import Message, Vocabulary, encode
from clusterctl.protocol.runner import REPORT_KINDS
from clusterctl.runner.frozen import sitecustomize

_USES = {
    ptrace.PROBE: [PROBED],
    ptrace.STAT: [STATTED],
    ptrace.RUN: [READ],
    ptrace.LIST: [LISTED],
    ptrace.WRITE: [WRITTEN],
    ptrace.MOVE: [READ, WRITTEN],
    ptrace.ARRIVE: [ARRIVED],
    ptrace.UNKNOWN: [UNSEEN],
}
# The copy looks for these paths, to tell its tracer where the task's own work begins and ends.
_BEGIN, _END = b"/dev/null/begin", b"/dev/null/end"


def run_traced(run: Callable[[], Sequence[Message]]) -> list[Message]:
    """Give what the copy touched, and then the reports that `run` gave in it. If it dies, so does this process."""
    touches, is_working, stops = Touches(), False, []
    began, began_ns = time.monotonic_ns(), time.time_ns()
    with tempfile.TemporaryFile() as reports:
        # A task that is being stopped may still save its work, for which it needs its tracer.
        before = signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
        if not (tracee := ptrace.Tracee()).pid:
            signal.signal(signal.SIGTERM, before)
            _run_in_fork(run, reports.fileno())
        for verb, path, flags in tracee.uses(lambda: bool(stops)):
            if path in (_BEGIN, _END):
                is_working = path == _BEGIN
            elif is_working and verb == ptrace.OPEN:
                touches.note_open(path, flags)
            elif is_working:
                for use in _USES[verb]:
                    touches.note(path, use)
        signal.signal(signal.SIGTERM, before)
        reports.seek(0)
        if stops:
            _end_as(-signal.SIGTERM)
        if not (data := reports.read()):
            _end_as(tracee.status or 0)
    seen = list(touches.first.values()) if tracee.is_traced else None
    return [Touched(seen, began, time.monotonic_ns(), began_ns), *Vocabulary(*REPORT_KINDS).decode(data)]


@contextlib.contextmanager
def tasks_work() -> Iterator[None]:
    """Mark the block as the task's own work, whose touches count."""
    os.path.exists(_BEGIN)
    try:
        yield
    finally:
        os.path.exists(_END)


def _run_in_fork(run: Callable[[], Sequence[Message]], reports: int) -> None:
    try:
        system.adopt_orphans()
        sitecustomize.ask_by_name()
        data = encode(run())
        with tasks_work():
            atexit._run_exitfuncs()
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        with open(reports, "wb") as file:
            file.write(data)
    finally:
        os._exit(0)


def _end_as(status: int) -> None:
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(abs(status))

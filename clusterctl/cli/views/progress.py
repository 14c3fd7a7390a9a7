"""Waiting for a job, and showing how far it is."""

import itertools
import time
from collections.abc import Iterator, Sequence

from clusterctl.base.limits import EXIT_SECONDS
from clusterctl.base.units import format_duration
from clusterctl.cli.views import terminal
from clusterctl.cli.views.tasks import TaskView
from clusterctl.cli.views.terminal import Screen
from clusterctl.cli.views.wording import counts_text, whole_seconds
from clusterctl.client.api import Client, is_over
from clusterctl.core.rows import JobRow
from clusterctl.errors import ClusterUnavailable
from clusterctl.protocol.client import JobStatus, Watch
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.model import RUNNING, WAITING
from clusterctl.sweep.request import Request

# However short the tasks are, a job's progress wakes its watcher no more often than this, besides twice a second.
_WAKES = 20
_QUIET_SECONDS = 0.3  # A job that is over sooner shows no progress.
_STALLED_SECONDS = 3.0  # With nothing running for this long, the reason is given.
_PLAIN_LINE_SECONDS = 10.0
# Of the tasks that the head has loaded, those further back than this have all but certainly started.
_LOADED_TASKS = 10_000


def watch(lookup: Client, job: JobRow, printing: bool, timeout: float | None = None) -> Iterator[JobStatus]:
    """Yields until the job is over, also when anything is printed if `printing`. May raise `TimeoutError`."""
    if is_over(job) and (time.time() - job.finished > EXIT_SECONDS or not lookup.folder.head()):
        return  # Until then, its runners may still be finishing what it left for their exit.
    began = last_alive = time.monotonic()
    counts, printed = job.counts, 0 if printing else -1
    while True:
        size, settled = sum(counts), sum(counts[2:])
        enough = max(settled, min(size - 1, settled + size // _WAKES))
        left = None if timeout is None else began + timeout - time.monotonic()
        status = lookup.insist(Watch(job.id, enough, printed), JobStatus, left)
        if status.state not in (WAITING, RUNNING):
            if status.warning:
                terminal.notice(status.warning)
            return
        yield status
        counts, printed, now = status.counts, status.printed if printing else -1, time.monotonic()
        if timeout is not None and now - began > timeout:
            raise TimeoutError
        if status.live_nodes:
            last_alive = now
        elif now - last_alive > status.start_timeout:
            raise ClusterUnavailable(
                f"cluster {lookup.folder.name} has had no live node for {format_duration(status.start_timeout)}\n"
                f"Job {job.id} stays queued. `{lookup.command('status')}` shows what happened to the nodes."
            )


def wait_for_task(lookup: Client, handle: int) -> TaskView:
    for _ in watch(lookup, lookup.job(job_of(handle)), printing=False):
        if (task := lookup.task(handle)).settled:
            return task
    return lookup.task(handle)


def waiting_reasons(lookup: Client, job: JobRow, most: int) -> dict[int, str]:
    """Why each of the job's first few tasks that wait does so."""
    live = lookup.live(job.id) or {}
    tasks = lookup.tasks(job, 1 if job.owner else max(1, job.fed - _LOADED_TASKS), live)
    ids = [task.id for task in itertools.islice((each for each in tasks if each.state == WAITING), most)]
    found = (lookup.live(job.id, ids) or {}) if ids else {}
    return {id: task.reason for id, task in found.items() if task.state == WAITING and task.reason}


class ProgressLine:
    """A line that is redrawn on a terminal. Elsewhere, a plain line now and then."""

    def __init__(self, lookup: Client, screen: Screen, request: Request) -> None:
        self._lookup = lookup
        self._screen = screen
        self._request = request
        self._began = self._moved = self._spoke = time.monotonic()
        self._said: Sequence[int] = ()
        self._reason = ""
        self._settled = 0

    def show(self, status: JobStatus) -> None:
        now = time.monotonic()
        _, running, done, failed, cancelled = status.counts
        if running or done + failed + cancelled != self._settled:
            self._moved, self._reason, self._settled = now, "", done + failed + cancelled
        elif now - self._moved > _STALLED_SECONDS:
            self._moved = now
            self._explain(status.id)
        if now - self._began < _QUIET_SECONDS:
            return
        if self._screen.redraws:
            self._draw(status)
        elif self._request.many and now - self._spoke > _PLAIN_LINE_SECONDS and status.counts != self._said:
            self._spoke, self._said = now, status.counts
            self._screen.notice(f"job {status.id}: {counts_text(status.counts)}{_time_left(status)}")

    def _explain(self, job: int) -> None:
        reason = next(iter(waiting_reasons(self._lookup, self._lookup.job(job), 1).values()), "")
        if reason and reason != self._reason and not self._screen.redraws:
            self._screen.notice(f"job {job} is waiting: {reason}")
        self._reason = reason

    def _draw(self, status: JobStatus) -> None:
        _, running, done, failed, cancelled = status.counts
        size, reason = sum(status.counts), f": {self._reason}" if self._reason else ""
        if self._request.many and size:
            parts = [f"{done + failed + cancelled:,}/{size:,}"]
            parts += [f"{failed:,} failed"] if failed else []
            parts += [f"{running:,} running" if running else f"waiting{reason}"]
            text = f"job {status.id}: {', '.join(parts)}{_time_left(status)}"
            self._screen.draw(text, done / size, (failed + cancelled) / size)
        elif running and self._request.is_command:  # The terminal is the command's.
            self._screen.erase()
        else:
            elapsed = whole_seconds(time.time() - status.created)
            self._screen.draw(f"job {status.id}: {status.state}, {elapsed}{reason}")


def _time_left(status: JobStatus) -> str:
    return "" if status.seconds_left is None else f", {whole_seconds(status.seconds_left)} left"

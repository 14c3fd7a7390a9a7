"""How far a job has come, on stderr."""

import time
from collections.abc import Sequence

from clusterctl.cli.views.jobs import count_of
from clusterctl.cli.views.terminal import Screen
from clusterctl.cli.views.wording import counts_text, whole_seconds
from clusterctl.client.api import Client
from clusterctl.protocol.client import JobStatus
from clusterctl.protocol.stored import CANCELLED, DONE, FAILED, RUNNING
from clusterctl.sweep.request import Request

_QUIET_SECONDS = 0.3  # A job that is over sooner shows no progress.
_STALLED_SECONDS = 3.0  # With nothing running for this long, the reason is given.
_PLAIN_LINE_SECONDS = 10.0


class ProgressLine:
    """On a terminal a line that is redrawn, and elsewhere a plain line now and then."""

    def __init__(self, client: Client, screen: Screen, request: Request) -> None:
        self._client = client
        self._screen = screen
        self._request = request
        self._began = self._moved_at = self._counts_told_at = time.monotonic()
        self._transfer_told_at = 0.0
        self._counts_told: Sequence[int] = ()
        self._reason = ""  # Why the job waits, once it has stalled.
        self._settled = 0

    def show(self, job: JobStatus) -> None:
        now, settled = time.monotonic(), count_of(job, DONE, FAILED, CANCELLED)
        if count_of(job, RUNNING) or settled != self._settled:
            self._moved_at, self._reason, self._settled = now, "", settled
        elif now - self._moved_at > _STALLED_SECONDS:
            self._moved_at = now
            self._explain(job)
        if now - self._began < _QUIET_SECONDS:
            return
        if self._screen.redraws:
            self._draw(job)
        else:
            self._tell(job, now)

    def _tell(self, job: JobStatus, now: float) -> None:
        if job.transfer and now - self._transfer_told_at > _PLAIN_LINE_SECONDS and now - self._began > _STALLED_SECONDS:
            self._transfer_told_at = now
            self._screen.notice(f"job {job.id}: {job.transfer}")
        elif (
            self._request.many and now - self._counts_told_at > _PLAIN_LINE_SECONDS and job.counts != self._counts_told
        ):
            self._counts_told_at, self._counts_told = now, job.counts
            self._screen.notice(f"job {job.id}: {counts_text(job.counts)}{_time_left(job)}")

    def _explain(self, job: JobStatus) -> None:
        reason = next(iter(self._client.waiting_reasons(job, 1).values()), "")
        if reason and reason != self._reason and not self._screen.redraws:
            self._screen.notice(f"job {job.id} is waiting: {reason}")
        self._reason = reason

    def _draw(self, job: JobStatus) -> None:
        _, running, done, failed, cancelled = job.counts
        reason = f": {self._reason}" if self._reason else ""
        if job.transfer and not self._request.many:
            self._screen.draw(f"job {job.id}: {job.transfer}")
        elif self._request.many and job.size:
            parts = [f"{self._settled:,}/{job.size:,}"]
            if failed:
                parts.append(f"{failed:,} failed")
            parts.append(job.transfer or (f"{running:,} running" if running else f"waiting{reason}"))
            text = f"job {job.id}: {', '.join(parts)}{_time_left(job)}"
            self._screen.draw(text, (done + job.progress) / job.size, (failed + cancelled) / job.size)
        elif running and self._request.is_command:  # The terminal is the command's.
            self._screen.erase()
        else:
            elapsed = whole_seconds(time.time() - job.created)
            progress = f", {job.progress:.0%}{_time_left(job)}" if job.progress else ""
            self._screen.draw(f"job {job.id}: {job.state}, {elapsed}{reason}{progress}")


def _time_left(job: JobStatus) -> str:
    return "" if job.seconds_left is None else f", {whole_seconds(job.seconds_left)} left"

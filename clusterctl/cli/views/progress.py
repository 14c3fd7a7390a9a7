"""This shows how far a job is."""

import time
from collections.abc import Sequence

from clusterctl.cli.views.terminal import Screen
from clusterctl.cli.views.wording import counts_text, whole_seconds
from clusterctl.client.api import Client
from clusterctl.protocol.client import JobStatus
from clusterctl.sweep.request import Request

_QUIET_SECONDS = 0.3  # A job that is over sooner shows no progress.
_STALLED_SECONDS = 3.0  # With nothing running for this long, the reason is given.
_PLAIN_LINE_SECONDS = 10.0


class ProgressLine:
    """On a terminal this is a line that is redrawn, and elsewhere a plain line now and then."""

    def __init__(self, client: Client, screen: Screen, request: Request) -> None:
        self._client = client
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
            self._explain(status)
        if now - self._began < _QUIET_SECONDS:
            return
        if self._screen.redraws:
            self._draw(status)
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

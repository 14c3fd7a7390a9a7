"""How an attempt is doing: what its processes use, and what it has reported.

A task may report thousands of times a second. So only the latest value of each metric is kept, the head is told at most
once in each heartbeat, and the points of the curves lie further apart as the attempt ages.
"""

import contextlib
import json
from collections.abc import Callable

from clusterctl.base.limits import HEARTBEAT_SECONDS, METRICS_PER_ATTEMPT
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.node import UNMEASURED, Activity, Done, Usage
from clusterctl.protocol.stored import Metric, Sample

# The points of a curve lie this share of the attempt's age apart, so that a day of it has under 2,000.
_CURVE_SPACING = 0.005
# An attempt is first measured at this age, and then whenever that has doubled, but at least this often.
_FIRST_SECONDS, _LONGEST_SECONDS = 0.2, 1.0


class AttemptActivity:
    """One attempt's activity. Only one that reports, or runs for long enough to be measured, has any."""

    def __init__(self, mask: Callable[[str], str]) -> None:
        self._mask = mask
        self.usage = UNMEASURED
        self.measure_at = _FIRST_SECONDS  # Like all times here, this is an age of the attempt.
        self._metrics: dict[str, Metric] = {}
        self._unplotted: dict[str, Metric] = {}
        self._partial = b""
        self._plot_at = self._tell_at = 0.0
        self._has_news = False
        self._fetching = ""

    def on_fetching(self, path: str) -> None:
        if path != self._fetching:
            self._fetching, self._has_news = path, True

    def on_measured(self, cpu_seconds: float, size: int, age: float) -> None:
        self.raise_to(Usage(cpu_seconds, size))
        self.measure_at, self._has_news = age + min(age, _LONGEST_SECONDS), True

    def raise_to(self, seen: Usage) -> None:
        self.usage = _highest(self.usage, seen)

    def on_reported(self, data: bytes) -> None:
        """Take in what `report` has written. Any process of the task could have written something else."""
        *lines, self._partial = (self._partial[-4096:] + data).split(b"\n")
        for line in lines:
            with contextlib.suppress(Malformed, ValueError, OverflowError, RecursionError):
                name, value = unpack(pack(json.loads(line)), Metric)
                metric = Metric(self._mask(name), self._mask(value) if isinstance(value, str) else value)
                if metric.name in self._metrics or len(self._metrics) < METRICS_PER_ATTEMPT:
                    self._metrics[metric.name] = self._unplotted[metric.name] = metric
                    self._has_news = True

    def next_point(self, age: float, last: bool = False) -> Sample | None:
        """Give what has been reported since the last point of the curves, if another is due."""
        if not self._unplotted or (age < self._plot_at and not last):
            return None
        metrics, self._unplotted, self._plot_at = self._unplotted, {}, age * (1 + _CURVE_SPACING)
        return Sample(age, list(metrics.values()))

    def news(self, run: int, task: int, age: float) -> Activity | None:
        """Give the head's next message, if one is due."""
        if not self._has_news or age < self._tell_at:
            return None
        self._has_news, self._tell_at = False, age + HEARTBEAT_SECONDS
        return Activity(run, task, self.usage, list(self._metrics.values()), self._fetching)

    def added_to(self, done: Done) -> Done:
        """A runner counts CPU time exactly, unless it was killed, but knows only the largest process."""
        usage = _highest(done.usage, self.usage)
        if done.usage.peak_bytes:
            usage = usage._replace(cpu_seconds=done.usage.cpu_seconds)
        return done._replace(usage=usage, metrics=list(self._metrics.values()))


def _highest(one: Usage, other: Usage) -> Usage:
    return Usage._make(map(max, one, other))


def is_due(activity: AttemptActivity | None, age: float) -> bool:
    """Say whether an attempt of that age is to be measured."""
    return age >= (activity.measure_at if activity else _FIRST_SECONDS)

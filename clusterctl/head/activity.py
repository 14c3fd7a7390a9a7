"""The latest news of each running attempt: what it has used and reported. None of it is recorded."""

from typing import NamedTuple

from clusterctl.core.scheduler import Scheduler
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.node import Activity
from clusterctl.protocol.stored import progress_in


class Outlook(NamedTuple):
    """The sum of what a job's running tasks have said of themselves."""

    cpu_seconds: float = 0.0
    peak_bytes: int = 0
    progress: float = 0.0  # In tasks.
    slowest: float | None = None  # At its own pace, the last of them ends in this many seconds.
    fetching: str = ""  # Which file one of them waits for.


class _ProgressPoint(NamedTuple):
    """An attempt had come this far at that time. One that goes on from a checkpoint does not begin at 0."""

    progress: float
    at: float


class Activities:
    """An activity counts for as long as its attempt is its task's current one."""

    def __init__(self, core: Scheduler) -> None:
        self._view = core.view
        self._latest: dict[int, dict[int, Activity]] = {}  # By job, and then by task.
        self._paces: dict[int, tuple[_ProgressPoint, _ProgressPoint]] = {}  # Each run's first and latest.

    def on_activity(self, activity: Activity, node: str) -> None:
        if self._view.node_running(activity.task, activity.run) != node:
            return
        self._latest.setdefault(job_of(activity.task), {})[activity.task] = activity
        if (progress := progress_in(activity.metrics)) is not None:
            now = _ProgressPoint(progress, self._view.now)
            first, latest = self._paces.get(activity.run, (now, now))
            if progress < latest.progress:  # It has begun another phase.
                first = now
            self._paces[activity.run] = first, latest if progress == latest.progress else now

    def of(self, task: int) -> Activity | None:
        activity = self._latest.get(job_of(task), {}).get(task)
        return activity if activity and self._view.node_running(task, activity.run) else None

    def outlook(self, job: int) -> Outlook:
        if not (current := self._current(job)):
            return Outlook()
        paces = [self._paces[each.run] for each in current if each.run in self._paces]
        ends = [
            latest.at + (1 - latest.progress) * (latest.at - first.at) / (latest.progress - first.progress)
            for first, latest in paces
            if latest.progress > first.progress
        ]
        return Outlook(
            cpu_seconds=sum(each.usage.cpu_seconds for each in current),
            peak_bytes=max(each.usage.peak_bytes for each in current),
            progress=sum(latest.progress for _, latest in paces),
            slowest=max(0.0, max(ends) - self._view.now) if ends else None,
            fetching=next((f"sending {each.fetching}" for each in current if each.fetching), ""),
        )

    def tidy(self) -> None:
        """Forget the attempts that have ended."""
        current = {job: activities for job in self._latest if (activities := self._current(job))}
        self._latest = {job: {each.task: each for each in activities} for job, activities in current.items()}
        runs = {each.run for activities in current.values() for each in activities}
        self._paces = {run: pace for run, pace in self._paces.items() if run in runs}

    def _current(self, job: int) -> list[Activity]:
        return [each for each in self._latest.get(job, {}).values() if self._view.node_running(each.task, each.run)]

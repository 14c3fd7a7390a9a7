"""The fields of a job (`fields.py`)."""

import time
from typing import Any

from clusterctl.base.units import format_duration
from clusterctl.cli.views.fields import USAGE_FIELDS, Field, Fields
from clusterctl.cli.views.terminal import clipped
from clusterctl.cli.views.wording import clock, counts_json, counts_text, whole_seconds
from clusterctl.protocol.client import JobStatus
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.stored import DONE, FAILED, STATES


def count_of(job: JobStatus, *states: str) -> int:
    """Count the job's tasks that are in those states."""
    return sum(job.counts[STATES.index(state)] for state in states)


def share_done(job: JobStatus) -> float:
    return (count_of(job, DONE, FAILED) + job.progress) / job.size if job.size else 0.0


def job_standing(job: JobStatus) -> str:
    """Give a job's state for people, to whom a pause matters more."""
    return "paused" if job.steering.paused and not job.over else job.state


def timing(job: JobStatus, now: float) -> str:
    """Say how long a job took, has left or has run. `now` is by the head's clock."""
    if job.over:
        return f"took {format_duration(job.finished - job.created)}"
    if job.seconds_left is not None:
        return f"{whole_seconds(job.seconds_left)} left"
    return f"for {whole_seconds(now - job.created)}"


def ended_text(job: JobStatus) -> str:
    """Count the tasks that have run to their end, like `120/300`."""
    return f"{count_of(job, DONE, FAILED):,}/{job.size:,}"


def _ended_with_share(job: JobStatus) -> str:
    return f"{ended_text(job)} ({share_done(job):.0%})" if job.progress else ended_text(job)


JOB_FIELDS = Fields[JobStatus](
    Field("id", "ID", lambda job: job.id, is_amount=True),
    Field("name", "NAME", lambda job: job.name or None),
    Field("state", "", lambda job: job.state),
    Field("tasks", "", lambda job: counts_json(job.counts), lambda counts: counts_text(list(counts.values()))),
    Field("what", "WHAT", lambda job: job.what),
    # `inspect` shows these two times in the job's history.
    Field("submitted", "SUBMITTED", lambda job: job.created, clock, in_full=lambda _: ""),
    Field("finished", "", lambda job: job.finished or None, in_full=lambda _: ""),
    *USAGE_FIELDS,
    Field("paused", "", lambda job: job.steering.paused, lambda paused: "yes" if paused else ""),
    Field("priority", "", lambda job: job.steering.priority),
    Field("max_parallel", "", lambda job: job.steering.max_parallel),
    Field("parent", "", lambda job: task_text(job.parent) if job.parent else None),
    # Only tables have the rest.
    Field("standing", "STATE", job_standing),
    Field("label", "WHAT", lambda job: clipped(job.name or job.what, 44)),
    Field("done", "DONE", lambda job: f"{count_of(job, DONE):,}/{job.size:,}", is_amount=True),
    Field("failed", "FAILED", lambda job: count_of(job, FAILED) or None, "{:,}".format, is_amount=True),
    Field("ended", "TASKS", _ended_with_share, is_amount=True),
    Field("age", "TIME", lambda job: (job.finished or time.time()) - job.created, format_duration, is_amount=True),
)
JOB_KEYS = (
    "id name state tasks what submitted finished cpu_seconds peak_bytes paused priority max_parallel parent".split()
)


def job_json(job: JobStatus) -> dict[str, Any]:
    return JOB_FIELDS.json(job, *JOB_KEYS)

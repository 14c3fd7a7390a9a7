"""Several commands share these phrases and JSON objects."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from clusterctl.base.units import format_duration
from clusterctl.protocol.client import JobStatus, WorkerStatus
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.model import CANCELLED, DONE, FAILED, RUNNING, STATES, WAITING, Error


def clock(at: float) -> str:
    today = time.localtime(at)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if today else "%Y-%m-%d %H:%M", time.localtime(at))


def counts_text(counts: Sequence[int]) -> str:
    """Sum up counts, like `47 done, 3 failed`."""
    by_state = dict(zip(STATES, counts, strict=True))
    order = DONE, FAILED, CANCELLED, RUNNING, WAITING
    return ", ".join(f"{by_state[state]:,} {state}" for state in order if by_state[state]) or "no tasks"


def indented(lines: Iterable[str], margin: str = "  ") -> Iterator[str]:
    return (margin + line for text in lines for line in text.splitlines())


def error_text(error: Error) -> str:
    """The type says much of a task's own exception. Our own errors are sentences."""
    if error.kind != "raised":
        return error.message or error.type
    return f"{error.type}: {error.message}" if error.message else error.type


def origin(error: Error) -> str:
    """Say where an error began, like `task 7.3 on lab1`."""
    return f"task {task_text(error.task)}" + (f" on {error.node}" if error.node else "")


def whole_seconds(seconds: float) -> str:
    """Spell a time that is redrawn, where fractions would only flicker."""
    return format_duration(max(1, round(seconds)))


def counts_json(counts: Sequence[int]) -> dict[str, int]:
    return dict(zip(STATES, counts, strict=True))


def job_json(job: JobStatus) -> dict[str, Any]:
    return {
        "id": job.id,
        "name": job.name or None,
        "state": job.state,
        "tasks": counts_json(job.counts),
        "what": job.what,
        "submitted": job.created,
        "finished": job.finished or None,
    } | ({"parent": task_text(job.parent)} if job.parent else {})


def worker_json(worker: WorkerStatus) -> dict[str, Any]:
    return {"index": worker.number, "pid": worker.pid, "task": worker.task and task_text(worker.task)}

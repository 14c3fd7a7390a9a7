"""Several commands share these phrases and JSON objects."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from clusterctl.base.limits import MIB
from clusterctl.base.units import format_duration, format_size
from clusterctl.protocol.client import JobStatus, WorkerStatus
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.stored import CANCELLED, DONE, FAILED, RUNNING, STATES, WAITING, Error

# Machines have more than this for each CPU, so smaller tasks cannot crowd one, and --memory could only kill them.
_SMALL_TASK_BYTES = 128 * MIB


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


def usage_json(cpu_seconds: float, peak_bytes: int) -> dict[str, Any]:
    """Without a peak, nothing was measured."""
    return {"cpu_seconds": round(cpu_seconds, 6) if peak_bytes else None, "peak_bytes": peak_bytes or None}


def usage_text(job: JobStatus, reserved: int) -> str:
    """Say what a job's tasks have used. Suggest a --memory if large tasks had none, or if theirs was far too much."""
    if not job.peak_bytes:
        return ""
    cpu, peak = format_duration(job.cpu_seconds), format_size(job.peak_bytes)
    if job.state != DONE:  # A task that has not run to its end may need any amount more.
        return f"CPU time {cpu}; the largest task got as far as {peak} of memory"
    text = f"CPU time {cpu}; the largest task had {peak} of memory"
    if not reserved and job.peak_bytes > _SMALL_TASK_BYTES:
        return f"{text}, so try --memory {_fitting(job.peak_bytes)} to keep a node from running more than fit"
    if reserved > 4 * max(job.peak_bytes, _SMALL_TASK_BYTES):
        return f"{text}, so try --memory {_fitting(job.peak_bytes)} to let a node run more at once"
    return text


def higher_limit(job: JobStatus, limit: int) -> str:
    """Spell a --memory to try after a kill. A killed task's peak is only the least that it needs."""
    return _fitting(max(job.peak_bytes, limit * 3 // 2))


def _fitting(peak_bytes: int) -> str:
    """Spell a round size that leaves a fifth more."""
    wanted = math.ceil(1.2 * peak_bytes / MIB)
    step = max(16, 1 << max(0, wanted.bit_length() - 4))
    mib = math.ceil(wanted / step) * step
    return f"{mib / 1024:g}G" if mib % 256 == 0 and mib >= 1024 else f"{mib}M"


def job_standing(job: JobStatus) -> str:
    """Give a job's state for people, to whom a pause matters more."""
    return "paused" if job.steering.paused and not job.over else job.state


def job_json(job: JobStatus) -> dict[str, Any]:
    return {
        "id": job.id,
        "name": job.name or None,
        "state": job.state,
        "tasks": counts_json(job.counts),
        "what": job.what,
        "submitted": job.created,
        "finished": job.finished or None,
        **usage_json(job.cpu_seconds, job.peak_bytes),
        **job.steering._asdict(),
        "parent": task_text(job.parent) if job.parent else None,
    }


def worker_json(worker: WorkerStatus) -> dict[str, Any]:
    return {"index": worker.number, "pid": worker.pid, "task": worker.task and task_text(worker.task)}

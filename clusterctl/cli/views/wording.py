"""Phrases that several commands share."""

import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence

from clusterctl.base.limits import MIB
from clusterctl.base.units import format_duration, format_size
from clusterctl.protocol.client import JobStatus
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.stored import CANCELLED, DONE, FAILED, RUNNING, STATES, WAITING, Error

# Machines have more than this for each CPU, so smaller tasks cannot crowd one, and --memory could only kill them.
_SMALL_TASK_BYTES = 128 * MIB

STATE_PHRASES = {
    WAITING: "is waiting",
    RUNNING: "is running",
    DONE: "is done",
    FAILED: "failed",
    CANCELLED: "was cancelled",
}


def clock(at: float) -> str:
    today = time.localtime(at)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if today else "%Y-%m-%d %H:%M", time.localtime(at))


def counts_text(counts: Sequence[int], order: Sequence[str] = (DONE, FAILED, CANCELLED, RUNNING, WAITING)) -> str:
    """Sum up counts, like `47 done, 3 failed`."""
    by_state = counts_json(counts)
    return ", ".join(f"{by_state[state]:,} {state}" for state in order if by_state[state]) or "no tasks"


def counts_json(counts: Sequence[int]) -> dict[str, int]:
    return dict(zip(STATES, counts, strict=True))


def indented(lines: Iterable[str], margin: str = "  ") -> Iterator[str]:
    return (margin + line for text in lines for line in text.splitlines())


def first_few(items: Sequence[object], most: int, rest: str = ", and {:,} more", between: str = ", ") -> str:
    """List items, like `a, b, and 3 more`. `rest` is the format for how many are left out."""
    text = between.join(map(str, items[:most]))
    return text + rest.format(len(items) - most) if len(items) > most else text


def near(path: str) -> str:
    """Spell a path from the current folder, if it is in that."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def error_text(error: Error) -> str:
    """Spell an error. A task's own exception needs its type, while our own messages are whole sentences."""
    if error.kind != "raised":
        return error.message or error.type
    return f"{error.type}: {error.message}" if error.message else error.type


def origin(error: Error) -> str:
    """Say where an error began, like `task 7.3 on lab1`."""
    return f"task {task_text(error.task)}" + (f" on {error.node}" if error.node else "")


def whole_seconds(seconds: float) -> str:
    """Spell a time that is redrawn, where fractions would only flicker."""
    return format_duration(max(1, round(seconds)))


def usage_text(job: JobStatus, reserved: int) -> str:
    """Say what a job's tasks have used. Suggest a --memory if large tasks had none, or if theirs was far too much."""
    if not job.peak_bytes:
        return ""
    cpu, peak = format_duration(job.cpu_seconds), format_size(job.peak_bytes)
    if job.state != DONE:  # A task that has not run to its end may need any amount more.
        return f"CPU time {cpu}; the largest task got as far as {peak} of memory"
    text = f"CPU time {cpu}; the largest task had {peak} of memory"
    if not reserved and job.peak_bytes > _SMALL_TASK_BYTES:
        return f"{text}, so try --memory {_size_to_fit(job.peak_bytes)} to keep a node from running more than fit"
    if reserved > 4 * max(job.peak_bytes, _SMALL_TASK_BYTES):
        return f"{text}, so try --memory {_size_to_fit(job.peak_bytes)} to let a node run more at once"
    return text


def higher_limit(job: JobStatus, limit: int) -> str:
    """Spell a --memory to try after a kill. A killed task's peak is only the least that it needs."""
    return _size_to_fit(max(job.peak_bytes, limit * 3 // 2))


def _size_to_fit(peak_bytes: int) -> str:
    """Spell a round size that leaves a fifth more."""
    wanted = math.ceil(1.2 * peak_bytes / MIB)
    step = max(16, 1 << max(0, wanted.bit_length() - 4))
    mib = math.ceil(wanted / step) * step
    return f"{mib / 1024:g}G" if mib % 256 == 0 and mib >= 1024 else f"{mib}M"

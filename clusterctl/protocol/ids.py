"""Ids of tasks, handles and specs, packed into one integer as job | number | output.

A task's id is the id of its first handle, so `task + n` is its n-th output.
"""

import re
from typing import NamedTuple

from clusterctl.base.limits import OUTPUTS_PER_TASK
from clusterctl.errors import InvalidRequest

STEP = OUTPUTS_PER_TASK  # From one task's id to the next.
VALUE, PARCEL = "v-", "g-"  # How the keys of those begin.
_JOB_SHIFT = 41
_JOBS = 1 << 22
_NUMBERS = (1 << _JOB_SHIFT) // STEP


def task_id(job: int, number: int) -> int:
    return (job << _JOB_SHIFT) + number * STEP


def job_of(id: int) -> int:
    return id >> _JOB_SHIFT


def number_of(id: int) -> int:
    return id // STEP % _NUMBERS


def task_of(handle: int) -> int:
    return handle & -STEP


def task_text(id: int) -> str:
    return f"{job_of(id)}.{number_of(id)}"


def handle_text(handle: int) -> str:
    return f"{task_text(handle)}:{handle % STEP}"


def value_key(run: int, output: int) -> str:
    """The name of a large or resident value."""
    return f"{VALUE}{run}-{output}"


def parcel_prefix(spec: int) -> str:
    """Of the keys of all that a gang's ranks pass to each other."""
    return f"{PARCEL}{spec}-"


class ParsedId(NamedTuple):
    """An id as a user typed it: `7`, `last.3` or `nightly.3:0`."""

    job: str
    number: int | None
    output: int | None

    @classmethod
    def parse(cls, text: str) -> "ParsedId":
        match = re.fullmatch(r"(.*?)(?:\.([0-9]{1,18})(?::([0-9]{1,18}))?)?", text, re.DOTALL)
        assert match is not None
        job, number, output = match.groups()
        typed = cls(job, None if number is None else int(number), None if output is None else int(output))
        if (typed.number or 0) >= _NUMBERS or (typed.output or 0) >= STEP or (typed.job_number or 0) >= _JOBS:
            raise InvalidRequest(f"{text} never existed in this cluster")
        return typed

    @property
    def job_number(self) -> int | None:
        return int(self.job[:20]) if self.job.isascii() and self.job.isdigit() else None

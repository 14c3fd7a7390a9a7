"""The ids of tasks, handles and specs, and the keys of values.

An id is one integer, packed as job | number | output. A task's id is the id of its first handle, so `task + n` is its
n-th output. A key is text, and its prefix says what kind of thing it names.
"""

import re
from typing import NamedTuple

from clusterctl.base.limits import OUTPUTS_PER_TASK
from clusterctl.errors import InvalidRequest

STEP = OUTPUTS_PER_TASK  # The distance from one task's id to the next.
_VALUE, _PER_WORKER, _COLLECTIVE = "v-", "each-", "g-"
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


def attachments_of(task: int) -> int:
    """Return the id under which a task's attachments are recorded, apart from what it printed."""
    return task + 1


def task_text(id: int) -> str:
    return f"{job_of(id)}.{number_of(id)}"


def handle_text(handle: int) -> str:
    return f"{task_text(handle)}:{handle % STEP}"


def value_key(run: int, output: int) -> str:
    """Return the key of a large or resident value that an attempt has made."""
    return f"{_VALUE}{run}-{output}"


def is_value_key(key: str) -> bool:
    return key.startswith(_VALUE)


def per_worker_key(task: int) -> str:
    """Return the key under which each runner holds its own part of a per-worker value."""
    return f"{_PER_WORKER}{task}"


def per_worker_task(key: str) -> int | None:
    """Return the task of the per-worker value with this key, or None if the key is of another kind."""
    digits = key.removeprefix(_PER_WORKER)
    return int(digits) if digits != key and digits.isdigit() else None


def collective_prefix(spec: int) -> str:
    """Return how the keys of all the messages between the ranks of a gang begin."""
    return f"{_COLLECTIVE}{spec}-"


def collective_key(spec: int, gang: int, rank: int, number: int) -> str:
    """Return the key of a rank's n-th message to the next rank, in one attempt at a gang."""
    return f"{collective_prefix(spec)}{gang}-{rank}-{number}"


def is_collective_key(key: str) -> bool:
    return key.startswith(_COLLECTIVE)


def collective_spec(key: str) -> int | None:
    """Return the spec of the gang that a key or prefix belongs to, or None if the key is of another kind."""
    digits = key.removeprefix(_COLLECTIVE).partition("-")[0]
    return int(digits) if is_collective_key(key) and digits.isdigit() else None


def is_key_prefix(key: str) -> bool:
    """Return whether this entry of a `Free` stands for all the keys that begin with it."""
    return key.endswith("-")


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
        parsed = cls(job, None if number is None else int(number), None if output is None else int(output))
        if (parsed.number or 0) >= _NUMBERS or (parsed.output or 0) >= STEP or (parsed.job_number or 0) >= _JOBS:
            raise InvalidRequest(f"{text} never existed in this cluster")
        return parsed

    @property
    def job_number(self) -> int | None:
        """Return the job's number, or None if the job was given by name."""
        return int(self.job[:20]) if self.job.isascii() and self.job.isdigit() else None

"""Jobs and workers as JSON objects, which `status` has from the head and other commands from the record."""

from collections.abc import Sequence
from typing import Any

from clusterctl.core.rows import JobRow, job_state
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.questions import JobStatus, WorkerStatus
from clusterctl.protocol.work import STATES


def counts_json(counts: Sequence[int]) -> dict[str, int]:
    return dict(zip(STATES, counts, strict=True))


def job_json(job: JobRow | JobStatus) -> dict[str, Any]:
    return {
        "id": job.id,
        "name": job.name or None,
        "state": job.state if isinstance(job, JobStatus) else job_state(job.counts, job.open),
        "tasks": counts_json(job.counts),
        "what": job.what,
        "submitted": job.created,
        "finished": job.finished or None,
    }


def worker_json(worker: WorkerStatus) -> dict[str, Any]:
    return {"index": worker.number, "pid": worker.pid, "task": worker.task and task_text(worker.task)}

"""What a job has waited for: other jobs, handles and its stream, and what those waited for."""

import itertools

from clusterctl.core.rows import JobRow
from clusterctl.data.outputs import anchored, invocation_for
from clusterctl.protocol.ids import job_of, task_of
from clusterctl.protocol.stored import ALIAS, Output
from clusterctl.record.reader import Record, TaskRecord


def awaited_jobs(record: Record, job: int) -> set[int]:
    """Give the jobs that one has waited for, wholly or in part, and those whose results they have kept."""
    jobs = [job]
    for id in jobs:
        tasks, earlier = _awaited(record, id)
        lenders = (lender for other in earlier for lender in other.borrows)
        jobs += sorted({*(job_of(task.id) for task in tasks), *(other.id for other in earlier), *lenders} - {*jobs})
    return set(jobs[1:])


def awaited_outputs(record: Record, job: int) -> list[Output] | None:
    """Give the outputs of all that work by their absolute paths, or None if there was none. This reads every task."""
    outputs: list[Output] = []
    jobs = [job]
    for id in jobs:
        tasks, earlier = _awaited(record, id)
        wholly = (record.tasks(other) for other in earlier if has_files(record, other))
        others = {other.id for other in earlier}
        for task in map(record.original, itertools.chain(tasks, *wholly)):
            others.add(job_of(task.id))
            if task.spec.files:
                invocation = invocation_for(task.spec, task.call.payload)
                outputs += [*anchored(invocation.outputs, task.spec.environment.folder), *invocation.awaits]
        jobs += sorted(others.difference(jobs))
    row = record.job(job)
    return outputs if jobs[1:] or (row and row.after) else None


def has_files(record: Record, job: JobRow) -> bool:
    return bool(job.borrows) or any(spec.files for spec in record.specs(job.id).values())


def _awaited(record: Record, id: int) -> tuple[list[TaskRecord], list[JobRow]]:
    """Give the tasks and the whole jobs that a job from the command line waits for. All its tasks wait for the same."""
    job = record.job(id)
    if job is None or job.owner:
        return [], []
    first = next((task for task in record.tasks(job) if task.spec.kind != ALIAS), None)
    earlier = list(filter(None, map(record.job, job.after)))
    if first is None:
        return [], earlier
    if (stream := first.spec.options.stream) is not None:
        earlier += (other for other in record.overlapping(job) if _is_in(record, other, stream))
    tasks = filter(None, (record.task(task_of(handle)) for handle in first.call.inputs))
    return list(tasks), [other for other in earlier if other.id != id]


def _is_in(record: Record, job: JobRow, stream: str) -> bool:
    return not job.owner and any(spec.options.stream == stream for spec in record.specs(job.id).values())

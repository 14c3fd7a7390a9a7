"""This finds in the record what a job has waited for: other jobs, handles and its stream, and what those waited for."""

from collections.abc import Generator, Iterator

from clusterctl.base.limits import BATCH_CALLS
from clusterctl.core.rows import JobRow
from clusterctl.data.outputs import anchored, invocation_for
from clusterctl.protocol.ids import job_of, task_of
from clusterctl.protocol.stored import ALIAS, Output
from clusterctl.record.reader import Record, TaskRecord


def awaited_outputs(record: Record, job: int) -> Generator[None, None, list[Output] | None]:
    """Give the outputs of all that work by their absolute paths, or None if there was none."""
    outputs: list[Output] = []
    visited, unvisited, count = {job}, [job], 0
    while unvisited:
        for count, task in enumerate(map(record.original, _awaited(record, unvisited.pop())), start=count + 1):  # noqa: B020
            if task.spec.files:
                invocation = invocation_for(task.spec, task.call.payload)
                outputs += [*anchored(invocation.outputs, task.spec.environment.folder), *invocation.awaits]
            if job_of(task.id) not in visited:
                visited.add(job_of(task.id))
                unvisited.append(job_of(task.id))
            if count % BATCH_CALLS == 0:
                yield
    row = record.job(job)
    return outputs if count or (row and row.after) else None


def _awaited(record: Record, id: int) -> Iterator[TaskRecord]:
    """Give the tasks that a job from the command line has waited for itself. All of its own wait for the same."""
    job = record.job(id)
    first = (
        next((task for task in record.tasks(job) if task.spec.kind != ALIAS), None) if job and not job.owner else None
    )
    if job is None or first is None:
        return
    yield from filter(None, (record.task(task_of(handle)) for handle in first.call.inputs))
    earlier = list(filter(None, map(record.job, job.after)))
    if (stream := first.spec.options.stream) is not None:
        overlapping = (other for other in record.jobs() if not other.finished or other.finished > job.created)
        earlier += (other for other in overlapping if other.created <= job.created and _is_in(record, other, stream))
    for other in earlier:
        tasks = record.tasks(other)
        has_files = other.borrows or any(spec.files for spec in record.specs(other.id).values())
        yield from tasks if has_files else filter(None, [next(tasks, None)])


def _is_in(record: Record, job: JobRow, stream: str) -> bool:
    return not job.owner and any(spec.options.stream == stream for spec in record.specs(job.id).values())

"""The closing words of a job's report: how it ended, what became of its files, and what to do next."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator

from clusterctl.base.units import format_duration
from clusterctl.cli.views.failures import Failures
from clusterctl.cli.views.jobs import count_of
from clusterctl.cli.views.printing import TaskPrinter
from clusterctl.cli.views.terminal import counted, harmless
from clusterctl.cli.views.wording import (
    STATE_PHRASES,
    counts_json,
    counts_text,
    error_text,
    first_few,
    higher_limit,
    near,
    usage_text,
)
from clusterctl.client.api import Client
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import JobStatus, TaskView
from clusterctl.protocol.ids import job_of, task_text
from clusterctl.protocol.stored import CANCELLED, DONE, FAILED, STDERR, Error
from clusterctl.sweep.request import NamedFileStamp, Request

_CONFLICTS_NAMED = 20


def job_summary(client: Client, job: JobStatus, request: Request, table: str) -> Iterator[str]:
    """Sum up a job of many tasks. `table` is the file that has its results, if any."""
    if job.client:
        yield "a Python client's tasks are listed only while their handles are held"
    counts, more_memory = job.counts, []
    if count_of(job, FAILED, CANCELLED):
        failures = Failures(client.tasks(job.id))
        if "memory" in failures.kinds:
            more_memory = _more_memory(job, request)
        if not job.client:  # The job may have moved on while its tasks were read.
            counts = failures.counts
        yield from failures.lines(client, request)
    if job.over and job.peak_bytes:
        yield usage_text(job, request.options.memory)

    line = f"job {job.id}: {counts_text(counts)}"
    if request.cache and job.borrows and (cached := sum(job_of(task.id) != job.id for task in client.tasks(job.id))):
        line += f" ({cached:,} cached)"
    line += f" in {format_duration(job.finished - job.created)}" if job.over else ", so it is not finished"
    yield f"{line}; the table is in {near(table)}" if table else line

    if job.over and job.state != DONE and request.folder and not job.parent:
        logs = (
            f"`{client.command('logs', job.id, '--failed')}` shows the failed logs.\n"
            if counts_json(counts)[FAILED]
            else ""
        )
        yield f"Next:\n{logs}`{client.command('retry', job.id, *more_memory)}` runs what has not succeeded."


def report_failure(client: Client, job: JobStatus, printer: TaskPrinter, task: TaskView, error: Error) -> int:
    """Say how a job's only task failed, and give the exit status for that."""
    screen = printer.screen
    if error.traceback:
        screen.write(STDERR, f"{harmless(error.traceback).rstrip()}\n".encode())
    # A command that has explained itself keeps a redirected stderr to itself, unless we have advice to add.
    has_exited = task.is_command and error.kind == "exited" and error.status
    has_explained = has_exited and any(piece.stream == STDERR for piece in client.printed(task, last_attempt=True))
    if not has_explained or "\n" in error.message or printer.json or screen.redraws:
        advice = _retry_advice(client, job, printer.request, error)
        screen.notice(f"error: task {task_text(task.id)} {_how_it_failed(task, error)}: {error_text(error)}\n{advice}")
    if error.kind == "timeout" and not error.derived:
        return 124
    return error.status if task.is_command and error.status else 1


def _how_it_failed(task: TaskView, error: Error) -> str:
    if error.derived:
        return f"did not run, since {task_text(error.task)} failed"
    where = f" on {task.node}" if task.node and task.attempts else ""
    tries = f" after {task.attempts} attempts" if task.attempts > 1 else ""
    return STATE_PHRASES[task.state] + where + tries


def _retry_advice(client: Client, job: JobStatus, request: Request, error: Error) -> str:
    if error.kind == "cancelled":
        when = ", once that job has been retried" if error.derived and job.after else ""
        return f"`{client.command('retry', job.id)}` runs it again{when}."
    if error.kind == "memory" and not error.derived and (more := _more_memory(job, request)):
        return f"`{client.command('retry', job.id, *more)}` runs it with a higher limit."
    return ""


def _more_memory(job: JobStatus, request: Request) -> list[str]:
    """Give the option for a retry of tasks that went over their --memory."""
    limit = request.options.memory
    return ["--memory", higher_limit(job, limit)] if limit and request.folder else []


def changed_files(client: Client, job: JobStatus, request: Request, landed: Collection[str]) -> Iterator[str]:
    """Point out the files that a command names and that changed while it ran, other than those it has `landed`."""
    if not (job.over and request.is_command):
        return
    for then in request.stamps:
        now = NamedFileStamp.of(then.path)
        if now == then or then.path in landed:
            continue
        if _earlier_jobs_ended(client, job) < now.modified_ns / 1e9 <= job.finished:
            yield f"{near(then.path)} changed while job {job.id} ran, so tasks may have seen either version"


def _earlier_jobs_ended(client: Client, job: JobStatus) -> float:
    """Give the time at which the jobs that this one comes after had ended. They are meant to change its files."""
    with contextlib.suppress(InvalidRequest):
        return max((client.job(id).finished for id in job.after), default=0)
    return 0


def conflicts_text(paths: list[str]) -> str:
    problem = "what has changed here, or on another host, was not overwritten, and the job's version lies beside it:"
    names = first_few(list(map(near, paths)), _CONFLICTS_NAMED, "\nand {:,} more", between="\n")
    advice = "Keep either or both. If tasks wrote the same names, --into gives each a folder of its own."
    return f"{problem}\n{names}\n{advice}"


def landed_text(paths: list[str]) -> str:
    """Sum files up by the folders, within the current one, that they lie in."""
    tops = Counter(
        name.partition("/")[0] + "/" if "/" in name and not name.startswith(("/", "..")) else name
        for name in map(near, paths)
    )
    names = first_few([top for top, _ in tops.most_common()], 3, " and {:,} more")
    return f"{counted(len(paths), 'file')} came home: {harmless(names)}"

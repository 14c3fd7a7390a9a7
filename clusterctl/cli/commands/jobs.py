"""The `jobs`, `wait`, `results` and `cancel` commands."""

import sys
import time
from typing import Annotated

import typer

from clusterctl.base.units import format_duration, parse_duration
from clusterctl.cli.flags import Job, ReportFlags, Tag, check_report, with_report
from clusterctl.cli.options import ClusterName, Json
from clusterctl.cli.suggestions import complete_handles
from clusterctl.cli.views import terminal
from clusterctl.cli.views.report import Reporter
from clusterctl.cli.views.wording import clock, counts_text, job_json
from clusterctl.client.api import Client, is_over, state_of
from clusterctl.core.rows import JobRow
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.client import Cancel, Cancelled
from clusterctl.protocol.ids import job_of, task_text
from clusterctl.sweep.request import Report

_HEADER = "ID", "NAME", "STATE", "DONE", "FAILED", "SUBMITTED", "TIME", "WHAT"


def jobs(cluster: ClusterName = None, json: Json = False) -> None:
    """List the jobs, oldest first.

    $ clusterctl jobs
    """
    with Client(ClusterFolder.named(cluster)) as lookup:
        rows = [lookup.recounted(row) for row in lookup.record.jobs()]
    if json:
        for row in rows:
            terminal.print_json(job_json(row))
    elif not rows:
        terminal.notice("there are no jobs")
    else:
        room = terminal.size(sys.stdout)[0] if terminal.is_terminal(sys.stdout) else 0
        for line in terminal.table(_HEADER, map(_cells, rows), right=("ID", "DONE", "FAILED", "TIME")):
            print(terminal.clipped(line, room - 1) if room else line)


def wait(
    job: Job,
    report: ReportFlags,
    tag: Tag = False,
    timeout: Annotated[
        str | None, typer.Option("--timeout", metavar="TIME", help="Exit 124 after this long. The job goes on.")
    ] = None,
    cluster: ClusterName = None,
    json: Json = False,
) -> int:
    """Wait for a job, and finish as `submit` would have.

    That includes writing the -o and --junit files that it was submitted with. Ctrl-C only stops the waiting.

    $ clusterctl wait last
    $ clusterctl wait nightly --timeout 2h -o results.csv
    """
    seconds = None if timeout is None else parse_duration(timeout, "--timeout")
    with Client(ClusterFolder.named(cluster), patient=True) as lookup:
        row = lookup.find_job(job)
        check_report(request := with_report(lookup.request(row), report, tag))
        reporter = Reporter(lookup, row, request, json)
        try:
            reporter.follow(seconds)
        except TimeoutError:
            counts = counts_text(lookup.job(row.id).counts)
            message = f"job {row.id} has not finished after {format_duration(seconds or 0)}: {counts}"
            terminal.fatal("timeout", "TimeoutError", message, json)
            return 124
        return reporter.finish()


def results(job: Job, report: ReportFlags, cluster: ClusterName = None, json: Json = False) -> int:
    """Print or save a job's results so far.

    It exits 0 only if every task has succeeded.

    $ clusterctl results last
    $ clusterctl results 7 -o results.csv
    """
    with Client(ClusterFolder.named(cluster)) as lookup:
        row = lookup.find_job(job)
        check_report(request := with_report(lookup.request(row)._replace(report=Report()), report))
        return Reporter(lookup, row, request, json, logs=False).finish()


def cancel(
    ids: Annotated[list[str], typer.Argument(metavar="ID", help="Jobs or tasks.", autocompletion=complete_handles)],
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Stop jobs or tasks, and wait until their processes are gone.

    $ clusterctl cancel 7
    $ clusterctl cancel 7.3 7.4
    """
    with Client(ClusterFolder.named(cluster)) as lookup:
        for job, task, _ in [lookup.find(id) for id in ids]:
            over = task.settled if task else is_over(job)
            if not over:
                question = Cancel(job_of(task.id), [task.id], True) if task else Cancel(job.id, (), True)
                lookup.insist(question, Cancelled)
            job = lookup.recounted(lookup.job(job.id))
            now = lookup.record.task(task.id) if task else None
            state = now.progress.state if now else "cancelled" if task else state_of(job)
            if json:
                terminal.print_json({"id": task_text(task.id), "state": state} if task else job_json(job))
            else:
                name = f"task {task_text(task.id)}" if task else f"job {job.id}"
                terminal.notice(f"{name}{' was already over' * over}: {state if task else counts_text(job.counts)}")


def _cells(job: JobRow) -> list[object]:
    _, _, done, failed, _ = job.counts
    took = format_duration((job.finished or time.time()) - job.created)
    share = f"{done:,}/{sum(job.counts):,}"
    return [
        job.id,
        job.name,
        state_of(job),
        share,
        f"{failed:,}" if failed else None,
        clock(job.created),
        took,
        job.what,
    ]

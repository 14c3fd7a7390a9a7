"""These are the `jobs`, `wait`, `results` and `cancel` commands."""

import os
import time
from typing import Annotated

import typer

from clusterctl.base.units import format_duration, parse_duration, parse_moment
from clusterctl.cli.clients import open_client
from clusterctl.cli.job_flags import Job, ReportFlags, Tag, check_report, with_report
from clusterctl.cli.ports import Ports, forwarded, parse_ports
from clusterctl.cli.shared_flags import ClusterName, Json
from clusterctl.cli.suggestions import complete_handles
from clusterctl.cli.views import terminal
from clusterctl.cli.views.ranking import ranked
from clusterctl.cli.views.report import Reporter
from clusterctl.cli.views.wording import clock, counts_text, job_json, job_standing
from clusterctl.client.api import Client
from clusterctl.errors import HandleNotFound
from clusterctl.protocol.client import JobStatus, TaskView
from clusterctl.protocol.ids import job_of, task_of, task_text
from clusterctl.protocol.stored import CANCELLED, FAILED, STATES
from clusterctl.sweep.request import Report, Request

_HEADER = "ID", "NAME", "STATE", "DONE", "FAILED", "SUBMITTED", "TIME", "WHAT"


def jobs(
    failed: Annotated[bool, typer.Option("--failed", help="Only those in which a task has failed.")] = False,
    since: Annotated[
        str | None, typer.Option("--since", metavar="TIME", help="Only those submitted since then: 2h, 7d or a date.")
    ] = None,
    most: Annotated[int | None, typer.Option("-n", metavar="N", min=1, max=1 << 30, help="Only the last N.")] = None,
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """List the jobs, oldest first.

    $ clusterctl jobs
    $ clusterctl jobs --failed --since 2d -n 10
    """
    earliest = 0.0 if since is None else parse_moment(since, "--since", time.time())
    rows: list[JobStatus] = []
    hidden = 0
    with open_client(cluster) as client:
        for row in client.jobs():
            if row.created < earliest or (failed and not row.counts[STATES.index(FAILED)]):
                continue
            if row.parent and row.over and not json:
                hidden += 1
            else:
                rows.append(row)
            if len(rows) == most:
                break
        is_headless = not client.address.has_head() and client.address.is_resumable()
    rows.reverse()
    if json:
        for row in rows:
            terminal.print_json(job_json(row))
    elif rows:
        terminal.print_table(_HEADER, list(map(_cells, rows)), right=("ID", "DONE", "FAILED", "TIME"))
    else:
        terminal.notice("there are no such jobs" if failed or since else "there are no jobs")
    if hidden:
        terminal.notice(f"--json also lists the finished jobs that tasks have submitted ({hidden:,})")
    if is_headless:
        terminal.notice(f"{client.address.absence()} Until then, no job moves.")


def wait(
    job: Job,
    report: ReportFlags,
    tag: Tag = False,
    timeout: Annotated[
        str | None, typer.Option("--timeout", metavar="TIME", help="Exit 124 after this long. The job goes on.")
    ] = None,
    port: Ports = None,
    cluster: ClusterName = None,
    json: Json = False,
) -> int:
    """Wait for a job, and finish as `submit` would have.

    That includes writing the -o and --junit files that it was submitted with. Ctrl-C only stops the waiting.

    $ clusterctl wait last
    $ clusterctl wait nightly --timeout 2h -o results.csv
    $ clusterctl wait last --port 6006
    """
    seconds = None if timeout is None else parse_duration(timeout, "--timeout")
    ports = parse_ports(port)
    with open_client(cluster, patient=True) as client:
        row = client.find_job(job)
        check_report(request := with_report(_meant_here(client.request(row)), report, tag))
        reporter = Reporter(client, row, request, json)
        try:
            with forwarded(client, row.id, () if row.over else ports):
                reporter.follow(seconds)
        except TimeoutError:
            counts = counts_text(client.job(row.id).counts)
            message = f"job {row.id} has not finished after {format_duration(seconds or 0)}: {counts}"
            terminal.fatal("timeout", "TimeoutError", message, json)
            return 124
        return reporter.finish()


def results(
    job: Job,
    report: ReportFlags,
    sort: Annotated[
        str | None,
        typer.Option("--sort", metavar="KEY", help="By an input, returned key or metric. -KEY: the largest first."),
    ] = None,
    most: Annotated[int | None, typer.Option("-n", metavar="N", help="Only the first N rows.", min=1)] = None,
    cluster: ClusterName = None,
    json: Json = False,
) -> int:
    """Print or save a job's results so far.

    It exits 0 only if every task has succeeded.

    $ clusterctl results last
    $ clusterctl results 7 -o results.csv
    $ clusterctl results last --sort -accuracy -n 5
    """
    with open_client(cluster) as client:
        row = client.find_job(job)
        check_report(request := with_report(client.request(row)._replace(report=Report()), report))
        chosen = ranked(client, row.id, request, sort, most) if (sort or most) and request.many else None
        return Reporter(client, row, request, json, logs=False, chosen=chosen).finish()


def cancel(
    ids: Annotated[list[str], typer.Argument(metavar="ID", help="Jobs or tasks.", autocompletion=complete_handles)],
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Stop jobs or tasks, and wait until their processes are gone.

    $ clusterctl cancel 7
    $ clusterctl cancel 7.3 7.4
    """
    with open_client(cluster) as client:
        for job, task, _ in [client.find(id) for id in ids]:
            over = task.settled if task else job.over
            if not over:
                client.cancel(job_of(task.id) if task else job.id, [task.id] if task else ())
            job = client.job(job.id)
            state = _state_after_cancel(client, task) if task else job.state
            if json:
                terminal.print_json({"id": task_text(task.id), "state": state} if task else job_json(job))
            else:
                name = f"task {task_text(task.id)}" if task else f"job {job.id}"
                terminal.notice(f"{name}{' was already over' * over}: {state if task else counts_text(job.counts)}")
                if job.open and not task:
                    terminal.notice(f"its Python client, process {job.client}, may submit more: end that to stop them")


def stop(
    ids: Annotated[list[str], typer.Argument(metavar="TASK", help="Running tasks.", autocompletion=complete_handles)],
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """End running tasks early as successes. Each has its last metrics as its value.

    $ clusterctl stop 7.3
    """
    with open_client(cluster) as client:
        for id in [client.handle_of(client.find(id)) for id in ids]:
            client.stop(task_of(id))
            state = client.task(task_of(id)).state
            if json:
                terminal.print_json({"id": task_text(id), "state": state})
            else:
                terminal.notice(f"task {task_text(id)}: {state}")


def _meant_here(request: Request) -> Request:
    """On another machine than the job was submitted from, its results go to the current folder."""
    if os.path.isdir(request.folder) or not request.away:
        return request
    from clusterctl.client.deliveries import relocated

    output, junit = (path and relocated(path, request.folder) for path in request.report[:2])
    return request._replace(report=request.report._replace(output=output, junit=junit))


def _state_after_cancel(client: Client, task: TaskView) -> str:
    try:
        return client.task(task.id).state
    except HandleNotFound:  # Its Python client has let go of it.
        return CANCELLED


def _cells(job: JobStatus) -> list[object]:
    _, _, done, failed, _ = job.counts
    took = format_duration((job.finished or time.time()) - job.created)
    share = f"{done:,}/{job.size:,}"
    return [
        job.id,
        job.name,
        job_standing(job),
        share,
        f"{failed:,}" if failed else None,
        clock(job.created),
        took,
        job.what,
    ]

"""The `jobs`, `wait` and `results` commands."""

import os
import time
from typing import Annotated

from clusterctl.base.units import format_duration, parse_duration, parse_moment
from clusterctl.cli.clients import open_client
from clusterctl.cli.declaring import option
from clusterctl.cli.ports import Ports, forwarded, parse_ports
from clusterctl.cli.report_flags import ReportFlags, Tag, check_report, with_report
from clusterctl.cli.shared_flags import ClusterName, Job, Json
from clusterctl.cli.views import terminal
from clusterctl.cli.views.fields import tabulated
from clusterctl.cli.views.jobs import JOB_FIELDS, count_of, job_json
from clusterctl.cli.views.ranking import ranked
from clusterctl.cli.views.report import Reporter
from clusterctl.cli.views.wording import counts_text
from clusterctl.protocol.client import JobStatus
from clusterctl.protocol.stored import FAILED
from clusterctl.sweep.request import Report, Request

_COLUMNS = JOB_FIELDS.pick("id", "name", "standing", "done", "failed", "submitted", "age", "what")


def jobs(
    failed: Annotated[bool, option("--failed", "Only those in which a task has failed.")] = False,
    since: Annotated[str | None, option("--since TIME", "Only those submitted since then: 2h, 7d or a date.")] = None,
    most: Annotated[int | None, option("-n N", "Only the last N.", min=1, max=1 << 30)] = None,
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
            if row.created < earliest or (failed and not count_of(row, FAILED)):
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
        terminal.print_table(*tabulated(_COLUMNS, rows))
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
    timeout: Annotated[str | None, option("--timeout TIME", "Exit 124 after this long. The job goes on.")] = None,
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
        request = with_report(_meant_here(client.request(row)), report, tag=tag)
        check_report(request)
        reporter = Reporter(client, row, request, json=json)
        try:
            with forwarded(client, row.id, () if row.over else ports):
                reporter.follow(seconds)
        except TimeoutError:
            counts = counts_text(client.job(row.id).counts)
            message = f"job {row.id} has not finished after {format_duration(seconds or 0)}: {counts}"
            terminal.fatal("timeout", "TimeoutError", message, json=json)
            return 124
        return reporter.finish()


def results(
    job: Job,
    report: ReportFlags,
    sort: Annotated[
        str | None, option("--sort KEY", "By an input, returned key or metric. -KEY: the largest first.")
    ] = None,
    most: Annotated[int | None, option("-n N", "Only the first N rows.", min=1)] = None,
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
        request = with_report(client.request(row)._replace(report=Report()), report)
        check_report(request)
        chosen = ranked(client, row.id, request, sort, most) if (sort or most) and request.many else None
        return Reporter(client, row, request, json=json, logs=False, chosen=chosen).finish()


def _meant_here(request: Request) -> Request:
    """On another machine than the job was submitted from, its results go to the current folder."""
    if os.path.isdir(request.folder) or not request.away:
        return request
    from clusterctl.client.deliveries import relocated

    output, junit = (path and relocated(path, request.folder) for path in request.report.files)
    return request._replace(report=request.report._replace(output=output, junit=junit))

"""Seeing a draft through: submitting it, following it, and cancelling it if the user gives up.

The `submit`, `run` and `retry` commands.

`--dry-run`: printing the tasks of a job instead of running them.
"""

import contextlib
import os
import sys
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import typer

from clusterctl.cli.flags import (
    Arguments,
    ControlFlags,
    Detach,
    DryRun,
    Job,
    ReportFlags,
    Tag,
    WorkFlags,
    check_report,
    request_for,
    with_control,
    with_report,
)
from clusterctl.cli.interrupts import Interrupts
from clusterctl.cli.options import ClusterName, Hosts, Json, UpOptions
from clusterctl.cli.parsing import Tail
from clusterctl.cli.stdin import note_unread
from clusterctl.cli.views import terminal
from clusterctl.cli.views.report import Reporter
from clusterctl.cli.views.tasks import argument_words, arguments_json, command_json
from clusterctl.client.api import Client, is_over
from clusterctl.client.submission import ReusableResults, Submission
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.client import Cancel, Cancelled, JobStatus
from clusterctl.sweep.plan import JobPlan, Planned
from clusterctl.sweep.request import Private, Request
from clusterctl.sweep.scripts import quote

# Time for a node to kill what ignores SIGTERM, and for one that is silent to be given up.
_CANCEL_SECONDS = 20.0


class SubmitMode(NamedTuple):
    json: bool
    detach: bool = False
    dry_run: bool = False


class Ending(NamedTuple):
    status: int = 0
    summarised: bool = False  # Some value is to be had only from the cluster.


def submit_draft(
    lookup: Client, draft: JobPlan, manner: SubmitMode, successes: ReusableResults | None = None
) -> Ending:
    submission = Submission(lookup, draft)
    if manner.dry_run:
        print_tasks(draft, submission.tasks(), manner.json)
        return Ending()
    new = submission.spool(successes)
    if successes:
        successes.tell(new.size, submission.spec, submission.request)
    reporter, noted = None, note_unread(draft.request)
    with Interrupts() as interrupts:
        try:
            with interrupts.deferred():  # The head may have accepted the job though it has yet to say so.
                job = lookup.job(lookup.connection.ask(new, JobStatus).id)
                reporter = Reporter(lookup, job, submission.request, manner.json)
            if manner.detach:
                _print_id(lookup, job.id, draft, manner.json)
                return Ending()
            if draft.request.many and not terminal.is_terminal(sys.stderr):
                terminal.notice(f"job {job.id}: {terminal.counted(new.size, 'task')}")
            reporter.follow()
        except KeyboardInterrupt:
            if reporter and _cancel(lookup, job.id):
                reporter.finish()
            raise
        except BrokenPipeError:
            if reporter and not manner.detach:
                _cancel(lookup, job.id)
            raise
        if not noted:  # What writes to the pipe may have been slow to start.
            note_unread(draft.request)
        return Ending(reporter.finish(), reporter.summarised)


def _print_id(lookup: Client, job: int, draft: JobPlan, json: bool) -> None:
    print(f'{{"id": {job}}}' if json else job)
    if any(draft.request.report[:2]):
        terminal.notice(f"`{lookup.command('wait', job)}` writes the results when the job is over.")


def _cancel(lookup: Client, job: int) -> bool:
    """Whether the job is known to be over."""
    if is_over(lookup.job(job)):
        return True
    with contextlib.suppress(OSError):
        terminal.notice(f"cancelling job {job}")
    try:
        lookup.connection.ask(Cancel(job, (), running=True), Cancelled, _CANCEL_SECONDS)
    except (TimeoutError, ClusterUnavailable):
        terminal.error(f"job {job} may still be running\n`{lookup.command('cancel', job)}` stops it.")
        return False
    return True


def submit(
    tail: Tail,
    work: WorkFlags,
    control: ControlFlags,
    report: ReportFlags,
    words: Arguments = None,
    tag: Tag = False,
    detach: Detach = False,
    dry_run: DryRun = False,
    cluster: ClusterName = None,
    json: Json = False,
) -> int:
    """Run a function or a command, once or for many inputs, and print the result.

    $ clusterctl submit math:factorial 20
    $ clusterctl submit model.py:simulate --each params.csv -o results.csv
    $ clusterctl submit -- pytest -k 'a and b'
    $ clusterctl submit --out 'out/{/.}.sorted' --shell 'sort {} > {out}' ::: in/*.txt
    """
    folder = ClusterFolder.named(cluster)
    draft = _plan(with_report(with_control(request_for(words or (), tail, work), control), report, tag))
    if dry_run and draft.request.is_command:
        print_tasks(draft, draft.tasks(None), json)
        return 0
    with Client(folder) as lookup:
        return submit_draft(lookup, draft, SubmitMode(json, detach, dry_run)).status


def run(
    tail: Tail,
    work: WorkFlags,
    control: ControlFlags,
    report: ReportFlags,
    options: UpOptions,
    words: Arguments = None,
    hosts: Hosts = None,
    tag: Tag = False,
    dry_run: DryRun = False,
    cluster: Annotated[
        str, typer.Option("--cluster", metavar="NAME", help="How the private cluster's name begins.")
    ] = "run",
    json: Json = False,
) -> int:
    """Submit a job to a private cluster that ends with this command.

    After a failure, or a value that could only be summarised, the record is kept under the name that is printed.

    $ clusterctl run math:factorial 20
    $ clusterctl run --hosts ci1,ci2 --fail-fast --timeout 20m --junit report.xml -- pytest ::: tests/test_*.py
    """
    from clusterctl.cli.commands.private import on_new_cluster
    from clusterctl.cli.commands.up import cluster_request

    request = with_report(with_control(request_for(words or (), tail, work), control), report, tag)
    wish = cluster_request(ClusterFolder.named(f"{cluster}-private"), hosts, options, private=True)
    draft = _plan(request._replace(private=Private(wish.members, wish.settings, wish.min_nodes)))
    if dry_run and draft.request.is_command:
        print_tasks(draft, draft.tasks(None), json)
        return 0
    return on_new_cluster(cluster, wish, lambda lookup: submit_draft(lookup, draft, SubmitMode(json, dry_run=dry_run)))


def retry(
    job: Job,
    control: ControlFlags,
    report: ReportFlags,
    everything: Annotated[bool, typer.Option("--all", help="Keep no result: run every task again.")] = False,
    tag: Tag = False,
    detach: Detach = False,
    cluster: ClusterName = None,
    json: Json = False,
) -> int:
    """Submit a job again with today's code and inputs, keeping its successes.

    A success is kept if its arguments are equal and its files are still there. Options replace the job's own.

    $ clusterctl retry last
    $ clusterctl retry 7 --timeout 1h
    """
    folder = ClusterFolder.named(cluster)
    with Client(folder) as lookup:
        old = lookup.find_job(job)
        request = lookup.request(old)
        if not request.folder:
            raise InvalidRequest(f"job {old.id} did not come from `submit` or `run`, so it cannot be submitted again")
        if not is_over(old):
            raise InvalidRequest(
                f"job {old.id} has not finished\nWait for it, or `{lookup.command('cancel', old.id)}`."
            )
    request = with_report(with_control(request, control), report, tag)
    try:
        os.chdir(request.folder)
    except OSError as error:
        raise InvalidRequest(f"job {old.id} was submitted from {request.folder}: {error.strerror}") from None
    draft = _plan(request)

    def again(lookup: Client) -> Ending:
        successes = None if everything or request.gang else ReusableResults(lookup, old)
        return submit_draft(lookup, draft, SubmitMode(json, detach), successes)

    if request.private and not folder.head() and not folder.config().members:
        from clusterctl.cli.commands.private import on_kept_cluster

        if detach:
            raise InvalidRequest(f"--detach: cluster {folder.name} would end with this command\nRun `{folder.up()}`.")
        return on_kept_cluster(folder, request.private, again)
    with Client(folder) as lookup:
        return again(lookup).status


def print_tasks(draft: JobPlan, tasks: Iterable[Planned], json: bool) -> None:
    request = draft.request
    if request.is_command and not json:
        for line in draft.commands():
            print(line)
        return
    for invocation, cells in tasks:
        args = arguments_json(invocation, list(cells), request)
        if json:
            command = {"command": command_json(invocation)} if request.is_command else {}
            terminal.print_json({"args": args, **command, "outputs": [out.pattern for out in invocation.outputs]})
        else:
            print(*(quote(word.replace("\0", "\\0")) for word in (request.target, *argument_words(args))))


def _plan(request: Request) -> JobPlan:
    plan = JobPlan(request)
    check_report(plan.request)
    for notice in plan.notices:
        terminal.notice(notice)
    return plan

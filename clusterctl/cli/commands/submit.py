"""The `submit`, `run` and `retry` commands."""

import os
import sys
from typing import Annotated

from clusterctl.batch.nesting import client_in_task
from clusterctl.cli.clients import open_client
from clusterctl.cli.control_flags import ControlFlags, secrets_for, with_control
from clusterctl.cli.declaring import option
from clusterctl.cli.job_flags import (
    Arguments,
    Detach,
    DryRun,
    JobRequirements,
    WorkFlags,
    check_for_stream,
    request_for,
    with_requirements,
)
from clusterctl.cli.make import as_shell_of_make
from clusterctl.cli.parsing import Tail
from clusterctl.cli.ports import free_ports
from clusterctl.cli.private_clusters import on_kept_cluster, on_new_cluster
from clusterctl.cli.report_flags import ReportFlags, Tag, check_report, with_report
from clusterctl.cli.shared_flags import ClusterName, Hosts, Job, Json, UpOptions
from clusterctl.cli.stdin import refuse_piped_items
from clusterctl.cli.submitting import Conclusion, SubmitMode, print_tasks, submit_plan
from clusterctl.cli.views import terminal
from clusterctl.client.api import Client
from clusterctl.errors import InvalidRequest
from clusterctl.launch.folders import ClusterConfig, checked_name
from clusterctl.sweep.plan import JobPlan
from clusterctl.sweep.request import Private, Request, given_options


def submit(
    tail: Tail,
    work: WorkFlags,
    control: ControlFlags,
    report: ReportFlags,
    words: Arguments = None,
    requirements: JobRequirements = None,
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
    if work.shell and words == sys.argv[-1:]:
        words = [as_shell_of_make(sys.argv[-1])]
    request = with_requirements(request_for(words or (), tail, work), requirements)
    request = with_report(with_control(request, control), report, tag=tag)
    check_for_stream(
        request, {"--detach": detach, "--after": control.after, "--dry-run": dry_run, "--port": control.port}
    )
    plan = _plan(request)
    if dry_run and plan.request.is_command:
        print_tasks(plan, plan.tasks(None), json)
        return 0
    mode = SubmitMode(
        json=json,
        detach=detach,
        dry_run=dry_run,
        after=control.after or (),
        secrets=secrets_for(plan.request, control.secret),
        ports=free_ports(control.port, detach=detach),
    )
    needing_own_job = given_options({"--detach": detach, "--after": control.after, "--port": mode.ports})
    with client_in_task(cluster, plan.request, needing_own_job, terminal.notice) or open_client(cluster) as client:
        return submit_plan(client, plan, mode).status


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
    cluster: Annotated[str, option("--cluster NAME", "How the private cluster's name begins.")] = "run",
    json: Json = False,
) -> int:
    """Submit a job to a private cluster that ends with this command.

    After a failure, or a value that could only be summarised, the record is kept under the name that is printed.

    $ clusterctl run math:factorial 20
    $ clusterctl run --hosts ci1,ci2 --fail-fast --timeout 20m --junit report.xml -- pytest ::: tests/test_*.py
    """
    from clusterctl.cli.cluster_request import cluster_request

    if control.after or control.cache:
        problem = f"{'--after' if control.after else '--cache'}: a private cluster has no earlier jobs"
        raise InvalidRequest(f"{problem}\nUse `clusterctl up` and `clusterctl submit`.")
    request = with_report(with_control(request_for(words or (), tail, work), control), report, tag=tag)
    check_for_stream(request, {"--dry-run": dry_run, "--port": control.port})
    asked = cluster_request(ClusterConfig(checked_name(f"{cluster}-private")), hosts, options, private=True)
    plan = _plan(request._replace(private=Private(asked.members, asked.settings, asked.min_nodes)))
    if dry_run and plan.request.is_command:
        print_tasks(plan, plan.tasks(None), json)
        return 0
    secrets = secrets_for(plan.request, control.secret)
    mode = SubmitMode(json=json, dry_run=dry_run, secrets=secrets, ports=free_ports(control.port))
    return on_new_cluster(cluster, asked, lambda client: submit_plan(client, plan, mode))


def retry(
    job: Job,
    control: ControlFlags,
    report: ReportFlags,
    everything: Annotated[bool, option("--all", "Keep no result: run every task again.")] = False,
    as_submitted: Annotated[
        bool, option("--as-submitted", "Use the job's own code, files and packages, and not today's.")
    ] = False,
    requirements: JobRequirements = None,
    tag: Tag = False,
    detach: Detach = False,
    cluster: ClusterName = None,
    json: Json = False,
) -> int:
    """Submit a job again with today's code and inputs, keeping its successes.

    A success is kept if its arguments, variables and input files are the same, and its outputs are still there.
    Options replace the job's own.

    $ clusterctl retry last
    $ clusterctl retry 7 --timeout 1h
    $ clusterctl retry 7 --as-submitted --all
    """
    with open_client(cluster) as client:
        old = client.find_job(job)
        request = client.request(old)
        if not request.folder:
            raise InvalidRequest(f"job {old.id} did not come from `submit` or `run`, so it cannot be submitted again")
        if request.sources.is_stream:
            raise InvalidRequest(f"job {old.id} read a stream, which was not kept\nSubmit it again with its input.")
        if not old.over:
            raise InvalidRequest(
                f"job {old.id} has not finished\nWait for it, or `{client.command('cancel', old.id)}`."
            )
    request = with_requirements(request._replace(retry_of=old.id), requirements)
    request = with_report(with_control(request, control), report, tag=tag)
    try:
        os.chdir(request.folder)
    except OSError as error:
        raise InvalidRequest(f"job {old.id} was submitted from {request.folder}: {error.strerror}") from None
    plan = _plan(request)
    mode = SubmitMode(
        json=json,
        detach=detach,
        after=control.after or (),
        retried=old,
        fresh=everything,
        secrets=secrets_for(request, control.secret),
        ports=free_ports(control.port, detach=detach),
        as_submitted=as_submitted,
    )

    def again(client: Client) -> Conclusion:
        return submit_plan(client, plan, mode)

    folder = client.address.folder
    if request.private and folder and not folder.head() and not folder.config().members:
        if detach:
            raise InvalidRequest(f"--detach: cluster {folder.name} would end with this command\nRun `{folder.up()}`.")
        return on_kept_cluster(folder, request.private, again)
    with open_client(client.address.name) as client:  # The job's folder may be another project's.
        return again(client).status


def _plan(request: Request) -> JobPlan:
    plan = JobPlan(request)
    check_report(plan.request)
    if not request.retry_of:
        refuse_piped_items(plan.request)
    for notice in plan.notices:
        terminal.notice(notice)
    return plan

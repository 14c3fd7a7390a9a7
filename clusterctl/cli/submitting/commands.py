"""The `submit`, `run` and `retry` commands."""

import os
from typing import Annotated

import typer

from clusterctl.cli.options import ClusterName, Hosts, Json, UpOptions
from clusterctl.cli.parsing import Tail
from clusterctl.cli.reporting.lookup import Lookup, is_over
from clusterctl.cli.request import Private
from clusterctl.cli.submitting.drafts import Draft
from clusterctl.cli.submitting.dry_run import print_tasks
from clusterctl.cli.submitting.flags import Arguments, ControlFlags, Detach, DryRun, Job, ReportFlags, Tag, WorkFlags
from clusterctl.cli.submitting.following import Ending, Manner, submit_draft
from clusterctl.cli.submitting.requesting import request_for, with_control, with_report
from clusterctl.cli.submitting.successes import Successes
from clusterctl.errors import InvalidRequest
from clusterctl.launch.clusters import ClusterFolder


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
    draft = Draft(with_report(with_control(request_for(words or (), tail, work), control), report, tag))
    if dry_run and draft.request.is_command:
        print_tasks(draft, draft.tasks(None), json)
        return 0
    with Lookup(folder) as lookup:
        return submit_draft(lookup, draft, Manner(json, detach, dry_run)).status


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
    from clusterctl.cli.submitting.private import on_new_cluster
    from clusterctl.cli.wishes import wish_for

    request = with_report(with_control(request_for(words or (), tail, work), control), report, tag)
    wish = wish_for(ClusterFolder.named(f"{cluster}-private"), hosts, options, private=True)
    draft = Draft(request._replace(private=Private(wish.members, wish.settings, wish.min_nodes)))
    if dry_run and draft.request.is_command:
        print_tasks(draft, draft.tasks(None), json)
        return 0
    return on_new_cluster(cluster, wish, lambda lookup: submit_draft(lookup, draft, Manner(json, dry_run=dry_run)))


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
    with Lookup(folder) as lookup:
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
    draft = Draft(request)

    def again(lookup: Lookup) -> Ending:
        successes = None if everything or request.gang else Successes(lookup, old)
        return submit_draft(lookup, draft, Manner(json, detach), successes)

    if request.private and not folder.head() and not folder.config().members:
        from clusterctl.cli.submitting.private import on_kept_cluster

        if detach:
            raise InvalidRequest(f"--detach: cluster {folder.name} would end with this command\nRun `{folder.up()}`.")
        return on_kept_cluster(folder, request.private, again)
    with Lookup(folder) as lookup:
        return again(lookup).status

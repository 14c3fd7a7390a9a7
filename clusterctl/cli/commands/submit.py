"""These are the `submit`, `run` and `retry` commands."""

import array
import contextlib
import fcntl
import os
import re
import select
import stat
import sys
import termios
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from clusterctl.admin.lifecycle import ClusterRequest, end_private, make_private, private_cluster
from clusterctl.base.files import stamp
from clusterctl.base.limits import CHUNK_BYTES
from clusterctl.batch.nesting import client_in_task
from clusterctl.batch.submission import Submission
from clusterctl.cli.clients import open_client
from clusterctl.cli.control_flags import ControlFlags, secrets_for, with_control
from clusterctl.cli.interrupts import Interrupts
from clusterctl.cli.job_flags import (
    Arguments,
    Detach,
    DryRun,
    Job,
    JobRequirements,
    ReportFlags,
    Tag,
    WorkFlags,
    check_for_stream,
    check_report,
    request_for,
    with_report,
    with_requirements,
)
from clusterctl.cli.make import as_shell_of_make
from clusterctl.cli.parsing import Tail
from clusterctl.cli.ports import forwarded, free_ports
from clusterctl.cli.shared_flags import ClusterName, Hosts, Json, UpOptions
from clusterctl.cli.views import terminal
from clusterctl.cli.views.report import Reporter
from clusterctl.cli.views.tasks import argument_words, arguments_json, command_json, output_names
from clusterctl.client.api import Client
from clusterctl.client.connection import HeadAddress
from clusterctl.environments.variables import with_data_places
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import ClusterConfig, ClusterFolder, checked_name
from clusterctl.protocol.client import GetJob, JobStatus, Subject
from clusterctl.protocol.stored import Ending
from clusterctl.protocol.terminal import Port
from clusterctl.sweep.plan import JobPlan, Planned
from clusterctl.sweep.request import Private, Request
from clusterctl.sweep.scripts import quote
from clusterctl.sweep.sources import bounded

if TYPE_CHECKING:
    from clusterctl.batch.reuse import ReusableResults

# This gives a node time to kill what ignores SIGTERM, or to be given up if it is silent.
_CANCEL_SECONDS = 20.0
_GLANCE_SECONDS = 0.2
_NAMED = 5
# A command with {} and no inputs waits this long for a pipe on its stdin to turn out empty.
_PIPE_SECONDS = 1.0
_ITEM = re.compile(r"(?<!\$)\{1?(?:\.|/|//|/\.)?\}")
# After these options of find and xargs, {} is their own.
_OWN_BRACES = re.compile(r"""\s-(?:exec|execdir|ok)\s.*?[;+]|\bxargs\s[^|;]*?-\w*(?:I\s*["']?\{\}|i\s).*""", re.DOTALL)


class SubmitMode(NamedTuple):
    """These flags change what the command does with a plan, and are not kept with its job."""

    json: bool
    detach: bool = False
    dry_run: bool = False
    after: Sequence[str] = ()  # These jobs are named as they were typed.
    retried: JobStatus | None = None
    fresh: bool = False  # No earlier result is kept.
    secrets: Sequence[str] = ()  # Each is NAME=VALUE.
    ports: Sequence[Port] = ()
    as_submitted: bool = False


class Conclusion(NamedTuple):
    """This is how a command that has followed a job is to end."""

    status: int = 0
    summarised: bool = False  # Some value is to be had only from the cluster.


def submit_plan(client: Client, plan: JobPlan, mode: SubmitMode) -> Conclusion:
    """Submit a plan, follow its job, and cancel that if the user gives up."""
    earlier = [client.find_job(text).id for text in mode.after] or _latest_retries(client, plan.request.after)
    plan.request = plan.request._replace(after=list(dict.fromkeys(earlier)))
    for id in earlier:
        if client.request(client.job(id)).sources.is_stream:
            raise InvalidRequest(f"--after: job {id} reads a stream, so only its own command knows if it is complete")
    for id in plan.request.after if client.address.is_remote else ():
        _check_results_in_time(client, client.job(id), plan.request)
    submission = Submission(client, plan, read_stdin, mode.secrets, mode.retried if mode.as_submitted else None)
    if mode.dry_run:
        print_tasks(plan, submission.tasks(), mode.json)
        return Conclusion()
    if plan.stream and not plan.is_empty:
        from clusterctl.batch.streaming import StreamJob
        from clusterctl.cli.views.stream import StreamReporter

        with Interrupts():
            job_of_stream = StreamJob(client, submission, plan.stream)
            return Conclusion(StreamReporter(client, job_of_stream, submission.request, mode.json).run())
    if mode.retried and client.address.is_remote:  # Its successes count only if their outputs are here.
        with contextlib.suppress(ClusterUnavailable) if mode.fresh else contextlib.nullcontext():  # None will count.
            client.collect(mode.retried)
    reusable = submission.reuse(mode.retried, mode.fresh) if mode.retried else None
    writer = submission.send(on_end=_on_end(submission.request, plan.variables, mode.detach))
    if reusable and mode.retried and not (mode.fresh or plan.request.gang or plan.request.cache):
        _tell_of_reuse(reusable, submission, mode.as_submitted)
    reporter, noted = None, note_unread(plan.request)
    with forwarded(client, writer.id, mode.ports), Interrupts() as interrupts:
        try:
            with interrupts.deferred():  # The head may have started the job though it has yet to say so.
                job = writer.seal(reusable.lenders if reusable else ())
                reporter = Reporter(client, job, submission.request, mode.json)
            if mode.detach:
                print(f'{{"id": {job.id}}}' if mode.json else job.id)
                return Conclusion()
            if plan.request.many and not terminal.is_terminal(sys.stderr):
                terminal.notice(f"job {job.id}: {terminal.counted(submission.size, 'task')}")
            reporter.follow()
        except KeyboardInterrupt:
            if reporter and _cancel(client, job.id):
                reporter.finish()
            raise
        except BrokenPipeError:
            if reporter and not mode.detach:
                _cancel(client, job.id)
            raise
        if not noted:  # What writes to the pipe may have been slow to start.
            note_unread(plan.request)
        return Conclusion(reporter.finish(), reporter.summarised)


def _check_results_in_time(client: Client, earlier: JobStatus, request: Request) -> None:
    """A head on another machine does not write an earlier job's results, so a later job cannot read them."""
    for path in filter(None, client.request(earlier).report[:2]):
        if not (earlier.over and (found := stamp(path)) and found.modified_ns / 1e9 > earlier.created):
            name, wait = os.path.basename(path), client.command("wait", earlier.id)
            problem = f"{name} is written only by `{wait}`, so a job that is submitted before that does not see it"
            if any(name in word for word in request.words):
                raise InvalidRequest(problem)
            terminal.notice(problem)


def _tell_of_reuse(reusable: "ReusableResults", submission: Submission, as_submitted: bool) -> None:
    """Say what a retry keeps, and whether that came from other code than today's."""
    kept = f"keeping {terminal.counted(reusable.kept, 'result')}" if reusable.kept else "there is no result to keep"
    terminal.notice(f"{kept}; {terminal.counted(submission.size - reusable.kept, 'task')} to run")
    if as_submitted:
        return
    if stale := reusable.stale():
        mixture = "mix code versions" if reusable.kept < submission.size else "are all from an earlier code version"
        terminal.notice(
            f"code or variables have changed since job {', '.join(map(str, stale))}, so the results {mixture}\n"
            "To run every task with today's code, add --all."
        )
    if changed := [os.path.relpath(path) for path in reusable.changed_files()]:
        more = f" and {len(changed) - _NAMED:,} more" if changed[_NAMED:] else ""
        advice = "" if stale else "\nIf the tasks read any of that, add --all."
        terminal.notice(f"changed since the results that are kept: {', '.join(changed[:_NAMED])}{more}{advice}")


def _latest_retries(client: Client, jobs: Sequence[int]) -> list[int]:
    """Give the jobs that a retried one comes after: its own earlier jobs, or the latest retry or namesake of each."""
    latest: dict[int, JobStatus] = {}
    for job in list(client.jobs())[::-1] if jobs else ():
        retried = client.request(job).retry_of if latest else 0
        for first, earlier in latest.items():
            if retried == earlier.id or (job.name and job.name == earlier.name and earlier.id not in job.after):
                latest[first] = job
        if job.id in jobs:
            latest[job.id] = job
    return [job.id for job in latest.values()]


def _on_end(request: Request, variables: Sequence[str], detached: bool) -> Ending | None:
    """Say what the head is to do when the job ends. It saves the results for a detached job, and for `--on-done`."""
    output, junit, _, verbatim = request.report
    files = [f"--output={output}"] * bool(output) + [f"--junit={junit}"] * bool(junit)
    saves = files and (detached or request.on_done) and not request.away
    words = ["results", *files, *["--verbatim"] * verbatim] if saves else []
    return Ending(words, request.on_done, request.folder, variables) if words or request.on_done else None


def _cancel(client: Client, job: int) -> bool:
    """Cancel the job, and say whether it is known to be over."""
    with contextlib.suppress(TimeoutError, ClusterUnavailable):  # A silent head must still be sent the order.
        if client.connection.ask(GetJob(job), Subject, _GLANCE_SECONDS).job.over:
            return True
    with contextlib.suppress(OSError):
        terminal.notice(f"cancelling job {job}")
    try:
        client.cancel(job, timeout=_CANCEL_SECONDS)
    except (TimeoutError, ClusterUnavailable):
        terminal.error(f"job {job} may still be running\n`{client.command('cancel', job)}` stops it.")
        return False
    return True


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
    request = with_report(with_control(request, control), report, tag)
    check_for_stream(
        request, {"--detach": detach, "--after": control.after, "--dry-run": dry_run, "--port": control.port}
    )
    plan = _plan(request)
    if dry_run and plan.request.is_command:
        print_tasks(plan, plan.tasks(None), json)
        return 0
    mode = SubmitMode(json, detach, dry_run, control.after or (), secrets=secrets_for(plan.request, control.secret))
    mode = mode._replace(ports=free_ports(control.port, detach))
    own = [flag for flag, given in (("--detach", detach), ("--after", control.after), ("--port", mode.ports)) if given]
    with client_in_task(cluster, plan.request, own, terminal.notice) or open_client(cluster) as client:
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
    from clusterctl.cli.commands.up import cluster_request

    if control.after or control.cache:
        problem = f"{'--after' if control.after else '--cache'}: a private cluster has no earlier jobs"
        raise InvalidRequest(f"{problem}\nUse `clusterctl up` and `clusterctl submit`.")
    request = with_report(with_control(request_for(words or (), tail, work), control), report, tag)
    check_for_stream(request, {"--dry-run": dry_run, "--port": control.port})
    asked = cluster_request(ClusterConfig(checked_name(f"{cluster}-private")), hosts, options, private=True)
    plan = _plan(request._replace(private=Private(asked.members, asked.settings, asked.min_nodes)))
    if dry_run and plan.request.is_command:
        print_tasks(plan, plan.tasks(None), json)
        return 0
    mode = SubmitMode(json, dry_run=dry_run, secrets=secrets_for(plan.request, control.secret))
    mode = mode._replace(ports=free_ports(control.port))
    return on_new_cluster(cluster, asked, lambda client: submit_plan(client, plan, mode))


def retry(
    job: Job,
    control: ControlFlags,
    report: ReportFlags,
    everything: Annotated[bool, typer.Option("--all", help="Keep no result: run every task again.")] = False,
    as_submitted: Annotated[
        bool, typer.Option("--as-submitted", help="Use the job's own code, files and packages, and not today's.")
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
    request = with_report(with_control(request, control), report, tag)
    try:
        os.chdir(request.folder)
    except OSError as error:
        raise InvalidRequest(f"job {old.id} was submitted from {request.folder}: {error.strerror}") from None
    plan = _plan(request)
    secrets = secrets_for(request, control.secret)
    mode = SubmitMode(json, detach, after=control.after or (), retried=old, fresh=everything, secrets=secrets)
    mode = mode._replace(ports=free_ports(control.port, detach))
    mode = mode._replace(as_submitted=as_submitted)

    def again(client: Client) -> Conclusion:
        return submit_plan(client, plan, mode)

    folder = client.address.folder
    if request.private and folder and not folder.head() and not folder.config().members:
        if detach:
            raise InvalidRequest(f"--detach: cluster {folder.name} would end with this command\nRun `{folder.up()}`.")
        return on_kept_cluster(folder, request.private, again)
    with open_client(client.address.name) as client:  # The job's folder may be another project's.
        return again(client).status


def print_tasks(plan: JobPlan, tasks: Iterable[Planned], json: bool) -> None:
    """Print the tasks of a job instead of running them."""
    request = plan.request
    if request.is_command and not json:
        for line in plan.commands():
            print(line)
        return
    for invocation, cells, variables, _ in tasks:
        args = arguments_json(invocation, list(cells), request)
        if json:
            command = {"command": command_json(invocation)} if request.is_command else {}
            terminal.print_json({"args": args, **command, "outputs": output_names(invocation)})
        else:
            words = (*with_data_places(variables, request.data), request.target, *argument_words(args))
            print(*(quote(word.replace("\0", "\\0")) for word in words))


def _plan(request: Request) -> JobPlan:
    plan = JobPlan(request)
    check_report(plan.request)
    if not request.retry_of:
        _refuse_piped_items(plan.request)
    for notice in plan.notices:
        terminal.notice(notice)
    return plan


# A private cluster lasts as long as one command.

Work = Callable[[Client], Conclusion]


def on_new_cluster(prefix: str, asked: ClusterRequest, work: Work) -> int:
    """Do the work on a private cluster, whose record is kept only if there is something to come back for."""
    from clusterctl.cli.views.starting import start

    folder = private_cluster(prefix)
    start(folder, asked)
    keep = False
    try:
        with Client(HeadAddress(folder), terminal.notice) as client:
            try:
                status, summarised = work(client)
                keep = bool(status or summarised)
            except BaseException as error:
                keep = not isinstance(error, BrokenPipeError) and _has_jobs(client)
                raise
    finally:
        end_private(folder, keep, terminal.notice)
    return status


def on_kept_cluster(folder: ClusterFolder, private: Private, work: Work) -> int:
    """Bring a private cluster back for a while. Its record stays."""
    from clusterctl.cli.views.starting import start

    make_private(folder)
    try:
        start(folder, ClusterRequest(*private))
        with Client(HeadAddress(folder), terminal.notice) as client:
            return work(client).status
    finally:
        end_private(folder, True, terminal.notice)


def _has_jobs(client: Client) -> bool:
    return next(client.jobs(), None) is not None


def read_stdin() -> Iterator[bytes]:
    if sys.stdin.isatty():
        terminal.notice("Type the command's input, then Ctrl-D.")
    return bounded("stdin", iter(lambda: sys.stdin.buffer.read(CHUNK_BYTES), b""))


def _has_unread_data(patience: float = 0.0) -> bool | None:
    """Tell whether data is waiting on stdin. Give None for a pipe that stays open and silent for that long."""
    waiting = array.array("i", [0])
    with contextlib.suppress(OSError):
        mode = os.fstat(0).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISREG(mode):
            if not select.select([0], [], [], patience)[0]:
                return None
            fcntl.ioctl(0, termios.FIONREAD, waiting)
    return waiting[0] > 0


def _refuse_piped_items(request: Request) -> None:
    """Refuse `ls | clusterctl run -- gzip {}`, which is how xargs and GNU parallel take their items."""
    if request.sources.block and (found := _ITEM.search(re.sub(r"\{\{.*?\}\}", "", " ".join(request.words)))):
        advice = f"{{#}} is the block's number. To keep the braces as text, write {{{found[0]}}}."
        raise InvalidRequest(f"{found[0]}: --pipe gives a command no items, only its stdin\n{advice}")
    if not request.is_command or request.columns or request.stdin is not None:
        return
    found = _ITEM.search(_OWN_BRACES.sub("", " ".join(request.words)))
    if found and _has_unread_data(_PIPE_SECONDS) is not False:
        raise InvalidRequest(
            f"{found[0]} would stay as it is, because what is piped in is not read as items\n"
            "For a task a line, add --each -. If the braces are the command's own, add --stdin or </dev/null."
        )


def note_unread(request: Request) -> bool:
    """Say so if data is waiting on stdin that the job does not take, and give whether it is."""
    if waiting := bool(_has_unread_data()):
        lone = request.is_command and not request.many
        advice = "--stdin passes it to the command, and " * lone + "--each - makes a task of each line."
        terminal.notice(f"the data on stdin is not read: {advice}")
    return waiting

"""What `submit`, `run` and `retry` do once they have a plan and a client: send the job, follow it, and report it.

A job that is followed must not outlive a command that the user gives up. The head starts it as it is sealed, perhaps
before its answer has come back, so Ctrl-C is put off until then: there is no moment at which a job runs that this
command would not cancel. Before the seal there is nothing to cancel, since the head drops the job with its client.
"""

import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from clusterctl.base.files import stamp
from clusterctl.batch.reuse import ReusableResults
from clusterctl.batch.submission import Submission
from clusterctl.cli.interrupts import Interrupts
from clusterctl.cli.ports import forwarded
from clusterctl.cli.stdin import note_unread, read_stdin
from clusterctl.cli.views import terminal
from clusterctl.cli.views.report import Reporter
from clusterctl.cli.views.tasks import argument_words, arguments_json, command_json, output_names
from clusterctl.cli.views.wording import first_few
from clusterctl.client.api import Client
from clusterctl.client.job_writer import JobWriter
from clusterctl.environments.variables import with_data_places
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.protocol.client import GetJob, JobStatus, Subject
from clusterctl.protocol.stored import Ending
from clusterctl.protocol.terminal import Port
from clusterctl.sweep.plan import JobPlan, Planned
from clusterctl.sweep.request import Request
from clusterctl.sweep.scripts import quote

# This gives a node time to kill what ignores SIGTERM, or to be given up if it is silent.
_CANCEL_SECONDS = 20.0
_ANSWER_SECONDS = 0.2
_NAMED = 5


class SubmitMode(NamedTuple):
    """The flags that change what the command does with a plan, and are not kept with its job."""

    json: bool
    detach: bool = False
    dry_run: bool = False
    after: Sequence[str] = ()  # Jobs, as they were typed.
    retried: JobStatus | None = None
    fresh: bool = False  # No earlier result is kept.
    secrets: Sequence[str] = ()  # Each is NAME=VALUE.
    ports: Sequence[Port] = ()
    as_submitted: bool = False


class Conclusion(NamedTuple):
    """How a command that has followed a job is to end."""

    status: int = 0
    summarised: bool = False  # Some value is to be had only from the cluster.


def submit_plan(client: Client, plan: JobPlan, mode: SubmitMode) -> Conclusion:
    """Submit a plan, follow its job, and cancel that if the user gives up."""
    plan.request = plan.request._replace(after=_earlier_jobs(client, plan.request, mode.after))
    like = mode.retried if mode.as_submitted else None
    submission = Submission(client, plan, read_stdin, mode.secrets, like)
    if mode.dry_run:
        print_tasks(plan, submission.tasks(), mode.json)
        return Conclusion()
    if plan.stream and not plan.is_empty:
        from clusterctl.batch.streaming import StreamJob
        from clusterctl.cli.views.stream import StreamReporter

        with Interrupts():
            job = StreamJob(client, submission, plan.stream)
            return Conclusion(StreamReporter(client, job, submission.request, json=mode.json).run())
    reusable = None
    if mode.retried:
        if client.address.is_remote:
            _collect_for_retry(client, mode.retried, fresh=mode.fresh)
        reusable = submission.reuse(mode.retried, fresh=mode.fresh)
    writer = submission.send(on_end=_on_end(submission.request, plan.variables, detached=mode.detach))
    if reusable and not (mode.fresh or plan.request.gang or plan.request.cache):
        _tell_of_reuse(reusable, submission.size)
        if not mode.as_submitted:
            _tell_of_changes(reusable, submission.size)
    return _start_and_follow(client, submission, writer, reusable.lenders if reusable else (), mode)


def _start_and_follow(
    client: Client, submission: Submission, writer: JobWriter, lenders: Sequence[int], mode: SubmitMode
) -> Conclusion:
    request = submission.request
    reporter, has_noted_stdin = None, note_unread(request)
    with forwarded(client, writer.id, mode.ports), Interrupts() as interrupts:
        try:
            with interrupts.deferred():
                job = writer.seal(lenders)
                reporter = Reporter(client, job, request, json=mode.json)
            if mode.detach:
                print(f'{{"id": {job.id}}}' if mode.json else job.id)
                return Conclusion()
            if request.many and not terminal.is_terminal(sys.stderr):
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
        if not has_noted_stdin:  # What writes to the pipe may have been slow to start.
            note_unread(request)
        return Conclusion(reporter.finish(), reporter.printer.summarised)


def _earlier_jobs(client: Client, request: Request, typed: Sequence[str]) -> list[int]:
    """Find and check the jobs that this one comes after: those that were `typed`, or else a retried job's own."""
    ids = list(dict.fromkeys([client.find_job(text).id for text in typed] or _latest_retries(client, request.after)))
    for job in map(client.job, ids):
        if client.request(job).sources.is_stream:
            raise InvalidRequest(
                f"--after: job {job.id} reads a stream, so only its own command knows if it is complete"
            )
        if client.address.is_remote:
            _check_results_in_time(client, job, request)
    return ids


def _collect_for_retry(client: Client, retried: JobStatus, *, fresh: bool) -> None:
    """Fetch a job's outputs from a head elsewhere, since a success is kept only if its outputs are here."""
    try:
        client.collect(retried)
    except ClusterUnavailable:
        if not fresh:  # Otherwise none is to be kept.
            raise


def _check_results_in_time(client: Client, earlier: JobStatus, request: Request) -> None:
    """A head on another machine does not write an earlier job's results, so a later job cannot read them."""
    for path in filter(None, client.request(earlier).report.files):
        if not (earlier.over and (found := stamp(path)) and found.modified_ns / 1e9 > earlier.created):
            name, wait = os.path.basename(path), client.command("wait", earlier.id)
            problem = f"{name} is written only by `{wait}`, so a job that is submitted before that does not see it"
            if any(name in word for word in request.words):
                raise InvalidRequest(problem)
            terminal.notice(problem)


def _tell_of_reuse(reusable: ReusableResults, size: int) -> None:
    kept = f"keeping {terminal.counted(reusable.kept, 'result')}" if reusable.kept else "there is no result to keep"
    terminal.notice(f"{kept}; {terminal.counted(size - reusable.kept, 'task')} to run")


def _tell_of_changes(reusable: ReusableResults, size: int) -> None:
    """Say if the results that a retry keeps came from other code or files than today's."""
    if stale := reusable.stale():
        mixture = "mix code versions" if reusable.kept < size else "are all from an earlier code version"
        terminal.notice(
            f"code or variables have changed since job {', '.join(map(str, stale))}, so the results {mixture}\n"
            "To run every task with today's code, add --all."
        )
    if changed := [os.path.relpath(path) for path in reusable.changed_files()]:
        advice = "" if stale else "\nIf the tasks read any of that, add --all."
        terminal.notice(
            f"changed since the results that are kept: {first_few(changed, _NAMED, ' and {:,} more')}{advice}"
        )


def _latest_retries(client: Client, jobs: Sequence[int]) -> list[int]:
    """Give the jobs that a retried one comes after: its own earlier jobs, or the latest retry or namesake of each."""
    if not jobs:
        return []
    latest: dict[int, JobStatus] = {}
    for job in reversed(list(client.jobs())):
        retried = client.request(job).retry_of if latest else 0
        for first, earlier in latest.items():
            if retried == earlier.id or (job.name and job.name == earlier.name and earlier.id not in job.after):
                latest[first] = job
        if job.id in jobs:
            latest[job.id] = job
    return [job.id for job in latest.values()]


def _on_end(request: Request, variables: Sequence[str], *, detached: bool) -> Ending | None:
    """Say what the head is to do when the job ends. It saves the results for a detached job, and for `--on-done`."""
    report, words = request.report, []
    if any(report.files) and (detached or request.on_done) and not request.away:
        words.append("results")
        if report.output:
            words.append(f"--output={report.output}")
        if report.junit:
            words.append(f"--junit={report.junit}")
        if report.verbatim:
            words.append("--verbatim")
    return Ending(words, request.on_done, request.folder, variables) if words or request.on_done else None


def _cancel(client: Client, job: int) -> bool:
    """Cancel the job, and say whether it is known to be over."""
    with contextlib.suppress(TimeoutError, ClusterUnavailable):  # A silent head must still be sent the order.
        if client.connection.ask(GetJob(job), Subject, _ANSWER_SECONDS).job.over:
            return True
    with contextlib.suppress(OSError):
        terminal.notice(f"cancelling job {job}")
    try:
        client.cancel(job, timeout=_CANCEL_SECONDS)
    except (TimeoutError, ClusterUnavailable):
        terminal.error(f"job {job} may still be running\n`{client.command('cancel', job)}` stops it.")
        return False
    return True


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

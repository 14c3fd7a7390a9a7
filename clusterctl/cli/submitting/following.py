"""Seeing a draft through: submitting it, following it, and cancelling it if the user gives up."""

import contextlib
import sys
from typing import NamedTuple

from clusterctl.cli import terminal
from clusterctl.cli.reporting.lookup import Lookup, is_over
from clusterctl.cli.reporting.reporter import Reporter
from clusterctl.cli.submitting.drafts import Draft
from clusterctl.cli.submitting.dry_run import print_tasks
from clusterctl.cli.submitting.interrupts import Interrupts
from clusterctl.cli.submitting.stdin import note_unread
from clusterctl.cli.submitting.submission import Submission
from clusterctl.cli.submitting.successes import Successes
from clusterctl.errors import ClusterUnavailable
from clusterctl.protocol.questions import Cancel, Cancelled, JobStatus

# Time for a node to kill what ignores SIGTERM, and for one that is silent to be given up.
_CANCEL_SECONDS = 20.0


class Manner(NamedTuple):
    json: bool
    detach: bool = False
    dry_run: bool = False


class Ending(NamedTuple):
    status: int = 0
    summarised: bool = False  # Some value is to be had only from the cluster.


def submit_draft(lookup: Lookup, draft: Draft, manner: Manner, successes: Successes | None = None) -> Ending:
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


def _print_id(lookup: Lookup, job: int, draft: Draft, json: bool) -> None:
    print(f'{{"id": {job}}}' if json else job)
    if any(draft.request.report[:2]):
        terminal.notice(f"`{lookup.command('wait', job)}` writes the results when the job is over.")


def _cancel(lookup: Lookup, job: int) -> bool:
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

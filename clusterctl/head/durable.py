"""Joins the core to the journal, so that nothing is sent before what it promises is recorded.

A full disk must neither end the head nor lose a result. If a turn cannot be written, the core is not told to `advance`:
it keeps the changes and the messages, and the next turn tries them again with its own. Nodes keep their reports
meanwhile, since those are not confirmed. Only the heartbeat and harmless answers go out.

A removed job is deleted, and the file shrunk, a step in each turn, so that the heartbeat goes on.
"""

import contextlib
import sqlite3
from collections.abc import Callable

from clusterctl.base.limits import RESERVE_BYTES
from clusterctl.core.rows import Changes, Decisions, JobRow
from clusterctl.core.scheduler import Scheduler
from clusterctl.protocol.client import OpenJob
from clusterctl.protocol.ids import task_of
from clusterctl.protocol.node import Printed
from clusterctl.protocol.stored import Parent, Settings
from clusterctl.record.journal import Journal
from clusterctl.transport.coroutines import Coroutine, News

PRINTED = "printed"  # The subject of the news that more output has been recorded.


class DurableScheduler:
    """Starts the core from the journal, and records each turn's changes along with what tasks printed."""

    def __init__(self, journal: Journal, settings: Settings, now: float) -> None:
        self.journal = journal
        self.core = Scheduler(journal, settings, *journal.begin_epoch(), now)
        self.news = News()  # Its subjects are the ids of jobs and tasks that have changed, and `PRINTED`.
        self.printed: list[Printed] = []  # This output has yet to be recorded.
        self.last_serial = journal.last_serial()  # The latest output that is recorded has this serial.
        self.failure: sqlite3.OperationalError | None = None  # This kept the last turn from being recorded.
        self.is_purging = False  # `tidy` has more to do.
        self._may_shrink = False  # A purge has left unused pages in the file.
        self._turns = 0
        self._reserve = RESERVE_BYTES

    def commit(self) -> Decisions:
        """End the turn and record it. If that fails, `failure` is set, and the next turn records both."""
        self._turns += 1
        decisions = self.core.ready()
        if any(decisions.changes or ()) or self.printed:
            try:
                if self.failure:  # Much may have piled up, and a removal may have left it unused pages to fill.
                    self._limit_growth()
                self.journal.write(decisions.changes or Changes(), self.printed)
            except sqlite3.OperationalError as error:
                self.failure = error
                return decisions
            if self.printed:
                self.printed, self.last_serial = [], self.journal.last_serial()
                self.news.tell([PRINTED])
        self.failure = None
        if self.news.awaited:
            self.news.tell(self.core.view.changed())
        self.core.advance()
        return decisions

    def recorded(self) -> Coroutine[None]:
        """Wait until the journal has been given all that has happened so far, whether or not it could take it."""
        turn = self._turns
        while (self.core.view.unrecorded or self.failure) and self._turns == turn:
            yield

    def open(self, request: OpenJob, parent: Parent | None) -> int:
        """Record a new job and give its id, or give that of the job which an earlier copy of this question opened."""
        row = self.journal.with_token(request.token)
        if row is None:
            id, owner = self.journal.jobs_ever() + 1, () if request.kept else tuple(request.owner)
            row = JobRow(id, request.name, request.what, request.token, self.core.view.now, owner, open=True)
            row = row._replace(after=request.after, is_debugging=any(spec.terminal for spec in request.specs))
            row = row._replace(submitter=parent) if request.is_independent else row._replace(parent=parent)
            self.journal.open_job(row, request.request)
            self.core.add_job(row)
        return row.id

    def tidy(self) -> None:
        """Let go of the jobs that are over. Take a step in purging those that are removed and of no use to others."""
        self.is_purging = False
        for id in self.core.view.finished_jobs():
            job = self.core.view.job(id)
            assert job is not None
            purged = job.removed and not self.journal.is_borrowed(id)
            if not purged:
                self.journal.archive(id, freed=bool(job.owner))
            elif not self.journal.purge(id):
                self.is_purging = True
                return
            self._may_shrink |= purged
            self.core.unload_job(id, purged)
        if self._may_shrink:
            self.is_purging = self._may_shrink = not self.journal.shrink()

    def fit(self, urgent: bool = False) -> None:
        """Let the record grow as far as its disk allows. What is `urgent` may use the reserve."""
        with contextlib.suppress(sqlite3.OperationalError):
            if self.failure or urgent:
                self.journal.checkpoint()
        self._reserve = 0 if urgent else RESERVE_BYTES
        self._limit_growth()

    def _limit_growth(self) -> None:
        with contextlib.suppress(sqlite3.OperationalError, OSError):
            self.journal.fit(self._reserve)

    def drop_output(self, is_dropped: Callable[[int], bool]) -> set[int]:
        """Give up what those tasks have printed and the record has yet to take, and say which had printed any."""
        dropped = {each.task for each in self.printed if is_dropped(task_of(each.task))}
        self.printed = [each for each in self.printed if each.task not in dropped]
        return set(map(task_of, dropped))

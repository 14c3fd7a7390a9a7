"""This module joins the core to the journal, so that nothing is sent before what it promises is recorded."""

import sqlite3

from clusterctl.core.rows import Changes, Decisions, JobRow
from clusterctl.core.scheduler import Scheduler, UnloadJob
from clusterctl.protocol.client import OpenJob
from clusterctl.protocol.model import Parent, Settings
from clusterctl.protocol.node import Printed
from clusterctl.record.journal import Journal
from clusterctl.transport.coroutines import Coroutine


class DurableScheduler:
    """This starts the core from the journal, and records each turn's changes there along with what tasks printed."""

    def __init__(self, journal: Journal, settings: Settings, now: float) -> None:
        self.journal = journal
        self.core = Scheduler(journal, settings, *journal.begin_epoch(), now)
        self.printed: list[Printed] = []  # This output has yet to be recorded.
        self.last_serial = journal.last_serial()  # The latest output that is recorded has this serial.
        self.failure: sqlite3.OperationalError | None = None  # This kept the last turn from being recorded.
        self._turns = 0

    def commit(self) -> Decisions:
        """End the turn and record it. If that fails, `failure` is set, and the next turn records both."""
        self._turns += 1
        decisions = self.core.ready()
        if decisions.changes or self.printed:
            try:
                self.journal.write(decisions.changes or Changes(), self.printed)
            except sqlite3.OperationalError as error:
                self.failure = error
                return decisions
            if self.printed:
                self.printed, self.last_serial = [], self.journal.last_serial()
        self.failure = None
        self.core.advance()
        return decisions

    def recorded(self) -> Coroutine[None]:
        """Wait until the journal has been given all that has happened so far, whether or not it could take it."""
        turn = self._turns
        while self.core.view.unrecorded and self._turns == turn:
            yield

    def open(self, request: OpenJob, parent: Parent | None) -> int:
        """Record a new job and give its id, or give that of the job which an earlier copy of this question opened."""
        row = self.journal.with_token(request.token)
        if row is None:
            id, owner = self.journal.jobs_ever() + 1, () if request.kept else tuple(request.owner)
            row = JobRow(id, request.name, request.what, request.token, self.core.view.now, owner, open=True)
            row = row._replace(after=request.after, parent=parent)
            self.journal.open_job(row, request.request)
            self.core.handle(row)
        return row.id

    def tidy(self) -> None:
        """Let go of the jobs that are over, and purge those that are removed and of no use to any other."""
        for id in self.core.view.finished_jobs():
            job = self.core.view.job(id)
            assert job is not None
            purged = job.removed and not self.journal.is_borrowed(id)
            if purged:
                self.journal.purge(id)
            else:
                self.journal.archive(id, freed=bool(job.owner))
            self.core.handle(UnloadJob(id, purged))

"""This module gives the head's disk back: it removes jobs, and makes way for that and for a cancel on a full disk."""

import contextlib
import sqlite3
from collections.abc import Collection, Sequence

from clusterctl.core.rows import CANCELLATION
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.host import Host
from clusterctl.head.mirror import Mirror
from clusterctl.head.store import UNCLAIMED_SECONDS, HeadStore
from clusterctl.protocol.answers import unavailable
from clusterctl.protocol.client import Clean, Cleaned, Remove
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.node import Done
from clusterctl.transport.coroutines import Coroutine, run_in_thread

_CUT_SHORT = CANCELLATION._replace(message="cancelled while the head's disk was full, so its last output is lost")


class Upkeep:
    """While the record cannot be written, only output that its owner has given up is dropped."""

    def __init__(self, host: Host, durable: DurableScheduler, store: HeadStore, mirror: Mirror) -> None:
        self.silenced: set[int] = set()  # These tasks are being cancelled, and what they print is dropped.
        self._host = host
        self._durable = durable
        self._view = durable.core.view
        self._store = store
        self._mirror = mirror

    def make_way_for_stopping(self, tasks: Collection[int]) -> Coroutine[None]:
        """See to it that the order to stop these tasks is recorded, even if their output has filled the disk."""
        yield from self._durable.recorded()
        if self._durable.failure:
            placed = {id for id in tasks if (task := self._view.task(id)) and task.node}
            self.silenced |= self._durable.drop_output(placed.__contains__)
            self._durable.fit(urgent=True)
            yield from self._durable.recorded()

    def concluded(self, done: Done) -> Done:
        """A task whose output was dropped must not pass for a success."""
        if done.task not in self.silenced:
            return done
        self.silenced.remove(done.task)
        return done._replace(values=(), error=_CUT_SHORT)

    def remove(self, removals: Sequence[Remove]) -> Coroutine[None]:
        """Free handles or forget jobs, and wait until the disk has the room back."""
        durable, jobs = self._durable, {removal.job for removal in removals if not removal.handles}
        for removal in removals:
            durable.core.handle(removal)
        for job in jobs:
            self._mirror.forget(job)
        yield from durable.recorded()
        if durable.failure:
            yield from self._make_way_for_removing({job for job in jobs if not durable.journal.is_borrowed(job)})
        if jobs and not durable.failure:
            self._open_reserve()
            durable.is_purging = True
            while durable.is_purging and not durable.failure:
                yield
            durable.fit()
        if jobs and durable.failure:
            printing = ", ".join(map(str, sorted({job_of(each.task) for each in durable.printed})))
            advice = (
                f"`clusterctl cancel` job {printing}, whose output fills it" if printing else "free some space there"
            )
            raise unavailable(f"the head's disk is still full\nThe removal is completed once you {advice}.")

    def clean(self, clean: Clean) -> Coroutine[Cleaned]:
        view, cache = self._view, self._store.cache
        jobs = {id for id in clean.jobs if (job := view.job(id)) and job.listed and not view.is_active(id)}
        size = sum(each.value.size for each in view.stored_values() if each.kept and job_of(each.handle) in jobs)
        size += sum(map(self._durable.journal.weight, jobs))
        if not clean.dry_run:
            yield from self.remove([Remove(job, ()) for job in sorted(jobs)])
        # A job's code is uploaded before the job exists, so one may be on its way to any cluster that has nodes.
        starts = [*(job.created for job in view.active_jobs()), *([view.now] if view.nodes() else [])]
        before = min([clean.before, *(start - UNCLAIMED_SECONDS for start in starts)])
        cached = sum(found.st_size for found in cache.blobs.listing().values() if found.st_mtime < before)
        if cached and not clean.dry_run:
            yield from run_in_thread(self._host.loop, lambda: cache.trim(before, limit=-1))
        return Cleaned(size, cached)

    def _make_way_for_removing(self, jobs: set[int]) -> Coroutine[None]:
        """Delete the output of these jobs at once, since their removal cannot be recorded before there is room."""
        durable = self._durable
        durable.drop_output(lambda task: job_of(task) in jobs)
        self._open_reserve()
        with contextlib.suppress(sqlite3.OperationalError):  # Other programs have taken the reserve.
            for job in jobs:
                while not durable.journal.purge_output(job):
                    durable.journal.checkpoint()
                    yield
        yield from durable.recorded()

    def _open_reserve(self) -> None:
        """Let a removal use the reserve, unless a running job could print it full and then not even be cancelled."""
        self._durable.fit(urgent=not any(job.unsettled for job in self._view.active_jobs()))

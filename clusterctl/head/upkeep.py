"""Gives the head's disk back: removes jobs, and makes way for a removal or a cancel when the disk is full.

Both must be recorded before they take effect, and on a full disk they cannot be. So the record leaves a reserve on its
disk (`Journal.fit`) that only they may use, and the output of the tasks that they end is dropped.
"""

import contextlib
import math
import sqlite3
from collections.abc import Collection, Sequence

from clusterctl.base.files import remove
from clusterctl.core.rows import CANCELLATION
from clusterctl.head.blocks import HeadBlocks
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.host import Host
from clusterctl.head.store import HeadStore
from clusterctl.protocol.answers import invalid, unavailable
from clusterctl.protocol.client import Clean, Cleaned, Remove
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.node import Done
from clusterctl.record.awaited import awaited_jobs
from clusterctl.record.journal import Journal
from clusterctl.transport.coroutines import Coroutine, run_in_thread
from clusterctl.trees.collect import Rule
from clusterctl.trees.landing import kept_folder

_CUT_SHORT = CANCELLATION._replace(message="cancelled while the head's disk was full, so its last output is lost")


class Upkeep:
    """While the record cannot be written, only output that its owner has given up is dropped."""

    def __init__(self, host: Host, durable: DurableScheduler, store: HeadStore, blocks: HeadBlocks) -> None:
        self.output_dropped: set[int] = set()  # These tasks are being cancelled, and what they print is dropped.
        self._host = host
        self._durable = durable
        self._view = durable.core.view
        self._store = store
        self._blocks = blocks

    def make_way_for_stopping(self, tasks: Collection[int]) -> Coroutine[None]:
        """See to it that the order to stop these tasks is recorded, even if their output has filled the disk."""
        yield from self._durable.recorded()
        if self._durable.failure:
            placed = {id for id in tasks if (task := self._view.task(id)) and task.node}
            self.output_dropped |= self._durable.drop_output(placed.__contains__)
            self._durable.fit(urgent=True)
            yield from self._durable.recorded()

    def concluded(self, done: Done) -> Done:
        """A task whose output was dropped must not pass for a success."""
        if done.task not in self.output_dropped:
            return done
        self.output_dropped.remove(done.task)
        return done._replace(values=(), error=_CUT_SHORT)

    def remove(self, removals: Sequence[Remove]) -> Coroutine[int]:
        """Free handles or forget jobs, and wait until the disk has the room back. Count the bytes of their files."""
        durable, jobs = self._durable, {removal.job for removal in removals if not removal.handles}
        needed = self._needed() if jobs else {}
        if job := next((job for job in sorted(jobs) if job in needed), 0):
            problem = f"job {needed[job]} has yet to finish, and needs the outputs of job {job}"
            raise invalid(f"{problem}\nWait for it, or stop it with `clusterctl cancel {needed[job]}`.")
        has_deliveries = any(durable.journal.deliveries(job, 0, most=1) for job in jobs)
        for removal in removals:
            durable.core.remove(removal)
        if kept := [kept_folder(self._host.folder.landings, job) for job in jobs]:
            yield from run_in_thread(self._host.loop, lambda: list(map(remove, kept)))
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
            advice = "free some space there"
            if printing:
                advice = f"`clusterctl cancel` job {printing}, whose output fills it"
            raise unavailable(f"the head's disk is still full\nThe removal is completed once you {advice}.")
        # Its outputs cannot be told from the files that are only cached, which the next job can send again.
        return (yield from self._blocks.collect(Rule(before=math.inf))) if has_deliveries else 0

    def _needed(self) -> dict[int, int]:
        """Give the finished jobs whose outputs an unfinished one has yet to find, each with such a one."""
        journal = self._durable.journal
        needed: dict[int, int] = {}
        for job in self._view.active_jobs():
            awaited = [row for row in map(journal.job, awaited_jobs(journal, job.id)) if row]
            if any(journal.deliveries(row.id, 0, most=1) for row in awaited):
                needed |= {row.id: job.id for row in awaited if not self._view.is_active(row.id)}
        return needed

    def clean(self, clean: Clean) -> Coroutine[Cleaned]:
        view = self._view
        jobs = {id for id in clean.jobs if (job := view.job(id)) and job.listed and not view.is_active(id)}
        jobs -= self._needed().keys() if jobs else set()
        size = sum(each.value.size for each in view.stored_values() if each.kept and job_of(each.handle) in jobs)
        size += yield from run_in_thread(self._host.loop, lambda: self._weigh(jobs))
        if not clean.dry_run:
            size += yield from self.remove([Remove(job, ()) for job in sorted(jobs)])
        cached = 0
        if clean.before:
            rule = Rule(clean.before, dry_run=clean.dry_run)
            cached = yield from self._blocks.collect(rule, spares_listed=True, removed=set(clean.removed))
        return Cleaned(sorted(jobs), size, cached)

    def _weigh(self, jobs: Collection[int]) -> int:
        with Journal.open(self._host.folder.record) as journal:
            return sum(map(journal.weight, jobs))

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

"""Clients' requests to open, seal, cancel and remove jobs, and noticing that a client has gone.

A process id is only a hint, since the client may be on another machine or in a container. A job ends when its client
falls silent. A head that shares the client's process table sees its exit within a heartbeat, and need not wait for
that.
"""

import sqlite3

from clusterctl.base.limits import KILL_GRACE_SECONDS
from clusterctl.core.rows import CANCELLATION, JobRow
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.host import Host
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.store import HeadStore
from clusterctl.head.upkeep import Upkeep
from clusterctl.protocol.answers import Ok, RequestError, invalid, unavailable
from clusterctl.protocol.client import Cancel, Cancelled, Confirm, OpenJob, Remove, SealJob
from clusterctl.protocol.stored import CANCELLED, RUNNING, WAITING, Error, Owner, Parent
from clusterctl.transport.coroutines import Coroutine, Coroutines, until

_DOWN = Error("cancelled", "Cancelled", "the cluster was taken down", "head")
# Past this, tasks that have not stopped go with their nodes.
STOP_SECONDS = 4.0
# However short the orphan timeout is, a client may miss a few pings.
SHORTEST_SILENCE_SECONDS = 3.0


class Jobs:
    """Passes each request about a job on to the core, and waits for its effect."""

    def __init__(
        self,
        host: Host,
        durable: DurableScheduler,
        store: HeadStore,
        rpc: NodeRpc,
        upkeep: Upkeep,
        coroutines: Coroutines,
    ) -> None:
        self._coroutines = coroutines
        self.going_down = False
        self._host = host
        self._durable = durable
        self._core = durable.core
        self._view = durable.core.view
        self._store = store
        self._rpc = rpc
        self._upkeep = upkeep
        self._owners: dict[int, Owner] = {}  # The row of a kept job names none.
        self._silences: dict[int, float] = {}

    @property
    def trouble(self) -> str:
        """Say what is wrong with the record, if anything is."""
        failure = self._durable.failure
        return f"cannot write {self._host.folder.record}: {failure}" if failure else ""

    @property
    def refusal(self) -> str:
        """Say why the cluster takes no new work, if it takes none."""
        return self.trouble or ("it is being taken down" if self.going_down else "")

    def check_taking(self) -> None:
        if self.refusal:
            raise unavailable(f"the cluster takes no new work: {self.refusal}")

    def find(self, id: int) -> JobRow:
        if job := self._view.job(id):
            return job
        raise invalid(f"job {id} {'was removed' if 0 < id <= self._durable.journal.jobs_ever() else 'never existed'}")

    def open(self, request: OpenJob, parent: Parent | None) -> JobRow:
        """Open a job, which lasts for as long as its client is heard from."""
        self.check_taking()
        for spec in request.specs:
            self._view.check(spec)
        for earlier in request.after:
            self.find(earlier)
        try:
            id = self._durable.open(request, parent)
        except sqlite3.OperationalError as error:
            advice = "Nothing ran. Free some space there."
            raise unavailable(f"cannot record the job in {self._host.folder.path}: {error}\n{advice}") from None
        self._owners[id] = request.owner
        return self.find(id)

    def confirm(self, request: Confirm) -> Coroutine[Ok]:
        yield from self._durable.recorded()
        self.check_taking()
        return Ok()

    def seal(self, request: SealJob) -> Coroutine[JobRow]:
        """Start a kept job if all of it could be recorded. End any other, and wait for its processes."""
        job, view = self._view.job(request.job), self._view
        if job is None:
            raise _given_up(request.job)
        if job.owner:
            self._abandon(job.id)
            stopping = view.stopping_tasks(job.id)
            yield from until(lambda: not any(map(self._is_on_a_worker, stopping)), STOP_SECONDS, self._host.clock)
            while self._rpc.is_ending(job.id):
                yield
            return view.job(job.id) or job
        yield from self._durable.recorded()
        if request.abandon or self.refusal:
            self._abandon(job.id)
        else:
            self._core.seal(job.id, request.borrows)
        job = self.find(job.id)
        if job.removed and not request.abandon:
            self.check_taking()
            raise _given_up(job.id)
        return job

    def cancel(self, cancel: Cancel) -> Coroutine[Cancelled]:
        job = self.find(cancel.job)
        cancelled: list[int] = []
        if cancel.tasks:
            stopped = cancelled = yield from self._cancel_tasks(cancel)
        else:
            self._core.stop_job(job.id, CANCELLATION)
            stopped = self._view.stopping_tasks(job.id)
            if job.owner and self._durable.journal.request(job.id):  # It reads a stream, and would submit more.
                self._abandon(job.id)
            yield from self._upkeep.make_way_for_stopping(stopped)
            if self.trouble and not (job.unsettled or job.open):
                advice = f"Free some space there, or give up its output with `clusterctl rm {job.id}`."
                raise unavailable(f"job {job.id} has ended, but the head {self.trouble}\n{advice}")
            for id in stopped:
                while (task := self._view.task(id)) and task.state in (WAITING, RUNNING):
                    yield from self._upkeep.make_way_for_stopping(stopped)
                    yield
        ancestors = set(stopped)
        yield from until(lambda: not self._view.is_unwinding(ancestors), STOP_SECONDS, self._host.clock)
        return Cancelled(cancelled)

    def remove(self, remove: Remove) -> Coroutine[Ok]:
        if remove.handles or remove.job > self._durable.journal.jobs_ever():  # Otherwise it may be asked again.
            self.find(remove.job)
        yield from self._upkeep.remove([remove])
        return Ok()

    def end_all(self) -> Coroutine[None]:
        """Stop every job, and wait a while for their processes to end."""
        view, clock = self._view, self._host.clock
        ids = {job.id for job in view.active_jobs()}
        for job in sorted(view.active_jobs()):
            if not (job.parent and job.open):  # Its parent would fail on seeing that, before it was stopped itself.
                self._core.stop_job(job.id, _DOWN)
        yield from self._upkeep.make_way_for_stopping([task for id in ids for task in view.stopping_tasks(id)])
        yield from until(lambda: not any(j.unsettled for j in view.active_jobs() if j.id in ids), STOP_SECONDS, clock)
        for id in sorted(ids):
            self._core.abandon(id)
        yield from self._store.tidy()
        yield from until(lambda: not any(map(self._rpc.is_ending, ids)), KILL_GRACE_SECONDS, clock)

    def on_heard(self, job: int) -> None:
        """Note that the job's client has just been heard from."""
        self._silences.pop(job, None)

    def age_clients(self, seconds: float) -> None:
        """End each open job whose client has been silent for too long, or is known to have exited.

        Silence is counted in the head's own ticks, so a head that was paused or restarted blames no one.
        """
        jobs = [job for job in self._view.active_jobs() if job.open]
        self._silences = {job.id: self._silences.get(job.id, 0.0) + seconds for job in jobs}
        self._owners = {job.id: self._owners[job.id] for job in jobs if job.id in self._owners}
        longest = max(self._view.settings.orphan_timeout, SHORTEST_SILENCE_SECONDS)
        for job in jobs:
            owner = Owner(*job.owner) if job.owner else self._owners.get(job.id)  # type: ignore[arg-type]
            if self._silences[job.id] > longest or (owner and self._host.has_exited(owner)):
                self._abandon(job.id)

    def _cancel_tasks(self, cancel: Cancel) -> Coroutine[list[int]]:
        """Cancel tasks until it is certain of each whether that worked, and give those for which it did."""
        while self._view.awaited():  # Until those nodes have spoken, any task could be running.
            yield
        # The last go first, so that none is started by the cancelling of the one before it.
        unsure, cancelled = sorted(cancel.tasks, reverse=True), []
        while True:
            asked, unsure = unsure, []
            for id in asked:
                self._core.cancel_task(id, cancel.running, cancel.as_success)
                task = self._view.task(id)
                if task is None:
                    continue
                if task.state == CANCELLED:
                    cancelled.append(id)
                elif cancel.running and task.state in (WAITING, RUNNING):
                    unsure.append(id)  # Its node has yet to stop it.
                elif task.state == WAITING and not task.may_have_started:
                    unsure.append(id)  # It was sent ahead, and will soon have started or come back.
            if not unsure:
                return cancelled
            if cancel.running and self.trouble:
                yield from self._upkeep.make_way_for_stopping(unsure)
            yield

    def _is_on_a_worker(self, id: int) -> bool:
        task = self._view.task(id)
        return bool(task and task.node)

    def _abandon(self, job: int) -> None:
        if self._view.is_open(job):
            self._core.abandon(job)
            # Nested jobs come by the thousand, so their uploads wait for the next trim.
            if not self._view.ancestors(job):
                self._coroutines.start(self._store.tidy())


def _given_up(job: int) -> RequestError:
    cause = "the head had not heard from this command for too long, or was taken down"
    return unavailable(f"job {job} was given up before all of it had arrived, so nothing ran\nEither {cause}.")

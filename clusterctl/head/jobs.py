"""Accepting, cancelling and removing jobs."""

import sqlite3

from clusterctl.base.limits import KILL_GRACE_SECONDS
from clusterctl.base.machine import machine_id
from clusterctl.base.processes import Process
from clusterctl.core.model import UNSETTLED, Job
from clusterctl.core.readiness import needs_of
from clusterctl.core.scheduler import CANCELLATION
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.store import HeadStore
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.client import Cancel, Cancelled, Confirm, OpenJob, Owner, Remove, SealJob
from clusterctl.protocol.ids import handle_text
from clusterctl.protocol.model import KEPT, Error, Ok, RequestError, invalid, unavailable
from clusterctl.transport.coroutines import Coroutine, until

_DOWN = Error("cancelled", "Cancelled", "the cluster was taken down", "head")
# Past this, tasks that have not stopped go with their nodes.
STOP_SECONDS = 4.0
# However short the orphan timeout is, a client may miss a few pings.
SHORTEST_LEASE_SECONDS = 3.0


class Jobs:
    def __init__(self, folder: ClusterFolder, ledger: DurableScheduler, store: HeadStore, errands: NodeRpc) -> None:
        self.refusing = ""  # Why no new job is taken.
        self._folder = folder
        self._owners: dict[int, Owner] = {}  # The row of a kept job names none.
        self._silences: dict[int, float] = {}
        self._ledger = ledger
        self._core = ledger.core
        self._state = ledger.state
        self._store = store
        self._errands = errands

    def find(self, id: int) -> Job:
        if job := self._ledger.job(id):
            return job
        raise invalid(f"job {id} {'was removed' if 0 < id <= self._ledger.journal.jobs_ever() else 'never existed'}")

    def open(self, request: OpenJob) -> Job:
        """Open a job, and give its client the lease."""
        self.check_taking()
        for spec in request.specs:
            if refusal := self._core.lanes.refusal(needs_of(spec.options, "", ranks=tuple(spec.ranks))):
                raise RequestError(refusal)
        try:
            job = self._ledger.open(request)
        except sqlite3.OperationalError as error:
            raise self._unwritable(error) from None
        self._owners[job.id] = request.owner
        return job

    def confirm(self, request: Confirm) -> Coroutine[Ok]:
        yield from self._ledger.recorded()
        self.check_taking()
        return Ok()

    def seal(self, request: SealJob) -> Coroutine[Job]:
        """Start a kept job if all of it could be recorded. End any other, and wait for its processes."""
        job = self.find(request.job)
        if job.holder != KEPT:
            self._close(job)
            stopping = [t for t in self._state.tasks.values() if t.job is job and t.stopping and t.worker]
            yield from until(lambda: not any(task.worker for task in stopping), STOP_SECONDS)
            yield from until(lambda: not self._errands.is_ending(job))
            return job
        yield from self._ledger.recorded()
        if job.open and (request.abandon or self.refusing):
            self._close(job)
        elif job.open:
            self._core.seal(job, request.borrows)
        if job.removed and not request.abandon:
            self.check_taking()
            raise unavailable(f"job {job.id} was given up before all of it had arrived, so nothing ran")
        return job

    def cancel(self, cancel: Cancel) -> Coroutine[Cancelled]:
        job = self.find(cancel.job)
        if not cancel.tasks:
            stopping = [task for task in self._state.tasks.values() if task.job is job and task.state in UNSETTLED]
            if job.unsettled:
                self._core.outcomes.stop_job(job, CANCELLATION)
            stopping = [task for task in stopping if task.state in UNSETTLED]
            yield from until(lambda: not any(task.state in UNSETTLED for task in stopping))
            return Cancelled(())
        yield from until(lambda: not self._core.members.awaited)  # Until then, any could be running.
        # The last go first, so that none is started by the cancelling of the one before it.
        unsure = [task for id in sorted(cancel.tasks, reverse=True) if (task := self._ledger.recall(id))]
        cancelled: list[int] = []
        while True:
            verdicts = [(task, self._core.cancel(task, cancel.running)) for task in unsure]
            cancelled += [task.id for task, verdict in verdicts if verdict]
            if not (unsure := [task for task, verdict in verdicts if verdict is None]):
                return Cancelled(cancelled)
            yield

    def remove(self, remove: Remove) -> Ok:
        job = self.find(remove.job)
        if not remove.handles:
            if job.unsettled or job.open:
                raise invalid(f"job {job.id} has not finished\nStop it first with `clusterctl cancel {job.id}`.")
            self._ledger.remove(job)
        for handle in remove.handles:
            if self._store.task(handle).state in UNSETTLED:
                raise invalid(f"handle {handle_text(handle)} is still pending\nWait for its task, or cancel that.")
        for handle in remove.handles:
            self._core.handles.hold(handle, KEPT, False)
        return Ok()

    def end_all(self) -> Coroutine[None]:
        active = list(self._state.active.values())
        for job in active:
            if job.open and job.holder == KEPT:
                self._close(job)
            elif job.unsettled:
                self._core.outcomes.stop_job(job, _DOWN)
        yield from until(lambda: not any(job.unsettled for job in active), STOP_SECONDS)
        for job in active:
            self._close(job)
        yield from until(lambda: not any(map(self._errands.is_ending, active)), KILL_GRACE_SECONDS)

    def renew_lease(self, job: int) -> None:
        """Note that the job's client has just been heard from."""
        self._silences.pop(job, None)

    def age_leases(self, seconds: float) -> None:
        """End each open job whose client has been silent for too long, or is known to have exited.

        Silence is counted in the head's own ticks, so a head that was paused or restarted blames no one.
        """
        jobs = [job for job in self._state.active.values() if job.open]
        self._silences = {job.id: self._silences.get(job.id, 0.0) + seconds for job in jobs}
        self._owners = {job.id: self._owners[job.id] for job in jobs if job.id in self._owners}
        for job in jobs:
            owner = Owner._make((*job.opening.owner, 0)[:3]) if job.opening.owner else self._owners.get(job.id)
            exited = owner and owner.machine in (0, machine_id()) and not Process(owner.pid, owner.started).alive()
            if exited or self._silences[job.id] > max(self._state.settings.orphan_timeout, SHORTEST_LEASE_SECONDS):
                self._close(job)

    def _close(self, job: Job) -> None:
        if job.open:
            self._core.abandon(job)
            self._store.tidy()

    def check_taking(self) -> None:
        if self.refusing:
            raise unavailable(f"the cluster takes no new work: {self.refusing}")

    def _unwritable(self, error: Exception) -> RequestError:
        return unavailable(
            f"cannot record the job in {self._folder.path}: {error}\nNothing ran. Free some space there."
        )

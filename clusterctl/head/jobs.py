"""Accepting, cancelling and removing jobs."""

import contextlib
import sqlite3

from clusterctl.base.limits import KILL_GRACE_SECONDS
from clusterctl.base.processes import Process
from clusterctl.core.model import UNSETTLED, Job
from clusterctl.core.readiness import needs_of
from clusterctl.core.scheduler import CANCELLATION
from clusterctl.data.blobs import checked
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.store import HeadStore
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.client import Cancel, Cancelled, CloseJob, NewJob, OpenJob, Remove
from clusterctl.protocol.ids import handle_text
from clusterctl.protocol.model import KEPT, Error, Ok, RequestError, invalid, unavailable
from clusterctl.record import spool
from clusterctl.transport.coroutines import Coroutine, until

_DOWN = Error("cancelled", "Cancelled", "the cluster was taken down", "head")
# Past this, tasks that have not stopped go with their nodes.
STOP_SECONDS = 4.0


class Jobs:
    def __init__(self, folder: ClusterFolder, ledger: DurableScheduler, store: HeadStore, errands: NodeRpc) -> None:
        self.refusing = ""  # Why no new job is taken.
        self._folder = folder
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
        self.check_taking()
        try:
            return self._ledger.open(request)
        except sqlite3.OperationalError as error:
            raise self._unwritable(error) from None

    def accept(self, new: NewJob) -> Job:
        if job := self._ledger.accepted(new.token):
            return job
        path = self._folder.spool / checked(new.token)
        try:
            self.check_taking()
            for spec in new.specs:
                if refusal := self._core.lanes.refusal(needs_of(spec.options, "", ranks=tuple(spec.ranks))):
                    raise RequestError(refusal)
            with path.open("rb") as file:
                job = self._ledger.accept(new, *spool.read(file))
        except (OSError, sqlite3.OperationalError) as error:
            raise self._unwritable(error) from None
        finally:
            with contextlib.suppress(OSError):
                path.unlink()
        return job

    def close(self, request: CloseJob) -> Coroutine[Ok]:
        job = self.find(request.job)
        self._close(job)
        stopping = [task for task in self._state.tasks.values() if task.job is job and task.stopping and task.worker]
        yield from until(lambda: not any(task.worker for task in stopping), STOP_SECONDS)
        yield from until(lambda: not self._errands.is_ending(job))
        return Ok(self._errands.warnings.pop(job.id, ""))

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
            if job.unsettled:
                self._core.outcomes.stop_job(job, _DOWN)
        yield from until(lambda: not any(job.unsettled for job in active), STOP_SECONDS)
        for job in active:
            self._close(job)
        yield from until(lambda: not any(map(self._errands.is_ending, active)), KILL_GRACE_SECONDS)

    def bury_clients(self) -> None:
        """A client that is merely silent keeps its job."""
        for job in [job for job in self._state.active.values() if job.open]:
            pid, started = job.opening.owner
            if not Process(int(pid), started).alive():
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

"""How the cluster, its jobs and their tasks are, for `status`, `wait` and the dashboard."""

import os
from collections import deque
from collections.abc import Sequence

from clusterctl.core.rows import DEAD, HEALTHY, QUARANTINED, SUSPECT, JobRow
from clusterctl.head.activity import Activities, Outlook
from clusterctl.head.datasets import DataSetSource
from clusterctl.head.durable import PRINTED, DurableScheduler
from clusterctl.head.environments import EnvironmentBroker
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.nodes import NodeManager
from clusterctl.protocol.client import Inspect, Inspection, JobStatus, Live, NodeStatus, Status, Watch
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.stored import RUNNING, STATES, WAITING
from clusterctl.record.queries import job_status
from clusterctl.transport.coroutines import Clock, Coroutine

WATCH_SECONDS = 0.5
FINISHED_JOBS_SHOWN = 10
NOTICES_SHOWN = 30
# Samples are half a second apart.
_RATE_SAMPLES = 6
_FORECAST_SAMPLES = 240
_Samples = deque[tuple[float, float]]


class StatusReporter:
    """The reporter adds rates, forecasts and the supervisors' knowledge to what the core and the record say."""

    def __init__(
        self,
        durable: DurableScheduler,
        nodes: NodeManager,
        rpc: NodeRpc,
        datasets: DataSetSource,
        environments: EnvironmentBroker,
        clock: Clock,
    ) -> None:
        self._durable = durable
        self._view = durable.core.view
        self._nodes = nodes
        self._rpc = rpc
        self._datasets = datasets
        self._environments = environments
        self._clock = clock
        self.activities = Activities(durable.core)
        self._settled: _Samples = deque(maxlen=_RATE_SAMPLES)
        self._progress: dict[int, _Samples] = {}

    def sample(self) -> None:
        """Note how many tasks have settled, in all and in each job that has begun to run."""
        view, jobs = self._view, self._view.active_jobs()
        self.activities.tidy()
        self._settled.append((view.now, view.settled))
        self._progress = {job.id: self._progress.get(job.id) or deque(maxlen=_FORECAST_SAMPLES) for job in jobs}
        for job in jobs:
            if job.steering.paused:  # The pause says nothing of its pace.
                self._progress[job.id].clear()
            elif self._progress[job.id] or job.counts[STATES.index(RUNNING)]:
                self._progress[job.id].append((view.now, _settled(job) + self.activities.outlook(job.id).progress))

    def status(self, trouble: str) -> Status:
        view = self._view
        nodes = [self._node(node.name) for node in view.nodes()]
        recent, counts = self._jobs()
        return Status(
            pid=os.getpid(),
            now=view.now,
            healthy=not trouble and not any(node.state in (SUSPECT, DEAD, QUARANTINED) for node in nodes),
            trouble=trouble,
            **view.heartbeat()._asdict(),
            counts=counts,
            tasks_per_second=_rate(self._settled, view.now, view.settled),
            nodes=nodes,
            jobs=[self.job(row) for row in recent],
            notices=view.notices()[-NOTICES_SHOWN:],
            settings=view.settings,
            failures=view.failures(),
            in_use=view.limits_in_use(),
        )

    def job(self, row: JobRow) -> JobStatus:
        view, outlook = self._view, self.activities.outlook(row.id)
        return job_status(row)._replace(
            cpu_seconds=row.cpu_seconds + outlook.cpu_seconds,
            peak_bytes=max(row.peak_bytes, outlook.peak_bytes),
            progress=outlook.progress,
            seconds_left=self._forecast(row, outlook),
            printed=self._durable.last_serial,
            live_nodes=sum(view.liveness(name) == HEALTHY for name in self._nodes.supervisors)
            or int(view.expects_a_node()),
            start_timeout=view.settings.start_timeout,
            warning="\n".join([*view.notices_of(row.id), self._rpc.warnings.get(row.id, "")]).strip(),
            transfer=self._environments.describe_job(row.id) or self._datasets.describe(row.id) or outlook.fetching,
        )

    def _forecast(self, row: JobRow, outlook: Outlook) -> float | None:
        """Go by the job's recent rate, or by its slowest task if that is longer or if none is waiting."""
        waiting = row.counts[STATES.index(WAITING)]
        if not row.unsettled or (waiting and row.steering.paused):
            return None
        if outlook.slowest is not None and not waiting:
            return outlook.slowest
        samples = self._progress.get(row.id, deque())
        if not _settled(row) and len(samples) < _RATE_SAMPLES:  # The first reports mostly show how long starting took.
            return None
        rate = _rate(samples, self._view.now, _settled(row) + outlook.progress)
        return max((row.unsettled - outlook.progress) / rate, outlook.slowest or 0) if rate > 0 else None

    def watch(self, job: JobRow, watch: Watch) -> Coroutine[JobStatus]:
        """Answer when there is news of a job, or after a while. Its end is news only once its runners are done."""
        view = self._view

        def has_news() -> bool:
            now = view.job(job.id) if view.is_active(job.id) else None
            if now is None or 0 <= watch.printed < self._durable.last_serial:
                return True
            return (now.unsettled > 0 or now.open) and _settled(now) > watch.settled

        deadline = self._clock() + WATCH_SECONDS
        subjects = [job.id, PRINTED] if watch.printed >= 0 else [job.id]
        while not has_news() and self._clock() <= deadline:
            yield self._durable.news.of(*subjects)
        while self._rpc.is_ending(job.id):
            yield
        return self.job(view.job(job.id) or job)

    def inspect(self, inspect: Inspect) -> Inspection:
        tasks = filter(None, map(self._view.live, inspect.tasks or self._view.running_tasks(inspect.job)))
        return Inspection([task._replace(activity=self.activities.of(task.task)) for task in tasks])

    def live(self, task: int, reasons: bool) -> Live | None:
        """Give what the record lacks about a task, if the task is in memory."""
        live = self._view.live(task, reasons)
        if live is None or live.state != RUNNING:
            return live
        live = live._replace(activity=self.activities.of(task))
        if reasons and not live.reason:
            if live.activity and live.activity.fetching:
                return live._replace(reason=f"it waits for a file: sending {live.activity.fetching} to {live.node}")
            if transfer := self._environments.describe_job(job_of(task), live.node):
                return live._replace(reason=f"it waits for its environment: {transfer}")
            if transfer := self._datasets.describe(job_of(task), live.node):
                return live._replace(reason=f"it waits for its data: {transfer}")
        return live

    def running(self, job: int) -> list[int]:
        return self._view.running_tasks(job)

    def _jobs(self) -> tuple[list[JobRow], Sequence[int]]:
        """List the unfinished and the latest jobs, and count the tasks of all."""
        view, journal = self._view, self._durable.journal
        loaded = {job.id: job for job in view.loaded_jobs()}
        archived = [row for row in journal.archived_jobs(FINISHED_JOBS_SHOWN) if row.id not in loaded]
        listed = [row for row in loaded.values() if row.listed]
        rows = sorted([*archived, *listed], key=lambda row: row.id)
        # A job that is in memory counts as it is there, even if it has been archived before.
        tallies = [(0, 0, *journal.tally(0))]  # An archived job has no waiting or running tasks.
        tallies += [(0, 0, *(-count for count in journal.tally(id))) for id in loaded]
        latest = [row.id for row in rows if not (view.is_active(row.id) or row.parent)][-FINISHED_JOBS_SHOWN:]
        shown = [row for row in rows if view.is_active(row.id) or row.id in latest]
        return shown, [sum(column) for column in zip(*tallies, *(row.counts for row in listed), strict=True)]

    def _node(self, name: str) -> NodeStatus:
        supervisor = self._nodes.supervisors[name]
        node = self._view.node_status(name, supervisor.member.kind, supervisor.failures)
        return node._replace(manual=True) if supervisor.member.manual else node


def _settled(job: JobRow) -> int:
    return sum(job.counts) - job.unsettled


def _rate(samples: _Samples, now: float, count: float) -> float:
    return (count - samples[0][1]) / (now - samples[0][0]) if samples and now > samples[0][0] else 0.0

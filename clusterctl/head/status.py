"""The head's answers about the state of things."""

import os
from collections import deque
from collections.abc import Sequence

from clusterctl.core.explain import explain
from clusterctl.core.model import DEAD, HEALTHY, QUARANTINED, SUSPECT, Job, Node, Task, Worker
from clusterctl.core.rows import JobRow
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.nodes import NodeManager
from clusterctl.protocol.client import Inspect, Inspection, JobStatus, Live, NodeStatus, Status, Watch, WorkerStatus
from clusterctl.protocol.model import HEAD, RUNNING
from clusterctl.record.queries import job_status
from clusterctl.transport.coroutines import Coroutine, until

WATCH_SECONDS = 0.5
JOBS_SHOWN = 10  # Of those that have finished.
NOTICES_SHOWN = 30
# Samples are half a second apart.
_RATE_SAMPLES = 6
_FORECAST_SAMPLES = 240
_Samples = deque[tuple[float, int]]


class StatusReporter:
    def __init__(self, ledger: DurableScheduler, roster: NodeManager, errands: NodeRpc) -> None:
        self.trouble = ""  # Of the head itself.
        self.printed = ledger.journal.last_serial()
        self._ledger = ledger
        self._core = ledger.core
        self._state = ledger.state
        self._roster = roster
        self._errands = errands
        self._settled: _Samples = deque(maxlen=_RATE_SAMPLES)
        self._progress: dict[int, _Samples] = {}
        self._shelved: tuple[object, list[JobRow], Sequence[int]] = (None, [], ())

    def sample(self) -> None:
        state = self._state
        self._settled.append((state.now, state.settled))
        self._progress = {id: self._progress.get(id) or deque(maxlen=_FORECAST_SAMPLES) for id in state.active}
        for id, samples in self._progress.items():
            job = state.active[id]
            if samples or job.counts[RUNNING]:
                samples.append((state.now, job.size - job.unsettled))

    def status(self) -> Status:
        state, ring = self._state, self._core.ring
        nodes = [self._node(node) for node in state.nodes.values()]
        recent, counts = self._jobs()
        return Status(
            pid=os.getpid(),
            now=state.now,
            healthy=not self.trouble and not any(node.state in (SUSPECT, DEAD, QUARANTINED) for node in nodes),
            trouble=self.trouble,
            round=ring.rounds,
            closed=ring.closed,
            latency_ms=ring.latency_ms,
            first_hop_ms=ring.first_hop_ms,
            order=[HEAD, *(node.name for node in ring.order)],
            counts=counts,
            tasks_per_second=_rate(self._settled, state.now, state.settled),
            nodes=nodes,
            jobs=[self.job(row) for row in recent],
            notices=list(state.notices)[-NOTICES_SHOWN:],
            settings=state.settings,
        )

    def job(self, row: JobRow) -> JobStatus:
        state, left = self._state, sum(row.counts[:2])
        rate = _rate(self._progress.get(row.id, deque()), state.now, sum(row.counts) - left)
        return job_status(row)._replace(
            seconds_left=left / rate if rate > 0 and left else None,
            printed=self.printed,
            live_nodes=sum(node.liveness == HEALTHY for node in state.nodes.values()),
            start_timeout=state.settings.start_timeout,
            warning=self._errands.warnings.get(row.id, ""),
        )

    def watch(self, job: Job, watch: Watch) -> Coroutine[JobStatus]:
        def has_news() -> bool:
            if job.id not in self._state.active:
                return True
            return (job.size - job.unsettled > watch.settled and job.unsettled > 0) or 0 <= watch.printed < self.printed

        yield from until(has_news, WATCH_SECONDS)
        yield from until(lambda: not self._errands.is_ending(job))
        return self.job(job.row())

    def inspect(self, inspect: Inspect) -> Inspection:
        tasks = self._state.tasks
        if inspect.tasks:
            return Inspection([self._live(tasks[id]) for id in inspect.tasks if id in tasks])
        running = (task for task in tasks.values() if task.state == RUNNING and task.job.id == inspect.job)
        return Inspection([self._live(task) for task in running])

    def live(self, task: int, reasons: bool) -> Live | None:
        """Give what the record lacks about a task, if the task is in memory."""
        found = self._state.tasks.get(task)
        return self._live(found, reasons) if found else None

    def _live(self, task: Task, reasons: bool = True) -> Live:
        handles = self._core.handles
        seconds = self._state.now - task.started if task.state == RUNNING else task.seconds
        readers = [reader.id for handle in task.handles() for reader in handles.readers.get(handle, ())]
        places = [handles.places(value) for value in task.values]
        reason = explain(self._core, task) if reasons else ""
        return Live(task.id, task.state, task.node, task.attempts, seconds, reason, places, readers)

    def _jobs(self) -> tuple[list[JobRow], Sequence[int]]:
        """The unfinished and the latest jobs, and the tasks of all. Those that cannot have changed are read once."""
        jobs, journal = self._state.jobs, self._ledger.journal
        version = frozenset(jobs), journal.jobs_ever(), journal.job_count()
        if self._shelved[0] != version:
            rows = [row for row in journal.jobs() if row.id not in jobs]
            self._shelved = version, rows[-JOBS_SHOWN:], _totals([row.counts for row in rows])
        _, shelved, counts = self._shelved
        loaded = [row for job in jobs.values() if (row := job.row()).listed]
        rows = sorted([*shelved, *loaded], key=lambda row: row.id)
        finished = [row.id for row in rows if row.id not in self._state.active]
        shown = [row for row in rows if row.id in self._state.active or row.id in finished[-JOBS_SHOWN:]]
        return shown, _totals([counts, *(row.counts for row in loaded)])

    def _node(self, node: Node) -> NodeStatus:
        supervisor = self._roster.supervisors[node.name]
        pids = dict(zip(node.workers, node.pids, strict=False))
        return NodeStatus(
            name=node.name,
            kind=supervisor.member.kind,
            state=node.state,
            reason=node.reason or node.draining or node.quarantine,
            pid=node.machine.pid if node.machine and node.liveness != DEAD else None,
            python=node.machine.python if node.machine else "",
            restarts=node.restarts,
            failures=supervisor.failures,
            workers=[WorkerStatus(worker.index, pids.get(worker), _task_on(worker)) for worker in node.workers],
            health=node.health,
            loads=list(node.loads),
            link=self._core.ring.link(node),
            cause=(node.reason or node.draining or node.quarantine).removeprefix("never joined: "),
            outdated=node.name in self._roster.outdated,
        )


def _task_on(worker: Worker) -> int | None:
    task = worker.queue[0] if worker.queue else worker.serving
    return task.id if task else None


def _totals(counts: list[Sequence[int]]) -> Sequence[int]:
    return [sum(column) for column in zip((0, 0, 0, 0, 0), *counts, strict=True)]


def _rate(samples: _Samples, now: float, count: int) -> float:
    return (count - samples[0][1]) / (now - samples[0][0]) if samples and now > samples[0][0] else 0.0

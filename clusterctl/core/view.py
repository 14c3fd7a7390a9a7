"""Answers to questions about the core, as plain data."""

from collections.abc import Container, KeysView, Sequence

from clusterctl.core.heartbeat import Heartbeat
from clusterctl.core.model import Worker
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.reasons import Reasons
from clusterctl.core.room import shortfall
from clusterctl.core.rows import (
    DEAD,
    HEALTHY,
    STARTING,
    HeartbeatInfo,
    JobRow,
    NodeInfo,
    Storage,
    StoredValue,
    TaskInfo,
)
from clusterctl.core.state import State
from clusterctl.core.streaks import notice_start
from clusterctl.core.streams import Streams
from clusterctl.core.task_states import PUBLIC, STARTED, UNSETTLED
from clusterctl.core.values import ValueTable
from clusterctl.protocol.client import Live, NodeStatus, WorkerStatus
from clusterctl.protocol.ids import STEP, task_of, task_text
from clusterctl.protocol.node import Hello
from clusterctl.protocol.stored import (
    EACH,
    HEAD,
    KEPT,
    WAITING,
    Error,
    Notice,
    Parent,
    Settings,
    Spec,
    Value,
)

_MESSAGE_CHARACTERS = 200


class View:
    """The view changes nothing, and gives out nothing through which the core could be changed."""

    def __init__(
        self,
        state: State,
        storage: Storage,
        values: ValueTable,
        queues: ReadyQueues,
        streams: Streams,
        heartbeat: Heartbeat,
    ) -> None:
        self._state = state
        self._storage = storage
        self._values = values
        self._queues = queues
        self._reasons = Reasons(state, queues, streams)
        self._heartbeat = heartbeat

    # The whole.

    @property
    def now(self) -> float:
        return self._state.now

    @property
    def settings(self) -> Settings:
        return self._state.settings

    @property
    def settled(self) -> int:
        """Count the tasks that have settled under this head."""
        return self._state.settled

    @property
    def unrecorded(self) -> bool:
        return bool(self._state.changes)

    @property
    def unfed(self) -> bool:
        """Say whether a job that has just changed has tasks that are only in the record as yet."""
        return any(job.unfed for job in map(self._state.active.get, self._state.jobs_to_review) if job)

    @property
    def next_start(self) -> float:
        """Say when a job's delay ends. A turn is due then, even if nothing else happens."""
        return self._state.next_start

    def limits_in_use(self) -> list[int]:
        return [self._state.limits.in_use(limit.name) for limit in self.settings.limits]

    def changed(self) -> list[int]:
        """List the ids of the jobs and tasks that have changed since the record was last written."""
        return [*self._state.changes.jobs, *self._state.changes.tasks]

    def notices(self) -> list[Notice]:
        return list(self._state.notices)

    def notices_of(self, job: int) -> list[str]:
        """Say which nodes were set aside for a job, and why."""
        start = notice_start(job)
        return [f"{each.subject} {each.text}" for each in self._state.notices if each.text.startswith(start)]

    def failures(self) -> list[Notice]:
        return [Notice(at, task_text(error.task), _failure(error)) for at, error in self._state.failures]

    def heartbeat(self) -> HeartbeatInfo:
        ring = self._heartbeat
        order = [HEAD, *(node.name for node in ring.order)]
        return HeartbeatInfo(ring.rounds, ring.closed, ring.latency_ms, ring.first_hop_ms, order)

    # Nodes.

    @property
    def next_index(self) -> int:
        return self._state.next_index

    def awaited(self) -> list[str]:
        """Name the nodes that outlived the last head and have yet to speak. Until they do, nothing is placed."""
        return sorted(node.name for node in self._state.awaited)

    def admits(self, hello: Hello) -> bool:
        """Say whether a greeting is a member's latest, and not one that was delayed."""
        node = self._state.nodes.get(hello.name)
        if node is None or hello.incarnation in node.past_incarnations:
            return False
        return hello.incarnation != node.incarnation or hello.connection > node.connection

    def liveness(self, name: str) -> str:
        """Say whether a node is there. One that is no member counts as dead."""
        node = self._state.nodes.get(name)
        return node.liveness if node else DEAD

    def node(self, name: str) -> NodeInfo:
        node = self._state.nodes[name]
        workers, idle = len(node.workers), len(node.idle)
        return NodeInfo(
            name, node.remote, node.incarnation, node.liveness, node.state, node.reason, node.returns, workers, idle
        )

    def nodes(self) -> list[NodeInfo]:
        return [self.node(name) for name in self._state.nodes]

    def nodes_at(self, places: str) -> list[NodeInfo]:
        """List the nodes that have any of these names or labels, with commas between. No name stands for all."""
        wanted = places.split(",")
        return [self.node(node.name) for node in self._state.nodes.values() if not places or node.is_among(wanted)]

    def check_places(self, places: str) -> None:
        """Raise `RequestError` if one of such names is neither a node's nor a label."""
        self._queues.check_places(places.split(",") if places else ())

    def node_status(self, name: str, kind: str, failures: int) -> NodeStatus:
        """Describe a node for users, given what only the head knows of it."""
        node = self._state.nodes[name]
        pids = dict(zip(node.workers, node.pids, strict=False))
        return NodeStatus(
            name=name,
            kind=kind,
            state=node.state,
            reason=node.complaint,
            pid=node.machine.pid if node.machine and node.liveness != DEAD else None,
            python=node.machine.python if node.machine else "",
            restarts=node.restarts,
            failures=failures,
            workers=[WorkerStatus(worker.index, pids.get(worker), _task_on(worker)) for worker in node.workers],
            health=node.health,
            loads=list(node.loads),
            link=self._heartbeat.link(node),
            cause=node.cause or node.draining or node.quarantine,
            cards=node.gpus.cards if node.gpus.is_known else None,
            reserved=list(node.gpus.reserved().values()),
            labels=node.labels,
        )

    def idle_since(self, name: str) -> float | None:
        """Say since when a healthy node has had no task, unless it has one, or a value that would be lost with it."""
        node = self._state.nodes[name]
        if node.liveness != HEALTHY or len(node.idle) < len(node.workers) or node.tasks():
            return None
        return None if self._values.residents_at[name] else node.worked

    def expects_a_node(self) -> bool:
        """Say whether a node that gave back its allocation is on its way back, however long the queue is."""
        return any(node.was_released and node.liveness == STARTING for node in self._state.nodes.values())

    def has_work_for(self, name: str) -> bool:
        """Say whether tasks are queued that need a node, or that it could run and those on their way will not."""
        node, nodes = self._state.nodes[name], self._state.nodes.values()
        if node.paused:
            return False
        for task in self._queues.firsts():
            needs = task.queued or task.group.needs
            if self._state.limits.lacking(needs):
                continue
            pins = needs.pins
            if node in map(self._queues.node_of, pins):
                return True
            if not (pins or shortfall(needs, node) or task.group.is_at_limit()):
                coming = (each for each in nodes if each.state == STARTING and not shortfall(needs, each))
                demand = min(task.job.counts[WAITING], task.group.starts_left())
                if demand * needs.cpus > sum(len(each.workers) for each in coming):
                    return True
        return False

    # Jobs and specs.

    def job(self, id: int) -> JobRow | None:
        job = self._state.jobs.get(id)
        return job.row() if job else self._storage.job(id)

    def ancestors(self, job: int) -> Sequence[int]:
        """List the tasks that a job in memory descends from, the outermost first."""
        parent = self._state.jobs[job].opening.parent if job in self._state.jobs else None
        return parent.ancestors if parent else ()

    def is_open(self, job: int) -> bool:
        return job in self._state.active and self._state.active[job].open

    def is_active(self, job: int) -> bool:
        """Say whether a job was unfinished when the last turn ended, or has begun since."""
        return job in self._state.active

    def active_jobs(self) -> list[JobRow]:
        return [job.row() for job in self._state.active.values()]

    def loaded_jobs(self) -> list[JobRow]:
        return [job.row() for job in self._state.jobs.values()]

    def finished_jobs(self) -> list[int]:
        """List the jobs in memory that are over, and of which the record holds everything."""
        state = self._state
        jobs = (job for job in state.jobs.values() if job.id not in state.active)
        return [job.id for job in jobs if not job.loaded and job.id not in state.changes.jobs]

    def spec(self, id: int) -> Spec | None:
        group = self._state.groups.get(id)
        return group.spec if group else None

    def specs(self) -> list[Spec]:
        return [group.spec for group in self._state.groups.values()]

    def check(self, spec: Spec) -> None:
        """Raise `RequestError` if the cluster could never run a spec's tasks."""
        self._queues.check(spec)

    # Only the tasks that are in memory are known here, but that includes all that have started and not settled.

    def task(self, id: int) -> TaskInfo | None:
        task = self._state.tasks.get(id)
        if task is None:
            return None
        node, run = (task.worker.node.name, task.run) if task.worker else ("", 0)
        state = PUBLIC[task.state]
        return TaskInfo(id, task.group.spec, task.payload, task.holders, state, node, run, task.may_have_started())

    def is_claimed(self, id: int) -> bool:
        """Say whether a call is running that its client has yet to submit."""
        return id in self._state.claims

    def node_running(self, id: int, run: int) -> str:
        """Name the node that has an attempt, if that is its task's current one."""
        task = self._state.tasks.get(id)
        return task.worker.node.name if task and task.worker and task.run == run else ""

    def as_parent(self, id: int, run: int) -> Parent | None:
        """Describe an attempt for a job that it opens, if it is its task's current one."""
        task = self._state.tasks.get(id)
        if not (task and task.worker and task.run == run and (machine := task.worker.node.machine)):
            return None
        group = task.group
        # A command line's job runs in each host's own Python, whose pickles only its like can read.
        python = group.needs.python if group.spec.environment.python else machine.python
        above = [each for each in group.needs.ancestors if each not in group.spec.ancestors]
        return Parent((*group.spec.ancestors, id), run, task.worker.node.name, group.priority, python, above)

    def tasks_on(self, node: str) -> list[int]:
        return [task.id for task in self._state.nodes[node].tasks()]

    def running_tasks(self, job: int) -> list[int]:
        placed = [task for node in self._state.nodes.values() for task in node.tasks() if task.job.id == job]
        ranks = [rank for group in {task.group for task in placed} for rank in group.gang or ()]  # Some may be parked.
        return sorted({task.id for task in (*placed, *ranks) if task.state in STARTED})

    def stopping_tasks(self, job: int) -> list[int]:
        """List a job's tasks that have been told to stop, and have not settled yet."""
        return [task.id for task in self._state.tasks_of(job) if task.stop_error and task.state in UNSETTLED]

    def is_unwinding(self, tasks: Container[int]) -> bool:
        """Say whether any descendant of these tasks, which have ended, has yet to be stopped."""
        parents = ((job, job.opening.parent) for job in self._state.active.values())
        jobs = [job for job, parent in parents if parent and any(id in tasks for id in parent.ancestors)]
        return any(job.open or self.stopping_tasks(job.id) for job in jobs)

    def live(self, id: int, reason: bool = True) -> Live | None:
        """Give what the record lacks about a task, and with `reason` also why it waits."""
        task, values = self._state.tasks.get(id), self._values
        if task is None:
            return None
        seconds = self._state.now - task.started if task.state in STARTED else task.seconds
        readers = [reader.id for handle in task.handles() for reader in values.readers.get(handle, ())]
        places = [tuple(values.places(value)) for value in task.values]
        why = self._reasons.explain(task) if reason else ""
        return Live(id, PUBLIC[task.state], task.node, task.attempts, seconds, why, places, readers)

    # Values.

    def value(self, handle: int) -> Value | None:
        """Give the value of a handle that has just been demanded, if it is there."""
        if self._state.tasks[task_of(handle)].state in UNSETTLED:
            return None
        value = self._values.value(handle)
        return value if not value.key or value.form == EACH or self._values.places(value) else None

    def is_wanted(self, key: str) -> bool:
        """Say whether a key belongs to a value that has not been freed."""
        return key in self._values.copies

    def unwanted(self, keys: KeysView[str]) -> set[str]:
        return keys - self._values.copies.keys()

    def places(self, key: str) -> Sequence[str]:
        copies = self._values.copies.get(key)
        return tuple(copies.places) if copies else ()

    def stored_values(self) -> list[StoredValue]:
        """List the large values of which some store has a copy."""
        found = []
        for handle, places, _ in self._values.copies.values():
            if places and (value := self._values.value(handle)).stored:
                kept = KEPT in self._state.tasks[task_of(handle)].holders[handle % STEP]
                found.append(StoredValue(handle, value, tuple(places), kept))
        return found


def _failure(error: Error) -> str:
    where = f" on {error.node}" if error.node else ""
    kind = f"{error.type}: " if error.kind == "raised" else ""
    return f"failed{where}: {kind}{error.message[:_MESSAGE_CHARACTERS]}"


def _task_on(worker: Worker) -> int | None:
    task = worker.queue[0] if worker.queue else worker.serving or next(reversed(worker.parents), None)
    return task.id if task else None

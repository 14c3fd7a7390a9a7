"""This module answers questions about the core with plain data, and says in words why a task waits."""

from collections import Counter
from collections.abc import Container, Sequence

from clusterctl.core.heartbeat import Heartbeat
from clusterctl.core.model import ORDER_BITS, PUBLIC, STARTED, UNSETTLED, Job, Node, Requirements, Task, Worker
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.rows import DEAD, HEALTHY, PAUSED, HeartbeatInfo, JobRow, NodeInfo, Storage, StoredValue, TaskInfo
from clusterctl.core.state import State
from clusterctl.core.streams import Streams
from clusterctl.core.values import ValueTable
from clusterctl.protocol.client import Live, NodeStatus, Notice, WorkerStatus
from clusterctl.protocol.ids import STEP, handle_text, task_of, task_text
from clusterctl.protocol.model import EACH, HEAD, KEPT, RUNNING, WAITING, Error, Parent, Settings, Spec, Value
from clusterctl.protocol.node import Hello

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
        self._streams = streams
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
        """Say whether some job has tasks that may start, but that are only in the record as yet."""
        return any(job.unfed for job in self._state.active.values())

    def notices(self) -> list[Notice]:
        return list(self._state.notices)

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
        health = node.liveness, node.state, node.reason, node.returns
        return NodeInfo(name, node.remote, node.incarnation, *health, len(node.workers), len(node.idle))

    def nodes(self) -> list[NodeInfo]:
        return [self.node(name) for name in self._state.nodes]

    def node_status(self, name: str, kind: str, failures: int, outdated: bool) -> NodeStatus:
        """Describe a node for users, given what only the head knows of it."""
        node = self._state.nodes[name]
        pids = dict(zip(node.workers, node.pids, strict=False))
        return NodeStatus(
            name=name,
            kind=kind,
            state=node.state,
            reason=node.reason or node.draining or node.quarantine,
            pid=node.machine.pid if node.machine and node.liveness != DEAD else None,
            python=node.machine.python if node.machine else "",
            restarts=node.restarts,
            failures=failures,
            workers=[WorkerStatus(worker.index, pids.get(worker), _task_on(worker)) for worker in node.workers],
            health=node.health,
            loads=list(node.loads),
            link=self._heartbeat.link(node),
            cause=node.cause or node.draining or node.quarantine,
            outdated=outdated,
        )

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

    def refusal(self, spec: Spec) -> Error | None:
        """Say why the cluster could never run a spec's tasks, if it could not."""
        return self._queues.refusal(Requirements.of(spec.options, ranks=spec.ranks))

    # Only the tasks that are in memory are known here, but that includes all that have started and not settled.

    def task(self, id: int) -> TaskInfo | None:
        task = self._state.tasks.get(id)
        if task is None:
            return None
        attempt = (task.worker.node.name, task.run) if task.worker else ("", 0)
        progress = PUBLIC[task.state], *attempt, task.may_have_started()
        return TaskInfo(id, task.group.spec, task.payload, task.holders, *progress)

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
        return Parent((*group.spec.ancestors, id), run, task.worker.node.name, group.priority, python)

    def tasks_on(self, node: str) -> list[int]:
        return [task.id for task in self._state.nodes[node].tasks()]

    def running_tasks(self, job: int) -> list[int]:
        return sorted(task.id for task in self._state.tasks_of(job) if task.state in STARTED)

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
        why = self._explain(task) if reason else ""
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

    def places(self, key: str) -> Sequence[str]:
        copies = self._values.copies.get(key)
        return tuple(copies.places) if copies else ()

    def stored_values(self) -> list[StoredValue]:
        """List the large values of which some store has a copy."""
        found = []
        for handle, places in self._values.copies.values():
            if places and (value := self._values.value(handle)).stored:
                kept = KEPT in self._state.tasks[task_of(handle)].holders[handle % STEP]
                found.append(StoredValue(handle, value, tuple(places), kept))
        return found

    # Why a task waits.

    def _explain(self, task: Task) -> str:
        options = task.group.options
        if task.worker:
            node = task.worker.node
            if node.liveness != HEALTHY:
                return f"its node {node.name} is {node.liveness} ({node.reason})"
            if task.stop_error:
                return f"its processes on {node.name} are being ended"
            if task in task.worker.parents and task not in task.worker.resumed:
                return f"it has freed its worker until its children end: {self._children(task)}"
            return "" if task.state == RUNNING else f"it is behind short tasks on worker {task.worker.index}"
        if task.state in STARTED:
            return "the other ranks of its gang have yet to end"
        if task.state not in UNSETTLED:
            return ""
        if self._state.awaited:
            return f"the restarted head has yet to hear from {', '.join(self.awaited())}"
        if task.job.steering.paused:
            return f"its job is paused; `clusterctl resume {task.job.id}` lets it go on"
        if task.job.awaits:
            return f"it comes after job {' and job '.join(map(str, task.job.awaits))}"
        if task.blockers:
            more = f" and {len(task.blockers) - 1} more" if len(task.blockers) > 1 else ""
            return f"it needs the value of {handle_text(min(task.blockers))}{more}"
        if options.stream is not None and (ahead := self._streams.ahead_of(task)):
            return f"stream {options.stream!r} runs task {task_text(ahead.id)} first"
        needs = (task.group.gang or [task])[0].queued
        if needs is None:
            return "another rank of its gang is waiting for an input"
        if 0 < task.group.max_parallel <= task.job.counts[RUNNING]:
            return f"its job already has --max-parallel {task.group.max_parallel} tasks running"
        return self._explain_queue(needs) + self._in_front(task, needs)

    def _in_front(self, task: Task, needs: Requirements) -> str:
        """Name the job whose waiting tasks go before this one, or else the one that has most of the busy workers."""
        nodes = [node for node in self._state.nodes.values() if node.takes_pinned and not needs.shortfall(node)]
        home = self._queues.node_of(needs.pin)
        nodes = [node for node in nodes if node is home or (home is None and not node.paused)]
        ignored = ORDER_BITS * self._state.settings.fair  # Among jobs of one priority, none is then in front.

        def is_rival(other: Task) -> bool:
            its_home = self._queues.node_of(other.queued.pin) if other.queued else None
            limited = 0 < other.group.max_parallel <= other.job.counts[RUNNING]
            competes = other.job is not task.job and not limited and (its_home is None or its_home in nodes)
            return competes and other.order >> ignored < task.order >> ignored

        if nodes and (rivals := list(filter(is_rival, self._queues.firsts()))):
            first = min(rivals, key=lambda other: other.order)
            command = f"clusterctl set {task.job.id} --priority {first.group.priority + 1}"
            waiting = first.job.counts[WAITING]
            return f"; {_named(first.job)} is in front with {waiting:,} waiting, and `{command}` passes it"
        busy = Counter(worker.queue[0].job for node in nodes for worker in node.workers if worker.queue)
        others = [(job, count) for job, count in busy.most_common(1) if job is not task.job]
        return "".join(f"; {_named(job)} has {count:,} running" for job, count in others)

    def _children(self, task: Task) -> str:
        ids = {each.id for each in task.group.gang or [task]}
        jobs = [job for job in self._state.nested.values() if (parent := job.opening.parent) and parent.task in ids]
        return ", ".join(f"{job.unsettled:,} in job {job.id}" for job in jobs if job.unsettled)

    def _explain_queue(self, needs: Requirements) -> str:
        pinned = [node for pin in needs.ranks or [needs.pin] if (node := self._queues.node_of(pin))]
        able = pinned or [node for node in self._state.nodes.values() if not needs.shortfall(node)]
        absent = [node for node in able if not node.takes_pinned or not (pinned or node.state == HEALTHY)]
        if len(absent) == len(able) or (pinned and absent):
            return f"no node can take it now: {'; '.join(map(_absence, absent[:3])) or 'the cluster has none'}"
        if needs.ranks:
            return f"its gang starts when all {len(needs.ranks)} of its workers are free"
        if needs.gpus and all(len(node.free_gpus(needs.ancestors)) < needs.gpus for node in able):
            filled = sum(len(node.filled_gpus) for node in able)
            others = f"; someone else has filled {filled}" if filled else ""
            return f"it needs {needs.gpus} GPU(s), and no node has that many free{others}"
        if needs.memory and all(node.free_memory(needs.ancestors) < needs.memory for node in able):
            return "the memory that it needs is reserved by running tasks"
        if (worker := self._state.workers.get(-1 if needs.worker is None else needs.worker)) is not None:
            return f"it must run on worker {worker.index}, which is {'kept for children' if worker.is_idle else 'busy'}"
        if needs.cpus > 1:
            return f"it needs {needs.cpus} free workers on one node"
        present = [node for node in able if node not in absent]
        if not any(node.idle for node in present):
            return f"all {sum(len(node.workers) for node in present)} workers that can run it are busy"
        if all(worker.shuns(needs) for node in present for worker in node.idle):
            return "the idle workers are kept for the children of the tasks that wait on them"
        if needs.avoid:
            return f"its retry is waiting for a node other than {needs.avoid}"
        return "the idle workers are being saved up for an earlier task or gang, or lack its per-worker value"


def _failure(error: Error) -> str:
    where, kind = f" on {error.node}" * bool(error.node), f"{error.type}: " * (error.kind == "raised")
    return f"failed{where}: {kind}{error.message[:_MESSAGE_CHARACTERS]}"


def _named(job: Job) -> str:
    return f"job {job.id} ({(job.opening.name or job.opening.what)[:40]})"


def _absence(node: Node) -> str:
    if node.state == PAUSED:
        return f"{node.name} is paused until `clusterctl resume {node.name}`"
    return f"{node.name} is {node.state} ({node.reason or node.draining or node.quarantine})"


def _task_on(worker: Worker) -> int | None:
    task = worker.queue[0] if worker.queue else worker.serving or next(reversed(worker.parents), None)
    return task.id if task else None

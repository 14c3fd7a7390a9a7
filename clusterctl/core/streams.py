"""The tasks of a stream run in order on one worker.

Only some of a kept job's tasks are in memory, so a stream is a line of jobs, and a job keeps its place until it has no
more tasks to load.
"""

import heapq
from collections import OrderedDict

from clusterctl.core.model import Job, Task, Worker
from clusterctl.core.rows import HEALTHY, SUSPECT
from clusterctl.core.state import State
from clusterctl.core.task_states import UNSETTLED
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.stored import KEPT

# An empty stream keeps its worker this long, so that it does not wander between a client's calls.
IDLE_SECONDS = 30.0


class Stream:
    """A stream holds its unsettled tasks in order, and the worker that they run on."""

    def __init__(self) -> None:
        self.jobs: OrderedDict[Job, list[tuple[int, Task]]] = OrderedDict()  # Each has a heap of its tasks by id.
        self.turn = 0  # The task that was last let go.
        self.worker: Worker | None = None
        self.used = 0.0

    def add(self, task: Task) -> None:
        heapq.heappush(self.jobs.setdefault(task.job, []), (task.id, task))
        self.turn = self.turn or self.first()

    def first(self) -> int:
        """Give the id of the task whose turn it is, which may not be in memory yet, or 0 if there is none."""
        while self.jobs:
            job, tasks = next(iter(self.jobs.items()))
            while tasks and tasks[0][1].state not in UNSETTLED:
                heapq.heappop(tasks)
            if job.unfed and (not tasks or tasks[0][0] in job.early):
                return task_id(job.id, job.fed + 1)
            if tasks:
                return tasks[0][0]
            del self.jobs[job]
        return 0

    def move_to(self, worker: Worker | None) -> None:
        if self.worker:
            self.worker.streams -= 1
        if worker:
            worker.streams += 1
        self.worker = worker


class Streams:
    """The streams that are in use. Each client has its own, and kept jobs share theirs."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.open: dict[tuple[int, str | None], Stream] = {}

    def of(self, task: Task) -> Stream:
        return self.open.setdefault((task.job.holder, task.group.options.stream), Stream())

    def ahead_of(self, task: Task) -> int:
        """Give the id of the task whose turn it is, or 0 if that is this one."""
        first = self.of(task).first()
        return 0 if first == task.id else first

    def on_dispatched(self, task: Task, worker: Worker) -> None:
        if task.group.options.stream is not None:
            self.of(task).move_to(worker)

    def behind(self, task: Task) -> list[Task]:
        jobs = self.of(task).jobs
        line = [each for tasks in jobs.values() for _, each in sorted(tasks)]
        return line[line.index(task) + 1 :] if task in line else []

    def on_settled(self, task: Task) -> None:
        stream = self.of(task)
        stream.used = self._state.now
        self._let_go(stream)

    def tick(self) -> None:
        """Close the streams that have been idle for long, and move the others off nodes that take no work."""
        state = self._state
        for (holder, name), stream in list(self.open.items()):
            if stream.worker and stream.worker.node.state not in (HEALTHY, SUSPECT):
                stream.move_to(None)
                stream.turn = 0
            self._let_go(stream)
            has_client_left = holder != KEPT and holder not in state.active
            if not stream.turn and (state.now - stream.used > IDLE_SECONDS or has_client_left):
                self.open.pop((holder, name)).move_to(None)

    def _let_go(self, stream: Stream) -> None:
        first = stream.first()
        if first != stream.turn and (task := self._state.tasks.get(first)):
            self._state.agenda.append(task)
        stream.turn = first

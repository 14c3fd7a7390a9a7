"""The tasks of a stream run in order on one worker."""

from collections import OrderedDict

from clusterctl.core.model import Task, Worker
from clusterctl.core.rows import HEALTHY, SUSPECT
from clusterctl.core.state import State

# An empty stream keeps its worker this long, so that it does not wander between a client's calls.
IDLE_SECONDS = 30.0


class Stream:
    """A stream holds its unsettled tasks in order, and the worker that they run on."""

    def __init__(self) -> None:
        self.queue: OrderedDict[Task, None] = OrderedDict()
        self.worker: Worker | None = None
        self.used = 0.0

    def move_to(self, worker: Worker | None) -> None:
        if self.worker:
            self.worker.streams -= 1
        if worker:
            worker.streams += 1
        self.worker = worker


class Streams:
    """This holds the streams that are in use. Each client has its own, and kept jobs share theirs."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.open: dict[tuple[int, str | None], Stream] = {}

    def of(self, task: Task) -> Stream:
        return self.open.setdefault((task.job.holder, task.group.options.stream), Stream())

    def ahead_of(self, task: Task) -> Task | None:
        """Give the task whose turn it is, if that is not this one."""
        first = next(iter(self.of(task).queue), task)
        return None if first is task else first

    def on_dispatched(self, task: Task, worker: Worker) -> None:
        if task.group.options.stream is not None:
            self.of(task).move_to(worker)

    def on_settled(self, task: Task) -> list[Task]:
        """Let the next task go, and return those that this one's failure cancels."""
        stream = self.of(task)
        stream.used = self._state.now
        failed = task.error and task.error.kind != "cancelled"
        queue = list(stream.queue) if failed else []
        stream.queue.pop(task, None)
        if stream.queue:
            self._state.agenda.append(next(iter(stream.queue)))
        return queue[queue.index(task) + 1 :] if task in queue else []

    def tick(self) -> None:
        """Close the streams that have been idle for long, and move the others off nodes that take no work."""
        state = self._state
        for key, stream in list(self.open.items()):
            if not stream.queue and (state.now - stream.used > IDLE_SECONDS or (key[0] and key[0] not in state.active)):
                self.open.pop(key).move_to(None)
            elif stream.worker and stream.worker.node.state not in (HEALTHY, SUSPECT):
                stream.move_to(None)
                if stream.queue:
                    state.agenda.append(next(iter(stream.queue)))

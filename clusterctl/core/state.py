"""The tables that all parts of the core share, and what the present turn has yet to record and send."""

import itertools
import math
from collections import deque
from collections.abc import Iterable

from clusterctl.core.model import Claim, Job, Node, Task, TaskGroup, Worker, new_tuple
from clusterctl.core.rows import BatchRow, Changes, Outgoing
from clusterctl.core.shared_limits import SharedLimits
from clusterctl.core.streaks import Streaks, kind_of
from clusterctl.protocol.ids import STEP, task_id
from clusterctl.protocol.stored import Error, Event, Notice, Settings, Spec

_NOTICES_KEPT = 200
_FAILURES_KEPT = 30
# Each head numbers its attempts within a range of its own, so no id is ever used twice.
_RUNS_PER_HEAD = 1 << 40


class Unrecorded:
    """What has changed since the journal was last written. None stands for something deleted."""

    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        self.tasks: dict[int, Task] = {}
        self.nodes: dict[str, Node | None] = {}
        self.specs: dict[int, Spec | None] = {}
        self.batches: dict[int, BatchRow | None] = {}
        self.notices: list[Notice] = []
        self.durable = False

    def __bool__(self) -> bool:
        return bool(self.jobs or self.tasks or self.nodes or self.specs or self.batches or self.notices)

    def rows(self) -> Changes | None:
        if not self:
            return None
        nodes = {name: node and node.row() for name, node in self.nodes.items()} if self.nodes else {}
        jobs = [job.row() for job in self.jobs.values()]
        tasks = [task.row() for task in self.tasks.values()]
        return new_tuple(Changes, (jobs, self.specs, tasks, self.batches, nodes, self.notices, self.durable))

    def clear(self) -> None:
        self.jobs.clear()  # Every job refers to this very dictionary.
        self.tasks, self.nodes, self.specs, self.batches, self.notices, self.durable = {}, {}, {}, {}, [], False


class State:
    """The state is everything that more than one part of the core reads."""

    def __init__(self, settings: Settings, epoch: int, order: int, now: float) -> None:
        self.settings = settings
        self.limits = SharedLimits(settings.limits)
        self.epoch = epoch  # How many heads the record has had.
        self.order = order  # How many calls have ever been submitted.
        self.now = now
        self.next_start = math.inf  # When `--delay` next lets a task start. Each placement works it out anew.
        self.jobs: dict[int, Job] = {}
        self.active: dict[int, Job] = {}  # The unfinished jobs.
        self.jobs_to_review: set[int] = set()  # The jobs that have changed since a turn last looked at them.
        self.jobs_awaiting: dict[int, dict[Job, None]] = {}  # The jobs that wait for each job to succeed.
        self.nested: dict[int, dict[int, Job]] = {}  # The jobs that each task has open, as of the last turn.
        # A job's calls on one resident value are queued in the order of submission. By handle and job, those that wait.
        self.lines: dict[tuple[int, int], dict[Task, None]] = {}
        self.claims: dict[int, Claim] = {}  # By task.
        self.saving: set[int] = set()  # Jobs whose results have yet to be written to the user's files.
        self.groups: dict[int, TaskGroup] = {}
        self.tasks: dict[int, Task] = {}
        self.nodes: dict[str, Node] = {}
        self.workers: dict[int, Worker] = {}
        self.streaks: dict[tuple[int, str], Streaks] = {}  # By `kind_of`, for as long as the job lasts.
        self.next_index = 0  # The index of the next new worker.
        self.awaited: set[Node] = set()  # Nodes that outlived the last head. Nothing is placed until they have spoken.
        self.agenda: deque[Task] = deque()  # Waiting tasks for which something has changed.
        self.changes = Unrecorded()
        # Letting go of small values is recorded at the next tick, by when most can be deleted a batch at a time.
        # A head that dies before that merely keeps them until their client ends.
        self.released: dict[int, Task] = {}
        self.emptied: list[int] = []  # Batches that have no task left.
        self.outbox: list[Outgoing] = []  # Messages that wait until the changes are recorded.
        self.heartbeats: list[Outgoing] = []  # Messages that promise nothing about the record, and so never wait.
        self.notices: deque[Notice] = deque(maxlen=_NOTICES_KEPT)
        self.failures: deque[tuple[float, Error]] = deque(maxlen=_FAILURES_KEPT)  # Each with its time.
        self.settled = 0
        self.runs = itertools.count(epoch * _RUNS_PER_HEAD + 1)  # The ids of new attempts.

    def save(self, task: Task) -> None:
        self.changes.tasks[task.id] = task

    def streaks_of(self, task: Task) -> Streaks | None:
        return self.streaks.get(kind_of(task)) if self.streaks else None

    def tasks_of(self, id: int) -> list[Task]:
        """List a job's tasks that are in memory. A small job's are found without looking at all the others."""
        tasks, size = self.tasks, self.jobs[id].size if id in self.jobs else 0
        if size < len(tasks):
            return list(filter(None, map(tasks.get, range(task_id(id, 1), task_id(id, size + 1), STEP))))
        return [task for task in tasks.values() if task.job.id == id]

    def ahead_in_line(self, task: Task) -> Task | None:
        """Give an earlier call on one of a task's resident values, if it has to wait for one."""
        for handle in task.inputs:
            line = self.lines.get((handle, task.job.id), {})
            if task in line and (first := next(iter(line))) is not task:
                return first
        return None

    def leave_lines(self, task: Task) -> None:
        for handle in task.inputs:
            key = handle, task.job.id
            if task in (line := self.lines.get(key, {})):
                del line[task]
                if line:
                    self.agenda.append(next(iter(line)))
                else:
                    del self.lines[key]

    def children_of(self, tasks: Iterable[Task]) -> list[Job]:
        return [job for task in tasks for job in self.nested.get(task.id, {}).values()]

    def catch_up(self) -> None:
        """Add what could wait to this turn's changes."""
        self.changes.tasks.update((id, task) for id, task in self.released.items() if task.batch.loaded)
        self.changes.batches.update(dict.fromkeys(self.emptied))
        self.released, self.emptied = {}, []
        self.streaks = {kind: streaks for kind, streaks in self.streaks.items() if kind[0] in self.active}

    def remember(self, task: Task, what: str, node: str = "", error: Error | None = None, run: int = 0) -> None:
        """Add an event to a task's history, by default about its latest attempt."""
        brief = error and error.brief()
        task.note(Event(self.now, what, node, run or task.run, brief, *task.usage))
        self.save(task)

    def notice(self, subject: str, text: str) -> None:
        """Note some news of a node, for `status` and the head's log."""
        self.notices.append(Notice(self.now, subject, text))
        self.changes.notices.append(self.notices[-1])

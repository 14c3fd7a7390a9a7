"""Everything the head knows, and what the present turn has yet to record and send."""

from collections import deque

from clusterctl.core.nodes import Node, Worker
from clusterctl.core.rows import BatchRow, Event
from clusterctl.core.tasks import MOVES, Job, Recipe, Task
from clusterctl.protocol.codec import Message
from clusterctl.protocol.members import Settings
from clusterctl.protocol.questions import Notice
from clusterctl.protocol.work import Error, Spec

Outgoing = tuple[str | int, Message]  # To a node or the head's own store by name, or to a client by its job.
NOTICES_KEPT = 200
_RUNS_PER_HEAD = 1 << 40
# Makes a named tuple from all of its fields in half the time, which matters for those that every task has.
made = tuple.__new__


class Changes:
    """What the journal must hold before the turn's messages may leave."""

    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        self.tasks: dict[int, Task] = {}
        self.nodes: dict[str, Node | None] = {}
        self.specs: dict[int, Spec | None] = {}
        self.batches: dict[int, BatchRow | None] = {}

    def __bool__(self) -> bool:
        return bool(self.jobs or self.tasks or self.nodes or self.specs or self.batches)


class State:
    def __init__(self, settings: Settings, epoch: int, order: int, now: float) -> None:
        self.settings = settings
        self.epoch = epoch  # Counts the heads that this record has had.
        self.order = order  # Counts the calls ever submitted.
        self.now = now
        self.jobs: dict[int, Job] = {}
        self.active: dict[int, Job] = {}  # Those that have not finished.
        self.recipes: dict[int, Recipe] = {}
        self.tasks: dict[int, Task] = {}
        self.nodes: dict[str, Node] = {}
        self.workers: dict[int, Worker] = {}
        self.agenda: deque[Task] = deque()  # Waiting tasks whose situation has changed.
        self.changes = Changes()
        # Letting go of small values is recorded at the next tick, by when most can be deleted a batch at a time.
        # A head that dies before that merely keeps them until their client ends.
        self.released: dict[int, Task] = {}
        self.emptied: list[int] = []  # Batches with no task left.
        self.ended: deque[Job] = deque()  # Their runners have yet to be told.
        self.outbox: list[Outgoing] = []
        self.notices: deque[Notice] = deque(maxlen=NOTICES_KEPT)
        self.fresh_notices: list[Notice] = []
        self.settled = 0
        self._run = epoch * _RUNS_PER_HEAD

    def new_run(self) -> int:
        self._run += 1
        return self._run

    def move(self, task: Task, state: str) -> None:
        assert state in MOVES[task.state], f"{task.state} to {state}"
        job = task.job
        counts = job.counts
        counts[task.state] -= 1
        counts[state] += 1
        task.state = state
        self.changes.jobs[job.id] = job

    def save(self, task: Task) -> None:
        self.changes.tasks[task.id] = task

    def catch_up(self) -> None:
        """Add what could wait to this turn's changes."""
        self.changes.tasks.update((id, task) for id, task in self.released.items() if task.batch.loaded)
        self.changes.batches.update(dict.fromkeys(self.emptied))
        self.released, self.emptied = {}, []

    def remember(self, task: Task, what: str, node: str = "", error: Error | None = None) -> None:
        brief = error and error._replace(traceback="", pickled=b"")
        task.history = (*task.history, Event(self.now, what, node, task.run, brief))
        self.save(task)

    def notice(self, subject: str, text: str) -> None:
        self.notices.append(Notice(self.now, subject, text))
        self.fresh_notices.append(self.notices[-1])

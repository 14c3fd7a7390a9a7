"""Finding things in a cluster's record, and asking its head, if it has one, for what the record lacks.

A node or the head as the command line reports it.
"""

import contextlib
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from clusterctl.cli.views import terminal
from clusterctl.cli.views.tasks import TaskView
from clusterctl.core.rows import JobRow, job_state
from clusterctl.errors import ClusterUnavailable, HandleNotFound, InvalidRequest
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.client import GetStatus, Inspect, Inspection, Live, NodeStatus, Notice, Status
from clusterctl.protocol.codec import Message, unpack
from clusterctl.protocol.ids import ParsedId, handle_text, job_of, task_id, task_of
from clusterctl.protocol.model import ALIAS, CANCELLED, HEAD, RUNNING, STATES, WAITING
from clusterctl.record import database
from clusterctl.record.reader import Record, TaskRecord, only_task
from clusterctl.sweep.request import Request

if TYPE_CHECKING:
    from clusterctl.client.connection import Connection

T = TypeVar("T")
# Past this, a report goes on with the record alone.
_ANSWER_SECONDS = 5.0
# Past this, the head is asked whether something holds it up.
_PROMPT_SECONDS = 2.0


class Subject(NamedTuple):
    """What an id names: a job, one of its tasks, or one of that task's outputs."""

    job: JobRow
    task: TaskView | None = None
    output: int | None = None


def state_of(job: JobRow) -> str:
    return job_state(job.counts, job.open)


def is_over(job: JobRow) -> bool:
    return state_of(job) not in (WAITING, RUNNING)


def freed(handle: int) -> HandleNotFound:
    return HandleNotFound(f"handle {handle_text(handle)} was freed")


class Client:
    def __init__(self, folder: ClusterFolder, patient: bool = False) -> None:
        """If `patient`, a head that has crashed is waited for."""
        self.folder = folder
        self.config = folder.config()
        self._patient = patient
        self._stack = contextlib.ExitStack()
        self._connection: Connection | None = None
        self._silent = False
        self._trouble = ""
        self._lenders: dict[int, Record] = {}

    def __enter__(self) -> Self:
        self._stack.enter_context(database.reading(self.folder.record))
        self.record = self._open()
        return self

    def __exit__(self, *details: Any) -> None:
        self._stack.__exit__(*details)

    def command(self, *words: object) -> str:
        """One for the user to type next."""
        chosen = [] if self.folder.name == ClusterFolder.named().name else ["--cluster", self.folder.name]
        return " ".join(["clusterctl", *map(str, words), *chosen])

    # The head.

    @property
    def connection(self) -> "Connection":
        if self._connection is None:
            from clusterctl.client.connection import Connection

            self._connection = self._stack.enter_context(Connection(self.folder, self._patient))
        return self._connection

    def insist(self, question: Message, kind: type[T], timeout: float | None = None) -> T:
        """Ask what may be asked twice. A head that cannot write its record holds back the answer, so say that."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            try:
                return self.connection.ask(question, kind, min(_PROMPT_SECONDS, deadline - time.monotonic()))
            except TimeoutError:
                if time.monotonic() >= deadline:
                    raise
            with contextlib.suppress(TimeoutError):
                trouble = self.connection.ask(GetStatus(), Status, min(1.0, deadline - time.monotonic())).trouble
                if trouble and trouble != self._trouble:
                    sys.stderr.write("\n" * terminal.is_terminal(sys.stderr))  # Past any line of progress.
                    terminal.notice(f"the head {trouble}\nWaiting until it can. Nothing is lost meanwhile.")
                self._trouble = trouble

    def status(self) -> Status | None:
        return self._ask_if_there(GetStatus(), Status)

    def live(self, job: int, tasks: Sequence[int] = ()) -> dict[int, Live] | None:
        """Those tasks, or else the running ones and those with large values. None if there is no head to ask."""
        inspection = self._ask_if_there(Inspect(job, tasks), Inspection)
        return None if inspection is None else {task.task: task for task in inspection.tasks}

    def _ask_if_there(self, question: Message, kind: type[T]) -> T | None:
        if self._silent or not self.folder.head():
            return None
        try:
            return self.connection.ask(question, kind, _ANSWER_SECONDS)
        except (TimeoutError, ClusterUnavailable):
            terminal.notice("the head does not answer, so this is from the record, where running tasks read as waiting")
            self._silent = True
            return None

    # Ids.

    def node_names(self) -> set[str]:
        """Past ones too."""
        present = {member.name for member in self.config.members} | {node.name for node in self.record.nodes()}
        return present | {notice.subject for notice in self.record.notices()} - {"", HEAD}

    def is_daemon(self, text: str) -> bool:
        return text == HEAD or (not text.isdigit() and text in self.node_names())

    def find(self, text: str) -> Subject:
        typed = ParsedId.parse(text)
        try:
            job = self.record.find_job(typed)
        except InvalidRequest:
            if not self.is_daemon(text):
                raise
            what, down = ("the head", self.command("down")) if text == HEAD else ("a node", self.command("down", text))
            raise InvalidRequest(f"{text} is {what}, not a job, task or handle\n`{down}` stops it.") from None
        if typed.number is None:
            return Subject(job)
        if not 1 <= typed.number <= sum(job.counts):
            size = terminal.counted(sum(job.counts), "task")
            raise InvalidRequest(f"task {job.id}.{typed.number} never existed: job {job.id} has {size}")
        task = self.task(task_id(job.id, typed.number))
        if (typed.output or 0) >= task.outputs:
            outputs = terminal.counted(task.outputs, "output")
            raise HandleNotFound(f"handle {text} never existed: its task has {outputs}, counted from 0")
        return Subject(job, task, typed.output)

    def find_job(self, text: str) -> JobRow:
        job, task, _ = self.find(text)
        if task:
            raise InvalidRequest(f"{text} is a task, and this command takes a job\nUse {job.id} instead.")
        return job

    def find_handle(self, text: str) -> int:
        """Where only a handle can be meant, a task or a job of one task does too."""
        job, task, output = self.find(text)
        task = task or self.task(only_task(job))
        if task.is_freed(output or 0):
            raise freed(task.id + (output or 0))
        return task.id + (output or 0)

    # Jobs and their tasks.

    def job(self, id: int) -> JobRow:
        """As it is now."""
        if (job := self.record.job(id)) is None:
            raise InvalidRequest(f"job {id} was removed")
        return job

    def recounted(self, job: JobRow) -> JobRow:
        """With counts that agree with its tasks' own states."""
        waiting, running, *settled = job.counts
        if running and not self.folder.head():  # Only a head knows which tasks those are.
            return job._replace(counts=[waiting + running, 0, *settled])
        # The head cancels the tasks that it has yet to read without seeing which of them are kept results.
        if not (job.borrows and job.counts[STATES.index(CANCELLED)] and is_over(job)):
            return job
        states = Counter(task.state for task in self.tasks(job))
        return job._replace(counts=[states[state] for state in STATES])

    def request(self, job: JobRow) -> Request:
        stored = self.record.request(job.id)
        return unpack(stored, Request) if stored else Request(many=bool(job.owner))

    def task(self, id: int) -> TaskView:
        """The one with that id, or with that handle."""
        if (own := self.record.task(task_of(id))) is None:
            raise HandleNotFound(f"handle {handle_text(id)} was freed, and its task is forgotten")
        task = TaskView(own, self._original(own))
        needs_head = not task.settled or any(value.key for value in task.progress.values)
        live = self.live(job_of(task.id), [task.id]) if needs_head else None
        return task._replace(live=live.get(task.id)) if live else task

    def tasks(self, job: JobRow, start: int = 1, live: dict[int, Live] | None = None) -> Iterator[TaskView]:
        """In input order. Without `live`, running tasks read as waiting."""
        for own in self.record.tasks(job, start):
            task = self._original(own) if own.spec.kind == ALIAS else own
            yield TaskView(own, task, live.get(task.id) if live else None)

    def tasks_so_far(self, job: JobRow) -> Iterator[TaskView]:
        return self.tasks(job, live=None if is_over(job) else self.live(job.id))

    def _original(self, task: TaskRecord) -> TaskRecord:
        if task.spec.kind != ALIAS:
            return task
        # A reader remembers only its last batch, so each earlier job gets its own.
        if (lender := job_of(int(task.call.payload))) not in self._lenders:
            self._lenders[lender] = self._open()
        return self._lenders[lender].original(task)

    def _open(self) -> Record:
        return self._stack.enter_context(contextlib.closing(Record.open(self.folder.record)))


class Daemon(NamedTuple):
    """A node or the head."""

    name: str
    state: str  # A node's own, or down or removed.
    reason: str
    pid: int | None
    restarts: int
    log: Path
    history: Sequence[Notice]
    status: NodeStatus | None = None


def log_path(folder: ClusterFolder, name: str) -> Path:
    return folder.head_log if name == HEAD else folder.node(name) / "node.log"


def daemon(lookup: Client, name: str) -> Daemon:
    folder, status = lookup.folder, lookup.status()
    log = log_path(folder, name)
    history = [notice for notice in lookup.record.notices() if notice.subject == name]
    if status is None:
        unknown = folder.head() or (name != HEAD and any(member.name == name for member in lookup.config.members))
        reason = "the head does not answer" if folder.head() else str(folder.absence())
        return Daemon(name, "unknown" if unknown else "down", reason, None, 0, log, history)
    if name == HEAD:
        return Daemon(name, "degraded" if status.trouble else "healthy", status.trouble, status.pid, 0, log, history)
    for node in status.nodes:
        if node.name == name:
            return Daemon(name, node.state, node.reason, node.pid, node.restarts, log, history, node)
    return Daemon(name, "removed", "it is no longer a member", None, 0, log, history)

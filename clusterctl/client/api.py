"""`Client`, the one way in to a cluster, for the command line and for Python alike.

Everything is a question to the head. A client reads the state folder only to find the head's socket and to see whether
it runs, so the same code serves a head on another machine, whose socket is forwarded by ssh. Reading the record
directly would be quicker for some questions, but it would be a second way to answer each, and lag behind the head.

Where no head answers, as after `down`, the head's own queries run in this process on the record, read-only. `query`
asks what the record can answer in this way, and `insist` asks what only a head can.
"""

import contextlib
import functools
import itertools
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from clusterctl.base.limits import EXIT_SECONDS
from clusterctl.base.system import machine_id
from clusterctl.base.units import format_duration
from clusterctl.client.address import HeadAddress
from clusterctl.client.connection import Connection, Reply, expected
from clusterctl.client.fields import invocation_of
from clusterctl.data import valuefile
from clusterctl.data.valuefile import Part
from clusterctl.errors import ClusterError, ClusterUnavailable, HandleNotFound, InvalidRequest
from clusterctl.launch.folders import ClusterFolder, chosen_name
from clusterctl.protocol import client as asked
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import (
    Bytes,
    DaemonRecord,
    JobPage,
    JobStatus,
    Located,
    OutputPage,
    OutputPiece,
    Status,
    Subject,
    TaskPage,
    TaskView,
)
from clusterctl.protocol.codec import Message, unpack
from clusterctl.protocol.ids import attachments_of, handle_text, job_of, task_id, task_text
from clusterctl.protocol.stored import (
    BESIDE,
    CANCELLED,
    HEAD,
    LANDED,
    RAN_WITH,
    REQUIRED,
    RUNNING,
    STATES,
    WAITING,
    Attachment,
    Error,
    RanWith,
    Spec,
    Value,
)
from clusterctl.sweep.request import Request

if TYPE_CHECKING:
    from clusterctl.client.deliveries import Deliveries
    from clusterctl.record.queries import Queries

T = TypeVar("T")
# A working head answers within milliseconds, however busy it is.
ANSWER_SECONDS = 5.0
# Past this, the head is asked whether something holds it up.
_PROMPT_SECONDS = 2.0
# A question that is open notices this soon that the head has died.
_GLANCE_SECONDS = 0.2
# A job's watcher is woken twice a second, and at most this many more times in all, however short the tasks are.
_WAKES = 20
# Of the tasks that the head has loaded, those further back than this have all but certainly started.
_LOADED_TASKS = 10_000
_WAY_OUT = "To make room, first `cancel` any job that prints much, and then `rm` or `clean` old ones."


class ValueMissing(ClusterError):
    """A value is not to be had, for the reason that its `error` gives."""

    def __init__(self, error: Error) -> None:
        super().__init__(error.message)
        self.error = error


def freed(handle: int) -> HandleNotFound:
    return HandleNotFound(f"handle {handle_text(handle)} was freed")


def unsaved_values(folder: ClusterFolder) -> Iterator[tuple[int, str, str]]:
    """Give the handle, node and key of each kept value that the record lists and the state folder lacks."""
    from clusterctl.record.queries import without_head

    with without_head(folder) as record:
        yield from record.unsaved_values()


class Client:
    """Reads, watches and steers a cluster's jobs. A `JobWriter` on its connection submits one."""

    def __init__(
        self,
        address: HeadAddress,
        notify: Callable[[str], object] = lambda _: None,
        patient: bool = False,
        answer_seconds: float | None = ANSWER_SECONDS,
    ) -> None:
        """`notify` tells the user why something is slow or incomplete.

        A `patient` client connects even while the head is away after a crash. One whose head is silent for
        `answer_seconds`, or is not running, reads the record itself; with None it always waits for the head.
        """
        address.check_exists()
        self.address = address
        self.notify = notify
        self._patient = patient
        self._answer_seconds = None if address.is_remote else answer_seconds  # Its record cannot be read from here.
        self._stack = contextlib.ExitStack()
        self._connection: Connection | None = None
        self._record: Queries | None = None
        self._silent = self._is_cut_off = False
        self._trouble = ""
        self._recounts: dict[int, list[int]] = {}
        self._is_supplying = False
        self._attended: set[int] = set()
        self._beside: list[str] = []  # These outputs have landed beside a file of the user's.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: Any) -> None:
        self._stack.__exit__(*details)

    def command(self, *words: object) -> str:
        """Spell a command for the user to type next."""
        chosen = ["--cluster", self.address.name]
        with contextlib.suppress(InvalidRequest):
            if self.address.name == chosen_name(None):
                chosen = []
        return " ".join(["clusterctl", *map(str, words), *chosen])

    def addressed(self, text: str) -> str:
        """Make the commands that the head suggests in a text name this cluster."""
        return re.sub(r"`clusterctl ([^`]*)`", lambda found: f"`{self.command(found[1])}`", text)

    # Asking.

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            patient = self._patient or self.address.is_restarting()
            self._connection = self._stack.enter_context(Connection(self.address, patient))
        return self._connection

    @functools.cached_property
    def deliveries(self) -> "Deliveries":
        """What waits for this machine at a head elsewhere."""
        from clusterctl.client.deliveries import Deliveries

        return Deliveries(self.connection)

    def lineage(self, jobs: Iterable[int]) -> list[JobStatus]:
        """Give those jobs and all that they build on, oldest first. One that has been removed is left out."""
        ids, found = list(jobs), []
        for id in ids:
            with contextlib.suppress(InvalidRequest):
                found.append(job := self.job(id))
                earlier = {*job.after, *job.borrows}
                if self.address.is_remote and not job.client:
                    earlier.update(self.deliveries.awaited(id))
                ids += sorted(earlier.difference(ids))
        return sorted(found, key=lambda job: job.id)

    def attend(self, job: JobStatus | None = None, folder: str = "") -> None:
        """Supply a head elsewhere with the files that tasks open, and land that job's as they come, from now on."""
        if not self.address.is_remote:
            return
        from clusterctl.client.attendant import attend

        if not self._is_supplying:
            self._is_supplying = True
            attend(self.connection, self.deliveries.submitter)
        if job and job.id not in self._attended:
            self._attended.add(job.id)
            attend(self.connection, self.deliveries.submitter, job.id, lambda: self.collect(job, folder=folder))

    def came_home(self, job: JobStatus) -> list[str]:
        """Give the undeclared files that a job has written on nodes which do not see its folder."""
        paths = (file.path for files in self.attachments(task_id(job.id, 0), LANDED).values() for file in files)
        return list(filter(os.path.lexists, paths))  # A task may have removed one again.

    def collect(self, job: JobStatus, again: bool = False, folder: str = "") -> list[str]:
        """Land the outputs that wait at a head elsewhere, also those of the jobs that this one builds on.

        Give the outputs that have landed beside a file of the user's, there or here. A Python client gives its folder.
        """
        beside, failures, is_remote = self._beside, [], self.address.is_remote
        builds_on = self.deliveries.builds_on if is_remote and folder else ()
        for each in self.lineage([job.id, *builds_on]):
            if not is_remote:
                clashes = self.attachments(task_id(each.id, 0), BESIDE).values()
                beside += [file.path for files in clashes for file in files if os.path.lexists(file.path)]
            elif each.client or self.request(each).away:
                place = self.request(each).folder or folder or "/"
                try:
                    beside += self.deliveries.collect(each, place, again and each.id == job.id)
                except ClusterUnavailable as failure:  # The later jobs' outputs may still land.
                    failures.append(failure)
        if failures:
            raise failures[0]
        return list(dict.fromkeys(beside))

    def insist(self, question: Message, kind: type[T], timeout: float | None = None) -> T:
        """Ask the head. One that cannot write its record holds back the answer, so tell the user if that is why."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        reply = self.connection.begin(question)
        while True:
            try:
                answer = expected(reply.get(min(_PROMPT_SECONDS, deadline - time.monotonic())), kind)
            except TimeoutError:
                if time.monotonic() >= deadline:
                    raise
            else:
                self._silent = False
                return answer
            self._tell_if_cut_off()
            with contextlib.suppress(TimeoutError):
                trouble = self.connection.ask(asked.GetStatus(), Status, min(1.0, deadline - time.monotonic())).trouble
                if trouble and trouble != self._trouble:
                    self.notify(f"the head {trouble}\nWaiting until it can. Nothing is lost meanwhile.\n{_WAY_OUT}")
                self._trouble = trouble

    def _tell_if_cut_off(self) -> None:
        was_cut_off = self._is_cut_off
        self._is_cut_off = self.address.is_remote and not self.address.has_head()
        if self._is_cut_off and not was_cut_off:
            self.notify(f"{self.address.absence()}\nThis waits until it answers again.")

    def query(self, question: Message, kind: type[T]) -> T:
        """Ask what the record can answer, with or without a head."""
        return expected(self._answer(question, self._begin(question)), kind)

    def status(self) -> Status | None:
        """Give the cluster's status, or None if no head answers."""
        answer = self._await(self._begin(asked.GetStatus()))
        return answer if isinstance(answer, Status) else None

    def _begin(self, question: Message) -> Reply | None:
        return self.connection.begin(question) if self._relies_on_head() and not self._silent else None

    def _relies_on_head(self) -> bool:
        return self._answer_seconds is None or self.address.has_head()

    def _await(self, reply: Reply | None) -> Message | None:
        """Wait for an answer, unless the head has gone, or is silent while its record can be read."""
        if reply is None:
            return None
        while self._answer_seconds is None:
            with contextlib.suppress(TimeoutError):
                return reply.get(_PROMPT_SECONDS)
            self._tell_if_cut_off()
        deadline = time.monotonic() + self._answer_seconds
        while self.address.has_head():
            with contextlib.suppress(TimeoutError):
                answer = reply.get(_GLANCE_SECONDS)
                return None if self.connection.lost and self.address.folder else answer
            if self.address.folder and time.monotonic() > deadline:
                self.notify("the head does not answer, so its record is read instead, which may be behind")
                self._silent = True
                break
        return None

    def _answer(self, question: Message, reply: Reply | None) -> Message:
        answer = self._await(reply)
        if answer is not None:
            return answer
        if self._record is None:
            from clusterctl.record.queries import without_head

            if self.address.folder is None:
                raise self.address.absence()
            self._record = self._stack.enter_context(without_head(self.address.folder))
        return self._record.answer(question)

    # Ids.

    def find(self, text: str) -> Subject:
        """Look up a job, task or handle as a user typed it."""
        try:
            subject = self.query(asked.Find(text), Subject)
        except InvalidRequest:
            if not self.is_daemon(text):
                raise
            what, down = ("the head", self.command("down")) if text == HEAD else ("a node", self.command("down", text))
            advice = f"`{self.command('inspect', text)}` shows it, and `{down}` stops it."
            raise InvalidRequest(f"{text} is {what}, not a job, task or handle\n{advice}") from None
        return subject if subject.task else Subject(self._recounted(subject.job))

    def find_job(self, text: str) -> JobStatus:
        job, task, _ = self.find(text)
        if task:
            raise InvalidRequest(f"{text} is a task, and this command takes a job\nUse {job.id} instead.")
        return job

    def handle_of(self, subject: Subject) -> int:
        """Give the handle that is meant where only one can be, which a task or a job of one task does too."""
        job, task, output = subject
        if task is None and job.size != 1:
            problem = f"job {job.id} has {job.size:,} tasks, so it is not one handle"
            raise InvalidRequest(f"{problem}\nName a task, as in {job.id}.1.")
        task = task or self.task(task_id(job.id, 1))
        if task.is_freed(output or 0):
            raise freed(task.id + (output or 0))
        return task.id + (output or 0)

    # Jobs.

    def job(self, id: int) -> JobStatus:
        return self._recounted(self.query(asked.GetJob(id), Subject).job)

    def jobs(self) -> Iterator[JobStatus]:
        """Give the jobs, the newest first."""
        before = 0
        while page := self.query(asked.ListJobs(before), JobPage).jobs:
            yield from map(self._recounted, page)
            before = page[-1].id

    def request(self, job: JobStatus) -> Request:
        """Give what the command line asked for when it submitted the job."""
        stored = self.query(asked.GetRequest(job.id), Bytes).data
        return unpack(stored, Request) if stored else Request(many=bool(job.client))

    def watch(
        self, job: JobStatus, printing: bool, timeout: float | None = None, eager: bool = False
    ) -> Iterator[JobStatus]:
        """Yield until the job is over: after each task if `eager`, and whenever anything is printed if `printing`.

        This may raise `TimeoutError`.
        """
        # The runners of a job that has only just ended may still be exiting, which the head waits for.
        if job.over and (time.time() - job.finished > EXIT_SECONDS or not self.address.has_head()):
            if job.warning:
                self.notify(job.warning)
            return
        began = last_alive = time.monotonic()
        printed = 0 if printing else -1
        while True:
            settled = sum(job.counts[2:])
            enough = settled if eager else max(settled, min(job.size - 1, settled + job.size // _WAKES))
            left = None if timeout is None else began + timeout - time.monotonic()
            job = self.insist(asked.Watch(job.id, enough, printed), JobStatus, left)
            if job.over:
                if job.warning:
                    self.notify(job.warning)
                return
            yield job
            if printing:
                printed = job.printed
            now = time.monotonic()
            if timeout is not None and now - began > timeout:
                raise TimeoutError
            if job.live_nodes:
                last_alive = now
            elif now - last_alive > job.start_timeout:
                raise ClusterUnavailable(
                    f"cluster {self.address.name} has had no live node for {format_duration(job.start_timeout)}\n"
                    f"Job {job.id} stays queued. `{self.command('status')}` shows what happened to the nodes."
                )

    def cancel(self, job: int, tasks: Sequence[int] = (), running: bool = True, timeout: float | None = None) -> None:
        """Cancel tasks or a whole job, and wait until their processes are gone."""
        self.insist(asked.Cancel(job, tasks, running), asked.Cancelled, timeout)

    def stop(self, id: int) -> None:
        """End a running task as a success, and wait until its processes are gone. One that has ended is left so."""
        self.connection.ask(asked.Inspect(job_of(id), [id]), asked.Inspection)  # Its client tells of a leased call.
        task, problem = self.task(id), ""
        outputs = invocation_of(task).outputs
        if task.state == WAITING:
            problem = f"it is not running\n`{self.command('cancel', task_text(id))}` keeps it from starting."
        elif task.state == RUNNING and any(output.role == REQUIRED for output in outputs):
            problem = "it would succeed without its --out\nCancel it. An --artifact need not be whole."
        elif task.state == RUNNING and ((spec := self.spec(task)).ranks or spec.options.resident or task.outputs > 1):
            problem = "its metrics cannot stand for a gang's values, a resident one or several\nCancel it."
        if problem:
            raise InvalidRequest(f"cannot stop task {task_text(id)}: {problem}")
        self.insist(asked.Cancel(job_of(id), [id], running=True, as_success=True), asked.Cancelled)

    def steer(self, job: int, **changes: Any) -> JobStatus:
        """Change the fields of a job's `Steering`."""
        return self.insist(asked.Steer(job, **changes), JobStatus)

    def pause_node(self, name: str, paused: bool) -> None:
        self.insist(asked.PauseNode(name, paused), Ok)

    def remove(self, job: int, handles: Sequence[int] = ()) -> None:
        """Free kept handles, or forget a whole job."""
        if self.address.is_remote and not handles:
            later = itertools.takewhile(lambda id: id > job, (each.id for each in self.jobs()))
            self.deliveries.discard(job, later)
        self.insist(asked.Remove(job, handles), Ok)
        if self.address.is_remote and not handles:
            self.deliveries.forget(job)

    def _recounted(self, job: JobStatus) -> JobStatus:
        """Correct the counts of a cancelled job that reuses results.

        The head counts all the tasks that it had yet to load as cancelled, though some have an earlier job's result.
        """
        if not (job.borrows and job.counts[STATES.index(CANCELLED)] and job.over):
            return job
        from clusterctl.core.rows import job_state

        if job.id not in self._recounts:
            states = Counter(task.state for task in self.tasks(job.id))
            self._recounts[job.id] = [states[state] for state in STATES]
        return job._replace(counts=self._recounts[job.id], state=job_state(self._recounts[job.id], job.open))

    # Tasks.

    def task(self, id: int) -> TaskView:
        """Give the task with that id or handle."""
        return self.query(asked.GetTask(id), TaskView)

    def spec(self, task: TaskView) -> Spec:
        return self.query(asked.GetSpec(task.spec), Spec)

    def tasks(self, job: int, start: int = 1, **how: Any) -> Iterator[TaskView]:
        """Give a job's tasks in input order, as the fields of `ListTasks` say. The head prepares a page in advance."""
        question = asked.ListTasks(job, start, **how)
        reply = self._begin(question)
        while question.start:
            page = expected(self._answer(question, reply), TaskPage)
            question = question._replace(start=page.next)
            reply = self._begin(question) if page.next else None
            yield from page.tasks

    def wait_for_task(self, handle: int) -> TaskView:
        for _ in self.watch(self.job(job_of(handle)), printing=False):
            if (task := self.task(handle)).settled:
                return task
        return self.task(handle)

    def waiting_reasons(self, job: JobStatus, most: int) -> dict[int, str]:
        """Say why each of a job's first few waiting tasks waits."""
        tasks = self.tasks(job.id, 1 if job.client else max(1, job.fed - _LOADED_TASKS), reasons=True)
        waiting = itertools.islice((task for task in tasks if task.state == WAITING), most)
        return {task.id: self.addressed(task.reason) for task in waiting if task.reason}

    # Output.

    def printed(self, task: TaskView, last_attempt: bool = False) -> Iterator[OutputPiece]:
        """Give what a task printed, a run at a time, or only in the attempt that was not given up."""
        if task.printed is None:
            pieces: Iterator[OutputPiece] = self.attempts(task.id, -1 if last_attempt else 0)
        else:
            pieces = (piece for piece in task.printed if not last_attempt or piece.run == task.printed[-1].run)
        given_up = max((event.run for event in task.failed_attempts), default=0) if last_attempt else 0
        return (piece for piece in pieces if piece.run > given_up)

    def attachments(self, task: int, stream: int) -> dict[int, Sequence[Attachment]]:
        """Give what each of a task's attempts has attached to that stream, by run."""
        pieces = (piece for piece in self.attempts(attachments_of(task), 0) if piece.stream == stream)
        return {piece.run: unpack(piece.data, Sequence[Attachment]) for piece in pieces}  # type: ignore[type-abstract]

    def ran_with(self, job: int) -> list[RanWith]:
        """Give the Python and the packages that each node has had for a job."""
        pieces = self.attempts(attachments_of(task_id(job, 0)), 0)
        return list(dict.fromkeys(unpack(piece.data, RanWith) for piece in pieces if piece.stream == RAN_WITH))

    def output(self, first: int, last: int, after: int) -> OutputPage:
        """Give a page of what a range of tasks printed after that serial, in order of arrival."""
        return self.query(asked.ReadOutput(first, last, after), OutputPage)

    def attempts(self, task: int, run: int = 0) -> Iterator[OutputPiece]:
        """Give what a task printed from that run on, even if the task itself is forgotten."""
        page = self.query(asked.ReadAttempts(task, run), OutputPage)
        yield from page.pieces
        while page.more:
            page = self.query(asked.ReadAttempts(task, page.pieces[-1].run, page.pieces[-1].part), OutputPage)
            yield from page.pieces

    # Values.

    def locate(self, handle: int) -> Reply:
        """Ask where a value is, for a `fetch` that is to follow. From now on it counts as read."""
        return self.connection.begin(asked.Locate(handle, machine_id()))

    def fetch(
        self, handle: int, timeout: float | None = None, located: Reply | None = None
    ) -> tuple[Value, Sequence[Part]]:
        """Give a value with its parts, mapped where it lies if that can be seen from here, and otherwise pulled.

        This raises `ValueMissing`, `TimeoutError`, or the `OSError` of a value that cannot be read.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            if has_head := self._relies_on_head():
                answer, located = (located or self.locate(handle)).get(_left(deadline)), None
            else:
                answer = self._answer(asked.Locate(handle, machine_id()), None)
            if isinstance(answer, Error):
                raise ValueMissing(answer)
            value, path = expected(answer, Located)
            if not value.key:
                return value, [value.data, value.view]
            with contextlib.suppress(FileNotFoundError):  # It cannot be seen from here, or its node has just died.
                return value, valuefile.read(path)
            if has_head and (download := self.connection.download(value.key, _left(deadline))):
                return value, valuefile.read(download.path)

    # Nodes and the head.

    def daemon(self, name: str) -> DaemonRecord:
        return self.query(asked.GetDaemon(name), DaemonRecord)

    def is_daemon(self, text: str) -> bool:
        return not text.isdigit() and self.daemon(text).known

    def log(self, daemon: str, offset: int) -> Bytes:
        """Give a page of a daemon's log from an offset, which counts from the end if it is negative."""
        return self.query(asked.ReadLog(daemon, offset), Bytes)


class StatusPoller:
    """Asks for a cluster's status again and again, while heads come and go."""

    def __init__(self, address: HeadAddress) -> None:
        self._address = address
        self._connection: Connection | None = None
        self._reply: Reply | None = None  # A hung head is not asked twice.
        self._asked = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up()

    def look(self, seconds: float) -> Status:
        """Give the status, or raise `ClusterUnavailable` if there is no head, or no answer within that time."""
        address = self._address
        if not address.has_head():
            self._hang_up()
        self._connection = self._connection or Connection(address)
        if self._reply is None:
            self._reply, self._asked = self._connection.begin(asked.GetStatus()), time.monotonic()
        try:
            answer = self._reply.get(seconds)
        except TimeoutError:
            problem = f"the head of cluster {address.name} has not answered for {time.monotonic() - self._asked:.0f} s"
            advice = f"\nIts log is {address.folder.head_log}." if address.folder else ""
            raise ClusterUnavailable(problem + advice) from None
        self._reply = None
        if isinstance(answer, Error):
            self._hang_up()
        return expected(answer, Status)

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self._reply = None


def _left(deadline: float | None) -> float | None:
    return None if deadline is None else deadline - time.monotonic()

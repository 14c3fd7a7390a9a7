"""The head takes what attempts have written. It lands that in the real folder, or records it for a submitter elsewhere.

A node hands over an attempt's outcome together with its files, and the outcome counts only once they are in. So a
success never loses its outputs with its node, and whatever comes after it finds them. The work on the disk is done in
a thread for each delivery, and the loop only tells that thread whether its attempt is still the task's current one.

An attempt on a node that sees the folder has written its `{out}` there itself, in a hidden folder, whose files are
moved into place at the same point.
"""

import contextlib
import errno
import functools
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence

from clusterctl.base.files import flush, is_folder, staging_folder, tree, unstage
from clusterctl.core.rows import DEAD, TaskInfo
from clusterctl.data.declared import DeclaredPaths, confined
from clusterctl.data.outputs import anchored, invocation_for
from clusterctl.data.reach import Reach
from clusterctl.head.blocks import HeadBlocks
from clusterctl.head.copies import Family, FolderCopies
from clusterctl.head.deliveries import WaitingDeliveries
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.host import Host
from clusterctl.head.projects import Projects
from clusterctl.head.staged import Staged, StagedFiles, remove_staged
from clusterctl.head.succession import Succession
from clusterctl.protocol.answers import Ok, RequestError, invalid, unavailable
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.ids import attachments_of, job_of, task_id
from clusterctl.protocol.node import Assign, Done, Printed
from clusterctl.protocol.stored import (
    ARTIFACT,
    BESIDE,
    CHECKPOINT,
    LANDED,
    REPORT,
    REQUIRED,
    RUNNING,
    WAITING,
    Attachment,
    Change,
    Delivery,
    Error,
    Output,
)
from clusterctl.protocol.trees import BURIED, CHANGED, UNATTENDED, Deliver
from clusterctl.transport.coroutines import Background, Coroutine, run_in_thread
from clusterctl.trees.fetch import Abandoned, Origin, Unavailable
from clusterctl.trees.landing import Landing
from clusterctl.trees.lent import Lent


class _IncomingDelivery:
    """One delivery on its way in. A rescan's has no task, and has a reach instead."""

    def __init__(
        self, node: str, question: Deliver, family: Family, task: TaskInfo | None, reach: Reach | None
    ) -> None:
        self.node = node
        self.question = question
        self.copy = f"{node}:{question.copy}"  # The copy of the project that it comes from.
        self.family = family
        self.spec = task.spec if task else family.spec
        self.task = task
        self.reach = reach
        self.changes: Sequence[Change] = ()
        self.is_current = True  # The loop keeps this true to the core, for the thread to read.
        self.origin = Origin(question.holder, lambda: not self.is_current)
        self.given = Lent(question.given)
        self.at = time.monotonic()


class OutputReceiver:
    """Takes deliveries, and clears away what attempts that do not count have staged."""

    def __init__(
        self,
        host: Host,
        durable: DurableScheduler,
        blocks: HeadBlocks,
        copies: FolderCopies,
        projects: Projects,
        on_done: Callable[[Done, str], object],
    ) -> None:
        self._copies = copies
        self._projects = projects
        self.waiting = WaitingDeliveries(durable, blocks)
        projects.await_landings = self._await_landings
        self._host = host
        self._durable = durable
        self._view = durable.core.view
        self._blocks = blocks
        self._on_done = on_done
        self._notes = host.folder.landings
        self._staged = StagedFiles(host.folder.staged)
        self._arriving: dict[_IncomingDelivery, Background[Ok]] = {}
        self._landed: dict[str, tuple[int, Landing]] = {}  # Each has its task, whose node may yet ask again.
        self._succession = Succession()
        self._earlier = durable.core.new_run()  # Runs below this one were started by an earlier head.
        self._lock = threading.Lock()  # One landing at a time judges the user's files and changes them.
        self._recovered = threading.Event()
        if any(self._notes.glob("*.*")):
            host.loop.in_thread(self._recover, lambda _: self._recovered.set())
        else:
            self._recovered.set()

    @property
    def is_busy(self) -> bool:
        return bool(self._arriving) or not self._recovered.is_set()

    def _await_landings(self) -> None:
        """Block until no landing is half done, so that what is read next has all of it."""
        self._recovered.wait()
        with self._lock:
            pass

    def on_assigned(self, assign: Assign) -> None:
        """Note where attempts may stage their outputs, so that those can be removed even if a node is lost."""
        for run in assign.runs:
            task = self._view.task(run.task)
            if task and not task.spec.environment.away:
                paths = [output.pattern for output in _outputs_of(task, [REQUIRED]) if output.staged]
                if paths:
                    self._staged.add(Staged(run.id, task.id, paths))

    def deliver(self, node: str, question: Deliver) -> Coroutine[Ok]:
        """Take a delivery, which goes on if its node has to ask again."""
        task, reach = self._current(node, question), None
        if question.spec:
            self._copies.check_grant(node, question.run)
            family = self._copies.granted(node, job_of(question.task), question.spec)
            reach = yield from self._projects.reach(family)
        repeats = (each for arrival, each in self._arriving.items() if arrival.question == question)
        if background := next(repeats, None):
            return (yield from background.wait())
        if task:
            family = self._copies.of(task.spec)
        elif not question.spec:
            if question.done:  # The last head may have recorded it already.
                self._on_done(question.done, node)
            return Ok()
        arrival = _IncomingDelivery(node, question, family, task, reach)
        background = self._arriving[arrival] = Background(self._take(arrival))
        background.step()
        return (yield from background.wait())

    def step(self) -> bool:
        """Carry on with the deliveries, and say whether any is still on its way."""
        for arrival, background in list(self._arriving.items()):
            if arrival.task:
                arrival.is_current = self._current(arrival.node, arrival.question) is not None
            elif self._view.liveness(arrival.node) == DEAD:
                arrival.is_current = False
            if not background.step():
                del self._arriving[arrival]
        return bool(self._arriving)

    def on_ended(self, run: int) -> None:
        """Remove what an attempt that has ended has left staged."""
        if staged := self._staged.attempts.pop(run, None):
            self._host.loop.in_thread(functools.partial(remove_staged, [staged]))

    def tidy(self) -> Coroutine[None]:
        """Clear up after the attempts of tasks that have settled."""
        attempts = self._staged.attempts
        staged = [attempts.pop(run) for run, each in list(attempts.items()) if not self._is_unsettled(each.task)]
        over = [id for id, (task, _) in list(self._landed.items()) if not self._is_unsettled(task)]
        landings = [self._landed.pop(id)[1] for id in over]

        def clear() -> None:
            remove_staged(staged)
            for landing in landings:
                landing.forget()

        if staged or landings:
            with contextlib.suppress(OSError):
                yield from run_in_thread(self._host.loop, clear)
        self._staged.compact()

    def _take(self, arrival: _IncomingDelivery) -> Coroutine[Ok]:
        question, environment = arrival.question, arrival.spec.environment
        beside: list[str] = []
        try:
            if environment.away:
                yield from self._record(arrival)
            else:
                beside = yield from run_in_thread(self._host.loop, lambda: self._land(arrival))
        except Abandoned:
            if not arrival.task:
                raise RequestError(BURIED) from None
        except Unavailable as error:
            raise invalid(str(error), CHANGED) from None
        except (OSError, sqlite3.OperationalError) as error:
            raise _failure(error, environment.away) from None
        else:
            self._note_landed(arrival, beside)
        if question.done:
            if arrival.is_current and not question.done.error:  # All that it had staged has been renamed.
                self._staged.attempts.pop(question.run, None)
            self._on_done(question.done, arrival.node)
        is_unattended = environment.away and not self._projects.submitters.is_there(environment.submitter)
        return Ok(UNATTENDED if is_unattended else "")

    def _note_landed(self, arrival: _IncomingDelivery, beside: Sequence[str]) -> None:
        """Record what the job's summary is to tell, and have its other copies learn of the changes."""
        family, changes = arrival.family, [change for change in arrival.changes if change.is_real]
        new = [each.path for each in changes if each.new and not each.new.is_folder and each.path not in family.written]
        if not arrival.task:
            self._attach_paths(arrival.spec.family, LANDED, new)
        self._attach_paths(arrival.spec.family, BESIDE, sorted(set(beside) - family.beside))
        family.beside.update(beside)
        if changes:
            self._copies.note_written(family, arrival.copy, (each.path for each in changes))
            self._projects.submitters.on_delivery(arrival.spec.environment.submitter)

    def _attach_paths(self, job: int, stream: int, paths: Sequence[str]) -> None:
        if paths:
            id, run = attachments_of(task_id(job, 0)), self._durable.core.new_run()
            self._durable.printed.append(Printed(id, run, 1, stream, pack([*map(Attachment, paths)])))

    def _delivery(self, arrival: _IncomingDelivery) -> Delivery:
        """Fetch the list of changes. Where they may go is the head's to say. This blocks."""
        task, question = arrival.task, arrival.question
        changes: Sequence[Change] = ()
        if question.changes:
            listing = self._blocks.exchange.fetch_one(question.changes, arrival.origin, arrival.given)
            try:
                changes = [change._replace(node=arrival.node) for change in unpack(listing, Sequence[Change])]  # type: ignore[type-abstract]
            except Malformed:
                raise OSError(0, "its node has sent no list of changes") from None
        arrival.changes = changes
        if task is None:
            for change in changes:
                is_new_folder = bool(change.new and change.new.is_folder)
                if not (arrival.reach and arrival.reach.may_write(change.path, is_new_folder)):
                    raise OSError(0, "it is not among the job's files", change.path)
            return Delivery(changes, arrival.spec.environment.folder, (), arrival.spec.family, is_rescan=True)
        if question.done is None:
            outputs = _outputs_of(task, [CHECKPOINT])
            whole, started = outputs[0].pattern if outputs else "", 0.0
        else:
            outputs = _outputs_of(task, [ARTIFACT, REPORT] if question.done.error else [REQUIRED, ARTIFACT, REPORT])
            whole, started = "", arrival.at - question.done.seconds
        delivery = Delivery(changes, task.spec.environment.folder, outputs, job_of(task.id), whole)

        return self._succession.following(task.spec.environment.submitter, delivery, started)

    # In the real folder. These block.

    def _land(self, arrival: _IncomingDelivery) -> list[str]:
        question, delivery = arrival.question, confined(self._delivery(arrival))
        self._recovered.wait()
        if question.done and question.done.staged and not question.done.error:
            self._rename_staged(arrival, DeclaredPaths(delivery.outputs, delivery.folder), question.done.staged)
        if not delivery.changes:
            return []
        landing = Landing(self._notes, f"{question.task}-{question.run}-{question.changes}", delivery)
        try:
            landing.stage(lambda blocks, here: self._blocks.exchange.fetch(blocks, arrival.origin, arrival.given, here))
            with self._lock:
                if not arrival.is_current:
                    raise Abandoned
                beside = landing.commit()
                self._succession.note("", delivery.changes, arrival.at)
        except BaseException:
            landing.forget()
            raise
        key = landing.id if question.done else f"{question.task} {arrival.copy}"
        _, previous = self._landed.get(key, (0, landing))
        if previous.id != landing.id:  # Its node has gone on to the next version.
            previous.forget()
        self._landed[key] = question.task, landing
        return beside

    def _rename_staged(self, arrival: _IncomingDelivery, declared: DeclaredPaths, paths: Sequence[str]) -> None:
        run = arrival.question.run
        staged = {path: staging_folder(path, str(run)) for path in paths}
        for path in paths:
            declared.check(path)
        # The last head may have done it, and died before it could record that.
        staged = {path: hidden for path, hidden in staged.items() if run >= self._earlier or os.path.lexists(hidden)}
        flush(each for hidden in staged.values() if os.path.lexists(hidden) for each in tree(hidden))
        if not arrival.is_current:
            raise Abandoned
        folders = {os.path.dirname(path) for path in staged}
        for path, hidden in staged.items():
            folders.update(os.path.dirname(path) + each[len(hidden) :] for each in tree(hidden) if is_folder(each))
            unstage(path, str(run))
        flush(folders)

    def _recover(self) -> None:
        """Finish the landings that the last head had begun to put in place, and undo the others."""
        for landing in Landing.interrupted(self._notes):
            try:
                if landing.is_resumed:
                    landing.commit()
                    self._landed[landing.id] = int(landing.id.partition("-")[0]), landing
                else:
                    landing.forget()
            except OSError as error:
                self._host.log(f"cannot put the output {error.filename} in place: {error.strerror or error}")
                landing.forget()

    def _record(self, arrival: _IncomingDelivery) -> Coroutine[None]:
        """Keep a delivery for a submitter that is away."""
        question, submitter = arrival.question, arrival.spec.environment.submitter
        copy, read = "" if question.done else arrival.copy, lambda: self._delivery(arrival)
        yield from self.waiting.add(question.task, copy, submitter, read, arrival.origin, arrival.given)
        self._succession.note(submitter, arrival.changes, arrival.at)

    def _is_unsettled(self, id: int) -> bool:
        task = self._view.task(id)
        if task is None and id == task_id(job_of(id), 0):  # It stands for its job's rescans.
            return self._view.is_active(job_of(id))
        return task is not None and task.state in (WAITING, RUNNING)

    def _current(self, node: str, question: Deliver) -> TaskInfo | None:
        """Give the task, if its current attempt is that one on that node."""
        task = self._view.task(question.task)
        return task if task and (task.node, task.run) == (node, question.run) else None


def _outputs_of(task: TaskInfo, roles: Sequence[str]) -> list[Output]:
    outputs = invocation_for(task.spec, task.payload).outputs if task.spec.files else ()
    return anchored((output for output in outputs if output.role in roles), task.spec.environment.folder)


def _failure(error: Exception, is_away: bool) -> RequestError:
    if is_away or not isinstance(error, OSError):
        return unavailable(f"the head cannot store the task's outputs: {error}")
    message = f"cannot write the output {error.filename}: {error.strerror or error}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return unavailable(message)
    return RequestError(Error("invalid", "OutputMismatch", message))

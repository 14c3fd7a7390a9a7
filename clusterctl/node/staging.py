"""Staging moves what an attempt needs before it runs, and tells the head what it printed and how it ended."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from clusterctl.base.limits import KIB, UNCONFIRMED_BYTES
from clusterctl.data.outputs import invocation_for
from clusterctl.node.attempts import LocalAttempt
from clusterctl.node.cache import NodeCache
from clusterctl.node.copies import AttemptDeclarations, FileIO
from clusterctl.node.datasets import DataSetCache
from clusterctl.node.directories import JobDirectories
from clusterctl.node.store import NodeStore
from clusterctl.node.task_files import TaskFiles
from clusterctl.node.views import at_home
from clusterctl.protocol.answers import RequestError, host_trouble
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import attachments_of, handle_text
from clusterctl.protocol.node import Done, Dropped, Printed, Returned, Stored
from clusterctl.protocol.stored import (
    ALIAS,
    COMMAND,
    KEYED,
    MATCHED,
    METRICS,
    NAMED,
    REPORTED,
    RERUN,
    STDERR,
    UNREAD,
    Attachment,
    Error,
    Sighting,
    Value,
)
from clusterctl.protocol.trees import FindFiles, HearParents
from clusterctl.transport.coroutines import Coroutine, Coroutines, answer_to, node_fault, run_in_thread
from clusterctl.transport.transfers import PullFailed, Transfers

T = TypeVar("T")
# This much of what a task printed last is searched for the names of variables that it lacked.
_LAST_WORDS_BYTES = 4 * KIB


class InputLost(Exception):
    """An input cannot be had. The attempt goes back to the head, which knows whether the input can be made again."""


class Staging:
    """This class does the staging for all of a node's slots. `running` gives the attempts that their runners have."""

    def __init__(
        self,
        io: FileIO,
        store: NodeStore,
        transfers: Transfers,
        directories: JobDirectories,
        datasets: DataSetCache,
        cache: NodeCache,
        coroutines: Coroutines,
        running: Callable[[], Iterable[LocalAttempt]],
    ) -> None:
        self._io = io
        self._peer = io.blocks.itself
        self._link = io.link
        self._datasets = datasets
        self._cache = cache
        self._coroutines = coroutines
        self._running = running
        self._store = store
        self._transfers = transfers
        self._directories = directories
        self._unsent_bytes = 0  # This much was printed while there was no connection.
        self._delivering: dict[int, LocalAttempt] = {}
        self._reported: list[LocalAttempt] = []

    # Before an attempt runs.

    def is_needed(self, attempt: LocalAttempt) -> bool:
        """Find the inputs that are here already, and return whether anything has to be brought."""
        if attempt.after_parents or attempt.spec.takes_cached:
            return True
        if (workspace := attempt.directory.workspace) and attempt.environment.links - workspace.links.items():
            return True
        if attempt.generation and (copy := attempt.directory.copy) and copy.generation < attempt.generation:
            return True
        if attempt.self_contained():
            return False
        self._locate_inputs(attempt)
        spec = attempt.spec
        if attempt.lacking() or spec.watched or (spec.data and not self._directories.is_in_place(spec)):
            return True
        if spec.taken and not self._directories.is_in_place(spec):
            return True
        return bool(spec.files and attempt.directory.workspace and self._own_files(attempt))

    def bring_inputs(self, attempt: LocalAttempt) -> Coroutine[None]:
        """Bring an attempt's large inputs and its own files here, or raise `InputLost` or `RequestError`."""
        self._locate_inputs(attempt)
        lacking = attempt.lacking()
        failures: dict[str, PullFailed | None] = {}
        for key, each in lacking.items():
            holders = [holder for holder in each.holders if holder.name != self._peer.name]
            self._transfers.pull(key, holders, functools.partial(self._on_pulled, key, failures))
        while len(failures) < len(lacking):
            yield
        for key, failure in failures.items():
            if failure and failure.error:
                raise RequestError(host_trouble(f"store the input {handle_text(lacking[key].handle)}", failure.error))
        if any(failures.values()):
            raise InputLost
        if attempt.after_parents:
            follow = yield from answer_to(self._link, HearParents(attempt.spec.id))
            attempt.generation = max(attempt.generation, follow.generation)
        try:
            if attempt.directory.copy:
                yield from attempt.directory.copy.catch_up(attempt.spec, attempt.generation)
                if links := attempt.environment.links - (workspace := attempt.directory.copy.workspace).links.items():
                    yield from run_in_thread(self._io.loop, lambda: workspace.link(links))
            if attempt.spec.files:
                yield from self._bring_files(attempt)
            if attempt.spec.takes_cached and not attempt.spec.terminal:
                attempt.stand_in, reason = yield from self._cache.judge(attempt)
                if reason:
                    self.attach(attempt, RERUN, [Attachment(reason)])
        except OSError as error:
            raise RequestError(host_trouble("copy the task's files", error)) from None
        self._locate_inputs(attempt)
        if attempt.lacking():
            raise InputLost

    def _bring_files(self, attempt: LocalAttempt) -> Coroutine[None]:
        files, workspace = self._files_of(attempt), attempt.directory.workspace
        if not self._directories.is_in_place(attempt.spec):
            attempt.data_places = yield from self._datasets.places(attempt.spec)
        if workspace:
            workspace.data_paths |= zip(attempt.data_places, (data.path for data in attempt.spec.data), strict=True)
        if attempt.spec.taken and not self._directories.is_in_place(attempt.spec):
            yield from self._directories.note_taken(attempt.directory, attempt.spec.taken)
        if workspace and (question := self._own_files(attempt)):
            attempt.checkpoint = yield from self._directories.bring(workspace, question, files.checkpoint)
        if attempt.spec.watched:
            yield from files.begin()
        if files.checkpointer:
            every, complain = attempt.spec.options.checkpoint_every, functools.partial(self.remark, attempt)
            self._coroutines.start(files.checkpointer.keep_saving(every, complain))

    def _own_files(self, attempt: LocalAttempt) -> FindFiles | None:
        files, workspace = self._files_of(attempt), attempt.directory.workspace
        listed = workspace.listed if workspace else {}
        paths = [path for path in files.invocation.sends if path not in listed or listed[path].key == UNREAD]
        return FindFiles(paths, attempt.task) if paths or files.checkpoint or files.invocation.awaits else None

    def _files_of(self, attempt: LocalAttempt) -> TaskFiles:
        if attempt.files is None:
            attempt.files = TaskFiles(self._io, attempt.spec, attempt.message, attempt.directory)
            if attempt.directory.copy and attempt.files.outputs:
                attempt.directory.copy.declared[attempt.id] = AttemptDeclarations(attempt.files.outputs)
        return attempt.files

    def _locate_inputs(self, attempt: LocalAttempt) -> None:
        inputs = []
        for each in attempt.message.inputs:
            path = self._store.find(each.value.key) if each.value.stored else None
            inputs.append(each._replace(path=str(path)) if path else each)
        attempt.message = attempt.message._replace(inputs=inputs)

    def _on_pulled(self, key: str, failures: dict[str, PullFailed | None], failure: PullFailed | None) -> None:
        failures[key] = failure
        if failure is None:
            self._link.send(Stored(key))
        else:
            for place in (*failure.missing, self._peer.name):
                self._link.send(Dropped([key], place, f"{place} no longer has it"))

    # While it runs.

    def printed(self, attempt: LocalAttempt, stream: int, data: bytes) -> None:
        """Add to an attempt's log on the head."""
        if attempt.masker and not (data := attempt.masker.feed(stream, data)):
            return
        attempt.last_words = (attempt.last_words + data[-_LAST_WORDS_BYTES:])[-_LAST_WORDS_BYTES:]
        self._record(attempt, attempt.task, stream, data)

    def tell_activity(self, attempt: LocalAttempt, age: float, last: bool = False) -> None:
        """Record the next point of an attempt's curves, and tell the head how it is doing, if those are due."""
        activity = attempt.observed()
        if point := activity.next_point(age, last):
            self._record(attempt, attachments_of(attempt.task), METRICS, pack(point))
        if self._link.connected and not last and (news := activity.news(attempt.id, attempt.task, age)):
            self._link.send(news)

    def attach(self, attempt: LocalAttempt, stream: int, attachments: Sequence[Attachment]) -> None:
        self._record(attempt, attachments_of(attempt.task), stream, pack(attachments))

    def on_globbed(self, attempt: LocalAttempt, paths: Sequence[str]) -> None:
        self.attach(attempt, MATCHED, list(map(Attachment, paths)))

    def on_named(self, attempt: LocalAttempt, sightings: Sequence[Sighting]) -> None:
        if workspace := attempt.directory.workspace:
            sightings = [at_home(each, workspace) for each in sightings]
        if sightings:
            self._record(attempt, attachments_of(attempt.task), NAMED, pack(sightings))

    def remark(self, attempt: LocalAttempt, text: str) -> None:
        self._record(attempt, attempt.task, STDERR, f"clusterctl: {text}\n".encode(errors="replace"))

    def _record(self, attempt: LocalAttempt, id: int, stream: int, data: bytes) -> None:
        attempt.printed_parts += 1
        self._link.keep(Printed(id, attempt.id, attempt.printed_parts, stream, data))
        if not self._link.connected:
            self._unsent_bytes += len(data)

    def has_room(self) -> bool:
        """Return whether the node can hold more output until the head has recorded it."""
        if self._link.connected:
            self._unsent_bytes = 0
        return self._link.unconfirmed_bytes + self._unsent_bytes < UNCONFIRMED_BYTES

    def claim(self, attempt: LocalAttempt, task: int) -> None:
        """Make a lease's attempt that of the call which its runner is in."""
        attempt.task, attempt.message, attempt.activity = task, attempt.message._replace(task=task), None
        self._link.send(attempt.as_held())

    def disown(self, keys: list[str], why: str = "") -> None:
        """Say that resident values are gone. Until the head knows, it keeps sending the tasks that take them."""
        self._link.send(Dropped(keys, self._peer.name, why or f"its runner on {self._peer.name} ended"))

    # When it ends.

    def give_back(self, attempt: LocalAttempt) -> None:
        """Tell the head that an attempt never started and never will."""
        self.let_go(attempt)
        if attempt.spec.terminal and attempt.aborted:
            attempt.outcome = Done(attempt.id, attempt.task, 0.0, error=attempt.aborted)
        self._link.send(Returned(attempt.id, attempt.task))

    def skip(self, attempt: LocalAttempt) -> None:
        self.report(attempt, Done(attempt.id, attempt.task, 0.0, [Value(ALIAS, "", 0, b"%d" % attempt.stand_in)]))

    def report(self, attempt: LocalAttempt, done: Done) -> None:
        """Tell the head how an attempt ended."""
        self._conclude(attempt, done := self._masked(attempt, done))
        self._reported.append(attempt)
        self._link.keep(done)

    def _masked(self, attempt: LocalAttempt, done: Done) -> Done:
        """Send the last of what it printed, and keep its secrets out of its error."""
        if not attempt.masker:
            return done
        for stream, data in attempt.masker.flush().items():
            self._record(attempt, attempt.task, stream, data)
        return done._replace(error=done.error and attempt.masker.error(done.error))

    def _conclude(self, attempt: LocalAttempt, done: Done) -> None:
        """Let go of an attempt. One that failed leaves no value behind."""
        if done.error:
            for key in attempt.reserved:
                self._store.discard(key)
        if attempt.files:
            self.let_go(attempt)
        if attempt.spec.terminal:
            attempt.outcome = done

    def finish(self, attempt: LocalAttempt, done: Done) -> None:
        """Report the end of an attempt that has run, together with its files."""
        if attempt.activity and attempt.task:
            self.tell_activity(attempt, done.seconds, last=True)
            done = attempt.activity.added_to(done)
        if done.error and attempt.environment.withheld:
            words = attempt.last_words + _command_of(attempt)
            done = done._replace(error=attempt.environment.explain(done.error, words, attempt.spec))
        copy = attempt.directory.copy
        is_in_step = not copy or (attempt.id not in copy.declared and not self._delivering and copy.is_in_step())
        if is_in_step and not (attempt.outputs or done.staged or attempt.spec.watched or attempt.touched):
            self.report(attempt, done)
            return
        # This cannot wait for the coroutine's first step, since a greeting that left it out would have it run again.
        self._delivering[attempt.id] = attempt
        self._coroutines.start(self._deliver(attempt, done))

    def _deliver(self, attempt: LocalAttempt, done: Done) -> Coroutine[None]:
        files, artifacts = self._files_of(attempt), {}
        if attempt.touched and not done.error:
            with contextlib.suppress(OSError):  # It then runs again the next time.
                for piece in (yield from self._cache.pieces_for(attempt, attempt.touched)):
                    self._record(attempt, attachments_of(attempt.task), KEYED, piece)
        if files.checkpointer:
            others = (other for other in self._running() if other is not attempt)
            alone = not any(
                each.directory is attempt.directory and each.checkpoint == attempt.checkpoint for each in others
            )
            done, _ = yield from self._trying(attempt, done, files.checkpointer.save_at_last(done.error, alone))
        if attempt.spec.watched:
            done, found = yield from self._trying(attempt, done, self._find_artifacts(attempt, files))
            artifacts = found or {}
        if copy := attempt.directory.copy:
            if declared := copy.declared.get(attempt.id):
                collected = () if done.error else [home for _, home in attempt.outputs]
                copy.declared[attempt.id] = declared._replace(has_failed=bool(done.error), collected=collected)
            done, _ = yield from self._trying(attempt, done, copy.send_all())
        while attempt.message.after in self._delivering:  # The head expects a chain's outcomes in order.
            yield
        self.release(attempt)  # The head may send the task's next attempt before it answers.
        done, is_taken = self._masked(attempt, done), None
        if not done.error:
            sources = artifacts | {home: path for path, home in attempt.outputs}
            done, is_taken = yield from self._trying(attempt, done, files.send(sources, done))
        if done.error:
            done = self._masked(attempt, done)
            done, is_taken = yield from self._trying(attempt, done, files.send(artifacts, done))
        del self._delivering[attempt.id]
        if is_taken:
            self._conclude(attempt, done)
        else:
            self.report(attempt, done)

    def _trying(self, attempt: LocalAttempt, done: Done, step: Coroutine[T]) -> Coroutine[tuple[Done, T | None]]:
        """Take a step of a delivery. If it fails, so does the attempt, unless that has an error of its own."""
        try:
            return done, (yield from step)
        except RequestError as refusal:
            problem = refusal.error
        except OSError as error:
            message = f"cannot read the output {error.filename or 'files'}: {error.strerror}"
            problem = Error("invalid", "OutputMismatch", message)
        except Exception as cause:
            problem = node_fault("send the task's files", cause)
        if done.error:
            self.remark(attempt, problem.message)
        return done._replace(values=(), staged=(), error=done.error or problem), None

    def _find_artifacts(self, attempt: LocalAttempt, files: TaskFiles) -> Coroutine[dict[str, str]]:
        def find() -> tuple[dict[str, str], list[Attachment]]:
            sources, reports = files.find_artifacts()
            if masker := attempt.masker:
                reports = [report._replace(content=masker.report(report.content)) for report in reports]
            return sources, reports

        sources, reports = yield from run_in_thread(self._io.loop, find)
        if reports:
            self.attach(attempt, REPORTED, reports)
        return sources

    def delivering(self) -> list[LocalAttempt]:
        return list(self._delivering.values())

    def unconfirmed(self) -> list[LocalAttempt]:
        """Return the attempts that have ended, but whose end the head may not have recorded."""
        kept = {message.run for message in self._link.kept() if type(message) is Done}
        self._reported = [attempt for attempt in self._reported if attempt.id in kept]
        return [*self._reported, *self._delivering.values()]

    def release(self, attempt: LocalAttempt) -> None:
        """Let go of an attempt's checkpoint."""
        if attempt.files:
            attempt.files.close()
        if attempt.directory.workspace and attempt.checkpoint:
            attempt.directory.workspace.note_released(attempt.checkpoint)
            attempt.checkpoint = ""

    def let_go(self, attempt: LocalAttempt) -> None:
        self.release(attempt)
        if attempt.directory.copy:
            attempt.directory.copy.declared.pop(attempt.id, None)


def _command_of(attempt: LocalAttempt) -> bytes:
    is_command = attempt.spec.kind == COMMAND
    return b" ".join([b"", *invocation_for(attempt.spec, attempt.message.payload).argv]) if is_command else b""

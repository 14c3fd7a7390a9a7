"""Tells the head how each attempt has ended, and sends its files home with that.

An attempt that has written nothing is reported at once. For any other, the outcome travels with the delivery of its
outputs, and counts only once that has landed or been stored (`head/outputs.py`). If the outcome went first, a success
could lose its outputs with its node. Before that delivery go the attempt's trace for `--cache`, its checkpoint, and
whatever else has changed in its copy of the project.

From its end until the head has recorded that, an attempt is always in `unconfirmed`. The node's greeting lists those,
and the head would run again any that it left out.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import TypeVar

from clusterctl.data.outputs import invocation_for
from clusterctl.node.attempts import LocalAttempt
from clusterctl.node.cache import NodeCache
from clusterctl.node.copies import FileIO
from clusterctl.node.logs import AttemptLogs
from clusterctl.node.store import NodeStore
from clusterctl.node.task_files import TaskFiles
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.ids import attachments_of
from clusterctl.protocol.node import Done, Dropped, Returned
from clusterctl.protocol.stored import (
    ALIAS,
    COMMAND,
    KEYED,
    REPORTED,
    Attachment,
    Error,
    Value,
)
from clusterctl.transport.coroutines import Coroutine, Coroutines, node_fault, run_in_thread

T = TypeVar("T")


class OutcomeReporter:
    """Reports for all of a node's slots. `running` gives the attempts that their runners have."""

    def __init__(
        self,
        io: FileIO,
        store: NodeStore,
        cache: NodeCache,
        logs: AttemptLogs,
        coroutines: Coroutines,
        running: Callable[[], Iterable[LocalAttempt]],
    ) -> None:
        self._io = io
        self._link = io.link
        self._store = store
        self._cache = cache
        self._logs = logs
        self._coroutines = coroutines
        self._running = running
        self._delivering: dict[int, LocalAttempt] = {}  # By run. They have ended, and their files are on the way.
        self._reported: list[LocalAttempt] = []

    def claim(self, attempt: LocalAttempt, task: int) -> None:
        """Make a lease's attempt that of the call which its runner is in."""
        attempt.task, attempt.message, attempt.activity = task, attempt.message._replace(task=task), None
        self._link.send(attempt.as_held())

    def disown(self, keys: list[str], why: str = "") -> None:
        """Say that resident values are gone. Until the head knows, it keeps sending the tasks that take them."""
        node = self._io.blocks.itself.name
        self._link.send(Dropped(keys, node, why or f"its runner on {node} ended"))

    def give_back(self, attempt: LocalAttempt) -> None:
        """Tell the head that an attempt never started and never will."""
        attempt.release_files()
        if attempt.spec.terminal and attempt.aborted:
            attempt.outcome = Done(attempt.id, attempt.task, 0.0, error=attempt.aborted)
        self._link.send(Returned(attempt.id, attempt.task))

    def skip(self, attempt: LocalAttempt) -> None:
        """Report an attempt that `--cache` has spared, with an alias of the earlier task's value."""
        self.report(attempt, Done(attempt.id, attempt.task, 0.0, [Value(ALIAS, "", 0, b"%d" % attempt.cached_task)]))

    def report(self, attempt: LocalAttempt, done: Done) -> None:
        """Tell the head how an attempt ended."""
        done = self._mask(attempt, done)
        self._conclude(attempt, done)
        self._reported.append(attempt)
        self._link.keep(done)

    def _mask(self, attempt: LocalAttempt, done: Done) -> Done:
        """Send the last of what it printed, and keep its secrets out of its error."""
        if not attempt.masker:
            return done
        for stream, data in attempt.masker.flush().items():
            self._logs.record(attempt, attempt.task, stream, data)
        return done._replace(error=done.error and attempt.masker.error(done.error))

    def _conclude(self, attempt: LocalAttempt, done: Done) -> None:
        """Let go of an attempt. One that failed leaves no value behind."""
        if done.error:
            for key in attempt.reserved:
                self._store.discard(key)
        if attempt.files:
            attempt.release_files()
        if attempt.spec.terminal:
            attempt.outcome = done

    def finish(self, attempt: LocalAttempt, done: Done) -> None:
        """Report the end of an attempt that has run, together with its files."""
        if attempt.activity and attempt.task:
            self._logs.tell_activity(attempt, done.seconds, last=True)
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
        files, artifacts = attempt.task_files(self._io), dict[str, str]()
        if (touched := attempt.touched) and not done.error:
            with contextlib.suppress(OSError):  # It then runs again the next time.
                for piece in (
                    yield from run_in_thread(self._io.loop, lambda: self._cache.pieces_for(attempt, touched))
                ):
                    self._logs.record(attempt, attachments_of(attempt.task), KEYED, piece)
        if files.checkpointer:
            alone = not any(
                other is not attempt and other.directory is attempt.directory and other.checkpoint == attempt.checkpoint
                for other in self._running()
            )
            done, _ = yield from self._try_step(attempt, done, files.checkpointer.save_at_last(done.error, alone))
        if attempt.spec.watched:
            done, found = yield from self._try_step(attempt, done, self._find_artifacts(attempt, files))
            artifacts = found or {}
        if copy := attempt.directory.copy:
            if declared := copy.declared.get(attempt.id):
                collected = () if done.error else [home for _, home in attempt.outputs]
                copy.declared[attempt.id] = declared._replace(has_failed=bool(done.error), collected=collected)
            done, _ = yield from self._try_step(attempt, done, copy.send_all())
        while attempt.message.after in self._delivering:  # The head expects a chain's outcomes in order.
            yield
        attempt.release_checkpoint()  # The head may send the task's next attempt before it answers.
        done, is_reported = self._mask(attempt, done), None
        if not done.error:
            sources = artifacts | {home: path for path, home in attempt.outputs}
            done, is_reported = yield from self._try_step(attempt, done, files.send(sources, done))
        if done.error:  # A failure, even that of sending the outputs, still brings its artifacts home.
            done = self._mask(attempt, done)
            done, is_reported = yield from self._try_step(attempt, done, files.send(artifacts, done))
        del self._delivering[attempt.id]
        if is_reported:
            self._conclude(attempt, done)
        else:
            self.report(attempt, done)

    def _try_step(self, attempt: LocalAttempt, done: Done, step: Coroutine[T]) -> Coroutine[tuple[Done, T | None]]:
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
            self._logs.remark(attempt, problem.message)
        return done._replace(values=(), staged=(), error=done.error or problem), None

    def _find_artifacts(self, attempt: LocalAttempt, files: TaskFiles) -> Coroutine[dict[str, str]]:
        def find() -> tuple[dict[str, str], list[Attachment]]:
            sources, reports = files.find_artifacts()
            if masker := attempt.masker:
                reports = [report._replace(content=masker.report(report.content)) for report in reports]
            return sources, reports

        sources, reports = yield from run_in_thread(self._io.loop, find)
        if reports:
            self._logs.attach(attempt, REPORTED, reports)
        return sources

    def delivering(self) -> list[LocalAttempt]:
        return list(self._delivering.values())

    def unconfirmed(self) -> list[LocalAttempt]:
        """Return the attempts that have ended, but whose end the head may not have recorded."""
        kept = {message.run for message in self._link.kept() if type(message) is Done}
        self._reported = [attempt for attempt in self._reported if attempt.id in kept]
        return [*self._reported, *self._delivering.values()]


def _command_of(attempt: LocalAttempt) -> bytes:
    if attempt.spec.kind != COMMAND:
        return b""
    return b" " + b" ".join(invocation_for(attempt.spec, attempt.message.payload).argv)

"""One worker: a queue of attempts, which go in order to whichever runner fits them."""

import functools
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from clusterctl.base import processes
from clusterctl.base.limits import INTERRUPT_SECONDS, TAKE_BACK_SECONDS, TICK_SECONDS
from clusterctl.node.mailbox import Mailbox
from clusterctl.node.pool import Pool
from clusterctl.node.runner_process import RunnerKey, RunnerProcess
from clusterctl.node.staging import LocalAttempt, Staging
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.model import COMMAND, EACH, RESIDENT, TRIAL, Error
from clusterctl.protocol.node import NO_WORKER, Abort, Done, Returned
from clusterctl.protocol.runner import (
    INTERRUPT_SIGNAL,
    Collect,
    Discarded,
    Drain,
    Leftover,
    Proceed,
    Ready,
    Reserve,
    Spent,
    Want,
    Wrote,
)
from clusterctl.transport.coroutines import Coroutine, Coroutines

_PREFACE_PIECES = 64
_OVERHEAD_SECONDS = 15e-6  # Of a task in its runner.


class Services(NamedTuple):
    pool: Pool
    logistics: Staging
    parcels: Mailbox
    chores: Coroutines


class Slot:
    def __init__(self, index: int, services: Services) -> None:
        self.index = index
        self.waiting: deque[LocalAttempt] = deque()
        self.sent: deque[LocalAttempt] = deque()  # To its runner. The first is running, or about to.
        self.runner: RunnerProcess | None = None
        self.since = 0.0  # When the first of its attempts became the first.
        self._pace = 1.0  # The seconds that its last task took.
        self._needed = 0.0  # When its runner last waited for an answer.
        self._pool, self._logistics, self._parcels, self._chores = services

    def backlog(self, now: float) -> float:
        """The seconds of work that its runner can do without the node. None if its tasks print or store values."""
        return (len(self.sent) - 1) * (self._pace + _OVERHEAD_SECONDS) if now - self._needed > TICK_SECONDS else 0

    def running(self) -> LocalAttempt | None:
        return self.sent[0] if self.sent and self.runner and not self.runner.ending else None

    # Starting.

    def add(self, attempts: list[LocalAttempt]) -> None:
        if not self.sent and not self.waiting:
            self.since = time.monotonic()
        self.waiting += attempts
        self.advance()

    def advance(self) -> None:
        waiting = self.waiting
        while waiting and (first := waiting[0]).site.ready and not first.supplying:
            if first.site.error:
                self._refuse(waiting.popleft(), first.site.error)
            elif not first.supplied and self._logistics.needs_supplies(first):
                first.supplying = True
                self._chores.start(self._supply(first))
            elif isinstance(runner := self._runner_for(first), Error):
                self._refuse(waiting.popleft(), runner)
            elif runner:
                self._send(runner)
            else:
                return

    def _supply(self, attempt: LocalAttempt) -> Coroutine[None]:
        verdict = yield from self._logistics.supply(attempt)
        attempt.supplying, attempt.supplied = False, True
        if attempt not in self.waiting:  # It was taken back meanwhile, but may have borrowed files since.
            self._logistics.release(attempt)
        elif verdict is not True:
            self.waiting.remove(attempt)  # Those of a runner that has ended may be ahead of it by now.
            if isinstance(verdict, Error):
                self._refuse(attempt, verdict)
            else:
                self._logistics.give_back(attempt)
        self.advance()

    def _runner_for(self, attempt: LocalAttempt) -> RunnerProcess | Error | None:
        """None if the worker is still busy in another."""
        spec, options, busy = attempt.spec, attempt.spec.options, self.runner
        holder = self._holder(attempt) if attempt.run.inputs else None
        if isinstance(holder, Error):
            return None if busy else holder
        character = RunnerKey(
            spec.environment, attempt.site.root, options.cpus, attempt.assign.gpus, spec.kind == COMMAND
        )
        job = 0 if spec.kind == COMMAND else job_of(attempt.run.task)  # Commands and errands leave nothing behind.
        if busy:
            fits = holder is busy if holder else (busy.character, busy.job) == (character, job) and not options.fresh
            last = self.sent[-1]
            return busy if fits and not (busy.ending or last.spec.options.fresh or last.verdict) else None
        try:
            owner = None if self.index == NO_WORKER else self
            return holder or self._pool.acquire(
                owner, None if spec.kind == TRIAL else character, attempt.site, job, options.fresh
            )
        except (OSError, ValueError) as error:
            return Error("crashed", "WorkerLost", f"cannot start a runner: {error}", "runner")

    def _holder(self, attempt: LocalAttempt) -> RunnerProcess | Error | None:
        """The runner in which its resident inputs live."""
        holders: dict[str, set[RunnerProcess | None]] = {RESIDENT: set(), EACH: set()}
        for input in attempt.run.inputs:
            if input.value.form in holders:
                holders[input.value.form].add(self._pool.holder(input.value.key, self))
        if None in holders[RESIDENT]:  # The head knows whether it can be built again.
            keys = (input.value.key for input in attempt.run.inputs if input.value.form == RESIDENT)
            self._logistics.disown([key for key in keys if not self._pool.holder(key, self)])
            return Error("lost", "HandleLost", "a resident input was lost with its runner", "runner")
        if len(holders[RESIDENT]) > 1:
            return Error("invalid", "InvalidRequest", "its resident inputs live in different runners of one worker")
        # A per-worker value is built again where it is missing.
        gpus, fresh = attempt.assign.gpus, attempt.spec.options.fresh
        able = [each for each in holders[EACH] if each and each.character and gpus in ((), each.character.gpus)]
        return next(iter(holders[RESIDENT] or ([] if fresh else able)), None)

    def _send(self, runner: RunnerProcess) -> None:
        """The first that waits, and those behind it that are just like it."""
        waiting, first = self.waiting, self.waiting.popleft()
        batch = [first]
        if first.self_contained():
            while waiting and waiting[0].assign is first.assign and waiting[0].self_contained():
                batch.append(waiting.popleft())
        runner.keys.update(input.value.key for input in first.run.inputs if input.value.form == EACH)
        if first.spec.id not in runner.specs:
            runner.specs.add(first.spec.id)
            runner.order(first.spec)
        runner.order(first.assign._replace(runs=[attempt.run for attempt in batch]))
        runner.issue([attempt.run.id for attempt in batch])
        if not self.sent:
            self.runner, runner.user, self.since = runner, self, time.monotonic()
        self.sent += batch
        if first.run.task:
            runner.on_late_output = functools.partial(self._logistics.printed, batch[-1])
        if runner.preface and self.index != NO_WORKER:
            while runner.preface:
                self.on_output(*runner.preface.pop(0))

    def _refuse(self, attempt: LocalAttempt, error: Error) -> None:
        if error.type == "HandleLost":
            self._logistics.give_back(attempt)
        else:
            self._logistics.report(attempt, Done(attempt.run.id, attempt.run.task, 0.0, error=error))

    # What its runner says.

    def on_reports(self, reports: list[Message]) -> None:
        runner, sent, finished = self.runner, self.sent, False
        assert runner is not None
        outputs: list[Collect] = []  # They come in one frame with their `Done`.
        for report in reports:
            if type(report) is Done:
                if not runner.verdict:
                    if outputs:
                        sent[0].outputs, outputs = outputs, []
                    self._on_done(runner, sent.popleft(), report)
                    finished = True
            elif isinstance(report, Returned) and not runner.verdict:
                self._logistics.give_back(sent.popleft())
                finished = True
            elif isinstance(report, Drain):
                runner.read_output()
                runner.order(Proceed())
                self._needed = time.monotonic()
            elif isinstance(report, Reserve):
                self._parcels.on_reserve(runner, sent[0], report)
                self._needed = time.monotonic()
            elif isinstance(report, Wrote):
                self._parcels.on_wrote(report)
            elif isinstance(report, Want):
                self._parcels.on_want(runner, sent[0], report)
            elif isinstance(report, Collect):
                outputs.append(report)
            elif isinstance(report, Spent) and not runner.verdict:
                self._pool.retire(runner)
                self.waiting.extendleft(reversed(sent))
                sent.clear()
                finished = True
            elif isinstance(report, Leftover):
                sent[0].leftover = report.size
            elif isinstance(report, Discarded) and not runner.verdict:
                self._discard(runner, sent[0], report.keys)
            elif isinstance(report, Ready):
                self.since = time.monotonic()
        if finished:
            self.since = runner.used = time.monotonic()
            self._let_go()

    def _on_done(self, runner: RunnerProcess, attempt: LocalAttempt, done: Done) -> None:
        self._pace = done.seconds
        options = attempt.spec.options
        if options.resident:
            runner.keys.update(value.key for value in done.values)
        elif options.fresh:
            self._pool.retire(runner)
        if attempt.verdict and done.error:
            done = done._replace(error=attempt.verdict)
        if attempt.assign.seat:
            self._parcels.interrupt(runner, None)
        if attempt.outputs and not done.error:
            self._chores.start(self._logistics.deliver(attempt, done))
        else:
            self._logistics.report(attempt, done)

    def on_output(self, stream: int, data: bytes) -> None:
        if self.sent and self.index != NO_WORKER:
            self._logistics.printed(self.sent[0], stream, data)
        elif self.runner and len(self.runner.preface) < _PREFACE_PIECES:
            self.runner.preface.append((stream, data))

    def on_runner_ended(self, runner: RunnerProcess) -> None:
        """Only the task that it was in is blamed. If it never got as far as any, the first one is."""
        unstarted = runner.revoke()
        self._parcels.interrupt(runner, None)
        if self.sent and (self.sent[0].run.id not in unstarted or not runner.ready):
            attempt = self.sent.popleft()
            how = processes.describe_exit(runner.status) if runner.status is not None else "ended"
            words = b"".join(data for _, data in runner.preface).decode(errors="replace")[-2000:]
            error = runner.verdict or Error("crashed", "WorkerLost", f"its runner {how}\n{words}".strip(), "runner")
            self._logistics.report(
                attempt, Done(attempt.run.id, attempt.run.task, time.monotonic() - self.since, error=error)
            )
        self.waiting.extendleft(reversed(self.sent))
        self.sent.clear()
        self.since = time.monotonic()
        self._let_go()

    def _let_go(self) -> None:
        if not self.sent and self.runner:
            self.runner.user, self.runner = None, None
        if self.waiting:
            self.advance()

    # Stopping.

    def abort(self, attempt: LocalAttempt, abort: Abort) -> None:
        attempt.stopping, attempt.grace_ends = abort.error, time.monotonic() + abort.grace
        self.take_back(keep_first=False)
        if attempt is self.running() and self.runner:
            self._parcels.interrupt(self.runner, abort.error)
            if not abort.grace:
                self._stop(attempt, abort.error)

    def _stop(self, attempt: LocalAttempt, error: Error) -> None:
        """Interrupt the call if values live in its runner, and otherwise kill that."""
        runner = self.runner
        if not (runner and runner.keys and runner.ready):
            self.kill(attempt, error)
            return
        self.take_back(keep_first=True)
        if attempt is self.running() and not attempt.verdict:
            attempt.verdict, attempt.kill_at = error, time.monotonic() + INTERRUPT_SECONDS
            runner.process.send(INTERRUPT_SIGNAL)

    def _discard(self, runner: RunnerProcess, attempt: LocalAttempt, keys: Sequence[str]) -> None:
        if keys and attempt.verdict:
            runner.keys.difference_update(keys)
            self._logistics.disown(list(keys), "a call that took it was interrupted")
            why = "a call that took them was interrupted"
            attempt.verdict = self._with_losses(attempt, attempt.verdict, keys, why)

    def _with_losses(self, attempt: LocalAttempt, error: Error, keys: Iterable[str], why: str) -> Error:
        """Say in the task's error and in its log if per-worker values are gone, since nothing else would show it."""
        if not any(key.startswith(EACH) for key in keys):
            return error
        note = f"Per-worker values on worker {self.index} are rebuilt, without their changes, because {why}."
        self._logistics.printed(attempt, 2, f"clusterctl: {note}\n".encode())
        return error._replace(message=f"{error.message}\n{note}")

    def kill(self, attempt: LocalAttempt, error: Error) -> None:
        """End the runner, unless that attempt turns out to have ended by itself."""
        self.take_back(keep_first=True)
        if attempt is self.running() and self.runner:
            self.runner.verdict = self._with_losses(attempt, error, self.runner.keys, "its runner had to be killed")
            self._pool.end(self.runner)

    def take_back(self, keep_first: bool) -> None:
        """Return to the head all that has not started, except for what is only held up by a runner's end."""
        unstarted: list[LocalAttempt] = []
        if runner := self.runner:
            revoked = runner.revoke(self.sent[0].run.id if keep_first else 0)
            unstarted = [attempt for attempt in self.sent if attempt.run.id in revoked]
            self.sent = deque(attempt for attempt in self.sent if attempt.run.id not in revoked)
        unstarted += self.waiting
        stay = [attempt for attempt in unstarted if not attempt.stopping and attempt.assign.seat]
        if keep_first and not self.sent and not stay:
            stay = unstarted[:1]
        self.waiting = deque(stay)
        for attempt in reversed(unstarted):
            if attempt not in stay:
                self._logistics.give_back(attempt)
        if runner and self.sent:
            runner.read_reports()
        self._let_go()

    def tick(self, now: float, connected: bool) -> None:
        attempt, held = self.running(), now - self.since
        timeout = attempt.spec.options.timeout if attempt and self.runner and self.runner.ready else None
        if attempt and attempt.verdict and self.runner:
            if now > attempt.kill_at:
                self.kill(attempt, attempt.verdict)
            else:
                self.runner.process.send(INTERRUPT_SIGNAL)
        elif attempt and attempt.stopping and now > attempt.grace_ends:
            self._stop(attempt, attempt.stopping)
        elif attempt and timeout and held > timeout:
            self._stop(attempt, Error("timeout", "TaskTimeout", f"it ran past its timeout of {timeout:g} s", "node"))
        elif connected and held > TAKE_BACK_SECONDS and len(self.sent) + len(self.waiting) > 1:
            self.take_back(keep_first=True)

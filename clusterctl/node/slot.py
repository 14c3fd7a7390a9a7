"""A slot is one worker of a node: a queue of attempts, which go in order to whichever runner fits them.

A round trip to the head takes longer than a short task, so the head sends such tasks ahead, and the slot passes them on
to its runner at once. They must still be able to go elsewhere if the task before them turns out to be slow, or crashes,
or if they are cancelled. Asking the runner to hand them back would fail just then, since it may be stuck in C code or
dead. So a runner starts an attempt only after reading its ticket from a pipe, and the slot takes attempts back by
reading that pipe itself. Whoever reads a ticket has it. Thus only the running task is blamed for a crash, and a
cancelled task has either started or never will.

    add ──▶ waiting ──(staged, and a runner fits)──▶ sent ──(the runner's report)──▶ reporter.finish
               └───────────────── taken back ─────────┴────────────────────────────▶ reporter.give_back

A running attempt is stopped by killing its runner. If resident values live there, it is interrupted first. One that
waits for children of its own is *set aside*: it moves with its runner to a new slot, which frees the worker.

`advance`, `_send` and `on_reports` run for every task, so they test for the usual case first and make few calls.
"""

import functools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from clusterctl.base.limits import INTERRUPT_SECONDS, KILL_GRACE_SECONDS, TAKE_BACK_SECONDS, TICK_SECONDS
from clusterctl.base.processes import describe_exit
from clusterctl.data.touches import Touches
from clusterctl.environments.variables import with_data_places
from clusterctl.node import torchrun
from clusterctl.node.attempts import STAGED, STAGING, UNSTAGED, LocalAttempt
from clusterctl.node.logs import AttemptLogs
from clusterctl.node.mailbox import Mailbox
from clusterctl.node.pool import Pool, RunnerHandle, RunnerKey
from clusterctl.node.reporter import OutcomeReporter
from clusterctl.node.staging import InputLost, Staging
from clusterctl.node.tracer import Tracer
from clusterctl.protocol.answers import RequestError, invalid, unavailable
from clusterctl.protocol.cache import Named, Touched
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import per_worker_task
from clusterctl.protocol.leases import IDLE, STOP
from clusterctl.protocol.node import NO_WORKER, Abort, Done, Returned
from clusterctl.protocol.runner import (
    INTERRUPT_SIGNAL,
    Collect,
    DataPlaces,
    Discarded,
    Drain,
    Exit,
    Globbed,
    Leftover,
    Proceed,
    Ready,
    Reserve,
    Spent,
    Want,
    Withdraw,
    Wrote,
)
from clusterctl.protocol.stored import COMMAND, DESCRIBE, EACH, METRICS, RESIDENT, STDERR, TRIAL, Error, GpuNeed
from clusterctl.transport.coroutines import Clock, Coroutine, Coroutines, node_fault

_EARLY_OUTPUT_PIECES = 64
_NO_GPUS = GpuNeed()
_OVERHEAD_SECONDS = 15e-6  # A runner spends about this long on each task, besides the call itself.


class Services(NamedTuple):
    """What all the slots of a node share."""

    pool: Pool
    staging: Staging
    logs: AttemptLogs
    reporter: OutcomeReporter
    mailbox: Mailbox
    coroutines: Coroutines
    clock: Clock


class Slot:
    """An attempt is `waiting` until its inputs and a runner are ready, and then `sent` until it ends or is taken back.

    The slot has a runner exactly while it has sent attempts. A slot whose index is `NO_WORKER` serves one attempt that
    belongs to no job. So does one that has taken over an attempt which was set aside, under its worker's index.
    """

    def __init__(self, index: int, services: Services) -> None:
        self.index = index
        self.waiting: deque[LocalAttempt] = deque()
        self.sent: deque[LocalAttempt] = deque()  # The first of these is running, or about to.
        self.runner: RunnerHandle | None = None
        self._since = 0.0  # When the first of its attempts became the first.
        self._last_seconds = 1.0  # How long its last task took.
        self._last_asked = 0.0  # When its runner last waited for an answer.
        self._services = services
        self._pool, self._staging, self._logs, self._reporter, self._mailbox, self._coroutines, self._clock = services

    def backlog(self, now: float) -> float:
        """Return the seconds of work that the runner can do without the node: 0 if its tasks print or store values."""
        if now - self._last_asked <= TICK_SECONDS:
            return 0
        return (len(self.sent) - 1) * (self._last_seconds + _OVERHEAD_SECONDS)

    def running(self) -> LocalAttempt | None:
        """Return the attempt that is running or about to, unless its runner is already being ended."""
        return self.sent[0] if self.sent and self.runner and not self.runner.ending else None

    def age(self, now: float) -> float:
        """Return for how long the running attempt has run."""
        return now - self._since

    def tick(self, now: float, connected: bool) -> None:
        """Enforce the deadlines of the first attempt, and take back those that it has held up for too long."""
        self._look_at_lease()
        attempt, runner, age = self.running(), self.runner, self.age(now)
        if attempt and runner:
            waited = _note_fetching(attempt, runner.tracer) if runner.tracer else 0.0
            if attempt.activity and attempt.task:
                self._logs.tell_activity(attempt, age)
            if attempt.interruption:
                if now > attempt.kill_at:
                    self.kill(attempt, attempt.interruption)
                else:
                    runner.process.signal(INTERRUPT_SIGNAL)
                return
            if error := _reason_to_stop(attempt, runner, now, age - waited):
                self._stop(attempt, error)
                return
        if connected and age > TAKE_BACK_SECONDS and len(self.sent) + len(self.waiting) > 1:
            self._take_back(keep_first=True)

    def set_aside(self, attempt: LocalAttempt) -> "Slot | None":
        """Move an attempt and its runner to a slot of their own, unless it has ended. What is behind it goes back."""
        self._take_back(keep_first=True)
        if attempt is not self.running() or not self.runner:
            return None
        other = Slot(self.index, self._services)
        other.adopt(self.sent, self.runner, self._since)
        self.sent, self.runner, self._since = deque(), None, self._clock()
        self.advance()
        return other

    def adopt(self, sent: deque[LocalAttempt], runner: RunnerHandle, since: float) -> None:
        """Take over a busy runner from another slot."""
        self.sent, self.runner, self._since = sent, runner, since
        runner.user = self

    # Leases (`protocol/leases.py`).

    def claim(self) -> None:
        """End the lease that is running, if any. The call that its runner is in goes on as an ordinary attempt."""
        if self.sent and self.runner and (attempt := self.sent[0]).is_lease:
            token = self.runner.process.take_token()
            if token is not None and token != STOP:
                self.runner.process.put_token(STOP)
                self.runner.order(Withdraw(()))  # This wakes it if it is idle.
                attempt.token, self._since = STOP, self._clock()
                if token != IDLE:
                    self._reporter.claim(attempt, token)

    def _look_at_lease(self) -> None:
        """Claim a call that has lasted a whole tick, or any if other attempts are waiting."""
        if self.sent and self.runner and (attempt := self.sent[0]).is_lease:
            if (token := self.runner.process.take_token()) is None or token == STOP:
                return
            self.runner.process.put_token(token)
            earlier, attempt.token = attempt.token, token
            if self.waiting or (token != IDLE and token == earlier):
                self.claim()

    def is_working(self) -> bool:
        """Say whether a slot that has attempts is doing more than holding an idle lease."""
        return not (self.sent and self.sent[0].is_lease and self.sent[0].token == IDLE)

    # Starting attempts.

    def add(self, attempts: list[LocalAttempt]) -> None:
        self.claim()
        if not self.sent and not self.waiting:
            self._since = self._clock()
        self.waiting += attempts
        self.advance()

    def advance(self) -> None:
        """Send waiting attempts to a runner, in order, until one has to wait for something."""
        waiting = self.waiting
        while waiting and (first := waiting[0]).directory.ready and first.environment.ready and first.stage != STAGING:
            if error := first.directory.error or first.environment.error:
                self._fail(waiting.popleft(), error)
            elif first.stage == UNSTAGED and self._staging.is_needed(first):
                first.stage = STAGING
                self._coroutines.start(self._stage(first))
            elif first.cached_task:
                self._reporter.skip(waiting.popleft())
            elif self.runner:
                if not self._can_follow(first, self.runner):
                    return
                self._send(self.runner)
            else:
                try:
                    runner = self._resident_runner(first) or self._acquire(first)
                except (InputLost, RequestError) as problem:
                    self._refuse(waiting.popleft(), problem)
                else:
                    if runner is None:
                        return
                    self._send(runner)

    def _stage(self, attempt: LocalAttempt) -> Coroutine[None]:
        try:
            yield from self._staging.bring_inputs(attempt)
        except Exception as problem:
            if attempt in self.waiting:
                self.waiting.remove(attempt)  # Those of a runner that has ended may be ahead of it by now.
                self._refuse(attempt, problem)
        attempt.stage = STAGED
        if attempt not in self.waiting:  # If it was taken back meanwhile, it may have taken up its checkpoint since.
            attempt.release_files()
        self.advance()

    def _can_follow(self, attempt: LocalAttempt, runner: RunnerHandle) -> bool:
        """Return whether an attempt can be queued in the busy runner, behind those that are there."""
        try:
            holder = self._resident_runner(attempt)
        except (InputLost, RequestError):  # It is refused when its turn comes.
            return False
        last = self.sent[-1]
        if runner.is_dedicated and holder is not runner:
            return False
        if runner.ending or last.spec.options.fresh or last.interruption or last.assign.lease or attempt.assign.lease:
            return False
        if runner.tracer and (last.spec.facts or attempt.spec.facts):  # Two tasks of `--cache` would mix their traces.
            return False
        if holder:
            return holder is runner
        return (
            runner.key == _key_for(attempt, self._pool)
            and runner.job == _job_for(attempt)
            and not attempt.spec.options.fresh
        )

    def _acquire(self, attempt: LocalAttempt) -> RunnerHandle | None:
        """Return a runner for an attempt, unless others have yet to leave its GPUs."""
        if lacking := [name for name in attempt.spec.secrets if "=" not in name]:
            raise invalid(f"it needs the secret {lacking[0]}, which was kept only until its job ended")
        owner = None if self.index == NO_WORKER else self
        key = None if attempt.spec.kind == TRIAL else _key_for(attempt, self._pool)
        if key and key.gpus and not self._pool.clear_gpus(owner, key, _job_for(attempt), attempt.spec.options.fresh):
            return None
        try:
            return self._pool.acquire(owner, key, attempt.directory, _job_for(attempt), attempt.spec)
        except (OSError, ValueError) as error:
            raise RequestError(Error("crashed", "WorkerLost", f"cannot start a runner: {error}", "runner")) from None

    def _resident_runner(self, attempt: LocalAttempt) -> RunnerHandle | None:
        """Return the runner in which an attempt's resident or per-worker inputs live, if it has such inputs."""
        inputs = attempt.message.inputs
        if not inputs:
            return None
        pool = self._pool
        holders = {each.value.key: pool.holder(each.value.key, self) for each in inputs if each.value.form == RESIDENT}
        if holders:
            if lost := [key for key, holder in holders.items() if holder is None]:
                self._reporter.disown(lost)
                raise InputLost
            if len(set(holders.values())) > 1:
                raise invalid("its resident inputs live in different runners of one worker")
            [holder] = set(holders.values())
            if holder and isinstance(other := holder.user, Slot) and other is not self:
                if other.sent[0].aborted:
                    raise InputLost  # It comes again, by when the runner is free or gone.
                raise invalid("its resident input lives in the runner of a task that waits for its children")
            return holder
        # A per-worker value is built again where it is missing, so its runner is only preferred.
        for each in inputs:
            if each.value.form == EACH and not attempt.spec.options.fresh:
                holder = pool.holder(each.value.key, self)
                if (
                    holder
                    and holder.key
                    and holder.user in (None, self)
                    and attempt.assign.gpus in ((), holder.key.gpus)
                ):
                    return holder
        return None

    def _send(self, runner: RunnerHandle) -> None:
        """Give the runner the first waiting attempt, and those behind it that are just like it."""
        waiting, first = self.waiting, self.waiting.popleft()
        batch = [first]
        if runner.tracer:
            runner.tracer.touches = Touches() if first.spec.facts else None
        if first.self_contained() and not first.spec.facts:
            while waiting and waiting[0].assign is first.assign and waiting[0].self_contained():
                batch.append(waiting.popleft())
        runner.residents.update(each.value.key for each in first.message.inputs if each.value.form == EACH)
        if first.spec.id not in runner.specs:
            runner.specs.add(first.spec.id)
            runner.order(first.spec)
        if first.data_places:
            runner.order(DataPlaces(first.spec.id, first.data_places))
        runner.order(first.assign._replace(runs=[attempt.message for attempt in batch]))
        runner.issue([attempt.id for attempt in batch])
        if not self.sent:
            self.runner, runner.user, self._since = runner, self, self._clock()
        self.sent += batch
        if first.assign.lease:
            first.runner = runner
        if first.task:
            runner.on_late_output = functools.partial(self._logs.printed, batch[-1])
        while first.task and first.environment.notices:
            self._logs.remark(first, first.environment.notices.pop(0))
        while runner.early_output and self.index != NO_WORKER:
            self.on_output(*runner.early_output.pop(0))

    def _refuse(self, attempt: LocalAttempt, problem: Exception) -> None:
        if isinstance(problem, InputLost):
            self._reporter.give_back(attempt)
        elif isinstance(problem, RequestError):
            self._fail(attempt, problem.error)
        else:
            self._fail(attempt, node_fault("bring the task's inputs", problem))

    def _fail(self, attempt: LocalAttempt, error: Error) -> None:
        self._reporter.report(attempt, Done(attempt.id, attempt.task, 0.0, error=error))

    # Hearing from the runner.

    def on_reports(self, reports: list[Message]) -> None:
        """Act on the runner's reports. Once it is being killed, they settle nothing, since the kill will."""
        runner, sent, finished = self.runner, self.sent, False
        assert runner is not None
        if sent[0].assign.lease and type(reports[-1]) is not Ready:
            self.claim()
        outputs: list[Collect] = []  # They come in one frame with their `Done`.
        for report in reports:
            if type(report) is Done:
                if not runner.kill_reason:
                    if outputs:
                        sent[0].outputs, outputs = outputs, []
                    self._on_done(runner, sent.popleft(), report)
                    finished = True
                else:  # The call has ended on SIGTERM, so its runner need not sit out the grace.
                    runner.order(Exit())
            elif isinstance(report, Returned) and not runner.kill_reason:
                self._reporter.give_back(sent.popleft())
                finished = True
            elif isinstance(report, Drain):
                runner.process.read_output()
                runner.order(Proceed())
                self._last_asked = self._clock()
            elif isinstance(report, Reserve):
                self._mailbox.on_reserve(runner, sent[0], report)
                self._last_asked = self._clock()
            elif isinstance(report, Wrote):
                self._mailbox.on_wrote(report)
            elif isinstance(report, Want):
                self._mailbox.on_want(runner, sent[0], report)
            elif isinstance(report, Collect):
                outputs.append(report)
            elif isinstance(report, Globbed):
                self._logs.on_globbed(sent[0], report.paths)
            elif isinstance(report, Named):
                self._logs.on_named(sent[0], report.sightings)
            elif isinstance(report, Touched):
                sent[0].touched = _with_held_calls(report, runner)
            elif isinstance(report, Spent) and not runner.kill_reason:
                self._pool.retire(runner)
                self._requeue()
                finished = True
            elif isinstance(report, Leftover):
                sent[0].leftover = report.size
            elif isinstance(report, Discarded) and not runner.kill_reason:
                self._on_discarded(runner, sent[0], report.keys)
            elif isinstance(report, Ready):
                self._since = self._clock()
        if finished:
            self._since = runner.last_used = self._clock()
            self._move_on()

    def on_output(self, stream: int, data: bytes) -> None:
        if self.sent and self.sent[0].assign.lease and not self.sent[0].task and self.runner:
            self.runner.on_stray_output(stream, data)
        elif stream == METRICS:
            if self.sent:
                self.sent[0].observed().on_reported(data)
        elif self.sent and self.index != NO_WORKER:
            self._logs.printed(self.sent[0], stream, data)
        elif self.runner and len(self.runner.early_output) < _EARLY_OUTPUT_PIECES:
            self.runner.early_output.append((stream, data))

    def on_runner_ended(self, runner: RunnerHandle) -> None:
        """Blame only the attempt that the runner was in. If it never got as far as any, blame the first."""
        self.claim()
        unstarted = runner.revoke()
        self._mailbox.interrupt(runner, None)
        if self.sent and (self.sent[0].id not in unstarted or not runner.ready):
            attempt, error = self.sent.popleft(), runner.kill_reason or _crash_of(runner)
            self._reporter.finish(attempt, Done(attempt.id, attempt.task, self._clock() - self._since, error=error))
        self._requeue()
        self._since = self._clock()
        self._move_on()

    def _on_done(self, runner: RunnerHandle, attempt: LocalAttempt, done: Done) -> None:
        self._last_seconds = done.seconds
        runner.cpu_seconds += done.usage.cpu_seconds
        options = attempt.spec.options
        if options.resident:
            runner.residents.update(value.key for value in done.values)
            runner.is_dedicated |= options.fresh
        elif options.fresh:
            self._pool.retire(runner)
        if attempt.interruption and done.error:
            done = done._replace(error=attempt.interruption)
        if runner.tracer and (failure := runner.tracer.failure):  # The task may have taken it for a missing file.
            error, runner.tracer.failure = unavailable(str(failure)).error, None
            done = done._replace(values=(), error=error)
            if attempt.assign.lease:
                attempt.distrust(error)
        if attempt.assign.gang:
            self._mailbox.interrupt(runner, None)
        self._reporter.finish(attempt, done)

    def _on_discarded(self, runner: RunnerHandle, attempt: LocalAttempt, keys: Sequence[str]) -> None:
        if keys and attempt.interruption:
            runner.residents.difference_update(keys)
            self._reporter.disown(list(keys), "a call that took it was interrupted")
            why = "a call that took them was interrupted"
            attempt.interruption = self._with_losses(attempt, attempt.interruption, keys, why)

    def _requeue(self) -> None:
        """Put the attempts that the runner will never start back at the front of the queue."""
        self.waiting.extendleft(reversed(self.sent))
        self.sent.clear()

    def _move_on(self) -> None:
        """Let go of the runner if it has nothing more to do, and send what can be sent."""
        if not self.sent and (runner := self.runner):
            runner.user, self.runner = None, None
            if runner.is_dedicated:
                self._pool.on_freed(runner)
        if self.waiting:
            self.advance()

    # Stopping attempts.

    def abort(self, attempt: LocalAttempt, abort: Abort) -> None:
        """Give an attempt back if it has not started, and otherwise stop it once its grace is over."""
        attempt.aborted, attempt.grace_ends = abort.error, self._clock() + abort.grace
        self._take_back(keep_first=False)
        if attempt is self.running() and self.runner:
            self._mailbox.interrupt(self.runner, abort.error)
            if not abort.grace:
                self._stop(attempt, abort.error)

    def kill(self, attempt: LocalAttempt, error: Error, grace: float = KILL_GRACE_SECONDS) -> None:
        """End the runner, unless that attempt turns out to have ended by itself."""
        self._take_back(keep_first=True)
        runner = self.runner
        if attempt is self.running() and runner:
            runner.kill_reason = self._with_losses(attempt, error, runner.residents, "its runner had to be killed")
            if attempt.files:
                attempt.files.close(grace)
            self._pool.end(runner, grace)

    def _stop(self, attempt: LocalAttempt, error: Error) -> None:
        """Interrupt the call if values live in its runner, and otherwise kill the runner."""
        runner = self.runner
        if not (runner and runner.residents and runner.ready):
            self.kill(attempt, error)
            return
        self._take_back(keep_first=True)
        if attempt is self.running() and not attempt.interruption:
            attempt.interruption, attempt.kill_at = error, self._clock() + INTERRUPT_SECONDS
            runner.process.signal(INTERRUPT_SIGNAL)

    def _take_back(self, keep_first: bool) -> None:
        """Give the head all the attempts that have not started, except for ranks of gangs and perhaps the first."""
        unstarted: list[LocalAttempt] = []
        if runner := self.runner:
            revoked = runner.revoke(self.sent[0].id if keep_first else 0)
            unstarted = [attempt for attempt in self.sent if attempt.id in revoked]
            self.sent = deque(attempt for attempt in self.sent if attempt.id not in revoked)
        unstarted += self.waiting
        staying = [attempt for attempt in unstarted if attempt.assign.gang and not attempt.aborted]
        if keep_first and not self.sent and not staying:
            staying = unstarted[:1]
        self.waiting = deque(staying)
        for attempt in reversed(unstarted):
            if attempt not in staying:
                self._reporter.give_back(attempt)
        if runner and self.sent:  # Those that have started may have ended too.
            runner.process.read_reports()
        self._move_on()

    def _with_losses(self, attempt: LocalAttempt, error: Error, keys: Iterable[str], why: str) -> Error:
        """Say in the task's error and in its log if per-worker values are gone, since nothing else would show it."""
        if not any(map(per_worker_task, keys)):
            return error
        note = f"Per-worker values on worker {self.index} are rebuilt, without their changes, because {why}."
        self._logs.printed(attempt, STDERR, f"clusterctl: {note}\n".encode())
        return error._replace(message=f"{error.message}\n{note}")


def _note_fetching(attempt: LocalAttempt, tracer: Tracer) -> float:
    """Note which file an attempt is waiting for, and give the seconds that it has waited for files so far."""
    attempt.observed().on_fetching(next(iter(tracer.fetching), ""))
    waited = tracer.waited()
    if attempt.waited is None:
        attempt.waited = waited
    return waited - attempt.waited


def _reason_to_stop(attempt: LocalAttempt, runner: RunnerHandle, now: float, seconds_run: float) -> Error | None:
    if attempt.aborted and now > attempt.grace_ends:
        return attempt.aborted
    if runner.tracer and (failure := runner.tracer.failure):
        return unavailable(str(failure)).error
    timeout = attempt.spec.options.timeout
    if timeout and runner.ready and seconds_run > timeout:
        return Error("timeout", "TaskTimeout", f"it ran past its timeout of {timeout:g} s", "node")
    return None


def _key_for(attempt: LocalAttempt, pool: Pool) -> RunnerKey:
    """Say which runners fit an attempt. Jobs with different recipes share them if they come to the same Python."""
    spec, setting, workspace = attempt.spec, attempt.environment.setting, attempt.directory.workspace
    environment = spec.environment._replace(software="", data="", landed=0, inherited=(), inherited_id=0, working="")
    if spec.data:
        variables = with_data_places(environment.variables, spec.data, attempt.data_places)
        environment = environment._replace(variables=variables)
    gpus = attempt.assign.gpus
    need = spec.options.gpu_need if gpus else _NO_GPUS
    if gpus and spec.options.torchrun:  # It sees all of them, and the ranks together fill each.
        gpus = tuple(card.id for card in pool.gpus.cards or ())
        need = GpuNeed(len(gpus), 1 / max(1, len(gpus)))
    key = RunnerKey(
        environment,
        attempt.directory.root,
        spec.options.cpus,
        gpus,
        commands=spec.kind == COMMAND,
        setting=setting,
        depth=len(spec.ancestors),
        secrets=spec.secrets,
        gpu_need=need,
        is_traced=setting.launch.is_held or (workspace is not None and workspace.is_traced),
    )
    if spec.options.torchrun and attempt.assign.gang:
        return torchrun.with_variables(key, attempt.message, spec.options.retries)
    return key


def _job_for(attempt: LocalAttempt) -> int:
    """Return the job that an attempt ties its runner to. A command leaves nothing behind, so it ties it to none."""
    spec = attempt.spec
    if spec.kind in (COMMAND, TRIAL):
        return 0
    return -spec.described if spec.kind == DESCRIBE else spec.family


def _with_held_calls(touched: Touched, runner: RunnerHandle) -> Touched:
    """Add the opens that the node's tracer held during the task, which the runner's own tracing misses."""
    held = runner.tracer and runner.tracer.touches
    if not held or touched.touches is None:
        return touched
    during = (touch for touch in list(held.first.values()) if touched.began <= touch.at <= touched.ended)
    return touched._replace(touches=[*touched.touches, *during])


def _crash_of(runner: RunnerHandle) -> Error:
    how = "ended" if runner.status is None else describe_exit(runner.status)
    last_words = b"".join(data for _, data in runner.early_output).decode(errors="replace")[-2000:]
    return Error("crashed", "WorkerLost", f"its runner {how}\n{last_words}".strip(), "runner")

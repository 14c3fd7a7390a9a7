"""A runner's loop takes a ticket, runs that attempt, and reports.

Attempts arrive ahead of their turn, but one starts only when its ticket has been read, so that the node can take back
the rest without this process's help (`node/slot.py`). Each attempt that starts ends in exactly one report, whatever it
raises, unless the process dies. A short call that waits only for the one before it is sent along behind that, and the
runner passes the value on itself, or returns the call if it cannot.

A runner that is unfit for another task, because it has grown or a command has left processes behind, does not just
exit. It reports `Spent` and waits to be told, so that the node can tell that from a crash.

`serve` and `_run` are the whole cost of a short task here. So rare features are one test each, and their modules are
imported on first use.
"""

import atexit
import contextlib
import faulthandler
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from clusterctl.base import attempts, processes, system
from clusterctl.data import values
from clusterctl.data.copy_paths import CopyPaths
from clusterctl.protocol.cache import Named
from clusterctl.protocol.codec import Message, unpack
from clusterctl.protocol.node import Assign, Attempt, Done, Forget, Free, Input, RankAssignment, Returned, Usage
from clusterctl.protocol.runner import (
    INTERRUPT_SIGNAL,
    ORDERS,
    STACK_SIGNAL,
    STACKS,
    Configure,
    DataPlaces,
    Discarded,
    Distrust,
    Exit,
    Leftover,
    Ready,
    Spent,
    Withdraw,
)
from clusterctl.protocol.stored import CALL, COMMAND, DESCRIBE, JSON, TRIAL, Error, Invocation, Output, Spec, Value
from clusterctl.runner import imports, leases, openfiles, terminals
from clusterctl.runner.calls import Calls
from clusterctl.runner.channel import Channel
from clusterctl.runner.commands import Commands, torchrun_variables
from clusterctl.runner.context import current
from clusterctl.runner.exceptions import Failure, error_for
from clusterctl.runner.frozen import sitecustomize
from clusterctl.runner.usage import Meter
from clusterctl.serialization import children, modules

if TYPE_CHECKING:
    from clusterctl.runner.outputs import AttemptOutputs

# A runner is replaced once it has grown by this share of a task's memory limit since its first task.
LEFTOVER_SHARE = 0.5

_Call = Callable[[Spec, Attempt], object]


class Interrupted(KeyboardInterrupt):
    """Raised in a call that is cancelled or has timed out, when killing it would lose resident values."""


class Runner:
    """A runner starts blank, is configured once, and then runs the functions of one job, or the commands of any."""

    _configuration: Configure
    _calls: Calls
    _commands: Commands
    _meter: Meter

    def __init__(self) -> None:
        self._specs: dict[int, Spec] = {}
        self._attempts: dict[int, tuple[Spec, Assign, Attempt]] = {}
        self._places: dict[int, Sequence[str]] = {}  # By spec, where its data sets are.
        self._has_run = False
        self._base_bytes = 0  # It had this much memory in use before any task ran.
        self._first_leftover: int | None = None  # What its first task added to that.
        self._interruptible = self._interrupted = False
        self._folder = "/"
        self._setup_error: Error | None = None
        self._reports: list[Message] = []  # These go ahead of the running task's `Done`.
        self._staged: Sequence[str] = ()
        self._tasks_work: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._channel = Channel(
            {
                Configure: self._on_configure,
                Spec: lambda spec: self._specs.__setitem__(spec.id, spec),
                DataPlaces: lambda order: self._places.__setitem__(*order),
                Assign: self._on_assign,
                Withdraw: self._on_withdraw,
                Distrust: leases.on_distrust,
                Forget: self._on_forget,
                Free: self._on_free,
                Exit: lambda _: sys.exit(),
            }
        )
        signal.signal(INTERRUPT_SIGNAL, self._on_interrupt)

    def serve(self) -> None:
        """Run tasks until this runner is unfit for the next, and then wait to be asked to exit."""
        channel, pid = self._channel, os.getpid()
        done = Done(0, 0, 0.0)
        channel.tell(Ready())
        while True:
            ticket = channel.ticket()
            while ticket not in self._attempts:
                channel.receive()
            spec, assign, attempt = self._attempts.pop(ticket)
            if spec.options.memory and not self._has_room_for(spec):
                channel.tell(Spent())
                break
            if attempt.inputs and attempt.after:  # Its first input is the value of the attempt just before.
                if done.run != attempt.after or done.error or done.values[0].key:
                    channel.tell(Returned(attempt.id, attempt.task))
                    continue
                first, *others = attempt.inputs
                attempt = attempt._replace(inputs=(Input(first.handle, done.values[0]), *others))
            if assign.lease:
                done = leases.serve(channel, self._run, spec, assign, attempt)
            elif attempt.inputs and (earlier := leases.earlier_answer(attempt)):
                done, self._reports = earlier, []
            elif spec.facts and not spec.terminal:
                done = self._run_traced(spec, assign, attempt)
            else:
                done = self._run(spec, assign, attempt)
            if os.getpid() != pid:  # The task forked, and its child has returned as well.
                os._exit(0)
            if spec.kind == COMMAND and (self._setup_error or self._commands.has_leftovers):
                channel.conclude(*self._reports, done, Spent())
                break
            channel.conclude(*self._reports, done)
        while True:
            channel.receive()

    def _has_room_for(self, spec: Spec) -> bool:
        """Tell the node what memory is not this task's. Return False if a new runner should take the task instead."""
        leftover = 0
        if spec.kind != COMMAND:
            pids = [os.getpid(), *(process.pid for process in processes.descendants())]
            leftover = max(0, sum(map(system.resident_bytes, pids)) - self._base_bytes)
        if self._has_run and self._first_leftover is None:  # Most of that is imports, which a new runner would repeat.
            self._first_leftover = leftover
        growth = 0 if self._first_leftover is None else leftover - self._first_leftover
        if growth > LEFTOVER_SHARE * spec.options.memory and not self._calls.residents:
            return False
        self._channel.tell(Leftover(leftover))
        return True

    def _run(self, spec: Spec, assign: Assign, attempt: Attempt) -> Done:
        """Run one attempt, and return its report whatever it raises."""
        began = time.perf_counter()
        current.task, self._reports, self._staged = (assign, attempt), [], ()
        try:
            if spec.kind == TRIAL:
                return Done(attempt.id, attempt.task, 0.0, [Value(JSON, "NoneType", 4, b"null")])
            if not self._has_run:
                self._meter.skip()
            self._has_run |= spec.kind != DESCRIBE
            self._enter_folder()
            if spec.terminal:
                terminals.enter(spec)
            call: _Call = self._calls.call if spec.kind == CALL else self._invoke
            if spec.files and spec.kind == CALL:
                call = self._call_with_files
            if attempt.inputs or self._calls.residents:
                call = functools.partial(self._call_interruptibly, call)
            try:
                result = self._call_as_rank(call, spec, attempt, assign.gang) if assign.gang else call(spec, attempt)
                outcome = self._calls.encode_result(result, spec, attempt.id, bool(assign.lease))
            finally:
                self._calls.forget_inputs()
            seconds, error = time.perf_counter() - began, None
        except BaseException as exception:
            seconds, error = time.perf_counter() - began, error_for(exception)
            outcome = self._staged = ()
            if spec.terminal and spec.kind != COMMAND:
                terminals.post_mortem(exception)
        finally:
            if attempts.on_end:
                attempts.end()
            current.task = result = None
        meter, is_command = self._meter, spec.kind == COMMAND and not self._setup_error
        cpu, peak = meter.read_command(self._commands.peak_bytes) if is_command else meter.read(seconds)
        # The constructors are slow beside a short task. Without them, every field must be given.
        usage = tuple.__new__(Usage, (cpu, peak, 0))
        return tuple.__new__(Done, (attempt.id, attempt.task, seconds, outcome, error, self._staged, usage, ()))

    def _call_as_rank(self, call: _Call, spec: Spec, attempt: Attempt, gang: RankAssignment) -> object:
        from clusterctl.runner import collectives

        with collectives.joined(self._channel, spec.id, gang):
            if spec.options.torchrun and spec.kind != COMMAND:
                variables = torchrun_variables(gang, self._configuration.host)
                os.environ.update({name: str(value) for name, value in variables.items()})
            return call(spec, attempt)

    def _run_traced(self, spec: Spec, assign: Assign, attempt: Attempt) -> Done:
        """Run a task of `--cache` in a fork. What it may need is imported first, or each fork would import it."""
        from clusterctl.runner import outputs, parameters, tracing  # noqa: F401

        def run() -> list[Message]:
            self._meter, self._tasks_work = Meter(), tracing.tasks_work
            if not self._setup_error:
                self._commands.pass_on(sitecustomize.TRACED, "PYTHONPATH")
            done = self._run(spec, assign, attempt)
            self._channel.tell()
            return [*self._reports, done]

        *self._reports, done = tracing.run_traced(run)
        assert isinstance(done, Done)
        if not self._setup_error:
            self._commands.look_for_leftovers()
        return done

    def _call_interruptibly(self, call: _Call, spec: Spec, attempt: Attempt) -> object:
        """Make a call that the node may interrupt. It has then ended only once its processes and threads have."""
        began, threads = system.start_time_now(), threading.enumerate()
        self._interrupted = False
        try:
            self._interruptible = True
            return call(spec, attempt)
        finally:
            self._interruptible = False
            if self._interrupted:
                attempts.end()
                processes.end(lambda: [each for each in processes.descendants() if each.started >= began], grace=0.5)
                for thread in set(threading.enumerate()) - set(threads):
                    thread.join()
                self._reports.append(Discarded(self._calls.drop_taken()))
                raise Interrupted

    def _on_interrupt(self, *_: object) -> None:
        """The node repeats the signal until the call has ended, so one that comes at a bad moment is ignored."""
        if self._interruptible and not self._channel.talking:
            self._interruptible, self._interrupted = False, True
            raise Interrupted

    def _enter_folder(self) -> None:
        """Enter the job's folder, since the last task may have left it, or it may have been made anew."""
        if self._setup_error:
            raise Failure(self._setup_error)
        try:
            os.chdir(self._folder)
        except OSError as error:
            raise Failure(_unavailable(f"cannot enter the job's folder {self._folder}: {error.strerror}")) from None

    def _invoke(self, spec: Spec, attempt: Attempt) -> object:
        """Carry out a task from the command line."""
        sys.set_int_max_str_digits(0)
        if spec.kind == DESCRIBE:
            from clusterctl.runner.parameters import describe

            signature = describe(self._calls.target(spec))
            self._base_bytes = system.resident_bytes(os.getpid())
            return signature
        invocation = unpack(attempt.payload, Invocation)
        if spec.compared or invocation.named:
            self._sight_named([*(spec.compared or ()), *invocation.named])
        if spec.kind == COMMAND:
            ok = spec.options.ok_statuses
            run = functools.partial(self._commands.run, invocation.argv, attempt.id, bool(spec.terminal), ok=ok)
            command = functools.partial(self._collecting, spec, attempt, invocation.outputs, run)
            if attempt.inputs:
                from clusterctl.runner import blocks

                return blocks.run_on(attempt.inputs[0], spec, command)
            return command()
        call = functools.partial(self._calls.call_target, spec, attempt, invocation.arguments)
        return self._collecting(spec, attempt, invocation.outputs, lambda _: call())

    def _sight_named(self, paths: Sequence[str]) -> None:
        from clusterctl.data.sightings import READ, has_content, sight

        sightings = (sight(path, READ, self._configuration.root + path) for path in paths)
        self._reports.append(Named(list(filter(has_content, sightings))))

    def _call_with_files(self, spec: Spec, attempt: Attempt) -> object:
        return self._collecting(spec, attempt, spec.invocation.outputs, lambda _: self._calls.call(spec, attempt))

    def _collecting(
        self,
        spec: Spec,
        attempt: Attempt,
        declared: Sequence[Output],
        work: "Callable[[AttemptOutputs | None], object]",
    ) -> object:
        """Do a task's work with its data sets at hand, and collect its outputs if it succeeds."""
        places = self._places.get(spec.id) or [data.path for data in spec.data]
        values.data_places = {data.name: place for data, place in zip(spec.data, places, strict=True)}
        if not declared:
            with self._tasks_work():
                return work(None)
        from clusterctl.runner.outputs import AttemptOutputs

        outputs = AttemptOutputs(declared, attempt.id, self._configuration)
        try:
            with self._tasks_work():
                result = work(outputs)
            os.chdir(self._folder)
            self._staged, reports = outputs.collect()
        except BaseException:
            outputs.abandon()
            raise
        finally:
            outputs.flush_others()
        self._reports += reports
        return result

    def _on_configure(self, configuration: Configure) -> None:
        self._configuration, current.node, current.root = configuration, configuration.node, configuration.root
        self._folder = configuration.root + configuration.environment.folder or os.path.expanduser("~")
        ours = {name: value for name, value in os.environ.items() if name == processes.MARK}
        # A function's runner has started with the job's variables, and its Python may have added some.
        if configuration.commands:
            os.environ.clear()
        os.environ.update(dict(variable.partition("=")[::2] for variable in configuration.variables) | ours)
        imports.extend_path(configuration)
        paths = CopyPaths(configuration.root, configuration.environment) if configuration.root else None
        os.environ["PWD"] = self._folder
        self._channel.watch_metrics(attempts.pipe_path(attempts.node_folder(), os.getpid()))
        if configuration.environment.umask is not None:
            os.umask(configuration.environment.umask)
        self._calls = Calls(self._channel, configuration, paths)
        try:
            if not configuration.commands:
                imports.freeze(configuration)
            elif not configuration.root:  # A copy has the code as it was submitted.
                imports.freeze_for_children(configuration)
            self._commands = Commands(configuration, paths)
        except OSError as error:
            self._setup_error = _unavailable(f"the job's code is no longer on the node: {error}")
        wanted, own = configuration.environment.python, values.PYTHON
        if wanted and wanted != own:
            self._setup_error = _unavailable(
                f"the call comes from Python {wanted}, and would run under {own}\nAdd --sync."
            )
        if configuration.traced:
            self._have_opens_held()
        self._base_bytes, self._meter = system.resident_bytes(os.getpid()), Meter()

    def _have_opens_held(self) -> None:
        from clusterctl.base import seccomp

        try:
            seccomp.hand_over(ORDERS)
        except OSError as error:
            self._setup_error = _unavailable(f"its files cannot be fetched on demand, since {error}\nAdd --eager.")

    def _on_assign(self, assign: Assign) -> None:
        spec, waiting = self._specs[assign.spec], self._attempts
        for attempt in assign.runs:
            waiting[attempt.id] = spec, assign, attempt

    def _on_withdraw(self, withdraw: Withdraw) -> None:
        for id in withdraw.runs:
            self._attempts.pop(id, None)

    def _on_free(self, free: Free) -> None:
        for key in free.keys:
            self._calls.residents.pop(key, None)

    def _on_forget(self, forget: Forget) -> None:
        self._places.pop(forget.spec, None)
        if self._specs.pop(forget.spec).kind != TRIAL:
            self._calls.functions.pop(forget.spec, None)


def _unavailable(message: str) -> Error:
    return Error("unavailable", "ClusterUnavailable", message, "runner")


def main() -> None:
    """Be a runner, whose descriptors the node has set up."""
    system.die_with_parent()
    system.adopt_orphans()
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, STACKS)
    atexit.register(openfiles.finish_all)
    children.become_main()
    modules.observe_with(None)
    Runner().serve()

"""The runner's loop: take a ticket, run that task, report."""

import atexit
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence

from clusterctl.base import processes, system
from clusterctl.protocol.codec import Message, unpack
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.model import CALL, COMMAND, DESCRIBE, JSON, TRIAL, Error, Invocation, Spec, Value
from clusterctl.protocol.node import Assign, Attempt, Done, EndJob, Forget, Free, Input, Returned
from clusterctl.protocol.runner import (
    INTERRUPT_SIGNAL,
    STACK_SIGNAL,
    STACKS,
    Configure,
    Discarded,
    Exit,
    Leftover,
    Ready,
    Reusable,
    Spent,
    Withdraw,
)
from clusterctl.runner import imports, openfiles
from clusterctl.runner.calls import Calls
from clusterctl.runner.channel import Channel
from clusterctl.runner.commands import Commands
from clusterctl.runner.context import current
from clusterctl.runner.exceptions import Failure, error_for
from clusterctl.runner.readings import OpenedFiles
from clusterctl.runner.state import ProcessState
from clusterctl.serialization import script

# A runner is replaced once it has grown by this share of a task's memory limit since its first task.
LEFTOVER_SHARE = 0.5


class Interrupted(KeyboardInterrupt):
    """Raised in a call that is cancelled or has timed out, when killing it would lose resident values."""


class Runner:
    _become: Configure
    _calls: Calls
    _commands: Commands
    _readings: OpenedFiles

    def __init__(self) -> None:
        self._specs: dict[int, Spec] = {}
        self._runs: dict[int, tuple[Spec, Assign, Attempt]] = {}
        self._used = False  # It has been given a job.
        self._job_is_new = self._has_run = False
        self._state: ProcessState | None = None  # A runner of commands has none.
        self._base_bytes = 0  # The memory that it had in use before any task ran.
        self._first_leftover: int | None = None
        self._interruptible = self._interrupted = False
        self._folder = "/"
        self._broken: Error | None = None
        self._reports: list[Message] = []  # Those that go ahead of the running task's `Done`.
        self._staged: Sequence[str] = ()
        self._channel = Channel(
            {
                Configure: self._on_become,
                Spec: lambda spec: self._specs.__setitem__(spec.id, spec),
                Assign: self._on_assign,
                Withdraw: lambda withdraw: [self._runs.pop(run, None) for run in withdraw.runs],
                Forget: self._on_forget,
                Free: lambda free: [self._calls.residents.pop(key, None) for key in free.keys],
                EndJob: self._on_end_job,
                Exit: lambda _: sys.exit(),
            }
        )
        signal.signal(INTERRUPT_SIGNAL, self._on_interrupt)

    def serve(self) -> None:
        """Run tasks until this runner is unfit for the next, and then wait to be asked to exit."""
        channel, pid, job = self._channel, os.getpid(), None
        done = Done(0, 0, 0.0)
        channel.tell(Ready())
        while True:
            ticket = channel.ticket()
            while ticket not in self._runs:
                channel.receive()
            spec, assign, run = self._runs.pop(ticket)
            self._job_is_new = spec.kind != TRIAL and job != (job := job_of(spec.id) if run.task else spec.id)
            if (self._job_is_new and self._unfit_for(spec)) or (spec.options.memory and not self._make_room(spec)):
                channel.tell(Spent())
                break
            if run.inputs and run.after:
                if done.run != run.after or done.error or done.values[0].key:
                    channel.tell(Returned(run.id, run.task))
                    continue
                run = run._replace(inputs=(Input(run.inputs[0].handle, done.values[0]), *run.inputs[1:]))
            done = self._attempt(spec, assign, run)
            if os.getpid() != pid:  # The task forked, and its child has returned as well.
                os._exit(0)
            if spec.kind == COMMAND and not self._broken and self._commands.littered:
                channel.conclude(*self._reports, done, Spent())
                break
            channel.conclude(*self._reports, done)
        while True:
            channel.receive()

    def _unfit_for(self, spec: Spec) -> bool:
        """Whether a new job would find something stale here. Resident values tie a runner down all the same."""
        used, self._used = self._used, True
        if not used or self._calls.residents:
            return False
        if self._broken or imports.outdated() or self._readings.changed():
            return True
        state = self._state
        return state is not None and not (state.suits(_module_of(spec)) and (not self._has_run or state.is_unchanged()))

    def _make_room(self, spec: Spec) -> bool:
        """Tell the node what memory is not this task's. Give False if a new runner should take the task instead."""
        leftover = 0
        if spec.kind != COMMAND:
            pids = [os.getpid(), *(process.pid for process in processes.descendants())]
            leftover = max(0, sum(map(system.resident_bytes, pids)) - self._base_bytes)
        if self._has_run and self._first_leftover is None:  # Most of that is imports, which a new runner would repeat.
            self._first_leftover = leftover
        growth = leftover - (leftover if self._first_leftover is None else self._first_leftover)
        if growth > LEFTOVER_SHARE * spec.options.memory and not self._calls.residents:
            return False
        self._channel.tell(Leftover(leftover))
        return True

    def _attempt(self, spec: Spec, assign: Assign, run: Attempt) -> Done:
        began = time.perf_counter()
        current.task, self._reports, self._staged = (assign, run), [], ()
        try:
            if spec.kind == TRIAL:
                return Done(run.id, run.task, 0.0, [Value(JSON, "NoneType", 4, b"null")])
            self._has_run |= spec.kind != DESCRIBE
            self._enter_folder()
            if assign.seat:
                from clusterctl.runner.collectives import Communicator

                current.ring = Communicator(self._channel, spec.id, assign.seat)
            try:
                if run.inputs or self._calls.residents:
                    result = self._call_interruptibly(spec, assign, run)
                else:
                    result = self._calls.call(spec, run) if spec.kind == CALL else self._invoke(spec, assign, run)
                if current.ring:
                    current.ring.leave()
                outcome = self._calls.values(result, spec, run.id, for_shell=spec.kind != CALL)
            finally:
                self._calls.forget_inputs()
            return Done(run.id, run.task, time.perf_counter() - began, outcome, None, self._staged)
        except BaseException as exception:
            return Done(run.id, run.task, time.perf_counter() - began, (), error_for(exception))
        finally:
            current.task = current.ring = None

    def _call_interruptibly(self, spec: Spec, assign: Assign, run: Attempt) -> object:
        """An interrupted call has ended only once its processes and threads have, whatever it made of the exception."""
        began, threads = system.start_time_now(), threading.enumerate()
        self._interrupted = False
        try:
            self._interruptible = True
            return self._calls.call(spec, run) if spec.kind == CALL else self._invoke(spec, assign, run)
        finally:
            self._interruptible = False
            if self._interrupted:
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
        """Each time, since the last task may have left it, or it may have been made anew."""
        if self._broken:
            raise Failure(self._broken)
        try:
            os.chdir(self._folder)
        except OSError as error:
            raise Failure(_unavailable(f"cannot enter the job's folder {self._folder}: {error.strerror}")) from None

    def _invoke(self, spec: Spec, assign: Assign, run: Attempt) -> object:
        """A task from the command line."""
        sys.set_int_max_str_digits(0)
        if spec.kind != COMMAND:
            self._readings.watch()
        if spec.kind == DESCRIBE:
            from clusterctl.runner.arguments import describe

            return describe(self._calls.target(spec))
        invocation, outputs = unpack(run.payload, Invocation), None
        if invocation.outputs:
            from clusterctl.runner.outputs import Outputs

            outputs = Outputs(invocation.outputs, run.id, self._become)
        try:
            result = None
            if spec.kind == COMMAND:
                self._commands.run(invocation.argv, run.id, assign.seat)
            else:
                result = self._calls.call_target(spec, run, invocation.arguments)
            if outputs:
                os.chdir(self._folder)
                self._staged, travelling = outputs.collect()
                self._reports += travelling
        except BaseException:
            if outputs:
                outputs.abandon()
            raise
        return result

    def _on_become(self, become: Configure) -> None:
        self._become, self._folder, current.node = become, become.root + become.environment.folder, become.node
        os.environ.update(variable.partition("=")[::2] for variable in become.variables)
        os.environ["PWD"] = self._folder
        self._calls = Calls(self._channel, become, self._on_import)
        self._readings = OpenedFiles(self._folder, become.files)
        try:
            self._commands = Commands(become)
            if not become.commands:
                self._state = ProcessState(imports.freeze(become))
        except OSError as error:
            self._broken = _unavailable(f"the job's code is no longer on the node: {error}")
        self._base_bytes = system.resident_bytes(os.getpid())

    def _on_import(self, spec: Spec) -> None:
        """A target is looked up again after a reconnection, when the job's tasks may have changed the process."""
        if self._state and self._job_is_new:
            self._state.note_import(_module_of(spec), self._calls.has_moved())
            self._base_bytes = system.resident_bytes(os.getpid())

    def _on_end_job(self, _: EndJob) -> None:
        state = self._state
        reusable = state is not None and not state.awaits_exit() and state.is_unchanged()
        self._channel.tell(Reusable() if reusable else Spent())

    def _on_assign(self, assign: Assign) -> None:
        spec, runs = self._specs[assign.spec], self._runs
        for run in assign.runs:
            runs[run.id] = spec, assign, run

    def _on_forget(self, forget: Forget) -> None:
        if self._specs.pop(forget.spec).kind != TRIAL:
            self._calls.functions.pop(forget.spec, None)


def _module_of(spec: Spec) -> str:
    """Give the module or file of a function that the command line named."""
    return "" if spec.kind in (CALL, COMMAND) else os.fsdecode(spec.code).rpartition(":")[0]


def _unavailable(message: str) -> Error:
    return Error("unavailable", "ClusterUnavailable", message, "runner")


def main() -> None:
    system.die_with_parent()
    system.adopt_orphans()
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, STACKS)
    # A file that only a cycle of garbage refers to may be finalised after its buffer, which would lose its text.
    atexit.register(openfiles.flush_all)
    script.become_main()
    Runner().serve()

"""The runner's loop: take a ticket, run that task, report."""

import faulthandler
import os
import sys
import time
from collections.abc import Sequence

from clusterctl import system
from clusterctl.protocol import runners
from clusterctl.protocol.codec import Message, unpack
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.messages import Assign, Done, Forget, Free, Input, Returned, Run
from clusterctl.protocol.runners import Become, Ready, Spent, Withdraw
from clusterctl.protocol.work import CALL, COMMAND, DESCRIBE, JSON, TRIAL, Error, Invocation, Spec, Value
from clusterctl.worker import imports
from clusterctl.worker.calls import Calls
from clusterctl.worker.channel import Channel
from clusterctl.worker.commands import Commands
from clusterctl.worker.context import current
from clusterctl.worker.failures import Failure, error_for
from clusterctl.worker.readings import Readings


class Runner:
    _become: Become
    _calls: Calls
    _commands: Commands
    _readings: Readings

    def __init__(self) -> None:
        self._specs: dict[int, Spec] = {}
        self._runs: dict[int, tuple[Spec, Assign, Run]] = {}
        self._jobs: set[int] = set()
        self._folder = "/"
        self._broken: Error | None = None
        self._reports: list[Message] = []  # Those that go ahead of the running task's `Done`.
        self._staged: Sequence[str] = ()
        self._channel = Channel(
            {
                Become: self._on_become,
                Spec: lambda spec: self._specs.__setitem__(spec.id, spec),
                Assign: self._on_assign,
                Withdraw: lambda withdraw: [self._runs.pop(run, None) for run in withdraw.runs],
                Forget: self._on_forget,
                Free: lambda free: [self._calls.residents.pop(key, None) for key in free.keys],
            }
        )

    def serve(self) -> None:
        channel, pid, job = self._channel, os.getpid(), None
        done = Done(0, 0, 0.0)
        channel.tell(Ready())
        while True:
            ticket = channel.ticket()
            while ticket not in self._runs:
                channel.receive()
            spec, assign, run = self._runs.pop(ticket)
            if spec.kind != TRIAL and job != (job := job_of(spec.id) if run.task else spec.id) and self._unfit_for(job):
                break
            if run.inputs and run.after:
                if done.run != run.after or done.error or done.values[0].key:
                    channel.tell(Returned(run.id, run.task))
                    continue
                run = run._replace(inputs=(Input(run.inputs[0].handle, done.values[0]), *run.inputs[1:]))
            done = self._attempt(spec, assign, run)
            if os.getpid() != pid:  # The task forked, and its child has returned as well.
                os._exit(0)
            if spec.kind == COMMAND and self._commands.littered:
                channel.conclude(*self._reports, done, Spent())
                return
            channel.conclude(*self._reports, done)
        channel.tell(Spent())

    def _unfit_for(self, job: int) -> bool:
        """Checked once for each job, unless the runner is new or its resident values tie it down."""
        new, used = job not in self._jobs, bool(self._jobs)
        self._jobs.add(job)
        if not (new and used) or self._calls.residents:
            return False
        return bool(self._broken) or imports.outdated() or self._readings.changed()

    def _attempt(self, spec: Spec, assign: Assign, run: Run) -> Done:
        began = time.perf_counter()
        current.task, self._reports, self._staged = (assign, run), [], ()
        try:
            if spec.kind == TRIAL:
                return Done(run.id, run.task, 0.0, [Value(JSON, "NoneType", 4, b"null")])
            self._enter_folder()
            if assign.seat:
                from clusterctl.worker.parcels import Ring

                current.ring = Ring(self._channel, spec.id, assign.seat)
            try:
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

    def _enter_folder(self) -> None:
        """Each time, since the last task may have left it, or it may have been made anew."""
        if self._broken:
            raise Failure(self._broken)
        try:
            os.chdir(self._folder)
        except OSError as error:
            raise Failure(_unavailable(f"cannot enter the job's folder {self._folder}: {error.strerror}")) from None

    def _invoke(self, spec: Spec, assign: Assign, run: Run) -> object:
        """A task from the command line."""
        sys.set_int_max_str_digits(0)
        if spec.kind != COMMAND:
            self._readings.watch()
        if spec.kind == DESCRIBE:
            from clusterctl.worker.arguments import describe

            return describe(self._calls.target(spec))
        invocation, outputs = unpack(run.payload, Invocation), None
        if invocation.outputs:
            from clusterctl.worker.outputs import Outputs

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

    def _on_become(self, become: Become) -> None:
        self._become, self._folder, current.node = become, become.root + become.environment.folder, become.node
        os.environ.update(variable.partition("=")[::2] for variable in become.variables)
        os.environ["PWD"] = self._folder
        self._calls = Calls(self._channel, become)
        self._commands = Commands(become.host)
        self._readings = Readings(self._folder, become.files)
        try:
            imports.freeze(become)
        except OSError as error:
            self._broken = _unavailable(f"the job's code is no longer on the node: {error}")

    def _on_assign(self, assign: Assign) -> None:
        spec, runs = self._specs[assign.spec], self._runs
        for run in assign.runs:
            runs[run.id] = spec, assign, run

    def _on_forget(self, forget: Forget) -> None:
        if self._specs.pop(forget.spec).kind != TRIAL:
            self._calls.functions.pop(forget.spec, None)


def _unavailable(message: str) -> Error:
    return Error("unavailable", "ClusterUnavailable", message, "runner")


def main() -> None:
    system.die_with_parent()
    system.adopt_orphans()
    faulthandler.enable()
    faulthandler.register(runners.STACK_SIGNAL, runners.STACKS)
    Runner().serve()
    while True:  # Until the node ends it, with all that it has started.
        time.sleep(60)

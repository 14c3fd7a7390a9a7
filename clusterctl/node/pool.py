"""A node's runners: started ahead of need, reused while they fit, and ended with all that they started."""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterable, Sequence

from clusterctl.base import processes
from clusterctl.base.limits import EXIT_SECONDS, KILL_GRACE_SECONDS
from clusterctl.launch.folders import NodeConfig, NodeFolder
from clusterctl.node.runner_process import RunnerKey, RunnerProcess
from clusterctl.node.workspaces import JobDirectory
from clusterctl.protocol.node import EndJob
from clusterctl.protocol.runner import Configure, Exit
from clusterctl.transport.coroutines import Coroutine, until
from clusterctl.transport.loop import EventLoop

IDLE_SECONDS = 300.0
IDLE_PER_WORKER = 2
# A runner that a job is still using is worth more, since jobs that take turns would import everything each time.
IN_USE_PER_WORKER = 16
LONGEST_BACK_OFF_SECONDS = 10.0
_THREAD_POOLS = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "BLIS", "NUMBA", "RAYON")


class Pool:
    def __init__(
        self,
        reactor: EventLoop,
        config: NodeConfig,
        folder: NodeFolder,
        host: str,
        on_lost: Callable[[RunnerProcess], object],
    ) -> None:
        self.runners: dict[int, RunnerProcess] = {}
        self.listening = True
        self._reactor = reactor
        self._config = config
        self._mark = folder.mark
        self._scratch = str(folder.scratch / "frozen")
        self._host = host
        self._on_lost = on_lost
        self._serials = itertools.count(1)
        self._stillborn = 0  # Runners in a row that died before they were ready.
        self._next_spawn = 0.0
        self._variables = dict(os.environ)
        if config.packages:
            self._variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*config.packages, os.getenv("PYTHONPATH")]))

    def acquire(
        self, worker: object, character: RunnerKey | None, site: JobDirectory, job: int, fresh: bool = False
    ) -> RunnerProcess:
        """For a worker, or with None for an errand, whose runner then goes to whichever worker wants it."""
        idle = [runner for runner in self._idle() if runner.worker in (worker, None) or not (worker or runner.keys)]
        idle.sort(key=lambda runner: (runner.worker is not worker, not runner.keys, not runner.job))
        fitting = (runner for runner in idle if runner.character == character and runner.job in (0, job))
        runner = None if fresh else next(fitting, None)
        if runner is None:
            # Some variables count only when a process starts.
            early = character.environment.variables if character and not character.commands else ()
            blanks = (runner for runner in (*idle, *self._idle()) if runner.character is None and not early)
            runner = next(blanks, None) or self._spawn(early)
            if character:
                runner.worker = None
                self._cast(runner, character)
        runner.worker, runner.site, runner.job = worker or runner.worker, site, job
        return runner

    def holder(self, key: str, worker: object) -> RunnerProcess | None:
        runners = self.runners.values()
        return next((each for each in runners if each.worker is worker and key in each.keys and not each.ending), None)

    def end(self, runner: RunnerProcess, grace: float = KILL_GRACE_SECONDS) -> None:
        """Its user, if it has one, is told once all of its processes are gone."""
        if not runner.ending:
            runner.ending = True
            find = lambda: processes.trees([runner.process], runner.mark)  # noqa: E731
            self._reactor.aside(lambda: processes.end(find, grace), lambda _: self._on_ended(runner))

    def retire(self, runner: RunnerProcess) -> None:
        """Ask a healthy runner to exit, and then end whatever is left of it."""

        def see_out() -> None:
            known = processes.trees([runner.process])  # Once it has gone, only their marks would tell its children.
            self._reactor.soon(lambda: runner.order(Exit()))
            runner.overran = not runner.process.wait(EXIT_SECONDS)
            processes.end(lambda: processes.trees(known, runner.mark))

        if not runner.ending:
            runner.ending = True
            self._reactor.aside(see_out, lambda _: self._on_ended(runner))

    def end_job(self, job: int) -> Coroutine[int]:
        """Free the job's runners for others, or retire those that it has left anything in. Count those that overran."""
        runners = [runner for runner in self.runners.values() if runner.job == job and not runner.keys]
        idle = self._idle()
        for runner in runners:
            if runner in idle:
                runner.on_verdict = functools.partial(self._on_verdict, runner)
                runner.order(EndJob(job))
        # A thread that holds the GIL can keep a runner from answering at all.
        yield from until(lambda: not any(runner.on_verdict for runner in runners), EXIT_SECONDS)
        for runner in runners:
            if runner.on_verdict:
                runner.overran = True
                self.end(runner)
        yield from until(lambda: not any(runner.ending and runner.pid in self.runners for runner in runners))
        return sum(runner.overran for runner in runners)

    def retire_all(self) -> None:
        """Before the node ends, let each runner that has run user code and is idle exit by itself."""
        runners = [runner for runner in self._idle() if runner.character and not runner.character.commands]
        for runner in runners:
            runner.order(Exit())
            runner.flush()
        deadline = time.monotonic() + KILL_GRACE_SECONDS
        for runner in runners:
            runner.process.wait(deadline - time.monotonic())

    def reap(self) -> None:
        """Orphans of tasks come here too."""
        with contextlib.suppress(ChildProcessError):
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if runner := self.runners.get(exited[0]):
                    runner.status = os.waitstatus_to_exitcode(exited[1])
                    self.end(runner, grace=0)

    def flush(self) -> None:
        for runner in self.runners.values():
            runner.flush()

    def listen(self, wanted: bool) -> None:
        if wanted != self.listening:
            self.listening = wanted
            for runner in self.runners.values():
                runner.listen(wanted)

    def tend(self, workers: Sequence[object], now: float) -> None:
        """Retire what is surplus, and see that each worker has a runner."""
        idle = [runner for runner in self._idle() if runner.character and not runner.keys]
        idle.sort(key=lambda runner: -runner.used)
        for worker in (*workers, None):
            for rank, runner in enumerate(runner for runner in idle if runner.worker is worker):
                if rank >= (IN_USE_PER_WORKER if runner.job else IDLE_PER_WORKER) or now - runner.used > IDLE_SECONDS:
                    self.retire(runner)
        owners = {runner.worker for runner in self.runners.values()}
        with contextlib.suppress(OSError):
            for worker in workers:
                if worker not in owners and now >= self._next_spawn:
                    self._spawn().worker = worker

    def pids(self, workers: Sequence[object]) -> list[int | None]:
        """Of the runner that each is using, or used last."""
        runners = sorted(self.runners.values(), key=lambda runner: (bool(runner.user), runner.used))
        latest = {runner.worker: runner.pid for runner in runners}
        return [latest.get(worker) for worker in workers]

    def _idle(self) -> list[RunnerProcess]:
        return [runner for runner in self.runners.values() if not (runner.user or runner.ending or runner.on_verdict)]

    def _on_verdict(self, runner: RunnerProcess, reusable: bool) -> None:
        if reusable:
            runner.job = 0
        else:
            self.retire(runner)

    def _spawn(self, variables: Iterable[str] = ()) -> RunnerProcess:
        environment = self._variables | dict(variable.partition("=")[::2] for variable in variables)
        environment[processes.MARK] = f"{self._mark}{os.getpid()}.{next(self._serials)}/"
        runner = RunnerProcess(self._reactor, environment, time.monotonic())
        runner.listen(self.listening)
        self.runners[runner.pid] = runner
        return runner

    def _cast(self, runner: RunnerProcess, character: RunnerKey) -> None:
        variables = [f"{pool}_NUM_THREADS={character.cpus}" for pool in _THREAD_POOLS]
        variables += [f"{name}={character.cpus}" for name in ("VECLIB_MAXIMUM_THREADS", "LOKY_MAX_CPU_COUNT")]
        variables += character.environment.variables
        if character.gpus:
            variables += ["CUDA_DEVICE_ORDER=PCI_BUS_ID", f"CUDA_VISIBLE_DEVICES={','.join(character.gpus)}"]
            for other in self._idle():  # It may still hold their memory.
                if other.character and not other.keys and set(other.character.gpus) & set(character.gpus):
                    if other.job:  # Its job may have left something for its exit.
                        self.retire(other)
                    else:
                        self.end(other, grace=0)
        runner.character = character
        config = self._config
        place = config.name, self._host, character.root, config.cache
        runner.order(Configure(character.environment, *place, variables, self._scratch, character.commands))

    def _on_ended(self, runner: RunnerProcess) -> None:
        self.reap()
        runner.read_reports()
        runner.read_output()
        del self.runners[runner.pid]
        runner.on_verdict = None
        self._stillborn = 0 if runner.ready else self._stillborn + 1
        if self._stillborn:
            self._next_spawn = time.monotonic() + min(0.1 * 2 ** min(self._stillborn, 10), LONGEST_BACK_OFF_SECONDS)
        self._on_lost(runner)
        if runner.user:
            runner.user.on_runner_ended(runner)
        runner.close()

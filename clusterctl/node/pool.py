"""The pool starts a node's runners ahead of need, and decides when they end.

A runner of functions serves one job and exits with it, so nothing that a job does to its process can reach the next.
Proving a process clean instead would mean seeing every setting of every library. The head holds back its answer to
whoever waits for the job until those runners have exited, since they may write files as they do. Only resident values
keep a runner longer. A runner of commands runs no code of the user's itself, so it may serve any job.

Starting Python is slow, so each slot has a *blank* runner started ahead, and the runner that has described a function
to the command line goes on to serve that job. A blank runner is configured once, with a `RunnerKey`: each set of code,
folder, variables, CPUs and GPUs has runners of its own.

The head chooses a task's GPUs, but only an exit frees a process's memory on a card. So `clear_gpus` has idle runners
leave the cards first.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple, Protocol

from clusterctl.base import attempts
from clusterctl.base.limits import KILL_GRACE_SECONDS
from clusterctl.base.processes import PACKAGE
from clusterctl.data.copy_paths import CopyPaths, moved_in
from clusterctl.environments.variables import entries_of, values_in
from clusterctl.node.directories import HOME, JobDirectory
from clusterctl.node.prefix import Prefix
from clusterctl.node.tracer import Tracer
from clusterctl.protocol.codec import Message
from clusterctl.protocol.runner import Configure, Exit, Withdraw
from clusterctl.protocol.software import ROOT_VARIABLE
from clusterctl.protocol.stored import METRICS, STDERR, STDOUT, Card, CopiedFolder, Environment, Error, GpuNeed, Spec
from clusterctl.transport.coroutines import Clock, Coroutine

IDLE_SECONDS = 300.0
# A runner that has described a function waits this long for the job that is to follow.
DESCRIBED_SECONDS = 10.0
# A Python client's job may last for days, and a colleague should not have to wait that long for a card.
IDLE_GPU_SECONDS = 30.0
IDLE_PER_SLOT = 2
# A runner that a job is still using is worth more, since jobs that take turns would import everything each time.
IN_USE_PER_SLOT = 16
LONGEST_BACK_OFF_SECONDS = 10.0
_THREAD_LIMITS = (
    *(f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "BLIS", "NUMBA", "RAYON")),
    *("VECLIB_MAXIMUM_THREADS", "LOKY_MAX_CPU_COUNT"),
)


class Launch(NamedTuple):
    """How a runner's process is started."""

    python: str = sys.executable
    package: str = PACKAGE
    variables: Sequence[str] = ()  # It has these, as NAME=VALUE, and no others.
    is_held: bool = False  # Its opens are held from the start, since its own Python may touch a stand-in.


class JobSurroundings(NamedTuple):
    """What a job's tasks on this node have around them, before the job's own options."""

    launch: Launch = Launch()  # A function's runner is started so. A command has the variables.
    python_path: str = ""  # The submitter's, which a runner takes on only once it has started.
    places: Sequence[tuple[str, str]] = ()  # Each folder of the submitter's, with its copy here.
    prefix: Prefix | None = None


class RunnerKey(NamedTuple):
    """What tasks must have in common to share a runner."""

    environment: Environment
    root: str
    cpus: int
    gpus: Sequence[str]
    commands: bool
    setting: JobSurroundings
    depth: int  # How deeply its tasks are nested, so a waiting parent's runner holds no value that a child needs.
    secrets: Sequence[str] = ()
    gpu_need: GpuNeed = GpuNeed()  # On each of its `gpus`.
    is_traced: bool = False


class RunnerIO(Protocol):
    """All that a node can do to a runner's process. What it reads goes to the runner's `RunnerHandle`."""

    pid: int

    def send(self, orders: Sequence[Message]) -> None: ...
    def put_tickets(self, tickets: Sequence[int]) -> int: ...
    def take_tickets(self) -> Sequence[int]: ...
    def take_token(self) -> int | None: ...
    def put_token(self, token: int) -> None: ...
    def read_reports(self) -> None: ...
    def read_output(self, streams: Sequence[int] = (STDOUT, STDERR, METRICS)) -> None: ...
    def read_stack(self) -> str: ...
    def trace(self, tracer: Tracer) -> None: ...
    def listen(self, wanted: bool) -> None: ...
    def signal(self, number: int) -> None: ...
    def wait(self, seconds: float) -> bool: ...
    def end(self, grace: float, then: Callable[[], object]) -> None: ...
    def retire(self, ask_to_exit: Callable[[], object], then: Callable[[bool], object]) -> None: ...
    def close(self) -> None: ...


class Spawner(Protocol):
    """A spawner starts runners' processes, and gives the id and exit status of each process that has ended."""

    def spawn(self, handle: "RunnerHandle") -> RunnerIO: ...
    def reap(self) -> Iterable[tuple[int, int]]: ...


class GpuView(Protocol):
    """What the node last saw of its GPUs."""

    @property
    def cards(self) -> Sequence[Card] | None: ...
    @property
    def in_bus_order(self) -> bool: ...


class RunnerUser(Protocol):
    """The slot that has attempts in a runner, and so hears of all that the runner does."""

    def claim(self) -> None: ...
    def on_reports(self, reports: list[Message]) -> None: ...
    def on_output(self, stream: int, data: bytes) -> None: ...
    def on_runner_ended(self, runner: "RunnerHandle") -> None: ...


class RunnerHandle:
    """What the node knows of one runner, and the orders and tickets that go to it at the turn's end."""

    def __init__(self, spawner: Spawner, launch: Launch, now: float) -> None:
        self.launch = launch
        self.key: RunnerKey | None = None  # A blank runner has none yet.
        self.directory = HOME
        self.tracer: Tracer | None = None
        self.is_dedicated = False  # It was started for a resident value, and ends with that.
        self.owner: object = None  # The slot that it belongs to.
        self.user: RunnerUser | None = None
        self.job = 0  # It serves only this job. If it has only described a function, this is minus `Spec.described`.
        self.has_gpu_memory = False  # It has been seen to have some, whether or not it was given a GPU.
        self.has_outlived_job = False  # Values have kept it beyond the end of its job.
        self.on_late_output: Callable[[int, bytes], object] | None = None  # Adds to the log of its last task.
        self.early_output: list[tuple[int, bytes]] = []  # It printed this outside any job. Its next task shows it.
        self.specs: set[int] = set()
        self.residents: set[str] = set()  # The keys of the values that live in it.
        self.last_used = now
        self.cpu_seconds = 0.0  # Its finished attempts have used this.
        self.ready = False
        self.ending = False
        self.kill_reason: Error | None = None  # Set if it is being ended because of its task.
        self.overran = False  # It was asked to exit, and had to be killed.
        self.status: int | None = None
        self._orders: list[Message] = []
        self._tickets: list[int] = []
        self.process = spawner.spawn(self)

    @property
    def runs_commands(self) -> bool:
        return self.key is not None and self.key.commands

    def order(self, message: Message) -> None:
        self._orders.append(message)

    def issue(self, tickets: Sequence[int]) -> None:
        """Let the runner start the attempts with these ids."""
        self._tickets += tickets

    def revoke(self, keep: int = 0) -> set[int]:
        """Take back the tickets of all the attempts that have not started, except perhaps one, and return them."""
        revoked, self._tickets = {*self.process.take_tickets(), *self._tickets}, []
        if keep in revoked:
            revoked.remove(keep)
            self._tickets.append(keep)
        if revoked:
            self.order(Withdraw(list(revoked)))
        return revoked

    def flush(self) -> None:
        """Send the orders, and as many tickets as their pipe takes."""
        if self._orders:
            orders, self._orders = self._orders, []
            self.process.send(orders)
        if self._tickets and not self.ending:
            del self._tickets[: self.process.put_tickets(self._tickets)]

    def on_reports(self, reports: list[Message]) -> None:
        self.ready = True
        if self.user:
            self.user.on_reports(reports)

    def on_output(self, stream: int, data: bytes) -> None:
        if self.user:
            self.user.on_output(stream, data)
        else:
            self.on_stray_output(stream, data)

    def on_stray_output(self, stream: int, data: bytes) -> None:
        """Take what it has printed while it was in no task."""
        if not self.ready:
            self.early_output.append((stream, data))
        elif self.on_late_output and stream != METRICS:
            self.on_late_output(stream, data)


class Pool:
    """All of a node's runners. `configure` has the parts of that order that are the same for all."""

    def __init__(
        self,
        spawner: Spawner,
        usual: Callable[[], Launch],
        configure: Configure,
        gpus: GpuView,
        clock: Clock,
        on_lost: Callable[[RunnerHandle], object],
    ) -> None:
        self.runners: dict[int, RunnerHandle] = {}  # By process id.
        self.gpus = gpus
        self._spawner = spawner
        self._usual = usual
        self._likely: Launch | None = None  # The last job started its runners so, and the next may well too.
        self._common = configure
        self._clock = clock
        self._on_lost = on_lost
        self._listening = True
        self._failed_starts = 0  # This many runners in a row have died before they were ready.
        self._next_spawn = 0.0

    # Choosing runners.

    def acquire(
        self, slot: object, key: RunnerKey | None, directory: JobDirectory, job: int, spec: Spec
    ) -> RunnerHandle:
        """Find or start a runner for a slot. One that is acquired for no slot later goes to whichever wants it."""
        idle = self._idle_for(slot)
        fitting = (each for each in idle if each.key == key and each.job in (job, -spec.described))
        runner = None if spec.options.fresh else next((each for each in fitting if not each.is_dedicated), None)
        if runner is None:
            variables = _variables_for(key) if key else {}
            launch = self._usual()
            if key and not key.commands:  # Some variables count only when a process starts.
                launch = key.setting.launch._replace(variables=entries_of(variables))
            blanks = [each for each in (*idle, *self._idle()) if each.key is None]
            if key and key.commands:  # It gives each command the job's variables itself.
                fitting = (each for each in blanks if each.launch.python == launch.python)
            else:
                fitting = (each for each in blanks if each.launch == launch)
            runner = next(fitting, None) or self._spawn(launch)
            if key:
                runner.owner = None
                self._configure(runner, key, variables)
                if key.is_traced or launch.is_held:
                    runner.tracer = Tracer(directory.workspace, key.setting.prefix)
                    runner.process.trace(runner.tracer)
        runner.owner, runner.directory, runner.job = slot or runner.owner, directory, job
        return runner

    def clear_gpus(self, slot: object, key: RunnerKey, job: int, fresh: bool) -> bool:
        """Retire the idle runners whose share of its GPUs a new runner needs, and say whether they are all gone."""
        if not (fresh or key.commands) and any(each.key == key and each.job == job for each in self._idle_for(slot)):
            return True
        is_clear, idle = True, sorted(self._idle(), key=lambda runner: runner.last_used)
        for card in (card for card in self.gpus.cards or () if card.id in key.gpus):
            shares = {
                runner: runner.key.gpu_need.share_of(card)
                for runner in self.runners.values()
                if runner.key and card.id in runner.key.gpus and (runner.user or not runner.key.commands)
            }
            for runner in idle:
                staying = sum(share for each, share in shares.items() if not each.ending)
                if runner in shares and not runner.residents and not key.gpu_need.fits_on(card, staying):
                    self.retire(runner)
            if any(runner.ending for runner in shares) and not key.gpu_need.fits_on(card, sum(shares.values())):
                is_clear = False
        return is_clear

    def holder(self, value_key: str, slot: object) -> RunnerHandle | None:
        """Return the runner of this slot in which a resident value lives, if any."""
        for runner in self.runners.values():
            if runner.owner is slot and value_key in runner.residents and not runner.ending:
                return runner
        return None

    def tend(self, slots: Sequence[object], now: float) -> None:
        """Retire the runners that are surplus, and see that each slot has one."""
        idle = [runner for runner in self._idle() if runner.key and not runner.residents]
        idle.sort(key=lambda runner: -runner.last_used)
        for slot in (*slots, None):
            for place, runner in enumerate(runner for runner in idle if runner.owner is slot):
                surplus = place >= (IN_USE_PER_SLOT if runner.job > 0 else IDLE_PER_SLOT)
                is_finished = runner.has_outlived_job or (runner.has_gpu_memory and not runner.job)
                if surplus or is_finished or now - runner.last_used > _idle_limit(runner):
                    self.retire(runner)
        launch = self._likely or self._usual()
        for runner in self._idle():
            if runner.key is None and runner.launch != launch:
                self.retire(runner)
        owners = {runner.owner for runner in self.runners.values() if not runner.runs_commands}
        with contextlib.suppress(OSError):
            for slot in slots:
                if slot not in owners and now >= self._next_spawn:
                    self._spawn(launch).owner = slot

    def on_freed(self, runner: RunnerHandle) -> None:
        """Retire a runner that has lived on only for values that are now gone."""
        if (runner.has_outlived_job or runner.is_dedicated) and not runner.residents and runner in self._idle():
            self.retire(runner)

    def forget_secrets(self, in_use: Container[Sequence[str]]) -> None:
        """Retire the idle runners whose secrets no task needs any more."""
        for runner in self._idle():
            if runner.key and runner.key.secrets and runner.key.secrets not in in_use and not runner.residents:
                self.retire(runner)

    def pids(self, slots: Sequence[object]) -> list[int | None]:
        """Return the process id of the runner that each slot is using, or used last."""
        runners = sorted(self.runners.values(), key=lambda runner: (bool(runner.user), runner.last_used))
        latest = {runner.owner: runner.process.pid for runner in runners}
        return [latest.get(slot) for slot in slots]

    def _idle(self) -> list[RunnerHandle]:
        return [runner for runner in self.runners.values() if not (runner.user or runner.ending)]

    def _idle_for(self, slot: object) -> list[RunnerHandle]:
        """Return the idle runners that a slot may take, the best first."""
        idle = [runner for runner in self._idle() if runner.owner in (slot, None) or not (slot or runner.residents)]
        return sorted(idle, key=lambda runner: (runner.owner is not slot, not runner.residents, not runner.job))

    def _spawn(self, launch: Launch) -> RunnerHandle:
        runner = RunnerHandle(self._spawner, launch, self._clock())
        runner.process.listen(self._listening)
        self.runners[runner.process.pid] = runner
        return runner

    def _configure(self, runner: RunnerHandle, key: RunnerKey, variables: dict[str, str]) -> None:
        limits = dict.fromkeys(_THREAD_LIMITS, str(key.cpus))
        if "OMP_NUM_THREADS" in variables:  # These libraries follow it only while their own variables are not set.
            del limits["MKL_NUM_THREADS"], limits["OPENBLAS_NUM_THREADS"], limits["BLIS_NUM_THREADS"]
        variables = limits | variables | {attempts.RUNNER: str(runner.process.pid)}
        if key.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(key.gpus)
        if key.gpus and self.gpus.in_bus_order:
            variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        runner.key = key
        runner.order(
            self._common._replace(
                environment=key.environment,
                root=key.root,
                variables=entries_of(variables),
                commands=key.commands,
                traced=key.is_traced and not runner.launch.is_held,
                python_path=values_in(key.environment.variables).get("PYTHONPATH", key.setting.python_path),
                places=[CopiedFolder(*each) for each in key.setting.places],
            )
        )

    # Each turn.

    def flush(self) -> None:
        for runner in self.runners.values():
            runner.flush()

    def listen(self, wanted: bool) -> None:
        """Start or stop reading the runners' output. While it is not read, a task that prints is held up."""
        if wanted != self._listening:
            self._listening = wanted
            for runner in self.runners.values():
                runner.process.listen(wanted)

    # Ending runners.

    def end(self, runner: RunnerHandle, grace: float = KILL_GRACE_SECONDS) -> None:
        """Kill a runner and all that it started. Its user, if it has one, is told once they are gone."""
        if not runner.ending:
            runner.ending = True
            runner.process.end(grace, lambda: self._on_ended(runner))

    def retire(self, runner: RunnerHandle) -> None:
        """Ask a healthy runner to exit, and then end whatever is left of it."""

        def on_retired(overran: bool) -> None:
            runner.overran |= overran
            self._on_ended(runner)

        if not runner.ending:
            runner.ending = True
            runner.process.retire(lambda: runner.order(Exit()), on_retired)

    def end_job(self, job: int) -> Coroutine[int]:
        """Retire the job's runners, but for those in which values live. Count those that overran."""
        for runner in self.runners.values():
            runner.has_outlived_job |= runner.job == job and bool(runner.residents)
        runners = [runner for runner in self.runners.values() if runner.job == job and not runner.residents]
        for runner in filter(self._idle().__contains__, runners):
            self.retire(runner)
            if runner.key and not (runner.key.secrets or runner.key.gpus or runner.launch.is_held):
                self._likely = runner.launch
        while any(runner.ending and runner.process.pid in self.runners for runner in runners):
            yield
        return sum(runner.overran for runner in runners)

    def retire_all(self) -> None:
        """Before the node ends, wait while each idle runner that has run user code exits by itself."""
        runners = [runner for runner in self._idle() if runner.key and not runner.key.commands]
        for runner in runners:
            runner.order(Exit())
            runner.flush()
        deadline = self._clock() + KILL_GRACE_SECONDS
        for runner in runners:
            runner.process.wait(deadline - self._clock())

    def reap(self) -> None:
        """Note which runners have exited, and end what they leave behind."""
        for pid, status in self._spawner.reap():
            if runner := self.runners.get(pid):
                runner.status = status
                self.end(runner, grace=0)

    def _on_ended(self, runner: RunnerHandle) -> None:
        self.reap()
        runner.process.read_reports()
        runner.process.read_output()
        del self.runners[runner.process.pid]
        self._failed_starts = 0 if runner.ready else self._failed_starts + 1
        if self._failed_starts:
            self._likely = None
            back_off = 0.1 * 2 ** min(self._failed_starts, 10)
            self._next_spawn = self._clock() + min(back_off, LONGEST_BACK_OFF_SECONDS)
        self._on_lost(runner)
        if runner.user:
            runner.user.on_runner_ended(runner)
        runner.process.close()
        if runner.tracer:
            runner.tracer.close()


def _idle_limit(runner: RunnerHandle) -> float:
    """Give the seconds for which a runner may stay idle."""
    if runner.job < 0:
        return DESCRIBED_SECONDS
    has_gpus = runner.has_gpu_memory or (runner.key and runner.key.gpus)
    return IDLE_GPU_SECONDS if has_gpus else IDLE_SECONDS


def _variables_for(key: RunnerKey) -> dict[str, str]:
    """Lay the variables that a job names over those of its setting. A PATH that it names keeps its Python."""
    setting, named = key.setting, values_in([*key.environment.variables, *key.secrets])
    named = {name: moved_in(value, setting.places) for name, value in named.items() if name != "PYTHONPATH"}
    if "PATH" in named and setting.prefix:
        named["PATH"] = f"{setting.prefix.path}/bin{os.pathsep}{named['PATH']}"
    variables = values_in(setting.launch.variables) | named
    if key.root:
        paths = CopyPaths(key.root, key.environment)
        own = {name: value for name, value in variables.items() if name.startswith("CLUSTERCTL_")}
        variables = {name: paths.in_text(value) for name, value in variables.items()} | own | {ROOT_VARIABLE: key.root}
    return variables

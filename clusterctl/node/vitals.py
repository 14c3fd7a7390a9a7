"""Measuring the machine and the tasks on it."""

import contextlib
import os
import re
import shlex

import psutil

from clusterctl import system
from clusterctl.limits import MIB
from clusterctl.node import gpus
from clusterctl.node.runner import Runner
from clusterctl.node.workers import Worker
from clusterctl.processes import PACKAGE
from clusterctl.protocol.reactor import Reactor
from clusterctl.protocol.work import Error

GPU_SECONDS = 2.0
_OUR_FRAME = re.compile(rf'  File "{re.escape(PACKAGE)}.*\n')


class Vitals:
    def __init__(self, reactor: Reactor) -> None:
        self.gpus = gpus.query()
        self._reactor = reactor
        self._gpus_due = 0.0
        self._weighing: set[Worker] = set()
        psutil.cpu_percent()

    def load(self) -> tuple[float, float, list[float]]:
        """The shares that are in use: of the CPUs, of the memory, and of each GPU."""
        shares = [max(gpu.load, gpu.memory) for gpu in self.gpus]
        return psutil.cpu_percent() / 100, psutil.virtual_memory().percent / 100, shares

    def filled_gpus(self, runners: list[Runner]) -> list[str]:
        ours = {gpu for runner in runners if runner.character for gpu in runner.character.gpus}
        return [gpu.id for gpu in self.gpus if gpu.memory > gpus.FILLED_SHARE and gpu.id not in ours]

    def watch_gpus(self, now: float) -> None:
        def note(found: list[gpus.Gpu] | Exception) -> None:
            self._gpus_due = now + GPU_SECONDS
            if isinstance(found, list) and len(found) == len(self.gpus):
                self.gpus = found

        if self.gpus and now >= self._gpus_due:
            self._gpus_due = float("inf")
            self._reactor.aside(gpus.query, note)

    def enforce_memory(self, worker: Worker) -> None:
        attempt, runner = worker.running(), worker.runner
        if not attempt or not runner or not (limit := attempt.spec.options.memory) or worker in self._weighing:
            return

        if (leftover := attempt.leftover) is None:
            return

        def judge(used: int | Exception) -> None:
            self._weighing.discard(worker)
            if isinstance(used, int) and used > limit and attempt is worker.running():
                message = f"it used {used / MIB:,.0f} MiB of memory, and its limit is {limit / MIB:,.0f} MiB"
                worker.kill(attempt, Error("memory", "MemoryError", message, "node"))

        self._weighing.add(worker)
        self._reactor.aside(lambda: _memory(_task_processes(runner), limit + leftover) - leftover, judge)


def capacity(under_slurm: bool) -> tuple[int, int]:
    """The CPUs and the bytes of memory that the node may use. An allocation may be less than any cgroup says."""
    words = (os.environ.get(f"SLURM_{name}", "") for name in ("CPUS_ON_NODE", "MEM_PER_NODE", "MEM_PER_CPU"))
    cpus, per_node, per_cpu = (int(word) if under_slurm and word.isdigit() else 0 for word in words)
    memory = system.usable_memory()
    return cpus or system.usable_cpus(), min(memory, (per_node or per_cpu * cpus) * MIB or memory)


def stack_of(runner: Runner) -> str:
    """After its signal: the task's Python frames, and the processes that it has started."""
    lines = []
    for process in _task_processes(runner):
        with contextlib.suppress(psutil.Error):
            if process.pid != runner.pid:
                lines.append(f"process {process.pid} ({process.status()}): {shlex.join(process.cmdline())}\n")
    frames = _OUR_FRAME.sub("", runner.read_stack())
    if frames.endswith(":\n"):
        frames += "  no Python code of the task's own: its function is built in, or its values are being moved\n"
    return "".join(lines if runner.character and runner.character.commands else [frames, *lines])


def _task_processes(runner: Runner) -> list[psutil.Process]:
    """A command is not charged for its runner."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(runner.pid)
        return root.children(recursive=True) + ([] if runner.character and runner.character.commands else [root])
    return []


def _memory(tree: list[psutil.Process], limit: int) -> int:
    """Pages that forked processes share are counted once. That is slow to find out, so only a suspect is asked."""
    resident = shared_out = 0
    for process in tree:
        with contextlib.suppress(psutil.Error):
            resident += process.memory_info().rss
    for process in tree if resident > limit else ():
        with contextlib.suppress(psutil.Error):
            full = process.memory_full_info()
            shared_out += getattr(full, "pss", full.uss)
    return shared_out or resident

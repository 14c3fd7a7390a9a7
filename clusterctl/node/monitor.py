"""The GPUs that nvidia-smi shows, and how full they are.

Measuring the machine and the tasks on it.
"""

import contextlib
import os
import re
import shlex
import subprocess
from typing import NamedTuple

import psutil

from clusterctl.base import system
from clusterctl.base.limits import MIB
from clusterctl.base.processes import PACKAGE
from clusterctl.node.runner_process import RunnerProcess
from clusterctl.node.slot import Slot
from clusterctl.protocol.model import Error
from clusterctl.transport.loop import EventLoop

QUERY_SECONDS = 20.0
# A display server takes a little of a GPU's memory, and somebody's model takes more than this share.
FILLED_SHARE = 0.25


class Gpu(NamedTuple):
    id: str  # As CUDA_VISIBLE_DEVICES takes it.
    memory: float  # Like `load`, a share of the whole.
    load: float


def query() -> list[Gpu]:
    """Only those that this process's own CUDA_VISIBLE_DEVICES allows."""
    fields = "--query-gpu=index,uuid,memory.used,memory.total,utilization.gpu"
    try:
        command = ["nvidia-smi", fields, "--format=csv,noheader,nounits"]
        lines = subprocess.run(command, capture_output=True, text=True, timeout=QUERY_SECONDS).stdout.splitlines()
    except (OSError, subprocess.TimeoutExpired):
        return []
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in (allowed or "").split(",") if name.strip()]
    gpus = []
    for cells in ([cell.strip() for cell in line.split(",")] for line in lines):
        if len(cells) == 5 and cells[0].isdigit():
            index, uuid, used, total, load = cells
            if allowed is None or any(name == index or uuid.startswith(name) for name in names):
                gpus.append(Gpu(index, _number(used) / (_number(total) or 1), _number(load) / 100))
    return gpus


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:  # "[N/A]"
        return 0.0


GPU_SECONDS = 2.0
_OUR_FRAME = re.compile(rf'  File "{re.escape(PACKAGE)}.*\n')


class Monitor:
    def __init__(self, reactor: EventLoop) -> None:
        self.gpus = query()
        self._reactor = reactor
        self._gpus_due = 0.0
        self._weighing: set[Slot] = set()
        psutil.cpu_percent()

    def load(self) -> tuple[float, float, list[float]]:
        """The shares that are in use: of the CPUs, of the memory, and of each GPU."""
        shares = [max(gpu.load, gpu.memory) for gpu in self.gpus]
        return psutil.cpu_percent() / 100, psutil.virtual_memory().percent / 100, shares

    def filled_gpus(self, runners: list[RunnerProcess]) -> list[str]:
        ours = {gpu for runner in runners if runner.character for gpu in runner.character.gpus}
        return [gpu.id for gpu in self.gpus if gpu.memory > FILLED_SHARE and gpu.id not in ours]

    def watch_gpus(self, now: float) -> None:
        def note(found: list[Gpu] | Exception) -> None:
            self._gpus_due = now + GPU_SECONDS
            if isinstance(found, list) and len(found) == len(self.gpus):
                self.gpus = found

        if self.gpus and now >= self._gpus_due:
            self._gpus_due = float("inf")
            self._reactor.aside(query, note)

    def enforce_memory(self, worker: Slot) -> None:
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


def stack_of(runner: RunnerProcess) -> str:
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


def _task_processes(runner: RunnerProcess) -> list[psutil.Process]:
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

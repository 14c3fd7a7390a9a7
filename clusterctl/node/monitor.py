"""The monitor measures the machine, its GPUs and the tasks on it."""

import contextlib
import math
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterable
from typing import NamedTuple

import psutil

from clusterctl.base import processes, system
from clusterctl.base.limits import MIB, TICK_SECONDS
from clusterctl.base.processes import PACKAGE, Process
from clusterctl.node.activity import is_due
from clusterctl.node.masking import Masker
from clusterctl.node.pool import RunnerHandle
from clusterctl.node.slot import Slot
from clusterctl.protocol.model import Error
from clusterctl.protocol.runner import STACK_SIGNAL
from clusterctl.transport.loop import EventLoop

QUERY_SECONDS = 20.0
# A display server takes a little of a GPU's memory, and somebody's model takes more than this share.
FILLED_SHARE = 0.25
STACK_SECONDS = 0.2  # A runner has this long to write its stack.
GPU_SECONDS = 2.0
# Measuring tasks takes at most this share of the time. It is slow where they share much memory.
MEASURING_SHARE = 0.02
_OUR_FRAME = re.compile(rf'  File "{re.escape(PACKAGE)}.*\n')


class Gpu(NamedTuple):
    """This is one GPU, as nvidia-smi shows it."""

    id: str  # CUDA_VISIBLE_DEVICES takes this.
    memory: float  # Like `load`, this is a share of the whole.
    load: float


def query_gpus() -> list[Gpu]:
    """Return the GPUs that this process's own CUDA_VISIBLE_DEVICES allows."""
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
    except ValueError:  # The cell says "[N/A]".
        return 0.0


class Monitor:
    """The monitor does its slow measuring in threads, so that the heartbeat goes on."""

    def __init__(self, loop: EventLoop) -> None:
        self.gpus: list[Gpu] = []
        self._loop = loop
        self._gpus_due = self._usage_due = 0.0
        self._measuring: set[Slot] = set()
        psutil.cpu_percent()

    def find_gpus(self) -> None:
        """Find out which GPUs the node has. This blocks."""
        self.gpus = query_gpus()

    def load(self) -> tuple[float, float, list[float]]:
        """Return the shares that are in use: of the CPUs, of the memory, and of each GPU."""
        shares = [max(gpu.load, gpu.memory) for gpu in self.gpus]
        return psutil.cpu_percent() / 100, psutil.virtual_memory().percent / 100, shares

    def filled_gpus(self, runners: Iterable[RunnerHandle]) -> list[str]:
        """Return the GPUs whose memory other programs have taken."""
        ours = {gpu for runner in runners if runner.key for gpu in runner.key.gpus}
        return [gpu.id for gpu in self.gpus if gpu.memory > FILLED_SHARE and gpu.id not in ours]

    def watch_gpus(self, now: float) -> None:
        """Measure the GPUs again, if that is due."""

        def on_found(found: list[Gpu] | Exception) -> None:
            self._gpus_due = now + GPU_SECONDS
            if isinstance(found, list) and len(found) == len(self.gpus):
                self.gpus = found

        if self.gpus and now >= self._gpus_due:
            self._gpus_due = float("inf")
            self._loop.in_thread(query_gpus, on_found)

    def measure(self, slots: Iterable[Slot], now: float) -> None:
        """Note what the processes of the running attempts use, if it is time to for any of them."""
        running = [(slot, attempt, slot.runner) for slot in slots if (attempt := slot.running()) and slot.runner]
        running = [each for each in running if each[2].ready and each[0].age(now) > TICK_SECONDS]
        if now < self._usage_due or not any(is_due(attempt.activity, slot.age(now)) for slot, attempt, _ in running):
            return
        peaks = [attempt.observed().peak_bytes for _, attempt, _ in running]

        def look() -> list[tuple[float, int]]:
            trees = processes.below(runner.process.pid for _, _, runner in running)
            return [_usage(each[2], tree, peak) for each, tree, peak in zip(running, trees, peaks, strict=True)]

        def on_measured(usages: list[tuple[float, int]] | Exception) -> None:
            self._usage_due = now + (time.monotonic() - now) / MEASURING_SHARE
            for (slot, attempt, runner), (cpu, size) in zip(
                running, usages if isinstance(usages, list) else (), strict=False
            ):
                if attempt is slot.running():
                    attempt.observed().on_measured(cpu - runner.cpu_seconds, size, slot.age(now))

        self._usage_due = math.inf
        self._loop.in_thread(look, on_measured)

    def enforce_memory(self, slot: Slot) -> None:
        """Measure a slot's running attempt if it has a memory limit, and kill it if it is over that."""
        attempt, runner = slot.running(), slot.runner
        if not attempt or not runner or slot in self._measuring:
            return
        limit, leftover = attempt.spec.options.memory, attempt.leftover
        if not limit or leftover is None:
            return

        def on_measured(used: int | Exception) -> None:
            self._measuring.discard(slot)
            if isinstance(used, int) and used > limit and attempt is slot.running():
                message = f"it used {used / MIB:,.0f} MiB of memory, and its limit is {limit / MIB:,.0f} MiB"
                attempt.observed().peak_bytes = max(used, attempt.observed().peak_bytes)
                slot.kill(attempt, Error("memory", "MemoryError", message, "node"))

        self._measuring.add(slot)
        self._loop.in_thread(
            lambda: _memory([each.pid for each in _task_processes(runner)], limit + leftover) - leftover, on_measured
        )


def capacity(under_slurm: bool) -> tuple[int, int]:
    """Return the CPUs and the bytes of memory that the node may use. An allocation may be less than any cgroup says."""
    words = (os.environ.get(f"SLURM_{name}", "") for name in ("CPUS_ON_NODE", "MEM_PER_NODE", "MEM_PER_CPU"))
    cpus, per_node, per_cpu = (int(word) if under_slurm and word.isdigit() else 0 for word in words)
    memory = system.usable_memory()
    return cpus or system.usable_cpus(), min(memory, (per_node or per_cpu * cpus) * MIB or memory)


def stack_of(runner: RunnerHandle | None) -> str:
    """Return the running task's Python frames, and the processes that it has started. This blocks."""
    waiting = "it is waiting for its inputs or its runner\n"
    if runner is None:
        return waiting
    runner.process.signal(STACK_SIGNAL)
    time.sleep(STACK_SECONDS)
    lines = []
    for process in _task_processes(runner):
        with contextlib.suppress(psutil.Error):
            if process.pid != runner.process.pid:
                lines.append(f"process {process.pid} ({process.status()}): {shlex.join(process.cmdline())}\n")
    frames = _OUR_FRAME.sub("", runner.process.read_stack())
    if frames.endswith(":\n"):
        frames += "  no Python code of the task's own: its function is built in, or its values are being moved\n"
    text = "".join(lines if runner.key and runner.key.commands else [frames, *lines])
    return Masker(runner.key.secrets if runner.key else ()).text(text) or waiting


def _task_processes(runner: RunnerHandle) -> list[psutil.Process]:
    """Return the processes that count as the task's. A command is not charged for its runner."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(runner.process.pid)
        return root.children(recursive=True) + ([] if runner.key and runner.key.commands else [root])
    return []


def _usage(runner: RunnerHandle, descendants: list[Process], peak: int) -> tuple[float, int]:
    """Return all the CPU time below a runner, and the bytes in use there if those are more than `peak`."""
    pids, (own, reaped) = [process.pid for process in descendants], system.cpu_seconds(runner.process.pid)
    cpu = reaped + sum(sum(system.cpu_seconds(pid)) for pid in pids)
    if runner.key and runner.key.commands:
        return cpu, _memory(pids, peak)
    return cpu + own, _memory([runner.process.pid, *pids], peak)


def _memory(pids: list[int], limit: int) -> int:
    """Return the bytes in use. Shared pages are slow to count once, so that is done only above the limit."""
    resident, proportional = sum(map(system.resident_bytes, pids)), 0
    for pid in pids if resident > limit else ():
        with contextlib.suppress(psutil.Error):
            full = psutil.Process(pid).memory_full_info()
            proportional += getattr(full, "pss", full.uss)
    return proportional or resident

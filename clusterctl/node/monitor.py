"""The monitor measures the machine, its GPUs and the tasks on it, and enforces memory limits.

A runner measures each call itself when that ends (`runner/usage.py`), which is all that a short one needs. It cannot
say how a long one is doing, what several processes use together, or what a killed one had used. So the node samples the
attempts that outlast a tick, less often as they age, and within a small share of one CPU.
"""

import contextlib
import math
import os
import re
import shlex
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import psutil

from clusterctl.base import processes, system
from clusterctl.base.limits import MIB, TICK_SECONDS
from clusterctl.base.processes import PACKAGE, Process
from clusterctl.node import gpus, memory
from clusterctl.node.activity import is_due
from clusterctl.node.masking import Masker
from clusterctl.node.pool import RunnerHandle
from clusterctl.node.slot import Slot
from clusterctl.protocol.node import Usage
from clusterctl.protocol.runner import STACK_SIGNAL
from clusterctl.protocol.stored import Card, Error
from clusterctl.transport.loop import EventLoop

STACK_SECONDS = 0.2  # A runner has this long to write its stack.
# GPUs are measured this often while tasks have some, this often otherwise, and looked for this often if none is found.
BUSY_GPU_SECONDS, GPU_SECONDS, NO_GPU_SECONDS = 0.5, 2.0, 60.0
# A node starts without knowing its GPUs if nvidia-smi takes longer than this.
FIRST_LOOK_SECONDS = 2.0
# Measuring tasks takes at most this share of a CPU. It is slow where they share much memory. Time on the clock would
# not do: on a busy host a cheap measurement takes a second, and the next would come a minute later.
MEASURING_SHARE = 0.02
_OUR_FRAME = re.compile(rf'  File "{re.escape(PACKAGE)}.*\n')


class Monitor:
    """Measures in threads, so that the heartbeat goes on."""

    def __init__(self, loop: EventLoop, log: Callable[[str], object], is_slurm_node: bool = False) -> None:
        """The batch script of a Slurm node has already hidden the GPUs that are other people's."""
        self._is_slurm_node = is_slurm_node
        self._log = log
        self._loop = loop
        self._ledger: gpus.GpuLedger | None = None  # There is none before nvidia-smi has first answered.
        self._gpus_due = self._usage_due = self._usage_cost = 0.0
        self._measuring: set[Slot] = set()
        psutil.cpu_percent()

    @property
    def cards(self) -> Sequence[Card] | None:
        return self._ledger.cards if self._ledger else None

    @property
    def in_bus_order(self) -> bool:
        return self._ledger is None or self._ledger.inventory.in_bus_order

    def find_gpus(self, seconds: float = FIRST_LOOK_SECONDS) -> None:
        """Look for the node's GPUs, and wait that long for the answer."""

        def find() -> None:
            try:
                self._ledger = gpus.GpuLedger(gpus.find(in_allocation(), self._is_slurm_node))
                self._gpus_due = time.monotonic() + (0 if self.cards else NO_GPU_SECONDS)
            except subprocess.TimeoutExpired:
                self._gpus_due = 0.0
            except OSError as error:
                if isinstance(error, FileNotFoundError):
                    line = "it has no GPUs, since nvidia-smi is not on its PATH, which --setup can set"
                else:
                    line = f"it has no GPUs, and will look again each minute: {error}"
                    self._gpus_due = time.monotonic() + NO_GPU_SECONDS
                if not self._ledger:
                    self._ledger = gpus.GpuLedger(gpus.Inventory())
                    self._loop.soon(lambda: self._log(line))  # The log is the loop's alone.
            finally:
                answered.set()

        answered, self._gpus_due = threading.Event(), math.inf
        self._loop.in_thread(find)
        answered.wait(seconds)

    def load(self) -> tuple[float, float, list[float]]:
        """Return the shares that are in use: of the CPUs, of the memory, and of each GPU."""
        shares = [max(card.load, card.used / (card.size or 1)) for card in self.cards or ()]
        return psutil.cpu_percent() / 100, psutil.virtual_memory().percent / 100, shares

    def watch_gpus(self, runners: Mapping[int, RunnerHandle], slots: Iterable[Slot], now: float) -> None:
        """Measure the GPUs again if that is due, and note what each running attempt has of them."""
        if now < self._gpus_due:
            return
        if not (ledger := self._ledger) or not ledger.cards:
            self.find_gpus(seconds=0)
            return
        running = {slot.runner.process.pid: (slot, slot.running()) for slot in slots if slot.runner}

        def given() -> dict[int, Sequence[str]]:
            return {pid: runner.key.gpus for pid, runner in dict(runners).items() if runner.key}

        def look() -> Counter[int]:
            cards, sample = given(), gpus.sample()
            cards |= given()  # Runners may have come and gone meanwhile.
            trees = (
                {pid, *(each.pid for each in tree)} for pid, tree in zip(cards, processes.below(cards), strict=True)
            )
            return ledger.enter(sample, {pid: (cards[pid], tree) for pid, tree in zip(cards, trees, strict=True)})

        def on_measured(held: Counter[int] | Exception) -> None:
            took = time.monotonic() - now
            self._gpus_due = now + max(4 * took, BUSY_GPU_SECONDS if any(given().values()) else GPU_SECONDS)
            if isinstance(held, Exception):
                return
            for pid, size in held.items():
                if size and pid in runners:
                    runners[pid].has_gpu_memory = True
                slot, attempt = running.get(pid, (None, None))
                if slot and attempt and attempt is slot.running():
                    attempt.observed().raise_to(Usage(peak_gpu_bytes=size))

        self._gpus_due = math.inf
        self._loop.in_thread(look, on_measured)

    def measure(self, slots: Iterable[Slot], now: float) -> None:
        """Note what the processes of the running attempts use, if it is time to for any of them."""
        running = [
            (slot, attempt, slot.runner)
            for slot in slots
            if (attempt := slot.running()) and slot.runner and slot.runner.ready and slot.age(now) > TICK_SECONDS
        ]
        if now < self._usage_due or not any(is_due(attempt.activity, slot.age(now)) for slot, attempt, _ in running):
            return
        peaks = [attempt.observed().usage.peak_bytes for _, attempt, _ in running]

        def look() -> list[tuple[float, int]]:
            began = time.thread_time()
            try:
                runners = [runner for _, _, runner in running]
                return list(map(_usage, runners, processes.below(runner.process.pid for runner in runners), peaks))
            finally:
                self._usage_cost = time.thread_time() - began

        def on_measured(usages: list[tuple[float, int]] | Exception) -> None:
            self._usage_due = now + self._usage_cost / MEASURING_SHARE
            if isinstance(usages, Exception):
                return
            for (slot, attempt, runner), (cpu, size) in zip(running, usages, strict=True):
                if attempt is slot.running():
                    attempt.observed().on_measured(cpu - runner.cpu_seconds, size, slot.age(now))

        self._usage_due = math.inf
        self._loop.in_thread(look, on_measured)

    def enforce_memory(self, slot: Slot) -> None:
        """Measure a slot's running attempt if it has a memory limit, and kill it if it is over that."""
        attempt, runner = slot.running(), slot.runner
        if not attempt or not runner or slot in self._measuring:
            return
        limit, leftover = attempt.assign.memory, attempt.leftover
        if not limit or leftover is None:
            return

        def on_measured(used: int | Exception) -> None:
            self._measuring.discard(slot)
            if isinstance(used, int) and used > limit and attempt is slot.running():
                message = f"it used {used / MIB:,.0f} MiB of memory, and its limit is {limit / MIB:,.0f} MiB"
                attempt.observed().raise_to(Usage(peak_bytes=used))
                slot.kill(attempt, Error("memory", "MemoryError", message, "node"))

        def look() -> int:
            return memory.in_use([each.pid for each in _task_processes(runner)], limit + leftover) - leftover

        self._measuring.add(slot)
        self._loop.in_thread(look, on_measured)


def in_allocation() -> bool:
    """Say whether this process runs in a Slurm job, and not only in a shell from which one was asked for."""
    return "SLURM_JOB_ID" in os.environ and "SLURM_CPUS_ON_NODE" in os.environ


def capacity(is_slurm_node: bool) -> tuple[int, int]:
    """Return the CPUs and the bytes of memory that the node may use. An allocation may be less than any cgroup says."""

    def given(name: str) -> int:
        word = os.environ.get(f"SLURM_{name}", "")
        return int(word) if word.isdigit() and in_allocation() else 0

    cpus, usable = given("CPUS_ON_NODE"), system.usable_cpus()
    cards = given("GPUS_ON_NODE") or len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    # A batch job of the user's own may have inherited one of these beside the one that Slurm has set.
    limits = given("MEM_PER_NODE"), given("MEM_PER_CPU") * cpus, given("MEM_PER_GPU") * cards
    size = min([system.usable_memory(), *(limit * MIB for limit in limits if limit)])
    cpus = cpus or usable
    return cpus if is_slurm_node else min(cpus, usable), size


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
    text = "".join(lines if runner.runs_commands else [frames, *lines])
    return Masker(runner.key.secrets if runner.key else ()).text(text) or waiting


def _task_processes(runner: RunnerHandle) -> list[psutil.Process]:
    """Return the processes that count as the task's. A command is not charged for its runner."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(runner.process.pid)
        return root.children(recursive=True) + ([] if runner.runs_commands else [root])
    return []


def _usage(runner: RunnerHandle, descendants: list[Process], peak: int) -> tuple[float, int]:
    """Return all the CPU time below a runner, and the bytes in use there if those are more than `peak`."""
    pids, (own, reaped) = [process.pid for process in descendants], system.cpu_seconds(runner.process.pid)
    cpu = reaped + sum(sum(system.cpu_seconds(pid)) for pid in pids)
    if runner.runs_commands:
        return cpu, memory.in_use(pids, peak)
    return cpu + own, memory.in_use([runner.process.pid, *pids], peak)

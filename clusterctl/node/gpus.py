"""Finds a node's GPUs with nvidia-smi, and tells its tasks' part of their memory from other people's."""

import os
import re
import subprocess
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from clusterctl.base import system
from clusterctl.base.limits import GIB, MIB
from clusterctl.protocol.stored import Card

# Without persistence mode, the first call wakes each card in turn.
_QUERY_SECONDS = 120.0
_GPU_LINE = re.compile(r"GPU (\d+): (.*) \(UUID: ")
_MIG_LINE = re.compile(r"\s+MIG \S*?(\d+)gb\S*\s+Device\s+\d+: \(UUID: (MIG-[^)]+)\)")
# An instance has less memory than its profile's name says: 95% or more in these sizes, which are the A100's and
# H100's, and as little as 88% in others (10.62 GiB in 1g.12gb, and 16 in 1g.18gb).
_MIG_SHARES, _LEAST_MIG_SHARE = dict.fromkeys((5, 10, 20, 40, 80), 0.95), 0.88
# WSL has nvidia-smi here, which is not on the PATH of a login over ssh.
_WSL_PROGRAMS = "/usr/lib/wsl/lib"
# A GPU that has no memory of its own, such as the GB10, gives one of these for its size.
_NO_SIZE = ("[N/A]", "[Not Supported]")


class Inventory(NamedTuple):
    """The cards that a node may use."""

    cards: Sequence[Card] = ()
    uuids: Mapping[str, str] = {}  # Each card that can be measured has the UUID of its GPU.
    in_bus_order: bool = True  # The indexes are nvidia-smi's, and not those of CUDA's default order.


class GpuReading(NamedTuple):
    """What nvidia-smi said at one moment."""

    gpus: Mapping[str, Card]  # By UUID.
    processes: Sequence[tuple[str, int, int]]  # Each has a GPU's UUID, a process id, and its bytes there.


def find(in_allocation: bool, is_slurm_node: bool = False) -> Inventory:
    """Find the cards that this process's own CUDA_VISIBLE_DEVICES allows. It blocks and raises as `sample` does."""
    # Slurm unsets it for a job with no GPUs. Our own batch script knows better, and then sets it empty.
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES", "" if in_allocation and not is_slurm_node else None)
    if allowed == "":
        return Inventory()
    gpus, (models, instances) = _gpus(_processes), _listing()
    if allowed is None:
        cards = [card for gpu in gpus.values() for card in instances.get(gpu.id, [gpu])]
        return Inventory(cards, {gpu.id: uuid for uuid, gpu in gpus.items() if gpu in cards})
    names = list(dict.fromkeys(name.strip() for name in allowed.split(",")))
    is_mixed = len(models) > 1 or len({gpu.size for gpu in gpus.values()}) > 1
    if is_mixed and not in_allocation and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and names[0].isdigit():
        # Only CUDA knows which cards these are, so tasks get the same numbers in the same order.
        smallest = min(gpu.size for gpu in gpus.values())
        cards = [Card(name, smallest) for name in names if name.isdigit() and int(name) < len(gpus)]
        return Inventory(cards, in_bus_order=False)
    cards, uuids = [], {}
    for name in names:
        uuid = next((uuid for uuid, gpu in gpus.items() if name == gpu.id or (name and uuid.startswith(name))), None)
        if name.startswith("MIG-"):
            known = (card for group in instances.values() for card in group if card.id.startswith(name))
            cards.append(next(known, Card(name)))
        elif uuid is None:
            break  # CUDA too stops at the first name that is no device.
        elif gpus[uuid].id in instances:
            cards += instances[gpus[uuid].id]
        else:
            cards.append(gpus[uuid])
            uuids[gpus[uuid].id] = uuid
    return Inventory(cards, uuids)


def sample() -> GpuReading:
    """Measure all GPUs. This blocks, and raises `OSError` or a `SubprocessError` if nvidia-smi is of no use."""
    processes = _processes()
    return GpuReading(_gpus(lambda: processes), processes)


class GpuLedger:
    """Says how much of each card's memory is each runner's, and how much is other people's.

    In a container, nvidia-smi names processes by ids that mean nothing there, or not at all. Whatever of that kind has
    been added to a card since it was given to a task is then taken to be the task's.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.cards = [card._replace(others=card.used) for card in inventory.cards]
        self._unclaimed = {card.id: card.used for card in inventory.cards}  # Each had this before it was given out.

    def enter(self, sample: GpuReading, runners: Mapping[int, tuple[Collection[str], Collection[int]]]) -> Counter[int]:
        """Take in a sample, given the cards and the processes of each runner, and give each runner's bytes."""
        held: Counter[int] = Counter()
        cards = []
        for card in self.cards:
            if (now := sample.gpus.get(uuid := self.inventory.uuids.get(card.id, ""))) is None:
                cards.append(card)
                continue
            users = [runner for runner, (ids, _) in runners.items() if card.id in ids]
            foreign, unclaimed = 0, now.used
            for pid, size in ((pid, size) for its_uuid, pid, size in sample.processes if its_uuid == uuid):
                if owner := next((runner for runner, (_, pids) in runners.items() if pid in pids), None):
                    held[owner] += size
                if owner in users:
                    unclaimed -= size
                elif system.start_time(pid) is not None:
                    foreign, unclaimed = foreign + size, unclaimed - size
            before = self._unclaimed[card.id] = max(0, min(unclaimed, self._unclaimed[card.id]) if users else unclaimed)
            if len(users) == 1 and not held[users[0]]:
                held[users[0]] = max(0, unclaimed - before)
            cards.append(now._replace(others=foreign + before))
        self.cards = cards
        return held


def _processes() -> list[tuple[str, int, int]]:
    rows = _table("--query-compute-apps=gpu_uuid,pid,used_memory", 3)
    return [(uuid, int(pid), _number(used) * MIB) for uuid, pid, used in rows if pid.isdigit()]


def _gpus(processes: Callable[[], list[tuple[str, int, int]]]) -> dict[str, Card]:
    """Give the GPUs by UUID. One that shares the machine's memory has that size, and its processes' use."""
    gpus = {}
    for index, uuid, used, total, load in _table("--query-gpu=index,uuid,memory.used,memory.total,utilization.gpu", 5):
        if total in _NO_SIZE:
            sizes = system.usable_memory(), sum(size for its_uuid, _, size in processes() if its_uuid == uuid)
        else:
            sizes = _number(total) * MIB, _number(used) * MIB
        if index.isdigit():
            gpus[uuid] = Card(index, *sizes, load=_number(load) / 100)
    return gpus


def _listing() -> tuple[set[str], dict[str, list[Card]]]:
    """Give the names of the models, and the MIG instances of each GPU that has any."""
    models, instances, index = set(), dict[str, list[Card]](), ""
    for line in _nvidia_smi("-L").splitlines():
        if gpu := _GPU_LINE.match(line):
            index = gpu[1]
            models.add(gpu[2])
        elif mig := _MIG_LINE.match(line):
            size = int(mig[1]) * GIB * _MIG_SHARES.get(int(mig[1]), _LEAST_MIG_SHARE)
            instances.setdefault(index, []).append(Card(mig[2], int(size)))
    return models, instances


def _table(query: str, columns: int) -> list[list[str]]:
    rows = (
        [cell.strip() for cell in line.split(",")]
        for line in _nvidia_smi(query, "--format=csv,noheader,nounits").splitlines()
    )
    return [row for row in rows if len(row) == columns]


def _nvidia_smi(*arguments: str) -> str:
    """Give its output. It exits with an error if one card has fallen off the bus, but still lists the others."""
    command = ["nvidia-smi", *arguments]
    variables = os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), _WSL_PROGRAMS])}
    done = subprocess.run(command, env=variables, capture_output=True, errors="replace", timeout=_QUERY_SECONDS)
    if done.returncode and "GPU-" not in done.stdout and not arguments[0].startswith("--query-compute"):
        raise OSError(" ".join(f"nvidia-smi failed: {done.stdout} {done.stderr}".split()))
    return done.stdout


def _number(cell: str) -> int:
    return int(cell) if cell.isdigit() else 0  # The cell may say "[N/A]".

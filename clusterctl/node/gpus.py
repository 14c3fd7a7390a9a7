"""The GPUs that nvidia-smi shows, and how full they are."""

import os
import subprocess
from typing import NamedTuple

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

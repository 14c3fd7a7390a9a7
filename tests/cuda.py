"""A stand-in for NVIDIA's driver. As a program it is nvidia-smi, and as a module it lets a process take GPU memory.

Its state is in the folder that CUDA_STAND_IN names. As in PyTorch, a process reuses its memory and keeps it.
"""

import json
import os
import sys
import time
from pathlib import Path


def install(folder, sizes, mig=()):
    """Make a machine with cards of that many MiB, of which the first may have MIG instances. Give its variables."""
    (folder / "held").mkdir(parents=True)
    (folder / "machine").write_text(json.dumps([sizes, mig]))
    (folder / "nvidia-smi").write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "$@"\n')
    (folder / "nvidia-smi").chmod(0o755)
    return {"CUDA_STAND_IN": str(folder), "PATH": f"{folder}:{os.environ['PATH']}"}


def take(mib, device=0):
    """Take memory on one of the visible cards, and give that card's index."""
    card = int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[device])
    (_folder() / "held" / f"{os.getpid()}-{card}-{mib}").touch()
    if _used(card) > _machine()[0][card]:
        raise MemoryError(f"card {card} is out of memory: {holders()}")
    return card


def holders(folder=None):
    """List each living process that has memory, with its card and its MiB."""
    rows = (tuple(map(int, path.name.split("-"))) for path in ((folder or _folder()) / "held").iterdir())
    most = {(pid, card): mib for pid, card, mib in sorted(rows) if os.path.exists(f"/proc/{pid}/exe")}
    return [(*holder, mib) for holder, mib in most.items()]


def _folder():
    return Path(os.environ["CUDA_STAND_IN"])


def _machine():
    return json.loads((_folder() / "machine").read_text())


def _used(card):
    return sum(mib for _, its, mib in holders() if its == card)


def _nvidia_smi(query):
    while (_folder() / "asleep").exists():
        time.sleep(0.01)
    sizes, mig = _machine()
    for card, size in enumerate(sizes):
        if query == "-L":
            print(f"GPU {card}: Model {size} (UUID: GPU-{card}f)")
            for device, profile in enumerate(() if card else mig):
                print(f"  MIG {profile}     Device  {device}: (UUID: MIG-{device}e)")
        elif query.startswith("--query-gpu"):
            print(f"{card}, GPU-{card}f, {_used(card)}, {size}, [N/A]")
    for pid, card, mib in holders() if query.startswith("--query-compute-apps") else ():
        print(f"GPU-{card}f, {pid}, {mib}")


if __name__ == "__main__":
    _nvidia_smi(sys.argv[1])

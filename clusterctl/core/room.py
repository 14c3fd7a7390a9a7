"""Whether a node has room for a task: ever (`shortfall`), or now (`fits`)."""

from collections.abc import Container, Iterable

from clusterctl.base.limits import GIB
from clusterctl.base.units import format_size
from clusterctl.core.model import Node, Task
from clusterctl.core.requirements import Requirements
from clusterctl.core.rows import (
    HEALTHY,
)


def shortfall(needs: Requirements, node: Node, times: int = 1) -> str:
    """Say why the node could not take that many such tasks even if it were idle, or nothing if it could."""
    if needs.places and not node.is_among(needs.places):
        return f"must run on {' or '.join(needs.places)}, which leaves out {node.name}"
    machine = node.machine
    if machine is None:
        return ""
    if needs.cpus * times > len(node.workers):
        return f"needs {needs.cpus * times} CPUs, and {node.name} has {len(node.workers)}"
    if (gpus := needs.gpus) and not node.gpus.could_fit(gpus, times):
        sizes = [card.size for card in node.gpus.cards]
        if gpus.size and sizes:
            repeats = f"{times} times " if times > 1 else ""
            there = ", ".join(map(format_size, sizes))
            return f"needs {repeats}{format_size(gpus.size)} on {gpus.cards} GPU(s), and {node.name} has {there}"
        return f"needs {gpus.cards * gpus.share * times:g} GPU(s), and {node.name} has {len(sizes)}"
    if (memory := needs.memory * times) > machine.memory:
        return f"needs {memory / GIB:.1f} GiB of memory, and {node.name} has {machine.memory / GIB:.1f} GiB"
    if needs.python and needs.python != machine.python:
        return f"comes from Python {needs.python}, and {node.name} has Python {machine.python}"
    if needs.among is not None and not any(worker.index in needs.among for worker in node.workers):
        return f"takes a per-worker value that no worker of {node.name} has"
    return ""


def fits(needs: Requirements, node: Node, times: int = 1, ending: Iterable[Task] = ()) -> bool:
    """Say whether a node has the GPUs and memory free for that many such tasks, once the `ending` tasks are gone."""
    ids = [task.id for task in ending]
    if needs.gpus and not node.gpus.fit(needs.gpus, times, reserved_on(needs, node, ids), needs.devices):
        return False
    return needs.memory * times <= node.free_memory((*needs.ancestors, *ids))


def reserved_on(needs: Requirements, node: Node, ending: Container[int] = ()) -> dict[str, float]:
    """Give the share of each of a node's cards that such a task cannot have."""
    return node.gpus.reserved(needs.ancestors, needs.borrows, ending)


def may_be_pinned_to(needs: Requirements, node: Node) -> bool:
    """A node that takes no more work must still take the children of the tasks that it is waiting for."""
    return node.takes_pinned or (node.liveness == HEALTHY and has_ancestor_on(needs, node))


def has_ancestor_on(needs: Requirements, node: Node) -> bool:
    """Say whether an ancestor is there, or a rank of an ancestor's gang, which waits just as long."""
    ranks = (rank for task in node.tasks() for rank in task.gang_or_self)
    return bool(needs.ancestors) and any(rank.id in needs.ancestors for rank in ranks)

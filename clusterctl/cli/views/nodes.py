"""The fields of a node (`fields.py`), and a node or the head as `why` and `inspect` find it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from clusterctl.base.units import format_size
from clusterctl.cli.views.fields import Field, Fields, line_each, pairs_text, percentage, plain_text
from clusterctl.cli.views.terminal import clipped
from clusterctl.client.api import Client
from clusterctl.protocol.client import DaemonRecord, NodeStatus
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.stored import HEAD

WORST_FIRST = ("dead", "suspect", "quarantined", "starting", "draining", "paused", "idle", "healthy")


def occupancy(nodes: Sequence[NodeStatus]) -> tuple[int, int]:
    """Count the busy workers and all workers, of the nodes that are there."""
    workers = [worker for node in nodes if node.state not in ("dead", "starting", "idle") for worker in node.workers]
    return sum(worker.task is not None for worker in workers), len(workers)


def remark(node: NodeStatus) -> str:
    """Say what is or was wrong with a node, if anything."""
    remarks = []
    if node.reason:
        remarks.append(node.reason.partition("\n")[0])
    elif node.restarts:
        remarks.append("restarted once" if node.restarts == 1 else f"restarted {node.restarts} times")
    if node.manual:
        remarks.append("only `up` can restart it")
    return "; ".join(remarks)


def running_text(node: NodeStatus) -> str:
    """List the ids of the tasks that are running on a node."""
    return " ".join(task_text(task) for task in dict.fromkeys(worker.task for worker in node.workers) if task)


def _note(node: NodeStatus) -> str:
    running = running_text(node)
    return remark(node) or (clipped(f"running {running}", 40) if running else "")


def _busy(node: NodeStatus) -> str | None:
    busy, workers = occupancy([node])
    return f"{busy}/{workers}" if workers else None


def _workers(node: NodeStatus) -> list[dict[str, Any]]:
    return [
        {"index": each.number, "pid": each.pid, "task": each.task and task_text(each.task)} for each in node.workers
    ]


def _cards(node: NodeStatus) -> list[dict[str, Any]]:
    return [
        {
            "id": card.id,
            "bytes": card.size or None,
            "used_bytes": card.used,
            "others_bytes": card.others,
            "reserved": round(reserved, 4),
            "load": card.load,
        }
        for card, reserved in zip(node.cards or (), node.reserved, strict=True)
    ]


def _card_line(card: dict[str, Any]) -> str:
    used, size, others = (format_size(card[name] or 0) for name in ("used_bytes", "bytes", "others_bytes"))
    return f"GPU {card['id']}: {card['reserved']:.0%} reserved; {used} of {size} in use, {others} of it by others"


NODE_FIELDS = Fields[NodeStatus](
    Field("name", "NODE", lambda node: node.name),
    Field("kind", "", lambda node: node.kind),
    Field("labels", "LABELS", lambda node: node.labels, ",".join, plain_text),
    Field("state", "STATE", lambda node: node.state),
    Field("reason", "", lambda node: node.reason or None),
    Field("pid", "", lambda node: node.pid),
    Field("python", "", lambda node: node.python or None),
    Field("restarts", "", lambda node: node.restarts),
    Field("only_up_restarts", "", lambda node: node.manual),
    Field("link", "", lambda node: node.link or None),
    Field("cpu", "CPU", lambda node: node.health and round(node.health.cpu, 3), percentage, is_amount=True),
    Field("memory", "MEMORY", lambda node: node.health and round(node.health.memory, 3), percentage, is_amount=True),
    Field("gpus", "", lambda node: node.health and [round(share, 3) for share in node.health.gpus]),
    Field("cards", "", _cards, line_each(_card_line)),
    Field("workers", "", _workers, line_each(pairs_text)),
    # Only tables have the rest.
    Field("busy", "BUSY", _busy, is_amount=True),
    Field("note", "NOTE", _note),
)
NODE_KEYS = (
    "name kind labels state reason pid python restarts only_up_restarts link cpu memory gpus cards workers".split()
)


class Daemon(NamedTuple):
    """What the record has on a node or the head, with how it is now."""

    record: DaemonRecord
    state: str  # A node's own, or else down, unknown or removed.
    reason: str
    pid: int | None = None
    status: NodeStatus | None = None


def describe_daemon(client: Client, name: str) -> Daemon:
    record, status = client.daemon(name), client.status()
    if status is None and client.address.has_head():
        return Daemon(record, "unknown", "the head does not answer")
    if status is None:
        return Daemon(record, "unknown" if record.member else "down", str(client.address.absence()))
    if name == HEAD:
        return Daemon(record, "degraded" if status.trouble else "healthy", status.trouble, status.pid)
    for node in status.nodes:
        if node.name == name:
            return Daemon(record, node.state, node.reason, node.pid, node)
    return Daemon(record, "removed", "it is no longer a member")

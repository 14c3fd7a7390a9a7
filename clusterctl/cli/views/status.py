"""This gives a cluster's status as JSON and as plain text, and the words that the dashboard shares with them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.base.units import format_duration
from clusterctl.cli.views import terminal
from clusterctl.cli.views.terminal import counted
from clusterctl.cli.views.wording import counts_json, job_json, job_standing, whole_seconds, worker_json
from clusterctl.protocol.client import JobStatus, NodeStatus, Status
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.stored import DONE, FAILED, HEAD, RUNNING, STATES, WAITING, Card

WORST_FIRST = ("dead", "suspect", "quarantined", "starting", "draining", "paused", "idle", "healthy")
_RECENT_JOBS = 5


class Hop(NamedTuple):
    """This is the link from a member of the ring to the next."""

    source: str
    target: str
    link: str  # It is direct, relayed or broken
    ms: float


def state(status: Status) -> str:
    return "healthy" if status.healthy else "degraded"


def occupancy(nodes: Sequence[NodeStatus]) -> tuple[int, int]:
    """Count the busy workers and all workers, of the nodes that are there."""
    workers = [worker for node in nodes if node.state not in ("dead", "starting", "idle") for worker in node.workers]
    return sum(worker.task is not None for worker in workers), len(workers)


def hops(status: Status) -> list[Hop]:
    nodes = {node.name: node for node in status.nodes}
    ring = [nodes[name] for name in status.order if name in nodes]
    targets = [*(node.name for node in ring), HEAD]
    onward = [
        Hop(node.name, target, node.link or "direct", node.health.hop_ms if node.health else 0.0)
        for node, target in zip(ring, targets[1:], strict=True)
    ]
    return [Hop(HEAD, targets[0], "direct", status.first_hop_ms), *onward] if ring else []


def census(nodes: Sequence[NodeStatus]) -> str:
    """Count nodes, like `3 nodes (1 dead)`."""
    states = Counter(node.state for node in nodes)
    unwell = ", ".join(f"{states[state]} {state}" for state in WORST_FIRST[:-1] if states[state])
    return counted(len(nodes), "node") + (f" ({unwell})" if unwell else "")


def remark(node: NodeStatus) -> str:
    restarts = f"restarted {'once' if node.restarts == 1 else f'{node.restarts} times'}" if node.restarts else ""
    words = node.reason.partition("\n")[0] or restarts
    return "; ".join(filter(None, [words, "only `up` can restart it" * node.manual]))


def is_unfinished(job: JobStatus) -> bool:
    return job.state in (WAITING, RUNNING)


def ended(job: JobStatus) -> int:
    """Count the tasks that have run to their end."""
    return job.counts[STATES.index(DONE)] + job.counts[STATES.index(FAILED)]


def share_done(job: JobStatus) -> float:
    return (ended(job) + job.progress) / job.size if job.size else 0.0


def timing(job: JobStatus, now: float) -> str:
    if not is_unfinished(job):
        return f"took {format_duration(job.finished - job.created)}"
    if job.seconds_left is not None:
        return f"{whole_seconds(job.seconds_left)} left"
    return f"for {whole_seconds(now - job.created)}"


def status_data(cluster: str, status: Status) -> dict[str, object]:
    return {
        "cluster": cluster,
        "state": state(status),
        "head": {"pid": status.pid, "trouble": status.trouble or None},
        "ring": {"round": status.round, "latency_ms": round(status.latency_ms, 3), "order": status.order},
        "tasks": counts_json(status.counts),
        "tasks_per_second": round(status.tasks_per_second, 2),
        "limits": limits_json(status),
        "nodes": [_node_data(node) for node in status.nodes],
        "jobs": [job_json(job) for job in status.jobs],
    }


def limits_json(status: Status) -> dict[str, dict[str, int]]:
    limits = zip(status.settings.limits, status.in_use, strict=True)
    return {name: {"size": size, "in_use": used} for (name, size), used in limits}


def _node_data(node: NodeStatus) -> dict[str, object]:
    row = node.health
    return {
        "name": node.name,
        "kind": node.kind,
        "labels": list(node.labels),
        "state": node.state,
        "reason": node.reason or None,
        "pid": node.pid,
        "python": node.python or None,
        "restarts": node.restarts,
        "only_up_restarts": node.manual,
        "link": node.link or None,
        "cpu": row and round(row.cpu, 3),
        "memory": row and round(row.memory, 3),
        "gpus": row and [round(share, 3) for share in row.gpus],
        "cards": cards_json(node),
        "workers": [worker_json(worker) for worker in node.workers],
    }


def cards_json(node: NodeStatus) -> list[dict[str, object]]:
    return [_card_data(card, share) for card, share in zip(node.cards or (), node.reserved, strict=True)]


def _card_data(card: Card, reserved: float) -> dict[str, object]:
    sizes = {"bytes": card.size or None, "used_bytes": card.used, "others_bytes": card.others}
    return {"id": card.id, **sizes, "reserved": round(reserved, 4), "load": card.load}


def headline(cluster: str, status: Status) -> str:
    busy, workers = occupancy(status.nodes)
    capacity = counted(workers, "worker") + (f" ({busy} busy)" if busy else "")
    return f"cluster {cluster} is {state(status)}: {census(status.nodes)}, {capacity}"


def tally(status: Status) -> str:
    """Count tasks, like `3 waiting, 2 running, 40 done`."""
    counts = [f"{count:,} {state}" for state, count in zip(STATES, status.counts, strict=True) if count]
    return ", ".join(counts) or "none"


def report(cluster: str, status: Status) -> list[str]:
    trouble = f"; {terminal.one_line(status.trouble)}" if status.trouble else ""
    detours = [f"; {hop.source} to {hop.target} is {hop.link}" for hop in hops(status) if hop.link != "direct"]
    lines = [
        headline(cluster, status),
        f"head   pid {status.pid}{trouble}",
        f"ring   round {status.round:,} took {status.latency_ms:.1f} ms{''.join(detours)}",
        f"tasks  {tally(status)}",
    ]
    if limits := limits_json(status):
        lines.append("limits " + ", ".join(f"{name} {each['in_use']}/{each['size']}" for name, each in limits.items()))
    if status.nodes:
        with_labels = any(node.labels for node in status.nodes)
        header = ["NODE", "STATE", "BUSY", "CPU", "MEMORY", *(["LABELS"] if with_labels else []), "NOTE"]
        rows = (_node_row(node, with_labels) for node in status.nodes)
        lines += ["", *terminal.table(header, rows, right=["BUSY", "CPU", "MEMORY"])]
    recent = sorted(job.id for job in status.jobs)[-_RECENT_JOBS:]
    if jobs := sorted(job for job in status.jobs if is_unfinished(job) or job.id in recent):
        header = ["JOB", "STATE", "TASKS", "TIME", "WHAT"]
        lines += ["", *terminal.table(header, (_job_row(job, status.now) for job in jobs), right=["JOB", "TASKS"])]
    return lines


def _node_row(node: NodeStatus, with_labels: bool) -> list[object]:
    busy, workers = occupancy([node])
    shares = [f"{node.health.cpu:.0%}", f"{node.health.memory:.0%}"] if node.health else ["", ""]
    running = [task_text(task) for task in dict.fromkeys(worker.task for worker in node.workers) if task]
    work = terminal.clipped(f"running {' '.join(running)}", 40) if running else ""
    labels = [",".join(node.labels)] if with_labels else []
    return [node.name, node.state, f"{busy}/{workers}" if workers else "", *shares, *labels, remark(node) or work]


def _job_row(job: JobStatus, now: float) -> list[object]:
    tasks = f"{ended(job):,}/{job.size:,}" + (f" ({share_done(job):.0%})" if job.progress else "")
    return [job.id, job_standing(job), tasks, timing(job, now), terminal.clipped(job.name or job.what, 44)]

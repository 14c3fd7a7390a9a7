"""A cluster's status as JSON and as plain text, and the words that the dashboard shares with them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.cli.views import terminal
from clusterctl.cli.views.fields import Field, tabulated
from clusterctl.cli.views.jobs import JOB_FIELDS, job_json, timing
from clusterctl.cli.views.nodes import NODE_FIELDS, NODE_KEYS, WORST_FIRST, occupancy
from clusterctl.cli.views.terminal import counted
from clusterctl.cli.views.wording import counts_json, counts_text
from clusterctl.protocol.client import JobStatus, NodeStatus, Status
from clusterctl.protocol.stored import HEAD, STATES

_RECENT_JOBS = 5


class Hop(NamedTuple):
    """The link from a member of the ring to the next."""

    source: str
    target: str
    link: str  # direct, relayed or broken
    ms: float


def cluster_state(status: Status) -> str:
    return "healthy" if status.healthy else "degraded"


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


def status_data(cluster: str, status: Status) -> dict[str, object]:
    return {
        "cluster": cluster,
        "state": cluster_state(status),
        "head": {"pid": status.pid, "trouble": status.trouble or None},
        "ring": {"round": status.round, "latency_ms": round(status.latency_ms, 3), "order": status.order},
        "tasks": counts_json(status.counts),
        "tasks_per_second": round(status.tasks_per_second, 2),
        "limits": limits_json(status),
        "nodes": [NODE_FIELDS.json(node, *NODE_KEYS) for node in status.nodes],
        "jobs": [job_json(job) for job in status.jobs],
    }


def limits_json(status: Status) -> dict[str, dict[str, int]]:
    limits = zip(status.settings.limits, status.in_use, strict=True)
    return {name: {"size": size, "in_use": used} for (name, size), used in limits}


def headline(cluster: str, status: Status) -> str:
    busy, workers = occupancy(status.nodes)
    capacity = counted(workers, "worker") + (f" ({busy} busy)" if busy else "")
    return f"cluster {cluster} is {cluster_state(status)}: {census(status.nodes)}, {capacity}"


def tally(status: Status) -> str:
    """Count tasks, like `3 waiting, 2 running, 40 done`."""
    return counts_text(status.counts, STATES) if any(status.counts) else "none"


def status_lines(cluster: str, status: Status) -> list[str]:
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
        columns = NODE_FIELDS.pick("name", "state", "busy", "cpu", "memory", "labels", "note")
        lines += ["", *terminal.table(*tabulated(columns, status.nodes, optional=["labels"]))]
    if status.jobs:
        lines += ["", *_job_table(status)]
    return lines


def _job_table(status: Status) -> list[str]:
    recent = sorted(job.id for job in status.jobs)[-_RECENT_JOBS:]
    jobs = sorted(job for job in status.jobs if not job.over or job.id in recent)
    columns: list[Field[JobStatus]] = [
        JOB_FIELDS["id"]._replace(title="JOB"),
        *JOB_FIELDS.pick("standing", "ended"),
        Field("timing", "TIME", lambda job: timing(job, status.now)),
        JOB_FIELDS["label"],
    ]
    return terminal.table(*tabulated(columns, jobs))

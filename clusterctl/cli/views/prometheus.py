"""A cluster's status in Prometheus's text format."""

from collections.abc import Iterable, Iterator, Mapping

from clusterctl.base.text import encodable
from clusterctl.cli.views.jobs import share_done
from clusterctl.cli.views.nodes import WORST_FIRST, occupancy
from clusterctl.protocol.client import Status
from clusterctl.protocol.stored import STATES

_Samples = Iterable[tuple[Mapping[str, object], float]]
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def exposition(cluster: str, status: Status | None) -> Iterator[str]:
    """Give the lines. All are gauges, since removing a job or a node lowers even the counts."""
    for name, meaning, samples in _gauges(status):
        yield f"# HELP clusterctl_{name} {meaning}"
        yield f"# TYPE clusterctl_{name} gauge"
        for labels, value in samples:
            pairs = (f'{key}="{_quoted(text)}"' for key, text in {"cluster": cluster, **labels}.items())
            yield f"clusterctl_{name}{{{','.join(pairs)}}} {int(value) if isinstance(value, bool) else round(value, 6)}"


def _quoted(text: object) -> str:
    return encodable(str(text)).encode(errors="backslashreplace").decode().translate(_ESCAPES)


def _gauges(status: Status | None) -> Iterator[tuple[str, str, _Samples]]:
    yield "up", "Whether the head answers.", [({}, status is not None)]
    if status is None:
        return
    yield "healthy", "Whether the cluster is healthy.", [({}, status.healthy)]
    yield "ring_latency_seconds", "How long the heartbeat's last round took.", [({}, status.latency_ms / 1000)]
    yield "tasks", "The tasks of all jobs.", [({"state": s}, n) for s, n in zip(STATES, status.counts, strict=True)]
    yield "tasks_per_second", "How fast tasks have ended lately.", [({}, status.tasks_per_second)]

    nodes = [({"node": node.name}, node) for node in status.nodes]
    rows = [(labels, node.health) for labels, node in nodes if node.health]
    states = [(labels | {"state": state}, node.state == state) for labels, node in nodes for state in WORST_FIRST]
    gpus = [(labels | {"gpu": str(n)}, share) for labels, row in rows for n, share in enumerate(row.gpus)]
    yield "node_state", "Whether a node is in that state.", states
    yield "node_workers", "A node's workers.", [(labels, occupancy([node])[1]) for labels, node in nodes]
    yield "node_workers_busy", "Those that have a task.", [(labels, occupancy([node])[0]) for labels, node in nodes]
    yield "node_restarts", "How often a node was restarted.", [(labels, node.restarts) for labels, node in nodes]
    yield "node_cpu_ratio", "The share of its host's CPUs in use.", [(labels, row.cpu) for labels, row in rows]
    yield "node_memory_ratio", "The share of its host's memory in use.", [(labels, row.memory) for labels, row in rows]
    yield "node_gpu_ratio", "The share of a GPU in use.", gpus
    yield "node_stored_bytes", "The values in its store.", [(labels, row.stored) for labels, row in rows]

    # Prometheus gives the label `job` to the scrape itself.
    jobs = [({"job_id": str(job.id), "name": job.name}, job) for job in status.jobs if not job.over]
    counts = [(labels | {"state": s}, n) for labels, job in jobs for s, n in zip(STATES, job.counts, strict=True)]
    yield "job_tasks", "The tasks of an unfinished job.", counts
    yield "job_progress_ratio", "The share of it that is over.", [(labels, share_done(job)) for labels, job in jobs]

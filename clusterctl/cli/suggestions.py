"""What Tab offers for an option or argument. A cluster that cannot be read offers nothing."""

import contextlib
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from clusterctl.errors import ClusterError
from clusterctl.launch.folders import ClusterFolder

if TYPE_CHECKING:
    from clusterctl.client.api import Client

# More than this fills the screen, and is slow to read from the record.
_MOST_OFFERED = 200
# Tab does not wait longer than this for a head that is hung.
_ANSWER_SECONDS = 0.4


def complete_clusters() -> list[str]:
    from clusterctl.launch.remote_head import RemoteHead

    return sorted({*(folder.name for folder in ClusterFolder.all()), *RemoteHead.names()})


def complete_hosts(incomplete: str) -> list[str]:
    """Offer hosts, also after `user@` and after a comma."""
    from clusterctl.launch.hosts import ssh_config_hosts

    start = incomplete[: max(incomplete.rfind("@"), incomplete.rfind(",")) + 1]
    return [start + host for host in (*ssh_config_hosts(), "local")]


def complete_nodes(context: typer.Context) -> list[str]:
    with contextlib.suppress(ClusterError), _client(context) as client:
        if folder := client.address.folder:
            return [member.name for member in folder.config().members]
        return [node.name for node in status.nodes] if (status := client.status()) else []
    return []


def complete_jobs(context: typer.Context) -> list[tuple[str, str]]:
    with contextlib.suppress(ClusterError), _client(context) as client:
        jobs = list(itertools.islice(client.jobs(), _MOST_OFFERED))[::-1]
        names = {job.name: job.what for job in jobs if job.name}
        return [*((str(job.id), job.what) for job in jobs), *names.items(), *(("last", job.what) for job in jobs[-1:])]
    return []


def complete_handles(context: typer.Context, incomplete: str) -> list[tuple[str, str]]:
    """Offer jobs, and after `JOB.` its tasks or after `JOB.TASK:` its outputs."""
    from clusterctl.protocol.ids import ParsedId, number_of

    job, dot, rest = incomplete.rpartition(".")
    if not dot:
        return complete_jobs(context)
    with contextlib.suppress(ClusterError), _client(context) as client:
        digits = rest.partition(":")[0]
        first = ParsedId.parse(f"{job}.{digits or 1}")
        tasks = itertools.islice(client.tasks(client.find_job(job).id, first.number or 1), _MOST_OFFERED)
        return [
            (f"{job}.{number_of(task.listed_as)}{output}", task.state)
            for task in tasks
            for output in ([f":{n}" for n in range(task.outputs)] if ":" in rest else [""])
        ]
    return []


def complete_ids(context: typer.Context, incomplete: str) -> list[tuple[str, str]]:
    """Offer jobs, tasks, handles and nodes."""
    return [*complete_handles(context, incomplete), *((name, "node") for name in complete_nodes(context))]


def complete_targets(incomplete: str) -> list[tuple[str, str]]:
    """Offer the functions of `file.py:`, which is parsed and never imported."""
    import ast

    file = incomplete.rpartition(":")[0]
    try:
        body = ast.parse(Path(file).expanduser().read_bytes()).body if file.endswith(".py") else []
    except (OSError, SyntaxError, ValueError):
        return []
    return [
        (f"{file}:{node.name}", (ast.get_docstring(node) or "").partition("\n")[0])
        for node in body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not node.name.startswith("_")
    ]


def _client(context: typer.Context) -> "Client":
    from clusterctl.client.address import HeadAddress
    from clusterctl.client.api import Client

    return Client(HeadAddress.named(context.params.get("cluster")), answer_seconds=_ANSWER_SECONDS)

"""What Tab offers for an option or argument. These read local state only, and offer nothing when it is unreadable."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from clusterctl.errors import ClusterError
from clusterctl.launch.folders import ClusterFolder

if TYPE_CHECKING:
    from clusterctl.record.reader import Record

# More than this fills the screen, and is slow to read from the record.
MOST = 200


def complete_clusters() -> list[str]:
    return [folder.name for folder in ClusterFolder.all()]


def complete_hosts(incomplete: str) -> list[str]:
    """Also after `user@`, and after a comma."""
    from clusterctl.launch.hosts import ssh_config_hosts

    start = incomplete[: max(incomplete.rfind("@"), incomplete.rfind(",")) + 1]
    return [start + host for host in (*ssh_config_hosts(), "local")]


def complete_nodes(context: typer.Context) -> list[str]:
    with contextlib.suppress(ClusterError):
        return [member.name for member in _folder(context).config().members]
    return []


def complete_jobs(context: typer.Context) -> list[tuple[str, str]]:
    with contextlib.suppress(ClusterError), _record(context) as record:
        jobs = record.jobs(MOST)
        names = {job.name: job.what for job in jobs if job.name}
        return [*((str(job.id), job.what) for job in jobs), *names.items(), *(("last", job.what) for job in jobs[-1:])]
    return []


def complete_handles(context: typer.Context, incomplete: str) -> list[tuple[str, str]]:
    """Jobs, and after `JOB.` its tasks or after `JOB.TASK:` its outputs."""
    from clusterctl.protocol.ids import ParsedId, number_of

    job, dot, rest = incomplete.rpartition(".")
    if not dot:
        return complete_jobs(context)
    with contextlib.suppress(ClusterError), _record(context) as record:
        digits = rest.partition(":")[0]
        first = ParsedId.parse(f"{job}.{digits or 1}")
        tasks = itertools.islice(record.tasks(record.find_job(first), first.number or 1), MOST)
        return [
            (f"{job}.{number_of(task.id)}{output}", task.progress.state)
            for task in tasks
            for output in ([f":{n}" for n in range(task.spec.options.outputs or 1)] if ":" in rest else [""])
        ]
    return []


def complete_ids(context: typer.Context, incomplete: str) -> list[tuple[str, str]]:
    """Jobs, tasks, handles and nodes."""
    return [*complete_handles(context, incomplete), *((name, "node") for name in complete_nodes(context))]


def complete_targets(incomplete: str) -> list[tuple[str, str]]:
    """The functions of `file.py:`, which is parsed and never imported."""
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


def _folder(context: typer.Context) -> ClusterFolder:
    return ClusterFolder.named(context.params.get("cluster"))


@contextlib.contextmanager
def _record(context: typer.Context) -> Iterator["Record"]:
    from clusterctl.record.reader import Record

    with contextlib.closing(Record.open(_folder(context).record)) as record:
        yield record

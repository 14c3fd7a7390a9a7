"""The `handles`, `put` and `rm` commands."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from clusterctl.cli import terminal
from clusterctl.cli.options import ClusterName, Json
from clusterctl.cli.reporting.handles import handle_json
from clusterctl.cli.reporting.lookup import Lookup, freed
from clusterctl.cli.reporting.progress import wait_for_task
from clusterctl.cli.suggestions import complete_handles, complete_jobs
from clusterctl.launch.clusters import ClusterFolder
from clusterctl.protocol.ids import handle_text, job_of, task_id, task_text
from clusterctl.protocol.questions import Ok, Remove
from clusterctl.protocol.units import format_size

_HEADER = "HANDLE", "STATE", "TYPE", "DTYPE", "SHAPE", "SIZE", "WHERE"
_PAGE_ROWS = 10_000  # Aligned together.


def handles(
    job: Annotated[
        str | None, typer.Argument(metavar="JOB", help="Only this job's.", autocompletion=complete_jobs)
    ] = None,
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """List the values that the cluster holds, without moving any.

    $ clusterctl handles
    $ clusterctl handles last
    """
    with Lookup(ClusterFolder.named(cluster)) as lookup:
        listed = _listed(lookup, job)
        if json:
            for handle in listed:
                terminal.print_json(handle)
            return
        count = size = 0
        while page := list(itertools.islice(listed, _PAGE_ROWS)):
            terminal.print_table(_HEADER, map(_cells, page), right=("SIZE",))
            count += len(page)
            size += sum(handle["bytes"] for handle in page if handle["state"] == "ready")
        print(f"{terminal.counted(count, 'handle')}, {format_size(size)}")


def put(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A .npy file for an array, or any other. `-` is stdin.")],
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Store a file as a value, and print its handle.

    $ clusterctl put weights.npy
    """
    from clusterctl.cli.submitting.putting import put_file

    with Lookup(ClusterFolder.named(cluster)) as lookup:
        handle = task_id(put_file(lookup, file), 1)
        if json:
            terminal.print_json(handle_json(lookup, wait_for_task(lookup, handle)))
        else:
            print(handle_text(handle))


def rm(
    ids: Annotated[
        list[str], typer.Argument(metavar="ID", help="Jobs, tasks or handles.", autocompletion=complete_handles)
    ],
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Free values, or forget finished jobs with their values and logs.

    $ clusterctl rm 7
    $ clusterctl rm 7.3:0
    """
    from clusterctl.client.lifecycle import any_head

    folder = ClusterFolder.named(cluster)
    removals: dict[int | str, Remove] = {}
    with Lookup(folder) as lookup:
        for id in ids:
            job, task, output = lookup.find(id)
            if task is None:
                removals[job.id] = Remove(job.id, ())
                continue
            outputs = range(task.outputs) if output is None else [output]
            if all(map(task.is_freed, outputs)):
                raise freed(task.id + outputs[0])
            name = task_text(task.id) if output is None else handle_text(task.id + output)
            removals[name] = Remove(job_of(task.id), [task.id + n for n in outputs])
    with any_head(folder) as connection:
        # Handles go first, since their job may go too.
        for removed, question in sorted(removals.items(), key=lambda removal: not removal[1].handles):
            connection.ask(question, Ok)
            if json:
                terminal.print_json({"id": removed, "removed": True})


def _listed(lookup: Lookup, job: str | None) -> Iterator[dict[str, Any]]:
    """A command's handle holds nothing, so it is listed only if its job is asked for."""
    rows = lookup.record.jobs() if job is None else [lookup.find_job(job)]
    ids, live = {row.id for row in rows}, lookup.live(0)
    for row in rows:
        if job is None and lookup.request(row).is_command:
            continue
        for task in lookup.tasks(row, live=live):
            if task.id == task.own.id or job_of(task.id) not in ids:
                yield from (handle_json(lookup, task, n) for n in range(task.outputs) if not task.is_freed(n))


def _cells(handle: dict[str, Any]) -> list[object]:
    shape = None if handle["shape"] is None else f"[{','.join(map(str, handle['shape']))}]"
    size = None if handle["bytes"] is None else format_size(handle["bytes"])
    dtype = terminal.clipped(handle["dtype"] or "", 30)
    return [handle["id"], handle["state"], handle["type"], dtype, shape, size, ", ".join(handle["nodes"])]

"""The `handles`, `put`, `get` and `rm` commands."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

from clusterctl.base.limits import MIB
from clusterctl.base.units import format_size
from clusterctl.cli.clients import open_client
from clusterctl.cli.declaring import argument, option
from clusterctl.cli.shared_flags import ClusterName, Json
from clusterctl.cli.suggestions import complete_handles, complete_jobs
from clusterctl.cli.views import saving, terminal
from clusterctl.cli.views.printing import print_value
from clusterctl.cli.views.terminal import Screen
from clusterctl.cli.views.values import fetch, shown
from clusterctl.cli.views.wording import error_text, origin
from clusterctl.client.api import Client, ValueMissing, freed
from clusterctl.client.fields import error_json, handle_json
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import Remove, TaskView
from clusterctl.protocol.ids import STEP, handle_text, job_of, task_id, task_text
from clusterctl.protocol.stored import RESIDENT
from clusterctl.sweep.sources import opened

_HEADER = "HANDLE", "STATE", "TYPE", "DTYPE", "SHAPE", "SIZE", "WHERE"
_BAR_FROM_BYTES = 32 * MIB


def handles(
    job: Annotated[str | None, argument("JOB", "Only this job's.", complete_jobs)] = None,
    all: Annotated[bool, option("--all", "Also those of commands, which hold nothing.")] = False,
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """List the values that the cluster holds, without moving any.

    $ clusterctl handles
    $ clusterctl handles last
    """
    with open_client(cluster) as client:
        listed = _listed(client, job, commands=all)
        if json:
            for handle in listed:
                terminal.print_json(handle)
            return
        count = size = 0
        for page in terminal.pages(listed):
            terminal.print_table(_HEADER, list(map(_cells, page)), right=("SIZE",))
            count += len(page)
            size += sum(handle["bytes"] for handle in page if handle["state"] == "ready")
        print(f"{terminal.counted(count, 'handle')}, {format_size(size)}")


def put(
    file: Annotated[str, argument("FILE", "A .npy file for an array, or any other. `-` is stdin.")],
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Store a file as a value, and print its handle.

    $ clusterctl put weights.npy
    """
    from clusterctl.batch.values import put_file

    with open_client(cluster) as client:
        with opened(file) as source:
            handle = put_file(client, file, source)
        if json:
            terminal.print_json(handle_json(client.wait_for_task(handle)))
        else:
            print(handle_text(handle))


def rm(
    ids: Annotated[list[str], argument("ID", "Jobs, tasks or handles.", complete_handles)],
    discard: Annotated[bool, option("--discard", "Also give up outputs that wait at a head elsewhere.")] = False,
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Free values, or forget finished jobs with their values and logs.

    $ clusterctl rm 7
    $ clusterctl rm 7.3:0
    """
    from clusterctl.admin.lifecycle import any_head

    removals: dict[int | str, Remove] = {}
    with open_client(cluster) as client:
        for id in ids:
            job, task, output = client.find(id)
            if task is None:
                if not discard:
                    _check_collected(client, job.id)
                removals[job.id] = Remove(job.id, ())
                if client.request(job).names_a_value and not (named := client.task(task_id(job.id, 1))).is_freed():
                    removals[handle_text(named.id)] = Remove(job_of(named.id), [named.id])
                continue
            outputs = range(task.outputs) if output is None else [output]
            if all(map(task.is_freed, outputs)):
                raise freed(task.id + outputs[0])
            name = task_text(task.id) if output is None else handle_text(task.id + output)
            removals[name] = Remove(job_of(task.id), [task.id + n for n in outputs])
    with any_head(client.address), open_client(cluster) as client:
        # Handles go first, since their job may go too.
        for removed, question in sorted(removals.items(), key=lambda removal: not removal[1].handles):
            client.remove(*question)
            if json:
                terminal.print_json({"id": removed, "removed": True})


def _listed(client: Client, job: str | None, *, commands: bool) -> Iterator[dict[str, Any]]:
    rows = list(client.jobs())[::-1] if job is None else [client.find_job(job)]
    ids = {row.id for row in rows}
    for row in rows:
        if not commands and client.request(row).is_command:
            continue
        for task in client.tasks(row.id):
            if task.id == task.listed_as or job_of(task.id) not in ids:
                yield from (handle_json(task, n) for n in range(task.outputs) if not task.is_freed(n))


def _cells(handle: dict[str, Any]) -> list[object]:
    shape = None if handle["shape"] is None else f"[{','.join(map(str, handle['shape']))}]"
    size = None if handle["bytes"] is None else format_size(handle["bytes"])
    dtype = terminal.clipped(handle["dtype"] or "", 30)
    return [handle["id"], handle["state"], handle["type"], dtype, shape, size, ", ".join(handle["nodes"])]


def get(
    handle: Annotated[str, argument("HANDLE", "Such as 7.3:0, 7.3 or 7.", complete_handles)],
    output: Annotated[str | None, option("-o --output FILE", "Save it as .npy, .json or .pkl, or as it is.")] = None,
    cluster: ClusterName = None,
    json: Json = False,
) -> int:
    """Fetch a value, after waiting for it if need be.

    $ clusterctl get 7.3
    $ clusterctl get 7.3 -o weights.npy
    """
    output = None if output == "-" else output
    if output is not None:
        saving.check_writable(output, "-o")
    with open_client(cluster) as client, Screen() as screen, contextlib.ExitStack() as stack:
        id = client.handle_of(client.find(handle))
        if not (task := client.task(id)).settled:
            screen.notice(f"waiting for task {task_text(id)}")
            task = client.wait_for_task(id)
        index = id % STEP
        try:
            if task.error:
                raise ValueMissing(task.error)
            if task.is_freed(index):
                raise freed(id)
            source = task, index
            if task.values[index].form == RESIDENT:
                from clusterctl.batch.values import copy_of_resident

                source = stack.enter_context(copy_of_resident(client, id)), 0
            if output is not None:
                _save(client, screen, *source, output)
                data = None
            elif json:
                data, _, error = shown(client, *source)
                if error:
                    raise ValueMissing(error)
            else:
                print_value(client, screen, *source, known_as=id)
        except ValueMissing as missing:
            return _fail(screen, id, missing, json)
        if json:
            terminal.print_json(handle_json(task, index) | {"value": data})
        return 0


def _save(client: Client, screen: Screen, task: TaskView, output: int, path: str) -> None:
    handle, value = task.id + output, task.values[output]

    def progress(done: int, total: int) -> None:
        if total >= _BAR_FROM_BYTES:
            screen.draw(f"saving {path}: {format_size(done)} of {format_size(total)}", done / total)

    if value.size >= _BAR_FROM_BYTES:
        screen.draw(f"fetching {handle_text(handle)}: {format_size(value.size)}", 0.0)
    saving.save(fetch(client, handle, value), path, progress)


def _fail(screen: Screen, handle: int, missing: ValueMissing, json: bool) -> int:
    error = missing.error
    if json:
        terminal.print_json({"error": error_json(error)})
    elif error.type.startswith("Handle"):
        screen.notice(f"error: {error.message}")
    else:
        screen.notice(f"error: handle {handle_text(handle)} has no value: {origin(error)}: {error_text(error)}")
    return 2 if error.type == "HandleNotFound" else 1


def _check_collected(client: Client, job: int) -> None:
    from clusterctl.admin.cleaning import uncollected_outputs

    if count := uncollected_outputs(client, client.job(job)):
        advice = f"`{client.command('results', job)}` fetches them, and `rm --discard` gives them up."
        raise InvalidRequest(f"job {job} has {terminal.counted(count, 'output')} that only the head has\n{advice}")

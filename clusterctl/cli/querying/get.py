"""The `get` command."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from clusterctl.cli import terminal
from clusterctl.cli.options import ClusterName, Json
from clusterctl.cli.reporting import saving
from clusterctl.cli.reporting.handles import handle_json
from clusterctl.cli.reporting.lookup import Lookup, freed, is_over
from clusterctl.cli.reporting.progress import wait_for_task
from clusterctl.cli.reporting.results import print_value
from clusterctl.cli.reporting.screen import Screen
from clusterctl.cli.reporting.tasks import Task
from clusterctl.cli.reporting.values import Missing, fetch, shown
from clusterctl.cli.suggestions import complete_handles
from clusterctl.cli.wording import error_text, origin
from clusterctl.launch.clusters import ClusterFolder
from clusterctl.limits import MIB
from clusterctl.protocol.fields import error_json
from clusterctl.protocol.ids import STEP, handle_text, task_id, task_text
from clusterctl.protocol.questions import Cancel, Cancelled, JobStatus, Ok, Remove
from clusterctl.protocol.units import format_size
from clusterctl.protocol.work import RESIDENT

_BAR_FROM_BYTES = 32 * MIB


def get(
    handle: Annotated[
        str, typer.Argument(metavar="HANDLE", help="Such as 7.3:0, 7.3 or 7.", autocompletion=complete_handles)
    ],
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="FILE", help="Save it as .npy, .json or .pkl, or as it is.")
    ] = None,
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
    with Lookup(ClusterFolder.named(cluster)) as lookup, Screen() as screen, contextlib.ExitStack() as stack:
        id = lookup.find_handle(handle)
        if not (task := lookup.task(id)).settled:
            screen.notice(f"waiting for task {task_text(id)}")
            task = wait_for_task(lookup, id)
        index = id % STEP
        try:
            if task.error:
                raise Missing(task.error)
            if task.is_freed(index):
                raise freed(id)
            source = task, index
            if task.progress.values[index].form == RESIDENT:
                source = stack.enter_context(_copy(lookup, id)), 0
            if output is not None:
                _save(lookup, screen, *source, output)
            elif not json:
                print_value(lookup, screen, *source, known_as=id)
            value = shown(lookup, *source) if json and output is None else None
            if value and value.error:
                raise Missing(value.error)
        except Missing as missing:
            return _fail(screen, id, missing, json)
        if json:
            terminal.print_json(handle_json(lookup, task, index) | {"value": value and value.data})
        return 0


@contextlib.contextmanager
def _copy(lookup: Lookup, handle: int) -> Iterator[Task]:
    """A resident value as it is now. Only a task can get at one, so this is a job that is removed afterwards."""
    from clusterctl.cli.request import Request
    from clusterctl.cli.submitting.drafts import Draft
    from clusterctl.cli.submitting.submission import Submission

    request = Request(folder="/", target="clusterctl.protocol.values:same", words=[f"@{handle_text(handle)}"])
    new = Submission(lookup, Draft(request)).spool()._replace(what=f"get {handle_text(handle)}")
    job = lookup.connection.ask(new, JobStatus).id
    try:
        if (task := wait_for_task(lookup, task_id(job, 1))).error:
            raise Missing(task.error)
        yield task
    finally:
        if not is_over(lookup.job(job)):  # Killing the task would take the value's runner with it.
            lookup.connection.ask(Cancel(job, [task_id(job, 1)], running=False), Cancelled)
        if is_over(lookup.job(job)):
            lookup.connection.ask(Remove(job, ()), Ok)


def _save(lookup: Lookup, screen: Screen, task: Task, output: int, path: str) -> None:
    handle, value = task.id + output, task.progress.values[output]

    def progress(done: int, total: int) -> None:
        if total >= _BAR_FROM_BYTES:
            screen.draw(f"saving {path}: {format_size(done)} of {format_size(total)}", done / total)

    if value.size >= _BAR_FROM_BYTES:
        screen.draw(f"fetching {handle_text(handle)}: {format_size(value.size)}", 0.0)
    saving.save(fetch(lookup, handle, value), path, progress)


def _fail(screen: Screen, handle: int, missing: Missing, json: bool) -> int:
    error = missing.error
    if json:
        terminal.print_json({"error": error_json(error)})
    elif error.type.startswith("Handle"):
        screen.notice(f"error: {error.message}")
    else:
        screen.notice(f"error: handle {handle_text(handle)} has no value: {origin(error)}: {error_text(error)}")
    return 2 if error.type == "HandleNotFound" else 1

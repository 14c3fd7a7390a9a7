"""The `tasks` command."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

from clusterctl.cli.clients import open_client
from clusterctl.cli.declaring import argument, option
from clusterctl.cli.shared_flags import ClusterName, Json
from clusterctl.cli.suggestions import complete_jobs
from clusterctl.cli.views import terminal
from clusterctl.cli.views.fields import Fields, tabulated
from clusterctl.cli.views.tasks import (
    ATTEMPT_KEYS,
    task_fields,
)
from clusterctl.cli.views.wording import counts_text, usage_text
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import TaskView
from clusterctl.protocol.stored import FAILED, RUNNING, STATES

_KEYS = "id", "state", "args", *ATTEMPT_KEYS, "exit_code", "error", "last_line"
_COLUMNS = (
    "id label state node attempts seconds cpu_seconds peak_bytes peak_gpu_bytes progress exit_code latest".split()
)


def tasks(
    job: Annotated[str, argument("JOB", "A job's number or name. By default, the last.", complete_jobs)] = "last",
    failed: Annotated[bool, option("--failed", "Only those that failed.")] = False,
    running: Annotated[bool, option("--running", "Only those that are running.")] = False,
    sort: Annotated[
        str | None,
        option(
            "--sort KEY",
            "time, cpu, memory, gpu, progress, attempts or exit, largest first; or state, node or a metric, "
            "smallest first. A - before it reverses that.",
        ),
    ] = None,
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """List a job's tasks, with what each has used, reported and last printed.

    $ clusterctl tasks
    $ clusterctl tasks 7 --running
    $ clusterctl tasks 7 --sort loss
    """
    with open_client(cluster) as client:
        row = client.find_job(job)
        request = client.request(row)
        fields = task_fields(request)
        states = [state for state, is_wanted in ((RUNNING, running), (FAILED, failed)) if is_wanted]
        listed: Iterator[TaskView] = itertools.chain(
            *(client.tasks(row.id, only=state, log_ends=True) for state in states or [""])
        )
        if sort is not None or len(states) > 1:
            listed = iter(_sorted(listed, fields, sort or "id"))
        if json:
            for task in listed:
                terminal.print_json(fields.json(task, *_KEYS))
            return
        for page in terminal.pages(listed):
            terminal.print_table(*tabulated(fields.pick(*_COLUMNS), page, optional=["peak_gpu_bytes"]))
        terminal.notice(f"job {row.id}: {counts_text(row.counts)}\n{usage_text(row, request.options.memory)}")
        if row.client:
            terminal.notice("a Python client's tasks are listed only while their handles are held")


def _sorted(tasks: Iterable[TaskView], fields: Fields[TaskView], typed: str) -> list[TaskView]:
    """Sort by a column, which goes by its title or its key in JSON, or by a metric. Tasks that lack it come last."""
    name = typed.removeprefix("-")
    is_reversed = name != typed
    orders: dict[str, Callable[[TaskView], Any]] = {
        "id": lambda task: task.listed_as,
        "state": lambda task: STATES.index(task.state),
        "node": fields["node"].get,
    }
    for field in fields.values():
        if field.is_amount:
            title = field.title.lower()
            orders[title] = field.get
            if name in (field.name, title):
                name, is_reversed = title, not is_reversed
    order = orders.get(name) or functools.partial(_metric, name=name)
    placed: list[tuple[Any, TaskView]] = [(order(task), task) for task in tasks]
    keys = [*orders, *sorted({metric.name for _, task in placed for metric in task.metrics} - orders.keys())]
    if placed and name not in keys:
        raise InvalidRequest(f"--sort {typed}: there is no such key\nUse one of {', '.join(keys)}.")
    known = sorted((each for each in placed if each[0] is not None), key=lambda each: each[0], reverse=is_reversed)
    return [task for _, task in known] + [task for place, task in placed if place is None]


def _metric(task: TaskView, name: str) -> float | None:
    value = dict(task.metrics).get(name)
    return value if not task.error and isinstance(value, int | float) and not math.isnan(value) else None

"""This is the `tasks` command."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

import typer

from clusterctl.base.units import format_duration, format_size
from clusterctl.cli.clients import open_client
from clusterctl.cli.shared_flags import ClusterName, Json
from clusterctl.cli.suggestions import complete_jobs
from clusterctl.cli.views import terminal
from clusterctl.cli.views.tasks import (
    activity_json,
    arguments_json,
    cells_of,
    exit_code,
    inputs_text,
    last_line,
    last_words,
    metrics_text,
)
from clusterctl.cli.views.wording import counts_text, usage_text
from clusterctl.client.fields import error_json, invocation_of
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import TaskView
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.stored import FAILED, RUNNING, STATES, progress_in
from clusterctl.sweep.request import Request

_HEADER = "TASK", "INPUTS", "STATE", "NODE", "ATTEMPTS", "TIME", "CPU", "MEMORY", "GPU", "PROGRESS", "EXIT", "LATEST"
_PAGE_ROWS = 10_000  # This many are aligned together.
_INPUT_COLUMNS, _LATEST_COLUMNS = 40, 200
# Each key gives a task's place, or None to put it last. An amount comes largest first.
_ORDERS: dict[str, Callable[[TaskView], Any]] = {
    "id": lambda task: task.listed_as,
    "state": lambda task: STATES.index(task.state),
    "node": lambda task: task.node or None,
    "attempts": lambda task: -task.attempts,
    "time": lambda task: None if task.seconds is None else -task.seconds,
    "cpu": lambda task: -task.cpu_seconds if task.peak_bytes else None,
    "memory": lambda task: -task.peak_bytes or None,
    "gpu": lambda task: -task.peak_gpu_bytes or None,
    "progress": lambda task: None if (share := progress_in(task.metrics)) is None else -share,
    "exit": lambda task: None if (code := exit_code(task)) is None else -code,
}
_JSON_NAMES = {"seconds": "time", "cpu_seconds": "cpu", "peak_bytes": "memory", "exit_code": "exit"}


def tasks(
    job: Annotated[
        str,
        typer.Argument(
            metavar="JOB", help="A job's number or name. By default, the last.", autocompletion=complete_jobs
        ),
    ] = "last",
    failed: Annotated[bool, typer.Option("--failed", help="Only those that failed.")] = False,
    running: Annotated[bool, typer.Option("--running", help="Only those that are running.")] = False,
    sort: Annotated[
        str | None,
        typer.Option(
            "--sort",
            metavar="KEY",
            help="time, cpu, memory, gpu, progress, attempts or exit, largest first; or state, node or a metric, "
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
        request, states = client.request(row), [RUNNING] * running + [FAILED] * failed
        listed: Iterator[TaskView] = itertools.chain(
            *(client.tasks(row.id, only=state, log_ends=True) for state in states or [""])
        )
        if sort is not None or len(states) > 1:
            listed = iter(_sorted(listed, sort or "id"))
        if json:
            for task in listed:
                terminal.print_json(_fields(task, request))
            return
        while page := [_cells(task, request) for task in itertools.islice(listed, _PAGE_ROWS)]:
            shown = [n for n, title in enumerate(_HEADER) if title != "GPU" or any(cells[n] for cells in page)]
            header, *rows = ([cells[n] for n in shown] for cells in (_HEADER, *page))
            terminal.print_table(list(map(str, header)), rows, right=_HEADER[4:-1])
        terminal.notice(f"job {row.id}: {counts_text(row.counts)}\n{usage_text(row, request.options.memory)}")
        if row.client:
            terminal.notice("a Python client's tasks are listed only while their handles are held")


def _sorted(tasks: Iterable[TaskView], typed: str) -> list[TaskView]:
    name = typed.removeprefix("-")
    order = _ORDERS.get(_JSON_NAMES.get(name, name))
    key = order or (lambda task: None if task.error else _number(dict(task.metrics).get(name)))
    placed: list[tuple[Any, TaskView]] = [(key(task), task) for task in tasks]
    metrics = sorted({metric.name for _, task in placed for metric in task.metrics} - _ORDERS.keys())
    if placed and not order and name not in metrics:
        raise InvalidRequest(f"--sort {typed}: there is no such key\nUse one of {', '.join([*_ORDERS, *metrics])}.")
    known = sorted((each for each in placed if each[0] is not None), key=lambda each: each[0], reverse=typed != name)
    return [task for _, task in known] + [task for place, task in placed if place is None]


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) and not math.isnan(value) else None


def _fields(task: TaskView, request: Request) -> dict[str, Any]:
    return {
        "id": task_text(task.id),
        "state": task.state,
        "args": arguments_json(invocation_of(task), cells_of(task), request),
        "node": task.node or None,
        "attempts": task.attempts,
        "seconds": task.seconds,
        **activity_json(task),
        "exit_code": exit_code(task) if task.is_command else None,
        "error": error_json(task.error),
        "last_line": last_line(task) or None,
    }


def _cells(task: TaskView, request: Request) -> list[object]:
    progress = progress_in(task.metrics)
    return [
        task_text(task.id),
        terminal.clipped(inputs_text(task, request), _INPUT_COLUMNS),
        task.state,
        task.node,
        task.attempts,
        None if task.seconds is None else format_duration(task.seconds),
        format_duration(task.cpu_seconds) if task.peak_bytes else None,
        format_size(task.peak_bytes) if task.peak_bytes else None,
        format_size(task.peak_gpu_bytes) if task.peak_gpu_bytes else None,
        None if progress is None else f"{progress:.0%}",
        exit_code(task) if task.is_command else None,
        terminal.clipped("  ".join(filter(None, (metrics_text(task.metrics), last_words(task)))), _LATEST_COLUMNS),
    ]

"""The fields of a task (`fields.py`), and the words in which commands describe one."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from clusterctl.base.units import format_duration, format_size
from clusterctl.cli.views import terminal
from clusterctl.cli.views.fields import USAGE_FIELDS, Field, Fields, exact_size, percentage
from clusterctl.cli.views.lines import as_shown
from clusterctl.cli.views.wording import error_text
from clusterctl.client.fields import error_json, invocation_of
from clusterctl.protocol.client import TaskView
from clusterctl.protocol.ids import handle_text, number_of, task_text
from clusterctl.protocol.signature import DATA, DEFAULT, HANDLE, LITERAL, is_marker
from clusterctl.protocol.stored import (
    CHILDREN_CANCELLED,
    CRASHED,
    DONE,
    ERRED,
    MOVED,
    RECOMPUTED,
    REQUIRED,
    SLOT_MARK,
    STRANDED,
    VALUE_LOST,
    Event,
    Invocation,
    Metric,
    progress_in,
)
from clusterctl.sweep.request import Request
from clusterctl.sweep.scripts import quote
from clusterctl.sweep.sources import cell_text

_LABEL_COLUMNS, _INPUT_COLUMNS, _LATEST_COLUMNS, _ARGUMENT_COLUMNS = 100, 40, 200, 200
_DATA_MARKS = re.compile(r"\0[@$](\w+)\0")
_EVENTS = {
    ERRED: "was retried after it failed on {}",
    CRASHED: "was retried after its process died on {}",
    STRANDED: "was retried after its node {} was lost",
    MOVED: "went on from its checkpoint after leaving {}",
    VALUE_LOST: "its value was lost with {}",
    RECOMPUTED: "ran again because its value was needed",
    CHILDREN_CANCELLED: "its children were cancelled when its attempt on {} ended",
}

# The keys for where and how the task's latest attempt ran, which every command's JSON has.
ATTEMPT_KEYS = "node attempts seconds cpu_seconds peak_bytes peak_gpu_bytes progress metrics".split()


def task_fields(request: Request) -> Fields[TaskView]:
    """Give the fields of a job's tasks. Its request has the names of their inputs."""
    return Fields[TaskView](
        Field("id", "TASK", lambda task: task_text(task.id)),
        Field("handle", "", lambda task: handle_text(task.id)),
        Field("state", "STATE", lambda task: task.state),
        Field("function", "", lambda task: task.name),
        Field("command", "", lambda task: command_json(invocation_of(task)), command_text),
        Field("args", "", lambda task: arguments_json(invocation_of(task), cells_of(task), request), _argument_lines),
        Field("inputs", "", lambda task: list(map(handle_text, task.inputs))),
        Field("outputs", "", lambda task: output_names(invocation_of(task))),
        Field("node", "NODE", lambda task: task.node or None),
        Field("attempts", "ATTEMPTS", lambda task: task.attempts, is_amount=True),
        Field("seconds", "TIME", lambda task: task.seconds, format_duration, is_amount=True),
        *USAGE_FIELDS,
        Field(
            "peak_gpu_bytes", "GPU", lambda task: task.peak_gpu_bytes or None, format_size, exact_size, is_amount=True
        ),
        Field("progress", "PROGRESS", lambda task: progress_in(task.metrics), percentage, is_amount=True),
        Field("metrics", "", lambda task: metrics_of(task.metrics), lambda metrics: "\n".join(_metric_pairs(metrics))),
        Field("exit_code", "EXIT", exit_code, is_amount=True),
        Field("error", "", lambda task: error_json(task.error), error_lines),
        Field("last_line", "", lambda task: last_line(task) or None),
        # Only tables have the rest.
        Field("label", "INPUTS", lambda task: terminal.clipped(inputs_text(task, request), _INPUT_COLUMNS)),
        Field("latest", "LATEST", _latest),
    )


def cells_of(task: TaskView) -> list[Any]:
    """Give the task's row of the job's inputs."""
    return json.loads(task.label.decode()) if task.label else []


def label_of(task: TaskView, request: Request) -> str:
    """Give what tells a task from the job's others."""
    if request.gang:
        return f"rank {number_of(task.listed_as) - 1}"
    cells = enumerate(zip(request.columns, map(cell_text, cells_of(task)), strict=True))
    words = [text if column in request.bare else f"{name}={text}" for column, (name, text) in cells]
    return terminal.clipped(terminal.one_line(" ".join(words)), _LABEL_COLUMNS)


def exit_code(task: TaskView) -> int | None:
    if not task.is_command:
        return None
    if task.state == DONE:  # A status that --ok-status has let pass is the command's value.
        return int(task.values[0].data) if task.values and task.values[0].type == "int" else 0
    return task.error.status if task.error else None


def metrics_of(metrics: Sequence[Metric]) -> dict[str, Any]:
    """Give the metrics other than the progress."""
    return {each.name: each.value for each in metrics if progress_in([each]) is None}


def metric_text(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else terminal.one_line(cell_text(value))


def metrics_text(metrics: Sequence[Metric]) -> str:
    return " ".join(_metric_pairs(metrics_of(metrics)))


def _metric_pairs(metrics: dict[str, Any]) -> list[str]:
    return [f"{terminal.one_line(name)}={metric_text(value)}" for name, value in metrics.items()]


def last_line(task: TaskView) -> str:
    """Give the last line of its log that says anything."""
    return next((line.strip() for line in reversed(as_shown(task.log_end)) if line.strip()), "")


def last_words(task: TaskView) -> str:
    """Give a task's last line, or how it failed if that says more."""
    line, error = last_line(task), task.error
    if error and not (error.kind == "exited" and line):
        return error_text(error).partition("\n")[0]
    return line


def _latest(task: TaskView) -> str:
    return terminal.clipped("  ".join(filter(None, (metrics_text(task.metrics), last_words(task)))), _LATEST_COLUMNS)


def error_lines(error: dict[str, Any]) -> str:
    """Spell what `error_json` gave, with its traceback."""
    origin = f" (from task {error['task']})" if error["derived"] else ""
    return "\n".join([f"{error['type']}: {error['message']}{origin}", *(error["traceback"] or "").splitlines()])


def inputs_text(task: TaskView, request: Request) -> str:
    """Give what tells a task from its job's others or, if nothing does, what it runs."""
    if label := label_of(task, request):
        return label
    words = [] if task.is_command else argument_words(arguments_json(invocation_of(task), [], Request()))
    return terminal.clipped(terminal.one_line(" ".join(words) or task.name), _LABEL_COLUMNS)


def arguments_json(invocation: Invocation, cells: list[Any], request: Request) -> dict[str, Any]:
    """Give a function's arguments as it gets them, or the items and columns that were filled into a command."""
    if invocation.arguments:
        positional, named = json.loads(invocation.arguments)
        return {"positional": list(map(_as_typed, positional)), "named": {k: _as_typed(v) for k, v in named.items()}}
    columns = enumerate(zip(request.columns, cells, strict=True))
    return {
        "positional": [cells[column] for column in request.bare],
        "named": {name: cell for column, (name, cell) in columns if column not in request.bare},
    }


def argument_words(args: dict[str, Any]) -> list[str]:
    """Spell what `arguments_json` gave as it would be typed."""
    return [*map(cell_text, args["positional"]), *(f"{name}={cell_text(cell)}" for name, cell in args["named"].items())]


def _argument_lines(args: dict[str, Any]) -> str:
    return "\n".join(terminal.clipped(terminal.one_line(word), _ARGUMENT_COLUMNS) for word in argument_words(args))


def command_text(words: Sequence[str]) -> str:
    return " ".join(map(quote, words))


def command_json(invocation: Invocation) -> list[str]:
    """Give a command's words with their marks spelled out. A lone NUL stands for the attempt's number."""
    words = (_DATA_MARKS.sub(r"{\1}", os.fsdecode(word)) for word in invocation.argv)
    return [word.replace(SLOT_MARK, "{%}").replace("\0", "N") for word in words]


def output_names(invocation: Invocation) -> list[str]:
    return [output.pattern for output in invocation.outputs if output.role == REQUIRED]


def _as_typed(argument: Any) -> Any:
    if not is_marker(argument):
        return argument
    if HANDLE in argument:
        return f"@{handle_text(int(argument[HANDLE]))}"
    if DATA in argument:
        return f"{{{argument[DATA]}}}"
    return None if DEFAULT in argument else argument[LITERAL]


def event_text(event: Event) -> str:
    return _EVENTS[event.what].format(event.node) + (f": {error_text(event.error)}" if event.error else "")

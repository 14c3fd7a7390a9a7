"""Results in the forms that people and programs are given: a value, a line of JSON, a JUnit report."""

import os
import sys
from typing import Any

from clusterctl.cli import terminal
from clusterctl.cli.formats import json_line
from clusterctl.cli.reporting import saving
from clusterctl.cli.reporting.lookup import Lookup
from clusterctl.cli.reporting.screen import Screen
from clusterctl.cli.reporting.tasks import STDERR, STDOUT, Task, arguments_json, command_json
from clusterctl.cli.reporting.values import Missing, Shown, fetch, lives_in_runner, preview, shown, summary
from clusterctl.cli.request import Request
from clusterctl.cli.wording import error_text
from clusterctl.core.rows import JobRow
from clusterctl.protocol.fields import error_json
from clusterctl.protocol.ids import handle_text, task_text
from clusterctl.protocol.work import BYTES


def near(path: str) -> str:
    """As short as it can be said from here."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def print_value(lookup: Lookup, screen: Screen, task: Task, output: int = 0, known_as: int = 0) -> bool:
    """Text as it is, plain data as JSON, and bytes as they are to a program. False if it could only be summarised.

    `known_as` is the handle for a summary to name, if the value is only a copy of that one.
    """
    on_terminal, handle = terminal.is_terminal(sys.stdout), task.id + output
    value = shown(lookup, task, output)
    if value.error:
        raise Missing(value.error)
    whole = task.progress.values[output]
    if whole.form == BYTES and not on_terminal:
        sys.stdout.buffer.write(fetch(lookup, handle, whole).parts[0])
        return True
    if value.summary:
        text = terminal.harmless("\n".join(filter(None, (summary(known_as or handle, whole), preview(whole)))))
    else:
        text = value.data if isinstance(value.data, str) else json_line(value.data)
    text = terminal.harmless(text) if on_terminal else text
    screen.write(STDOUT, saving.text_bytes(text if text.endswith("\n") else f"{text}\n"))
    if value.summary and not lives_in_runner(whole):
        name = f"value.{saving.suited_extension(whole.form)}"
        command = lookup.command("get", handle_text(known_as or handle), "-o", name)
        screen.notice(f"`{command}` saves it.")
    return not value.summary


def task_json(lookup: Lookup, task: Task, request: Request, value: Shown) -> dict[str, Any]:
    invocation = task.invocation
    line = {
        "id": task_text(task.id),
        "state": task.state,
        "args": arguments_json(invocation, task.cells, request),
        "value": value.data,
        "handle": handle_text(task.id),
        "error": error_json(value.error),
        "node": task.node or None,
        "attempts": task.attempts,
        "seconds": task.seconds,
    }
    if not task.is_command:
        return line
    return line | {"command": command_json(invocation), "exit_code": task.exit_code, **_streams(lookup, task)}


def command_cells(lookup: Lookup, task: Task) -> Shown:
    """What stands for a command's value in a table."""
    streams = {name: text.removesuffix("\n") for name, text in _streams(lookup, task).items()}
    return Shown({"exit_code": task.exit_code, **streams}, error=task.error)


def save_junit(lookup: Lookup, job: JobRow, request: Request) -> None:
    from clusterctl.cli.reporting.junit import Case, write_junit

    def case(task: Task) -> Case:
        error, (stdout, stderr) = task.error, _streams(lookup, task).values()
        kind, message = (error.type, error_text(error)) if error else (None, None)
        name = task.label(request) or (task_text(task.id) if request.many else job.what)
        return Case(name, task.seconds, task.state, kind, message, stdout, stderr + (error.traceback if error else ""))

    with saving.writing(request.report.junit) as file:
        write_junit(file, job.name or job.what, map(case, lookup.tasks_so_far(job)))


def _streams(lookup: Lookup, task: Task) -> dict[str, str]:
    data = {STDOUT: bytearray(), STDERR: bytearray()}
    for piece in task.last_attempt(lookup.record):
        data[piece.stream] += piece.data
    return {"stdout": data[STDOUT].decode(errors="replace"), "stderr": data[STDERR].decode(errors="replace")}

"""Results in the forms that people and programs are given: a value, a line of JSON, a JUnit report."""

import os
import sys
from typing import Any

from clusterctl.cli import terminal
from clusterctl.cli.reporting import saving
from clusterctl.cli.reporting.contents import Missing, Shown, fetch, is_live, preview, shown, summary
from clusterctl.cli.reporting.lookup import Lookup
from clusterctl.cli.reporting.results import (
    STDERR,
    STDOUT,
    Result,
    arguments_json,
    command_json,
    error_json,
    error_text,
)
from clusterctl.cli.reporting.screen import Screen
from clusterctl.cli.request import Request
from clusterctl.cli.sheets import json_line
from clusterctl.core.rows import JobRow
from clusterctl.protocol.ids import handle_text, task_text
from clusterctl.protocol.work import BYTES


def near(path: str) -> str:
    """As short as it can be said from here."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def print_value(lookup: Lookup, screen: Screen, task: Result, output: int = 0, known_as: int = 0) -> bool:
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
    if value.summary and not is_live(whole):
        name = f"value.{saving.suited_extension(whole.form)}"
        command = lookup.command("get", handle_text(known_as or handle), "-o", name)
        screen.notice(f"`{command}` saves it.")
    return not value.summary


def task_json(lookup: Lookup, result: Result, request: Request, value: Shown) -> dict[str, Any]:
    invocation = result.invocation
    line = {
        "id": task_text(result.id),
        "state": result.state,
        "args": arguments_json(invocation, result.cells, request),
        "value": value.data,
        "handle": handle_text(result.id),
        "error": error_json(value.error),
        "node": result.node or None,
        "attempts": result.attempts,
        "seconds": result.seconds,
    }
    if not result.is_command:
        return line
    return line | {"command": command_json(invocation), "exit_code": result.exit_code, **_streams(lookup, result)}


def command_cells(lookup: Lookup, result: Result) -> Shown:
    """What stands for a command's value in a table."""
    streams = {name: text.removesuffix("\n") for name, text in _streams(lookup, result).items()}
    return Shown({"exit_code": result.exit_code, **streams}, error=result.error)


def save_junit(lookup: Lookup, job: JobRow, request: Request) -> None:
    from clusterctl.cli.junit import Case, write_junit

    def case(result: Result) -> Case:
        error, (stdout, stderr) = result.error, _streams(lookup, result).values()
        kind, message = (error.type, error_text(error)) if error else (None, None)
        name = result.label(request) or (task_text(result.id) if request.many else job.what)
        return Case(
            name, result.seconds, result.state, kind, message, stdout, stderr + (error.traceback if error else "")
        )

    with saving.writing(request.report.junit) as file:
        write_junit(file, job.name or job.what, map(case, lookup.results_so_far(job)))


def _streams(lookup: Lookup, result: Result) -> dict[str, str]:
    data = {STDOUT: bytearray(), STDERR: bytearray()}
    for piece in result.last_attempt(lookup.record):
        data[piece.stream] += piece.data
    return {"stdout": data[STDOUT].decode(errors="replace"), "stderr": data[STDERR].decode(errors="replace")}

"""All that `submit`, `wait` and `results` show of a job, and the exit status that it comes to.

Results in the forms that people and programs are given: a value, a line of JSON, a JUnit report.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from clusterctl.base.units import format_duration
from clusterctl.cli.views import saving, terminal
from clusterctl.cli.views.failures import Failures
from clusterctl.cli.views.formats import json_line
from clusterctl.cli.views.output import Echo, InOrder, Prefixer, Solo, Tagged
from clusterctl.cli.views.progress import ProgressLine, watch
from clusterctl.cli.views.tasks import TaskView, arguments_json, command_json, fate
from clusterctl.cli.views.terminal import Screen
from clusterctl.cli.views.values import Shown, ValueMissing, fetch, lives_in_runner, preview, shown, summary
from clusterctl.cli.views.wording import counts_text, error_text
from clusterctl.client.api import Client, is_over, state_of
from clusterctl.client.fields import error_json
from clusterctl.core.rows import JobRow
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.ids import handle_text, task_id, task_text
from clusterctl.protocol.model import BYTES, DONE, STDERR, STDOUT, Error
from clusterctl.sweep.request import TABLE_FORMATS, Request, Stamp


class Reporter:
    def __init__(self, lookup: Client, job: JobRow, request: Request, json: bool, logs: bool = True) -> None:
        """Without `logs` there are only results: a table for many commands too, and nothing that functions printed."""
        self.summarised = False  # Some value is to be had only from the cluster.
        self._lookup = lookup
        self._job = job
        self._request = request
        self._json = json
        self._logs = logs
        self._screen = Screen()
        self._shortfall = ""  # Why what is shown is not the whole result, though every task may have succeeded.
        self._echoes = self._choose_echoes()

    def follow(self, timeout: float | None = None) -> None:
        """Until the job is over. May raise `TimeoutError`."""
        progress = ProgressLine(self._lookup, self._screen, self._request)
        with self._screen:
            for status in watch(self._lookup, self._job, any(echo.live for echo in self._echoes), timeout):
                for echo in self._echoes:
                    echo.advance()
                sys.stdout.flush()
                progress.show(status)

    def finish(self) -> int:
        """Show the rest, as far as the job has come."""
        self._job = job = self._lookup.recounted(self._lookup.job(self._job.id))
        for echo in self._echoes:
            if not echo.finish():
                command = self._lookup.command("results", job.id)
                self._shortfall = f"stdout holds output of an attempt that was lost\n`{command}` has the last one's."
        if self._request.report.junit:
            with self._noting_unsaved():
                save_junit(self._lookup, job, self._request)
        status = self._finish_many() if self._request.many else self._finish_one()
        self._note_changed_files()
        if self._shortfall:
            self._screen.notice(f"error: {self._shortfall}")
        return status or int(bool(self._shortfall))

    @contextlib.contextmanager
    def _noting_unsaved(self) -> Iterator[None]:
        """The rest of the report is still worth having."""
        try:
            yield
        except saving.Unsaved as error:
            advice = f"Nothing is lost: `{self._lookup.command('results', self._job.id)}` takes -o and --junit too."
            self._shortfall = f"{error}\n{advice}"

    # While it runs.

    def _choose_echoes(self) -> list[Echo]:
        lookup, job, request = self._lookup, self._job, self._request
        is_data = request.is_command and not self._json
        echoes: list[Echo] = [InOrder(lookup, job.id, self._print_json)] if self._json else []
        if not request.many:
            if is_data or (self._logs and not request.is_command):
                echoes.insert(0, Solo(lookup, self._screen, self._only_task()))
        elif self._logs and request.report.tag:
            # Only a task's last attempt is its output, and which that is cannot be known while it runs.
            exact = is_data and request.options.retries and not terminal.is_terminal(sys.stdout)
            if exact or job.borrows or is_over(job):
                echoes.append(InOrder(lookup, job.id, self._print_tagged))
            else:
                echoes.append(Tagged(lookup, self._screen, job.id, self._tag, is_data))
        elif self._logs and is_data:
            echoes.append(InOrder(lookup, job.id, self._print_output))
        return echoes

    def _print_json(self, task: TaskView) -> None:
        line = task_json(self._lookup, task, self._request, self._shown(task))
        self._screen.write(STDOUT, f"{json_line(line)}\n".encode())

    def _print_output(self, task: TaskView) -> None:
        for piece in task.last_attempt(self._lookup.record):
            self._screen.write(piece.stream, piece.data)

    def _print_tagged(self, task: TaskView) -> None:
        is_data = self._request.is_command and not self._json
        lines = Prefixer(lambda stream, data: self._screen.write(stream if is_data else STDERR, data))
        lines.add_all(task.last_attempt(self._lookup.record), self._tag(task))

    def _tag(self, task: TaskView) -> str:
        return task.label(self._request) or task_text(task.id)

    def _shown(self, task: TaskView) -> Shown:
        value = Shown(error=task.error) if task.is_command else shown(self._lookup, task)
        self.summarised |= bool(value.summary)
        if value.error and task.state == DONE and not self._job.owner:
            self._shortfall = self._shortfall or value.error.message
        return value

    # Many tasks.

    def _finish_many(self) -> int:
        lookup, job, request, notice = self._lookup, self._job, self._request, self._screen.notice
        if request.report.output or not (self._json or (request.is_command and self._logs)):
            self._tabulate()
        if job.owner:
            notice("a Python client's tasks are listed only while their handles are held")
        counts = job.counts
        if any(counts[3:]):
            failures = Failures(lookup.tasks_so_far(job))
            counts = counts if job.owner else failures.counts
            for line in failures.lines(lookup.record, request):
                notice(line)
        took = f" in {format_duration(job.finished - job.created)}" if is_over(job) else ", so it is not finished"
        output = "" if self._shortfall else request.report.output
        saved = f"; the table is in {near(output)}" if output else ""
        notice(f"job {job.id}: {counts_text(counts)}{took}{saved}")
        if is_over(job) and state_of(job) != DONE and request.folder:
            logs = f"`{lookup.command('logs', job.id, '--failed')}` shows the failed logs.\n" if counts[3] else ""
            notice(f"Next:\n{logs}`{lookup.command('retry', job.id)}` runs what has not succeeded.")
        return int(state_of(job) != DONE)

    def _tabulate(self) -> None:
        from clusterctl.cli.views.table import Table

        lookup, report = self._lookup, self._request.report
        with self._noting_unsaved(), Table(self._request.columns) as table:
            for task in lookup.tasks_so_far(self._job):
                table.add(task, command_cells(lookup, task) if task.is_command else self._shown(task))
            if report.output:
                table.save(report.output, report.verbatim)
            else:
                table.print(report.verbatim)

    # One task.

    def _only_task(self) -> TaskView:
        return self._lookup.task(task_id(self._job.id, 1))

    def _finish_one(self) -> int:
        task, output = self._only_task(), self._request.report.output
        if task.is_command and output:
            self._tabulate()
        if task.error:
            return self._explain(task, task.error)
        if not task.settled:
            self._screen.notice(f"job {self._job.id} is {task.state}, so it has no result yet")
            return 1
        try:
            if output and not task.is_command:
                self._save_value(task, output)
            elif not self._json and not task.is_command:
                self.summarised = not print_value(self._lookup, self._screen, task)
        except (ValueMissing, InvalidRequest) as problem:
            self._shortfall, self.summarised = str(problem), True
        return 0

    def _save_value(self, task: TaskView, path: str) -> None:
        if task.is_freed():
            raise InvalidRequest(f"handle {handle_text(task.id)} was freed")
        value = task.progress.values[0]
        if saving.extension(path) in TABLE_FORMATS and value.type not in ("str", "bytes") and value.shape is None:
            self._tabulate()
        else:
            with self._noting_unsaved():
                saving.save(fetch(self._lookup, task.id, value), path)
                self.summarised = False

    def _explain(self, task: TaskView, error: Error) -> int:
        lookup = self._lookup
        exited = task.is_command and error.kind == "exited" and error.status
        spoke = exited and any(piece.stream == STDERR for piece in task.last_attempt(lookup.record))
        if error.traceback:
            self._screen.write(STDERR, f"{terminal.harmless(error.traceback).rstrip()}\n".encode())
        if not spoke or self._json or self._screen.redraws:  # Otherwise the command's stderr stays its own.
            where = f" on {task.node}" if task.node and task.attempts else ""
            tries = f" after {task.attempts} attempts" if task.attempts > 1 else ""
            how = f"did not run, since {task_text(error.task)} failed" if error.derived else fate(task) + where + tries
            again = f"\n`{lookup.command('retry', self._job.id)}` runs it again." if error.kind == "cancelled" else ""
            self._screen.notice(f"error: task {task_text(task.id)} {how}: {error_text(error)}{again}")
        if error.kind == "timeout" and not error.derived:
            return 124
        return (task.is_command and error.status) or 1

    def _note_changed_files(self) -> None:
        for then in self._request.stamps if is_over(self._job) else ():
            now = Stamp.of(then.path)
            if now != then and 0 < now.modified_ns <= self._job.finished * 1e9:
                change = f"{near(then.path)} changed while job {self._job.id} ran"
                self._screen.notice(f"{change}, so tasks may have seen either version")


def near(path: str) -> str:
    """As short as it can be said from here."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def print_value(lookup: Client, screen: Screen, task: TaskView, output: int = 0, known_as: int = 0) -> bool:
    """Text as it is, plain data as JSON, and bytes as they are to a program. False if it could only be summarised.

    `known_as` is the handle for a summary to name, if the value is only a copy of that one.
    """
    on_terminal, handle = terminal.is_terminal(sys.stdout), task.id + output
    value = shown(lookup, task, output)
    if value.error:
        raise ValueMissing(value.error)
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


def task_json(lookup: Client, task: TaskView, request: Request, value: Shown) -> dict[str, Any]:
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


def command_cells(lookup: Client, task: TaskView) -> Shown:
    """What stands for a command's value in a table."""
    streams = {name: text.removesuffix("\n") for name, text in _streams(lookup, task).items()}
    return Shown({"exit_code": task.exit_code, **streams}, error=task.error)


def save_junit(lookup: Client, job: JobRow, request: Request) -> None:
    from clusterctl.cli.views.junit import Case, write_junit

    def case(task: TaskView) -> Case:
        error, (stdout, stderr) = task.error, _streams(lookup, task).values()
        kind, message = (error.type, error_text(error)) if error else (None, None)
        name = task.label(request) or (task_text(task.id) if request.many else job.what)
        return Case(name, task.seconds, task.state, kind, message, stdout, stderr + (error.traceback if error else ""))

    with saving.writing(request.report.junit) as file:
        write_junit(file, job.name or job.what, map(case, lookup.tasks_so_far(job)))


def _streams(lookup: Client, task: TaskView) -> dict[str, str]:
    data = {STDOUT: bytearray(), STDERR: bytearray()}
    for piece in task.last_attempt(lookup.record):
        data[piece.stream] += piece.data
    return {"stdout": data[STDOUT].decode(errors="replace"), "stderr": data[STDERR].decode(errors="replace")}

"""This is all that `submit`, `wait` and `results` show of a job, and the exit status that it comes to."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from clusterctl.base.text import encode
from clusterctl.base.units import format_duration
from clusterctl.cli.views import saving, terminal
from clusterctl.cli.views.failures import Failures
from clusterctl.cli.views.formats import json_line
from clusterctl.cli.views.output import Echo, InOrder, Prefixer, ProgressLine, Solo, Tagged
from clusterctl.cli.views.tasks import activity_json, arguments_json, cells_of, command_json, exit_code, fate, label_of
from clusterctl.cli.views.terminal import Screen
from clusterctl.cli.views.values import ShownValue, fetch, lives_in_runner, preview, shown, summary
from clusterctl.cli.views.wording import counts_text, error_text, higher_limit, usage_text
from clusterctl.client.api import Client, ValueMissing
from clusterctl.client.fields import error_json, invocation_of
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import JobStatus, TaskView
from clusterctl.protocol.ids import handle_text, job_of, task_id, task_text
from clusterctl.protocol.stored import BYTES, DONE, MOVED, REPORT, REPORTED, STDERR, STDOUT, STRANDED, Attachment, Error
from clusterctl.sweep.request import TABLE_FORMATS, NamedFileStamp, Request

_CLASHES_NAMED = 20


class TaskPrinter:
    """This prints tasks that have ended, each in one of several forms."""

    def __init__(self, client: Client, screen: Screen, request: Request, json: bool) -> None:
        self.summarised = False  # Some value is to be had only from the cluster.
        self.shortfall = ""  # Some task has succeeded, but its value is missing for this reason.
        self._client = client
        self._screen = screen
        self._request = request
        self._json = json

    def print_json(self, task: TaskView) -> None:
        line = task_json(self._client, task, self._request, self._shown(task))
        self._screen.write(STDOUT, f"{json_line(line)}\n".encode())

    def print_output(self, task: TaskView) -> None:
        for piece in self._client.printed(task, last_attempt=True):
            self._screen.write(piece.stream, piece.data)

    def print_tagged(self, task: TaskView) -> None:
        is_data = self._request.is_command and not self._json
        lines = Prefixer(lambda stream, data: self._screen.write(stream if is_data else STDERR, data))
        lines.add_all(self._client.printed(task, last_attempt=True), self.tag(task))

    def tag(self, task: TaskView) -> str:
        return label_of(task, self._request) or task_text(task.id)

    def cells(self, task: TaskView) -> ShownValue:
        """Give the task's part of a table."""
        return command_cells(self._client, task) if task.is_command else self._shown(task)

    def _shown(self, task: TaskView) -> ShownValue:
        value = ShownValue(error=task.error) if task.is_command else shown(self._client, task)
        self.summarised |= bool(value.summary)
        if value.error and task.state == DONE:
            self.shortfall = self.shortfall or value.error.message
        return value


class Reporter:
    """This follows one job and reports its results, in the form that its request and the terminal call for."""

    def __init__(
        self,
        client: Client,
        job: JobStatus,
        request: Request,
        json: bool,
        logs: bool = True,
        chosen: Sequence[TaskView] | None = None,
    ) -> None:
        """Without `logs` there are only results: a table for many commands too, and nothing that functions printed."""
        if request.sources.is_stream and job.client:
            raise InvalidRequest(
                f"job {job.id} reads a stream, so only the command that submitted it has its results\n"
                f"`{client.command('logs', job.id)}` shows what its tasks have printed."
            )
        self._client = client
        self._job = job
        self._request = request
        self._json = json
        self._logs = logs
        self._chosen = chosen  # Only these tasks are shown, in this order.
        self._screen = Screen()
        client.notify = self._screen.notice  # What holds the client up must not be written over the progress.
        self._shortfall = ""  # It says why what is shown is not the whole result, though no task may have failed.
        self._printer = TaskPrinter(client, self._screen, request, json)
        self._echoes = self._choose_echoes()

    @property
    def summarised(self) -> bool:
        """Say whether some value is to be had only from the cluster."""
        return self._printer.summarised

    def follow(self, timeout: float | None = None) -> None:
        """Show the job until it is over. This may raise `TimeoutError`."""
        progress = ProgressLine(self._client, self._screen, self._request)
        if self._request.away and not self._job.over:
            self._client.attend(self._job)
        with self._screen:
            for status in self._client.watch(self._job, any(echo.live for echo in self._echoes), timeout):
                for echo in self._echoes:
                    echo.advance()
                sys.stdout.flush()
                progress.show(status)

    def finish(self) -> int:
        """Show the rest, as far as the job has come."""
        self._job = job = self._client.job(self._job.id)
        for task in self._chosen if self._chosen and self._json else ():
            self._printer.print_json(task)
        for echo in self._echoes:
            if not echo.finish():
                command = self._client.command("results", job.id)
                self._shortfall = f"stdout holds output of an attempt that was lost\n`{command}` has the last one's."
        if beside := self._client.collect(job, again=not self._logs):
            self._shortfall = clashes(beside)
        if landed := self._client.came_home(job):
            self._screen.notice(_came_home(landed))
        if self._request.report.junit:
            with self._noting_unsaved():
                save_junit(self._client, job, self._request)
        status = self._finish_many() if self._request.many else self._finish_one()
        self._note_changed_files(set(landed))
        if shortfall := self._any_shortfall():
            self._screen.notice(f"error: {shortfall}")
        return status or int(bool(shortfall))

    def _any_shortfall(self) -> str:
        """A Python client frees its values as it likes."""
        return self._shortfall or ("" if self._job.client else self._printer.shortfall)

    @contextlib.contextmanager
    def _noting_unsaved(self) -> Iterator[None]:
        """The rest of the report is still worth having."""
        try:
            yield
        except saving.Unsaved as error:
            advice = f"Nothing is lost: `{self._client.command('results', self._job.id)}` takes -o and --junit too."
            self._shortfall = f"{error}\n{advice}"

    # While it runs.

    def _choose_echoes(self) -> list[Echo]:
        client, job, request = self._client, self._job, self._request
        if self._chosen is not None:
            return []
        is_data = request.is_command and not self._json
        echoes: list[Echo] = (
            [InOrder(client, job.id, self._printer.print_json, printed=request.is_command)] if self._json else []
        )
        if not request.many:
            if is_data or (self._logs and not request.is_command):
                echoes.insert(0, Solo(client, self._screen, self._only_task(), request.options.retries))
        elif self._logs and request.report.tag:
            # Only a task's last attempt is its output, and which that is cannot be known while it runs.
            exact = is_data and request.options.retries and not terminal.is_terminal(sys.stdout)
            if exact or job.borrows or request.cache or job.over:
                echoes.append(InOrder(client, job.id, self._printer.print_tagged))
            else:
                echoes.append(Tagged(client, self._screen, job.id, self._printer.tag, is_data))
        elif self._logs and is_data:
            echoes.append(InOrder(client, job.id, self._printer.print_output))
        return echoes

    # Many tasks.

    def _finish_many(self) -> int:
        client, job, request, notice = self._client, self._job, self._request, self._screen.notice
        if request.report.output or not (self._json or (request.is_command and self._logs)):
            self._tabulate()
        if job.client:
            notice("a Python client's tasks are listed only while their handles are held")
        counts, more_memory = job.counts, []
        if any(counts[3:]):
            failures = Failures(client.tasks(job.id))
            more_memory = self._more_memory() if "memory" in failures.kinds else []
            counts = counts if job.client else failures.counts
            for line in failures.lines(client, request):
                notice(line)
        if job.over and job.peak_bytes:
            notice(usage_text(job, request.options.memory))
        took = f" in {format_duration(job.finished - job.created)}" if job.over else ", so it is not finished"
        output = "" if self._any_shortfall() else request.report.output
        saved = f"; the table is in {near(output)}" if output else ""
        cached = sum(job_of(task.id) != job.id for task in client.tasks(job.id)) if self._uses_cache() else 0
        notice(f"job {job.id}: {counts_text(counts)}{f' ({cached:,} cached)' * bool(cached)}{took}{saved}")
        if job.over and job.state != DONE and request.folder and not job.parent:
            logs = f"`{client.command('logs', job.id, '--failed')}` shows the failed logs.\n" if counts[3] else ""
            notice(f"Next:\n{logs}`{client.command('retry', job.id, *more_memory)}` runs what has not succeeded.")
        return int(job.state != DONE)

    def _more_memory(self) -> list[str]:
        """Give the option for a retry of tasks that went over their --memory."""
        limit = self._request.options.memory
        return ["--memory", higher_limit(self._job, limit)] if limit and self._request.folder else []

    def _uses_cache(self) -> bool:
        return self._request.cache and bool(self._job.borrows)

    def _tabulate(self) -> None:
        from clusterctl.cli.views.table import Table

        client, report = self._client, self._request.report
        with self._noting_unsaved(), Table(self._request.columns) as table:
            for task in self._chosen or client.tasks(self._job.id, printed=self._request.is_command):
                table.add(task, self._printer.cells(task))
            if report.output:
                table.save(report.output, report.verbatim)
            else:
                table.print(report.verbatim)

    # One task.

    def _only_task(self) -> TaskView:
        return self._client.task(task_id(self._job.id, 1))

    def _finish_one(self) -> int:
        task, output = self._only_task(), self._request.report.output
        if task.is_command and output:
            self._tabulate()
        if task.error:
            return self._explain(task, task.error)
        if not task.settled:
            self._screen.notice(f"job {self._job.id} is {task.state}, so it has no result yet")
            return 1
        if self._uses_cache():
            self._screen.notice(f"job {self._job.id}: cached, so this is the result of task {task_text(task.id)}")
        try:
            if output and not task.is_command:
                self._save_value(task, output)
            elif not self._json and not task.is_command:
                self._printer.summarised = not print_value(self._client, self._screen, task)
        except (ValueMissing, InvalidRequest) as problem:
            self._shortfall, self._printer.summarised = str(problem), True
        return 0

    def _save_value(self, task: TaskView, path: str) -> None:
        if task.is_freed():
            raise InvalidRequest(f"handle {handle_text(task.id)} was freed")
        value = task.values[0]
        if saving.extension(path) in TABLE_FORMATS and value.type not in ("str", "bytes") and value.shape is None:
            self._tabulate()
        else:
            with self._noting_unsaved():
                saving.save(fetch(self._client, task.id, value), path)
                self._printer.summarised = False

    def _explain(self, task: TaskView, error: Error) -> int:
        client = self._client
        exited = task.is_command and error.kind == "exited" and error.status
        spoke = exited and any(piece.stream == STDERR for piece in client.printed(task, last_attempt=True))
        if error.traceback:
            self._screen.write(STDERR, f"{terminal.harmless(error.traceback).rstrip()}\n".encode())
        advises = "\n" in error.message
        if not spoke or advises or self._json or self._screen.redraws:  # Otherwise the command's stderr stays its own.
            where = f" on {task.node}" if task.node and task.attempts else ""
            tries = f" after {task.attempts} attempts" if task.attempts > 1 else ""
            how = f"did not run, since {task_text(error.task)} failed" if error.derived else fate(task) + where + tries
            when = ", once that job has been retried" if error.derived and self._job.after else ""
            again = (
                f"\n`{client.command('retry', self._job.id)}` runs it again{when}." if error.kind == "cancelled" else ""
            )
            if error.kind == "memory" and not error.derived and (more := self._more_memory()):
                again = f"\n`{client.command('retry', self._job.id, *more)}` runs it with a higher limit."
            self._screen.notice(f"error: task {task_text(task.id)} {how}: {error_text(error)}{again}")
        if error.kind == "timeout" and not error.derived:
            return 124
        return (task.is_command and error.status) or 1

    def _note_changed_files(self, own: set[str]) -> None:
        for then in self._request.stamps if self._job.over and self._request.is_command else ():
            now = NamedFileStamp.of(then.path)
            if (
                now != then
                and then.path not in own
                and self._could_start() < now.modified_ns / 1e9 <= self._job.finished
            ):
                change = f"{near(then.path)} changed while job {self._job.id} ran"
                self._screen.notice(f"{change}, so tasks may have seen either version")

    def _could_start(self) -> float:
        """Give the time at which the jobs that this one comes after had ended. They are meant to change its files."""
        with contextlib.suppress(InvalidRequest):
            return max((self._client.job(id).finished for id in self._job.after), default=0)
        return 0


def near(path: str) -> str:
    """Spell a path as short as it can be said from here."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def print_value(client: Client, screen: Screen, task: TaskView, output: int = 0, known_as: int = 0) -> bool:
    """Print text as it is, plain data as JSON, and bytes only to a program. Give false after a mere summary.

    `known_as` is the handle for a summary to name, if the value is only a copy of that one.
    """
    on_terminal, handle = terminal.is_terminal(sys.stdout), task.id + output
    value = shown(client, task, output)
    if value.error:
        raise ValueMissing(value.error)
    whole = task.values[output]
    if whole.form == BYTES and not on_terminal:
        sys.stdout.buffer.write(fetch(client, handle, whole).parts[0])
        return True
    if value.summary:
        text = terminal.harmless("\n".join(filter(None, (summary(known_as or handle, whole), preview(whole)))))
    else:
        text = value.data if isinstance(value.data, str) else json_line(value.data)
    text = terminal.harmless(text) if on_terminal else text
    screen.write(STDOUT, encode(text if text.endswith("\n") else f"{text}\n"))
    if value.summary and not lives_in_runner(whole):
        name = f"value.{saving.suited_extension(whole.form)}"
        command = client.command("get", handle_text(known_as or handle), "-o", name)
        screen.notice(f"`{command}` saves it.")
    return not value.summary


def task_json(client: Client, task: TaskView, request: Request, value: ShownValue) -> dict[str, Any]:
    invocation = invocation_of(task)
    line = {
        "id": task_text(task.id),
        "state": task.state,
        "args": arguments_json(invocation, cells_of(task), request),
        "value": value.data,
        "handle": handle_text(task.id),
        "error": error_json(value.error),
        "node": task.node or None,
        "attempts": task.attempts,
        "seconds": task.seconds,
        **activity_json(task),
    }
    if not task.is_command:
        return line
    return line | {"command": command_json(invocation), "exit_code": exit_code(task), **_streams(client, task)}


def command_cells(client: Client, task: TaskView) -> ShownValue:
    """Give what stands for a command's value in a table."""
    streams = {name: text.removesuffix("\n") for name, text in _streams(client, task).items()}
    return ShownValue({"exit_code": exit_code(task), **streams}, error=task.error)


def save_junit(client: Client, job: JobStatus, request: Request) -> None:
    from xml.etree.ElementTree import Element

    from clusterctl.cli.views.junit import Case, Reports, write_junit

    def own_case(task: TaskView) -> Case:
        error, (stdout, stderr) = task.error, _streams(client, task).values()
        kind, message = (error.type, error_text(error)) if error else (None, None)
        name = label_of(task, request) or (task_text(task.id) if request.many else job.what)
        earlier = [event.error for event in task.failed_attempts if event.error and event.what not in (STRANDED, MOVED)]
        flakes = [(each.type, error_text(each)) for each in earlier if task.state == DONE]
        stderr += error.traceback if error else ""
        return Case(name, task.seconds, task.state, kind, message, stdout, stderr, flakes)

    def attempts(task: TaskView) -> tuple[list[Attachment], Sequence[Attachment]]:
        """Give the reports of the attempts that were given up, and those of the last."""
        by_run = client.attachments(task.id, REPORTED)
        given_up = max((event.run for event in task.failed_attempts), default=0)
        last = by_run.pop(max(by_run)) if by_run and max(by_run) > given_up else ()
        return [report for reports in by_run.values() for report in reports], last

    tasks = client.tasks(job.id, printed=True)
    cases: Iterable[Case | Element] = map(own_case, tasks)
    if any(output.role == REPORT for output in request.extras):
        reports = Reports((*attempts(task), task.state != DONE) for task in client.tasks(job.id))
        cases = (case for task in tasks for case in reports.cases(own_case(task), attempts(task)[1]))
        if job.over and not reports.found:
            client.notify("--junit-from: no task wrote a report there, so --junit has only the tasks themselves")
        for path, problem in reports.unreadable.items():
            client.notify(f"--junit-from: {near(path)} is left out, since it is not XML: {problem}")
    with saving.writing(request.report.junit) as file:
        write_junit(file, job.name or job.what, cases)


def _streams(client: Client, task: TaskView) -> dict[str, str]:
    data = {STDOUT: bytearray(), STDERR: bytearray()}
    for piece in client.printed(task, last_attempt=True):
        data[piece.stream] += piece.data
    return {"stdout": data[STDOUT].decode(errors="replace"), "stderr": data[STDERR].decode(errors="replace")}


def clashes(paths: list[str]) -> str:
    names = [near(path) for path in paths[:_CLASHES_NAMED]]
    more = [f"and {len(paths) - len(names):,} more"] if len(paths) > len(names) else []
    problem = "what has changed here, or on another host, was not overwritten, and the job's version lies beside it:"
    advice = "Keep either or both. If tasks wrote the same names, --into gives each a folder of its own."
    return "\n".join([problem, *names, *more, advice])


def _came_home(paths: list[str]) -> str:
    """Sum files up by the folders, within the current one, that they lie in."""
    tops = Counter(
        name.partition("/")[0] + "/" if "/" in name and not name.startswith(("/", "..")) else name
        for name in map(near, paths)
    )
    names = ", ".join(top for top, _ in tops.most_common(3)) + (f" and {len(tops) - 3:,} more" if len(tops) > 3 else "")
    return f"{len(paths):,} {'file' if len(paths) == 1 else 'files'} came home: {terminal.harmless(names)}"

"""The report of a job by `submit`, `wait` and `results`, and the exit status that it comes to.

`Reporter` only takes the steps in order. `echoes.py` shows output as it comes, `printing.py` and `table.py` give the
results their form, `saving.py` and `junit_job.py` write files, and `endings.py` has the closing words.

The exit status is 0 only if every task has succeeded and the user has the whole result. A file that cannot be written,
or a value that is lost, is not raised at once, since the rest of the report is still worth having. It is noted as a
*shortfall*, which is printed last and makes the status 1.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from clusterctl.cli.views import endings, saving
from clusterctl.cli.views.echoes import echoes_for
from clusterctl.cli.views.printing import TaskPrinter, print_value
from clusterctl.cli.views.progress import ProgressLine
from clusterctl.cli.views.values import fetch
from clusterctl.client.api import Client, ValueMissing
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import JobStatus, TaskView
from clusterctl.protocol.ids import handle_text, task_id, task_text
from clusterctl.protocol.stored import DONE
from clusterctl.sweep.request import TABLE_FORMATS, Request


class Reporter:
    """Follows one job and reports its results."""

    def __init__(
        self,
        client: Client,
        job: JobStatus,
        request: Request,
        *,
        json: bool,
        logs: bool = True,
        chosen: Sequence[TaskView] | None = None,
    ) -> None:
        """Without `logs` there are only results: a table for many commands too, and nothing that functions printed.

        If some tasks are `chosen`, only those are shown, in that order.
        """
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
        self._chosen = chosen
        self._shortfall = ""
        self.printer = TaskPrinter(client, request, json=json)
        self._screen = self.printer.screen
        self._echoes = echoes_for(client, job, self.printer, logs=logs) if chosen is None else []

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
        """Show the rest, as far as the job has come, and give the exit status."""
        client, request = self._client, self._request
        self._job = job = client.job(self._job.id)
        if self._json:
            for task in self._chosen or ():
                self.printer.print_json(task)
        for echo in self._echoes:
            if not echo.finish():
                command = client.command("results", job.id)
                self._shortfall = f"stdout holds output of an attempt that was lost\n`{command}` has the last one's."
        if conflicts := client.collect(job, again=not self._logs):
            self._shortfall = endings.conflicts_text(conflicts)
        if landed := client.came_home(job):
            self._screen.notice(endings.landed_text(landed))
        if request.report.junit:
            from clusterctl.cli.views.junit_job import save_junit

            with self._noting_unsaved():
                save_junit(client, job, request)
        status = self._finish_many() if request.many else self._finish_one()
        for line in endings.changed_files(client, job, request, set(landed)):
            self._screen.notice(line)
        if shortfall := self._any_shortfall():
            self._screen.notice(f"error: {shortfall}")
            return status or 1
        return status

    def _any_shortfall(self) -> str:
        if self._job.client:  # A Python client frees its values as it likes, so a missing one is no fault.
            return self._shortfall
        return self._shortfall or self.printer.missing_value

    @contextlib.contextmanager
    def _noting_unsaved(self) -> Iterator[None]:
        try:
            yield
        except saving.Unsaved as error:
            advice = f"Nothing is lost: `{self._client.command('results', self._job.id)}` takes -o and --junit too."
            self._shortfall = f"{error}\n{advice}"

    def _finish_many(self) -> int:
        request = self._request
        is_shown_already = self._json or (request.is_command and self._logs)
        if request.report.output or not is_shown_already:
            self._tabulate()
        table = "" if self._any_shortfall() else request.report.output
        for line in endings.job_summary(self._client, self._job, request, table):
            self._screen.notice(line)
        return 0 if self._job.state == DONE else 1

    def _finish_one(self) -> int:
        job, output = self._job, self._request.report.output
        task = self._client.task(task_id(job.id, 1))
        if task.is_command and output:
            self._tabulate()
        if task.error:
            return endings.report_failure(self._client, job, self.printer, task, task.error)
        if not task.settled:
            self._screen.notice(f"job {job.id} is {task.state}, so it has no result yet")
            return 1
        if self._request.cache and job.borrows:
            self._screen.notice(f"job {job.id}: cached, so this is the result of task {task_text(task.id)}")
        if task.is_command:
            return 0
        try:
            if output:
                self._save_value(task, output)
            elif not self._json:
                self.printer.summarised = not print_value(self._client, self._screen, task)
        except (ValueMissing, InvalidRequest) as problem:
            self._shortfall, self.printer.summarised = str(problem), True
        return 0

    def _tabulate(self) -> None:
        from clusterctl.cli.views.table import Table

        with self._noting_unsaved(), Table(self._request.columns) as table:
            for task in self._chosen or self._client.tasks(self._job.id, printed=self._request.is_command):
                table.add(task, self.printer.cells(task))
            table.write(self._request.report)

    def _save_value(self, task: TaskView, path: str) -> None:
        if task.is_freed():
            raise InvalidRequest(f"handle {handle_text(task.id)} was freed")
        value = task.values[0]
        if saving.extension(path) in TABLE_FORMATS and value.type not in ("str", "bytes") and value.shape is None:
            self._tabulate()
        else:
            with self._noting_unsaved():
                saving.save(fetch(self._client, task.id, value), path)
                self.printer.summarised = False

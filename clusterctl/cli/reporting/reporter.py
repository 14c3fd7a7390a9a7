"""All that `submit`, `wait` and `results` show of a job, and the exit status that it comes to."""

import contextlib
import sys
from collections.abc import Iterator

from clusterctl.cli import terminal
from clusterctl.cli.formats import json_line
from clusterctl.cli.reporting import results, saving
from clusterctl.cli.reporting.echoes import Echo, InOrder, Prefixer, Solo, Tagged
from clusterctl.cli.reporting.failures import Failures
from clusterctl.cli.reporting.lookup import Lookup, is_over, state_of
from clusterctl.cli.reporting.progress import ProgressLine, watch
from clusterctl.cli.reporting.screen import Screen
from clusterctl.cli.reporting.tasks import STDERR, STDOUT, Task, fate
from clusterctl.cli.reporting.values import Missing, Shown, fetch, shown
from clusterctl.cli.request import TABLE_FORMATS, Request, Stamp
from clusterctl.cli.wording import counts_text, error_text
from clusterctl.core.rows import JobRow
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.ids import handle_text, task_id, task_text
from clusterctl.protocol.units import format_duration
from clusterctl.protocol.work import DONE, Error


class Reporter:
    def __init__(self, lookup: Lookup, job: JobRow, request: Request, json: bool, logs: bool = True) -> None:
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
                results.save_junit(self._lookup, job, self._request)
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

    def _print_json(self, task: Task) -> None:
        line = results.task_json(self._lookup, task, self._request, self._shown(task))
        self._screen.write(STDOUT, f"{json_line(line)}\n".encode())

    def _print_output(self, task: Task) -> None:
        for piece in task.last_attempt(self._lookup.record):
            self._screen.write(piece.stream, piece.data)

    def _print_tagged(self, task: Task) -> None:
        is_data = self._request.is_command and not self._json
        lines = Prefixer(lambda stream, data: self._screen.write(stream if is_data else STDERR, data))
        lines.add_all(task.last_attempt(self._lookup.record), self._tag(task))

    def _tag(self, task: Task) -> str:
        return task.label(self._request) or task_text(task.id)

    def _shown(self, task: Task) -> Shown:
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
        saved = f"; the table is in {results.near(output)}" if output else ""
        notice(f"job {job.id}: {counts_text(counts)}{took}{saved}")
        if is_over(job) and state_of(job) != DONE and request.folder:
            logs = f"`{lookup.command('logs', job.id, '--failed')}` shows the failed logs.\n" if counts[3] else ""
            notice(f"Next:\n{logs}`{lookup.command('retry', job.id)}` runs what has not succeeded.")
        return int(state_of(job) != DONE)

    def _tabulate(self) -> None:
        from clusterctl.cli.reporting.table import Table

        lookup, report = self._lookup, self._request.report
        with self._noting_unsaved(), Table(self._request.columns) as table:
            for task in lookup.tasks_so_far(self._job):
                table.add(task, results.command_cells(lookup, task) if task.is_command else self._shown(task))
            if report.output:
                table.save(report.output, report.verbatim)
            else:
                table.print(report.verbatim)

    # One task.

    def _only_task(self) -> Task:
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
                self.summarised = not results.print_value(self._lookup, self._screen, task)
        except (Missing, InvalidRequest) as problem:
            self._shortfall, self.summarised = str(problem), True
        return 0

    def _save_value(self, task: Task, path: str) -> None:
        if task.is_freed():
            raise InvalidRequest(f"handle {handle_text(task.id)} was freed")
        value = task.progress.values[0]
        if saving.extension(path) in TABLE_FORMATS and value.type not in ("str", "bytes") and value.shape is None:
            self._tabulate()
        else:
            with self._noting_unsaved():
                saving.save(fetch(self._lookup, task.id, value), path)
                self.summarised = False

    def _explain(self, task: Task, error: Error) -> int:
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
                change = f"{results.near(then.path)} changed while job {self._job.id} ran"
                self._screen.notice(f"{change}, so tasks may have seen either version")

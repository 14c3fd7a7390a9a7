"""What `--follow` and `--pipe` show: each task once, in input order, since afterwards it is forgotten."""

import sys
import time
from collections import Counter

from clusterctl.base.units import format_duration
from clusterctl.batch.streaming import StreamJob
from clusterctl.cli.views.endings import conflicts_text
from clusterctl.cli.views.printing import TaskPrinter
from clusterctl.cli.views.progress import ProgressLine
from clusterctl.cli.views.table import Table
from clusterctl.cli.views.tasks import label_of
from clusterctl.cli.views.wording import counts_text, error_text
from clusterctl.client.api import Client
from clusterctl.protocol.client import JobStatus, TaskView
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.stored import DONE, FAILED, STATES
from clusterctl.sweep.request import Request


class StreamReporter:
    """Follows a stream's job to its end."""

    def __init__(self, client: Client, job: StreamJob, request: Request, *, json: bool) -> None:
        self._client = client
        self._job = job
        self._request = request
        self._json = json
        self._printer = TaskPrinter(client, request, json=json)
        self._screen = self._printer.screen
        self._has_table = bool(request.report.output) or not (json or request.is_command)
        self._began = time.monotonic()
        self._states: Counter[str] = Counter()

    def run(self) -> int:
        """Give the exit status. After an interrupt, the table still has the rows that were shown."""
        with self._job, Table(self._request.columns) as table:
            try:
                with self._screen:
                    self._follow(table)
            finally:
                if self._has_table:
                    table.write(self._request.report)
        return self._conclude()

    def _follow(self, table: Table) -> None:
        progress = ProgressLine(self._client, self._screen, self._request)
        if self._request.away:
            self._client.attend(self._job.opened)
        for status in self._job.watch():
            for task in self._job.settled():
                self._show(task, table)
            sys.stdout.flush()
            progress.show(self._without_blocks(status))

    def _without_blocks(self, status: JobStatus) -> JobStatus:
        """Leave out of the counts the tasks that only hold a block of --pipe."""
        counts = dict(zip(STATES, status.counts, strict=True))
        counts[DONE] = max(self._states[DONE], counts[DONE] - self._job.blocks)
        return status._replace(counts=list(counts.values()), seconds_left=None)

    def _show(self, task: TaskView, table: Table) -> None:
        self._states[task.state] += 1
        if self._json:
            self._printer.print_json(task)
        if self._request.report.tag:
            self._printer.print_tagged(task)
        elif self._printer.stdout_is_result:
            self._printer.print_output(task)
        if self._has_table:
            table.add(task, self._printer.cells(task))
        if task.error and task.state == FAILED:
            label = f" ({text})" if task.node and (text := label_of(task, self._request)) else ""
            where = f" on {task.node}" if task.node else ""
            problem = f"task {task_text(task.id)}{label} failed{where}: {error_text(task.error)}"
            self._screen.notice(f"{problem}\n{task.error.traceback}")

    def _conclude(self) -> int:
        job, notice = self._job.opened, self._screen.notice
        conflicts = (
            [] if job.parent else self._client.collect(job)
        )  # The outermost job answers for its children's files.
        problems = [conflicts_text(conflicts)] if conflicts else []
        if self._job.shortfall:
            problems.append(f"the rest of the input was not run: {self._job.shortfall}")
        counts = counts_text([self._states[state] for state in STATES])
        notice(f"job {job.id}: {counts} in {format_duration(time.monotonic() - self._began)}")
        if self._printer.missing_value:
            problems.append(self._printer.missing_value)
        for problem in problems:
            notice(f"error: {problem}")
        return 1 if problems or self._states.total() > self._states[DONE] else 0

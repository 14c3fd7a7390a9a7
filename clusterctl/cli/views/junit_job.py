"""The `--junit` file of a job, made of its tasks and the reports that they wrote. `junit.py` has the format."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from clusterctl.cli.views import saving
from clusterctl.cli.views.junit import Case, Reports, write_junit
from clusterctl.cli.views.output import printed_text
from clusterctl.cli.views.tasks import label_of
from clusterctl.cli.views.wording import error_text, near
from clusterctl.client.api import Client
from clusterctl.protocol.client import JobStatus, TaskView
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.stored import DONE, MOVED, REPORT, REPORTED, STRANDED, Attachment
from clusterctl.sweep.request import Request


def save_junit(client: Client, job: JobStatus, request: Request) -> None:
    def own_case(task: TaskView) -> Case:
        return _case(client, task, label_of(task, request) or (task_text(task.id) if request.many else job.what))

    tasks = client.tasks(job.id, printed=True)
    cases: Iterable[Case | Element] = map(own_case, tasks)
    if any(output.role == REPORT for output in request.extras):
        reports = Reports((*_reports_of(client, task), task.state != DONE) for task in client.tasks(job.id))
        cases = (case for task in tasks for case in reports.cases(own_case(task), _reports_of(client, task)[1]))
        if job.over and not reports.found:
            client.notify("--junit-from: no task wrote a report there, so --junit has only the tasks themselves")
        for path, problem in reports.unreadable.items():
            client.notify(f"--junit-from: {near(path)} is left out, since it is not XML: {problem}")
    with saving.writing(request.report.junit) as file:
        write_junit(file, job.name or job.what, cases)


def _case(client: Client, task: TaskView, name: str) -> Case:
    stdout, stderr = printed_text(client, task).values()
    if error := task.error:
        return Case(name, task.seconds, task.state, error.type, error_text(error), stdout, stderr + error.traceback)
    earlier = [event.error for event in task.failed_attempts if event.error and event.what not in (STRANDED, MOVED)]
    flakes = [(each.type, error_text(each)) for each in earlier if task.state == DONE]
    return Case(name, task.seconds, task.state, stdout=stdout, stderr=stderr, flakes=flakes)


def _reports_of(client: Client, task: TaskView) -> tuple[list[Attachment], Sequence[Attachment]]:
    """Give the reports of the attempts that were given up, and those of the last."""
    by_run = client.attachments(task.id, REPORTED)
    given_up = max((event.run for event in task.failed_attempts), default=0)
    last = by_run.pop(max(by_run)) if by_run and max(by_run) > given_up else ()
    return [report for reports in by_run.values() for report in reports], last

"""The `why` command."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import typer

from clusterctl.base.files import tail
from clusterctl.base.units import format_duration
from clusterctl.cli.options import ClusterName, Json
from clusterctl.cli.suggestions import complete_ids
from clusterctl.cli.views import terminal
from clusterctl.cli.views.failures import Failures, log_end
from clusterctl.cli.views.progress import waiting_reasons
from clusterctl.cli.views.tasks import TaskView, event_text, fate
from clusterctl.cli.views.terminal import counted
from clusterctl.cli.views.values import handle_json
from clusterctl.cli.views.wording import clock, counts_text, error_text, indented, origin
from clusterctl.client.api import Client, Daemon, daemon, is_over, state_of
from clusterctl.client.fields import error_json
from clusterctl.core.rows import JobRow
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.ids import task_id, task_text
from clusterctl.protocol.model import CANCELLED, DONE, FAILED, RUNNING, WAITING
from clusterctl.sweep.request import Request

_WAITERS_ASKED = 1000
_STANDING = {
    WAITING: "is waiting",
    RUNNING: "is running",
    DONE: "is done",
    FAILED: "failed",
    CANCELLED: "was cancelled",
}
_LINES = 10  # Of any one list.


def why(
    id: Annotated[
        str, typer.Argument(metavar="ID", help="A job, a task, a node or `head`.", autocompletion=complete_ids)
    ],
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Explain why a job, task or node is waiting, failed, ran again or was dropped.

    $ clusterctl why last
    $ clusterctl why lab3
    """
    with Client(ClusterFolder.named(cluster)) as lookup:
        name: int | str = id
        error = None
        if lookup.is_daemon(id):
            node = daemon(lookup, id)
            state, lines = node.state, list(_of_daemon(node))
        else:
            job, task, _ = lookup.find(id)
            job, request = job if task else lookup.recounted(job), lookup.request(job)
            name, state = (task_text(task.id), task.state) if task else (job.id, state_of(job))
            task = task or (None if request.many else lookup.task(task_id(job.id, 1)))
            lines = list(_of_task(lookup, task, request) if task else _of_job(lookup, job, request))
            error = task.error if task else None
            if state in (WAITING, RUNNING) and (status := lookup.status()) and status.trouble:
                lines.append(f"the head {status.trouble}; nothing moves until it can")
    if json:
        terminal.print_json({"id": name, "state": state, "why": "\n".join(lines), "error": error_json(error)})
    else:
        print(terminal.harmless("\n".join(lines)))


def _of_job(lookup: Client, job: JobRow, request: Request) -> Iterator[str]:
    yield f"job {job.id} ({job.what}) {_STANDING[state_of(job)]}: {counts_text(job.counts)}"
    if job.open:
        yield f"its Python client, process {job.owner[0]}, may submit more"
    if not is_over(job):
        yield from _waiters(lookup, job)
    again: dict[str, list[int]] = {}

    def noting(tasks: Iterator[TaskView]) -> Iterator[TaskView]:
        for task in tasks:
            for what in dict.fromkeys(map(event_text, task.history)):
                again.setdefault(what, []).append(task.id)
            yield task

    yield from Failures(noting(lookup.tasks_so_far(job))).lines(lookup.record, request)
    for what, ids in sorted(again.items(), key=lambda group: -len(group[1]))[:_LINES]:
        yield f"{_some(ids)}: {what}"


def _waiters(lookup: Client, job: JobRow) -> Iterator[str]:
    if not lookup.folder.head():
        yield str(lookup.folder.absence())
        return
    reasons = waiting_reasons(lookup, job, _WAITERS_ASKED)
    groups = Counter(reasons.values()).most_common(_LINES)
    for reason, _ in groups:
        yield f"{_some([id for id, own in reasons.items() if own == reason])} waiting: {reason}"
    if (rest := job.counts[0] - sum(size for _, size in groups)) > 0:
        yield f"{counted(rest, 'task')} waiting behind {'those' if groups else 'others'}"


def _some(ids: list[int]) -> str:
    names = ", ".join(map(task_text, ids[:3]))
    return f"task {names}" if len(ids) == 1 else f"{len(ids):,} tasks ({names}{', ...' * (len(ids) > 3)})"


def _of_task(lookup: Client, task: TaskView, request: Request) -> Iterator[str]:
    label, error = task.label(request), task.error
    name = f"task {task_text(task.id)}" + (f" ({label})" if label else "")
    took = format_duration(task.seconds or 0)
    if task.state == WAITING:
        yield f"{name} is waiting: {_waiting_reason(lookup, task)}"
    elif task.state == RUNNING:
        reason = f", but {task.live.reason}" if task.live and task.live.reason else ""
        yield f"{name} has been running on {task.node} for {took}{reason}"
    elif error is None:
        yield f"{name} is done" + (f": it ran on {task.node} for {took}" if task.attempts else "")
    elif error.derived:
        yield f"{name} {fate(task)} as a result of {origin(error)}: {error_text(error)}"
    else:
        where = f" on {task.node} after {took}" if task.attempts else ""
        yield f"{name} {fate(task)}{where}: {error_text(error)}"
    if task.id != task.own.id:
        yield f"task {task_text(task.own.id)} shares that outcome, since its arguments are equal"
    if task.history:
        yield f"it ran {counted(task.attempts, 'time')}:"
        yield from indented(f"{clock(event.at)}  {event_text(event)}" for event in task.history[-_LINES:])
    for output in range(task.outputs) if task.state == DONE else ():
        if (handle := handle_json(lookup, task, output))["state"] != "ready":
            cause = handle["error"]["message"].removeprefix("lost because ") if handle["error"] else ""
            yield f"its value {handle['id']} was {handle['state']}" + (f" because {cause}" if cause else "")
    if error and (end := log_end(lookup.record, task)):
        yield "its log ends:"
        yield from indented(end, "  | ")
    if error:
        yield from indented([error.traceback])


def _waiting_reason(lookup: Client, task: TaskView) -> str:
    if not lookup.folder.head():
        return str(lookup.folder.absence())
    return (task.live and task.live.reason) or "earlier tasks of its job come first"


def _of_daemon(node: Daemon) -> Iterator[str]:
    yield f"{node.name} is {node.state}" + (f": {node.reason}" if node.reason else "")
    if node.restarts:
        yield f"it was restarted {counted(node.restarts, 'time')}"
    yield from indented(f"{clock(notice.at)}  {notice.text}" for notice in node.history[-_LINES:])
    if node.state != "healthy" and (end := tail(node.log)):
        yield "its log ends:"
        yield from indented([end], "  | ")

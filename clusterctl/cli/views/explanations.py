"""What `why` says of a job, a task or a node."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from clusterctl.base.units import format_duration
from clusterctl.cli.views.failures import Failures
from clusterctl.cli.views.jobs import count_of
from clusterctl.cli.views.nodes import Daemon, describe_daemon
from clusterctl.cli.views.output import log_end
from clusterctl.cli.views.tasks import event_text, label_of
from clusterctl.cli.views.terminal import counted
from clusterctl.cli.views.wording import (
    STATE_PHRASES,
    clock,
    counts_text,
    error_text,
    first_few,
    indented,
    origin,
    usage_text,
)
from clusterctl.client.api import Client
from clusterctl.client.fields import handle_state, loss_of
from clusterctl.protocol.client import JobStatus, TaskView
from clusterctl.protocol.ids import handle_text, job_of, task_id, task_text
from clusterctl.protocol.stored import DONE, RERUN, RUNNING, WAITING, Error
from clusterctl.sweep.request import Request

_WAITERS_ASKED = 1000
_LINES = 10  # No list is longer than this.
_LOG_END_BYTES = 8192


class Explanation(NamedTuple):
    """What `why` has to say of an id."""

    id: int | str
    state: str
    lines: list[str]
    error: Error | None = None


def explain(client: Client, id: str) -> Explanation:
    if client.is_daemon(id):
        node = describe_daemon(client, id)
        return Explanation(id, node.state, list(_of_daemon(client, id, node)))
    job, task, _ = client.find(id)
    request = client.request(job)
    name, state = (task_text(task.id), task.state) if task else (job.id, job.state)
    task = task or (None if request.many else client.task(task_id(job.id, 1)))
    lines = list(_of_task(client, task, request) if task else _of_job(client, job, request))
    if state in (WAITING, RUNNING) and (status := client.status()) and status.trouble:
        lines.append(f"the head {status.trouble}; nothing moves until it can")
    return Explanation(name, state, lines, task.error if task else None)


def _of_job(client: Client, job: JobStatus, request: Request) -> Iterator[str]:
    standing = "is paused" if job.steering.paused and not job.over else STATE_PHRASES[job.state]
    yield f"job {job.id} ({job.what}) {standing}: {counts_text(job.counts)}"
    if usage := usage_text(job, request.options.memory):
        yield usage
    if job.open:
        yield f"its Python client, process {job.client}, may submit more"
        silent = [node.name for node in status.nodes if node.state == "suspect"] if (status := client.status()) else []
        if silent:
            yield f"its quick calls wait for {', '.join(silent)}, if they are there, until that answers or is given up"
    if not job.over:
        if job.transfer:
            yield job.transfer
        yield from _waiters(client, job)
    events: dict[str, list[int]] = {}  # The tasks to which each has happened, noted in the one pass over them all.

    def noting(tasks: Iterator[TaskView]) -> Iterator[TaskView]:
        for task in tasks:
            for what in dict.fromkeys(map(event_text, task.history)):
                events.setdefault(what, []).append(task.id)
            if request.cache and job_of(task.id) != job.id:
                events.setdefault("cached, since nothing that they used has changed", []).append(task.listed_as)
            if request.cache and task.id == task.listed_as and (reason := _why_not_cached(client, task)):
                events.setdefault(f"not cached: {reason}", []).append(task.id)
            yield task

    # An unfinished job may have a million tasks that the head has not even looked at.
    tasks = itertools.islice(client.tasks(job.id), None if job.over or job.client else job.fed)
    yield from Failures(noting(tasks)).lines(client, request)
    for what, ids in sorted(events.items(), key=lambda group: -len(group[1]))[:_LINES]:
        yield f"{_tasks_text(ids)}: {what}"


def _waiters(client: Client, job: JobStatus) -> Iterator[str]:
    if not client.address.has_head():
        yield str(client.address.absence())
        return
    reasons = client.waiting_reasons(job, _WAITERS_ASKED)
    groups = Counter(reasons.values()).most_common(_LINES)
    for reason, _ in groups:
        yield f"{_tasks_text([id for id, own in reasons.items() if own == reason])} waiting: {reason}"
    if (rest := count_of(job, WAITING) - sum(size for _, size in groups)) > 0:
        yield f"{counted(rest, 'task')} waiting behind {'those' if groups else 'others'}"


def _tasks_text(ids: list[int]) -> str:
    names = first_few(list(map(task_text, ids)), 3, ", ...")
    return f"task {names}" if len(ids) == 1 else f"{len(ids):,} tasks ({names})"


def _of_task(client: Client, task: TaskView, request: Request) -> Iterator[str]:
    label, error = label_of(task, request), task.error
    name = f"task {task_text(task.id)}" + (f" ({label})" if label else "")
    took = format_duration(task.seconds or 0)
    if task.state == WAITING:
        yield f"{name} is waiting: {_waiting_reason(client, task)}"
    elif task.state == RUNNING:
        reason = f", but {task.reason}" if task.reason else ""
        yield f"{name} has been running on {task.node} for {took}{reason}"
    elif error is None:
        yield f"{name} is done" + (f": it ran on {task.node} for {took}" if task.attempts else "")
    elif error.derived:
        yield f"{name} {STATE_PHRASES[task.state]} as a result of {origin(error)}: {error_text(error)}"
    else:
        where = f" on {task.node} after {took}" if task.attempts else ""
        yield f"{name} {STATE_PHRASES[task.state]}{where}: {error_text(error)}"
    if task.id != task.listed_as:
        since = "nothing that it used has changed" if request.cache else "its arguments are equal"
        yield f"task {task_text(task.listed_as)} shares that outcome, since {since}"
    elif request.cache and (reason := _why_not_cached(client, task)):
        yield f"it was not cached: {reason}"
    if task.attempts:
        later = itertools.takewhile(lambda job: job.id > job_of(task.id), client.jobs())
        for job in reversed([job for job in later if job.parent == task.id][:_LINES]):
            yield f"its children are job {job.id}: {counts_text(job.counts)}"
    if task.history:
        yield f"it ran {counted(task.attempts, 'time')}, and on the way:"
        yield from indented(f"{clock(event.at)}  {event_text(event)}" for event in task.history[-_LINES:])
    if task.state == DONE:
        yield from _missing_values(task)
    if error:
        if end := log_end(client, task):
            yield "its log ends:"
            yield from indented(end, "  | ")
        yield from indented([error.traceback])


def _missing_values(task: TaskView) -> Iterator[str]:
    for output in range(task.outputs):
        name, state = handle_text(task.id + output), handle_state(task, output)[0]
        if state == "lost":
            loss = loss_of(task)
            cause = loss.error.message if loss and loss.error else "no copy of it is left"
            yield f"its value {name} was lost because {cause}"
        elif state != "ready":
            yield f"its value {name} was {state}"


def _why_not_cached(client: Client, task: TaskView) -> str:
    attached = client.attachments(task.id, RERUN) if task.attempts else {}
    return attached[min(attached)][0].path if attached else ""


def _waiting_reason(client: Client, task: TaskView) -> str:
    if not client.address.has_head():
        return str(client.address.absence())
    return client.addressed(task.reason) or "earlier tasks of its job come first"


def _of_daemon(client: Client, name: str, node: Daemon) -> Iterator[str]:
    yield f"{name} is {node.state}" + (f": {node.reason}" if node.reason else "")
    if node.status and node.status.restarts:
        yield f"it was restarted {counted(node.status.restarts, 'time')}"
    yield from indented(f"{clock(notice.at)}  {notice.text}" for notice in node.record.history[-_LINES:])
    if node.state != "healthy" and (end := client.log(name, -_LOG_END_BYTES).data):
        yield "its log ends:"
        yield from indented(end.decode(errors="replace").splitlines()[-_LINES:], "  | ")

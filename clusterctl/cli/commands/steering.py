"""The `pause`, `resume`, `set`, `cancel` and `stop` commands."""

from typing import Annotated

from clusterctl.cli.clients import open_client
from clusterctl.cli.declaring import argument
from clusterctl.cli.shared_flags import ClusterName, Job, Json, MaxParallel, Priority
from clusterctl.cli.suggestions import complete_handles, complete_ids
from clusterctl.cli.views import terminal
from clusterctl.cli.views.jobs import job_json
from clusterctl.cli.views.wording import counts_text
from clusterctl.client.api import Client
from clusterctl.errors import HandleNotFound, InvalidRequest
from clusterctl.protocol.client import JobStatus, TaskView
from clusterctl.protocol.ids import job_of, task_of, task_text
from clusterctl.protocol.stored import CANCELLED, HEAD

Ids = Annotated[list[str], argument("ID", "Jobs or nodes.", complete_ids)]


def pause(ids: Ids, cluster: ClusterName = None, json: Json = False) -> None:
    """Hold a job's waiting tasks, or keep new work off a node.

    Tasks that are running go on to their end.

    $ clusterctl pause 7
    $ clusterctl pause lab3
    """
    _set_paused(ids, cluster, paused=True, json=json)


def resume(ids: Ids, cluster: ClusterName = None, json: Json = False) -> None:
    """Let a paused job or node go on.

    $ clusterctl resume 7
    """
    _set_paused(ids, cluster, paused=False, json=json)


def set_(
    job: Job,
    priority: Priority = None,
    max_parallel: MaxParallel = None,
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Change an unfinished job's priority, or how many of its tasks run at once.

    It stops no task that is running.

    $ clusterctl set last --priority 1
    $ clusterctl set 7 --max-parallel 4
    """
    if priority is None and max_parallel is None:
        raise InvalidRequest("there is nothing to set\nGive --priority, --max-parallel or both.")
    with open_client(cluster) as client:
        changed = client.steer(_unfinished(client, job).id, priority=priority, max_parallel=max_parallel)
    options = {"--priority": priority, "--max-parallel": max_parallel}
    words = " ".join(f"{flag} {value}" for flag, value in options.items() if value is not None)
    terminal.print_outcome(json, job_json(changed), f"job {changed.id} now has {words}: {counts_text(changed.counts)}")


def _set_paused(ids: list[str], cluster: str | None, *, paused: bool, json: bool) -> None:
    if HEAD in ids:
        raise InvalidRequest("the head cannot be paused\nName jobs or nodes.")
    word = "paused" if paused else "resumed"
    with open_client(cluster) as client:
        for subject in [id if client.is_daemon(id) else _unfinished(client, id) for id in ids]:
            if isinstance(subject, str):
                client.pause_node(subject, paused)
                terminal.print_outcome(json, {"name": subject, "paused": paused}, f"{subject} is {word}")
            else:
                job = client.steer(subject.id, paused=paused)
                terminal.print_outcome(json, job_json(job), f"job {job.id} is {word}: {counts_text(job.counts)}")


def _unfinished(client: Client, text: str) -> JobStatus:
    job = client.find_job(text)
    if job.over:
        raise InvalidRequest(f"job {job.id} has finished: {counts_text(job.counts)}")
    return job


def cancel(
    ids: Annotated[list[str], argument("ID", "Jobs or tasks.", complete_handles)],
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Stop jobs or tasks, and wait until their processes are gone.

    $ clusterctl cancel 7
    $ clusterctl cancel 7.3 7.4
    """
    with open_client(cluster) as client:
        for job, task, _ in [client.find(id) for id in ids]:
            if task:
                _cancel_task(client, task, json)
            else:
                _cancel_job(client, job, json)


def _cancel_task(client: Client, task: TaskView, json: bool) -> None:
    if not task.settled:
        client.cancel(job_of(task.id), [task.id])
    try:
        state = client.task(task.id).state
    except HandleNotFound:  # Its Python client has let go of it.
        state = CANCELLED
    id, already = task_text(task.id), " was already over" if task.settled else ""
    terminal.print_outcome(json, {"id": id, "state": state}, f"task {id}{already}: {state}")


def _cancel_job(client: Client, job: JobStatus, json: bool) -> None:
    if not job.over:
        client.cancel(job.id)
    already = " was already over" if job.over else ""
    job = client.job(job.id)
    terminal.print_outcome(json, job_json(job), f"job {job.id}{already}: {counts_text(job.counts)}")
    if job.open and not json:
        terminal.notice(f"its Python client, process {job.client}, may submit more: end that to stop them")


def stop(
    ids: Annotated[list[str], argument("TASK", "Running tasks.", complete_handles)],
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """End running tasks early as successes. Each has its last metrics as its value.

    $ clusterctl stop 7.3
    """
    with open_client(cluster) as client:
        for id in [client.handle_of(client.find(id)) for id in ids]:
            client.stop(task_of(id))
            state = client.task(task_of(id)).state
            terminal.print_outcome(json, {"id": task_text(id), "state": state}, f"task {task_text(id)}: {state}")

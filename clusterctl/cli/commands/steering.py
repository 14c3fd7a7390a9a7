"""These are the `pause`, `resume` and `set` commands."""

from typing import Annotated

import typer

from clusterctl.cli.clients import open_client
from clusterctl.cli.job_flags import Job, MaxParallel, Priority
from clusterctl.cli.shared_flags import ClusterName, Json
from clusterctl.cli.suggestions import complete_ids
from clusterctl.cli.views import terminal
from clusterctl.cli.views.wording import counts_text, job_json
from clusterctl.client.api import Client
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import JobStatus
from clusterctl.protocol.stored import HEAD

Ids = Annotated[list[str], typer.Argument(metavar="ID", help="Jobs or nodes.", autocompletion=complete_ids)]


def pause(ids: Ids, cluster: ClusterName = None, json: Json = False) -> None:
    """Hold a job's waiting tasks, or keep new work off a node.

    Tasks that are running go on to their end.

    $ clusterctl pause 7
    $ clusterctl pause lab3
    """
    _set_paused(ids, True, cluster, json)


def resume(ids: Ids, cluster: ClusterName = None, json: Json = False) -> None:
    """Let a paused job or node go on.

    $ clusterctl resume 7
    """
    _set_paused(ids, False, cluster, json)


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
    if json:
        terminal.print_json(job_json(changed))
    else:
        options = {"--priority": priority, "--max-parallel": max_parallel}
        words = " ".join(f"{flag} {value}" for flag, value in options.items() if value is not None)
        terminal.notice(f"job {changed.id} now has {words}: {counts_text(changed.counts)}")


def _set_paused(ids: list[str], paused: bool, cluster: str | None, json: bool) -> None:
    if HEAD in ids:
        raise InvalidRequest("the head cannot be paused\nName jobs or nodes.")
    word = "paused" if paused else "resumed"
    with open_client(cluster) as client:
        for subject in [id if client.is_daemon(id) else _unfinished(client, id) for id in ids]:
            if isinstance(subject, str):
                client.pause_node(subject, paused)
                fields, text = {"name": subject, "paused": paused}, f"{subject} is {word}"
            else:
                job = client.steer(subject.id, paused=paused)
                fields, text = job_json(job), f"job {job.id} is {word}: {counts_text(job.counts)}"
            if json:
                terminal.print_json(fields)
            else:
                terminal.notice(text)


def _unfinished(client: Client, text: str) -> JobStatus:
    job = client.find_job(text)
    if job.over:
        raise InvalidRequest(f"job {job.id} has finished: {counts_text(job.counts)}")
    return job

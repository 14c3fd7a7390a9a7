"""The `exec`, `shell` and `debug` commands."""

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Annotated

from clusterctl.admin.lifecycle import PRESENT
from clusterctl.cli.clients import open_client
from clusterctl.cli.cluster_request import node_names
from clusterctl.cli.control_flags import secrets_for
from clusterctl.cli.declaring import argument, option
from clusterctl.cli.parsing import Argv
from clusterctl.cli.shared_flags import ClusterName, Json
from clusterctl.cli.suggestions import complete_handles, complete_ids, complete_nodes
from clusterctl.cli.views import terminal
from clusterctl.cli.views.attached import AttachedTerminal
from clusterctl.cli.views.output import Prefixer
from clusterctl.cli.views.terminal import Screen
from clusterctl.cli.views.wording import error_text
from clusterctl.client.api import Client
from clusterctl.client.fields import error_json
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.interactive.terminals import Events, RemoteTerminal, close_all, command_spec, debugging, open_shell
from clusterctl.protocol.client import GetStatus, JobStatus, NodeStatus, OutputPiece, Status, TaskView
from clusterctl.protocol.ids import task_id, task_text
from clusterctl.protocol.stored import DONE, FAILED, HEAD, RUNNING, STDERR, STDOUT, Error


def exec_(
    command: Argv,
    on: Annotated[list[str] | None, option("--on NODE,...", "Only on these.", autocompletion=complete_nodes)] = None,
    cluster: ClusterName = None,
    json: Json = False,
) -> int:
    """Run a command on every node at once, in its home folder.

    It needs no free worker and is no job. Each line comes after its node's name. It exits 1 if the command failed
    anywhere, and 125 if it only could not be run somewhere.

    $ clusterctl exec -- nvidia-smi -L
    $ clusterctl exec --on lab1,lab2 -- sh -c 'df -h ~/data'
    """
    with open_client(cluster) as client, Screen() as screen:
        names = _chosen_nodes(client, on)
        events, lines = Events(), Prefixer(screen.write)
        printed = {name: {STDOUT: bytearray(), STDERR: bytearray()} for name in names}

        def show(name: str, stream: int, data: bytes) -> None:
            if json:
                printed[name][stream] += data
            else:
                lines.add(OutputPiece(0, names.index(name), 0, 0, stream, data), name)
                sys.stdout.flush()

        remotes = [RemoteTerminal(client.connection, events, name, functools.partial(show, name)) for name in names]
        try:
            for remote in remotes:
                remote.open(command_spec(), command.words)
                remote.type(b"")
            while not all(remote.ended for remote in remotes):
                events.get()()
        finally:
            lines.flush()
            close_all(remotes)
        for remote in remotes:
            error = remote.error
            if json:
                stdout, stderr = (data.decode(errors="replace") for data in printed[remote.node].values())
                outcome = {"exit_code": error.status if error else 0, "error": error_json(error)}
                terminal.print_json({"node": remote.node, **outcome, "stdout": stdout, "stderr": stderr})
            elif error:
                screen.notice(f"error: {remote.node}: {error_text(error)}")
    errors = [remote.error for remote in remotes if remote.error]
    if any(error.status for error in errors):
        return 1
    return 125 if errors else 0


def shell(
    id: Annotated[str, argument("ID", "A task, a job or a node.", complete_ids)],
    cluster: ClusterName = None,
) -> int:
    """Open a shell in a task's folder and environment, or on a node.

    It needs no free worker. For a job, the task is the first that is running, or else that failed.

    $ clusterctl shell 7.3
    $ clusterctl shell lab2
    """
    if id == HEAD:
        raise InvalidRequest("a shell runs on a node, and the head is not one\nName a node or a task.")
    with open_client(cluster) as client:
        task = None if client.is_daemon(id) else _task_for(client, id, RUNNING, FAILED, "")[1]
        node = _node_for(client, task) if task else id
        attached = AttachedTerminal(client, node)
        with attached.remote as remote:
            if task:
                terminal.notice(f"a shell on {node}, in the folder of task {task_text(task.id)}; `exit` ends it")
            open_shell(client, remote, task, attached.variables)
            attached.relay()
    if remote.error is None:
        return 0
    if not remote.error.status:
        raise ClusterUnavailable(f"{node}: {error_text(remote.error)}")
    return remote.error.status


def debug(
    task: Annotated[str, argument("TASK", "A task, or a job for its first failure.", complete_handles)],
    secret: Annotated[
        list[str] | None, option("--secret NAME=VALUE", "A secret of the job's that is not among your variables.")
    ] = None,
    cluster: ClusterName = None,
) -> int:
    """Run a failed task again on its node, under pdb in this terminal.

    It stops at the exception, or at a breakpoint(). The code is as it was submitted, and the job stays as it is.

    $ clusterctl debug 7.3
    $ clusterctl debug last
    """
    with open_client(cluster) as client:
        job, found = _task_for(client, task, FAILED)
        name = f"task {task_text(found.id)}"
        if not (found.settled and found.attempts):
            problem = "never ran" if found.settled else f"is {found.state}"
            raise InvalidRequest(f"{name} {problem}\n`{client.command('why', task_text(found.id))}` says more.")
        if found.state == DONE and client.request(job).outs:
            raise InvalidRequest(f"{name} has succeeded, and another run would write over its outputs")
        secrets, node = secrets_for(client.request(job), secret), _node_for(client, found)
        attached, reasons = AttachedTerminal(client, node), set[str]()

        def is_coming() -> bool:
            again = client.task(task_id(rerun, 1))
            if again.reason and again.reason not in reasons:
                reasons.add(again.reason)
                terminal.notice(f"waiting: {client.addressed(again.reason)}")
            return not again.settled

        with attached.remote as remote, debugging(client, remote, job, found, attached.variables, secrets) as rerun:
            terminal.notice(f"running {name} again on {node}")
            attached.relay(is_coming)
            error: Error | None = remote.error if remote.ended else client.task(task_id(rerun, 1)).error
    if error and error.kind == "unavailable":
        raise ClusterUnavailable(f"{node}: {error_text(error)}")
    if error is None:
        terminal.notice(f"{name} did not fail this time. `{client.command('retry', job.id)}` runs it for the record.")
    elif error.type != "BdbQuit":
        terminal.error(f"{name} failed: {error_text(error)}")
    return 0 if error is None else error.status or 1


def _task_for(client: Client, text: str, *states: str) -> tuple[JobStatus, TaskView]:
    """Give the task that is named, a job's only one, or else its first in the first of those states that any has.

    An empty state stands for any.
    """
    job, task, _ = client.find(text)
    candidates = (client.tasks(job.id, only=state, most=1) for state in (states if job.size > 1 else [""]))
    task = task or next(itertools.chain.from_iterable(candidates), None)
    if task is None:
        raise InvalidRequest(f"job {job.id} has no {states[-1] or 'listed'} task\nName one, as in {job.id}.1.")
    return job, task


def _nodes(client: Client) -> Sequence[NodeStatus]:
    if not (nodes := client.connection.ask(GetStatus(), Status).nodes):
        raise ClusterUnavailable(f"cluster {client.address.name} has no nodes")
    return nodes


def _node_for(client: Client, task: TaskView) -> str:
    """Give the task's node, or another if it has none that is there."""
    present = [node.name for node in _nodes(client) if node.state in PRESENT]
    if not present:
        raise ClusterUnavailable(f"no node is there\n`{client.command('status')}` shows why.")
    if task.node and task.node not in present:
        terminal.notice(f"{task.node}, where it ran, is not there")
    return task.node if task.node in present else present[0]


def _chosen_nodes(client: Client, typed: Sequence[str] | None) -> list[str]:
    known = [node.name for node in _nodes(client)]
    names = [name for word in typed or () for name in (node_names(word) if "[" in word else word.split(","))]
    names = list(dict.fromkeys(names)) or known
    for name in names:
        if name not in known:
            raise InvalidRequest(f"--on: there is no node named {name!r}\nThe nodes are {', '.join(known)}.")
    return names

"""A `submit` in a task opens a job of that task's children, as `connect()` does, so the task frees its worker.

Only an open job counts as a task's children, and sealing it frees its results. So it stays open until it has been
reported, and is shown as over once its tasks have ended.

On a host the command has only its node's key (`head/nested.py`). It then sends no files or packages, and its tasks stay
on that node, where its variables and its working folder mean what they do for the command.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from clusterctl.base import attempts
from clusterctl.client.api import Client
from clusterctl.client.job_writer import JobWriter
from clusterctl.environments.variables import entries_of, following
from clusterctl.errors import ClusterError, ClusterUnavailable, InvalidRequest
from clusterctl.protocol.client import FoundParent, JobStatus, OpenJob, SealJob
from clusterctl.protocol.stored import Environment, Invocation
from clusterctl.sweep.request import Request, given_options

if TYPE_CHECKING:
    from clusterctl.client.task_address import TaskAddress

# A child on a host starts where its parent's job did, and would read that job's --stdin.
_ENTER = b"sh", b"-c", b'cd "$0" && exec "$@" </dev/null'


class TaskClient(Client):
    """The client of a command that runs in a task of the cluster."""

    def __init__(self, address: "TaskAddress", notify: Callable[[str], object]) -> None:
        super().__init__(address, notify, answer_seconds=None)
        assert address.in_task is not None
        self.parent = parent = self.connection.ask(address.in_task, FoundParent)
        if address.name not in ("", parent.cluster):
            raise ClusterUnavailable(f"there is no cluster named {address.name} on this host")
        address.name = parent.cluster
        self.node = address.node.name
        self.is_on_host = not address.node.head_folder or parent.environment.away
        self._whole = 0  # The job that has all its calls, and is shown as sealed.

    def as_child(self, question: OpenJob) -> OpenJob:
        """Make a job one of children."""
        if self.is_on_host:
            return OpenJob(*question[:3], parent=self.parent[:2])
        return question._replace(kept=False, parent=self.parent[:2])

    def job(self, id: int) -> JobStatus:
        return self._as_sealed(super().job(id))

    def watch(
        self, job: JobStatus, printing: bool, timeout: float | None = None, eager: bool = False
    ) -> Iterator[JobStatus]:
        if job.over:
            return
        for status in map(self._as_sealed, super().watch(job, printing, timeout, eager)):
            if status.over:
                return
            yield status

    def note_whole(self, job: int) -> JobStatus:
        """Show a job from now on as if it were sealed, and seal it when this client ends."""
        self._whole = job
        return self.job(job)

    def __exit__(self, *details: Any) -> None:
        try:
            if self._whole:
                with contextlib.suppress(ClusterError):  # It ends with its parent in any case.
                    self.connection.ask(SealJob(self._whole), JobStatus)
        finally:
            super().__exit__(*details)

    def _as_sealed(self, job: JobStatus) -> JobStatus:
        if job.id != self._whole:
            return job
        from clusterctl.core.rows import job_state

        job = job._replace(open=False, client=None, state=job_state(job.counts, open=False))
        return job._replace(finished=max(job.created, time.time())) if job.over else job

    # On a host.

    def inherited_environment(self, variables: Sequence[str]) -> Environment:
        """Give the parent's, with this process's variables."""
        now = set(entries_of(os.environ))
        named = [entry for entry in self.parent.environment.variables if entry in now]
        return Environment(variables=[*named, *variables], inherited=following(is_away=True))


def client_in_task(
    cluster: str | None, request: Request, own: Sequence[str], notify: Callable[[str], object]
) -> TaskClient | None:
    """Give a client whose job is the running task's children, if it can be. `own` has options that rule that out."""
    if not attempts.node_folder():
        return None
    from clusterctl.client.task_address import TaskAddress  # Only a task should wait for what this imports.

    if not (address := TaskAddress.find(cluster)):
        return None
    client, own = TaskClient(address, notify), [*own, *_needing_own_job(request)]
    if client.is_on_host:
        _check_for_host(request, client.node, own)
    elif own or not client.parent.task:
        client.connection.close()
        return None
    return client


def as_opened_here(client: Client, question: OpenJob) -> OpenJob:
    """Name the task that this command runs in, if any, so that it frees its worker for the job."""
    if isinstance(client, TaskClient):
        return client.as_child(question)
    if not attempts.node_folder():
        return question
    from clusterctl.client.task_address import TaskAddress

    address = TaskAddress.find(client.address.name)
    if not (address and address.in_task and address.node.head_folder and not client.address.is_remote):
        return question
    parent = client.connection.ask(address.in_task, FoundParent)
    return question._replace(parent=parent[:2], is_independent=True) if parent.task else question


class ChildWriter(JobWriter):
    """The writer of a job of children, which `seal` leaves open."""

    def __init__(self, client: TaskClient, question: OpenJob) -> None:
        super().__init__(client.connection, question)
        self._client = client

    def seal(self, borrows: Sequence[int] = (), abandon: bool = False, timeout: float | None = None) -> JobStatus:
        return super().seal(borrows, abandon, timeout) if abandon else self._client.note_whole(self.id)


def in_own_folder(invocation: Invocation) -> Invocation:
    return Invocation([*_ENTER, os.getcwdb(), *invocation.argv])


def _needing_own_job(request: Request) -> list[str]:
    """Name the options that have a use only if the job outlasts its command, or knows of others."""
    return given_options(
        {
            "--name": request.name,
            "--cache": request.cache,
            "--on-done": request.on_done,
            "--pure": request.options.pure,
            "--secret": request.secrets,
        }
    )


def _check_for_host(request: Request, node: str, others: Sequence[str]) -> None:
    """Refuse what a node's key does not allow, and those `others`."""
    given: dict[str, object] = {
        "a function": request.target,
        "an option for files": request.outs or request.extras or request.data or request.sends or request.send_patterns,
        "an option for packages": request.sync or request.requirements or request.clean_env,
        "--stdin or --pipe": request.stdin is not None or request.sources.block,
        "--on": request.options.on not in (None, node),
        request.gang: request.gang,
    }
    if refused := [*others, *given_options(given)]:
        advice = "From Python, use `clusterctl.connect()`." if request.target else "Give it to the outermost job."
        raise InvalidRequest(f"in a task on a host, `submit` does not take {refused[0]}\n{advice}")

"""What a client may do that has shown only a node's key: a task on a host that submits calls of its own.

Whoever controls a host has its key. Such a client may submit calls for a task on that node, and see the jobs of that
task's family. Its calls name no files of their own, so through them a node can read or write nothing more on the head's
machine. A question is refused unless its `Handler` has an `in_task` rule that allows it, so a new question is closed to
hosts until someone opens it.
"""

from collections.abc import Callable, Iterable
from typing import Any

from clusterctl.core.scheduler import Scheduler
from clusterctl.data.blobs import put_prefix
from clusterctl.head.sessions import PeerSession
from clusterctl.protocol import client
from clusterctl.protocol.answers import invalid, unavailable
from clusterctl.protocol.client import ClientHello, OpenJob, Submit
from clusterctl.protocol.codec import Malformed, Message, unpack
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.leases import Made
from clusterctl.protocol.node import Forget
from clusterctl.protocol.stored import (
    CALL,
    COMMAND,
    EACH,
    KEPT,
    PACK,
    PUT,
    Environment,
    Parent,
    Spec,
    Value,
)

_OUT_OF_BOUNDS = (
    "a task on a host can reach only the job that it descends from, and the calls made in that\n"
    "Pass the handle to the task as an argument."
)

Permission = Callable[[PeerSession, Any], object]  # Says whether a client with a node's key may ask a question.


class Confinement:
    """The checks on such a client's questions and messages."""

    def __init__(self, core: Scheduler) -> None:
        self._view = core.view

    def check(self, session: PeerSession, question: Message, rule: Permission | None) -> None:
        """Refuse a question that has no rule, or is out of its bounds."""
        if not (rule and rule(session, question)):
            raise invalid(_OUT_OF_BOUNDS)
        if session.job and not self._view.is_open(session.job) and not isinstance(question, client.SealJob):
            raise unavailable(f"job {session.job} has ended")

    def confined(self, session: PeerSession, message: Message) -> Message:
        """Give what the core may see of a message that is no question. Only a hostile client is refused here."""
        if isinstance(message, Spec):
            return self._inheriting(session, message)
        if isinstance(message, ClientHello):
            allowed = self.owns(session, filter(None, [message.job]))
            allowed = allowed and self._are_related(message.job, map(job_of, message.awaited))
            message = message if self._view.is_open(message.job) else ClientHello(message.job)
        elif isinstance(message, Made):
            allowed = False
        elif isinstance(message, Submit):
            allowed = self._may_submit(session, message)
        else:
            allowed = not isinstance(message, Forget) or job_of(message.spec) == session.job
        if not allowed:
            raise Malformed("beyond what a node's key allows")
        return message

    def _inheriting(self, session: PeerSession, spec: Spec) -> Spec:
        """Give a spec its parent's project and packages, whichever it has named."""
        if spec.kind not in (CALL, COMMAND, PUT, EACH, PACK):
            raise Malformed("not a child's spec")
        parent, asked = self._parent(session.job), spec.environment
        task = self._view.task(parent.task) if parent else None
        environment = (task.spec.environment if task else Environment())._replace(
            variables=asked.variables, path=asked.path, python=asked.python, initializer=asked.initializer
        )
        if spec.kind == COMMAND:
            environment = environment._replace(inherited=asked.inherited)
        return Spec(
            spec.id,
            spec.kind,
            spec.name,
            spec.code,
            environment,
            spec.options,
            ranks=spec.ranks,
            stateless=spec.stateless,
        )

    def _may_submit(self, session: PeerSession, submit: Submit) -> bool:
        puts = (call for call in submit.calls if (spec := self._view.spec(call.spec)) and spec.kind == PUT)
        return (
            all(job_of(call.spec) == session.job for call in submit.calls)
            and self.sees(session, (job_of(handle) for call in submit.calls for handle in call.inputs))
            and _are_uploads(session, filter(None, (unpack(call.payload, Value).key for call in puts)))
        )

    def may_open(self, _: PeerSession, asked: OpenJob) -> bool:
        """Allow nothing that would have the head, or the owner's later commands, do more than run the job's calls."""
        plain = OpenJob(asked.token, asked.what, asked.owner, echo=asked.echo, parent=asked.parent)
        return len(asked.parent) == 2 and asked == plain

    def may_upload(self, session: PeerSession, upload: client.Upload) -> bool:
        return bool(session.job) and _are_uploads(session, upload.keys)

    def may_hold(self, session: PeerSession, hold: client.Hold) -> bool:
        if hold.job == KEPT:
            return self.owns(session, [job_of(hold.handle)])
        return hold.job == session.job and self.sees(session, [job_of(hold.handle)])

    def owns(self, session: PeerSession, jobs: Iterable[int]) -> bool:
        """Say whether all the jobs were opened by tasks on the session's node."""
        return all((parent := self._parent(job)) and parent.node == session.proven for job in set(jobs))

    def is_own(self, session: PeerSession, *ids: int) -> bool:
        """Say whether those tasks are all of the job that the session has opened."""
        return bool(session.job) and all(job_of(id) == session.job for id in ids)

    def sees(self, session: PeerSession, jobs: Iterable[int]) -> bool:
        return self._are_related(session.job, jobs)

    def _are_related(self, job: int, others: Iterable[int]) -> bool:
        """Say whether the other jobs are all of that one's family. A client with no job is related to none."""
        return all(job and (other == job or self._family(other) == self._family(job)) for other in set(others))

    def _family(self, job: int) -> int:
        parent = self._parent(job)
        return job_of(parent.ancestors[0]) if parent else job

    def _parent(self, job: int) -> Parent | None:
        row = self._view.job(job)
        return row.parent if row else None


def _are_uploads(session: PeerSession, keys: Iterable[str]) -> bool:
    return all(key.startswith(put_prefix(session.job)) for key in keys)

"""This module tells a client in a task which attempt it belongs to, and confines one that came with a node's key."""

from collections.abc import Callable, Iterable
from typing import Any

from clusterctl.base.limits import NESTING_DEPTH
from clusterctl.core.scheduler import Scheduler
from clusterctl.data.blobs import put_prefix
from clusterctl.environments.variables import with_data_places
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.sessions import PeerSession
from clusterctl.protocol import client
from clusterctl.protocol.answers import invalid, unavailable
from clusterctl.protocol.client import ClientHello, FindParent, FoundParent, OpenJob, Submit
from clusterctl.protocol.codec import Malformed, Message, unpack
from clusterctl.protocol.ids import job_of, task_text
from clusterctl.protocol.leases import Made
from clusterctl.protocol.node import FindAttempt, Forget, FoundAttempt
from clusterctl.protocol.stored import (
    CALL,
    COMMAND,
    EACH,
    KEPT,
    PACK,
    PUT,
    RUNNING,
    WAITING,
    Environment,
    Parent,
    Spec,
    Value,
)
from clusterctl.transport.coroutines import Coroutine

_OUT_OF_BOUNDS = (
    "a task on a host can reach only the job that it descends from, and the calls made in that\n"
    "Pass the handle to the task as an argument."
)
Rule = Callable[[PeerSession, Any], object]  # Says whether a client with a node's key may ask a question.


class Parents:
    """This finds the attempt behind a client. It waits while the attempt's node has yet to reconnect."""

    def __init__(self, core: Scheduler, rpc: NodeRpc, cluster: str) -> None:
        self._view = core.view
        self._rpc = rpc
        self._cluster = cluster

    def find(self, question: FindParent) -> Coroutine[FoundParent]:
        """Ask the node, which knows exactly, so that a task that submits nothing pays nothing."""
        while not (
            found := (yield from self._rpc.ask(question.node, FindAttempt(question.runner), FoundAttempt).wait())
        ):
            yield
        while self._view.is_claimed(found.task):
            yield
        task = self._view.task(found.task)
        if not task or task.node != question.node:
            return FoundParent(found.task, found.run, "", Environment(), self._cluster)
        environment = task.spec.environment
        environment = environment._replace(variables=with_data_places(environment.variables, task.spec.data))
        return FoundParent(found.task, found.run, found.root, environment, self._cluster)

    def of(self, session: PeerSession, question: OpenJob) -> Coroutine[Parent]:
        id, run = question.parent
        while not (parent := self._view.as_parent(id, run)) or session.proven not in (None, parent.node):
            if not (task := self._view.task(id)) or task.state not in (WAITING, RUNNING):
                raise unavailable(f"task {task_text(id)} has ended, so it cannot submit calls")
            yield
        if len(parent.above) + len(parent.ancestors) > NESTING_DEPTH:
            raise invalid(f"tasks are nested more than {NESTING_DEPTH} deep, and each keeps a process while it waits")
        return parent


class Confinement:
    """A client with a node's key may submit calls for a task on that node, and see the jobs of that task's family.

    Its calls name no files of their own, so through them a node can read or write nothing more on the head's machine.
    """

    def __init__(self, core: Scheduler) -> None:
        self._view = core.view

    def check(self, session: PeerSession, question: Message, rule: Rule | None) -> None:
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
        return Spec(*spec[:4], environment, spec.options, ranks=spec.ranks, stateless=spec.stateless)

    def _may_submit(self, session: PeerSession, submit: Submit) -> bool:
        puts = (call for call in submit.calls if (spec := self._view.spec(call.spec)) and spec.kind == PUT)
        return (
            all(job_of(call.spec) == session.job for call in submit.calls)
            and self.sees(session, (job_of(handle) for call in submit.calls for handle in call.inputs))
            and _are_uploads(session, filter(None, (unpack(call.payload, Value).key for call in puts)))
        )

    def may_open(self, _: PeerSession, asked: OpenJob) -> bool:
        """Allow nothing that would have the head, or the owner's later commands, do more than run the job's calls."""
        return len(asked.parent) == 2 and asked == OpenJob(*asked[:3], echo=asked.echo, parent=asked.parent)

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
        return all(job and self._family(other) == self._family(job) for other in set(others) - {job or -1})

    def _family(self, job: int) -> int:
        parent = self._parent(job)
        return job_of(parent.ancestors[0]) if parent else job

    def _parent(self, job: int) -> Parent | None:
        row = self._view.job(job)
        return row.parent if row else None


def _are_uploads(session: PeerSession, keys: Iterable[str]) -> bool:
    return all(key.startswith(put_prefix(session.job)) for key in keys)

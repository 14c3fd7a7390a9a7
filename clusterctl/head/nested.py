"""Which attempt a client in a task belongs to. `core/nesting.py` explains nesting as a whole.

Such a client names only its runner, and the head asks the node which attempt that runner is in. Telling every task who
it is would cost the many that submit nothing.
"""

from clusterctl.base.limits import NESTING_DEPTH
from clusterctl.core.scheduler import Scheduler
from clusterctl.environments.variables import with_data_places
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.sessions import PeerSession
from clusterctl.protocol.answers import invalid, unavailable
from clusterctl.protocol.client import FindParent, FoundParent, OpenJob
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.node import FindAttempt, FoundAttempt
from clusterctl.protocol.stored import (
    RUNNING,
    WAITING,
    Environment,
    Parent,
)
from clusterctl.transport.coroutines import Coroutine


class Parents:
    """Finds the attempt behind a client, and waits while the attempt's node has yet to reconnect."""

    def __init__(self, core: Scheduler, rpc: NodeRpc, cluster: str) -> None:
        self._view = core.view
        self._rpc = rpc
        self._cluster = cluster

    def find(self, question: FindParent) -> Coroutine[FoundParent]:
        asked = FindAttempt(question.runner)
        while not (found := (yield from self._rpc.ask(question.node, asked, FoundAttempt).wait())):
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

"""Relays between a client and a terminal on a node.

The terminal lives on its node and the client polls it, so the head holds nothing that a new head would miss.
"""

from clusterctl.base.limits import RECONNECT_SECONDS
from clusterctl.core.rows import HEALTHY, SUSPECT
from clusterctl.core.scheduler import Scheduler
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.secrets import Secrets
from clusterctl.head.variables import Variables
from clusterctl.protocol.answers import unavailable
from clusterctl.protocol.terminal import Exchange, Exchanged, Opening
from clusterctl.transport.coroutines import Coroutine


class TerminalRelay:
    """The relay knows only the spec that a terminal was opened with, whose project and packages its node may fetch."""

    def __init__(self, core: Scheduler, rpc: NodeRpc, secrets: Secrets, variables: Variables) -> None:
        self._variables = variables
        self._core = core
        self._view = core.view
        self._rpc = rpc
        self._secrets = secrets
        self._open: dict[str, tuple[int, float]] = {}  # Each has its attempt's id, and when it was last asked about.

    def exchange(self, question: Exchange) -> Coroutine[Exchanged]:
        view, id = self._view, question.terminal
        node = view.node(question.node)
        question = question._replace(opening=self._opening(id, node.name, question.opening))
        if id in self._open:
            self._open[id] = self._open[id][0], view.now
        # A node that has been restarted must not start the command a second time.
        while view.liveness(node.name) in (HEALTHY, SUSPECT) and view.node(node.name).incarnation == node.incarnation:
            is_healthy = view.liveness(node.name) == HEALTHY
            if is_healthy and (answer := (yield from self._rpc.ask(node.name, question, Exchanged).wait())):
                return answer
            yield
        now = next((each for each in view.nodes() if each.name == node.name), None)
        reason = now.reason.partition("\n")[0] if now else ""
        raise unavailable(f"it is {now.state}: {reason}" if now and reason else "it has been restarted or removed")

    def tidy(self) -> None:
        for id, (run, asked) in list(self._open.items()):
            if self._view.now - asked > RECONNECT_SECONDS:
                del self._open[id], self._rpc.specs[run]

    def _opening(self, id: str, node: str, opening: Opening | None) -> Opening | None:
        if opening is None or opening.spec is None:
            return opening
        run, _ = self._open.setdefault(id, (self._core.new_run(), self._view.now))
        spec = self._rpc.specs[run] = opening.spec._replace(id=-run)
        return Opening(self._variables.filled_in(self._secrets.filled_in(spec), node), opening.payload, run)

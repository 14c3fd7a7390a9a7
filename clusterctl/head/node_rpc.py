"""Outside any task, the head asks nodes for a trial call, a signature, a survey, a stack, or the end of a job."""

import math
from collections.abc import Sequence

from clusterctl.base.limits import EXIT_SECONDS
from clusterctl.core.rows import CANCELLATION, HEALTHY
from clusterctl.core.scheduler import Scheduler
from clusterctl.head.sessions import PeerSession, Sessions
from clusterctl.protocol.answers import Ok, RequestError, invalid, is_host_trouble, unavailable
from clusterctl.protocol.client import GetStack, Located, RunAtOnce
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.node import (
    NO_WORKER,
    Abort,
    Assign,
    Attempt,
    Done,
    EndJob,
    FoundAttempt,
    JobEnded,
    ProbeResult,
    ShowStack,
    Stack,
)
from clusterctl.protocol.software import Surveyed
from clusterctl.protocol.stored import RUNNING, Spec
from clusterctl.protocol.terminal import Exchanged
from clusterctl.transport.coroutines import Clock, Coroutine, until


class NodeRpc:
    """This sends requests to nodes, and matches their replies to them."""

    def __init__(self, core: Scheduler, sessions: Sessions, clock: Clock) -> None:
        self.warnings: dict[int, str] = {}  # Each says what went wrong as that job ended.
        self.waiting: list[str] = []  # Calls are waiting for these nodes to be live, or with "" for any.
        self.used: dict[str, float] = {}  # Each node was last asked something at this time.
        self.specs: dict[int, Spec] = {}  # The calls under way have these specs, by run.
        self._core = core
        self._view = core.view
        self._sessions = sessions
        self._clock = clock
        self._calls: list[tuple[object, list[Message]]] = []  # Each has the key of its reply, and a place for that.
        self._ending: dict[int, dict[str, PeerSession]] = {}  # These nodes have yet to answer each job's `EndJob`.

    def call(self, node: str, key: object, *messages: Message, seconds: float = math.inf) -> Coroutine[Message | None]:
        """Send messages, and wait for the reply whose type and first field are `key`. None means that none came."""
        session = self._sessions.peers.get(node)
        replies: list[Message] = []
        self._calls.append((key, replies))
        try:
            for message in messages:
                self._sessions.send(session, message)
            deadline = self._clock() + seconds
            while not replies and self._can_answer(session) and self._clock() <= deadline:
                self.used[node] = self._view.now
                yield
            return replies[0] if replies else None
        finally:
            self._calls = [call for call in self._calls if call[1] is not replies]

    def on_reply(self, reply: Done | Exchanged | FoundAttempt | ProbeResult | Stack | Surveyed, _: str) -> None:
        for key, replies in self._calls:
            if key == (type(reply), reply[0]):
                replies.append(reply)

    def end_job(self, job: int, nodes: Sequence[str]) -> None:
        """Have the job's runners finish what it left for their exit. Those who wait for the job wait for that too."""
        peers = self._sessions.peers
        self._ending[job] = {name: peers[name] for name in nodes if name in peers}
        for session in self._ending[job].values():
            self._sessions.send(session, EndJob(job))

    def on_job_ended(self, ended: JobEnded, node: str) -> None:
        self._ending.get(ended.job, {}).pop(node, None)
        if ended.killed:
            self.warnings[ended.job] = (
                f"a runner on {node} was killed {EXIT_SECONDS:g} s after the job's last task, "
                "because a thread or an exit handler had not finished"
            )

    def is_ending(self, id: int) -> bool:
        """Say whether a job has no more tasks, but a node that can answer has yet to say that its runners are done."""
        for other, sessions in list(self._ending.items()):
            if not any(map(self._can_answer, sessions.values())):
                del self._ending[other]
        job = self._view.job(id) if self._view.is_active(id) else None
        ends_this_turn = job is not None and not (job.unsettled or job.open)
        return ends_this_turn or id in self._ending

    def run(self, request: RunAtOnce) -> Coroutine[Located]:
        """Run one call on a live node, and try again if that node is lost or cannot stage it."""
        patience = self._view.settings.start_timeout
        options = request.spec.options._replace(timeout=patience)
        troubled: set[str] = set()
        while node := (yield from self._await_node(request.node, troubled, patience)):
            run = self._core.new_run()
            spec = self.specs[run] = request.spec._replace(id=-run, options=options)
            assign = Assign(NO_WORKER, spec.id, [Attempt(run, 0, 1, b"")])
            try:
                done = yield from self.call(node, (Done, run), spec, assign)
            except GeneratorExit:
                self._sessions.send(self._sessions.peers.get(node), Abort(run, CANCELLATION))
                raise
            finally:
                del self.specs[run]
            if isinstance(done, Done) and done.error and is_host_trouble(done.error):
                troubled.add(node)
                if not self._choose(request.node, troubled):
                    raise RequestError(done.error._replace(message=f"{node} {done.error.message}"))
            elif isinstance(done, Done):
                if done.error:
                    raise RequestError(done.error)
                return Located(done.values[0])
        whys = [f"{each.name} is {each.state}: {each.reason}" for each in self._view.nodes()[:3]]
        raise unavailable("\n".join([f"the cluster has had no live node for {patience:g} s", *whys]))

    def stack(self, question: GetStack) -> Coroutine[Ok]:
        task = self._view.task(question.task)
        if task is None or task.state != RUNNING or not task.node:
            raise invalid(f"task {task_text(question.task)} is not running, so it has no stack")
        stack = yield from self.call(task.node, (Stack, task.run), ShowStack(task.run))
        if not isinstance(stack, Stack):
            raise unavailable(f"{task.node} did not answer")
        return Ok(stack.text)

    def _can_answer(self, session: PeerSession | None) -> bool:
        return session is not None and session.open and self._view.liveness(session.node) == HEALTHY

    def _await_node(self, name: str, others: set[str], seconds: float) -> Coroutine[str]:
        """Wait until the node of that name, or with no name any node but those others, can take a call, and name it."""
        self.waiting.append(name)
        try:
            yield from until(lambda: self._choose(name, others), seconds, self._clock)
            yield from until(lambda: self._choose(name, others) or not self._view.expects_a_node())
        finally:
            self.waiting.remove(name)
        return self._choose(name, others)

    def _choose(self, name: str, others: set[str]) -> str:
        nodes = [node for node in self._view.nodes() if node.liveness == HEALTHY and name in ("", node.name)]
        able = [node for node in nodes if node.name in self._sessions.peers and not node.returns]
        able = [node for node in able if node.name not in others]
        return min(able, key=lambda node: (node.state != HEALTHY, not node.idle)).name if able else ""

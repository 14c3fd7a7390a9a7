"""The head's questions to nodes, and the calls that it has them run outside any job.

A question is not repeated. It gets None if its connection ends, its node falls silent or its time is up. Its id is
never used again, even by a later head, so a late answer matches nothing.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from clusterctl.base.limits import EXIT_SECONDS
from clusterctl.core.rows import CANCELLATION, HEALTHY
from clusterctl.core.scheduler import Scheduler
from clusterctl.head.sessions import PeerSession, Sessions
from clusterctl.head.variables import Variables
from clusterctl.protocol.answers import Ok, RequestError, invalid, unavailable
from clusterctl.protocol.client import GetStack, Located, RunAtOnce
from clusterctl.protocol.codec import Message, Vocabulary, encode
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.node import (
    NO_WORKER,
    Abort,
    Assign,
    Attempt,
    Done,
    EndJob,
    JobEnded,
    ShowStack,
)
from clusterctl.protocol.stored import RUNNING, Error, Spec
from clusterctl.transport.coroutines import Clock, Coroutine, Coroutines, Future, gather, until
from clusterctl.transport.link import Answer, Ask

T = TypeVar("T")


class _Question(NamedTuple):
    session: PeerSession
    answer_type: type
    deadline: float
    future: Future[Any]


class NodeRpc:
    """Sends requests to nodes, and matches their replies to them."""

    def __init__(
        self, core: Scheduler, sessions: Sessions, coroutines: Coroutines, clock: Clock, variables: Variables
    ) -> None:
        self._variables = variables
        self.warnings: dict[int, str] = {}  # Each says what went wrong as that job ended.
        self.waiting: list[str] = []  # Calls are waiting for these nodes to be live, or with "" for any.
        self.used: dict[str, float] = {}  # Each node was last asked something at this time.
        self.specs: dict[int, Spec] = {}  # The calls under way have these specs, by run.
        self._core = core
        self._view = core.view
        self._sessions = sessions
        self._clock = clock
        self._coroutines = coroutines
        self._open: dict[int, _Question] = {}
        self._ending: set[int] = set()  # Some node has yet to answer the `EndJob` of these jobs.

    def ask(self, node: str, question: Message, answer_type: type[T], seconds: float = math.inf) -> Future[T | None]:
        id = self._core.new_run()
        return self._send(node, id, [Ask(id, encode([question]))], answer_type, seconds)

    def on_answer(self, answer: Answer, node: str) -> None:
        if (question := self._open.get(answer.id)) and question.session.node == node:
            message = Vocabulary(question.answer_type, Error).decode_one(answer.answer)
            self._settle(answer.id, RequestError(message) if isinstance(message, Error) else message)

    def on_done(self, done: Done, node: str) -> None:
        """Take the report of an attempt outside any job as the answer to its `Assign`."""
        if (question := self._open.get(done.run)) and (question.session.node, question.answer_type) == (node, Done):
            self._settle(done.run, done)

    def tick(self) -> None:
        """Give up the questions that will get no answer."""
        for id, question in list(self._open.items()):
            self.used[question.session.node] = self._view.now
            if not self._can_answer(question.session) or self._clock() > question.deadline:
                self._settle(id, None)

    def end_job(self, job: int, nodes: Sequence[str]) -> None:
        """Have the job's runners finish what it left for their exit. Those who wait for the job wait for that too."""
        self._ending.add(job)
        ends = gather([self._end_job_on(node, job) for node in nodes])
        self._coroutines.run(ends).then(lambda: self._ending.discard(job))

    def is_ending(self, id: int) -> bool:
        """Say whether a job has no more tasks, but a node that can answer has yet to say that its runners are done."""
        job = self._view.job(id) if self._view.is_active(id) else None
        ends_this_turn = job is not None and not (job.unsettled or job.open)
        return ends_this_turn or id in self._ending

    def run(self, request: RunAtOnce) -> Coroutine[Located]:
        """Run one call on a live node, and try again if that node is lost or cannot stage it."""
        self._view.check_places(request.node)
        patience = self._view.settings.start_timeout
        options = request.spec.options._replace(timeout=patience)
        troubled: set[str] = set()
        while node := (yield from self._await_node(request.node, troubled, patience)):
            run = self._core.new_run()
            spec = self.specs[run] = request.spec._replace(id=-run, options=options)
            assign = Assign(NO_WORKER, spec.id, [Attempt(run, 0, 1, b"")])
            try:
                done = yield from self._send(node, run, [self._variables.filled_in(spec, node), assign], Done).wait()
            except GeneratorExit:
                self._sessions.send(self._sessions.peers.get(node), Abort(run, CANCELLATION))
                self._open.pop(run, None)
                raise
            finally:
                del self.specs[run]
            if done and done.error and done.error.is_host_trouble:
                troubled.add(node)
                if not self._choose(request.node, troubled):
                    raise RequestError(done.error._replace(message=f"{node} {done.error.message}"))
            elif done and done.error:
                raise RequestError(done.error)
            elif done:
                return Located(done.values[0])
        whys = [f"{each.name} is {each.state}: {each.reason}" for each in self._view.nodes()[:3]]
        raise unavailable("\n".join([f"the cluster has had no live node for {patience:g} s", *whys]))

    def stack(self, question: GetStack) -> Coroutine[Ok]:
        task = self._view.task(question.task)
        if task is None or task.state != RUNNING or not task.node:
            raise invalid(f"task {task_text(question.task)} is not running, so it has no stack")
        stack = yield from self.ask(task.node, ShowStack(task.run), Ok).wait()
        if stack is None:
            raise unavailable(f"{task.node} did not answer")
        return stack

    def _send(
        self, node: str, id: int, messages: Sequence[Message], answer_type: type[T], seconds: float = math.inf
    ) -> Future[T | None]:
        future: Future[T | None] = Future()
        session = self._sessions.peers.get(node)
        for message in messages:
            self._sessions.send(session, message)
        if session and self._can_answer(session):
            self.used[node] = self._view.now
            self._open[id] = _Question(session, answer_type, self._clock() + seconds, future)
        else:
            future.set(None)
        return future

    def _settle(self, id: int, outcome: object) -> None:
        self._open.pop(id).future.set(outcome)

    def _end_job_on(self, node: str, job: int) -> Coroutine[None]:
        ended = yield from self.ask(node, EndJob(job), JobEnded).wait()
        if ended and ended.problem:
            self.warnings[job] = f"what the job's runners wrote on {node} as they exited is lost: {ended.problem}"
        elif ended and ended.killed:
            self.warnings[job] = (
                f"a runner on {node} was killed {EXIT_SECONDS:g} s after the job's last task, "
                "because a thread or an exit handler had not finished"
            )

    def _can_answer(self, session: PeerSession) -> bool:
        return session.open and self._view.liveness(session.node) == HEALTHY

    def _await_node(self, name: str, others: set[str], seconds: float) -> Coroutine[str]:
        """Wait until a node at those places, but none of those others, can take a call, and name it."""
        self.waiting.append(name)
        try:
            yield from until(lambda: self._choose(name, others), seconds, self._clock)
            yield from until(lambda: self._choose(name, others) or not self._view.expects_a_node())
        finally:
            self.waiting.remove(name)
        return self._choose(name, others)

    def _choose(self, name: str, others: set[str]) -> str:
        connected = self._sessions.peers.keys() - others
        nodes = self._view.nodes_at(name)
        able = [node for node in nodes if node.liveness == HEALTHY and node.name in connected and not node.returns]
        return min(able, key=lambda node: (node.state != HEALTHY, not node.idle)).name if able else ""

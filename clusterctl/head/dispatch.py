"""This module hands each message and question to the part of the head that it concerns. It does no I/O."""

import sqlite3
from collections.abc import Callable, Generator, Sequence
from typing import Any

from clusterctl.core.rows import DEAD
from clusterctl.core.scheduler import Heard
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.host import Host
from clusterctl.head.job_files import JobFiles
from clusterctl.head.jobs import Jobs
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.nodes import NodeManager
from clusterctl.head.sessions import PeerSession, Sessions
from clusterctl.protocol import client
from clusterctl.protocol.client import ClientHello, LeaseEnded
from clusterctl.protocol.codec import Malformed, Message, Vocabulary, encode
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.model import Error, RequestError, Spec, unavailable
from clusterctl.protocol.node import Done, Hello, JobEnded, Logged, Printed, ProbeResult, Retiring, Stack
from clusterctl.transport.coroutines import Coroutine
from clusterctl.transport.link import Answer, Ask

Handler = Callable[[PeerSession, Any], Message | Coroutine[Any]]
# These promise nothing about the record, so they can be given while it cannot be written.
_HARMLESS = (
    *(Error, Spec, client.Status, client.Inspection, client.SharedFolder, client.Located, client.Matched, client.Data),
    *(client.Subject, client.TaskView, client.JobPage, client.TaskPage, client.OutputPage, client.DaemonRecord),
)
_HEARD = Heard()


class RequestDispatcher:
    """This answers questions, at once or when what they wait for has happened."""

    def __init__(self, sessions: Sessions, for_clients: dict[type, Handler], for_nodes: dict[type, Handler]) -> None:
        self._sessions = sessions
        self._handlers = for_clients | for_nodes
        self._from_clients = Vocabulary(*for_clients)
        self._from_nodes = Vocabulary(*for_nodes)
        self._waiting: list[tuple[PeerSession, int, Coroutine[Message]]] = []
        self._answers: list[tuple[PeerSession, int, Message]] = []

    def on_ask(self, session: PeerSession, ask: Ask) -> None:
        questions = (self._from_nodes if session.node else self._from_clients).decode(ask.question)
        if len(questions) != 1:
            raise Malformed("not one question")
        self._step(session, ask.id, self._answer(session, questions[0]))

    def step(self) -> bool:
        """Carry on with each open question whose session has not ended, and say whether any is still open."""
        waiting, self._waiting = self._waiting, []
        for session, id, coroutine in waiting:
            if session.open:
                self._step(session, id, coroutine)
            else:
                coroutine.close()
        return bool(self._waiting)

    def send_answers(self, recorded: bool) -> None:
        """Send the answers that are ready, but hold back those that promise something while the turn is unrecorded."""
        answers, self._answers = self._answers, []
        for session, id, answer in answers:
            if recorded or isinstance(answer, _HARMLESS):
                self._sessions.send(session, Answer(id, encode([answer])))
            elif session.open:
                self._answers.append((session, id, answer))

    def _answer(self, session: PeerSession, question: Message) -> Coroutine[Message]:
        try:
            answer = self._handlers[type(question)](session, question)
            return (yield from answer) if isinstance(answer, Generator) else answer
        except RequestError as refusal:
            return refusal.error
        except (OSError, sqlite3.OperationalError) as error:
            return unavailable(f"the head cannot use its disk: {error}").error

    def _step(self, session: PeerSession, id: int, coroutine: Coroutine[Message]) -> None:
        try:
            next(coroutine)
        except StopIteration as stop:
            self._answers.append((session, id, stop.value))
        else:
            self._waiting.append((session, id, coroutine))


class MessageDispatcher:
    """This gives the messages of nodes and clients to the core, except for those that are the head's own business."""

    def __init__(
        self,
        host: Host,
        durable: DurableScheduler,
        sessions: Sessions,
        requests: RequestDispatcher,
        nodes: NodeManager,
        rpc: NodeRpc,
        files: JobFiles,
        jobs: Jobs,
    ) -> None:
        self._host = host
        self._durable = durable
        self._core = durable.core
        self._sessions = sessions
        self._requests = requests
        self._nodes = nodes
        self._rpc = rpc
        self._files = files
        self._jobs = jobs
        self._own: dict[type, Callable[[Any, str], object]] = {
            Done: self._on_done,
            Printed: self._on_printed,
            Logged: self._on_logged,
            Retiring: lambda retiring, node: nodes.retire(node, retiring.reason),
            JobEnded: rpc.on_job_ended,
            ProbeResult: rpc.on_reply,
            Stack: rpc.on_reply,
        }

    def on_messages(self, session: PeerSession, received: Sequence[Message]) -> None:
        """Take in the messages of one frame, which the session's vocabulary has already vouched for."""
        self._core.set_time(self._host.time())
        if session.node:
            self._from_node(session, received)
        else:
            self._from_client_or_newcomer(session, received)

    def _from_node(self, session: PeerSession, received: Sequence[Any]) -> None:
        node, handle = session.node, self._core.handle
        if self._core.view.liveness(node) == DEAD:
            raise Malformed("it has been given up, and must state again what it has")
        handle(_HEARD, node)
        for message in received:
            kind = type(message)
            if kind is Done and message.task and not message.staged:  # Nearly every task ends in this way.
                handle(message, node)
            elif kind is Ask:
                self._requests.on_ask(session, message)
            else:
                self._own.get(kind, handle)(message, node)

    def _from_client_or_newcomer(self, session: PeerSession, received: Sequence[Message]) -> None:
        if session.job:
            self._jobs.renew_lease(session.job)
            if session.leased and not self._core.view.is_open(session.job) and not self._jobs.refusal:
                session.leased = False
                self._sessions.send(session, LeaseEnded(session.job))
        for message in received:
            if isinstance(message, Ask):
                self._requests.on_ask(session, message)
            elif isinstance(message, Hello) and len(received) == 1:
                self._on_hello(session, message)
            elif isinstance(message, ClientHello) and len(received) == 1 and session.proven is None:
                self._sessions.name(session, message.job)
                self._core.handle(message, message.job)
            elif session.job:
                self._core.handle(message, session.job)
            else:
                raise Malformed("a message out of place")

    def _on_hello(self, session: PeerSession, hello: Hello) -> None:
        if session.proven not in (None, hello.name) or not self._core.view.admits(hello):
            self._sessions.drop(session)
            return
        self._sessions.name(session, hello.name)
        self._core.handle(hello, hello.name)
        self._nodes.on_hello(hello)

    def _on_done(self, done: Done, node: str) -> None:
        if done.task:
            self._core.handle(self._files.accept(node, done), node)
        else:
            self._rpc.on_reply(done, node)

    def _on_printed(self, printed: Printed, _: str) -> None:
        self._durable.printed.append(printed)
        if self._nodes.config.owner:  # A private cluster's log ends with it, so a Python client shows it instead.
            self._sessions.send(self._sessions.peers.get(job_of(printed.task)), printed)

    def _on_logged(self, logged: Logged, node: str) -> None:
        if self._nodes.supervisors[node].member.kind == "ssh":  # Other kinds of node write that very file themselves.
            self._host.append_to_log(node, logged.text)

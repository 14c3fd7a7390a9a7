"""Answering questions, at once or when what they wait for has happened.

What nodes and clients tell the head, handed to whichever part it concerns.
"""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

from clusterctl.base.files import private_folder
from clusterctl.base.limits import MIB
from clusterctl.core.model import DEAD, Job, Node
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.job_files import JobFiles
from clusterctl.head.jobs import Jobs
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.nodes import NodeManager
from clusterctl.head.server import PeerSession, Server
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.client import (
    ClientHello,
    DaemonRecord,
    Data,
    Inspection,
    JobPage,
    LeaseEnded,
    Located,
    Matched,
    OutputPage,
    Release,
    SharedFolder,
    Status,
    Subject,
    Submit,
    TaskPage,
    TaskView,
)
from clusterctl.protocol.codec import Malformed, Message, Vocabulary, encode
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.model import Error, RequestError, Spec, unavailable
from clusterctl.protocol.node import (
    Ack,
    Done,
    Dropped,
    Forget,
    Hello,
    JobEnded,
    Logged,
    Printed,
    ProbeResult,
    Retiring,
    Returned,
    SlotReport,
    Stack,
    Stored,
    Stuck,
    Token,
)
from clusterctl.transport.coroutines import Coroutine
from clusterctl.transport.link import Answer, Ask

Handler = Callable[[PeerSession, Any], Message | Coroutine[Any]]
# These promise nothing about the record, so they can be given while it cannot be written.
_HARMLESS = (
    *(Error, Status, Inspection, SharedFolder, Located, Matched),
    *(Subject, TaskView, Spec, JobPage, TaskPage, OutputPage, DaemonRecord, Data),
)


class RequestDispatcher:
    def __init__(self, switchboard: Server, for_clients: dict[type, Handler], for_nodes: dict[type, Handler]) -> None:
        self._switchboard = switchboard
        self._clerks = for_clients | for_nodes
        self._vocabularies = Vocabulary(*for_clients), Vocabulary(*for_nodes)
        self._waiting: list[tuple[PeerSession, int, Coroutine[Message]]] = []
        self._answers: list[tuple[PeerSession, int, Message]] = []

    def on_ask(self, session: PeerSession, ask: Ask) -> None:
        questions = self._vocabularies[bool(session.node)].decode(ask.question)
        if len(questions) != 1:
            raise Malformed("not one question")
        self._step(session, ask.id, self._answer(session, questions[0]))

    def step(self) -> bool:
        """Whether any question is still open."""
        waiting, self._waiting = self._waiting, []
        for session, id, chore in waiting:
            if session.open:
                self._step(session, id, chore)
            else:
                chore.close()
        return bool(self._waiting)

    def send_answers(self, recorded: bool) -> None:
        answers, self._answers = self._answers, []
        for session, id, answer in answers:
            if recorded or isinstance(answer, _HARMLESS):
                self._switchboard.send(session, Answer(id, encode([answer])))
            elif session.open:
                self._answers.append((session, id, answer))

    def _answer(self, session: PeerSession, question: Message) -> Coroutine[Message]:
        try:
            answer = self._clerks[type(question)](session, question)
            return (yield from answer) if isinstance(answer, Generator) else answer
        except RequestError as refusal:
            return refusal.error
        except (OSError, sqlite3.OperationalError) as error:
            return unavailable(f"the head cannot use its disk: {error}").error

    def _step(self, session: PeerSession, id: int, chore: Coroutine[Message]) -> None:
        try:
            next(chore)
        except StopIteration as stop:
            self._answers.append((session, id, stop.value))
        else:
            self._waiting.append((session, id, chore))


LOG_BYTES = 4 * MIB


class MessageDispatcher:
    def __init__(
        self,
        folder: ClusterFolder,
        ledger: DurableScheduler,
        switchboard: Server,
        roster: NodeManager,
        desk: RequestDispatcher,
        errands: NodeRpc,
        files: JobFiles,
        jobs: Jobs,
    ) -> None:
        self._jobs = jobs
        self._folder = folder
        self._ledger = ledger
        self._state = ledger.state
        self._core = core = ledger.core
        self._switchboard = switchboard
        self._roster = roster
        self._desk = desk
        self._errands = errands
        self._files = files
        self._from_nodes: dict[type, Callable[[Node, Any], object]] = {
            Done: self._on_done,
            Returned: core.outcomes.on_returned,
            Printed: self._on_printed,
            Stored: lambda node, stored: core.handles.on_stored(node.name, stored.key),
            Dropped: lambda _, gone: core.handles.on_dropped(gone.place, gone.keys, gone.why),
            SlotReport: self._on_crew,
            Retiring: lambda node, retiring: roster.retire(node, retiring.reason),
            Logged: self._on_logged,
            ProbeResult: lambda _, saw: errands.on_reply(saw),
            JobEnded: errands.on_job_ended,
            Stack: lambda _, stack: errands.on_reply(stack),
            Token: core.ring.on_token,
            Ack: core.ring.on_took,
            Stuck: core.ring.on_stuck,
        }
        self._from_clients: dict[type, Callable[[Job, Any], object]] = {
            Spec: core.on_spec,
            Submit: ledger.on_submit,
            Release: self._on_release,
            Forget: lambda _, forget: core.on_forget(forget.spec),
        }

    def on_messages(self, session: PeerSession, received: Sequence[Message]) -> None:
        state = self._state
        state.now = time.time()
        sender: Any = None
        handlers: dict[type, Callable[[Any, Any], object]] = {}
        if session.node:
            sender, handlers = state.nodes.get(session.node), self._from_nodes
            if sender is None or sender.liveness == DEAD:
                raise Malformed("it has been given up, and must state again what it has")
            self._core.members.on_heard(sender)
        elif session.job:
            self._jobs.renew_lease(session.job)
            sender, handlers = self._ledger.job(session.job), self._from_clients
            if session.leased and not (sender and sender.open) and not self._jobs.refusing:
                session.leased = False
                self._switchboard.send(session, LeaseEnded(session.job))
        for message in received:
            if handler := handlers.get(type(message)):
                if sender:  # A job that was given up may have left the record.
                    handler(sender, message)
            elif isinstance(message, Ask):
                self._desk.on_ask(session, message)
            elif isinstance(message, Hello) and len(received) == 1:
                self._on_hello(session, message)
            elif isinstance(message, ClientHello) and len(received) == 1 and session.proven is None:
                self._switchboard.name(session, message.job)
                if job := self._ledger.job(message.job):
                    self._core.on_awaited(job, message.awaited)
            else:
                raise Malformed("a message out of place")

    def _on_hello(self, session: PeerSession, hello: Hello) -> None:
        if session.proven not in (None, hello.name) or not self._core.members.admits(hello):
            self._switchboard.drop(session)
            return
        self._switchboard.name(session, hello.name)
        # Orders that were held back while the record could not be written belong to its last connection.
        self._state.outbox[:] = [outgoing for outgoing in self._state.outbox if outgoing[0] != hello.name]
        self._core.members.on_hello(hello)
        self._roster.on_hello(hello)

    def _on_done(self, node: Node, done: Done) -> None:
        if not done.task:
            self._errands.on_reply(done)
        else:
            self._core.outcomes.on_done(node, self._files.accept(node, done) if done.staged else done)

    def _on_printed(self, _: Node, printed: Printed) -> None:
        self._ledger.printed.append(printed)
        if self._roster.config.owner:  # A private cluster's log ends with it, so a Python client shows it instead.
            self._switchboard.send(self._switchboard.parties.get(job_of(printed.task)), printed)

    def _on_crew(self, node: Node, crew: SlotReport) -> None:
        node.pids, node.filled_gpus = crew
        self._core.crew.refile(node)

    def _on_logged(self, node: Node, logged: Logged) -> None:
        """Other kinds of node write that very file themselves."""
        if self._roster.supervisors[node.name].member.kind == "ssh":
            with contextlib.suppress(OSError):
                path = self._folder.log(node.name)
                private_folder(path.parent)
                with path.open(
                    "w" if path.exists() and path.stat().st_size > LOG_BYTES else "a", errors="replace"
                ) as log:
                    log.write(logged.text)

    def _on_release(self, job: Job, release: Release) -> None:
        hold = self._core.handles.hold
        for handle in release.handles:
            hold(handle, job.id, False)

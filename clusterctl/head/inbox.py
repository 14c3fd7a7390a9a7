"""What nodes and clients tell the head, handed to whichever part it concerns."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from clusterctl.core.nodes import DEAD, Node
from clusterctl.core.tasks import Job
from clusterctl.head.desk import Desk
from clusterctl.head.errands import Errands
from clusterctl.head.files import Files
from clusterctl.head.ledger import Ledger
from clusterctl.head.roster import Roster
from clusterctl.head.switchboard import Session, Switchboard
from clusterctl.launch.clusters import ClusterFolder
from clusterctl.limits import MIB
from clusterctl.protocol import messages
from clusterctl.protocol.codec import Malformed, Message
from clusterctl.protocol.disk import private_folder
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.links import Ask
from clusterctl.protocol.work import Spec

LOG_BYTES = 4 * MIB


class Inbox:
    def __init__(
        self,
        folder: ClusterFolder,
        ledger: Ledger,
        switchboard: Switchboard,
        roster: Roster,
        desk: Desk,
        errands: Errands,
        files: Files,
    ) -> None:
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
            messages.Done: self._on_done,
            messages.Returned: core.outcomes.on_returned,
            messages.Printed: self._on_printed,
            messages.Stored: lambda node, stored: core.handles.on_stored(node.name, stored.key),
            messages.Dropped: lambda _, gone: core.handles.on_dropped(gone.place, gone.keys, gone.why),
            messages.Crew: self._on_crew,
            messages.Retiring: lambda node, retiring: roster.retire(node, retiring.reason),
            messages.Logged: self._on_logged,
            messages.Saw: lambda _, saw: errands.on_reply(saw),
            messages.JobEnded: errands.on_job_ended,
            messages.Stack: lambda _, stack: errands.on_reply(stack),
            messages.Token: core.ring.on_token,
            messages.Took: core.ring.on_took,
            messages.Stuck: core.ring.on_stuck,
        }
        self._from_clients: dict[type, Callable[[Job, Any], object]] = {
            Spec: core.on_spec,
            messages.Submit: ledger.on_submit,
            messages.Release: self._on_release,
            messages.Forget: lambda _, forget: core.on_forget(forget.spec),
        }

    def on_messages(self, session: Session, received: Sequence[Message]) -> None:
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
            sender, handlers = self._ledger.job(session.job), self._from_clients
        for message in received:
            if (handler := handlers.get(type(message))) and sender:
                handler(sender, message)
            elif isinstance(message, Ask):
                self._desk.on_ask(session, message)
            elif isinstance(message, messages.Hello) and len(received) == 1:
                self._on_hello(session, message)
            elif isinstance(message, messages.ClientHello) and len(received) == 1 and session.proven is None:
                self._switchboard.name(session, message.job)
                if job := self._ledger.job(message.job):
                    self._core.on_awaited(job, message.awaited)
            else:
                raise Malformed("a message out of place")

    def _on_hello(self, session: Session, hello: messages.Hello) -> None:
        if session.proven not in (None, hello.name) or not self._core.members.admits(hello):
            self._switchboard.drop(session)
            return
        self._switchboard.name(session, hello.name)
        # Orders that were held back while the record could not be written belong to its last connection.
        self._state.outbox[:] = [outgoing for outgoing in self._state.outbox if outgoing[0] != hello.name]
        self._core.members.on_hello(hello)
        self._roster.supervisors[hello.name].on_hello()

    def _on_done(self, node: Node, done: messages.Done) -> None:
        if not done.task:
            self._errands.on_reply(done)
        else:
            self._core.outcomes.on_done(node, self._files.accept(node, done) if done.staged else done)

    def _on_printed(self, _: Node, printed: messages.Printed) -> None:
        self._ledger.printed.append(printed)
        if self._roster.config.owner:  # A private cluster's log ends with it, so a Python client shows it instead.
            self._switchboard.send(self._switchboard.parties.get(job_of(printed.task)), printed)

    def _on_crew(self, node: Node, crew: messages.Crew) -> None:
        node.pids, node.filled_gpus = crew
        self._core.crew.refile(node)

    def _on_logged(self, node: Node, logged: messages.Logged) -> None:
        """Other kinds of node write that very file themselves."""
        if self._roster.supervisors[node.name].member.kind == "ssh":
            with contextlib.suppress(OSError):
                path = private_folder(self._folder.node(node.name)) / "node.log"
                with path.open(
                    "w" if path.exists() and path.stat().st_size > LOG_BYTES else "a", errors="replace"
                ) as log:
                    log.write(logged.text)

    def _on_release(self, job: Job, release: messages.Release) -> None:
        hold = self._core.handles.hold
        for handle in release.handles:
            hold(handle, job.id, False)

"""The head's loop: drain the sockets, decide, commit once, and send one message to each peer."""

import contextlib
import fcntl
import gc
import os
import signal
import sqlite3
import sys
import time
from pathlib import Path

from clusterctl.base import system
from clusterctl.base.files import log
from clusterctl.base.limits import HEARTBEAT_SECONDS, TICK_SECONDS, TICKS_PER_HEARTBEAT
from clusterctl.core.model import Outgoing
from clusterctl.errors import ClusterUnavailable
from clusterctl.head.dispatch import Handler, MessageDispatcher, RequestDispatcher
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.job_files import JobFiles
from clusterctl.head.jobs import Jobs
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.nodes import NodeManager
from clusterctl.head.server import PeerSession, Server
from clusterctl.head.status import StatusReporter
from clusterctl.head.store import HeadStore
from clusterctl.launch import daemons
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.client import (
    Cancel,
    CheckSharedFolder,
    Confirm,
    Down,
    GetStack,
    GetStatus,
    Gone,
    Hold,
    Inspect,
    JobStatus,
    Join,
    KeepManifest,
    Leave,
    Locate,
    Matched,
    MatchFiles,
    OpenJob,
    Remove,
    RunAtOnce,
    SealJob,
    Upload,
    Watch,
)
from clusterctl.protocol.codec import Message
from clusterctl.protocol.model import HEAD, Ok, unavailable
from clusterctl.protocol.node import Ack, Assign, Deliver, FindFiles, FindProject, Free, Ping, Successor, Token, Welcome
from clusterctl.record import database
from clusterctl.record.journal import Journal
from clusterctl.record.queries import Queries
from clusterctl.transport.coroutines import Background, Coroutine, until
from clusterctl.transport.loop import EventLoop

TICKS_PER_TRIM = 6000
LAST_WORDS_MS = 1000
_HEARTBEAT = (Token, Ack, Ping, Successor, Welcome)


class Head:
    def __init__(self, folder: ClusterFolder) -> None:
        self._folder = folder
        self._reactor = reactor = EventLoop()
        with database.reading(folder.record):
            journal = Journal(database.open_to_write(folder.record))
            self._ledger = ledger = DurableScheduler(journal, folder.config().settings, time.time())
        self._core, self._state = ledger.core, ledger.state
        self._switchboard = switchboard = Server(
            reactor, lambda *received: self._inbox.on_messages(*received), lambda *post: self._store.on_post(*post)
        )
        self._store: HeadStore = HeadStore(folder, ledger, switchboard)
        self._roster = NodeManager(reactor, folder, self._core, switchboard, self._store)
        self._errands = NodeRpc(self._state, switchboard)
        self._files = JobFiles(reactor, self._core, self._store, self._errands)
        self._jobs = Jobs(folder, ledger, self._store, self._errands)
        self._reporter = StatusReporter(ledger, self._roster, self._errands)
        self._queries = Queries(folder, journal, self._reporter)
        self._desk = RequestDispatcher(switchboard, self._clients_clerks(), self._nodes_clerks())
        self._inbox: MessageDispatcher = MessageDispatcher(
            folder, ledger, switchboard, self._roster, self._desk, self._errands, self._files, self._jobs
        )
        self._ending: Background[Gone] | None = None
        self._over = False
        self._ticks = 0
        self._ticked = 0.0

    def run(self) -> None:
        self._roster.resume()
        if self._roster.config.owner:
            self._reactor.on_signal(signal.SIGTERM, lambda: self._end(discard=True))
        impatient = True
        while not self._over:
            self._reactor.turn(0 if impatient else self._ticked + TICK_SECONDS - time.monotonic())
            impatient = self._turn()
        self._turn()
        self._desk.send_answers(recorded=True)
        self._switchboard.flush(recorded=False)
        self._reactor.close(LAST_WORDS_MS)
        with contextlib.suppress(sqlite3.Error):
            self._ledger.journal.close()
        if (owner := self._roster.config.owner) and not owner.alive():
            daemons.sweep(self._roster.config)
            self._folder.remove()

    def _turn(self) -> bool:
        """Whether another should follow at once."""
        state, ledger = self._state, self._ledger
        state.now = time.time()
        if time.monotonic() - self._ticked >= TICK_SECONDS:
            self._tick()
        waiting = self._desk.step() | self._roster.step()
        if self._ending and not self._over and not self._ending.step():
            self._ending = None
        if not self._reporter.trouble:
            ledger.feed()
        self._core.decide()
        changed = bool(state.changes)
        recorded = self._commit()
        while state.ended:
            self._errands.end_job(state.ended.popleft())
        self._desk.send_answers(recorded)
        self._switchboard.flush(recorded)
        return recorded and changed and (waiting or bool(self._ending) or any(j.unfed for j in state.active.values()))

    def _tick(self) -> None:
        self._ticked = time.monotonic()
        self._core.tick()
        self._roster.tick(self._errands.waiting > 0 or any(job.unsettled for job in self._state.active.values()))
        self._store.transfers.tick()
        if (owner := self._roster.config.owner) and not owner.alive():
            self._end(discard=True)
        if self._ticks % TICKS_PER_HEARTBEAT == 0:
            self._jobs.age_leases(HEARTBEAT_SECONDS)
            self._files.tick()
            self._reporter.sample()
            self._switchboard.age(HEARTBEAT_SECONDS)
            with contextlib.suppress(sqlite3.OperationalError):
                self._ledger.tidy()
        if self._ticks % TICKS_PER_TRIM == TICKS_PER_HEARTBEAT:
            self._files.trim()
            self._store.tidy()
            with contextlib.suppress(OSError):  # So that whatever clears out /tmp sees that they are in use.
                for path in Path(self._roster.config.sockets).iterdir():
                    os.utime(path)
        self._ticks += 1

    def _commit(self) -> bool:
        """If the record cannot be written, nothing is lost: all but the heartbeat waits until it can."""
        state, ledger, reporter = self._state, self._ledger, self._reporter
        notices, printed = state.fresh_notices, bool(ledger.printed)
        try:
            outgoing = ledger.commit()
        except sqlite3.OperationalError as error:
            reporter.trouble = self._jobs.refusing = f"cannot write {self._folder.record}: {error}"
            self._send([each for each in state.outbox if isinstance(each[1], _HEARTBEAT)])
            state.outbox[:] = [each for each in state.outbox if not isinstance(each[1], _HEARTBEAT)]
            return False
        if reporter.trouble:
            reporter.trouble = self._jobs.refusing = ""
        if printed:
            reporter.printed = ledger.journal.last_serial()
        for notice in notices:
            log(f"{notice.subject} {notice.text}")
        self._send(outgoing)
        return True

    def _send(self, outgoing: list[Outgoing]) -> None:
        send, parties, recipes = self._switchboard.send, self._switchboard.parties, self._state.recipes
        for to, message in outgoing:
            if to == HEAD and isinstance(message, Free):
                for key in message.keys:
                    self._store.values.remove(key)
            elif type(message) is Assign and (recipe := recipes.get(message.spec)) and recipe.spec.files:
                self._files.on_assigned(message)
            send(parties.get(to), message)

    # Going down.

    def _end(self, discard: bool) -> Background[Gone]:
        self._ending = self._ending or Background(self._go_down(discard))
        return self._ending

    def _go_down(self, discard: bool) -> Coroutine[Gone]:
        state, supervisors = self._state, self._roster.supervisors
        self._jobs.refusing = "it is being taken down"
        try:
            if not discard:  # After a crash, only the nodes know which values they have.
                awaited = self._core.members.awaited
                yield from until(lambda: all(supervisors[n.name].failures for n in awaited), state.settings.dead_after)
            yield from self._jobs.end_all()
            unsaved = () if discard else (yield from self._store.save_kept())
            problems = yield from self._roster.dismiss(list(supervisors), force=True)
        finally:
            self._jobs.refusing = ""
        yield
        self._files.tick()
        self._over = True
        log("down")
        return Gone(problems, unsaved)

    # Who answers what.

    def _clients_clerks(self) -> dict[type, Handler]:
        jobs, reporter, roster, store, errands = self._jobs, self._reporter, self._roster, self._store, self._errands
        return {
            OpenJob: self._open_job,
            Confirm: lambda _, question: jobs.confirm(question),
            SealJob: lambda _, question: self._seal_job(question),
            Upload: lambda _, question: store.upload(question),
            MatchFiles: lambda _, question: Matched(store.cache.match(question.files)),
            KeepManifest: lambda _, question: store.keep_manifest(question),
            **dict.fromkeys(self._queries.handlers, self._query),
            Watch: lambda _, question: reporter.watch(jobs.find(question.job), question),
            Cancel: lambda _, question: jobs.cancel(question),
            Remove: lambda _, question: jobs.remove(question),
            Hold: lambda _, question: store.hold(question),
            Locate: lambda _, question: store.locate(question),
            Inspect: lambda _, question: reporter.inspect(question),
            GetStatus: lambda _, question: reporter.status(),
            GetStack: lambda _, question: errands.stack(question),
            RunAtOnce: lambda _, question: errands.run(question),
            CheckSharedFolder: lambda _, question: errands.survey(question),
            Join: lambda _, question: self._join(question),
            Leave: lambda _, question: roster.leave(question),
            Down: lambda _, question: self._end(question.discard).wait(),
        }

    def _nodes_clerks(self) -> dict[type, Handler]:
        files, nodes = self._files, self._state.nodes
        return {
            FindProject: lambda session, question: files.find_project(nodes[session.node], question),
            FindFiles: lambda session, question: files.find_files(nodes[session.node], question),
            Deliver: lambda session, question: files.deliver(nodes[session.node], question),
        }

    def _open_job(self, session: PeerSession, question: OpenJob) -> JobStatus:
        job = self._jobs.open(question)
        self._switchboard.name(session, job.id)
        return self._reporter.job(job.row())

    def _seal_job(self, question: SealJob) -> Coroutine[JobStatus]:
        job = yield from self._jobs.seal(question)
        status = self._reporter.job(job.row())
        self._errands.warnings.pop(job.id, None)
        return status

    def _query(self, _: PeerSession, question: Message) -> Coroutine[Message]:
        """Answer from the record, once that has all that the client sent before the question."""
        yield from self._ledger.recorded()
        try:
            with database.reading(self._folder.record):
                return self._queries.answer(question)
        except database.Unreadable as error:
            raise unavailable(str(error)) from None

    def _join(self, join: Join) -> Ok:
        if self._ending:
            self._jobs.check_taking()
        return self._roster.join(join)


def main(path: str) -> None:
    """Whoever started the head reads one word from its stdout, or else the reason why it could not start."""
    folder = ClusterFolder(Path(path))
    system.raise_descriptor_limit()
    gc.set_threshold(50_000)  # Tasks come and go by the thousand, and hardly any are in cycles.
    try:
        fcntl.flock(os.open(folder.path / "head.lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
        head = Head(folder)
        folder.note_head()
    except (ClusterUnavailable, OSError) as error:
        problem = "another head is running" if isinstance(error, BlockingIOError) else error
        os.write(
            1, str(folder.unwritable(problem) if isinstance(problem, OSError) else problem).encode(errors="replace")
        )
        sys.exit(1)
    log(f"head {os.getpid()} started")
    with contextlib.suppress(BrokenPipeError):
        os.write(1, daemons.READY)
    os.dup2(2, 1)
    head.run()
    os._exit(0)

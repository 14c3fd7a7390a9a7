"""The head as a whole. In each turn it takes in what has arrived, decides, commits once, and then sends.

    frames ─▶ sessions ─┬─ messages ──▶ core ──▶ durable: one commit ──▶ sessions: one body for each peer
                        └─ questions ─▶ dispatch ─▶ the part that answers, at once or as a coroutine

A commit or a send for each task would cost more than a short task does. So work is done per turn, and no timer holds
back a lone task to make turns fuller. Nothing that promises anything is sent before its turn is recorded, so a head can
be killed at any moment.

The loop must never block, or healthy nodes would look silent. What takes longer than a turn is a coroutine
(`transport/coroutines.py`), and the user's disk is touched only in threads. The record, each page of a query, and the
chunks of large values are read and written on the loop.

The core does not make every decision. When to restart a node is for `supervisor.py`, and when a client is gone for
`jobs.py`.
"""

import functools
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

from clusterctl.base.limits import HEARTBEAT_SECONDS, TICK_SECONDS, TICKS_PER_HEARTBEAT
from clusterctl.core.rows import DEAD, IDLE, STARTING, Outgoing
from clusterctl.head.blocks import HeadBlocks
from clusterctl.head.cache import HeadCache
from clusterctl.head.confinement import Confinement
from clusterctl.head.copies import FolderCopies
from clusterctl.head.datasets import DataSetSource
from clusterctl.head.dispatch import Handler, RequestDispatcher
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.endings import Endings
from clusterctl.head.environments import EnvironmentBroker
from clusterctl.head.host import Host
from clusterctl.head.jobs import Jobs
from clusterctl.head.leases import Leaseholder, LeaseRelay
from clusterctl.head.migration import migrate
from clusterctl.head.nested import Parents
from clusterctl.head.node_rpc import NodeRpc
from clusterctl.head.nodes import NodeManager
from clusterctl.head.outputs import OutputReceiver
from clusterctl.head.ports import find_server
from clusterctl.head.projects import Projects
from clusterctl.head.relays import Relays
from clusterctl.head.secrets import Secrets
from clusterctl.head.sessions import PeerSession, Sessions
from clusterctl.head.status import StatusReporter
from clusterctl.head.store import HeadStore
from clusterctl.head.terminals import TerminalRelay
from clusterctl.head.upkeep import Upkeep
from clusterctl.head.variables import Variables
from clusterctl.launch.folders import ClusterConfig
from clusterctl.protocol import cache, client, software, terminal, trees
from clusterctl.protocol import node as nodes
from clusterctl.protocol.answers import Ok, unavailable
from clusterctl.protocol.client import ClientHello, Gone, JobClosed, JobStatus
from clusterctl.protocol.codec import Malformed, Message
from clusterctl.protocol.ids import ParsedId, job_of
from clusterctl.protocol.leases import Lease, Relayed, Relinquished
from clusterctl.protocol.node import Assign, Done, Free, Hello, Logged, Printed
from clusterctl.protocol.stored import HEAD, STDERR, STDOUT, Owner, Spec
from clusterctl.record import database
from clusterctl.record.journal import Journal
from clusterctl.record.queries import Queries
from clusterctl.transport.coroutines import Background, Coroutine, Coroutines, until
from clusterctl.transport.link import Answer, Ask, Data

TICKS_PER_TRIM = 6000
# Going down waits this long for detached jobs' results to be written. Their commands then go on without the head.
_SAVING_SECONDS = 10.0
# A reader waits this long for its first client.
_READER_SECONDS = 10.0
# These questions may concern calls that have been made under a lease, or would be.
_ABOUT_CALLS = {
    *(client.Cancel, client.Steer, client.PauseNode, client.Leave, client.Down, client.Hold, client.Inspect),
    *(client.Find, client.GetTask, client.GetTasks, client.ListTasks),
}


class Head:
    """The head has no socket, clock or thread of its own. Its host gives frames to `sessions`, and calls `turn`."""

    def __init__(self, host: Host, journal: Journal, reader: bool = False) -> None:
        """A `reader` only answers from the record of a cluster that is down, and ends when nobody asks any more."""
        self._reader = reader
        self.over = False  # The cluster is down, and only `finish` is left to call.
        self._host = host
        self._coroutines = coroutines = Coroutines()
        config = host.folder.config()
        self._durable = durable = DurableScheduler(journal, config.settings, host.time())
        self.core = core = durable.core
        self.sessions = sessions = Sessions(self._on_messages, self._on_datagram, host.send_to_client)
        self._store: HeadStore = HeadStore(host, core, sessions, durable.news)
        self._nodes = NodeManager(host, core, self._store)
        self._variables = Variables(host.folder.variables, core, private=bool(config.owner))
        self._rpc = NodeRpc(core, sessions, coroutines, host.clock, self._variables)
        self._blocks: HeadBlocks = HeadBlocks(host, core, sessions)
        migrate(host.folder, journal, self._blocks)
        self._relays = Relays(core)
        self._copies = FolderCopies(core, self._rpc)
        self._projects = Projects(host, core, self._blocks, self._rpc, self._copies)
        self._outputs = OutputReceiver(host, durable, self._blocks, self._copies, self._projects, self._conclude)
        self._datasets = DataSetSource(host, core, self._blocks, self._relays, self._projects.home_of, self._rpc.specs)
        self._environments = EnvironmentBroker(host, core, self._rpc, self._blocks, self._relays, self._projects.see)
        self._endings = Endings(host, core, coroutines)
        self._secrets = Secrets(host.folder.secrets, core)
        self._terminals = TerminalRelay(core, self._rpc, self._secrets, self._variables)
        self._upkeep = Upkeep(host, durable, self._store, self._blocks)
        self._jobs = Jobs(host, durable, self._store, self._rpc, self._upkeep, coroutines)
        self._reporter = StatusReporter(durable, self._nodes, self._rpc, self._datasets, self._environments, host.clock)
        self._queries = Queries(host.folder, journal, self._reporter)
        self._cache = HeadCache(durable, self._queries, self._rpc)
        self._parents = Parents(core, self._rpc, host.folder.name)
        self._confinement = Confinement(core)
        self._leaseholder = Leaseholder(core, sessions, host.clock)
        self._lease_relay = LeaseRelay(core, sessions, host.loop)
        self._requests = RequestDispatcher(sessions, coroutines, self._handlers(), self._admit, host.log)
        self._own_messages: dict[type, Callable[[Any, str], object]] = {
            Done: self._on_done,
            Printed: self._on_printed,
            Relayed: self._lease_relay.on_relayed,
            nodes.Activity: self._reporter.activities.on_activity,
            Logged: self._on_logged,
            nodes.Retiring: lambda retiring, node: self._nodes.retire(node, retiring.reason),
            Answer: self._rpc.on_answer,
        }
        self._ending: Background[Gone] | None = None
        self._ended: list[int] = []  # The end of these jobs has yet to be recorded.
        self._ticks = 0
        host.serve(sessions, self._nodes.identify)

    @property
    def config(self) -> ClusterConfig:
        return self._nodes.config

    @property
    def is_ending(self) -> bool:
        return self._ending is not None

    def start(self) -> None:
        """Start the members that are not running, and reach those that are."""
        self._nodes.resume()

    def turn(self, tick: bool) -> bool:
        """Act on all that has arrived, and with `tick` on the deadlines. Say whether another turn should follow.

        If the record cannot be written, nothing is lost: all but the heartbeat waits until it can.
        """
        self.core.set_time(self._host.time())
        if tick:
            self._tick()
        if self._durable.is_purging:
            self._tidy()
        waiting = self._outputs.step() | self._nodes.step()  # Not `or`: both must take their step.
        self._coroutines.step()
        if self._ending and not self.over and not self._ending.step():
            self._ending = None
        changes, messages, heartbeats, ended = self._durable.commit()
        recorded = not self._durable.failure
        if heartbeats:
            self._send(heartbeats)
        if recorded:
            self._send(messages)
        if recorded and changes:
            for notice in changes.notices:
                self._host.log(f"{notice.subject} {notice.text}")
        for job, names in ended:
            self._rpc.end_job(job, names)
            self._ended.append(job)
        if recorded and (self._ended or tick):
            while self._ended:
                self._endings.on_ended(self._ended.pop(0))
            self._secrets.step()
            self._variables.step()
        self._requests.send_answers(recorded)
        self.sessions.flush(recorded)
        waiting = waiting or bool(self._coroutines.due or self._ending)
        has_more = changes is not None and (waiting or self.core.view.unfed)
        return self._coroutines.fresh or (recorded and (has_more or self._durable.is_purging))

    def end(self, discard: bool) -> Background[Gone]:
        """Begin to take the cluster down, unless that has begun. Kept values are saved, unless they are discarded."""
        self._ending = self._ending or Background(self._go_down(discard))
        return self._ending

    def finish(self) -> None:
        """Send the last answers of a head that is over, whether or not the record can be written."""
        self.turn(tick=False)
        self._requests.send_answers(recorded=True)
        self.sessions.flush(recorded=False)

    def _tick(self) -> None:
        self.core.tick()
        self._durable.news.tell(self._durable.news.awaited)
        self._rpc.tick()
        self._leaseholder.tick()
        self._lease_relay.tick()
        self._nodes.tick(self._is_wanted, self._rpc.used)
        self._store.transfers.tick()
        if (owner := self._nodes.config.owner) and self._host.has_exited(Owner(*owner)):
            self.end(discard=True)
        if self._reader and self._ticks * TICK_SECONDS > _READER_SECONDS and not self.sessions.by_identity:
            self.end(discard=False)
        if self._ticks % TICKS_PER_HEARTBEAT == 0:
            self._jobs.age_clients(HEARTBEAT_SECONDS)
            self._coroutines.start(self._outputs.tidy())
            self._projects.tidy()
            self._cache.tidy()
            self._datasets.tidy()
            self._environments.tidy()
            self._terminals.tidy()
            self._reporter.sample()
            self.sessions.age(HEARTBEAT_SECONDS)
            self._durable.fit()
            self._tidy()
        if self._ticks % TICKS_PER_TRIM == TICKS_PER_HEARTBEAT:
            self._coroutines.start(self._blocks.trim())
            self._coroutines.start(self._store.tidy())
            self._host.touch_sockets()
        self._ticks += 1

    def _tidy(self) -> None:
        try:
            self._durable.tidy()
        except sqlite3.OperationalError:  # The log may have taken the last of the disk. The next heartbeat goes on.
            self._durable.fit(urgent=True)

    def _is_wanted(self, name: str) -> bool:
        """Say whether to ask Slurm for a node again. Those that were idle come back only as far as there is need."""
        view, waiting = self.core.view, self._rpc.waiting
        if view.node(name).state != IDLE:
            return bool(waiting) or any(job.unsettled for job in view.active_jobs())
        for able in map(view.nodes_at, waiting):
            if any(node.name == name for node in able) and not any(node.state == STARTING for node in able):
                return True
        return view.has_work_for(name)

    def _send(self, outgoing: Sequence[Outgoing]) -> None:
        """Pass on the core's messages, after whatever must precede each. The locals and `type` are for speed."""
        send, peers, spec_of = self.sessions.send, self.sessions.peers, self.core.view.spec
        for to, message in outgoing:
            if to == HEAD and isinstance(message, Free):
                for key in message.keys:
                    self._host.values.remove(key)
            elif type(message) is Assign and (spec := spec_of(message.spec)):
                if message.lease:
                    self._lease_relay.expect(str(to), message)
                if spec.files:
                    self._outputs.on_assigned(message)
                if follow := self._copies.before_assign(str(to), message, spec):
                    send(peers.get(to), follow)
            elif type(message) is client.Settled and (session := peers.get(to)):
                if generation := self._copies.has_news(session.job, session.told):
                    session.told = generation
                    send(session, trees.Delivered())
            elif type(message) is Spec:
                message = self._variables.filled_in(self._secrets.filled_in(message), str(to))
            send(peers.get(to), message)

    def _go_down(self, discard: bool) -> Coroutine[Gone]:
        view, supervisors = self.core.view, self._nodes.supervisors

        def all_have_spoken_or_failed() -> bool:
            return all(supervisors[name].failures for name in view.awaited())

        self._jobs.going_down = True
        try:
            if not discard:  # After a crash, only the nodes know which values they have.
                yield from until(all_have_spoken_or_failed, view.settings.dead_after, self._host.clock)
            yield from self._jobs.end_all()
            yield from until(lambda: not self._endings.busy, _SAVING_SECONDS, self._host.clock)
            self._endings.let_go()
            unsaved = () if discard else (yield from self._store.save_kept())
            problems = yield from self._nodes.dismiss(list(supervisors), force=True)
        finally:
            self._jobs.going_down = False
        yield
        yield from until(lambda: not self._outputs.is_busy, _SAVING_SECONDS, self._host.clock)
        yield from self._outputs.tidy()
        self.over = True
        self._host.log("down")
        return Gone(problems, unsaved)

    # Messages go to the core, except for those that are the head's own business.

    def _on_messages(self, session: PeerSession, received: Sequence[Message]) -> None:
        """Take in the messages of one frame, which the session's vocabulary has already vouched for."""
        self.core.set_time(self._host.time())
        if session.node:
            self._from_node(session, received)
        else:
            self._from_client_or_newcomer(session, received)

    def _from_node(self, session: PeerSession, received: Sequence[Any]) -> None:
        node, handle = session.node, self.core.handle
        if self.core.view.liveness(node) == DEAD:
            raise Malformed("it has been given up, and must state again what it has")
        self.core.on_heard(node)
        for message in received:
            kind = type(message)
            # Nearly every task ends in the first way, which goes straight to the core.
            if kind is Done and message.task and not (message.error or self._upkeep.output_dropped):
                handle(message, node)
            elif kind is Ask:
                self._requests.on_ask(session, message)
            else:
                self._own_messages.get(kind, handle)(message, node)

    def _from_client_or_newcomer(self, session: PeerSession, received: Sequence[Message]) -> None:
        if session.job:
            self._jobs.on_heard(session.job)
            if session.seems_open and not self.core.view.is_open(session.job) and not self._jobs.refusal:
                session.seems_open = False
                self.sessions.send(session, JobClosed(session.job))
        for message in received:
            if session.proven:
                message = self._confinement.confined(session, message)
            if isinstance(message, Ask):
                self._requests.on_ask(session, message)
            elif isinstance(message, Hello) and len(received) == 1:
                self._on_hello(session, message)
            elif isinstance(message, ClientHello) and len(received) == 1:
                self.sessions.name(session, message.job)
                session.echo = message.echo
                self.core.handle(message, message.job)
            elif type(message) is Relinquished:
                self._leaseholder.on_relinquished(session)
            elif session.job and type(message) is Spec:
                self.core.handle(self._variables.taken_out(session.job, message), session.job)
            elif session.job:
                self.core.handle(message, session.job)
            else:
                raise Malformed("a message out of place")

    def _on_hello(self, session: PeerSession, hello: Hello) -> None:
        if session.proven not in (None, hello.name) or not self.core.view.admits(hello):
            self.sessions.drop(session)
            return
        self.sessions.name(session, hello.name)
        if self.core.view.liveness(hello.name) == DEAD:
            self._copies.bury(hello.name)
            self.sessions.send(session, trees.Buried())
        self.core.handle(hello, hello.name)
        self._nodes.supervisors[hello.name].on_hello()

    def _on_done(self, done: Done, node: str) -> None:
        if done.task:
            self._conclude(done, node)
        else:
            self._rpc.on_done(done, node)

    def _conclude(self, done: Done, node: str) -> None:
        self._outputs.on_ended(done.run)
        self.core.set_time(self._host.time())  # A task's outputs are never younger than its end.
        if node in self._nodes.supervisors:
            self.core.handle(self._upkeep.concluded(done), node)

    def _on_datagram(self, sender: str, message: Message, data: Data) -> None:
        reply = functools.partial(self.sessions.send_datagram, sender)
        if isinstance(message, trees.GivePieces | trees.Pieces):
            self._blocks.exchange.receive(message, data, reply, self._host.loop)
        else:
            self._store.transfers.receive(message, data, sender, reply)

    def _on_printed(self, printed: Printed, _: str) -> None:
        if printed.task in self._upkeep.output_dropped:
            return
        self._durable.printed.append(printed)
        if printed.stream in (STDOUT, STDERR):
            # A child's output goes to the nearest client that shows any, since from there it is passed on.
            for job in map(job_of, (printed.task, *reversed(self.core.view.ancestors(job_of(printed.task))))):
                if (session := self.sessions.peers.get(job)) and session.echo:
                    self.sessions.send(session, printed)
                    return

    def _on_logged(self, logged: Logged, node: str) -> None:
        if self._nodes.supervisors[node].member.kind == "ssh":  # Other kinds of node write that very file themselves.
            self._host.append_to_log(node, logged.text)

    # Questions.

    def _handlers(self) -> dict[type, Handler]:
        jobs, reporter, store, projects = self._jobs, self._reporter, self._store, self._projects
        confinement, environments = self._confinement, self._environments
        owns, sees = confinement.owns, confinement.sees

        def owns_job(who: PeerSession, asked: Any) -> bool:
            return owns(who, [asked.job])

        query = functools.partial(Handler, self._query, harmless=True)
        return {
            client.OpenJob: Handler(self._open_job, with_session=True, needs_nodes=True, in_task=confinement.may_open),
            client.FindParent: Handler(
                self._parents.find, harmless=True, needs_nodes=True, in_task=lambda who, asked: asked.node == who.proven
            ),
            Lease: Handler(self._leaseholder.grant, with_session=True, harmless=True),
            client.Confirm: Handler(jobs.confirm, in_task=owns_job),
            client.SealJob: Handler(self._seal_job, in_task=owns_job),
            client.Watch: Handler(self._watch, in_task=owns_job),
            client.Cancel: Handler(jobs.cancel, in_task=lambda who, asked: owns(who, _jobs_in(asked))),
            client.Steer: Handler(self._steer),
            client.PauseNode: Handler(self._nodes.pause),
            client.Remove: Handler(jobs.remove),
            client.Clean: Handler(self._upkeep.clean, harmless=True),
            trees.Offer: Handler(self._blocks.offer, with_session=True, harmless=True, needs_nodes=True),
            trees.ListDeliveries: Handler(self._outputs.waiting.list, harmless=True),
            trees.MarkLanded: Handler(self._outputs.waiting.mark_landed),
            trees.Attend: Handler(self._attend, harmless=True),
            trees.Supply: Handler(projects.submitters.supply, harmless=True),
            trees.CatchUp: Handler(
                lambda session, _: self._copies.catch_up(session.job), with_session=True, in_task=lambda who, _: who.job
            ),
            client.Upload: Handler(store.upload, harmless=True, needs_nodes=True, in_task=confinement.may_upload),
            client.Hold: Handler(store.hold, in_task=confinement.may_hold),
            client.Locate: Handler(
                store.locate, harmless=True, in_task=lambda who, asked: sees(who, [job_of(asked.handle)])
            ),
            client.CheckSharedFolder: Handler(projects.check_shared, harmless=True, needs_nodes=True),
            software.SurveyNodes: Handler(environments.survey, harmless=True),
            software.GetInstalling: Handler(lambda asked: Ok(environments.describe(asked.software))),
            client.Inspect: Handler(
                reporter.inspect, harmless=True, in_task=lambda who, asked: sees(who, _jobs_in(asked))
            ),
            client.GetStatus: Handler(
                self._status, with_session=True, harmless=True, needs_nodes=True, in_task=lambda who, _: who.job
            ),
            terminal.Exchange: Handler(self._exchange, harmless=True),
            terminal.FindServer: Handler(
                functools.partial(find_server, self.core, self._rpc, self._durable.news), harmless=True
            ),
            client.GetStack: Handler(self._rpc.stack),
            client.RunAtOnce: Handler(self._rpc.run, harmless=True, needs_nodes=True),
            client.Join: Handler(self._join, needs_nodes=True),
            client.GetNodeConfig: Handler(lambda asked: self._nodes.config_for(asked.name), harmless=True),
            client.Leave: Handler(self._nodes.leave),
            client.Down: Handler(lambda asked: self.end(asked.discard).wait()),
            **dict.fromkeys(self._queries.handlers, query()),
            client.GetClusterId: query(in_task=lambda *_: True),
            client.Find: query(in_task=lambda who, asked: sees(who, [ParsedId.parse(asked.text).job_number or 0])),
            client.GetTask: query(in_task=lambda who, asked: sees(who, [job_of(asked.id)])),
            client.GetSpec: query(in_task=lambda who, asked: sees(who, [job_of(asked.id)])),
            client.GetJob: query(in_task=owns_job),
            client.ListTasks: query(in_task=owns_job),
            client.ReadOutput: query(in_task=lambda who, asked: confinement.is_own(who, asked.first, asked.last)),
            client.ReadAttempts: query(in_task=lambda who, asked: confinement.is_own(who, asked.task)),
            trees.FindProject: Handler(projects.find_project, by_node=True),
            trees.FindFiles: Handler(projects.find_files, by_node=True),
            trees.HearParents: Handler(self._copies.hear_parents, by_node=True),
            trees.FindContent: Handler(projects.find_content, by_node=True),
            trees.FindData: Handler(lambda _, asked: self._datasets.find(asked), by_node=True),
            trees.Fetching: Handler(self._relays.on_fetching, by_node=True),
            software.FindBuild: Handler(lambda _, asked: environments.find_build(asked), by_node=True),
            software.FindTrees: Handler(lambda _, asked: environments.find_trees(asked), by_node=True),
            software.FindRequirements: Handler(
                lambda node, asked: self._nodes.requirements(node, asked, environments.build_requirements), by_node=True
            ),
            cache.FindTrace: Handler(self._cache.find_trace, by_node=True),
            cache.Borrow: Handler(self._cache.borrow, by_node=True),
            trees.Deliver: Handler(self._outputs.deliver, by_node=True),
        }

    def _admit(self, session: PeerSession, question: Message, handler: Handler) -> Coroutine[None]:
        if session.proven and not session.node:
            self._confinement.check(session, question, handler.in_task)
        if self._reader and handler.needs_nodes:
            raise unavailable(str(self._host.folder.absence()))
        if type(question) in _ABOUT_CALLS:
            yield from self._leaseholder.recall(session)

    def _attend(self, question: trees.Attend) -> Coroutine[trees.Wanted]:
        return self._projects.submitters.attend(question, self._durable.journal.last_delivery)

    def _watch(self, question: client.Watch) -> Coroutine[JobStatus]:
        return self._reporter.watch(self._jobs.find(question.job), question)

    def _open_job(self, session: PeerSession, question: client.OpenJob) -> Coroutine[JobStatus]:
        parent = (yield from self._parents.of(session, question)) if question.parent else None
        job = self._jobs.open(question, parent)
        if question.on_end:
            yield from self._endings.add(job.id, question.on_end)
        if question.secrets:
            self._secrets.add(job.id, question.secrets)
        self.sessions.name(session, job.id)
        session.echo = question.echo
        return self._reporter.job(job)

    def _status(self, session: PeerSession, _: client.GetStatus) -> client.Status:
        status = self._reporter.status(self._jobs.trouble)
        return status._replace(jobs=(), notices=(), failures=()) if session.proven else status

    def _exchange(self, question: terminal.Exchange) -> Coroutine[terminal.Exchanged]:
        self._nodes.check_member(question.node)
        return self._terminals.exchange(question)

    def _steer(self, question: client.Steer) -> JobStatus:
        self._jobs.find(question.job)
        self.core.steer(question)
        return self._reporter.job(self._jobs.find(question.job))

    def _seal_job(self, question: client.SealJob) -> Coroutine[JobStatus]:
        job = yield from self._jobs.seal(question)
        status = self._reporter.job(job)
        self._rpc.warnings.pop(job.id, None)
        return status

    def _query(self, question: Message) -> Coroutine[Message]:
        """Answer from the record, once that has all that the client sent before the question."""
        yield from self._durable.recorded()
        try:
            with database.reading(self._host.folder.record):
                return self._queries.answer(question)
        except database.Unreadable as error:
            raise unavailable(str(error)) from None

    def _join(self, join: client.Join) -> Ok:
        if self._ending:
            self._jobs.check_taking()
        return self._nodes.join(join)


def _jobs_in(question: client.Cancel | client.Inspect) -> list[int]:
    return [question.job, *map(job_of, question.tasks)]

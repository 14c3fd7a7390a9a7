"""The controller carries out the head's orders, states what the node has, and takes part in the heartbeat.

It is the node's decisions without its I/O: `node/main.py` drives it with real sockets and processes, and the simulation
with stand-ins. It hands each attempt to a slot (`node/slot.py`), and does itself what concerns several slots: ending a
job, freeing values, and moving attempts off a node that is about to end.

Work is done per turn, not per task. Handlers only queue their orders and reports, and `end_turn` writes them, once to
each runner and once to the head. Anything slower than a turn is a coroutine, and the disk is used in threads, so that
the heartbeat goes on.

A connection may lose messages, and the head may have been restarted. So neither side relies on what it had told the
other: each connection begins with `greet`, which lists every attempt and value that is here, and the head then sends
its specs afresh. That is why the head's record need not know which tasks are running.
"""

import itertools
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

from clusterctl.base.limits import EXIT_SECONDS, TICKS_PER_HEARTBEAT
from clusterctl.base.processes import describe_exit
from clusterctl.node.attempts import LocalAttempt
from clusterctl.node.cache import NodeCache
from clusterctl.node.copies import FileIO
from clusterctl.node.datasets import DataSetCache
from clusterctl.node.directories import HOME, JobDirectories, JobDirectory
from clusterctl.node.environments import JobEnvironments
from clusterctl.node.heartbeat import HeartbeatMember
from clusterctl.node.leases import HostLease, can_lease
from clusterctl.node.logs import AttemptLogs
from clusterctl.node.mailbox import Mailbox
from clusterctl.node.monitor import Monitor
from clusterctl.node.peers import Peers
from clusterctl.node.pool import Pool, RunnerHandle, Spawner
from clusterctl.node.reporter import OutcomeReporter
from clusterctl.node.slot import Services, Slot
from clusterctl.node.staging import Staging
from clusterctl.node.store import NodeStore
from clusterctl.node.task_files import TaskFiles
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.answers import Ok, RequestError
from clusterctl.protocol.cache import FoundTrace
from clusterctl.protocol.codec import Message, Vocabulary
from clusterctl.protocol.ids import collective_prefix, collective_spec, is_collective_key, is_key_prefix
from clusterctl.protocol.leases import Relayed
from clusterctl.protocol.node import (
    NO_WORKER,
    Abort,
    Ack,
    Assign,
    Attempt,
    EndJob,
    FindAttempt,
    Forget,
    FoundAttempt,
    Free,
    Health,
    Hello,
    JobEnded,
    Peer,
    Ping,
    Retiring,
    SetAside,
    SlotReport,
    Successor,
    Token,
    Welcome,
)
from clusterctl.protocol.runner import Configure
from clusterctl.protocol.software import FoundTrees
from clusterctl.protocol.stored import ALLOCATION_ENDED, EACH, HEAD, RESIDENT, TRIAL, Build, Error, Machine, Spec
from clusterctl.protocol.trees import (
    BURIED,
    Buried,
    Follow,
    FoundFiles,
    FoundProject,
    GivePieces,
    Pieces,
    Synchronise,
    Upstream,
)
from clusterctl.transport.coroutines import Clock, Coroutine, Coroutines, Future, answer_head, until
from clusterctl.transport.link import Ask, Data, Link
from clusterctl.transport.transfers import Reply, Transfers

# A task that is stopped for the end of its allocation has this long after SIGTERM to save its checkpoint.
SAVING_SECONDS = 30.0
# The answers that the head may give to a node's questions.
ANSWERS = Vocabulary(Ok, Error, FoundFiles, FoundProject, Follow, Upstream, Build, FoundTrees, FoundTrace)


class NodeIO(NamedTuple):
    """The controller's only ways to reach the world. The simulation has stand-ins for some."""

    link: Link
    peers: Peers
    store: NodeStore
    transfers: Transfers
    directories: JobDirectories
    datasets: DataSetCache
    cache: NodeCache
    files: FileIO
    environments: JobEnvironments
    spawner: Spawner
    monitor: Monitor
    coroutines: Coroutines
    clock: Clock
    log: Callable[[str], object]


class NodeController:
    """Whoever drives the controller calls `tick` regularly, and `end_turn` after each batch of events.

    `configure` names the node, and has what else all of its runners are told.
    """

    def __init__(self, incarnation: int, machine: Machine, configure: Configure, io: NodeIO) -> None:
        self._name = name = configure.node
        self._incarnation = incarnation
        self._machine = machine
        self._io = io
        self._link = link = io.link
        self.pool = Pool(io.spawner, io.environments.usual, configure, io.monitor, io.clock, self._on_runner_lost)
        self._logs = logs = AttemptLogs(link)
        self._reporter = OutcomeReporter(io.files, io.store, io.cache, logs, io.coroutines, self._running)
        staging = Staging(io.files, io.store, io.transfers, io.directories, io.datasets, io.cache, logs, io.coroutines)
        mailbox = Mailbox(name, io.store, io.transfers, io.peers)
        self._services = Services(self.pool, staging, logs, self._reporter, mailbox, io.coroutines, io.clock)
        self.slots = [Slot(0, self._services) for _ in range(machine.workers)]
        self.specs: dict[int, Spec] = {}
        self.orphan_timeout: float | None = None  # The head has not said yet.
        self.on_terminal_attempt: Callable[[LocalAttempt], object] = lambda _: None
        self._by_index: dict[int, Slot] = {}
        self._extra_slots: list[Slot] = []  # Each attempt that is outside a job, or was set aside, has one.
        self._relayed: dict[int, HostLease] = {}  # By run.
        self._heartbeat = HeartbeatMember()
        self._connections = 0
        self._ended: set[int] = set()  # Jobs that have ended, but whose specs are still here.
        self._last_report: SlotReport | None = None
        self._retiring = ""  # Why the node wants no more work, if it does not.
        self._after_parents = False  # The next attempt waits for what its ancestors have written on other nodes.
        self._ticks = 0
        self.questions: dict[type, Any] = {
            FindAttempt: self._find_attempt,
            EndJob: self._end_job,
            Synchronise: self._synchronise,
        }
        io.directories.is_busy = self._is_running_in
        io.environments.families = self._families
        link.expect(
            {
                Welcome: self._on_welcome,
                Ask: lambda ask: io.coroutines.start(answer_head(link, self.questions, ask)),
                Spec: lambda spec: self.specs.__setitem__(spec.id, spec),
                Forget: self._on_forget,
                Assign: self._on_assign,
                Relayed: self._on_relayed,
                Follow: self._on_follow,
                Buried: self._on_buried,
                Abort: self.abort,
                SetAside: self._on_set_aside,
                Free: self._on_free,
                Successor: self._on_successor,
                Ping: lambda _: link.send(Ack(0)),
                Token: self._on_heads_token,
                Ack: lambda ack: self._heartbeat.on_ack(HEAD, ack, io.clock()),
            }
        )
        self.pool.tend(self.slots, io.clock())

    # Turns and ticks.

    def tick(self, now: float) -> None:
        """Look at all deadlines."""
        for slot in self.busy_slots():
            slot.tick(now, self._link.connected)
        self._set_aside()
        if self._retiring:
            self._move_resumable()
        for copy in self._io.directories.copies():
            if self._is_running_in(copy.workspace) and self._link.connected and copy.is_due(now):
                self._io.coroutines.start(copy.send_some())
        self._io.transfers.tick()
        self._pass_on(self._heartbeat.tick(now))
        self._report_slots()
        if self._ticks % TICKS_PER_HEARTBEAT == 0:
            self._tidy(now)
        self._ticks += 1

    def end_turn(self, now: float) -> None:
        """Let waiting work go on, and send all that the turn has queued for the runners and the head."""
        self._io.coroutines.step()
        self.pool.flush()
        self._link.flush(now)
        self.pool.listen(self._logs.has_room())

    def _tidy(self, now: float) -> None:
        self.pool.tend(self.slots, now)
        for runner in self.pool.runners.values():  # An attempt that had to wait may bring a spec that is forgotten.
            for id in runner.specs - self.specs.keys():
                self._on_forget(Forget(id))
        self._prune_directories()
        self._tidy_leases()
        specs = self._specs_in_use()
        self.pool.forget_secrets({spec.secrets for spec in specs})
        self._io.datasets.prune(specs)
        self._io.environments.prune(
            specs, {runner.key.setting.prefix for runner in self.pool.runners.values() if runner.key}
        )

    def trim(self) -> None:
        """Remove from the disk what no job here needs, and has not for a while."""
        runners = (runner.key.environment for runner in self.pool.runners.values() if runner.key)
        self._io.directories.trim([*(spec.environment for spec in self._specs_in_use()), *runners])
        self._io.files.loop.in_thread(self._io.datasets.trim)

    def _prune_directories(self, for_job: int = 0) -> None:
        held = [runner.directory for runner in self.pool.runners.values() if runner.residents]
        self._io.directories.prune(self.specs.values(), self._busy_directories(), held, for_job)

    def _busy_directories(self) -> list[JobDirectory]:
        return [attempt.directory for attempt in (*self._reporter.delivering(), *self._under_way())]

    def _specs_in_use(self) -> list[Spec]:
        return [*self.specs.values(), *(attempt.spec for attempt in self.attempts())]

    # What the node has.

    def busy_slots(self) -> list[Slot]:
        self._extra_slots = [slot for slot in self._extra_slots if slot.sent or slot.waiting]
        return [slot for slot in self.slots if slot.sent or slot.waiting] + self._extra_slots

    def _job_slots(self) -> list[Slot]:
        return [slot for slot in self.busy_slots() if slot.index != NO_WORKER]

    def attempts(self) -> list[LocalAttempt]:
        """Return all the attempts that the head's record may not know to have ended."""
        return self._reporter.unconfirmed() + self._under_way()

    def _under_way(self) -> list[LocalAttempt]:
        return [attempt for slot in self.busy_slots() for attempt in (*slot.sent, *slot.waiting)]

    def _running(self) -> list[LocalAttempt]:
        """Return the attempts that are running, and the next of each runner, whose start may not be known yet."""
        return [attempt for slot in self._job_slots() for attempt in itertools.islice(slot.sent, 2)]

    def _families(self) -> set[int]:
        """Return the jobs that have work here, or may send more."""
        known = {spec.family for spec in self.specs.values()}  # The specs of a job that has values outlast it.
        self._ended &= known
        return (known - self._ended) | {attempt.spec.family for attempt in self._under_way()}

    def _is_running_in(self, workspace: Workspace) -> bool:
        """Say whether any task runs there. A lease that was claimed between two calls does not count."""
        running = (each for each in self._running() if each.task or each.is_lease or not each.assign.lease)
        return any(attempt.directory.workspace is workspace for attempt in running)

    def runner_of(self, run: int) -> RunnerHandle | None:
        """Return the runner in which an attempt is running, if it is."""
        for slot in self._job_slots():
            if (attempt := slot.running()) and attempt.id == run:
                return slot.runner
        return None

    def greet(self) -> Hello:
        """State all that the node has, to begin a new connection."""
        self._connections += 1
        for lease in self._relayed.values():
            lease.cut()
        machine = self._machine._replace(cards=self._io.monitor.cards)
        attempts = [attempt.as_held() for attempt in self.attempts() if attempt.task]
        keys = {key for runner in self.pool.runners.values() for key in runner.residents}
        for key in self._io.store.held:
            spec = collective_spec(key)
            keys.add(key if spec is None else collective_prefix(spec))
        return Hello(self._name, self._incarnation, self._connections, machine, attempts, sorted(keys))

    def retire(self, reason: str) -> None:
        """Ask the head for no more work, on this connection and on each later one."""
        self._retiring = reason
        self._link.send(Retiring(reason))
        self._io.log(reason)

    def _move_resumable(self) -> None:
        """Stop each attempt that has a checkpoint, so that it goes on elsewhere before the allocation ends under it."""
        for slot in self._job_slots():
            attempt = slot.running()
            if attempt and attempt.files and attempt.files.can_resume and not attempt.is_moving:
                if any(other.task in attempt.spec.ancestors for other in self._under_way()):
                    continue  # It would only be sent back here, where its parent waits for it.
                attempt.is_moving = True
                self._io.coroutines.start(self._move(attempt, attempt.files))

    def _move(self, attempt: LocalAttempt, files: TaskFiles) -> Coroutine[None]:
        yield from files.await_whole_checkpoint()
        error = Error("lost", ALLOCATION_ENDED, f"it was stopped, because {self._retiring}", "node")
        for slot in self._job_slots():
            if attempt is slot.running():
                slot.kill(attempt, error, SAVING_SECONDS)

    def _report_slots(self) -> None:
        report = SlotReport(self.pool.pids(self.slots), self._io.monitor.cards, can_lease(self._io.files))
        if report != self._last_report:
            self._last_report = report
            self._link.send(report)

    def _on_runner_lost(self, runner: RunnerHandle) -> None:
        if runner.residents:
            self._reporter.disown(sorted(runner.residents))
        if runner.status and runner.status not in (-signal.SIGTERM, -signal.SIGKILL):
            self._io.log(f"runner {runner.process.pid} {describe_exit(runner.status)}")
        if runner.key and runner.key.gpus:
            self._on_ready()

    # The head's orders.

    def _on_welcome(self, welcome: Welcome) -> None:
        self.orphan_timeout, self._last_report = welcome.orphan_timeout, None
        self._by_index = dict(zip(welcome.indexes, self.slots, strict=True))
        for index, slot in self._by_index.items():
            slot.index = index
        for id in list(self.specs):  # The head starts from nothing with each connection.
            self._on_forget(Forget(id))
        self._report_slots()
        if self._retiring:
            self._link.send(Retiring(self._retiring))
        self._io.log("connected to the head")

    def _on_forget(self, forget: Forget) -> None:
        self.specs.pop(forget.spec, None)
        self._io.environments.check_idle()
        for runner in self.pool.runners.values():
            if forget.spec in runner.specs:
                runner.specs.remove(forget.spec)
                runner.order(forget)

    def _on_follow(self, follow: Follow) -> None:
        wanted, self._after_parents = self._io.directories.wanted, follow.after_parents
        wanted[follow.family] = max(follow.generation, wanted.get(follow.family, 0))

    def _on_assign(self, assign: Assign) -> None:
        spec, directories = self.specs[assign.spec], self._io.directories
        if directories.lacks(spec):  # The copy of a job that has just ended may serve, or the job's own earlier one.
            self._prune_directories(max(0, spec.family))
        directory = HOME if spec.kind == TRIAL or not spec.environment.folder else directories.of(spec, self._on_ready)
        environment = self._io.environments.of(spec, assign.runs[0].id, directory, self._on_ready)
        attempts = [LocalAttempt(message, assign, spec, directory, environment) for message in assign.runs]
        if directory.copy:
            directory.copy.spec = spec
        if directory is not HOME and assign.worker != NO_WORKER:
            for attempt in attempts:
                if attempt.message.inputs:
                    self._follow_resident(attempt, self._by_index[assign.worker])
        if generation := max(directories.wanted.get(spec.family, 0), directory.copy.awaited if directory.copy else 0):
            for attempt in attempts:
                attempt.generation = generation
        if self._after_parents:
            attempts[0].after_parents, self._after_parents = True, False
        if assign.lease and self._io.files.remote:
            lease = self._relayed[attempts[0].id] = HostLease(self._io.files, self._io.coroutines, attempts[0])
            attempts[0].assign = assign._replace(lease=lease.address)
        if spec.terminal:
            self.on_terminal_attempt(attempts[0])
        if assign.worker == NO_WORKER:
            self._extra_slots.append(Slot(NO_WORKER, self._services))
            self._extra_slots[-1].add(attempts)
            self._on_forget(Forget(spec.id))
        else:
            self._by_index[assign.worker].add(attempts)

    def _follow_resident(self, attempt: LocalAttempt, slot: Slot) -> None:
        """A call runs in its resident value's runner, and so in that one's copy, which may be an earlier job's."""
        keys = (each.value.key for each in attempt.message.inputs if each.value.form in (RESIDENT, EACH))
        runner = next(filter(None, (self.pool.holder(key, slot) for key in keys)), None)
        if runner and (workspace := runner.directory.workspace) and workspace is not attempt.directory.workspace:
            directory = next((each for each in self._busy_directories() if each.workspace is workspace), None)
            if directory is None:
                directory = self._io.directories.in_workspace(workspace, attempt.spec, self._on_ready)
            attempt.directory = runner.directory = directory

    def _on_relayed(self, relayed: Relayed) -> None:
        if lease := self._relayed.get(relayed.run):
            lease.on_relayed(relayed.data)
            if not relayed.data:
                self._by_index[lease.attempt.assign.worker].claim()

    def _tidy_leases(self) -> None:
        for lease in self._relayed.values():
            lease.tick(is_under_way=lease.attempt in self._under_way())
        self._relayed = {run: lease for run, lease in self._relayed.items() if not lease.is_over}

    def _on_ready(self) -> None:
        for slot in self.busy_slots():
            slot.advance()

    def start_alone(self, spec: Spec, payload: bytes, run: int) -> None:
        """Start an attempt that belongs to no job, and needs no worker."""
        self.specs[spec.id] = spec
        self._on_assign(Assign(NO_WORKER, spec.id, [Attempt(run, 0, 1, payload)]))

    def abort(self, abort: Abort) -> None:
        for slot in self.busy_slots():
            for attempt in (*slot.sent, *slot.waiting):
                if attempt.id == abort.run:
                    slot.abort(attempt, abort)

    def _on_set_aside(self, order: SetAside) -> None:
        for attempt in self._under_way():
            if attempt.id == order.run:
                attempt.aside = True
        self._set_aside()

    def _set_aside(self) -> None:
        """Move each attempt that is to be set aside, once it runs. A rank may be told before it has started."""
        for slot in self.slots:
            if (attempt := slot.running()) and attempt.aside and (other := slot.set_aside(attempt)):
                self._extra_slots.append(other)

    def _find_attempt(self, order: FindAttempt) -> FoundAttempt:
        """Say which attempt a runner is in, for a client in its task that knows only the runner."""
        if runner := self.pool.runners.get(order.runner):
            runner.process.read_reports()  # It wrote those of earlier attempts before it began this one.
            for slot in self._job_slots():
                if slot.runner is runner:
                    slot.claim()
                    attempt = slot.sent[0]
                    return FoundAttempt(attempt.task, attempt.id, attempt.directory.root)
        return FoundAttempt()

    def _end_job(self, order: EndJob) -> Coroutine[JobEnded]:
        """Have a job's runners exit, and send home the files that they write as they do."""
        copies, problem = self._io.directories.copies(order.job), ""
        ended: Future[None] = Future()
        for copy in copies:
            copy.ending = ended
        try:
            yield from until(lambda: not self._end_leases(order.job), EXIT_SECONDS, self._io.clock)
            killed = yield from self.pool.end_job(order.job)
            self._ended.add(order.job)
            self.pool.tend(self.slots, self._io.clock())
            for copy in copies:
                try:
                    if not copy.fatal_error and copy.workspace.watcher.has_news():
                        yield from copy.send_all()
                except RequestError as refusal:
                    problem = refusal.error.message
        finally:
            for copy in copies:
                copy.ending = None
            ended.set(None)
        return JobEnded(killed, problem)

    def _end_leases(self, job: int) -> bool:
        """End a job's leases, and say whether any is still under way."""
        leases = [each for each in self._under_way() if each.assign.lease and each.spec.family == job]
        for slot in self._job_slots():
            if slot.sent and slot.sent[0] in leases:
                slot.claim()
        return bool(leases)

    def _synchronise(self, order: Synchronise) -> Coroutine[Ok]:
        """Bring the copy of a task that waits for its children up to a generation, or with none send it home."""
        parents = (each for each in self._running() if each.spec.family == order.family)
        for copy, spec in {each.directory.copy: each.spec for each in parents}.items():
            if copy and order.generation:
                yield from copy.catch_up(spec, order.generation)
            elif copy and not copy.is_in_step():
                yield from copy.send_all()
        return Ok()

    def _on_buried(self, _: Buried) -> None:
        for copy in self._io.directories.copies():
            copy.fatal_error = RequestError(BURIED)

    def _on_free(self, free: Free) -> None:
        store, prefixes = self._io.store, tuple(filter(is_key_prefix, free.keys))
        if prefixes:
            self._io.transfers.cancel(lambda key: key.startswith(prefixes))
        for key in (*free.keys, *store.starting_with(prefixes)):
            store.discard(key)
        for runner in self.pool.runners.values():
            if keys := runner.residents.intersection(free.keys):
                runner.residents -= keys
                runner.order(Free(list(keys)))
                self.pool.on_freed(runner)

    # Other nodes, and the heartbeat.

    def on_datagram(self, message: Message, data: Data, sender: str, reply: Reply) -> None:
        if isinstance(message, Token):
            self._on_token(message)
        elif isinstance(message, Ack):
            self._heartbeat.on_ack(sender, message, self._io.clock())
        elif isinstance(message, Free):  # Another rank has taken a collective's message.
            self._on_free(Free(list(filter(is_collective_key, message.keys))))
        elif isinstance(message, GivePieces | Pieces):
            self._io.files.blocks.exchange.receive(message, data, reply, self._io.files.loop)
        else:
            self._io.transfers.receive(message, data, sender, reply)

    def _on_heads_token(self, token: Token) -> None:
        self._link.send(Ack(token.round))
        self._on_token(token)

    def _on_token(self, token: Token) -> None:
        busy = len({slot.index for slot in self._job_slots() if slot.is_working()})
        health = Health(self._name, self._incarnation, *self._io.monitor.load(), busy, self._io.store.size())
        self._pass_on(self._heartbeat.on_token(token, health, self._io.clock()))

    def _on_successor(self, successor: Successor) -> None:
        reachable = self._io.peers.can_dial(successor.peer)
        self._pass_on(self._heartbeat.on_successor(successor.peer, reachable, self._io.clock()))

    def _pass_on(self, outgoing: list[tuple[Peer, Message]]) -> None:
        for peer, message in outgoing:
            if peer.name == HEAD:
                self._link.send(message)
            else:
                self._io.peers.pass_on(peer, message)

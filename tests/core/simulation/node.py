"""A simulated node is the real controller, with stand-ins for its runner processes, its disk and its sockets."""

import itertools
import signal
from collections import deque
from typing import NamedTuple

from clusterctl.base.limits import EXIT_SECONDS, TICK_SECONDS
from clusterctl.node.blocks import NodeBlocks
from clusterctl.node.controller import ANSWERS, NodeController, NodeIO
from clusterctl.node.copies import FileIO
from clusterctl.node.datasets import DataSetCache
from clusterctl.node.directories import JobDirectories
from clusterctl.node.environments import JobEnvironment
from clusterctl.node.pool import JobSurroundings, Launch
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.ids import collective_key
from clusterctl.protocol.leases import IDLE, STOP
from clusterctl.protocol.node import Ack, Assign, Attempt, Done, Forget, Free, Peer, Ping, Returned, Token
from clusterctl.protocol.runner import (
    INTERRUPT_SIGNAL,
    Collect,
    Configure,
    Discarded,
    Drain,
    Exit,
    Proceed,
    Ready,
    Reserve,
    StorePath,
    Want,
    Withdraw,
    Wrote,
)
from clusterctl.protocol.stored import EACH, HEAD, RESIDENT, STDOUT, Environment, Error, Spec
from clusterctl.transport.coroutines import Coroutines
from clusterctl.transport.link import unwrap, wrap
from clusterctl.transport.transfers import Transfers
from tests.core.simulation.client import TaskClient
from tests.core.simulation.network import MemoryStore, Process, SimulatedLink
from tests.core.simulation.scripts import script_of, values_of

RAISED = Error("raised", "ValueError", "as scripted", "task")
TOO_LARGE = Error("memory", "MemoryError", "it is over its limit", "node")
INTERRUPTED = Error("raised", "Interrupted", "", "task")
OUTLIVED_ITS_JOB = Error("raised", "OutlivedItsJob", "the head has ended the job of a running task", "task")
POLL_SECONDS = 0.02
PIPE_SHARE = 0.1  # A pipe's delay is this share of the network's.


class Environments:
    """Every job runs in the node's own Python."""

    usual = Launch
    _own = JobEnvironment(JobSurroundings())

    def of(self, *_):
        return self._own

    def check_idle(self):
        pass

    def prune(self, *_):
        pass


class Node(Process):
    """This process drives the controller as the daemon does. It is also its loop, and the spawner of its runners."""

    def __init__(self, cluster, name, incarnation, machine):
        super().__init__(cluster.network, name)
        self.cluster = cluster
        self.store = store = Store()
        self.exited = []  # These runners have yet to be reaped.
        self._pids = itertools.count(2)
        self.link = link = NodeLink(self, lambda: self.controller.greet(), ANSWERS, end_turn=self._end_turn)
        self._peers = peers = Peers(self)
        self._coroutines = coroutines = Coroutines()
        clock = self.network.clock
        transfers = Transfers(store, peers.send, clock, store)
        nowhere = cluster.folder.node(name)
        blocks = NodeBlocks(self, link, peers, Peer(name, machine.address), nowhere)
        files = FileIO(self, link, blocks, False, dict)
        directories = JobDirectories(files, coroutines, nowhere, at_home=True)
        datasets = DataSetCache(self, link, blocks, nowhere, name)
        storage = store, transfers, directories, datasets, None, files, Environments()
        io = NodeIO(link, peers, *storage, self, Monitor(machine), coroutines, clock, len)
        self.controller = NodeController(incarnation, machine, Configure(Environment(), name, "", "", "", (), ""), io)
        self.after(self.network.delay(), self.every_tick, self._tick)

    @property
    def specs(self):
        return self.controller.specs

    @property
    def workers(self):
        return {slot.index: slot for slot in self.controller.slots}

    def runners(self):
        return [handle.process for handle in self.controller.pool.runners.values()]

    def attempts(self):
        """Return those that are queued or running."""
        return [attempt for slot in self.controller.busy_slots() for attempt in (*slot.sent, *slot.waiting)]

    def keys(self):
        """Return those of all values, as the store, the controller or a runner has them."""
        believed = (handle.residents for handle in self.controller.pool.runners.values())
        return sorted(self.store.union(self.store.writing, *believed, *(each.residents for each in self.runners())))

    def kill(self):
        super().kill()
        for runner in self.runners():
            runner.end_client()

    def kill_runner(self, index):
        for handle in self.controller.pool.runners.values():
            if handle.owner is self.workers[index]:
                handle.process.exit(-signal.SIGSEGV)

    def spawn(self, handle):
        return Runner(self, next(self._pids), handle)

    def reap(self):
        exited, self.exited = self.exited, []
        return exited

    def soon(self, action, *arguments):
        """Have the node's loop do something, after the delay of a pipe."""
        self.after(PIPE_SHARE * self.network.delay(), self._in_turn, action, arguments)

    def in_thread(self, work, then=lambda _: None):
        self.soon(lambda: then(work()))

    def on_datagram(self, frames):
        """Take a datagram that the head has sent or relayed."""
        datagram, data = unwrap(frames)
        self._peers.receive(datagram.sender, datagram.open(), data, self._peers.relay)

    def _in_turn(self, action, arguments):
        action(*arguments)
        self.link.wake()

    def _tick(self):
        self.controller.tick(self.network.now)
        self._end_turn()

    def _end_turn(self):
        self.controller.end_turn(self.network.now)
        if self._coroutines.fresh:
            self.link.wake()


class NodeLink(SimulatedLink):
    """This link lets a benchmark weigh the heartbeat's messages to the head."""

    def send(self, message):
        self.process.cluster.on_ring_message(message)
        super().send(message)


class Store(MemoryStore):
    """This stands in for `NodeStore`."""

    def __init__(self):
        self.writing = set()
        self.full = False

    @property
    def held(self):
        return sorted(self)

    def size(self):
        return len(self)

    def reserve(self, key, size, on_disk=False):
        if self.full:
            raise OSError("no space left on the device")
        self.discard(key)
        self.writing.add(key)
        return key

    def add(self, key):
        if key in self.writing:
            self.writing.remove(key)
            super().add(key)

    def discard(self, key):
        self.writing.discard(key)
        super().discard(key)

    def starting_with(self, prefixes):
        return sorted(key for key in (*self, *self.writing) if key.startswith(prefixes))


class Monitor:
    """This stands in for the monitor of a machine that is always idle."""

    def __init__(self, machine):
        self.cards, self.in_bus_order = machine.cards, True

    def load(self):
        return 0.0, 0.0, ()


class Peers:
    """This stands in for the sockets between nodes, which may lose a datagram or deliver it twice."""

    def __init__(self, node):
        self._node = node
        self._network = node.network

    def can_dial(self, peer):
        return bool(peer.address)

    def pass_on(self, peer, message):
        self._direct(peer.name, message)

    def send(self, peer, message):
        name, cuts = self._node.name, self._network.cuts
        if peer.name != HEAD and (name, peer.name) not in cuts and (peer.name, name) not in cuts:
            self._direct(peer.name, message)
        else:
            self.relay(peer.name, message)

    def relay(self, to, message, data=b""):
        if wire := self._node.link.wire:
            wire.send_datagram(wrap(to, self._node.name, message, data))

    def receive(self, sender, message, data, reply):
        if isinstance(message, Ping | Token):
            reply(sender, Ack(message.round if isinstance(message, Token) else 0))
        self._node.controller.on_datagram(message, data, sender, lambda *answer: reply(sender, *answer))
        self._node.link.wake()

    def _direct(self, to, message, data=b""):
        network, name = self._network, self._node.name
        self._node.cluster.on_ring_message(message)
        if not network.loses(name, to):
            other = network.processes[to]
            for _ in range(2 if network.loss and network.random.random() < network.loss else 1):
                other.after(network.delay(), other._peers.receive, name, message, data, other._peers._direct)


class Started(NamedTuple):
    """The witness is told this of each attempt that starts."""

    run: Attempt
    assign: Assign
    spec: Spec
    started: float


class Exited(Exception):
    """The runner's process has ended, with the status that is this exception's argument."""


class Runner:
    """This stands in for a runner's process and its pipes, and acts out each task's script.

    Its life is a generator, which yields the seconds that it is busy for, or None to wait for an order or a ticket.
    Like a real runner, it reads its orders only when it has nothing else to do.
    """

    def __init__(self, node, pid, handle):
        self.pid = pid
        self.residents = set()
        self.alive = True
        self._node = node
        self._handle = handle
        self._orders, self._tickets, self._reports, self._output = deque(), deque(), [], []  # These are its pipes.
        self._specs, self._attempts, self._answers = {}, {}, []
        self._job = 0
        self._hangs = self._interruptible = self._waiting = False
        self._on_exit = self._client = self._token = None
        self._steps = 0
        self._life = self._serve()
        self._resume(0)

    # The node's side.

    def send(self, orders):
        self._orders += orders
        self._wake()

    def put_tickets(self, tickets):
        self._tickets += tickets
        self._wake()
        return len(tickets)

    def take_tickets(self):
        tickets, self._tickets = self._tickets, deque()
        return tickets

    def take_token(self):
        token, self._token = self._token, None
        return token

    def put_token(self, token):
        self._token = token

    def read_reports(self):
        reports, self._reports = self._reports, []
        if reports:
            self._handle.on_reports(reports)

    def read_output(self):
        output, self._output = self._output, []
        for data in output:
            self._handle.on_output(STDOUT, data)

    def listen(self, wanted):
        pass

    def signal(self, number):
        assert number == INTERRUPT_SIGNAL
        self._node.soon(self._on_interrupt)

    def end(self, grace, then):
        self._node.soon(self._kill, then)

    def retire(self, ask_to_exit, then):
        def finish(overran):
            if self._on_exit:
                self._on_exit = None
                self._kill(lambda: then(overran))

        self._on_exit = lambda: finish(False)
        self._node.soon(ask_to_exit if self.alive else self._on_exit)
        self._node.after(EXIT_SECONDS, finish, True)

    def close(self):
        assert not self.alive

    # Its process.

    def exit(self, status):
        if self.alive:
            self.alive = False
            self.end_client()
            self.residents.clear()
            self._node.exited.append((self.pid, status))
            self._node.soon(self._node.controller.pool.reap)
            if self._on_exit:
                self._node.soon(self._on_exit)

    def end_client(self):
        if self._client:
            self._client.kill()

    def _kill(self, then):
        self.exit(-signal.SIGTERM)
        self._node.soon(then)

    def _wake(self):
        if self._waiting:
            self._waiting = False
            self._node.after(PIPE_SHARE * self._node.network.delay(), self._resume, self._steps)

    def _on_interrupt(self):
        if self._interruptible:
            self._resume(self._steps, RequestError(INTERRUPTED))

    def _resume(self, step, exception=None):
        if not self.alive or step != self._steps:
            return
        self._steps += 1
        try:
            seconds = self._life.throw(exception) if exception else next(self._life)
        except Exited as exited:
            self.exit(*exited.args)
            return
        self._waiting = seconds is None
        if not self._waiting:
            self._node.after(seconds, self._resume, self._steps)

    def _tell(self, *reports):
        if not self._reports:
            self._node.soon(self.read_reports)
        self._reports += reports

    def _ask(self, *reports):
        self._tell(*reports)
        while not self._answers:
            yield from self._receive()
        return self._answers.pop()

    def _receive(self):
        if not self._orders:
            yield
        while self._orders:
            match order := self._orders.popleft():
                case Spec():
                    self._specs[order.id] = order
                case Assign():
                    self._attempts.update({each.id: (each, order, self._specs[order.spec]) for each in order.runs})
                case Withdraw():
                    for id in order.runs:
                        self._attempts.pop(id, None)
                case Forget():
                    del self._specs[order.spec]
                case Free():
                    self.residents.difference_update(order.keys)
                case StorePath() | Proceed():
                    self._answers.append(order)
                case Exit() if not self._hangs:
                    raise Exited(0)

    def _serve(self):
        yield self._node.network.delay()
        self._tell(Ready())
        done = Done(0, 0, 0.0)
        while True:
            while not self._tickets:
                yield from self._receive()
            ticket = self._tickets.popleft()
            while ticket not in self._attempts:
                yield from self._receive()
            attempt, assign, spec = self._attempts.pop(ticket)
            assert self._job in (0, spec.family) or self.residents or self._handle.key.commands, "a second job"
            self._job = self._job or max(0, spec.family)
            if attempt.after:
                if done.run != attempt.after or done.error or done.values[0].key:
                    self._tell(Returned(attempt.id, attempt.task))
                    continue
                first, *others = attempt.inputs
                attempt = attempt._replace(inputs=[first._replace(value=done.values[0]), *others])
            done = yield from (self._serve_lease if assign.lease else self._run)(attempt, assign, spec)
        while True:
            yield from self._receive()

    def _serve_lease(self, lease, assign, spec):
        """Its wire is the client that has that address, from which it takes one call at a time."""
        client, self._token = self._node.cluster.lessees[assign.lease], IDLE
        while self._token != STOP and client.alive and client.address == assign.lease:
            if not (call := client.take_call(self)):
                self._node.after(0.01, self._wake)
                yield from self._receive()
                continue
            self._token, payload = call
            done = yield from self._run(Attempt(lease.id, self._token, 1, payload), assign, spec)
            if self._token != IDLE:
                return done
            self._node.cluster.witness.on_made(done.run)
            client.perform(client.on_made, (done, self._node.name))
        client.perform(client.end, ())
        self._tell(done := Done(lease.id, 0, 0.0))
        return done

    def _run(self, attempt, assign, spec):
        node, script, reports = self._node, script_of(attempt.payload), []
        began = node.network.now
        for each in attempt.inputs:
            assert not each.value.stored or each.path == each.value.key, "a task started without its large input"
            assert each.value.form != RESIDENT or each.value.key in self.residents, "a resident input is elsewhere"
        taken = sorted({each.value.key for each in attempt.inputs if each.value.form in (RESIDENT, EACH)})
        self.residents.update(taken)
        starts = node.cluster.witness.on_started(node.name, Started(attempt, assign, spec, began))
        self._hangs |= script.hangs
        if script.prints:
            self._output.append(str(attempt.id).encode())
        try:
            self._interruptible = bool(attempt.inputs or self.residents) and not script.stubborn
            yield min(script.seconds, 0.001) if node.name in script.fails_on else script.seconds
            if script.depth:
                yield from self._nest(script)
            self._interruptible = False
            if starts <= script.crashes:
                raise Exited(-signal.SIGSEGV)
            if 0 < assign.memory < script.takes:
                raise RequestError(TOO_LARGE)
            if starts <= script.raises or node.name in script.fails_on:
                raise RequestError(RAISED)
            if assign.gang:
                yield from self._meet(spec, assign.gang, script.lingers)
            values = values_of(attempt, spec.options, script)
            for value in values:
                if value.form == RESIDENT:
                    self.residents.add(value.key)
                elif value.key:
                    yield from self._store(value.key)
            if script.delivers:
                reports.append(Collect(__file__, "/out"))
            done = Done(attempt.id, attempt.task, node.network.now - began, values)
        except RequestError as failure:
            self._interruptible = False
            if failure.error is INTERRUPTED:
                self.residents.difference_update(taken)
                reports.append(Discarded(taken))
            done = Done(attempt.id, attempt.task, node.network.now - began, (), failure.error)
        self.end_client()
        if self._output:
            yield from self._ask(Drain(), *reports, done)
        elif assign.lease and self._token != STOP and not (done.error or done.values[0].key):
            self._token = IDLE
        else:
            self._tell(*reports, done)
        return done

    def _nest(self, script):
        """Submit children, and fail with the first of them that does."""

        def submit(client):
            tasks.extend(client.map(script.children, **script.child()._asdict(), **script.child_options._asdict()))

        tasks = []
        client = self._client = TaskClient(self._node.cluster, submit, self._node.name, self.pid)
        while client.alive and not client.is_closed_out and (not tasks or (client.awaited and not script.forsakes)):
            yield POLL_SECONDS
        errors = [client.refusal, *(settled.error for settled in client.outcomes.values())]
        if client.is_closed_out or any(error and error.message.endswith("submitted it has ended") for error in errors):
            raise RequestError(OUTLIVED_ITS_JOB)
        for error in filter(None, errors):
            raise RequestError(Error("raised", "ChildFailed", f"{error.type}: {error.message}", "task"))
        if not script.forsakes:
            client.close()
        yield script.resumes or POLL_SECONDS

    def _store(self, key):
        yield from self._ask(Reserve(key, 1, False))
        self._tell(Wrote(key))

    def _meet(self, spec, gang, lingers):
        """Pass one message round the ring of ranks, and then wait as at a barrier until all have started."""
        size = len(gang.nodes)
        if size > 1:
            yield from self._store(collective_key(spec.id, gang.id, gang.rank, 1))
            key = collective_key(spec.id, gang.id, (gang.rank - 1) % size, 1)
            answer = yield from self._ask(Want(key, gang.previous))
            if answer.error:
                raise RequestError(answer.error)
        while not self._node.cluster.witness.all_ranks_started(gang):
            yield TICK_SECONDS
        if lingers:
            yield lingers
        if size > 1:  # A rank that returns leaves a farewell, as a real one does.
            yield from self._store(collective_key(spec.id, gang.id, gang.rank, 2))

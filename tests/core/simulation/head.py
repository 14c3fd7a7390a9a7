"""The loop around the real ledger: drain, decide, commit, flush."""

from clusterctl.core.model import DEAD
from clusterctl.core.rows import NodeRow
from clusterctl.core.scheduler import CANCELLATION
from clusterctl.head.durable import DurableScheduler
from clusterctl.protocol.client import (
    Cancel,
    ClientHello,
    CloseJob,
    Hold,
    Join,
    Leave,
    Locate,
    NewJob,
    OpenJob,
    Release,
    Remove,
    Submit,
)
from clusterctl.protocol.codec import Malformed, Vocabulary, encode, pack, unpack
from clusterctl.protocol.ids import STEP, number_of, task_of
from clusterctl.protocol.model import HEAD, KEPT, PUT, Spec, Value
from clusterctl.protocol.node import (
    Ack,
    Done,
    Dropped,
    EndJob,
    Forget,
    Hello,
    JobEnded,
    Ping,
    Printed,
    Returned,
    SlotReport,
    Stored,
    Stuck,
    Successor,
    Token,
    Welcome,
)
from clusterctl.record.journal import Journal
from clusterctl.transport.link import PING, FrameSequence, unwrap, wrap
from clusterctl.transport.transfers import Transfers
from tests.core.simulation.network import Answer, Ask, Frame, Process

HEARTBEAT = (Token, Ack, Ping, Successor, Welcome)


_FROM_NODES = Vocabulary(Hello, Done, Returned, Printed, Stored, Dropped, SlotReport, Token, Ack, Stuck, JobEnded)


class NodeConnection:
    """This is the head's end of a node's wire."""

    def __init__(self, wire):
        self.wire = wire
        self.up = self
        self.sequence = FrameSequence()
        self.handled = 0

    def accepts(self, frame):
        self.handled = frame.number or self.handled
        return frame.number > 0

    def reply(self, messages, recorded=False):
        if messages is None:
            self.wire.reply(self.sequence.reset_frame())
            return
        if recorded:
            self.sequence.confirmed = self.handled
        for frame in self.sequence.frames(encode(messages) if messages else b""):
            self.wire.reply(frame)


class Head(Process):
    def __init__(self, cluster):
        super().__init__(cluster.network, HEAD)
        self._cluster = cluster
        self.ledger = DurableScheduler(Journal(cluster.database), cluster.settings, self.network.now)
        self.state, self.core = self.ledger.state, self.ledger.core
        self.dies_before = None  # "commit" or "flush", of the next turn that changes anything.
        self._peers = {}  # By connection: a node's name or a client's job.
        self._connections = {}
        self._wires = {}
        self._transfers = Transfers(cluster.disk, None, self.network.clock, cluster.disk)
        self._inbox = []
        self._questions = []
        self._answers = []
        self._replies = {}
        self._due = False
        self._ticks = 0
        cluster.disk.intersection_update(self.core.handles.copies)
        self.core.handles.on_stated(HEAD, cluster.disk, "it is gone from the head's disk")
        self.after(0, self.every_tick, self._tick)

    def receive(self, connection, frame):
        self._inbox.append((connection, frame))
        if not self._due:
            self._due = True
            self.after(self.network.delay() / 4, self._turn)

    def on_frame(self, wire, frame):
        connection = self._wires.get(wire) or self._wires.setdefault(wire, NodeConnection(wire))
        try:
            kind, _, body = connection.sequence.accept(frame)
        except Malformed:
            self.receive(connection, Frame(0, 0, [], False))
        else:
            messages = _FROM_NODES.decode(body) if body else []
            self.receive(connection, Frame(connection.sequence.received, 0, messages, kind == PING))

    def on_datagram(self, wire, frames):
        datagram, data = unwrap(frames)
        if datagram.to == HEAD:
            reply = lambda *answer: wire.reply_datagram(wrap(datagram.sender, HEAD, *answer))  # noqa: E731
            self._transfers.receive(datagram.open(), data, datagram.sender, reply)
        elif connection := self._connections.get(datagram.to):
            connection.wire.reply_datagram(frames)

    def on_exit(self, name):
        if node := self.state.nodes.get(name):
            self.state.now = self.network.now
            self.core.members.on_gone(node, "its process exited")
            self._turn()

    def _tick(self):
        self._ticks += 1
        if self._turn(tick=True) and self._ticks % 5 == 0:
            self.ledger.tidy()

    def _turn(self, tick=False):
        state, cluster = self.state, self._cluster
        state.now, self._due = self.network.now, False
        inbox, self._inbox = self._inbox, []
        for connection, frame in inbox:
            self._on_frame(connection, frame)
        if tick:
            self.core.tick()
        self._questions = [asked for asked in self._questions if not self._answer(*asked)]
        self.ledger.feed()
        self.core.decide()
        changed = list(state.changes.tasks.values())
        if state.changes and self.dies_before == "commit":
            self.kill()
        if not self.alive:
            return False
        if cluster.disk_full:
            self._flush([outgoing for outgoing in state.outbox if isinstance(outgoing[1], HEARTBEAT)], recorded=False)
            state.outbox[:] = [outgoing for outgoing in state.outbox if not isinstance(outgoing[1], HEARTBEAT)]
            return False
        outgoing = self.ledger.commit()
        cluster.witness.on_recorded(self.core, changed)
        while state.ended:
            job = state.ended.popleft()
            outgoing += [(name, EndJob(job.id)) for name in sorted(job.nodes)]
            job.nodes.clear()
        if outgoing and self.dies_before == "flush":
            self.kill()
        else:
            self._flush(outgoing)
        return self.alive

    def _flush(self, outgoing, recorded=True):
        replies, self._replies = self._replies, {}
        while recorded and self._answers:
            connection, answer = self._answers.pop()
            replies.setdefault(connection, []).append(answer)
        for address, message in outgoing:
            if address == HEAD:
                self._cluster.disk.difference_update(message.keys)
            elif connection := self._connections.get(address):
                replies.setdefault(connection, []).append(message)
        for connection, messages in replies.items():
            if self._is_current(connection):
                connection.reply(messages, recorded)

    def _is_current(self, connection):
        address = self._peers.get(connection)
        if isinstance(address, str) and (address not in self.state.nodes or self.state.nodes[address].liveness == DEAD):
            return False
        return address == 0 or self._connections.get(address) is connection

    def _on_frame(self, connection, frame):
        if frame.number == 1:
            self._greet(connection, frame.messages[0])
        if not (self._is_current(connection) and connection.up.accepts(frame)):
            self._peers.pop(connection, None)
            connection.reply(None)
            return
        if frame.wants_reply:
            self._replies.setdefault(connection, [])
        address = self._peers[connection]
        if isinstance(address, str):
            node = self.state.nodes[address]
            self.core.members.on_heard(node)
            for message in frame.messages:
                self._from_node(node, message)
        else:
            for message in frame.messages:
                self._from_client(connection, address, message)

    def _greet(self, connection, hello):
        if type(hello) is ClientHello:
            address = hello.job
            if job := self.ledger.job(hello.job):
                self.core.on_awaited(job, hello.awaited)
        elif self.core.members.admits(hello):
            address = hello.name
            self.state.outbox[:] = [outgoing for outgoing in self.state.outbox if outgoing[0] != address]
            self.core.members.on_hello(hello)
        else:
            return
        self._peers[connection], self._connections[address] = address, connection

    def _from_node(self, node, message):
        core = self.core
        match message:
            case Done():
                core.outcomes.on_done(node, message)
            case Token():
                core.ring.on_token(node, message)
            case Ack():
                core.ring.on_took(node, message)
            case Stuck():
                core.ring.on_stuck(node, message)
            case Returned():
                core.outcomes.on_returned(node, message)
            case Stored(key):
                core.handles.on_stored(node.name, key)
            case Dropped(keys, place, why):
                core.handles.on_dropped(place, keys, why)

    def _from_client(self, connection, id, message):
        match message:
            case Ask():
                if not self._answer(connection, message):
                    self._questions.append((connection, message))
            case Spec() if job := self.ledger.job(id):
                self.core.on_spec(job, message)
            case Submit() if job := self.ledger.job(id):
                for call in message.calls[max(0, job.fed + 1 - number_of(message.first)) :] if job.open else ():
                    if self.state.recipes[call.spec].spec.kind == PUT and (key := unpack(call.payload, Value).key):
                        self._cluster.disk.add(key)
                self.ledger.on_submit(job, message)
            case Release(handles):
                for handle in handles:
                    self.core.handles.hold(handle, id, False)
            case Forget(spec):
                self.core.on_forget(spec)

    def _answer(self, connection, ask):
        """False if the question has to wait."""
        if not self._is_current(connection):
            return True
        answer = self._consider(ask.question)
        if answer is not None:
            self._answers.append((connection, Answer(ask.id, answer)))
        return answer is not None

    def _consider(self, question):
        ledger, core = self.ledger, self.core
        match question:
            case OpenJob() | NewJob() if self._cluster.disk_full:
                return None
            case OpenJob():
                return ledger.open(question).id
            case NewJob():
                batches = [(len(calls), pack(calls)) for calls in self._cluster.spool[question.token]]
                return ledger.accept(question, b"", batches).id
            case CloseJob(id):
                if job := ledger.job(id):
                    core.seal(job)
            case Cancel(id, (), _):
                if (job := ledger.job(id)) and job.unsettled:
                    core.outcomes.stop_job(job, CANCELLATION)
            case Cancel(_, (id,), running):
                if core.members.awaited:  # Until they have spoken, any task could be running.
                    return None
                task = ledger.recall(id)
                return core.cancel(task, running) if task else False
            case Hold(handle, holder):
                if (task := ledger.recall(task_of(handle))) is None or task.freed:
                    return False
                core.handles.hold(handle, holder, True)
            case Remove(id, ()):
                if job := ledger.job(id):
                    ledger.remove(job)
            case Remove(_, (handle,)):
                ledger.recall(task_of(handle))
                core.handles.hold(handle, KEPT, False)
            case Locate(handle):
                return self._fetch(handle)
            case Join(members):
                for member in members:
                    if member.name not in self.state.nodes:
                        core.members.add(NodeRow(member.name, member.kind != "local"), member.workers)
            case Leave((name,), force):
                return self._dismiss(name, force)
        return True

    def _fetch(self, handle):
        handles, task = self.core.handles, self.ledger.recall(task_of(handle))
        verdict = handles.demand(handle)
        if verdict is not True:
            return verdict or None
        value = task.values[handle % STEP]
        if value.stored and not self._copy_here(value):
            return None
        handles.on_read(handle)
        return value

    def _copy_here(self, value):
        handles = self.core.handles
        for place in list(handles.places(value)):
            if place == HEAD:
                assert value.key in self._cluster.disk
                return True
            if self.network.answers(HEAD, place):
                if value.key in self.network.processes[place].store:
                    self._cluster.disk.add(value.key)
                    handles.on_stored(HEAD, value.key)
                    return True
                handles.on_dropped(place, [value.key], f"{place} no longer has it")
        return False

    def _dismiss(self, name, force):
        if node := self.state.nodes.get(name):
            if not node.draining:
                self.core.members.drain(node, "it is being removed")
            busy = node.tasks() or node in self.core.members.awaited
            if not force and (busy or not all(map(self._copy_here, self.core.handles.only_on(name)))):
                return None
            self.core.members.remove(node)
        return True

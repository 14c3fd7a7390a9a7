"""A model of a node and its runners."""

from collections import deque

from clusterctl.base.limits import TAKE_BACK_SECONDS
from clusterctl.core.heartbeat import HeartbeatMember
from clusterctl.protocol.model import EACH, HEAD, RESIDENT, Error, Spec
from clusterctl.protocol.node import (
    Abort,
    Ack,
    Assign,
    Done,
    Dropped,
    Forget,
    Free,
    Health,
    HeldAttempt,
    Hello,
    Peer,
    Ping,
    Returned,
    Stored,
    Successor,
    Token,
    Welcome,
)
from tests.core.simulation.network import TICK_SECONDS, Process, Uplink
from tests.core.simulation.scripts import script_of, values_of

RAISED = Error("raised", "ValueError", "as scripted", "task")
SEGFAULT = Error("crashed", "WorkerLost", "its runner died of SIGSEGV", "runner")


class Attempt:
    def __init__(self, run, assign, spec, now):
        self.run = run
        self.assign = assign
        self.spec = spec
        self.arrived = now
        self.started = None

    def holding(self):
        run = self.run
        return HeldAttempt(run.id, run.task, run.attempt, self.assign.worker, self.assign.gpus, run.after)


class Worker:
    def __init__(self):
        self.current = None
        self.queue = deque()
        self.residents = set()
        self.passed_on = (0, None)  # The last run, and its value if that was small.


class Node(Process):
    def __init__(self, cluster, name, incarnation, machine):
        super().__init__(cluster.network, name)
        self._cluster = cluster
        self._incarnation = incarnation
        self._machine = machine
        self._connections = 0
        self._ring = HeartbeatMember()
        self._finished = {}  # By run, for as long as the head may not have recorded it.
        self.specs = {}
        self.store = set()
        self.workers = {}
        self.link = Uplink(self, self._greet, self._on_message)
        self.after(self.network.delay(), self.every_tick, self._tick)

    def attempts(self):
        return [attempt for w in self.workers.values() for attempt in (w.current, *w.queue) if attempt]

    def keys(self):
        return sorted(self.store.union(*(worker.residents for worker in self.workers.values())))

    def kill_runner(self, index, error=SEGFAULT):
        worker = self.workers[index]
        attempt, worker.current = worker.current, None
        if attempt and attempt.started:
            self._report(attempt, (), error)
        elif attempt:
            worker.queue.appendleft(attempt)
        while worker.queue:
            self._give_back(worker.queue.popleft())
        if lost := sorted(key for key in worker.residents if not key.startswith("each-")):
            self.link.send(Dropped(lost, self.name, "its runner died"))
        worker.residents.clear()

    def _greet(self):
        self._connections += 1
        self.specs.clear()
        self._finished = {done.run: self._finished[done.run] for done in self.link.kept()}
        runs = [*self._finished.values(), *(attempt.holding() for attempt in self.attempts())]
        return Hello(self.name, self._incarnation, self._connections, self._machine, runs, self.keys(), True)

    def _tick(self):
        now = self.network.now
        self.link.tick()
        self._pass_on(self._ring.tick(now))
        for worker in self.workers.values():
            while worker.queue and now - worker.queue[0].arrived > TAKE_BACK_SECONDS:
                self._give_back(worker.queue.popleft())

    def _on_message(self, message):
        match message:
            case Assign():
                worker, spec = self.workers[message.worker], self.specs[message.spec]
                worker.queue += (Attempt(run, message, spec, self.network.now) for run in message.runs)
                self._advance(worker)
            case Token() | Ack() | Ping():
                self.on_ring(HEAD, message)
            case Successor(peer):
                self._pass_on(self._ring.on_successor(peer, bool(peer.address), self.network.now))
            case Welcome(indexes):
                self.workers = {index: self.workers.get(index) or Worker() for index in indexes}
            case Spec():
                self.specs[message.id] = message
            case Forget(spec):
                self.specs.pop(spec, None)
            case Abort():
                self._abort(message)
            case Free(keys):
                for held in self.store, *(worker.residents for worker in self.workers.values()):
                    held.difference_update(keys)

    # The ring.

    def on_ring(self, sender, message):
        if type(message) is Ack:
            self._ring.on_took(sender, message, self.network.now)
        elif type(message) is Ping:
            self._pass_on([(Peer(sender), Ack(0))])
        else:
            onward = self._ring.on_token(message, Health(self.name, self._incarnation), self.network.now)
            self._pass_on([(Peer(sender), Ack(message.round)), *onward])

    def _pass_on(self, outgoing):
        network = self.network
        for peer, message in outgoing:
            self._cluster.on_ring_message(message)
            if peer.name == HEAD:
                self.link.send(message)
            elif not network.loses(self.name, peer.name):
                other = network.processes[peer.name]
                for _ in range(2 if network.loss and network.random.random() < network.loss else 1):
                    other.after(network.delay(), other.on_ring, self.name, message)

    # Running.

    def _advance(self, worker):
        while worker.current is None and worker.queue:
            attempt = worker.queue.popleft()
            if after := attempt.run.after:
                (run, value), (first, *others) = worker.passed_on, attempt.run.inputs
                if run != after or value.key:
                    self._give_back(attempt)
                    continue
                attempt.run = attempt.run._replace(inputs=[first._replace(value=value), *others])
            worker.current = attempt
            if any(input.value.stored and input.value.key not in self.store for input in attempt.run.inputs):
                self.after(10 * self.network.delay(), self._start, worker, attempt)
            else:
                self._start(worker, attempt)

    def _start(self, worker, attempt):
        if worker.current is not attempt:
            return
        if not all(self._obtain(worker, input) for input in attempt.run.inputs):
            self.after(TICK_SECONDS, self._abort, Abort(attempt.run.id, RAISED))
            return
        worker.residents.update(input.value.key for input in attempt.run.inputs if input.value.form == EACH)
        attempt.started = self.network.now
        starts = self._cluster.witness.on_started(self.name, attempt)
        self.after(script_of(attempt.run.payload).seconds, self._finish, worker, attempt, starts)

    def _obtain(self, worker, input):
        value = input.value
        if value.form == RESIDENT and value.key not in worker.residents:
            assert value.key not in self.keys(), "a task was sent to another worker than its resident input's"
            self.link.send(Dropped([value.key], self.name, "it was not there"))
            return False
        if not value.stored or value.key in self.store:
            return True
        for holder in input.holders:
            if holder.name == self.name or self._reaches(holder.name):
                if value.key in self._cluster.store_of(holder.name):
                    self.store.add(value.key)
                    self.link.send(Stored(value.key))
                    return True
                self.link.send(Dropped([value.key], holder.name, "it was not there"))
        return False

    def _reaches(self, other):
        answers = self.network.answers
        return answers(self.name, other) or (answers(self.name, HEAD) and answers(HEAD, other))

    def _finish(self, worker, attempt, starts):
        if worker.current is not attempt:
            return
        script, seat = script_of(attempt.run.payload), attempt.assign.seat
        if starts <= script.crashes:
            self.kill_runner(attempt.assign.worker)
            return
        if starts <= script.raises or self.name in script.fails_on:
            self._report(attempt, (), RAISED)
        elif seat and not self._cluster.witness.all_seated(seat):  # Every rank waits at a barrier.
            self.after(TICK_SECONDS, self._finish, worker, attempt, starts)
            return
        else:
            values = values_of(attempt.run, attempt.spec.options, script)
            (worker.residents if attempt.spec.options.resident else self.store).update(v.key for v in values if v.key)
            self._report(attempt, values, None)
            worker.passed_on = attempt.run.id, values[0]
        worker.current = None
        self._advance(worker)

    def _abort(self, abort):
        for worker in self.workers.values():
            if (attempt := worker.current) and attempt.run.id == abort.run:
                if attempt.started:
                    self.after(abort.grace + self.network.delay(), self._kill, worker, attempt, abort.error)
                else:
                    worker.current = None
                    self._give_back(attempt)
                    self._advance(worker)
            elif queued := next((attempt for attempt in worker.queue if attempt.run.id == abort.run), None):
                worker.queue.remove(queued)
                self._give_back(queued)

    def _kill(self, worker, attempt, error):
        if worker.current is attempt:
            self.kill_runner(attempt.assign.worker, error)

    def _report(self, attempt, values, error):
        run = attempt.run
        self._finished[run.id] = attempt.holding()
        self.link.keep(Done(run.id, run.task, self.network.now - attempt.started, values, error))

    def _give_back(self, attempt):
        self.link.send(Returned(attempt.run.id, attempt.run.task))

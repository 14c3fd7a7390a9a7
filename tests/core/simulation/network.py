"""This module fakes time, processes that can be paused and killed, and the network and disks that they use."""

import heapq
import itertools
import random

from clusterctl.base.limits import HEARTBEAT_SECONDS, TICK_SECONDS
from clusterctl.protocol.stored import HEAD
from clusterctl.transport.link import Link


class Network:
    """The network keeps the clock and the queue of events, and decides what is delayed or lost."""

    def __init__(self, seed, latency):
        self.random = random.Random(seed)
        self.now = 1000.0
        self.latency = latency
        self.loss = 0.0
        self.cuts = set()  # Each cut is a sender and a receiver.
        self.processes = {}
        self._events = []
        self._serial = itertools.count()

    def clock(self):
        return self.now

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._serial), action, arguments))

    def step(self):
        self.now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)

    def delay(self):
        return self.latency * (0.5 + self.random.random())

    def loses(self, sender, receiver):
        return (sender, receiver) in self.cuts or (self.loss and self.random.random() < self.loss)


class Process:
    """A process performs actions, unless it is paused or dead."""

    def __init__(self, network, name):
        self.network = network
        self.name = name
        self.host = name  # Its cable is this process's.
        self.key = None  # It shows the head the key of this node.
        self.alive = True
        self._backlog = None  # During a pause, this gathers what falls due.
        network.processes[name] = self

    @property
    def running(self):
        return self.alive and self._backlog is None

    def after(self, seconds, action, *arguments):
        self.network.at(self.network.now + seconds, self.perform, action, arguments)

    def every_tick(self, action):
        self.after(TICK_SECONDS, self.every_tick, action)
        action()

    def perform(self, action, arguments):
        if self._backlog is not None:
            self._backlog.append((action, arguments))
        elif self.alive:
            action(*arguments)

    def pause(self):
        if self._backlog is None:
            self._backlog = []

    def resume(self):
        backlog, self._backlog = self._backlog or (), None
        for action, arguments in backlog:
            self.perform(action, arguments)

    def kill(self):
        self.alive = False


class Wire:
    """A wire is one connection to the head. It keeps the order of frames, but may lose any of them.

    The head gets `on_frame(wire, frame)` and `on_datagram(wire, frames)`, and answers on the wire. A datagram is the
    pair of frames that `wrap` makes, and may overtake others.
    """

    def __init__(self, link):
        self.name, self.key = link.process.host, link.process.key
        self._link = link
        self._network = link.process.network
        self._last_arrival = {HEAD: 0.0, self.name: 0.0}

    def send(self, frame):
        head = self._network.processes[HEAD]
        self._carry(self.name, head, head.on_frame, frame)

    def reply(self, frame):
        self._carry(HEAD, self._link.process, self._link.on_frame, frame)

    def send_datagram(self, frames):
        if not self._network.loses(self.name, HEAD):
            head = self._network.processes[HEAD]
            head.after(self._network.delay(), head.on_datagram, self, frames)

    def reply_datagram(self, frames):
        if self._link.wire is self and not self._network.loses(HEAD, self.name):
            self._link.process.after(self._network.delay(), self._link.process.on_datagram, frames)

    def _carry(self, sender, receiver, action, frame):
        network = self._network
        if not network.loses(sender, receiver.host):
            arrival = self._last_arrival[sender] = max(self._last_arrival[sender], network.now + network.delay())
            network.at(arrival, receiver.perform, action, (self, frame))


class SimulatedLink(Link):
    """This is the real link over wires. Its process must call `tick` regularly.

    Whatever is queued or received leads to a turn, which is `end_turn` if that is given, and otherwise a flush.
    """

    def __init__(self, process, greet, answers, end_turn=None):
        super().__init__(self._replace_wire, greet, HEARTBEAT_SECONDS, answers)
        self.process = process
        self.wire = None
        self._end_turn = end_turn or self.tick
        self._turn_is_due = False

    @property
    def quiet(self):
        """Return whether the head has recorded and answered everything."""
        return self.connected and not (self._outbox or self._unconfirmed or self._questions)

    def tick(self):
        self.flush(self.process.network.now)

    def send(self, message):
        super().send(message)
        self.wake()

    def keep(self, message):
        super().keep(message)
        self.wake()

    def ask(self, question, then=lambda answer: None):
        super().ask(question, then)

    def wake(self):
        """Have the turn end once all that is due at this instant has happened."""
        if not self._turn_is_due:
            self._turn_is_due = True
            self.process.after(0, self._turn)

    def on_frame(self, wire, frame):
        if wire is self.wire:
            self.receive(frame)
            self.wake()

    def _turn(self):
        self._turn_is_due = False
        self._end_turn()

    def _replace_wire(self):
        self.wire = Wire(self)
        return self.wire.send


class MemoryStore(set):
    """This set of keys serves the real `Transfers` as both store and disk. A blob's path and content are its key."""

    def find(self, key):
        return key if key in self else None

    def reserve(self, key, size, on_disk=False):
        return key

    def read(self, path, offset, length):
        return path.encode()[offset : offset + length], len(path)

    def create(self, path):
        return path

    def write(self, file, offset, data):
        assert data == file.encode(), "a transfer delivered another blob"

    def close(self, file):
        pass

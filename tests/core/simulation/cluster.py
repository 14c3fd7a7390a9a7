"""A simulated cluster, with the verbs that stories are told in."""

import itertools

from clusterctl.base.limits import GIB
from clusterctl.core.explain import explain
from clusterctl.core.model import HEALTHY, UNSETTLED
from clusterctl.protocol.client import Join, Leave, OpenJob
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.model import HEAD, WAITING, NodeSpec, Settings
from clusterctl.protocol.node import Machine
from clusterctl.record import database
from tests.core.simulation.client import Client, Operator, split
from tests.core.simulation.head import Head
from tests.core.simulation.network import MemoryStore, Network
from tests.core.simulation.node import Node
from tests.core.simulation.witness import Witness


class Simulation:
    """Its nodes are n1, n2 and so on. `thorough` checks the core's books after every turn, which takes a while."""

    def __init__(self, nodes=2, workers=2, gpus=0, kind="ssh", seed=0, latency=0.0005, thorough=True, **settings):
        self.network = Network(seed, latency)
        self.settings = Settings(**settings)
        self.witness = Witness(thorough)
        self.database = database.in_memory()
        self.disk = MemoryStore()  # The values on the head's machine.
        self.disk_full = False
        self.spool = {}
        self.machines = {}
        self._kind = kind
        self._serial = itertools.count(1)
        self.head = Head(self)
        self.operator = Operator(self, "operator")
        for number in range(1, nodes + 1):
            self.add_node(f"n{number}", workers, gpus)
        self.until(lambda: self.core.ring.closed and len(self.core.ring.order) == nodes)
        self.client = self.connect()

    @property
    def core(self):
        return self.head.core

    @property
    def now(self):
        return self.network.now

    def process(self, name):
        return self.network.processes[name]

    def store_of(self, name):
        return self.disk if name == HEAD else self.process(name).store

    def on_ring_message(self, message):
        """For a benchmark to weigh."""

    # Letting time pass.

    def run(self, seconds):
        over = []
        self.network.at(self.now + seconds, over.append, True)
        while not over:
            self.network.step()

    def until(self, condition, within=600.0):
        """Gives how long it took."""
        start = self.now
        while not condition():
            assert self.now - start < within, "\n".join(["it never happened", *self._stragglers()])
            self.network.step()
        return self.now - start

    def settle(self):
        """Until every task has an outcome, and everyone knows."""
        start = self.now
        while not self._quiet():
            assert self.now - start < 600, "\n".join(["it never settled", *self._stragglers()])
            self.run(0.25)

    def ask(self, question):
        return self._answer(lambda then: self.operator.link.ask(question, then))

    def _answer(self, ask):
        answers = []
        ask(answers.append)
        self.until(lambda: answers)
        return answers[0]

    def _quiet(self):
        people = [process for process in self.network.processes.values() if isinstance(process, Operator)]
        if any(person.alive and (person.awaited or not person.link.quiet) for person in people):
            return False
        return not self.core.state.changes and not any(job.unsettled for job in self.core.state.active.values())

    def _stragglers(self):
        for task in itertools.islice((task for task in self.core.state.tasks.values() if task.state in UNSETTLED), 20):
            yield f"{task_text(task.id)} is {task.state}: {explain(self.core, task)}"

    # Work.

    def connect(self):
        return Client(self, self.ask(OpenJob(f"client-{next(self._serial)}", "a client", 1, 1.0)))

    def submit(self, *inputs, **settings):
        return self.client.submit(*inputs, **settings)

    def submit_job(self, count, **settings):
        script, options = split(settings)
        return self._answer(lambda then: self.operator.submit_job([script] * count, options, then))

    def fetch(self, handle):
        """A value, or an error."""
        return self._answer(lambda then: self.client.fetch(handle, then))

    # Looking.

    def starts(self, task):
        return self.witness.starts[task]

    def ran_on(self, task):
        return [start.node for start in self.starts(task)]

    def node_of(self, task):
        """Waits for it to start."""
        self.until(lambda: self.starts(task))
        return self.starts(task)[-1].node

    def outcome(self, task):
        """Waits for it."""
        outcomes = self.witness.outcomes
        self.until(lambda: task in outcomes and outcomes[task].state != WAITING)
        return outcomes[task]

    def why(self, task):
        self.run(0.05)
        return explain(self.core, self.core.state.tasks[task])

    def state_of(self, node):
        return self.core.state.nodes[node].state

    def notices(self, subject):
        return [notice.text for notice in self.core.state.notices if notice.subject == subject]

    # Members and faults.

    def add_node(self, name, workers, gpus=0):
        def start(_):
            self.machines[name] = Machine(1, "3.11", workers, 8 * GIB, [str(gpu) for gpu in range(gpus)], f"{name}:1")
            self.restart(name)

        self.operator.link.ask(Join([NodeSpec(name, self._kind, workers=workers)], self.settings), start)

    def remove_node(self, name, force=False):
        def stop(_):
            self.process(name).kill()
            self.machines.pop(name, None)

        self.operator.link.ask(Leave([name], force), stop)

    def crash(self, name, noticed=True):
        """Of a node or the head. A launcher notices a node's exit, unless the whole host is gone."""
        self.process(name).kill()
        if noticed and name != HEAD:
            self.head.after(2 * self.network.latency, self.head.on_exit, name)

    def restart(self, name):
        if name in self.network.processes:
            self.process(name).kill()
        if name == HEAD:
            self.head = Head(self)
        else:
            Node(self, name, next(self._serial), self.machines[name])

    def pause(self, name, seconds):
        self.process(name).pause()
        self.network.at(self.now + seconds, self.process(name).resume)

    def cut(self, sender, receiver):
        self.network.cuts.add((sender, receiver))

    def isolate(self, name):
        for other in self.network.processes:
            self.cut(name, other)
            self.cut(other, name)

    def heal(self):
        self.network.cuts.clear()
        self.network.loss, self.disk_full, self.head.dies_before = 0.0, False, None
        for name in HEAD, *self.machines:
            if not self.process(name).alive:
                self.restart(name)
        for process in list(self.network.processes.values()):
            process.resume()

    def healthy(self):
        nodes = self.core.state.nodes.values()
        return self.core.ring.closed and all(node.liveness == HEALTHY for node in nodes)

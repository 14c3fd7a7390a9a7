"""This is a simulated cluster, with the verbs that stories are told in."""

import itertools

from clusterctl.base.limits import GIB
from clusterctl.core.rows import HEALTHY
from clusterctl.core.task_states import UNSETTLED
from clusterctl.protocol.client import Join, Leave
from clusterctl.protocol.ids import task_id, task_text
from clusterctl.protocol.stored import HEAD, WAITING, Card, Machine, NodeSpec, Settings, Share
from clusterctl.record import database
from tests.core.simulation.client import Client, Command, Operator, split
from tests.core.simulation.head import HeadProcess, StateFolder, ValueFolder
from tests.core.simulation.network import Network
from tests.core.simulation.node import Node
from tests.core.simulation.witness import Witness, labels_of


class Simulation:
    """Its nodes are n1, n2 and so on, each with the label `odd` or `even`.

    `thorough` checks the core's invariants after every turn, which takes a while.
    """

    def __init__(self, nodes=2, workers=2, gpus=0, kind="ssh", seed=0, latency=0.0005, thorough=True, **settings):
        self.network = Network(seed, latency)
        self.settings = Settings(**settings)
        self.witness = Witness(thorough)
        self.database = database.in_memory()
        self.folder = StateFolder(self.settings)
        self.disk = ValueFolder()  # This holds the values on the head's machine.
        self.disk_full = False
        self.clients = []
        self.lessees = {}  # They are by address.
        self.machines = {}  # These nodes have been started, and have not been removed.
        self.down = set()  # No launcher reaches these hosts.
        self.refusing = set()  # These hosts turn a launcher away.
        self._ordered = {}
        self.kind = kind
        self._serial = itertools.count(1)
        self.head = HeadProcess(self)
        self.operator = Operator(self)
        self.add_nodes([f"n{number}" for number in range(1, nodes + 1)], workers, gpus)
        self.until(lambda: self.ring.closed and len(self.ring.order) == nodes)
        self.client = self.connect()

    # Stories may look behind the core's door, which the head may not.

    @property
    def core(self):
        return self.head.head.core

    @property
    def state(self):
        return self.core._state

    @property
    def ring(self):
        return self.core._heartbeat

    @property
    def journal(self):
        return self.head.journal

    @property
    def now(self):
        return self.network.now

    def process(self, name):
        return self.network.processes[name]

    def store_of(self, name):
        return self.disk if name == HEAD else self.process(name).store

    def on_ring_message(self, message):
        """Let a benchmark weigh a message that a node sends."""

    # Letting time pass.

    def run(self, seconds):
        over = []
        self.network.at(self.now + seconds, over.append, True)
        while not over:
            self.network.step()

    def until(self, condition, within=600.0):
        """Run until a condition holds, and give how long that took."""
        start = self.now
        while not condition():
            assert self.now - start < within, "\n".join(["it never happened", *self._stragglers()])
            self.network.step()
        return self.now - start

    def settle(self):
        """Run until every task has an outcome, and everyone knows."""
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
        clients = [client for client in self.clients if client.alive]
        if not all(client.quiet for client in clients) or self.core.view.unrecorded:
            return False
        return all(not job.unsettled and job.id in {c.job for c in clients} for job in self.core.view.active_jobs())

    def _stragglers(self):
        for task in itertools.islice((task for task in self.state.tasks.values() if task.state in UNSETTLED), 20):
            yield f"{task_text(task.id)} is {task.state}: {self.core.view.live(task.id).reason}"

    # Work.

    def connect(self):
        return self._answer(lambda then: Client(self, then))

    def submit(self, *inputs, **settings):
        return self.client.submit(*inputs, **settings)

    def submit_job(self, count, **settings):
        script, options = split(settings)
        return self._answer(lambda then: Command(self, [script] * count, options, then))

    def fetch(self, handle):
        """Give a handle's value, or the error that stands for it."""
        return self._answer(lambda then: self.client.fetch(handle, then))

    # Looking.

    def children(self, task):
        """List the children that a task's attempts have submitted so far."""
        jobs = (job for job in self.journal.jobs() if job.parent and job.parent.task == task)
        return [task_id(job.id, number + 1) for job in jobs for number in range(sum(job.counts))]

    def starts(self, task):
        return self.witness.starts[task]

    def ran_on(self, task):
        return [start.node for start in self.starts(task)]

    def node_of(self, task):
        """Wait for a task to start, and name the node of its latest start."""
        self.until(lambda: self.starts(task))
        return self.starts(task)[-1].node

    def outcome(self, task):
        """Wait for a task's outcome to be recorded, and give it."""
        outcomes = self.witness.outcomes
        self.until(lambda: task in outcomes and outcomes[task].state != WAITING)
        return outcomes[task]

    def why(self, task):
        self.run(0.05)
        return self.core.view.live(task).reason

    def state_of(self, node):
        return self.core.view.node(node).state

    def notices(self, subject):
        return [notice.text for notice in self.core.view.notices() if notice.subject == subject]

    # Members and faults.

    def add_nodes(self, names, workers, gpus=0):
        """Ask for nodes, which the head's supervisors then start."""
        for name in names:
            cards = [Card(str(gpu), 16 * GIB) for gpu in range(gpus)]
            self._ordered[name] = Machine(1, "3.11", workers, 8 * GIB, (), f"{name}:1", cards)
        members = [NodeSpec(name, self.kind, workers=workers, labels=labels_of(name)) for name in names]
        self.operator.link.ask(Join(members, self.settings))

    def set_limits(self, **sizes):
        self.settings = self.settings._replace(limits=tuple(map(Share._make, sizes.items())))
        self.operator.link.ask(Join((), self.settings))

    def remove_node(self, name, force=False):
        def on_answer(_):
            if all(member.name != name for member in self.folder.config().members):
                self.process(name).kill()
                self.machines.pop(name, None)

        self.operator.link.ask(Leave([name], force), on_answer)

    def launch(self, name):
        """Start a node's process, unless it is there."""
        if name not in self.network.processes or not self.process(name).alive:
            self.machines[name] = self._ordered[name]
            Node(self, name, next(self._serial), self.machines[name])

    def crash(self, name, noticed=True, stays_down=True):
        """Kill a node or the head. A launcher notices a node's exit, unless the whole host is gone."""
        self.process(name).kill()
        if stays_down:
            self.down.add(name)
        if noticed and name in self.head.launchers:
            self.head.launchers[name].on_exit()

    def restart(self, name):
        """Start a node or the head afresh, behind the back of any launcher."""
        self.process(name).kill()
        self.down.discard(name)
        if name == HEAD:
            self.head = HeadProcess(self)
        else:
            self.launch(name)

    def quarantine(self, name):
        self.core._assignments.quarantine(self.state.nodes[name], "it kept failing")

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
        """End every fault. The supervisors are left to bring the nodes back."""
        self.network.cuts.clear()
        self.down.clear()
        self.refusing.clear()
        self.network.loss, self.disk_full, self.head.dies_before = 0.0, False, None
        if not self.head.alive:
            self.restart(HEAD)
        for process in list(self.network.processes.values()):
            process.resume()

    def healthy(self):
        return self.ring.closed and all(node.liveness == HEALTHY for node in self.core.view.nodes())

"""One seed picks a cluster, its work and its faults. Then all is healed, and must finish and leave nothing behind.

python -m tests.core.simulation.chaos 10000      # that many seeds
python -m tests.core.simulation.chaos 1 4711     # one, starting from that seed
"""

import sys
import traceback
from collections import Counter
from random import Random
from unittest import mock

from clusterctl.head.sessions import FORGET_SECONDS
from clusterctl.protocol.client import PauseNode, Remove, Steer
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.node import Retiring
from clusterctl.protocol.stored import CANCELLED, HEAD, STATES, Share
from tests.core.simulation.cluster import Simulation
from tests.core.simulation.workload import Workload


class Faults:
    def __init__(self, sim, random):
        self._sim = sim
        self._random = random
        kinds = self.crash_node, self.crash_runner, self.crash_head, self.pause, self.cut, self.isolate
        kinds += self.redial, self.lose_messages, self.fill_disk, self.change_members, self.retire, self.refuse_logins
        kinds += self.vanish, self.steer, self.change_limits
        self._kinds = random.sample(kinds, random.randint(1, 6))
        self._added = 0
        self._undoings = []
        self._over = self._vanished = False

    def strike(self):
        self._random.choice(self._kinds)(self._random.choice(list(self._sim.machines)))

    def end(self):
        self._over = True
        self._sim.heal()
        for question in self._undoings:
            self._sim.ask(question)

    def steer(self, node):
        """Pause a node or a job, or change a job's priority or limit."""
        sim, random = self._sim, self._random
        job = random.randint(1, max(1, sim.journal.jobs_ever()))
        question = random.choice(
            [
                PauseNode(node, True),
                Steer(job, True),
                Steer(job, priority=random.randint(-2, 2)),
                Steer(job, None, None, 1),
            ]
        )
        # A limit that stayed could keep a parent's children from meeting each other.
        undoing = PauseNode(node, False) if isinstance(question, PauseNode) else Steer(job, False, None, 99)
        self._undoings.append(undoing)
        sim.operator.link.ask(question)
        self._later(sim.operator.link.ask, undoing)

    def change_limits(self, _):
        self._sim.set_limits(db=self._random.randint(1, 4), seats=self._random.randint(2, 3))

    def crash_node(self, node):
        self._sim.crash(node, noticed=self._random.random() < 0.6, stays_down=self._random.random() < 0.6)
        self._later(self._sim.down.discard, node)

    def crash_runner(self, name):
        node = self._sim.process(name)
        if node.running and node.workers:
            node.kill_runner(self._random.choice(list(node.workers)))

    def crash_head(self, _):
        self._sim.head.dies_before = self._random.choice(["commit", "flush", None])
        if not self._sim.head.dies_before:
            self._sim.crash(HEAD)
        self._later(self._sim.restart, HEAD)

    def pause(self, node):
        self._sim.pause(self._random.choice([node, node, HEAD]), self._duration())

    def cut(self, node):
        other = self._random.choice([HEAD, *self._sim.machines])
        ends = self._random.choice([(node, other), (other, node)])
        self._sim.cut(*ends)
        self._later(self._sim.network.cuts.discard, ends)

    def isolate(self, node):
        self._sim.isolate(self._random.choice([node, node, node, HEAD]))
        self._later(self._sim.network.cuts.clear)

    def redial(self, _):
        """Start a new connection, on which all that the head has not confirmed is sent again."""
        process = self._random.choice([p for p in self._sim.network.processes.values() if p.name != HEAD and p.alive])
        process.perform(process.link.redial, ())

    def vanish(self, _):
        """Have a client sleep or lose its network. It exits if it finds on returning that its job is closed."""

        def come_back():
            sim.network.cuts -= cuts
            client.resume()

        sim, random = self._sim, self._random
        client = random.choice([each for each in sim.clients if each.alive and each.host == each.name])
        cuts = random.choice([set(), {(client.name, HEAD), (HEAD, client.name)}])
        sim.network.cuts |= cuts
        if not cuts:
            client.pause()
        if random.random() < 0.8 or self._vanished:
            self._later(come_back)
            return
        self._vanished = True
        sim.run(FORGET_SECONDS + 2)
        come_back()
        sim.until(lambda: client.link.quiet or not client.alive)
        sim.run(1)
        assert not client.is_closed_out or sim.settings.orphan_timeout < FORGET_SECONDS, "a job was closed too soon"
        if client.is_closed_out:
            client.kill()

    def lose_messages(self, _):
        self._sim.network.loss = self._random.choice([0.02, 0.2])
        self._later(setattr, self._sim.network, "loss", 0.0)

    def fill_disk(self, _):
        self._sim.disk_full = True
        self._later(setattr, self._sim, "disk_full", False)

    def change_members(self, node):
        if node != "n1" and self._random.random() < 0.7:
            self._sim.remove_node(node, force=self._random.random() < 0.3)
        else:
            self._added += 1
            self._sim.add_nodes([f"added{self._added}"], self._random.randint(1, 3))

    def retire(self, name):
        """Have a node say that its allocation is ending."""
        node = self._sim.process(name)
        node.perform(node.link.send, (Retiring("its time is up"),))

    def refuse_logins(self, node):
        self._sim.refusing.add(node)
        self._later(self._sim.refusing.discard, node)

    def _duration(self):
        return self._random.choice([0.05, 0.5, 2.5, 4.5]) * self._random.uniform(0.8, 1.3)

    def _later(self, action, *arguments):
        self._sim.network.at(self._sim.now + self._duration(), lambda: self._over or action(*arguments))


def run(seed):
    """Run one seed, and count the tasks that ended in each way."""
    try:
        # Jobs of a dozen tasks are then fed a batch at a time, as large ones are.
        with mock.patch("clusterctl.core.paging.FED_AHEAD", -1):
            return _run(Random(seed))
    except Exception as error:
        error.add_note(f"seed {seed}; to repeat it: python -m tests.core.simulation.chaos 1 {seed}")
        raise


def _run(random):
    sim = Simulation(
        nodes=random.randint(1, 4),
        workers=random.randint(1, 3),
        gpus=random.randint(0, 2),
        kind=random.choice(["local", "ssh"]),
        seed=random.random(),
        latency=random.choice([0.0003, 0.005, 0.03]),
        dead_after=3.0,
        orphan_timeout=random.choice([20.0, 60.0]),
        start_timeout=random.choice([4.0, 120.0]),
        fair=random.random() < 0.3,
        limits=(Share("db", 2), Share("seats", 3)),
    )
    workload, faults, odds = Workload(sim, random), Faults(sim, random), random.choice([0.05, 0.15, 0.3])
    for _ in range(random.randint(20, 70)):
        faults.strike() if random.random() < odds else workload.act()
        sim.run(random.choice([0, 0, 0.002, 0.02, 0.1, 0.6]))
    faults.end()
    sim.settle()
    for name in HEAD, *list(sim.machines):  # What is at rest must also survive.
        if random.random() < 0.3:
            sim.restart(name)
    workload.fetch_all()
    sim.settle()
    _check_counts(sim, workload)
    workload.close()
    sim.settle()
    for job in range(1, sim.journal.jobs_ever() + 1):
        sim.operator.link.ask(Remove(job, ()))
    sim.settle()
    sim.until(sim.healthy, within=30 + sim.settings.start_timeout)  # A host may have died unseen while starting.
    _check_nothing_is_left(sim)
    return Counter(outcome.error.type if outcome.error else "done" for outcome in sim.witness.outcomes.values())


def _check_counts(sim, workload):
    journal, outcomes = sim.journal, sim.witness.outcomes
    for id, size in {**workload.sizes, **{client.job: client.submitted for client in workload.clients}}.items():
        if row := journal.job(id):
            tasks = [task_id(id, number) for number in range(1, size + 1)]
            assert row.error or all(task in outcomes for task in tasks), f"job {id} has a task with no outcome"
            states = Counter(outcomes[task].state if task in outcomes else CANCELLED for task in tasks)
            assert list(row.counts) == [states[state] for state in STATES], f"job {id}: {row.counts}, but {states}"
            if not row.owner:
                assert Counter(task.progress.state for task in journal.tasks(row)) == states, f"job {id}"


def _check_nothing_is_left(sim):
    for _ in range(40):
        if not (left := _leftovers(sim)):
            return
        sim.run(1)
    raise AssertionError(f"left behind: {left}")


def _leftovers(sim):
    state, values = sim.state, sim.core._values
    found = {"tasks": state.tasks, "groups": state.groups, "jobs": state.jobs, "agenda": state.agenda}
    found |= {"nested": state.nested, "lenders": sim.core._assignments.lenders, "shares": state.limits.holders}
    found |= {"copies": values.copies, "readers": values.readers, "the head's disk": sim.disk}
    for table in "jobs", "requests", "specs", "batches", "progress":
        found[f"table {table}"] = sim.database.execute(f"SELECT rowid FROM {table}").fetchall()
    for name, node in state.nodes.items():
        model = sim.process(name)
        found[f"busy workers of {name}"] = len(node.workers) - len(node.idle)
        found[f"reserved on {name}"] = node.holders
        found |= {f"{name}'s values": model.keys(), f"{name}'s specs": model.specs, f"{name}'s runs": model.attempts()}
    return {what: left for what, left in found.items() if left}


def main(count=1000, first=0):
    failed, totals = 0, Counter()
    for seed in range(first, first + count):
        try:
            totals += run(seed)
        except Exception:
            failed += 1
            traceback.print_exc()
    print(f"{count} seeds, {failed} failed; {totals.total()} tasks: {dict(totals.most_common())}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

"""Calls that begin under a lease have the promises of any other."""

from random import Random

import pytest

from clusterctl.base.limits import CRASH_ATTEMPTS, MIB
from clusterctl.protocol.client import PauseNode
from clusterctl.protocol.stored import HEAD
from tests.core.simulation.chaos import Faults
from tests.core.simulation.client import Lessee
from tests.core.simulation.cluster import Simulation
from tests.core.simulation.scripts import Script

QUICK, SLOW = Script(seconds=0.002), Script(seconds=5)


def lease(sim, *scripts):
    return sim._answer(lambda then: Lessee(sim, then, scripts))


def test_quick_calls_are_only_counted_by_the_head():
    sim = Simulation(kind="local")
    client = lease(sim, *[QUICK] * 40)
    sim.settle()
    assert (len(client.made), client.outcomes, sim.core.view.job(client.job).counts) == (40, {}, (0, 0, 40, 0, 0))
    assert {start.worker for task in client.tasks for start in sim.starts(task)} == {0, 1, 2, 3}


@pytest.mark.parametrize("obstacle", ["a far host", "a paused node", "a queue"])
def test_no_lease_passes_by_what_the_head_would_heed(obstacle, monkeypatch):
    monkeypatch.setattr("clusterctl.node.controller.can_lease", lambda _: obstacle != "a far host")
    sim = Simulation()
    if obstacle == "a paused node":
        sim.ask(PauseNode("n1", True))
    if obstacle == "a queue":
        sim.node_of(sim.client.map(2, on=0, seconds=5)[0])
    client = lease(sim, QUICK)
    assert (sim.outcome(client.tasks[0]).state, client.made) == ("done", {})


@pytest.mark.parametrize(
    ("script", "state", "starts"),
    [
        (SLOW, "done", 1),
        (Script(prints=True), "done", 1),
        (Script(size=MIB), "done", 1),
        (Script(depth=1), "done", 1),
        (Script(raises=9), "failed", 1),
        (Script(crashes=9), "failed", CRASH_ATTEMPTS),
    ],
)
def test_a_call_that_is_claimed_goes_on_as_the_first_attempt_at_its_task(script, state, starts):
    sim = Simulation(kind="local")
    client = lease(sim, *[QUICK] * 9, script, *[QUICK] * 90)
    sim.settle()
    claimed = client.tasks[9]
    assert (sim.outcome(claimed).state, sim.outcome(claimed).attempts, len(sim.starts(claimed))) == (
        state,
        starts,
        starts,
    )
    assert {len(sim.starts(task)) for task in client.tasks if task != claimed} == {1}


def test_the_claimed_call_of_a_stopped_client_keeps_only_its_own_worker_and_ends_with_it():
    sim = Simulation(nodes=1, kind="local", orphan_timeout=20)
    client = lease(sim, Script(seconds=600))
    sim.node_of(client.tasks[0])
    client.pause()
    assert [sim.outcome(task).state for task in sim.client.map(5)] == ["done"] * 5
    sim.until(lambda: not sim.process("n1").controller.attempts(), within=30)
    assert len(sim.state.nodes["n1"].idle) == 2


def test_a_new_head_adopts_a_claimed_call():
    sim = Simulation(kind="local")
    client = lease(sim, SLOW)
    sim.node_of(task := client.tasks[0])
    sim.crash(HEAD)
    sim.run(0.5)
    sim.restart(HEAD)
    assert (sim.outcome(task).state, len(sim.starts(task))) == ("done", 1)


@pytest.mark.parametrize("seed", range(60))
def test_every_call_has_one_outcome_whatever_goes_wrong(seed):
    random, sim = Random(seed), Simulation(kind="local", seed=seed)
    faults, clients = Faults(sim, random), []
    kinds = [QUICK] * 30 + [Script(seconds=0.4), Script(prints=True), Script(raises=9), Script(crashes=1)]
    for _ in range(6):
        Lessee(sim, clients.append, random.choices(kinds, k=random.randint(1, 60)))
        sim.run(random.choice([0.004, 0.02, 0.15]))
        if random.random() < 0.5:
            faults.strike()
        else:
            sim.client.map(3, cpus=random.choice([1, 2]))
        sim.run(random.choice([0.01, 1, 8]))
    faults.end()
    sim.settle()
    for client in (client for client in clients if client.alive):
        assert client.made.keys() | client.outcomes.keys() == set(client.tasks)
        assert sum(sim.core.view.job(client.job).counts[2:]) == len(client.tasks)
    assert not sim.state.claims
    assert all(len(node.idle) == len(node.workers) for node in sim.state.nodes.values())

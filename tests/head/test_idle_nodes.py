"""Simulated Slurm nodes that give their allocations back."""

import pytest

from clusterctl.protocol.client import Join
from clusterctl.protocol.stored import HEAD, NodeSpec
from tests.core.simulation import Simulation


@pytest.fixture
def sim():
    sim = Simulation(nodes=3, workers=4, kind="slurm")
    sim.ask(Join([NodeSpec(name, "slurm", workers=4, idle_timeout=5) for name in sim.machines], sim.settings))
    sim.run(10)
    assert allocated(sim) == []
    return sim


def allocated(sim):
    return [name for name in sim.machines if sim.process(name).alive]


def test_they_stay_idle_under_a_new_head_and_hold_nothing_up(sim):
    sim.restart(HEAD), sim.run(3)
    assert allocated(sim) == [] and {node.state for node in sim.core.view.nodes()} == {"idle"}
    assert sim.outcome(sim.submit()).error is None


@pytest.mark.parametrize(("options", "nodes"), [({"max_parallel": 1}, 1), ({"max_parallel": 6}, 2), ({}, 3)])
def test_only_as_many_come_back_as_can_be_used(sim, options, nodes):
    sim.client.map(30, seconds=3, **options), sim.run(2)
    assert len(allocated(sim)) == nodes


def test_a_gang_brings_back_all_that_it_needs(sim):
    assert [sim.outcome(rank).error for rank in sim.client.gang(list(sim.machines))] == [None] * 3

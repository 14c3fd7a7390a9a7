"""Nodes that fall silent, die and return; links that break; and a head that does."""

import pytest

from clusterctl.protocol.ids import task_id
from tests.core.simulation import Simulation


@pytest.fixture
def sim():
    return Simulation(nodes=3, workers=1)


def drill(sim):
    """Thirty half-second tasks, with every worker in the middle of one."""
    tasks = sim.client.map(30, seconds=0.5)
    sim.run(1.25)
    return tasks


def repeated(sim, tasks):
    assert {sim.outcome(task).state for task in tasks} == {"done"}
    return [task for task in tasks if len(sim.starts(task)) > 1]


def ring(sim):
    sim.until(lambda: sim.ring.closed)
    return [node.name for node in sim.ring.order]


def links(sim):
    return [sim.ring.link(node) for node in sim.state.nodes.values()]


def test_a_node_that_exits_is_dead_at_once_and_only_its_running_task_runs_again(sim):
    tasks = drill(sim)
    sim.crash("n2")
    assert sim.until(lambda: sim.state_of("n2") == "dead") < 0.1
    assert len(repeated(sim, tasks)) == 1


def test_a_silent_node_is_suspect_within_two_and_a_half_seconds_and_dead_at_its_deadline(sim):
    tasks = drill(sim)
    sim.crash("n2", noticed=False)
    suspect = sim.until(lambda: sim.state_of("n2") == "suspect")
    dead = suspect + sim.until(lambda: sim.state_of("n2") == "dead")
    assert 1.4 < suspect < 2.5
    assert 9.4 < dead < 10.5
    assert len(repeated(sim, tasks)) == 1


def test_a_suspect_node_is_given_no_new_work(sim):
    sim.pause("n2", 5)
    sim.until(lambda: sim.state_of("n2") == "suspect")
    assert {sim.node_of(task) for task in sim.client.map(4, seconds=0.5)} == {"n1", "n3"}


def test_a_short_silence_costs_nothing(sim):
    tasks = drill(sim)
    sim.pause("n2", 3)
    assert repeated(sim, tasks) == []
    assert sim.notices("n2")[1:] == ["suspect: unreachable: it has stopped answering", "is back"]


def test_a_node_that_returns_keeps_what_was_not_started_elsewhere(sim):
    task = sim.submit(seconds=30, on="n2")
    sim.isolate(sim.node_of(task))
    sim.until(lambda: sim.state_of("n2") == "dead")
    sim.heal()
    assert (sim.outcome(task).attempts, sim.outcome(task).history, len(sim.starts(task))) == (1, [], 1)


def test_a_node_that_returns_gives_up_what_was_started_elsewhere(sim):
    task = sim.submit(seconds=60)
    first = sim.node_of(task)
    sim.isolate(first)
    sim.until(lambda: len(sim.starts(task)) == 2)
    sim.heal()
    sim.run(10)
    assert sim.process(first).attempts() == []
    assert sim.outcome(task).state == "done"


def test_a_restarted_node_keeps_its_workers_indexes(sim):
    sim.restart("n2")
    sim.until(lambda: "restarted" in sim.notices("n2"))
    assert sim.node_of(sim.submit(on=1)) == "n2"
    assert sim.state.nodes["n2"].restarts == 1


def test_a_removed_node_finishes_its_task_and_leaves_a_gap(sim):
    task = sim.submit(seconds=3, on="n2")
    sim.remove_node(sim.node_of(task))
    assert repeated(sim, [task]) == []
    sim.add_nodes(["n4"], 1)
    sim.run(1)
    assert sorted(sim.state.workers) == [0, 2, 3]


def test_a_node_that_never_reports_is_said_never_to_have_joined(sim):
    sim.cut("n4", "head")
    sim.add_nodes(["n4"], 1)
    sim.run(121)
    assert sim.notices("n4") == ["dead: never joined: it did not report in time"]


def test_the_ring_closes_round_a_gap_and_takes_the_node_back(sim):
    sim.isolate("n2")
    sim.until(lambda: sim.state_of("n2") == "suspect")
    assert ring(sim) == ["n1", "n3"]
    sim.heal()
    sim.until(lambda: sim.state_of("n2") == "healthy")
    assert ring(sim) == ["n1", "n2", "n3"]


def test_a_round_counts_only_if_every_member_is_in_it(sim):
    sim.run(0.25)
    sim.pause("n2", 5)
    rounds = sim.ring.rounds
    sim.run(1.5)
    assert sim.ring.rounds == rounds


def test_a_broken_link_is_relayed_and_blames_no_node(sim):
    sim.run(3)
    sim.cut("n1", "n2")
    sim.run(3)
    rounds = sim.ring.rounds
    sim.run(20)
    assert sim.ring.rounds - rounds >= 33
    assert links(sim) == ["relayed", "direct", "direct"]
    assert sim.notices("n1") == ["joined", "link only: it cannot reach n2, so the head relays"]
    assert sim.notices("n2") == ["joined"]
    sim.heal()
    sim.run(4)
    assert links(sim) == ["direct", "direct", "direct"]


def test_a_head_that_was_paused_blames_no_one(sim):
    tasks = drill(sim)
    sim.pause("head", 30)
    assert repeated(sim, tasks) == []
    assert [sim.notices(node) for node in sim.machines] == [["joined"]] * 3


def test_a_head_that_is_cut_off_from_every_host_gives_up_on_none(sim):
    tasks = drill(sim)
    sim.isolate("head")
    sim.run(60)
    assert {sim.state_of(node) for node in sim.machines} == {"suspect"}
    sim.heal()
    assert repeated(sim, tasks) == []


def test_a_killed_head_loses_nothing_and_runs_nothing_again(sim):
    job, tasks = sim.submit_job(5, seconds=0.5), drill(sim)
    sim.crash("head")
    sim.run(20)
    sim.restart("head")
    assert repeated(sim, tasks + [task_id(job, number) for number in range(1, 6)]) == []
    sim.settle()
    assert set(sim.client.outcomes) == set(tasks)


def test_a_new_head_places_nothing_until_its_nodes_have_spoken_or_are_dead(sim):
    sim.crash("n2", noticed=False)
    sim.restart("head")
    task = sim.submit()
    sim.run(3)
    assert sim.why(task) == "the restarted head has yet to hear from n2"
    assert sim.outcome(task).state == "done"


def test_nothing_is_reported_while_the_record_cannot_be_written(sim):
    task = sim.submit(seconds=1)
    sim.node_of(task)
    sim.disk_full = True
    sim.run(30)
    assert (sim.client.outcomes, sim.healthy()) == ({}, True)
    sim.heal()
    assert repeated(sim, [task]) == []

"""A node on which a job's tasks fail at once is set aside for that job, and bad tasks cost a node little."""

import random
from collections import Counter

import pytest

from clusterctl.protocol.client import GetStatus
from tests.core.simulation import Simulation

BAD = {"seconds": 0.01, "raises": 9}


@pytest.fixture
def sim():
    return Simulation(nodes=3, workers=1)


def on_a_broken_node(sim, count, seconds, broken=("n1",), **options):
    return [sim.submit(seconds=seconds, fails_on=broken, **options) for _ in range(count)]


def failures(sim, tasks):
    """Wait for the tasks, check that each ran once, and count the failures by node."""
    outcomes = [sim.outcome(task) for task in tasks]
    assert all(len(sim.starts(task)) == 1 for task in tasks)
    return Counter(outcome.error.node for outcome in outcomes if outcome.error)


def set_aside(sim):
    return [name for name in sim.machines for text in sim.notices(name) if ": set aside" in text]


def test_a_broken_node_takes_few_tasks_even_before_any_has_succeeded(sim):
    assert failures(sim, on_a_broken_node(sim, 20, 5)) == {"n1": 4}  # One of them is a trial.
    [warning] = sim.ask(GetStatus()).jobs[0].warning.splitlines()
    assert warning.startswith("n1 for job 1: set aside, since 3 tasks in a row failed there at once")


def test_short_tasks_are_not_sent_ahead_to_it(sim):
    assert failures(sim, sim.client.map(200, seconds=0.005, fails_on=["n1"]))["n1"] <= 7


def test_so_do_two_and_tasks_that_need_a_whole_node():
    sim = Simulation(nodes=3, workers=2)
    assert failures(sim, on_a_broken_node(sim, 15, 1, ["n1", "n2"], cpus=2)) == {"n1": 3, "n2": 3}


def test_a_waiting_task_says_why_and_other_work_still_goes_there(sim):
    tasks = on_a_broken_node(sim, 8, 20)
    sim.run(5)
    reason = "all 2 workers that can run it are busy; n1 is set aside, since 3 tasks in a row failed there at once"
    assert sim.why(tasks[-1]).startswith(reason)
    assert sim.node_of(sim.submit(on="n1")) == "n1"
    failures(sim, tasks)
    other = sim.connect()
    assert {sim.node_of(task) for task in other.map(3, seconds=1)} == {"n1", "n2", "n3"}


def test_a_broken_node_is_tried_with_one_task_less_and_less_often():
    sim = Simulation(nodes=2, workers=3)
    tasks = on_a_broken_node(sim, 20, 100)
    sim.run(50)
    at_first = sum(sim.ran_on(task) == ["n1"] for task in tasks)
    sim.run(200)
    assert sum(sim.ran_on(task) == ["n1"] for task in tasks) == at_first + 2


def test_tasks_that_fail_everywhere_are_not_held_up(sim):
    began = sim.network.now
    assert failures(sim, sim.client.map(40, **BAD)).total() == 40
    assert sim.network.now - began < 1 and not set_aside(sim)


def test_nor_are_they_held_for_a_node_that_is_full_of_other_work():
    sim = Simulation(nodes=2, workers=1)
    sim.node_of(sim.connect().submit(seconds=1000, on="n2"))
    began = sim.network.now
    assert failures(sim, sim.client.map(10, **BAD)) == {"n1": 10}
    assert sim.network.now - began < 1


def test_a_node_on_which_the_bad_rows_fell_comes_back(sim):
    tasks = [*sim.client.map(2, seconds=10), *sim.client.map(3, **BAD), *sim.client.map(30, seconds=10)]
    [(unlucky, count)] = failures(sim, tasks).items()
    assert count == 3
    assert sum(sim.ran_on(task) == [unlucky] for task in tasks[5:]) > 4
    assert "no longer set aside" in sim.notices(unlucky)[-1]


def test_the_last_node_is_not_set_aside(sim):
    tasks = on_a_broken_node(sim, 10, 20)
    sim.run(5)
    sim.crash("n2")
    sim.crash("n3")
    sim.run(2)
    assert all("n1" in sim.ran_on(task) for task in tasks)


def test_bad_rows_all_through_a_job_leave_every_node_its_share(sim):
    rows = random.Random(1).choices([BAD, {"seconds": 1}], k=120)
    tasks = [sim.submit(**row) for row in rows]
    began = sim.network.now
    assert failures(sim, tasks).total() == rows.count(BAD)
    assert sim.network.now - began < 1.3 * (len(rows) - rows.count(BAD)) / 3

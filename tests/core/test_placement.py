"""Which task runs next and where, and what `why` says of those that wait."""

import pytest

from clusterctl.base.limits import GIB, MIB
from tests.core.simulation import Simulation


def in_order_of_starting(sim, tasks):
    sim.settle()
    return sorted(tasks, key=lambda task: sim.starts(task)[0].at)


def most_at_once(sim, tasks, seconds):
    sim.settle()
    times = [sim.starts(task)[0].at for task in tasks]
    return max(sum(start <= time < start + seconds for start in times) for time in times)


def test_higher_priority_goes_first_and_equals_go_in_order():
    sim = Simulation(nodes=1, workers=1)
    low, first, high, second = (sim.submit(seconds=1, priority=priority) for priority in (-1, 0, 5, 0))
    assert in_order_of_starting(sim, [low, first, high, second]) == [high, first, second, low]


def test_tasks_spread_over_the_least_loaded_nodes():
    sim = Simulation(nodes=3, workers=4)
    assert sorted(map(sim.node_of, sim.client.map(6, seconds=1))) == ["n1", "n1", "n2", "n2", "n3", "n3"]


def test_a_task_runs_where_most_of_its_input_bytes_are(sim):
    small, large = sim.submit(size=MIB, on="n1"), sim.submit(size=9 * MIB, on="n2")
    sim.submit(seconds=9, on="n2")
    assert sim.node_of(sim.submit(small, large)) == "n2"


def test_on_outweighs_input_bytes(sim):
    assert sim.node_of(sim.submit(sim.submit(size=GIB, on="n2"), on="n1")) == "n1"


def test_small_values_do_not_decide_placement(sim):
    sim.submit(seconds=9, on="n2")
    assert sim.node_of(sim.submit(sim.submit(on="n2"))) == "n1"


def test_a_task_that_waits_for_one_node_does_not_hold_up_the_others(sim):
    pinned, free = sim.client.map(3, seconds=5, on="n1"), sim.submit()
    assert in_order_of_starting(sim, [pinned[2], free]) == [free, pinned[2]]


@pytest.mark.parametrize("wide", [{"cpus": 4}, {"memory": 8 * GIB}, {"gpus": 2}])
@pytest.mark.parametrize("seconds", [0.002, 0.3])
def test_a_wide_task_is_not_starved_by_narrow_ones(wide, seconds):
    sim = Simulation(nodes=1, workers=4, gpus=2, thorough=False)
    narrow = {name: amount // 2 for name, amount in wide.items() if name != "cpus"}
    sim.submit(seconds=0.17, **narrow)
    sim.client.map(30, seconds=seconds, **narrow)
    task = sim.submit(**wide)
    later = sim.client.map(500, seconds=seconds, **narrow)
    assert in_order_of_starting(sim, [*later, task])[0] == task


def test_a_wide_task_saves_up_only_one_node(sim):
    sim.client.map(2, seconds=5)
    wide, narrow = sim.submit(cpus=2), sim.submit()
    assert in_order_of_starting(sim, [wide, narrow]) == [narrow, wide]


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 8), ({"cpus": 3}, 2), ({"memory": 3 * GIB}, 4), ({"gpus": 1}, 2), ({"max_parallel": 3}, 3)],
)
def test_no_more_run_at_once_than_there_is_room_for(options, most):
    sim = Simulation(nodes=2, workers=4, gpus=1)
    assert most_at_once(sim, sim.client.map(20, seconds=1, **options), seconds=1) == most


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpus": 3}, "the task needs 3 CPUs, and n1 has 2; no node comes closer"),
        ({"memory": 9 * GIB, "on": "n2"}, "the task needs 9.0 GiB of memory, and n2 has 8.0 GiB"),
        ({"on": 4}, "there is no worker 4; the nodes are n1, n2"),
    ],
)
def test_what_no_node_can_meet_is_refused(sim, options, message):
    error = sim.outcome(sim.submit(**options)).error
    assert (error.kind, error.message) == ("invalid", message)


def test_a_task_does_not_wait_for_ever_for_a_dead_node(sim):
    sim.crash("n1")
    task = sim.submit(on="n1")
    assert sim.why(task) == "no node can take it now: n1 is dead (its process exited)"
    assert sim.outcome(task).error.kind == "unavailable"


def deepest_queue(sim, tasks):
    depths = []
    sim.until(lambda: depths.append(len(sim.state.workers[0].queue)) or tasks[-1] in sim.client.outcomes)
    return max(depths)


def test_short_tasks_are_sent_ahead(sim):
    assert deepest_queue(sim, sim.client.map(300, seconds=0.001)) > 10


@pytest.mark.parametrize("options", [{"seconds": 0.1}, {"at_most_once": True}, {"fresh": True}])
def test_long_or_delicate_tasks_are_not_sent_ahead(sim, options):
    assert deepest_queue(sim, sim.client.map(40, **options)) == 1


def test_short_tasks_never_wait_behind_a_slow_one_that_looked_like_them():
    sim = Simulation(nodes=1, workers=2)
    before, slow, after = sim.client.map(100), sim.submit(seconds=60), sim.client.map(100)
    assert sim.until(lambda: all(task in sim.client.outcomes for task in before + after)) < 1
    assert sim.outcome(slow).state == "done"
    assert all(sim.outcome(task).attempts == 1 for task in after)


def test_why_names_the_input(sim):
    assert sim.why(sim.submit(*sim.client.map(3, seconds=5))) == "it needs the value of 1.1:0 and 2 more"


@pytest.mark.parametrize(
    ("busy", "options", "reason"),
    [
        (4, {}, "all 4 workers that can run it are busy"),
        (4, {"on": 3}, "it must run on worker 3, which is busy"),
        (2, {"cpus": 2}, "it needs 2 free workers on one node"),
        (1, {"max_parallel": 1}, "its job already has --max-parallel 1 tasks running"),
    ],
)
def test_why_names_what_is_lacking(sim, busy, options, reason):
    sim.client.map(busy, seconds=5)
    assert sim.why(sim.submit(**options)) == reason


def test_why_names_reserved_memory(sim):
    assert sim.why(sim.client.map(3, seconds=5, memory=5 * GIB)[2]).startswith("the 5 GiB of memory that it needs")


def test_why_names_the_silent_node_that_a_task_is_on(sim):
    task = sim.submit(seconds=60, on="n1")
    sim.pause(sim.node_of(task), 5)
    sim.run(3)
    assert sim.why(task) == "its node n1 is suspect (unreachable: it has stopped answering)"

"""Limits that jobs share, labels, memory that grows, and delays between starts."""

import itertools

import pytest

from clusterctl.base.limits import GIB
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.stored import HEAD, Options, Share
from tests.core.simulation import Simulation


def db(amount=1):
    return (Share("db", amount),)


@pytest.fixture
def sim():
    return Simulation(nodes=3, workers=2, limits=db(2))


def started(sim, tasks):
    sim.run(0.5)
    return [bool(sim.starts(task)) for task in tasks]


def test_a_limit_holds_across_jobs_and_heads_and_holds_up_nothing_else(sim):
    first, other = sim.submit(uses=db(), seconds=30), sim.connect()
    second, third = other.map(2, uses=db(), seconds=30)
    assert started(sim, [first, second, third, sim.submit()]) == [True, True, False, True]
    sim.restart(HEAD)
    sim.run(5)
    assert sim.why(third).startswith("it needs 1 of the limit db, which has 2 of 2 in use, by ")
    sim.node_of(third)
    assert sim.starts(third)[0].at >= sim.starts(first)[0].at + 30


def test_a_changed_limit_applies_to_the_tasks_that_wait(sim):
    tasks = sim.client.map(4, uses=db(), seconds=30, on="n1") + sim.client.map(2, uses=db(), seconds=30, on="n2")
    assert sum(started(sim, tasks)) == 2
    sim.set_limits(db=3)
    assert sum(started(sim, tasks)) == 3
    sim.set_limits()
    assert sim.outcome(tasks[-1]).error.message.startswith("there is no limit named db")
    assert sim.outcome(tasks[0]).state == "done"


def test_small_shares_do_not_starve_a_large_one(sim):
    sim.submit(uses=db(), seconds=5)
    large, later = sim.submit(uses=db(2)), sim.submit(uses=db())
    assert sim.why(later) == "the limit db is being saved up for task 1.2, which needs 2"
    assert sim.outcome(large).at < sim.outcome(later).at


def test_each_rank_of_a_gang_takes_a_share(sim):
    sim.client.gang(["n1", "n2"], uses=db(), seconds=5)
    assert started(sim, [sim.submit(uses=db())]) == [False]
    error = sim.outcome(sim.client.gang(["n1", "n2", "n3"], uses=db())[0]).error
    assert error.message.startswith("the gang uses 3 of db, whose limit is 2")


def test_parents_that_have_the_whole_limit_lend_it_to_their_children_and_to_nobody_else(sim):
    parents = sim.client.map(2, uses=db(), depth=2, child_options=Options(uses=db()), child_seconds=1)
    sim.until(lambda: all(map(sim.children, parents)))
    stranger = sim.submit(uses=db(), priority=5)
    sim.run(0.5)
    assert [sum(started(sim, sim.children(parent))) for parent in parents] == [1, 1]
    assert [sim.outcome(parent).state for parent in parents] == ["done", "done"]
    assert sim.outcome(stranger).at > min(sim.outcome(parent).at for parent in parents)


def test_children_that_need_each_others_parents_shares_do_not_wait_for_ever(sim):
    parents = sim.client.map(2, seconds=1, uses=db(), depth=1, children=1, child_options=Options(uses=db(2)))
    [error] = filter(None, (sim.outcome(parent).error for parent in parents))
    assert "deadlock" in error.message


@pytest.mark.parametrize(("on", "nodes"), [("odd", {"n1", "n3"}), ("n1,n2", {"n1", "n2"}), ("even,n3", {"n2", "n3"})])
def test_tasks_go_to_all_the_nodes_that_are_named_and_to_no_other(sim, on, nodes):
    tasks = sim.client.map(5, on=on, seconds=5)
    assert sim.why(tasks[4]) == f"all 4 workers that can run it, on {on.replace(',', ' or ')}, are busy"
    assert {sim.node_of(task) for task in tasks} == nodes


def test_a_job_goes_on_for_as_long_as_any_of_its_places_is_left(sim):
    tasks = sim.client.map(10, on="n2,n3", seconds=10)
    sim.node_of(tasks[0])
    sim.remove_node("n2", force=True)
    sim.until(lambda: "n2" not in sim.state.nodes)
    sim.restart(HEAD)
    assert sim.node_of(tasks[5]) == "n3"
    sim.remove_node("n3", force=True)
    assert sim.outcome(tasks[-1]).error.message.startswith("there is no node or label named n2")


def test_a_stream_leaves_its_worker_for_a_task_that_must_run_elsewhere(sim):
    tasks = [sim.submit(stream="s", on=label) for label in ("odd", "even")]
    assert sim.node_of(tasks[1]) == "n2"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"uses": (Share("dbs", 1),)}, "there is no limit named dbs; the limits are db\nDid you mean db?"),
        ({"uses": db(3)}, "the task uses 3 of db, whose limit is 2\n"),
        ({"on": "n1,Od"}, "named Od; the nodes are n1, n2, n3; the labels are even, odd\nDid you mean odd?"),
        ({"on": "even", "cpus": 3}, "the task needs 3 CPUs, and n2 has 2"),
        ({"memory": GIB, "most_memory": 9 * GIB}, "the task needs 9.0 GiB of memory, and n1 has 8.0 GiB"),
    ],
)
def test_what_the_cluster_lacks_is_refused_before_anything_runs(sim, options, message):
    task = sim.submit(**options)
    assert message in sim.outcome(task).error.message and not sim.starts(task)


@pytest.mark.parametrize(
    ("story", "sizes", "state"),
    [
        ({"takes": 3 * GIB}, [1, 2, 4], "done"),
        ({"takes": 7 * GIB}, [1, 2, 4, 6], "failed"),
        ({"takes": 7 * GIB, "retries": 1}, [1, 2, 4, 6, 6], "failed"),
        ({"takes": 2 * GIB, "raises": 2, "retries": 1}, [1, 2, 2], "done"),
        ({"raises": 1, "retries": 1}, [1, 1], "done"),
    ],
)
def test_memory_doubles_after_each_kill_and_uses_no_retry(sim, story, sizes, state):
    task = sim.submit(memory=GIB, most_memory=6 * GIB, **story)
    assert sim.outcome(task).state == state
    assert [start.memory // GIB for start in sim.starts(task)] == sizes


def test_grown_memory_is_reserved_and_outlasts_the_head():
    sim = Simulation(nodes=1, workers=2)
    task = sim.submit(memory=3 * GIB, most_memory=8 * GIB, takes=4 * GIB, seconds=20)
    sim.until(lambda: len(sim.starts(task)) == 2)
    sim.restart(HEAD)
    other = sim.submit(memory=3 * GIB)
    sim.run(5)
    assert sim.why(other).startswith("the 3 GiB of memory that it needs is reserved")


def test_a_node_is_not_blamed_for_tasks_that_outgrow_their_memory(sim):
    for task in sim.client.map(30, memory=GIB // 4, most_memory=4 * GIB, takes=4 * GIB, seconds=0.2):
        assert sim.outcome(task).state == "done"
    assert {text for node in sim.machines for text in sim.notices(node)} == {"joined"}


def test_a_delay_spaces_a_jobs_starts_across_heads_and_holds_up_no_other_job(sim):
    job = sim.submit_job(4, delay=10.0)
    tasks = [task_id(job, number) for number in range(1, 5)]
    assert started(sim, [*tasks, sim.submit()]) == [True, False, False, False, True]
    assert sim.why(tasks[1]) == "its job starts one task every 10s, because of --delay"
    sim.restart(HEAD)
    sim.outcome(tasks[-1])
    gaps = [later - earlier for earlier, later in itertools.pairwise(sim.starts(task)[0].at for task in tasks)]
    assert gaps == pytest.approx([10, 10, 10], abs=0.3)

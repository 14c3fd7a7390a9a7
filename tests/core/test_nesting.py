"""A task that waits for its children frees its worker, and its children end with its attempt."""

import pytest

from clusterctl.base.limits import GIB, NESTING_DEPTH, PARENTS_PER_WORKER
from clusterctl.protocol.client import Cancel, PauseNode
from clusterctl.protocol.stored import HEAD, Options
from tests.core.simulation import Simulation
from tests.core.simulation.scripts import Script


def first_child(sim, parent):
    sim.until(lambda: sim.children(parent))
    return sim.children(parent)[0]


@pytest.mark.parametrize("size", [{}, {"cpus": 2}, {"gpus": 1}, {"memory": 8 * GIB}])
def test_recursion_ends_though_each_task_needs_all_that_there_is(size):
    sim = Simulation(nodes=1, workers=size.get("cpus", 1), gpus=1)
    task = sim.submit(depth=4, child_options=Options(**size), **size)
    assert sim.outcome(task).state == "done"
    assert len(sim.witness.outcomes) == 31


def test_another_job_uses_the_worker_only_while_the_parent_waits():
    sim = Simulation(nodes=2, workers=1)
    parent = sim.submit(on="n1", depth=1, children=1, child_options=Options(on="n2"), child_seconds=5, resumes=5)
    child = first_child(sim, parent)
    assert sim.why(parent) == "it has freed its worker until its children end: 1 in job 2"
    meanwhile = sim.submit(on="n1")
    assert sim.outcome(meanwhile).at < sim.outcome(child).at
    afterwards = sim.submit(on="n1")
    assert sim.outcome(afterwards).at > sim.outcome(parent).at


def test_a_parent_keeps_its_gpu_from_all_but_its_descendants():
    sim = Simulation(nodes=1, workers=2, gpus=1)
    parent = sim.submit(gpus=1, depth=1, child_seconds=2)
    first_child(sim, parent)
    other = sim.submit(gpus=1, priority=5)
    assert sim.outcome(other).at > sim.outcome(parent).at


def test_an_urgent_task_that_waits_for_a_parents_memory_does_not_hold_up_its_children():
    sim = Simulation(nodes=1, workers=1)
    parent = sim.submit(seconds=1, memory=5 * GIB, depth=1, child_options=Options(memory=GIB))
    sim.node_of(parent)
    urgent = sim.submit(memory=5 * GIB, priority=5)
    assert (sim.outcome(parent).state, sim.outcome(urgent).state) == ("done", "done")


@pytest.mark.parametrize("beside", ["nothing", "a long task", "a drain", "a bystander"])
def test_one_child_fails_when_parents_wait_for_each_others_gpus(beside):
    sim = Simulation(nodes=2, workers=3, gpus=2)
    nesting = {"on": "n1", "depth": 1, "children": 1}
    parents = sim.client.map(2, gpus=1, seconds=1, child_options=Options(gpus=2, on="n1"), **nesting)
    sim.node_of(parents[1])
    if beside == "a long task":
        sim.submit(on="n2", seconds=400)
    elif beside == "a drain":
        sim.remove_node("n1")
    elif beside == "a bystander":
        parents.append(sim.submit(child_options=Options(gpus=1, on="n1"), **nesting))
    began = sim.now
    [failed] = [outcome for outcome in map(sim.outcome, parents) if outcome.state != "done"]
    assert "it is in a deadlock" in failed.error.message
    assert failed.at in [sim.outcome(parent).at for parent in parents[:2]] and sim.now - began < 5


def test_children_that_wait_for_their_node_to_return_are_in_no_deadlock():
    sim = Simulation(nodes=2, workers=2, dead_after=3.0)
    parents = sim.client.map(2, on="n1", memory=GIB, seconds=3, depth=1, child_options=Options(on="n2", memory=GIB))
    sim.crash("n2")
    sim.run(8)
    sim.heal()
    assert [sim.outcome(parent).state for parent in parents] == ["done", "done"]


@pytest.mark.parametrize("needs", ["the whole node", "a resident value"])
def test_an_urgent_task_does_not_wait_for_a_whole_sweep_of_parents(needs):
    sim = Simulation(nodes=2, workers=2, thorough=False)
    actor = sim.submit(resident=True, on="n1")
    options = Options(on="n2" if needs == "a resident value" else "n1")
    parents = sim.client.map(40, on="n1", memory=GIB // 8, depth=1, child_options=options, child_seconds=0.5)
    sim.run(2)
    given = ((actor,), {}) if needs == "a resident value" else ((), {"cpus": 2, "memory": GIB // 8, "on": "n1"})
    sim.outcome(sim.submit(*given[0], priority=9, **given[1]))
    assert not sim.starts(parents[25])


def test_only_a_few_parents_wait_on_a_worker_however_many_are_queued():
    sim, most = Simulation(nodes=2, workers=1), 0
    parents = sim.client.map(20, on="n1", depth=1, children=1, child_options=Options(on="n2"), child_seconds=1)
    sim.run(0.9)
    assert "kept for the children" in sim.why(parents[-1])
    while sim.client.awaited:
        sim.run(0.25)
        most = max(most, len(sim.state.workers[0].parents))
    assert most == PARENTS_PER_WORKER


def test_children_go_before_queued_tasks_of_their_parents_priority_but_after_more_urgent_ones():
    sim = Simulation(nodes=1, workers=1)
    parent = sim.submit(priority=3, depth=1, child_seconds=1)
    queued = sim.submit(priority=3)
    sim.node_of(first_child(sim, parent))
    urgent = sim.submit(priority=4)
    sim.settle()
    expected = [sim.children(parent)[0], urgent, sim.children(parent)[1], queued]
    assert sorted(expected, key=lambda task: sim.starts(task)[0].at) == expected


def test_a_call_on_a_resident_value_waits_for_the_parent_that_is_in_its_runner():
    sim = Simulation(nodes=1, workers=1)
    actor = sim.submit(resident=True)
    first, second = sim.submit(actor, depth=1, child_seconds=1), sim.submit(actor)
    assert sim.outcome(first).state == sim.outcome(second).state == "done"
    assert sim.starts(second)[0].at > sim.outcome(first).at


def test_children_end_with_an_attempt_that_does_not_wait_for_them(sim):
    parent = sim.submit(depth=1, children=1, child_seconds=600, forsakes=True)
    error = sim.outcome(first_child(sim, parent)).error
    assert (error.message, error.derived) == ("the attempt at task 1.1 that submitted it has ended", True)
    assert sim.outcome(parent).state == "done"


def test_cancel_answers_once_every_descendant_has_stopped(sim):
    parent = sim.submit(depth=2, children=1, child_seconds=1)
    grandchild = first_child(sim, first_child(sim, parent))
    sim.node_of(grandchild)
    sim.ask(Cancel(sim.client.job, [parent], running=True))
    assert sim.witness.outcomes[grandchild].state == "cancelled"


def test_an_attempt_whose_children_were_cancelled_is_not_adopted_when_its_node_returns():
    sim = Simulation(nodes=2, workers=1, dead_after=3.0)
    parent = sim.submit(on="n1", depth=1, children=1, child_options=Options(on="n2"), child_seconds=20)
    child = first_child(sim, parent)
    sim.node_of(child)
    sim.isolate("n1")
    assert sim.outcome(child).state == "cancelled"
    sim.heal()
    assert (sim.outcome(parent).state, len(sim.starts(parent))) == ("done", 2)


@pytest.mark.parametrize("once", [False, True])
def test_a_new_head_finds_parents_waiting_and_runs_nothing_twice(once):
    sim = Simulation(nodes=1, workers=1)
    parent = sim.submit(depth=2, child_seconds=1, at_most_once=once, child_options=Options(at_most_once=once))
    sim.node_of(first_child(sim, first_child(sim, parent)))
    sim.restart(HEAD)
    assert sim.outcome(parent).state == "done"
    assert [len(starts) for starts in sim.witness.starts.values()] == [1] * 7


def test_a_draining_node_runs_the_children_that_keep_it_from_leaving():
    sim = Simulation(nodes=1, workers=1)
    parent = sim.submit(seconds=1, depth=2)
    sim.node_of(parent)
    sim.remove_node("n1")
    assert sim.outcome(parent).state == "done"


def test_a_paused_node_runs_the_children_of_the_tasks_that_it_has():
    sim = Simulation(nodes=1, workers=1)
    parent = sim.submit(seconds=1, depth=2)
    sim.node_of(parent)
    sim.ask(PauseNode("n1", True))
    assert sim.outcome(parent).state == "done"


def test_a_node_whose_allocation_is_ending_runs_the_children_that_are_pinned_to_it():
    sim = Simulation(nodes=2, workers=2)
    parent = sim.submit(on="n1", depth=1, children=6, child_seconds=2, child_options=Options(on="n1"))
    sim.run(1)
    sim.process("n1").controller.retire("its allocation is about to end")
    assert sim.outcome(parent).state == "done" and len(sim.starts(parent)) == 1


def test_recursion_with_no_end_fails():
    sim = Simulation(nodes=1, workers=1, thorough=False)
    task = sim.submit(depth=NESTING_DEPTH + 1, children=1)
    assert f"nested more than {NESTING_DEPTH} deep" in sim.outcome(task).error.message


def test_the_children_of_one_rank_can_use_the_workers_of_the_ranks_that_wait_for_it():
    sim = Simulation(nodes=1, workers=2)
    scripts = [Script(depth=1, child_options=Options(cpus=2), child_seconds=1), Script()]
    ranks = sim.client.gang([0, 1], scripts=scripts)
    other = sim.submit()
    assert [sim.outcome(rank).state for rank in ranks] == ["done", "done"]
    assert sim.outcome(other).at > sim.outcome(sim.children(ranks[0])[-1]).at


def test_a_retiring_node_takes_the_pinned_children_of_any_rank_of_a_gang_that_it_waits_for():
    sim = Simulation(nodes=2, workers=1)
    scripts = [Script(seconds=2, depth=1, child_options=Options(on="n2")), Script(seconds=2)]
    ranks = sim.client.gang([0, 1], scripts=scripts)
    sim.process(sim.node_of(ranks[1])).controller.retire("its allocation is about to end")
    assert [sim.outcome(rank).state for rank in ranks] == ["done", "done"]

"""Pausing jobs and nodes, changing a running job, and sharing the workers fairly."""

import pytest

from clusterctl.protocol.client import PauseNode, Steer
from clusterctl.protocol.ids import job_of, task_id
from clusterctl.protocol.stored import HEAD, Error
from tests.core.simulation import Simulation
from tests.core.test_placement import in_order_of_starting, most_at_once


def submit_job(sim, count, **settings):
    job = sim.submit_job(count, **settings)
    return [task_id(job, number + 1) for number in range(count)]


def started(sim, tasks):
    return sum(bool(sim.starts(task)) for task in tasks)


def test_a_paused_job_lets_later_ones_pass_and_stays_paused_under_a_new_head(sim):
    tasks = submit_job(sim, 10, seconds=1)
    sim.until(lambda: started(sim, tasks) == 4)
    sim.ask(Steer(job := job_of(tasks[0]), paused=True))
    assert sim.outcome(sim.submit()).state == "done"
    sim.restart(HEAD)
    sim.run(10)
    assert [sim.outcome(task).state for task in tasks[:4]] == ["done"] * 4
    assert (started(sim, tasks), sim.why(tasks[4])) == (
        4,
        f"its job is paused; `clusterctl resume {job}` lets it go on",
    )
    sim.ask(Steer(job, paused=False))
    assert [sim.outcome(task).state for task in tasks[4:]] == ["done"] * 6


def test_a_pause_stops_a_chain_of_short_calls(sim):
    chain = [sim.submit(seconds=0.002)]
    for _ in range(300):
        chain.append(sim.submit(chain[-1], seconds=0.002))
    sim.until(lambda: started(sim, chain) > 20)
    sim.ask(Steer(sim.client.job, paused=True))
    sim.run(5)
    assert started(sim, chain) < 100


def test_a_paused_node_finishes_what_it_has_and_takes_nothing_new(sim):
    running = sim.submit(seconds=2, on="n1")
    sim.node_of(running)
    sim.ask(PauseNode("n1", True))
    sim.restart(HEAD)
    pinned, free = sim.submit(on="n1"), sim.client.map(6, seconds=1)
    assert {sim.node_of(task) for task in free} == {"n2"}
    assert (sim.outcome(running).attempts, sim.state_of("n1")) == (1, "paused")
    assert "n1 is paused until `clusterctl resume n1`" in sim.why(pinned)
    sim.ask(PauseNode("n1", False))
    assert sim.node_of(pinned) == "n1"


def test_why_names_the_job_in_front_and_the_priority_that_passes_it():
    sim = Simulation(nodes=1, workers=1)
    large, [echo] = submit_job(sim, 50, seconds=1, priority=3), submit_job(sim, 1)
    reason = sim.why(echo)
    assert f"job {job_of(large[0])} (" in reason and "is in front with 49 waiting" in reason
    assert f"`clusterctl set {job_of(echo)} --priority 4` passes it" in reason
    sim.ask(Steer(job_of(echo), priority=4))
    assert f"job {job_of(large[0])} (" in sim.why(echo) and "has 1 running" in sim.why(echo)
    assert in_order_of_starting(sim, [*large, echo]) == [large[0], echo, *large[1:]]


def test_a_lower_priority_also_holds_for_the_tasks_that_are_not_loaded_yet(monkeypatch):
    monkeypatch.setattr("clusterctl.core.paging.FED_AHEAD", -1)
    sim = Simulation(nodes=1, workers=1, thorough=False)
    large, later = submit_job(sim, 1100, seconds=0.1), submit_job(sim, 3, seconds=1)
    sim.ask(Steer(job_of(large[0]), priority=-1))
    order = in_order_of_starting(sim, [*large, *later])
    assert order.index(later[-1]) < 10 and order[-1] == large[-1]


def test_a_limit_can_be_lowered_and_raised_while_the_job_runs(sim):
    tasks = submit_job(sim, 20, seconds=1)
    sim.until(lambda: started(sim, tasks) == 4)
    sim.ask(Steer(job_of(tasks[0]), max_parallel=1))
    sim.until(lambda: started(sim, tasks) == 8)
    sim.ask(Steer(job_of(tasks[0]), max_parallel=3))
    assert (most_at_once(sim, tasks[4:8], 1), most_at_once(sim, tasks[7:], 1)) == (1, 3)


def test_a_finished_job_cannot_be_steered(sim):
    [task] = submit_job(sim, 1)
    sim.settle()
    assert sim.ask(Steer(job_of(task), paused=True))[:3] == Error("invalid", "InvalidRequest", "job 2 has finished")[:3]


@pytest.mark.parametrize("seconds", [1, 0.002])
def test_fair_gives_a_later_job_its_share_whether_the_first_has_long_tasks_or_short(seconds):
    sim = Simulation(nodes=2, workers=2, fair=True, thorough=False)
    first = submit_job(sim, round(16 / seconds), seconds=seconds)
    sim.run(0.5)
    later = submit_job(sim, 4, seconds=1)
    assert in_order_of_starting(sim, [first[-1], *later])[-1] == first[-1]
    assert most_at_once(sim, later, 1) == 2


def test_fair_takes_turns_among_more_jobs_than_workers_and_respects_priority():
    sim = Simulation(nodes=1, workers=1, fair=True)
    a, b, c = (submit_job(sim, 3, seconds=1, priority=priority) for priority in (0, 0, -1))
    assert in_order_of_starting(sim, [*a, *b, *c]) == [a[0], b[0], a[1], b[1], a[2], b[2], *c]

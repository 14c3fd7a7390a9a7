"""Who is charged for a failure, and how often a task is tried."""

import pytest

from clusterctl.protocol.client import Cancel
from clusterctl.protocol.ids import task_id
from tests.core.simulation import Simulation


def crash_under(sim, task, attempt):
    sim.until(lambda: len(sim.starts(task)) == attempt)
    node = sim.node_of(task)
    sim.crash(node)
    sim.run(0.5)
    sim.restart(node)


def test_a_task_that_raises_is_not_tried_again_unless_it_asks(sim):
    plain, persistent, hopeless = sim.submit(raises=1), sim.submit(raises=2, retries=2), sim.submit(raises=3, retries=2)
    assert (sim.outcome(plain).state, sim.outcome(plain).attempts) == ("failed", 1)
    assert (sim.outcome(persistent).state, sim.outcome(persistent).history) == ("done", ["erred", "erred"])
    assert (sim.outcome(hopeless).state, sim.outcome(hopeless).attempts) == ("failed", 3)


def test_a_task_that_always_kills_its_runner_fails_alone_after_three_attempts(sim):
    before, culprit, after = sim.client.map(200), sim.submit(crashes=99), sim.client.map(200)
    sim.settle()
    outcome = sim.outcome(culprit)
    assert (outcome.attempts, outcome.error.kind, outcome.error.node) == (3, "crashed", sim.node_of(culprit))
    assert {(sim.outcome(task).state, sim.outcome(task).attempts) for task in before + after} == {("done", 1)}


def test_a_task_outlives_its_node(sim):
    task = sim.submit(seconds=5)
    sim.crash(sim.node_of(task))
    assert (sim.outcome(task).state, sim.outcome(task).history) == ("done", ["stranded"])
    assert sorted(sim.ran_on(task)) == ["n1", "n2"]


def test_a_task_whose_node_dies_under_it_three_times_is_lost(sim):
    task = sim.submit(seconds=5)
    for attempt in 1, 2, 3:
        crash_under(sim, task, attempt)
    error = sim.outcome(task).error
    assert (error.kind, error.type, error.derived) == ("lost", "WorkerLost", False)


def test_the_budgets_are_separate(sim):
    task = sim.submit(seconds=5, crashes=4, raises=5, retries=1)
    for attempt in 1, 2:
        crash_under(sim, task, attempt)
    assert sim.outcome(task).history == ["stranded", "stranded", "crashed", "crashed", "erred"]
    assert sim.outcome(task).state == "done"


def test_tasks_that_were_merely_queued_on_a_dead_node_are_not_charged():
    sim = Simulation(nodes=2, workers=1)
    tasks = sim.client.map(400)
    sim.until(lambda: len(sim.state.workers[0].queue) > 10)
    sim.crash("n1")
    sim.settle()
    assert [sim.outcome(task).history for task in tasks if sim.outcome(task).history] == [["stranded"]]


def test_a_dead_nodes_task_goes_to_the_front_of_the_queue():
    sim = Simulation(nodes=2, workers=1)
    first, _, third = sim.client.map(3, seconds=1)
    sim.crash(sim.node_of(first))
    sim.settle()
    assert sim.starts(first)[1].at < sim.starts(third)[0].at


def test_a_retry_waits_for_another_node():
    sim = Simulation(nodes=2, workers=1)
    sim.submit(seconds=3, on="n2")
    task = sim.submit(raises=1, retries=1)
    assert sim.why(task) == "its retry is waiting for a node other than n1"
    assert sim.outcome(task).state == "done"
    assert sim.ran_on(task) == ["n1", "n2"]


def test_a_retry_does_not_wait_for_another_node_for_ever():
    sim = Simulation(nodes=2, workers=1)
    sim.submit(seconds=100, on="n2")
    task = sim.submit(raises=1, retries=1)
    assert sim.outcome(task).state == "done"
    assert sim.ran_on(task) == ["n1", "n1"]


def test_an_at_most_once_task_is_lost_when_in_doubt(sim):
    task = sim.submit(seconds=5, at_most_once=True)
    sim.crash(sim.node_of(task))
    assert "may have run" in sim.outcome(task).error.message
    assert len(sim.starts(task)) == 1


def test_an_at_most_once_task_whose_order_never_left_the_head_still_runs(sim):
    sim.head.dies_before = "flush"
    task = sim.submit(at_most_once=True)
    sim.until(lambda: not sim.head.alive)
    sim.restart("head")
    assert (sim.outcome(task).state, len(sim.starts(task))) == ("done", 1)


def test_a_node_that_fails_what_others_can_run_is_quarantined(sim):
    tasks = sim.client.map(40, seconds=0.2, fails_on=["n1"], retries=1)
    assert {sim.outcome(task).state for task in tasks} == {"done"}
    assert sim.state_of("n1") == "quarantined"
    assert {sim.node_of(task) for task in sim.client.map(6, seconds=1)} == {"n2"}


def test_tasks_that_fail_everywhere_quarantine_no_one(sim):
    sim.client.map(40, raises=9, retries=1)
    sim.settle()
    assert sim.state_of("n1") == sim.state_of("n2") == "healthy"


def test_the_last_node_comes_out_of_quarantine(sim):
    sim.quarantine("n1")
    sim.crash("n2")
    assert sim.node_of(sim.submit()) == "n1"


def test_so_does_the_last_node_that_can_run_a_task(sim):
    parts = sim.client.per_worker([worker.index for worker in sim.state.nodes["n1"].workers])
    sim.quarantine("n1")
    assert sim.node_of(sim.submit(parts)) == "n1"


def test_the_first_error_of_a_round_cancels_only_that_round(sim):
    running, failing = sim.submit(seconds=60, round=1), sim.submit(seconds=0.1, raises=1, round=1)
    unscheduled, others = sim.submit(seconds=1), sim.connect().submit(seconds=1, round=1)
    queued = sim.submit(seconds=60, round=1)
    for task in running, queued:
        error = sim.outcome(task).error
        assert (error.kind, error.derived, error.task) == ("cancelled", True, failing)
    assert {sim.outcome(task).state for task in (unscheduled, others, sim.submit(round=2))} == {"done"}


def test_a_call_that_was_on_its_way_when_its_round_failed_does_not_run(sim):
    sim.outcome(sim.submit(raises=1, round=1))
    late = sim.submit(round=1)
    assert (sim.outcome(late).state, sim.starts(late)) == ("cancelled", [])


def test_a_job_that_fails_fast_cancels_even_what_was_never_loaded():
    sim = Simulation(thorough=False)
    job = sim.submit_job(20_000, seconds=0.1, raises=1, round=1)
    sim.settle()
    record = sim.journal
    waiting, running, done, failed, cancelled = record.job(job).counts
    assert (waiting, running, done, failed + cancelled) == (0, 0, 0, 20_000)
    assert failed <= 4
    assert record.task(task_id(job, 20_000)).progress.detail.error.derived


@pytest.mark.parametrize(("running", "answer", "state"), [(True, True, "cancelled"), (False, False, "done")])
def test_a_running_task_is_stopped_only_by_a_cancel_that_says_so(sim, running, answer, state):
    task = sim.submit(seconds=5)
    sim.node_of(task)
    assert bool(sim.ask(Cancel(sim.client.job, [task], running)).tasks) is answer
    assert sim.outcome(task).state == state


def test_a_task_that_may_be_running_on_a_lost_host_is_not_said_to_be_unstarted():
    sim = Simulation(nodes=1, workers=1)
    task = sim.submit(seconds=60)
    sim.isolate(sim.node_of(task))
    sim.until(lambda: sim.state_of("n1") == "dead")
    assert bool(sim.ask(Cancel(sim.client.job, [task], running=False)).tasks) is False

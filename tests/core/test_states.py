"""A task has states of the core's own, which everyone else sees as one of the five public ones."""

from clusterctl.core.task_states import MOVES, PUBLIC
from clusterctl.protocol.client import Cancel
from clusterctl.protocol.stored import STATES
from tests.core.simulation import Script, Simulation


def states_of(sim, task):
    """Run until a task settles, and list the states that it is seen in, each with what users are shown."""
    seen = []

    def look():
        state = sim.state.tasks[task].state, sim.core.view.live(task).state
        if state not in seen[-1:]:
            seen.append(state)
        return task in sim.client.outcomes

    sim.until(lambda: task in sim.state.tasks)
    sim.until(look)
    return seen


def behind_a_slow_task(sim):
    """Give a task that has been sent ahead behind one that only looked short."""
    sim.outcome(sim.client.map(5)[-1])
    sim.submit(seconds=0.08)
    task = sim.submit()
    sim.until(lambda: task in sim.state.tasks and sim.state.tasks[task].worker)
    return task


def test_every_state_is_shown_as_a_public_one():
    assert (set(PUBLIC), set(PUBLIC.values())) == (set(MOVES), set(STATES))


def test_a_task_that_was_sent_ahead_still_counts_as_waiting():
    sim = Simulation(nodes=1, workers=1)
    task = behind_a_slow_task(sim)
    assert states_of(sim, task) == [("sent ahead", "waiting"), ("running", "running"), ("done", "done")]


def test_a_task_that_is_cancelled_after_it_was_sent_ahead_is_retracted_and_never_starts():
    sim = Simulation(nodes=1, workers=1)
    task = behind_a_slow_task(sim)
    sim.client.link.ask(Cancel(sim.client.job, [task], running=True))
    assert states_of(sim, task) == [("sent ahead", "waiting"), ("retracting", "waiting"), ("cancelled", "cancelled")]
    assert sim.starts(task) == []


def test_a_task_that_is_being_stopped_counts_as_running_until_it_has(sim):
    task = sim.submit(seconds=60)
    sim.node_of(task)
    sim.client.link.ask(Cancel(sim.client.job, [task], running=True))
    assert states_of(sim, task) == [("running", "running"), ("stopping", "running"), ("cancelled", "cancelled")]


def test_a_rank_that_ends_early_is_parked_until_its_gang_ends(sim):
    early, _ = sim.client.gang([0, 2], scripts=[Script(), Script(seconds=1)])
    assert states_of(sim, early)[-2:] == [("parked", "running"), ("done", "done")]

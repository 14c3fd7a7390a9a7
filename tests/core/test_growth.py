"""Large shapes of work need no recursion, and cost in proportion to their size.

Cost is counted in lines of the product's code executed, which a busy machine does not change.
"""

import sys
from pathlib import Path

import pytest

import clusterctl
from clusterctl.base.limits import MIB
from tests.core.simulation import Simulation

PRODUCT = str(Path(clusterctl.__file__).parent)


def lines_executed(story, size):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace if event != "call" or frame.f_code.co_filename.startswith(PRODUCT) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        story(size)
    finally:
        sys.settrace(before)
    return count


def chain(sim, length, first, **settings):
    """Gives its last link, which is the only one that is still held."""
    link = first
    for _ in range(length - 1):
        link, previous = sim.submit(link, seconds=0, **settings), link
        sim.client.release(previous)
    return link


def ends_as(sim, task, state):
    assert sim.outcome(task).state == state
    sim.client.close()
    sim.settle()
    assert not sim.state.tasks


def a_chain(size):
    sim = Simulation(thorough=False)
    ends_as(sim, chain(sim, size, sim.submit()), "done")


def a_chain_whose_first_link_fails(size):
    sim = Simulation(thorough=False)
    ends_as(sim, chain(sim, size, sim.submit(raises=1)), "failed")


def a_chain_that_is_abandoned(size):
    sim = Simulation(thorough=False)
    last = chain(sim, size, sim.submit(seconds=60))
    sim.client.close()
    assert sim.outcome(last).state == "cancelled"


def a_pure_chain_that_is_lost(size):
    sim = Simulation(nodes=1, thorough=False)
    last = chain(sim, size, sim.submit(), size=MIB, pure=True)
    sim.settle()
    sim.restart("n1")
    ends_as(sim, sim.submit(last), "done")


def a_fan_in(size):
    sim = Simulation(thorough=False)
    ends_as(sim, sim.submit(*sim.client.map(size, size=MIB)), "done")


def a_fan_in_whose_first_input_fails(size):
    sim = Simulation(thorough=False)
    ends_as(sim, sim.submit(sim.submit(raises=1), *sim.client.map(size - 1)), "failed")


def a_fan_in_that_waits_for_a_worker(size):
    sim = Simulation(thorough=False)
    inputs = sim.client.map(size, size=MIB)
    sim.settle()
    sim.client.map(size, seconds=0.05)
    ends_as(sim, sim.submit(*inputs, cpus=2), "done")


def a_fan_out_whose_input_is_lost(size):
    sim = Simulation(thorough=False)
    value = sim.submit(size=MIB, pure=True, on="n1")
    readers = sim.client.map(size, value, seconds=0.05, on="n1")
    sim.node_of(readers[9])
    sim.restart("n1")
    ends_as(sim, readers[-1], "done")


def a_stream(size):
    sim = Simulation(thorough=False)
    ends_as(sim, sim.client.map(size, stream="a")[-1], "done")


def a_stream_whose_first_task_fails(size):
    sim = Simulation(thorough=False)
    sim.submit(raises=1, stream="a")
    ends_as(sim, sim.client.map(size, stream="a")[-1], "cancelled")


def a_gang(size):
    sim = Simulation(nodes=size // 50, workers=50, thorough=False)
    ends_as(sim, sim.client.gang(range(size), sim.submit())[-1], "done")


def a_gang_whose_ranks_all_fail(size):
    sim = Simulation(nodes=size // 50, workers=50, thorough=False)
    ends_as(sim, sim.client.gang(range(size), raises=1)[-1], "failed")


@pytest.mark.parametrize("story", [story for name, story in list(globals().items()) if name.startswith("a_")])
def test_five_times_the_size_costs_five_times_as_much(story):
    assert lines_executed(story, 1500) < 6 * lines_executed(story, 300)


@pytest.mark.parametrize("story", [a_chain, a_chain_whose_first_link_fails, a_fan_in, a_fan_in_whose_first_input_fails])
def test_sizes_far_beyond_the_recursion_limit_work(story):
    story(5000)  # Each story checks its own ending.

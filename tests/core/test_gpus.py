"""How the scheduler shares out GPUs, on simulated nodes whose cards have 16 GiB."""

import pytest

from clusterctl.base.limits import GIB
from clusterctl.protocol.stored import HEAD
from tests.core.simulation import Simulation


def cards_of(sim, tasks):
    """Give the cards that each task has started on, or None if it has not started."""
    sim.run(0.2)
    return [tuple(starts[0].gpus) if (starts := sim.starts(task)) else None for task in tasks]


def filled(sim, card, size):
    """Let someone else hold that much of a card."""
    gpus = sim.state.nodes["n1"].gpus
    gpus.update([each._replace(used=size, others=size) if each.id == card else each for each in gpus.cards])


@pytest.mark.parametrize(
    ("options", "cards"),
    [
        ({"gpus": 1}, "01"),
        ({"gpus": 0.5}, "0011"),
        ({"gpus": 1 / 3}, "000111"),
        ({"gpus": 0.4}, "0011"),
        ({"gpu_memory": 5 * GIB}, "000111"),
        ({"gpu_memory": 9 * GIB}, "01"),
    ],
)
def test_a_card_is_filled_before_the_next_is_begun_and_never_overfilled(options, cards):
    sim = Simulation(nodes=1, workers=8, gpus=2)
    tasks = sim.client.map(len(cards) + 1, seconds=5, **options)
    assert cards_of(sim, tasks) == [*((card,) for card in cards), None]
    assert sim.outcome(tasks[-1]).error is None


def test_why_says_what_is_needed_and_what_is_free():
    sim = Simulation(nodes=1, workers=4, gpus=1)
    tasks = sim.client.map(2, seconds=5, gpu_memory=10 * GIB)
    assert sim.why(tasks[1]) == (
        "it needs 10 GiB on 1 GPU(s), and GPU 0 of n1 has 6 GiB free; tasks have reserved 10 GiB of it"
    )


def test_a_card_that_someone_else_has_filled_is_skipped():
    sim = Simulation(nodes=1, workers=4, gpus=3)
    filled(sim, "1", 14 * GIB)
    tasks = sim.client.map(3, seconds=1, gpus=1)
    assert sim.why(tasks[2]).endswith("someone else has filled 1 of the 3 GPU(s)")
    assert cards_of(sim, tasks) == [("0",), ("2",), None]


def test_what_someone_else_leaves_of_a_card_is_used():
    sim = Simulation(nodes=1, workers=4, gpus=1)
    filled(sim, "0", 9 * GIB)
    tasks = sim.client.map(3, seconds=1, gpu_memory=3 * GIB)
    assert "someone else holds 9 GiB of it" in sim.why(tasks[2])
    assert cards_of(sim, tasks) == [("0",), ("0",), None]


def test_more_than_any_card_has_is_refused():
    sim = Simulation(nodes=1, workers=2, gpus=2)
    error = sim.outcome(sim.submit(gpu_memory=17 * GIB)).error
    assert error.kind == "invalid" and "17 GiB" in error.message and "16 GiB" in error.message


def test_a_resident_value_keeps_its_share_and_lends_it_to_the_calls_that_take_it():
    sim = Simulation(nodes=1, workers=3, gpus=1)
    model = sim.submit(gpus=0.75, resident=True)
    assert sim.outcome(model).error is None
    rival = sim.submit(gpus=0.5, on="n1")
    assert "kept for what is resident there" in sim.why(rival)
    call = sim.submit(model, gpus=0.75)
    assert sim.outcome(call).error is None and cards_of(sim, [call, rival]) == [("0",), None]
    sim.run(1), sim.client.release(model, call)
    assert cards_of(sim, [rival]) == [("0",)]


def test_a_call_borrows_only_from_the_values_that_it_takes():
    sim = Simulation(nodes=1, workers=4, gpus=1)
    sim.outcome(sim.submit(gpus=1, resident=True))
    assert cards_of(sim, [sim.submit(sim.client.per_worker([0, 1, 2, 3]), gpus=1)]) == [None]


def test_a_call_that_asks_for_more_than_its_values_share_is_given_that():
    sim = Simulation(nodes=1, workers=4, gpus=1)
    sim.outcome(model := sim.submit(gpus=0.25, resident=True))
    assert cards_of(sim, [sim.submit(model, gpus=1, seconds=5)]) == [("0",)]
    assert cards_of(sim, [sim.submit(gpus=0.75)]) == [None]


def test_a_new_head_counts_a_value_and_its_running_call_once():
    sim = Simulation(nodes=1, workers=4, gpus=1)
    sim.outcome(model := sim.submit(gpus=0.5, resident=True))
    sim.node_of(sim.submit(model, gpus=0.5, seconds=30))
    sim.run(1), sim.restart(HEAD), sim.run(5)
    assert cards_of(sim, sim.client.map(2, gpus=0.5, seconds=5)) == [("0",), None]


def test_a_whole_card_is_saved_up_where_no_resident_value_is_in_the_way():
    sim = Simulation(nodes=2, workers=4, gpus=1)
    kept = sim.submit(gpus=0.5, seconds=3, resident=True, on="n1")
    sim.submit(gpus=0.5, seconds=4, on="n2"), sim.run(0.5)
    whole = sim.submit(gpus=1)
    for n in range(30):
        sim.submit(gpus=0.5, seconds=2 + 0.37 * (n % 5))
    assert sim.until(lambda: sim.starts(whole)) < 8 and sim.outcome(kept).error is None


def test_no_card_is_saved_up_for_a_task_that_waits_for_a_resident_value():
    sim = Simulation(nodes=1, workers=4, gpus=2)
    sim.outcome(model := sim.submit(gpus=1, resident=True))
    sim.node_of(sim.submit(model, gpus=1, seconds=100))
    assert cards_of(sim, [sim.submit(gpus=2), sim.submit(gpus=1)]) == [None, ("1",)]

"""The head takes no news from a node that it has given up, and promises nothing that it cannot be sure of."""

from clusterctl.protocol.client import Cancel, Cancelled, GetStatus, Held, Hold
from clusterctl.protocol.stored import KEPT
from tests.core.simulation import Simulation


def test_a_node_that_was_given_up_must_state_what_it_has_even_if_its_connection_lasted():
    sim = Simulation(nodes=1, workers=1, dead_after=3.0)
    task = sim.submit(seconds=2)
    sim.pause(sim.node_of(task), 4)
    sim.until(lambda: sim.state_of("n1") == "dead")
    assert (sim.outcome(task).state, len(sim.starts(task)), sim.notices("n1")[-1]) == ("done", 1, "is back")


def test_an_answer_that_promises_something_waits_for_the_record_and_others_do_not(sim):
    value, answers = sim.submit(), []
    sim.settle()
    sim.disk_full = True
    sim.client.link.ask(Hold(value, KEPT), answers.append)
    sim.run(5)
    assert (answers, sim.ask(GetStatus()).healthy) == ([], False)
    sim.heal()
    sim.settle()
    assert answers == [Held(before=False)]


def test_a_new_head_does_not_say_that_a_task_never_started_before_its_node_has_spoken(sim):
    task = sim.submit(seconds=30)
    sim.pause(sim.node_of(task), 3)
    sim.restart("head")
    assert sim.ask(Cancel(sim.client.job, [task], running=False)) == Cancelled(())
    assert sim.outcome(task).state == "done"

"""The head starts nodes again when they exit, hang or retire, and says why when it cannot."""

from unittest import mock

import pytest

from clusterctl.base.limits import MIB
from clusterctl.head.launching import Refused
from clusterctl.launch.launcher import Stage
from clusterctl.protocol.client import GetStatus
from clusterctl.protocol.node import Retiring
from tests.core.simulation import Simulation
from tests.core.simulation.head import Launcher


def status_of(sim, name):
    return next(node for node in sim.ask(GetStatus()).nodes if node.name == name)


def test_a_node_that_exits_is_started_again_at_once(sim):
    sim.crash("n1", stays_down=False)
    assert sim.until(lambda: "restarted" in sim.notices("n1")) < 0.5


def test_a_node_that_hangs_is_replaced(sim):
    hung = sim.process("n1")
    sim.pause("n1", 500)
    assert 10 < sim.until(lambda: "restarted" in sim.notices("n1")) < 15
    assert not hung.alive


def test_a_host_that_refuses_is_tried_less_and_less_often_and_its_own_words_are_the_cause(sim):
    sim.refusing.add("n3")
    sim.add_nodes(["n3"], 1)
    sim.run(60)
    node = status_of(sim, "n3")
    assert (node.state, node.reason, node.cause) == ("dead", "never joined: connection refused", "connection refused")
    assert 5 < node.failures < 12
    sim.heal()
    sim.until(lambda: sim.state_of("n3") == "healthy", within=16)
    assert status_of(sim, "n3").failures == 0


@pytest.mark.parametrize(("dropped", "state"), [(["n1"], "dead"), (["n1", "n2"], "suspect")])
def test_a_refused_login_is_tried_again_only_by_up(sim, dropped, state):
    refuse = mock.Mock(side_effect=lambda hung, report: report(Refused("Permission denied (password).")))
    with mock.patch.object(Launcher, "_attach", refuse):
        for name in dropped:
            sim.crash(name, noticed=False)
        task = sim.submit(on="n1")
        sim.run(60)
    assert (refuse.call_count, sim.state_of("n1")) == (len(dropped), state)
    advice = "Permission denied (password). Only `clusterctl up n1` tries again"
    assert advice in status_of(sim, "n1").reason and advice in sim.why(task)
    sim.down.clear()
    sim.add_nodes(dropped, 1)
    assert sim.outcome(task).state == "done"


def test_only_a_stage_that_is_marked_as_pending_stops_the_start_timeout():
    sim = Simulation(nodes=1, kind="slurm", start_timeout=5.0)
    for name, stage in ("queued", Stage("waiting for resources", True)), ("stuck", Stage("pending, it says", False)):
        with mock.patch.object(Launcher, "_attach", lambda _, hung, report, stage=stage: report(stage)):
            sim.add_nodes([name], 1)
            sim.run(1)
    sim.run(30)
    assert (sim.state_of("queued"), sim.state_of("stuck")) == ("starting", "dead")


def test_an_allocation_that_has_ended_is_asked_for_again_only_when_there_is_work():
    sim = Simulation(nodes=1, kind="slurm")
    sim.crash("n1", stays_down=False)
    sim.run(30)
    assert sim.state_of("n1") == "dead"
    assert sim.outcome(sim.submit()).state == "done"


def test_a_retiring_node_finishes_its_task_and_hands_over_its_value_before_it_is_replaced(sim):
    value = sim.submit(seconds=2, size=MIB, at_most_once=True)
    name = sim.node_of(value)
    sim.process(name).link.send(Retiring("its time is up"))
    sim.until(lambda: "restarted" in sim.notices(name))
    assert (sim.fetch(value).size, sim.state_of(name)) == (MIB, "healthy")

"""A job is opened, given batches and sealed, and it lasts only while its client is heard from."""

import pytest

from clusterctl.base.limits import MIB
from clusterctl.data.blobs import put_prefix
from clusterctl.protocol.client import Down, Gone, Hold
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.stored import Options
from tests.core.simulation import Script, Simulation
from tests.core.simulation.client import Command


def submitting(sim, accepted):
    """Start a command that sends ten tasks, two a second, and wait until the head has recorded some."""
    command = Command(sim, [Script()] * 10, Options(), accepted.append, batch=2, gap=1.0)
    sim.until(lambda: command.job and sim.journal.job(command.job).unsettled >= 4)
    return command


@pytest.mark.parametrize("moment", ["commit", "flush"])
def test_a_job_that_was_being_submitted_when_the_head_died_runs_whole_and_once(sim, moment):
    accepted = []
    job = submitting(sim, accepted).job
    sim.head.dies_before = moment
    sim.until(lambda: not sim.head.alive)
    sim.restart("head")
    sim.settle()
    assert (accepted, sim.journal.job(job).counts) == ([job], (0, 0, 10, 0, 0))
    assert [len(sim.starts(task_id(job, number))) for number in range(1, 11)] == [1] * 10


@pytest.mark.parametrize("head_restarts", [False, True])
def test_a_job_whose_command_died_while_submitting_leaves_no_trace(head_restarts):
    sim = Simulation(orphan_timeout=30.0)
    command = submitting(sim, [])
    command.kill()
    if head_restarts:
        sim.restart("head")
    sim.until(lambda: sim.journal.job(command.job) is None, within=35 if head_restarts else 2)
    assert not any(sim.witness.starts.values())


def test_a_job_is_refused_if_the_disk_is_full_when_it_is_sealed(sim):
    accepted = []
    command = submitting(sim, accepted)
    sim.disk_full = True
    sim.until(lambda: not command.alive)
    sim.heal()
    sim.until(lambda: sim.journal.job(command.job) is None)
    assert (accepted, any(sim.witness.starts.values())) == ([], False)


def silence(sim, client):
    """Keep a client from the head until its job has been closed, and wait until it has been told."""
    sim.pause(client.name, sim.settings.orphan_timeout + 2)
    sim.until(lambda: client.is_closed_out)


def test_a_silent_clients_tasks_end():
    sim = Simulation(orphan_timeout=5.0)
    task = sim.submit(seconds=60)
    sim.node_of(task)
    silence(sim, sim.client)
    assert sim.outcome(task).error.message == "its client has ended"


def test_a_client_whose_job_has_been_closed_cannot_hold_a_value_for_ever():
    sim = Simulation(orphan_timeout=5.0)
    value, late = sim.submit(size=MIB), sim.connect()
    silence(sim, late)
    assert sim.ask(Hold(value, late.job)).kind == "unavailable"
    sim.client.release(value)
    sim.until(lambda: not any(sim.store_of(node) for node in sim.machines), within=1)


def test_an_upload_that_no_task_claimed_goes_with_its_client(sim):
    sim.run(1)
    sim.disk.add(f"{put_prefix(sim.client.job)}unclaimed")
    sim.client.close()
    sim.settle()
    assert not sim.disk


def test_down_cancels_what_runs_and_saves_the_kept_values_for_the_next_head(sim):
    kept, running = task_id(sim.submit_job(1, size=MIB), 1), sim.submit(seconds=60)
    sim.outcome(kept)
    sim.node_of(running)
    assert sim.ask(Down(discard=False)) == Gone("", ())
    assert sim.outcome(running).error.message == "the cluster was taken down"
    assert not any(sim.process(name).alive for name in ("head", *sim.machines))
    sim.restart("head")
    assert (sim.fetch(kept).size, len(sim.starts(kept))) == (MIB, 1)

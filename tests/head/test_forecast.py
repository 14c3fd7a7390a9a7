"""A job's time left follows its pace, once there is a pace to go by."""

import pytest

from clusterctl.protocol.client import GetStatus
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.node import UNMEASURED, Activity
from clusterctl.protocol.stored import Metric


def seconds_left(sim):
    [job] = [job for job in sim.ask(GetStatus()).jobs if job.id != sim.client.job]
    return job.seconds_left


def test_the_time_left_is_what_the_job_then_takes(sim):
    job = sim.submit_job(200, seconds=1.0)
    sim.run(40)
    forecast, asked = seconds_left(sim), sim.now
    sim.until(lambda: not sim.journal.job(job).unsettled)
    assert forecast == pytest.approx(sim.now - asked, rel=0.05)


def test_a_first_report_of_progress_gives_no_time_left_until_a_few_seconds_have_passed(sim):
    task = task_id(sim.submit_job(20, seconds=100.0), 1)
    node = sim.process(sim.node_of(task))
    sim.run(1)
    node.link.send(Activity(sim.state.tasks[task].run, task, UNMEASURED, [Metric("progress", 0.01)]))
    sim.run(0.5)
    assert seconds_left(sim) is None
    sim.run(3)
    assert seconds_left(sim) > 100

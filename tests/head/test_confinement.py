"""A client that has only a node's key can act for that node's tasks, and for nothing else."""

import pytest

from clusterctl.protocol import client as asked
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.stored import (
    CALL,
    KEPT,
    PICKLE,
    PUT,
    Call,
    DataSet,
    Environment,
    Error,
    Invocation,
    Output,
    Spec,
    Value,
)
from clusterctl.protocol.terminal import Exchange, FindServer, Opening
from tests.core.simulation.client import Operator

OWNER = asked.Owner(0, 1.0)


@pytest.fixture
def inside(sim):
    """Give the client of a task on n1, whose child is running."""
    sim.parent = sim.submit(on="n1", depth=1, children=1, child_seconds=600)
    sim.stranger = sim.connect().submit(size=1 << 20)
    sim.until(lambda: sim.children(sim.parent))
    sim.outcome(sim.stranger)
    [client] = [client for client in sim.clients if client.key]
    return client


def answer(sim, client, question):
    answers = []
    client.link.ask(question, answers.append)
    sim.run(3)
    return answers[0] if answers else None


def test_questions_about_other_jobs_and_the_cluster_are_refused(sim, inside):
    job, attempt = 2, (sim.parent, sim.state.tasks[sim.parent].run)
    questions = [
        *(asked.Locate(sim.stranger), asked.GetTask(sim.stranger), asked.Find("2.1"), asked.Find("last")),
        *(asked.Hold(sim.stranger, inside.job), asked.Hold(sim.parent, KEPT), asked.Inspect(job, ())),
        *(asked.Cancel(job, (), True), asked.Cancel(inside.job, [sim.parent], True), asked.SealJob(job)),
        *(asked.ListJobs(0), asked.ReadLog("head", 0), asked.Down(True), asked.GetNodeConfig("n2")),
        asked.OpenJob("a", "", OWNER),
        asked.OpenJob("b", "", OWNER, on_end=asked.Ending(["down"]), parent=attempt),
        asked.OpenJob("c", "", OWNER, kept=True, parent=attempt),
        asked.OpenJob("d", "", OWNER, request=b"-o ~/.bashrc", parent=attempt),
        *(asked.Steer(job, True), asked.PauseNode("n2", True), asked.Clean([job], 0.0, False)),
        *(asked.GetCall(sim.stranger), asked.GetTasks([sim.stranger]), Exchange("n2", "t", opening=Opening())),
        *(FindServer(inside.job), Exchange("n1", "t", opening=Opening(run=attempt[1], port=6006))),
        *(asked.GetJob(job), asked.ListTasks(job, 1), asked.Confirm(job), asked.ReadAttempts(sim.stranger, 0)),
        *(asked.ReadOutput(sim.parent, sim.parent, 0), asked.ReadOutput(0, task_id(inside.job, 1), 0)),
        asked.FindParent("n2", 2),
        asked.Upload("", ["f-0"], [b"not what its name says"]),
    ]
    for question in questions:
        refusal = answer(sim, inside, question)
        assert isinstance(refusal, Error) and "can reach only" in refusal.message, question
    assert answer(sim, inside, asked.GetStatus()).jobs == ()
    assert answer(sim, inside, asked.GetTask(sim.parent)).id == sim.parent


def test_another_nodes_key_can_neither_open_nor_take_over_a_tasks_job(sim, inside):
    opener, thief = Operator(sim, "n2"), Operator(sim, "n1")
    question = asked.OpenJob("a", "", OWNER, parent=(sim.parent, sim.state.tasks[sim.parent].run))
    assert answer(sim, opener, question) is None
    thief.job = sim.client.job
    thief.link.redial()
    assert answer(sim, thief, asked.GetClusterId()) is None


def test_a_child_has_its_parents_project_and_no_files_of_its_own(sim, inside):
    id, files = task_id(inside.job, 9), Invocation(outputs=[Output("/etc/passwd")])
    environment = Environment("/etc", sends=("/etc/shadow",), variables=("A=1",))
    inside.link.keep(Spec(id, CALL, "f", b"", environment, files=True, invocation=files, data=[DataSet("d", "/")]))
    sim.run(1)
    assert sim.core.view.spec(id) == Spec(id, CALL, "f", b"", Environment(variables=("A=1",)), ancestors=(sim.parent,))


@pytest.mark.parametrize("way", ["input", "spec", "key"])
def test_a_child_cannot_be_given_another_jobs_value_or_spec(sim, inside, way):
    put = Spec(task_id(inside.job, 9), PUT, "put")
    key = sim.state.tasks[sim.stranger].values[0].key
    calls = {
        "input": Call(task_id(inside.job, 1), b"", [sim.stranger]),
        "spec": Call(task_id(2, 1), b""),
        "key": Call(put.id, pack(Value(PICKLE, "int", 8, key=key))),
    }
    inside.link.keep(put)
    inside.link.keep(asked.Submit(task_id(inside.job, 2), [calls[way]]))
    sim.run(1)
    assert len(sim.children(sim.parent)) == 1


def test_a_nodes_key_sees_nothing_through_a_job_that_has_ended(sim, inside):
    sim.ask(asked.Cancel(sim.client.job, [sim.parent], running=True))
    late = Operator(sim, "n1")
    late.job = inside.job
    late.link.redial()
    assert answer(sim, late, asked.GetTask(sim.parent)).message == f"job {inside.job} has ended"

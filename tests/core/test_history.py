"""What the head does for one request or turn costs the same, however much has gone before or waits beside it.

Cost is counted in lines of the product's code executed on the loop, and in steps of SQLite.
"""

import sqlite3

import pytest

from clusterctl.base.limits import MIB
from clusterctl.core import paging
from clusterctl.head import upkeep
from clusterctl.protocol import client as asked
from clusterctl.protocol.ids import job_of, task_id
from clusterctl.protocol.stored import HEAD, Call, Options, Spec
from clusterctl.record import database
from clusterctl.record.awaited import awaited_jobs
from clusterctl.record.journal import Journal
from tests.core.simulation import Script, Simulation
from tests.core.simulation.client import Command
from tests.core.test_growth import lines_executed

OWNER = asked.Owner(0, 1.0)


def cost(sim, action):
    steps = []
    sim.database.set_progress_handler(lambda: steps.append(1) and None, 1)
    lines = lines_executed(lambda _: action(), None)
    sim.database.set_progress_handler(None, 1)
    return lines + len(steps)


def turn(sim):
    return lambda: sim.head.head.turn(tick=False)


def open_job(sim, after=(), parent=None):
    """Record a job as the head does, without the cost of a client."""
    question = asked.OpenJob(f"token {sim.journal.jobs_ever()}", "", OWNER, kept=not parent, after=after)
    return sim.head.head._durable.open(question, parent)


def with_finished_jobs(size):
    sim = Simulation(nodes=1, thorough=False)
    parent = sim.submit(seconds=600)
    sim.node_of(parent)
    for _ in range(12):
        sim.core.seal(open_job(sim))
    for _ in range(size):
        sim.core.seal(open_job(sim, parent=sim.core.view.as_parent(parent, sim.state.tasks[parent].run)))
    sim.run(1)
    return sim


def status_after_many_jobs(size):
    sim = with_finished_jobs(size)
    return cost(sim, lambda: sim.head.head._reporter.status(""))


def the_last_job_after_many(size):
    sim = with_finished_jobs(size)
    return cost(sim, lambda: sim.head.head._queries.answer(asked.Find("last")))


def what_a_stream_job_awaited_after_many_jobs(size):
    sim = Simulation(nodes=1, thorough=False)
    for _ in range(size):
        sim.core.seal(open_job(sim))
    sim.run(1)
    first, second = (sim.submit_job(1, seconds=60, stream="a") for _ in range(2))
    assert awaited_jobs(sim.journal, second) == {first}
    return cost(sim, lambda: awaited_jobs(sim.journal, second))


def with_large_results(size):
    sim = Simulation(thorough=False)
    sim.client.map(size, size=MIB, on="n1")
    sim.settle()
    return sim


def a_greeting_and_a_death_beside_large_results(size):
    sim = with_large_results(size)
    hello = sim.process("n2").controller.greet()
    return cost(sim, lambda: (sim.core.handle(hello, "n2"), sim.core.on_exited("n2", "it crashed")))


def an_idle_node_with_large_results(size):
    sim = with_large_results(size)
    return cost(sim, lambda: sim.core.view.idle_since("n1"))


def tidying_beside_stored_values(size):
    sim = Simulation(nodes=1, thorough=False)
    for _ in range(size):
        sim.client.put(MIB)
    sim.settle()
    sim.disk.add("stray")
    spent = cost(sim, lambda: sim.head.head._coroutines.run(sim.head.head._store.tidy()))
    sim.network.step()
    spent += cost(sim, lambda: sim.until(lambda: "stray" not in sim.disk))
    assert len(sim.disk) == size
    return spent


def a_turn_with_waiting_questions(size):
    sim = Simulation(nodes=1, thorough=False)
    task, answers = sim.submit(seconds=1), []
    sim.node_of(task)
    for _ in range(size):
        sim.client.link.ask(asked.Watch(sim.client.job, 0, -1))
        sim.client.fetch(task, answers.append)
    sim.run(0.15)
    sim.head.head.turn(tick=False)
    spent = cost(sim, turn(sim))
    sim.until(lambda: len(answers) == size)
    return spent


def a_turn_with_queued_jobs(size):
    sim = Simulation(nodes=1, thorough=False)
    first = sim.submit_job(1, seconds=600)
    for _ in range(size):
        job = open_job(sim, after=[first])
        sim.core.handle(Spec(task_id(job, 1), "command", "f"), job)
        sim.core.handle(asked.Submit(task_id(job, 1), [Call(task_id(job, 1), b"")]), job)
        sim.head.head.turn(tick=False)
        sim.core.seal(job)
    sim.run(0.3)
    sim.state.jobs[first].save()
    spent = cost(sim, turn(sim))
    sim.ask(asked.Cancel(first, (), True))
    assert sim.core.view.job(job).unsuccessful == 1
    return spent


def a_turn_with_nested_jobs(size):
    sim = Simulation(nodes=1, thorough=False)
    parent = sim.submit(seconds=600)
    sim.node_of(parent)
    for _ in range(size):
        open_job(sim, parent=sim.core.view.as_parent(parent, sim.state.tasks[parent].run))
    sim.head.head.turn(tick=False)
    return cost(sim, turn(sim))


def the_running_tasks_among_many_handles(size):
    sim = Simulation(nodes=1, thorough=False)
    tasks = sim.client.map(size, seconds=600)
    sim.node_of(tasks[1])
    assert sim.core.view.running_tasks(sim.client.job) == tasks[:2]
    return cost(sim, lambda: sim.core.view.running_tasks(sim.client.job))


@pytest.mark.parametrize(
    "story",
    [
        *(status_after_many_jobs, the_last_job_after_many, what_a_stream_job_awaited_after_many_jobs),
        *(a_greeting_and_a_death_beside_large_results, an_idle_node_with_large_results, tidying_beside_stored_values),
        *(a_turn_with_waiting_questions, a_turn_with_queued_jobs, a_turn_with_nested_jobs),
        the_running_tasks_among_many_handles,
    ],
)
def test_twenty_times_as_many_cost_no_more(story):
    few = story(10)  # This one also fills the caches.
    assert story(200) < 1.2 * few


def test_the_totals_of_status_follow_jobs_that_are_archived_loaded_again_and_removed():
    sim = Simulation(nodes=1)
    good, bad = sim.submit_job(3), sim.submit_job(2, raises=1)
    sim.settle()
    sim.until(lambda: good not in sim.state.jobs and bad not in sim.state.jobs)
    assert sim.ask(asked.GetStatus()).counts == (0, 0, 3, 2, 0)
    sim.fetch(task_id(good, 1))
    assert good in sim.state.jobs and sim.ask(asked.GetStatus()).counts == (0, 0, 3, 2, 0)
    sim.ask(asked.Remove(bad, ()))
    sim.restart(HEAD)
    status = sim.ask(asked.GetStatus())
    assert (status.counts, [job.id for job in status.jobs]) == ((0, 0, 3, 0, 0), [sim.client.job, good])


def test_clean_weighs_jobs_in_a_thread(monkeypatch):
    sim, threads = Simulation(nodes=1), []
    job = sim.submit_job(1)
    sim.settle()
    sim.run(1)  # The trim at the start has had its threads.
    monkeypatch.setattr(sim.head, "in_thread", lambda work, then: threads.append((work, then)))
    monkeypatch.setattr(upkeep.Upkeep, "_weigh", lambda _, jobs: sum(map(sim.journal.weight, jobs)))
    answers = []
    sim.operator.link.ask(asked.Clean([job], 0.0, True), answers.append)
    sim.run(1)
    [(work, then)] = threads
    assert not answers
    then(work())
    sim.until(lambda: answers)
    assert answers == [asked.Cleaned((job,), sim.journal.weight(job), 0)]


def test_the_whole_record_is_checked_only_after_a_crash_or_a_write_by_someone_else(tmp_path, monkeypatch):
    path, statements, connect = tmp_path / "record.sqlite", [], sqlite3.connect

    def tracing(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(statements.append)
        return connection

    def start_is_checked():
        statements.clear()
        journal = Journal(database.open_to_write(path))
        journal.begin_epoch()
        journal.close()
        return any("quick_check" in statement for statement in statements)

    monkeypatch.setattr(sqlite3, "connect", tracing)
    start_is_checked()
    database.note_closed(path)
    assert [start_is_checked(), start_is_checked()] == [False, True]
    database.note_closed(path)
    path.write_bytes(path.read_bytes())
    assert start_is_checked()


@pytest.fixture
def streams(monkeypatch):
    """Give a cluster that feeds few tasks, and a way to submit a job to a stream in small batches."""
    monkeypatch.setattr(paging, "FED_AHEAD", 2)
    sim = Simulation(nodes=1, workers=2)

    def submit(scripts):
        job = sim._answer(lambda then: Command(sim, scripts, Options(stream="a"), then, batch=5))
        return [task_id(job, number + 1) for number in range(len(scripts))]

    return sim, submit


def test_jobs_in_a_stream_are_loaded_a_batch_at_a_time_and_keep_their_order(streams):
    sim, submit = streams
    tasks = submit([Script(seconds=0.05)] * 60) + submit([Script(seconds=0.05)] * 20)
    for task in tasks[45:55]:
        sim.client.fetch(task)
    sim.ask(asked.Cancel(job_of(tasks[0]), [cancelled := tasks.pop(40)], True))
    assert len(sim.state.tasks) < 40
    sim.outcome(tasks[20])
    sim.restart(HEAD)
    sim.settle()
    ends = [sim.outcome(task).at for task in tasks]
    assert ends == sorted(set(ends)) and not sim.starts(cancelled)


def test_a_failure_in_a_stream_cancels_what_was_never_loaded(streams):
    sim, submit = streams
    submit([Script(seconds=1), Script(raises=1), *[Script()] * 58])
    submit([Script()] * 40)
    sim.settle()
    assert sim.ask(asked.GetStatus()).counts == (0, 0, 1, 1, 98)
    assert sim.outcome(submit([Script()])[0]).state == "done"

"""The record: what it refuses to touch, what it keeps, and what a new head makes of it."""

import contextlib
import sqlite3

import pytest

from clusterctl.base.limits import BATCH_CALLS, GIB, MIB
from clusterctl.core.paging import FED_AHEAD
from clusterctl.core.rows import CANCELLATION, NodeRow
from clusterctl.errors import InvalidRequest
from clusterctl.head.durable import DurableScheduler
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.client import OpenJob, Release, Remove, Submit
from clusterctl.protocol.ids import ParsedId, number_of, task_id
from clusterctl.protocol.node import Assign, Done, Free, Hello, Printed
from clusterctl.protocol.stored import ALIAS, CALL, COMMAND, JSON, NPY, Call, Machine, Owner, Settings, Spec, Value
from clusterctl.record import database
from clusterctl.record.journal import Journal
from clusterctl.record.reader import Record

SMALL = Value(JSON, "int", 1, b"7")
LARGE = Value(NPY, "ndarray", MIB, key="v-1-0")


class Head:
    """This is a durable scheduler on a real file, with one node that does as it is told at once."""

    def __init__(self, path, keys=()):
        self.connection = database.open_to_write(path)
        self.journal = Journal(self.connection)
        self.durable = DurableScheduler(self.journal, Settings(), 1.0)
        self.core, self.view, self.handle = self.durable.core, self.durable.core.view, self.durable.core.handle
        self.state = self.core._state
        if not self.view.nodes():
            self.core.add_node(NodeRow("n1", False), None)
        self.handle(Hello("n1", 1, self.state.epoch, Machine(1, "", 2, GIB, (), ""), (), keys), "n1")
        self.runs, self.freed = [], []

    def turn(self, value=SMALL):
        self.core.tick()
        outgoing = [message for _, message in self.durable.commit().messages]
        if self.durable.failure:
            raise self.durable.failure
        self.durable.tidy()
        self.freed += [key for message in outgoing if isinstance(message, Free) for key in message.keys]
        for run in [run for message in outgoing if isinstance(message, Assign) for run in message.runs]:
            self.runs.append(run)
            self.handle(Done(run.id, run.task, 0.0001, [value]), "n1")

    def finish(self):
        while any(job.unsettled for job in self.view.active_jobs()):
            self.turn()
        for _ in range(4):
            self.turn()

    def open(self, kept=True, name="", token=None):
        token = token or f"token-{self.journal.jobs_ever()}"
        return self.durable.open(OpenJob(token, "a job", Owner(1, 1.0), kept, name, b"request"), None)

    def send(self, job, size, kind=COMMAND, payload=b"", start=0):
        """Send a spec, and calls of it."""
        spec = task_id(job, 1)
        self.handle(Spec(spec, kind, "f"), job)
        for sent in range(start, size, BATCH_CALLS):
            self.handle(Submit(task_id(job, sent + 1), [Call(spec, payload)] * min(BATCH_CALLS, size - sent)), job)

    def accept(self, size, name="", kind=COMMAND, payload=b"", borrows=(), value=SMALL):
        """Open, fill and seal a kept job, and start its first tasks."""
        job = self.open(name=name)
        self.send(job, size, kind, payload)
        self.turn()
        self.core.seal(job, borrows)
        self.turn(value)
        return job

    def call(self, count):
        job = self.open(kept=False)
        self.send(job, count, CALL)
        return job, [task_id(job, number + 1) for number in range(count)]

    def rows(self, *tables):
        return sum(self.connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "record.db"


@pytest.fixture
def start(path):
    """Starts a head, killing the one before."""
    heads = []

    def start(**options):
        if heads:
            heads[-1].journal.close()
        heads.append(Head(path, **options))
        return heads[-1]

    yield start
    heads[-1].journal.close()


def from_a_newer_release(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA user_version = {database.FORMAT + 1}")


def overwritten_in_the_middle(path):
    data = path.read_bytes()
    path.write_bytes(data[:8192] + b"\xff" * 8192 + data[16384:])


@pytest.mark.parametrize(
    ("harm", "complaint"),
    [
        (from_a_newer_release, "has format 4, from a newer clusterctl; this one reads format 3"),
        (overwritten_in_the_middle, "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:6000]), "is damaged"),
        (lambda path: path.write_bytes(b"someone's notes\n" * 100), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged: it is not a record"),
    ],
    ids=["newer", "overwritten", "truncated", "foreign", "empty"],
)
def test_a_damaged_or_newer_record_is_left_as_it_is(start, path, harm, complaint):
    head = start()
    head.accept(100)
    head.finish()
    head.journal.close()
    harm(path)
    before = path.read_bytes()
    with pytest.raises(database.Unreadable, match=f"{complaint}.*\nIt has been left as it is"):
        database.open_to_write(path)
    assert path.read_bytes() == before


def test_a_row_that_makes_no_sense_is_damage_too(start, path):
    head = start()
    head.accept(1)
    head.connection.execute("UPDATE jobs SET row = x'c1'")
    with pytest.raises(database.Unreadable, match="is damaged"), database.reading(path):
        DurableScheduler(head.journal, Settings(), 1.0)


def test_a_missing_record_reads_as_empty_and_is_not_made(path):
    with contextlib.closing(Record.open(path)) as record:
        assert record.jobs() == []
    assert not path.exists()


def test_only_the_owner_can_read_the_record(start, path):
    start().accept(1)
    assert {file.stat().st_mode & 0o077 for file in path.parent.iterdir()} == {0}


def test_a_job_is_readable_as_soon_as_it_has_an_id(start, path):
    start().accept(2500, name="sweep")
    with contextlib.closing(Record.open(path)) as record:
        job = record.find_job(ParsedId.parse("sweep"))
        assert (record.find_job(ParsedId.parse("last")), record.request(job.id)) == (job, b"request")
        assert [number_of(task.id) for task in record.tasks(job, start=999)] == list(range(999, 2501))


def test_a_job_whose_tasks_did_not_all_arrive_leaves_no_trace(start):
    head = start()
    head.send(head.open(), 2)
    head.turn()
    assert (head.journal.jobs(), head.runs) == ([], [])
    head.core.abandon(1)
    head.finish()
    assert (head.rows("jobs", "specs", "batches", "requests"), head.runs) == (0, [])


def test_a_job_that_is_opened_twice_is_one_job(start):
    assert start().open(token="same") == start().open(token="same")


def test_a_kept_job_that_two_heads_were_each_sent_part_of_runs_whole(start):
    head = start()
    head.send(head.open(), 1500)
    head.turn()
    head = start()
    head.send(1, 3000, start=1000)
    head.turn()
    assert head.runs == []
    head.core.seal(1)
    head.finish()
    assert sorted(number_of(run.task) for run in head.runs) == list(range(1, 3001))


@pytest.mark.parametrize("restarted", [False, True])
def test_a_kept_job_with_a_call_whose_spec_never_came_is_refused(start, restarted):
    head = start()
    head.send(head.open(), 1)
    head.handle(Submit(task_id(1, 2), [Call(task_id(1, 2), b"")]), 1)
    head.turn()
    head = start() if restarted else head
    with pytest.raises(RequestError, match="names a spec that was never sent"):
        head.core.seal(1)
    head.finish()
    assert (head.rows("jobs", "specs", "batches", "requests"), head.runs) == (0, [])


def test_asking_for_a_task_of_a_job_that_is_not_sealed_does_not_start_it(start):
    head = start()
    head.send(head.open(), 2)
    head.turn()
    head.core.cancel_task(task_id(1, 2), running=True)
    head.turn()
    assert (head.state.tasks, head.journal.job(1).counts) == ({}, (2, 0, 0, 0, 0))


def test_stopping_a_job_that_is_not_sealed_abandons_it(start):
    head = start()
    head.send(head.open(), 2)
    head.core.stop_job(1, CANCELLATION)
    head.finish()
    assert (head.rows("jobs", "specs", "batches", "requests"), head.runs) == (0, [])


def test_a_turn_that_cannot_be_written_is_written_with_the_next(start):
    head = start()
    head.turn()
    head.connection.execute(f"PRAGMA max_page_count = {head.connection.execute('PRAGMA page_count').fetchone()[0]}")
    job, _ = head.call(5000)
    with pytest.raises(sqlite3.OperationalError, match="full"):
        head.turn()
    assert (head.runs, head.journal.job(job).counts) == ([], (0, 0, 0, 0, 0))
    head.connection.execute("PRAGMA max_page_count = 100000")
    head.finish()
    assert (len(head.runs), head.journal.job(job).counts) == (5000, (0, 0, 5000, 0, 0))


def test_a_removed_job_is_purged_and_no_id_is_ever_used_again(start):
    head = start()
    job = head.accept(1, value=LARGE)
    head.durable.printed.append(Printed(task_id(job, 1), 1, 0, 1, b"hello"))
    head.finish()
    head.core.remove(Remove(job, ()))
    head.finish()
    assert (head.freed, head.rows("jobs", "requests", "specs", "batches", "progress", "output")) == ([LARGE.key], 0)
    later = start()
    with pytest.raises(InvalidRequest, match="job 1 was removed"):
        later.journal.find_job(ParsedId.parse("1"))
    assert later.accept(1) == 2
    later.finish()
    assert later.runs[0].id > head.runs[0].id


@pytest.mark.parametrize("restart_after", range(4))
def test_a_removed_jobs_results_last_as_long_as_the_retry_that_kept_them(start, restart_after):
    head = start()
    original = task_id(head.accept(1, value=LARGE), 1)
    head.finish()
    retry = head.accept(1, kind=ALIAS, payload=b"%d" % original, borrows=[1])
    head.core.remove(Remove(1, ()))
    head.finish()
    assert ([row.id for row in head.journal.jobs()], head.freed) == ([retry], [])
    assert head.journal.original(head.journal.task(task_id(retry, 1))).progress.values == (LARGE,)

    head.core.remove(Remove(retry, ()))
    for _ in range(1 + restart_after):
        head.turn()
    head = start(keys=[LARGE.key])
    head.finish()
    assert (head.freed, head.rows("jobs", "batches", "progress")) == ([LARGE.key], 0)


def test_output_that_is_sent_twice_is_kept_once_and_in_order(start):
    head = start()
    first, second = task_id(1, 1), task_id(1, 2)
    pieces = [Printed(second, 2, 0, 1, b"a"), Printed(first, 1, 0, 2, b"b"), Printed(second, 2, 1, 1, b"c")]
    head.durable.printed += pieces + pieces
    head.turn()
    assert [piece.data for piece in head.journal.output(first, second, 0).pieces] == [b"a", b"b", b"c"]
    assert [piece.data for piece in head.journal.output(second, second, after=1).pieces] == [b"c"]


def test_a_clients_released_calls_leave_the_record(start):
    head = start()
    job, tasks = head.call(100)
    head.finish()
    head.handle(Release(tasks), job)
    head.finish()
    assert (head.rows("batches", "progress"), head.journal.job(job).counts) == (0, (0, 0, 100, 0, 0))


def test_releases_that_a_head_died_before_recording_end_with_their_client(start):
    head = start()
    job, tasks = head.call(100)
    head.finish()
    head.handle(Release(tasks), job)
    head.durable.commit()
    head = start()
    head.core.abandon(job)
    head.finish()
    assert (head.runs, head.state.tasks, head.rows("specs", "batches", "progress")) == ([], {}, 0)


def test_a_big_job_is_never_in_memory_whole_and_resumes_where_it_was(start):
    head = start()
    job, most = head.accept(30_000), 0
    while head.state.settled < 15_000:
        head.turn()
        most = max(most, len(head.state.tasks))
    recorded = {task.id for task in head.journal.tasks(head.journal.job(job)) if task.progress.state == "done"}
    head = start()
    assert max(most, len(head.state.tasks)) < FED_AHEAD + 2 * BATCH_CALLS
    head.finish()
    assert sorted([*recorded, *(run.task for run in head.runs)]) == [task_id(job, n + 1) for n in range(30_000)]
    assert (head.journal.job(job).counts, head.state.tasks) == ((0, 0, 30_000, 0, 0), {})
    assert start().state.jobs == {}


@pytest.mark.parametrize("restarts", [False, True])
def test_naming_a_late_task_loads_only_that_one_and_it_still_has_one_outcome(start, restarts):
    head = start()
    job = head.accept(12_000)
    cancelled, awaited = task_id(job, 11_000), task_id(job, 11_500)
    before = len(head.state.tasks)
    head.core.cancel_task(cancelled, running=True)
    head.core.demand(awaited)
    assert len(head.state.tasks) == before + 2
    head.turn()
    recorded = {task.id for task in head.journal.tasks(head.journal.job(job)) if task.progress.state == "done"}
    if restarts:
        head = start()
    head.finish()
    ran = [*(recorded if restarts else ()), *(run.task for run in head.runs)]
    assert sorted(ran) == [task_id(job, n + 1) for n in range(12_000) if n + 1 != 11_000]
    assert head.journal.job(job).counts == (0, 0, 11_999, 0, 1)


def test_a_job_that_is_cancelled_counts_a_late_task_that_was_named_once(start):
    head = start()
    job = head.accept(12_000)
    head.core.cancel_task(task_id(job, 11_000), running=True)
    head.core.demand(task_id(job, 11_500))
    head.core.stop_job(job, CANCELLATION)
    head.finish()
    assert head.journal.job(job).counts == (0, 0, 2, 0, 11_998)


def test_a_cancelled_jobs_unloaded_tasks_read_as_cancelled_without_a_row_each(start):
    head = start()
    job = head.accept(30_000)
    head.core.stop_job(job, CANCELLATION)
    head.finish()
    head = start()
    assert head.rows("progress") == BATCH_CALLS
    assert head.journal.job(job).counts == (0, 0, 2, 0, 29_998)
    assert head.journal.task(task_id(job, 30_000)).progress.detail.error == CANCELLATION
    head.core.cancel_task(task_id(job, 30_000), running=True)
    assert head.view.task(task_id(job, 30_000)).state == "cancelled"

"""The record: what it refuses to touch, what it keeps, and what a new head makes of it."""

import contextlib
import sqlite3

import pytest

from clusterctl.base.limits import BATCH_CALLS, GIB, MIB
from clusterctl.core.rows import NodeRow
from clusterctl.core.scheduler import CANCELLATION
from clusterctl.errors import InvalidRequest
from clusterctl.head.durable import FED_AHEAD, DurableScheduler
from clusterctl.protocol.client import NewJob, OpenJob, Submit
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import STEP, ParsedId, number_of, task_id
from clusterctl.protocol.model import ALIAS, CALL, COMMAND, JSON, NPY, Call, Settings, Spec, Value
from clusterctl.protocol.node import Assign, Done, Free, Hello, Machine, Printed
from clusterctl.record import database
from clusterctl.record.journal import Journal
from clusterctl.record.reader import Record

SMALL = Value(JSON, "int", 1, b"7")
LARGE = Value(NPY, "ndarray", MIB, key="v-1-0")


class Head:
    """A ledger on a real file, with one node that does as it is told at once."""

    def __init__(self, path, keys=()):
        self.connection = database.open_to_write(path)
        self.journal = Journal(self.connection)
        self.ledger = DurableScheduler(self.journal, Settings(), 1.0)
        self.core, self.state = self.ledger.core, self.ledger.state
        self.node = self.state.nodes.get("n1") or self.core.members.add(NodeRow("n1", False))
        self.core.members.on_hello(Hello("n1", 1, self.state.epoch, Machine(1, "", 2, GIB, (), ""), (), keys))
        self.runs, self.freed = [], []

    def turn(self, value=SMALL):
        self.core.tick()
        self.ledger.feed()
        self.core.decide()
        outgoing = [message for _, message in self.ledger.commit()]
        self.ledger.tidy()
        self.freed += [key for message in outgoing if isinstance(message, Free) for key in message.keys]
        for run in [run for message in outgoing if isinstance(message, Assign) for run in message.runs]:
            self.runs.append(run)
            self.core.outcomes.on_done(self.node, Done(run.id, run.task, 0.0001, [value]))

    def finish(self, value=SMALL):
        while any(job.unsettled for job in self.state.active.values()):
            self.turn(value)
        for _ in range(4):
            self.turn()

    def accept(self, size, name="", kind=COMMAND, payload=b"", borrows=(), token=None):
        sizes = [min(BATCH_CALLS, size - start) for start in range(0, size, BATCH_CALLS)]
        batches = ((count, pack([Call(STEP, payload)] * count)) for count in sizes)
        new = NewJob(
            token or f"token-{self.journal.jobs_ever()}", name, "a job", size, [Spec(STEP, kind, "f")], borrows
        )
        return self.ledger.accept(new, b"request", batches)

    def call(self, count):
        job = self.ledger.open(OpenJob("token", "a client", 1, 1.0))
        first = task_id(job.id, 1)
        self.core.on_spec(job, Spec(first, CALL, "f"))
        self.ledger.on_submit(job, Submit(first, [Call(first, b"")] * count))
        return job, [task_id(job.id, number + 1) for number in range(count)]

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
        (from_a_newer_release, "has format 2, from a newer clusterctl; this one reads format 1"),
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
    with pytest.raises(OSError, match="not all written"):
        head.ledger.accept(NewJob("token", "", "a job", 2, [Spec(STEP, COMMAND, "f")]), b"", [(1, b"")])
    assert (head.rows("jobs", "specs", "batches", "requests"), head.accept(1).id) == (0, 1)


def test_a_job_that_is_submitted_twice_is_accepted_once(start):
    assert start().accept(1, token="same").id == start().accept(1, token="same").id


def test_a_turn_that_cannot_be_written_is_written_with_the_next(start):
    head = start()
    head.turn()
    head.connection.execute(f"PRAGMA max_page_count = {head.connection.execute('PRAGMA page_count').fetchone()[0]}")
    job, _ = head.call(5000)
    with pytest.raises(sqlite3.OperationalError, match="full"):
        head.turn()
    assert (head.runs, head.journal.job(job.id).counts) == ([], (0, 0, 0, 0, 0))
    head.connection.execute("PRAGMA max_page_count = 100000")
    head.finish()
    assert (len(head.runs), head.journal.job(job.id).counts) == (5000, (0, 0, 5000, 0, 0))


def test_a_removed_job_is_purged_and_no_id_is_ever_used_again(start):
    head = start()
    job = head.accept(1)
    head.ledger.printed.append(Printed(task_id(job.id, 1), 1, 0, 1, b"hello"))
    head.finish(LARGE)
    head.ledger.remove(job)
    head.finish()
    assert (head.freed, head.rows("jobs", "requests", "specs", "batches", "progress", "output")) == ([LARGE.key], 0)
    later = start()
    with pytest.raises(InvalidRequest, match="job 1 was removed"):
        later.journal.find_job(ParsedId.parse("1"))
    assert later.accept(1).id == 2
    later.finish()
    assert later.runs[0].id > head.runs[0].id


@pytest.mark.parametrize("restart_after", range(4))
def test_a_removed_jobs_results_last_as_long_as_the_retry_that_kept_them(start, restart_after):
    head = start()
    original = task_id(head.accept(1).id, 1)
    head.finish(LARGE)
    retry = head.accept(1, kind=ALIAS, payload=b"%d" % original, borrows=[1]).id
    head.ledger.remove(head.ledger.job(1))
    head.finish()
    assert ([job.id for job in head.journal.jobs()], head.freed) == ([retry], [])
    assert head.journal.original(head.journal.task(task_id(retry, 1))).progress.values == (LARGE,)

    head.ledger.remove(head.ledger.job(retry))
    for _ in range(1 + restart_after):
        head.turn()
    head = start(keys=[LARGE.key])
    head.finish()
    assert (head.freed, head.rows("jobs", "batches", "progress")) == ([LARGE.key], 0)


def test_output_that_is_sent_twice_is_kept_once_and_in_order(start):
    head = start()
    first, second = task_id(1, 1), task_id(1, 2)
    pieces = [Printed(second, 2, 0, 1, b"a"), Printed(first, 1, 0, 2, b"b"), Printed(second, 2, 1, 1, b"c")]
    head.ledger.printed += pieces + pieces
    head.turn()
    assert [piece.data for piece in head.journal.output(first, second)] == [b"a", b"b", b"c"]
    assert [piece.data for piece in head.journal.output(second, second, after=1)] == [b"c"]


def test_a_clients_released_calls_leave_the_record(start):
    head = start()
    job, tasks = head.call(100)
    head.finish()
    for task in tasks:
        head.core.handles.hold(task, job.id, False)
    head.finish()
    assert (head.rows("batches", "progress"), head.journal.job(job.id).counts) == (0, (0, 0, 100, 0, 0))


def test_releases_that_a_head_died_before_recording_end_with_their_client(start):
    head = start()
    job, tasks = head.call(100)
    head.finish()
    for task in tasks:
        head.core.handles.hold(task, job.id, False)
    head.core.decide()
    head.ledger.commit()
    head = start()
    head.core.close(head.ledger.job(job.id))
    head.finish()
    assert (head.runs, head.state.tasks, head.rows("specs", "batches", "progress")) == ([], {}, 0)


def test_a_big_job_is_never_in_memory_whole_and_resumes_where_it_was(start):
    head = start()
    job, most = head.accept(30_000).id, 0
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


def test_a_cancelled_jobs_unloaded_tasks_read_as_cancelled_without_a_row_each(start):
    head = start()
    job = head.accept(30_000)
    head.turn()
    head.core.outcomes.stop_job(job, CANCELLATION)
    head.finish()
    head = start()
    assert head.rows("progress") == BATCH_CALLS
    assert head.journal.job(job.id).counts == (0, 0, 2, 0, 29_998)
    assert head.journal.task(task_id(job.id, 30_000)).error == CANCELLATION
    assert head.ledger.recall(task_id(job.id, 30_000)).state == "cancelled"

"""Reads the record's rows. Tasks that are running read as waiting, since only the head knows better."""

import contextlib
import functools
import itertools
import math
import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from clusterctl.base.limits import BATCH_BYTES
from clusterctl.core.rows import IN_MEMORY, ON_DISK, BatchRow, Detail, JobRow, NodeRow, Progress
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import OutputPage, OutputPiece
from clusterctl.protocol.codec import pack, unpack
from clusterctl.protocol.ids import STEP, ParsedId, attachments_of, job_of, number_of, task_id, task_of
from clusterctl.protocol.stored import ALIAS, CANCELLED, FAILED, NAMED, STDERR, WAITING, Call, Notice, Spec
from clusterctl.protocol.trees import DeliveryRow
from clusterctl.record import database

# A job that keeps earlier results reads their batches in turn with its own.
_BATCHES_KEPT = 4
_SPECS_KEPT = 16
_RECENT_JOBS = 200
_PAGE_PIECES = 2000
_LOG_END_BYTES, _LOG_END_PIECES = 1024, 16
# A search for one job's output passes over at most this many pieces of other jobs at a time.
_SCAN_PIECES = 20_000


class TaskRecord(NamedTuple):
    """A task as the record has it."""

    id: int
    spec: Spec
    call: Call
    submitted: float
    progress: Progress


def span(job: int) -> tuple[int, int]:
    """Give the lowest and highest id that a job's tasks and specs can have."""
    return task_id(job, 0), task_id(job + 1, 0) - 1


class Record:
    """One connection to the record, for reading."""

    _OUTERMOST = "TRUE"  # This narrows a search for jobs that no task opened, but earlier formats have no such index.

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._query = connection.execute
        self.calls_read = 0  # This measures the work that has been done.
        self._batches: deque[BatchRow] = deque(maxlen=_BATCHES_KEPT)  # Neighbouring tasks are read together.

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(database.open_to_read(path))

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Jobs.

    def jobs(self, last: int = -1, before: int = 0) -> list[JobRow]:
        """Give the listed jobs, or the last few that are below some id, oldest first."""
        query = "SELECT row FROM jobs WHERE NOT removed AND (id < ?1 OR NOT ?1) ORDER BY id DESC LIMIT ?2"
        return self._jobs(query, before, last)[::-1]

    def job(self, id: int) -> JobRow | None:
        """Give a job, even one that was removed while others still use its results."""
        return self._job_where("id = ?", id)

    def find_job(self, typed: ParsedId) -> JobRow:
        """Find a job by number, by name or as `last`. Of several with one name, give the latest."""
        if (number := typed.job_number) is not None:
            row = self.job(number)
            if (row is None and 0 < number <= self.jobs_ever()) or (row and row.removed and typed.number is None):
                raise InvalidRequest(f"job {number} was removed")
            if row and not (row.listed or row.removed):
                raise InvalidRequest(f"job {number} is still being submitted")
            miss = f"job {typed.job} never existed in this cluster"
        elif typed.job == "last":
            row, miss = self._latest("NOT removed"), "there is no last job, since this cluster has none"
        else:
            row = self._latest("name = ? AND NOT removed", name_bytes(typed.job)) if typed.job else None
            miss = f"this cluster has no job named {typed.job}"
        if row is None:
            raise InvalidRequest(f"{miss}\n`clusterctl jobs` lists the jobs.")
        return row

    def overlapping(self, job: JobRow) -> list[JobRow]:
        """List the jobs that no task opened, and that were there and unfinished when that one began."""
        query = "SELECT row FROM jobs WHERE NOT nested AND finished > ? AND NOT removed AND +id <= ?"
        jobs = self._jobs(query, job.created, max(job.id, job.newest))
        return [other for other in jobs if other.created <= job.created < (other.finished or math.inf)]

    def live_jobs(self) -> list[JobRow]:
        """List the jobs that a new head has to look at."""
        return self._jobs("SELECT row FROM jobs WHERE live OR removed ORDER BY id")

    def jobs_ever(self) -> int:
        return self._number("SELECT jobs FROM counters")

    def request(self, job: int) -> bytes:
        """Give what the command line noted in order to show the job and to submit it again."""
        row = self._query("SELECT request FROM requests WHERE job = ?", (job,)).fetchone()
        return bytes(row[0]) if row else b""

    def specs(self, job: int) -> dict[int, Spec]:
        rows = self._query("SELECT id, spec FROM specs WHERE id BETWEEN ? AND ?", span(job)).fetchall()
        return {id: unpack(spec, Spec) for id, spec in rows}

    def spec(self, id: int) -> Spec | None:
        row = self._query("SELECT spec FROM specs WHERE id = ?", (id,)).fetchone()
        return unpack(row[0], Spec) if row else None

    def _latest(self, condition: str, *values: object) -> JobRow | None:
        """Give the last job that no task and no `debug` made. One that was slow to submit may have a lower id."""
        query = f"SELECT row FROM jobs WHERE {condition} AND {self._OUTERMOST} ORDER BY id DESC"
        with contextlib.closing(self._query(query, values)) as rows:
            outermost = (job for (row,) in rows if not ((job := unpack(row, JobRow)).parent or job.is_debugging))
            jobs = list(itertools.islice(outermost, _RECENT_JOBS))
        return max(jobs, key=lambda job: (max(job.id, job.newest), job.created), default=None)

    def _job_where(self, condition: str, *values: object) -> JobRow | None:
        row = self._query(f"SELECT row FROM jobs WHERE {condition} ORDER BY id DESC LIMIT 1", values).fetchone()
        return unpack(row[0], JobRow) if row else None

    def _jobs(self, query: str, *values: object) -> list[JobRow]:
        return [unpack(row, JobRow) for (row,) in self._query(query, values).fetchall()]

    def _number(self, query: str, *values: object) -> int:
        """Give the one number that a query finds, or 0 if it finds no row or NULL."""
        row = self._query(query, values).fetchone()
        return int(row[0] or 0) if row else 0

    # Tasks.

    def tasks(self, job: JobRow, start: int = 1) -> Iterator[TaskRecord]:
        """Give the tasks in order from that number on. A Python client's vanish some time after they are freed."""
        spec_of = functools.lru_cache(_SPECS_KEPT)(self.spec)
        lowest, highest = task_id(job.id, start), span(job.id)[1]
        while lowest is not None:
            batch = self.batch(lowest)
            if batch:
                end = batch.first + len(batch.calls) * STEP
                progress = self.progress(lowest, end)
                for id in range(lowest, end, STEP):
                    call = batch.calls[(id - batch.first) // STEP]
                    if spec := spec_of(call.spec):
                        yield TaskRecord(id, spec, call, batch.submitted, progress.get(id) or _unstarted(id, job))
            query = "SELECT min(first) FROM batches WHERE first > ? AND first <= ?"
            (lowest,) = self._query(query, (lowest, highest)).fetchone()

    def task(self, id: int) -> TaskRecord | None:
        job, batch = self.job(job_of(id)), self.batch(id)
        if job is None or batch is None:
            return None
        call = batch.calls[(id - batch.first) // STEP]
        progress = self.progress(id, id + 1).get(id) or _unstarted(id, job)
        return TaskRecord(id, spec, call, batch.submitted, progress) if (spec := self.spec(call.spec)) else None

    def original(self, task: TaskRecord) -> TaskRecord:
        """Give the task itself, or the earlier one whose outcome it shares, which may be named as if in job 0."""
        if task.spec.kind == ALIAS:
            id = int(task.call.payload)
            if not job_of(id):  # That one may in turn have been skipped.
                return self.original(first) if (first := self.task(id + task_id(job_of(task.id), 0))) else task
        elif (values := task.progress.values) and values[0].form == ALIAS:
            id = int(values[0].data)
        else:
            return task
        return self.task(id) or task

    def batch(self, task: int) -> BatchRow | None:
        """Give the batch that holds a task."""
        for batch in self._batches:
            if batch.first <= task < batch.first + len(batch.calls) * STEP:
                return batch
        query = "SELECT first, size, place, submitted, calls FROM batches WHERE first <= ? ORDER BY first DESC LIMIT 1"
        row = self._query(query, (task,)).fetchone()
        if row is None or task >= row[0] + row[1] * STEP:
            return None
        first, _, order, submitted, packed = row
        calls: Sequence[Call] = unpack(packed, Sequence[Call])  # type: ignore[type-abstract]
        if not job_of(calls[0].spec):  # The command line of release 0.1.0 packed them before the job had an id.
            base = task_id(job_of(first), 0)
            calls = [Call(base + spec, payload, inputs, label) for spec, payload, inputs, label in calls]
        self.calls_read += len(calls)
        self._batches.appendleft(BatchRow(first, order, submitted, calls))
        return self._batches[0]

    def progress(self, first: int, end: int) -> dict[int, Progress]:
        rows = self._query("SELECT task, row FROM progress WHERE task >= ? AND task < ?", (first, end)).fetchall()
        return {task: unpack(row, Progress) for task, row in rows}

    def perhaps_failed(self, first: int, end: int) -> list[int]:
        """Give the tasks in that range whose row has the word anywhere, which SQLite finds without unpacking any."""
        query = "SELECT task FROM progress WHERE task >= ? AND task < ? AND instr(row, ?)"
        return [task for (task,) in self._query(query, (first, end, pack(FAILED))).fetchall()]

    # What waits for a submitter that is away.

    def deliveries(self, job: int, after: int, most: int = -1) -> list[DeliveryRow]:
        query = "SELECT serial, job, tree, size FROM deliveries WHERE job = ? AND serial > ? ORDER BY serial LIMIT ?"
        return list(map(DeliveryRow._make, self._query(query, (job, after, most))))

    def unlanded(self, submitter: str, after: int, most: int) -> list[DeliveryRow]:
        """Give the deliveries of that submitter's jobs that have yet to land there."""
        query = """
            SELECT d.serial, d.job, tree, size FROM jobs JOIN deliveries AS d ON d.job = id
            LEFT JOIN landed ON landed.job = id AND landed.submitter = ?1
            WHERE NOT removed AND d.serial > max(?2, coalesce(landed.serial, 0)) AND d.submitter = ?1
            ORDER BY d.serial LIMIT ?3"""
        return list(map(DeliveryRow._make, self._query(query, (submitter, after, most))))

    def last_delivery(self, job: int) -> int:
        return self._number("SELECT max(serial) FROM deliveries WHERE job = ?", job)

    def landed(self, job: int, submitter: str) -> int:
        return self._number("SELECT serial FROM landed WHERE job = ? AND submitter = ?", job, submitter)

    def last_checkpoint(self, task: int) -> DeliveryRow | None:
        row = self._query("SELECT serial, job, tree, size FROM deliveries WHERE task = ? AND is_checkpoint", (task,))
        return next(map(DeliveryRow._make, row.fetchall()), None)

    def delivered_trees(self) -> list[str]:
        return [tree for (tree,) in self._query("SELECT tree FROM deliveries")]

    # What was printed, and what happened.

    def output(self, first: int, last: int, after: int) -> OutputPage:
        """Give what the tasks with those ids and all between printed after that serial, in order of arrival."""
        newest = self.last_serial()
        if last - first < STEP:  # One task's pieces are found by the index, and sorted without their data.
            serials = "SELECT serial FROM output WHERE task = ? AND +serial BETWEEN ? AND ? ORDER BY +serial LIMIT ?"
            page = self._page(f"WHERE serial IN ({serials}) ORDER BY serial", first, after + 1, newest, _PAGE_PIECES)
            end = newest
        else:  # Those of many are found by reading on from the last serial.
            if not after:
                query = "SELECT min(+serial) - 1 FROM output WHERE task BETWEEN ? AND ?"  # The + picks the index.
                (before_first,) = self._query(query, (first, last)).fetchone()
                after = newest if before_first is None else before_first
            end = min(newest, after + _SCAN_PIECES)
            rows = "NOT INDEXED WHERE task BETWEEN ?1 AND ?2 AND serial > ?3 AND serial <= ?4 AND stream <= ?5"
            page = self._page(f"{rows} ORDER BY serial", first, last, after, end, STDERR)
        end = page.pieces[-1].serial if page.more else end
        return OutputPage(page.pieces, more=end < newest, end=end, newest=newest)

    def printed(self, task: int, run: int = 0, part: int = -1) -> OutputPage:
        """Give what one task printed after that run and part, a run at a time."""
        return self._page("WHERE task = ? AND (run, part) > (?, ?) ORDER BY run, part", task, run, part)

    def log_end(self, task: int) -> bytes:
        """Give enough of the end of a task's output to hold its last line."""
        query = "SELECT run, substr(data, ?) FROM output WHERE task = ? ORDER BY run DESC, part DESC LIMIT ?"
        rows = self._query(query, (-_LOG_END_BYTES, task, _LOG_END_PIECES)).fetchall()
        return b"".join(data for run, data in reversed(rows) if run == rows[0][0])[-_LOG_END_BYTES:]

    def printed_bytes(self, task: int) -> int:
        return self._number("SELECT sum(length(data)) FROM output WHERE task = ?", task)

    def keyed_piece(self, key: str) -> tuple[int, bytes] | None:
        """Give the latest piece with that key, and the task that has left it."""
        query = "SELECT task, data FROM keyed JOIN output USING (task, run, part) WHERE key = ?"
        row = self._query(query, (key.encode(),)).fetchone()
        return row and (task_of(row[0]), row[1])

    def named(self, task: int) -> bytes:
        """Give the sightings of the files that a task's words named, when its last attempt began."""
        query = "SELECT data FROM output WHERE task = ? AND stream = ? ORDER BY run DESC LIMIT 1"
        row = self._query(query, (attachments_of(task), NAMED)).fetchone()
        return bytes(row[0]) if row else b""

    def last_run(self, task: int) -> int:
        """Give the last run that printed anything, or 0 if none did."""
        return self._number("SELECT max(run) FROM output WHERE task = ?", task)

    def last_part(self, task: int, run: int) -> int:
        return self._number("SELECT max(part) FROM output WHERE task = ? AND run = ?", task, run)

    def last_serial(self) -> int:
        return self._number("SELECT max(serial) FROM output")

    def _page(self, rows: str, *values: int) -> OutputPage:
        pieces: list[OutputPiece] = []
        size = 0
        query = f"SELECT serial, task, run, part, stream, data FROM output {rows}"
        with contextlib.closing(self._query(query, values)) as cursor:
            for piece in map(OutputPiece._make, cursor):
                pieces.append(piece)
                size += len(piece.data)
                if size >= BATCH_BYTES or len(pieces) == _PAGE_PIECES:
                    return OutputPage(pieces, more=True)
        return OutputPage(pieces, more=False)

    def nodes(self) -> list[NodeRow]:
        return [unpack(row, NodeRow) for (row,) in self._query("SELECT row FROM nodes ORDER BY rowid").fetchall()]

    def notices(self) -> list[Notice]:
        return [unpack(row, Notice) for (row,) in self._query("SELECT row FROM notices ORDER BY serial").fetchall()]


def name_bytes(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _unstarted(id: int, job: JobRow) -> Progress:
    if job.error and not job.owner and number_of(id) > job.fed:
        return Progress(id, CANCELLED, ON_DISK, "", 0, 0.0, job.finished, (), Detail(job.error))
    return Progress(id, WAITING, IN_MEMORY, "", 0, 0.0, 0.0, (), None)

"""Reading the record, with or without a head. Tasks that are running read as waiting: only the head knows better."""

import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.core.rows import IN_MEMORY, ON_DISK, BatchRow, Detail, JobRow, NodeRow, Progress
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import Notice
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.ids import STEP, ParsedId, job_of, number_of, task_id
from clusterctl.protocol.model import ALIAS, CANCELLED, WAITING, Call, Error, Spec
from clusterctl.record import database


class TaskRecord(NamedTuple):
    id: int
    spec: Spec
    call: Call
    submitted: float
    progress: Progress

    @property
    def error(self) -> Error | None:
        return self.progress.detail.error if self.progress.detail else None


class Piece(NamedTuple):
    """Of what a task printed."""

    serial: int
    task: int
    run: int
    stream: int  # 1 or 2.
    data: bytes


def span(job: int) -> tuple[int, int]:
    """The lowest and highest id that a job's tasks and specs can have."""
    return task_id(job, 0), task_id(job + 1, 0) - 1


def only_task(job: JobRow) -> int:
    """Give the task that a job stands for where only a handle can be meant."""
    if (size := sum(job.counts)) != 1:
        raise InvalidRequest(
            f"job {job.id} has {size:,} tasks, so it is not one handle\nName a task, as in {job.id}.1."
        )
    return task_id(job.id, 1)


class Record:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._query = connection.execute
        self._batch: BatchRow | None = None  # The last one that was read, since neighbours are read together.

    @classmethod
    def open(cls, path: Path) -> "Record":
        return cls(database.open_to_read(path))

    def close(self) -> None:
        self._connection.close()

    # Jobs.

    def jobs(self, last: int = -1) -> list[JobRow]:
        """Oldest first."""
        rows = self._query("SELECT row FROM jobs WHERE NOT removed ORDER BY id DESC LIMIT ?", (last,)).fetchall()
        return [unpack(row, JobRow) for (row,) in reversed(rows)]

    def job(self, id: int) -> JobRow | None:
        """Also one that was removed, while others still use its results."""
        return self._job_where("id = ?", id)

    def find_job(self, typed: ParsedId) -> JobRow:
        """By number, by name or as `last`. Of several with one name, the latest."""
        if (number := typed.job_number) is not None:
            row = self.job(number)
            if (row is None and 0 < number <= self.jobs_ever()) or (row and row.removed and typed.number is None):
                raise InvalidRequest(f"job {number} was removed")
            miss = f"job {typed.job} never existed in this cluster"
        elif typed.job == "last":
            row, miss = self._job_where("NOT removed"), "there is no last job, since this cluster has none"
        else:
            row = self._job_where("name = ? AND NOT removed", name_bytes(typed.job)) if typed.job else None
            miss = f"this cluster has no job named {typed.job}"
        if row is None:
            raise InvalidRequest(f"{miss}\n`clusterctl jobs` lists the jobs.")
        return row

    def jobs_ever(self) -> int:
        return int(self._query("SELECT jobs FROM counters").fetchone()[0])

    def request(self, job: int) -> bytes:
        """What the command line noted in order to show the job and to submit it again."""
        row = self._query("SELECT request FROM requests WHERE job = ?", (job,)).fetchone()
        return bytes(row[0]) if row else b""

    def specs(self, job: int) -> dict[int, Spec]:
        rows = self._query("SELECT id, spec FROM specs WHERE id BETWEEN ? AND ?", span(job)).fetchall()
        return {id: unpack(spec, Spec) for id, spec in rows}

    def spec(self, id: int) -> Spec | None:
        row = self._query("SELECT spec FROM specs WHERE id = ?", (id,)).fetchone()
        return unpack(row[0], Spec) if row else None

    def _job_where(self, condition: str, *values: object) -> JobRow | None:
        row = self._query(f"SELECT row FROM jobs WHERE {condition} ORDER BY id DESC LIMIT 1", values).fetchone()
        return unpack(row[0], JobRow) if row else None

    # Tasks.

    def tasks(self, job: JobRow, start: int = 1) -> Iterator[TaskRecord]:
        """In order, from that number on. A Python client's tasks vanish some time after they are freed."""
        specs = self.specs(job.id)
        lowest = task_id(job.id, start)
        query = "SELECT first FROM batches WHERE first BETWEEN ? AND ? AND first + size * ? > ? ORDER BY first"
        for (first,) in self._query(query, (*span(job.id), STEP, lowest)).fetchall():
            if batch := self.batch(first):
                progress = self.progress(max(first, lowest), first + len(batch.calls) * STEP)
                for n in range(max(0, lowest - first) // STEP, len(batch.calls)):
                    id, call = first + n * STEP, batch.calls[n]
                    if spec := specs.get(call.spec):
                        yield TaskRecord(id, spec, call, batch.submitted, progress.get(id) or _unstarted(id, job))

    def task(self, id: int) -> TaskRecord | None:
        job, batch = self.job(job_of(id)), self.batch(id)
        if job is None or batch is None:
            return None
        call = batch.calls[(id - batch.first) // STEP]
        progress = self.progress(id, id + 1).get(id) or _unstarted(id, job)
        return TaskRecord(id, spec, call, batch.submitted, progress) if (spec := self.spec(call.spec)) else None

    def original(self, task: TaskRecord) -> TaskRecord:
        """The task itself, or the earlier one whose outcome it shares. One of its own job is named as if in job 0."""
        if task.spec.kind != ALIAS:
            return task
        id = int(task.call.payload)
        return self.task(id if job_of(id) else id + task_id(job_of(task.id), 0)) or task

    def batch(self, task: int) -> BatchRow | None:
        """The one that holds that task."""
        batch = self._batch
        if batch is None or not batch.first <= task < batch.first + len(batch.calls) * STEP:
            query = "SELECT first, size, place, submitted, calls FROM batches WHERE first <= ? ORDER BY first DESC"
            row = self._query(f"{query} LIMIT 1", (task,)).fetchone()
            if row is None or task >= row[0] + row[1] * STEP:
                return None
            first, _, order, submitted, packed = row
            calls: Sequence[Call] = unpack(packed, Sequence[Call])  # type: ignore[type-abstract]
            if not job_of(calls[0].spec):  # The command line packed them before the job had an id.
                base = task_id(job_of(first), 0)
                calls = [Call(base + spec, payload, inputs, label) for spec, payload, inputs, label in calls]
            batch = self._batch = BatchRow(first, order, submitted, calls)
        return batch

    def progress(self, first: int, end: int) -> dict[int, Progress]:
        rows = self._query("SELECT task, row FROM progress WHERE task >= ? AND task < ?", (first, end)).fetchall()
        return {task: unpack(row, Progress) for task, row in rows}

    # What was printed, and what happened.

    def output(self, first: int, last: int, after: int = 0) -> Iterator[Piece]:
        """Of the tasks with those ids and all between, in the order it arrived, past the piece with that serial."""
        # One task's pieces are found by the index. Those of many are found by reading on from the last serial.
        table = "output" if first == last else "output NOT INDEXED"
        query = f"SELECT serial, task, run, stream, data FROM {table} WHERE serial > ? AND task BETWEEN ? AND ?"
        while rows := self._query(f"{query} ORDER BY serial LIMIT 256", (after, first, last)).fetchall():
            yield from map(Piece._make, rows)
            after = rows[-1][0]

    def printed(self, task: int, run: int = 0) -> Iterator[Piece]:
        """By one task, a run at a time, from that run on."""
        query = "SELECT serial, task, run, stream, data, part FROM output WHERE task = ? AND (run, part) > (?, ?)"
        part = -1
        while rows := self._query(f"{query} ORDER BY run, part LIMIT 64", (task, run, part)).fetchall():
            yield from (Piece(*row[:5]) for row in rows)
            run, part = rows[-1][2], rows[-1][5]

    def last_run(self, task: int) -> int:
        """Of those that printed anything. 0 if none did."""
        return self._query("SELECT max(run) FROM output WHERE task = ?", (task,)).fetchone()[0] or 0

    def first_serial(self, first: int, last: int) -> int:
        """Of what the tasks with those ids and all between printed. 0 if they printed nothing."""
        query = "SELECT min(+serial) FROM output WHERE task BETWEEN ? AND ?"  # The + makes it use the index.
        return self._query(query, (first, last)).fetchone()[0] or 0

    def last_serial(self) -> int:
        return self._query("SELECT max(serial) FROM output").fetchone()[0] or 0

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

"""The journal writes the record, which only the head does. Each method is one transaction."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence

from clusterctl.core.rows import IN_MEMORY, Changes, JobRow, Progress
from clusterctl.protocol.codec import packer, unpack
from clusterctl.protocol.ids import STEP, task_id
from clusterctl.protocol.node import Printed
from clusterctl.record.reader import Record, name_bytes, span

_NOTICES_KEPT = 2000
_LIFE = Progress._fields.index("life")


class Journal(Record):
    """The journal is the head's own connection to the record, and is also the storage that the core reads."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__(connection)
        self._many = connection.executemany
        self._pack = packer()

    def begin_epoch(self) -> tuple[int, int]:
        """Count a new head, and give its epoch and how many calls there have ever been."""
        with self._transaction(flushed=self.jobs_ever() > 0):
            self._query("UPDATE counters SET epoch = epoch + 1")
        query = "SELECT epoch, max(calls, (SELECT coalesce(max(place + size), 0) FROM batches)) FROM counters"
        return self._query(query).fetchone()  # type: ignore[no-any-return]

    def open_job(self, job: JobRow, request: bytes) -> None:
        """Add a job that has no tasks yet."""
        with self._transaction():
            row = job.id, name_bytes(job.name), job.token, not job.listed, self._pack(job)
            self._query("INSERT INTO jobs VALUES (?, ?, ?, 1, ?, ?)", row)
            self._query("INSERT INTO requests VALUES (?, ?)", (job.id, request))
            self._query("UPDATE counters SET jobs = ?", (job.id,))

    def write(self, changes: Changes, printed: Sequence[Printed]) -> None:
        """Record one turn. If it has sealed a job, it is on the disk itself when this returns."""
        if changes.durable:
            with self._transaction(flushed=True):
                self._write_work(changes)
                self._write_news(changes, printed)
            return
        self._query("BEGIN")  # This happens twice for each lone call, so a context manager's cost would show.
        try:
            self._write_work(changes)
            if printed or changes.nodes or changes.notices:
                self._write_news(changes, printed)
            self._query("COMMIT")
        finally:
            if self._connection.in_transaction:
                self._query("ROLLBACK")

    def archive(self, job: int, freed: bool = False) -> None:
        """Note that the next head need not look at this job. With `freed`, none of its tasks is left."""
        with self._transaction():
            self._query("UPDATE jobs SET live = 0 WHERE id = ?", (job,))
            if freed:
                self._delete(job, ("specs", "id"), ("batches", "first"), ("progress", "task"))

    def purge(self, job: int) -> None:
        """Delete all that the record has of a job."""
        with self._transaction():
            self._delete(job, ("specs", "id"), ("batches", "first"), ("progress", "task"), ("output", "task"))
            self._query("DELETE FROM requests WHERE job = ?", (job,))
            self._query("DELETE FROM jobs WHERE id = ?", (job,))

    def _write_work(self, changes: Changes) -> None:
        # sqlite3 looks for an adapter for bytes, which takes as long as the insert, but not for a bytearray.
        pack, query = self._pack, self._query
        for job in changes.jobs:
            fields = int(not job.listed), bytearray(pack(job)), job.id
            query("UPDATE jobs SET live = 1, removed = ?, row = ? WHERE id = ?", fields)
        for id, spec in changes.specs.items():
            if spec:
                query("INSERT OR REPLACE INTO specs VALUES (?, ?)", (id, pack(spec)))
            else:
                query("DELETE FROM specs WHERE id = ?", (id,))
        if changes.tasks:
            rows = [(row[0], row[_LIFE], bytearray(pack(row))) for row in changes.tasks]
            self._many("INSERT OR REPLACE INTO progress VALUES (?, ?, ?)", rows)
        for first, batch in changes.batches.items():
            if batch:
                values = first, len(batch.calls), batch.order, batch.submitted, bytearray(pack(batch.calls))
                query("INSERT INTO batches VALUES (?, ?, ?, ?, ?)", values)
            else:
                self._batches.clear()
                end = "?1 + ?2 * (SELECT size FROM batches WHERE first = ?1)"
                query(f"DELETE FROM progress WHERE task >= ?1 AND task < {end}", (first, STEP))
                query("DELETE FROM batches WHERE first = ?", (first,))

    def _write_news(self, changes: Changes, printed: Sequence[Printed]) -> None:
        pack, query = self._pack, self._query
        for name, node in changes.nodes.items():
            if node:
                query("INSERT INTO nodes VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET row = ?2", (name, pack(node)))
            else:
                query("DELETE FROM nodes WHERE name = ?", (name,))
        if printed:
            self._many("INSERT OR IGNORE INTO output VALUES (NULL, ?, ?, ?, ?, ?)", printed)
        for notice in changes.notices:
            serial = query("INSERT INTO notices VALUES (NULL, ?)", (pack(notice),)).lastrowid or 0
            query("DELETE FROM notices WHERE serial <= ?", (serial - _NOTICES_KEPT,))

    def _delete(self, job: int, *tables: tuple[str, str]) -> None:
        self._batches.clear()
        for table, column in tables:
            self._query(f"DELETE FROM {table} WHERE {column} BETWEEN ? AND ?", span(job))

    # Only the head reads these.

    def is_borrowed(self, job: int) -> bool:
        """Say whether a job that has not been removed shares results with this one."""
        return any(job in row.borrows for row in self.jobs())

    def with_token(self, token: str) -> JobRow | None:
        return self._job_where("token = ?", token)

    def job_count(self) -> int:
        return int(self._query("SELECT count(*) FROM jobs WHERE NOT removed").fetchone()[0])

    def live_jobs(self) -> list[JobRow]:
        """List the jobs that a new head has to look at."""
        rows = self._query("SELECT row FROM jobs WHERE live OR removed ORDER BY id").fetchall()
        return [unpack(row, JobRow) for (row,) in rows]

    def live_batches(self, job: JobRow) -> list[tuple[int, int]]:
        """Give the order and first task of each batch with a task that was in the last head's memory."""
        at_rest = "SELECT count(*) FROM progress WHERE task >= first AND task < first + size * ? AND life != ?"
        query = f"SELECT place, first FROM batches WHERE first BETWEEN ? AND ? AND size > ({at_rest})"
        return self._query(query, (task_id(job.id, 1), task_id(job.id, job.fed), STEP, IN_MEMORY)).fetchall()

    @contextlib.contextmanager
    def _transaction(self, flushed: bool = False) -> Iterator[None]:
        """Run a transaction. A flushed one is on the disk itself when it ends."""
        if flushed:
            self._query("PRAGMA synchronous = FULL")
        try:
            self._query("BEGIN")
            yield
            self._query("COMMIT")
        finally:
            if self._connection.in_transaction:
                self._query("ROLLBACK")
            if flushed:
                self._query("PRAGMA synchronous = NORMAL")

"""Writes the record, which only the head does. Each method is one transaction.

A turn is not flushed to the disk, which would cost more than a short task. It survives a crash of the head, but a power
cut may take the last few. Only what cannot be made up for is flushed: a sealed job, a new head's epoch, and how far a
submitter has landed.

Deleting from SQLite needs room too, so a record that had filled its disk could never be emptied. `fit` therefore sets
SQLite's own page limit short of that, and large deletions go in small steps.

`status` must not read every job that there has ever been, so finished jobs are archived and summed up in `tallies`.
"""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from clusterctl.base.files import free_bytes, size_of
from clusterctl.core.rows import IN_MEMORY, Changes, JobRow, Progress
from clusterctl.protocol.cache import KEY_CHARACTERS
from clusterctl.protocol.codec import packer
from clusterctl.protocol.ids import STEP, job_of, task_id
from clusterctl.protocol.node import Printed
from clusterctl.protocol.stored import KEYED
from clusterctl.record.database import ADD_BORROW, ADD_TO_TALLY
from clusterctl.record.reader import Record, name_bytes, span

_NOTICES_KEPT = 2000
# Each table has the column that tells a row's job, the one with its data, and how many rows are deleted in a step.
_LARGE_TABLES = {
    "output": ("task", "data", 256),
    "batches": ("first", "calls", 16),
    "progress": ("task", "row", 2000),
    "specs": ("id", "spec", 256),
    "deliveries": ("task", "tree", 2000),
    "keyed": ("task", "key", 2000),
}
# A step is short enough for the heartbeat to go on, and fits in the reserve of a full disk.
_PAGES_PER_STEP = 128
_MOST_PAGES = (1 << 31) - 1
_NO_TASKS = (0, 0, 0)
_LIFE = Progress._fields.index("life")


class Journal(Record):
    """The journal is the head's own connection to the record, and is also the storage that the core reads."""

    _OUTERMOST = "NOT nested"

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
            row = job.id, name_bytes(job.name), job.token, not job.listed, self._pack(job), bool(job.parent)
            self._query("INSERT INTO jobs VALUES (?, ?, ?, 1, ?, ?, ?, 1e999)", row)
            self._query("INSERT INTO requests VALUES (?, ?)", (job.id, request))
            self._query("UPDATE counters SET jobs = ?", (job.id,))

    def write(self, changes: Changes, printed: Sequence[Printed]) -> None:
        """Record one turn. If it has sealed a job, it is on the disk itself when this returns."""
        if changes.durable:
            with self._transaction(flushed=True):
                self._write_work(changes)
                self._write_news(changes, printed)
                self._many(ADD_BORROW, [(lender, job.id) for job in changes.jobs for lender in job.borrows])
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

    def add_delivery(
        self, task: int, tree: str, size: int, submitter: str, is_checkpoint: bool = False, flushed: bool = False
    ) -> None:
        """Record what a task has written, unless that is a repeat. A checkpoint replaces the task's last one."""
        with self._transaction(flushed):
            if is_checkpoint:
                self._query("DELETE FROM deliveries WHERE task = ? AND is_checkpoint AND tree != ?", (task, tree))
            row = job_of(task), task, tree, size, submitter, is_checkpoint
            self._query("INSERT OR IGNORE INTO deliveries VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)

    def replace_delivery(self, serial: int, tree: str, size: int) -> None:
        """Have a delivery list other changes, or with no tree drop it."""
        with self._transaction():
            if tree:
                self._query(
                    "UPDATE OR REPLACE deliveries SET tree = ?, size = ? WHERE serial = ?", (tree, size, serial)
                )
            else:
                self._query("DELETE FROM deliveries WHERE serial = ?", (serial,))

    def mark_landed(self, job: int, submitter: str, serial: int) -> None:
        with self._transaction(flushed=True):  # Or a file that the user then deletes would come back.
            serial = max(serial, self.landed(job, submitter))
            self._query("INSERT OR REPLACE INTO landed VALUES (?, ?, ?)", (job, submitter, serial))

    def archive(self, job: int, freed: bool = False) -> None:
        """Note that the next head need not look at this job. With `freed`, none of its tasks is left."""
        with self._transaction():
            row = self.job(job)
            assert row is not None
            self._query("UPDATE jobs SET live = 0, finished = ? WHERE id = ?", (row.finished, job))
            self._set_tally(job, row.counts[2:] if row.listed else _NO_TASKS)
            if freed:
                self._batches.clear()
                for table in "specs", "batches", "progress":
                    self._query(f"DELETE FROM {table} WHERE {_LARGE_TABLES[table][0]} BETWEEN ? AND ?", span(job))

    def purge(self, job: int) -> bool:
        """Delete some more of what the record has of a job, and say whether that was all."""
        with self._transaction():
            # Without its batch a task does not exist, while without its progress it would be waiting.
            if not all(self._delete_some(job, table) for table in _LARGE_TABLES):
                return False
            lenders = row.borrows if (row := self.job(job)) else ()
            self._many("DELETE FROM borrows WHERE lender = ? AND job = ?", [(lender, job) for lender in lenders])
            self._query("DELETE FROM requests WHERE job = ?", (job,))
            self._query("DELETE FROM landed WHERE job = ?", (job,))
            self._query("DELETE FROM jobs WHERE id = ?", (job,))
            self._set_tally(job, _NO_TASKS)
            self._query("DELETE FROM tallies WHERE job = ?", (job,))
            return True

    def purge_output(self, job: int) -> bool:
        """Delete some more of what a job's tasks have printed, and say whether that was all."""
        with self._transaction():
            return self._delete_some(job, "output")

    # The disk.

    def shrink(self) -> bool:
        """Give some of the file's unused pages back to the disk, and say whether that was all."""
        before = self._pragma("freelist_count")
        self._connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_PER_STEP})")
        if 0 < self._pragma("freelist_count") < before:
            return False
        self.checkpoint()
        return True

    def checkpoint(self) -> None:
        """Move the write-ahead log into the file, which also frees what a failed transaction took."""
        patience = self._pragma("busy_timeout")
        self._query("PRAGMA busy_timeout = 0")  # A reader, such as a backup, must not hold up the head.
        try:
            self._query("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self._query(f"PRAGMA busy_timeout = {patience}")

    def fit(self, reserve: int) -> None:
        """Keep the record from taking the last of its disk, without which nothing could even be deleted from it."""
        if path := self._query("PRAGMA database_list").fetchone()[2]:
            page = self._pragma("page_size")
            # Each page goes to the log first, and so does each unused one that is filled again.
            room = max(0, free_bytes(Path(path)) - reserve - page * self._pragma("freelist_count")) // 2
            self._query(f"PRAGMA max_page_count = {min(_MOST_PAGES, (size_of(Path(path)) + room) // page + 1)}")

    def weight(self, job: int) -> int:
        """Count the bytes that the record has of a job."""
        size = len(self.request(job))
        for table, (key, data, _) in _LARGE_TABLES.items():
            query = f"SELECT total(length({data})) FROM {table} WHERE {key} BETWEEN ? AND ?"
            size += self._number(query, *span(job))
        return size

    def _set_tally(self, job: int, counts: Sequence[int]) -> None:
        self._query(ADD_TO_TALLY, (job, *(new - old for new, old in zip(counts, self.tally(job), strict=True))))

    def _pragma(self, name: str) -> int:
        return self._number(f"PRAGMA {name}")

    def _delete_some(self, job: int, table: str) -> bool:
        self._batches.clear()
        key, _, most = _LARGE_TABLES[table]
        rows = f"SELECT rowid FROM {table} WHERE {key} BETWEEN ? AND ? LIMIT {most}"
        return self._query(f"DELETE FROM {table} WHERE rowid IN ({rows})", span(job)).rowcount < most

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
            keyed = [(each.data[:KEY_CHARACTERS], *each[:3]) for each in printed if each.stream == KEYED]
            self._many("INSERT OR REPLACE INTO keyed VALUES (?, ?, ?, ?)", keyed)
        for notice in changes.notices:
            serial = query("INSERT INTO notices VALUES (NULL, ?)", (pack(notice),)).lastrowid or 0
            query("DELETE FROM notices WHERE serial <= ?", (serial - _NOTICES_KEPT,))

    # Only the head reads these.

    def is_borrowed(self, job: int) -> bool:
        """Say whether a job that has not been removed shares results with this one."""
        query = "SELECT 1 FROM borrows JOIN jobs ON id = job WHERE lender = ? AND NOT removed"
        return bool(self._number(f"{query} LIMIT 1", job))

    def with_token(self, token: str) -> JobRow | None:
        return self._job_where("token = ?", token)

    def tally(self, job: int) -> Sequence[int]:
        """Count the done, failed and cancelled tasks that a job had when it was archived, or with 0, that all had."""
        return self._query("SELECT done, failed, cancelled FROM tallies WHERE job = ?", (job,)).fetchone() or _NO_TASKS

    def archived_jobs(self, last: int) -> list[JobRow]:
        """Give the last few archived jobs that no task opened."""
        query = "SELECT row FROM jobs WHERE NOT nested AND NOT live AND NOT removed ORDER BY id DESC LIMIT ?"
        return self._jobs(query, last)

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

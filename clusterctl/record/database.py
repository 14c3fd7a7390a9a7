"""The format of the record's SQLite file, and opening one without harm.

Every later release must open a record (`tests/record/format*`). Its blobs are named tuples in msgpack, to which a field
is only ever added at the end, and a head adds the tables that an older record lacks. A record that is damaged or from a
newer release is refused and left as it is.

Checking the whole file at each start would take longer as history grows. So it is checked only after a crash, or if
something else has written to it: a head that closes it notes its stamp in `record.closed`.
"""

import contextlib
import math
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clusterctl.base.files import exists, flush, remove, replacing, stamp
from clusterctl.core.rows import JobRow
from clusterctl.errors import ClusterUnavailable
from clusterctl.protocol.codec import Malformed, pack, unpack

# Format 2 adds the table `borrows`, and format 3 what follows. Both add fields with defaults to the blobs.
FORMAT = 3
_CLOSED = ".closed"
_CLOCK_STEP_SECONDS = 2
_APPLICATION = 0x636C6374

# Each blob is one of the named tuples of `core.rows` or `protocol.stored`, as msgpack.
_BORROWS = "CREATE TABLE borrows (lender INTEGER, job INTEGER, PRIMARY KEY (lender, job)) WITHOUT ROWID"
# The deliveries are what tasks have written for a submitter that is away, and `landed` how far each machine has them.
# The rest spares a head from reading all jobs. A job's `finished` and its tally are as of when it was last archived.
# The tally of job 0 is the sum of the others.
_FORMAT_3 = """
CREATE TABLE deliveries (
    serial INTEGER PRIMARY KEY AUTOINCREMENT, job INTEGER, task INTEGER, tree TEXT, size INTEGER, submitter TEXT,
    is_checkpoint INTEGER, UNIQUE (task, tree)
);
CREATE INDEX deliveries_by_job ON deliveries (job, serial);
CREATE TABLE landed (job INTEGER, submitter TEXT, serial INTEGER, PRIMARY KEY (job, submitter)) WITHOUT ROWID;
CREATE TABLE keyed (key BLOB PRIMARY KEY, task INTEGER, run INTEGER, part INTEGER);
CREATE INDEX keyed_by_task ON keyed (task);
CREATE TABLE tallies (job INTEGER PRIMARY KEY, done INTEGER, failed INTEGER, cancelled INTEGER);
ALTER TABLE jobs ADD COLUMN nested INTEGER DEFAULT 0;
ALTER TABLE jobs ADD COLUMN finished REAL DEFAULT 1e999;
CREATE INDEX outermost ON jobs (id) WHERE NOT nested;
CREATE INDEX names ON jobs (name) WHERE NOT nested;
CREATE INDEX finishes ON jobs (finished) WHERE NOT nested;
"""
ADD_BORROW = "INSERT OR IGNORE INTO borrows VALUES (?, ?)"
ADD_TO_TALLY = """INSERT INTO tallies VALUES (?1, ?2, ?3, ?4), (0, ?2, ?3, ?4) ON CONFLICT (job)
    DO UPDATE SET done = done + ?2, failed = failed + ?3, cancelled = cancelled + ?4"""
_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
{_BORROWS};
CREATE TABLE counters (epoch INTEGER, calls INTEGER, jobs INTEGER);
INSERT INTO counters VALUES (0, 0, 0);
CREATE TABLE jobs (id INTEGER PRIMARY KEY, name BLOB, token TEXT, live INTEGER, removed INTEGER, row BLOB);
CREATE INDEX tokens ON jobs (token);
CREATE TABLE requests (job INTEGER PRIMARY KEY, request BLOB);
CREATE TABLE specs (id INTEGER PRIMARY KEY, spec BLOB);
CREATE TABLE batches (first INTEGER PRIMARY KEY, size INTEGER, place INTEGER, submitted REAL, calls BLOB);
CREATE TABLE progress (task INTEGER PRIMARY KEY, life INTEGER, row BLOB);
CREATE TABLE nodes (name TEXT PRIMARY KEY, row BLOB);
CREATE TABLE notices (serial INTEGER PRIMARY KEY, row BLOB);
CREATE TABLE output (
    serial INTEGER PRIMARY KEY AUTOINCREMENT, task INTEGER, run INTEGER, part INTEGER, stream INTEGER, data BLOB,
    UNIQUE (task, run, part)
);
{_FORMAT_3}
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Unreadable(ClusterUnavailable):
    """The record is damaged, or from a newer release."""

    def __init__(self, path: Path, problem: str) -> None:
        advice = "It has been left as it is. To start afresh, move its folder away or choose another --cluster."
        super().__init__(f"the record {path} {problem}\n{advice}")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, Malformed) as error:
        if re.fullmatch("SQLITE_IOERR_.*LOCK", getattr(error, "sqlite_errorname", "")):
            advice = "Set CLUSTERCTL_HOME to a folder on a local disk."
            raise ClusterUnavailable(f"{path} is on a disk without locks, which SQLite needs\n{advice}") from None
        trouble = "cannot be used" if isinstance(error, sqlite3.OperationalError) else "is damaged"
        raise Unreadable(path, f"{trouble}: {error}") from None


def open_to_read(path: Path) -> sqlite3.Connection:
    """A missing record reads as an empty one."""
    with reading(path):
        if not exists(path):
            return in_memory()
        # SQLite would otherwise make files beside it, which a full or unwritable disk does not allow.
        settled = not os.path.exists(f"{path}-wal") and not os.access(path.parent, os.W_OK)
        database = _connect(f"{path.absolute().as_uri()}?{'immutable=1' if settled else 'mode=ro'}")
        application, version = _pragma(database, "application_id"), _pragma(database, "user_version")
        if application != _APPLICATION or version > FORMAT:
            database.close()
            newer = f"has format {version}, from a newer clusterctl; this one reads format {FORMAT}"
            raise Unreadable(path, newer if application == _APPLICATION else "is damaged: it is not a record")
        return database


def open_to_write(path: Path) -> sqlite3.Connection:
    with reading(path):
        if exists(path):
            with contextlib.closing(open_to_read(path)) as database:
                verdict = "ok" if _was_closed(path) else _pragma(database, "quick_check(1)")
                if verdict != "ok":
                    raise sqlite3.DatabaseError(" ".join(verdict.split()))
        else:
            _create(path)
        remove(path.with_suffix(_CLOSED))
        database = _connect(path.absolute().as_uri())
        database.execute("PRAGMA journal_mode = WAL")
        _migrate(database)
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute("PRAGMA secure_delete = OFF")  # Some builds would write every finished call a second time.
        database.execute("PRAGMA journal_size_limit = 16777216")
        return database


def note_closed(path: Path) -> None:
    """Spare the next head from checking the whole record, unless something writes to it meanwhile."""
    earlier = path.stat().st_mtime - _CLOCK_STEP_SECONDS
    os.utime(path, (earlier, earlier))  # Or a write in the same step of the disk's clock would not show.
    with replacing(path.with_suffix(_CLOSED), flushed=False) as file:
        file.write(pack(stamp(path)))


def _was_closed(path: Path) -> bool:
    try:
        return path.with_suffix(_CLOSED).read_bytes() == pack(stamp(path))
    except OSError:
        return False


def in_memory() -> sqlite3.Connection:
    database = _connect(":memory:")
    database.executescript(_SCHEMA)
    return database


def _migrate(database: sqlite3.Connection) -> None:
    """Bring an earlier record up to date."""
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'borrows'").fetchone():
        jobs = [unpack(row, JobRow) for (row,) in database.execute("SELECT row FROM jobs").fetchall()]
        database.execute("BEGIN")
        database.execute(_BORROWS)
        database.executemany(ADD_BORROW, [(lender, job.id) for job in jobs for lender in job.borrows])
        database.execute("COMMIT")
    if _pragma(database, "user_version") < FORMAT:
        database.executescript(f"BEGIN; {_FORMAT_3}; PRAGMA user_version = {FORMAT}")
        for row, live in database.execute("SELECT row, live FROM jobs").fetchall():
            job = unpack(row, JobRow)
            columns = bool(job.parent), math.inf if live else job.finished, job.id
            database.execute("UPDATE jobs SET nested = ?, finished = ? WHERE id = ?", columns)
            if job.listed and not live:
                database.execute(ADD_TO_TALLY, (job.id, *job.counts[2:]))
        database.execute("COMMIT")
    if not _pragma(database, "auto_vacuum"):
        # Only a file that was written with this setting can shrink. Without room for a copy, the next head tries again.
        with contextlib.suppress(sqlite3.OperationalError):
            database.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
        with contextlib.suppress(sqlite3.OperationalError):
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _create(path: Path) -> None:
    """Make a record under another name at first, so that one without its tables can only be a damaged one."""
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    partial.touch(0o600)
    with contextlib.closing(_connect(partial.absolute().as_uri())) as database:
        database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {_SCHEMA}")
    flush([partial])
    partial.replace(path)


def _connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, uri=True, isolation_level=None, timeout=10)


def _pragma(database: sqlite3.Connection, name: str) -> Any:
    return database.execute(f"PRAGMA {name}").fetchone()[0]

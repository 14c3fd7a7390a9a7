"""What all sources of a job's inputs share: their form, their limits, and reading within those.

An input may be endless, as `yes |` is, or unpack to more than fits in memory. So its rows are counted roughly while its
bytes are read, and it is refused as soon as they are certainly too many. The exact count follows in `inputs.py`.
"""

import contextlib
import gzip
import io
import json
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from clusterctl.base.limits import CELL_BYTES, CHUNK_BYTES, GIB, MIB, STREAM_BYTES, TASKS_PER_JOB
from clusterctl.errors import InvalidRequest

NUL_SEPARATED = "nul"
GZIP = b"\x1f\x8b"
# A header and titles are no tasks. The exact count is checked once the rows have been read.
_SPARE_ROWS = 100
# These match what begins a row, in each format that may be endless. NUL counts as blank, for the sake of UTF-16.
_FILLED_LINE = re.compile(rb"\n[ \t\r\0]*[^\s\0]")
_ROW_STARTS = {"jsonl": re.compile(rb"\n[^\s\0\]}]"), NUL_SEPARATED: re.compile(rb"\0[^\0]")}
# UTF-32 takes this many bytes for a character that is one byte in a cell.
_WIDEST_ENCODING = 4

# A cell is text as it was written, or any JSON value from JSON Lines.
Cell = Any

# Reading a cell as a type that it does not have raises one of these.
MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)


class _Absent(str):
    """Empty text, to everything but the code that needs to tell the difference."""


# The cell of a JSON Lines row that lacks the key.
ABSENT = _Absent()


class Source(NamedTuple):
    """A file, a `--grid` or a `:::` group, held column by column."""

    origin: str
    columns: tuple[str, ...]  # Bare items have none, nor has a table without a header.
    cells: Sequence[Sequence[Cell]]
    lines: Sequence[int] = ()  # Each row starts on this line, if the source has lines.
    typed: bool = False  # The cells are JSON values.
    separator: str = ""  # Only a table has this and the next.
    decimal_mark: str = ""
    notices: Sequence[str] = ()
    header_line: int = 0  # The line of a table that was taken for its header.
    linked: bool = False  # Its rows go with those of the source before it, and do not multiply them.

    @property
    def size(self) -> int:
        return len(self.cells[0]) if self.cells else 0

    def place(self, row: int, column: int) -> str:
        """Say where a cell is, for the start of a message."""
        if not self.lines:
            noun = "value" if self.columns else "item"
            return self.origin if self.size == 1 else f"{self.origin}, {noun} {row + 1}"
        line = f"{self.origin}, line {self.lines[row]}"
        if not self.columns and len(self.cells) == 1:
            return line
        return f"{line}, column {self.columns[column] if self.columns else column + 1}"


def check_count(origin: str, tasks: int) -> None:
    if tasks > TASKS_PER_JOB:
        raise too_many(f"{origin}: {tasks:,} tasks")


def too_many(what: str) -> InvalidRequest:
    return InvalidRequest(
        f"{what} are more than the {TASKS_PER_JOB:,} that a job may have\n"
        "Split it into several jobs, or give each task more to do."
    )


def oversized(place: str) -> InvalidRequest:
    return InvalidRequest(
        f"{place}: a cell is larger than the limit of {CELL_BYTES // MIB} MiB\n"
        "Look for a quote that is never closed, or put the data in a file and pass its name."
    )


def is_oversized(text: str) -> bool:
    return len(text) > CELL_BYTES // 4 and len(text.encode(errors="replace")) > CELL_BYTES


def is_readable(read: Callable[[str], object], text: str) -> bool:
    try:
        read(text)
    except MISFITS:
        return False
    return True


def cell_text(cell: Cell) -> str:
    """Return a cell as a command gets it. JSON's null is empty, and its other values are spelled as JSON."""
    if isinstance(cell, str):
        return cell
    return "" if cell is None else json.dumps(cell, ensure_ascii=False)


def excerpt(cell: Cell) -> str:
    """Return a cell as a message shows it: quoted, on one line, and short."""
    shown = repr(cell)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."


def origin_of(path: str) -> str:
    """Name a file in messages."""
    return "stdin" if path == "-" else path


@contextlib.contextmanager
def opened(path: str) -> Iterator[io.BufferedReader]:
    """Open a file, or with `-` stdin. A failure to read it is the request's fault."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            yield file
    except OSError as error:
        raise InvalidRequest(f"cannot read {origin_of(path)}: {error.strerror}") from None


def read_path(path: str, format: str) -> bytes:
    """Read a file, a pipe, or with `-` stdin, unpacking it if it is compressed with gzip."""
    origin = origin_of(path)
    with opened(path) as file:
        if file.peek(2).startswith(GZIP):
            try:
                return _spooled(origin, gzip.GzipFile(fileobj=file), format)
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise InvalidRequest(f"{origin}: the compressed data is damaged or cut short: {error}") from None
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return _spooled(origin, file, format)
        start = file.tell()
        for _ in _checked_chunks(origin, file, format):  # Refuse a file that is too large before it is in memory.
            pass
        file.seek(start)
        return file.read()


def bounded(origin: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Pass on the chunks of something whose size cannot be known beforehand, up to the limit."""
    size = 0
    for chunk in chunks:
        if (size := size + len(chunk)) > STREAM_BYTES:
            raise InvalidRequest(
                f"{origin}: it is more than the {STREAM_BYTES // GIB} GiB that can be piped in or unpacked\n"
                "If it has an end, save it as a plain file first."
            )
        yield chunk


def _spooled(origin: str, file: io.BufferedIOBase, format: str) -> bytes:
    """Read a stream by way of a temporary file, so that an endless one is refused before it fills memory."""
    import tempfile  # Most jobs read no pipe, and should not wait for this.

    spool: IO[bytes]
    with tempfile.SpooledTemporaryFile(16 * CHUNK_BYTES) as spool:
        for chunk in bounded(origin, _checked_chunks(origin, file, format)):
            spool.write(chunk)
        spool.seek(0)
        return spool.read()


def _checked_chunks(origin: str, file: io.BufferedIOBase, format: str) -> Iterator[bytes]:
    """Stop as soon as there are certainly too many rows, or an item is certainly too long."""
    starts = _ROW_STARTS.get(format, _FILLED_LINE)
    ends = (b"\0",) if format == NUL_SEPARATED else (b"\n", b"\r")
    rows = unended = 0  # The second counts the bytes since a row last ended.
    in_quotes, last = False, b""
    while chunk := file.read(CHUNK_BYTES):
        text = chunk
        if format in ("csv", "tsv"):  # A line break between quotes does not end a row.
            parts = chunk.split(b'"')
            text = b'"'.join(parts[1::2] if in_quotes else parts[::2])
            if len(parts) % 2 == 0:
                in_quotes = not in_quotes
        if format != "xlsx" and (rows := rows + len(starts.findall(last + text))) > TASKS_PER_JOB + _SPARE_ROWS:
            raise too_many(f"{origin}: its rows")
        end = max(map(chunk.rfind, ends))
        unended = unended + len(chunk) if end < 0 else len(chunk) - end
        if format in ("lines", NUL_SEPARATED) and unended > _WIDEST_ENCODING * CELL_BYTES:
            raise oversized(origin)
        last = text[-1:]
        yield chunk

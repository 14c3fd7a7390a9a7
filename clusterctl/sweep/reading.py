"""Getting the bytes of a source of inputs, in bounded memory until it is known to be within the limits."""

import gzip
import io
import os
import re
import stat
import zlib
from collections.abc import Iterator
from typing import IO

from clusterctl.base.limits import CELL_BYTES, CHUNK_BYTES, GIB, STREAM_BYTES, TASKS_PER_JOB
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.sources import oversized, too_many

NUL_SEPARATED = "nul"
_GZIP = b"\x1f\x8b"
# A header and titles are no tasks. The exact count is checked once the rows have been read.
_SPARE_ROWS = 100
# What begins a row, in each format that may be endless. NUL counts as blank, for the sake of UTF-16.
_FILLED_LINE = re.compile(rb"\n[ \t\r\0]*[^\s\0]")
_ROW_STARTS = {"jsonl": re.compile(rb"\n[^\s\0\]}]"), NUL_SEPARATED: re.compile(rb"\0[^\0]")}
# UTF-32 takes this many bytes for a character that is one byte in a cell.
_WIDEST_ENCODING = 4


def read_path(path: str, format: str) -> bytes:
    """Read a file, a pipe, or with `-` stdin, unpacking it if it is compressed with gzip."""
    origin = "stdin" if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            if file.peek(2).startswith(_GZIP):
                return _spooled(origin, gzip.GzipFile(fileobj=file), format)
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return _spooled(origin, file, format)
            start = file.tell()
            for _ in _checked_chunks(origin, file, format):
                pass
            file.seek(start)
            return file.read()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidRequest(f"{origin}: the compressed data is damaged or cut short: {error}") from None
    except OSError as error:
        raise InvalidRequest(f"cannot read {origin}: {error.strerror}") from None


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
    import tempfile  # Most jobs read no pipe, and should not wait for this.

    spool: IO[bytes]
    with tempfile.SpooledTemporaryFile(16 * CHUNK_BYTES) as spool:
        for chunk in bounded(origin, _checked_chunks(origin, file, format)):
            spool.write(chunk)
        spool.seek(0)
        return spool.read()


def _checked_chunks(origin: str, file: io.BufferedIOBase, format: str) -> Iterator[bytes]:
    """Stop as soon as there are certainly too many rows, or an item is certainly too long."""
    starts, ends = _ROW_STARTS.get(format, _FILLED_LINE), (b"\0",) if format == NUL_SEPARATED else (b"\n", b"\r")
    rows = unended = 0
    quoted, last = False, b""
    while chunk := file.read(CHUNK_BYTES):
        text = chunk
        if format in ("csv", "tsv"):  # A line break between quotes does not end a row.
            parts = chunk.split(b'"')
            text, quoted = b'"'.join(parts[quoted::2]), quoted != (len(parts) % 2 == 0)
        if format != "xlsx" and (rows := rows + len(starts.findall(last + text))) > TASKS_PER_JOB + _SPARE_ROWS:
            raise too_many(f"{origin}: its rows")
        end = max(map(chunk.rfind, ends))
        unended = unended + len(chunk) if end < 0 else len(chunk) - end
        if format in ("lines", NUL_SEPARATED) and unended > _WIDEST_ENCODING * CELL_BYTES:
            raise oversized(origin)
        last = text[-1:]
        yield chunk

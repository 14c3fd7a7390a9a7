"""A stream is an input that need have no end: the rows of `--follow`, or the blocks of `--pipe`.

Other jobs check every row before any runs. Here each row is read and planned as if it were the only one, so what
becomes of it never depends on which rows happened to arrive with it, and nothing is remembered of those before.
"""

import codecs
import contextlib
import fcntl
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from clusterctl.base import system
from clusterctl.base.limits import CELL_BYTES, GIB, KIB, MIB, STREAM_BYTES
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.eachfiles import read_null_separated, read_source
from clusterctl.sweep.inputs import Inputs, check_options, check_source, format_for, no_rows
from clusterctl.sweep.request import Sources
from clusterctl.sweep.sources import ABSENT, GZIP, NUL_SEPARATED, Source, oversized

# A grid whose name begins with `_` is not appended to a command.
_BLOCK_COLUMN = "_block"
_READ_BYTES = 64 * KIB
# If this many rows cannot be read before any can, it is the format that is wrong.
_BAD_FIRST_ROWS = 100
# These cannot be cut into lines before they are decoded.
_WHOLE_FILE_MARKS = GZIP, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


class Arrival(NamedTuple):
    """What has come for one task."""

    row: Source | None
    problem: str = ""  # Why there is no row.
    block: bytes = b""


class InputStream:
    """Making one of these waits for the first row, which says what the columns are."""

    def __init__(self, sources: Sources) -> None:
        path = sources.each[0] if sources.follow else "-"
        origin = "stdin" if path == "-" else path
        arrivals = _rows(path, origin, sources) if sources.follow else _blocks(sources.block)
        first: list[Arrival] = []
        for arrival in itertools.islice(arrivals, _BAD_FIRST_ROWS):
            first.append(arrival)
            if arrival.row:
                break
        if first and not first[-1].row:
            raise InvalidRequest(first[0].problem)
        if not first and not sources.allow_empty:
            raise no_rows(origin) if sources.follow else no_rows(origin, "is empty")
        row = (first[-1].row if first else None) or Source(origin, (), [[]])
        self.is_empty = not first
        self.shape = Inputs([row._replace(cells=[[] for _ in row.cells])])  # The columns, without rows.
        self._arrivals = itertools.chain(first, arrivals)

    def __iter__(self) -> Iterator[Arrival]:
        return self._arrivals


@contextlib.contextmanager
def _opened(path: str) -> Iterator[io.BufferedReader]:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            yield file
    except OSError as error:
        raise InvalidRequest(f"cannot read {'stdin' if path == '-' else path}: {error.strerror}") from None


def _blocks(size: int) -> Iterator[Arrival]:
    """Cut stdin into blocks of that size, each with the rest of its last line."""
    with _opened("-") as file:
        if system.LINUX:  # In a wider pipe, the producer goes on while a block is being sent.
            with contextlib.suppress(OSError):
                fcntl.fcntl(file, fcntl.F_SETPIPE_SZ, MIB)
        for number, block in enumerate(iter(lambda: file.read(size), b""), start=1):
            rest = b"" if block.endswith(b"\n") else file.readline(STREAM_BYTES)
            if len(rest) == STREAM_BYTES:
                raise InvalidRequest(f"stdin: a line is longer than {STREAM_BYTES // GIB} GiB, and lines are not cut")
            yield Arrival(Source("stdin", (_BLOCK_COLUMN,), [[str(number)]]), block=block + rest)


def _rows(path: str, origin: str, sources: Sources) -> Iterator[Arrival]:
    check_options(sources.each, sources.each_format, sources.null, not sources.no_header)
    format = format_for(path, sources.each_format, sources.null)
    if format == "xlsx":
        raise InvalidRequest(f"--follow: {origin} is a workbook, which is read whole\nLeave out --follow.")
    has_header = format in ("csv", "tsv") and not sources.no_header
    header, first = b"", None
    with _opened(path) as file:
        if file.peek(2).startswith(_WHOLE_FILE_MARKS):
            raise InvalidRequest(f"--follow: {origin} is compressed, or UTF-16\nPipe it through zcat, or iconv.")
        for number, line in enumerate(_lines(file, b"\0" if sources.null else b"\n"), start=1):
            place = f"{origin}, line {number}"
            try:
                if line is None:
                    raise oversized(place)
                if has_header and not header:
                    header = line if line.strip() else b""
                elif (row := _row(origin, header + line, format, has_header)).size:
                    first = first or row
                    check_source(row := _with_columns_of(first, row, place)._replace(lines=[number]))
                    yield Arrival(row)
                elif has_header and line.strip(b' \t\r\n,;|"') and row.header_line != 1:
                    raise InvalidRequest(f"{place}: it does not fit the header")
            except InvalidRequest as error:
                yield Arrival(None, re.sub(rf"\A{re.escape(origin)}(, line [0-9]+)?", lambda _: place, str(error)))  # noqa: B023


def _lines(file: io.BufferedReader, end: bytes) -> Iterator[bytes | None]:
    """Give each line as soon as it is whole, and None for one that is too long to keep."""
    rest, is_too_long = b"", False
    while chunk := file.read1(_READ_BYTES):
        *lines, rest = (rest + chunk).split(end)
        for line in lines:
            yield None if is_too_long else line + end
            is_too_long = False
        if len(rest) > 2 * CELL_BYTES:
            rest, is_too_long = b"", True
    if rest or is_too_long:
        yield None if is_too_long else rest


def _row(origin: str, data: bytes, format: str, has_header: bool) -> Source:
    if format == NUL_SEPARATED:
        return read_null_separated(origin, data)
    return read_source(origin, data, format, has_header)


def _with_columns_of(first: Source, row: Source, place: str) -> Source:
    """The job's table has the first row's columns. A JSON object may lack some, or have them in another order."""
    if row.size > 1:
        raise InvalidRequest(f"{place}: it holds {row.size} rows\nGive each a line of its own.")
    if first.typed and first.columns and row.columns and set(row.columns) <= set(first.columns):
        cells = dict(zip(row.columns, row.cells, strict=True))
        return row._replace(columns=first.columns, cells=[cells.get(name, [ABSENT]) for name in first.columns])
    if (row.columns, len(row.cells)) != (first.columns, len(first.cells)):
        expected = ", ".join(first.columns) or f"{len(first.cells)} without a name"
        raise InvalidRequest(f"{place}: its columns are not those of the first row, which has {expected}")
    return row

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
from clusterctl.sweep.eachfiles import read_source
from clusterctl.sweep.inputs import Inputs, check_options, check_source, format_for, no_rows
from clusterctl.sweep.request import Sources
from clusterctl.sweep.sources import ABSENT, GZIP, Source, opened, origin_of, oversized

# A grid whose name begins with `_` is not appended to a command.
_BLOCK_COLUMN = "_block"
_READ_BYTES = 64 * KIB
# If this many rows cannot be read before any can, it is the format that is wrong.
_BAD_FIRST_ROWS = 100
# These cannot be cut into lines before they are decoded.
_WHOLE_FILE_MARKS = GZIP, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


class StreamItem(NamedTuple):
    """What has come for one task."""

    row: Source | None
    problem: str = ""  # Why there is no row.
    block: bytes = b""


class InputStream:
    """A stream's items. Making one waits for the first row, which says what the columns are."""

    def __init__(self, sources: Sources) -> None:
        path = sources.each[0] if sources.follow else "-"
        origin = origin_of(path)
        items = _rows(path, origin, sources) if sources.follow else _blocks(sources.block)
        first: list[StreamItem] = []
        for item in itertools.islice(items, _BAD_FIRST_ROWS):
            first.append(item)
            if item.row:
                break
        if first and not first[-1].row:
            raise InvalidRequest(first[0].problem)
        if not first and not sources.allow_empty:
            raise no_rows(origin) if sources.follow else no_rows(origin, "is empty")
        row = (first[-1].row if first else None) or Source(origin, (), [[]])
        self.is_empty = not first
        self.shape = Inputs([row._replace(cells=[[] for _ in row.cells])])  # The columns, without rows.
        self._items = itertools.chain(first, items)

    def __iter__(self) -> Iterator[StreamItem]:
        return self._items


def _blocks(size: int) -> Iterator[StreamItem]:
    """Cut stdin into blocks of that size, each with the rest of its last line."""
    with opened("-") as file:
        if system.LINUX:  # In a wider pipe, the producer goes on while a block is being sent.
            with contextlib.suppress(OSError):
                fcntl.fcntl(file, fcntl.F_SETPIPE_SZ, MIB)
        for number, block in enumerate(iter(lambda: file.read(size), b""), start=1):
            rest = b"" if block.endswith(b"\n") else file.readline(STREAM_BYTES)
            if len(rest) == STREAM_BYTES:
                raise InvalidRequest(f"stdin: a line is longer than {STREAM_BYTES // GIB} GiB, and lines are not cut")
            yield StreamItem(Source("stdin", (_BLOCK_COLUMN,), [[str(number)]]), block=block + rest)


def _rows(path: str, origin: str, sources: Sources) -> Iterator[StreamItem]:
    check_options(sources)
    format = format_for(path, sources)
    if format == "xlsx":
        raise InvalidRequest(f"--follow: {origin} is a workbook, which is read whole\nLeave out --follow.")
    has_header = format in ("csv", "tsv") and not sources.no_header
    header, first = b"", None
    with opened(path) as file:
        if file.peek(2).startswith(_WHOLE_FILE_MARKS):
            raise InvalidRequest(f"--follow: {origin} is compressed, or UTF-16\nPipe it through zcat, or iconv.")
        for number, line in enumerate(_lines(file, b"\0" if sources.null else b"\n"), start=1):
            place = f"{origin}, line {number}"
            try:
                if line is None:
                    raise oversized(place)
                if has_header and not header:
                    header = line if line.strip() else b""
                elif (row := read_source(origin, header + line, format, has_header=has_header)).size:
                    first = first or row
                    row = _with_columns_of(first, row, place)._replace(lines=[number])
                    check_source(row)
                    yield StreamItem(row)
                elif has_header and line.strip(b' \t\r\n,;|"') and row.header_line != 1:
                    raise InvalidRequest(f"{place}: it does not fit the header")
            except InvalidRequest as error:
                yield StreamItem(None, _placed(str(error), origin, place))


def _placed(problem: str, origin: str, place: str) -> str:
    """Begin a message with the row's place in the stream, rather than with its place in a file of one row."""
    return re.sub(rf"\A{re.escape(origin)}(, line [0-9]+)?", lambda _: place, problem)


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

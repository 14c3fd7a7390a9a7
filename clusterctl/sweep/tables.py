"""CSV and TSV as people save them: with any common separator, titles, blank rows or decimal commas.

Each separator is tried on a sample, and the one that makes the most regular table wins. `csv.Sniffer` goes by how often
characters occur, which titles and decimal commas mislead.

A guess never loses a row in silence. Text that is skipped above the header gets a notice, a row that looks like a
second header or a total runs with a notice, and a row that does not fit the header is refused with its line.
"""

import contextlib
import csv
import io
import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from clusterctl.base.limits import CELL_BYTES
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.numerals import decimal_mark, is_number
from clusterctl.sweep.sources import Source, oversized

# This is enough to see past any title, and little enough to try every separator on.
_SAMPLE_ROWS = 100
_SAMPLE_CHARACTERS = 4 * CELL_BYTES
# A longer run of narrow rows is data, not a title.
_TITLE_ROWS = 12

_NO_SEPARATOR = "\x1f"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)
_SECTION = re.compile(r'(?m)^"?(\[[^\W\d][\w .-]*\])"?[,;\t ]*$')


class _BadQuote(InvalidRequest):
    """Some quotes break the rules. In a TSV file they may just be text."""


class _Dialect(NamedTuple):
    """One way to split a table's text into cells."""

    separator: str
    quotes: bool = True
    padded: bool = False  # A space follows every separator.


class _SampleRow(NamedTuple):
    """A row of the sample, with the line on which it starts."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def last_line(self) -> int:
        return self.line + len(re.findall(r"\r\n?|\n", ",".join(self.cells)))


def read_table(origin: str, text: str, separators: str, *, has_header: bool = True) -> Source:
    """Read a table that has one of those separators, of which the first is the most likely."""
    csv.field_size_limit(CELL_BYTES)
    if hint := _EXCEL_HINT.match(text):
        separators, text = hint[1], text[hint.end() :]
    _refuse_sections(origin, text)
    dialect = _choose_dialect(text[:_SAMPLE_CHARACTERS], separators)
    read = _read if has_header else _read_without_header
    try:
        return read(origin, text, dialect)
    except _BadQuote:
        if dialect.separator != "\t":
            raise
        # Spreadsheets quote the cells of a TSV file, but most programs do not.
        return read(origin, text, dialect._replace(quotes=False))


def _refuse_sections(origin: str, text: str) -> None:
    """Refuse a file of several `[Sections]`, such as a sequencer's sample sheet. One alone is only a title."""
    if not re.match(r'(?:[\s,;]|#[^\r\n]*+)*+"?\[', text):
        return
    lines = re.split(r"\r\n?|\n", text)
    names = {number: found[1] for number, line in enumerate(lines, start=1) if (found := _SECTION.match(line))}
    filled = [number for number, line in enumerate(lines, start=1) if line.strip(",;\t ") and number not in names]
    if len(names) < 2 or not filled:
        return
    start = next((number for number, name in names.items() if name.lower().endswith("data]")), max(names))
    end = next((number for number in names if number > start), len(lines) + 1)
    rows = [number for number in filled if start < number < end]
    where = f"lines {rows[0]} to {rows[-1]}" if rows else "the lines"
    raise InvalidRequest(
        f"{origin}: it is not one table, but has the sections {', '.join(list(names.values())[:8])}\n"
        f"Save {where} under {names[start]} as a file of their own."
    )


def _rows(origin: str, text: str, dialect: _Dialect, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with the line on which it starts."""
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=dialect.separator,
        quoting=csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE,
        skipinitialspace=dialect.padded,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise oversized(f"{origin}, line {line}") from None
        cause = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
        raise _BadQuote(
            f'{origin}, line {line}: {cause}\nPut the whole cell in quotes, and write a quote inside it as "".'
        ) from None


def _sample(text: str, dialect: _Dialect) -> list[_SampleRow]:
    sample = []
    with contextlib.suppress(InvalidRequest):  # Reading in earnest will report it, if this is the right dialect.
        for line, cells in islice(_rows("", text[:_SAMPLE_CHARACTERS], dialect, strict=False), _SAMPLE_ROWS):
            sample.append(_SampleRow(line, cells))
    return sample


def _choose_dialect(text: str, separators: str) -> _Dialect:
    """Return the dialect that makes the most regular table. Of equals, the first separator wins."""
    dialects = [_Dialect(separator, padded=_is_padded(text, separator)) for separator in separators]
    scores = [_regularity(_sample(text, dialect)) for dialect in dialects]
    if any(max(scores)):
        ranks = [
            (any(score) and _explains_quotes(text, each), score) for each, score in zip(dialects, scores, strict=True)
        ]
        return dialects[ranks.index(max(ranks))]
    # The table has one column, then, in which a decimal comma needs no quotes.
    whole_lines = _sample(text, _Dialect(_NO_SEPARATOR))
    if all(is_number(row.cells[0]) for row in whole_lines[_header_index(whole_lines) + 1 :]):
        return _Dialect(_NO_SEPARATOR)
    return _Dialect(separators[0])


def _explains_quotes(text: str, dialect: _Dialect) -> bool:
    """Tell whether every quote belongs to a quoted cell, as it does in what a program wrote with that separator."""
    edge = re.escape(dialect.separator) + r"\r\n"
    return '"' not in re.sub(rf'(?<![^{edge}]) ?"(?:[^"]|"")*+"(?![^{edge}])', "", text)


def _is_padded(text: str, separator: str) -> bool:
    """Tell whether a space follows every separator outside quotes."""
    if f"{separator} " not in text:
        return False
    unquoted = re.sub(r'"[^"]*"', '""', text[: CELL_BYTES // 16])
    return f"{separator} " in unquoted and not re.search(rf'{re.escape(separator)}[^\s"]', unquoted)


def _regularity(sample: list[_SampleRow]) -> tuple[int, bool, int]:
    """Score a sample by the rows that fit its header, whether that comes first, and the cells that are numbers."""
    start = _header_index(sample)
    if not sample or len(sample[start].cells) < 2:
        return 0, False, 0
    header, body = sample[start].cells, [row.cells for row in sample[start + 1 :]]
    fitting = sum(_fits(cells, _width(header), len(header)) for cells in body)
    if start and fitting * 2 <= len(body):
        return 0, False, 0
    numbers = sum(is_number(cell) for cells in body for cell in cells)
    return max(1, 1 + 2 * fitting - len(body)), not start, numbers


def _width(cells: Sequence[str]) -> int:
    """Count the cells, without the empty ones at the end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _fits(cells: Sequence[str], least: int, most: int) -> bool:
    return len(cells) >= least and (len(cells) <= most or _width(cells) <= most)


def _header_index(sample: list[_SampleRow]) -> int:
    """Return which row is the header: the first, unless it and those after it are plainly a title or notes."""
    for index, row in enumerate(sample[1 : _TITLE_ROWS + 1], start=1):
        above, below = sample[:index], sample[index + 1 :]
        if not below or is_number(row.filled[0]):
            continue
        set_apart = row.line > above[-1].last_line + 1
        if all(_is_title(title, row, below, set_apart=set_apart) for title in above):
            return index
        if set_apart and _starts_numbers(above, row, below):
            return index
    return 0


def _is_title(row: _SampleRow, header: _SampleRow, below: list[_SampleRow], *, set_apart: bool) -> bool:
    """Tell whether a row is a title, a comment or a note, supposing that a later row is the header."""
    filled, columns = row.filled, len(header.filled)
    if header.filled[0].startswith("#") or header.filled[0].endswith(":") or any(map(is_number, header.filled[:2])):
        return False
    if filled[0].startswith("#") and (len(filled) != columns or " " in filled[0]):
        return True
    if len(filled) == 2 and filled[0].endswith(":"):
        return True
    if len(filled) >= columns or sum(len(other.cells) >= columns for other in below) * 2 <= len(below):
        return False
    if len(row.cells) >= columns and sum(len(other.filled) > len(filled) for other in below) * 2 <= len(below):
        return False  # A header with unnamed columns, in which only a few rows have a remark.
    return len(filled) == 1 or (len(filled) == 2 and (set_apart or columns > 3))


def _starts_numbers(above: list[_SampleRow], header: _SampleRow, below: list[_SampleRow]) -> bool:
    """Tell whether a row of names stands on top of a column of numbers, and nothing like them comes before it."""
    if any(map(is_number, header.filled)) or any(len(row.filled) > 2 for row in above):
        return False
    return any(
        name.strip().casefold() not in ("", "na", "n/a", "nan", "inf", "null", "none")
        and all(is_number("".join(row.cells[column : column + 1])) for row in below)
        and not any(is_number("".join(row.cells[column : column + 1])) for row in above)
        for column, name in enumerate(header.cells)
    )


def _read(origin: str, text: str, dialect: _Dialect) -> Source:
    sample = _sample(text, dialect)
    skipped = _header_index(sample)
    rows = islice(_rows(origin, text, dialect), skipped, None)
    header_line, header = next(rows, (0, []))
    if header and all(map(is_number, _SampleRow(header_line, header).filled)):
        raise InvalidRequest(
            f"{origin}, line {header_line}: the header has numbers where names should be\n"
            "Add a line that names the columns, or --no-header."
        )

    least, most = _width(header), len(header)
    lines, repeated = array("q"), 0
    body: list[list[str]] = [[] for _ in header]  # A list for each column takes half the memory of one for each row.
    for line, cells in rows:
        if len(cells) != most and not _fits(cells, least, most):
            raise _ragged(f"{origin}, line {line}", len(cells), f"the header on line {header_line}", least, dialect)
        if cells == header:
            repeated = repeated or line
        lines.append(line)
        for column, cell in zip(body, cells + [""] * (most - len(cells)), strict=False):
            column.append(cell)

    names, columns = [], []
    for number, (name, column) in enumerate(zip(header, body, strict=True), start=1):
        if name.strip() or any(map(str.strip, column)):
            names.append(name.strip() or f"column{number}")
            columns.append(column)
    notices = [f"{origin}: took line {header_line} as the header and skipped the text above it"] if skipped else []
    if repeated:  # Files that were joined end to end repeat it, but so may the data.
        notices.append(f"{origin}, line {repeated}: this row equals the header, but it runs like any other")
    if len(lines) > 1 and body[0][-1].strip(" :").casefold() in ("total", "totals", "grand total", "sum"):
        notices.append(f"{origin}, line {lines[-1]}: this looks like a row of totals, but it runs like any other")
    return Source(
        origin,
        tuple(names),
        columns,
        lines,
        separator=dialect.separator,
        decimal_mark=decimal_mark(columns, dialect.separator),
        notices=notices,
        header_line=header_line,
    )


def _read_without_header(origin: str, text: str, dialect: _Dialect) -> Source:
    lines = array("q")
    body: list[list[str]] = []
    for line, cells in _rows(origin, text, dialect):
        body = body or [[] for _ in cells]
        if not _fits(cells, len(body), len(body)):
            raise _ragged(f"{origin}, line {line}", len(cells), f"line {lines[0]}", len(body), dialect)
        lines.append(line)
        for column, cell in zip(body, cells, strict=False):
            column.append(cell)
    mark = decimal_mark(body, dialect.separator)
    return Source(origin, (), body, lines, separator=dialect.separator, decimal_mark=mark)


def _ragged(place: str, cells: int, model: str, columns: int, dialect: _Dialect) -> InvalidRequest:
    separator = {"\t": "a tab", ",": "a comma", ";": "a semicolon"}.get(dialect.separator, repr(dialect.separator))
    advice = f"Put quotes round a cell that holds {separator}." if cells > columns else "Add the missing cells."
    count = "1 cell" if cells == 1 else f"{cells} cells"
    return InvalidRequest(f"{place}: the row has {count}, but {model} has {columns}\n{advice}")

"""The bytes of an `--each` or `::::` file, read into a source whatever the file's format.

A table, or a list with Windows' line ends, may be in Windows-1252, and telling that takes chardet. Any other list is
taken as Unicode, with stray bytes kept as they are, since it may hold file names. That also spares it chardet's slow
start.
"""

import json
import os
import re
from collections.abc import Iterator

from clusterctl.base.text import UNMARKED, WINDOWS, decode_any, decode_unicode
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.sources import ABSENT, NUL_SEPARATED, Cell, Source, is_oversized, is_readable, oversized
from clusterctl.sweep.tables import read_table
from clusterctl.sweep.workbooks import sheet_as_csv

FORMATS = ("csv", "tsv", "xlsx", "jsonl", "lines")

_EXTENSIONS = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_EXTENSIONS |= {".xlsx": "xlsx", ".xlsm": "xlsx"}
_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|"}
# Files of these kinds would make no sense as an item a line.
_UNREADABLE = {
    **dict.fromkeys([".yaml", ".yml"], "YAML"),
    **dict.fromkeys([".parquet", ".pq"], "Parquet"),
    **dict.fromkeys([".feather", ".arrow"], "Arrow"),
    **dict.fromkeys([".h5", ".hdf5"], "HDF5"),
    **dict.fromkeys([".pkl", ".pickle"], "a pickle"),
    ".toml": "TOML",
    ".xml": "XML",
    ".ini": "INI",
    ".ods": "an OpenDocument spreadsheet",
}
# These are the first bytes of other kinds of file, which are refused by name whatever their extension.
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "Parquet",
    b"SQLite format 3": "an SQLite database",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh91AY": "compressed with bzip2",
    b"\x93NUMPY": "a NumPy array",
}


def format_of(path: str) -> str:
    """Tell the format from the extension, past any `.gz`, and refuse the kinds of file that cannot be read."""
    extension = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    if extension in _UNREADABLE:
        raise InvalidRequest(
            f"{path}: the file is {_UNREADABLE[extension]}, which cannot be read as rows\n"
            "Save it as CSV or JSON Lines. If each of its lines is an item, use --each with --each-format lines."
        )
    return _EXTENSIONS.get(extension, "lines")


def read_source(origin: str, data: bytes, format: str, *, has_header: bool = True) -> Source:
    """Read an `--each` file in one of `FORMATS`, or as NUL_SEPARATED. `origin` names it in messages."""
    if format == NUL_SEPARATED:
        return read_null_separated(origin, data)
    text, notices = sheet_as_csv(origin, data) if format == "xlsx" else _text_of(origin, data, format)
    if format == "lines":
        source = _read_lines(origin, text)
    elif format == "jsonl":
        source = _read_json_lines(origin, text)
    else:
        # Without a header to go by, commas in a TSV file of one column would pass for separators.
        separators = "\t" if format == "tsv" and not has_header else _SEPARATORS.get(format, ",")
        source = read_table(origin, text, separators, has_header=has_header)
    return source._replace(notices=[*notices, *source.notices])


def read_every_line(origin: str, data: bytes) -> Source:
    """Read a file after `::::`. As in GNU parallel a blank line is an item, so that linked files stay in step."""
    text, notices = _text_of(origin, data, "lines")
    items = _with_plain_line_ends(text).split("\n")
    if not items[-1]:
        items.pop()
    return Source(origin, (), [items], range(1, len(items) + 1), notices=notices)


def read_null_separated(origin: str, data: bytes) -> Source:
    """Read items that each end with a NUL, as `find -print0` writes them."""
    return Source(origin, (), [[item for item in os.fsdecode(data).split("\0") if item]])


def _text_of(origin: str, data: bytes, format: str) -> tuple[str, list[str]]:
    """Return a file's text, with a notice if its encoding had to be assumed. Refuse what is not sound text."""
    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InvalidRequest(f"{origin}: the file is {what}, not text\nSave it as CSV or .xlsx first.")
    try:
        if format == "lines" and b"\r\n" not in data:
            # A list that was not written on Windows may hold file names, whose bytes must stay as they are.
            text, encoding = decode_unicode(data, "surrogateescape")
        else:
            text, encoding = decode_any(data)
    except UnicodeDecodeError as error:
        if error.encoding in UNMARKED and b"\n" not in data:
            raise _holds_nul(origin, 1) from None
        raise _damaged(origin, data.count(b"\n", 0, error.start) + 1) from None
    if encoding in UNMARKED and "\n" not in text:  # Stray NULs have made other text look like UTF-16.
        raise _holds_nul(origin, data.count(b"\n", 0, data.find(b"\0")) + 1)
    if format != "lines" and "\0" in text[:2]:  # This is UTF-16 that was too short to be recognised.
        raise _damaged(origin, 1)
    if encoding != WINDOWS or text.isascii():
        return text, []
    as_utf8 = data.decode(errors="replace")
    if not as_utf8.replace("\ufffd", "").isascii():  # Some of it is UTF-8, which would be garbled without a word.
        raise _damaged(origin, as_utf8.partition("\ufffd")[0].count("\n") + 1)
    return text, [f"{origin}: not UTF-8, so it was read as Windows-1252"]


def _damaged(origin: str, line: int) -> InvalidRequest:
    return InvalidRequest(
        f"{origin}, line {line}: the text is damaged, or its encoding is mixed or unknown\nSave it again as UTF-8."
    )


def _holds_nul(origin: str, line: int) -> InvalidRequest:
    return InvalidRequest(f"{origin}, line {line}: it holds a NUL character\nIf NULs separate the items, add -0.")


def _with_plain_line_ends(text: str) -> str:
    """Make each line end with a line feed. Where the file has any, a lone carriage return is part of its line."""
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def _read_lines(origin: str, text: str) -> Source:
    """Read an item from each line that is not blank."""
    if "\0" in text:
        raise _holds_nul(origin, text.count("\n", 0, text.index("\0")) + 1)
    lines = _with_plain_line_ends(text).split("\n")
    numbers = [number for number, line in enumerate(lines, start=1) if line.strip()]
    items = [lines[number - 1] for number in numbers]
    notices = []
    if len(items) > 1 and all("\t" in item for item in items):
        notices.append(f"{origin}: each whole line is one item; if it is a table, add --each-format tsv")
    return Source(origin, (), [items], numbers, notices=notices)


def _read_json_lines(origin: str, text: str) -> Source:
    """Read JSON Lines, in which objects give columns and any other values are bare items."""
    lines: list[int] = []
    records: list[Cell] = []
    for line, record in _json_records(origin, text):
        if records and isinstance(record, dict) != isinstance(records[0], dict):
            raise InvalidRequest(
                f"{origin}, line {line}: objects and other values are mixed\n"
                'Make every line an object, such as {"seed": 1}.'
            )
        lines.append(line)
        records.append(record)
    if not records or not isinstance(records[0], dict):
        return Source(origin, (), [records], lines, typed=True)
    names = tuple(dict.fromkeys(name for record in records for name in record))
    return Source(
        origin, names, [[record.get(name, ABSENT) for record in records] for name in names], lines, typed=True
    )


def _json_records(origin: str, text: str) -> Iterator[tuple[int, Cell]]:
    """Yield each value with its first line. A value may span lines, and the file may be one array of objects."""
    read_value = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode
    text = _with_plain_line_ends(text)
    position, stop = 0, len(text)
    between = re.compile(r"[ \t\r\n\ufeff]*")  # Files that were joined end to end may each begin with a mark.
    if (opening := re.match(r"\s*\[(?=\s*\{)", text)) and is_readable(json.loads, text):
        position, stop, between = opening.end(), text.rindex("]"), re.compile(r"[\s,]*")
    line, counted = 1, 0
    while (gap := between.match(text, position)) and (start := gap.end()) < stop:
        if position and stop == len(text) and "\n" not in gap[0]:
            raise _not_json(origin, line, "more follows the value")
        line += text.count("\n", counted, start)
        counted = start
        try:
            record, position = read_value(text, start)
        except (ValueError, RecursionError) as error:
            raise _not_json(origin, line, getattr(error, "msg", str(error))) from None
        if is_oversized(text[start:position]):
            for cell in record.values() if isinstance(record, dict) else [record]:
                if is_oversized(cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)):
                    raise oversized(f"{origin}, line {line}")
        yield line, record


def _without_repeats(pairs: list[tuple[str, Cell]]) -> dict[str, Cell]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} appears twice")
    return record


def _not_json(origin: str, line: int, cause: str) -> InvalidRequest:
    return InvalidRequest(
        f"{origin}, line {line}: not valid JSON: {cause[:1].lower()}{cause[1:]}\n"
        'Write one value a line, such as {"seed": 1}.'
    )

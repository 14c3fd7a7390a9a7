"""The rows of a job with many tasks: every `--each`, `--grid` and `:::`, multiplied together.

Each source is held column by column, and their product never is. It is counted before a range is spelled out, so a grid
that is too large is refused at once. A source after `:::+` is linked: its rows go beside those of the one before it.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from clusterctl.errors import InvalidRequest
from clusterctl.sweep.eachfiles import FORMATS, format_of, read_every_line, read_null_separated, read_source
from clusterctl.sweep.request import Sources, given_options, names_a_file
from clusterctl.sweep.sources import (
    NUL_SEPARATED,
    Cell,
    Source,
    check_count,
    excerpt,
    is_oversized,
    origin_of,
    oversized,
    read_path,
)

_RANGE = re.compile(r"([-+]?[0-9]{1,18})\.\.([-+]?[0-9]{1,18})(?:\.\.([0-9]{1,18}))?")
_ALMOST_A_RANGE = re.compile(r"[-+]?[0-9][0-9.e+-]*\.\.[0-9.e+-]*")
_GRID_PUNCTUATION = re.compile(r'"(?:[^"\\]|\\.)*"|[][{},]')


class Inputs:
    """The product of some sources, with the last varying fastest."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.notices = [notice for source in sources for notice in source.notices]
        # Each column's source and its index there.
        self.homes = [(source, index) for source in sources for index in range(len(source.cells))]
        self.bare = tuple(column for column, (source, _) in enumerate(self.homes) if not source.columns)
        taken = _distinct_names(sources)
        spare = (name for n in itertools.count(1) if (name := f"item{n}" if n > 1 else "item") not in taken)
        self.columns = tuple(source.columns[index] if source.columns else next(spare) for source, index in self.homes)

    def __bool__(self) -> bool:
        """Inputs without rows are still not the lack of inputs, which is one task."""
        return True

    def __len__(self) -> int:
        return math.prod(source.size for source in self.sources if not source.linked)

    def __iter__(self) -> Iterator[tuple[Cell, ...]]:
        return self.multiply([source.cells[index] for source, index in self.homes])

    def multiply(self, columns: Sequence[Sequence[Cell]]) -> Iterator[tuple[Cell, ...]]:
        """Return the rows that there would be with these cells in place of each column's own."""
        remaining = iter(columns)
        widths: list[int] = []
        for source in self.sources:
            if source.linked:
                widths[-1] += len(source.cells)
            else:
                widths.append(len(source.cells))
        factors = [zip(*itertools.islice(remaining, width), strict=True) for width in widths]
        if len(factors) == 1:
            return factors[0]
        return (sum(parts, ()) for parts in itertools.product(*factors))

    def is_grid(self, column: int) -> bool:
        source, _ = self.homes[column]
        return bool(source.columns) and not source.lines

    def only_repeats(self, column: int) -> bool:
        """Tell whether the column is a `--grid` like `_run=1..3`, which is there to run each task several times."""
        return self.is_grid(column) and self.columns[column].startswith("_")

    def place(self, row: int, column: int) -> str:
        """Say where a cell of the product was written, for the start of a message."""
        home, index = self.homes[column]
        for source in reversed(self.sources):
            if source is home:
                break
            if not source.linked:
                row //= source.size
        return home.place(row % home.size, index)


def read_inputs(typed: Sources, stdin: Callable[[], bytes]) -> Inputs | None:
    """Read and check every source, and give None if there is none."""
    check_options(typed)
    axes = [_parse_grid(grid) for grid in typed.grids]
    files = [_read_file(path, typed, stdin) for path in typed.each]
    marks = typed.marks or [":::"] * len(typed.items)
    groups = []
    for number, (mark, group) in enumerate(zip(marks, typed.items, strict=True), start=1):
        origin = f"the {mark} list" if len(marks) == 1 else f"{mark} group {number}"
        source = read_list(group[0], null=typed.null) if group and names_a_file(mark) else Source(origin, (), [group])
        groups.append(source._replace(linked=mark.endswith("+")))
    for source in (*files, *groups):
        if source.size or not typed.allow_empty:
            check_source(source)
    sources: list[Source | _Axis] = [*files, *axes, *groups]
    if not sources:
        return None
    factors = _without_linked(sources)
    check_count(" x ".join(factor.origin for factor in factors), math.prod(factor.size for factor in factors))
    return Inputs([*files, *(axis.source() for axis in axes), *groups])


def format_for(path: str, typed: Sources) -> str:
    """Return the format in which an `--each` file is read."""
    return NUL_SEPARATED if typed.null else typed.each_format or format_of(path)


def read_list(path: str, *, null: bool) -> Source:
    """Read a file after `::::`, which is an item a line whatever its extension."""
    if format_of(path) == "xlsx":
        raise InvalidRequest(f":::: {path}: the file is a workbook, not a list\nUse --each {path}.")
    read = read_null_separated if null else read_every_line
    return read(origin_of(path), read_path(path, NUL_SEPARATED if null else "lines"))


def _without_linked(sources: Sequence["Source | _Axis"]) -> list["Source | _Axis"]:
    """Return the sources that multiply, and check that each of the others fits the one that it is linked to."""
    factors: list[Source | _Axis] = []
    for source in sources:
        if not (isinstance(source, Source) and source.linked):
            factors.append(source)
        elif not factors:
            raise InvalidRequest(f"{source.origin}: there is no source before it to link it to\nLeave out the +.")
        elif source.size != factors[-1].size:
            raise InvalidRequest(
                f"{source.origin}: it has {source.size:,} items, but it is linked to {factors[-1].origin}, "
                f"which has {factors[-1].size:,}\nMake them the same length, so that no item is left out."
            )
    return factors


def check_options(typed: Sources) -> None:
    each, each_format = typed.each, typed.each_format
    null = typed.null and not any(map(names_a_file, typed.marks))  # Otherwise it has a use for a file after ::::.
    if each_format is not None and each_format not in FORMATS:
        raise InvalidRequest(f"--each-format: there is no format {each_format!r}\nUse one of {', '.join(FORMATS)}.")
    if not each and (
        given := given_options({"-0": null, "--each-format": each_format, "--no-header": typed.no_header})
    ):
        raise InvalidRequest(
            f"{given[0]}: there is no file for it to apply to\nAdd --each FILE, or --each - for stdin."
        )
    if null and each_format not in (None, "lines"):
        raise InvalidRequest(f"-0: it splits a list of items, not {each_format}\nLeave out -0 or --each-format.")
    if typed.no_header and all(format_for(path, typed) not in ("csv", "tsv", "xlsx") for path in each):
        raise InvalidRequest("--no-header: no --each file is a table\nIf one is, add --each-format csv or tsv.")


def _read_file(path: str, typed: Sources, stdin: Callable[[], bytes]) -> Source:
    format = format_for(path, typed)
    data = stdin() if path == "-" else read_path(path, format)
    return read_source(origin_of(path), data, format, has_header=not typed.no_header)


def no_rows(origin: str, lack: str = "has no rows") -> InvalidRequest:
    return InvalidRequest(f"{origin}: it {lack}, so there is nothing to run\nIf that is no error, add --allow-empty.")


def check_source(source: Source) -> None:
    if not source.size and source.columns:
        raise InvalidRequest(
            f"{source.origin}: it has a header but no rows, so there is nothing to run\n"
            "If its one line is a row, add --no-header."
        )
    if not source.size:
        raise no_rows(source.origin)
    if source.typed:
        return  # Its cells were measured while they were still text.
    for column, cells in enumerate(source.cells):
        if any(map(is_oversized, cells)):
            row = next(row for row, cell in enumerate(cells) if is_oversized(cell))
            raise oversized(source.place(row, column))


def _distinct_names(sources: Sequence[Source]) -> set[str]:
    homes: dict[str, Source] = {}
    for source in sources:
        for name in source.columns:
            if name in homes:
                where = "appears twice" if homes[name] is source else f"is also given by {homes[name].origin}"
                raise InvalidRequest(f"{source.origin}: the column {name} {where}\nRename or remove one of them.")
            homes[name] = source
    return set(homes)


class _Range(NamedTuple):
    """A range in a `--grid`."""

    numbers: range
    digits: int  # `01..10` keeps its zeros.


class _Axis(NamedTuple):
    """A `--grid`, with its ranges not yet spelled out."""

    name: str
    parts: list[str | _Range]

    @property
    def origin(self) -> str:
        return f"--grid {self.name}"

    @property
    def size(self) -> int:
        return sum(1 if isinstance(part, str) else len(part.numbers) for part in self.parts)

    def source(self) -> Source:
        cells: list[str] = []
        for part in self.parts:
            cells += [part] if isinstance(part, str) else [str(number).zfill(part.digits) for number in part.numbers]
        return Source(self.origin, (self.name,), [cells])


def _parse_grid(grid: str) -> _Axis:
    name, _, values = grid.partition("=")
    name = name.strip()
    if not name or not values:
        raise InvalidRequest(
            f"--grid {excerpt(grid)}: it needs a name and values\nWrite it like --grid lr=0.1,0.01 or --grid seed=1..5."
        )
    return _Axis(name, [_parse_range(name, value.strip()) for value in _split_values(values)])


def _split_values(values: str) -> Iterator[str]:
    """Split at commas, except those inside a JSON list or object."""
    depth = start = 0
    for mark in _GRID_PUNCTUATION.finditer(values):
        if mark[0] in ("[", "{"):
            depth += 1
        elif mark[0] in ("]", "}"):
            depth = max(0, depth - 1)
        elif mark[0] == "," and not depth:
            yield values[start : mark.start()]
            start = mark.end()
    yield values[start:]


def _parse_range(name: str, value: str) -> str | _Range:
    found = _RANGE.fullmatch(value)
    if found and (step := int(found[3] or 1)):
        first, last = int(found[1]), int(found[2])
        numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
        padded = [len(end) for end in (found[1], found[2]) if re.match(r"-?0[0-9]", end)]
        return _Range(numbers, max(padded, default=0))
    if _ALMOST_A_RANGE.fullmatch(value):
        raise InvalidRequest(
            f"--grid {name}: {excerpt(value)} is not a range of whole numbers\n"
            "Write FIRST..LAST or FIRST..LAST..STEP, or list the values with commas."
        )
    return value

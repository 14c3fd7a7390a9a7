"""Dates and times in cells, which are read only where they have one reading.

dateutil reads nearly anything, and guesses the rest: a missing year is this year, 26 is 2026, and 02/11/2026 is in
February unless it is told otherwise. So a cell must spell out its year, month and day, and the order of day and month
comes from the whole column: one 14/03/2026 settles it for every other cell.
"""

import contextlib
import datetime
import functools
import re
from collections.abc import Callable, Iterable
from typing import Literal

from clusterctl.sweep.sources import Cell

Order = Literal["day first", "month first", "mixed", "unknown"]

_IN_NUMBERS = re.compile(r"(?<![\d:./-])(\d\d?)([-/. ]) ?(\d\d?)\2 ?(\d{4})(?!\d)")
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)(?!\d)")
_SHORT_YEAR = re.compile(r"\d\d?([-/.])\d\d?\1\d\d(?!\d)")
_MONTH = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_CLOCK = re.compile(r"\d\d?(:\d\d){1,2}(\.\d+)?( ?[ap]\.?m\.?)?|\d\d? ?[ap]\.?m\.?", re.IGNORECASE)
# dateutil takes GMT+3 to be three hours behind, as POSIX does, and people mean three hours ahead.
_BEFORE_AN_OFFSET = re.compile(r"\b(?:GMT|UTC)(?=[-+]\d)")
# What a cell leaves out is taken from one of these, so its two readings then differ.
_FILLERS = datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 3)


class UnclearDate(ValueError):
    """A cell is a date, but not only one. The message says why."""


def order_of(cells: Iterable[Cell]) -> Order:
    """Give the order of day and month in a column, judging by the cells that can be read only one way."""
    orders: set[Order] = set()
    for cell in cells:
        if isinstance(cell, str) and (found := _IN_NUMBERS.search(cell)):
            first, second = int(found[1]), int(found[3])
            if first > 12 >= second:
                orders.add("day first")
            elif second > 12 >= first:
                orders.add("month first")
    if len(orders) > 1:
        return "mixed"
    return orders.pop() if orders else "unknown"


def reader(kind: str, order: Order) -> Callable[[str], str]:
    """Make a function that gives the ISO 8601 form of a `date`, `datetime` or `time`, or raises `ValueError`."""

    @functools.lru_cache(4096)
    def read(text: str) -> str:
        with contextlib.suppress(ValueError):
            return str(getattr(datetime, kind).fromisoformat(text).isoformat())
        if kind == "time":
            if not _CLOCK.fullmatch(text):
                raise ValueError
            return _parse(text, _FILLERS[0]).time().isoformat()
        moment = _moment(text, order)
        if kind == "datetime":
            return moment.isoformat()
        if moment.time() != datetime.time():
            raise ValueError
        return moment.date().isoformat()

    return read


def _moment(text: str, order: Order) -> datetime.datetime:
    if found := _YEAR_FIRST.match(text):
        text = datetime.date(*map(int, found.group(1, 3, 4))).isoformat() + text[found.end() :]
    elif found := _IN_NUMBERS.search(text):
        text = text[: found.start()] + _date_in(found, order).isoformat() + text[found.end() :]
    elif not _MONTH.search(text) and not _SHORT_YEAR.match(text):
        raise ValueError  # dateutil would choose the order.
    one, other = (_parse(text, filler) for filler in _FILLERS)
    if one != other:
        raise ValueError
    if not re.search(rf"(?<![\d:+]){one.year:04}", text):
        raise UnclearDate("Its year has two digits, which leaves the century open.")
    return one


def _date_in(found: re.Match[str], order: Order) -> datetime.date:
    """Give the date that three numbers stand for, of which the year is the last."""
    first, second, year = map(int, found.group(1, 3, 4))
    if order == "mixed":
        raise UnclearDate("Some dates in its column begin with the day, and some with the month.")
    if order == "month first" or second > 12:
        return datetime.date(year, first, second)
    day_first = datetime.date(year, second, first)
    # Wherever dates are written with dots, the day comes first.
    if order == "day first" or first > 12 or first == second or found[2] == ".":
        return day_first
    raise UnclearDate(f"It could be {day_first} or {datetime.date(year, first, second)}.")


def _parse(text: str, filler: datetime.datetime) -> datetime.datetime:
    from dateutil import parser  # Most tables do not need it, and hosts do not have it.

    moment: datetime.datetime = parser.parse(_BEFORE_AN_OFFSET.sub("", text), default=filler, tzinfos=_offset)
    return moment


def _offset(name: str | None, seconds: int | None) -> int | None:
    if name and seconds is None:
        raise UnclearDate(f"{name} does not say which time zone is meant. Write its offset, such as +02:00.")
    return seconds

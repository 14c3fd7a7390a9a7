"""Durations and sizes, as they are typed and shown."""

import contextlib
import math
import re

from clusterctl.base.limits import MIB
from clusterctl.errors import InvalidRequest

_AMOUNT = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1, "sec": 1, "ms": 0.001}
_DURATION_PART = re.compile(rf"({_AMOUNT})\s*(ms|min|sec|[wdhms])\s*")
_SIZE = re.compile(rf"({_AMOUNT})\s*(?:([kmgtp])i?)?b?")
_PREFIXES = "kmgtp"


def parse_duration(text: str, option: str) -> float:
    """Return the seconds in `90`, `1.5s`, `500ms`, `20m`, `1h30m` or `2d`."""
    spelled = text.strip().lower()
    if re.fullmatch(_AMOUNT, spelled):
        spelled += "s"
    parts = [(float(amount), _SECONDS[unit]) for amount, unit in _DURATION_PART.findall(spelled)]
    units = [unit for _, unit in parts]
    seconds = sum(amount * unit for amount, unit in parts)
    if _DURATION_PART.sub("", spelled) or units != sorted(set(units), reverse=True) or not 0 < seconds < math.inf:
        raise InvalidRequest(
            f"{option}: {text!r} is not a duration above zero\nWrite it like 90, 1.5s, 500ms, 20m, 1h30m or 2d."
        )
    return seconds


def parse_moment(text: str, option: str, now: float) -> float:
    """Return the time of a local date such as `2026-03-01` or `2026-03-01 14:00`, or that of a duration ago."""
    if re.fullmatch(r"\s*0+[wdhms]?\s*", text):
        return now
    from datetime import datetime

    with contextlib.suppress(InvalidRequest, ValueError, OverflowError):
        if re.match(r"\s*[0-9]{4}-[0-9]", text):
            return datetime.fromisoformat(text.strip()).timestamp()
        if not re.fullmatch(_AMOUNT, text.strip()):  # Whoever types `clean --older-than 7` does not mean seconds.
            return now - parse_duration(text, option)
    raise InvalidRequest(
        f"{option}: {text!r} is no date or age with a unit\nWrite it like 7d, 90m, 2026-03-01 or '2026-03-01 14:00'."
    )


def parse_size(text: str, option: str) -> int:
    """Return the bytes in `512M`, `2GiB` or `1.5GB`. Every unit is a power of 1024."""
    size = 0.0
    if found := _SIZE.fullmatch(text.strip().lower()):
        size = float(found[1]) * 1024 ** (_PREFIXES.index(found[2]) + 1 if found[2] else 0)
    if not 1 <= size < 1 << 63:
        raise InvalidRequest(f"{option}: {text!r} is not a usable size\nWrite it like 512M, 2GiB or 1.5GB.")
    if found and not found[2] and size < MIB:  # Slurm would read it as MiB.
        raise InvalidRequest(
            f"{option}: {text} is a number of bytes\nGive it a unit, as in {found[1]}M or {found[1]}G."
        )
    return round(size)


def format_duration(seconds: float) -> str:
    """Return words like `250ms`, `1.5s`, `42s`, `3m05s`, `1h30m` or `2d04h`."""
    if seconds < 0.9995:
        return f"{max(1, seconds * 1000):.0f}ms" if seconds > 0 else "0s"
    if seconds < 9.95:
        return f"{round(seconds, 1):g}s"
    if seconds < 59.5:
        return f"{seconds:.0f}s"
    for large, small, below in (("m", "s", 60), ("h", "m", 24), ("d", "h", math.inf)):
        whole, rest = divmod(round(seconds / _SECONDS[small]), round(_SECONDS[large] / _SECONDS[small]))
        if whole < below:
            break
    return f"{whole}{large}{rest:02}{small}" if rest else f"{whole}{large}"


def format_size(size: int) -> str:
    """Return words like `512 B`, `1.5 KiB` or `120 MiB`."""
    amount, unit = float(size), "B"
    for prefix in _PREFIXES:
        if amount < 1023.5:
            break
        amount, unit = amount / 1024, f"{prefix.upper()}iB"
    return f"{round(amount, 1 if amount < 100 else None):g} {unit}"

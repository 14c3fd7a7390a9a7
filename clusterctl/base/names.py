"""The names of jobs, labels and limits, as they are typed."""

import re
from collections.abc import Iterable

from clusterctl.errors import InvalidRequest

# None begins with a digit, which `--on` would take for a worker's index.
_NAME = re.compile(r"[^\W\d][\w.-]{0,63}")


def checked_name(name: str, option: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidRequest(
            f"{option}: {name!r} is no name\nUse up to 64 letters, digits and . _ -, from a letter on."
        )
    return name


def listed(entries: Iterable[str]) -> list[str]:
    """Give the items of an option that may be repeated, and may have commas."""
    return [item.strip() for entry in entries for item in entry.split(",")]


def parse_labels(entries: Iterable[str], option: str) -> tuple[str, ...]:
    return tuple(sorted({checked_name(label, option) for label in listed(entries) if label}))


def parse_amounts(entries: Iterable[str], option: str, default: int | None = None) -> dict[str, int]:
    """Read items of the form NAME=N. With a `default`, a name alone stands for that amount."""
    amounts: dict[str, int] = {}
    for item in listed(entries):
        name, equals, digits = (part.strip() for part in item.partition("="))
        checked_name(name, option)
        if re.fullmatch(r"[0-9]{1,9}", digits):
            amount = int(digits)
        elif default is not None and not equals:
            amount = default
        else:
            raise InvalidRequest(f"{option} {item}: it needs a whole number\nWrite it like {name}=2.")
        if amounts.setdefault(name, amount) != amount:
            raise InvalidRequest(f"{option}: {name} is given twice, as {amounts[name]} and as {amount}")
    return amounts


def checked_job_name(name: str, option: str) -> str:
    if not name.strip() or name in ("head", "last") or re.fullmatch(r"[0-9]+|.*\.[0-9]+(:[0-9]+)?", name, re.DOTALL):
        raise InvalidRequest(
            f"{option} {name!r} could be taken for another id\n"
            "A name is not a number, `head` or `last`, and does not end in a dot and a number."
        )
    return name

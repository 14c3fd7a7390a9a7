"""Matching the names that people type, or put in a header, to the ones that code uses."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

_WORD_BREAKS = re.compile(r"[\s_-]+")
_UNIT = re.compile(r"(?<=.)[(\[].*[)\]]$")


def fold(name: str) -> str:
    """What `Learning Rate`, `learning-rate` and `learning_rate` have in common."""
    return _WORD_BREAKS.sub("", unicodedata.normalize("NFKC", name).casefold())


def match(name: str, known: Sequence[str]) -> str | None:
    """The known name that is spelled like this one, or else the only one that differs just in case and spacing."""
    if name in known:
        return name
    folded = fold(name)
    alike = [candidate for candidate in known if fold(candidate) == folded]
    return alike[0] if folded and len(alike) == 1 else None


def near_miss(name: str, known: Iterable[str]) -> str | None:
    """The known name that this one is probably a slip for: a typo, a plural, or a unit in brackets after it."""
    typed = _UNIT.sub("", fold(name))
    for candidate in known:
        meant = fold(candidate)
        longest = max(len(typed), len(meant))
        if _within(typed, meant, edits=0 if longest < 3 else 1 if longest < 9 else 2):
            return candidate
    return None


def _within(a: str, b: str, edits: int) -> bool:
    """Whether that many letters added, dropped, changed or swapped make one the other."""
    if a == b or not edits:
        return a == b
    same = next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[same:], b[same:]
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[:2][::-1]:
        rests.append((a[2:], b[2:]))
    return any(_within(x, y, edits - 1) for x, y in rests)

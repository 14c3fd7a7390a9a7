"""Matching the names that people type to those that exist.

`match_name` accepts a name, and `near_miss` has one refused as a slip, so both are strict. `closest` only words the
advice in an error that is raised in any case, so it is generous.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence

_WORD_BREAKS = re.compile(r"[\s_-]+")
_UNIT = re.compile(r"(?<=.)[(\[].*[)\]]$")


def _fold(name: str) -> str:
    """Return what `Learning Rate`, `learning-rate` and `learning_rate` have in common."""
    return _WORD_BREAKS.sub("", unicodedata.normalize("NFKC", name).casefold())


def match_name(name: str, known: Sequence[str]) -> str | None:
    """Return the known name that is spelled like this one, or else the only one that differs in case and spacing."""
    if name in known:
        return name
    folded = _fold(name)
    alike = [candidate for candidate in known if _fold(candidate) == folded]
    return alike[0] if folded and len(alike) == 1 else None


def near_miss(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that this one is probably a slip for: a typo, a plural, or one with a unit in brackets."""
    typed = _UNIT.sub("", _fold(name))
    for candidate in known:
        meant = _fold(candidate)
        longest = max(len(typed), len(meant))
        if typed == meant or (longest >= 3 and _slips(typed, meant) <= (1 if longest < 9 else 2)):
            return candidate
    return None


def _slips(typed: str, meant: str) -> int:
    """Count the letters of the longer name that have no match in the other. Two that are swapped count once."""
    from difflib import SequenceMatcher

    matching = sum(block.size for block in SequenceMatcher(None, typed, meant).get_matching_blocks())
    return max(len(typed), len(meant)) - matching


def closest(name: str, known: Iterable[str], least: float = 0.6) -> str | None:
    """Return the known name that is most like this one, if it has that much likeness. Starting alike counts extra."""
    from difflib import SequenceMatcher

    def likeness(other: str) -> float:
        ratio = SequenceMatcher(None, name.lower(), other.lower()).ratio()
        return ratio + 0.2 if name[:4] == other[:4] else ratio

    return max((other for other in known if likeness(other) >= least), key=likeness, default=None)

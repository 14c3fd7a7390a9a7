"""This module matches the names that people type, or put in a header, to the ones that code uses."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

_WORD_BREAKS = re.compile(r"[\s_-]+")
_UNIT = re.compile(r"(?<=.)[(\[].*[)\]]$")


def _fold(name: str) -> str:
    """Return what `Learning Rate`, `learning-rate` and `learning_rate` have in common."""
    return _WORD_BREAKS.sub("", unicodedata.normalize("NFKC", name).casefold())


def match(name: str, known: Sequence[str]) -> str | None:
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

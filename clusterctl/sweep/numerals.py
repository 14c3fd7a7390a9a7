"""Numbers as people write them in tables: with decimal commas, groups of digits, or a typesetter's minus.

`1,234` is a thousand and something in one country, and one and a bit in the next. The locale cannot decide, since a
table may come from anywhere. So a table's decimal mark comes from its cells that have only one reading, and a cell that
still has two is refused.
"""

import re
from collections.abc import Iterable, Sequence

_EXPONENT = r"(?:[eE][-+]?\d+)?"
_PLAIN = re.compile(rf"[-+]?(?:\d+\.?\d*|\.\d+){_EXPONENT}")
_COMMA_DECIMAL = re.compile(rf"[-+]?\d+,\d+{_EXPONENT}")
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([,.' ])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
# This is a thousand and something in one country, and one and a bit in the next.
_EITHER_WAY = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_AMBIGUOUS = re.compile(_EITHER_WAY)
_FULL_WIDTH = {code: chr(code - 0xFEE0) for code in range(0xFF0B, 0xFF1A)}
_TYPOGRAPHY = str.maketrans("\u2212\u00a0\u202f\u2009\u2019", "-   '") | _FULL_WIDTH


class Ambiguous(ValueError):
    """A cell has two readings. The message gives both."""


def is_number(text: str) -> bool:
    """Tell whether this is a number in anybody's notation."""
    text = text.strip().translate(_TYPOGRAPHY)
    return bool(_PLAIN.fullmatch(text) or _COMMA_DECIMAL.fullmatch(text) or _GROUPED.fullmatch(text))


def is_grouped(text: str) -> bool:
    """Tell whether digits are in groups of three, with marks between them that addresses and lists have too."""
    found = _GROUPED.fullmatch(text.strip())
    return bool(found and found[2] != "'" and not _AMBIGUOUS.fullmatch(found[0]))


def decimal_mark(columns: Iterable[Sequence[str]], separator: str) -> str:
    """Return the mark that a table's numbers use, judging by the cells that can be read only one way."""
    if separator == ",":
        return "."
    cells = "\n".join(map("\n".join, columns))
    if "," not in cells or re.search(rf"(?m)^ *(?!{_EITHER_WAY} *$)[-+]?[\d,]*\.\d+{_EXPONENT} *$", cells):
        return "."
    # Spreadsheets separate with semicolons exactly where the comma is taken.
    unless = "" if separator == ";" else f"(?!{_EITHER_WAY} *$)"
    return "," if re.search(rf"(?m)^ *{unless}[-+\u2212]?\d[\d. \u00a0\u202f]*,\d+{_EXPONENT} *$", cells) else "."


def plain_number(text: str, mark: str) -> str:
    """Spell a number as Python does, given its table's decimal mark ("" outside tables). Other text is left alone."""
    text = text.strip()
    if not text.isascii():
        text = text.translate(_TYPOGRAPHY)
    if not mark or text.isdigit():
        return text
    if _AMBIGUOUS.fullmatch(text):
        if mark not in text:
            whole, part = text[:-4], text[-3:]
            raise Ambiguous(f"could be {whole}{part} or {whole}{mark}{part}")
        return text.replace(",", ".")
    if _COMMA_DECIMAL.fullmatch(text):
        return text.replace(",", ".")
    if grouped := _GROUPED.fullmatch(text):
        whole, gap, part = grouped.groups()
        return whole.replace(gap, "") + (f".{part}" if part else "")
    return text

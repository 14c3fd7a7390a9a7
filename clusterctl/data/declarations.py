"""Reads `returns`: a dtype, and perhaps a shape, as in `float32[3]`, `int64[]` or `float64[?,2]`."""

import re
from typing import Any

from clusterctl.errors import InvalidRequest

_DECLARATION = re.compile(r"\s*(.+?)\s*(?:\[((?:\s*(?:[0-9]+|\?)\s*,?)*)\])?\s*")


def parse_returns(text: str) -> tuple[Any, list[int | None] | None]:
    """Give the dtype and the shape. In the shape, None stands for any length."""
    import numpy

    try:
        if not (match := _DECLARATION.fullmatch(text[:200])):
            raise ValueError
        dtype = numpy.dtype(match[1])
    except (TypeError, ValueError, SyntaxError):
        raise InvalidRequest(f"returns {text!r} is not a dtype with an optional shape, such as float32[3]") from None
    if match[2] is None:
        return dtype, None
    return dtype, [None if length == "?" else int(length) for length in re.findall(r"[0-9]+|\?", match[2])]

"""Moves the paths in pickles, for a runner that works in a copy of its project (`data/copy_paths.py`).

A path may lie anywhere: in a global, a closure, a class's default, or an object of any library. Walking the objects
would have to know each kind, and would break those that hash or copy themselves in a way of their own. In a pickle
each text is one instruction, so those are changed instead, and every object is built with its new path from the start.
"""

import io
import pickle
import re
from collections.abc import Callable, Iterable
from typing import Any

_TEXTS = ("SHORT_BINUNICODE", "BINUNICODE")


class TextMover:
    """Changes the texts in pickles. `change` must leave alone any text that has none of the `marks`."""

    def __init__(self, change: Callable[[str], str], marks: Iterable[str]) -> None:
        self._change = change
        self._marks = re.compile(b"|".join(re.escape(_encoded(mark)) for mark in marks) or b"(?!)")

    def __call__(self, data: Any) -> Any:
        """Take a pickle, or several in a row. One that has no mark costs only a search, and is given back as it is."""
        last = max((found.end() for found in self._marks.finditer(data)), default=0)
        if not last:
            return data
        import pickletools

        pieces: list[bytes] = []
        stream, copied = io.BytesIO(data), 0
        while stream.tell() < last:
            for instruction, argument, start in pickletools.genops(stream):
                if instruction.name == "FRAME":  # Frames are optional, and its length may no longer be right.
                    new = b""
                elif instruction.name in _TEXTS and (text := self._change(str(argument))) != argument:
                    new = pickle.BINUNICODE + len(_encoded(text)).to_bytes(4, "little") + _encoded(text)
                elif stream.tell() < last:
                    continue
                else:
                    break
                pieces += data[copied:start], new
                copied = stream.tell()
        return b"".join([*pieces, data[copied:]])


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _unchanged(data: Any) -> Any:
    return data


# A runner in a copy sets these, for the pickles that it is sent and for those that it sends.
arriving: Callable[[Any], Any] = _unchanged
leaving: Callable[[Any], Any] = _unchanged


def loads(data: Any) -> Any:
    return pickle.loads(arriving(data))

"""This cuts what a task printed into lines as a terminal would show them, where a line that is redrawn counts once."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator

from clusterctl.protocol.client import OutputPiece

# These set colours, erase, or move the cursor.
_CONTROL_SEQUENCES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def last_version(line: bytes) -> bytes:
    """Give what is left of a line after it has been redrawn. Returns at its end stay, since they redraw nothing."""
    return line[line.rstrip(b"\r\n").rfind(b"\r") + 1 :]


def as_shown(data: bytes) -> list[str]:
    """Give the lines as plain text. They may still hold characters that a terminal would act on."""
    lines = (last_version(line).rstrip(b"\r").decode(errors="replace") for line in data.split(b"\n"))
    return [_CONTROL_SEQUENCES.sub("", line) for line in lines]


def last_lines(pieces: Iterable[OutputPiece], count: int) -> Iterator[OutputPiece]:
    """Give the last lines, each in its last version, in pieces that keep their streams."""
    lines: deque[list[OutputPiece]] = deque(maxlen=count)  # Both streams may have a part in a line.
    for piece in pieces if count else ():
        *whole, rest = piece.data.rsplit(b"\n", count + 1)
        for part in filter(None, [*(line + b"\n" for line in whole), rest]):
            if not lines or lines[-1][-1].data.endswith(b"\n"):
                lines.append([])
            line, version = lines[-1], last_version(part)
            if line and part.strip(b"\r\n") and (version != part or line[-1].data.endswith(b"\r")):
                line.clear()
            line.append(piece._replace(data=version))
    for first, parts in itertools.groupby(itertools.chain(*lines), lambda part: part._replace(data=b"")):
        yield first._replace(data=b"".join(part.data for part in parts))

"""What a task printed, cut into lines as a terminal would show them: a line that is redrawn counts once."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator

from clusterctl.base.limits import KIB
from clusterctl.cli.views.terminal import harmless
from clusterctl.protocol.client import OutputPiece

# These set colours, erase, or move the cursor.
CONTROL_SEQUENCES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

# Of a line that has yet to end, only this much is kept.
_OPEN_LINE_BYTES = 64 * KIB


def last_version(line: bytes) -> bytes:
    """Give what is left of a line after it has been redrawn. Returns at its end stay, since they redraw nothing."""
    return line[line.rstrip(b"\r\n").rfind(b"\r") + 1 :]


def as_shown(data: bytes) -> list[str]:
    """Give the lines as plain text. They may still hold characters that a terminal would act on."""
    lines = (last_version(line).rstrip(b"\r").decode(errors="replace") for line in data.split(b"\n"))
    return [CONTROL_SEQUENCES.sub("", line) for line in lines]


class LogTail:
    """The last lines of a log as harmless text, in bounded memory however much is added."""

    def __init__(self, lines: int, characters: int) -> None:
        self._most = lines
        self._characters = characters  # A line is cut to this many.
        self._whole: deque[str] = deque(maxlen=lines)
        self._open = b""

    def add(self, data: bytes) -> None:
        whole, newline, rest = (self._open + data).rpartition(b"\n")
        if newline:
            self._whole += self._texts(b"\n".join(whole.rsplit(b"\n", self._most)[-self._most :]))
        self._open = last_version(rest)[-_OPEN_LINE_BYTES:]

    def lines(self) -> list[str]:
        return [*self._whole, *self._texts(self._open)] if self._open else list(self._whole)

    def _texts(self, data: bytes) -> list[str]:
        return [harmless(line[: self._characters]) for line in as_shown(data)]


def last_lines(pieces: Iterable[OutputPiece], count: int) -> Iterator[OutputPiece]:
    """Give the last lines as they were printed, each in its last version, in pieces that keep their streams."""
    if not count:
        return
    lines: deque[list[OutputPiece]] = deque(maxlen=count)  # Both streams may have a part in a line.
    for piece in pieces:
        *whole, rest = piece.data.rsplit(b"\n", count + 1)
        for part in filter(None, [*(line + b"\n" for line in whole), rest]):
            if not lines or lines[-1][-1].data.endswith(b"\n"):
                lines.append([])
            line, version = lines[-1], last_version(part)
            if line and part.strip(b"\r\n") and (version != part or line[-1].data.endswith(b"\r")):
                line.clear()  # The part redraws it.
            line.append(piece._replace(data=version))
    for first, parts in itertools.groupby(itertools.chain(*lines), lambda part: part._replace(data=b"")):
        yield first._replace(data=b"".join(part.data for part in parts))

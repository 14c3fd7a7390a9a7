"""`--cache` skips a task if nothing that an earlier, equal one looked at or wrote has changed.

A runner traces the task, and reports each path that it *touched*. The node turns those into *sightings*, which say how
the paths were, and has them recorded as the task's trace. The node that is given an equal task checks that trace just
before it would start it, so it compares exactly what the task would see, outputs that have yet to land included.

Files outside the project are a host's own, so only the node that made a trace can check those. Most tasks of a job
have the same ones, so they are recorded and checked once.

The parts are the `cache.py` of `client`, `head` and `node`, `runner/tracing.py`, `base/ptrace.py`, `data/touches.py`
and `data/sightings.py`.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from clusterctl.protocol.codec import pack, unpack
from clusterctl.protocol.stored import Sighting, Trace

T = TypeVar("T")
KEY_CHARACTERS = 32


class Touch(NamedTuple):
    """A process was about to use a path."""

    at: int  # On the monotonic clock, in nanoseconds.
    path: str
    use: str
    stamp: Sequence[int] = ()  # A file had this then.
    names: str = ""  # This sums up the names in a folder.


class Touched(NamedTuple):
    """A runner reports what the running task has touched, between those times. With None, it could not trace."""

    touches: Sequence[Touch] | None
    began: int
    ended: int
    began_ns: int  # On the clock that dates files.


class Named(NamedTuple):
    """A runner reports how the files that the running task's words name were when it began."""

    sightings: Sequence[Sighting]


class FindTrace(NamedTuple):
    """A node asks whether one of its tasks has an earlier equal."""

    task: int


class FoundTrace(NamedTuple):
    """Either that task has this trace, or the reason says why no task will do."""

    reason: str = ""
    task: int = 0
    trace: Trace | None = None


class Borrow(NamedTuple):
    """A node finds no change since that earlier task. The answer is `Ok`, with any reason to run it all the same."""

    task: int
    earlier: int
    node: str  # It has made the trace, whose own part has that key.
    own: str


class CheckOwn(NamedTuple):
    """The head asks a node about its own files. The answer is `Ok`, with the first change if there is any."""

    sightings: Sequence[Sighting]


def keyed_piece(key: str, content: object) -> bytes:
    return key.encode() + zlib.compress(pack(content), 1)


def content_of_piece(piece: bytes, kind: type[T]) -> T:
    return unpack(zlib.decompress(piece[KEY_CHARACTERS:]), kind)

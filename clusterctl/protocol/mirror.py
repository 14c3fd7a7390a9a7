"""A client on another machine keeps a mirror of its files at the head, and collects its jobs' outputs from there.

Every path in these messages is the client's own.
"""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import File


class Listing(NamedTuple):
    """A folder holds just these names."""

    path: str
    names: Sequence[str]


class Push(NamedTuple):
    """Have the head pull whichever of these files it lacks as they are now. The answer is `Uploaded`."""

    holder: str
    files: Sequence[File]  # A key is the file's version, a dash, and something random.
    listings: Sequence[Listing] = ()
    absent: Sequence[str] = ()  # The client has nothing at these paths.
    discarded: Sequence[File] = ()  # It has collected these versions of outputs, and changed or deleted them since.
    links: Sequence[File] = ()  # These outputs are links, through which their tasks write.


class ListOutputs(NamedTuple):
    """Ask for a job's outputs from that place in their list on. The answer is `WaitingOutputs`."""

    job: int
    start: int


class WaitingOutputs(NamedTuple):
    """These files can be pulled by their keys. A page that does not move on from its start is the last."""

    files: Sequence[File]
    next: int
    now: float  # This is the head's clock, which also dates the job.
    removed: Sequence[str] = ()  # The job has taken these out of its checkpoints.

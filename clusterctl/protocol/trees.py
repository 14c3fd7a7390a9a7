"""Messages about trees: fetching their blocks, handing them to the head, and landing what tasks have written."""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.node import Done, Peer
from clusterctl.protocol.stored import DataSet, File, Landed

ABSENT = -1
FETCHING, COMPLETE, GIVEN_UP = range(3)  # A node's fetch is at one of these stages.
# An `Error` of this type says that a block could not be fetched from whoever asked, who may scan its files again.
CHANGED = "FilesChanged"


# These two are datagrams, between any two members or clients.


class Piece(NamedTuple):
    """A stretch of a block."""

    key: str
    offset: int
    length: int


class GivePieces(NamedTuple):
    """A request for pieces, which together fit in one frame."""

    serial: int
    pieces: Sequence[Piece]
    compress: bool


class Pieces(NamedTuple):
    """The reply to `GivePieces`. The pieces' bytes follow in a frame of their own."""

    serial: int
    sizes: Sequence[int]  # Each piece's whole block has this size, or is `ABSENT`.
    compressed: bool = False
    seconds: float = 0.0  # The sender took this long to read and compress them.


# A client asks the head these.


class Offer(NamedTuple):
    """Have the head fetch what it lacks of these trees and further blocks. The answer is `Ok`."""

    holder: str
    trees: Sequence[str]
    blocks: Sequence[str] = ()
    given: Sequence[bytes] = ()  # Small blocks come with the question, which spares asking for them.
    nearby: str = ""  # This block lists files on the head's machine, which it may read instead of asking.


class ListDeliveries(NamedTuple):
    """Ask for a job's deliveries after that serial, which wait at the head. The answer is a `DeliveryPage`.

    With no serial, they begin after those that have landed on that submitter's machine. With no job, they are those of
    all the jobs that it has submitted.
    """

    submitter: str
    job: int = 0
    after: int | None = None
    awaited: bool = False  # The answer is also to name the jobs that this one has waited for or builds on.


class DeliveryRow(NamedTuple):
    """A `Delivery` as the record lists it."""

    serial: int
    job: int
    tree: str
    size: int  # This is the size of that block.


class DeliveryPage(NamedTuple):
    """Deliveries in the order in which they must land."""

    rows: Sequence[DeliveryRow]
    more: bool
    landed: int = 0  # The job's own have landed up to this serial.
    awaited: Sequence[int] = ()


class MarkLanded(NamedTuple):
    """Note that a job's deliveries have landed on that submitter's machine. The answer is `Ok`."""

    submitter: str
    landed: Landed


# A node asks the head these.


class FindProject(NamedTuple):
    """The answer is `Ok` with the tree to copy, or with nothing if the node sees the real folder."""

    spec: int


class FindFiles(NamedTuple):
    """Ask for those of a task's own files, its checkpoint and the outputs that it waited for, as `FoundFiles`."""

    paths: Sequence[str]
    task: int
    is_repeat: bool  # It is not the first attempt, so it also begins from what the earlier ones have landed.


class FoundFiles(NamedTuple):
    """The head serves these files' blocks for as long as the node has the task."""

    files: Sequence[File]


class FindData(NamedTuple):
    """The answer is `Ok` with the data set's tree, or with nothing if the node sees the real one."""

    spec: int
    data: DataSet
    fingerprint: int | None  # This sums up what the node has at that path, if it has anything.


class Fetching(NamedTuple):
    """A node asks this again and again while it fetches something large. The answer is `Upstream`."""

    what: str  # Nodes that name the same key fetch the same blocks.
    holder: Peer  # This is the node itself.
    stage: int = FETCHING
    done: int = 0
    total: int = 0
    shunned: Sequence[str] = ()  # These nodes have failed it.


class Upstream(NamedTuple):
    """The member from which to take the blocks."""

    holder: Peer
    complete: bool  # Otherwise it is still fetching them itself.


class Deliver(NamedTuple):
    """Have the head land what an attempt has written. The answer is `Ok`."""

    run: int
    task: int
    holder: Peer
    changes: str  # This block lists them. It is empty if the attempt has only staged outputs in the real folder.
    given: Sequence[bytes]  # This is as in `Offer`.
    done: Done | None  # The attempt has ended so, which counts once its files are in. Otherwise they are a checkpoint.

"""Messages about trees: fetching their blocks, handing them to the head, and landing what tasks have written."""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.node import Done, Peer
from clusterctl.protocol.stored import DataSet, Error, File, Landed

ABSENT = -1
FETCHING, COMPLETE, GIVEN_UP = range(3)  # A node's fetch is at one of these stages.
# An `Error` of this type says that a block could not be fetched from whoever asked, who may scan its files again.
CHANGED = "FilesChanged"
UNATTENDED = "unattended"  # The `Ok` for a delivery says so if it waits for a submitter that is not there.
BURIED = Error("lost", "WorkerLost", "its node was given up for dead, so what it wrote there cannot come home", "node")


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
    size: int  # The size of that block.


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


class Attend(NamedTuple):
    """Wait until a node wants content from that submitter, or that job has a later delivery. The answer is `Wanted`."""

    submitter: str
    job: int
    after: int
    supplied: int  # The client has seen to the wants up to this id.


class Wanted(NamedTuple):
    """Files whose content nodes are waiting for, and the serial of the job's last delivery."""

    id: int
    paths: Sequence[str]
    serial: int


class Supply(NamedTuple):
    """Name the tree, which has been offered, of those wanted files that are there. The answer is `Ok`."""

    id: int
    tree: str
    problem: str = ""  # Why there is none.


class CatchUp(NamedTuple):
    """Have the copy of the task that the client is in brought up to date. The answer is `Ok`."""


class Delivered(NamedTuple):
    """The head tells a client this before an outcome, if its job has written files that it has yet to see."""


# A node asks the head these.


class FindProject(NamedTuple):
    """Ask which tree to copy for a spec. The answer is `FoundProject`."""

    spec: int
    copy: str  # This tells it from the node's other copies.
    is_current: bool = False  # The tree is to have what the job has written so far. Otherwise it is as submitted.
    is_untraced: bool = False  # What the job has written must then come with its content.


class FoundProject(NamedTuple):
    """The tree to copy. There is none if the node sees the real folder."""

    tree: str = ""
    generation: int = 0
    grant: int = 0  # The copy's deliveries show this.


class HearParents(NamedTuple):
    """Have what a spec's ancestors have written on other nodes sent home. The answer is `Follow`."""

    spec: int


class FindContent(NamedTuple):
    """Ask for the content of stand-ins, as `FoundFiles`."""

    family: int
    spec: int
    paths: Sequence[str]


class FindFiles(NamedTuple):
    """Ask for those of a task's own files, its checkpoint and what a call names, as `FoundFiles`."""

    paths: Sequence[str]
    task: int


class FoundFiles(NamedTuple):
    """The head serves these files' blocks for as long as the node has the task."""

    files: Sequence[File]


class FindData(NamedTuple):
    """Ask for a data set. The answer is `Ok` with its tree, or with nothing if the node sees the real one."""

    spec: int
    data: DataSet
    fingerprint: int | None  # This sums up what the node has at that path, if it has anything.


class Fetching(NamedTuple):
    """A node asks this again and again while it fetches something large. The answer is `Upstream`."""

    what: str  # Nodes that name the same key fetch the same blocks.
    holder: Peer  # The node itself.
    stage: int = FETCHING
    done: int = 0
    total: int = 0
    shunned: Sequence[str] = ()  # These nodes have failed it.


class Upstream(NamedTuple):
    """The member from which to take the blocks."""

    holder: Peer
    complete: bool  # Otherwise it is still fetching them itself.


class Deliver(NamedTuple):
    """Have the head land what an attempt has declared, or what a rescan has found. The answer is `Ok`."""

    run: int  # A rescan has its copy's grant instead, and its family's task 0.
    task: int
    holder: Peer
    changes: str = ""  # This block lists them. It is empty if the attempt has only staged outputs in the real folder.
    given: Sequence[bytes] = ()  # This is as in `Offer`.
    done: Done | None = None  # The attempt has ended so, which counts once its files are in.
    copy: str = ""
    spec: int = 0  # Only a rescan has this. With neither it nor `done`, the files are a checkpoint.


# The head tells a node these.


class Follow(NamedTuple):
    """The family's attempts that come after this start only in a copy that has caught up with that generation."""

    family: int
    generation: int
    after_parents: bool = False  # The next ones also wait for the answer to `HearParents`.


class Buried(NamedTuple):
    """The node had been given up for dead, so its copies may land nothing more."""


class Synchronise(NamedTuple):
    """Have a node send home what a family has written, or else catch up with a generation. The answer is `Ok`."""

    family: int
    generation: int = 0

"""The messages that pass only between a node and its own runners: the node's orders, and a runner's reports.

A runner has a socket for orders, a pipe for reports, and a pipe of tickets. It starts an attempt only after reading
its ticket, so the node can take back whatever has not started, without the runner's help, by reading them itself.
"""

import signal
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from clusterctl.protocol.cache import Named, Touched
from clusterctl.protocol.codec import Message, Vocabulary, encode, packer
from clusterctl.protocol.node import Done, Peer, Returned
from clusterctl.protocol.stored import CopiedFolder, Environment, Error

# These are a runner's descriptors. It has the reading ends of its stdout and stderr only to see if they are empty.
ORDERS, REPORTS, TICKETS, STACKS, UNREAD_STDOUT, UNREAD_STDERR, TOKEN_OUT, TOKEN_IN = range(3, 11)
STACK_SIGNAL = signal.SIGURG  # It is ignored by default, so it cannot harm a runner that has only just started.
INTERRUPT_SIGNAL = signal.SIGUSR2
TICKET = struct.Struct("=q")
_LENGTH = struct.Struct("=I")
_pack = packer()


class Configure(NamedTuple):
    """An order that gives a blank runner the one environment that it has for life."""

    environment: Environment
    node: str
    host: str  # Other hosts know the node by this address. It is empty on the head's own machine.
    root: str  # This goes before the project's paths. It is empty where the node sees the real folder.
    files: str  # This folder holds project files by content.
    variables: Sequence[str]  # Its tasks have these, and those of the runner's own that are clusterctl's.
    scratch: str  # This folder lasts as long as the node.
    commands: bool = False
    traced: bool = False  # It is to have its opens held, and to send the listener on the socket of its orders.
    python_path: str = ""  # The job's own, as it is meant at home.
    places: Sequence[CopiedFolder] = ()  # These have their copies' whole paths.


class DataPlaces(NamedTuple):
    """Where the data sets of a spec are, unless all are at their own paths."""

    spec: int
    places: Sequence[str]


class Withdraw(NamedTuple):
    """The attempts whose tickets the node has taken back."""

    runs: Sequence[int]


class Distrust(NamedTuple):
    """The answers that the runner has kept from its last lease may be wrong, so it is to give this error instead."""

    error: Error


class StorePath(NamedTuple):
    """The answer to `Reserve` and `Want`."""

    path: str
    error: Error | None = None


class Proceed(NamedTuple):
    """The answer to `Drain`."""


class Exit(NamedTuple):
    """An order to exit as a program does at its end."""


class Leftover(NamedTuple):
    """How much memory earlier tasks have left in use, reported before a task with a limit starts."""

    size: int


class Discarded(NamedTuple):
    """The resident values that an interrupted call had taken, which are gone."""

    keys: Sequence[str]


class Ready(NamedTuple):
    """A runner's first report, which shows that it has started."""


class Reserve(NamedTuple):
    """A request for a path in the node's store at which to write a blob."""

    key: str
    size: int
    on_disk: bool


class Wrote(NamedTuple):
    """A reserved blob has been written in full."""

    key: str


class Want(NamedTuple):
    """A request for the path of what another rank writes under this key, once it is here."""

    key: str
    peer: Peer


class Collect(NamedTuple):
    """An output of the running task, which must travel to the head's machine."""

    path: str
    destination: str


class Globbed(NamedTuple):
    """What the running task has written under its globs, by the paths on the head's machine."""

    paths: Sequence[str]


class Drain(NamedTuple):
    """A request to read the running task's output, before it can be taken for the next task's."""


class Spent(NamedTuple):
    """The runner takes no more attempts, and has not started the one whose ticket it may hold."""


REPORT_KINDS = (
    *(Done, Returned, Ready, Reserve, Wrote, Want, Collect, Globbed, Named, Touched),
    *(Drain, Spent, Leftover, Discarded),
)


def frame(messages: Iterable[Message]) -> bytes:
    """Encode messages, with their length in front."""
    body = encode(messages, _pack)
    return _LENGTH.pack(len(body)) + body


class Unframer:
    """An unframer finds the messages in a stream of bytes that `frame` made."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._decode = vocabulary.decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """Take more bytes, and return the messages that they complete."""
        buffer = self._buffer
        buffer += data
        messages: list[Message] = []
        start = 0
        while start + 4 <= len(buffer) and (end := start + 4 + _LENGTH.unpack_from(buffer, start)[0]) <= len(buffer):
            messages += self._decode(memoryview(buffer)[start + 4 : end])
            start = end
        del buffer[:start]
        return messages

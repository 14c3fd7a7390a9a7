"""What only a node and its own runners tell each other, and how that is framed.

A runner has a socket for orders, a pipe for reports, and a pipe of tickets. It starts a run only after reading that
run's ticket, so the node can take back whatever has not started, without the runner's help, by reading them itself.
"""

import signal
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from clusterctl.protocol.codec import Message, Vocabulary, encode, packer
from clusterctl.protocol.model import Environment, Error
from clusterctl.protocol.node import Peer

# A runner's descriptors. It has the reading ends of its own stdout and stderr only to see whether they are empty.
ORDERS, REPORTS, TICKETS, STACKS, UNREAD_STDOUT, UNREAD_STDERR = range(3, 9)
STACK_SIGNAL = signal.SIGURG  # Ignored by default, so it is harmless to a runner that has only just started.
INTERRUPT_SIGNAL = signal.SIGUSR2
TICKET = struct.Struct("=q")
_LENGTH = struct.Struct("=I")
_pack = packer()


class Configure(NamedTuple):
    """A runner starts blank, and takes on one environment for life."""

    environment: Environment
    node: str
    host: str  # This node's address, as other hosts know it. Empty on the head's own machine.
    root: str  # Goes before the project's paths. Empty where the node sees the real folder.
    files: str  # The folder of project files by content.
    variables: Sequence[str]
    scratch: str = ""  # A folder that lasts as long as the node.
    commands: bool = False


class Withdraw(NamedTuple):
    runs: Sequence[int]


class StorePath(NamedTuple):
    """Answers `Reserve` and `Want`."""

    path: str
    error: Error | None = None


class Proceed(NamedTuple):
    """Answers `Drain`."""


class Exit(NamedTuple):
    """Asks a runner to exit as a program does at its end."""


class Reusable(NamedTuple):
    """Answers `EndJob`, unless `Spent` does: the job has left nothing in this runner."""


class Leftover(NamedTuple):
    """Says how much memory earlier tasks have left in use, before a task with a limit starts."""

    size: int


class Discarded(NamedTuple):
    """Names the resident values that an interrupted call had taken, and that the runner no longer holds."""

    keys: Sequence[str]


class Ready(NamedTuple):
    pass


class Reserve(NamedTuple):
    key: str
    size: int
    on_disk: bool


class Wrote(NamedTuple):
    key: str


class Want(NamedTuple):
    """Wait for what another rank writes under this key."""

    key: str
    peer: Peer


class Collect(NamedTuple):
    """An output of the running task, which must travel to the head's machine."""

    path: str
    destination: str


class Drain(NamedTuple):
    """The running task's output is still in the pipes: read it before it can be taken for the next task's."""


class Spent(NamedTuple):
    """This runner takes no more runs, and has not started the one whose ticket it may hold."""


def frame(messages: Iterable[Message]) -> bytes:
    body = encode(messages, _pack)
    return _LENGTH.pack(len(body)) + body


class Unframer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._decode = vocabulary.decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        buffer = self._buffer
        buffer += data
        messages: list[Message] = []
        start = 0
        while start + 4 <= len(buffer) and (end := start + 4 + _LENGTH.unpack_from(buffer, start)[0]) <= len(buffer):
            messages += self._decode(buffer[start + 4 : end])  # type: ignore[arg-type]
            start = end
        del buffer[:start]
        return messages

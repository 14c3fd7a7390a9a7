"""The messages between a client and a terminal on a node, for `exec`, `shell` and `debug`. The head relays them.

What is typed is counted in bytes, and what is shown in pieces, so either side can repeat a message without harm.
A connection that `--port` forwards is a terminal too, in which an empty piece ends what the server sends.
"""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import Error, Spec


class Opening(NamedTuple):
    """A request to open a terminal. With a spec, the node also starts that at once, outside any job.

    With a port, it is a connection to that port on the node's loopback, if the attempt `run` is running there.
    """

    spec: Spec | None = None
    payload: bytes = b""
    run: int = 0  # For a spec, the head fills this in.
    port: int = 0


class Exchange(NamedTuple):
    """Pass on what was typed, or wait a while for something to show. The answer is `Exchanged`."""

    node: str
    terminal: str
    size: Sequence[int] = ()  # Its rows and columns. Without any, it is made of pipes.
    opening: Opening | None = None
    offset: int = 0  # This many bytes were typed before `typed`...
    typed: bytes = b""
    eof: bool = False  # ...and with this, no more will be.
    shown: int = -1  # The client has had this many pieces. With -1 it wants none now.
    close: bool = False  # Whatever runs in it is to be killed.


class TerminalOutput(NamedTuple):
    """A piece of what a terminal shows."""

    stream: int
    data: bytes


class Exchanged(NamedTuple):
    """How a terminal stands."""

    taken: int = 0  # It has taken this many of the bytes that were typed.
    pieces: Sequence[TerminalOutput] = ()
    started: bool = False
    ended: bool = False  # Its attempt is over, and these are the last pieces.
    error: Error | None = None


class Port(NamedTuple):
    """A port of the client's, and the one on the task's node that it leads to."""

    local: int
    remote: int


class FindServer(NamedTuple):
    """Ask for a job's first running attempt, once that is not the one `known`. The answer is `FoundServer`."""

    job: int
    known: int = -1


class FoundServer(NamedTuple):
    """The attempt that a job's ports lead to. It is empty while there is none."""

    run: int = 0
    node: str = ""
    network: str = ""  # This is `system.network_id` on that node.


class GetNetwork(NamedTuple):
    """The head asks a node for its `system.network_id`. The answer is `Ok`."""

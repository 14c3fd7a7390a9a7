"""These messages join a client to a terminal on a node, for `exec`, `shell` and `debug`. The head only relays them.

What is typed is counted in bytes, and what is shown in pieces, so either side can repeat a message without harm.
"""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import Error, Spec


class Opening(NamedTuple):
    """This opens a terminal. With a spec, the node also starts that at once, outside any job."""

    spec: Spec | None = None
    payload: bytes = b""
    run: int = 0  # The head fills this in.


class Exchange(NamedTuple):
    """This passes on what was typed, or waits a while for something to show. The answer is `Exchanged`."""

    node: str
    terminal: str
    size: Sequence[int] = ()  # These are its rows and columns. Without any, it is made of pipes.
    opening: Opening | None = None
    offset: int = 0  # This many bytes were typed before `typed`...
    typed: bytes = b""
    eof: bool = False  # ...and with this, no more will be.
    shown: int = -1  # The client has had this many pieces. With -1 it wants none now.
    close: bool = False  # Whatever runs in it is to be killed.


class Shown(NamedTuple):
    """This is a piece of what a terminal shows."""

    stream: int
    data: bytes


class Exchanged(NamedTuple):
    """This is how a terminal stands."""

    taken: int = 0  # It has taken this many of the bytes that were typed.
    pieces: Sequence[Shown] = ()
    started: bool = False
    ended: bool = False  # Its attempt is over, and these are the last pieces.
    error: Error | None = None

"""The messages of leases. `core/leases.py` explains the feature and lists its parts.

The runner keeps a *token* in a pipe, which names the call that it is in, and swaps it as it goes on. The node claims
that call by taking the token and leaving `STOP`. Whoever reads the token has it, so they cannot disagree.

A runner on the client's machine dials the client. For one on a host the head does, and it and the node relay.
"""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import Call, Value

IDLE, STOP = 0, -1  # These tokens name no call.
RELAY_PREFIX = b"\0clusterctl-"  # The address that a runner on a host dials begins so.


class Lease(NamedTuple):
    """Have the idle workers dial that socket, from runners in that spec's environment. The answer is `Granted`."""

    spec: int
    address: bytes
    resident: int = 0  # With this handle, only the runner that its value lives in is wanted.


class Granted(NamedTuple):
    """The runners of the idle workers are on their way. With none, the request has been refused."""

    runners: int
    workers: int = 0  # This many could serve such calls, were they idle.


class Relayed(NamedTuple):
    """Whole messages between a client and the runner of that attempt, or none once either has gone."""

    run: int
    data: bytes


class Claimed(NamedTuple):
    """The head tells a client that a call has become an attempt, and waits for it to be submitted."""

    task: int


class Recall(NamedTuple):
    """The head asks a client to end its leases, and to tell of all its calls."""


class Relinquished(NamedTuple):
    """A client has ended its leases and told of all its calls, whether or not it was asked to."""


class MadeCall(NamedTuple):
    """A call that has succeeded under a lease, and whose handle its client still has."""

    call: Call
    value: Value
    node: str
    seconds: float


class Made(NamedTuple):
    """A run of calls from `first` on that have succeeded. Either all are described, or none has a handle any more."""

    first: int
    size: int
    cpu_seconds: float
    calls: Sequence[MadeCall] = ()

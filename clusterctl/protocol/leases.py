"""A lease lets a client send quick calls straight to runners, past the head's scheduler and its record.

A lease reserves nothing: the worker counts as idle, and its node ends the lease as soon as the head sends it a task.
Only calls that succeed quickly and quietly stay between the client and the runner. The node *claims* any other, which
is then an ordinary attempt from where it stands. So logs, errors, crashes, `why` and `cancel` need no second version.

The runner keeps a *token* in a pipe, which names the call that it is in, and swaps it as it goes on. The node claims
that call by taking the token and leaving `STOP`. Whoever reads the token has it, so they cannot disagree.

A runner on the client's machine dials the client. For one on a host the head does, and it and the node relay.

The head hears of a job's calls in order, a moment later: of those that were `Made`, and of the rest by `Submit`.

The parts are the `leases.py` of `client`, `head`, `core`, `node` and `runner`, `executor/ledger.py` and `node/slot.py`.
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


class Granted(NamedTuple):
    """The runners of the idle workers are on their way. With none, the request has been refused."""

    runners: int
    workers: int = 0  # The cluster has this many.


class Relayed(NamedTuple):
    """These are whole messages between a client and the runner of that attempt, or none once either has gone."""

    run: int
    data: bytes


class Claimed(NamedTuple):
    """The head tells a client that a call has become an attempt, and waits for it to be submitted."""

    task: int


class Recall(NamedTuple):
    """The head asks a client to end its leases, and to tell of all its calls."""


class Relinquished(NamedTuple):
    """A client has done that, whether or not it was asked to."""


class MadeCall(NamedTuple):
    """This call has succeeded under a lease, and its client still has its handle."""

    call: Call
    value: Value
    node: str
    seconds: float


class Made(NamedTuple):
    """This many calls from `first` on have succeeded. Either all are described, or none has a handle any more."""

    first: int
    size: int
    cpu_seconds: float
    calls: Sequence[MadeCall] = ()

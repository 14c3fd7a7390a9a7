"""The head must hear of a job's calls in order, but leased calls finish in any order.

So all that is meant for the head waits in one ledger, and leaves from its front as the fate of each call becomes known.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from clusterctl.base.limits import BATCH_BYTES, BATCH_CALLS, MIB
from clusterctl.protocol.codec import Message
from clusterctl.protocol.leases import Made, MadeCall
from clusterctl.protocol.stored import Call, Spec, Value

# The arenas are rid of results that nobody wants after this many bytes of others have come.
_SHEDDING_BYTES = 2 * MIB


class LeasedFunction(NamedTuple):
    """A spec with all of its function's code and globals. The head's form may need `inputs`, which are kept alive."""

    spec: Spec
    inputs: object = None
    resident: int = 0  # The call takes this handle's value, and so must go to the runner in which that lives.


class LeasedCall:
    """A call that either succeeds under a lease, and then has an outcome, or is left for the head to run."""

    __slots__ = ("call", "function", "is_for_head", "node", "outcome", "task")

    def __init__(self, task: int, call: Call, function: LeasedFunction) -> None:
        self.task = task
        self.call = call
        self.function = function
        self.is_for_head = False
        self.outcome: tuple[Value, float, float] | None = None  # The numbers are its seconds and its CPU's.
        self.node = ""


class LeasedCallLedger:
    def __init__(self, value_for_head: Callable[[int, Value], Value]) -> None:
        self.entries: deque[LeasedCall | Message] = deque()
        self._value_for_head = value_for_head
        self._bulky: dict[int, LeasedCall] = {}  # Their results lie in an arena.
        self._unshed_bytes = 0

    def note_bulky(self, call: LeasedCall, size: int) -> bool:
        """Say whether it is time to `shed`."""
        self._bulky[call.task] = call
        self._unshed_bytes += size
        return self._unshed_bytes > _SHEDDING_BYTES

    def shed(self, dropped: set[int]) -> None:
        """Let go of the large results whose handles have been dropped."""
        self._unshed_bytes = 0
        for task in self._bulky.keys() & dropped:
            if outcome := (call := self._bulky.pop(task)).outcome:
                call.outcome = outcome[0]._replace(data=b""), *outcome[1:]

    def calls(self) -> Iterator[LeasedCall]:
        return (entry for entry in self.entries if isinstance(entry, LeasedCall))

    def take(self, due: float, dropped: set[int]) -> Iterator[Message]:
        """Give messages from the front, and stop at a call that is undecided, or that succeeded and is after `due`.

        A call that succeeded and whose handle has been `dropped` is only counted, and is taken out of that set.
        """
        entries = self.entries
        while entries:
            first = entries[0]
            if not isinstance(first, LeasedCall):
                yield first
                entries.popleft()
            elif first.is_for_head:
                yield first.call
                entries.popleft()
            elif first.outcome and first.task <= due:
                yield self._take_made(first.task, due, dropped)
            else:
                return

    def _take_made(self, first: int, due: float, dropped: set[int]) -> Made:
        """Take a run of calls, of which all have handles or none has."""
        entries, is_dropped = self.entries, first in dropped
        calls: list[MadeCall] = []
        size, weight, cpu_seconds = 0, 0, 0.0
        while entries and isinstance(call := entries[0], LeasedCall) and call.outcome and call.task <= due:
            if (call.task in dropped) != is_dropped or len(calls) == BATCH_CALLS or weight > BATCH_BYTES:
                break
            value, seconds, cpu = call.outcome
            if is_dropped:
                dropped.remove(call.task)
            else:
                value = self._value_for_head(call.task, value)
                made = Call(call.call.spec, b"") if call.call.inputs else call.call  # Those may have been freed by now.
                calls.append(MadeCall(made, value, call.node, seconds))
                weight += len(call.call.payload) + len(value.data)
            size, cpu_seconds = size + 1, cpu_seconds + cpu
            self._bulky.pop(call.task, None)
            entries.popleft()
        return Made(first, size, cpu_seconds, calls)

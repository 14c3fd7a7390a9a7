"""A gang's ring: each rank leaves parcels for the next, and takes those that the one before has left.

Each parcel is labelled with the collective that it belongs to. If any two ranks disagree, then some neighbours do.
"""

import pickle
from collections.abc import Sequence
from typing import Any

from clusterctl.errors import PeerFailed
from clusterctl.protocol import valuefile
from clusterctl.protocol.ids import parcel_prefix
from clusterctl.protocol.messages import Seat
from clusterctl.protocol.runners import Want
from clusterctl.protocol.valuefile import Part
from clusterctl.worker.channel import Channel

_FAREWELL = "returned"


class Ring:
    def __init__(self, channel: Channel, spec: int, seat: Seat) -> None:
        self.rank = seat.rank
        self.size = len(seat.nodes)
        self._channel = channel
        self._prefix = f"{parcel_prefix(spec)}{seat.gang}"
        self._previous = seat.previous
        self._sent = self._received = 0

    def send(self, label: str, parts: Sequence[Part] = ()) -> None:
        self._sent += 1
        self._channel.store(f"{self._prefix}-{self.rank}-{self._sent}", [label.encode(), *parts])

    def receive(self, label: str) -> list[memoryview]:
        self._received += 1
        sender = (self.rank - 1) % self.size
        path, error = self._channel.path(Want(f"{self._prefix}-{sender}-{self._received}", self._previous))
        if error:
            failure = PeerFailed(error.message)
            failure.__dict__["_error"] = error  # If it ends the task, it does so with its cause.
            raise failure
        theirs, *parts = valuefile.read(path)
        if (other := bytes(theirs).decode()) != label:
            did = "returned" if other == _FAREWELL else f"called {other}"
            raise PeerFailed(f"rank {self.rank} called {label}, but rank {sender} {did}")
        return parts

    def leave(self) -> None:
        """So that a rank that expects more is not left waiting."""
        if self.size > 1:
            self.send(_FAREWELL)

    def broadcast(self, value: Any, root: int) -> Any:
        label = f"broadcast(root={root})"
        if self.size == 1:
            return value
        self.send(label)  # First agree on the root, since ranks that each took another for it would wait for ever.
        self.receive(label)
        parts = dump(value) if self.rank == root else self.receive(label)
        if (self.rank + 1) % self.size != root:
            self.send(label, parts)
        return value if self.rank == root else load(parts)


def dump(value: object) -> Sequence[Part]:
    from clusterctl.serialization.pickler import dumps

    buffers: list[pickle.PickleBuffer] = []
    return [dumps(value, buffers.append), *(buffer.raw() for buffer in buffers)]


def load(parts: Sequence[Part]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])

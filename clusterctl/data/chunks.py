"""What goes out and comes back for one chunk of a `map`: many quick calls that travel as one task."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from clusterctl.protocol.stored import Error
from clusterctl.serialization import paths


class Rows(NamedTuple):
    """The arguments of some calls: a sequence for each parameter, or else a pickle for each call."""

    columns: Sequence[Sequence[Any]]
    are_pickled: bool = False

    @property
    def size(self) -> int:
        return len(self.columns[0])

    def part(self, start: int, stop: int) -> "Rows":
        return Rows([column[start:stop] for column in self.columns], self.are_pickled)

    def arguments(self) -> Iterator[Sequence[Any]]:
        if self.are_pickled:
            return map(paths.loads, self.columns[0])
        return zip(*self.columns, strict=True)

    def payload(self, is_timed: bool) -> bytes:
        """Give what they carry as one chunk, which has None where a call has its keywords."""
        return pickle.dumps(((tuple(self), is_timed), None), 5)

    @classmethod
    def of(cls, payload: bytes) -> "Rows":
        return cls(*pickle.loads(payload)[0][0])


class Results(NamedTuple):
    """What a chunk gives for its first calls, which are all of them unless it has taken too long."""

    values: list[Any]  # One for each call: the result if it is an atom, and otherwise None.
    others: dict[int, bytes | Error]  # By position, each other result as a pickle or a .npy file, or its error.
    seconds: float

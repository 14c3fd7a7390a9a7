"""This module shares out one node's GPUs. A reservation is a share of a card's memory, and nothing enforces it."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import Card, GpuNeed


class Reservation(NamedTuple):
    """A task's reservation passes to its resident values, and from those to the calls that take them."""

    task: int  # It was first made for this task.
    whole: int  # That task built a part of this per-worker value, or else this is 0.
    worker: int
    cards: tuple[str, ...]
    need: GpuNeed


class Cards:
    """This holds a node's cards, and who has what of them."""

    def __init__(self) -> None:
        self.cards: Sequence[Card] = ()
        self.is_known = True
        self.running: dict[int, Reservation] = {}  # Both are by task.
        self.resident: dict[int, Reservation] = {}

    def update(self, cards: Sequence[Card] | None) -> None:
        self.cards, self.is_known = cards or (), cards is not None

    def reserved(
        self, lenders: Container[int] = (), borrowed: Container[int] = (), ending: Container[int] = ()
    ) -> dict[str, float]:
        """Give each card's reserved share, less that of some tasks, some live values, and the tasks that are ending."""
        staying = {task: each for task, each in self.running.items() if task not in ending}
        # A call that takes a value runs under the value's own reservation.
        resident = set(self.resident.values()).difference(staying.values(), self.kept_by(borrowed))
        return self._shares([*(each for task, each in staying.items() if task not in lenders), *resident])

    def kept_by(self, values: Container[int]) -> list[Reservation]:
        """Give the reservations of some resident or per-worker values, which are named by their tasks."""
        return [each for task, each in self.resident.items() if task in values or each.whole in values]

    def choose(self, need: GpuNeed, reserved: dict[str, float], among: Sequence[str] = ()) -> list[str] | None:
        """Choose cards that have room, and add the need to `reserved`. The fullest come first, to keep others whole."""
        if need.optional and self.is_known and not self.cards:
            return []
        able = [
            card for card in self.cards if need.fits_on(card, reserved[card.id]) and (not among or card.id in among)
        ]
        if len(able) < need.cards:
            return None
        overall = self.reserved()  # What is only lent or borrowed is the last resort.
        able.sort(key=lambda card: -overall[card.id] if need.fits_on(card, overall[card.id]) else 1 + overall[card.id])
        for card in able[: need.cards]:
            reserved[card.id] += need.share_of(card)
        return [card.id for card in able[: need.cards]]

    def fit(self, need: GpuNeed, times: int, reserved: dict[str, float], among: Sequence[str] = ()) -> bool:
        return all(self.choose(need, reserved, among) is not None for _ in range(times))

    def could_fit(self, need: GpuNeed, times: int) -> bool:
        """Say whether there would be room if nobody else had any of the cards."""
        empty = Cards()
        empty.update([card._replace(others=0) for card in self.cards])
        return not self.is_known or empty.fit(need, times, empty.reserved())

    def _shares(self, reservations: Iterable[Reservation]) -> dict[str, float]:
        shares = dict.fromkeys((card.id for card in self.cards), 0.0)
        for each in reservations:
            for card in self.cards:
                if card.id in each.cards:
                    shares[card.id] += each.need.share_of(card)
        return shares

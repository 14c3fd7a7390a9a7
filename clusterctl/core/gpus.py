"""GPUs: a task reserves a share of a card's memory, whether it asked in cards or in bytes.

Counting whole cards would leave most of a large card unused by small tasks, and would not see the memory that other
people hold. So the head chooses the cards, and keeps the shares of each, with what others use, from passing the whole.
Nothing enforces a share. A resident value keeps its task's reservation, and a call that takes the value runs under that
one. A child may use what its ancestors have reserved.

This module shares out one node's cards. The other parts:

- `client/options.py` checks the options, which `cli/control_flags.py` declares. `protocol/stored.py` has `Card`,
  `GpuNeed` and `Options.gpu_need`.
- `core/room.py` says whether a task fits, `core/placement.py` picks its cards, `core/values.py` passes a reservation on
  to resident values, and `core/reasons.py` says why a task waits for a card.
- `node/gpus.py` finds the cards with nvidia-smi and tells tasks' memory from other people's. `node/monitor.py` and
  `node/activity.py` measure it.
- `node/pool.py` and `node/slot.py` give a task a runner with those cards. Idle runners leave them first, since only an
  exit frees the memory.
- `launch/slurm.py` hides the cards that Slurm has not given to a node, and `launch/doctor.py` lists a host's.
"""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import Card, GpuNeed


class Reservation(NamedTuple):
    """A task's reservation passes to its resident values, and from those to the calls that take them."""

    task: int  # The task that it was first made for.
    per_worker_value: int  # The per-worker value of which that task built a part, or 0.
    worker: int
    cards: tuple[str, ...]
    need: GpuNeed


class Cards:
    """A node's cards, and who has what of them."""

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
        return [each for task, each in self.resident.items() if task in values or each.per_worker_value in values]

    def choose(self, need: GpuNeed, reserved: dict[str, float], among: Sequence[str] = ()) -> list[str] | None:
        """Choose cards that have room, and add the need to `reserved`. The fullest come first, to keep others whole."""
        if need.optional and self.is_known and not self.cards:
            return []
        able = [
            card for card in self.cards if need.fits_on(card, reserved[card.id]) and (not among or card.id in among)
        ]
        if len(able) < need.cards:
            return None
        overall = self.reserved()

        def preference(card: Card) -> float:
            """A card that has room only in what is lent or borrowed is the last resort."""
            return -overall[card.id] if need.fits_on(card, overall[card.id]) else 1 + overall[card.id]

        chosen = sorted(able, key=preference)[: need.cards]
        for card in chosen:
            reserved[card.id] += need.share_of(card)
        return [card.id for card in chosen]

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

"""The limits that all jobs share, such as the connections to a database or the seats of a licence.

A task has its share for as long as it is on a worker. Nothing of that is recorded: a new head places no task before
its nodes have said what they run.

A parent keeps its share while it waits, since it may still have its connection open. Its descendants use that share
before any other, so a family counts with the greater of what the parent has and what they have together. Counting both
would deadlock as soon as parents had the whole limit.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from clusterctl.core.model import Task
from clusterctl.core.requirements import Requirements
from clusterctl.protocol.stored import Share


class SharedLimits:
    """The size of each limit, and the tasks that have shares."""

    def __init__(self, limits: Sequence[Share]) -> None:
        self.sizes: dict[str, int] = dict(limits)
        self.holders: dict[Task, None] = {}

    def in_use(self, name: str) -> int:
        return _total(_shares(name, self.holders))

    def lacking(self, needs: Requirements, holders: Iterable[Task] | None = None) -> list[Share]:
        """List the shares that a task or a gang could not have beside those holders, by default the present ones."""
        if not needs.uses:
            return []
        totals = _totals_with(needs, list(self.holders if holders is None else holders))
        return [share for share, total in totals.items() if total > self.sizes.get(share.name, 0)]

    def drawn_on(self, needs: Requirements) -> set[str]:
        """Name the limits of which a task would take more than its ancestors can lend it."""
        return {share.name for share in _totals_with(needs, self.holders)}

    def holders_of(self, name: str) -> list[Task]:
        return [task for task in self.holders if name in dict(task.group.options.uses)]


def _totals_with(needs: Requirements, holders: Collection[Task]) -> dict[Share, int]:
    """Say how much would be in use if a task joined the holders. A share that it would only borrow is left out."""
    totals = {}
    for share in needs.shares:
        held = _shares(share.name, holders)
        if (total := _total({**held, (*needs.ancestors, 0): share.amount})) > _total(held):
            totals[share] = total
    return totals


def _shares(name: str, holders: Iterable[Task]) -> dict[tuple[int, ...], int]:
    """Give what each holder has of a limit. The key is its ancestors' ids, and then its own."""
    return {
        (*task.group.needs.ancestors, task.id): share.amount
        for task in holders
        for share in task.group.options.uses
        if share.name == name
    }


def _total(shares: dict[tuple[int, ...], int]) -> int:
    """Add up shares from the deepest tasks to the outermost, counting once what a parent has lent."""
    level: Counter[tuple[int, ...]] = Counter()
    for depth in range(max(map(len, shares), default=0), 0, -1):
        level |= Counter({line: amount for line, amount in shares.items() if len(line) == depth})  # The greater.
        parents: Counter[tuple[int, ...]] = Counter()
        for line, amount in level.items():
            parents[line[:-1]] += amount
        level = parents
    return level[()]

"""The head lines up the nodes that fetch the same large thing, so that each takes it from the one before.

Each link then carries it once, and all links work at the same time.
"""

from typing import NamedTuple

from clusterctl.base.units import format_size
from clusterctl.core.rows import HEALTHY
from clusterctl.core.scheduler import Scheduler
from clusterctl.protocol.node import Peer
from clusterctl.protocol.stored import HEAD
from clusterctl.protocol.trees import COMPLETE, FETCHING, GIVEN_UP, Fetching, Upstream

# The holders of this many things are remembered, for nodes that come later.
_LINES_KEPT = 100


class _Holder(NamedTuple):
    incarnation: int
    progress: Fetching


class Relays:
    """Who has what, or how much of it."""

    def __init__(self, core: Scheduler) -> None:
        self._view = core.view
        self._lines: dict[str, dict[str, _Holder]] = {}  # Each has its holders by name, in the order that they came.
        self.under_way: set[str] = set()  # Some node has yet to finish fetching each of these.

    def on_fetching(self, node: str, progress: Fetching) -> Upstream:
        """Name the last node before this one that can serve it, or else the head."""
        holders = self._lines[progress.what] = self._lines.pop(progress.what, {})
        if len(self._lines) > _LINES_KEPT:
            del self._lines[next(iter(self._lines))]
        holders[node] = _Holder(self._view.node(node).incarnation, progress)
        names = list(holders)
        if progress.stage == GIVEN_UP:
            del holders[node]
        self.under_way = {progress.what, *self.under_way} & self._lines.keys()
        if all(each.progress.stage != FETCHING for each in holders.values()):
            self.under_way.discard(progress.what)
        for name in reversed(names[: names.index(node)]):
            if self._is_there(name, holders[name]) and name not in progress.shunned:
                return Upstream(holders[name].progress.holder, holders[name].progress.stage == COMPLETE)
        return Upstream(Peer(HEAD), complete=True)

    def describe(self, what: str, label: str, node: str = "") -> str:
        """Say how far something has come on its way to that node or to any. `what` may be the start of a key."""
        shares = [
            f"{name} ({holder.progress.done / holder.progress.total:.0%} of {format_size(holder.progress.total)})"
            for key in self.under_way
            if key.startswith(what)
            for name, holder in self._lines[key].items()
            if holder.progress.stage == FETCHING and holder.progress.total
            if node in ("", name) and self._is_there(name, holder)
        ]
        return f"sending {label} to {', '.join(shares)}" if shares else ""

    def _is_there(self, name: str, holder: _Holder) -> bool:
        return self._view.liveness(name) == HEALTHY and self._view.node(name).incarnation == holder.incarnation

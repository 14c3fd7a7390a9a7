"""An attempt that makes a file anew replaces the version that another had delivered before it started.

A local run would, too. The job's own copy cannot know that version if it was taken before, so the head adds it to the
change's bases. Forgetting one only turns a replacement into a clash.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from clusterctl.data.outputs import OutputPaths
from clusterctl.protocol.stored import Change, Delivery, File
from clusterctl.trees.overlay import with_bases

_PATHS_KEPT = 20_000


class Succession:
    """The versions that have lately been delivered. Any thread may use it."""

    def __init__(self) -> None:
        self._latest: OrderedDict[tuple[str, str], tuple[float, File]] = OrderedDict()  # By submitter and path.
        self._lock = threading.Lock()

    def note(self, submitter: str, changes: Iterable[Change], at: float) -> None:
        with self._lock:
            for change in changes:
                self._latest.pop((submitter, change.path), None)
                if change.new and not change.new.is_folder:
                    self._latest[submitter, change.path] = at, change.new
            while len(self._latest) > _PATHS_KEPT:
                self._latest.popitem(last=False)

    def following(self, submitter: str, delivery: Delivery, started: float) -> Delivery:
        """Give the delivery of an attempt that started then. What it wrote through `{out}` is made anew."""
        staged, changes = OutputPaths(output for output in delivery.outputs if output.staged), []
        for change in delivery.changes:
            change = change._replace(is_rewritten=change.is_rewritten or change.path in staged)
            latest = self._latest.get((submitter, change.path)) if change.is_rewritten else None
            changes.append(with_bases(change, [latest[1]]) if latest and latest[0] <= started else change)
        return delivery._replace(changes=changes)

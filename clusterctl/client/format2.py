"""What a submitter remembered, in format 2, of the outputs that it had collected from a head elsewhere.

Such a head's outputs become deliveries that name no folder and no earlier versions (`head/migration.py`). This supplies
the versions by that format's own rule, and leaves out what has landed already.
"""

import functools
import os
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import Stamp, stamp
from clusterctl.protocol.client import JobStatus
from clusterctl.protocol.codec import unpack_all
from clusterctl.protocol.stored import Change, Delivery, File
from clusterctl.trees.entries import describe


class _Landed(NamedTuple):
    """An output has been put in place. This is a stored format."""

    path: str
    theirs: File  # How the head had it.
    ours: Stamp | None  # It looked so here afterwards.


class Remembered:
    """The log of one cluster, which is only ever read."""

    def __init__(self, log: Path) -> None:
        self._log = log

    def of(self, delivery: Delivery, job: JobStatus) -> Delivery:
        """Give a delivery as it is to land. One of a later format stays as it is."""
        if delivery.folder:
            return delivery
        changes = [self._with_origin(change, job) for change in delivery.changes if not self._has_landed(change)]
        return delivery._replace(changes=changes)

    @functools.cached_property
    def _landed(self) -> dict[str, _Landed]:
        return {each.path: each for each in unpack_all(self._log.read_bytes(), _Landed)} if self._log.exists() else {}

    def _has_landed(self, change: Change) -> bool:
        earlier, new = self._landed.get(change.path), change.new
        return bool(
            earlier and new and (earlier.theirs.size, earlier.theirs.modified_ns) == (new.size, new.modified_ns)
        )

    def _with_origin(self, change: Change, job: JobStatus) -> Change:
        """What is here is the job's to replace if it is older than the job, or is as a landing has left it."""
        now, earlier = stamp(change.path, follow=False), self._landed.get(change.path)
        if now and (now.changed_ns / 1e9 < job.created or (earlier and earlier.ours == now)):
            return change._replace(origin=describe(change.path, os.lstat(change.path)))
        return change

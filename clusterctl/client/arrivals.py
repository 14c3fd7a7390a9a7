"""The order in which a submitter that is away lands deliveries, and what it remembers of those that do not land.

The head has one mark for each job: all up to this serial have landed. A landing that is ahead of one which has failed
cannot be marked yet, so its note stays, and keeps it from being made twice. So does the note of another job's landing
that has a clash to report. A landing's id is its job, its first serial and its last.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import lasting_folder, remove, replacing
from clusterctl.data.declared import confined
from clusterctl.protocol.codec import pack, unpack
from clusterctl.protocol.stored import Change, Delivery, Landed
from clusterctl.trees.checkout import Fetch
from clusterctl.trees.entries import is_same_version
from clusterctl.trees.fetch import Abandoned, Unavailable
from clusterctl.trees.landing import Landing, kept_folder
from clusterctl.trees.overlay import with_bases
from clusterctl.trees.placing import above

_CHANGES_AT_ONCE = 10_000
# A memo is a file that says why a delivery does not land: the head's copy is damaged, the user has deleted what it
# changes, or its job has been removed.
_DAMAGED, _DELETED, _DISCARDED = ".damaged-", ".deleted-", ".discarded-"
# A landing that restores missing outputs has no serials, so its id ends in this.
_RESTORING = "-0-0"


class Row(NamedTuple):
    """A delivery that waits at the head."""

    serial: int
    tree: str
    delivery: Delivery
    is_lost: bool = False  # The head no longer has its list.


class _Paths:
    """What some deliveries touch. Their order matters unless they have only folders in common."""

    def __init__(self, *deliveries: Delivery) -> None:
        self.files: set[str] = set()
        self.folders: set[str] = set()
        for delivery in deliveries:
            if delivery.whole:
                self.files.add(delivery.whole)
            for change in delivery.changes:
                if change.new and change.new.is_folder:
                    self.folders.add(change.path)
                else:
                    self.files.add(change.path)
                self.folders.update(above(change.path))

    def add(self, other: "_Paths") -> None:
        self.files |= other.files
        self.folders |= other.folders

    def meets(self, other: "_Paths") -> bool:
        return bool(self.files & other.files or self.files & other.folders or self.folders & other.files)


class Arrivals:
    """One cluster's landings on this machine. Whoever lands or forgets must have their lock."""

    def __init__(self, notes: Path, fetch: Fetch, mark: Callable[[Landed], object]) -> None:
        self._notes = notes
        self._fetch = fetch
        self._mark = mark

    def expected(self, rows: Iterable[Row]) -> Iterator[Delivery]:
        """Give what a new job may see of those deliveries, which is nothing of what the user has deleted since."""
        coming: set[str] = set()

        def is_deleted(change: Change) -> bool:
            return bool(change.origin) and change.path not in coming and not os.path.lexists(change.path)

        for row in self._rebased(row for row in rows if not self.is_given_up(row)):
            delivery, whole = row.delivery, row.delivery.whole
            deleted = [change for change in delivery.changes if is_deleted(change)]
            if whole and deleted and whole not in coming and not os.path.lexists(whole):
                self._remember(_DELETED, row)  # The new job starts afresh, and would clash with it.
            elif not whole or not any(change.new and change.is_real for change in deleted):
                if deleted and not whole:
                    self._remember(_DELETED, row)
                delivery = delivery._replace(changes=[change for change in delivery.changes if not is_deleted(change)])
                coming.update(change.path for change in delivery.changes)
                yield delivery

    def is_given_up(self, row: Row) -> bool:
        return self._memo(_DAMAGED, row).exists() or self._stays_deleted(row)

    def land(self, job: int, rows: Sequence[Row], others: Iterable[Row], is_last_try: bool = True) -> list[str]:
        """Land a job's rows, and those `others` that must come first. Give what has landed beside the user's files."""
        begun = self._begun()
        failures: list[OSError] = []
        blocked, stuck = _Paths(), set()  # These paths and jobs have an earlier delivery that has not landed.
        batches = list(_batches(list(self._rebased(_with_earlier(job, rows, others))), begun))[::-1]
        while batches:
            batch = batches.pop()
            owner, paths = batch[0].delivery.job, _Paths(*(row.delivery for row in batch))
            landing = _covering(begun, batch[0])
            if blocked.meets(paths):
                stuck.add(owner)
                blocked.add(paths)
                continue
            try:
                if landing is None:
                    landing = self._staged(f"{owner}-{batch[0].serial}-{batch[-1].serial}", self._joined(batch))
                    begun.append(landing)
                beside = landing.commit()
            except Abandoned:
                raise
            except OSError as error:
                if landing is None and len(batch) > 1:  # Halving it finds the row that is at fault.
                    batches += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
                    continue
                stuck.add(owner)
                if isinstance(error, Unavailable) and is_last_try:  # It never will land, so nothing waits for it.
                    self._remember(_DAMAGED, batch[0])
                    if owner == job:
                        failures.append(error)
                else:
                    failures.append(error)
                    blocked.add(paths)
                continue
            if owner not in stuck:
                self._mark(Landed(owner, batch[-1].serial))
                if not beside:
                    landing.forget()
                    begun.remove(landing)
        if job in stuck:
            raise failures[0]
        own = [landing for landing in begun if landing.delivery.job == job]
        beside = [path for landing in own for path in landing.commit()]
        for landing in own:
            landing.forget()
        return beside

    def restore(self, deliveries: Sequence[Delivery]) -> list[str]:
        """Land again what is missing of a job's outputs."""
        beside = []
        for batch in _batches([Row(0, "", delivery) for delivery in _missing(deliveries)], ()):
            landing = self._staged(f"{batch[0].delivery.job}{_RESTORING}", self._joined(batch))
            try:
                beside += landing.commit()
            finally:
                landing.forget()
        return beside

    def inherit(self, heir: int, job: int, deliveries: Sequence[Delivery]) -> None:
        """Note that a job builds on those deliveries of another, which will not land."""
        with replacing(lasting_folder(kept_folder(self._notes, heir)) / f"{_DISCARDED}{job}") as file:
            file.write(pack([change for delivery in deliveries for change in delivery.changes]))

    def forget(self, job: int) -> None:
        for landing in self._begun():
            if landing.delivery.job == job:
                landing.forget()
        remove(kept_folder(self._notes, job))

    def _begun(self) -> list[Landing]:
        """Undo the interrupted landings that were only staged. Try to finish the others, and give those."""
        begun = []
        for landing in Landing.interrupted(self._notes):
            if landing.is_resumed:
                begun.append(landing)
                with contextlib.suppress(OSError):  # Its own job will say so.
                    landing.commit()
            if not landing.is_resumed or landing.id.endswith(_RESTORING):
                landing.forget()
        return [landing for landing in begun if not landing.id.endswith(_RESTORING)]

    def _staged(self, id: str, delivery: Delivery) -> Landing:
        landing = Landing(self._notes, id, delivery)
        try:
            landing.stage(self._fetch)
        except BaseException:
            landing.forget()
            raise
        return landing

    def _joined(self, batch: Sequence[Row]) -> Delivery:
        """Check a batch against the disk as it is now, with the links of all before it, and make it one delivery."""
        changes: dict[str, Change] = {}
        for row in batch:
            if row.is_lost:
                raise Unavailable(row.tree)
            delivery = confined(row.delivery)
            if self._stays_deleted(row):
                continue
            # A later job has been submitted without the files that the user had deleted, and would clash with them.
            is_overtaken = not delivery.whole and self._memo(_DELETED, row).exists()
            for change in delivery.changes:
                if is_overtaken and change.origin and not os.path.lexists(change.path):
                    continue
                before = changes.get(change.path)  # It can only be a folder.
                changes[change.path] = with_bases(change, before.bases) if before else change
        return delivery._replace(changes=list(changes.values()), outputs=(), whole=delivery.whole if changes else "")

    def _rebased(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Let a change that began with a discarded version replace what that version would have."""
        discarded: dict[int, dict[str, list[Change]]] = {}
        for row in rows:
            if (job := row.delivery.job) not in discarded:
                discarded[job] = {}
                memos = kept_folder(self._notes, job).glob(f"{_DISCARDED}*")
                for memo in sorted(memos, key=lambda path: int(path.name.removeprefix(_DISCARDED))):
                    for change in unpack(memo.read_bytes(), Sequence[Change]):  # type: ignore[type-abstract]
                        discarded[job].setdefault(change.path, []).append(change)
            changes = [_rebased(change, discarded[job].get(change.path, ())) for change in row.delivery.changes]
            yield row._replace(delivery=row.delivery._replace(changes=changes))

    def _stays_deleted(self, row: Row) -> bool:
        whole = row.delivery.whole
        return bool(whole) and self._memo(_DELETED, row).exists() and not os.path.lexists(whole)

    def _memo(self, kind: str, row: Row) -> Path:
        return kept_folder(self._notes, row.delivery.job) / f"{kind}{row.serial}"

    def _remember(self, kind: str, row: Row) -> None:
        lasting_folder((memo := self._memo(kind, row)).parent)
        memo.touch()


def _rebased(change: Change, discarded: Sequence[Change]) -> Change:
    for before in reversed(discarded):
        if before.new and change.origin and is_same_version(before.new, change.origin):
            change = change._replace(origin=before.origin, earlier=(*before.earlier, *change.bases))
    return change


def _with_earlier(job: int, rows: Sequence[Row], others: Iterable[Row]) -> list[Row]:
    """Add to a job's rows the earlier ones that touch the same paths, each with those before it of its own job."""
    everything = sorted([*rows, *(row for row in others if row.delivery.job != job)], key=lambda row: row.serial)
    chosen, jobs, touched = [], {job}, _Paths()
    for row in reversed(everything):
        paths = _Paths(row.delivery)
        if row.delivery.job in jobs or touched.meets(paths):
            chosen.append(row)
            jobs.add(row.delivery.job)
            touched.add(paths)
    return chosen[::-1]


def _covering(begun: Iterable[Landing], row: Row) -> Landing | None:
    for landing in begun:
        job, first, last = map(int, landing.id.split("-"))
        if job == row.delivery.job and first <= row.serial <= last:
            return landing
    return None


def _batches(rows: Sequence[Row], begun: Sequence[Landing]) -> Iterator[list[Row]]:
    """Group neighbours that touch different files, so that many tasks' outputs are fetched and flushed together."""
    batch: list[Row] = []
    touched, kind = _Paths(), None
    for row in rows:
        delivery, paths = row.delivery, _Paths(row.delivery)
        before, kind = kind, (delivery.job, delivery.is_rescan, delivery.whole, _covering(begun, row))
        if batch and (kind != before or len(touched.files) > _CHANGES_AT_ONCE or touched.meets(paths)):
            yield batch
            batch, touched = [], _Paths()
        batch.append(row)
        touched.add(paths)
    if batch:
        yield batch


def _missing(deliveries: Sequence[Delivery]) -> list[Delivery]:
    """Give the files that are not here and that no later delivery has changed. Of a checkpoint, give all or none."""
    latest = {change.path: change for delivery in deliveries for change in delivery.changes}
    present = {delivery.whole for delivery in deliveries if os.path.lexists(delivery.whole)}
    missing = []
    for delivery in deliveries:
        own = (change for change in delivery.changes if change.new and latest[change.path] is change)
        own = (change for change in own if not os.path.lexists(change.path) and present.isdisjoint(above(change.path)))
        if changes := [Change(change.path, change.new, node=change.node) for change in own]:
            missing.append(delivery._replace(changes=changes))
    return missing

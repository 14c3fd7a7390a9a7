"""The deliveries that wait at the head for a submitter that is away.

A job may send a new version of a log or a checkpoint every few seconds, for days. So a version that a later one from
the same copy replaces is dropped, and the later one then does the work of both.
"""

from collections.abc import Callable

from clusterctl.head.blocks import HeadBlocks
from clusterctl.head.durable import DurableScheduler
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.stored import Delivery
from clusterctl.protocol.trees import DeliveryPage, DeliveryRow, ListDeliveries, MarkLanded
from clusterctl.record.awaited import awaited_jobs
from clusterctl.transport.coroutines import Coroutine
from clusterctl.trees.entries import key_of
from clusterctl.trees.fetch import Abandoned, Origin
from clusterctl.trees.lent import Lent
from clusterctl.trees.overlay import blocks_of_changes, delivery_in, superseding

_ROWS_PER_PAGE = 1000


class WaitingDeliveries:
    """Stores deliveries, and lists them for the machines that are to land them."""

    def __init__(self, durable: DurableScheduler, blocks: HeadBlocks) -> None:
        self._durable = durable
        self._journal = durable.journal
        self._blocks = blocks
        self._listed: dict[int, int] = {}  # A client may be landing each job's deliveries up to that serial.
        self._rescans: dict[tuple[int, str], dict[str, int]] = {}  # Each copy last sent each path with that serial.

    def list(self, question: ListDeliveries) -> DeliveryPage:
        journal, (submitter, job, after, wants_awaited) = self._journal, question
        if not job:
            rows = journal.unlanded(submitter, after or 0, _ROWS_PER_PAGE)
            return DeliveryPage(rows, len(rows) == _ROWS_PER_PAGE)
        landed = journal.landed(job, submitter)
        rows = journal.deliveries(job, landed if after is None else after, _ROWS_PER_PAGE)
        if rows and self._durable.core.view.is_active(job):
            self._listed[job] = max(rows[-1].serial, self._listed.get(job, 0))
        awaited: set[int] = set()
        if wants_awaited:
            awaited = awaited_jobs(journal, job)
            if journal.last_delivery(job):  # What it has only read need not land for its sake.
                awaited.update(*(spec.builds_on for spec in journal.specs(job).values()))
        return DeliveryPage(rows, len(rows) == _ROWS_PER_PAGE, landed, sorted(awaited))

    def mark_landed(self, question: MarkLanded) -> Ok:
        if self._durable.core.view.job(question.landed.job):
            self._journal.mark_landed(question.landed.job, question.submitter, question.landed.serial)
        return Ok()

    def add(
        self, task: int, copy: str, submitter: str, read: Callable[[], Delivery], origin: Origin, given: Lent
    ) -> Coroutine[None]:
        """Store the delivery that `read` gives in a thread. Only a rescan or a checkpoint names its `copy`."""
        journal, blocks, job = self._journal, self._blocks, job_of(task)
        older = journal.last_checkpoint(task) if copy else None
        if older and older.serial <= journal.landed(job, submitter):
            older = None

        def store() -> tuple[Delivery, bytes]:
            delivery = read()
            content = blocks_of_changes(delivery.changes)
            if older:
                delivery = superseding(delivery_in(blocks.read(older.tree)), delivery)
            blocks.take(content, origin, given, [manifest := pack(delivery)])
            return delivery, manifest

        delivery, manifest = yield from blocks.making_room(store)
        if origin.is_abandoned():
            raise Abandoned
        journal.add_delivery(task, key_of(manifest), len(manifest), submitter, is_checkpoint=bool(delivery.whole))
        if delivery.is_rescan:
            row = DeliveryRow(journal.last_delivery(job), job, key_of(manifest), len(manifest))
            yield from self._drop_replaced(row, delivery, copy, submitter)

    def _drop_replaced(self, row: DeliveryRow, newer: Delivery, copy: str, submitter: str) -> Coroutine[None]:
        """Take the files of a rescan out of the earlier ones, except those that a client may be landing just now."""
        journal, blocks, view, job = self._journal, self._blocks, self._durable.core.view, row.job
        self._rescans = {key: serials for key, serials in self._rescans.items() if view.is_active(key[0])}
        self._listed = {each: serial for each, serial in self._listed.items() if view.is_active(each)}
        serials = self._rescans.setdefault((job, copy), {})
        paths = {change.path for change in newer.changes if change.new and change.new.key}
        landed, listed = journal.landed(job, submitter), self._listed.get(job, 0)
        earlier = {serials[path] for path in paths if path in serials} - {row.serial}
        rows = [each for serial in earlier for each in journal.deliveries(job, serial - 1, 1) if each.serial == serial]
        rows = [each for each in rows if not landed < each.serial <= listed]
        last = {path: serials.get(path) for path in paths}
        for change in newer.changes:
            serials.pop(change.path, None)
        serials |= dict.fromkeys(paths, row.serial)

        def rewrite() -> dict[int, bytes]:
            latest, manifests = newer, {}
            for each in rows:
                older = delivery_in(blocks.read(each.tree))
                replaced = [change for change in older.changes if last.get(change.path) == each.serial]
                rest = [change for change in older.changes if last.get(change.path) != each.serial]
                manifests[each.serial] = pack(older._replace(changes=rest)) if rest else b""
                if each.serial > landed:
                    latest = superseding(older._replace(changes=replaced), latest)
            manifests[row.serial] = pack(latest)
            blocks.take((), None, Lent(), [*filter(None, manifests.values())])
            return manifests

        if rows:
            manifests = yield from blocks.storing(rewrite)
            if self._listed.get(job, 0) == listed:
                for serial, manifest in sorted(manifests.items(), reverse=True):
                    journal.replace_delivery(serial, key_of(manifest) if manifest else "", len(manifest))

"""A client whose head is on another machine lands its jobs' outputs itself, and tells the head how far it has come.

The head keeps that mark for each submitter, so two machines never take each other's outputs for their own, and this
machine needs no log that could be torn.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from clusterctl.base.files import lasting_folder, remove, replacing, take_lock
from clusterctl.client.connection import Connection
from clusterctl.client.format2 import Remembered
from clusterctl.data.blobs import checked
from clusterctl.data.declared import confined
from clusterctl.data.outputs import is_within, moved
from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.folders import home
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import Data, GetClusterId, JobStatus
from clusterctl.protocol.stored import Change, Delivery, File, Landed
from clusterctl.protocol.trees import DeliveryPage, ListDeliveries, MarkLanded
from clusterctl.trees.entries import Block
from clusterctl.trees.fetch import Abandoned, Unavailable
from clusterctl.trees.landing import Landing, kept_folder
from clusterctl.trees.overlay import delivery_in, overlay

# A running task's checkpoint may be replaced while it is being fetched, so a job's outputs are asked for this often.
_ATTEMPTS = 3
_CHANGES_AT_ONCE = 10_000
_END = 2**62  # No delivery comes after this serial.
_Row = tuple[int, Delivery]  # It has that serial.


class Deliveries:
    """What waits at the head for this machine."""

    def __init__(self, connection: Connection) -> None:
        self.submitter = _submitter()
        self.builds_on: set[int] = set()  # The jobs that this client submits see these jobs' outputs, which land first.
        self._connection = connection
        cluster = checked(connection.ask(GetClusterId(), Data).data.decode())
        self._notes = home() / "remotes" / f"{cluster}.landings"
        self._remembered = Remembered(home() / "remotes" / f"{cluster}.landed")
        self._lock = threading.Lock()
        self._unlanded: dict[str, Delivery] = {}  # By tree.

    # Before a submission.

    def overlay(self, files: Iterable[File], is_wanted: Callable[[str], bool] = lambda _: False) -> list[File]:
        """Give those files as they would be if this machine's earlier jobs had landed, with the new ones wanted."""
        by_path, known, self._unlanded = {file.path: file for file in files}, self._unlanded, {}
        for page in self._pages(0, 0):
            blocks = [Block(row.tree, row.size) for row in page.rows if row.tree not in known]
            with contextlib.suppress(Unavailable):  # What the head has lost cannot land either.
                for block, manifest in zip(blocks, self._connection.fetch(blocks), strict=True):
                    known[block.key] = delivery_in(manifest)
            self._unlanded |= {row.tree: known[row.tree] for row in page.rows if row.tree in known}
        for delivery in self._unlanded.values():
            if overlay(by_path, delivery, is_wanted):
                self.builds_on.add(delivery.job)
        return list(by_path.values())

    def landed(self, job: int) -> Landed:
        return Landed(job, self._connection.ask(ListDeliveries(self.submitter, job, _END), DeliveryPage).landed)

    def landed_paths(self, landed: Landed) -> set[str]:
        """Give the paths at which a job's outputs have landed. They are the user's now, to change or to delete."""
        rows = (delivery for serial, delivery in self._rows(landed.job, 0) if serial <= landed.serial)
        return {change.path for delivery in rows for change in delivery.changes} if landed.serial else set()

    def awaited(self, job: int) -> Sequence[int]:
        """Give the jobs that one has waited for in whatever way, or builds on."""
        return self._connection.ask(ListDeliveries(self.submitter, job, _END, awaited=True), DeliveryPage).awaited

    # Landing.

    def waiting(self, job: JobStatus) -> int:
        """Count a job's outputs that have not landed here."""
        changes = (change for _, each in self._rows(job.id) for change in self._remembered.of(each, job).changes)
        return len({change.path for change in changes if change.new and not change.new.is_folder})

    def collect(self, job: JobStatus, folder: str, again: bool = False) -> list[str]:
        """Land a job's outputs, and say which have had to land beside a file that has changed here.

        If this machine lacks the job's `folder`, the current one takes its place. What has landed before and has been
        deleted comes only if it is wanted `again`.
        """
        for _ in range(_ATTEMPTS):
            try:
                with self._locked():
                    return self._collect(job, folder, again)
            except Unavailable:
                continue
            except Abandoned:
                raise self._connection.lost or ClusterUnavailable("the connection was lost") from None
            except OSError as error:
                problem = f"cannot write the output {error.filename}: {error.strerror}"
                raise ClusterUnavailable(f"{problem}\nIt still waits at the head.") from None
        advice = f"`clusterctl retry --all {job.id}` makes them again."
        raise ClusterUnavailable(f"the head's copy of the outputs of job {job.id} is damaged\n{advice}")

    def forget(self, job: int) -> None:
        remove(kept_folder(self._notes, job))

    def _collect(self, job: JobStatus, folder: str, again: bool) -> list[str]:
        beside = []
        for landing in Landing.interrupted(self._notes):
            if landing.is_resumed:
                beside += self._commit(landing)
            landing.forget()

        def as_meant_here(rows: Iterable[_Row]) -> Iterator[_Row]:
            for serial, delivery in rows:
                yield serial, confined(_relocated(self._remembered.of(delivery, job), folder))

        for serial, delivery in _joined(as_meant_here(self._rows(job.id))):
            beside += self._land(serial, delivery)
        if again:
            rows = ((0, _relocated(delivery, folder)) for _, delivery in self._rows(job.id, 0))
            for _, delivery in _joined((0, confined(each)) for each in _missing(rows)):
                beside += self._land(0, delivery)
        return list(dict.fromkeys(beside))

    def _land(self, serial: int, delivery: Delivery) -> list[str]:
        landing = Landing(self._notes, f"{delivery.job}-{serial}", delivery)
        try:
            landing.stage(self._connection.fetch)
        except BaseException:
            landing.forget()
            raise
        beside = self._commit(landing)
        landing.forget()
        return beside

    def _commit(self, landing: Landing) -> list[str]:
        try:
            beside = landing.commit()
        except OSError:
            landing.forget()
            raise
        job, serial = map(int, landing.id.split("-"))
        self._connection.ask(MarkLanded(self.submitter, Landed(job, serial)), Ok)
        return beside

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            lock = take_lock(lasting_folder(self._notes) / "lock")
            try:
                yield
            finally:
                os.close(lock)

    def _pages(self, job: int, after: int | None) -> Iterator[DeliveryPage]:
        while (page := self._connection.ask(ListDeliveries(self.submitter, job, after), DeliveryPage)).rows:
            yield page
            if not page.more:
                return
            after = page.rows[-1].serial

    def _rows(self, job: int, after: int | None = None) -> Iterator[_Row]:
        for page in self._pages(job, after):
            manifests = list(self._connection.fetch(Block(row.tree, row.size) for row in page.rows))
            yield from zip((row.serial for row in page.rows), map(delivery_in, manifests), strict=True)


@functools.cache
def _submitter_in(folder: Path) -> str:
    if not (path := folder / "submitter").exists() or not path.stat().st_size:
        lock = take_lock(lasting_folder(folder) / "submitter.lock")
        try:
            if not path.exists() or not path.stat().st_size:
                with replacing(path) as file:
                    file.write(os.urandom(8).hex().encode())
        finally:
            os.close(lock)
    return path.read_text()


def _submitter() -> str:
    """Give the random name of this machine's state folder. A machine's own name changes with its network."""
    try:
        return _submitter_in(home() / "remotes")
    except OSError as error:
        raise ClusterUnavailable(f"cannot write the state folder {home()}: {error.strerror}") from None


def relocated(path: str, folder: str) -> str:
    """Give a job's path as it is meant here. On a machine that lacks its folder, nothing outside that has a place."""
    if os.path.isdir(folder):
        return path
    return os.getcwd() + path.removeprefix(folder) if is_within(path, folder) else ""


def _relocated(delivery: Delivery, folder: str) -> Delivery:
    """In another folder, nothing that is there already can be the job's to replace."""
    if os.path.isdir(folder):
        return delivery
    paths = ((relocated(change.path, folder), change) for change in delivery.changes)
    changes = [change._replace(path=path, origin=None) for path, change in paths if path]
    outputs = [moved(output, folder, os.getcwd()) for output in delivery.outputs]
    return Delivery(changes, os.getcwd(), outputs, delivery.job, delivery.whole and relocated(delivery.whole, folder))


def _joined(rows: Iterable[_Row]) -> Iterator[_Row]:
    """Join neighbours that touch different files, so that a sweep's outputs are fetched and flushed together."""
    changes: dict[str, Change] = {}
    last: _Row | None = None
    for serial, delivery in rows:
        paths = [change.path for change in delivery.changes if not (change.new and change.new.is_folder)]
        if last and (delivery.whole or len(changes) > _CHANGES_AT_ONCE or not changes.keys().isdisjoint(paths)):
            yield last[0], last[1]._replace(changes=list(changes.values()))
            changes, last = {}, None
        if delivery.whole:
            yield serial, delivery
        else:
            changes |= {change.path: change for change in delivery.changes}
            last = serial, delivery._replace(outputs=())
    if last:
        yield last[0], last[1]._replace(changes=list(changes.values()))


def _missing(rows: Iterable[_Row]) -> Iterator[Delivery]:
    """Give, of each delivery, the files that no later one has changed and that are not here."""
    deliveries = [delivery for _, delivery in rows]
    latest = {change.path: change for delivery in deliveries for change in delivery.changes}
    for delivery in deliveries:
        own = (change for change in delivery.changes if change.new and latest[change.path] is change)
        if changes := [Change(each.path, each.new, node=each.node) for each in own if not os.path.lexists(each.path)]:
            yield delivery._replace(changes=changes, whole="")

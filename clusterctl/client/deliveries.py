"""A client whose head is on another machine lands its jobs' outputs itself, and tells the head how far it has come.

The head keeps that mark for each submitter, so two machines never take each other's outputs for their own, and this
machine needs no log that could be torn.
"""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from clusterctl.base.files import lasting_folder, replacing, take_lock
from clusterctl.client.arrivals import Arrivals, Row
from clusterctl.client.connection import Connection
from clusterctl.client.format2 import Remembered
from clusterctl.data.blobs import checked
from clusterctl.data.outputs import is_within, moved
from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.folders import home
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import Bytes, GetClusterId, JobStatus
from clusterctl.protocol.stored import Delivery, File, Landed
from clusterctl.protocol.trees import DeliveryPage, ListDeliveries, MarkLanded
from clusterctl.trees.entries import Block
from clusterctl.trees.fetch import Abandoned, Unavailable
from clusterctl.trees.listings import Read, unfold
from clusterctl.trees.overlay import delivery_in, overlay
from clusterctl.trees.placing import above

# A running task's checkpoint may be replaced while it is being fetched, so a job's outputs are asked for this often.
_ATTEMPTS = 3
_END = 2**62  # No delivery comes after this serial.


class Deliveries:
    """What waits at the head for this machine."""

    def __init__(self, connection: Connection) -> None:
        self.submitter = _submitter()
        self.builds_on: set[int] = set()  # The jobs that this client submits see these jobs' outputs, which land first.
        self._connection = connection
        cluster = checked(connection.ask(GetClusterId(), Bytes).data.decode())
        self._notes = home() / "remotes" / f"{cluster}.landings"
        self._remembered = Remembered(home() / "remotes" / f"{cluster}.landed")
        self._arrivals = Arrivals(self._notes, connection.fetch, self._mark)
        self._lock = threading.Lock()
        self._unlanded: dict[str, Delivery] = {}  # By tree.

    # Before a submission.

    def overlay(
        self, files: Iterable[File], is_wanted: Callable[[str], bool] = lambda _: False, read: Read | None = None
    ) -> list[File]:
        """Give those files as they would be if this machine's earlier jobs had landed, with the new ones wanted."""
        by_path = {file.path: file for file in files}
        for delivery in self._arrivals.expected(self._all_unlanded()):
            if read:
                unfold(by_path, (change.path for change in delivery.changes), read)
            if overlay(by_path, delivery, is_wanted):
                self.builds_on.add(delivery.job)
        return list(by_path.values())

    def in_project(self, files: Sequence[File], folder: str, read: Read) -> list[File]:
        """Overlay a project's files. What is here but has been left out stays out, with all that is new in it."""
        folders = {folder, *(file.path for file in files if file.is_folder)}

        def is_new(path: str) -> bool:
            nearest = next(filter(os.path.lexists, (path, *above(path))), "")
            return is_within(path, folder) and nearest != path and nearest in folders

        return self.overlay(files, is_new, read)

    def landed(self, job: int) -> Landed:
        return Landed(job, self._connection.ask(ListDeliveries(self.submitter, job, _END), DeliveryPage).landed)

    def landed_paths(self, landed: Landed) -> set[str]:
        """Give the paths at which a job's outputs have landed. They are the user's now, to change or to delete."""
        rows = (row.delivery for row in self._rows(landed.job, 0) if row.serial <= landed.serial)
        return {change.path for delivery in rows for change in delivery.changes} if landed.serial else set()

    def awaited(self, job: int) -> Sequence[int]:
        """Give the jobs that one has waited for in whatever way, or builds on."""
        return self._connection.ask(ListDeliveries(self.submitter, job, _END, awaited=True), DeliveryPage).awaited

    # Landing.

    def waiting(self, job: JobStatus) -> int:
        """Count a job's outputs that have not landed here, and still can."""
        rows = (row for row in self._rows(job.id) if not self._arrivals.is_given_up(row))
        changes = (change for row in rows for change in self._remembered.of(row.delivery, job).changes)
        return len({change.path for change in changes if change.new and not change.new.is_folder})

    def collect(self, job: JobStatus, folder: str, again: bool = False) -> list[str]:
        """Land a job's outputs, and say which have had to land beside a file that has changed here.

        If this machine lacks the job's `folder`, the current one takes its place. What has landed before and has been
        deleted comes only if it is wanted `again`.
        """
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                with self._locked():
                    return self._collect(job, folder, again, is_last_try=not attempts_left)
            except Unavailable:
                continue
            except Abandoned:
                raise self._connection.lost or ClusterUnavailable("the connection was lost") from None
            except OSError as error:
                problem = f"cannot write the output {error.filename}: {error.strerror}"
                raise ClusterUnavailable(f"{problem}\nIt still waits at the head.") from None
        advice = f"`clusterctl retry --all {job.id}` makes them again."
        raise ClusterUnavailable(f"the head's copy of the outputs of job {job.id} is damaged\n{advice}")

    def discard(self, job: int, later: Iterable[int]) -> None:
        """Before a job is removed, let those `later` jobs that build on its unlanded outputs land without them."""
        if deliveries := [row.delivery for row in self._rows(job) if row.delivery.changes]:
            for heir in (each for each in later if job in self.awaited(each)):
                self._arrivals.inherit(heir, job, deliveries)

    def forget(self, job: int) -> None:
        if self._notes.exists():
            with self._locked():
                self._arrivals.forget(job)

    def _collect(self, job: JobStatus, folder: str, again: bool, is_last_try: bool) -> list[str]:
        rows = [
            row._replace(delivery=_relocated(self._remembered.of(row.delivery, job), folder))
            for row in self._rows(job.id)
        ]
        others = (row for row in self._all_unlanded() if os.path.isdir(row.delivery.folder)) if rows else ()
        beside = self._arrivals.land(job.id, rows, others, is_last_try)
        if again:
            beside += self._arrivals.restore([_relocated(row.delivery, folder) for row in self._rows(job.id, 0)])
        return list(dict.fromkeys(beside))

    def _mark(self, landed: Landed) -> None:
        self._connection.ask(MarkLanded(self.submitter, landed), Ok)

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

    def _rows(self, job: int, after: int | None = None) -> Iterator[Row]:
        """Yield a job's deliveries. One whose list the head has lost has no changes."""
        for page in self._pages(job, after):
            known = dict(self._unlanded)
            blocks = deque(Block(row.tree, row.size) for row in page.rows if row.tree not in known)
            while blocks:
                try:
                    for manifest in self._connection.fetch(list(blocks)):
                        known[blocks.popleft().key] = delivery_in(manifest)
                except Unavailable:  # A fetch asks ahead, so the fault may be a later block's.
                    with contextlib.suppress(Unavailable):
                        [manifest] = self._connection.fetch([block := blocks.popleft()])
                        known[block.key] = delivery_in(manifest)
            for row in page.rows:
                delivery = known.get(row.tree, Delivery((), "", (), row.job))
                yield Row(row.serial, row.tree, delivery, is_lost=row.tree not in known)

    def _all_unlanded(self) -> list[Row]:
        rows = [row for row in self._rows(0, 0) if not row.is_lost]
        self._unlanded = {row.tree: row.delivery for row in rows}
        return rows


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
    whole = delivery.whole and relocated(delivery.whole, folder)
    return delivery._replace(changes=changes, folder=os.getcwd(), outputs=outputs, whole=whole)

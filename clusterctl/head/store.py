"""Large values and files on the head's disk, and getting values there. None is ever held in memory."""

import contextlib
import functools
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from clusterctl.base.machine import machine_id
from clusterctl.core.model import HEALTHY, SUSPECT, Task
from clusterctl.data.blobs import FILE_PREFIX, BlobDirectory, checked, put_prefix, read_manifest
from clusterctl.head.durable import DurableScheduler
from clusterctl.head.server import Server
from clusterctl.launch.folders import ClusterFolder, NodeFolder
from clusterctl.protocol.client import Held, Hold, KeepManifest, Locate, Located, Upload
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import STEP, VALUE, handle_text, job_of, number_of, task_of
from clusterctl.protocol.model import HEAD, KEPT, Error, Ok, RequestError, Value, invalid, unavailable
from clusterctl.protocol.node import Peer
from clusterctl.transport.coroutines import Coroutine, called_back, until
from clusterctl.transport.link import Data
from clusterctl.transport.transfers import PullFailed, Transfers

if TYPE_CHECKING:
    from clusterctl.data.snapshots import FileCache

# A file that was uploaded this long ago, and that no job has claimed, never will be.
UNCLAIMED_SECONDS = 3600.0
_SAVE_ATTEMPTS = 3


class HeadStore:
    def __init__(self, folder: ClusterFolder, ledger: DurableScheduler, switchboard: Server) -> None:
        self.values = BlobDirectory(folder.values)
        self.files = BlobDirectory(folder.files)
        self.destinations: dict[str, Path] = {}  # Of output files on their way here.
        self.transfers = Transfers(self, lambda peer, message: switchboard.post(peer.name, message), time.monotonic)
        self._folder = folder
        self._cluster = folder.config().id
        self._ledger = ledger
        self._state = ledger.state
        self._handles = ledger.core.handles
        self._switchboard = switchboard
        self._handles.on_stated(HEAD, self.values.listing().keys() & self._handles.copies.keys(), "its file is gone")

    # For transfers.

    def find(self, key: str) -> Path | None:
        return self._directory(key).find(key) or self._nearby(key)

    def reserve(self, key: str, size: int) -> Path:
        return self.destinations.get(key) or self._directory(key).reserve(key)

    def add(self, key: str) -> None:
        if key not in self.destinations:
            self._directory(key).add(key)
        if key.startswith(VALUE):
            self._handles.on_stored(HEAD, key)

    def discard(self, key: str) -> None:
        self._directory(key).discard(key)

    def _directory(self, key: str) -> BlobDirectory:
        return self.files if key.startswith(FILE_PREFIX) else self.values

    def on_post(self, sender: str, message: Message, data: Data) -> None:
        self.transfers.receive(message, data, sender, lambda reply, data: self._switchboard.post(sender, reply, data))

    def pull(self, key: str, holders: Sequence[Peer]) -> Coroutine[PullFailed | None]:
        return called_back(lambda then: self.transfers.pull(key, holders, then))

    # Clients' blobs.

    @functools.cached_property
    def cache(self) -> "FileCache":
        """The cache is loaded only when it is used, since hashing makes a head larger."""
        from clusterctl.data.snapshots import FileCache

        return FileCache(self.files, self._folder.stamps)

    def upload(self, upload: Upload) -> Coroutine[Ok]:
        """Pull from a client whichever of its blobs are not here."""
        failures: dict[str, PullFailed | None] = {}
        while lacking := [key for key in upload.keys if not self._directory(checked(key)).touch(key)]:
            failures.clear()
            for key in lacking:
                self.transfers.pull(key, [Peer(upload.holder)], functools.partial(failures.__setitem__, key))
            while len(failures) < len(set(lacking)):
                yield
            for key, failure in failures.items():
                if failure and failure.error:
                    raise unavailable(str(self._folder.unwritable(failure.error)))
                if failure and upload.holder in failure.missing:
                    raise invalid(f"the client no longer has {key}")
        if upload.files:
            self.cache.commit(upload.files)
        return Ok()

    def keep_manifest(self, question: KeepManifest) -> Ok:
        files = self.files
        if not (files.touch(question.key) and all(files.touch(f.key) for f in read_manifest(files, question.key))):
            raise invalid("those files are no longer kept")
        return Ok()

    # Handles.

    def task(self, handle: int) -> Task:
        """The task behind a handle, or else which kind of miss it is."""
        task, job = self._ledger.recall(task_of(handle)), self._ledger.job(job_of(handle))
        if task and not task.freed and handle in task.handles():
            return task
        ever = 1 <= number_of(handle) <= job.size if job else 0 < job_of(handle) <= self._ledger.journal.jobs_ever()
        fate = "was freed" if ever and not (task and handle not in task.handles()) else "never existed in this cluster"
        raise invalid(f"handle {handle_text(handle)} {fate}", "HandleNotFound")

    def hold(self, hold: Hold) -> Held:
        task = self.task(hold.handle)
        holders = task.holders[hold.handle % STEP]
        if not holders and hold.handle not in self._handles.readers:
            raise invalid(f"handle {handle_text(hold.handle)} was freed", "HandleNotFound")
        self._handles.hold(hold.handle, hold.job, True)
        if hold.job != KEPT:
            self._ledger.core.on_awaited(self._state.jobs[hold.job], [task.id])
        return Held(before=hold.job in holders)

    def locate(self, locate: Locate) -> Coroutine[Located]:
        handles, handle = self._handles, locate.handle
        while True:
            yield from until(lambda: not self._ledger.core.members.awaited)
            self.task(handle)
            if isinstance(verdict := handles.demand(handle), Error):
                raise RequestError(verdict)
            if verdict:
                value = handles.value(handle)
                if not value.stored or (path := self._nearby(value.key)):
                    handles.on_read(handle)
                    return Located(value, str(path) if value.stored and locate.machine == machine_id() else "")
                yield from self._fetch(value)
            yield

    def save(self, values: Iterable[Value]) -> Coroutine[None]:
        """Copy them to the head's disk, except for those on nodes that stay silent."""
        deadline = time.monotonic() + self._state.settings.dead_after
        pending = [self._save(value, deadline) for value in values]
        while pending:
            pending = [fetch for fetch in pending[:16] if next(fetch, True) is None] + pending[16:]
            yield

    def save_kept(self) -> Coroutine[list[int]]:
        """Gives the handles of those that could not be saved."""
        handles, tasks = self._handles, self._state.tasks
        kept = {
            handle: value
            for handle, places in handles.copies.values()
            if places and KEPT in tasks[task_of(handle)].holders[handle % STEP]
            if (value := handles.value(handle)).stored
        }
        yield from self.save(kept.values())
        return [handle for handle, value in kept.items() if HEAD not in handles.places(value)]

    def tidy(self) -> None:
        """Remove what nothing refers to. A client uploads a value before it submits the task that names it."""
        state = self._state
        writers = tuple(put_prefix(job) for job in state.active)
        with contextlib.suppress(OSError):  # The next time will do.
            for name, stat in self.values.listing().items():
                young = state.now - stat.st_mtime < UNCLAIMED_SECONDS and name.startswith(".")
                if name not in self._handles.copies and not young and not name.startswith(writers):
                    (self.values.path / name).unlink(missing_ok=True)

    def _save(self, value: Value, deadline: float) -> Coroutine[None]:
        def holders() -> set[str]:
            """How those nodes are that it could come from."""
            places = self._handles.places(value)
            return set() if HEAD in places else {self._state.nodes[place].liveness for place in places}

        for _ in range(_SAVE_ATTEMPTS):
            yield from until(lambda: holders() != {SUSPECT}, deadline - time.monotonic())
            if HEALTHY not in holders():
                return
            yield from self._fetch(value)
        if (places := self._handles.places(value)) and HEAD not in places:
            raise unavailable(f"cannot save a value from {places[0]}: the transfer keeps stalling")

    def _nearby(self, key: str) -> Path | None:
        """A local node's copy is read where it lies."""
        copies = self._handles.copies.get(key)
        for place in copies.places if copies else ():
            if place == HEAD:
                folders = [self.values.path]
            elif not self._state.nodes[place].remote:
                folders = NodeFolder(self._folder.node(place), self._cluster, place).value_folders()
            else:
                continue
            if path := next(filter(None, (BlobDirectory(folder).find(key) for folder in folders)), None):
                return path
        return None

    def _fetch(self, value: Value) -> Coroutine[None]:
        holders = self._handles.holders_of(value)
        failure = yield from self.pull(value.key, [holder for holder in holders if holder.name != HEAD])
        if failure and failure.error:
            raise unavailable(f"cannot save a value of {value.size:,} bytes in {self.values.path}: {failure.error}")
        for place in [*failure.missing, HEAD] if failure else ():
            self._handles.on_dropped(place, [value.key], f"{place} no longer has it")

"""The head keeps large values on its disk, and never holds one in memory."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from clusterctl.base.limits import CHUNK_BYTES
from clusterctl.base.system import machine_id
from clusterctl.core.rows import HEALTHY, SUSPECT
from clusterctl.core.scheduler import Scheduler
from clusterctl.data.blobs import checked, put_prefix
from clusterctl.head.host import Host
from clusterctl.head.sessions import Sessions
from clusterctl.protocol.answers import Ok, invalid, unavailable
from clusterctl.protocol.client import Held, Hold, Locate, Located, Upload
from clusterctl.protocol.ids import STEP, is_value_key, task_of
from clusterctl.protocol.node import Peer
from clusterctl.protocol.stored import HEAD, KEPT, Value
from clusterctl.transport.coroutines import Coroutine, News, gather, run_in_thread, until
from clusterctl.transport.transfers import PullFailed, Transfers

# A file that was uploaded this long ago, and that no job has claimed, never will be.
UNCLAIMED_SECONDS = 3600.0
_SAVE_ATTEMPTS = 3
_SAVES_AT_ONCE = 16
_HOLDERS_ASKED = 4


class HeadStore:
    """The store serves the head's blobs to nodes and clients, and pulls theirs."""

    def __init__(self, host: Host, core: Scheduler, sessions: Sessions, news: News) -> None:
        self._news = news
        self.values = host.values
        self.transfers = Transfers(
            self, lambda peer, message: sessions.send_datagram(peer.name, message), host.clock, host.disk
        )
        self._host = host
        self._core = core
        self._view = core.view
        self._sessions = sessions
        self._started = host.time()
        for key in sorted(filter(core.view.is_wanted, self.values.listing())):
            if host.is_whole_value(key):  # A power cut may have caught one that was not flushed.
                core.on_stored(HEAD, key)
            else:
                self.values.remove(key)

    # Transfers use these.

    def find(self, key: str) -> Path | None:
        return self.values.find(key) or self._nearby(key)

    def reserve(self, key: str, size: int) -> Path:
        return self.values.reserve(key)

    def add(self, key: str) -> None:
        self.values.add(key)
        if is_value_key(key):
            self._core.on_stored(HEAD, key)

    def discard(self, key: str) -> None:
        self.values.discard(key)

    # Clients' blobs.

    def upload(self, upload: Upload) -> Coroutine[Ok]:
        """Pull from a client whichever of its blobs are not here."""
        try:
            for key, data in zip(upload.keys, upload.contents, strict=False):
                if data is not None and not self.values.touch(checked(key)):
                    self.values.write(key, data)
        except OSError as error:
            raise unavailable(str(self._host.folder.unwritable(error))) from None
        while lacking := [key for key in upload.keys if not self.values.touch(checked(key))]:
            failures = yield from self.transfers.pull_all(dict.fromkeys(lacking, CHUNK_BYTES), Peer(upload.holder))
            for key, failure in failures.items():
                if failure.error:
                    raise unavailable(str(self._host.folder.unwritable(failure.error)))
                if upload.holder in failure.missing:
                    raise invalid(f"the client no longer has {key}")
        if kept := [key for key in upload.keys if key.startswith(self._kept_uploads())]:
            yield from self._flush(kept)
        return Ok()

    def _kept_uploads(self) -> tuple[str, ...]:
        return tuple(put_prefix(job.id) for job in self._view.active_jobs() if not job.owner)

    def _flush(self, keys: Iterable[str]) -> Coroutine[None]:
        """Make values outlast a power cut. One that the head only passes on to a client is not worth the wait."""
        try:
            yield from self._host.flush_values(list(keys))
        except OSError as error:
            raise unavailable(f"cannot save the values in {self.values.path}: {error}") from None

    # Values.

    def hold(self, hold: Hold) -> Held:
        task = self._view.task(task_of(hold.handle))
        self._core.hold(hold)
        # A task that was not in memory has only the holder that it began with.
        return Held(before=hold.job in (task.holders[hold.handle % STEP] if task else (KEPT,)))

    def locate(self, locate: Locate) -> Coroutine[Located]:
        """Wait until a value is ready and, if it is large, in a file on the head's machine."""
        while True:
            while self._view.awaited():
                yield
            self._core.demand(locate.handle)
            if value := self._view.value(locate.handle):
                path = self._nearby(value.key) if value.stored else None
                if path or not value.stored:
                    self._core.note_read(locate.handle)
                    return Located(value, str(path) if path and locate.machine == machine_id() else "")
                yield from self._fetch(value)
                if self._nearby(value.key):  # Nothing may set off another turn before the next tick.
                    continue
            yield None if value else self._news.of(task_of(locate.handle))

    def save(self, values: Iterable[Value]) -> Coroutine[None]:
        """Copy values to the head's disk, except for those on nodes that stay silent."""
        deadline = self._host.clock() + self._view.settings.dead_after
        values = list(values)
        saves = (self._save(value, deadline) for value in values)

        def save_in_turn() -> Coroutine[None]:
            for save in saves:
                yield from save

        yield from gather(save_in_turn() for _ in range(_SAVES_AT_ONCE))
        yield from self._flush(value.key for value in values if HEAD in self._view.places(value.key))

    def save_kept(self) -> Coroutine[list[int]]:
        """Copy the kept values to the head's disk, and give the handles of those that could not be saved."""
        kept = [each for each in self._view.stored_values() if each.kept]
        yield from self.save(each.value for each in kept)
        return [each.handle for each in kept if HEAD not in self._view.places(each.value.key)]

    def tidy(self) -> Coroutine[None]:
        """Remove what nothing refers to. A client uploads a value before it submits the task that names it."""
        with contextlib.suppress(OSError):  # The next time will do.
            listing = yield from run_in_thread(self._host.loop, self.values.listing)
            view = self._view
            # A kept job's tasks claim their uploads only as they are fed, which is after it has been sealed.
            jobs = [job for job in view.active_jobs() if job.open or (job.unsettled and not job.owner)]
            uploads = tuple(put_prefix(job.id) for job in jobs)
            recently = max(self._started, view.now - UNCLAIMED_SECONDS)
            for name in view.unwanted(listing.keys()):
                if not (name.startswith(uploads) or (name.startswith(".") and listing[name].st_mtime > recently)):
                    (self.values.path / name).unlink(missing_ok=True)

    def _save(self, value: Value, deadline: float) -> Coroutine[None]:
        view, clock = self._view, self._host.clock

        def sources() -> set[str]:
            """Give the liveness of the nodes that the value could come from."""
            places = view.places(value.key)
            return set() if HEAD in places else set(map(view.liveness, places))

        for _ in range(_SAVE_ATTEMPTS):
            yield from until(lambda: sources() != {SUSPECT}, deadline - clock(), clock)
            if HEALTHY not in sources():
                return
            yield from self._fetch(value)
        if (places := view.places(value.key)) and HEAD not in places:
            raise unavailable(f"cannot save a value from {places[0]}: the transfer keeps stalling")

    def _nearby(self, key: str) -> Path | None:
        """Find a copy of a value on this machine. That of a local node is read where it lies."""
        for place in self._view.places(key):
            if place == HEAD:
                path = self.values.find(key)
            else:
                path = None if self._view.node(place).remote else self._host.find_on_node(place, key)
            if path:
                return path
        return None

    def _fetch(self, value: Value) -> Coroutine[None]:
        """Try once to pull a value from the nodes, and tell the core of any store that turns out not to have it."""
        holders = self._view.places(value.key)[:_HOLDERS_ASKED]
        outcomes: list[PullFailed | None] = []
        self.transfers.pull(value.key, [Peer(name) for name in holders if name != HEAD], outcomes.append)
        while not outcomes and self._view.places(value.key):
            yield
        if not outcomes:  # Its last holder has been declared dead, long before the pull would give up.
            self.transfers.cancel(value.key.__eq__)
        [failure] = outcomes
        if failure and failure.error:
            raise unavailable(f"cannot save a value of {value.size:,} bytes in {self.values.path}: {failure.error}")
        if failure:
            for place in (*failure.missing, HEAD):
                self._core.on_dropped(place, [value.key], f"{place} no longer has it")

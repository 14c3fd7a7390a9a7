"""The head's blocks: it takes trees from clients, serves them to nodes, and collects what no job needs."""

import contextlib
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TypeVar

from clusterctl.base.files import NoRoom
from clusterctl.base.limits import CACHE_BYTES
from clusterctl.core.scheduler import Scheduler
from clusterctl.head.host import Host
from clusterctl.head.sessions import PeerSession, Sessions
from clusterctl.protocol.answers import Ok, invalid, unavailable
from clusterctl.protocol.codec import Message, unpack
from clusterctl.protocol.node import Peer
from clusterctl.protocol.stored import File, Software, Spec
from clusterctl.protocol.trees import CHANGED, Offer
from clusterctl.record.reader import Record
from clusterctl.transport.coroutines import Coroutine, run_in_thread
from clusterctl.trees.collect import Rule, collect_packs
from clusterctl.trees.entries import Block, blocks_in, files_in, key_of
from clusterctl.trees.fetch import BlockExchange, Origin, Unavailable
from clusterctl.trees.lent import Lent
from clusterctl.trees.overlay import blocks_of_changes, delivery_in
from clusterctl.trees.store import Store

T = TypeVar("T")
# A client's latest trees are spared until a job names them.
_PINNED_TREES = 64
_CLOCK_STEP_SECONDS = 2.0


class HeadBlocks:
    """The head's store, and its exchange with nodes and clients. Methods that block say so."""

    def __init__(self, host: Host, core: Scheduler, sessions: Sessions) -> None:
        self.store = Store(host.folder.files)
        self.exchange = BlockExchange(self._send, self.store)
        self.made: dict[int, set[str]] = {}  # The head has itself made these trees for each family of jobs.
        self._storing: list[float] = []  # When each piece of work began whose blocks are not yet roots.
        self._is_collecting = False
        self._host = host
        self._view = core.view
        self._sessions = sessions

    def _send(self, peer: Peer, message: Message) -> None:
        self._host.loop.soon(lambda: self._sessions.send_datagram(peer.name, message))

    def offer(self, session: PeerSession, offer: Offer) -> Coroutine[Ok]:
        """Fetch from a client whatever is lacking, or has gone bad, of the trees that it is about to name."""
        session.pinned = [*session.pinned[-_PINNED_TREES:], *offer.trees, *offer.blocks]
        origin = Origin(Peer(offer.holder), lambda: not session.open)

        def take() -> None:
            given = Lent(offer.given)
            lists = {key: self.exchange.fetch_one(key, origin, given) for key in (*offer.trees, *offer.blocks)}
            content = (blocks_in(files_in(lists[key])) for key in offer.trees)
            self.take(itertools.chain(*content), origin, given, list(lists.values()))

        try:
            yield from self.making_room(take)
        except Unavailable as error:
            raise invalid(str(error), CHANGED) from None
        except OSError as error:
            raise unavailable(str(self._host.folder.unwritable(error))) from None
        return Ok()

    def take(self, blocks: Iterable[Block], origin: Origin | None, given: Lent, lists: Sequence[bytes] = ()) -> None:
        """Store those blocks, and after them the lists that name them. This blocks."""
        wanted = [*blocks, *(Block(given.add_bytes(data), len(data)) for data in lists)]
        if lacking := self.store.lacking(wanted):
            with contextlib.closing(self.exchange.fetch(lacking, origin, given)) as content:
                self.store.fill(lacking, content)

    def tree(self, key: str) -> Sequence[File]:
        """Give the files of a tree that a job names, or none if it names none. This blocks."""
        files = self.store.tree(key) if key else ()
        if files is None:
            raise Unavailable(key)
        return files

    def read(self, key: str) -> bytes:
        """Give a block that is here. This blocks."""
        return self.exchange.fetch_one(key, None)

    def add_tree(self, manifest: bytes, family: int, lent: Lent | None = None) -> str:
        """Store a tree that the head has made, and spare it while that family of jobs lasts. This blocks."""
        self.made.setdefault(family, set()).add(key := key_of(manifest))
        self.take(blocks_in(files_in(manifest)), None, lent or Lent(), [manifest])
        return key

    def trim(self) -> Coroutine[None]:
        yield from self.collect(Rule(budget=CACHE_BYTES))

    def collect(self, rule: Rule, spares_listed: bool = False, removed: Container[int] = ()) -> Coroutine[int]:
        """Collect all that no unfinished job, no delivery and no client that is submitting needs."""
        view = self._view
        while self._is_collecting:
            yield
        self.made = {family: trees for family, trees in self.made.items() if view.is_active(family)}
        if not self.store.path.exists():
            return 0
        sessions = (each for each in self._sessions.by_identity.values() if not each.job or view.is_open(each.job))
        roots = {*itertools.chain(*self.made.values(), *(session.pinned for session in sessions))}
        # Work that is storing blocks marks the packs that it counts on as used, so those used since it began stay.
        rule = rule._replace(spared_from=min(self._storing, default=math.inf) - _CLOCK_STEP_SECONDS)
        specs, jobs = list(view.specs()), [job.id for job in view.active_jobs()]

        def collect() -> int:
            with Record.open(self._host.folder.record) as record:
                listed = record.jobs() if spares_listed else ()
                jobs.extend(job.id for job in listed if not job.owner and job.id not in removed)
                specs.extend(spec for job in jobs for spec in record.specs(job).values())
                delivered = record.delivered_trees()
            roots.update(key for spec in specs for key in _trees_of(spec))
            roots.update(self._packages_of({spec.environment.software for spec in specs}))
            deliveries = (delivery_in(found[0]) for found in map(self.store.read, delivered) if found)
            content = (block.key for each in deliveries for block in blocks_of_changes(each.changes))
            return collect_packs(self.store, roots, itertools.chain(delivered, content), rule)

        self._is_collecting = True
        try:
            return (yield from run_in_thread(self._host.loop, collect))
        finally:
            self._is_collecting = False

    def _packages_of(self, software: Iterable[str]) -> Iterator[str]:
        for data, _ in filter(None, map(self.store.read, software)):
            yield from (each.key for build in unpack(data, Software).builds for each in build.packages if each.key)

    def making_room(self, work: Callable[[], T]) -> Coroutine[T]:
        """Do blocking work that stores blocks, and again after a collection if the disk is full."""
        try:
            return (yield from self.storing(work))
        except NoRoom as error:
            if not (yield from self.collect(Rule(room=error.lacking))):
                raise
        return (yield from self.storing(work))

    def storing(self, work: Callable[[], T]) -> Coroutine[T]:
        """Do blocking work that stores blocks. The caller makes them roots before it next yields."""
        while self._is_collecting:
            yield
        self._storing.append(began := self._host.time())
        try:
            return (yield from run_in_thread(self._host.loop, work))
        finally:
            self._storing.remove(began)


def _trees_of(spec: Spec) -> Iterable[str]:
    environment = spec.environment
    data = (each.tree for each in spec.data)
    return filter(None, (environment.code, environment.data, environment.software, spec.taken, *data))

"""A node's blocks: its host's cache, and its fetches from the head and from other nodes.

If every node took a data set or a package from the head, the head's link would carry it once for each. So the head
lines the nodes up in the order that they ask (`head/relays.py`), and each fetches from the one before it while that is
still fetching. A `Line` is this node's place in such a line. It falls back on the head if its holder is silent, cannot
be dialled, or lacks a block that it should have.
"""

import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from clusterctl.base.files import NoRoom, check_room
from clusterctl.base.limits import CACHE_BYTES, KIB
from clusterctl.node.peers import Peers
from clusterctl.protocol.codec import Message
from clusterctl.protocol.node import Peer
from clusterctl.protocol.stored import HEAD, Error, File
from clusterctl.protocol.trees import COMPLETE, GIVEN_UP, Fetching, Upstream
from clusterctl.transport.link import Link
from clusterctl.transport.loop import EventLoop
from clusterctl.trees.collect import Rule, collect_packs
from clusterctl.trees.entries import HOLE, Block, blocks_in
from clusterctl.trees.fetch import BlockExchange, Origin
from clusterctl.trees.lent import Lent
from clusterctl.trees.store import Store

REPORT_SECONDS = 0.5
# A node that has caught up with the one before it asks again after this long.
_CATCH_UP_SECONDS = 0.02
_SILENCES = 3  # Another node is given up after so many unanswered waits in a row.
# A smaller list of files comes in one reply, which costs less than flushing it.
_UNCACHED_BYTES = 64 * KIB


Ask = Callable[[Message, Callable[[Any], object]], object]  # Asks the head from any thread, and calls back.


def ask_and_wait(ask: Ask, question: Message) -> Any:
    """Give the head's answer, or raise its error as an `OSError`. This blocks, so it is not for the node's loop."""
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
    ask(question, answers.put)
    if isinstance(answer := answers.get(), Error):
        raise OSError(answer.message)
    return answer


class NodeBlocks:
    """Fetches blocks through the host's cache. Nothing there is a root, since tasks only ever see copies."""

    def __init__(self, loop: EventLoop, link: Link, peers: Peers, itself: Peer, cache: Path) -> None:
        self.store = Store(cache)
        self.exchange = BlockExchange(lambda peer, message: loop.soon(lambda: peers.send(peer, message)), self.store)
        self.itself = itself
        self.ask: Ask = lambda question, then: loop.soon(lambda: link.ask(question, then))
        self._peers = peers
        self._filled = Lent()
        self._file_locks: weakref.WeakValueDictionary[str, threading.Semaphore] = weakref.WeakValueDictionary()

    def in_line(self, what: str, is_abandoned: Callable[[], object] = lambda: False) -> "Line":
        """Join the nodes that fetch the same large thing."""

        return Line(Fetching(what, self.itself), self.ask, self._peers.can_dial, is_abandoned)

    # These block.

    def read(self, key: str) -> bytes:
        """Give a tree's list of files, or another lone block."""
        data = self.exchange.fetch_one(key, Origin(Peer(HEAD)))
        if not self.store.has(key) and len(data) > _UNCACHED_BYTES:
            with contextlib.suppress(OSError), self.store.adding() as writer:
                writer.add(key, data)
        return data

    def fetch(self, blocks: Iterable[Block]) -> Iterator[bytes]:
        """Yield those blocks, and cache the new ones once the last has been taken."""
        blocks = list(blocks)
        if any(not self.store.has(block.key) for block in blocks):
            self.store.refresh()
        lacking = set(self.store.lacking(blocks, check=False))
        size = sum(max(0, block.size) for block in lacking)
        try:
            check_room(self.store.path, size)
        except NoRoom as error:
            collect_packs(self.store, (), (), Rule(room=error.lacking))
            check_room(self.store.path, size)
        with self.store.adding() as writer:
            for block, data in zip(blocks, self.exchange.fetch(blocks, Origin(Peer(HEAD))), strict=True):
                if block in lacking and block.key != HOLE:
                    lacking.remove(block)
                    writer.add(block.key, data)
                yield data

    @contextlib.contextmanager
    def filling(self, files: Mapping[str, File]) -> Iterator[Iterator[bytes]]:
        """Give the content for the stand-ins at those paths. It is not cached, since their workspace keeps it.

        A large file travels once: other workspaces wait for it, and then read it from the first.
        """
        large = {path: file for path, file in files.items() if file.blocks}
        with contextlib.ExitStack() as stack:
            for key in sorted({file.key for file in large.values()}):
                stack.enter_context(self._file_locks.setdefault(key, threading.Semaphore()))
            yield self.exchange.fetch(blocks_in(files.values()), Origin(Peer(HEAD)), self._filled)
            for path, file in large.items():
                self._filled.add_file(file, path)

    def prefetch(self, blocks: Iterable[Block]) -> None:
        for _ in self.fetch(self.store.lacking(blocks, check=False)):
            pass

    def trim(self) -> None:
        collect_packs(self.store, (), (), Rule(budget=CACHE_BYTES))


class Line(Origin):
    """An origin that follows the head's word on whom to fetch from, and tells it how far the fetch has come."""

    def __init__(
        self, progress: Fetching, ask: Ask, can_dial: Callable[[Peer], bool], is_abandoned: Callable[[], object]
    ) -> None:
        super().__init__(Peer(HEAD), is_abandoned)
        self._progress = progress
        self._ask = ask
        self._can_dial = can_dial
        self._is_complete = True
        self._answered = threading.Event()
        self._told = 0.0

    def begin(self, total: int) -> None:
        self._progress = self._progress._replace(total=total)
        self._tell()
        self._answered.wait(REPORT_SECONDS)

    def on_block(self, size: int) -> None:
        self._progress = self._progress._replace(done=self._progress.done + size)
        self._tell_now_and_then()

    def on_silence(self, times: int) -> None:
        if times >= _SILENCES and self.holder.name != HEAD:
            self._shun(self.holder)
        self._tell_now_and_then()

    def on_missing(self, key: str) -> None:
        if self.holder.name == HEAD:
            super().on_missing(key)
        if self._is_complete:
            self._shun(self.holder)
        else:
            time.sleep(_CATCH_UP_SECONDS)
        self._tell_now_and_then()

    def end(self, is_complete: bool) -> None:
        """Tell the head whether this node can now serve all of it."""
        self._ask(self._progress._replace(stage=COMPLETE if is_complete else GIVEN_UP), lambda _: None)

    def _shun(self, holder: Peer) -> None:
        self._progress = self._progress._replace(shunned=[*self._progress.shunned, holder.name])
        self.holder, self._is_complete = Peer(HEAD), True

    def _tell_now_and_then(self) -> None:
        if self._answered.is_set() and time.monotonic() - self._told > REPORT_SECONDS:
            self._tell()

    def _tell(self) -> None:
        self._told = time.monotonic()
        self._answered.clear()
        self._ask(self._progress, self._on_answer)

    def _on_answer(self, answer: Upstream | Error) -> None:
        if isinstance(answer, Upstream) and answer.holder.name not in self._progress.shunned:
            if answer.holder.name == HEAD or self._can_dial(answer.holder):
                self.holder, self._is_complete = answer
            else:  # Through the head it would cross that link twice.
                self._shun(answer.holder)
        self._answered.set()

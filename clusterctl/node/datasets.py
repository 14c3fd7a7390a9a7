"""A node stores each data set once on its host, as a read-only tree, and passes its blocks on to the next node.

Nothing is fetched if the node sees the very files that the head does, which a fingerprint of their inodes and times
tells. A new version reuses what it can of the earlier one, which is then removed unless a job still uses it.
"""

import functools
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from clusterctl.base.limits import DATA_SECONDS
from clusterctl.data.datasets import fingerprint
from clusterctl.node.blocks import Line, NodeBlocks
from clusterctl.protocol.answers import RequestError, host_trouble, unavailable
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.stored import DataSet, Spec
from clusterctl.protocol.trees import FindData
from clusterctl.transport.coroutines import Coroutine, Memo, answer_to, run_in_thread
from clusterctl.transport.link import Link
from clusterctl.transport.loop import EventLoop
from clusterctl.trees.checkout import Checkout, Checkouts, Tree
from clusterctl.trees.collect import Rule, collect_checkouts, hold, make_room
from clusterctl.trees.fetch import Unavailable
from clusterctl.trees.lent import Lent

_Use = tuple[int, DataSet]  # A job, and a data set of its.


class DataSetCache:
    """Brings data sets into `folder`, which other nodes may share. Its roots there go by the name `owner`."""

    def __init__(self, loop: EventLoop, link: Link, blocks: NodeBlocks, folder: Path, owner: str) -> None:
        self._loop = loop
        self._link = link
        self._blocks = blocks
        self._checkouts = Checkouts(folder, read_only=True)
        self._owner = owner
        self._places: Memo[_Use, str] = Memo()
        self._trees: dict[_Use, str] = {}
        self._lent: dict[str, Lent] = {}  # By tree. The latest of each data set stays, for nodes that come later.
        self._latest: dict[str, str] = {}  # By path.
        self._bringing: set[str] = set()
        self._holding = threading.Lock()

    def places(self, spec: Spec) -> Coroutine[list[str]]:
        """Give the place of each of a spec's data sets, once all are here."""
        places = []
        for data in spec.data:
            places.append((yield from self._places.get((job_of(spec.id), data), self._bring(spec.id, data))))
        return places

    def prune(self, specs: Iterable[Spec]) -> None:
        """Let go of the data sets that none of these specs uses."""
        wanted = {(job_of(spec.id), data) for spec in specs for data in spec.data}
        self._places.keep(wanted.__contains__)
        if self._trees.keys() - wanted:
            self._trees = {use: tree for use, tree in self._trees.items() if use in wanted}
            for tree in self._lent.keys() - self._trees.values() - set(self._latest.values()):
                self._blocks.exchange.take_back(self._lent.pop(tree))
            self._loop.in_thread(self._hold)

    def trim(self) -> None:
        """Renew the node's roots, and remove the data sets that no job has used for long. This blocks."""
        self._hold()
        collect_checkouts(self._checkouts, Rule(before=time.time() - DATA_SECONDS))

    def close(self) -> None:
        hold(self._checkouts.path, self._owner, ())

    def _bring(self, spec: int, data: DataSet) -> Coroutine[str]:
        use = job_of(spec), data
        try:
            seen = yield from run_in_thread(self._loop, lambda: None if data.tree else fingerprint(data.path))
            if not (tree := (yield from answer_to(self._link, FindData(spec, data, seen))).text):
                return data.path
            self._trees[use] = self._latest[data.path] = tree
            while data.path in self._bringing:  # It may be the same version, or have most of this one.
                yield
            if tree not in self._lent:
                self._blocks.exchange.lend(self._lent.setdefault(tree, Lent()))
            line = self._blocks.in_line(tree, lambda: use not in self._trees)
            self._bringing.add(data.path)
            work = functools.partial(self._check_out, data.path, tree, line, self._lent[tree])
            checkout = yield from run_in_thread(self._loop, work)
        except Unavailable:
            raise unavailable(f"{data.path} changed while it was being sent\nSubmit the job again.") from None
        except OSError as error:
            raise RequestError(host_trouble(f"store the data set {data.path}", error)) from None
        return checkout.root + data.path

    # These block.

    def _hold(self) -> None:
        with self._holding:
            hold(self._checkouts.path, self._owner, set(self._trees.copy().values()))

    def _check_out(self, path: str, key: str, line: Line, lent: Lent) -> Checkout:
        checkouts, checkout = self._checkouts, None
        try:
            self._hold()
            if checkout := checkouts.find(key):
                if not lent.places:
                    checkout.lend(lent)
                return checkout
            tree, exchange = Tree(path, key, self._blocks.read(key)), self._blocks.exchange
            earlier = checkouts.earlier(path)
            make_room(checkouts, [tree], at_most=checkouts.room_for([tree]))
            lent.places.clear()
            checkouts.make([tree], lambda blocks, here: exchange.fetch(blocks, line, here), lent)
            collect_checkouts(checkouts, Rule(before=time.time() + 1), among=earlier)
            if not (checkout := checkouts.find(key)):
                raise OSError(f"its files in {checkouts.path} do not stay as they were written")
            return checkout
        finally:
            line.end(is_complete=checkout is not None)
            self._loop.soon(lambda: self._bringing.discard(path))

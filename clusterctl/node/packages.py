"""A node checks each package out once on its host, and passes its blocks on to the next node."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from clusterctl.base.files import take_lock
from clusterctl.base.limits import PACKAGES_BYTES
from clusterctl.node.blocks import Ask, Line, NodeBlocks, ask_and_wait
from clusterctl.protocol.codec import pack
from clusterctl.protocol.node import Peer
from clusterctl.protocol.software import FindTrees, FoundTrees
from clusterctl.protocol.stored import HEAD, File, Package
from clusterctl.trees.checkout import Checkout, Checkouts, Tree
from clusterctl.trees.collect import RECENT_SECONDS, Rule, collect_checkouts, hold, make_room
from clusterctl.trees.entries import Block, files_in, key_of
from clusterctl.trees.fetch import Origin, Unavailable
from clusterctl.trees.lent import Lent

T = TypeVar("T")
# A head that has been restarted serves a package only once it has been asked for it again.
_ASKINGS = 3
# A checkout's folder has an empty file whose name is this and the package's identity.
_LABEL = "is-"


class Packages:
    """Brings packages into `folder`, which other nodes may share. Every method blocks, and any thread may call it."""

    def __init__(self, blocks: NodeBlocks, ask: Ask, folder: Path, cluster: str, node: str) -> None:
        self.blocks = blocks
        self._ask = ask
        self._checkouts = Checkouts(folder, read_only=False)
        self._cluster = cluster
        self._owner = f"{cluster}-{node}"
        self._used: dict[object, tuple[set[str], Lent]] = {}  # By prefix: the trees that it uses and lends.
        self._holding = threading.Lock()

    def held(self, packages: Iterable[Package], user: object) -> dict[Package, Checkout]:
        """Give those of the packages that are here and sound."""
        labels = {path.name: path.parent for path in self._checkouts.path.glob(f"[!.]*/{_LABEL}*")}
        folders = {each: folder for each in packages if (folder := labels.get(_LABEL + each.identity))}
        self._use(user, (folder.name.split(".")[1] for folder in folders.values()))
        found = {each: self._checkouts.find(folder.name.split(".")[1]) for each, folder in folders.items()}
        return {each: checkout for each, checkout in found.items() if checkout}

    def outlines(self, packages: Sequence[Package], software: str) -> list[Sequence[File]]:
        """List the files of packages. The head has the content of their metadata."""
        return list(map(files_in, self._lists(self._trees(packages, software, is_outline=True))))

    def fetch(self, packages: Sequence[Package], software: str, user: object) -> list[Checkout]:
        """Give the packages in order, fetching those that are not here."""

        def attempt() -> list[Checkout]:
            trees = self._trees(packages, software, is_outline=False)
            lent = self._use(user, (each.key for each in trees))
            line, found = self.blocks.in_line(f"{software} {key_of(pack(sorted(each.key for each in trees)))}"), {}
            try:
                found = self._check_out({each.key: each for each in trees}, line, lent)
            finally:
                line.end(is_complete=bool(found))
            for each in trees:
                Path(found[each.key].root).with_name(_LABEL + each.identity).write_bytes(b"")
            return [found[each.key] for each in trees]

        return with_retries(attempt)

    def release(self, user: object) -> None:
        if used := self._used.pop(user, None):
            self.blocks.exchange.take_back(used[1])
            self._hold()

    def renew(self) -> None:
        """Renew the node's roots, and remove the packages that a release without trees has left."""
        self._hold()
        collect_checkouts(self._checkouts, Rule(time.time() - RECENT_SECONDS), among=self._checkouts.path.glob("p-*"))

    def close(self) -> None:
        hold(self._checkouts.path, self._owner, ())

    def _use(self, user: object, keys: Iterable[str]) -> Lent:
        if user not in self._used:
            self._used[user] = set(), Lent()
            self.blocks.exchange.lend(self._used[user][1])
        self._used[user][0].update(list(keys))
        self._hold()
        return self._used[user][1]

    def _hold(self) -> None:
        with self._holding:
            hold(self._checkouts.path, self._owner, set().union(*(keys for keys, _ in self._used.copy().values())))

    def _trees(self, packages: Sequence[Package], software: str, is_outline: bool) -> list[Package]:
        """Give the packages with their trees. Those that have none yet are on the shelf of the head's machine."""
        if not (unread := [each.shelved for each in packages if not each.key]):
            return list(packages)
        answer: FoundTrees = ask_and_wait(self._ask, FindTrees(software, unread, is_outline))
        trees = dict(zip(unread, answer.packages, strict=True))
        pairs = ((each, each if each.key else trees[each.shelved]) for each in packages)
        return [each._replace(key=tree.key, size=tree.size, list_size=tree.list_size) for each, tree in pairs]

    def _lists(self, packages: Sequence[Package]) -> list[bytes]:
        blocks = [Block(each.key, each.list_size) for each in packages]
        return list(self.blocks.exchange.fetch(blocks, Origin(Peer(HEAD))))

    def _check_out(self, packages: dict[str, Package], line: Line, lent: Lent) -> dict[str, Checkout]:
        found: dict[str, Checkout] = {}

        def lacking() -> list[str]:
            for key in packages.keys() - found.keys():
                if checkout := self._checkouts.find(key):
                    found[key] = checkout
                    checkout.lend(lent)
            return sorted(packages.keys() - found.keys())

        with contextlib.ExitStack() as stack:
            for key in lacking():  # Another job, or another node with this disk, may be bringing it.
                stack.callback(os.close, take_lock(self._checkouts.path / f".{self._cluster}-{key}"))
            if keys := lacking():
                self._fetch([packages[key] for key in keys], line, lent)
        if keys := lacking():
            raise OSError(f"the files of {packages[keys[0]].name} in {self._checkouts.path} do not stay as written")
        return found

    def _fetch(self, packages: Sequence[Package], line: Line, lent: Lent) -> None:
        checkouts, exchange, lists = self._checkouts, self.blocks.exchange, self._lists(packages)
        trees = [Tree(each.name, each.key, manifest) for each, manifest in zip(packages, lists, strict=True)]
        collect_checkouts(checkouts, Rule(budget=PACKAGES_BYTES))
        make_room(checkouts, trees, at_most=sum(each.size for each in packages))
        checkouts.make(trees, lambda blocks, here: exchange.fetch(blocks, line, here), lent)


def with_retries(fetch: Callable[[], T]) -> T:
    """Fetch something of a job's packages, and again if the head has turned out to lack it."""
    for _ in range(_ASKINGS):
        with contextlib.suppress(Unavailable):
            return fetch()
    raise OSError("the head no longer has the job's packages as they were submitted\nSubmit the job again.")

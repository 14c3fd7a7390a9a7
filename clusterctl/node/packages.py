"""A node checks each package out once on its host, passes its blocks on to the next node, and links environments.

The links are hard ones, since a binary finds the libraries of other packages from its real path.
"""

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from clusterctl.base.files import NoRoom, check_room, link_or_copy, remove, take_lock
from clusterctl.base.limits import PACKAGES_BYTES
from clusterctl.node.blocks import Line, NodeBlocks
from clusterctl.protocol.codec import pack
from clusterctl.protocol.node import Peer
from clusterctl.protocol.stored import HEAD, Package
from clusterctl.trees.checkout import Checkout, Checkouts, Tree, make_folders
from clusterctl.trees.collect import RECENT_SECONDS, Rule, collect_checkouts, hold
from clusterctl.trees.entries import Block, key_of
from clusterctl.trees.fetch import Origin
from clusterctl.trees.lent import Lent


class Packages:
    """Brings packages into `folder`, which other nodes may share.

    Every method blocks, and any thread may call it.
    """

    def __init__(self, blocks: NodeBlocks, folder: Path, cluster: str, node: str) -> None:
        self._blocks = blocks
        self._checkouts = Checkouts(folder, read_only=False)
        self._cluster = cluster
        self._owner = f"{cluster}-{node}"
        self._linked: dict[Path, tuple[Sequence[Package], Lent]] = {}  # By the prefix of each environment.
        self._lacking: set[str] = set()  # A damaged tree's folder stays until it is collected.
        self._holding = threading.Lock()

    def held(self) -> list[str]:
        """Give the keys of the packages that are here."""
        return list(set(self._checkouts.keys().values()) - self._lacking)

    def link(self, packages: Sequence[Package], prefix: Path, software: str) -> None:
        """Make an environment's files. Raise `Unavailable` if the head lacks a package that is not here."""
        _, lent = self._linked[prefix] = packages, Lent()
        self._blocks.exchange.lend(lent)
        line, found = self._blocks.in_line(f"{software} {key_of(pack(packages))}"), []
        try:
            self._hold()
            found = self._check_out({each.key: each for each in packages}, line, lent)
        finally:
            line.end(is_complete=bool(found))
        for checkout in found:
            link_files(checkout, str(prefix))

    def unlink(self, prefix: Path) -> None:
        """Remove an environment, and let go of its packages."""
        remove(prefix)
        if linked := self._linked.pop(prefix, None):
            self._blocks.exchange.take_back(linked[1])
            self._hold()

    def renew(self) -> None:
        """Renew the node's roots, and remove the packages that a release without trees has left."""
        self._hold()
        collect_checkouts(self._checkouts, Rule(time.time() - RECENT_SECONDS), among=self._checkouts.path.glob("p-*"))

    def close(self) -> None:
        hold(self._checkouts.path, self._owner, ())

    def _hold(self) -> None:
        with self._holding:
            keys = {each.key for packages, _ in self._linked.copy().values() for each in packages}
            hold(self._checkouts.path, self._owner, keys)

    def _check_out(self, packages: dict[str, Package], line: Line, lent: Lent) -> list[Checkout]:
        found: dict[str, Checkout] = {}

        def lacking() -> list[str]:
            for key in packages.keys() - found.keys():
                if checkout := self._checkouts.find(key):
                    found[key] = checkout
                    checkout.lend(lent)
            self._lacking.update(packages.keys() - found.keys())
            self._lacking.difference_update(found)
            return sorted(packages.keys() - found.keys())

        with contextlib.ExitStack() as stack:
            for key in lacking():  # Another job, or another node with this disk, may be bringing it.
                stack.callback(os.close, take_lock(self._checkouts.path / f".{self._cluster}-{key}"))
            if keys := lacking():
                self._fetch([packages[key] for key in keys], line, lent)
        if keys := lacking():
            raise OSError(f"the files of {packages[keys[0]].name} in {self._checkouts.path} do not stay as written")
        return [found[key] for key in packages]

    def _fetch(self, packages: Sequence[Package], line: Line, lent: Lent) -> None:
        checkouts, exchange = self._checkouts, self._blocks.exchange
        lists = exchange.fetch([Block(each.key, each.list_size) for each in packages], Origin(Peer(HEAD)))
        trees = [Tree(each.name, each.key, manifest) for each, manifest in zip(packages, lists, strict=True)]
        collect_checkouts(checkouts, Rule(budget=PACKAGES_BYTES))
        try:
            check_room(checkouts.path, sum(each.size for each in packages))
        except NoRoom as error:
            collect_checkouts(checkouts, Rule(room=error.lacking))
            check_room(checkouts.path, checkouts.room_for(trees))
        checkouts.make(trees, lambda blocks, here: exchange.fetch(blocks, line, here), lent)


def link_files(checkout: Checkout, prefix: str) -> None:
    """Put a package in an environment."""
    make_folders(prefix, checkout.files)
    for file in checkout.files:
        with contextlib.suppress(FileExistsError):  # Old namespace packages each bring the same `__init__.py`.
            if file.link:
                os.symlink(file.link, f"{prefix}/{file.path}")
            else:
                link_or_copy(checkout.path(file), f"{prefix}/{file.path}")

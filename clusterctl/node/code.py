"""The frozen code and the stdin of a node's jobs, as one file for each key, which is how runners read them."""

import os
import threading
from collections.abc import Callable, Container
from pathlib import Path

from clusterctl.base.files import private_folder, remove
from clusterctl.data.blobs import checked
from clusterctl.node.blocks import NodeBlocks
from clusterctl.trees.checkout import write_file
from clusterctl.trees.entries import blocks_in, files_in


class CodeFolder:
    """A folder that is the node's own, and lasts only as long as the node. So no other cluster can trim it."""

    def __init__(self, path: Path, blocks: NodeBlocks) -> None:
        self.path = path
        self.trees: dict[str, set[str]] = {}  # The keys of each tree that is here, its own among them.
        self._blocks = blocks
        self._lock = threading.Lock()

    def add(self, tree: str) -> None:
        """Write a tree's files. This blocks."""
        manifest = self._blocks.read(tree)
        files = {checked(file.key): file._replace(mode=0o600) for file in files_in(manifest)}
        with self._lock:
            private_folder(self.path, parents=False)
            lacking = [file for key, file in files.items() if not os.path.exists(self.path / key)]
            content, partial = self._blocks.fetch(blocks_in(lacking)), str(self.path / ".partial")
            for file in lacking:
                remove(partial)
                write_file(partial, file, content)
                os.rename(partial, self.path / file.key)
            next(content, None)  # This lets the fetch finish.
            if not (self.path / checked(tree)).exists():
                Path(partial).write_bytes(manifest)
                os.rename(partial, self.path / tree)
            self.trees[tree] = {tree, *files}

    def keep(self, wanted: Container[str]) -> Callable[[], None]:
        """Forget all other trees, and give the blocking work that removes their files."""
        for tree in [tree for tree in list(self.trees) if tree not in wanted]:
            del self.trees[tree]

        def remove_others() -> None:
            with self._lock:
                keys = set().union(*list(self.trees.values()))
                for path in self.path.glob("*"):
                    if path.name not in keys:
                        path.unlink()

        return remove_others

"""A view is how one attempt sees the files: in the folder itself or in a copy, with its data sets and programs.

A trace must mean the same on another node and in another job, where all of those lie elsewhere. So it names a file of
the project by its path at home, and one of a data set or of the job's environment by a mark.
"""

import functools
import os
import time
from collections.abc import Iterable, Iterator, Sequence

from clusterctl.base.files import Stamp, is_young
from clusterctl.data import project
from clusterctl.data.outputs import is_within
from clusterctl.data.sightings import FOLDER, LISTED, PROBED, STATTED, change_between, has_content, names_in, sight
from clusterctl.node.prefix import Prefix
from clusterctl.node.workspace import Workspace
from clusterctl.protocol.stored import UNREAD, Sighting
from clusterctl.trees.scan import Scanner, StampIndex

ENVIRONMENT, DATA = "the environment", "the data set "


class FolderView:
    """One view. Its methods block. `places` says where each marked folder lies, and `frozen` has the code's keys."""

    def __init__(
        self,
        index: StampIndex,
        workspace: Workspace | None = None,
        tops: Sequence[str] = (),
        places: Iterable[tuple[str, str]] = (),
        frozen: dict[str, str] | None = None,
        prefix: Prefix | None = None,
    ) -> None:
        self._prefix = prefix
        self._index = index
        self._workspace = workspace
        self._root = workspace.root if workspace else ""
        self._tops = tops
        self._places = dict(places) | ({ENVIRONMENT: str(prefix.path)} if prefix else {})
        self._frozen = frozen or {}
        self._is_in_environment = functools.cache(lambda folder: project.is_in_environment(f"{folder}/"))

    def shared_name(self, here: str) -> str:
        """Give the name that any node knows a path by, or nothing if it is this node's own."""
        for mark, place in self._places.items():
            if is_within(here, place):
                return mark + here[len(place) :]
        if self._root:
            real_root = os.path.realpath(self._root) if not here.startswith(self._root) else self._root
            return here[len(real_root) :] if is_within(here, real_root) else ""
        is_shared = any(is_within(here, top) for top in self._tops)
        return here if is_shared and not self._is_in_environment(os.path.dirname(here)) else ""

    def place_of(self, name: str) -> str:
        if name.startswith("/"):
            return self._root + name
        mark, slash, rest = name.partition("/")
        return self._places[mark] + slash + rest if mark in self._places else ""

    def sight(self, name: str, use: str, here: str = "") -> Sighting:
        """Look at a path as it would be at home, without reading it."""
        here = here or self.place_of(name)
        if name.startswith(ENVIRONMENT):
            return self._sight_in_environment(name, here)
        seen = sight(name, use, here)
        if seen.link.startswith("/"):
            seen = seen._replace(link=self.shared_name(seen.link) or seen.link)
        if self._workspace:
            return at_home(seen, self._workspace)
        is_new = is_young(Stamp(seen.changed_ns, seen.size, 0, seen.modified_ns), time.time())
        return seen._replace(changed_ns=0) if is_new else seen

    def key_of(self, seen: Sighting, here: str = "") -> str:
        """Sum up a file's content or a folder's names, or give nothing if that cannot be done."""
        here = here or self.place_of(seen.path)
        if seen.key:
            return seen.key
        if seen.use == LISTED:
            return names_in(here)
        try:
            found, workspace = os.stat(here := os.path.realpath(here)), self._workspace
            if workspace and (stand_in := workspace.stand_ins.find(here, found)):
                source = workspace.stand_ins.source_of(stand_in)
                return next((file.key for file in workspace.stand_ins.home.look_up([source])), "")
            return Scanner(self._index).entry(here, found).key
        except OSError:
            return ""

    def is_as_frozen(self, seen: Sighting) -> bool:
        """Say whether a module is still as it was submitted, which is how a task imports it."""
        return seen.path not in self._frozen or self._frozen[seen.path] == self.key_of(seen._replace(use=PROBED))

    def changes(self, sightings: Iterable[Sighting]) -> Iterator[tuple[Sighting, str]]:
        for then in sightings:
            now = self.sight(then.path, then.use)
            change = change_between(then, now, functools.partial(self.key_of, now))
            if change or not self.is_as_frozen(now):
                yield then, change or "has changed"

    def _sight_in_environment(self, name: str, here: str) -> Sighting:
        """Look only at size and time, since reading would fetch a package. What the node has made need only exist."""
        seen = sight(name, STATTED, here)._replace(link="", changed_ns=0, inode=0)
        is_written_here = self._prefix is not None and seen.modified_ns >= self._prefix.made_ns
        return Sighting(name, PROBED, seen.kind) if is_written_here or seen.kind == FOLDER else seen


def at_home(seen: Sighting, workspace: Workspace) -> Sighting:
    """Give a file of a copy the content and the time of change that it is known to have at home."""
    known = workspace.known.get(seen.path) if has_content(seen) else None
    if known is None or (known.file.size, known.file.modified_ns or seen.modified_ns) != (seen.size, seen.modified_ns):
        return seen._replace(changed_ns=0, inode=0)
    return seen._replace(
        changed_ns=known.file.changed_ns, inode=0, key="" if known.file.key == UNREAD else known.file.key
    )

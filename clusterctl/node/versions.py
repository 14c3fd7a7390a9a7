"""What a node knows of the versions that files have at home, which a landing needs to spare the user's edits."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator

from clusterctl.base.files import Stamp
from clusterctl.data.outputs import is_within
from clusterctl.protocol.stored import Change, File
from clusterctl.trees.journals import partners_of

Seen = tuple[Change, Stamp | None]  # The file had that stamp here when it was read.


class Versions:
    """For each path of one job's directory: the version that it began with, and the one that last went home."""

    def __init__(self) -> None:
        self._travelling: set[str] = set()
        self._origins: dict[str, File] = {}
        self._taken: dict[str, File] = {}  # These were at the tasks' outputs at home, though they were not sent.
        self._sent: dict[str, File] = {}

    @contextlib.contextmanager
    def sending(self) -> Iterator[Callable[[Collection[str]], bool]]:
        """Give a function that claims paths for the block if none is on its way, so no version overtakes another."""
        claimed: list[str] = []

        def claim(paths: Collection[str]) -> bool:
            if is_free := self._travelling.isdisjoint(paths):
                self._travelling.update(paths)
                claimed.extend(paths)
            return is_free

        try:
            yield claim
        finally:
            self._travelling.difference_update(claimed)

    def note_brought(self, files: Iterable[File]) -> None:
        for file in files:
            self._origins[file.path] = file
            self._sent.pop(file.path, None)

    def note_taken(self, files: Iterable[File]) -> None:
        self._taken.update((file.path, file) for file in files)

    def note_sent(self, changes: Iterable[Change]) -> None:
        for change in changes:
            if change.new:
                self._sent[change.path] = change.new
            else:
                self.forget(change.path)

    def begin_anew(self, top: str, files: Iterable[File]) -> None:
        """Note that a checkpoint has been made just as it is at home."""
        for path in self.within(top):
            self.forget(path)
        self.note_brought(file for file in files if is_within(file.path, top))

    def within(self, top: str) -> list[str]:
        return [path for path in {*list(self._origins), *list(self._sent)} if is_within(path, top)]

    def has_sent(self, path: str) -> bool:
        return path in self._sent

    def latest(self, path: str) -> File | None:
        return self._sent.get(path) or self._origins.get(path)

    def change(self, path: str, new: File | None, real: str = "") -> Change:
        """Describe a new version. The file may have come here by its `real` path, behind a link."""
        origins = (known.get(each) for known in (self._origins, self._taken) for each in (path, real))
        earlier = self._sent.get(path) or self._sent.get(real)
        had = (known.get(each) for each in partners_of(path) for known in (self._origins, self._sent))
        partners = list(filter(None, had))
        origin = next(filter(None, origins), None)
        return Change(path, new, origin, [earlier] if earlier else (), partners=partners or ())

    def forget(self, path: str) -> None:
        for known in self._origins, self._taken, self._sent:
            known.pop(path, None)

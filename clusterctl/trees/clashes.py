"""Where a job's files go when they clash with what is there: beside it, under a name with the job and the node.

Two nodes may also give one name to a new folder each, as Lightning's `version_0`. Files land one by one, so the two are
mixed until some file clashes. That node's files are then moved to a folder beside, where all its later ones land too.
"""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import NAME_MAX_BYTES, flush, lasting_folder, remove
from clusterctl.protocol.codec import pack, unpack_all
from clusterctl.protocol.stored import Change


class BesideNames:
    """Names what a job lands beside the user's files. A log says which of its landings has written which name."""

    def __init__(self, log: Path, landing: str, job: int) -> None:
        self._log = log
        self._landing = landing
        self._job = job
        self.names: dict[str, str] = {}  # What this try has claimed, by the path that each is beside.

    def name(self, path: str, node: str, may_replace: Callable[[str], bool] = lambda _: True) -> str:
        """Claim the first name beside a path that is free, or that this job has written before and may replace."""
        if path not in self.names:
            folder, stem = os.path.split(path)
            suffix = f".job{self._job}.{node}".replace("/", "_").rstrip(".")
            for end in itertools.chain([suffix], (f"{suffix}.{number}" for number in itertools.count(2))):
                name = os.path.join(folder, os.fsdecode(os.fsencode(stem)[: NAME_MAX_BYTES - len(end.encode())]) + end)
                if not os.path.lexists(name):
                    break
                if any(name == each for _, each in self._entries()) and may_replace(name):
                    break
            lasting_folder(self._log.parent)
            with self._log.open("ab") as log:
                log.write(os.fsencode(f"\0{self._landing} {name}\0"))
            flush([self._log, self._log.parent])
            self.names[path] = name
        return self.names[path]

    def written(self) -> list[str]:
        """Give the names that this landing has written, in this try or an earlier one."""
        names = dict.fromkeys(name for landing, name in self._entries() if landing == self._landing)
        return list(filter(os.path.lexists, names))

    def _entries(self) -> Iterator[tuple[str, str]]:
        text = os.fsdecode(self._log.read_bytes()) if self._log.exists() else ""
        return (entry.partition(" ")[::2] for entry in text.split("\0"))


class _Noted(NamedTuple):
    """A node has landed a file at that path, or its folder of that path is at `place`."""

    node: str
    path: str
    place: str = ""


class NewFolders:
    """The folders that one job's nodes have made. `notes` has a log of their files, and one of their moves."""

    def __init__(self, notes: Path) -> None:
        self._files, self._moves = notes / ".made", notes / ".apart"

    def redirected(self, changes: Iterable[Change]) -> list[Change]:
        """Give the changes, with those in a folder that has been set apart at their places there."""
        redirected = list(changes)
        for node, folder, place in _read(self._moves):
            for at, change in enumerate(redirected):
                if change.node == node and f"{change.path}/".startswith(f"{folder}/"):
                    redirected[at] = change._replace(path=place + change.path[len(folder) :], new_folder="")
        return redirected

    def settle(self, changes: Iterable[Change], beside: dict[str, str], name: Callable[[str, str], str]) -> None:
        """Note what has landed. Set apart each folder of which a file is `beside` its path, under a new `name`."""
        made = [change for change in changes if change.new_folder]
        _append(self._files, [_Noted(change.node, change.path) for change in made])
        for node, folder in sorted({(change.node, change.new_folder) for change in made if change.path in beside}):
            if not any(each.node == node and f"{folder}/".startswith(f"{each.path}/") for each in _read(self._moves)):
                self._set_apart(node, folder, name(folder, node), beside)

    def _set_apart(self, node: str, folder: str, place: str, beside: dict[str, str]) -> None:
        _append(self._moves, [_Noted(node, folder, place)])
        flush([self._moves])
        landed = [each for each in _read(self._files) if each.path.startswith(f"{folder}/")]
        shared, touched = {each.path for each in landed if each.node != node}, set()
        for path in dict.fromkeys(each.path for each in landed if each.node == node):
            source, target = beside.get(path, path), place + path[len(folder) :]
            with contextlib.suppress(FileNotFoundError):
                os.lstat(source)
                os.makedirs(os.path.dirname(target), exist_ok=True)
                if source == path and path in shared:  # Both have made the very same file.
                    remove(target)
                    shutil.copy2(source, target, follow_symlinks=False)
                else:
                    os.replace(source, target)
                touched |= {os.path.dirname(source), os.path.dirname(target)}
        for emptied in sorted(touched, reverse=True):
            with contextlib.suppress(OSError):  # It stays while it holds anything.
                while emptied.startswith(f"{folder}/"):
                    os.rmdir(emptied)
                    emptied = os.path.dirname(emptied)
        flush(filter(os.path.lexists, [*touched, folder, os.path.dirname(place)]))


def _read(log: Path) -> list[_Noted]:
    return list(unpack_all(log.read_bytes(), _Noted)) if log.exists() else []


def _append(log: Path, entries: list[_Noted]) -> None:
    if entries:
        with open(lasting_folder(log.parent) / log.name, "ab") as file:
            file.writelines(map(pack, entries))

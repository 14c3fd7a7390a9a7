"""A job's reach is what its nodes may ask for and change at home: its folders, less what is left out of them."""

import os
import re
import stat
from collections.abc import Callable, Iterable
from typing import TypeVar

from clusterctl.base.files import is_ours
from clusterctl.protocol.stored import Bounds, Exclusion, File
from clusterctl.trees.placing import above
from clusterctl.trees.scan import Scanner, look_at

T = TypeVar("T")
VERSION_CONTROL = {".git", ".hg", ".svn", ".jj"}
CACHES = {
    *("__pycache__", "node_modules", ".ipynb_checkpoints", ".tox", ".nox"),
    *(".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis"),
}
# These files mark a virtual environment, a conda environment, a cache and our own state folder.
MARKERS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".clusterctl-home"}
_GIT_REF = re.compile(r"(.*/\.git)/(HEAD|refs/(heads/.+|tags/.+|stash))")


def has_marker(folder: str) -> bool:
    """Say whether a folder is an environment or a cache, by one of the `MARKERS`."""
    return any(os.path.exists(os.path.join(folder, marker)) for marker in MARKERS)


def repository_of_ref(path: str) -> str:
    """Give the `.git` folder in which a path records a commit, a checkout, a tag or a stash, if it does."""
    found = _GIT_REF.fullmatch(path)
    return found[1] if found and not path.endswith(".lock") else ""


class Reach:
    """Judges real paths by a project's `Bounds`. It looks at no disk, so a node and its head come to one verdict."""

    def __init__(self, bounds: Bounds) -> None:
        self._roots = {*bounds.roots, *bounds.personal}
        self._personal = set(bounds.personal)
        self._exclusions: dict[str, list[Exclusion]] = {}
        self.exclude(bounds.exclusions)
        self._folders = Inherited[bool | None](None, lambda folder, outer: self._judge(folder, outer, is_folder=True))

    def exclude(self, exclusions: Iterable[Exclusion]) -> None:
        for exclusion in exclusions:
            self._exclusions.setdefault(exclusion.folder, []).append(exclusion)

    @property
    def has_exclusions(self) -> bool:
        return bool(self._exclusions)

    def may_read(self, path: str) -> bool:
        """Say whether a node may ask for a file. Of the home folder, a copy has only the files right in it."""
        if not self._verdict(path, is_folder=False):
            return False
        root = next(each for each in (path, *above(path), "/") if each in self._roots)
        return root not in self._personal or root == os.path.dirname(path)

    def may_write(self, path: str, is_folder: bool = False) -> bool:
        return bool(self._verdict(path, is_folder)) and VERSION_CONTROL.isdisjoint(path.split("/"))

    def is_outside(self, path: str) -> bool:
        """Say whether a path is in none of the job's folders, and is no cache either."""
        return self._verdict(path, is_folder=False) is None and CACHES.isdisjoint(path.split("/"))

    def is_excluded(self, path: str, is_folder: bool) -> bool:
        """Say whether a `.clusterctlignore` names that very path. The nearest one that mentions it decides."""
        if not self._exclusions:
            return False
        text = f"{path}/" if is_folder else path
        for folder in (*above(path), "/"):
            for _, pattern, is_negated in reversed(self._exclusions.get(folder, ())):
                if re.search(pattern, text[len(folder) :].lstrip("/")):
                    return not is_negated
        return False

    def _verdict(self, path: str, is_folder: bool) -> bool | None:
        """Say whether a path is in the project or left out of it. Give None if it is outside."""
        parent = os.path.dirname(path)
        if "//" in path:
            return None
        return self._judge(path, self._folders[parent] if parent != path else None, is_folder)

    def _judge(self, path: str, inherited: bool | None, is_folder: bool) -> bool | None:
        parent, name = os.path.split(path)
        if path in self._roots:
            return True
        if not inherited:
            return inherited
        if name in ("", ".", "..") or "\0" in name:
            return None
        if parent in self._personal and (name.startswith(".") or (parent == "/" and is_folder)):
            return False
        return not (name in CACHES or is_ours(name) or self.is_excluded(path, is_folder))


class Inherited(dict[str, T]):
    """What holds for each folder, which follows from what holds for the one above. Folders may nest very deeply."""

    def __init__(self, top: T, step: Callable[[str, T], T]) -> None:
        super().__init__({"/": step("/", top), "": top})
        self._step = step

    def __missing__(self, folder: str) -> T:
        unknown = [folder]
        while (parent := os.path.dirname(unknown[-1])) not in self and parent != unknown[-1]:
            unknown.append(parent)
        for each in reversed(unknown):
            self[each] = self._step(each, self.get(parent, self[""]))
            parent = each
        return self[folder]


def real_folders() -> Inherited[bool]:
    """Say of each folder whether no link leads to it."""
    return Inherited(True, lambda folder, is_real: is_real and not os.path.islink(folder))


def behind_no_link(paths: Iterable[str]) -> list[str]:
    """Give those of the paths to whose folders no link leads, since a task may have made that."""
    is_real = real_folders()
    return [path for path in paths if is_real[os.path.dirname(path)]]


def content_of(paths: Iterable[str], scanner: Scanner) -> list[File]:
    """Read those of the paths that are plain files."""
    return scanner.entries(each for each in look_at(behind_no_link(paths)) if stat.S_ISREG(each[1].st_mode))

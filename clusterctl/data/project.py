"""This module lists a project: a folder, less what is ignored, version control, environments and caches."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from clusterctl.base.text import decode_unicode

_IGNORE_FILES = (".gitignore", ".clusterctlignore")
_NEVER = {
    *(".git", ".hg", ".svn", ".jj", "__pycache__", "node_modules", ".ipynb_checkpoints", ".cache", ".tox", ".nox"),
    *(".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis"),
}
# These files mark a virtual environment, a conda environment, a cache and our own state folder.
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".clusterctl-home")
# A search for code looks at this many names, nearest first, so that a huge folder stays quick. The rest is not frozen.
CODE_SEARCH_NAMES = 60_000
_CODE_SEARCH_FOLDER_NAMES = 20_000

# A rule tells whether one folder's ignore files ignore a path, or returns None if they do not mention it.
_Rule = Callable[[str], bool | None]


def is_personal(folder: str) -> bool:
    """Tell whether this is the home folder or `/`, which are not projects."""
    return os.path.realpath(folder) in ("/", os.path.realpath(os.path.expanduser("~")))


def modules_in(folder: str) -> Iterator[str]:
    """Yield the .py files of that folder itself."""
    for entry in islice(_entries(folder), CODE_SEARCH_NAMES):
        if entry.name.endswith(".py") and entry.is_file():
            yield entry.path


def code_in(root: str) -> Iterator[str]:
    """Yield the .py files in folders that Python could import from."""
    left = CODE_SEARCH_NAMES
    folders = deque([(root, _inherited_rules(root))])
    while folders and left > 0:
        folder, rules = folders.popleft()
        rules = rules + _rules_in(folder)
        for entry in islice(_entries(folder), _CODE_SEARCH_FOLDER_NAMES):
            left -= 1
            if entry.name.endswith(".py"):
                if entry.is_file() and not _ignored(entry.path, rules):
                    yield entry.path
                    left -= 10  # Freezing a file costs as much as looking at this many names.
            elif entry.name.isidentifier() and entry.is_dir() and _wanted(entry, rules):
                folders.append((entry.path, rules))
                left -= 10  # Opening a folder costs as much again.


def files_in(root: str, ignoring: bool = True) -> Iterator[str]:
    """Yield every file, and every empty folder with a `/` at its end. Links are followed, except up the tree."""
    folders = [(root, _inherited_rules(root) if ignoring else [])]
    while folders:
        folder, rules = folders.pop()
        rules = rules + _rules_in(folder) if ignoring else []
        empty = True
        for entry in _entries(folder):
            if entry.is_dir():
                if _wanted(entry, rules):
                    folders.append((entry.path, rules))
                    empty = False
            elif entry.is_file() and entry.name not in _NEVER and not _ignored(entry.path, rules):
                yield entry.path
                empty = False
        if empty:
            yield os.path.join(folder, "")


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def _wanted(folder: os.DirEntry[str], rules: list[_Rule]) -> bool:
    """Tell whether a folder belongs to the project."""
    if folder.name in _NEVER or _ignored(folder.path + "/", rules):
        return False
    if folder.is_symlink():
        target, parent = os.path.realpath(folder.path), os.path.dirname(folder.path)
        if any(os.path.realpath(above) == target for above in _upward(parent)):
            return False
    return not any(os.path.exists(os.path.join(folder.path, marker)) for marker in _MARKERS)


def _ignored(path: str, rules: list[_Rule]) -> bool:
    """Tell whether a path is ignored. The nearest folder that mentions it decides."""
    for rule in reversed(rules):
        verdict = rule(path)
        if verdict is not None:
            return verdict
    return False


def _upward(folder: str) -> Iterator[str]:
    yield folder
    while folder != (folder := os.path.dirname(folder)):
        yield folder


def _inherited_rules(root: str) -> list[_Rule]:
    """Return the rules of the folders above, within the repository, unless they ignore the whole project."""
    folders = list(_upward(root))
    top = next((n for n, folder in enumerate(folders) if os.path.exists(os.path.join(folder, ".git"))), 0)
    rules = [rule for folder in reversed(folders[1 : top + 1]) if not is_personal(folder) for rule in _rules_in(folder)]
    return [] if _ignored(root + "/", rules) else rules


def _rules_in(folder: str) -> list[_Rule]:
    """Return the rule of that folder's own ignore files, if it has any."""
    lines: list[str] = []
    for name in _IGNORE_FILES:
        with contextlib.suppress(OSError), open(os.path.join(folder, name), "rb") as file:
            text, _ = decode_unicode(file.read(), "replace")
            lines += text.splitlines()
    if not lines:
        return []
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in lines:
        with contextlib.suppress(ValueError):  # Git too passes over a pattern that makes no sense.
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    spec, start = GitIgnoreSpec(patterns), len(os.path.join(folder, ""))
    return [lambda path: spec.check_file(path[start:]).include]

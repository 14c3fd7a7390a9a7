"""Which files make up a project: a folder, less what is ignored, version control, environments and caches."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

_IGNORE_FILES = (".gitignore", ".clusterctlignore")
_NEVER = {
    *(".git", ".hg", ".svn", ".jj", "__pycache__", "node_modules", ".ipynb_checkpoints", ".cache", ".tox", ".nox"),
    *(".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis"),
}
# What marks a virtual environment, a conda environment, and a cache (which is what our own state folder claims to be).
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".clusterctl-home")
# A search for code looks at this many names, nearest first, so that a huge folder stays quick. The rest is not frozen.
CODE_SEARCH_NAMES = 60_000
_CODE_SEARCH_FOLDER_NAMES = 20_000

_Rule = Callable[[str], bool | None]  # Whether a path is ignored; None if this file does not say.


def is_personal(folder: str) -> bool:
    """The home folder and `/` are not projects."""
    return os.path.realpath(folder) in ("/", os.path.realpath(os.path.expanduser("~")))


def modules_in(folder: str) -> Iterator[str]:
    """The .py files of that folder itself."""
    for _, entry in zip(range(CODE_SEARCH_NAMES), _entries(folder), strict=False):
        if entry.name.endswith(".py") and entry.is_file():
            yield entry.path


def code_in(root: str) -> Iterator[str]:
    """The .py files in folders that Python could import from."""
    left = CODE_SEARCH_NAMES
    folders = deque([(root, _inherited_rules(root))])
    while folders and left > 0:
        folder, rules = folders.popleft()
        rules = rules + _rules_in(folder)
        for _, entry in zip(range(_CODE_SEARCH_FOLDER_NAMES), _entries(folder), strict=False):
            left -= 1
            if entry.name.endswith(".py"):
                if entry.is_file() and not _ignored(entry.path, rules):
                    yield entry.path
                    left -= 10  # What it costs to freeze a file, in names.
            elif entry.name.isidentifier() and entry.is_dir() and _wanted(entry, rules):
                folders.append((entry.path, rules))
                left -= 10  # What it costs to look into a folder, in names.


def files_in(root: str, ignoring: bool = True) -> Iterator[str]:
    """Every file, and every empty folder with a `/` at its end. Links are followed, except back up the tree."""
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
    if folder.name in _NEVER or _ignored(folder.path + "/", rules):
        return False
    if folder.is_symlink():
        target, parent = os.path.realpath(folder.path), os.path.dirname(folder.path)
        if any(os.path.realpath(above) == target for above in _upward(parent)):
            return False
    return not any(os.path.exists(os.path.join(folder.path, marker)) for marker in _MARKERS)


def _ignored(path: str, rules: list[_Rule]) -> bool:
    return next((verdict for rule in reversed(rules) if (verdict := rule(path)) is not None), False)


def _upward(folder: str) -> Iterator[str]:
    yield folder
    while folder != (folder := os.path.dirname(folder)):
        yield folder


def _inherited_rules(root: str) -> list[_Rule]:
    """Those of the folders above, within its repository, unless they ignore the whole project."""
    folders = list(_upward(root))
    top = next((n for n, folder in enumerate(folders) if os.path.exists(os.path.join(folder, ".git"))), 0)
    rules = [rule for folder in reversed(folders[1 : top + 1]) if not is_personal(folder) for rule in _rules_in(folder)]
    return [] if _ignored(root + "/", rules) else rules


def _rules_in(folder: str) -> list[_Rule]:
    lines: list[str] = []
    for name in _IGNORE_FILES:
        with contextlib.suppress(OSError), open(os.path.join(folder, name), "rb") as file:
            data = file.read()
            encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
            lines += data.decode(encoding, "replace").splitlines()
    if not lines:
        return []
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in lines:
        with contextlib.suppress(ValueError):  # Git too passes over a pattern that makes no sense.
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    spec, start = GitIgnoreSpec(patterns), len(os.path.join(folder, ""))
    return [lambda path: spec.check_file(path[start:]).include]

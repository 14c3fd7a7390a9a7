"""Lists what goes ahead of a project's tasks: its folder, less what is ignored, version control and caches.

Ignore files alone do not say what git would: it also has its index, and the user's global excludes. So in a work tree
git itself is asked, once for each level of folders, and `.gitignore` is read here only where it cannot be. A tracked
file belongs even in a cache, and `.clusterctlignore` has the last word. What does not go ahead is still listed, and
travels on demand (`data/names.py`).
"""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from clusterctl.base.files import is_ours
from clusterctl.base.text import decode_unicode
from clusterctl.data.reach import CACHES, VERSION_CONTROL, has_marker

if TYPE_CHECKING:
    from clusterctl.data.git import WorkTree

IGNORE_FILE = ".clusterctlignore"
_OWN_IGNORE_FILES = (IGNORE_FILE,)
_IGNORE_FILES = (".git/info/exclude", ".gitignore", *_OWN_IGNORE_FILES)  # These are read where git cannot be asked.
_NEVER = {*VERSION_CONTROL, *CACHES, ".cache"}  # A project's own `.cache` is there, but travels only on demand.
# A search for code looks at this many names, nearest first, so that a huge folder stays quick. The rest is not frozen.
CODE_SEARCH_NAMES = 60_000
_CODE_SEARCH_FOLDER_NAMES = 20_000
_MOST_LINKS = 40  # The system follows no more for one path.

# A walk leaves out what is ignored and caches, or only caches, or nothing.
PROJECT, NO_CACHES, EVERYTHING = range(3)

# A rule tells whether one folder's ignore files ignore a path, or returns None if they do not mention it.
_Rule = Callable[[str], bool | None]
Judge = Callable[[str], bool]
_Entry = os.DirEntry[str]


class _Folder(NamedTuple):
    """A folder that is to be listed, with what decides which of its entries belong to the project."""

    path: str
    rules: list[_Rule]
    git: "WorkTree | None" = None
    extent: int = PROJECT
    only_tracked: bool = False  # It is a cache or an environment, into which some files have been committed.


def is_personal(folder: str) -> bool:
    """Tell whether this is the home folder or `/`, which are not projects."""
    return os.path.realpath(folder) in ("/", os.path.realpath(os.path.expanduser("~")))


def modules_in(folder: str, known: Iterable[str] = ()) -> list[str]:
    """Give the .py files of that folder itself, less the `known` and the private ones."""
    entries = islice(entries_in(folder), CODE_SEARCH_NAMES)
    paths = {entry.path for entry in entries if entry.name.endswith(".py") and os.path.isfile(entry)}
    return PrivateFiles(folder).removed_from(list(paths.difference(known)))


class PrivateFiles:
    """The files in a folder that `.git/info/exclude` or the user's global excludes name."""

    def __init__(self, folder: str) -> None:
        self._git = functools.cache(lambda: _root(folder).git)

    def removed_from(self, paths: list[str]) -> list[str]:
        git = self._git() if paths else None
        ignored = git.ignored([path for path in paths if os.path.realpath(path) == path]) if git else {}
        return [path for path in paths if path not in ignored or _is_shared_ignore_file(ignored[path])]


def is_in_environment(path: str) -> bool:
    """Tell whether a file belongs to a virtual environment or a cache, of which one file alone is of no use."""
    return any(map(has_marker, _upward(os.path.dirname(path))))


def code_in(root: str) -> Iterator[str]:
    """Yield the .py files in folders that Python could import from."""
    left = CODE_SEARCH_NAMES

    def candidates(folder: str) -> Iterator[_Entry]:
        nonlocal left
        if left <= 0:
            return
        for entry in islice(entries_in(folder), _CODE_SEARCH_FOLDER_NAMES):
            left -= 1
            if entry.name.endswith(".py"):
                is_candidate = os.path.isfile(entry)
            else:
                is_candidate = entry.name.isidentifier() and leads_to_folder(entry)
            if is_candidate:
                left -= 10  # Freezing a file, or opening a folder, costs as much as looking at this many names.
                yield entry

    return (entry.path for entry in _walk(_root(root), candidates, follow=True) if not leads_to_folder(entry))


def paths_in(tops: Iterable[str], extent: int = PROJECT, may_follow: Judge | None = None) -> Iterator[str]:
    """Yield the real paths of these files, or of these folders and all in them.

    A link brings what it leads to, unless `may_follow` says no to that.
    """
    seen: set[str] = set()
    unvisited = deque((top, "") for top in tops)
    while unvisited:
        path, link = unvisited.popleft()
        *links, real = through_links(path)
        if link and may_follow and not may_follow(real):
            yield link
            continue
        yield from links
        if real in seen or not os.path.exists(real) or (link and os.path.isdir(real) and not is_worth_following(link)):
            continue
        seen.add(real)
        yield real
        if os.path.isdir(real):
            for entry in _walk(_root(real) if extent == PROJECT else _Folder(real, [], extent=extent), entries_in):
                if entry.is_symlink():
                    unvisited.append((entry.path, entry.path))
                else:
                    seen.add(entry.path)
                    yield entry.path


def through_links(path: str) -> Iterator[str]:
    """Yield each link that is passed on the way to a path, and last the real path."""
    reached, names, links = "/", deque(path.split("/")), 0
    while names:
        step = os.path.normpath(os.path.join(reached, names.popleft()))
        if links < _MOST_LINKS and os.path.islink(step):
            yield step
            target, links = os.readlink(step), links + 1
            names.extendleft(reversed(target.split("/")))
            reached = "/" if target.startswith("/") else reached
        else:
            reached = step
    yield reached


def _walk(root: _Folder, listing: Callable[[str], Iterable[_Entry]], follow: bool = False) -> Iterator[_Entry]:
    """Yield what belongs to the project, a level of folders at a time, so that git is asked once for each level."""
    level = [root]
    while level:
        listings = [(folder, list(listing(folder.path))) for folder in level]
        ignored: set[str] = set()
        for git in {folder.git for folder in level if folder.git}:
            paths = [entry.path for folder, entries in listings if folder.git is git for entry in entries]
            ignored.update(git.ignored(paths))
        level = []
        for folder, entries in listings:
            for entry in entries:
                is_cache = folder.extent != EVERYTHING and (
                    entry.name in _NEVER or (leads_to_folder(entry) and has_marker(entry.path))
                )
                if not _belongs(entry, folder, entry.path in ignored, is_cache):
                    continue
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    level.append(_inside(folder, entry.path, is_cache))
                elif follow and leads_to_folder(entry) and is_worth_following(entry.path):
                    level.append(_inside(folder._replace(git=None), entry.path, is_cache))


def _belongs(entry: _Entry, folder: _Folder, ignored_by_git: bool, is_cache: bool) -> bool:
    if _is_dotenv(entry) and folder.extent == PROJECT:
        return folder.git is not None and entry.path in folder.git.tracked and not _verdict(entry.path, folder.rules)
    if not (is_cache or ignored_by_git or folder.only_tracked or folder.rules or entry.is_symlink()):
        return not is_ours(entry.name)
    path = entry.path + "/" if leads_to_folder(entry) else entry.path
    tracked = folder.git is not None and not folder.git.tracked.isdisjoint((entry.path, path))
    if is_ours(entry.name) or ((is_cache or folder.only_tracked) and not tracked):
        return False
    verdict = _verdict(path, folder.rules)
    if verdict is None and folder.git and not tracked:
        # Git does not apply a pattern such as `data/` to a link, but whoever wrote it means the folder behind that.
        linked = entry.is_symlink() and leads_to_folder(entry)
        verdict = ignored_by_git or (linked and _verdict(path, _rules_above(entry.path, _IGNORE_FILES)))
    return not verdict


def _is_dotenv(entry: _Entry) -> bool:
    """Such a file has credentials. So unless it is committed, it goes only to a host on which a task opens it."""
    return entry.name.startswith(".env") and entry.is_file(follow_symlinks=False)


def _root(path: str) -> _Folder:
    """Begin at a folder, with the rules of the repository around it unless they ignore all of it."""
    git = _work_tree(path) if repository_of(path) else None
    if git and not git.tracked and repository_of(path) != path and git.ignored([os.path.join(path, "")]):
        git = None
    names = _OWN_IGNORE_FILES if git else _IGNORE_FILES
    above = _rules_above(path, names)
    if _verdict(path + "/", above):
        above = []
    return _Folder(path, above + _rules_in(path, names), git)


def _inside(parent: _Folder, path: str, is_cache: bool) -> _Folder:
    if parent.extent != PROJECT:
        return parent._replace(path=path)
    is_repository = os.path.exists(os.path.join(path, ".git")) and not os.path.islink(path)
    git = _work_tree(path) if is_repository else parent.git
    rules = parent.rules + _rules_in(path, _OWN_IGNORE_FILES if git else _IGNORE_FILES)
    return _Folder(path, rules, git, only_tracked=parent.only_tracked or is_cache)


def _work_tree(folder: str) -> "WorkTree | None":
    from clusterctl.data.git import WorkTree

    with contextlib.suppress(OSError):
        return WorkTree(folder)
    return None


def repository_of(path: str) -> str:
    """Give the top of the repository around a path. One that holds the whole home folder says nothing of projects."""
    top = next((folder for folder in _upward(path) if os.path.exists(os.path.join(folder, ".git"))), "")
    return "" if top and is_personal(top) else top


def _is_shared_ignore_file(name: str) -> bool:
    return os.path.basename(name) == ".gitignore" and not os.path.isabs(name)


def leads_to_folder(entry: _Entry) -> bool:
    """Say whether an entry is a folder or a link to one. `is_dir` alone would raise for links in a circle."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def entries_in(folder: str) -> Iterator[_Entry]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def is_worth_following(link: str) -> bool:
    """Tell whether a link to a folder leads neither up the tree nor into an environment or a cache."""
    target = os.path.realpath(link)
    return all(os.path.realpath(above) != target for above in _upward(os.path.dirname(link))) and not has_marker(link)


def _verdict(path: str, rules: list[_Rule]) -> bool | None:
    """Tell whether a path is ignored. The nearest folder that mentions it decides."""
    return next((verdict for rule in reversed(rules) if (verdict := rule(path)) is not None), None)


def _upward(folder: str) -> Iterator[str]:
    yield folder
    while folder != (folder := os.path.dirname(folder)):
        yield folder


def ignore_files_above(path: str) -> list[str]:
    """Give the folders above a path whose ignore files count for it, the outermost first: those in its repository."""
    folders, top = list(_upward(path)), repository_of(path)
    return folders[1 : folders.index(top) + 1][::-1] if top else []


def patterns_in(folder: str) -> list[tuple[str, bool]]:
    """Give each line of a folder's `.clusterctlignore` as a regular expression, and whether it is negated."""
    return [(each.regex.pattern, not each.include) for each in _patterns_in(folder, _OWN_IGNORE_FILES) if each.regex]


def _rules_above(path: str, names: Iterable[str]) -> list[_Rule]:
    return [rule for folder in ignore_files_above(path) for rule in _rules_in(folder, names)]


def _rules_in(folder: str, names: Iterable[str]) -> list[_Rule]:
    """Return the rule of that folder's own ignore files, if it has any."""
    if not (patterns := _patterns_in(folder, names)):
        return []
    from pathspec import GitIgnoreSpec

    spec, start = GitIgnoreSpec(patterns), len(os.path.join(folder, ""))
    return [lambda path: spec.check_file(path[start:]).include]


def _patterns_in(folder: str, names: Iterable[str]) -> list[Any]:
    lines: list[str] = []
    for name in names:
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
    return patterns

"""Lists what a project has besides the files that go ahead: what is ignored or large, and version control."""

import contextlib
import os
import re
import stat
import time
from collections import Counter, deque
from collections.abc import Collection, Container, Iterable, Iterator

from clusterctl.base.files import is_ours
from clusterctl.base.limits import PROJECT_NAMES
from clusterctl.data import project
from clusterctl.data.outputs import is_within
from clusterctl.data.reach import CACHES, MARKERS, Reach
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import Bounds, Exclusion, File
from clusterctl.trees.entries import describe
from clusterctl.trees.lent import Lent
from clusterctl.trees.listings import fold

_LARGEST_NAMED = 5


class Names:
    """One walk. It passes over the `known` paths, and does not count those in the `uncounted` folders."""

    def __init__(self, known: Container[str], lent: Lent, uncounted: Collection[str] = ()) -> None:
        self.entries: list[File] = []  # Folders, links and listings.
        self._loose: dict[str, dict[str, os.stat_result]] = {}  # The files, by folder and name.
        self.exclusions: list[Exclusion] = []
        self._known = known
        self._lent = lent
        self._uncounted = uncounted
        self._reach = Reach(Bounds(()))
        self._seen: set[str] = set()  # These folders have been listed.
        self._added: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._total = 0

    def add(self, tops: Iterable[str], may_follow: project.Judge | None) -> None:
        """List these folders. A link brings what it leads to, unless `may_follow` says no to that."""
        unvisited = deque((top, "") for top in tops)
        while unvisited:
            path, link = unvisited.popleft()
            *links, real = project.through_links(path)
            if link and may_follow and not may_follow(real):
                self._add_paths([link])
                continue
            self._add_paths(links)
            if real in self._seen or (link and not self._is_worth_following(link, real)):
                continue
            self._add_paths([real])
            for folder in project.ignore_files_above(real):
                self._read_exclusions(folder, unless=real)
            folders = [real] if os.path.isdir(real) else []
            for folder in folders:
                for entry in self._list(folder, real):
                    if entry.is_symlink():
                        unvisited.append((entry.path, entry.path))
                    elif entry.path not in self._seen:
                        folders.append(entry.path)

    def add_own_files(self, folder: str) -> None:
        """List the files that lie right in a personal folder, less the hidden ones."""
        self._read_exclusions(folder)
        with contextlib.suppress(OSError):
            files = (each for each in os.scandir(folder) if each.is_file(follow_symlinks=False))
            shown = (each for each in files if not each.name.startswith("."))
            self._add_paths([each.path for each in shown if not self._reach.is_excluded(each.path, is_folder=False)])

    def take_files(self) -> dict[str, os.stat_result]:
        """Give the files by path, instead of listing them."""
        loose, self._loose = self._loose, {}
        return {os.path.join(folder, name): found for folder in loose for name, found in loose[folder].items()}

    def lone_files(self, folders: Container[str]) -> list[str]:
        """Give the files that are in none of those folders, as when a link leads to them."""
        others = (folder for folder in self._loose if folder not in folders)
        return [os.path.join(folder, name) for folder in others for name in self._loose[folder]]

    def listings(self) -> list[File]:
        now = time.time()
        return [fold(folder, files, self._lent, now) for folder, files in self._loose.items() if files]

    def _is_worth_following(self, link: str, real: str) -> bool:
        if os.path.isdir(real):
            return project.is_worth_following(link)
        return not project.is_in_environment(real)

    def _add_paths(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path not in self._known and path not in self._added:
                self._added.add(path)
                with contextlib.suppress(OSError):
                    found = os.lstat(path)
                    if stat.S_ISREG(found.st_mode):
                        self._loose.setdefault(os.path.dirname(path), {})[os.path.basename(path)] = found
                    elif stat.S_ISDIR(found.st_mode) or stat.S_ISLNK(found.st_mode):
                        self.entries.append(describe(path, found))

    def _list(self, folder: str, top: str) -> Iterator[os.DirEntry[str]]:
        """Add a folder with its files, and yield its links and folders."""
        self._seen.add(folder)
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError:
            return
        above, name = os.path.split(folder)
        if folder != top and not MARKERS.isdisjoint(entries):
            self.exclusions.append(Exclusion(above, f"^{re.escape(name)}/"))
            return
        if folder != top:
            self._add_paths([folder])
        if project.IGNORE_FILE in entries:
            self._read_exclusions(folder)
        files, known, reach = self._loose.setdefault(folder, {}), self._known, self._reach
        has_exclusions = reach.has_exclusions
        for name, entry in entries.items():
            is_file = entry.is_file(follow_symlinks=False)
            if (is_file and entry.path in known) or name in CACHES or (name[0] == "." and is_ours(name)):
                continue
            if has_exclusions and reach.is_excluded(entry.path, project.leads_to_folder(entry)):
                continue
            if is_file:
                try:
                    files[name] = entry.stat(follow_symlinks=False)
                except OSError:
                    continue
            elif entry.is_symlink() or entry.is_dir():
                yield entry
        self._count(folder, top, len(entries))

    def _read_exclusions(self, folder: str, unless: str = "") -> None:
        """Add a folder's rules, unless they would leave out all of the folder `unless`, which lies below it."""
        exclusions = [Exclusion(folder, *rule) for rule in project.patterns_in(folder)]
        if not (unless and Reach(Bounds((), exclusions)).is_excluded(unless, is_folder=True)):
            self.exclusions += exclusions
            self._reach.exclude(exclusions)

    def _count(self, folder: str, top: str, names: int) -> None:
        if any(is_within(folder, each) for each in self._uncounted):
            return
        self._counts[os.path.normpath(os.path.join(top, os.path.relpath(folder, top).partition("/")[0]))] += names
        self._total += names
        if self._total > PROJECT_NAMES:
            largest = (f"{path} ({count:,} so far)" for path, count in self._counts.most_common(_LARGEST_NAMED))
            raise InvalidRequest(
                f"the project has over {PROJECT_NAMES:,} names, which is too many for nodes that do not see it\n"
                f"The largest folders are {', '.join(largest)}.\n"
                "Name what the job does not need in .clusterctlignore, which reads like .gitignore, or pass a folder "
                "that it only reads with --data."
            )

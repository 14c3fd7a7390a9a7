"""A snapshot is a project at one moment, as the entries of a tree."""

import bisect
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from stat import S_ISREG

from clusterctl.base.limits import PROJECT_BYTES, PROJECT_FILES, PROJECT_NAMES
from clusterctl.data import project
from clusterctl.data.names import Names
from clusterctl.data.outputs import is_within
from clusterctl.data.reach import Reach
from clusterctl.protocol.codec import pack
from clusterctl.protocol.stored import Bounds, Environment, File
from clusterctl.trees.listings import bounds_entry
from clusterctl.trees.scan import Scanner, look_at


class Snapshots:
    """Lists a project's code, all of the project, or further files."""

    def __init__(self, scanner: Scanner, frozen: Sequence[File] = ()) -> None:
        """`frozen` is the code that `project` starts from, if `code` is not to be called first."""
        self._scanner = scanner
        self._frozen = frozen

    def code(self, environment: Environment, modules: Iterable[str] = (), stdin: Sequence[File] = ()) -> str:
        """Freeze the project's Python files, and also those modules with the ones beside them. Give their tree."""
        files = self._scanner.scan(code_of(environment, modules), follow=True)
        # Times and modes are left out, or merely touching a file would make it other code.
        self._frozen = sorted(file._replace(mode=None, modified_ns=None) for file in files)
        # The fields after `executable` are left out where they have only their defaults.
        entries = [file if file.blocks else file[:4] for file in (*self._frozen, *stdin)]
        return self._scanner.lent.add_bytes(pack(entries))

    def project(
        self,
        environment: Environment,
        named: Iterable[str] = (),
        data: Collection[str] = (),
        within: Reach | None = None,
    ) -> list[File]:
        """List all of the project, with its code as it was frozen, for nodes that do not see its folder.

        What git does not ignore comes with its content, and so does what is `named` or sent. The folders of `data`
        may have any number of names. With `within`, no link is followed that leads out of an earlier listing's reach.
        """
        roots, scanner, may_follow = _roots(environment), self._scanner, within.may_read if within else None
        own = {*project.paths_in(named, project.EVERYTHING, may_follow)}
        own.update(project.paths_in(environment.sends, project.NO_CACHES, may_follow))
        own.update(project.paths_in(file.path for file in self._frozen))
        usual = (path for path in project.paths_in(roots, may_follow=may_follow) if path not in own)
        found = _within_limits(look_at(itertools.islice(usual, PROJECT_NAMES))) | dict(look_at(own))
        names = Names(found, scanner.lent, [os.path.realpath(path) for path in (*environment.sends, *data)])
        names.add(roots, may_follow)
        personal = []
        if project.is_personal(environment.folder):
            personal = [os.path.realpath(environment.folder)]
            names.add_own_files(personal[0])
        if environment.eager:
            found |= names.take_files()
        files = {file.path: file for file in (*names.entries, *scanner.entries(found.items()))}
        for file in self._frozen:
            if not (now := files.get(real := os.path.realpath(file.path))) or now.key != file.key:
                files[real] = file._replace(path=real)
        for root in files.keys() & roots:  # Our own probes change the time of that folder.
            files[root] = files[root]._replace(modified_ns=None)
        tops = [path for path in (*files, *names.lone_files(files)) if path.rpartition("/")[0] not in files]
        bounds = Bounds(sorted(top for top in tops if os.path.dirname(top) not in personal), names.exclusions, personal)
        return [bounds_entry(bounds, scanner.lent), *files.values(), *names.listings()]

    def trees(self, paths: Iterable[str]) -> list[File]:
        """List those files, and all that is in those folders. Each is listed by that path, even through links."""
        tops = {top: os.path.realpath(top) for top in paths}
        found = self._scanner.scan(set(project.paths_in(tops.values(), project.EVERYTHING)))
        files = {file.path: file for file in found}
        listed = dict(files)
        for top, real in tops.items():
            if top == real or real not in files:
                continue
            inside = [path for path in files if is_within(path, real)] if files[real].is_folder else [real]
            for path in inside:
                if real not in tops:
                    listed.pop(path, None)
                renamed = top + path[len(real) :]
                listed[renamed] = files[path]._replace(path=renamed)
        return sorted(listed.values())


def code_of(environment: Environment, modules: Iterable[str] = ()) -> set[str]:
    """Give the project's Python files, and also those modules with the ones beside them."""
    roots = {os.path.realpath(root): root for root in reversed(_roots(environment))}.values()
    paths = {*modules, *(path for root in roots for path in project.code_in(root))}
    for folder in {os.path.dirname(module) for module in modules}:
        paths.update(project.modules_in(folder, known=paths))
    return paths


def _within_limits(looked_at: Iterator[tuple[str, os.stat_result]]) -> dict[str, os.stat_result]:
    """Give them by path, less the largest files if there is too much to send ahead."""
    everything = dict(looked_at)
    sizes = {path: found.st_size for path, found in everything.items() if S_ISREG(found.st_mode)}
    if len(sizes) > PROJECT_FILES or sum(sizes.values()) > PROJECT_BYTES:
        by_size = sorted(sizes, key=lambda path: (sizes[path], path))
        totals = list(itertools.accumulate(map(sizes.__getitem__, by_size)))
        for path in by_size[min(PROJECT_FILES, bisect.bisect(totals, PROJECT_BYTES)) :]:
            del everything[path]
    return everything


def _roots(environment: Environment) -> list[str]:
    return [root for root in dict.fromkeys((environment.folder, *environment.roots)) if not project.is_personal(root)]

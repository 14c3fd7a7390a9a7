"""A snapshot is a project at one moment, as the entries of a tree."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from stat import S_ISREG

from clusterctl.base.limits import MIB, PROJECT_BYTES, PROJECT_FILES
from clusterctl.data import project
from clusterctl.data.outputs import is_within
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.codec import pack
from clusterctl.protocol.stored import Environment, File
from clusterctl.trees.scan import Scanner, look_at


class Snapshots:
    """Lists a project's code, all of the project, or further files."""

    def __init__(self, scanner: Scanner, frozen: Sequence[File] = ()) -> None:
        """`frozen` is the code that `project` starts from, if `code` is not to be called first."""
        self._scanner = scanner
        self._frozen = frozen

    def code(self, environment: Environment, modules: Iterable[str] = ()) -> str:
        """Freeze the project's Python files, and also those modules with the ones beside them. Give their tree."""
        files = self._scanner.scan(code_of(environment, modules), follow=True)
        # Times and modes are left out, or merely touching a file would make it other code.
        self._frozen = sorted(file._replace(mode=None, modified_ns=None) for file in files)
        return self._scanner.lent.add_bytes(pack([file if file.blocks else file[:4] for file in self._frozen]))

    def project(self, environment: Environment, named: Iterable[str] = (), awaited: Iterable[str] = ()) -> list[File]:
        """List all of the project, with its code as it was frozen, for nodes that do not see its folder.

        What is `named` goes too, whatever its size. So do the `awaited` outputs, which also replace frozen code.
        """
        roots, folder = _roots(environment), environment.folder
        fresh = set(project.paths_in(awaited, project.EVERYTHING))
        own = fresh.union(project.paths_in(named, project.EVERYTHING))
        paths = itertools.chain(project.paths_in(roots), project.paths_in(environment.sends, project.NO_CACHES))
        paths = itertools.chain(paths, project.paths_in(file.path for file in self._frozen))
        found = _within_limits(look_at(path for path in paths if path not in own), folder) | dict(look_at(own))
        files = {file.path: file for file in self._scanner.entries(found.items())}
        for file in self._frozen:
            now = files.get(real := os.path.realpath(file.path))
            if not now or (now.key != file.key and real not in fresh):
                files[real] = file._replace(path=real)
        for root in files.keys() & roots:  # Our own probes change the time of that folder.
            files[root] = files[root]._replace(modified_ns=None)
        return list(files.values())

    def trees(self, paths: Iterable[str]) -> list[File]:
        """List those files, and all that is in those folders. Each is listed by that path, even through links."""
        tops = {top: os.path.realpath(top) for top in paths}
        found = self._scanner.scan(set(project.paths_in(tops.values(), project.EVERYTHING)))
        files = {file.path: file for file in found}
        listed = dict(files)
        for top, real in ((top, real) for top, real in tops.items() if top != real and real in files):
            for path in [path for path in files if is_within(path, real)] if files[real].is_folder else [real]:
                if real not in tops:
                    listed.pop(path, None)
                renamed = top + path[len(real) :]
                listed[renamed] = files[path]._replace(path=renamed)
        return sorted(listed.values())


def code_of(environment: Environment, modules: Iterable[str] = ()) -> set[str]:
    """Give the project's Python files, and also those modules with the ones beside them."""
    paths = {*modules, *(path for root in _roots(environment) for path in project.code_in(root))}
    for folder in {os.path.dirname(module) for module in modules}:
        paths.update(project.modules_in(folder, known=paths))
    return paths


def _within_limits(looked_at: Iterator[tuple[str, os.stat_result]], folder: str) -> dict[str, os.stat_result]:
    """Give all by path, or refuse a project that is too large and name its largest parts."""
    everything, sizes = {}, {}
    for path, found in looked_at:
        everything[path] = found
        if S_ISREG(found.st_mode):
            sizes[path] = found.st_size
            if len(sizes) == 2 * PROJECT_FILES:
                break
    too_many = len(sizes) > PROJECT_FILES
    if not too_many and sum(sizes.values()) <= PROJECT_BYTES:
        return everything
    weights: Counter[str] = Counter()
    for path, size in sizes.items():
        top, slash, _ = os.path.relpath(path, folder).partition("/")
        weights[top + slash if Path(path).is_relative_to(folder) else os.path.dirname(path)] += too_many or size
    largest = [
        f"{top} ({n:,} files)" if too_many else f"{top} ({n / MIB:,.0f} MiB)" for top, n in weights.most_common(5)
    ]
    limit = f"{PROJECT_FILES:,} files" if too_many else f"{PROJECT_BYTES // MIB} MiB"
    raise InvalidRequest(
        f"the project {folder} is over {limit}, which is too much to send to nodes that do not see it\n"
        f"The largest paths are {', '.join(largest)}.\n"
        "Name what the job does not need in .clusterctlignore, which reads like .gitignore."
    )


def _roots(environment: Environment) -> list[str]:
    return [root for root in dict.fromkeys((environment.folder, *environment.roots)) if not project.is_personal(root)]

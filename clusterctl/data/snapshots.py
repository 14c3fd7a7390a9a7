"""A snapshot is a project at one moment: its files stored by content, and a manifest that lists them."""

import contextlib
import hashlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import Any, Protocol

from clusterctl.base.limits import CHUNK_BYTES, MIB, PROJECT_BYTES, PROJECT_FILES
from clusterctl.data import project
from clusterctl.data.blobs import FILE_PREFIX, describe
from clusterctl.data.outputs import is_within
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.codec import pack
from clusterctl.protocol.stored import Environment, File, FileStamp

# A file changed more recently than this could change again without its times showing it.
_SETTLED_SECONDS = 2.0


class FileStore(Protocol):
    """A snapshot's files go to the head's cache, directly or over the wire. Any method may raise `OSError`."""

    def match(self, files: Sequence[FileStamp]) -> Sequence[str]:
        """Give the key of each file that is stored as it looks now, and nothing for the others."""

    def add(self, chunks: Iterable[bytes]) -> str:
        """Store content, by the time of the next `commit` at the latest, and give its key."""

    def commit(self, files: Sequence[FileStamp]) -> None:
        """Finish storing what was added, and remember those files for `match`."""


class Snapshots:
    """This takes snapshots into a store, and reads only the files that the store does not have as they are."""

    def __init__(self, store: FileStore, frozen: Sequence[File] = ()) -> None:
        """`frozen` is the code that `with_data` starts from, if `with_code` is not to be called first."""
        self._store = store
        self._frozen = frozen
        self._read: list[FileStamp] = []

    def with_code(self, environment: Environment, modules: Iterable[str] = ()) -> Environment:
        """Freeze the project's Python files, and also those modules with the ones beside them."""
        files = self._add_all(code_of(environment, modules), follow=True)
        # Times and modes are left out, or merely touching a file would make it other code.
        self._frozen = [File(*file[:4]) for file in files]
        return environment._replace(code=self.manifest_of([file[:4] for file in files]))

    def with_data(
        self, environment: Environment, named: Iterable[str] = (), awaited: Iterable[str] = ()
    ) -> Environment:
        """Take all of the project, with its code as it was frozen, for nodes that do not see its folder.

        What is `named` goes too, whatever its size. So do the `awaited` outputs, which also replace frozen code.
        """
        roots, folder = _roots(environment), environment.folder
        fresh = set(project.paths_in(awaited, project.EVERYTHING))
        own = fresh.union(project.paths_in(named, project.EVERYTHING))
        paths = itertools.chain(project.paths_in(roots), project.paths_in(environment.sends, project.NO_CACHES))
        paths = itertools.chain(paths, project.paths_in(file.path for file in self._frozen))
        files = {file.path: file for file in self._add_all(own | _within_limits(paths, own, folder))}
        for file in self._frozen:
            now = files.get(real := os.path.realpath(file.path))
            if not now or (now.key != file.key and real not in fresh):
                files[real] = file._replace(path=real)
        for root in files.keys() & roots:  # Our own probes change the time of that folder.
            files[root] = files[root]._replace(modified_ns=None)
        return environment._replace(data=self.manifest_of(list(files.values())))

    def of_stream(self, chunks: Iterable[bytes]) -> str:
        """Store data that has no file, and give a manifest that lists only that."""
        return self.manifest_of([File("/dev/stdin", self._store.add(chunks), 0)])

    def add_files(self, paths: Iterable[str]) -> list[File]:
        """Store just those files, links and folders."""
        files = self._add_all(paths)
        self._commit()
        return files

    def add_trees(self, paths: Iterable[str]) -> list[File]:
        """Store those files, and all that is in those folders. Each is listed by that path, even through links."""
        tops = {top: os.path.realpath(top) for top in paths}
        files = {file.path: file for file in self.add_files(set(project.paths_in(tops.values(), project.EVERYTHING)))}
        listed = dict(files)
        for top, real in ((top, real) for top, real in tops.items() if top != real and real in files):
            for path in [path for path in files if is_within(path, real)] if files[real].is_folder else [real]:
                if real not in tops:
                    listed.pop(path, None)
                renamed = top + path[len(real) :]
                listed[renamed] = files[path]._replace(path=renamed)
        return sorted(listed.values())

    def _add_all(self, paths: Iterable[str], follow: bool = False) -> list[File]:
        """Store files. One that has gone, or is not ours to read, is no part of the project."""
        files: list[File] = []
        stats: dict[str, os.stat_result] = {}
        for path in paths:
            with contextlib.suppress(OSError):
                found = os.stat(path, follow_symlinks=follow)
                if S_ISREG(found.st_mode):
                    stats[path] = found
                elif S_ISDIR(found.st_mode) or S_ISLNK(found.st_mode):
                    files.append(describe(path, found))
        stamps = [FileStamp(digest(path), stamp_digest(stat)) for path, stat in stats.items()]
        now = time.time()
        for (path, stat), file, known in zip(stats.items(), stamps, self._store.match(stamps), strict=True):
            try:
                key = known or self._add(path)
            except OSError as error:
                if error.filename != path:
                    raise
                continue
            if not known and now - stat.st_ctime > _SETTLED_SECONDS:
                self._read.append(file._replace(key=key))
            files.append(describe(path, stat, key))
        return files

    def _add(self, path: str) -> str:
        with open(path, "rb") as source:
            return self._store.add(iter(lambda: source.read(CHUNK_BYTES), b""))

    def manifest_of(self, files: Sequence[tuple[Any, ...]]) -> str:
        key = self._store.add([pack(sorted(files))])
        self._commit()
        return key

    def _commit(self) -> None:
        read, self._read = self._read, []
        self._store.commit(read)


def code_of(environment: Environment, modules: Iterable[str] = ()) -> set[str]:
    """Give the project's Python files, and also those modules with the ones beside them."""
    paths = {*modules, *(path for root in _roots(environment) for path in project.code_in(root))}
    for folder in {os.path.dirname(module) for module in modules}:
        paths.update(project.modules_in(folder, known=paths))
    return paths


def stamp_digest(stat: os.stat_result) -> str:
    return digest((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))


def version_key(path: str, stat: os.stat_result) -> str:
    """Name a file as it is now, without reading it."""
    return FILE_PREFIX + digest(path) + stamp_digest(stat)


def digest(value: object) -> str:
    return hashlib.blake2b(pack(value), digest_size=8).hexdigest()


def _within_limits(paths: Iterator[str], exempt: set[str], folder: str) -> set[str]:
    """Give the paths, or refuse a project that is too large and name its largest parts."""
    sizes: dict[str, int] = {}
    others = set()
    for path in paths:
        with contextlib.suppress(OSError):
            if path not in exempt and S_ISREG((found := os.lstat(path)).st_mode):
                sizes[path] = found.st_size
            else:
                others.add(path)
        if len(sizes) == 2 * PROJECT_FILES:
            break
    too_many = len(sizes) > PROJECT_FILES
    if not too_many and sum(sizes.values()) <= PROJECT_BYTES:
        return others.union(sizes)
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

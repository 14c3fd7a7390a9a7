"""A snapshot is a project at one moment: its files stored by content, and a manifest that lists them."""

import contextlib
import hashlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from clusterctl.base.limits import CHUNK_BYTES, MIB, PROJECT_BYTES, PROJECT_FILES
from clusterctl.data import project
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.codec import pack
from clusterctl.protocol.model import Environment, File, FileStamp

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
        paths = set(modules)
        for folder in {os.path.dirname(module) for module in paths}:
            paths.update(project.modules_in(folder))
        for root in _roots(environment):
            paths.update(project.code_in(root))
        self._frozen = self._add_all(paths)
        return environment._replace(code=self._manifest(self._frozen))

    def with_data(self, environment: Environment) -> Environment:
        """Take all of the project, with its code as it was frozen, for nodes that do not see its folder."""
        paths = _within_limits(_everything(environment), environment.folder)
        others = self._add_all(paths - {file.path for file in self._frozen})
        return environment._replace(data=self._manifest([*others, *self._frozen]))

    def of_stream(self, chunks: Iterable[bytes]) -> str:
        """Store data that has no file, and give a manifest that lists only that."""
        return self._manifest([File("/dev/stdin", self._store.add(chunks), 0)])

    def add_trees(self, paths: Iterable[str]) -> list[File]:
        """Store those files, and all that is in those folders."""
        files = self._add_all(_trees(paths))
        self._commit()
        return files

    def _add_all(self, paths: Iterable[str]) -> list[File]:
        """Store files. One that has gone, or is not ours to read, is no part of the project."""
        files: list[File] = []
        stats: dict[str, os.stat_result] = {}
        for path in paths:
            if path.endswith("/"):  # It is an empty folder.
                files.append(File(path, "", 0))
                continue
            with contextlib.suppress(OSError):
                stats[path] = os.stat(path)
        stamps = [_stamp(path, stat) for path, stat in stats.items()]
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
            files.append(File(path, key, stat.st_size, bool(stat.st_mode & 0o100)))
        return files

    def _add(self, path: str) -> str:
        with open(path, "rb") as source:
            return self._store.add(iter(lambda: source.read(CHUNK_BYTES), b""))

    def _manifest(self, files: Sequence[File]) -> str:
        key = self._store.add([pack(sorted(files))])
        self._commit()
        return key

    def _commit(self) -> None:
        read, self._read = self._read, []
        self._store.commit(read)


def _stamp(path: str, stat: os.stat_result) -> FileStamp:
    return FileStamp(_digest(path), _digest((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)))


def _digest(value: object) -> str:
    return hashlib.blake2b(pack(value), digest_size=8).hexdigest()


def _within_limits(paths: Iterator[str], folder: str) -> set[str]:
    """Give the paths, or refuse a project that is too large and name its largest parts."""
    sizes = {}
    for path in itertools.islice(paths, 2 * PROJECT_FILES):
        with contextlib.suppress(OSError):
            sizes[path] = os.stat(path).st_size
    too_many = len(sizes) > PROJECT_FILES
    if not too_many and sum(sizes.values()) <= PROJECT_BYTES:
        return set(sizes)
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


def _everything(environment: Environment) -> Iterator[str]:
    for root in _roots(environment):
        yield from project.files_in(root)
    yield from _trees(environment.sends)


def _trees(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        yield from project.files_in(path, ignoring=False) if os.path.isdir(path) else [path]

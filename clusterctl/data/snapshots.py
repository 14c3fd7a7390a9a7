"""A project as it is at one moment: its files on a shelf by content, and a manifest that lists them."""

import contextlib
import hashlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import replacing
from clusterctl.base.limits import CHUNK_BYTES, MIB, PROJECT_BYTES, PROJECT_FILES
from clusterctl.data import project
from clusterctl.data.blobs import FILE_PREFIX, BlobDirectory, read_manifest
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.model import Environment, File

# A file changed more recently than this could change again without its times showing it.
_SETTLED_SECONDS = 2.0
_KNOWN_KEPT = 4 * PROJECT_FILES


class _Known(NamedTuple):
    path: str
    stamp: Sequence[int]
    key: str


class Snapshots:
    """Raises `OSError` if the shelf cannot be written."""

    def __init__(self, shelf: BlobDirectory) -> None:
        self._shelf = shelf
        self._index = shelf.path / "index"  # Saves reading files that have not changed.
        self._known: dict[str, _Known] = {}
        self._learnt = False
        with contextlib.suppress(OSError, Malformed):
            known = unpack(self._index.read_bytes(), Sequence[_Known])  # type: ignore[type-abstract]
            self._known = {entry.path: entry for entry in known}

    def with_code(self, environment: Environment, modules: Iterable[str] = ()) -> Environment:
        """Freeze the project's Python files, and also those modules with the ones beside them."""
        paths = set(modules)
        for folder in {os.path.dirname(module) for module in paths}:
            paths.update(project.modules_in(folder))
        for root in _roots(environment):
            paths.update(project.code_in(root))
        return environment._replace(code=self._manifest(self._add_all(paths)))

    def with_data(self, environment: Environment) -> Environment:
        """Take all of the project, for nodes that do not see its folder."""
        paths = self._within_limits(_everything(environment), environment.folder)
        code = {file.path: file for file in read_manifest(self._shelf, environment.code)}
        return environment._replace(data=self._manifest([*self._add_all(paths - code.keys()), *code.values()]))

    def of_stream(self, chunks: Iterable[bytes]) -> str:
        """Put data that has no file on the shelf, and give a manifest that lists only that."""
        return self._manifest([File("/dev/stdin", self._shelve(chunks), 0)])

    def has(self, manifest: str) -> bool:
        """Whether the manifest and its files are still on the shelf. They count as just used."""
        shelf = self._shelf
        return shelf.touch(manifest) and all(shelf.touch(file.key) for file in read_manifest(shelf, manifest))

    def add(self, path: str) -> File:
        """Put one file on the shelf. A path that ends in `/` is an empty folder."""
        if path.endswith("/"):
            return File(path, "", 0)
        stat = os.stat(path)
        stamp = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino % (1 << 63)
        known = self._known.get(path)
        if known and known.stamp == stamp and self._shelf.touch(known.key):
            key = known.key
        else:
            with open(path, "rb") as source:
                key = self._shelve(iter(lambda: source.read(CHUNK_BYTES), b""))
            if time.time() - stat.st_ctime > _SETTLED_SECONDS:
                self._known.pop(path, None)
                self._known[path], self._learnt = _Known(path, stamp, key), True
        return File(path, key, stat.st_size, bool(stat.st_mode & 0o100))

    def add_trees(self, paths: Iterable[str]) -> list[File]:
        """Those files, and all that is in those folders."""
        return self._add_all(_trees(paths))

    def _add_all(self, paths: Iterable[str]) -> list[File]:
        files = []
        for path in paths:
            try:
                files.append(self.add(path))
            except OSError as error:
                if error.filename != path:  # One that has gone, or is not ours to read, is no part of the project.
                    raise
        if self._learnt:
            with replacing(self._index) as file:
                file.write(pack(list(self._known.values())[-_KNOWN_KEPT:]))
            self._learnt = False
        return files

    def _manifest(self, files: list[File]) -> str:
        return self._shelve([pack(sorted(files))])

    def _shelve(self, chunks: Iterable[bytes]) -> str:
        digest = hashlib.sha256()
        partial = self._shelf.reserve(os.urandom(8).hex())
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
            key = FILE_PREFIX + digest.hexdigest()[:40]
            if not self._shelf.touch(key):
                partial.replace(self._shelf.path / key)
        finally:
            partial.unlink(missing_ok=True)
        return key

    def _within_limits(self, paths: Iterator[str], folder: str) -> set[str]:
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

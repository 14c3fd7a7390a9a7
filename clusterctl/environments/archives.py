"""A package travels as one blob: its files one after the other, then their list, and last the size of that list.

A node unpacks it once, and makes each environment from hard links. Symbolic ones would not do, since a binary finds
the libraries of other packages from its real path. Python's tarfile takes several times as long over many small files.
"""

import contextlib
import os
import re
import shutil
import struct
import time
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from clusterctl.base.files import remove
from clusterctl.base.limits import CHUNK_BYTES, PACKAGES_BYTES
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.stored import File

# Another node on this disk may be about to use what was touched more recently.
RECENT_SECONDS = 3600.0
_LENGTH = struct.Struct("<Q")
_LISTING = ".listing"
# A script names its Python in its first line, or, if that path is long or has spaces, in a line for the shell.
_SHEBANG = re.compile(rb"\A#!(?:/bin/sh\n'''exec' [^\n]*\n' '''|/[^\n]*/python[0-9.]*t?(?: -\w+)?)\n")


class Member(NamedTuple):
    """This is one file or link of a package. Its name is its path from an environment's prefix."""

    name: str
    path: str = ""
    content: bytes | None = None  # It takes the place of the file's own.
    link: str = ""


class Contents(NamedTuple):
    """This is a package that has yet to be packed. Its members are listed only if it has to be."""

    name: str
    version: str
    identity: object  # It changes whenever the content does.
    members: Callable[[], Iterable[Member]]


def portable(member: Member) -> Member:
    """Have a script use whichever Python is first on the PATH, which in a job is the job's."""
    if member.name.startswith("bin/") and member.content is None and not member.link:
        with open(member.path, "rb") as file:
            if match := _SHEBANG.match(start := file.read(2048)):
                return member._replace(content=b"#!/usr/bin/env python3\n" + start[match.end() :] + file.read())
    return member


def write(members: Iterable[Member], archive: BinaryIO) -> None:
    files = []
    for member in map(portable, members):
        found, start = os.stat(member.path) if member.path else None, archive.tell()
        if member.content is not None:
            archive.write(member.content)
        elif found:
            with open(member.path, "rb", buffering=0) as source:
                shutil.copyfileobj(source, archive, min(found.st_size + 1, CHUNK_BYTES))
        # Bytecode is valid only beside a source of the same age.
        executable, modified = (bool(found.st_mode & 0o100), found.st_mtime_ns) if found else (False, 0)
        files.append(File(member.name, "", archive.tell() - start, executable, None, modified, member.link))
    archive.write((listing := pack(files)) + _LENGTH.pack(len(listing)))


class Unpacked:
    """This is a node's folder of packages, by key. Several nodes may share it, and each of its methods blocks."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def keys(self) -> list[str]:
        with contextlib.suppress(OSError):
            return [name for name in os.listdir(self.path) if not name.startswith(".")]
        return []

    def touch(self, key: str) -> bool:
        """Mark a package as just used, and say whether it is here."""
        with contextlib.suppress(OSError):
            os.utime(self.path / key)
            return True
        return False

    def add(self, key: str, archive: Path) -> None:
        partial = self.path / f".{os.urandom(6).hex()}"
        try:
            with archive.open("rb") as source:
                source.seek(-_LENGTH.size, os.SEEK_END)
                [length] = _LENGTH.unpack(source.read())
                source.seek(-_LENGTH.size - length, os.SEEK_END)
                files = _files(source.read(length))
                source.seek(0)
                _make_folders(files, partial)
                listing = [file if file.link else _extract(source, file, partial) for file in files]
            (partial / _LISTING).write_bytes(pack(listing))
            try:
                partial.rename(self.path / key)
            except OSError:
                if not self.touch(key):  # Otherwise a node that shares this disk was quicker.
                    raise
        finally:
            remove(partial)

    def link(self, key: str, prefix: Path) -> bool:
        """Put a package in an environment. One that a task or a power cut has changed is dropped instead."""
        folder = self.path / key
        try:
            files = _files((folder / _LISTING).read_bytes())
            _make_folders(files, prefix)
            for file in files:
                source, target = f"{folder}/{file.path}", f"{prefix}/{file.path}"
                written = (file.size, file.modified_ns)
                if not file.link and ((now := os.stat(source)).st_size, now.st_mtime_ns) != written:
                    raise FileNotFoundError(source)
                with contextlib.suppress(FileExistsError):  # Old namespace packages each bring the same `__init__.py`.
                    os.symlink(file.link, target) if file.link else os.link(source, target)
        except (FileNotFoundError, Malformed):
            self._drop(key)
            return False
        return True

    def trim(self, keep: Container[str], limit: int = PACKAGES_BYTES) -> None:
        """Drop what was used longest ago until the rest is within the limit. Environments keep their own links."""
        with contextlib.suppress(OSError):
            used = {entry.name: entry.stat().st_mtime for entry in os.scandir(self.path)}
            for name in sorted(used, key=used.__getitem__, reverse=True):
                limit -= self._size(name)
                spare = name not in keep and used[name] < time.time() - RECENT_SECONDS
                if spare and (limit < 0 or name.startswith(".")):
                    self._drop(name)

    def _size(self, key: str) -> int:
        with contextlib.suppress(OSError, Malformed):
            return sum(file.size for file in _files((self.path / key / _LISTING).read_bytes()))
        return 0

    def _drop(self, key: str) -> None:
        with contextlib.suppress(OSError):  # It is renamed first, so that nobody finds a part of it.
            remove((self.path / key).rename(self.path / f".{os.urandom(6).hex()}"))


def _files(listing: bytes) -> Sequence[File]:
    return unpack(listing, Sequence[File])  # type: ignore[type-abstract]


def _make_folders(files: Iterable[File], top: Path) -> None:
    for folder in sorted({"", *(file.path.rpartition("/")[0] for file in files)}):
        os.makedirs(f"{top}/{folder}", exist_ok=True)


def _extract(source: BinaryIO, file: File, top: Path) -> File:
    """Write the archive's next file, and give it with its time as this disk keeps that."""
    descriptor = os.open(f"{top}/{file.path}", os.O_WRONLY | os.O_CREAT, 0o755 if file.executable else 0o644)
    with open(descriptor, "wb") as target:
        for start in range(0, file.size, CHUNK_BYTES):
            target.write(source.read(min(CHUNK_BYTES, file.size - start)))
        target.flush()
        os.utime(descriptor, ns=(file.modified_ns or 0, file.modified_ns or 0))
        return file._replace(modified_ns=os.fstat(descriptor).st_mtime_ns)

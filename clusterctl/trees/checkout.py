"""Writing a tree's files, and a host's folder of read-only trees: data sets and packages.

Such a tree is stored once on a host, as ordinary files, for all jobs and clusters. It is written under a hidden name
and flushed before it gets its real one. Tasks can still change it, as root or through a hard link, so each use compares
its files' sizes and times with its list. Hashing them every time would cost a minute for a large one.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import flush, link_or_copy, private_folder, remove, tree
from clusterctl.base.limits import KIB, MIB
from clusterctl.base.system import start_flush
from clusterctl.protocol.stored import File
from clusterctl.trees.entries import Block, apply_metadata, blocks_in, blocks_of, files_in, key_of
from clusterctl.trees.lent import Extent, Lent

_ZEROS = bytes(64 * KIB)
# Trees are flushed and named together, about this much at a time.
_ROUND_BYTES = 256 * MIB
_LISTING, _FILES = "listing", "files"

Fetch = Callable[[Iterable[Block], Lent], Iterator[bytes]]


def write_file(path: str, file: File, content: Iterator[bytes], written: Lent | None = None) -> None:
    """Make a file or a link, with its mode and time, from the next of those blocks. Stretches of zeros become holes."""
    if file.link:
        os.symlink(file.link, path)
        apply_metadata(path, file)
        return
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        write_content(descriptor, file, content, None if written is None else (written, path))
        apply_metadata(descriptor, file)
    finally:
        os.close(descriptor)


def write_content(descriptor: int, file: File, content: Iterator[bytes], lend: tuple[Lent, str] | None = None) -> None:
    """Fill a file that is empty or a hole. Each block is lent from that path as soon as it is there."""
    start = 0
    for key, size in blocks_of(file):
        data = next(content)
        size = len(data) or size
        _write_block(descriptor, data, start, size)
        if lend:
            lend[0].places[key] = Extent(lend[1], start, size)
        start += size


def _write_block(descriptor: int, data: bytes, start: int, size: int) -> None:
    if 0 < len(data) < len(_ZEROS) and os.pwrite(descriptor, data, start) == size:
        return
    holes = [at for at in range(0, len(data), len(_ZEROS)) if data.startswith(_ZEROS, at)]
    if holes or not data:
        os.ftruncate(descriptor, start + size)
    at, view = 0, memoryview(data)
    for end in (*holes, len(data)):
        while at < end:
            at += os.pwrite(descriptor, view[at:end], start + at)
        at = end + len(_ZEROS)
    if len(data) >= MIB:
        start_flush(descriptor, start, size)


class Tree(NamedTuple):
    """A tree with its list. Its name, such as a data set's path or a package's, finds its earlier versions."""

    name: str
    key: str
    manifest: bytes


class Checkout(NamedTuple):
    """A tree that is on the disk. Its files' paths are below `root`."""

    root: str
    files: Sequence[File]

    def path(self, file: File) -> str:
        return f"{self.root}/{file.path.lstrip('/')}"

    def lend(self, lent: Lent) -> None:
        for file in self.files:
            lent.add_file(file, self.path(file))


class Checkouts:
    """A folder of checked-out trees, which several nodes may share. With `read_only`, no file is writable."""

    def __init__(self, path: Path, read_only: bool) -> None:
        self.path = path
        self._read_only = read_only

    def keys(self) -> dict[Path, str]:
        """Give the key of the tree in each folder."""
        return {path: path.name.split(".")[1] for path in self.path.glob("[!.]*.*.*")}

    def find(self, key: str) -> Checkout | None:
        """Give a tree if it is here as it was made, and mark it as just used. A spoilt one is left for collection."""
        for folder in self.path.glob(f"[!.]*.{key}.*"):
            if (checkout := self._open(folder)) and self._is_intact(checkout):
                os.utime(folder)
                return checkout
        return None

    def earlier(self, name: str) -> list[Path]:
        """Give the folders of all versions of a tree."""
        return list(self.path.glob(f"{_prefix(name)}.*"))

    def make(self, trees: Sequence[Tree], fetch: Fetch, written: Lent) -> None:
        """Check out trees, through one fetch. Blocks are added to `written` as they arrive, for other hosts to take."""
        plans = [self._plan(each, written) for each in trees]
        content, unnamed = fetch(_blocks_to_write(plans), written), []
        try:
            for plan in plans:
                unnamed.append(plan)
                self._write(plan, content, written)
                if sum(file.size for each in unnamed for file in each.checkout.files) >= _ROUND_BYTES:
                    self._publish(unnamed, written)
            self._publish(unnamed, written)
        finally:
            for plan in unnamed:
                remove(os.path.dirname(plan.checkout.root))

    def room_for(self, trees: Sequence[Tree]) -> int:
        """Count the bytes that `make` would write."""
        plans = (self._plan(each, Lent()) for each in trees)
        return sum(block.size for block in _blocks_to_write(plans) if block.key)

    def _plan(self, new: Tree, lent: Lent) -> "_Plan":
        """Find which files an earlier version has as they are, and lend the blocks of its others."""
        hidden = self.path / f".{os.urandom(8).hex()}"
        checkout, there = Checkout(str(hidden / _FILES), self._files_in(new.manifest)), {}
        for old in filter(None, map(self._open, self.earlier(new.name))):
            for file in old.files:
                if file.key and _matches(old.path(file), file):
                    there[file._replace(path="")] = old.path(file)
                    lent.add_file(file, old.path(file))
        linked = {file.path: path for file in checkout.files if (path := there.get(file._replace(path="")))}
        return _Plan(new, checkout, linked)

    def _write(self, plan: "_Plan", content: Iterator[bytes], written: Lent) -> None:
        new, checkout, linked = plan
        private_folder(self.path)
        make_folders(checkout.root, checkout.files)
        Path(checkout.root).with_name(_LISTING).write_bytes(new.manifest)
        for file in checkout.files:
            if file.path in linked:
                link_or_copy(linked[file.path], checkout.path(file))
            elif not file.is_folder:
                write_file(checkout.path(file), file, content, written)
        for file in checkout.files:
            if file.is_folder:
                apply_metadata(checkout.path(file), file)

    def _publish(self, plans: list["_Plan"], written: Lent) -> None:
        flush(path for plan in plans for path in tree(os.path.dirname(plan.checkout.root)))
        while plans:
            new, checkout, _ = plans[-1]
            self._rename(hidden := os.path.dirname(checkout.root), new, checkout.files).lend(written)
            remove(hidden)
            plans.pop()

    def _rename(self, hidden: str, new: Tree, files: Sequence[File]) -> Checkout:
        """Give a tree the first name that no spoilt copy has, unless another node has just given it to a sound one."""
        number = 0
        while True:
            folder = self.path / f"{_prefix(new.name)}.{new.key}.{number}"
            try:
                os.rename(hidden, folder)
                return Checkout(str(folder / _FILES), files)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            if (theirs := self._open(folder)) and self._is_intact(theirs):
                return theirs
            number += 1

    def _open(self, folder: Path) -> Checkout | None:
        with contextlib.suppress(OSError):
            if key_of(manifest := (folder / _LISTING).read_bytes()) == folder.name.split(".")[1]:
                return Checkout(str(folder / _FILES), self._files_in(manifest))
        return None

    def _files_in(self, manifest: bytes) -> Sequence[File]:
        files = files_in(manifest)
        if self._read_only:
            return [file._replace(mode=0o555 if file.executable or file.is_folder else 0o444) for file in files]
        return files

    def _is_intact(self, checkout: Checkout) -> bool:
        if not all(_matches(checkout.path(file), file) for file in checkout.files if file.key):
            return False
        if not (self._read_only and checkout.files and checkout.files[0].is_folder):
            return True
        return set(tree(checkout.path(checkout.files[0]))) == set(map(checkout.path, checkout.files))


class _Plan(NamedTuple):
    tree: Tree
    checkout: Checkout  # It has a hidden name as yet.
    linked: dict[str, str]  # Files that an earlier version has as they are: each path, and where that one lies.


def _blocks_to_write(plans: Iterable[_Plan]) -> Iterator[Block]:
    return blocks_in(file for _, checkout, linked in plans for file in checkout.files if file.path not in linked)


def make_folders(root: str, files: Iterable[File]) -> None:
    """Make the folders that those files are or lie in."""
    for folder in sorted({"", *(file.path if file.is_folder else file.path.rpartition("/")[0] for file in files)}):
        os.makedirs(f"{root}/{folder}", exist_ok=True)


def _prefix(name: str) -> str:
    return key_of(os.fsencode(name))[2:18]


def _matches(path: str, file: File) -> bool:
    """Say whether a file is as it was made. Some disks round its time, to as much as two seconds."""
    try:
        found = os.lstat(path)
    except OSError:
        return False
    lag = abs((file.modified_ns or found.st_mtime_ns) - found.st_mtime_ns)
    is_as_old = not lag or (lag < 2 * 10**9 and not found.st_mtime_ns % 100)
    has_become_writable = file.mode and found.st_mode & 0o222 & ~file.mode
    return found.st_size == file.size and is_as_old and not has_become_writable

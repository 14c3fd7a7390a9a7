"""The entries of a tree, and the blocks that hold their content."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.limits import BLOCK_BYTES
from clusterctl.protocol.codec import pack, unpack
from clusterctl.protocol.stored import UNREAD, Change, File

# A whole block of zeros has this key. It is never stored or sent, and becomes a hole.
HOLE = ""
UNKNOWN_SIZE = -1
EMPTY = "f-e3b0c44298fc1c149afbf4c8996fb92427ae41e4"


class Block(NamedTuple):
    """A piece of a file's content, or a tree's list of files."""

    key: str
    size: int = UNKNOWN_SIZE


def key_of(data: bytes) -> str:
    import hashlib  # A daemon that moves no files is smaller without OpenSSL.

    return "f-" + hashlib.sha256(data).hexdigest()[:40]


def blocks_of(file: File) -> list[Block]:
    """Give a file's blocks in order. One that lists none is a single block, whose key is the file's own."""
    if file.blocks:
        starts = range(0, file.size, BLOCK_BYTES)
        return [Block(key, min(BLOCK_BYTES, file.size - start)) for key, start in zip(file.blocks, starts, strict=True)]
    if file.key in ("", UNREAD, EMPTY):
        return []
    return [Block(file.key, file.size or UNKNOWN_SIZE)]  # Format 2 gave a job's stdin no size.


def blocks_in(files: Iterable[File]) -> Iterator[Block]:
    return (block for file in files for block in blocks_of(file))


def with_content(file: File, blocks: Sequence[Block]) -> File:
    """Give a file those blocks, and the key and size that follow from them."""
    key, size = blocks[0] if blocks else (EMPTY, 0)
    keys: tuple[str, ...] = ()
    if len(blocks) > 1:
        size, keys = sum(block.size for block in blocks), tuple(block.key for block in blocks)
        key = key_of(pack((size, keys)))
    return File(file.path, key, size, file.executable, file.mode, file.modified_ns, file.link, keys, file.changed_ns)


def manifest_of(files: Iterable[File]) -> bytes:
    """Make the block that lists a tree."""
    return pack(sorted(files))


def files_in(manifest: bytes) -> Sequence[File]:
    return unpack(manifest, Sequence[File])  # type: ignore[type-abstract]


def is_tree_entry(found: os.stat_result) -> bool:
    """Say whether something is a file, a folder or a link. A tree holds no socket, pipe or device."""
    return stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def describe(path: str, found: os.stat_result, key: str = UNREAD, blocks: Sequence[str] = ()) -> File:
    """Describe a link, a folder, or a file with that content."""
    mode = stat.S_IMODE(found.st_mode)
    if stat.S_ISREG(found.st_mode):
        return File(path, key, found.st_size, bool(mode & stat.S_IXUSR), mode, found.st_mtime_ns, "", blocks)
    if stat.S_ISLNK(found.st_mode):
        return File(path, "", 0, modified_ns=found.st_mtime_ns, link=os.readlink(path))
    return File(path, "", 0, bool(mode & stat.S_IXUSR), mode, found.st_mtime_ns)


def is_same_version(one: File, other: File) -> bool:
    """Say whether two entries have the same content. If either was not read, their sizes and times must do."""
    if UNREAD in (one.key, other.key) and one.key and other.key:
        return (one.size, one.modified_ns) == (other.size, other.modified_ns)
    return (one.key, one.link) == (other.key, other.link)


def is_version_in(file: File, change: Change) -> bool:
    """Say whether a file is one of the versions that a change begins from, or its new one."""
    return any(is_same_version(file, version) for version in (*change.bases, change.new) if version)


def apply_metadata(path: str | Path | int, file: File) -> None:
    """Give a path or a descriptor the mode and the time that are listed for it."""
    if not file.link:
        usual = 0o755 if file.executable or file.is_folder else 0o644
        os.chmod(path, usual if file.mode is None else file.mode)
    if file.modified_ns is not None:
        os.utime(path, ns=(file.modified_ns, file.modified_ns), follow_symlinks=not file.link)

"""How a project's tree lists the files whose content stays at home, and its bounds.

There may be a hundred times as many such files as others, and few of them change between jobs. So a folder's are kept
together in a block, column by column, and the tree has one entry for that, whose path is the folder's with a slash at
its end. Only the blocks that have changed then travel, and the head need not read any.
"""

import os
import stat
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from clusterctl.base.files import is_young, stamp_of
from clusterctl.protocol.codec import pack, unpack
from clusterctl.protocol.stored import UNREAD, Bounds, File
from clusterctl.trees.entries import EMPTY
from clusterctl.trees.lent import Lent

Read = Callable[[str], bytes]


class _Listing(NamedTuple):
    """The files of one folder, column by column. It is stored, so a field is only ever added at the end."""

    names: Sequence[str]
    sizes: Sequence[int]
    modes: Sequence[int]
    modified_ns: Sequence[int]
    changed_ns: Sequence[int]


def fold(folder: str, files: dict[str, os.stat_result], lent: Lent, now: float) -> File:
    """Give the entry for those files of a folder, which come by name."""
    names = sorted(files)
    found = [files[name] for name in names]
    changed = [each.st_ctime_ns for each in found]
    if is_young(stamp_of(found[changed.index(max(changed))]), now):
        changed = [0 if is_young(stamp_of(each), now) else each.st_ctime_ns for each in found]
    sizes, modes = [each.st_size for each in found], [each.st_mode for each in found]
    block = pack(_Listing(names, sizes, modes, [each.st_mtime_ns for each in found], changed))
    return File(os.path.join(folder, ""), lent.add_bytes(block), len(block))


def is_listing(entry: File) -> bool:
    return entry.path.endswith("/") and bool(entry.key)


def files_listed(entry: File, block: bytes) -> list[File]:
    files = []
    for name, size, mode, modified, changed in zip(*unpack(block, _Listing), strict=True):
        key, is_executable = UNREAD if size else EMPTY, bool(mode & stat.S_IXUSR)
        files.append(File(entry.path + name, key, size, is_executable, mode & 0o7777, modified, changed_ns=changed))
    return files


def unfold(files: dict[str, File], paths: Iterable[str], read: Read) -> None:
    """Give each file that lies beside one of those paths an entry of its own."""
    for folder in {path[: path.rindex("/") + 1] for path in paths}:
        if folder in files and is_listing(entry := files[folder]):
            del files[folder]
            for file in files_listed(entry, read(entry.key)):
                files.setdefault(file.path, file)


def bounds_entry(bounds: Bounds, lent: Lent) -> File:
    """Give the entry for a project's bounds, whose empty path puts it first."""
    return File("", lent.add_bytes(block := pack(bounds)), len(block))


def bounds_in(files: Sequence[File], read: Read) -> Bounds:
    """Give a project's bounds. A tree of format 2 has none, and reaches as far as its folders."""
    if files and not files[0].path:
        return unpack(read(files[0].key), Bounds)
    return Bounds([file.path for file in files if file.is_folder])

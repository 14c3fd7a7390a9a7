"""A data set is listed where it lies, and never copied on its own machine.

It may be larger than the head's cache, or than the disk has room for twice. So the head hashes it in place and serves
its blocks from the user's files. If one has changed meanwhile, the receiver's check of each block finds that out.
"""

import os
import stat
import zlib
from collections.abc import Iterator

from clusterctl.data.outputs import is_within
from clusterctl.protocol.stored import File
from clusterctl.trees.entries import is_tree_entry
from clusterctl.trees.scan import Scanner


def entries(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield all of a data set in a fixed order. A link is followed, unless it leads within the data set or nowhere."""
    real = os.path.realpath(top)
    unvisited: list[tuple[str, tuple[str, ...]]] = [(top, ())]  # Each has the folders that links have led to above it.
    while unvisited:
        path, above = unvisited.pop()
        found = os.lstat(path)
        if stat.S_ISLNK(found.st_mode) and (path == top or os.path.exists(path)):
            target = os.path.realpath(path)
            stays = path != top and (is_within(target, real) or is_within(real, target) or target in above)
            if not stays:
                found, above = os.stat(path), (*above, target)
        if stat.S_ISDIR(found.st_mode):
            unvisited += ((os.path.join(path, name), above) for name in sorted(os.listdir(path), reverse=True))
        if is_tree_entry(found):
            yield path, found


def fingerprint(top: str) -> int | None:
    """Sum up what no copy can imitate, so that two machines can tell whether they see the very same files."""
    checksum = 0
    try:
        for _, found in entries(top):
            checksum = zlib.crc32(f"{found.st_ino} {found.st_size} {found.st_ctime_ns}".encode(), checksum)
    except OSError:
        return None
    return checksum


def scan_data(scanner: Scanner, top: str) -> list[File]:
    """List a data set. A link that stays within it is made relative."""
    real, files = os.path.realpath(top), []
    for path, found in entries(top):
        file = scanner.entry(path, found)
        if file.link and is_within(target := os.path.realpath(path), real):
            file = file._replace(link=os.path.relpath(top + target[len(real) :], os.path.dirname(path)))
        files.append(file)
    return files

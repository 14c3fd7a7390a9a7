"""A data set is listed where it lies, and never copied into the head's cache. Nodes pull its blocks from its files."""

import os
import stat
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from clusterctl.base.limits import BLOCK_BYTES
from clusterctl.data.blobs import describe
from clusterctl.data.outputs import is_within
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.ids import BLOCK_PREFIX
from clusterctl.protocol.stored import DataFile, File

# A file that is younger than a step of its disk's clock could change again without its times showing it.
_FINE_STEP_SECONDS, _COARSE_STEP_SECONDS = 0.02, 2.0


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
        if stat.S_IFMT(found.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
            yield path, found


def fingerprint(top: str) -> int | None:
    """Sum up what no copy can imitate, so that two machines can tell whether they see the very same files."""
    checksum = 0
    try:
        for _, found in entries(top):
            checksum = zlib.crc32(stamp_text(found).encode(), checksum)
    except OSError:
        return None
    return checksum


def stamp_text(found: os.stat_result) -> str:
    return f"{found.st_ino} {found.st_size} {found.st_ctime_ns}"


def read_data_manifest(path: Path) -> Sequence[DataFile]:
    return unpack(path.read_bytes(), Sequence[DataFile])  # type: ignore[type-abstract]


def blocks_of(entry: DataFile) -> Iterator[tuple[str, int, int]]:
    """Yield the key, the offset and the size of each block of a file."""
    for key, start in zip(entry.blocks, range(0, entry.file.size, BLOCK_BYTES), strict=True):
        yield key, start, min(BLOCK_BYTES, entry.file.size - start)


def list_data(top: str, earlier: Iterable[DataFile]) -> list[DataFile]:
    """List a data set. Only the files that have changed since an earlier listing are read."""
    known = {entry.file.path: entry for entry in earlier}
    real, start = os.path.realpath(top), len(os.path.join(os.path.dirname(top), ""))
    listing = []
    for path, found in entries(top):
        name = path[start:]
        if not stat.S_ISREG(found.st_mode):
            file = describe(path, found)._replace(path=name)
            if file.link and is_within(target := os.path.realpath(path), real):
                file = file._replace(link=os.path.relpath(top + target[len(real) :], os.path.dirname(path)))
            listing.append(DataFile(file, "", ()))
        elif name in known and known[name].stamp == stamp_text(found):
            listing.append(known[name])
        else:
            listing.append(_read(path, describe(path, found, "unread")._replace(path=name), found))
    return listing


def _read(path: str, file: File, found: os.stat_result) -> DataFile:
    import hashlib  # A node never hashes, and is smaller without OpenSSL.

    step = _FINE_STEP_SECONDS if found.st_ctime_ns % 10**9 else _COARSE_STEP_SECONDS
    time.sleep(min(max(0.0, found.st_ctime + step - time.time()), step))
    with open(path, "rb") as source:
        content = iter(lambda: source.read(BLOCK_BYTES), b"")
        blocks = [BLOCK_PREFIX + hashlib.sha256(block).hexdigest()[:40] for block in content]
        if source.tell() != file.size or stamp_text(os.fstat(source.fileno())) != stamp_text(found):
            raise OSError(f"{path} is being changed")
    # A node's copies of one file are hard links, which share their mode and time.
    key = hashlib.sha256(repr((blocks, file.executable, file.modified_ns)).encode()).hexdigest()[:40]
    return DataFile(file._replace(key=key), stamp_text(found), blocks)

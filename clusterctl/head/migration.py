"""Moves the files of a state folder of format 1 or 2 into the store of format 3.

Those formats kept each project file by itself in `files/`. Format 2 also kept, in `mirror/`, the outputs that waited
for a submitter elsewhere, with a list for each job. Each step can be repeated, and a file is removed only once its
blocks are stored, so a crash loses nothing, and the disk never holds much of it twice.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from clusterctl.base.files import flush, remove, tree
from clusterctl.base.limits import MIB
from clusterctl.head.blocks import HeadBlocks
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.stored import Change, Delivery, Output
from clusterctl.record.journal import Journal
from clusterctl.trees.entries import Block, blocks_in, key_of
from clusterctl.trees.lent import Extent, Lent
from clusterctl.trees.scan import Scanner, StampIndex

_ROUND_BYTES = 256 * MIB


def migrate(folder: ClusterFolder, journal: Journal, blocks: HeadBlocks) -> None:
    if loose := list(folder.files.glob("f-*")):
        lent, sound = Lent(), [path for path in loose if key_of(path.read_bytes()) == path.name]
        lent.places |= {path.name: Extent(str(path), 0, path.stat().st_size) for path in sound}
        blocks.take([Block(path.name, size) for path in sound if (size := path.stat().st_size)], None, lent)
        for path in loose:
            path.unlink()
    remove(folder.path / "stamps")
    if (mirror := folder.path / "mirror").exists():
        for part in "pushed", "versions":  # These were copies of the submitter's own files.
            remove(mirror / part)
        index = StampIndex()
        for listing in sorted(mirror.glob("lists/*"), key=lambda path: int(path.name)):
            _record_outputs(listing, str(mirror / "written"), Scanner(index), journal, blocks)
        remove(mirror / "lists")
        flush([mirror])  # A list that came back without its files would be taken for deletions.
        _move(tree(str(mirror / "written")), index, blocks)
        remove(mirror)


def _record_outputs(listing: Path, written: str, scanner: Scanner, journal: Journal, blocks: HeadBlocks) -> None:
    """Make one delivery of a job's outputs. It names no folder, which tells the submitter what it is."""
    changes = []
    for name in dict.fromkeys(os.fsdecode(listing.read_bytes()).split("\0")[:-1]):
        path = name.removeprefix("-")  # So marked, it has been taken out of a checkpoint.
        if found := scanner.scan([written + path]):
            changes.append(Change(path, found[0]._replace(path=path)))
        elif name != path:
            changes.append(Change(path, None))
    job, changes = int(listing.name), list({change.path: change for change in changes}.values())
    manifest = pack(Delivery(changes, "", [Output(change.path) for change in changes], job))
    blocks.take((), None, Lent(), [manifest])
    journal.add_delivery(task_id(job, 0), key_of(manifest), len(manifest), "", flushed=True)


def _move(paths: Iterable[str], index: StampIndex, blocks: HeadBlocks) -> None:
    unmoved = [path for path in paths if os.path.isfile(path) and not os.path.islink(path)]
    while unmoved:
        scanner, files, size = Scanner(index), [], 0
        while unmoved and size < _ROUND_BYTES:
            size += os.path.getsize(unmoved[-1])
            files += scanner.scan([unmoved.pop()])
        blocks.take(blocks_in(files), None, scanner.lent)
        for file in files:
            remove(file.path)

"""Reading the list of a snapshot's files, which is all that nodes and runners need of snapshots."""

from collections.abc import Sequence

from clusterctl.protocol.codec import unpack
from clusterctl.protocol.work import File
from clusterctl.record.shelf import Shelf


def read_manifest(shelf: Shelf, key: str) -> Sequence[File]:
    return unpack((shelf.path / key).read_bytes(), Sequence[File]) if key else ()  # type: ignore[type-abstract]

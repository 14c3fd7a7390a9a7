"""A command-line job on its way to the head: a file that the head copies into the record whole, or not at all."""

import itertools
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from clusterctl.base.files import replacing
from clusterctl.base.limits import BATCH_BYTES, BATCH_CALLS
from clusterctl.protocol.codec import pack
from clusterctl.protocol.model import Call

Packed = tuple[int, bytes]  # A number of calls, and those calls.
_HEADER = struct.Struct("=QQ")


def write(path: Path, request: bytes, calls: Iterable[Call]) -> int:
    """Gives the number of calls. If `calls` raises, nothing is left."""
    total = 0
    with replacing(path) as file:
        for size, packed in itertools.chain([(0, request)], _batches(calls)):
            file.write(_HEADER.pack(size, len(packed)) + packed)
            total += size
    return total


def read(file: BinaryIO) -> tuple[bytes, Iterator[Packed]]:
    """The request, and the calls."""
    parts = _parts(file)
    return next(parts, (0, b""))[1], parts


def _batches(calls: Iterable[Call]) -> Iterator[Packed]:
    batch: list[Call] = []
    weight = 0
    for call in calls:
        batch.append(call)
        weight += len(call.payload) + len(call.label)
        if len(batch) == BATCH_CALLS or weight > BATCH_BYTES:
            yield len(batch), pack(batch)
            batch, weight = [], 0
    if batch:
        yield len(batch), pack(batch)


def _parts(file: BinaryIO) -> Iterator[Packed]:
    while len(header := file.read(_HEADER.size)) == _HEADER.size:
        size, length = _HEADER.unpack(header)
        if len(packed := file.read(length)) == length:
            yield size, packed

"""A stored value's file holds its parts, each aligned so that an array can be used where it lies.

The parts are, by form: json and bytes, the data; npy, the header and the data; pickle, the pickle, its plain data as
JSON (or nothing), and its out-of-band buffers.
"""

import mmap
import os
import struct
from collections.abc import Sequence, Sized
from typing import TypeVar

from clusterctl.base.limits import MIB

_ALIGNMENT = 64
# A mapping holds a descriptor, so values that are quick to read are read.
_MAP_FROM_BYTES = 4 * MIB
Part = bytes | memoryview
S = TypeVar("S", bound=Sized)


def _offsets(lengths: Sequence[int]) -> list[int]:
    """Give where each part starts, and then where the file ends."""
    offsets = [8 * (1 + len(lengths))]
    for length in lengths:
        offsets[-1] += -offsets[-1] % _ALIGNMENT
        offsets.append(offsets[-1] + length)
    return offsets


def layout(parts: Sequence[S]) -> list[bytes | S]:
    """Give all that a value's file holds, in order: a header, and the parts with padding before each."""
    lengths = [len(part) for part in parts]
    pieces: list[bytes | S] = [struct.pack(f"<{1 + len(lengths)}Q", len(lengths), *lengths)]
    end = len(pieces[0])
    for offset, part in zip(_offsets(lengths), parts, strict=False):
        pieces += [bytes(offset - end), part]
        end = offset + len(part)
    return pieces


def write(path: str | os.PathLike[str], parts: Sequence[Part]) -> None:
    """Write a value, or nothing at all."""
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.writelines(layout(parts))
    except BaseException:
        if os.path.exists(path):
            os.unlink(path)
        raise


def read(path: str | os.PathLike[str]) -> list[memoryview]:
    """Give the parts, as this process's own copy: changing them changes nothing for anyone else."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size >= _MAP_FROM_BYTES:
            whole = memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY))
        else:
            whole = memoryview(bytearray(size))
            file.readinto(whole)
    try:
        lengths = struct.unpack_from(f"<{struct.unpack_from('<Q', whole)[0]}Q", whole, 8)
    except struct.error:
        lengths = (size,)
    offsets = _offsets(lengths)
    if offsets[-1] != size:
        raise OSError(f"{os.fspath(path)} is damaged: it has {size} bytes of {offsets[-1]}")
    return [whole[offset : offset + length] for offset, length in zip(offsets, lengths, strict=False)]


def is_whole(path: str | os.PathLike[str]) -> bool:
    """Say whether a file has the size that its header gives, without reading the rest."""
    try:
        with open(path, "rb") as file:
            [count], size = struct.unpack("<Q", file.read(8)), os.fstat(file.fileno()).st_size
            return 0 < 8 * count < size and _offsets(struct.unpack(f"<{count}Q", file.read(8 * count)))[-1] == size
    except (OSError, struct.error):
        return False

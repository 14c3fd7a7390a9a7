"""Storing a file as a value. It passes through in pieces, so it may be larger than memory."""

import contextlib
import io
import math
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

from clusterctl.base.files import private_folder
from clusterctl.base.limits import CHUNK_BYTES, INLINE_BYTES
from clusterctl.cli.views.saving import extension
from clusterctl.client.api import Client
from clusterctl.client.submission import spooled, writing_state
from clusterctl.data import valuefile
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import JobStatus, NewJob
from clusterctl.protocol.codec import pack
from clusterctl.protocol.model import BYTES, NPY, PUT, Call, Spec, Value
from clusterctl.sweep.request import Request


def put_file(lookup: Client, name: str) -> int:
    """Gives the job whose one task has the value."""
    folder, connection = lookup.folder, lookup.connection
    path = folder.values / f"put-0-{os.urandom(12).hex()}"
    try:
        with _opened(name) as file:
            described, header = _array(name, file) if extension(name) == "npy" else (Value(BYTES, "bytes", 0), [])
            chunks = _chunks(name, file)
            start = next(chunks, b"")
            if sum(map(len, header)) + len(start) <= INLINE_BYTES:
                value = described._replace(size=len(start), data=b"".join([*header, start]))
            else:
                with writing_state(folder):
                    valuefile.write(private_folder(folder.values) / path.name, [*header, b""])
                    size = valuefile.extend(path, (chunk for part in ([start], chunks) for chunk in part))
                value = described._replace(size=size, key=path.name)
        if header and value.size != described.size:
            problem = f"it has {value.size:,} bytes of data, and its header promises {described.size:,}"
            raise InvalidRequest(f"{name} is {'truncated' if value.size < described.size else 'damaged'}: {problem}")
        token, _ = spooled(folder, Request(), [Call(1, pack(value))])
    except BaseException:
        with contextlib.suppress(OSError):
            path.unlink()
        raise
    return connection.ask(NewJob(token, "", f"put {name}", 1, [Spec(1, PUT, "put")]), JobStatus).id


def _opened(name: str) -> BinaryIO:
    try:
        return sys.stdin.buffer if name == "-" else open(name, "rb")
    except OSError as error:
        raise InvalidRequest(f"cannot read {name}: {error.strerror}") from None


def _chunks(name: str, file: BinaryIO) -> Iterator[bytes]:
    try:
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")
    except OSError as error:
        raise InvalidRequest(f"cannot read {name}: {error.strerror}") from None


def _array(name: str, file: BinaryIO) -> tuple[Value, list[bytes]]:
    """Read the header. Gives what it describes, and the same header in the version that runners read."""
    from numpy.lib import format as npy

    header = io.BytesIO()
    try:
        readers = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
        if (version := npy.read_magic(file)) not in readers:
            raise ValueError(f"it has format {version[0]}, and only 1 and 2 can be stored")
        shape, fortran, dtype = readers[version](file)
        npy.write_array_header_1_0(
            header, {"descr": npy.dtype_to_descr(dtype), "fortran_order": fortran, "shape": shape}
        )
        if min(shape, default=0) < 0:
            raise ValueError("its shape is negative")
    except Exception as error:  # A damaged header can fail NumPy's parser in many ways.
        raise InvalidRequest(f"{name} is not a readable .npy file: {error}") from None
    if dtype.hasobject:
        raise InvalidRequest(
            f"{name} holds Python objects, which are pickled\nLoad it in a task, or `put` it in Python."
        )
    size = math.prod(shape) * dtype.itemsize
    return Value(NPY, "ndarray", size, dtype=str(dtype), shape=shape), [header.getvalue()]

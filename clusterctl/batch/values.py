"""The jobs behind `put` and `get`. Every value is some task's output, so storing or copying one takes a job."""

import contextlib
import io
import math
import os
import shutil
from collections.abc import Iterator
from typing import IO

from clusterctl.base.limits import CHUNK_BYTES
from clusterctl.batch.submission import Submission, kept_job
from clusterctl.client.api import Client, ValueMissing
from clusterctl.client.blobs import FileRange, temporary_space
from clusterctl.client.job_writer import opening
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import TaskView
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import handle_text, task_id
from clusterctl.protocol.stored import (
    BYTES,
    NPY,
    PUT,
    Call,
    Spec,
    Value,
)
from clusterctl.sweep.plan import JobPlan
from clusterctl.sweep.request import Request


@contextlib.contextmanager
def copy_of_resident(client: Client, handle: int) -> Iterator[TaskView]:
    """Copy a resident value as it is now. Only a task can get at one, so this is a job that is removed afterwards."""
    request = Request(folder="/", target="clusterctl.data.values:same", words=[f"@{handle_text(handle)}"])
    job = Submission(client, JobPlan(request)).send(what=f"get {handle_text(handle)}").seal().id
    try:
        if (task := client.wait_for_task(task_id(job, 1))).error:
            raise ValueMissing(task.error)
        yield task
    finally:
        if not client.job(job).over:  # Killing the task would take the value's runner with it.
            client.cancel(job, [task_id(job, 1)], running=False)
        if client.job(job).over:
            client.remove(job)


def put_file(client: Client, name: str, file: IO[bytes]) -> int:
    """Store an open file as a value, and give its handle. It passes in pieces, so it may be larger than memory."""
    import tempfile

    is_array = name.lower().endswith(".npy")
    value, header = _array(name, file) if is_array else (Value(BYTES, "bytes", 0), [])
    with temporary_space(), contextlib.ExitStack() as stack:
        if os.fstat(file.fileno()).st_size <= CHUNK_BYTES:  # A pipe, or a file in /proc, does not know its size.
            copy = stack.enter_context(tempfile.SpooledTemporaryFile(2 * CHUNK_BYTES))
            shutil.copyfileobj(file, copy)
            file = copy
            file.seek(0)
        start = file.tell()
        data = FileRange(file, start, file.seek(0, os.SEEK_END) - start)
        if is_array and len(data) != value.size:
            problem = f"it has {len(data):,} bytes of data, and its header promises {value.size:,}"
            raise InvalidRequest(f"{name} is {'truncated' if len(data) < value.size else 'damaged'}: {problem}")
        with kept_job(client, opening(f"put {name}", kept=True, request=pack(Request()))) as job:
            value = job.value_of(value._replace(size=len(data)), [*header, data])
            spec = Spec(job.new_spec_id(), PUT, "put")
            job.send(spec)
            job.send_all([Call(spec.id, pack(value))])
    return task_id(job.seal().id, 1)


def _array(name: str, file: IO[bytes]) -> tuple[Value, list[bytes]]:
    """Read the header. Give what it describes, and the same header in the version that runners read."""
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

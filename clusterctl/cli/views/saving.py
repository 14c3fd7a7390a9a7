"""Writing a value or a report to a file of the user's."""

import contextlib
import io
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from clusterctl.base.files import replacing
from clusterctl.base.limits import MIB
from clusterctl.base.text import encode
from clusterctl.cli.views.formats import json_line
from clusterctl.cli.views.values import LoadedValue, summary
from clusterctl.data.valuefile import Part
from clusterctl.errors import ClusterError, InvalidRequest
from clusterctl.protocol.stored import BYTES, JSON, NPY

_STEP_BYTES = 16 * MIB


class Unsaved(ClusterError):
    """The work was done, but a file could not be written."""


def extension(path: str) -> str:
    return os.path.splitext(path)[1].lower().removeprefix(".")


def check_writable(path: str, option: str) -> None:
    """Refuse a path that cannot be written, so that hours of work do not end in that error."""
    if os.path.isdir(path):
        raise InvalidRequest(f"{option} {path}: it is a folder\nName a file in it.")
    if _is_device(path):
        return
    folder = next(parent for parent in Path(os.path.realpath(path)).parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InvalidRequest(f"{option} {path}: {folder} is not a folder that you can write")


@contextlib.contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """Open a file that appears whole or not at all, with its folders made."""
    try:
        if _is_device(path):
            with open(path, "wb") as file:
                yield file
        else:
            real = Path(os.path.realpath(path))
            real.parent.mkdir(parents=True, exist_ok=True)
            with replacing(real, real.stat().st_mode & 0o777 if real.exists() else 0o666) as file:
                yield file
    except OSError as error:
        raise Unsaved(f"cannot write {path}: {error.strerror or error}") from None


def save(contents: LoadedValue, path: str, progress: Callable[[int, int], object] = lambda done, total: None) -> None:
    """Save a value in the format that the extension names. Bytes are always written as they are."""
    if contents.value.form == BYTES:
        parts = contents.parts[:1]
    else:
        parts = {"npy": _as_npy, "json": _as_json, "pkl": _as_pickle}.get(extension(path), _as_text)(contents)
    done, total = 0, sum(map(len, parts))
    with writing(path) as file:
        for part in parts:
            for start in range(0, len(part), _STEP_BYTES):
                done += file.write(memoryview(part)[start : start + _STEP_BYTES])
                progress(done, total)


def suited_extension(form: str) -> str:
    return {NPY: "npy", BYTES: "bin", JSON: "json"}.get(form, "pkl")


def _is_device(path: str) -> bool:
    return os.path.exists(path) and (not os.path.isfile(path) or path.startswith(("/dev/std", "/dev/fd/")))


def _unfit(contents: LoadedValue, form: str) -> InvalidRequest:
    return InvalidRequest(
        f"{summary(contents.handle, contents.value)} cannot be saved as {form}\n"
        f"Give -o a name that ends in .{suited_extension(contents.value.form)}."
    )


def _as_text(contents: LoadedValue) -> Sequence[Part]:
    if not contents.json:
        raise _unfit(contents, "text")
    data = contents.data()
    return [encode(data if isinstance(data, str) else json_line(data) + "\n")]


def _as_json(contents: LoadedValue) -> Sequence[Part]:
    if contents.json:
        return [json_line(contents.data()).encode(), b"\n"]
    if contents.value.form == NPY:
        import numpy

        with contextlib.suppress(TypeError):
            return [json_line(numpy.load(io.BytesIO(b"".join(contents.parts))).tolist()).encode(), b"\n"]
    raise _unfit(contents, "JSON")


def _as_npy(contents: LoadedValue) -> Sequence[Part]:
    value = contents.value
    if value.form == NPY:
        return contents.parts
    import numpy

    file = io.BytesIO()
    if value.type == "ndarray":  # The format keeps an array of objects as a pickle after the header.
        header = {"descr": "|O", "fortran_order": False, "shape": tuple(value.shape or ())}
        numpy.lib.format.write_array_header_1_0(file, header)
        return [file.getvalue(), *_as_pickle(contents)]
    if contents.json:
        with contextlib.suppress(ValueError, OverflowError):
            array = numpy.asarray(contents.data(), value.dtype or None)
            if array.dtype.kind != "U":  # NumPy would turn numbers among text into text.
                numpy.save(file, array, allow_pickle=False)
                return [file.getvalue()]
    raise _unfit(contents, "an array")


def _as_pickle(contents: LoadedValue) -> Sequence[Part]:
    """Put a pickle together from opcodes where need be, since nothing may be unpickled here."""
    import pickle

    def sized(opcode: bytes, *parts: Part) -> list[Part]:
        return [opcode + struct.pack("<Q", sum(map(len, parts))), *parts]

    form, (first, *rest) = contents.value.form, contents.parts
    start, call = pickle.PROTO + b"\x05", pickle.TUPLE1 + pickle.REDUCE
    if form == JSON:
        return [pickle.dumps(contents.data())]
    if form == NPY:  # numpy.load(io.BytesIO(parts))
        return [start, b"cnumpy\nload\ncio\nBytesIO\n", *sized(pickle.BINBYTES8, first, *rest), call, call, pickle.STOP]
    if not (buffers := rest[1:]):
        return [first]
    return [  # functools.partial(pickle.loads, buffers=[...])(first)
        start + b"cfunctools\npartial\ncpickle\nloads\n" + pickle.TUPLE1,
        pickle.EMPTY_DICT + pickle.UNICODE + b"buffers\n" + pickle.MARK,
        *(part for buffer in buffers for part in sized(pickle.BYTEARRAY8, buffer)),
        pickle.LIST + pickle.SETITEM + pickle.NEWOBJ_EX,
        *sized(pickle.BINBYTES8, first),
        call + pickle.STOP,
    ]

"""Turns Python objects into values and back, for clients and runners. The head and nodes never import it.

Numbers, text, bytes and arrays get forms that any Python version and the command line can read. The rest is pickled.
"""

import copy
import functools
import io
import json
import os
import pickle
import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from clusterctl.base.limits import INLINE_BYTES, VIEW_BYTES
from clusterctl.data import valuefile
from clusterctl.data.valuefile import Part
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import BYTES, JSON, NPY, PICKLE, Value
from clusterctl.serialization import paths
from clusterctl.serialization.unpickling import load_stored

PYTHON = "{}.{}".format(*sys.version_info)
_NONE = Value(JSON, "NoneType", 4, b"null")
_PREVIEW_CHARACTERS = 200
Save = Callable[[Sequence[Part]], str]  # It stores a large value's parts, and gives its key.

# A runner sets these three. The first gives the running task's inputs: a handle is pickled as a call to `take_input`.
resolver: Callable[..., object] | None = None
# The place of each of the task's data sets, by name. `Data` is pickled as a call to `data_place`.
data_places: Mapping[str, str] = {}
# Leads the paths in a result home, in a runner that works in a copy.
at_home: Callable[[Any], Any] | None = None


def data_place(name: str | bytes) -> Path:
    return Path(data_places[os.fsdecode(name)])


def take_input(handle: int) -> object:
    assert resolver is not None
    return resolver(handle)


def copy_input(handle: int) -> Any:
    """Give a large argument that was stored by its content. Equal ones share a handle, but not an object."""
    assert resolver is not None
    return resolver(handle, copy=True)


def load_long(start: int, rest: bytes) -> Any:
    """Unpickle what was too long to travel with its call. All but the rest of it is that input."""
    return paths.loads(copy_input(start) + rest)


def raise_pickled(exception: bytes) -> None:
    raise pickle.loads(exception)


def same(value: object) -> object:
    """Return the value. As a task, this makes a resident value fetchable, or a per-worker value resident."""
    return value


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) is getattr(numpy, "ndarray", None)


def encode(value: Any, save: Save, always_view: bool = False, inline: int = INLINE_BYTES) -> Value:
    """Describe a value. It is saved unless its data takes at most `inline` bytes."""
    kind = type(value)
    if value is None:
        return _NONE
    if kind is int and value.bit_length() < 8192:
        data = b"%d" % value
        # This is `Value(...)` without its constructor, which is slow beside a short task.
        return tuple.__new__(Value, (JSON, "int", len(data), data, *_NONE[4:]))
    if kind in (bool, float, str):
        data = _to_json(value).encode(errors="surrogatepass")
        return _inline_or_saved(Value(JSON, kind.__name__, 0), [data], value, save, inline)
    if raw := raw_parts(value):
        return _inline_or_saved(*raw, value, save, inline)
    return _pickled(value, save, always_view, inline)


def raw_parts(value: Any) -> tuple[Value, Sequence[Part]] | None:
    """Describe bytes or a plain array, and give its parts without a copy. Anything else gives None."""
    if type(value) is bytes:
        return Value(BYTES, "bytes", len(value)), [value]
    return (describe(NPY, value), parts) if is_array(value) and (parts := _npy_parts(value)) else None


def describe(form: str, value: Any) -> Value:
    """Give a value's metadata, without its data."""
    kind = type(value)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return Value(form, kind.__name__, value.nbytes, dtype=_dtype_text(value.dtype), shape=value.shape)
    return Value(form, kind.__qualname__, 0)


def _dtype_text(dtype: Any) -> str:
    return _number_text(dtype) if dtype.kind in "biufc" and not dtype.names else str(dtype)


_number_text = functools.cache(str)  # NumPy takes several microseconds to name a type.


def preview(value: Any) -> str:
    try:
        if is_array(value):
            text = sys.modules["numpy"].array2string(value, threshold=8, edgeitems=2, separator=", ")
        elif type(value).__module__.startswith("pandas") and hasattr(value, "columns"):  # Its repr takes milliseconds.
            text = f"{len(value):,} rows of {reprlib.repr(list(value.columns[:9]))}"
        else:
            text = reprlib.repr(value[:_PREVIEW_CHARACTERS] if type(value) is bytes else value)
    except Exception:
        return ""
    return " ".join(text.split())[:_PREVIEW_CHARACTERS]


def decode(value: Value, path: str = "") -> Any:
    """Give a copy of the object that the caller may change. A large value is read from that file."""
    return from_parts(value, valuefile.read(path) if value.key else [value.data])


def from_parts(value: Value, parts: Sequence[Part], loads: Callable[..., Any] = load_stored) -> Any:
    """Make the object from the parts of a large value's file, or from a small value's data."""
    if value.form == JSON:
        if value.type == "NoneType":
            return None
        return int(parts[0]) if value.type == "int" else json.loads(str(parts[0], "utf-8", "surrogatepass"))
    if value.form == BYTES:
        return bytes(parts[0])
    if value.form == NPY:
        return _array(parts if value.key else parts[:1])
    if value.python != PYTHON:
        raise InvalidRequest(f"this {value.type} was made by Python {value.python}, and this is Python {PYTHON}")
    return loads(paths.arriving(parts[0]), buffers=parts[2:])


def parts_of(value: Value) -> Sequence[Part]:
    """Give the parts of the file for a value that has its data."""
    if value.form != NPY:
        return [value.data, value.view] if value.form == PICKLE else [value.data]
    end = _header_size(value.data)
    return [value.data[:end], memoryview(value.data)[end:]]


def _header_size(npy: Part) -> int:
    return 10 + int.from_bytes(npy[8:10], "little")


def _inline_or_saved(value: Value, parts: Sequence[Part], original: object, save: Save, inline: int) -> Value:
    size = sum(map(len, parts))
    if size <= inline:
        return value._replace(size=value.size or size, data=b"".join(parts))
    return value._replace(size=value.size or size, key=save(parts), preview=preview(original))


def _pickled(value: Any, save: Save, always_view: bool, inline: int) -> Value:
    from clusterctl.serialization.pickler import Pickler

    buffers: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if memoryview(buffer).nbytes <= inline:
            return True
        buffers.append(buffer.raw())
        return False

    file = io.BytesIO()
    Pickler(file, in_band).dump(value)
    data = paths.leaving(file.getvalue())
    size = len(data) + sum(map(len, buffers))
    view = _view(value) if always_view or size <= VIEW_BYTES else b""
    described = describe(PICKLE, value)
    is_scalar = described.shape == () and described.dtype != "object"  # Its pickle is nearly all overhead.
    described = described._replace(size=described.size if is_scalar else size, python=PYTHON)
    if size <= inline and len(view) <= 4 * inline:
        return described._replace(data=data, view=view, preview="" if view else preview(value))
    return described._replace(key=save([data, view, *buffers]), preview=preview(value))


def _plain(value: Any) -> Any:
    """Give what JSON can show of an object that is plain data in all but its type."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic | numpy.ndarray):
        if value.dtype.kind in "biufU" and value.dtype.char != "g" and value.nbytes <= INLINE_BYTES:
            return value.tolist()
    elif hasattr(type(value), "__dataclass_fields__"):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    elif hasattr(type(value), "__fspath__") or type(value).__module__ in ("datetime", "decimal", "uuid"):
        return str(value)
    raise TypeError("not plain data")


_to_json = json.JSONEncoder(ensure_ascii=False, default=_plain).encode


def _view(value: object) -> bytes:
    digits = sys.get_int_max_str_digits()
    try:
        sys.set_int_max_str_digits(0)
        text = _to_json(value)
        return (at_home(text) if at_home else text).encode(errors="surrogatepass")
    except Exception:
        return b""
    finally:
        sys.set_int_max_str_digits(digits)


def npy_bytes(value: object) -> bytes:
    """Give an array as a .npy file, or nothing for any value that `encode` would pickle."""
    parts = _npy_parts(value) if is_array(value) else None
    return b"".join(parts or ())


def _npy_parts(array: Any) -> list[Part] | None:
    """Give the header and the data, or None for an array that .npy would not bring back exactly."""
    dtype = array.dtype
    if not _is_plain(dtype) or not dtype.itemsize:
        return None
    fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    return [_header(dtype, array.shape, fortran), memoryview((array.T if fortran else array).ravel().view("u1"))]


@functools.lru_cache(maxsize=256)
def _header(dtype: Any, shape: tuple[int, ...], fortran: bool) -> bytes:
    from numpy.lib import format as npy

    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": fortran, "shape": shape}
    npy.write_array_header_1_0(header := io.BytesIO(), fields)
    return header.getvalue()


@functools.lru_cache(maxsize=256)
def _parsed(header: bytes) -> Any:
    from numpy.lib import format as npy

    npy.read_magic(file := io.BytesIO(header))
    return npy.read_array_header_1_0(file)


def _is_plain(dtype: Any) -> bool:
    if not dtype.names:
        return dtype.base.kind in "biufcmMSU" and not dtype.metadata
    fields = [dtype[name] for name in dtype.names]
    simple = str(dtype).startswith("[") and str(dtype).isascii() and len(str(dtype)) < 4096  # A header can hold it.
    return simple and not dtype.metadata and all(map(_is_plain, fields))


def _array(parts: Sequence[Part]) -> Any:
    import numpy

    first = memoryview(parts[0])
    end = _header_size(first)
    shape, fortran, dtype = _parsed(bytes(first[:end]))
    data = parts[1] if len(parts) > 1 else bytearray(first[end:])
    return numpy.ndarray(shape, copy.deepcopy(dtype) if dtype.names else dtype, data, order="F" if fortran else "C")

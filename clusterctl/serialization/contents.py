"""Telling, exactly and quickly, whether lists, dicts, sets and arrays still hold what they did.

Each `submit` asks this of its function's globals. Comparing with a copy is too slow, and wrong too, since `==` takes 1
for True and 0.0 for -0.0. So containers are compared by the addresses of their items, in one `memcmp`, and the items
are kept alive so that no address can be used again. This reads CPython's own layout of tuples and dicts.
"""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from types import MappingProxyType
from typing import Any

# A container of this many items gets a check of its own. No dict so large shares its keys, as an instance's may.
_LARGE = 64
ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
_DICTS_HAVE_VERSIONS = sys.version_info < (3, 14)
_USER_DEFINED = 2
_Check = Callable[[], bool]
Look = Callable[[], Any]  # This gives whatever is now in some variable, or at some place in a container.


class Contents:
    """The very objects that some containers held at one time."""

    def __init__(self, containers: Sequence[Any], arrays: Sequence[Look] = ()) -> None:
        """`arrays` are looked up for each check and never held, since NumPy refuses to resize an array that is."""
        self._containers = containers
        self._checks: list[_Check] = []
        small = []
        for each in containers:
            if type(each) is _array_type():
                self._checks.append(_same_array(functools.partial(operator.getitem, [each], 0)))
            elif len(each) < _LARGE:
                small.append(each)
            elif type(each) is dict and _DICTS_HAVE_VERSIONS:
                self._checks.append(_same_version(each))
            else:
                self._checks += [_SameObjects(functools.partial(tuple, part)) for part in _parts([each])]
        if small:
            sizes, parts = list(map(len, small)), _parts(small)
            self._checks.append(lambda: list(map(len, small)) == sizes)
            self._checks.append(_SameObjects(lambda: tuple(functools.reduce(operator.iadd, parts, list[object]()))))
        self._checks += map(_same_array, arrays)

    def is_unchanged(self) -> bool:
        try:
            return not self._checks or all(map(operator.call, self._checks))
        except (LookupError, RuntimeError):  # Another thread is changing a container.
            return False


def is_numeric_array(value: Any) -> bool:
    """Say whether this is an array whose bytes, shape and type of number are all that there is to it."""
    if type(value) is not _array_type():
        return False
    dtype = value.dtype
    return dtype.kind in "biufc" and not (dtype.names or dtype.metadata or dtype.isbuiltin == _USER_DEFINED)


def _parts(containers: Sequence[Collection[object]]) -> list[Iterable[object]]:
    return [*containers, *(each.values() for each in containers if isinstance(each, dict | MappingProxyType))]


class _SameObjects:
    """A check by address. It keeps the items alive, but for arrays, which have checks of their own."""

    def __init__(self, gather: Callable[[], tuple[object, ...]]) -> None:
        self._gather = gather
        self._addresses = _addresses(items := gather())
        array = _array_type()
        self._alive = [each for each in items if type(each) is not array]

    def __call__(self) -> bool:
        return _addresses(self._gather()) == self._addresses


def _addresses(items: tuple[object, ...]) -> bytes:
    """Give the array of pointers that a tuple is, which is several times as quick as a loop over it."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


def _same_version(mapping: dict[Any, Any]) -> _Check:
    """Watch the number that Python changes with each change to a dict (PEP 509). It comes after the dict's size."""
    version = ctypes.c_uint64.from_address(id(mapping) + object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t))
    first = version.value
    return lambda: version.value == first


def _same_array(look: Look) -> _Check:
    def form(array: Any) -> tuple[object, ...]:
        return id(array), array.shape, array.strides, array.flags.writeable

    def check() -> bool:
        now = look()
        return type(now) is kind and now.dtype is dtype and form(now) == first and data == _bytes_of(now)

    kind, dtype, first, data = type(look()), look().dtype, form(look()), bytearray(_bytes_of(look()))
    return check


def _bytes_of(array: Any) -> Any:
    return array.ravel("K").view("u1").data


def _array_type() -> object:
    return getattr(sys.modules.get("numpy"), "ndarray", None)

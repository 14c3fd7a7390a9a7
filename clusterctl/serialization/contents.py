"""This tells, exactly and quickly, whether lists, dicts, sets and arrays still hold what they did."""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

# A container of this many items gets a check of its own. No dict so large shares its keys, as an instance's may.
_LARGE = 64
_DICTS_HAVE_VERSIONS = sys.version_info < (3, 14)
_USER_DEFINED = 2
_Check = Callable[[], bool]


class Contents:
    """This notes which very objects some containers hold. Equality would take 1 for True, and 0.0 for -0.0."""

    def __init__(self, containers: Sequence[Any]) -> None:
        self.containers = containers
        self._checks: list[_Check] = []
        small = []
        for each in containers:
            if type(each) not in (list, dict, set):
                self._checks.append(_same_numbers(each))
            elif len(each) < _LARGE:
                small.append(each)
            elif type(each) is dict and _DICTS_HAVE_VERSIONS:
                self._checks.append(_same_version(each))
            else:
                self._checks += [_same_objects(functools.partial(tuple, part)) for part in _parts([each])]
        if small:
            sizes, parts = list(map(len, small)), _parts(small)
            self._checks.append(lambda: list(map(len, small)) == sizes)
            self._checks.append(_same_objects(lambda: tuple(functools.reduce(operator.iadd, parts, list[object]()))))

    def is_unchanged(self) -> bool:
        return all(map(operator.call, self._checks))


def is_numeric_array(value: Any) -> bool:
    """Say whether this is an array whose bytes, shape and type of number are all that there is to it."""
    if type(value) is not getattr(sys.modules.get("numpy"), "ndarray", None):
        return False
    dtype = value.dtype
    return dtype.kind in "biufc" and not (dtype.names or dtype.metadata or dtype.isbuiltin == _USER_DEFINED)


def _parts(containers: Sequence[Collection[object]]) -> list[Iterable[object]]:
    return [*containers, *(each.values() for each in containers if type(each) is dict)]


def _same_objects(gather: Callable[[], tuple[object, ...]]) -> _Check:
    def check(_: object) -> bool:  # While the first items are alive, nothing else can have their addresses.
        return _addresses(gather()) == addresses

    addresses = _addresses(items := gather())
    return functools.partial(check, items)


def _addresses(items: tuple[object, ...]) -> bytes:
    """Give the array of pointers that a tuple is, which is several times as quick as a loop over it."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


def _same_version(mapping: dict[Any, Any]) -> _Check:
    """Watch the number that Python changes with each change to a dict (PEP 509). It comes after the dict's size."""
    version = ctypes.c_uint64.from_address(id(mapping) + object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t))
    first = version.value
    return lambda: version.value == first


def _same_numbers(array: Any) -> _Check:
    def form() -> tuple[object, ...]:
        return array.shape, array.strides, id(array.dtype), array.flags.writeable

    first, data = form(), bytearray(array.ravel("K").data)
    return lambda: form() == first and data == array.ravel("K").data

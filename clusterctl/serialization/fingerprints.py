"""A function is pickled and unpickled only once, for as long as nothing that it refers to has changed.

The caller checks that before each `submit`, and the runner before each call.
"""

import dis
import functools
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from clusterctl.serialization.pickler import CACHED_FUNCTION, importable
from clusterctl.serialization.script import ABSENT, cell_value

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
_MUTABLE = frozenset((list, dict, set))
# A binding says where a function finds something that it uses, and what it found there.
_Binding = tuple[Callable[[], object], object]


class Contents:
    """This notes which objects some lists, dicts and sets hold. Equality would take 1 for True, and 0.0 for -0.0."""

    def __init__(self, containers: Sequence[Collection[Any]]) -> None:
        self.containers = containers
        self._parts = [*containers, *(each.values() for each in containers if type(each) is dict)]
        self._items = self._gather()  # While these are alive, nothing else can have their addresses.
        self._sizes, self._addresses = list(map(len, containers)), _addresses(self._items)

    def is_unchanged(self) -> bool:
        return list(map(len, self.containers)) == self._sizes and _addresses(self._gather()) == self._addresses

    def _gather(self) -> tuple[object, ...]:
        return tuple(functools.reduce(operator.iadd, self._parts, list[object]()))


def _addresses(items: tuple[object, ...]) -> bytes:
    """Give the array of pointers that a tuple is, which is several times as quick as a loop over it."""
    import ctypes

    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


class Fingerprint:
    """This is all that a function refers to, which can change only by being replaced, or as its `contents` show."""

    def __init__(self, with_containers: bool) -> None:
        self.contents: Contents | None = None
        self.containers: dict[int, Collection[Any]] = {}  # They are by identity.
        self.functions: list[FunctionType] = []  # These travel by value, and have no attributes.
        self._allowed = _MUTABLE if with_containers else frozenset()
        self._bindings: list[_Binding] = []
        self._seen: set[int] = set()

    @classmethod
    def of(cls, function: object, with_containers: bool) -> "Fingerprint | None":
        """Give None if the function refers to anything whose changes would go unseen."""
        fingerprint = cls(with_containers)
        try:
            if not fingerprint._take_in(function):
                return None
        except RuntimeError:  # It is nested too deeply, or another thread is changing it.
            return None
        if fingerprint.containers or any(_sets_attributes(each.__code__) for each in fingerprint.functions):
            fingerprint.contents = Contents(list(fingerprint.containers.values()))
        return fingerprint

    def matches(self) -> bool:
        for look, found in self._bindings:
            if look() is not found:
                return False
        return self.contents is None or self.contents.is_unchanged()

    def _take_in(self, value: Any) -> bool:
        kind = type(value)
        if kind in ATOMS or id(value) in self._seen:
            return True
        if kind is ModuleType:
            return not _is_sent_by_value(value.__name__) and sys.modules.get(value.__name__) is value
        if kind in self._allowed:
            self._seen.add(id(value))
            self.containers[id(value)] = value
            return self._take_in_all(value) and (kind is not dict or self._take_in_all(value.values()))
        if kind in (tuple, frozenset):
            return self._take_in_all(value)
        if kind is BuiltinFunctionType:
            return isinstance(value.__self__, ModuleType)
        if (kind is FunctionType or isinstance(value, type)) and importable(value):  # It travels by name.
            return not _is_sent_by_value(value.__module__)
        if kind is CACHED_FUNCTION:  # Its cache then lasts from call to call, as it would in the caller.
            self._seen.add(id(value))
            return self._take_in(value.__wrapped__)
        if kind is not FunctionType or value.__dict__ or value.__kwdefaults__:
            return False
        self._seen.add(id(value))
        names, assigns = _globals_of(value.__code__)
        looks: list[Callable[[], object]] = [functools.partial(value.__globals__.get, name, ABSENT) for name in names]
        looks += [functools.partial(cell_value, cell) for cell in value.__closure__ or ()]
        looks += [functools.partial(getattr, value, name) for name in ("__defaults__", "__kwdefaults__")]
        looks.append(functools.partial(bool, value.__dict__))
        self.functions.append(value)
        found = [(look, look()) for look in looks]
        self._bindings += [*found, (functools.partial(getattr, value, "__code__"), value.__code__)]
        return not assigns and all(each is ABSENT or self._take_in(each) for _, each in found)

    def _take_in_all(self, items: Collection[object]) -> bool:
        return ATOMS.issuperset(map(type, items)) or all(map(self._take_in, items))


def _is_sent_by_value(module: str) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for name in cloudpickle.list_registry_pickle_by_value())


@functools.lru_cache(maxsize=1024)
def _sets_attributes(code: CodeType) -> bool:
    """Say whether code could give one of the functions an attribute, which the runner must then look out for."""
    inner = (_sets_attributes(each) for each in code.co_consts if isinstance(each, CodeType))
    is_direct = any(step.opname == "STORE_ATTR" for step in dis.get_instructions(code))
    return is_direct or not {"setattr", "vars", "__dict__"}.isdisjoint(code.co_names) or any(inner)


@functools.lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> tuple[frozenset[str], bool]:
    """Give the global names that code reads, and whether it assigns to any, or to an enclosing function's."""
    names, assigns = set(), False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.add(step.argval)
        elif step.opname.startswith(("STORE", "DELETE")):
            assigns |= step.opname.endswith("GLOBAL") or (
                step.opname.endswith("DEREF") and step.argval in code.co_freevars
            )
    for inner_names, inner_assigns in (_globals_of(each) for each in code.co_consts if isinstance(each, CodeType)):
        names |= inner_names
        assigns |= inner_assigns
    return frozenset(names), assigns or "globals" in names

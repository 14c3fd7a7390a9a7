"""Telling whether a function, or anything that it refers to, has changed since it was pickled.

A fingerprint lists each variable that the function reads, the object that was there, and the contents of the containers
among those. It exists only if every change would show in it: a function that reaches any other mutable object has none,
and is pickled for each call. So a fingerprint saves time, and never gives a call a stale value.
"""

import dis
import functools
import operator
import sys
from collections.abc import Collection, Iterable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from clusterctl.base.limits import WATCHED_ARRAY_BYTES
from clusterctl.serialization.contents import ATOMS, Contents, Look, is_numeric_array
from clusterctl.serialization.pickler import CACHED_FUNCTION, importable
from clusterctl.serialization.script import ABSENT, cell_value, closure_values, is_top_level

_MUTABLE = frozenset((list, dict, set))
# A call could change nothing in a copy of one of these, or gets its process's own. Their modules may not be loaded.
_CONSTANT = {
    "builtins": ("range",),
    "datetime": ("date", "timedelta"),
    "decimal": ("Decimal",),
    "logging": ("Logger", "RootLogger"),
    "numpy": ("bool", "float32", "float64", "int32", "int64", "ufunc", "_ArrayFunctionDispatcher"),
    "pathlib": ("PosixPath", "PurePosixPath"),
    "re": ("Pattern",),
}
# A binding says where a function finds something that it uses, and what it found there.
_Binding = tuple[Look, object]


class Fingerprint:
    """All that a function refers to, which can change only by being replaced, or as its `contents` show."""

    def __init__(self) -> None:
        self.contents: Contents | None = None
        self._containers: list[Collection[Any]] = []
        self._arrays: list[Look] = []
        self._array_bytes: int = 0
        self._bindings: list[_Binding] = []
        self._seen: set[int] = set()

    @classmethod
    def of(cls, function: object) -> "Fingerprint | None":
        """Give None if the function refers to anything whose changes would go unseen."""
        fingerprint = cls()
        try:
            if not fingerprint._take_in(function):
                return None
            if fingerprint._containers or fingerprint._arrays:
                fingerprint.contents = Contents(fingerprint._containers, fingerprint._arrays)
        except (RuntimeError, LookupError):  # It is nested too deeply, or another thread is changing it.
            return None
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
        if kind in _MUTABLE:
            self._seen.add(id(value))
            self._containers.append(value)
            if kind is dict:
                return self._take_in_all(value) and self._take_in_items(value, value, value.values())
            return self._take_in_all(value) if kind is set else self._take_in_items(value, range(len(value)), value)
        if kind is tuple:
            return self._take_in_items(value, range(len(value)), value)
        if kind is frozenset:
            return self._take_in_all(value)
        if kind is BuiltinFunctionType:
            return isinstance(value.__self__, ModuleType)
        if (kind is FunctionType or isinstance(value, type)) and importable(value):  # It travels by name.
            return not _is_sent_by_value(value.__module__)
        if kind is CACHED_FUNCTION:  # Its cache then lasts from call to call, as it would in the caller.
            self._seen.add(id(value))
            return self._take_in(value.__wrapped__)
        if kind is functools.partial:
            return self._take_in_all((value.func, value.args, value.keywords, vars(value)))
        if kind is FunctionType:
            return not value.__dict__ and self._take_in_function(value)
        return is_constant(value)

    def _take_in_function(self, function: FunctionType) -> bool:
        self._seen.add(id(function))
        names = _globals_of(function.__code__)
        looks: list[Look] = [functools.partial(function.__globals__.get, name, ABSENT) for name in names]
        looks += [functools.partial(cell_value, cell) for cell in function.__closure__ or ()]
        looks += [functools.partial(getattr, function, name) for name in ("__defaults__", "__kwdefaults__")]
        looks.append(functools.partial(bool, function.__dict__))
        found = [(look, look()) for look in looks]
        self._bindings += [binding for binding in found if not is_numeric_array(binding[1])]
        self._bindings.append((functools.partial(getattr, function, "__code__"), function.__code__))
        return all(each is ABSENT or self._take_in_at(look, each) for look, each in found)

    def _take_in_at(self, look: Look, value: Any) -> bool:
        if not is_numeric_array(value):
            return self._take_in(value)
        self._arrays.append(look)
        self._array_bytes += int(value.nbytes)
        return self._array_bytes <= WATCHED_ARRAY_BYTES

    def _take_in_items(self, container: Any, keys: Iterable[object], items: Collection[object]) -> bool:
        looks = (functools.partial(operator.getitem, container, key) for key in keys)
        return ATOMS.issuperset(map(type, items)) or all(map(self._take_in_at, looks, items))

    def _take_in_all(self, items: Collection[object]) -> bool:
        return ATOMS.issuperset(map(type, items)) or all(map(self._take_in, items))


def _is_sent_by_value(module: str) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for name in cloudpickle.list_registry_pickle_by_value())


def is_constant(value: object) -> bool:
    kind = type(value)
    return kind in ATOMS or kind.__qualname__ in _CONSTANT.get(str(kind.__module__).partition(".")[0], ())


def has_own_state(value: Any, enclosing: Sequence[object] = ()) -> bool:
    """Say whether a call could change the value itself, and not only the globals of a module or the script."""
    kind = type(value)
    if kind in (tuple, frozenset):
        return any(has_own_state(each, enclosing) for each in value)
    if kind is functools.partial:
        return has_own_state((value.func, *value.args, *value.keywords.values(), *vars(value).values()), enclosing)
    if kind is BuiltinFunctionType:
        return not isinstance(value.__self__, ModuleType)
    if kind is not FunctionType:
        return not (kind in (ModuleType, CACHED_FUNCTION) or isinstance(value, type) or is_constant(value))
    if is_top_level(value) or importable(value):
        return False
    if value in enclosing or _assigns_to_closure(value.__code__):
        return True
    defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    return has_own_state((*defaults, *closure_values(value), *vars(value).values()), (*enclosing, value))


def _inner(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


@functools.lru_cache(maxsize=1024)
def _assigns_to_closure(code: CodeType) -> bool:
    steps = (step for step in dis.get_instructions(code) if step.opname in ("STORE_DEREF", "DELETE_DEREF"))
    return any(step.argval in code.co_freevars for step in steps) or any(map(_assigns_to_closure, _inner(code)))


@functools.lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> frozenset[str]:
    steps = (step for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    return frozenset(step.argval for step in steps).union(*map(_globals_of, _inner(code)))

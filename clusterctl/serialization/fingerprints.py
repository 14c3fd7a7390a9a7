"""A function is pickled and unpickled only once, for as long as nothing that it refers to has changed.

The caller checks that before each `submit`, and the runner before each call.
"""

import dis
import functools
import operator
import sys
from collections.abc import Collection, Iterable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from clusterctl.base.limits import MIB
from clusterctl.serialization.contents import Contents, Look, is_numeric_array
from clusterctl.serialization.pickler import CACHED_FUNCTION, importable
from clusterctl.serialization.script import ABSENT, cell_value

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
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
# A runner maps larger arrays afresh in less time than it would take to compare them.
_ARRAY_BYTES = 4 * MIB
# A binding says where a function finds something that it uses, and what it found there.
_Binding = tuple[Look, object]


class Fingerprint:
    """This is all that a function refers to, which can change only by being replaced, or as its `contents` show."""

    def __init__(self, with_containers: bool) -> None:
        self.contents: Contents | None = None
        self.mutable: set[int] = set()  # These are the ids of its containers and arrays.
        self._containers: list[Collection[Any]] = []
        self._arrays: list[Look] = []
        self._functions: list[FunctionType] = []  # These travel by value, and have no attributes.
        self._with_containers = with_containers
        self._array_bytes: int = 0
        self._bindings: list[_Binding] = []
        self._seen: set[int] = set()

    @classmethod
    def of(cls, function: object, with_containers: bool) -> "Fingerprint | None":
        """Give None if the function refers to anything whose changes would go unseen."""
        fingerprint = cls(with_containers)
        try:
            if not fingerprint._take_in(function):
                return None
            if fingerprint.mutable or any(_sets_attributes(each.__code__) for each in fingerprint._functions):
                fingerprint.contents = Contents(fingerprint._containers, fingerprint._arrays)
        except (RuntimeError, LookupError):  # It is nested too deeply, or another thread is changing it.
            return None
        return fingerprint

    def matches(self) -> bool:
        for look, found in self._bindings:
            if look() is not found:
                return False
        return self.contents is None or self.contents.is_unchanged()

    def watched(self) -> Sequence[object]:
        """Give the containers and the functions that a runner must watch, if any, to be pickled with the function."""
        return ([*self._containers, *(look() for look in self._arrays)], self._functions) if self.contents else ()

    def _take_in(self, value: Any) -> bool:
        kind = type(value)
        if kind in ATOMS or id(value) in self._seen:
            return True
        if kind is ModuleType:
            return not _is_sent_by_value(value.__name__) and sys.modules.get(value.__name__) is value
        if kind in _MUTABLE and self._with_containers:
            self._seen.add(id(value))
            self.mutable.add(id(value))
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
        return kind.__qualname__ in _CONSTANT.get(str(kind.__module__).partition(".")[0], ())

    def _take_in_function(self, function: FunctionType) -> bool:
        self._seen.add(id(function))
        self._functions.append(function)
        names, assigns = _globals_of(function.__code__)
        looks: list[Look] = [functools.partial(function.__globals__.get, name, ABSENT) for name in names]
        looks += [functools.partial(cell_value, cell) for cell in function.__closure__ or ()]
        looks += [functools.partial(getattr, function, name) for name in ("__defaults__", "__kwdefaults__")]
        looks.append(functools.partial(bool, function.__dict__))
        found = [(look, look()) for look in looks]
        self._bindings += [binding for binding in found if not is_numeric_array(binding[1])]
        self._bindings.append((functools.partial(getattr, function, "__code__"), function.__code__))
        return not assigns and all(each is ABSENT or self._take_in_at(look, each) for look, each in found)

    def _take_in_at(self, look: Look, value: Any) -> bool:
        if not is_numeric_array(value):
            return self._take_in(value)
        self.mutable.add(id(value))
        self._arrays.append(look)
        self._array_bytes += int(value.nbytes)
        return self._with_containers and self._array_bytes <= _ARRAY_BYTES

    def _take_in_items(self, container: Any, keys: Iterable[object], items: Collection[object]) -> bool:
        looks = (functools.partial(operator.getitem, container, key) for key in keys)
        return ATOMS.issuperset(map(type, items)) or all(map(self._take_in_at, looks, items))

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

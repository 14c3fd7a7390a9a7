"""A function is pickled only once if neither its caller nor its calls can change it."""

import dis
import functools
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from clusterctl.serialization.pickler import CACHED_FUNCTION, importable
from clusterctl.serialization.script import ABSENT, cell_value

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
# A binding says where a function finds something that it uses, and what it found there.
_Binding = tuple[Callable[[], object], object]


class Fingerprint:
    """This is all that a function refers to, none of which can change other than by being replaced."""

    def __init__(self, bindings: list[_Binding]) -> None:
        self._bindings = bindings

    @classmethod
    def of(cls, function: object) -> "Fingerprint | None":
        bindings: list[_Binding] = []
        return cls(bindings) if _constant(function, bindings, set()) else None

    def matches(self) -> bool:
        for look, found in self._bindings:  # noqa: SIM110 (this runs for each submit, and a generator is slower)
            if look() is not found:
                return False
        return True


def _constant(value: Any, bindings: list[_Binding], seen: set[int]) -> bool:
    kind = type(value)
    if kind in ATOMS or kind is ModuleType or id(value) in seen:
        return True
    if kind in (tuple, frozenset):
        return all(_constant(item, bindings, seen) for item in value)
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType)
    if (kind is FunctionType or isinstance(value, type)) and importable(value):  # It travels by name.
        return True
    if kind is CACHED_FUNCTION:  # Its cache then lasts from call to call, as it would in the caller.
        seen.add(id(value))
        return _constant(value.__wrapped__, bindings, seen)
    if kind is not FunctionType or value.__dict__ or value.__kwdefaults__:
        return False
    seen.add(id(value))
    names, assigns = _globals_of(value.__code__)
    looks: list[Callable[[], object]] = [functools.partial(value.__globals__.get, name, ABSENT) for name in names]
    looks += [functools.partial(cell_value, cell) for cell in value.__closure__ or ()]
    looks.append(functools.partial(getattr, value, "__defaults__"))
    found = [(look, look()) for look in looks]
    bindings += [*found, (functools.partial(getattr, value, "__code__"), value.__code__)]
    return not assigns and all(each is ABSENT or _constant(each, bindings, seen) for _, each in found)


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

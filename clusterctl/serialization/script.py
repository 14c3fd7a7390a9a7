"""This module shows a client's script to its calls.

The script is never run in a runner: its functions and classes arrive by value, with the globals that they use. Here
they become that process's `__main__`, where `pickle` and a call's own `multiprocessing` pool look for them.
"""

import sys
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

ABSENT = object()
_MAIN = "__main__"


class Script:
    """This is the part of the script that came with one function."""

    def __init__(self) -> None:
        self.globals: dict[str, Any] = {}
        self.definitions: dict[str, object] = {}  # Its functions and classes are here, even if they are not globals.


class _Main(ModuleType):
    """This is the `__main__` of a runner, or of a process that one has spawned."""

    def __getattr__(self, name: str) -> object:
        # A thread, such as a queue's, may pickle an object after the call that made it has ended.
        of_the_call = (current.globals, current.definitions) if current else ()
        for names in (*of_the_call, _shared or {}, _classes):
            if name in names:
                return names[name]
        if name == "__file__":
            return _replaced[0].__file__
        raise AttributeError(f"module '__main__' has no attribute {name!r}: no function of this call refers to it")


current: Script | None = None  # It is None in a client, which has a `__main__` of its own.
# After an initializer, every function of the script shares its globals, and these names are the worker's own.
_shared: dict[str, Any] | None = None
_kept: frozenset[str] = frozenset()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()  # Resident values outlive calls.
_replaced: list[ModuleType] = []
_on_definition: Callable[[], object] | None = None


def replace_main(on_definition: Callable[[], object]) -> None:
    """Stand in for `__main__`, whose own names are of no use to a call, and call back as each definition arrives."""
    global _on_definition
    _on_definition = on_definition
    _replaced.append(sys.modules[_MAIN])
    sys.modules[_MAIN] = sys.modules["__mp_main__"] = _Main(_MAIN)


def begin() -> Script:
    """Make way for the definitions of another call."""
    global current
    current = Script()
    return current


def resume(script: Script | None) -> None:
    """Go back to the definitions of a function that was unpickled earlier."""
    global current
    current = script
    if script and _shared is not None:
        _shared.update((name, value) for name, value in script.globals.items() if name not in _kept)


def keep_globals() -> None:
    """Make the present globals last, now that an initializer has set them."""
    global _shared, _kept
    if current and current.globals:
        _shared, _kept = current.globals, frozenset(current.globals)


def freeze(script: Script) -> None:
    """Detach a cached function's globals from the shared ones, which later calls overwrite."""
    if script.globals is _shared:
        script.globals = dict(script.globals)


def make_function(make: Callable[..., FunctionType], code: CodeType, names: dict[str, Any], *rest: Any) -> FunctionType:
    """Make a function with cloudpickle's own maker, but with the shared globals if there are any."""
    if _shared is not None and names.get("__name__") == _MAIN:
        names = _shared
    return make(code, names, *rest)


def fill_definition(definition: Any, parts: tuple[Any, ...]) -> None:
    """Give a function or class its state, with cloudpickle's own setter."""
    _, fill, state, members, *_ = parts
    for name, attributes in members.items():  # Cloudpickle gives an enum's members nothing but their values.
        vars(definition[name]).update(attributes)
    is_function = type(definition) is FunctionType
    own = {name: _shared[name] for name in _kept & _shared.keys()} if _shared and is_function else {}
    fill(definition, state)
    if _shared and own:
        _shared.update(own)
    if current is None:
        return
    if _on_definition:
        _on_definition()
    if is_function and definition.__globals__.get("__name__") == _MAIN:
        current.globals = definition.__globals__
    if definition.__module__ == _MAIN:
        current.definitions[definition.__qualname__] = definition
        if not is_function:
            _classes[definition.__qualname__] = definition


def cell_value(cell: CellType) -> object:
    """Return what a cell of a closure holds, or `ABSENT` if its variable has no value."""
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def closure_values(function: FunctionType) -> list[object]:
    return [value for value in map(cell_value, function.__closure__ or ()) if value is not ABSENT]

"""A client's script as its calls see it.

The script is never run in a runner: its functions and classes arrive by value, with the globals that they use. Here
they become that process's `__main__`, where `pickle` and a call's own `multiprocessing` pool look for them.
"""

import functools
import pickle
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

_MAIN = "__main__"


class Script:
    """The part of the script that came with one function."""

    def __init__(self) -> None:
        self.globals: dict[str, Any] = {}
        self.definitions: dict[str, object] = {}  # Functions and classes by name, whether or not they are globals.


class _Main(ModuleType):
    """The `__main__` of a runner, or of a process that one has spawned."""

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


def become_main() -> None:
    """Stand in for `__main__`, whose own names are of no use to a call."""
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
    _pass_to_children()
    if is_function and definition.__globals__.get("__name__") == _MAIN:
        current.globals = definition.__globals__
    if definition.__module__ == _MAIN:
        current.definitions[definition.__qualname__] = definition
        if not is_function:
            _classes[definition.__qualname__] = definition


@functools.cache
def _pass_to_children() -> None:
    """Have `multiprocessing` give each process that it spawns the running call's part of the script."""
    from multiprocessing import spawn

    prepare = spawn.get_preparation_data

    def prepare_with_script(name: str) -> dict[str, Any]:
        data = prepare(name)
        data.pop("init_main_from_path", None)
        if current:
            data["script"] = _Inheritance({**current.definitions, **current.globals})
        return data

    spawn.get_preparation_data = prepare_with_script


class _Inheritance:
    """Installs the script's names in the child that unpickles it."""

    def __init__(self, names: dict[str, object]) -> None:
        self._names = {name: value for name, value in names.items() if name != "__builtins__"}

    def __reduce__(self) -> tuple[Any, ...]:
        from clusterctl.serialization.pickler import dumps, survives

        try:
            data = dumps(self._names)
        except Exception:  # An initializer may have left a connection there, which the child can do without.
            data = dumps({name: value for name, value in self._names.items() if survives(value)})
        # The child unpickles this before it has its parent's import path, on which this package is.
        source = f"import sys; sys.path[:] = path; import {__name__} as script; script.inherit(data)"
        return exec, (source, {"path": sys.path, "data": data})


def inherit(data: bytes) -> None:
    become_main()
    script = begin()
    names = pickle.loads(data)
    script.globals.update(names)

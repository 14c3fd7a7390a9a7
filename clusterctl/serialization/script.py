"""Keeping a client's script alive in a runner, as it would be in a forked worker.

The script is never run here: its functions and classes arrive by value, with the globals that they use, and share one
namespace, which is this process's `__main__`. What calls do to it lasts, so a model that one loads is there for the
next. Yet a call must see what the script had set when it was submitted. So each global has a version, which is a
digest of what the script sent, and one that arrives replaces the runner's own only if its version is another.

Stored pickles name `make_function` and `fill_definition`, so those keep their names and parameters.
"""

import functools
import sys
from collections.abc import Callable, Hashable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

ABSENT = object()
_MAIN = "__main__"
# A global is known by its name, and the attributes of a function or class by that function or class.
Versions = dict[Hashable, bytes]

names: dict[str, Any] = {}  # The script's globals.
definitions: dict[str, Any] = {}  # Its functions and classes are here, even if no call uses them as globals.
_installed: Versions = {}
_pinned: set[Hashable] = set()  # An initializer has named these, which are the worker's own from then on.
_replaced: list[ModuleType] = []
_on_definition: Callable[[], object] | None = None  # A client has none, since it has a `__main__` of its own.


class _Main(ModuleType):
    """The `__main__` of a runner, or of a process that one has spawned."""

    def __getattr__(self, name: str) -> object:
        for table in (names, definitions):
            if name in table:
                return table[name]
        if name == "__file__":
            return _replaced[0].__file__
        raise AttributeError(f"module '__main__' has no attribute {name!r}: no function of any call refers to it")


def replace_main(on_definition: Callable[[], object]) -> None:
    """Stand in for `__main__`, whose own names are of no use to a call, and call back as each definition arrives."""
    global _on_definition
    _on_definition = on_definition
    _replaced.append(sys.modules[_MAIN])
    sys.modules[_MAIN] = sys.modules["__mp_main__"] = _Main(_MAIN)


def is_runner() -> bool:
    return _on_definition is not None


def is_scripts(function: FunctionType) -> bool:
    """Say whether a function's globals are the script's. Generated code may have a copy that only bears its name."""
    own = function.__globals__
    if own is names or own is vars(sys.modules[_MAIN]):
        return True
    return own.get("__name__") == _MAIN and own.get("__file__") == function.__code__.co_filename  # As under cProfile.


def is_top_level(function: FunctionType) -> bool:
    """Say whether the script has this function under its own name."""
    name = function.__qualname__
    return function.__globals__.get(name, definitions.get(name)) is function and is_scripts(function)


# Arrivals.


class _Arrival(NamedTuple):
    """A global or a definition that has been unpickled. Its version is known once all that it refers to has been."""

    value: object
    earlier_version: bytes | None
    install: Callable[[], object]
    restore: Callable[[], object]


class Loading:
    """The definitions that are unpickled within a `with` block are installed at its end."""

    def __init__(self, versions_of: Callable[[dict[Hashable, object], object], Versions], settled: Versions) -> None:
        """`settled` has what the running call has brought itself, which nothing that it takes may replace."""
        self.versions: Versions = {}  # If the same pickle is loaded again, these need not be worked out again.
        self.function: object = None  # It may share objects with the globals, and then needs these very ones.
        self.settled = settled
        self._versions_of = versions_of
        self.arrivals: dict[Hashable, _Arrival] = {}

    def __enter__(self) -> "Loading":
        _loadings.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _loadings.pop()
        if self.arrivals:
            self._settle()

    def _settle(self) -> None:
        arrivals, self.arrivals = self.arrivals, {}
        if self.versions.keys() != arrivals.keys():
            self.versions = self._versions_of({key: each.value for key, each in arrivals.items()}, self.function)
        news = {self.versions[key] for key, each in arrivals.items() if each.earlier_version != self.versions[key]}
        for key, arrival in arrivals.items():
            if self.versions[key] in news or not self.versions[key]:
                arrival.install()
            else:
                arrival.restore()
            _installed[key] = self.versions[key]


_loadings: list[Loading] = []


def is_installed(versions: Versions) -> bool:
    return versions.items() <= _installed.items()


def pin(versions: Versions) -> None:
    """Leave those globals as the worker makes them from now on, whatever the script does later."""
    _pinned.update(key for key in versions if isinstance(key, str))


def make_function(make: Callable[..., FunctionType], code: CodeType, own: dict[str, Any], *rest: Any) -> FunctionType:
    """Make a function of a pickle that an earlier release has stored."""
    return make(code, own, *rest)


def make_scripts_function(
    name: str, make: Callable[..., FunctionType], code: CodeType, own: dict[str, Any], *rest: Any
) -> FunctionType:
    """Make a function of the script. One that has a `name` at its top level stays one object while its code does."""
    if _on_definition is None:
        return make(code, own, *rest)
    if type(earlier := definitions.get(name)) is FunctionType and earlier.__code__ == code:
        return earlier
    names.update(own)
    function = make(code, names, *rest)
    if name:
        _installed.pop(definitions.get(name), None)
        definitions[name] = function
    return function


def fill_definition(definition: Any, parts: tuple[Any, ...]) -> None:
    """Give a function or class its state, with cloudpickle's own setter."""
    _, fill, state, members, *_ = parts
    for name, attributes in members.items():  # Cloudpickle gives an enum's members nothing but their values.
        vars(definition[name]).update(attributes)
    if _on_definition is None:
        fill(definition, state)
        return
    _on_definition()
    attributes, slots = state
    if type(definition) is FunctionType and definition.__globals__ is names:
        for name, value in slots["__globals__"].items():
            _on_global(name, value)
        slots["__globals__"], slots["_cloudpickle_submodules"] = {}, []
        lasts = definitions.get(slots["__qualname__"]) is definition
    elif lasts := isinstance(definition, type) and definition.__module__ == _MAIN:
        definitions[definition.__qualname__] = definition
    if lasts:
        _on_attributes(definition, state, lambda: fill(definition, (attributes, dict(slots))))
    else:
        fill(definition, state)


def _on_global(name: str, value: object) -> None:
    """Install it for now, since the rest of the pickle may run code that needs it."""
    if (loading := _loading_for(name)) is None:
        names.setdefault(name, value)
    elif name not in loading.arrivals:
        restore = functools.partial(_set_global, name, names.get(name, ABSENT))
        install = functools.partial(_set_global, name, value)
        loading.arrivals[name] = _Arrival(value, _installed.pop(name, None), install, restore)
        install()


def _on_attributes(definition: Hashable, state: object, fill: Callable[[], object]) -> None:
    earlier = _installed.get(definition)
    if earlier is None:
        _installed[definition] = b""
        fill()
    if loading := _loading_for(definition):
        loading.arrivals[definition] = _Arrival(state, earlier, fill, lambda: None)


def _loading_for(key: Hashable) -> Loading | None:
    """Give None if what arrives under this key may only fill a gap, as in a result that a call has waited for."""
    if not _loadings or key in _pinned or key in _loadings[-1].settled:
        return None
    return _loadings[-1]


def _set_global(name: str, value: object) -> None:
    if value is ABSENT:
        names.pop(name, None)
    else:
        names[name] = value


def cell_value(cell: CellType) -> object:
    """Return what a cell of a closure holds, or `ABSENT` if its variable has no value."""
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def closure_values(function: FunctionType) -> list[object]:
    return [value for value in map(cell_value, function.__closure__ or ()) if value is not ABSENT]

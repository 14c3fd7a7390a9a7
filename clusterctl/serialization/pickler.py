"""The pickler for everything that a call takes or gives.

It is cloudpickle's, which sends a script's functions and classes by value, with the kinds of object added that
cloudpickle refuses or changes. Stored pickles name the functions below, so those keep their names and parameters.
"""

import _thread
import contextlib
import copyreg
import enum
import functools
import importlib
import io
import marshal
import operator
import pickle
import re
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from clusterctl.serialization import generators, script

# A reduction is what `__reduce__` gives, or NotImplemented.
Reduction = Any
# In later versions of the format, the bytes depend on reference counts, so equal calls would not look equal.
STABLE_MARSHAL = 2
CACHED_FUNCTION = type(functools.cache(int))
_STATEFUL = frozenset(("__new__", "__slots__", "__reduce__", "__reduce_ex__", "__getstate__"))
_ALIAS = getattr(typing, "TypeAliasType", None)
_FRESH: dict[type, Callable[[], object]] = {_thread.LockType: threading.Lock, _thread.RLock: threading.RLock}
_SLASH = re.compile(b"/")
_ARROW_COLUMNS = ("ArrowStringArray", "ArrowExtensionArray")
_ORDINARY_KEPT = 1000
_ordinary: set[type] = set()  # Objects of these classes have been found to need nothing special.


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler whose objects behave in another process as they do in this one."""

    def __init__(self, file: io.BytesIO, buffer_callback: Callable[[Any], object] | None = None) -> None:
        self.dispatch_table = {**copyreg.dispatch_table, **self._dispatch_table}  # Cloudpickle's is a slow ChainMap.
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        # This is above zero within what a forked worker would inherit: a script's globals, and `initargs`.
        self.inherited = 0
        self.functions: list[FunctionType] = []  # These have travelled by value.
        self._aliases: set[int] = set()
        self.lent: list[object] = []  # These objects must stay alive here until the pickle has been used.

    def reducer_override(self, value: Any) -> Reduction:
        kind = type(value)
        if kind in _ordinary and not self.inherited:
            return NotImplemented
        if kind is FunctionType or isinstance(value, type):
            return NotImplemented if _is_plainly_named(value) else self._definition(value)
        if kind is _Boundary:
            self.inherited += value.step
            return tuple, ()
        if kind is _Subclasses:  # They travel only for code that asks for them, since nothing else refers to them.
            wanted = any("__subclasses__" in _names_in(function.__code__) for function in self.functions)
            return tuple, (type.__subclasses__(value.base) if wanted else (),)
        if kind is CodeType:  # Cloudpickle drops the file's name, and with it the source in tracebacks.
            with contextlib.suppress(ValueError):
                return marshal.loads, (marshal.dumps(value, STABLE_MARSHAL),)
        if kind is _ALIAS and not importable(value):
            if id(value) in self._aliases:  # It refers to itself, which only its name can stand for.
                return str, (value.__name__,)
            self._aliases.add(id(value))
        if kind in _REDUCERS:
            return _REDUCERS[kind](value)
        if isinstance(value, PurePath) and kind.__reduce__ is PurePath.__reduce__:
            return kind, (str(value),)  # As one text, it can be moved (`paths.py`).
        if kind.__name__ in _ARROW_COLUMNS and kind.__module__.startswith("pandas."):
            return _arrow_column(value)
        if kind in _FRESH and self.inherited:
            return _FRESH[kind], ()
        if generators.is_generator(value):
            return self.reduce_generator(value)
        if "multiprocessing" in sys.modules:
            from clusterctl.serialization import sharing

            if reduction := sharing.reduce(value, bool(self.inherited)):
                self.lent.append(value)
                return reduction
        if (kind is object or self.inherited) and _is_sentinel(value):
            return _sentinel(value)
        if kind is not CodeType and len(_ordinary) < _ORDINARY_KEPT:
            _ordinary.add(kind)
        return NotImplemented

    def reduce_generator(self, generator: Any) -> Reduction:
        return generators.by_reference(generator) or NotImplemented

    def _definition(self, value: Any) -> Reduction:
        """Reduce a function or a class as cloudpickle does, and let `script` know of it when it arrives."""
        try:
            reduction = super().reducer_override(value)
        except NameError:  # Python 3.14 evaluates annotations only now, and one may be for type checkers alone.
            reduction = super().reducer_override(_with_annotations_as_text(value))
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        make, arguments, state, _, _, fill = reduction
        members = {}
        if type(value) is FunctionType:
            self.functions.append(value)
            if script.is_scripts(value):
                name = value.__qualname__ if script.is_top_level(value) else ""
                make, arguments = script.make_scripts_function, (name, make, *arguments)
        elif issubclass(value, enum.Enum):
            members = {name: _own_attributes(member) for name, member in value.__members__.items()}
        elif "__slots__" in vars(value) and not issubclass(value, tuple):
            # Slots count only while a class is being made, and cloudpickle adds them afterwards.
            arguments[3]["__slots__"] = vars(value)["__slots__"]
        subclasses = _Subclasses(value) if isinstance(value, type) else None
        parts = _Boundary(+1), fill, state, members, subclasses, _Boundary(-1)
        return make, arguments, parts, None, None, script.fill_definition


class DataPickler(Pickler):
    """A pickler that refuses a handle, which only a call can take."""

    def reducer_override(self, value: Any) -> Reduction:
        if isinstance(value, Future):
            raise pickle.PicklingError("a future is no data")
        return super().reducer_override(value)


def dumps(value: object, buffer_callback: Callable[[Any], object] | None = None) -> bytes:
    file = io.BytesIO()
    Pickler(file, buffer_callback).dump(value)
    return file.getvalue()


class _Boundary:
    """A mark that tells the pickler where the state of a definition begins or ends."""

    def __init__(self, step: int) -> None:
        self.step = step


class _Subclasses:
    """The subclasses of a class, which are looked up only once its methods have been seen."""

    def __init__(self, base: type) -> None:
        self.base = base


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _own_attributes(member: enum.Enum) -> dict[str, object]:
    """Return what an enum's own `__init__` or `__new__` has set on a member."""
    return {name: each for name, each in vars(member).items() if not (name.startswith("_") and name.endswith("_"))}


def _with_annotations_as_text(function: Any) -> FunctionType:
    annotationlib = importlib.import_module("annotationlib")
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__"):
        setattr(twin, name, getattr(function, name))
    twin.__annotations__ = annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
    return twin


def _is_plainly_named(definition: Any) -> bool:
    """Say at a glance that cloudpickle would send it by name, which takes cloudpickle several times as long."""
    home = definition.__module__
    is_there = home != "__main__" and getattr(sys.modules.get(home), definition.__qualname__, None) is definition
    return is_there and not cloudpickle.list_registry_pickle_by_value()


def importable(value: Any) -> bool:
    """Return whether another process can find the object by its module and name."""
    module = sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
    path = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module) is value


def _cached_function(wrapper: Any) -> Reduction:
    if importable(wrapper):
        return NotImplemented
    attributes = {name: each for name, each in vars(wrapper).items() if name != "cache_parameters"}
    return make_cached_function, (wrapper.__wrapped__, wrapper.cache_parameters()), attributes


def make_cached_function(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _cached_property(descriptor: Any) -> Reduction:
    return functools.cached_property, (descriptor.func,), {"attrname": descriptor.attrname}


def _partial_method(descriptor: Any) -> Reduction:
    return functools.partial(functools.partialmethod, **descriptor.keywords), (descriptor.func, *descriptor.args)


def _forward_reference(reference: Any) -> Reduction:
    """Reduce a forward reference, which in Python 3.14 holds on to all the globals of its module."""
    return functools.partial(typing.ForwardRef, module=reference.__forward_module__), (reference.__forward_arg__,)


def _weak_mapping(mapping: Any) -> Reduction:
    """Reduce a weak mapping, such as the cache of `singledispatch`."""
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _typing_name(construct: Any) -> Reduction:
    """Reduce a construct that pickles itself as a name, which another process cannot look up in a script."""
    if importable(construct):
        return NotImplemented
    kind: Any = type(construct)
    meaning = [getattr(construct, name) for name in ("__supertype__", "__value__") if hasattr(construct, name)]
    parameters = getattr(construct, "__type_params__", ())
    make: Any = functools.partial(kind, type_params=parameters) if parameters else kind
    return make, (construct.__name__, *meaning)


def _arrow_column(column: Any) -> Reduction:
    """Reduce a column of pandas that has absolute paths to its texts, which can be moved as Arrow's bytes cannot."""
    chunks = column.__arrow_array__().chunks
    if column.dtype.type is not str or not any(_SLASH.search(each.buffers()[-1] or b"") for each in chunks):
        return NotImplemented
    compute = importlib.import_module("pyarrow.compute")
    if not any(compute.starts_with(each.cast("large_string"), "/").true_count for each in chunks):
        return NotImplemented
    return sys.modules["pandas"].array, (column.tolist(), column.dtype)


def _lazy_import(promise: Any) -> Reduction:
    """Reduce a name that Python 3.15's `lazy import` has bound, to what that stands for."""
    return operator.getitem, ((promise.resolve(),), 0)


_REDUCERS: dict[Any, Callable[[Any], Reduction]] = {
    CACHED_FUNCTION: _cached_function,
    functools.cached_property: _cached_property,
    functools.partialmethod: _partial_method,
    typing.ForwardRef: _forward_reference,
    weakref.WeakKeyDictionary: _weak_mapping,
    weakref.WeakValueDictionary: _weak_mapping,
    **dict.fromkeys([typing.NewType, typing.ParamSpec, typing.TypeVarTuple], _typing_name),
    _ALIAS: _typing_name,
    getattr(types, "LazyImportType", None): _lazy_import,
}


def _is_sentinel(value: object) -> bool:
    """Return whether the object has nothing but its identity, like `dataclasses.MISSING`."""
    kind = type(value)
    if kind.__bases__ != (object,):
        return kind is object
    # A class that is written in C, or that pickles itself, has state that `vars` does not show.
    plain = "__dict__" in vars(kind) and _STATEFUL.isdisjoint(vars(kind))
    return plain and not vars(value) and kind.__module__ != "__main__"


def _sentinel(value: object) -> Reduction:
    """A module's sentinel travels by name, since a copy would no longer be the one that the module compares with."""
    found, module, name = _sentinels(len(sys.modules)).get(id(value), (None, "", ""))
    return (find_sentinel, (module, name, type(value))) if found is value else NotImplemented


@functools.lru_cache(maxsize=1)
def _sentinels(module_count: int) -> dict[int, tuple[object, str, str]]:
    """Index the sentinels of the loaded modules by id. The count only says when to do so again."""
    modules = [(name, each) for name, each in sys.modules.copy().items() if type(each) is ModuleType]
    return {
        id(value): (value, module_name, name)
        for module_name, module in reversed(modules)
        if module is not sys.modules.get("__main__")
        for name, value in vars(module).copy().items()
        if type(value) is not FunctionType and _is_sentinel(value)
    }


def find_sentinel(module: str, name: str, kind: type) -> object:
    try:
        return generators.find(module, name)
    except (ImportError, AttributeError):  # Then no code here can compare anything with it.
        return object.__new__(kind)


def survives(value: object) -> bool:
    """Return whether the value can be pickled."""
    try:
        dumps(value)
    except (pickle.PickleError, TypeError, ValueError, RuntimeError, AttributeError):
        return False
    return True

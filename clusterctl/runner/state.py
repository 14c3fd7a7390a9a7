"""This module finds what a job has left in its runner, for the next job to see or for the exit to finish."""

import _thread
import atexit
import os
import pickle
import signal
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Collection
from types import FunctionType, ModuleType
from typing import Any

from clusterctl.base.files import current_umask
from clusterctl.base.limits import MIB
from clusterctl.runner import openfiles
from clusterctl.runner.frozen import sitecustomize
from clusterctl.serialization.script import closure_values

# A module's data past this size is not compared, and so counts as changed.
_COMPARED_BYTES = 64 * MIB
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGCHLD, signal.SIGPIPE, signal.SIGUSR2)


class ProcessState:
    """This compares the process with how it was after the last import that every job of one module would make too."""

    def __init__(self, project: Collection[str]) -> None:
        self._project = project  # These are the paths of its Python files.
        self._has_exit_handlers = False
        self._descriptors = len(openfiles.descriptors())
        self._module = ""  # This is the target's module, once its import has changed the process.
        self._baseline = self._snapshot()
        self._register = atexit.register
        atexit.register = self._on_register  # type: ignore[assignment]

    def note_import(self, module: str, moved: bool) -> None:
        """Start comparing from here, since a job's target has been imported and none of its tasks has run."""
        now = self._snapshot()
        if moved or now != self._baseline:
            self._module = module
        self._baseline = now

    def suits(self, module: str) -> bool:
        """Return whether the imports so far have changed only what a job of that module would change itself."""
        return self._module in ("", module)

    def is_unchanged(self) -> bool:
        """Return whether the process is as it was, after reseeding the generators that tasks have imported."""
        now = self._snapshot()
        for name, module in (("random", "random"), ("numpy", "numpy.random")):
            if name in now and name not in self._baseline:  # A task imported it, and may have seeded it.
                sys.modules[module].seed()
                del now[name]
        return now == self._baseline

    def awaits_exit(self) -> bool:
        """Return whether there is a file to close, an exit handler of the user's to call, or a thread to wait for."""
        threads = [thread for thread in threading.enumerate() if not thread.daemon]
        return self._has_exit_handlers or len(threads) > 1 or len(openfiles.descriptors()) > self._descriptors

    def _on_register(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        caller = sys._getframe(1).f_globals
        self._has_exit_handlers |= caller.get("__name__") == "__main__" or caller.get("__file__") in self._project
        return self._register(function, *args, **kwargs)

    def _snapshot(self) -> dict[str, object]:
        state: dict[str, object] = {
            "variables": dict(os.environ),
            "streams": [(each, getattr(each, "closed", 0)) for each in (sys.stdin, sys.stdout, sys.stderr)],
            "descriptors": [openfiles.identity(descriptor) for descriptor in (0, 1, 2)],
            "settings": (current_umask(), sys.getrecursionlimit(), os.getpriority(os.PRIO_PROCESS, 0), list(sys.path)),
            "signals": [signal.getsignal(number) for number in _SIGNALS],
            "warnings": [each for each in warnings.filters if each[1] is None and each[2] is Warning],
            "logging": _logging(),
            "rewritten": sitecustomize.rewritten(),
            "arithmetic": _arithmetic(),
            "modules": self._module_data(),
        }
        if random := getattr(sys.modules.get("random"), "getstate", None):
            state["random"] = random()
        if numpy := sys.modules.get("numpy.random"):
            state["numpy"] = _checksum(numpy.get_state(legacy=False))
        return state

    def _module_data(self) -> dict[tuple[str, str], object]:
        """Return a checksum of each global of the project's modules, and of each attribute of their classes."""
        owners: list[Any] = [
            module
            for module in list(sys.modules.values())
            if type(module) is ModuleType and vars(module).get("__file__") in self._project
        ]
        names = {module.__name__ for module in owners}
        classes = [each for module in owners for each in list(vars(module).values()) if issubclass(type(each), type)]
        owners += [each for each in classes if each.__module__ in names]
        return {
            (owner.__name__, name): _summary(value, names)
            for owner in owners
            for name, value in vars(owner).copy().items()
            if not name.startswith(("__", "_abc_"))
        }


def _summary(value: Any, modules: set[str]) -> object:
    """Return something that changes when the value does. A function of those modules has its own data too."""
    if type(value) is FunctionType and value.__module__ in modules:
        cells = closure_values(value)
        data = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *vars(value).values(), *cells]
        return id(value), [_summary(each, set()) for each in data]
    return _checksum(value)


class _Summariser(pickle.Pickler):
    """This pickles only to compare, so what cannot change stands for itself by its id."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)  # Asking the object would wake a lazy proxy.
        is_array = issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ()))
        fixed = issubclass(kind, ModuleType | type | _thread.LockType | _thread.RLock) or hasattr(kind, "__get__")
        if value is not int and (fixed or (is_array and not value.flags.writeable)):
            return int, (id(value),)
        if hasattr(kind, "nbytes") and value.nbytes > _COMPARED_BYTES:  # Pickling it could copy it whole.
            raise OverflowError
        return NotImplemented


def _arithmetic() -> object:
    """Return the settings of `decimal` and NumPy that change results, where they are not the defaults."""
    context = getattr(sys.modules.get("decimal"), "getcontext", lambda: None)()
    errors: dict[str, str] = getattr(sys.modules.get("numpy"), "geterr", dict)()
    precision = (context.prec, context.rounding) if context else (28, "ROUND_HALF_EVEN")
    return precision, {kind: action for kind, action in errors.items() if action not in ("warn", "ignore")}


def _logging() -> object:
    """Return what has been set on any logger. Libraries add loggers with a `NullHandler`, which changes nothing."""
    logging = sys.modules.get("logging")
    if not hasattr(logging, "NullHandler"):
        return []
    assert logging is not None
    settings = []
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            handlers = [(h, h.level, h.formatter) for h in logger.handlers if type(h) is not logging.NullHandler]
            usual = logging.WARNING if logger is logging.root else logging.NOTSET
            if handlers or logger.level != usual or logger.disabled or logger.filters or logger.manager.disable:
                settings.append((logger.name, logger.level, logger.disabled, handlers, list(logger.filters)))
    return settings


class _Checksum:
    """This file keeps only a checksum of what is written to it."""

    value = size = 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.size += len(view)
        if self.size > _COMPARED_BYTES:
            raise OverflowError
        self.value = zlib.crc32(view, self.value)


def _checksum(value: object) -> object:
    checksum = _Checksum()
    try:
        _Summariser(checksum, 5).dump(value)
    except Exception:  # What is too large or cannot be pickled, such as an iterator, counts as changed.
        return object()
    return checksum.value

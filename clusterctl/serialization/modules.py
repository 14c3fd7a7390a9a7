"""Telling the user's own modules from installed ones, and letting an observer see each as its import ends.

Importing clusterctl starts the watch, since a script usually changes its settings before it makes a cluster. Every
daemon and command imports this too, so it imports next to nothing itself.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, Protocol

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "")
_RUNTIME = os.path.dirname(os.path.dirname(_PACKAGE))  # On a host, this has our libraries too.
_TOOLS = (
    *(os.path.dirname(os.__file__), os.path.join(sys.prefix, "bin", "")),
    _RUNTIME if os.path.exists(f"{_RUNTIME}/.contents.json") else _PACKAGE,
)


class Observer(Protocol):
    """An outermost import is one that the script makes, and may bring in many modules."""

    def before_outermost(self) -> None: ...
    def on_imported(self, module: ModuleType) -> None: ...
    def after_outermost(self) -> None: ...


_observer: Callable[[], Observer] | None = None
_depth = 0


def is_installed(path: str) -> bool:
    return path.startswith(_TOOLS) or "/site-packages" in path or "/dist-packages" in path or path.endswith(".zip")


def is_users(module: object) -> bool:
    names = module.__dict__ if type(module) is ModuleType else {}
    return "__spec__" in names and isinstance(file := names.get("__file__"), str) and not is_installed(file)


def users_modules() -> list[ModuleType]:
    """List those that have been imported, less the script."""
    loaded = ((name, each) for name, each in sys.modules.copy().items() if name not in ("__main__", "__mp_main__"))
    return [module for name, module in loaded if is_users(module) and module.__name__ == name]


def observe_with(observer: Callable[[], Observer] | None) -> None:
    global _observer
    _observer = observer


def watch(observer: Callable[[], Observer]) -> None:
    """Observe all further imports. Earlier ones count as well, if the script has done nothing else so far."""
    observe_with(observer)
    sys.meta_path.insert(0, _Finder())
    for module in users_modules():
        if getattr(module.__spec__, "_initializing", False) and type(module.__spec__) is ModuleSpec:
            module.__spec__.__class__ = _UnfinishedSpec
        elif _has_only_imported():
            with _observed(module):
                pass


def _has_only_imported() -> bool:
    import dis

    frame: FrameType = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    done = (step.opname for step in dis.get_instructions(frame.f_code) if step.offset < frame.f_lasti)
    is_script = frame.f_globals.get("__file__") == frame.f_code.co_filename and frame.f_code.co_name == "<module>"
    return is_script and not any(name.startswith(("CALL", "STORE_ATTR", "STORE_SUBSCR")) for name in done)


@contextlib.contextmanager
def _observed(module: ModuleType) -> Iterator[None]:
    global _depth
    observer = _observer() if _observer else None
    if observer and not _depth:
        observer.before_outermost()
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
    if observer:
        observer.on_imported(module)
    if observer and not _depth:
        observer.after_outermost()


class _Finder:
    """A finder that gives what those after it would, with a `_Loader` for a module of the user's."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if _observer is None or name.partition(".")[0] in sys.stdlib_module_names or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.has_location and str(spec.origin).endswith(".py") and not is_installed(str(spec.origin)):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """A stand-in for a module's loader, only until its import begins."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with _observed(module):
            self._loader.exec_module(module)


class _UnfinishedSpec(ModuleSpec):
    """A module that has imported clusterctl is past its loader. Python's last step is to clear this flag."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            super().__setattr__("__class__", ModuleSpec)
            if module := sys.modules.get(self.name):
                with _observed(module):
                    pass

"""Importing a project's modules as they were when the job was submitted, under the names and paths they have."""

import contextlib
import importlib
import importlib.util
import linecache
import os
import sys
import time
from importlib import machinery
from pathlib import Path
from types import ModuleType

from clusterctl.errors import InvalidRequest
from clusterctl.processes import PACKAGE
from clusterctl.protocol.runners import Become
from clusterctl.record.manifests import read_manifest
from clusterctl.record.shelf import Shelf

_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)
_started = time.time()
_frozen: dict[str, Path] = {}  # Where the content of each path is.
_folders: set[str] = set()


class _Loader(machinery.SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        if (blob := _frozen.get(os.path.realpath(path)) or _frozen.get(path)) is None:
            return super().get_data(path)
        data = blob.read_bytes()
        with contextlib.suppress(SyntaxError, UnicodeError):  # So that tracebacks show the lines that ran.
            linecache.cache[path] = len(data), None, importlib.util.decode_source(data).splitlines(True), path
        return data

    def path_stats(self, path: str) -> dict[str, float]:
        raise OSError("a .pyc is matched to its source only by size and whole seconds, so none is read or written")


class _Finder(machinery.FileFinder):
    def __init__(self, path: str) -> None:
        self._folder = next((each for each in (os.path.abspath(path), os.path.realpath(path)) if each in _folders), "")
        if not self._folder:
            raise ImportError("not a folder of the project")
        super().__init__(path, *_LOADERS)

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        live = super().find_spec(fullname, target)
        if live and isinstance(live.loader, machinery.ExtensionFileLoader):
            return live
        stem = os.path.join(self._folder, fullname.rpartition(".")[2])
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if path in _frozen:
                return _spec(fullname, path)
        if live is None and stem in _folders:
            live = machinery.ModuleSpec(fullname, None, is_package=True)
            live.submodule_search_locations = [stem]
        return live


def freeze(become: Become) -> None:
    shelf = Shelf(Path(become.files))
    for file in read_manifest(shelf, become.environment.code):
        if not (path := become.root + file.path).startswith(PACKAGE):
            _frozen[path] = shelf.path / file.key
            while (path := os.path.dirname(path)) not in _folders:
                _folders.add(path)
    sys.path_hooks.insert(0, _Finder)
    sys.path_importer_cache.clear()
    sys.path[:] = dict.fromkeys([*(become.root + folder for folder in become.environment.path), *sys.path])


def outdated() -> bool:
    """Whether a module that is not frozen, such as an installed one, has changed since this runner started."""
    importlib.invalidate_caches()
    for module in list(sys.modules.values()):
        with contextlib.suppress(Exception):
            path = object.__getattribute__(module, "__dict__")["__file__"]
            if path not in _frozen and not path.startswith(PACKAGE) and os.stat(path).st_ctime > _started:
                return True
    return False


def load_target(target: str, root: str) -> object:
    """`module:function`, or `/path/file.py:function`."""
    where, _, name = target.rpartition(":")
    found: object = _import_file(root + where) if where.startswith("/") else _import_module(where)
    for part in name.split("."):
        try:
            found = getattr(found, part)
        except AttributeError:
            raise InvalidRequest(f"{os.path.basename(where)} has no function {name}{_hint(found, part)}") from None
    if not callable(found):
        raise InvalidRequest(f"{name} in {os.path.basename(where)} is a {type(found).__name__}, not a function")
    return found


def _hint(owner: object, name: str) -> str:
    import difflib

    names = [each for each in dir(owner) if not each.startswith("_") and callable(getattr(owner, each, None))]
    if close := difflib.get_close_matches(name, names, 1):
        return f"\nDid you mean {close[0]}?"
    return f"\nIt has {', '.join(names[:12])}{', ...' * (len(names) > 12)}." if names else ""


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise InvalidRequest(f"there is no module named {name}\nFor a file, write path/file.py:function.") from None
        raise


def _import_file(path: str) -> ModuleType:
    """Under the name that other modules know it by, as part of its package if it is in one."""
    if path not in _frozen and not os.path.isfile(path):
        raise InvalidRequest(f"there is no file {path}")
    folder, name = os.path.split(os.path.splitext(path)[0])
    while f"{folder}/__init__.py" in _frozen and os.path.basename(folder).isidentifier():
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    if folder not in sys.path:
        sys.path.append(folder)
    with contextlib.suppress(ModuleNotFoundError, ValueError):
        if (found := importlib.util.find_spec(name)) and found.origin == path:
            name = found.name
            path = ""
    if not path:
        return importlib.import_module(name)
    name = f"_{name}_".replace(".", "_")  # Its own is taken, or is no name for a module.
    if getattr(sys.modules.get(name), "__file__", None) != path:
        spec = _spec(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            _Loader(name, path).exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _spec(name: str, path: str) -> machinery.ModuleSpec:
    spec = importlib.util.spec_from_file_location(name, path, loader=_Loader(name, path))
    assert spec is not None
    return spec

"""Project files that are named like a standard module, such as `inspect.py` or `signal.py`.

The project's own code gets the project's file, as in plain Python. The runner and the libraries get the standard one.
"""

import builtins
import os
import sys
import threading
from collections.abc import Collection, Sequence
from importlib import machinery
from types import ModuleType
from typing import Any


def separate(folders: Sequence[str], files: Collection[str]) -> None:
    """Keep the two apart, where a module among `files` is in one of the `folders` that lead the import path."""
    library = os.path.dirname(os.__file__)
    folders = [folder for folder in folders if not folder.startswith(library)]
    names = {
        name
        for folder in folders
        for name in sys.stdlib_module_names
        if f"{folder}/{name}.py" in files or f"{folder}/{name}/__init__.py" in files
    }
    # Python finds these before it looks in any folder.
    names = {name for name in names - {"encodings"} if name not in sys.builtin_module_names}
    names = {name for name in names if not machinery.FrozenImporter.find_spec(name)}
    if names:
        builtins.__import__ = _Importer(names, folders, files)


class _Importer:
    """Stands in for `__import__`. `sys.modules` holds the project's modules, and the standard ones are kept here."""

    def __init__(self, names: set[str], folders: Sequence[str], files: Collection[str]) -> None:
        self._import = builtins.__import__
        self._folders = folders
        self._files = files
        self._standard = {name: _take_out(name) for name in names}
        self._lock = threading.RLock()
        self._swapped: set[str] = set()

    def __call__(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = ((globals or {}).get("__package__") or "" if level else name).partition(".")[0]
        # Code in C, such as pickle's, passes a list and then looks in `sys.modules` itself.
        by_library = top in self._standard and type(fromlist) is not list and self._is_library(globals)
        if not by_library:
            return self._import(name, globals, locals, fromlist, level)
        with self._lock:
            if top in self._swapped:
                return self._import(name, globals, locals, fromlist, level)
            self._swapped.add(top)
            projects, path = _take_out(top), sys.path
            sys.modules.update(self._standard[top])
            sys.path = [folder for folder in path if folder not in self._folders]
            try:
                return self._import(name, globals, locals, fromlist, level)
            finally:
                self._swapped.remove(top)
                self._standard[top], sys.path = _take_out(top), path
                sys.modules.update(projects)

    def _is_library(self, names: dict[str, Any] | None) -> bool:
        file = (names or {}).get("__file__")
        return bool(file) and file not in self._files and (names or {}).get("__name__") != "__main__"


def _take_out(package: str) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == package]
    return {name: sys.modules.pop(name) for name in names}

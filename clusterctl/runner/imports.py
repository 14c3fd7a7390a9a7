"""A runner imports its project's code as it was submitted, and finds there the function that the job names.

A user goes on editing while a job waits or runs, and its tasks must all run the same code. Running them in a copy of
the code would break every path that is built from `__file__`. So code is frozen by content: a job's `.py` files are
stored by hash (`node/code.py`), and a runner imports them from there under their real paths, with no `.pyc`. The same
importer is the `sitecustomize` of its child processes (`runner/frozen`). A runner keeps what it has imported, so each
set of code has runners of its own.
"""

import builtins
import contextlib
import importlib
import importlib.util
import marshal
import os
import re
import sys
import threading
import time
from collections.abc import Collection, Sequence
from importlib import machinery
from pathlib import Path
from types import ModuleType
from typing import Any

from clusterctl.base.files import private_folder, replacing
from clusterctl.base.processes import PACKAGE
from clusterctl.data.copy_paths import moved_in
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.runner import Configure
from clusterctl.protocol.stored import STDIN, File
from clusterctl.runner.frozen import sitecustomize as frozen
from clusterctl.serialization import modules

_FUNCTIONS_NAMED = 12
_NAMES_A_MODULE = re.compile(rb"""\.py["']""")


def extend_path(configuration: Configure) -> None:
    """Put a job's PYTHONPATH before the node's. What is not in the job's copy of the project is the host's own."""
    root, folder = configuration.root, configuration.environment.folder
    entries = moved_in(configuration.python_path, configuration.places)
    if not entries:
        return
    folders = []
    for entry in entries.split(os.pathsep):
        path = os.path.join(folder, entry)
        is_copied = f"{path}/".startswith(f"{folder}/") or os.path.exists(root + path)
        folders.append(root + path if is_copied else path)
    _lead_python_path(folders)
    if not configuration.commands:
        sys.path[:0] = folders


def _lead_python_path(folders: Sequence[str]) -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))


def frozen_files(configuration: Configure) -> Sequence[File]:
    """List the job's frozen code, and a command's stdin. The node has each file under its key."""
    key = configuration.environment.code
    return unpack(Path(configuration.files, key).read_bytes(), Sequence[File]) if key else ()  # type: ignore[type-abstract]


def freeze(configuration: Configure) -> None:
    """Freeze the project's code for this process and for each Python that it starts."""
    blobs, watch = freeze_for_children(configuration)
    frozen.install(blobs, watch)
    folders = [configuration.root + folder for folder in configuration.environment.path]
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    _separate_shadows(folders, blobs)


def freeze_for_children(configuration: Configure) -> tuple[dict[str, str], bool]:
    """Have each Python that this process starts import the frozen code. Give the arguments of `frozen.install`."""
    files = (file for file in frozen_files(configuration) if file.path != STDIN)
    blobs = {configuration.root + file.path: f"{configuration.files}/{file.key}" for file in files}
    blobs = {path: blob for path, blob in blobs.items() if not path.startswith(PACKAGE)}
    watch = False
    if blobs:
        name = f"{configuration.environment.code}-{os.path.basename(configuration.root)}"
        index = private_folder(Path(configuration.scratch), parents=False) / name
        if not index.exists():
            # Watching for writes slows some code by half, so it is kept for projects that could be generating code.
            watch = any(_NAMES_A_MODULE.search(Path(blob).read_bytes()) for blob in blobs.values())
            with replacing(index, flushed=False) as file:
                file.write(marshal.dumps((blobs, watch), 2))
        _, watch = marshal.loads(index.read_bytes())
        os.environ[frozen.REWRITTEN] = f"{configuration.scratch}/rewritten-{os.getpid()}-{time.time_ns()}"
        os.environ[frozen.INDEX] = str(index)
        _lead_python_path([os.path.dirname(frozen.__file__)])
    return blobs, watch


def reload_changed(configuration: Configure) -> None:
    """Go over to another version of the project's code, as a client does that reloads what it has edited."""
    before = dict(frozen.blobs)
    frozen.install(freeze_for_children(configuration)[0], watch=False)
    for module in modules.users_modules():
        if before.get(path := str(module.__file__)) != frozen.blobs.get(path):
            importlib.reload(module)


def load_target(target: str, root: str) -> object:
    """Import a target, which is written as `module:function` or `/path/file.py:function`."""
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
    if len(names) > _FUNCTIONS_NAMED:
        names[_FUNCTIONS_NAMED:] = ["..."]
    return f"\nIt has {', '.join(names)}." if names else ""


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise InvalidRequest(f"there is no module named {name}\nFor a file, write path/file.py:function.") from None
        raise


def _import_file(path: str) -> ModuleType:
    """Import a file under the name that other modules know it by, as part of its package if it is in one."""
    if path not in frozen.blobs and not os.path.isfile(path):
        raise InvalidRequest(f"there is no file {path}")
    folder, name = os.path.split(os.path.splitext(path)[0])
    while f"{folder}/__init__.py" in frozen.blobs and os.path.basename(folder).isidentifier():
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    if folder not in sys.path:
        sys.path.append(folder)
    found = None
    with contextlib.suppress(ModuleNotFoundError, ValueError):
        found = importlib.util.find_spec(name)
    if found and found.origin == path:
        return importlib.import_module(found.name)
    name = f"_{name}_".replace(".", "_")  # Its own name is taken, or is no name for a module.
    if getattr(sys.modules.get(name), "__file__", None) != path:
        spec = frozen.spec_for(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


# Project files that are named like a standard module.


def _separate_shadows(folders: Sequence[str], files: Collection[str]) -> None:
    """Keep project files such as `inspect.py` apart from the standard modules that they are named like.

    The project's own code gets the project's file, as in plain Python. The runner and the libraries get the standard
    one. `folders` lead the import path, and `files` are the project's.
    """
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
    """Takes the place of `__import__`. `sys.modules` has the project's modules, and this keeps the standard ones."""

    def __init__(self, names: set[str], folders: Sequence[str], files: Collection[str]) -> None:
        self._import = builtins.__import__
        self._folders = folders
        self._files = files
        self._standard = {name: _take_out(name) for name in names}
        self._lock = threading.RLock()
        self._swapped: set[str] = set()

    def __call__(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        absolute = name
        if level:
            absolute = (globals or {}).get("__package__") or ""
        top = absolute.partition(".")[0]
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
        if not names or not (file := names.get("__file__")):
            return False
        return file not in self._files and names.get("__name__") != "__main__"


def _take_out(package: str) -> dict[str, ModuleType]:
    """Remove a package and its modules from `sys.modules`, and return them."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] == package]
    return {name: sys.modules.pop(name) for name in names}

"""Freezing a runner's project, and finding the function that the command line named in it."""

import contextlib
import importlib
import importlib.util
import marshal
import os
import re
import sys
import time
from pathlib import Path
from types import ModuleType

from clusterctl.base.files import private_folder, replacing
from clusterctl.base.processes import PACKAGE
from clusterctl.data.blobs import BlobDirectory, read_manifest
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.runner import Configure
from clusterctl.runner import shadows
from clusterctl.runner.frozen import sitecustomize as frozen

_NAMES_A_MODULE = re.compile(rb"""\.py["']""")
_started = time.time()


def freeze(become: Configure) -> frozenset[str]:
    """Freeze the project's code for this process and for each Python that it starts. Give the frozen paths."""
    files = read_manifest(BlobDirectory(Path(become.files)), become.environment.code)
    blobs = {become.root + file.path: f"{become.files}/{file.key}" for file in files}
    blobs = {path: blob for path, blob in blobs.items() if not path.startswith(PACKAGE)}
    watch = False
    if blobs and become.scratch:
        index = private_folder(Path(become.scratch)) / f"{become.environment.code}-{os.path.basename(become.root)}"
        if not index.exists():
            # Watching for writes slows some code by half, so it is kept for projects that could be generating code.
            watch = any(_NAMES_A_MODULE.search(Path(blob).read_bytes()) for blob in blobs.values())
            with replacing(index) as file:
                file.write(marshal.dumps((blobs, watch), 2))
        _, watch = marshal.loads(index.read_bytes())
        os.environ[frozen.REWRITTEN] = f"{become.scratch}/rewritten-{os.getpid()}-{time.time_ns()}"
        os.environ[frozen.INDEX] = str(index)
        paths = [os.path.dirname(frozen.__file__), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    frozen.install(blobs, watch)
    folders = [become.root + folder for folder in become.environment.path]
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    shadows.separate(folders, blobs)
    return frozenset(blobs)


def outdated() -> bool:
    """Whether a module that is not frozen, such as an installed one, has changed since this runner started."""
    importlib.invalidate_caches()
    for module in list(sys.modules.values()):
        with contextlib.suppress(Exception):
            path = object.__getattribute__(module, "__dict__")["__file__"]
            if path not in frozen.blobs and not path.startswith(PACKAGE) and os.stat(path).st_ctime > _started:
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
    if path not in frozen.blobs and not os.path.isfile(path):
        raise InvalidRequest(f"there is no file {path}")
    folder, name = os.path.split(os.path.splitext(path)[0])
    while f"{folder}/__init__.py" in frozen.blobs and os.path.basename(folder).isidentifier():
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
        spec = frozen.spec_for(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]

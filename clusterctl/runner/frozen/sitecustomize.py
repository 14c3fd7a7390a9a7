"""Imports a project's modules as they were when the job was submitted, under their own names and paths.

A runner imports this as part of clusterctl. Each Python that a task starts runs it as `sitecustomize`, perhaps in
another environment, so it needs only the standard library, and only syntax that Python 3.6 can read.
"""

import marshal
import os
import sys
import time
import tokenize
from importlib import machinery, util

# This variable names the file that maps each frozen path to its content, in a folder that lasts as long as the node.
INDEX = "CLUSTERCTL_FROZEN"
# This one names a file that lists the frozen paths which the job has written itself, and so means to read back. For a
# function, the name ends with the time at which the runner started, in nanoseconds.
REWRITTEN = "CLUSTERCTL_REWRITTEN"
# For a command, this one has the time at which its attempt began, in nanoseconds.
BEGAN = "CLUSTERCTL_BEGAN"
# `clusterctl debug` sets this one for a command.
DEBUG = "CLUSTERCTL_DEBUG"
# A task of `--cache` has this one.
TRACED = "CLUSTERCTL_TRACED"

_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

blobs: "dict[str, str]" = {}  # Where the content of each frozen path is.
folders: "set[str]" = set()
_open_source = tokenize.open
_started = time.time() * 1e9
_CLOCK_LAG = 10**7  # The clock that dates files is up to so many nanoseconds behind.


def _blob(path: "Any") -> "str | None":
    """Return where a path's frozen content is, unless it has none or the job has rewritten it."""
    if not isinstance(path, str):
        return None
    path = path if path in blobs else os.path.realpath(path)
    if path not in blobs or os.fsencode(path) in rewritten():
        return None
    if _is_commands_work(path):
        _note_rewritten(path)
        return None
    return blobs[path]


def _is_commands_work(path: str) -> bool:
    """Say whether a file changed after the command began and before this Python did, as by `make` or `sed -i`."""
    if BEGAN not in os.environ or not os.path.exists(path):
        return False
    return int(os.environ[BEGAN]) - _CLOCK_LAG <= os.stat(path).st_ctime_ns <= _started


def _note_rewritten(path: str) -> None:
    with open(os.environ[REWRITTEN], "ab") as file:
        file.write(os.fsencode(path) + b"\0")


def rewritten() -> "list[bytes]":
    """Return the frozen paths that the job has written itself."""
    return (_read(os.environ.get(REWRITTEN, "")) or b"").split(b"\0")


def _read(path: str) -> "bytes | None":
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


class Loader(machinery.SourceFileLoader):
    """Loads a module from its frozen content. It uses no .pyc, which is matched only by size and whole seconds."""

    def get_data(self, path: str) -> bytes:
        return super().get_data(_blob(path) or path)

    def get_code(self, fullname: "str | None") -> "Any":
        source = self.get_data(self.path)
        if source == _read(self.path) or INDEX not in os.environ:
            return self.source_to_code(source, self.path)
        # An edit cannot be told from what another program of the task's wrote, such as a code generator.
        started = 0 if BEGAN in os.environ else int(os.environ.get(REWRITTEN, "").rpartition("-")[2] or 0)
        if os.path.exists(self.path) and os.stat(self.path).st_ctime_ns > started:
            print(f"clusterctl: {self.path} has changed, but the job runs it as it was submitted", file=sys.stderr)
        return self.source_to_code(source, _copy(self.path, source))


def _copy(path: str, source: bytes) -> str:
    """Give the code of an edited file a path of its own, since caches such as numba's trust the file that it names."""
    copy = "{}/{}{}".format(os.path.dirname(os.environ[INDEX]), os.path.basename(_blob(path) or ""), path)
    if not os.path.exists(copy):
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        partial = f"{copy}.{os.getpid()}"
        with open(partial, "wb") as file:
            file.write(source)
        os.replace(partial, copy)
    return copy


def spec_for(name: str, path: str) -> "Any":
    return util.spec_from_file_location(name, path, loader=Loader(name, path))


class _FolderFinder(machinery.FileFinder):
    """Finds the modules of one folder of the project, also those that have since been deleted."""

    def __init__(self, path: str) -> None:
        self._folder = next((each for each in (os.path.abspath(path), os.path.realpath(path)) if each in folders), "")
        if not self._folder:
            raise ImportError("not a folder of the project")
        super().__init__(path, *_LOADERS)

    def find_spec(self, fullname: str, target: "Any" = None) -> "Any":
        live = super().find_spec(fullname, target)
        if live and isinstance(live.loader, machinery.ExtensionFileLoader):
            return live
        stem = os.path.join(self._folder, fullname.rpartition(".")[2])
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if path in blobs:
                return spec_for(fullname, path)
        if live is None and stem in folders:
            live = machinery.ModuleSpec(fullname, None, is_package=True)
            live.submodule_search_locations = [stem]
        return live


class _ScriptFinder:
    """Supplies a script that has been edited. Python offers a script's path to the path hooks before it reads it."""

    def __init__(self, path: str) -> None:
        self._entry, self._path = path, os.path.abspath(path)
        blob = _blob(self._path)
        if not blob or _read(blob) == _read(path):
            raise ImportError("not an edited script of the project")

    def find_spec(self, fullname: str, target: "Any" = None) -> "Any":
        if fullname != "__main__":
            return None
        sys.path[:] = [os.path.dirname(self._path) if entry == self._entry else entry for entry in sys.path]
        return spec_for(fullname, self._path)


def _note_writes(event: str, details: "tuple[Any, ...]") -> None:
    if event == "open" and details[2] & os.O_ACCMODE != os.O_RDONLY:
        name = details[0]
    elif event == "os.rename":
        name = details[1]
    else:
        return
    if not isinstance(name, int) and os.fsdecode(name).endswith(".py"):
        path = os.path.abspath(os.fsdecode(name))
        if _blob(path) and REWRITTEN in os.environ:
            _note_rewritten(path)


def install(frozen: "dict[str, str]", watch: bool) -> None:
    """From now on, import those paths from that content. With `watch`, notice when this process writes one."""
    blobs.update(frozen)
    for path in frozen:
        while os.path.dirname(path) not in folders:
            path = os.path.dirname(path)
            folders.add(path)
    sys.path_hooks[:0] = [_FolderFinder, _ScriptFinder]
    sys.path_importer_cache.clear()
    # Tracebacks, `inspect` and joblib's cache read a function's source through this, long after its import.
    tokenize.open = lambda filename: _open_source(_blob(filename) or filename)
    if watch and hasattr(sys, "addaudithook"):
        sys.addaudithook(_note_writes)


class _NamesIn:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __contains__(self, name: str) -> bool:
        return os.path.lexists(os.path.join(self._folder, name))


def ask_by_name() -> None:
    """Have imports look for their files, since a task that has listed a folder depends on every name in it."""
    finder: Any = machinery.FileFinder
    listing = finder._fill_cache

    def fill(self: "Any") -> None:
        if self.path.startswith((f"{sys.prefix}/lib/", f"{sys.base_prefix}/lib/")):
            listing(self)
        else:
            self._path_cache = _NamesIn(self.path)

    finder._fill_cache = fill
    sys.path_importer_cache.clear()
    paths = [os.path.dirname(__file__), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ.update({TRACED: "1", "PYTHONPATH": os.pathsep.join(filter(None, dict.fromkeys(paths)))})


def _post_mortem(kind: "Any", exception: "Any", traceback: "Any") -> None:
    import bdb
    import pdb

    if not issubclass(kind, bdb.BdbQuit):
        sys.__excepthook__(kind, exception, traceback)
        if traceback:
            pdb.post_mortem(traceback)


def _start_child() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    index = _read(os.environ.get(INDEX, ""))
    if index:
        install(*marshal.loads(index))
    if TRACED in os.environ:
        ask_by_name()
    # This module hides the interpreter's own, if it has one.
    hidden = machinery.PathFinder.find_spec("sitecustomize")
    if hidden and hidden.loader:
        sys.modules["sitecustomize"] = module = util.module_from_spec(hidden)
        hidden.loader.exec_module(module)
    if DEBUG in os.environ:
        sys.excepthook = _post_mortem


if __name__ == "sitecustomize":
    _start_child()

"""An installation is an interpreter with what it can import. A node compares its own with a job's recipe."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from clusterctl.environments import platforms, probe
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.stored import NO_SYNC, SYNC, Interpreter, Need, Pin, Recipe, Survey

PROBE_SECONDS = 30.0
_METADATA = re.compile(r"([^-]+)(?:-([^-]+).*)?\.(?:dist|egg)-info")
_MODULE = re.compile(r"(\w+)(?:\.pyc?|(?:\.[\w-]+)?\.so)?")


def this_interpreter() -> Interpreter:
    return unpack(pack(probe.interpreter()), Interpreter)


def interpreter_at(program: str, variables: Mapping[str, str] | None = None) -> Interpreter | None:
    """Have another Python describe itself, or give None if it cannot."""
    with contextlib.suppress(OSError, ValueError, Malformed, subprocess.TimeoutExpired):
        command = [program, "-c", f"import sys; sys.path[:1] = filter(None, sys.path[:1])\n{probe_source()}"]
        said = subprocess.run(command, input=b"", capture_output=True, env=variables, timeout=PROBE_SECONDS).stdout
        return unpack(pack(json.loads(said.strip().rpartition(b"\n")[2])), Interpreter)
    return None


def probe_source() -> str:
    return Path(probe.__file__).read_text()


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class Installation:
    """This lists the folders of an import path. It reads no file, so that it is quick enough for every job."""

    def __init__(self, path: Iterable[str]) -> None:
        self.sources: list[str] = []  # These entries of the path hold code where it is edited, and no packages.
        self.leading: list[str] = []  # These are those of them that come before all packages.
        self.modules: dict[str, str] = {}  # Each top-level module has its path.
        self.metadata: dict[str, str] = {}  # Each distribution has the path of its metadata.
        self.versions: dict[str, str] = {}
        for folder in path:
            names = names_in(folder)
            if not (folder.endswith("-packages") or any(name.endswith(".dist-info") for name in names)):
                self.sources.append(folder)
                self.leading += [] if self.modules else [folder]
                continue
            for name in names:
                if match := _METADATA.fullmatch(name):
                    self.metadata.setdefault(normalised(match[1]), f"{folder}/{name}")
                    self.versions.setdefault(normalised(match[1]), match[2] or "")
                elif (match := _MODULE.fullmatch(name)) and name != "__pycache__":
                    self.modules.setdefault(match[1], f"{folder}/{name}")

    def pins(self) -> tuple[Pin, ...]:
        return tuple(sorted(Pin(*each) for each in self.versions.items()))

    def has(self, need: Need, programs: str) -> bool:
        """Tell whether a need is met here, with that PATH. A bare folder may be only a part of a namespace package."""
        if need.program:
            found = shutil.which(need.program, path=programs)
            return found is not None and (need.distribution in self.versions or is_python_script(found))
        if need.distribution in self.versions or not need.module:
            return need.distribution in self.versions
        stems = (f"{folder}/{need.module}" for folder in self.sources)
        paths = [self.modules.get(need.module, ""), *(path for stem in stems for path in (stem, f"{stem}.py"))]
        return any(os.path.isfile(path) or os.path.isfile(f"{path}/__init__.py") for path in paths if path)


def is_python_script(path: str) -> bool:
    """Tell whether a program starts a Python, in its first line or, as with a long path, in its second."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return re.match(rb"#!(/bin/sh\n'''exec')?[^\n]*python", file.read(1024)) is not None
    return False


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def survey(recipe: Recipe, base: Interpreter, used: Interpreter, programs: str) -> Survey:
    """Compare a recipe with the Python that a job would have `used`. What is sent would be added to the `base`."""
    installation, theirs = Installation(used.path), recipe.interpreter
    pins, known = installation.pins(), dict(recipe.installed)
    lacking = [need for need in recipe.needs if not installation.has(need, programs) or _clashes(recipe, need, pins)]
    is_same_python = (used.prefix, used.version) == (theirs.prefix, theirs.version)
    is_submitters = is_same_python and set(pins) >= set(recipe.installed)
    installed = tuple(pin for pin in pins if pin.name in known)
    libraries = tuple(platforms.system_libraries())
    return Survey(
        base.platform, base.version, tuple(lacking), installed, libraries, is_submitters, used.prefix != base.prefix
    )


def _clashes(recipe: Recipe, need: Need, pins: Iterable[Pin]) -> bool:
    """Tell whether the node's NumPy has another major version than the one that pickles the job's arrays."""
    if not recipe.pickles or need.distribution != "numpy":
        return False
    return len({platforms.numbers(pin.version)[0] for pin in (*pins, *recipe.installed) if pin.name == "numpy"}) > 1


def is_enough(recipe: Recipe, found: Survey) -> bool:
    """Tell whether a node with that survey can run the job with nothing sent."""
    if recipe.requirements:
        return False
    if recipe.mode == NO_SYNC or (found.is_submitters and not found.lacking):
        return True
    other_python = recipe.pickles and found.platform.minor != recipe.interpreter.platform.minor
    return not (recipe.mode == SYNC or found.lacking or other_python)


def suits_every_node(recipe: Recipe) -> bool:
    """Tell whether no survey could find anything to send."""
    asks = recipe.needs or recipe.pickles or recipe.mode == SYNC
    return not recipe.requirements and (recipe.mode == NO_SYNC or not asks)

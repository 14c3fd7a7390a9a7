"""An installation is an interpreter with what it can import. A node compares its own with a job's recipe."""

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from clusterctl.base.files import stamp
from clusterctl.environments import probe
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.stored import NO_SYNC, Interpreter, Landmark, Pin, Recipe, Survey

PROBE_SECONDS = 30.0
_METADATA = re.compile(r"([^-]+)(?:-([^-]+).*)?\.(?:dist|egg)-info")


def this_interpreter() -> Interpreter:
    return unpack(pack(probe.interpreter()), Interpreter)


def interpreter_at(program: str) -> Interpreter | None:
    """Have another Python describe itself, or give None if it cannot."""
    with contextlib.suppress(OSError, ValueError, Malformed, subprocess.TimeoutExpired):
        command = [program, "-c", f"import sys; sys.path[:1] = filter(None, sys.path[:1])\n{probe_source()}"]
        said = subprocess.run(command, input=b"", capture_output=True, timeout=PROBE_SECONDS).stdout
        return unpack(pack(json.loads(said.strip().rpartition(b"\n")[2])), Interpreter)
    return None


def probe_source() -> str:
    return Path(probe.__file__).read_text()


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class Installation:
    """The folders of an import path, sorted by what they hold.

    It reads no file, so it is quick enough for every job.
    """

    def __init__(self, path: Iterable[str]) -> None:
        self.sites: dict[str, list[str]] = {}  # The folders that hold packages, with the names in them.
        self.sources: list[str] = []  # The folders that hold code where it is edited.
        self.metadata: dict[str, str] = {}  # Each distribution has the path of its metadata.
        self.versions: dict[str, str] = {}
        for folder in path:
            names = names_in(folder)
            if not (folder.endswith("-packages") or any(name.endswith(".dist-info") for name in names)):
                self.sources.append(folder)
                continue
            self.sites[folder] = names
            for match in filter(None, map(_METADATA.fullmatch, names)):
                self.metadata.setdefault(normalised(match[1]), f"{folder}/{match[0]}")
                self.versions.setdefault(normalised(match[1]), match[2] or "")

    def pins(self) -> tuple[Pin, ...]:
        return tuple(sorted(Pin(*each) for each in self.versions.items()))


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def landmarks_at(paths: Iterable[str]) -> tuple[Landmark, ...]:
    stamps = ((path, stamp(path)) for path in paths)
    return tuple(Landmark(path, found.inode, found.changed_ns) for path, found in stamps if found)


def is_enough(recipe: Recipe, found: Survey) -> bool:
    """Tell whether a node with that survey can run the job with nothing sent."""
    return not recipe.requirements and (recipe.mode == NO_SYNC or found.is_in_place)

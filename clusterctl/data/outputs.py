"""What a task's outputs name, and where that is. The head, nodes and runners must all agree on it.

An output is *anchored* once its pattern is absolute.
"""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from clusterctl.protocol.codec import unpack
from clusterctl.protocol.stored import COMMAND, TARGET, Invocation, Output, Spec


def invocation_for(spec: Spec, payload: bytes) -> Invocation:
    return unpack(payload, Invocation) if spec.kind in (COMMAND, TARGET) else spec.invocation


def anchored(outputs: Iterable[Output], folder: str) -> list[Output]:
    """Make the patterns absolute, for a task that runs in that folder."""
    escaped = glob.escape(folder)
    return [
        out._replace(pattern=os.path.normpath(os.path.join(escaped if out.glob else folder, out.pattern)))
        for out in outputs
    ]


def moved(output: Output, old: str, new: str) -> Output:
    """Anchor an output in another folder, if it is in that one."""
    old, new = (glob.escape(old), glob.escape(new)) if output.glob else (old, new)
    return output._replace(pattern=new + output.pattern[len(old) :]) if is_within(output.pattern, old) else output


def existing(output: Output) -> list[str]:
    """Give the files, links and folders that an anchored output names now."""
    if output.glob:
        return glob.glob(output.pattern, recursive=True)
    return [output.pattern] if os.path.lexists(output.pattern) else []


def covers(output: Output, path: str) -> bool:
    """Say whether an anchored output names that path, or a folder above it."""
    if not output.glob:
        return is_within(path, output.pattern)
    parts, patterns = PurePath(path).parts, PurePath(output.pattern).parts
    fixed = patterns[: patterns.index("**")] if "**" in patterns else patterns
    return len(parts) >= len(fixed) and all(map(fnmatch.fnmatchcase, parts, fixed))


class OutputPaths:
    """The paths that any of those anchored outputs cover, of which there may be one for each of many tasks."""

    def __init__(self, outputs: Iterable[Output]) -> None:
        self._by_start: dict[str, list[Output]] = {}
        for output in outputs:
            self._by_start.setdefault(literal_start(output), []).append(output)
        self._lengths = set(map(len, self._by_start))

    def __contains__(self, path: str) -> bool:
        candidates = (output for length in self._lengths for output in self._by_start.get(path[:length], ()))
        return any(covers(output, path) for output in candidates)


def is_side_file(path: str, output: str) -> bool:
    """Say whether a path is, or lies in, something beside an output that is named after it, as its index is."""
    folder, name = os.path.split(output)
    return path.startswith(os.path.join(folder, name.partition(".")[0] or name))


def literal_start(output: Output) -> str:
    """Give the text with which every path that an anchored output covers begins."""
    return re.split(r"/?[*?[]", output.pattern, maxsplit=1)[0] if output.glob else output.pattern


def fixed_folder(output: Output) -> str:
    """Give the innermost folder above an output whose path has no wildcard."""
    folder = os.path.dirname(output.pattern.rstrip("/"))
    while output.glob and glob.has_magic(_unescaped(folder, "x")):
        folder = os.path.dirname(folder)
    return _unescaped(folder) if output.glob else folder


def is_within(path: str, top: str) -> bool:
    return path == top or path.startswith(os.path.join(top, ""))


def _unescaped(pattern: str, replacement: str = "") -> str:
    for character in "*?[":
        pattern = pattern.replace(f"[{character}]", replacement or character)
    return pattern


class Whereabouts(NamedTuple):
    """Relates the paths of a job's tasks on one node to the paths on the head's machine."""

    folder: str  # The job's, on the head's machine.
    root: str  # What goes before the project's paths. It is empty where the node sees the real folder.
    remote: bool
    tops: Sequence[str] = ()  # An absolute path into one of these folders leads into the copy.

    def here(self, outputs: Iterable[Output]) -> list[Output]:
        """Anchor outputs where the task writes them."""
        return anchored(map(self._in_copy, outputs) if self.root else outputs, self.root + self.folder)

    def _in_copy(self, output: Output) -> Output:
        placed = (moved(output, top, self.root + top) for top in self.tops)
        return next((each for each in placed if each != output), output)

    def at_home(self, path: str) -> str:
        return path.removeprefix(self.root) if self.root and is_within(path, self.root) else path

    def travels(self, path: str) -> bool:
        """Say whether a file has to be sent to the head. A host that shares the project may share nothing else."""
        return bool(self.root) or (self.remote and not is_within(path, self.folder))

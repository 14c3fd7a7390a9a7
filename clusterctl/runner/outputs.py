"""A runner makes room for the files that a task must write, and checks that this attempt wrote them."""

import contextlib
import glob
import os
import shutil
import time
from collections.abc import Iterator, Sequence

from clusterctl.base.files import Stamp, staging_path, stamp
from clusterctl.errors import OutputMismatch
from clusterctl.protocol.model import Output
from clusterctl.protocol.runner import Collect, Configure
from clusterctl.runner import openfiles

# Files' times move in steps of up to this, so a file that is younger could be rewritten unnoticed.
_CLOCK_STEP_SECONDS = 0.02
_Stamps = dict[str, Stamp]


class Outputs:
    """These are one attempt's outputs. Their paths are as the task sees them: absolute, or relative to its folder."""

    def __init__(self, outputs: Sequence[Output], run: int, configuration: Configure) -> None:
        self._outputs = outputs
        self._run = str(run)
        self._configuration = configuration
        for output in outputs:
            parent = os.path.dirname(output.pattern.rstrip("/"))
            while output.glob and glob.has_magic(parent):
                parent = os.path.dirname(parent)
            try:
                os.makedirs(parent or ".", exist_ok=True)
            except OSError as error:
                raise OutputMismatch(f"cannot make the folder of {output.pattern}: {error.strerror}") from None
        self._before = [self._stamps(output) for output in outputs]
        youngest = max((each[0] for stamps in self._before for each in stamps.values()), default=0)
        time.sleep(min(max(0.0, youngest / 1e9 + _CLOCK_STEP_SECONDS - time.time()), _CLOCK_STEP_SECONDS))

    def collect(self) -> tuple[list[str], list[Collect]]:
        """Check the outputs, and return those that only await the head's rename and those that must travel to it."""
        staged: list[str] = []
        travelling: list[Collect] = []
        for output, before in zip(self._outputs, self._before, strict=True):
            written = [path for path, now in self._stamps(output).items() if now != before.get(path)]
            if not written:
                stale = " (the one that is there is from before)" if before else ""
                raise OutputMismatch(f"the task did not write its output {output.pattern}{stale}")
            unfinished = openfiles.unfinished(written)
            if self._in_place(output):
                if output.staged:
                    staged.append(self._destination(output.pattern))
                continue
            if unfinished:
                raise OutputMismatch(f"the task left its output {unfinished[0]} open, so it is not whole: close it")
            if output.staged:
                _replace(self._path(output), output.pattern)
                written = list(_tree(output.pattern.rstrip("/")))
            files = [path for path in written if not os.path.isdir(path) or not os.listdir(path)]
            travelling += [Collect(os.path.abspath(path), self._destination(path)) for path in files]
        return staged, list(dict.fromkeys(travelling))

    def abandon(self) -> None:
        """Remove what a failed attempt has written under its own name."""
        for path in (self._path(output) for output in self._outputs if output.staged):
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _in_place(self, output: Output) -> bool:
        """Return whether an output is on the head's disk. A host that shares the project may share nothing else."""
        configuration = self._configuration
        inside = self._destination(output.pattern).startswith(os.path.join(configuration.environment.folder, ""))
        return not configuration.root and (inside or not configuration.host)

    def _destination(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._configuration.environment.folder, path))

    def _path(self, output: Output) -> str:
        return staging_path(output.pattern, self._run) if output.staged else output.pattern

    def _stamps(self, output: Output) -> _Stamps:
        tops = glob.glob(output.pattern, recursive=True) if output.glob else [self._path(output)]
        return {path: found for top in tops for path in _tree(top) if (found := stamp(path))}


def _tree(top: str) -> Iterator[str]:
    yield top
    for folder, folders, names in os.walk(top):
        yield from (os.path.join(folder, name) for name in (*folders, *names))


def _replace(source: str, destination: str) -> None:
    if os.path.isdir(source):
        shutil.rmtree(destination, ignore_errors=True)
    os.replace(source, destination)

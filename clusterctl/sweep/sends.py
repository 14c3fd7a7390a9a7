"""The patterns of `--send` become the files of a whole job, or, if they have placeholders, those of each task."""

import glob
import os

from clusterctl.data import project
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.inputs import Inputs
from clusterctl.sweep.placeholders import OUT, SLOT, Pattern, parse_output
from clusterctl.sweep.request import Request
from clusterctl.sweep.sources import Cell


class Sends:
    """A request's patterns. One that matches nothing is refused."""

    def __init__(self, request: Request, inputs: Inputs | None) -> None:
        self.shared: list[str] = []
        self.per_task: list[Pattern] = []
        self._folder = request.folder
        self._batch = request.sources.batch
        self._found: dict[str, list[str]] = {}
        for text in request.send_patterns:
            try:
                pattern = parse_output(text, inputs, None)
            except InvalidRequest as error:
                raise InvalidRequest(f"--send {text}: {error}") from None
            if OUT in pattern.placeholders or SLOT in pattern.placeholders:
                raise InvalidRequest(f"--send {text}: it names nothing until the task starts\nUse a column or {{#}}.")
            if pattern.placeholders:
                self.per_task.append(pattern)
            else:
                self.shared += self._matches(pattern.pieces[0], "")

    def own(self, cells: tuple[Cell, ...], number: int) -> list[str]:
        """Give the files of a task, whose number is counted from 1."""
        files = []
        for pattern in self.per_task:
            for row in zip(*cells, strict=True) if self._batch else [cells]:
                if (filled := pattern.fill(row, number, escape=glob.escape)) not in self._found:
                    paths = project.paths_in(self._matches(filled, f", for task {number}"), project.NO_CACHES)
                    self._found[filled] = sorted(path for path in paths if not os.path.isdir(path))
                files += self._found[filled]
        return files

    def _matches(self, pattern: str, whose: str) -> list[str]:
        if paths := glob.glob(pattern, root_dir=self._folder, recursive=True):
            return sorted(os.path.normpath(os.path.join(self._folder, path)) for path in paths)
        raise InvalidRequest(f"--send {pattern}: there is no such file or folder{whose}")

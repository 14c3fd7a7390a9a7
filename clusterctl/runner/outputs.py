"""A runner makes room for the files that a task must write, and checks that this attempt wrote them.

That an output exists proves nothing, since an earlier attempt or job may have left it. So each is compared with how it
looked before the attempt (`data/changes.py`). A *staged* output is written in a hidden folder of the attempt's own, and
gets its name only once the task has succeeded.
"""

import os
from collections.abc import Sequence

from clusterctl.base.files import remove, staging_path, tree, unstage
from clusterctl.data.changes import OutputChanges
from clusterctl.data.copy_paths import project_tops
from clusterctl.data.outputs import Whereabouts, existing, fixed_folder, is_side_file, is_within
from clusterctl.errors import OutputMismatch
from clusterctl.protocol.codec import Message
from clusterctl.protocol.runner import Collect, Configure, Globbed
from clusterctl.protocol.stored import REQUIRED, Output
from clusterctl.runner import openfiles


class AttemptOutputs:
    """One attempt's outputs. Only the required ones are collected here, and the node sees to the rest."""

    def __init__(self, outputs: Sequence[Output], run: int, configuration: Configure) -> None:
        self._configuration = configuration
        self._run = str(run)
        environment = configuration.environment
        is_remote = bool(configuration.host)
        self._where = where = Whereabouts(environment.folder, configuration.root, is_remote, project_tops(environment))
        self._required: list[tuple[str, Output, Output]] = []  # Each is as it was typed, in place, and as written.
        for typed, output in zip(outputs, where.here(outputs), strict=True):
            written = output._replace(pattern=staging_path(output.pattern, self._run)) if output.staged else output
            try:
                os.makedirs(fixed_folder(written), exist_ok=True)
            except OSError as error:
                raise OutputMismatch(f"cannot make the folder of {typed.pattern}: {error.strerror}") from None
            if output.role == REQUIRED:
                self._required.append((typed.pattern, output, written))
        self._others = [output for output in where.here(outputs) if output.role != REQUIRED]
        self._changes = [OutputChanges(written) for _, _, written in self._required]

    @property
    def has_required(self) -> bool:
        return bool(self._required)

    def written(self) -> dict[str, str]:
        """Return the real path of each file that has been written so far, with the name of its output."""
        pairs = zip(self._required, self._changes, strict=True)
        return {os.path.realpath(path): name for (name, _, _), changes in pairs for path in changes.written()}

    def collect(self) -> tuple[list[str], list[Message]]:
        """Check the outputs. Return those that only await the head's rename, and the reports for the node."""
        staged: list[str] = []
        globbed: list[str] = []
        travelling: dict[str, bool] = {}  # Each says whether it is a link that this attempt made.
        for (name, output, as_written), changes in zip(self._required, self._changes, strict=True):
            written = changes.written()
            if not written:
                stale = " (the one that is there is from before)" if existing(as_written) else ""
                what = "any file that matches the glob" if output.glob else "its output"
                raise OutputMismatch(f"the task did not write {what} {name}{stale}")
            if output.staged:
                _shorten_links(os.path.dirname(as_written.pattern))
            unfinished = openfiles.unfinished(written)
            if output.glob:
                globbed += map(self._where.at_home, written)
            if not self._where.travels(written[0]):
                if output.staged:
                    staged.append(output.pattern)
                continue
            if unfinished:
                left_open = os.path.relpath(unfinished[0].replace(as_written.pattern, output.pattern))
                raise OutputMismatch(f"the task left its output {left_open} open, so it is not whole: close it")
            for path in written:
                travelling[path.replace(as_written.pattern, output.pattern, 1)] = changes.is_new_link(path)
            if output.staged:
                travelling |= dict.fromkeys(self._put_in_place(as_written.pattern, output.pattern), True)
        reports: list[Message] = [self._collect(path, travelling) for path in travelling]
        if globbed:
            reports.append(Globbed(globbed))
        return staged, reports

    def flush_others(self) -> None:
        """Flush the artifacts, and the files of the checkpoint, that a function has left open."""
        if self._others and not self._configuration.commands:
            openfiles.unfinished(path for output in self._others for top in existing(output) for path in tree(top))

    def abandon(self) -> None:
        """Remove what a failed attempt has written under its own name."""
        for _, output, as_written in self._required:
            if output.staged:
                remove(os.path.dirname(as_written.pattern))

    def _put_in_place(self, staged: str, output: str) -> list[str]:
        """Give the side files that travel with the output. In a copy, the rescan finds those that have other names."""
        hidden, folder = os.path.dirname(staged), os.path.dirname(output)
        beside = [folder + path[len(hidden) :] for path in tree(hidden) if path != hidden]
        try:
            unstage(output, self._run)
        except OSError as error:
            name = os.path.relpath(error.filename)
            raise OutputMismatch(f"cannot put the output {name} in place: {error.strerror}") from None
        sent = (path for path in beside if is_side_file(path, output) or not self._where.root)
        return [path for path in sent if not is_within(path, output)]

    def _collect(self, path: str, travelling: dict[str, bool]) -> Collect:
        """Say what is sent for a path. A link goes as it is, unless the content behind it would then be lost."""
        where = self._where
        if not os.path.islink(path):
            return Collect(path, where.at_home(path))
        real = os.path.realpath(path)
        if not travelling[path]:  # The task wrote through a link that is at home too.
            return Collect(real, where.at_home(path if os.path.isdir(real) else real))
        is_lost = self._changes[0].is_new_file(real) and real not in travelling
        return Collect(real if is_lost else path, where.at_home(path))


def _shorten_links(hidden: str) -> None:
    """Shorten each link that `ln -sr` has made in a staging folder, so that it leads to its file from one level up."""
    for path in filter(os.path.islink, tree(hidden)):
        target, folder = os.readlink(path), os.path.dirname(path)
        in_place = os.path.normpath(os.path.join(os.path.dirname(hidden) + folder[len(hidden) :], target))
        leaves = not is_within(os.path.normpath(os.path.join(folder, target)), hidden)
        if target.startswith("../") and leaves and os.path.exists(path) and not os.path.exists(in_place):
            os.unlink(path)
            os.symlink(target.removeprefix("../"), path)

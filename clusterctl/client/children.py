"""A task's calls stay on its node wherever another node would give them other files, or lose the files they write."""

import functools
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from clusterctl.base.files import stamp, tree
from clusterctl.client.call_files import words_in
from clusterctl.client.environment import Tracker, notify
from clusterctl.client.futures import ClientJob, Round
from clusterctl.client.handles import Handle
from clusterctl.client.nested import HomeEnvironment, InheritedEnvironment, TaskAddress
from clusterctl.client.options import Surroundings
from clusterctl.client.pickling import Packing
from clusterctl.client.submitter import Submitter
from clusterctl.data import project
from clusterctl.data.outputs import anchored, covers, is_within
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.protocol.client import FoundParent
from clusterctl.protocol.stored import CHECKPOINT, File, Options, Output, Spec
from clusterctl.trees.entries import Block, files_in

# While calls are pending, a project with more files than this is trusted for ten times as long as a look at it took.
_FILES_ALWAYS_CHECKED = 200
_listings: dict[str, dict[str, File]] = {}  # This holds the last manifest that was read, by its key.


def submitter_in_task(job: ClientJob, address: TaskAddress, parent: FoundParent) -> Submitter:
    if not address.node.head_folder or parent.environment.away:
        return HostSubmitter(job, address, parent)
    return ChildSubmitter(job, HomeEnvironment(job.client, parent, Surroundings()), address, parent)


class ChildSubmitter(Submitter):
    """This submits a task's calls. Only its own node sends home what the task declares, so those of many files stay."""

    def __init__(self, job: ClientJob, tracker: Tracker, address: TaskAddress, parent: FoundParent) -> None:
        super().__init__(job, tracker)
        self._node = address.node.name
        self._parent = parent
        self._project = parent.root + parent.environment.folder
        self._outputs = anchored(parent.outputs, self._project)
        self._told = False

    def call(
        self,
        function: Any,
        args: Sequence[object],
        kwargs: dict[str, object],
        options: Options,
        round: Round | None = None,
        initializer: bytes = b"",
        around: Surroundings | None = None,
    ) -> list[Handle[Any]]:
        has_copies = self._parent.root or self._parent.manifest
        declares = around and around.outputs
        if has_copies and options.on is None and not declares and (why := self._tie((*args, *kwargs.values()))):
            options = options._replace(on=self._node)
            if not self._told:
                self._told = True
                notify(f"calls stay on {self._node}, since {why}")
        return super().call(function, args, kwargs, options, round, initializer, around)

    def _tie(self, arguments: Iterable[object]) -> str:
        """Say what ties a call with those arguments to this node, if anything does."""
        for output in filter(_may_be_many, self._outputs):
            return f"what they wrote to {os.path.relpath(output.pattern)} on another node would be lost"
        return ""


def _may_be_many(output: Output) -> bool:
    """A lone file that a call writes elsewhere is missed, but a folder or a glob would only be short of it."""
    is_folder = os.path.isdir(output.pattern) or not os.path.splitext(output.pattern)[1]
    return (output.glob or is_folder) and not output.staged and output.role != CHECKPOINT


class HostSubmitter(ChildSubmitter):
    """A task on a host cannot send files, so its calls also stay while it has files that other nodes lack."""

    def __init__(self, job: ClientJob, address: TaskAddress, parent: FoundParent) -> None:
        self._inherited = InheritedEnvironment(parent)
        super().__init__(job, self._inherited, address, parent)
        # What lies in these has another path on each node, or is on this one alone.
        self._private = (
            os.path.realpath(address.node_folder),
            os.path.dirname(address.node.cache),
            tempfile.gettempdir(),
        )
        self._changed = ""
        self._trusted_until = 0.0

    def _with_files(
        self,
        spec: Spec,
        packing: Packing,
        function: Any,
        args: Sequence[object],
        kwargs: dict[str, object],
        around: Surroundings | None,
    ) -> Spec:
        if around and around.outputs:
            raise InvalidRequest(
                "a task on a host cannot declare outputs for its calls\n"
                "Return the content, or write into a folder that the outermost job names with --out."
            )
        if packing.data:
            raise InvalidRequest(
                "a task on a host cannot declare data sets for its calls\nPass the path of the one that it was given."
            )
        return spec

    def _tie(self, arguments: Iterable[object]) -> str:
        if (idle := not self._job.pending) or time.monotonic() > self._trusted_until:
            is_large, began = len(self._listed) > _FILES_ALWAYS_CHECKED, time.monotonic()
            self._changed = next(self._changes(idle), "")
            self._trusted_until = began + 10 * (time.monotonic() - began) * is_large
        if path := self._changed or next(self._named(arguments), ""):
            name = os.path.relpath(path) if is_within(path, self._project) else path
            cure = ". If they do not need it, name it in .clusterctlignore." if self._changed else ""
            return f"other nodes lack {name} as it is here{cure}"
        return super()._tie(arguments)

    def names_files(self, calls: Iterable[Sequence[object]]) -> bool:
        return any(any(self._named(args)) for args in calls)

    def _changes(self, idle: bool) -> Iterator[str]:
        """Yield what a client on the head's machine would have sent again: the project's changed and new files."""
        root = self._parent.root
        modules = [path for path in self._inherited.live_modules(idle) if is_within(path, root or self._project)]
        yield from filter(self._differs, modules)
        present = () if project.is_personal(self._project) else project.paths_in([self._project])
        for path in dict.fromkeys((*(root + path for path in self._listed), *present)):
            # Calls run frozen code as it was submitted, whatever has become of its files.
            is_frozen = path.endswith(".py") and path.removeprefix(root) in self._listed
            if not is_frozen and self._differs(path) and not self._leads_to_output(path):
                yield path

    def _leads_to_output(self, path: str) -> bool:
        return any(covers(output, path) or is_within(output.pattern, path) for output in self._outputs)

    def _named(self, arguments: Iterable[object]) -> Iterator[str]:
        """Yield what the arguments name that other nodes lack, whether or not the project ignores it."""
        for word in filter(os.path.exists, words_in(arguments)):
            is_own = is_within(top := os.path.abspath(word), self._project)
            if os.path.isabs(word) and (self._parent.root or not is_own):
                yield from (word for folder in self._private if is_within(word, folder))
            elif is_own:
                yield from (path for path in tree(top) if "__pycache__" not in path and self._differs(path))

    def _differs(self, path: str) -> bool:
        file, now = self._listed.get(path.removeprefix(self._parent.root)), stamp(path, follow=False)
        if file is None or now is None:
            return True
        return bool(file.key and file.modified_ns) and (now.size, now.modified_ns) != (file.size, file.modified_ns)

    @functools.cached_property
    def _listed(self) -> dict[str, File]:
        """These are the files that a node's copy of the project begins with."""
        if (manifest := self._parent.manifest) not in _listings:
            try:
                files = files_in(*self._job.connection.fetch([Block(manifest)]))
            except OSError:
                raise ClusterUnavailable("the head no longer has the list of the project's files") from None
            _listings.clear()
            _listings[manifest] = {file.path: file for file in files}
        return _listings[manifest]

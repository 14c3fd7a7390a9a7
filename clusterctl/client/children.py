"""A task's calls see what it had written when it submitted them, on whichever node they run (`head/copies.py`)."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from clusterctl.client.call_files import words_in
from clusterctl.client.environment import notify
from clusterctl.client.futures import ClientJob, Round
from clusterctl.client.handles import Handle
from clusterctl.client.nested import HomeEnvironment, InheritedEnvironment, TaskAddress
from clusterctl.client.options import Surroundings
from clusterctl.client.pickling import Packing
from clusterctl.client.submitter import Submitter
from clusterctl.data.copy_paths import CopyPaths, project_tops
from clusterctl.data.outputs import is_within
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import FoundParent
from clusterctl.protocol.stored import Options, Spec


def submitter_in_task(job: ClientJob, address: TaskAddress, parent: FoundParent) -> Submitter:
    if not address.node.head_folder or parent.environment.away:
        return HostSubmitter(job, address, parent)
    return Submitter(job, HomeEnvironment(job.client, parent, Surroundings()))


class HostSubmitter(Submitter):
    """A task on a host cannot send files of the host's own, so a call that names one stays there."""

    def __init__(self, job: ClientJob, address: TaskAddress, parent: FoundParent) -> None:
        super().__init__(job, InheritedEnvironment(parent))
        self._node = address.node.name
        self._project = [root + top for top in project_tops(parent.environment) for root in ("", parent.root)]
        self._paths = CopyPaths(parent.root, parent.environment) if parent.root else None
        # What lies in these has another path on each node, or is on this one alone.
        self._private = (
            os.path.realpath(address.node_folder),
            os.path.dirname(address.node.cache),
            tempfile.gettempdir(),
        )
        self._has_told = False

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
        path = next(self._own_paths((*args, *kwargs.values())), "")
        if self._paths and not path:
            args, kwargs = self._paths.at_home((args, kwargs))
        if options.on is None and path:
            options = options._replace(on=self._node)
            if not self._has_told:
                self._has_told = True
                notify(f"calls stay on {self._node}, since other nodes lack {path}")
        return super().call(function, args, kwargs, options, round, initializer, around)

    def names_files(self, calls: Iterable[Sequence[object]]) -> bool:
        paths = self._paths
        return any(any(self._own_paths(args)) or (paths and paths.at_home(args) is not args) for args in calls)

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
                "a task on a host cannot declare outputs for its calls\nWhat they write comes home without that."
            )
        if packing.data:
            raise InvalidRequest(
                "a task on a host cannot declare data sets for its calls\nPass the path of the one that it was given."
            )
        return spec

    def _own_paths(self, arguments: Iterable[object]) -> Iterator[str]:
        for word in filter(os.path.isabs, words_in(arguments)):
            is_shared = any(is_within(word, top) for top in self._project)
            if not is_shared and any(is_within(word, folder) for folder in self._private) and os.path.exists(word):
                yield word

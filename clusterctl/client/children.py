"""A task's calls see what it had written when it submitted them, on whichever node they run (`head/copies.py`)."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence

from clusterctl.client.api import Client
from clusterctl.client.call_files import words_in
from clusterctl.client.environment import Arguments, Tracker, notify
from clusterctl.client.nested import HomeEnvironment, InheritedEnvironment, TaskAddress
from clusterctl.client.options import Surroundings
from clusterctl.data.copy_paths import CopyPaths, project_tops
from clusterctl.data.outputs import is_within
from clusterctl.protocol.client import FoundParent
from clusterctl.protocol.stored import Options


def tracker_in_task(client: Client, address: TaskAddress, parent: FoundParent) -> Tracker:
    if not address.node.head_folder or parent.environment.away:
        return HostEnvironment(address, parent)
    return HomeEnvironment(client, parent, Surroundings())


class HostEnvironment(InheritedEnvironment):
    """A task on a host cannot send files of the host's own, so a call that names one stays there."""

    can_send_files = False

    def __init__(self, address: TaskAddress, parent: FoundParent) -> None:
        super().__init__(parent)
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

    def placed(self, arguments: Arguments, options: Options) -> tuple[Arguments, Options]:
        args, kwargs = arguments
        path = next(self._own_paths((*args, *kwargs.values())), "")
        if self._paths and not path:
            arguments = self._paths.at_home(arguments)
        if options.on is None and path:
            options = options._replace(on=self._node)
            if not self._has_told:
                self._has_told = True
                notify(f"calls stay on {self._node}, since other nodes lack {path}")
        return arguments, options

    def needs_placing(self, args: Sequence[object]) -> bool:
        return any(self._own_paths(args)) or (self._paths is not None and self._paths.at_home(args) is not args)

    def _own_paths(self, arguments: Iterable[object]) -> Iterator[str]:
        for word in filter(os.path.isabs, words_in(arguments)):
            is_shared = any(is_within(word, top) for top in self._project)
            if not is_shared and any(is_within(word, folder) for folder in self._private) and os.path.exists(word):
                yield word

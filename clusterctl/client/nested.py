"""A client inside a task reaches the head as its node does, and gives its calls the task's own code and packages."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from clusterctl.base import attempts
from clusterctl.base.files import stamp, tree
from clusterctl.client.call_files import words_in
from clusterctl.client.connection import Connection, HeadAddress
from clusterctl.client.environment import EnvironmentTracker, Tracker, notify, snapshot
from clusterctl.client.futures import ClientJob, Round
from clusterctl.client.handles import Handle
from clusterctl.client.options import Surroundings
from clusterctl.client.pickling import Packing, initializer_for
from clusterctl.client.submitter import Submitter
from clusterctl.data.outputs import is_within
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import ClusterFolder, NodeFolder
from clusterctl.protocol.client import FindParent, FoundParent
from clusterctl.protocol.codec import unpack
from clusterctl.protocol.model import Environment, File, Options, Spec
from clusterctl.transport import sockets
from clusterctl.transport.loop import EventLoop, Socket

_listings: dict[str, dict[str, File]] = {}  # This holds the last manifest that was read, by its key.


class TaskAddress(HeadAddress):
    """This is the head's address as the node of the running task has it."""

    trouble = "its node is waiting for it too"  # So a silent head is waited for as long as the task lasts.

    def __init__(self, node_folder: str, name: str | None) -> None:
        self.node_folder = Path(node_folder)
        self.node = NodeFolder.read_config(self.node_folder)
        self.name, self.folder = name or "", None
        self.in_task = FindParent(self.node.name, int(os.environ[attempts.RUNNER]))

    @classmethod
    def find(cls, name: str | None = None) -> "TaskAddress | None":
        """Give the address of the task's own cluster, if this process is in a task and the name can mean that."""
        if not (folder := attempts.node_folder()) or ":" in (name or ""):
            return None
        address = cls(folder, name)
        if name is None:
            return None if attempts.chooses_a_cluster() else address
        with contextlib.suppress(ClusterUnavailable):
            return address if ClusterFolder.named(name).config().id == address.node.cluster else None
        return None if address.node.head_folder else address  # Only the head knows the name, and will be asked.

    def dial(self, loop: EventLoop, identity: bytes) -> Socket:
        with contextlib.suppress(OSError, ValueError):  # A new tunnel has a new port.
            self.node = NodeFolder.read_config(self.node_folder)
        keys = sockets.Keys(self.node.public_key, self.node.secret_key)
        return sockets.dial(loop, self.node.head, identity, keys, self.node.head_key)

    def has_head(self) -> bool:
        return True


def submitter_in_task(job: ClientJob, address: TaskAddress, parent: FoundParent) -> Submitter:
    """A script that a task starts on the head's machine may have any code and packages, like any other client."""
    if not address.node.head_folder or parent.environment.away:
        return HostSubmitter(job, address, parent)
    if parent.task and address.in_task and address.in_task.runner == os.getpid():
        return Submitter(job, InheritedEnvironment(job.connection, parent, at_home=True))
    return Submitter(job, EnvironmentTracker(job.connection, False, b""))


class InheritedEnvironment:
    """This gives calls their parent's environment. One that is `at_home` can also send its files as they are now."""

    is_private = False

    def __init__(
        self, connection: Connection, parent: FoundParent, at_home: bool, variables: Sequence[str] = ()
    ) -> None:
        self._connection = connection
        self._parent = parent
        self._at_home = at_home
        inherited, root = parent.environment, parent.root
        tops = [root or top for top in (inherited.folder, *inherited.roots)]
        own = [path for path in map(os.path.abspath, sys.path) if any(is_within(path, top) for top in tops)]
        moved = os.path.relpath(os.getcwd(), os.path.realpath(root + inherited.folder))
        self._environment = inherited._replace(
            variables=(*inherited.variables, *variables),
            path=tuple(dict.fromkeys([*(path.removeprefix(root) for path in own), *inherited.path])),
            python="{}.{}".format(*sys.version_info),
            initializer=inherited.initializer + initializer_for([(_enter, (moved,))] if moved != "." else [], []),
        )
        self._may_copy = at_home

    def varied(self, around: Surroundings) -> Tracker:
        if around == Surroundings(around.variables):
            return InheritedEnvironment(self._connection, self._parent, self._at_home, around.variables)
        if self._at_home:
            return EnvironmentTracker(self._connection, False, self._environment.initializer, around)
        raise InvalidRequest(
            "send, sync and requirements cannot be chosen in a task on a host, whose calls have its own\n"
            "Give the option to the outermost job."
        )

    def note(self, packing: Packing) -> bool:
        return False

    def current(self, idle: bool) -> Environment:
        if self._may_copy and idle:
            environment = snapshot(self._connection, self._environment, None)
            self._may_copy = bool(environment.data)
            if environment != self._environment:
                self._environment = environment
        return self._environment


def _enter(folder: str) -> None:
    """Go from the job's folder to that one, wherever an earlier initializer has gone."""
    os.chdir(os.path.join(os.environ["PWD"], folder))


class HostSubmitter(Submitter):
    """A task on a host cannot send files, so a call that other nodes would run on different ones stays on its node."""

    def __init__(self, job: ClientJob, address: TaskAddress, parent: FoundParent) -> None:
        super().__init__(job, InheritedEnvironment(job.connection, parent, at_home=False))
        self._node = address.node.name
        self._root = parent.root
        self._project = parent.root + parent.environment.folder
        self._manifest = parent.environment.data
        # What lies in these has another path on each node.
        self._private = os.path.realpath(address.node_folder), os.path.dirname(address.node.cache)
        self._changed = ""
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
        if options.on is None and (path := self._only_here((*args, *kwargs.values()))):
            options = options._replace(on=self._node)
            if not self._told:
                self._told = True
                notify(f"calls stay on {self._node}, since other nodes lack {path} as it is here. `on` overrides that.")
        return super().call(function, args, kwargs, options, round, initializer, around)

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
                "a task on a host cannot declare outputs for its calls\nReturn the content, or run the calls with "
                "options(on=clusterctl.context().node) and name their files in the outermost job's outputs."
            )
        if packing.data:
            raise InvalidRequest(
                "a task on a host cannot declare data sets for its calls\nPass the path of the one that it was given."
            )
        return spec

    def _only_here(self, arguments: Iterable[object]) -> str:
        """Name a file of the project that has changed here, or a new one that an argument names, if there is any."""
        if not (self._root or self._manifest):  # Every node sees this very folder.
            return ""
        if not self._job.pending:
            self._changed = next((self._root + path for path in self._listed if self._differs(self._root + path)), "")
        if self._changed:
            return os.path.relpath(self._changed)
        for word in words_in(arguments):
            if os.path.isabs(word) and any(is_within(word, folder) for folder in self._private):
                return word
            if word and is_within(top := os.path.abspath(word), self._project) and os.path.exists(top):
                for path in filter(self._differs, tree(top)):
                    return os.path.relpath(path)
        return ""

    def _differs(self, path: str) -> bool:
        file, now = self._listed.get(path.removeprefix(self._root)), stamp(path, follow=False)
        if file is None:
            return not os.path.isdir(path) and "__pycache__" not in path
        # Calls run the code as it was submitted, whatever has become of its files.
        if not file.key or file.modified_ns is None or path.endswith(".py"):
            return False
        return now is None or (now.size, now.modified_ns) != (file.size, file.modified_ns)

    @functools.cached_property
    def _listed(self) -> dict[str, File]:
        """These are the files that a node's copy of the project begins with."""
        if self._manifest and self._manifest not in _listings:
            if not (download := self._job.connection.download(self._manifest)):
                raise ClusterUnavailable("the head no longer has the list of the project's files")
            files = unpack(download.path.read_bytes(), Sequence[File])  # type: ignore[type-abstract]
            _listings.clear()
            _listings[self._manifest] = {file.path: file for file in files}
        return _listings.get(self._manifest, {})

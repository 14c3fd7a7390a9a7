"""A client inside a task reaches the head as its node does, and gives its calls the task's own code and packages."""

import contextlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from pathlib import Path

from clusterctl.base import attempts
from clusterctl.base.files import stamp
from clusterctl.client.api import Client
from clusterctl.client.connection import HeadAddress
from clusterctl.client.environment import EnvironmentTracker, Tracker
from clusterctl.client.options import Surroundings
from clusterctl.client.pickling import initializer_for
from clusterctl.data.outputs import is_within
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import ClusterFolder, NodeFolder
from clusterctl.protocol.client import FindParent, FoundParent
from clusterctl.protocol.stored import Environment
from clusterctl.serialization.modules import is_users
from clusterctl.transport import sockets
from clusterctl.transport.loop import EventLoop, Socket

_LIVE_LOADERS = SourceFileLoader, SourcelessFileLoader  # A frozen module's is a subclass.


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


class InheritedEnvironment(Tracker):
    """This gives calls their parent's environment, with this process's import path and working folder."""

    is_private = False

    def __init__(self, parent: FoundParent, variables: Sequence[str] = ()) -> None:
        self._parent = parent
        inherited, root = parent.environment, parent.root
        tops = [root or top for top in (inherited.folder, *inherited.roots)]
        own = [path for path in map(os.path.abspath, sys.path) if any(is_within(path, top) for top in tops)]
        self.moved = os.path.relpath(os.getcwd(), os.path.realpath(root + inherited.folder))
        steps = [(_enter, (self.moved,))] if self.moved != "." or inherited.initializer else []
        self._environment = self._base = inherited._replace(
            variables=(*inherited.variables, *variables),
            path=tuple(dict.fromkeys([*(path.removeprefix(root) for path in own), *inherited.path])),
            python="{}.{}".format(*sys.version_info),
            initializer=inherited.initializer + initializer_for(steps, []),
        )
        self._module_count = 0
        self._live: list[str] = []

    def varied(self, around: Surroundings) -> Tracker:
        if around != Surroundings(around.variables):
            raise InvalidRequest(
                "send, sync, requirements and clean_env cannot be chosen in a task on a host\n"
                "Give the option to the outermost job."
            )
        return InheritedEnvironment(self._parent, around.variables)

    def live_modules(self, idle: bool) -> list[str]:
        """List the files of the user's modules that were not imported as they were submitted."""
        if idle or len(sys.modules) != self._module_count:
            modules = list(sys.modules.values())
            live = (each for each in modules if is_users(each) and type(each.__loader__) in _LIVE_LOADERS)
            self._module_count, self._live = len(modules), [str(each.__file__) for each in live]
        return self._live

    def current(self, idle: bool) -> Environment:
        """A runner that has imported another version of a module that is not frozen must not be used again."""
        if attempts.has_rewritten_code():
            raise InvalidRequest(
                "this task has rewritten a module of the project, and its calls would run that as it was submitted\n"
                "Write it under a name that the project does not have."
            )
        versions = [(found.size, found.modified_ns) for found in map(stamp, self.live_modules(idle)) if found]
        variables = (*self._base.variables, f"CLUSTERCTL_MODULES={hash(tuple(versions))}")
        if versions and variables != self._environment.variables:
            self._environment = self._base._replace(variables=variables)
        return self._environment


class HomeEnvironment(Tracker):
    """A task on the head's machine is a client like any other. It inherits only where that comes to the same."""

    is_private = False

    def __init__(self, client: Client, parent: FoundParent, around: Surroundings) -> None:
        self._client = client
        self._parent = parent
        self._inherited = InheritedEnvironment(parent, around.variables)
        with_parents = around._replace(variables=(*parent.environment.variables, *around.variables))
        self._own = EnvironmentTracker(client, 0, False, parent.environment.initializer, with_parents, parent)
        in_runner = parent.task and os.environ[attempts.RUNNER] == str(os.getpid())
        self._inherits = in_runner and self._inherited.moved == "." and around == Surroundings(around.variables)

    def varied(self, around: Surroundings) -> Tracker:
        return HomeEnvironment(self._client, self._parent, around)

    def current(self, idle: bool) -> Environment:
        self._inherits = self._inherits and not (self._inherited.live_modules(idle) or attempts.has_rewritten_code())
        if not self._inherits:
            return self._own.current(idle)
        return self._inherited.current(idle)


def _enter(folder: str) -> None:
    """Go from the job's folder to that one, wherever an earlier initializer has gone."""
    os.chdir(os.path.join(os.environ["PWD"], folder))

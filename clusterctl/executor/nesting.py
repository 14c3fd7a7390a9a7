"""The calls that a task submits get the task's own code and packages.

They see what it had written when it submitted them, on whichever node they run (`head/copies.py`).
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import SourceFileLoader, SourcelessFileLoader

from clusterctl.base import attempts
from clusterctl.base.files import stamp
from clusterctl.client.api import Client
from clusterctl.client.options import Surroundings
from clusterctl.client.task_address import TaskAddress
from clusterctl.data.copy_paths import CopyPaths, project_tops
from clusterctl.data.outputs import is_within
from clusterctl.errors import InvalidRequest
from clusterctl.executor.call_files import words_in
from clusterctl.executor.pickling import initializer_for
from clusterctl.protocol.client import FoundParent
from clusterctl.protocol.stored import Environment, Options
from clusterctl.serialization.modules import is_users
from clusterctl.shipping.tracker import Arguments, EnvironmentTracker, Tracker, notify

_LIVE_LOADERS = SourceFileLoader, SourcelessFileLoader  # A frozen module's is a subclass.


class InheritedEnvironment(Tracker):
    """A tracker that gives calls their parent's environment, with this process's import path and working folder."""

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
            working="",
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
    """The tracker of a task on the head's machine. It takes its own snapshots once its parent's no longer fit."""

    is_private = False

    def __init__(self, client: Client, parent: FoundParent, around: Surroundings) -> None:
        self._client = client
        self._parent = parent
        self._inherited = InheritedEnvironment(parent, around.variables)
        with_parents = around._replace(variables=(*parent.environment.variables, *around.variables))
        self._own = EnvironmentTracker(
            client, job=0, private=False, initializer=parent.environment.initializer, around=with_parents, parent=parent
        )
        in_runner = parent.task and os.environ[attempts.RUNNER] == str(os.getpid())
        self._inherits = in_runner and self._inherited.moved == "." and around == Surroundings(around.variables)

    def varied(self, around: Surroundings) -> Tracker:
        return HomeEnvironment(self._client, self._parent, around)

    def current(self, idle: bool) -> Environment:
        self._inherits = self._inherits and not (self._inherited.live_modules(idle) or attempts.has_rewritten_code())
        if not self._inherits:
            return self._own.current(idle)
        return self._inherited.current(idle)


class HostEnvironment(InheritedEnvironment):
    """The tracker of a task on a host. It cannot send the host's own files, so a call that names one stays there."""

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


def tracker_in_task(client: Client, address: TaskAddress, parent: FoundParent) -> Tracker:
    if not address.node.head_folder or parent.environment.away:
        return HostEnvironment(address, parent)
    return HomeEnvironment(client, parent, Surroundings())


def _enter(folder: str) -> None:
    """Go from the job's folder to that one, wherever an earlier initializer has gone."""
    os.chdir(os.path.join(os.environ["PWD"], folder))

"""Following a Python client's environment: its code, folder, packages and variables.

A call must run in the environment that its caller had at `submit`, but a snapshot takes milliseconds and a `submit`
microseconds. So a tracker keeps the last snapshot, and each call checks only what is cheap: the variables, the working
folder, and whether a module of the user's has been imported or reloaded. Files and packages are looked at between
rounds of calls, when the client is `idle`. While nothing has changed a tracker gives the very same object, so callers
compare by identity.
"""

import functools
import os
import sys
from collections.abc import Sequence
from typing import Protocol

from clusterctl.base.files import current_umask
from clusterctl.client.api import Client
from clusterctl.client.options import Surroundings
from clusterctl.data.copy_paths import project_tops
from clusterctl.data.outputs import is_within
from clusterctl.environments.installations import landmarks_at, this_interpreter
from clusterctl.environments.variables import following
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.client import FoundParent
from clusterctl.protocol.stored import NO_SYNC, Environment, Landmark, Options, Recipe
from clusterctl.serialization.modules import is_installed, is_users
from clusterctl.shipping.files import snapshot
from clusterctl.shipping.folder_watch import FolderWatch
from clusterctl.shipping.software import SyncOptions, provide, recipe_for, with_own_code

# Each `submit` compares these with a copy, which through `os.environ` itself would take longer than all the rest.
_VARIABLES: dict[object, object] = os.environ._data  # type: ignore[attr-defined]
Arguments = tuple[Sequence[object], dict[str, object]]


class Tracker(Protocol):
    """A tracker says which environment a client's next call has."""

    is_private: bool
    can_send_files: bool = True

    def varied(self, around: Surroundings) -> "Tracker": ...

    def current(self, idle: bool) -> Environment: ...

    def is_folder_unchanged(self) -> bool:
        """Say whether the folder is known to be as that environment has it."""
        return False

    def placed(self, arguments: Arguments, options: Options) -> tuple[Arguments, Options]:
        """Give a call whose paths mean on its node what they do here."""
        return arguments, options

    def needs_placing(self, args: Sequence[object]) -> bool:
        return False


class EnvironmentTracker(Tracker):
    """A tracker that takes a new snapshot whenever the client has imported or reloaded a module of the user's."""

    def __init__(
        self,
        client: Client,
        job: int,
        private: bool,
        initializer: bytes,
        around: Surroundings = Surroundings(),  # noqa: B008
        parent: FoundParent | None = None,
    ) -> None:
        """The calls of a client in a `parent` task have the variables that followed that."""
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        self._scripts = (
            [os.path.realpath(script)] if script and os.path.isfile(script) and not is_installed(script) else []
        )
        self._client = client
        self._job = job
        self._around = around
        self._parent = parent
        self.is_private = private
        self._base = Environment(
            os.getcwd(),
            variables=around.variables,
            sends=around.sends,
            eager=around.eager,
            umask=current_umask(),
            python="{}.{}".format(*sys.version_info),
            initializer=initializer,
            roots=tuple(map(os.path.dirname, self._scripts)),
            inherited_id=parent.environment.inherited_id if parent else 0,
        )
        self._working = self._base.folder  # The script may since have changed folder. The project stays the same.
        self._environment: Environment | None = None
        self._copying = False
        # A head elsewhere has outputs that the folder does not show, and a user may have only so many watchers.
        self._may_watch = around == Surroundings() and not (parent or client.address.is_remote)
        self._watch: FolderWatch | None = None
        self._module_count = 0
        self._seen: set[str] = set()
        # The user's own modules, each with the spec of its last load.
        self._ours: list[tuple[str, object]] = []
        self._reloads = 0
        self._notify_once = functools.cache(notify)
        # A private cluster's nodes run in this very environment.
        self._provides = bool(around.requirements) or not (private or around.sync == NO_SYNC)
        self._recipe: Recipe | None = None
        self._sites: Sequence[Landmark] = ()
        self._software = ""
        self._variables: dict[object, object] | None = None  # `os.environ` had these when it was last read.

    def varied(self, around: Surroundings) -> "EnvironmentTracker":
        """Make a tracker for the calls that have those further variables, files and packages."""
        initializer = self._base.initializer
        tracker = EnvironmentTracker(self._client, self._job, self.is_private, initializer, around, self._parent)
        tracker._base = tracker._base._replace(folder=self._base.folder)
        return tracker

    def current(self, idle: bool) -> Environment:
        """Give the same object for as long as nothing has changed. The client is `idle` between rounds of calls."""
        if self._variables != _VARIABLES and not self._parent:
            self._variables = dict(_VARIABLES)
            inherited = following(self._client.address.is_remote, self._around.clean_env)
            self._base = self._base._replace(inherited=inherited)
            self._environment = self._environment and self._environment._replace(inherited=inherited)
        if (working := _working_folder() or self._working) != self._working:
            self._working, self._environment = working, None
        if (self._environment is None or self._outdated(idle)) and (now := self._capture()) != self._environment:
            self._environment = now
        assert self._environment is not None
        return self._environment

    def is_folder_unchanged(self) -> bool:
        return self._watch is not None and self._watch.is_unchanged()

    def _outdated(self, idle: bool) -> bool:
        if self._ours and self._reloaded():
            self._reloads += 1
            self._ours, self._seen = [], set()
            return True
        if len(sys.modules) != self._module_count and (self._note_imports() or self._has_new_packages()):
            return True
        # Between rounds of calls, the caller may have written files that the next round is to read, or installed some.
        return idle and ((self._copying and not self.is_folder_unchanged()) or self._has_new_packages())

    def _has_new_packages(self) -> bool:
        return bool(self._sites) and landmarks_at(each.path for each in self._sites) != self._sites

    def _reloaded(self) -> bool:
        modules = sys.modules
        try:
            for name, spec in self._ours:
                if modules[name].__spec__ is not spec:
                    return True
        except (KeyError, AttributeError):
            return True
        return False

    def _note_imports(self) -> bool:
        """Say whether any new module is the user's own."""
        modules = dict(sys.modules)
        ours = [name for name in modules.keys() - self._seen if is_users(modules[name])]
        self._module_count, self._seen = len(modules), set(modules)
        self._ours += [(name, modules[name].__spec__) for name in ours]
        return bool(ours)

    def _capture(self) -> Environment:
        self._note_imports()
        folders = (
            os.path.join(self._base.folder, entry) if entry else self._base.folder for entry in map(str, sys.path)
        )
        environment = self._base._replace(
            path=tuple(each for each in folders if self.is_private or not is_installed(each))
        )
        if self._reloads:  # A module outside the project is in no snapshot, so only this gets it a new runner.
            environment = environment._replace(
                variables=(*environment.variables, f"CLUSTERCTL_RELOADS={self._reloads}")
            )
        modules: list[str] = []
        if self._provides:
            environment, modules = self._with_software(environment)
        if self._client.address.is_remote:  # This comes first, so that whatever lands meanwhile is still on its way.
            environment = environment._replace(landed=self._client.deliveries.landed(self._job).serial)
        if self._copying and self._may_watch and not self._watch:
            self._watch = FolderWatch(environment.folder)
        modules = [*self._scripts, *modules]
        if self._watch:
            with self._watch.listing() as entries:
                environment = snapshot(self._client, environment, modules, on_listed=entries.extend)
        else:
            environment = snapshot(self._client, environment, modules, local=self.is_private)
        self._copying = bool(environment.data)
        return self._in_working_folder(environment._replace(software=self._software))

    def _in_working_folder(self, environment: Environment) -> Environment:
        if self._working == environment.folder:
            return environment
        if self._copying and not any(is_within(self._working, top) for top in project_tops(environment)):
            problem = f"the script has changed folder to {self._working}, which is outside its project"
            raise InvalidRequest(f"{problem}\nHosts have only {environment.folder}. Call connect() again from here.")
        return environment._replace(working=self._working)

    def _with_software(self, environment: Environment) -> tuple[Environment, list[str]]:
        """See that the nodes can have this Python's packages, and add the user's own code that it can import."""
        python, sync = this_interpreter(), SyncOptions(self._around.sync, self._around.requirements)
        if (recipe := recipe_for(python, environment, sync, pickles=True)) != self._recipe:
            self._software, self._recipe = provide(self._client, recipe, environment, self._notify_once), recipe
        self._sites = tuple(each for each in recipe.landmarks if each.path in recipe.interpreter.path)
        tops = {name.partition(".")[0] for name, _ in self._ours} - {"__main__"}
        imported = (folder for top in sorted(tops) for folder in getattr(sys.modules.get(top), "__path__", ()))
        environment = environment._replace(roots=(*environment.roots, *imported))
        return with_own_code(environment, python, sync.mode)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


def notify(text: str) -> None:
    print(f"clusterctl: {text}", file=sys.stderr)

"""A job's environment is frozen when it is submitted. A Python client's follows what that has imported."""

import ast
import functools
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Protocol

from clusterctl.base.files import current_umask
from clusterctl.base.processes import PACKAGE
from clusterctl.client.api import Client
from clusterctl.client.inputs import snapshot
from clusterctl.client.options import Surroundings
from clusterctl.client.software import Wishes, provide, recipe_for, users_path, with_own_code
from clusterctl.environments.imports import Imports
from clusterctl.environments.installations import this_interpreter
from clusterctl.protocol.stored import NO_SYNC, SYNC, Environment, Recipe

if TYPE_CHECKING:
    from clusterctl.client.pickling import Packing


class Tracker(Protocol):
    """A tracker says which environment a client's next call has."""

    is_private: bool

    def varied(self, around: Surroundings) -> "Tracker": ...

    def note(self, packing: "Packing") -> bool: ...

    def current(self, idle: bool) -> Environment: ...


class EnvironmentTracker:
    """This takes a new snapshot whenever the client has imported or reloaded a module of the user's."""

    def __init__(
        self,
        client: Client,
        job: int,
        private: bool,
        initializer: bytes,
        around: Surroundings = Surroundings(),  # noqa: B008
    ) -> None:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        self._scripts = (
            [os.path.realpath(script)] if script and os.path.isfile(script) and not _installed(script) else []
        )
        threads = [f"{name}={value}" for name, value in os.environ.items() if name.endswith("_NUM_THREADS")]
        self._client = client
        self._job = job
        self.is_private = private
        self._base = Environment(
            os.getcwd(),
            variables=(*(threads if private else ()), *around.variables),
            sends=around.sends,
            eager=around.eager,
            umask=current_umask(),
            python="{}.{}".format(*sys.version_info),
            initializer=initializer,
            roots=tuple(map(os.path.dirname, self._scripts)),
        )
        self._environment: Environment | None = None
        self._copying = False
        self._module_count = 0
        self._seen: set[str] = set()
        # These are the user's own modules, each with the spec of its last load.
        self._ours: list[tuple[str, object]] = []
        self._reloads = 0
        self._warned = False
        self._notify_once = functools.cache(notify)  # A recipe may grow while its packages are still on their way.
        self._wishes = Wishes(around.sync, around.requirements)
        # A private cluster's nodes run in this very environment.
        self._provides = bool(around.requirements) or not (private or around.sync == NO_SYNC)
        self._imported: dict[str, bool] = {}  # Calls import these modules, surely or only perhaps.
        self._provided = -1  # `_imported` had this size at the last look.
        self._recipe: Recipe | None = None
        self._imports: Imports | None = None
        self._software = ""

    def varied(self, around: Surroundings) -> "EnvironmentTracker":
        """Make a tracker for the calls that have those further variables, files and packages."""
        tracker = EnvironmentTracker(self._client, self._job, self.is_private, self._base.initializer, around)
        tracker._imported = self._imported
        tracker._base = tracker._base._replace(folder=self._base.folder)
        tracker._warned = True
        return tracker

    def note(self, packing: "Packing") -> bool:
        """Learn what a pickled call imports, and say whether the environment may now lack something."""
        if packing.functions or not (packing.modules | packing.named).issubset(self._imported):
            for name, surely in packing.imports().items():
                self._imported.setdefault(name, surely)
        return self._provides and self._provided != len(self._imported)

    def current(self, idle: bool) -> Environment:
        """Give the same object for as long as nothing has changed. The client is `idle` between rounds of calls."""
        if self._environment is None or self._outdated(idle):
            environment = self._capture()
        elif self._provides and self._provided != len(self._imported):
            before, now = self._imports, self._provide()
            same_code = before and (before.code, before.binaries) == (now.code, now.binaries)
            environment = self._environment._replace(software=self._software) if same_code else self._capture()
        else:
            return self._environment
        if environment != self._environment:
            self._environment = environment
        return self._environment

    def _outdated(self, idle: bool) -> bool:
        if self._ours and self._reloaded():
            self._reloads += 1
            self._ours, self._seen, self._provided = [], set(), -1
            return True
        if len(sys.modules) != self._module_count and self._note_imports():
            return True
        # Between rounds of calls, the caller may have written files that the next round is to read.
        return self._copying and idle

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
        if "numpy" in modules:
            self._imported.setdefault("numpy", True)
        if not self._scripts:  # A notebook has no file to read. What it has imported may be in any value that it puts.
            for each in list(vars(modules["__main__"]).values()):
                if type(each) is ModuleType:
                    self._imported.setdefault(each.__name__, False)
        self._ours += [(name, modules[name].__spec__) for name in ours]
        self._provided = -1 if ours else self._provided
        return bool(ours)

    def _capture(self) -> Environment:
        self._note_imports()
        if not self._warned and (names := [name for script in self._scripts for name in _assigned_in_modules(script)]):
            self._warned = True
            problem = f"the script sets {', '.join(names)}, but calls see each module as its file has it"
            notify(f"{problem}. Pass the value, or set it in an initializer.")
        folders = (
            os.path.join(self._base.folder, entry) if entry else self._base.folder for entry in map(str, sys.path)
        )
        environment = self._base._replace(
            path=tuple(each for each in folders if self.is_private or not _installed(each))
        )
        if self._reloads:  # A module outside the project is in no snapshot, so only this gets it a new runner.
            environment = environment._replace(
                variables=(*environment.variables, f"CLUSTERCTL_RELOADS={self._reloads}")
            )
        modules: list[str] = []
        if self._provides:
            environment, modules = with_own_code(environment, self._provide())
        if self._client.address.is_remote:  # This comes first, so that whatever lands meanwhile is still on its way.
            environment = environment._replace(landed=self._client.deliveries.landed(self._job).serial)
        environment = snapshot(self._client, environment, [*self._scripts, *modules], local=self.is_private)
        self._copying = bool(environment.data)
        return environment._replace(software=self._software)

    def _provide(self) -> Imports:
        """See that the nodes can have all that the script and its calls import, if that is more than it was."""
        if self._imports is None or self._provided != len(self._imported):
            folders = [*self._base.roots, self._base.folder, *users_path(self._base.variables, self._base.folder)]
            imports = Imports(this_interpreter(), folders)
            for name, surely in self._imported.items():
                imports.add_module(name, surely)
            imports.add_scripts(self._scripts, ".*")
            # Were these to join the project only when a call uses them, that call would get a new runner.
            for top in sorted({name.partition(".")[0] for name, _ in self._ours} - {"__main__"}):
                imports.find_own(top)
            if self._wishes.mode == SYNC:
                imports.add_editable_projects()
            if (recipe := recipe_for(imports, self._wishes, pickles=True)) != self._recipe:
                self._software, self._recipe = provide(self._client.connection, recipe, self._notify_once), recipe
            self._imports, self._provided = imports, len(self._imported)
        return self._imports


def notify(text: str) -> None:
    print(f"clusterctl: {text}", file=sys.stderr)


_LIBRARY = os.path.dirname(os.__file__)


def _assigned_in_modules(script: str) -> list[str]:
    """Give the attributes of the user's own modules that the script's top level or its `main` assigns to."""
    modules = {name for name, each in vars(sys.modules["__main__"]).copy().items() if is_users(each)}
    return [target for target in _assigned(script) if target.partition(".")[0] in modules] if modules else []


@functools.cache
def _assigned(script: str) -> list[str]:
    """The script is parsed only once, though a client may look at its environment before each round of calls."""
    try:
        body = ast.parse(Path(script).read_bytes()).body
    except (OSError, SyntaxError, ValueError):  # It has been moved or edited since it started.
        return []
    nodes = (node for statement in body if getattr(statement, "name", "main") == "main" for node in ast.walk(statement))
    targets = (node for node in nodes if isinstance(node, ast.Attribute | ast.Subscript))
    stored = (ast.unparse(node).partition("[")[0] for node in targets if isinstance(node.ctx, ast.Store))
    return list(dict.fromkeys(stored))


def is_users(module: object) -> bool:
    names = module.__dict__ if type(module) is ModuleType else {}
    return "__spec__" in names and isinstance(file := names.get("__file__"), str) and not _installed(file)


def _installed(path: str) -> bool:
    tools = (_LIBRARY, PACKAGE, os.path.join(sys.prefix, "bin", ""))
    return path.startswith(tools) or "/site-packages" in path or "/dist-packages" in path or path.endswith(".zip")

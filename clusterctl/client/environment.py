"""The environment of a Python client's calls, which follows what the client itself has imported."""

import os
import sys
from types import ModuleType

from clusterctl.client.job import Job
from clusterctl.protocol.questions import Survey, Surveyed
from clusterctl.protocol.values import PYTHON
from clusterctl.protocol.work import Environment
from clusterctl.record.shelf import Shelf
from clusterctl.record.snapshots import Snapshots


class Surroundings:
    def __init__(self, job: Job, private: bool, initializer: bytes) -> None:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        self._scripts = (
            [os.path.realpath(script)] if script and os.path.isfile(script) and not _installed(script) else []
        )
        threads = [f"{name}={value}" for name, value in os.environ.items() if name.endswith("_NUM_THREADS")]
        self._job = job
        self._private = private
        self._snapshots = Snapshots(Shelf(job.folder.files))
        self._base = Environment(
            os.getcwd(),
            variables=tuple(threads) if private else (),
            python=PYTHON,
            initializer=initializer,
            roots=tuple(map(os.path.dirname, self._scripts)),
        )
        self._environment: Environment | None = None
        self._copying = False
        self._module_count = 0
        self._seen: set[str] = set()
        self._ours: list[tuple[ModuleType, object]] = []  # The project's modules, each with the spec of its last load.

    def current(self) -> Environment:
        """The same object for as long as nothing has changed."""
        if self._environment is None or self._outdated():
            environment = self._capture()
            if environment != self._environment:
                self._environment = environment
        assert self._environment is not None
        return self._environment

    def _outdated(self) -> bool:
        if len(sys.modules) != self._module_count and self._note_imports():
            return True
        for module, spec in self._ours:
            if module.__spec__ is not spec:  # It has been reloaded.
                return True
        # Between rounds of calls, the caller may have written files that the next round is to read.
        return self._copying and not self._job.pending

    def _note_imports(self) -> bool:
        """Whether any new module is the user's own."""
        modules = dict(sys.modules)
        fresh = [module for name, module in modules.items() if name not in self._seen and type(module) is ModuleType]
        self._module_count, self._seen = len(modules), set(modules)
        files = ((module, module.__dict__.get("__file__")) for module in fresh)
        ours = [module for module, file in files if isinstance(file, str) and not _installed(file)]
        self._ours += [(module, getattr(module, "__spec__", None)) for module in ours if hasattr(module, "__spec__")]
        return bool(ours)

    def _capture(self) -> Environment:
        self._note_imports()
        self._ours = [(module, module.__spec__) for module, _ in self._ours]
        folders = (
            os.path.join(self._base.folder, entry) if entry else self._base.folder for entry in map(str, sys.path)
        )
        environment = self._base._replace(path=tuple(each for each in folders if self._private or not _installed(each)))
        if not self._private:
            self._copying = bool(self._job.connection.ask(Survey(environment.folder), Surveyed).copying)
        try:
            environment = self._snapshots.with_code(environment, self._scripts)
            return self._snapshots.with_data(environment) if self._copying else environment
        except OSError as error:
            raise self._job.folder.unwritable(error) from None


_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + "/"
_LIBRARY = os.path.dirname(os.__file__)


def _installed(path: str) -> bool:
    tools = (_LIBRARY, _PACKAGE, os.path.join(sys.prefix, "bin", ""))
    return path.startswith(tools) or "/site-packages" in path or "/dist-packages" in path or path.endswith(".zip")

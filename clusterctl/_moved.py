"""Stored calls and pickled handles name our functions by the modules that held them in release 0.1.0."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "clusterctl.protocol.fields": "clusterctl.client.fields",
    "clusterctl.protocol.values": "clusterctl.data.values",
    "clusterctl.worker": "clusterctl.runner",
    "clusterctl.worker.collectives": "clusterctl.runner.collectives",
    "clusterctl.worker.context": "clusterctl.runner.context",
    "clusterctl.worker.failures": "clusterctl.runner.exceptions",
}


class MovedModules:
    """This import hook answers for an old name with the module that has its contents now."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])

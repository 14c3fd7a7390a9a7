"""Run functions and commands on a few machines. The names below are the whole API; every submodule is private."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clusterctl.errors import (
        ClusterError,
        ClusterUnavailable,
        HandleLost,
        HandleNotFound,
        InvalidRequest,
        OutputMismatch,
        PeerFailed,
        TaskError,
        TaskTimeout,
        WorkerLost,
    )
    from clusterctl.executor.call_files import Data
    from clusterctl.executor.cluster import Cluster, ClusterExecutor, connect, local
    from clusterctl.executor.handles import Handle, PerWorker
    from clusterctl.executor.residents import Actor
    from clusterctl.runner.collectives import all_gather, all_reduce, barrier, broadcast
    from clusterctl.runner.context import context, worker_index
    from clusterctl.runner.metrics import report

__version__ = "0.3.0"

__all__ = [
    "Actor",
    "Cluster",
    "ClusterError",
    "ClusterExecutor",
    "ClusterUnavailable",
    "Data",
    "Handle",
    "HandleLost",
    "HandleNotFound",
    "InvalidRequest",
    "OutputMismatch",
    "PeerFailed",
    "PerWorker",
    "TaskError",
    "TaskTimeout",
    "WorkerLost",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "connect",
    "context",
    "local",
    "report",
    "worker_index",
]

# Every daemon and command imports this package, so a name's module is loaded only when it is used.
_HOMES = {
    **dict.fromkeys(__all__, "errors"),
    **dict.fromkeys(["Cluster", "ClusterExecutor", "connect", "local"], "executor.cluster"),
    "Actor": "executor.residents",
    "Data": "executor.call_files",
    **dict.fromkeys(["Handle", "PerWorker"], "executor.handles"),
    **dict.fromkeys(["all_gather", "all_reduce", "barrier", "broadcast"], "runner.collectives"),
    **dict.fromkeys(["context", "worker_index"], "runner.context"),
    "report": "runner.metrics",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'clusterctl' has no attribute {name!r}")
        found = globals()[name] = getattr(import_module(f"clusterctl.{_HOMES[name]}"), name)
        return found

    def __dir__() -> list[str]:
        return __all__

    import_module("clusterctl.serialization.modules").watch(
        lambda: import_module("clusterctl.serialization.settings").sender
    )

"""The exceptions that clusterctl raises itself."""

from typing import TYPE_CHECKING


class ClusterError(Exception):
    """The base of every error that clusterctl raises itself."""


class ClusterUnavailable(ClusterError):
    """There is no such cluster, or it cannot be reached or cannot take the work."""


class TaskTimeout(ClusterError, TimeoutError):
    """An attempt ran past its `timeout`."""


class TaskError(ClusterError):
    """A task failed with an exception that could not travel."""


class PeerFailed(ClusterError):
    """Another rank of the gang failed, left, or called a different collective."""


class HandleLost(ClusterError):
    """No copy of the value is left, and it cannot be computed again."""


class HandleNotFound(ClusterError):
    """The handle never existed here, or its value was freed."""


class OutputMismatch(ClusterError):
    """A task's outputs are not the ones declared for it."""


class InvalidRequest(ClusterError, ValueError):
    """The usage or input was bad, so nothing ran. Lines after the first give the next step."""


if TYPE_CHECKING:
    from concurrent.futures.process import BrokenProcessPool

    class WorkerLost(ClusterError, BrokenProcessPool):
        """The class that is defined below, as type checkers see it."""

else:

    def __getattr__(name: str) -> type:
        """Define `WorkerLost` on first use, since its base would load multiprocessing into every daemon and command."""
        if name != "WorkerLost":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from concurrent.futures.process import BrokenProcessPool

        class WorkerLost(ClusterError, BrokenProcessPool):
            """The process or node running a task died, and the task has no attempts left."""

            __qualname__ = name

        return globals().setdefault(name, WorkerLost)

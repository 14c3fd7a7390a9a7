"""Turning a task's or the head's errors into the exceptions that a caller sees."""

from concurrent.futures import CancelledError

from clusterctl import errors
from clusterctl.protocol.ids import task_text
from clusterctl.protocol.stored import Error

_BY_KIND = {
    "crashed": "WorkerLost",
    "memory": "WorkerLost",
    "lost": "WorkerLost",
    "timeout": "TaskTimeout",
    "invalid": "InvalidRequest",
    "unavailable": "ClusterUnavailable",
}
_BY_TYPE = ("PeerFailed", "HandleLost", "HandleNotFound", "OutputMismatch")


class RemoteTraceback(Exception):
    """The cause of a task's exception, and shows where the task raised it."""

    def __str__(self) -> str:
        return f"\n{self.args[0]}"


def exception_for(error: Error, task: int = 0) -> BaseException:
    """Make the exception. It is unpickled only where the error is the outcome of `task`."""
    exception = _unpickled(error) if task and error.pickled else None
    if exception is None:
        exception = _own_exception(error)
    if error.traceback:
        exception.__cause__ = RemoteTraceback(error.traceback.rstrip())
    if task and error.task not in (0, task) and error.kind != "cancelled":
        where = f" on {error.node}" if error.node else ""
        exception.add_note(f"Task {task_text(task)} did not run: this comes from task {task_text(error.task)}{where}.")
    return exception


def _own_exception(error: Error) -> BaseException:
    message = error.message
    if error.node and error.kind in ("crashed", "memory", "timeout"):
        message = f"on {error.node}, {message}"  # It is stored without the node, so that equal causes can be grouped.
    name = error.type if error.type in _BY_TYPE else _BY_KIND.get(error.kind)
    if name:
        kind: type[BaseException] = getattr(errors, name)
        return kind(message)
    if error.kind == "cancelled":
        return CancelledError(message)
    return errors.TaskError(f"{error.type}: {error.message}")


def _unpickled(error: Error) -> BaseException | None:
    from clusterctl.serialization.unpickling import loads

    try:
        exception = loads(error.pickled)
    except Exception:
        return None
    return exception if isinstance(exception, BaseException) else None

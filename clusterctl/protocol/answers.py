"""The answers that any question may get: `Ok`, or an `Error`, which a handler raises as a `RequestError`."""

from typing import NamedTuple

from clusterctl.protocol.stored import Error


class Ok(NamedTuple):
    """The answer to a question that needs nothing more, or one text."""

    text: str = ""


class RequestError(Exception):
    """A refusal. It ends the work on a question, and its error is the answer."""

    def __init__(self, error: Error) -> None:
        super().__init__(error.message)
        self.error = error


def invalid(message: str, type: str = "InvalidRequest") -> RequestError:
    return RequestError(Error("invalid", type, message))


def unavailable(message: str) -> RequestError:
    return RequestError(Error("unavailable", "ClusterUnavailable", message))


def host_trouble(action: str, cause: Exception) -> Error:
    """Make the error for an attempt that never started, because its node's disk kept the node from doing that."""
    return Error("unavailable", "ClusterUnavailable", f"cannot {action}: {cause}", "node")

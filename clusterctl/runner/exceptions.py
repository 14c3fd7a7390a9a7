"""A task's exception becomes a structured error, whose traceback has only the user's frames."""

import itertools
import linecache
import os
import pickle
import re
import traceback

from clusterctl.base.limits import KIB, MIB
from clusterctl.base.processes import PACKAGE
from clusterctl.errors import ClusterUnavailable, InvalidRequest, OutputMismatch, PeerFailed
from clusterctl.protocol.stored import Error
from clusterctl.runner.context import current

_TEXT_CHARACTERS = 32 * KIB
_PICKLE_BYTES = 8 * MIB
# The code of a file that was edited after its job was submitted has this before its path.
_FROZEN_COPY = re.compile(r'(?<=File ")[^"]*/frozen/f-[0-9a-f]{40}(?=/)')
_KINDS: dict[type, str] = {InvalidRequest: "invalid", OutputMismatch: "invalid", ClusterUnavailable: "unavailable"}


class Failure(Exception):
    """Ends a task with an error that has been worked out already."""

    def __init__(self, error: Error) -> None:
        self.error = error


def error_for(exception: BaseException, importing: bool = False) -> Error:
    """Describe an exception. With `importing`, it means that the job's target is no good."""
    if isinstance(exception, Failure):
        return exception.error
    if isinstance(exception, PeerFailed) and isinstance(cause := exception.__dict__.get("_error"), Error):
        return cause
    name, frames = type(exception).__name__, _user_traceback(exception)
    try:
        message = _cut(str(exception))
    except Exception:
        message = "(its message cannot be shown)"
    if (kind := _KINDS.get(type(exception))) and not frames:
        return Error(kind, name, message, "runner")
    if importing:
        if isinstance(exception, SyntaxError):
            message = f"{exception.filename}, line {exception.lineno}: {exception.msg}"
        return Error("invalid", name, f"cannot import the target: {name}: {message}", "task", traceback=frames)
    return Error("raised", name, message, "task", traceback=frames, pickled=_pickled(exception))


def unpicklable(result: object, error: Exception) -> Exception:
    return pickle.PicklingError(f"the result, a {type(result).__name__}, cannot be pickled: {error}")


def _user_traceback(exception: BaseException) -> str:
    shown = traceback.TracebackException.from_exception(exception)
    parts = [shown]
    for part in parts:
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith((PACKAGE, "<frozen importlib"))]
        while part.stack and os.path.basename(os.path.dirname(part.stack[0].filename)) in ("asyncio", "importlib"):
            del part.stack[0]
        for place, frame in enumerate(part.stack):  # A script's code has its path at home, and its source in the copy.
            if not frame.line and (line := linecache.getline(current.root + frame.filename, frame.lineno or 0)):
                part.stack[place] = traceback.FrameSummary(frame.filename, frame.lineno, frame.name, line=line.strip())
        parts += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    if not shown.stack and not isinstance(exception, SyntaxError):
        return ""
    return _cut(_FROZEN_COPY.sub("", "".join(shown.format())))


def _cut(text: str) -> str:
    half = _TEXT_CHARACTERS // 2
    return text if len(text) <= _TEXT_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


def _pickled(exception: BaseException) -> bytes:
    """Pickle an exception, or return nothing if it would not come back as itself."""
    from clusterctl.serialization.pickler import dumps

    # A copy with the same message is best, but one that shows an object's address or a set's order may never have it.
    for exact, candidate in itertools.product((True, False), (exception, _Rebuilt(exception))):
        try:
            data = dumps(candidate)
            copy = pickle.loads(data)
            alike = type(copy) is type(exception) and (not exact or str(copy) == str(exception))
            if alike and len(data) <= _PICKLE_BYTES:
                return data
        except Exception:
            continue
    return b""


class _Rebuilt:
    """Pickles an exception without calling its `__init__`, whose parameters often differ from its `args`."""

    def __init__(self, exception: BaseException) -> None:
        self._exception = exception

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, (type(self._exception), self._exception.args, self._exception.__dict__)


def _rebuild(kind: type[BaseException], args: tuple[object, ...], state: dict[str, object]) -> BaseException:
    exception = kind.__new__(kind)
    exception.args = args
    exception.__dict__.update(state)
    return exception

"""What comes back from a task is unpickled without letting it change the caller's own classes.

A script's class travels by value, and cloudpickle would put the returning copy's attributes on the original. Its
methods would then see the script's globals as they were at some earlier `submit`, for good.
"""

import io
import pickle
import re
from collections.abc import Sequence
from typing import Any

_FILLER = "_class_setstate"
_MENTION = re.compile(_FILLER.encode())  # Unlike `in`, this searches a memory map too.
# Results, errors and calls that earlier releases stored name our classes and functions by these modules.
_RENAMED = {
    "clusterctl.client.call_files": "clusterctl.executor.call_files",
    "clusterctl.client.gradients": "clusterctl.executor.gradients",
    "clusterctl.protocol.fields": "clusterctl.client.fields",
    "clusterctl.worker.context": "clusterctl.runner.context",
    "clusterctl.worker.failures": "clusterctl.runner.exceptions",
}


def loads(data: Any, buffers: Sequence[Any] = ()) -> Any:
    if _MENTION.search(data):
        return _KeepingClasses(data, buffers).load()
    return load_stored(data, buffers)


def load_stored(data: Any, buffers: Sequence[Any] = ()) -> Any:
    """Unpickle what any release has stored."""
    try:
        return pickle.loads(data, buffers=buffers)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("clusterctl."):
            raise
    return _Renaming(io.BytesIO(data), buffers=buffers).load()


class _Renaming(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_RENAMED.get(module, module), name)


class _KeepingClasses(_Renaming):
    """An unpickler that gives no state to the classes that this process already has."""

    def __init__(self, data: Any, buffers: Sequence[Any]) -> None:
        from cloudpickle import cloudpickle

        super().__init__(io.BytesIO(data), buffers=buffers)
        with cloudpickle._DYNAMIC_CLASS_TRACKER_LOCK:
            self._present = list(cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)

    def find_class(self, module: str, name: str) -> Any:
        found, present = super().find_class(module, name), self._present
        if name != _FILLER or not module.startswith("cloudpickle"):
            return found
        return lambda kind, state: kind if kind in present else found(kind, state)

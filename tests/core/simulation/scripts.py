"""What stands in for a task's code and its values."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.codec import unpack
from clusterctl.protocol.ids import value_key
from clusterctl.protocol.model import PICKLE, RESIDENT, Value


class Script(NamedTuple):
    seconds: float = 0.001
    size: int = 0  # Of its first output, if that is too large to travel inline.
    raises: int = 0  # On this many of its starts.
    crashes: int = 0  # It kills its runner on this many.
    fails_on: Sequence[str] = ()  # Nodes where it always raises.


@functools.lru_cache(maxsize=1024)
def script_of(payload):
    return unpack(payload, Script)


def values_of(run, options, script):
    """Every run gives different values, and each says which task and run it came from."""
    values = []
    for output in range(options.outputs or 1):
        large = script.size and output % 2 == 0
        key = value_key(run.id, output) if large or options.resident else ""
        form = RESIDENT if options.resident else PICKLE
        values.append(Value(form, "int", script.size if large else 8, key=key, preview=f"{run.task} {run.id}"))
    return values


def origin(value):
    task, run = value.preview.split()
    return int(task), int(run)

"""A script stands in for a task's code, and says what a simulated runner does with it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.codec import unpack
from clusterctl.protocol.ids import value_key
from clusterctl.protocol.stored import PICKLE, RESIDENT, Options, Value


class Script(NamedTuple):
    """This is the payload of a simulated task."""

    seconds: float = 0.001
    size: int = 0  # If this is set, the first output is too large to travel inline.
    raises: int = 0  # It raises on this many of its starts.
    crashes: int = 0  # It kills its runner on this many.
    fails_on: Sequence[str] = ()  # It always raises on these nodes, and at once.
    lingers: float = 0.0  # A rank goes on for this many seconds after it has met the others.
    prints: bool = False  # It prints its attempt's id.
    delivers: bool = False  # It has an output file that must travel to the head.
    stubborn: bool = False  # It ignores interruptions.
    hangs: bool = False  # It keeps its runner from exiting.
    depth: int = 0  # Unless this is 0, it submits children that are like it but one less deep, and waits for them.
    children: int = 2
    child_options: Options = Options()
    child_seconds: float = 0.001
    forsakes: bool = False  # It returns without waiting for its children, or closing its client.
    resumes: float = 0.0  # It goes on for this many seconds after its children have ended.
    takes: int = 0  # It is killed if its memory is limited to fewer bytes than this.

    def child(self):
        return self._replace(seconds=self.child_seconds, raises=0, crashes=0, depth=self.depth - 1)


@functools.lru_cache(maxsize=1024)
def script_of(payload):
    return unpack(payload, Script)


def values_of(attempt, options, script):
    """Make values that differ for every attempt, and that say which task and attempt they came from."""
    values = []
    for output in range(options.outputs or 1):
        large = script.size and output % 2 == 0
        key = value_key(attempt.id, output) if large or options.resident else ""
        form = RESIDENT if options.resident else PICKLE
        values.append(Value(form, "int", script.size if large else 8, key=key, preview=f"{attempt.task} {attempt.id}"))
    return values


def origin(value):
    """Return the ids of the task and the attempt that made a value."""
    task, run = value.preview.split()
    return int(task), int(run)

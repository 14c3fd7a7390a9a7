"""A runner makes the calls of one chunk of a `map`, each as if it were a task of its own.

A chunk is an ordinary task, so the head and the node know nothing of its items. It ends early when its calls turn slow
or their results large, and the client submits what is left (`executor/mapping.py`). The loop in `run` is all that an
item costs, so it is one flat block, and leaves small results to be pickled together at the end.
"""

import functools
import math
import os
import pickle
import sys
import time
from collections.abc import Callable
from types import CoroutineType
from typing import Any

from clusterctl.base.limits import BATCH_BYTES, CHUNK_SECONDS
from clusterctl.data.chunks import Results, Rows
from clusterctl.data.values import npy_bytes
from clusterctl.protocol.stored import Error
from clusterctl.runner.context import current
from clusterctl.runner.exceptions import error_for, unpicklable
from clusterctl.serialization import paths
from clusterctl.serialization.pickler import dumps

_SMALL = frozenset((type(None), bool, int, float))


def run(function: Callable[..., Any], rows: Rows, is_timed: bool, awaited: Callable[[Any], object]) -> bytes:
    """Go on after an error, but leave the rest to the client once the calls prove slow or their results large."""
    values: list[Any] = []
    others: dict[int, bytes | Error] = {}
    clock, room, folder_changes = time.perf_counter, BATCH_BYTES, _folder_changes()
    deadline = (began := clock()) + (CHUNK_SECONDS if is_timed else math.inf)
    folder, current.chunk = os.getcwd(), values
    try:
        for args in rows.arguments():
            try:
                if folder_changes:
                    os.chdir(folder)
                    folder_changes.clear()
                if type(result := function(*args)) is str:
                    room -= len(result)
                elif type(result) not in _SMALL:
                    others[len(values)] = data = _encoded(awaited(result) if type(result) is CoroutineType else result)
                    result, room = None, room - len(data)
            except BaseException as exception:
                result, others[len(values)] = None, error_for(exception)
            values.append(result)
            if clock() > deadline or room < 0:
                break
    finally:
        current.chunk = None
    return pickle.dumps(Results(values, others, clock() - began), 5)


def _encoded(result: object) -> bytes:
    try:
        return npy_bytes(result) or paths.leaving(dumps(result))
    except Exception as error:
        raise unpicklable(result, error) from None


@functools.cache
def _folder_changes() -> set[str]:
    """Give a set that is filled whenever Python code changes folder. Looking at it costs no system call."""
    changes: set[str] = set()
    sys.addaudithook(lambda event, _: changes.add(event) if event == "os.chdir" else None)
    return changes

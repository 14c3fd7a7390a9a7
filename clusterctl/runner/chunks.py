"""A runner makes the calls of one chunk of a `map`, each as if it were a task of its own."""

import os
import pickle
import time
from collections.abc import Callable
from types import CoroutineType
from typing import Any

from clusterctl.base.limits import BATCH_BYTES, CHUNK_SECONDS
from clusterctl.data.chunks import Results, Rows
from clusterctl.data.values import npy_bytes
from clusterctl.protocol.stored import Error
from clusterctl.runner.audit import folder_changes
from clusterctl.runner.context import current
from clusterctl.runner.exceptions import error_for, unpicklable
from clusterctl.serialization.pickler import dumps

__all__ = ["Rows", "run"]
_SMALL = frozenset((type(None), bool, int, float))


def run(function: Callable[..., Any], rows: Rows, awaited: Callable[[Any], object]) -> bytes:
    """Go on after an error, but leave the rest to the client once the calls prove slow or their results large."""
    values: list[Any] = []
    others: dict[int, bytes | Error] = {}
    clock, room, moved = time.perf_counter, BATCH_BYTES, folder_changes()
    deadline = (began := clock()) + CHUNK_SECONDS
    folder, current.chunk = os.getcwd(), values
    try:
        for args in rows.arguments():
            try:
                if moved:
                    os.chdir(folder)
                    moved.clear()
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
        return npy_bytes(result) or dumps(result)
    except Exception as error:
        raise unpicklable(result, error) from None

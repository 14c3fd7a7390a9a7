"""Running Dask's graphs as calls, and keeping its shuffles right on nodes that share no disk.

Without a `distributed` client, Dask shuffles through files in each process's temporary folder. Over several hosts that
loses rows in silence, and an attempt that runs twice repeats them.
"""

import operator
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib import import_module
from typing import Any

from clusterctl import Handle, InvalidRequest

_METHOD = "dataframe.shuffle.method"
_OLDEST = "2024.11.2"


def shuffle_through_tasks() -> None:
    """Change Dask's default, if the program uses Dask and has not chosen a method itself."""
    if (config := sys.modules.get("dask.config")) and not config.get(_METHOD, None):
        config.set({_METHOD: "tasks"})


def shuffles_through_disk(modules: Collection[str]) -> bool:
    """Say whether a call with objects of those modules belongs to a graph that was planned with files."""
    return "partd.file" in modules


def compute(
    graph: Any, keys: Any, submit: Callable[..., Handle[Any]], cancel: Callable[[Iterable[Handle[Any]]], object]
) -> Any:
    """Make a call of each task that the keys need, in Dask's own order, and fetch only the values of the keys."""
    core, ordering, local = (import_module(f"dask.{name}") for name in ("core", "order", "local"))
    if not hasattr(local, "convert_legacy_graph"):
        problem = f"Dask {import_module('dask').__version__} is too old: clusterctl needs {_OLDEST} or newer"
        raise InvalidRequest(f"{problem}\nUpgrade it with `pip install 'dask>={_OLDEST}'`.")
    wanted = list(core.flatten([keys]))
    tasks = _needed(local.convert_legacy_graph(graph if isinstance(graph, Mapping) else graph.__dask_graph__()), wanted)
    uses = Counter([*wanted, *(key for task in tasks.values() for key in task.dependencies)])
    held: dict[Any, Handle[Any]] = {}
    submitted: weakref.WeakSet[Handle[Any]] = weakref.WeakSet()
    token = {os.urandom(16): None}  # Its pure calls must not be taken for those of another run of the graph.
    try:
        for key in sorted(tasks, key=ordering.order(tasks).__getitem__):
            inputs = {each: held[each] for each in tasks[key].dependencies}
            submitted.add(held.setdefault(key, submit(operator.call, tasks[key], inputs | token)))
            for each in list(inputs):  # A value is freed once its handle is, and its last reader has ended.
                uses[each] -= 1
                if not uses[each]:
                    del held[each], inputs[each]
        return local.nested_get(keys, {key: held[key].result() for key in wanted})
    finally:
        cancel(submitted)


def _needed(tasks: Mapping[Any, Any], keys: Iterable[Any]) -> dict[Any, Any]:
    needed, unvisited = {}, list(keys)
    while unvisited:
        if (key := unvisited.pop()) not in needed:
            needed[key] = tasks[key]
            unvisited += tasks[key].dependencies
    return needed

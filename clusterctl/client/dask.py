"""This keeps Dask's shuffles right on nodes that share no disk.

Without a `distributed` client, Dask shuffles through files in each process's temporary folder. Over several hosts that
loses rows in silence, and an attempt that runs twice repeats them.
"""

import sys
from collections.abc import Collection

_METHOD = "dataframe.shuffle.method"


def shuffle_through_tasks() -> None:
    """Change Dask's default, if the program uses Dask and has not chosen a method itself."""
    if (config := sys.modules.get("dask.config")) and not config.get(_METHOD, None):
        config.set({_METHOD: "tasks"})


def shuffles_through_disk(modules: Collection[str]) -> bool:
    """Say whether a call with objects of those modules belongs to a graph that was planned with files."""
    return "partd.file" in modules

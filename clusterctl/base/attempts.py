"""Code inside a task learns through this module where it runs, and when its attempt ends."""

import json
import os
from collections.abc import Callable

_NODE = "CLUSTERCTL_NODE_FOLDER"
_CHOICE = "CLUSTERCTL_NODE_CHOICE"
RUNNER = "CLUSTERCTL_RUNNER"  # This variable holds the process id of the runner.

# A runner calls each of these once, when the attempt that it is in ends.
on_end: set[Callable[[], object]] = set()


def announce_node(folder: str) -> None:
    """Tell all that this process starts where the node's folder is."""
    os.environ.update({_NODE: folder, _CHOICE: _choice()})


def node_folder() -> str:
    """Give the folder of the node whose task this process belongs to, if it belongs to one."""
    return os.environ.get(_NODE, "") if RUNNER in os.environ else ""


def pipe_path(node: str, name: object) -> str:
    """Give the path of one of a node's named pipes. A runner's process id names the one for its tasks' metrics."""
    return f"{node}/scratch/pipes/{name}"


def terminal_paths(node: str, terminal: str) -> list[str]:
    """Give the paths of a terminal's stdin, stdout and stderr."""
    return [pipe_path(node, f"{terminal}.{stream}") for stream in range(3)]


def chooses_a_cluster() -> bool:
    """Say whether the task or its job has set one of the variables that name a cluster."""
    return os.environ.get(_CHOICE) != _choice()


def _choice() -> str:
    return json.dumps([os.environ.get(name) for name in ("CLUSTERCTL_HOME", "CLUSTERCTL_CLUSTER")])


def has_rewritten_code() -> bool:
    """Say whether the job has itself written a file of its frozen code, as `runner/frozen` notes in this file."""
    return os.path.exists(os.environ.get("CLUSTERCTL_REWRITTEN", ""))


def end() -> None:
    while on_end:
        on_end.pop()()

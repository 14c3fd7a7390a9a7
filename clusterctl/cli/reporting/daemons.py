"""A node or the head as the command line reports it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.cli.reporting.lookup import Lookup
from clusterctl.launch.clusters import ClusterFolder
from clusterctl.protocol.questions import NodeStatus, Notice
from clusterctl.protocol.work import HEAD


class Daemon(NamedTuple):
    """A node or the head."""

    name: str
    state: str  # A node's own, or down or removed.
    reason: str
    pid: int | None
    restarts: int
    log: Path
    history: Sequence[Notice]
    status: NodeStatus | None = None


def log_path(folder: ClusterFolder, name: str) -> Path:
    return folder.head_log if name == HEAD else folder.node(name) / "node.log"


def daemon(lookup: Lookup, name: str) -> Daemon:
    folder, status = lookup.folder, lookup.status()
    log = log_path(folder, name)
    history = [notice for notice in lookup.record.notices() if notice.subject == name]
    if status is None:
        unknown = folder.head() or (name != HEAD and any(member.name == name for member in lookup.config.members))
        reason = "the head does not answer" if folder.head() else str(folder.absence())
        return Daemon(name, "unknown" if unknown else "down", reason, None, 0, log, history)
    if name == HEAD:
        return Daemon(name, "degraded" if status.trouble else "healthy", status.trouble, status.pid, 0, log, history)
    for node in status.nodes:
        if node.name == name:
            return Daemon(name, node.state, node.reason, node.pid, node.restarts, log, history, node)
    return Daemon(name, "removed", "it is no longer a member", None, 0, log, history)

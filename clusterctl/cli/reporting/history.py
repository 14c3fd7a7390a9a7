"""What has happened to a task, a node or the head, in words."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.cli.reporting.lookup import Lookup
from clusterctl.cli.reporting.results import error_text
from clusterctl.core.rows import CRASHED, ERRED, RECOMPUTED, STRANDED, VALUE_LOST, Event
from clusterctl.protocol.questions import NodeStatus, Notice
from clusterctl.protocol.work import HEAD

_EVENTS = {
    ERRED: "ran again after it failed on {}",
    CRASHED: "ran again after its process died on {}",
    STRANDED: "ran again after its node {} was lost",
    VALUE_LOST: "its value was lost with {}",
    RECOMPUTED: "ran again because its value was needed",
}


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


def clock(at: float) -> str:
    today = time.localtime(at)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if today else "%Y-%m-%d %H:%M", time.localtime(at))


def event_text(event: Event) -> str:
    return _EVENTS[event.what].format(event.node) + (f": {error_text(event.error)}" if event.error else "")


def daemon(lookup: Lookup, name: str) -> Daemon:
    folder, status = lookup.folder, lookup.status()
    log = folder.head_log if name == HEAD else folder.node(name) / "node.log"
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

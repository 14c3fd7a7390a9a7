"""This is a node or the head as `why` and `inspect` report it."""

from typing import NamedTuple

from clusterctl.client.api import Client
from clusterctl.protocol.client import DaemonRecord, NodeStatus
from clusterctl.protocol.stored import HEAD


class Daemon(NamedTuple):
    """This joins what the record has on a daemon to how it is now."""

    record: DaemonRecord
    state: str  # It is a node's own, or else down, unknown or removed.
    reason: str
    pid: int | None = None
    status: NodeStatus | None = None


def describe_daemon(client: Client, name: str) -> Daemon:
    record, status = client.daemon(name), client.status()
    if status is None and client.address.has_head():
        return Daemon(record, "unknown", "the head does not answer")
    if status is None:
        return Daemon(record, "unknown" if record.member else "down", str(client.address.absence()))
    if name == HEAD:
        return Daemon(record, "degraded" if status.trouble else "healthy", status.trouble, status.pid)
    for node in status.nodes:
        if node.name == name:
            return Daemon(record, node.state, node.reason, node.pid, node)
    return Daemon(record, "removed", "it is no longer a member")

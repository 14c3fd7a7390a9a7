"""A client inside a task reaches the head as its node does, and with that node's key."""

import contextlib
import os
from pathlib import Path

from clusterctl.base import attempts
from clusterctl.client.address import HeadAddress
from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.folders import ClusterFolder, NodeFolder
from clusterctl.protocol.client import FindParent
from clusterctl.transport import sockets
from clusterctl.transport.loop import EventLoop, Socket


class TaskAddress(HeadAddress):
    """The head's address as the node of the running task has it."""

    trouble = "its node is waiting for it too"  # So a silent head is waited for as long as the task lasts.

    def __init__(self, node_folder: str, name: str | None) -> None:
        self.node_folder = Path(node_folder)
        self.node = NodeFolder.read_config(self.node_folder)
        self.name, self.folder = name or "", None
        self.in_task = FindParent(self.node.name, int(os.environ[attempts.RUNNER]))

    @classmethod
    def find(cls, name: str | None = None) -> "TaskAddress | None":
        """Give the address of the task's own cluster, if this process is in a task and the name can mean that."""
        if not (folder := attempts.node_folder()) or ":" in (name or ""):
            return None
        address = cls(folder, name)
        if name is None:
            return None if attempts.chooses_a_cluster() else address
        with contextlib.suppress(ClusterUnavailable):
            return address if ClusterFolder.named(name).config().id == address.node.cluster else None
        return None if address.node.head_folder else address  # Only the head knows the name, and will be asked.

    def dial(self, loop: EventLoop, identity: bytes) -> Socket:
        with contextlib.suppress(OSError, ValueError):  # A new tunnel has a new port.
            self.node = NodeFolder.read_config(self.node_folder)
        keys = sockets.Keys(self.node.public_key, self.node.secret_key)
        return sockets.dial(loop, self.node.head, identity, keys, self.node.head_key)

    def has_head(self) -> bool:
        return True

"""Where a cluster's head is: on this machine, where its state folder tells, or at the end of a tunnel."""

import os
import time
from typing import TYPE_CHECKING, Any

from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.folders import (
    ClusterConfig,
    ClusterFolder,
    chosen_name,
    head_address,
    home,
    owns_sockets,
)
from clusterctl.protocol.client import FindParent
from clusterctl.protocol.codec import unpack
from clusterctl.transport import sockets
from clusterctl.transport.loop import EventLoop, Socket

if TYPE_CHECKING:
    from clusterctl.launch.remote_head import RemoteHead

# This private variable names the head's socket for a client that cannot see the state folder.
SOCKET_VARIABLE = "CLUSTERCTL_HEAD_SOCKET"
# A head on another machine that has answered is taken to be there for this long.
_TRUST_SECONDS = 3.0


class HeadAddress:
    """Where a cluster's head is. Its state folder tells that, unless the socket itself is given."""

    is_remote = False
    trouble = ""  # This says why the head's machine is out of reach, while it is.
    in_task: FindParent | None = None  # A client in a task of this cluster asks this before it opens its job.

    def __init__(self, folder: ClusterFolder, socket: str = "") -> None:
        self.name = folder.name
        self.folder = None if socket else folder
        self._socket = socket

    @classmethod
    def named(cls, name: str | None = None) -> "HeadAddress":
        name = chosen_name(name)
        if ":" in name or os.path.exists(home() / "remotes") or not os.path.exists(home() / "clusters" / name):
            from clusterctl.launch.remote_head import RemoteHead

            if remote := RemoteHead.find(name):
                return RemoteAddress(name, remote)
        return HeadAddress(ClusterFolder.named(name), os.environ.get(SOCKET_VARIABLE, ""))

    def endpoint(self) -> str:
        if self.folder is None:
            return f"ipc://{self._socket}"
        config = self.folder.config()
        return head_address(config) if owns_sockets(config) else "ipc:///dev/null/"

    def dial(self, loop: EventLoop, identity: bytes) -> Socket:
        return sockets.dial(loop, self.endpoint(), identity)

    def check_exists(self) -> None:
        """Raise if there is no such cluster, not even one that is down, or if it is not ours to use."""
        if self.folder:
            self.folder.check_here()
            self.folder.check_release()

    def has_head(self) -> bool:
        return self.folder.head() is not None if self.folder else os.path.exists(self._socket)

    def is_restarting(self) -> bool:
        return bool(self.folder and self.folder.watchdog())

    def is_resumable(self) -> bool:
        """Say whether a head that is not running could come back to the same nodes."""
        config = self.folder.config() if self.folder else None
        return bool(config and config.members and not config.owner)

    def absence(self) -> ClusterUnavailable:
        """Make the error for someone who needs the head, when there is none."""
        return self.folder.absence() if self.folder else ClusterUnavailable(f"there is no head at {self._socket}")


def config_in(answer: dict[str, Any]) -> ClusterConfig:
    """Read the configuration in an answer from the head's machine."""
    return unpack(bytes.fromhex(answer["config"]), ClusterConfig)


class RemoteAddress(HeadAddress):
    """The address of a head on another machine. Looking for the head opens the tunnel to it."""

    is_remote = True

    def __init__(self, name: str, remote: "RemoteHead") -> None:
        from clusterctl.launch.remote_head import Tunnel

        self.name, self.folder, self.tunnel = name, None, Tunnel(remote)
        self._socket = str(self.tunnel.socket)
        self._absence: ClusterUnavailable | None = None
        self._trusted_until = 0.0

    def config(self) -> ClusterConfig:
        """Ask the far end what the cluster has been asked for."""
        return config_in(self.tunnel.ask("describe"))

    def check_exists(self) -> None:
        from clusterctl.launch.remote_head import Resumable

        if not self.has_head() and not isinstance(self._absence, Resumable):
            raise self.absence()

    def has_head(self) -> bool:
        from clusterctl.launch.remote_head import OutOfReach

        if time.monotonic() >= self._trusted_until:
            try:
                self.tunnel.open()
                self._absence, self._trusted_until = None, time.monotonic() + _TRUST_SECONDS
            except ClusterUnavailable as absence:
                self._absence = absence
            self.trouble = str(self._absence) if isinstance(self._absence, OutOfReach) else ""
        return self._absence is None

    def is_restarting(self) -> bool:
        from clusterctl.launch.remote_head import Resumable

        return isinstance(self._absence, Resumable) and self._absence.is_restarting

    def is_resumable(self) -> bool:
        from clusterctl.launch.remote_head import OutOfReach, Resumable

        return isinstance(self._absence, OutOfReach | Resumable)

    def absence(self) -> ClusterUnavailable:
        return ClusterUnavailable(str(self._absence or f"the head of cluster {self.name} does not answer"))

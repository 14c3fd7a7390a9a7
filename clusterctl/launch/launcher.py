"""What the head asks of each way to start a node."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.folders import NodeConfig


class LaunchError(ClusterUnavailable):
    """A stage of reaching a host failed. The message has the failing tool's own words."""

    def __init__(self, stage: str, words: str) -> None:
        super().__init__(f"{stage}: {words}")


class Stage(str):
    """A launcher reports this as it begins each stage of starting a node."""

    text: str  # This is for people to read.
    pending: bool  # The node waits in Slurm's queue, so its silence is no sign of trouble.

    def __new__(cls, text: str, pending: bool = False) -> "Stage":
        stage = super().__new__(cls, text)
        stage.text, stage.pending = text, pending
        return stage


class Attachment(NamedTuple):
    """What a launcher needs from the head."""

    config: NodeConfig  # The launcher fills in the fields that depend on the host.
    listen: Callable[[bool], int]  # Gives the head's TCP port: on loopback, or with True on every interface.
    progress: Callable[[Stage], None]  # Reports the stage just begun, or the reason for waiting.
    replace: bool  # A node that is already running is hung: end it and start another.


class Ended(NamedTuple):
    reason: str
    exited: bool  # The node is known to be gone, rather than merely out of reach.


class Launcher(Protocol):
    """Looks after one node. Every method may block; the head calls them from that node's own thread."""

    def attach(self, attachment: Attachment) -> None:
        """Make sure that the node runs and knows where the head is. Safe to repeat. Raises `LaunchError`."""

    def watch(self) -> Ended:
        """After `attach`, wait until the node exits, the way to it is lost, or `interrupt` is called."""

    def interrupt(self) -> None:
        """From another thread, make an `attach` or `watch` in progress return soon. The node is left alone."""

    def stop(self) -> None:
        """End the node and all that it started, and verify that. Needs no earlier `attach`. Raises `LaunchError`."""

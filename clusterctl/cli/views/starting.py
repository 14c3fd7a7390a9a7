"""Each node's progress while `up` or `run` brings a cluster up."""

import os
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING

from clusterctl.admin.lifecycle import GIVEN_UP, PRESENT, ClusterRequest, bring_up
from clusterctl.base.units import format_duration
from clusterctl.cli.views import terminal
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.client import NodeStatus, Status
from clusterctl.protocol.stored import NodeSpec

if TYPE_CHECKING:
    from rich.text import Text

    from clusterctl.admin.remote_lifecycle import RemoteCluster

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAME_SECONDS = 0.1
# Each standing has a mark and its colour. The one that matters most comes first.
_MARKS = {"failed": ("✗", "red"), "starting": ("…", "cyan"), "ready": ("✓", "green")}


def start(cluster: "ClusterFolder | RemoteCluster", request: ClusterRequest) -> Status:
    """Bring the cluster up with a line for each node on stderr. A private local one is too quick to need any."""
    if isinstance(cluster, ClusterFolder) and request.private and all(spec.kind == "local" for spec in request.members):
        return bring_up(cluster, request)
    names = {spec.name for spec in request.members}
    lines = _LiveLines() if terminal.is_terminal(sys.stderr) else _PlainLines()
    nodes: list[NodeStatus] = []

    def progress(status: Status) -> None:
        nodes[:] = [node for node in status.nodes if node.name in names]
        lines.show(nodes)

    def prompting(member: NodeSpec) -> None:
        lines.show(nodes, last=True)
        terminal.notice(f"{member.name}: logging in again, so that ssh can ask you")

    try:
        if not isinstance(cluster, ClusterFolder):
            return cluster.bring_up(request, progress)
        return bring_up(cluster, request, progress, prompting if os.isatty(0) and os.isatty(2) else None)
    finally:
        lines.show(nodes, last=True)


def _standing(node: NodeStatus) -> tuple[str, str]:
    """Return whether the node is ready, failed or starting, and the words to go with that."""
    reason = terminal.one_line(node.cause.partition("\n")[0])
    if node.state in PRESENT:
        state = "ready" if node.state == "healthy" else node.state
        return "ready", f"{state}, {terminal.counted(len(node.workers), 'worker')}, Python {node.python}"
    if node.failures or node.state == GIVEN_UP:
        return "failed", f"failed: {reason}"
    return "starting", reason or "starting"


class _PlainLines:
    """Lines for a log: one whenever a node gets further."""

    def __init__(self) -> None:
        self._said: set[tuple[str, str]] = set()
        self._latest: dict[str, str] = {}

    def show(self, nodes: list[NodeStatus], last: bool = False) -> None:
        for node in nodes:
            standing, words = _standing(node)
            is_news = self._latest.get(node.name) != words if last else (node.name, words) not in self._said
            if is_news and (standing != "starting" or node.kind != "local"):
                self._latest[node.name] = words
                self._said.add((node.name, words))
                terminal.notice(f"{node.name}: {words}")


class _LiveLines:
    """Lines for a terminal: one for each node, redrawn in place."""

    def __init__(self) -> None:
        from rich.live import Live

        self._live = Live(console=terminal.console(sys.stderr), auto_refresh=False, redirect_stdout=False)
        self._began = time.monotonic()
        self._frame = -1
        self._took: dict[str, float] = {}

    def show(self, nodes: list[NodeStatus], last: bool = False) -> None:
        elapsed = time.monotonic() - self._began
        frame = int(elapsed / _FRAME_SECONDS)
        if nodes and (frame != self._frame or last):
            self._frame = frame
            self._live.start()
            self._live.update(self._lines(nodes, elapsed, last), refresh=True)
        if last:
            self._live.stop()

    def _lines(self, nodes: list[NodeStatus], elapsed: float, last: bool) -> "Text":
        from rich.text import Text

        # The cursor cannot go back to a line that has scrolled away, so the nodes that are ready make way.
        room = max(2, self._live.console.height - 2)
        if len(nodes) > room:
            nodes = sorted(nodes, key=lambda node: list(_MARKS).index(_standing(node)[0]))
        margin = max(terminal.width(node.name) for node in nodes)
        lines = []
        for node in nodes:
            standing, words = _standing(node)
            mark, colour = _MARKS[standing]
            seconds = elapsed if standing == "starting" else self._took.setdefault(node.name, elapsed)
            if standing == "starting" and not last:
                mark = _SPINNER[self._frame % len(_SPINNER)]
            lines.append(
                Text.assemble((mark, colour), f" {node.name:{margin}}  {format_duration(seconds):>5}  {words}")
            )
        if len(lines) > room:
            rest = Counter(_standing(node)[0] for node in nodes[room - 1 :])
            lines[room - 1 :] = [Text("  and " + ", ".join(f"{count} {standing}" for standing, count in rest.items()))]
        return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)

"""Bringing a cluster up in plain sight, for `up` and `run`."""

import os
import sys
import time
from collections import Counter

from clusterctl.base.units import format_duration
from clusterctl.cli.views import terminal
from clusterctl.client.lifecycle import ClusterRequest, bring_up
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.client import NodeStatus, Status

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAME_SECONDS = 0.1
_MARKS = {"ready": ("✓", 32), "failed": ("✗", 31)}  # With their ANSI colours.


def start(folder: ClusterFolder, wish: ClusterRequest) -> Status:
    """Shows a line for each node on stderr, unless they are all local and private, which takes a moment."""
    if wish.private and all(member.kind == "local" for member in wish.members):
        return bring_up(folder, wish)
    names = {member.name for member in wish.members}
    lines = _LiveLines() if terminal.is_terminal(sys.stderr) else _PlainLines()
    nodes: list[NodeStatus] = []

    def progress(status: Status) -> None:
        nodes[:] = [node for node in status.nodes if node.name in names]
        lines.show(nodes)

    try:
        return bring_up(folder, wish, progress)
    finally:
        lines.show(nodes, last=True)


def _standing(node: NodeStatus) -> tuple[str, str]:
    """Whether it is ready, failed or starting, and the words to go with that."""
    reason = terminal.one_line(node.reason.removeprefix("never joined: ").partition("\n")[0])
    if node.state in ("healthy", "quarantined", "draining"):
        state = "ready" if node.state == "healthy" else node.state
        return "ready", f"{state}, {terminal.counted(len(node.workers), 'worker')}, Python {node.python}"
    return ("failed", f"failed: {reason}") if node.failures else ("starting", reason or "starting")


class _PlainLines:
    """For a log: a line whenever a node gets further."""

    def __init__(self) -> None:
        self._said: set[tuple[str, str]] = set()

    def show(self, nodes: list[NodeStatus], last: bool = False) -> None:
        for node in nodes:
            standing, words = _standing(node)
            if (node.name, words) not in self._said and (standing != "starting" or node.kind != "local"):
                self._said.add((node.name, words))
                terminal.notice(f"{node.name}: {words}")


class _LiveLines:
    """For a terminal: a line for each node, redrawn in place."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._frame = -1
        self._height = 0
        self._took: dict[str, float] = {}

    def show(self, nodes: list[NodeStatus], last: bool = False) -> None:
        elapsed = time.monotonic() - self._began
        frame = int(elapsed / _FRAME_SECONDS)
        if not nodes or (frame == self._frame and not last):
            return
        self._frame = frame
        columns, rows = terminal.size(sys.stderr)
        # The cursor cannot go back to a line that has scrolled away, so those that are ready make way.
        room = max(2, rows - 2)
        if len(nodes) > room:
            nodes = sorted(nodes, key=lambda node: ["failed", "starting", "ready"].index(_standing(node)[0]))
        margin = max(terminal.width(node.name) for node in nodes)
        lines = [self._line(node, margin, columns - 1, elapsed, last) for node in nodes]
        if len(lines) > room:
            rest = Counter(_standing(node)[0] for node in nodes[room - 1 :])
            lines[room - 1 :] = ["  and " + ", ".join(f"{count} {standing}" for standing, count in rest.items())]
        back = f"\x1b[{self._height}A" if self._height else ""
        sys.stderr.write(back + "".join(f"\r{line}\x1b[K\n" for line in lines))
        sys.stderr.flush()
        self._height = len(lines)

    def _line(self, node: NodeStatus, margin: int, columns: int, elapsed: float, last: bool) -> str:
        standing, words = _standing(node)
        if standing != "starting":
            elapsed = self._took.setdefault(node.name, elapsed)
        mark, colour = _MARKS.get(standing, ("…" if last else _SPINNER[self._frame % len(_SPINNER)], 36))
        if not os.environ.get("NO_COLOR"):
            mark = f"\x1b[{colour}m{mark}\x1b[0m"
        return mark + terminal.clipped(f" {node.name:{margin}}  {format_duration(elapsed):>5}  {words}", columns - 1)

"""The dashboard: sharing out a screen of any size among the ring, the nodes, the jobs and recent events."""

import time
from collections import deque

from rich.console import Group
from rich.text import Text

from clusterctl.cli.operating import health, panels
from clusterctl.cli.operating.gauges import badge, plain, sparkline
from clusterctl.cli.operating.ringview import ring_lines
from clusterctl.cli.wording import clock
from clusterctl.protocol.questions import Status

_RATES_KEPT = 20
# Rows that jobs and events get however many nodes there are.
_FAIR_ROWS = 3


class Dashboard:
    def __init__(self, cluster: str) -> None:
        self.cluster = cluster
        self.scroll = 0  # Nodes that are off the top of their list.
        self._status: Status | None = None  # The last that was seen.
        self._absence = ""
        self._rates: deque[float] = deque(maxlen=_RATES_KEPT)

    def see(self, status: Status) -> None:
        if not self._status or status.now - self._status.now > 0.25:  # A key brings a look forward.
            self._rates.append(status.tasks_per_second)
        self._status, self._absence = status, ""

    def miss(self, why: str) -> None:
        self._absence = why

    def frame(self, width: int, height: int) -> Group:
        top = self._top(width)
        body, hint = self._body(self._status, width, height - len(top) - 1) if self._status else ([], "")
        if self._absence:
            body = [Text(line.plain, "dim") for line in body]
        lines = [*top, *body, *[Text()] * height][: height - 1]
        lines.append(_spread(Text(f"q quit{hint}", "dim"), Text(time.strftime("%H:%M:%S"), "dim"), width))
        for line in lines:
            line.truncate(width, overflow="ellipsis")
            line.no_wrap = True
        return Group(*lines)

    def _top(self, width: int) -> list[Text]:
        status = self._status
        title = Text.assemble(("clusterctl ", "dim"), (self.cluster, "bold"), "  ")
        if self._absence or not status:
            problem, _, advice = self._absence.partition("\n")
            stale = f"  Below is how it was at {clock(status.now)}." if status else ""
            return [title + badge("no head") + "  " + plain(problem), plain(advice, "yellow") + Text(stale, "dim")]
        busy, workers = health.occupancy(status.nodes)
        left = title + badge(health.state(status)) + f"  {busy:,}/{workers:,} workers busy"
        rate = status.tasks_per_second
        right = Text(f" {rate:,.{0 if rate >= 100 else 1}f} tasks/s")
        if (room := width - len(left) - len(right) - 2) > 0:
            peak = max(self._rates) or 1.0
            right = sparkline([rate / peak for rate in self._rates], min(room, _RATES_KEPT)) + right
        trouble = [plain(f"! {status.trouble}", "bold red")] if status.trouble else []
        return [_spread(left, right, width), *trouble]

    def _body(self, status: Status, width: int, height: int) -> tuple[list[Text], str]:
        """The lines, and the keys that are of use."""
        ring = ring_lines(status, width, rows=2 if height < 30 else 4)
        wanted = [len(status.nodes) + 1, max(1, len(status.jobs)), max(1, len(status.notices))]
        spacious = height >= len(ring) + wanted[0] + sum(min(rows, _FAIR_ROWS) for rows in wanted[1:]) + 8
        nodes, jobs, events = _share(height - len(ring) - (8 if spacious else 4), wanted)
        hidden = max(0, wanted[0] - nodes)
        self.scroll = max(0, min(self.scroll, hidden + 1 if hidden else 0))
        pulse = f"round {status.round:,} took {status.latency_ms:.1f} ms" if status.closed else "closing"
        sections = [
            ("Ring", pulse, ring),
            ("Nodes", health.census(status.nodes), panels.nodes(status, width, nodes, self.scroll)),
            ("Jobs", f"tasks: {health.tally(status)}", panels.jobs(status, width, jobs)),
            ("Events", "", panels.events(status, events)),
        ]
        lines: list[Text] = []
        for title, summary, content in sections:
            if content:
                lines += [*[Text()] * spacious, _rule(title, summary, width), *content]
        return lines, "   ↑↓ scroll the nodes" if hidden else ""


def _share(rows: int, wanted: list[int]) -> list[int]:
    """Among nodes, jobs and events. Each gets a little; then nodes get what they want, and the others take turns."""
    given = [0, 0, 0]
    turns = [0, 0, 0, 1, 2, *[0, 1, 2] * (_FAIR_ROWS - 1), *[0] * rows, *[1, 2] * rows]
    for turn in turns:
        if sum(given) < rows and given[turn] < wanted[turn]:
            given[turn] += 1
    return given


def _rule(title: str, summary: str, width: int) -> Text:
    left = Text.assemble((title, "bold cyan"), " ")
    right = Text(f" {summary}" if summary else "")
    return left + Text("─" * max(2, width - len(left) - len(right)), "bright_black") + right


def _spread(left: Text, right: Text, width: int) -> Text:
    gap = width - left.cell_len - right.cell_len
    return left + " " * gap + right if gap > 0 else left

"""The dashboard shares out a screen of any size among the ring, the nodes, the jobs and recent events.

Each list fits the rows that it is given, with what matters most first, and every piece can be read without its colour.
"""

import itertools
import time
from collections import deque
from collections.abc import Collection, Sequence

from rich.console import Group
from rich.text import Text

from clusterctl.cli.views.status import (
    WORST_FIRST,
    Hop,
    census,
    hops,
    is_unfinished,
    occupancy,
    remark,
    settled,
    state,
    tally,
    timing,
)
from clusterctl.cli.views.terminal import clipped, one_line
from clusterctl.cli.views.wording import clock
from clusterctl.protocol.client import JobStatus, NodeStatus, Status
from clusterctl.protocol.model import FAILED, HEAD, STATES

_RATES_KEPT = 20
# Jobs and events get this many rows however many nodes there are.
_FAIR_ROWS = 3
_HISTORY_COLUMNS = 16
_BAR_COLUMNS = 16
_FIGURES_COLUMNS = 36
_GPUS_COLUMNS = 10
_NAME_COLUMNS = 20
# A long ring shows this many of its slowest hops. They change with every round, so more would only flicker.
_SLOWEST_HOPS = 1
_MOST_HOPS = 20
_START = Text.assemble(" ", (HEAD, "bold"))
_LEVELS = "▁▂▃▄▅▆▇"  # A full block would merge with the row above.
_LOOKS = {
    "healthy": ("●", "green"),
    "starting": ("◌", "cyan"),
    "draining": ("▽", "cyan"),
    "degraded": ("▲", "bold yellow"),
    "suspect": ("?", "bold yellow"),
    "quarantined": ("■", "bold magenta"),
    "dead": ("✗", "bold red"),
    "no head": ("✗", "bold red"),
    "waiting": ("◌", "dim"),
    "running": ("▸", "cyan"),
    "done": ("✓", "green"),
    "failed": ("✗", "red"),
    "cancelled": ("-", "dim"),
}


class Dashboard:
    """The dashboard remembers what it was last told, and draws that at any size."""

    def __init__(self, cluster: str) -> None:
        self.cluster = cluster
        self.scroll = 0  # This many nodes are off the top of their list.
        self._status: Status | None = None  # This is the last that was seen.
        self._absence = ""
        self._rates: deque[float] = deque(maxlen=_RATES_KEPT)

    def see(self, status: Status) -> None:
        """Take in a fresh status."""
        if (
            not self._status or status.now - self._status.now > 0.25
        ):  # A key press refreshes early, which is no new sample.
            self._rates.append(status.tasks_per_second)
        self._status, self._absence = status, ""

    def miss(self, why: str) -> None:
        """Note that the head did not answer. The last status stays on show, dimmed."""
        self._absence = why

    def frame(self, width: int, height: int) -> Group:
        """Return exactly `height` lines."""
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
        busy, workers = occupancy(status.nodes)
        left = title + badge(state(status)) + f"  {busy:,}/{workers:,} workers busy"
        rate = status.tasks_per_second
        right = Text(f" {rate:,.{0 if rate >= 100 else 1}f} tasks/s")
        if (room := width - len(left) - len(right) - 2) > 0:
            peak = max(self._rates) or 1.0
            right = sparkline([rate / peak for rate in self._rates], min(room, _RATES_KEPT)) + right
        trouble = [plain(f"! {status.trouble}", "bold red")] if status.trouble else []
        return [_spread(left, right, width), *trouble]

    def _body(self, status: Status, width: int, height: int) -> tuple[list[Text], str]:
        """Return the lines below the title, and a hint at the keys that are of use."""
        ring = ring_lines(status, width, rows=2 if height < 30 else 4)
        wanted = [len(status.nodes) + 1, max(1, len(status.jobs)), max(1, len(status.notices))]
        spacious = height >= len(ring) + wanted[0] + sum(min(rows, _FAIR_ROWS) for rows in wanted[1:]) + 8
        node_rows, job_rows, event_rows = _share(height - len(ring) - (8 if spacious else 4), wanted)
        hidden = max(0, wanted[0] - node_rows)
        self.scroll = max(0, min(self.scroll, hidden + 1 if hidden else 0))
        pulse = f"round {status.round:,} took {status.latency_ms:.1f} ms" if status.closed else "closing"
        sections = [
            ("Ring", pulse, ring),
            ("Nodes", census(status.nodes), nodes(status, width, node_rows, self.scroll)),
            ("Jobs", f"tasks: {tally(status)}", jobs(status, width, job_rows)),
            ("Events", "", events(status, event_rows)),
        ]
        lines: list[Text] = []
        for title, summary, content in sections:
            if content:
                lines += [*[Text()] * spacious, _rule(title, summary, width), *content]
        return lines, "   ↑↓ scroll the nodes" if hidden else ""


def _share(rows: int, wanted: list[int]) -> list[int]:
    """Share rows among nodes, jobs and events. Each gets a few, then nodes get their fill, then the rest alternate."""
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
    """Put two texts at the two ends of a line, or only the first if both do not fit."""
    gap = width - left.cell_len - right.cell_len
    return left + " " * gap + right if gap > 0 else left


def nodes(status: Status, width: int, rows: int, scroll: int) -> list[Text]:
    """List the nodes, worst first, and sum up in one line those that do not fit."""
    if rows < 2 or not status.nodes:
        return []
    ranked = sorted(status.nodes, key=lambda node: (WORST_FIRST.index(node.state), node.link != "broken"))
    shown = ranked if len(ranked) < rows else ranked[scroll : scroll + rows - 2]
    gpus = any(node.health and node.health.gpus for node in ranked)
    names = min(max(4, *(len(node.name) for node in ranked)), width // 4)
    room = width - names - _FIGURES_COLUMNS - _GPUS_COLUMNS * gpus  # The history gets it first, then the bars.
    history = max(4, min(room, _HISTORY_COLUMNS))
    bars = min((room - history) // 2 - 1, _BAR_COLUMNS)
    bars = bars if bars >= 4 else 0
    titles = ["NODE", "STATE", "CPU", "MEM", "GPUS" if gpus else "", "BUSY", "LOAD", ""]
    header = [Text.assemble((title, "dim")) for title in titles]
    lines = aligned([header, *(_node(node, names, bars, history) for node in shown)], right=[5])
    if len(shown) < len(ranked):
        lines.append(_others([*ranked[:scroll], *ranked[scroll + len(shown) :]]))
    return lines


def _node(node: NodeStatus, names: int, bars: int, history: int) -> list[Text]:
    start = [plain(clipped(node.name, names), "bold"), badge(node.state)]
    busy, workers = occupancy([node])
    if node.state != "healthy" or not (row := node.health):
        work = f"; {busy} busy" if busy else ""
        return [*start, plain(remark(node) + work, colour(node.state).removeprefix("bold "))]
    return [
        *start,
        meter(row.cpu, bars, "green"),
        meter(row.memory, bars, "red" if row.memory > 0.9 else "green"),
        Text(f"{len(row.gpus)} at {sum(row.gpus) / len(row.gpus):.0%}" if row.gpus else ""),
        Text(f"{row.busy}/{workers}"),
        sparkline(node.loads, history),
        plain(f"↻{node.restarts}" if node.restarts else "", "yellow"),
    ]


def _others(nodes: Sequence[NodeStatus]) -> Text:
    """Return one character for each node: its load, or its trouble."""
    marks = [sparkline(node.loads or [0], 1) if node.state == "healthy" else mark(node.state) for node in nodes]
    return Text.assemble((f" and {census(nodes)}  ", "dim"), *marks)


def jobs(status: Status, width: int, rows: int) -> list[Text]:
    """List the unfinished jobs, and then the latest of the others."""
    if not status.jobs:
        return [Text(" None yet. `clusterctl submit` starts one.", "dim")][:rows]
    ranked = sorted(status.jobs, key=lambda job: (0, job.id) if is_unfinished(job) else (1, -job.id))
    unfinished = sum(map(is_unfinished, ranked))
    crowded = unfinished > rows > 1
    shown = ranked[: rows - crowded]
    lines = aligned([_job(job, status.now, width) for job in shown], right=[0, 4])
    return [*lines, Text(f" and {unfinished - len(shown):,} more unfinished", "dim")] if crowded else lines


def _job(job: JobStatus, now: float, width: int) -> list[Text]:
    over, size, failed = settled(job), sum(job.counts), job.counts[STATES.index(FAILED)]
    return [
        plain(str(job.id), "bold"),
        plain(clipped(one_line(job.name or job.what), max(8, min(width * 2 // 5 - 14, 60)))),
        badge(job.state),
        bar(over / size if size else 0, max(4, min(width // 4 - 10, 30)), colour(job.state)),
        Text(f"{over:,}/{size:,}"),
        plain(timing(job, now), "" if is_unfinished(job) else "dim"),
        plain(f"{failed:,} failed" if failed else "", "red"),
    ]


def events(status: Status, rows: int) -> list[Text]:
    lines = []
    for notice in sorted(status.notices, key=lambda notice: notice.at)[::-1][:rows]:
        text = notice.text.partition("\n")[0]
        state = text.partition(":")[0]
        style = colour(state).removeprefix("bold ") if state in WORST_FIRST else ""
        lines.append([plain(clock(notice.at), "dim"), plain(clipped(notice.subject, 20), "bold"), plain(text, style)])
    return aligned(lines)


def ring_lines(status: Status, width: int, rows: int) -> list[Text]:
    """Draw the ring as a chain from the head back to the head, with each hop's time.

    A ring that is too long keeps its broken, relayed and slowest hops, in that order, and counts the rest.
    """
    ring = hops(status)
    if not ring:
        return [Text(" No node is in it.", "dim")]
    ranked = sorted(ring, key=lambda hop: (hop.link != "broken", hop.link != "relayed", -hop.ms))
    notable = min(sum(hop.link != "direct" for hop in ring) + _SLOWEST_HOPS, _MOST_HOPS)
    for kept in (len(ring), *range(notable, -1, -1)):
        if len(lines := _wrapped(_pieces(ring, set(ranked[:kept])), width)) <= rows:
            break
    return lines[:rows]


def _pieces(ring: Sequence[Hop], kept: Collection[Hop]) -> list[Text]:
    pieces = []
    for keep, group in itertools.groupby(ring, kept.__contains__):
        run = list(group)
        if keep or len(run) == 1:
            pieces += [_arrow(hop) + _name(hop.target) for hop in run]
        else:
            pieces.append(plain(f" ┈ {len(run)} hops ┈▸ ", "bright_black") + _name(run[-1].target))
    return pieces


def _arrow(hop: Hop) -> Text:
    if hop.link == "broken":
        return plain(" ─✗ broken ✗─ ", "bold red")
    time = f"{hop.ms:.1f}" if hop.ms < 9.95 else f"{hop.ms:.0f}"
    if hop.link == "relayed":
        return plain(f" ═relayed {time}ms═▸ ", "yellow")
    return Text.assemble((" ─", "green"), (f"{time}ms", "dim"), ("─▸ ", "green"))


def _name(name: str) -> Text:
    return plain(clipped(name, _NAME_COLUMNS), "bold")


def _wrapped(pieces: Sequence[Text], width: int) -> list[Text]:
    lines = [_START.copy()]
    for piece in pieces:
        if lines[-1].cell_len + piece.cell_len > width:
            lines.append(Text(" " * len(_START)))
        lines[-1] += piece
    return lines


def plain(text: str, style: str = "") -> Text:
    """Wrap words from outside, in which neither markup nor escapes mean anything."""
    return Text.assemble((one_line(text), style))


def colour(state: str) -> str:
    return _LOOKS[state][1]


def mark(state: str) -> Text:
    return Text.assemble(_LOOKS[state])


def badge(state: str) -> Text:
    return Text.assemble((f"{_LOOKS[state][0]} {state}", colour(state)))


def bar(share: float, width: int, style: str) -> Text:
    filled = round(_bounded(share) * width)
    return Text.assemble(("━" * filled, style), ("┈" * (width - filled), "bright_black"))


def meter(share: float, width: int, style: str) -> Text:
    """Return a bar, unless its width is 0, and a percentage."""
    percentage = f"{_bounded(share):4.0%}"
    return bar(share, width, style) + f" {percentage}" if width else Text(percentage)


def sparkline(shares: Sequence[float], width: int) -> Text:
    """Return a small graph with the latest share at the right."""
    levels = "".join(_LEVELS[round(_bounded(share) * (len(_LEVELS) - 1))] for share in shares)
    return Text.assemble((levels[-width:].rjust(width), "blue"))


def aligned(rows: Sequence[Sequence[Text]], right: Collection[int] = ()) -> list[Text]:
    """Align the rows. Empty columns vanish, and the last cell of a short row runs on over the columns after it."""
    count = max(map(len, rows), default=0)
    boxed = [row if len(row) == count else row[:-1] for row in rows]
    widths = [max(row[n].cell_len for row in boxed if n < len(row)) for n in range(count)]
    lines = []
    for row, cells in zip(rows, boxed, strict=True):
        line = Text(" ")
        for n, cell in enumerate(cells):
            if widths[n]:
                padding = Text(" " * (widths[n] - cell.cell_len))
                line += (padding + cell if n in right else cell + padding) + "  "
        if len(row) < count:
            line += row[-1]
        line.rstrip()
        lines.append(line)
    return lines


def _bounded(share: float) -> float:
    return min(share, 1.0) if share > 0 else 0.0

"""The dashboard's lists. Each fits the rows that it is given, with what matters most first."""

from collections.abc import Sequence

from rich.text import Text

from clusterctl.cli.operating import health
from clusterctl.cli.operating.gauges import aligned, badge, bar, colour, mark, meter, plain, sparkline
from clusterctl.cli.terminal import clipped, one_line
from clusterctl.cli.wording import clock
from clusterctl.protocol.questions import JobStatus, NodeStatus, Status
from clusterctl.protocol.work import FAILED, STATES

_HISTORY = 16
_BAR_COLUMNS = 16
_FIGURES_COLUMNS = 36
_GPUS_COLUMNS = 10


def nodes(status: Status, width: int, rows: int, scroll: int) -> list[Text]:
    if rows < 2 or not status.nodes:
        return []
    ranked = sorted(status.nodes, key=lambda node: (health.WORST_FIRST.index(node.state), node.link != "broken"))
    shown = ranked if len(ranked) < rows else ranked[scroll : scroll + rows - 2]
    gpus = any(node.health and node.health.gpus for node in ranked)
    names = min(max(4, *(len(node.name) for node in ranked)), width // 4)
    room = width - names - _FIGURES_COLUMNS - _GPUS_COLUMNS * gpus  # For the history first, and then the two bars.
    history = max(4, min(room, _HISTORY))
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
    busy, workers = health.occupancy([node])
    if node.state != "healthy" or not (row := node.health):
        work = f"; {busy} busy" if busy else ""
        return [*start, plain(health.remark(node) + work, colour(node.state).removeprefix("bold "))]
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
    """One character for each: its load, or its trouble."""
    marks = [sparkline(node.loads or [0], 1) if node.state == "healthy" else mark(node.state) for node in nodes]
    return Text.assemble((f" and {health.census(nodes)}  ", "dim"), *marks)


def jobs(status: Status, width: int, rows: int) -> list[Text]:
    if not status.jobs:
        return [Text(" None yet. `clusterctl submit` starts one.", "dim")][:rows]
    ranked = sorted(status.jobs, key=lambda job: (0, job.id) if health.is_unfinished(job) else (1, -job.id))
    unfinished = sum(map(health.is_unfinished, ranked))
    crowded = unfinished > rows > 1
    shown = ranked[: rows - crowded]
    lines = aligned([_job(job, status.now, width) for job in shown], right=[0, 4])
    return [*lines, Text(f" and {unfinished - len(shown):,} more unfinished", "dim")] if crowded else lines


def _job(job: JobStatus, now: float, width: int) -> list[Text]:
    settled, size, failed = health.settled(job), sum(job.counts), job.counts[STATES.index(FAILED)]
    return [
        plain(str(job.id), "bold"),
        plain(clipped(one_line(job.name or job.what), max(8, min(width * 2 // 5 - 14, 60)))),
        badge(job.state),
        bar(settled / size if size else 0, max(4, min(width // 4 - 10, 30)), colour(job.state)),
        Text(f"{settled:,}/{size:,}"),
        plain(health.timing(job, now), "" if health.is_unfinished(job) else "dim"),
        plain(f"{failed:,} failed" if failed else "", "red"),
    ]


def events(status: Status, rows: int) -> list[Text]:
    lines = []
    for notice in sorted(status.notices, key=lambda notice: notice.at)[::-1][:rows]:
        text = notice.text.partition("\n")[0]
        state = text.partition(":")[0]
        style = colour(state).removeprefix("bold ") if state in health.WORST_FIRST else ""
        lines.append([plain(clock(notice.at), "dim"), plain(clipped(notice.subject, 20), "bold"), plain(text, style)])
    return aligned(lines)

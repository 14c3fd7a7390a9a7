"""The ring, bars and curves, drawn as text. Every piece can be read without its colour."""

import itertools
import math
from collections.abc import Collection, Sequence

from rich.text import Text

from clusterctl.cli.views.status import Hop, hops
from clusterctl.cli.views.tasks import metric_text
from clusterctl.cli.views.terminal import clipped, one_line
from clusterctl.protocol.client import Status
from clusterctl.protocol.stored import HEAD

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
    "idle": ("○", "dim"),
    "paused": ("‖", "yellow"),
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
    "pending": ("◌", "dim"),
    "ready": ("✓", "green"),
    "lost": ("✗", "bold red"),
}
# A Braille character has two columns of four dots, each of which is this bit of its code.
_BRAILLE, _DOTS = 0x2800, ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))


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
            pieces.append(plain(f" ┈ {len(run)} hops ┈▸ ", "grey37") + _name(run[-1].target))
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


def badge(state: str) -> Text:
    return Text.assemble((f"{_LOOKS[state][0]} {state}", colour(state)))


def bar(share: float, width: int, style: str) -> Text:
    filled = round(_bounded(share) * width)
    return Text.assemble(("━" * filled, style), ("┈" * (width - filled), "grey37"))


def meter(share: float, width: int, style: str) -> Text:
    """Return a bar, unless its width is 0, and a percentage."""
    percentage = f"{_bounded(share):4.0%}"
    return bar(share, width, style) + f" {percentage}" if width else Text(percentage)


def sparkline(shares: Sequence[float], width: int) -> Text:
    """Return a small graph with the latest share at the right."""
    levels = "".join(_LEVELS[round(_bounded(share) * (len(_LEVELS) - 1))] for share in shares)
    return Text.assemble((levels[-width:].rjust(width), "blue"))


def curve(points: Sequence[tuple[float, float]], width: int, height: int, style: str) -> list[Text]:
    """Plot finite values over time in that many cells, with the highest and the lowest at the left."""
    low, high = min(y for _, y in points), max(y for _, y in points)
    labels = {height - 1: metric_text(low), 0: metric_text(high)}
    margin = max(map(len, labels.values()))
    columns, (start, _), (end, _) = max(1, width - margin - 2), points[0], points[-1]
    dots = [
        (round(_share(x, start, end) * (2 * columns - 1)), round((1 - _share(y, low, high)) * (4 * height - 1)))
        for x, y in points
    ]
    cells = [[_BRAILLE] * columns for _ in range(height)]
    for (x0, y0), (x1, y1) in itertools.pairwise(dots[:1] + dots):
        steps = max(abs(x1 - x0), abs(y1 - y0), 1)
        for step in range(steps + 1):
            x, y = x0 + round((x1 - x0) * step / steps), y0 + round((y1 - y0) * step / steps)
            cells[y // 4][x // 2] |= _DOTS[x % 2][y % 4]
    return [
        Text.assemble((f"{labels.get(n, ''):>{margin}} {'┤' if n in labels else '│'}", "dim"), (line, style))
        for n, line in enumerate("".join(map(chr, row)).replace(chr(_BRAILLE), " ") for row in cells)
    ]


def _share(value: float, low: float, high: float) -> float:
    """Say where a value lies between two others. Halving them keeps the largest floats from overflowing."""
    share = (value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5
    return _bounded(share) if math.isfinite(share) else 0.5


def spread(left: Text, right: Text, width: int) -> Text:
    """Put two texts at the two ends of a line, or only the first if both do not fit."""
    gap = width - left.cell_len - right.cell_len
    return left + " " * gap + right if gap > 0 else left


def aligned(rows: Sequence[Sequence[Text]], right: Collection[int] = ()) -> list[Text]:
    """Align the rows. Empty columns vanish, and the last cell of a short row runs on over the columns after it."""
    count = max(map(len, rows), default=0)
    boxed = [row if len(row) == count else row[:-1] for row in rows]
    widths = [max((row[n].cell_len for row in boxed if n < len(row)), default=0) for n in range(count)]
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

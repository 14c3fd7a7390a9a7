"""The dashboard's small pieces. Each can be read without its colour."""

from collections.abc import Collection, Sequence

from rich.text import Text

from clusterctl.cli.terminal import one_line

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


def plain(text: str, style: str = "") -> Text:
    """Words from outside, in which neither markup nor escapes mean anything."""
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
    """A bar, unless its width is 0, and a percentage."""
    percentage = f"{_bounded(share):4.0%}"
    return bar(share, width, style) + f" {percentage}" if width else Text(percentage)


def sparkline(shares: Sequence[float], width: int) -> Text:
    """The latest at the right."""
    levels = "".join(_LEVELS[round(_bounded(share) * (len(_LEVELS) - 1))] for share in shares)
    return Text.assemble((levels[-width:].rjust(width), "blue"))


def aligned(rows: Sequence[Sequence[Text]], right: Collection[int] = ()) -> list[Text]:
    """Columns that are empty throughout vanish. The last cell of a short row runs on over the columns after it."""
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

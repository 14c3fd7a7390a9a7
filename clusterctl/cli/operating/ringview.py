"""The ring, drawn as a chain from the head back to the head, with each hop's time."""

import itertools
from collections.abc import Collection, Sequence

from rich.text import Text

from clusterctl.cli.operating.gauges import plain
from clusterctl.cli.operating.health import Hop, hops
from clusterctl.cli.terminal import clipped
from clusterctl.protocol.questions import Status
from clusterctl.protocol.work import HEAD

_NAME_COLUMNS = 20
# Hops that a long ring shows. The slowest change with every round, so more of them would only flicker.
_SLOWEST = 1
_MOST = 20
_START = Text.assemble(" ", (HEAD, "bold"))


def ring_lines(status: Status, width: int, rows: int) -> list[Text]:
    """A ring that is too long keeps its broken, relayed and slowest hops, in that order, and counts the rest."""
    ring = hops(status)
    if not ring:
        return [Text(" No node is in it.", "dim")]
    ranked = sorted(ring, key=lambda hop: (hop.link != "broken", hop.link != "relayed", -hop.ms))
    notable = min(sum(hop.link != "direct" for hop in ring) + _SLOWEST, _MOST)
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

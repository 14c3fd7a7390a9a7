"""How a cluster and a handle show themselves in a notebook."""

import html
from collections.abc import Iterable, Sequence

from clusterctl.base.units import format_size
from clusterctl.client.fields import HandleInfo
from clusterctl.protocol.client import Status


def cluster_html(title: str, status: Status) -> str:
    return _table(title, [("Node", "State", "Workers"), *((n.name, n.state, len(n.workers)) for n in status.nodes)])


def handle_html(title: str, info: HandleInfo) -> str:
    rows = {
        "State": info.state,
        "Progress": None if info.progress is None else f"{info.progress:.0%}",
        "Metrics": ", ".join(f"{name}={value}" for name, value in info.metrics.items() if name != "progress"),
        "Size": info.bytes and format_size(info.bytes),
        "Value": info.preview,
        "Error": info.error and f"{info.error['type']}: {info.error['message']}",
    }
    return _table(title, [row for row in rows.items() if row[1]])


def _table(title: str, rows: Iterable[Sequence[object]]) -> str:
    cells = ("".join(f'<td style="text-align: left">{html.escape(str(cell))}</td>' for cell in row) for row in rows)
    return f"<table><caption>{html.escape(title)}</caption>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"

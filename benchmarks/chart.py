"""The README's chart."""

import re
from pathlib import Path

import matplotlib

from benchmarks.tools import figure

OURS, THEIRS = "#2563eb", "#9ca3af"


def draw(panels, path):
    """Each panel is a title, whether more is better, and a figure for each engine."""
    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    from matplotlib import pyplot

    page, grid = pyplot.subplots(len(panels) // 2, 2, figsize=(10, 0.9 * len(panels)), layout="constrained")
    page.get_layout_engine().set(h_pad=0.12, w_pad=0.12)
    for axes, (title, more, figures) in zip(grid.flat, panels, strict=True):
        colours = [OURS if name.startswith("clusterctl") else THEIRS for name in figures]
        bars = axes.barh(list(figures), list(figures.values()), color=colours, height=0.65)
        axes.bar_label(bars, list(map(figure, figures.values())), padding=4)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set_xlabel(f"{'more' if more else 'less'} is better", loc="left", fontsize=8, color="#6b7280", labelpad=0)
        axes.set(xticks=[], xlim=(0, 1.2 * max(figures.values())))
        axes.tick_params(length=0)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
    page.savefig(path, metadata={"Creator": None, "Date": None, "Format": None, "Type": None})
    Path(path).write_text(re.sub(r"<!DOCTYPE[^>]*>\n", "", Path(path).read_text()))

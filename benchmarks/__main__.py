"""Clusterctl and the installed peers on the same work, in one run: `python -m benchmarks [--chart FILE]`."""

import argparse
import importlib.util
import statistics
from pathlib import Path

from benchmarks import commands, everyday
from benchmarks.engines import ENGINES, RECORDED
from benchmarks.tools import figure, in_isolation, scratch, table

# Each figure has a title, and says whether more is better.
FIGURES = {
    "calls": ("No-op calls a second", True),
    "round trip": ("One call there and back, ms", False),
    "chain": ("A step in a chain of calls, ms", False),
    "array": ("A 256 MiB array to the client, MiB/s", True),
    "start": ("Start to first result, s", False),
    "memory": ("Idle memory of all processes, MiB", False),
    "efficiency": ("Tasks of 1 ms, % of two ideal cores", True),
    "array made": ("The array from `submit` on, MiB/s", True),
}


def measure(engine):
    """A process starts an engine only once, so that is timed in three more, on a machine that is warm by then."""
    if engine == RECORDED:  # Its daemons are not the client's to start, nor its children.
        return turn(engine) | {"start": None, "memory": None}
    return turn(engine) | {"start": statistics.median(turn(engine, "start")["start"] for _ in range(3))}


def turn(*words):
    return in_isolation("workloads", *words)


def ratios(medians):
    return "; ".join(
        f"{figure(medians['clusterctl'] / medians[name])} x {name}" for name in medians if name != "clusterctl"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--chart", type=Path, help="an .svg file to draw")
    arguments = parser.parse_args()
    engines = [name for name in arguments.engines if importlib.util.find_spec(ENGINES[name].module)]
    with scratch():
        rounds = [{engine: measure(engine) for engine in engines} for _ in range(arguments.rounds)]
    medians = {
        key: {name: statistics.median(each[name][key] for each in rounds) for name in engines if rounds[0][name][key]}
        for key in FIGURES
    }
    rows = [[title, *map(medians[key].get, engines), ratios(medians[key])] for key, (title, _) in FIGURES.items()]
    table([["Work", *engines, "Ratio"], *rows])
    everyday.main()
    commands.main()
    if arguments.chart:
        from benchmarks.chart import draw

        draw([(title, more, medians[key]) for key, (title, more) in FIGURES.items()][:6], arguments.chart)


main()

"""Clusterctl and the installed peers on the same work, in one run: `python -m benchmarks [--chart FILE]`."""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import commands
from benchmarks.engines import ENGINES
from benchmarks.tools import OFFLINE, check, figure, scratch, table

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Each figure's title, whether more is better, and the ratios to peers that we aim for.
FIGURES = {
    "calls": ("No-op calls a second", True, {"ProcessPoolExecutor": 3, "Ray": 20}),
    "round trip": ("One call there and back, ms", False, {"Ray": 0.5}),
    "chain": ("A step in a chain of calls, ms", False, {"Ray": 0.4}),
    "array": ("A 256 MiB array to the client, MiB/s", True, {"Dask": 1.2}),
    "start": ("Start to first result, s", False, {"Dask": 0.6}),
    "memory": ("Idle memory of all processes, MiB", False, {"Dask": 0.6}),
    "efficiency": ("Tasks of 1 ms, % of two ideal cores", True, {}),
    "array made": ("The array from `submit` on, MiB/s", True, {"Dask": 1.2}),
}


def measure(engine):
    """A process starts an engine only once, so that is timed in three more, on a machine that is warm by then."""
    return turn(engine) | {"start": statistics.median(turn(engine, "start")["start"] for _ in range(3))}


def turn(*words):
    variables = os.environ | QUIET | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [*OFFLINE, sys.executable, "-m", "benchmarks.workloads", *words]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    check(not done.returncode, f"{words[0]} failed: {done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def verdicts(medians, more_is_better, targets):
    for peer, target in targets.items():
        if peer in medians:
            ratio = medians["clusterctl"] / medians[peer]
            met = ratio >= target if more_is_better else ratio <= target
            yield f"{figure(ratio)} x {peer} (target {target}, {'met' if met else 'missed'})"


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
    rows = [
        [title, *map(medians[key].get, engines), "; ".join(verdicts(medians[key], more, targets))]
        for key, (title, more, targets) in FIGURES.items()
    ]
    table([["Work", *engines, "Ratio"], *rows])
    commands.main()
    if arguments.chart:
        from benchmarks.chart import draw

        draw([(title, more, medians[key]) for key, (title, more, _) in FIGURES.items()][:6], arguments.chart)


main()

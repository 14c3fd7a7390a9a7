"""Packages for a bare SSH host: `python -m benchmarks.environments [ROW...] [MODULE...]`.

A row is `20mbit`, `1gbit`, `100gbit` or `later`, and by default all are run. The modules are pandas and scipy unless
others are named, and must be installed here. `20mbit` is much quicker with scipy alone. It needs root, sshd and tc.
"""

import functools
import importlib.metadata
import json
import os
import statistics
import sys
from pathlib import Path

from benchmarks import tools
from benchmarks.network import lab, sent_bytes
from benchmarks.tools import MIB, check, clusterctl, seconds, shell, table

SMALL = "pluggy"
RATES = {"20mbit": 1, "1gbit": 3, "100gbit": 3}  # The first job is timed this many times at each.
ROWS = [*RATES, "later"]
# Only `versions` imports the packages, so that the time of `nothing` is that of sending them, as tar's is.
PROJECT = """
def nothing(): pass
def versions():
    import {0}
    return [each.__version__ for each in [{0}]]
"""


def first_job(hosts, modules):
    """Time the first job, and then tar on the files of the distributions that it sent."""
    home = hosts.home("host1")
    Path("model.py").write_text(PROJECT.format(", ".join(modules)))
    shell("sync")
    before = sent_bytes()
    ours = seconds(lambda: clusterctl("submit", "model.py:nothing"))
    size = (sent_bytes() - before) / MIB
    [ran_with] = json.loads(clusterctl("inspect", "last", "--json"))["environments"]
    files = [each for name in ran_with["sent"] for each in importlib.metadata.files(name)]
    Path("../files").write_text("".join(f"{os.path.normpath(each.locate())[1:]}\n" for each in files))
    shell(f"mkdir {home}/tar; sync")
    theirs = seconds(lambda: shell(f"tar cC / -T ../files | ssh -F {hosts.config} host1 tar xC {home}/tar"))
    shell(f"rm -r {home}/tar")
    local = [importlib.import_module(name).__version__ for name in modules]
    check(json.loads(clusterctl("submit", "model.py:versions")) == local, "the versions")
    return size, ours, theirs


def later_jobs(modules):
    Path("model.py").write_text(PROJECT.format(", ".join(modules)))
    clusterctl("submit", "model.py:nothing")
    Path("plain.py").write_text("def nothing(): pass\n")
    jobs = [functools.partial(clusterctl, "submit", f"{name}.py:nothing") for name in ("model", "plain")]
    rounds = [list(map(seconds, jobs)) for _ in range(31)]  # They take turns, since the machine's speed drifts.
    times = list(map(statistics.median, zip(*rounds, strict=True)))
    Path("model.py").write_text(PROJECT.format(", ".join([*modules, SMALL])))
    before = sent_bytes()
    added = seconds(lambda: clusterctl("submit", "model.py:nothing"))
    sent = (sent_bytes() - before) / 1024
    size = sum(each.locate().stat().st_size for each in importlib.metadata.files(SMALL)) / 1024
    header = ["A later job, s", "One with no packages, s", "Slower by, ms", f"Adding {SMALL}, s", "KiB sent", "Its KiB"]
    table([header, [*times, 1000 * (times[0] - times[1]), added, sent, size]])


def main(words):
    parts = [word for word in words if word in ROWS] or ROWS
    modules = [word for word in words if word not in ROWS] or ["pandas", "scipy"]
    with lab(1) as (hosts, network):
        rows = [["The link", "MiB sent", "The first job, s", "`tar \\| ssh tar`, s", "Ratio"]]
        for rate in filter(parts.__contains__, RATES):
            network.limit(rate)
            rounds = []
            for _ in range(RATES[rate]):
                with tools.cluster("host1", "-n", 1, "--ssh-config", hosts.config):
                    rounds.append(first_job(hosts, modules))
                shell(f"rm -r {hosts.home('host1')}/.cache/clusterctl/packages")
            size, ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            rows.append([rate, size, ours, theirs, ours / theirs])
        if rows[1:]:
            table(rows)
        if "later" in parts:
            network.limit("1gbit")
            with tools.cluster("host1", "-n", 1, "--ssh-config", hosts.config):
                later_jobs(modules)


if __name__ == "__main__":
    main(sys.argv[1:])

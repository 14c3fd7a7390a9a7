"""What the benchmarks share: a cluster of their own, clocks, and tables."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MIB = 1 << 20
CLUSTERCTL = str(Path(sys.executable).with_name("clusterctl"))
# Ray and Dask probe outside addresses by default, so every engine gets a network with nothing but loopback.
OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def in_isolation(module, *words):
    """Run another benchmark module in such a network, and give the JSON that it prints last."""
    variables = os.environ | QUIET | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [*OFFLINE, sys.executable, "-m", f"benchmarks.{module}", *words]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    check(not done.returncode, f"{words} failed: {done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work, repeats):
    """After one run to warm up."""
    work()
    return statistics.median(seconds(work) for _ in range(repeats))


def check(condition, what):
    if not condition:
        sys.exit(f"wrong result: {what}")


def wait_for(condition, limit=300):
    """The seconds until it was true."""
    start = time.perf_counter()
    while not condition():
        check(time.perf_counter() - start < limit, "a wait did not end")
        time.sleep(0.01)
    return time.perf_counter() - start


def shell(script):
    subprocess.run(script, shell=True, check=True)


def clusterctl(*words, ok=(0,)):
    done = subprocess.run([CLUSTERCTL, *map(str, words)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    check(done.returncode in ok, f"clusterctl {words[:6]} exited {done.returncode}: {done.stderr[-2000:]}")
    return done.stdout


def status():
    return json.loads(clusterctl("status", "--json", ok=(0, 1)))


@contextlib.contextmanager
def scratch():
    """An empty folder to work in, and a state folder."""
    with tempfile.TemporaryDirectory() as root:
        os.environ["CLUSTERCTL_HOME"] = f"{root}/state"
        os.mkdir(f"{root}/work")
        with contextlib.chdir(f"{root}/work"):
            yield


@contextlib.contextmanager
def cluster(*options):
    with scratch():
        clusterctl("up", *options)
        try:
            yield
        finally:
            clusterctl("down", "--discard")


def peak_mib(pid):
    with open(f"/proc/{pid}/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("VmHWM")) / 1024


def pss_mib(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / MIB


def table(rows):
    """Print Markdown. The first row is the header."""
    rows = [[figure(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |", flush=True)
    print()


def figure(value):
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"

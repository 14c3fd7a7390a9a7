"""Large jobs and many nodes, each also at a tenth of the size: `python -m benchmarks.scale [PART...]`."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

import clusterctl
from benchmarks import tools
from benchmarks.tools import check, peak_mib, seconds, table


def big_job(tasks):
    """The head is killed half-way, and the time includes its return."""
    with tools.cluster("-n", 2):
        idle = tools.median_seconds(tools.status, 7)
        start, busy, peak, resume = time.perf_counter(), [], 0, None
        tools.clusterctl("submit", "--detach", "builtins:abs", "--each", _numbers(tasks))
        submitted = time.perf_counter() - start
        while True:
            asked = time.perf_counter()
            status = tools.status()
            busy.append(time.perf_counter() - asked)
            peak = max(peak, peak_mib(status["head"]["pid"]))
            if status["tasks"]["done"] == tasks:
                break
            if resume is None and status["tasks"]["done"] > tasks / 3:
                os.kill(status["head"]["pid"], signal.SIGKILL)
                resume = seconds(lambda: tools.clusterctl("up"))
            time.sleep(tasks / 1e6)
        ran = time.perf_counter() - start - submitted
        saved = seconds(lambda: tools.clusterctl("results", 1, "-o", "results.csv"))
        with open("results.csv") as results:
            column = next(results).strip().split(",").index("result")
            check([int(line.split(",")[column]) for line in results] == list(range(tasks)), "the big job's table")
        return [tasks, submitted, ran, saved, peak, statistics.median(busy) / idle, resume]


def _numbers(count):
    Path("numbers.txt").write_text("".join(f"{n}\n" for n in range(count)))
    return "numbers.txt"


def sweep(rows):
    Path("model.py").write_text("def simulate(rate: float, seed: int):\n    return {'score': rate * seed}\n")
    Path("rows.csv").write_text("rate,seed\n" + "".join(f"0.5,{n}\n" for n in range(rows)))
    command = [tools.CLUSTERCTL, "submit", "model.py:simulate", "--each", "rows.csv", "-o", "out.csv"]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:  # Its `ru_maxrss` would include what this process had when it forked.
            with contextlib.suppress(StopIteration):  # It has just ended.
                peak = peak_mib(process.pid)
            time.sleep(0.02)
    check(not process.returncode and len(Path("out.csv").read_text().splitlines()) == rows + 1, "the sweep's table")
    return [rows, time.perf_counter() - start, peak]


def costs(rounds=10, calls=20_000):
    """The CPU time that each kind of process spends on a no-op call."""
    with tools.cluster("-n", 2), clusterctl.connect() as cluster:

        def work():
            check(cluster.gather([cluster.submit(abs, n) for n in range(calls)]) == list(range(calls)), "the calls")

        work()
        status = tools.status()
        node = status["nodes"][0]
        kinds = [[os.getpid()], [status["head"]["pid"]], [node["pid"]], [worker["pid"] for worker in node["workers"]]]

        def spent():
            return [sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids) for pids in kinds]

        before = spent()
        for _ in range(rounds):
            work()
        return [1e6 * (end - start) / (rounds * calls) for start, end in zip(before, spent(), strict=True)]


def graphs(size):
    with clusterctl.local(2) as cluster:

        def chain():
            link = 0
            for _ in range(size):
                link = cluster.submit(lambda n: n + 1, link)
            check(link.result() == size, "the chain")

        def fan_in():
            parts = [cluster.submit(abs, 1) for _ in range(size // 10)]
            check(cluster.submit(sum, parts).result() == size // 10, "the fan-in")

        return [size, seconds(chain), size // 10, seconds(fan_in)]


def many_nodes(nodes):
    with tools.scratch():
        try:
            up = seconds(lambda: tools.clusterctl("up", "--nodes", nodes, "-n", 1))
            lines = []
            job = seconds(
                lambda: lines.extend(
                    tools.clusterctl("submit", "--json", "time:sleep", ":::", *[1] * nodes).splitlines()
                )
            )
            used = len({json.loads(line)["node"] for line in lines})
            time.sleep(5)
            ring = tools.status()["ring"]["latency_ms"]
        finally:
            down = seconds(lambda: tools.clusterctl("down"))
        return [nodes, up, job, used, ring, down, tools.clusterctl("logs", "head").count(" suspect")]


def main(parts):
    if "job" in parts:
        header = ["Tasks", "Submit, s", "Run, s", "Save the table, s", "Head's peak, MiB", "`status` against idle"]
        table([[*header, "Resume, s"], big_job(100_000), big_job(1_000_000)])
    if "sweep" in parts:
        with tools.cluster("-n", 2):
            table([["Rows", "CSV to CSV, s", "Command's peak, MiB"], sweep(10_000), sweep(100_000)])
    if "graphs" in parts:
        with tools.scratch():
            table([["Chain of", "Seconds", "Fan-in of", "Seconds"], graphs(10_000), graphs(100_000)])
    if "nodes" in parts:
        header = ["Nodes", "`up`, s", "A 1 s task each, s", "Nodes used", "Ring, ms", "`down`, s", "Suspicions"]
        table([header, many_nodes(10), many_nodes(100)])
    if "costs" in parts:
        table([["Client, µs a call", "Head", "Node", "Runner"], costs()])


if __name__ == "__main__":
    main(sys.argv[1:] or ["job", "sweep", "graphs", "nodes", "costs"])

"""What reporting costs, how quick the dashboard stays with a million tasks and 100 nodes, and how long `rm` takes."""

import asyncio
import json
import time
from pathlib import Path

import psutil
from textual.events import Key

from benchmarks.tools import check, cluster, clusterctl, median_seconds, seconds, status, table
from clusterctl import connect, report
from clusterctl.cli.dashboard.app import Dashboard
from clusterctl.client.address import HeadAddress

REPORTS = 3_000_000


def flood():
    began = time.perf_counter()
    for step in range(REPORTS):
        report(progress=step / REPORTS, loss=1.0 / (step + 1))
    return time.perf_counter() - began


def cpu_share(pid, work):
    process = psutil.Process(pid)
    before = sum(process.cpu_times()[:2])
    took = seconds(work)
    return 100 * (sum(process.cpu_times()[:2]) - before) / took


def reporting():
    with cluster("-n", 1), connect() as client:
        head, took = status()["head"]["pid"], []
        idle = cpu_share(head, lambda: time.sleep(5))
        busy = cpu_share(head, lambda: took.append(client.submit(flood).result()))
    yield "One `report` of two values, µs", took[0] / REPORTS * 1e6
    yield "The head while a task does nothing else, % of a core", busy
    yield "The head when idle, % of a core", idle


async def browse(figures):
    async def after(name, keys, text):
        began = time.perf_counter()
        for key in keys:
            pilot.app.post_message(Key(key, key if len(key) == 1 else None))
        while not any(text in strip.text for strip in pilot.app.screen._compositor.render_strips()):
            check(time.perf_counter() - began < 60, f"the dashboard never showed {text}")
            await asyncio.sleep(0.01)
        figures.append((f"The dashboard: {name}, s", time.perf_counter() - began))

    async with Dashboard(HeadAddress.named()).run_test(size=(160, 50)) as pilot:
        await after("the first picture", [], "1,000,000")
        before = time.process_time()
        await asyncio.sleep(10)
        figures.append(("The dashboard: left alone, % of a core", 10 * (time.process_time() - before)))
        await after("opening the job", ["enter"], "▌1.1 ")
        await after("going to its last task", ["end"], "▌1.1000000")
        await pilot.press("slash")
        await after("finding its one failure", [*"failed"], " 1 found")


def dashboard():
    figures = []
    with cluster("-n", 2):
        Path("rows.csv").write_text("x\n" + "4\n" * 999_999 + "-1\n")
        Path("model.py").write_text("import math\ndef root(x: int): return math.sqrt(x)")
        clusterctl("submit", "--detach", "model:root", "--each", "rows.csv")
        while json.loads(clusterctl("jobs", "--json"))["state"] != "failed":
            time.sleep(1)
        clusterctl("up", "--nodes", 100, "-n", 2, "--start-timeout", "5m")
        asyncio.run(browse(figures))
    return figures


def removing():
    def remove():
        clusterctl("submit", "--shell", "head -c 1M /dev/zero | tr '\\0' x")
        took.append(seconds(lambda: clusterctl("rm", "last")))

    with cluster("-n", 2):
        for history in 0, 5000:
            for _ in range(history):
                connect().shutdown()
            took = []
            median_seconds(remove, 5)
            yield f"`rm` of a job that printed 1 MiB, among {history:,} others, s", sorted(took)[3]


if __name__ == "__main__":
    table([("What", "Measured"), *reporting(), *dashboard(), *removing()])

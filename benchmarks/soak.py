"""Clients come and go while runners, nodes and the head are killed at random: `python -m benchmarks.soak [MINUTES]`."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks import tools
from benchmarks.tools import MIB, check, table

CLIENT = """
import numpy, time, clusterctl
with clusterctl.connect() as cluster:
    pure = cluster.options(pure=True)
    squares = [cluster.submit(pow, n, 2) for n in range(2000)]
    naps = [cluster.submit(lambda n: time.sleep(0.05) or n, n) for n in range(20)]
    arrays = [pure.submit(numpy.full, 200_000, n) for n in range(6)]
    total = pure.submit(lambda parts: int(sum(parts).sum()), arrays)
    assert cluster.gather([squares, naps, total]) == [[n * n for n in range(2000)], list(range(20)), 3_000_000]
"""
KILL_SECONDS = 4


def python_client(dice):
    with subprocess.Popen([sys.executable, "-c", CLIENT], stderr=subprocess.PIPE, text=True) as client:
        if dice.random() < 0.15:
            time.sleep(dice.random())
            client.kill()
            return "clients killed"
        errors = client.communicate()[1]
    return outcome(client.returncode == 0, errors)


def shell_client(dice):
    items = [str(dice.randrange(1000)) for _ in range(100)]
    done = subprocess.run(
        [tools.CLUSTERCTL, "submit", "--name", "soak", "--", "echo", ":::", *items], capture_output=True, text=True
    )
    subprocess.run([tools.CLUSTERCTL, "rm", "soak"], capture_output=True)
    return outcome(done.returncode == 0 and done.stdout.split() == items, done.stderr)


def outcome(right, errors):
    if right:
        return "jobs right"
    if "is not running" in errors:
        return "jobs refused while there was no head"
    print(errors, file=sys.stderr)
    return "JOBS WRONG OR FAILED"


def kill_something(dice):
    status = tools.status()
    node = dice.choice(status["nodes"])
    kind = dice.choices(["runners", "nodes", "heads"], [6, 3, 1])[0]
    pid = {"runners": dice.choice(node["workers"])["pid"], "nodes": node["pid"], "heads": status["head"]["pid"]}[kind]
    with contextlib.suppress(psutil.Error):
        if pid and "_start.py" in " ".join(psutil.Process(pid).cmdline()):
            os.kill(pid, signal.SIGKILL)
    if kind == "heads":
        time.sleep(0.2)
        tools.clusterctl("up")
    return f"{kind} killed"


def levels(minute):
    status = tools.status()
    daemons = [
        psutil.Process(pid) for pid in (status["head"]["pid"], *(node["pid"] for node in status["nodes"])) if pid
    ]
    state = Path(os.environ["CLUSTERCTL_HOME"])
    disk = subprocess.run(["du", "-sb", state], capture_output=True, text=True).stdout.split()[0]
    memory = sum(daemon.memory_info().rss for daemon in daemons) / MIB
    return [
        minute,
        memory,
        sum(daemon.num_fds() for daemon in daemons),
        int(disk) / MIB,
        psutil.disk_usage("/dev/shm").used / MIB,
    ]


def main(minutes):
    counts, rows, dice = Counter(), [], random.Random(0)
    with tools.cluster("--nodes", 3, "-n", 2):
        start = time.monotonic()

        def keep_coming(client, dice):
            while time.monotonic() < start + 60 * minutes:
                counts[client(dice)] += 1

        clients = [
            threading.Thread(target=keep_coming, args=(each, random.Random(1)))
            for each in (python_client, shell_client)
        ]
        for client in clients:
            client.start()
        while any(client.is_alive() for client in clients):
            time.sleep(KILL_SECONDS)
            if time.monotonic() - start > (minute := (len(rows) + 1) * minutes / 5) * 60:
                rows.append(levels(minute))
            counts[kill_something(dice)] += 1
    table([["Minute", "Daemons' memory, MiB", "Descriptors", "State folder, MiB", "Shared memory, MiB"], *rows])
    table([["What", "Count"], *map(list, sorted(counts.items()))])
    check(not counts["JOBS WRONG OR FAILED"], "see above")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 10)

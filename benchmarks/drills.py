"""Faults in the middle of 30 half-second tasks on 3 nodes, and what idling costs: `python -m benchmarks.drills`."""

import contextlib
import ctypes
import os
import signal
import time
from collections import Counter
from pathlib import Path

import psutil

import clusterctl
from benchmarks import tools
from benchmarks.tools import check, table, wait_for
from clusterctl.client.address import HeadAddress
from clusterctl.client.connection import Connection
from clusterctl.protocol.client import GetStatus, Status

TASKS, DEAD_AFTER = 30, 10


class Drill:
    def __init__(self, connection):
        self.status = lambda: connection.ask(GetStatus(), Status)
        self.before = self.status()
        self.victim = self.before.nodes[1].pid

    def until(self, news):
        wait_for(lambda: any(notice.text.startswith(news) for notice in self.status().notices))


def work(n, mischief):
    with open("starts", "a") as starts:
        starts.write(f"{n}\n")
    if n == 10 and mischief:
        mischief()
    time.sleep(0.5)
    return n


def kill_node(drill):
    os.kill(drill.victim, signal.SIGKILL)
    return f"dead after {tools.seconds(lambda: drill.until('dead')):.2f} s"


def silence_node(drill):
    os.kill(drill.victim, signal.SIGSTOP)
    suspect = tools.seconds(lambda: drill.until("suspect"))
    return f"suspect after {suspect:.1f} s, dead after {suspect + tools.seconds(lambda: drill.until('dead')):.1f} s"


def pause(pid, seconds):
    os.kill(pid, signal.SIGSTOP)
    time.sleep(seconds)
    os.kill(pid, signal.SIGCONT)


def kill_head(drill):
    os.kill(drill.before.pid, signal.SIGKILL)
    time.sleep(1)
    tools.clusterctl("up")
    return (
        "same node pids" if [n.pid for n in drill.status().nodes] == [n.pid for n in drill.before.nodes] else "new pids"
    )


DRILLS = {
    "Node killed": (kill_node, None),
    "Node silent for good": (silence_node, None),
    "Node silent for 3 s": (lambda drill: pause(drill.victim, 3), None),
    "Head killed, then `up`": (kill_head, None),
    "Head paused for 12 s": (lambda drill: pause(drill.before.pid, DEAD_AFTER + 2), None),
    "One task always segfaults": (lambda drill: None, lambda: ctypes.string_at(0)),
    "A task holds the GIL for 12 s": (lambda drill: None, lambda: ctypes.PyDLL(None).sleep(DEAD_AFTER + 2)),
}


def run(fault, mischief):
    with (
        tools.cluster("--nodes", 3, "-n", 1),
        clusterctl.connect() as cluster,
        Connection(HeadAddress.named()) as link,
    ):
        drill = Drill(link)
        handles = [cluster.submit(work, n, mischief) for n in range(TASKS)]
        handles[8].result()
        time.sleep(0.25)
        seen = fault(drill)
        errors = [str(handle.exception()) for handle in handles if handle.exception()]
        check(all(handle.exception() or handle.result() == n for n, handle in enumerate(handles)), "a drill's results")
        again = sum(count > 1 for count in Counter(Path("starts").read_text().split()).values())
        blamed = {notice.subject for notice in drill.status().notices if notice.text.startswith(("suspect", "dead"))}
        return [TASKS - len(errors), again, len(blamed), seen or "; ".join(errors)]


def idle_shares(seconds=20):
    with tools.cluster("-n", 2), contextlib.suppress(psutil.Error):
        status = tools.status()
        daemons = [psutil.Process(status["head"]["pid"]), psutil.Process(status["nodes"][0]["pid"])]
        time.sleep(2)
        for daemon in daemons:
            daemon.cpu_percent()
        time.sleep(seconds)
        return [daemon.cpu_percent() for daemon in daemons]


if __name__ == "__main__":
    rows = [[name, *run(*drill)] for name, drill in DRILLS.items()]
    table([["Fault", "Results", "Tasks run again", "Nodes doubted", "Seen"], *rows])
    table([["Idle head, % of a core", "Idle node, % of a core"], idle_shares()])

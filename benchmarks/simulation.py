"""How the head's cost per task, and the ring's, grow with the cluster. Nodes and the network are simulated.

    python -m benchmarks.simulation [--tasks N] [--nodes 10 100 1000]

The head's time is real CPU time in the whole head, from frames in to frames out, with a journal in memory.
"""

import argparse
import gc
import random
import statistics
import time
from collections import defaultdict
from unittest import mock

from clusterctl.base.limits import HEARTBEAT_SECONDS
from clusterctl.protocol.codec import encode
from clusterctl.protocol.node import Ack, Token
from clusterctl.protocol.stored import Options
from tests.core.simulation import Script, Simulation
from tests.core.simulation.client import Command

WORKERS = 32
HOP_SECONDS = 0.0002


def timed(function, total, sign=1):
    def wrapper(*arguments, **options):
        start = time.thread_time()
        try:
            return function(*arguments, **options)
        finally:
            total[0] += sign * (time.thread_time() - start)

    return wrapper


def head_seconds(sim, story):
    total, head, witness = [0.0], sim.head.head, sim.witness
    with (
        mock.patch.object(head, "turn", timed(head.turn, total)),
        mock.patch.object(head.sessions, "receive", timed(head.sessions.receive, total)),
        mock.patch.object(witness, "on_recorded", timed(witness.on_recorded, total, -1)),
    ):
        story()
    return total[0]


def microseconds_per_task(sim, count, seconds):
    """Measure the head's time for a kept job whose tasks take about that long, and end at scattered times."""
    durations = random.Random(0)
    scripts = [Script(round(seconds * durations.uniform(0.5, 1.5), 5)) for _ in range(count)]
    jobs = []

    def story():
        Command(sim, scripts, Options(), jobs.append)
        sim.until(lambda: jobs and not sim.core.view.is_active(jobs[0]), within=float("inf"))

    spent = head_seconds(sim, story)
    assert sim.journal.job(jobs[0]).counts == (0, 0, count, 0, 0)
    return 1e6 * spent / count


def ring_round(sim):
    """Give the bytes that all nodes send in one round, the most that one does, and the round's milliseconds."""
    sizes, latencies = defaultdict(list), []

    def weigh(message):
        if isinstance(message, Token | Ack):
            sizes[message.round].append(len(encode([message])))

    with mock.patch.object(sim, "on_ring_message", weigh):
        for _ in range(5):
            sim.run(HEARTBEAT_SECONDS)
            latencies.append(sim.ring.latency_ms)
    whole = max(sizes.values(), key=sum)
    return sum(whole), max(whole), statistics.median(latencies)


def measure(nodes, tasks):
    sim = Simulation(nodes, WORKERS, latency=HOP_SECONDS, thorough=False)
    sim.run(2)
    idle = head_seconds(sim, lambda: sim.run(5)) / 5
    costs = [microseconds_per_task(sim, tasks, seconds) for seconds in (1.0, 0.002)]
    return *costs, idle, *ring_round(sim)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--nodes", type=int, nargs="+", default=[10, 100, 1000])
    options = parser.parse_args()
    gc.set_threshold(50_000)  # As in the head.
    print(f"{options.tasks:,} tasks; {WORKERS} workers a node; {1000 * HOP_SECONDS:g} ms a hop")
    print("nodes  us/task (1 s)  us/task (2 ms)  idle head  ring bytes/round  largest token  ms/round")
    costs = []
    for nodes in options.nodes:
        long, short, idle, total, largest, latency = measure(nodes, options.tasks)
        costs.append((long, short))
        print(f"{nodes:5} {long:14.1f} {short:15.1f} {idle:10.2%} {total:17,} {largest:14,} {latency:9.1f}", flush=True)
    ratios = [last / first for first, last in zip(costs[0], costs[-1], strict=True)]
    print(f"largest cluster over smallest: {ratios[0]:.2f}x and {ratios[1]:.2f}x")


if __name__ == "__main__":
    main()

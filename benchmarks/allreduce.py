"""An all-reduce of 64 MiB, against going through the client and against Open MPI: `python -m benchmarks.allreduce`."""

import importlib.util
import itertools
import shutil
import statistics
import subprocess
import sys
import time

import numpy

import clusterctl
from benchmarks import tools
from benchmarks.tools import MIB, check, median_seconds, table

COUNT, REPEATS = 64 * MIB // 8, 7
MPI = f"""
import statistics, time, numpy
from mpi4py.MPI import COMM_WORLD as world
mine, total, times = numpy.ones({COUNT}), numpy.empty({COUNT}), []
for _ in range({REPEATS} + 1):
    world.Barrier()
    start = time.perf_counter()
    world.Allreduce(mine, total)
    world.Barrier()
    times.append(time.perf_counter() - start)
assert (total == world.size).all()
if world.rank == 0:
    print(statistics.median(times[1:]))
"""


def ours(cluster, parts):
    def rank(mine):
        times = []
        for _ in range(REPEATS + 1):
            clusterctl.barrier()
            start = time.perf_counter()
            total = clusterctl.all_reduce(mine)
            clusterctl.barrier()
            times.append(time.perf_counter() - start)
        assert (total == clusterctl.context().size).all()
        return statistics.median(times[1:])

    return cluster.gather(cluster.run_on_all(rank, parts))[0]


def through_the_client(cluster, parts):
    serial = itertools.count()

    def work():
        total = sum(cluster.gather(parts))
        total[0] = next(serial)  # An argument equal to an earlier one would not be sent again.
        sums = cluster.gather(cluster.run_on_all(lambda total: total[1:].sum(), total))
        check(set(sums) == {(COUNT - 1) * len(parts)}, "the sum through the client")

    return median_seconds(work, REPEATS)


def open_mpi(workers, over_tcp):
    if not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")):
        return None
    tcp = ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"] if over_tcp else []
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", *tcp, "-n", str(workers), sys.executable, "-c", MPI]
    return float(subprocess.run([*tools.OFFLINE, *command], stdout=subprocess.PIPE, check=True).stdout)


def measure(workers, nodes):
    with tools.scratch(), clusterctl.local(workers // nodes, nodes) as cluster:
        parts = cluster.per_worker(numpy.ones, COUNT)
        ring, client = ours(cluster, parts), through_the_client(cluster, parts)
    mpi = open_mpi(workers, over_tcp=nodes > 1)
    return [workers, nodes, 1000 * ring, 1000 * client, client / ring, mpi and 1000 * mpi, mpi and ring / mpi]


if __name__ == "__main__":
    header = ["Workers", "Nodes", "`all_reduce`, ms", "Through the client, ms", "Times as fast"]
    rows = [measure(workers, nodes) for workers in (2, 4) for nodes in (1, workers)]
    table([[*header, "Open MPI, ms", "Times its time"], *rows])

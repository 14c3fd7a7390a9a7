"""Calls to a bare SSH host: `python -m benchmarks.host_calls`. It needs root and sshd."""

import os
from pathlib import Path

import numpy

import clusterctl
from benchmarks import tools
from benchmarks.network import lab
from benchmarks.tools import MIB, check, median_seconds, shell, table

SENT_MIB = 32


def round_trip_ms(cluster):
    def calls():
        check(all(cluster.submit(abs, -n).result() == n for n in range(1000)), "the calls")

    return median_seconds(calls, 5)


def rate(cluster, size):
    """Give the MiB a second, counting both ways."""

    def calls():
        arrays = [numpy.full(size // 8, int.from_bytes(os.urandom(4))) for _ in range(SENT_MIB * MIB // size)]
        handles = [cluster.submit(numpy.negative, array) for array in arrays]
        check([handle.result()[-1] for handle in handles] == [-array[0] for array in arrays], "the arrays")

    return 2 * SENT_MIB / median_seconds(calls, 5)


def cat_rate(hosts):
    Path("noise").write_bytes(os.urandom(8 * SENT_MIB * MIB))
    return 16 * SENT_MIB / median_seconds(lambda: shell(f"ssh -F {hosts.config} host1 cat <noise >/dev/null"), 3)


if __name__ == "__main__":
    with lab(1) as (hosts, _), tools.scratch():
        with tools.cluster("host1", "-n", 2, "--ssh-config", hosts.config), clusterctl.connect() as cluster:
            row = [round_trip_ms(cluster), *(rate(cluster, size) for size in (200 << 10, MIB, 4 * MIB))]
        header = ["One call, ms", "Arrays of 200 KiB, MiB/s", "Of 1 MiB", "Of 4 MiB", "`ssh host cat`"]
        table([header, [*row, cat_rate(hosts)]])

"""Moving large values: `python -m benchmarks.transfers`.

The two nodes are SSH hosts on loopback, so the link between them has CURVE. It needs sshd, and about 12 GiB of memory.
"""

import glob
import multiprocessing
import os
import statistics
import tempfile
from pathlib import Path

import numpy
import zmq

import clusterctl
from benchmarks import tools
from benchmarks.tools import MIB, check, peak_mib, seconds, table
from tests.sshd import ssh_hosts

SIZE_MIB, WINDOW = 256, 4


def serve(ports, secret):
    server = zmq.Context().socket(zmq.ROUTER)
    server.curve_server, server.curve_secretkey = True, secret
    ports.put(server.bind_to_random_port("tcp://127.0.0.1"))
    chunk = os.urandom(MIB)
    while True:
        server.send_multipart([server.recv_multipart()[0], chunk], copy=False)


def raw_rate():
    """Chunks of 1 MiB with four in flight, from memory and to nowhere."""
    public, secret = zmq.curve_keypair()
    spawning = multiprocessing.get_context("spawn")
    server = spawning.Process(target=serve, args=(ports := spawning.Queue(), secret), daemon=True)
    server.start()
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.curve_serverkey, (client.curve_publickey, client.curve_secretkey) = public, zmq.curve_keypair()
        client.connect(f"tcp://127.0.0.1:{ports.get()}")

        def work():
            for n in range(SIZE_MIB + WINDOW):
                if n >= WINDOW:
                    client.recv(copy=False)
                if n < SIZE_MIB:
                    client.send(b"")

        rate = SIZE_MIB / tools.median_seconds(work, 5)
    server.kill()
    return rate


def move(cluster, source, target, mebibytes):
    """The seconds from an array that is ready on one node to a task on another that has read its ends."""
    array = cluster.options(on=source).submit(numpy.ones, mebibytes * MIB, "u1")
    array.exception()
    ends = cluster.options(on=target)
    return seconds(lambda: check(ends.submit(lambda a: int(a[0] + a[-1]), array).result() == 2, "a moved array"))


def between_hosts():
    with tempfile.TemporaryDirectory() as folder, ssh_hosts(Path(folder), 2) as hosts:
        first, second = hosts.names
        with (
            tools.cluster("local", first, second, "-n", 1, "--ssh-config", hosts.config),
            clusterctl.connect() as cluster,
        ):
            direct = SIZE_MIB / statistics.median([move(cluster, first, second, SIZE_MIB) for _ in range(7)][2:])
            head = tools.status()["head"]["pid"]
            before = peak_mib(head)
            relayed = 2048 / move(cluster, "local1", first, 2048)  # Another host cannot dial a local node.
            growth = peak_mib(head) - before
    raw = raw_rate()
    header = ["Node to node, MiB/s", "Raw ZeroMQ with CURVE, MiB/s", "Share", "Relayed, MiB/s"]
    table([[*header, "Head's growth over 2 GiB, MiB"], [direct, raw, f"{direct / raw:.0%}", relayed, growth]])


def spilling():
    with tools.cluster("-n", 2, "--store-memory", "128M"), clusterctl.connect() as cluster:

        def work():
            parts = [cluster.submit(numpy.full, 2 * MIB, float(n)) for n in range(80)]
            check(cluster.submit(lambda parts: sum(part.mean() for part in parts), parts).result() == 3160, "the sum")
            return len(glob.glob(f"{os.environ['CLUSTERCTL_HOME']}/clusters/*/nodes/*/scratch/values/*"))

        spilled = []
        taken = seconds(lambda: spilled.append(work()))
    table([["Values of 16 MiB through a store of 128 MiB", "Spilled", "Seconds"], [80, spilled[0], taken]])


def huge():
    with tools.scratch(), clusterctl.local(1, nodes=2) as cluster:
        count = 5 * 1024 * MIB // 8
        array = cluster.options(on="local1").submit(numpy.arange, count)
        total = cluster.options(on="local2").submit(numpy.sum, array)
        taken = seconds(lambda: check(total.result() == array.result().sum() == count * (count - 1) // 2, "5 GiB"))
    table([["An array of 5 GiB made, moved to another local node, and summed there and in the client, s"], [taken]])


if __name__ == "__main__":
    between_hosts()
    spilling()
    huge()

"""SSH hosts that are network namespaces behind a switch, and cannot see the work folder. This needs root."""

import contextlib
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks import tools
from benchmarks.tools import MIB, shell
from tests.sshd import ssh_hosts

ROUND_TRIP_SECONDS = 0.08


class Network:
    """This puts each host in a namespace of its own, and can limit what every machine sends."""

    def __init__(self, count):
        self.holders = [subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) for _ in range(count)]
        ours = os.readlink("/proc/self/ns/net")
        tools.wait_for(lambda: all(os.readlink(f"/proc/{each.pid}/ns/net") != ours for each in self.holders))
        shell("ip link set lo up; ip link add switch type bridge; ip link set switch up")
        self.machines = {"": "uplink", **{f"nsenter -t {each.pid} -n": "eth0" for each in self.holders}}
        pids = [os.getpid(), *(each.pid for each in self.holders)]
        for number, (enter, link) in enumerate(self.machines.items(), 1):
            shell(f"ip link add port{number} type veth peer name {link} netns {pids[number - 1]}")
            shell(f"ip link set port{number} master switch up; {enter} ip link set lo up")
            shell(f"{enter} ip addr add 10.9.0.{number}/24 dev {link}; {enter} ip link set {link} up")

    def places(self):
        """Give each host's address, and the words that run a command in its namespace."""
        return [(f"10.9.0.{number}", enter.split()) for number, enter in enumerate(self.machines, 1) if enter]

    def limit(self, rate):
        for enter, link in self.machines.items():
            shell(f"{enter} tc qdisc replace dev {link} root tbf rate {rate} burst 1mb latency 20ms")


class Delay:
    """This forwards a local port to a host's sshd, and holds each byte for half of a round trip."""

    def __init__(self, address):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(address,), daemon=True).start()

    def _accept(self, address):
        while True:
            ends = self._listener.accept()[0], socket.create_connection(address)
            for source, target in ends, ends[::-1]:
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                held = queue.SimpleQueue()
                threading.Thread(target=self._read, args=(source, held), daemon=True).start()
                threading.Thread(target=self._write, args=(target, held), daemon=True).start()

    def _read(self, source, held):
        with contextlib.suppress(OSError):
            while data := source.recv(MIB):
                held.put((time.monotonic() + ROUND_TRIP_SECONDS / 2, data))
        held.put((0, b""))

    def _write(self, target, held):
        with contextlib.suppress(OSError):
            while (item := held.get())[1]:
                time.sleep(max(0, item[0] - time.monotonic()))
                target.sendall(item[1])
            target.shutdown(socket.SHUT_WR)


def sent_bytes():
    return int(
        subprocess.check_output("tc -s qdisc show dev uplink", shell=True, text=True).split("Sent")[1].split()[0]
    )


@contextlib.contextmanager
def lab(count):
    """Start the benchmark again in a network namespace of its own, and give the hosts and the network there."""
    if "BENCHMARK_INSIDE" not in os.environ:
        os.execvpe("unshare", ["unshare", "--net", *sys.orig_argv], os.environ | {"BENCHMARK_INSIDE": "1"})
    network = Network(count)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as hidden:
        tempfile.tempdir = hidden
        # A host that saw this environment would use it where it lies.
        hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', sys.prefix]
        places = [(address, [*words, *hide]) for address, words in network.places()]
        with ssh_hosts(Path(folder), count, Path(hidden), places) as hosts:
            yield hosts, network

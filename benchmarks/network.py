"""SSH hosts that are network namespaces behind a switch, and cannot see the work folder. This needs root."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import tools
from benchmarks.tools import shell
from tests.sshd import ssh_hosts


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
        with ssh_hosts(Path(folder), count, Path(hidden), network.places()) as hosts:
            yield hosts, network

"""A head on an SSH host: `python -m benchmarks.remote_head`. It needs root and sshd."""

import os
import statistics

import clusterctl
from benchmarks import tools
from benchmarks.network import Delay, lab
from benchmarks.tools import check, seconds, shell, table
from clusterctl.client.address import HeadAddress

CALLS = 20_000


def statuses(hosts):
    """Time them in turns, since the machine's speed drifts."""
    tunnel = HeadAddress.named().tunnel

    def first():
        tunnel.close()
        return seconds(tools.status)

    def local():
        return seconds(lambda: tools.clusterctl("status", "--json", "--cluster", "here"))

    tools.clusterctl("up", "-n", 1, "--cluster", "here")
    try:
        login = f"ssh -F {hosts.config} host1 true"
        rounds = [[first(), seconds(lambda: shell(login)), seconds(tools.status), local()] for _ in range(15)]
    finally:
        tools.clusterctl("down", "--cluster", "here")
    cold, ssh, warm, here = map(statistics.median, zip(*rounds, strict=True))
    header = ["The first `status`, s", "`ssh host true`, s", "Ratio", "A later one, s", "A local one, s", "Ratio"]
    table([header, [cold, ssh, cold / ssh, warm, here, warm / here]])


def calls_a_second():
    def calls():
        handles = [cluster.submit(abs, n) for n in range(CALLS)]
        check([handle.result() for handle in handles] == list(range(CALLS)), "the calls")

    with clusterctl.connect() as cluster:
        return CALLS / tools.median_seconds(calls, 3)


def narrow_link(hosts):
    """Send 2 MB as the arguments of 40 calls, from a head here to a host at 1 Mbit/s."""
    pieces = [os.urandom(50_000) for _ in range(40)]
    with (
        tools.cluster("host1", "-n", 2, "--ssh-config", hosts.config, "--head", "local"),
        clusterctl.connect() as cluster,
    ):
        cluster.submit(len, b"").result()
        shell("tc qdisc replace dev uplink root tbf rate 1mbit burst 32k latency 100ms")
        plain = seconds(lambda: shell(f"head -c 2000000 /dev/urandom | ssh -F {hosts.config} host1 'cat > /dev/null'"))
        ours = seconds(lambda: check(sum(cluster.map(len, pieces)) == 2_000_000, "the calls"))
    table([["2 MB at 1 Mbit/s, s", "Plain ssh, s", "Ratio"], [ours, plain, ours / plain]])


def main():
    with lab(1) as (hosts, _):
        rates = []
        for head in "host1", f"127.0.0.1:{Delay(hosts.addresses['host1']).port}":
            with tools.cluster("--head", head, head, "-n", 2, "--ssh-config", hosts.config):
                if head == "host1":
                    statuses(hosts)
                rates.append(calls_a_second())
        table([["No-op calls a second at 0 ms", "At 80 ms", "Ratio"], [*rates, rates[0] / rates[1]]])
        narrow_link(hosts)


if __name__ == "__main__":
    main()

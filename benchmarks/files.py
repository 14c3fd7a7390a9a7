"""Files on SSH hosts: `python -m benchmarks.files`.

It needs root, sshd, rsync and tc. Each host is a network namespace behind a switch, and cannot see the work folder.
"""

import os
import shlex
import subprocess
from pathlib import Path

from benchmarks import tools
from benchmarks.network import Delay, lab, sent_bytes
from benchmarks.tools import MIB, check, clusterctl, median_seconds, seconds, shell, table

DATA_BYTES = 2 * 10**9


def tiny_outputs(hosts):
    port, there = Delay(hosts.addresses["host1"]).port, hosts.home("host1")
    make = "mkdir {0}; for i in $(seq 400); do echo $i > {0}/$i; done"

    def submit():
        shell("rm -rf o")
        clusterctl("submit", "--out", "o", "--shell", make.format("{out}"))

    def tar():
        script = f"cd {there} && rm -rf o && {make.format('o')}; tar c o"
        shell(f"rm -rf o; ssh -F {hosts.config} -p {port} 127.0.0.1 {shlex.quote(script)} | tar x")

    with tools.cluster(f"127.0.0.1:{port}", "-n", 1, "--ssh-config", hosts.config):
        ours = median_seconds(submit, 5)
        check(len(os.listdir("o")) == 400, "the outputs")
        theirs = median_seconds(tar, 5)
    table([["400 tiny outputs at 80 ms, s", "`ssh tar`, s", "Ratio"], [ours, theirs, ours / theirs]])


def growth(hosts):
    rows = [["Other files", "A task with an item file, ms", "A task with a glob beside them, ms"]]
    for count in 2_000, 20_000:
        with tools.cluster("host1", "-n", 1, "--ssh-config", hosts.config):
            Path(".gitignore").write_text("items/\n")
            for folder, size in ("out", count), ("items", 1100):
                os.mkdir(folder)
                for number in range(size):
                    Path(folder, f"x{number}").write_text(f"{folder} {count} {number}")
            clusterctl("submit", "--", "true")

            def per_task(*words, items):
                """The first job's cost is mostly the project's, which the difference leaves out."""
                few, many = (
                    seconds(lambda part=part: clusterctl("submit", *words, ":::", *part))
                    for part in (items[:50], items[50:])
                )
                return 1000 * (many - few) / (len(items) - 100)

            sent = per_task("--", "cat", items=[f"items/x{number}" for number in range(1100)])
            globbed = per_task("--out", "out/{}-*", "--", "touch", "out/{}-a", items=range(1100))
            rows.append([count, sent, globbed])
    table(rows)


def data_set(hosts, network, rate):
    with tools.cluster(*hosts.names, "-n", 1, "--ssh-config", hosts.config):
        shell(f"mkdir ../data; for i in $(seq 20); do head -c {DATA_BYTES // 20} /dev/urandom > ../data/$i; done; sync")
        network.limit(rate)
        theirs = seconds(lambda: shell(f"rsync -a -e 'ssh -F {hosts.config}' ../data host1:{hosts.home('host1')}"))
        shell(f"rm -r {hosts.home('host1')}/data")
        words, before = ["submit", "--all-nodes", "--data", "d=../data", "--shell"], sent_bytes()
        ours = seconds(lambda: clusterctl(*words, "ls {d}"))
        sent = (sent_bytes() - before) / DATA_BYTES
        second = seconds(lambda: clusterctl(*words, "ls {d}"))
        local = subprocess.check_output("cat ../data/* | cksum", shell=True, text=True)
        check(clusterctl(*words, "cat {d}/* | cksum") == 3 * local, "the data set")
        shell("echo more >> ../data/1")
        before = sent_bytes()
        clusterctl(*words, "ls {d}")
        changed = (sent_bytes() - before) / MIB
    for name in hosts.names:
        shell(f"rm -r {hosts.home(name)}/.cache/clusterctl/data")
    return [rate, ours, theirs, ours / theirs, sent, second, changed]


def main():
    with lab(3) as (hosts, network):
        tiny_outputs(hosts)
        growth(hosts)
        header = ["Each link", "2 GB to 3 hosts, s", "`rsync` to one, s", "Ratio", "Times sent", "A second job, s"]
        rows = [data_set(hosts, network, rate) for rate in ("1gbit", "100gbit")]
        table([[*header, "MiB sent after an append"], *rows])


if __name__ == "__main__":
    main()

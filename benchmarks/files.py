"""Files on SSH hosts: `python -m benchmarks.files [project|ignored|outputs|data]`.

It needs root, sshd, rsync, GNU parallel and tc. Each host is a network namespace behind a switch, and cannot see the
work folder.
"""

import os
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import tools
from benchmarks.network import Delay, lab, sent_bytes
from benchmarks.tools import MIB, check, clusterctl, median_seconds, seconds, shell, table

DATA_BYTES = 2 * 10**9


def project_rounds(hosts):
    """Time jobs in a project of 5,000 files of 2 KB, and the same by hand over a connection that is open."""
    ssh = f"ssh -F {hosts.config} -o ControlMaster=auto -o ControlPersist=60 -o ControlPath={hosts.folder}/%n.socket"
    there, write = f"{hosts.home('host1')}/copy", "mkdir -p out; for i in $(seq 500); do echo $i $$ > out/$i; done"
    edit, ours, theirs = "echo more >> 0/0", {}, {}

    def by_hand(script):
        shell(f"rsync -a -e '{ssh}' ./ host1:{there} && {ssh} host1 {shlex.quote(f'cd {there}; {script}')}")
        shell(f"rsync -a -e '{ssh}' host1:{there}/ .")

    def submit(script):
        clusterctl("submit", "--shell", script)

    def run(times, job):
        first = []
        for _ in range(3):
            shell(f"rm -rf {there} *")
            for number in range(5000):
                Path(folder := str(number % 50)).mkdir(exist_ok=True)
                Path(folder, str(number)).write_text(os.urandom(1000).hex())
            shell("sync; sleep 3")
            first.append(seconds(lambda: job("test -s 49/4999")))
        times["The first job"] = statistics.median(first)
        times["A job after one edit"] = median_seconds(lambda: (shell(edit), job("grep -q more 0/0")), 9)
        times["A job that writes 500 small files"] = median_seconds(lambda: (shell("rm -rf out"), job(write)), 9)
        check(len(os.listdir("out")) == 500, "the outputs")

    with tools.cluster("host1", "host2", "-n", 1, "--ssh-config", hosts.config):
        shell(f"{ssh} host1 true")
        run(ours, submit)
        run(theirs, by_hand)
        work = "100 empty commands, against GNU parallel with `-M`"
        ours[work] = median_seconds(lambda: clusterctl("submit", "--", "true", ":::", *range(100)), 5)
        logins = ",".join(f"1/ssh -F {hosts.config} {name}" for name in ("host1", "host2"))
        theirs[work] = median_seconds(lambda: shell(f"seq 100 | parallel --will-cite -M -S '{logins}' true"), 1)
    shell(f"{ssh} -q -O exit host1")
    rows = ([work, ours[work], theirs[work], ours[work] / theirs[work]] for work in ours)
    table([["Work", "Seconds", "The peer's", "Ratio"], *rows])


def on_demand(hosts):
    """Time what a folder's ignored files cost."""
    with tools.cluster("host1", "-n", 1, "--ssh-config", hosts.config):
        shell("echo data > .gitignore; mkdir data; head -c 10M /dev/urandom > data/one")

        def read_one():
            shell("echo more >> data/one")
            clusterctl("submit", "--shell", "cksum data/on?")

        alone = median_seconds(read_one, 5)
        for number in range(100_000):
            Path(folder := f"data/{number % 200}").mkdir(exist_ok=True)
            with open(f"{folder}/{number}", "wb") as file:
                file.truncate(500_000)
        shell("sync; sleep 3")
        first, among = seconds(read_one), median_seconds(read_one, 5)
        opens = "import os, time; t = time.time(); [os.close(os.open('.gitignore', 0)) for _ in range(50_000)]"
        opens += "; print((time.time() - t) * 20)"
        held = float(clusterctl("submit", "--", "python3", "-c", opens))
    port, there = Delay(hosts.addresses["host1"]).port, f"{hosts.home('host1')}/untarred"
    with tools.cluster(f"127.0.0.1:{port}", "-n", 1, "--ssh-config", hosts.config):
        shell("echo data > .gitignore; mkdir data")
        for number in range(10_000):
            Path("data", str(number)).write_text(os.urandom(1000).hex())
        shell("sync; sleep 3")
        small = seconds(
            lambda: check(clusterctl("submit", "--shell", "cat data/* | wc -c") == "20000000\n", "the files")
        )
        ssh = f"ssh -F {hosts.config} -p {port} 127.0.0.1"
        tar = seconds(lambda: shell(f"tar c data | {ssh} 'mkdir {there} && tar x -C {there}'"))
    header = ["One of 10 MB alone, s", "Among 100,000, s", "The first time, s", "A held open, µs"]
    table([[*header, "10,000 small at 80 ms, s", "`tar | ssh tar`, s"], [alone, among, first, held, small, tar]])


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
    parts = sys.argv[1:] or ["project", "ignored", "outputs", "data"]
    with lab(3) as (hosts, network):
        if "project" in parts:
            project_rounds(hosts)
        if "ignored" in parts:
            on_demand(hosts)
        if "outputs" in parts:
            tiny_outputs(hosts)
            growth(hosts)
        if "data" in parts:
            header = ["Each link", "2 GB to 3 hosts, s", "`rsync` to one, s", "Ratio", "Times sent", "A second job, s"]
            rows = [data_set(hosts, network, rate) for rate in ("1gbit", "100gbit")]
            table([[*header, "MiB sent after an append"], *rows])


if __name__ == "__main__":
    main()

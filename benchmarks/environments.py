"""Packages for a bare SSH host: `python -m benchmarks.environments [RATE...]`.

Run it from a virtual environment that has pandas, and whatever else it is to be measured with. A rate is the link's,
by default `1gbit`. It needs root, sshd and tc.
"""

import functools
import json
import os
import statistics
import sys
from pathlib import Path

from benchmarks import tools
from benchmarks.network import lab, sent_bytes
from benchmarks.tools import MIB, check, clusterctl, seconds, shell, table

ROUNDS, LATER_ROUNDS = 3, 21
NOTHING = "--", "python", "-c", "pass"
PANDAS = "--", "python", "-c", "import pandas"


def a_third():
    """List files of this environment that make up a third of its size, and give that whole size."""
    paths = sorted(path for path in Path(sys.prefix).rglob("*") if path.is_file() and not path.is_symlink())
    total, listed, size = sum(path.stat().st_size for path in paths), [], 0
    for path in paths:
        if (size := size + path.stat().st_size) > total / 3:
            break
        listed.append(f"{str(path)[1:]}\n")
    return "".join(listed), total


def first_job(hosts, *words):
    """Time a job on a host that has never been sent a package, from a machine that has never sent any."""
    shell(f"rm -rf {hosts.home('host1')}/.cache/clusterctl/packages")
    with tools.cluster("host1", "-n", 1, "--ssh-config", hosts.config):
        shell("sync")
        before = sent_bytes()
        return seconds(lambda: clusterctl("submit", *words)), (sent_bytes() - before) / MIB


def by_tar(hosts, names):
    with tools.scratch():
        Path("names").write_text(names)
        shell(f"mkdir {(folder := hosts.home('host1') / 'tar')}; sync")
        taken = seconds(lambda: shell(f"tar cC / -T names | ssh -F {hosts.config} host1 tar xC {folder}"))
        shell(f"rm -r {folder}")
    return taken


def later_jobs(hosts):
    with tools.cluster("host1", "-n", 1, "--ssh-config", hosts.config):
        import pandas

        said = clusterctl("submit", "--", "python", "-c", "import pandas; print(pandas.__version__)")
        [ran_with] = json.loads(clusterctl("inspect", "last", "--json"))["environments"]
        check(said.strip() == pandas.__version__ == ran_with["sent"]["pandas"], "the version of pandas")
        jobs = [functools.partial(clusterctl, "submit", *flag, *NOTHING) for flag in ([], ["--no-sync"])]
        rounds = [
            list(map(seconds, jobs)) for _ in range(LATER_ROUNDS)
        ]  # They take turns, as the machine's speed drifts.
    return list(map(statistics.median, zip(*rounds, strict=True)))


def main(rates):
    os.environ["PATH"] = f"{sys.prefix}/bin:/usr/bin:/bin:/usr/sbin:/sbin"
    with lab(1) as (hosts, network):
        names, total = a_third()
        rows = [[f"From {total / MIB:,.0f} MiB", "Ours, s", "MiB sent", "Against", "That, s"]]
        for rate in rates:
            network.limit(rate)
            rounds = [
                (
                    *first_job(hosts, *NOTHING),
                    first_job(hosts, "--no-sync", *NOTHING)[0],
                    *first_job(hosts, *PANDAS),
                    by_tar(hosts, names),
                )
                for _ in range(ROUNDS)
            ]
            nothing, little, unsynced, pandas, size, tar = map(statistics.median, zip(*rounds, strict=True))
            later, plain = later_jobs(hosts)
            rows.append([f"A first job that imports nothing, {rate}", nothing, little, "`--no-sync`", unsynced])
            rows.append([f"A first job that imports pandas, {rate}", pandas, size, "`tar \\| ssh tar` of a third", tar])
            rows.append([f"A later job, {rate}", later, 0, "`--no-sync`", plain])
        table(rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["1gbit"])

"""A real two-node Slurm for tests, in namespaces of its own, so that it meets no other and leaves nothing behind."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from clusterctl.base.files import tail
from tests.servers import required, unavailable, wait_until

PROGRAMS = ["slurmctld", "slurmd", "munged", "sbatch", "squeue", "scancel", "sinfo", "unshare", "nsenter", "ip"]
NAMESPACES = ["--net", "--mount", "--pid", "--uts"]

CONFIG = """\
ClusterName=lab
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmctldPidFile={folder}/controller.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
KillWait=5
MailProg=/bin/true
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=8
PartitionName=main Nodes=ALL Default=YES
"""

# The first process of the namespaces. When its stdin closes it exits, and the kernel ends all the others.
BOOT = """
set -e
echo localhost > /proc/sys/kernel/hostname
ip link set lo up
ip address add 192.0.2.1/32 dev lo  # Name look-ups fail on a machine that has only loopback addresses.
mount -t tmpfs -o mode=755 none /run
mkdir /run/munge
munged --force --key-file=munge.key --seed-file=/run/munge/seed --log-file=/run/munge/log
slurmctld -D -c &
slurmd -D -N n1 &
slurmd -D -N n2 &
touch booted
read -r nothing
"""


class Slurm(NamedTuple):
    """Run `prefix + command` with `environment` to use this Slurm. Process ids in there are not the caller's."""

    prefix: list[str]
    environment: dict[str, str]  # All of the caller's, and what Slurm needs.

    def run(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([*self.prefix, *command], env=self.environment, capture_output=True, text=True)


@contextlib.contextmanager
def slurm(folder: Path) -> Iterator[Slurm]:
    """Nodes n1 and n2, of 8 CPUs each, in the partition `main`."""
    path = dict.fromkeys([*os.get_exec_path(), *(os.path.dirname(required(program)) for program in PROGRAMS)])
    unshare = [required("unshare"), *NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
    if (trial := subprocess.run([*unshare, "true"], capture_output=True, text=True)).returncode:
        unavailable(f"Slurm needs namespaces, which need root: {trial.stderr.strip()}")
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    environment = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf"), "PATH": os.pathsep.join(path)}
    log = folder / "slurm.log"
    with (
        log.open("wb") as output,
        subprocess.Popen(
            [*unshare, "sh", "-c", BOOT],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=environment,
        ) as keeper,
    ):
        wait_until((folder / "booted").exists, lambda: tail(log))
        [first] = psutil.Process(keeper.pid).children()
        enter = f'exec nsenter --target {first.pid} {" ".join(NAMESPACES)} env --chdir="$PWD" "$@"'
        cluster = Slurm(["sh", "-c", enter, "sh"], environment)
        wait_until(lambda: cluster.run("sinfo", "-hNo", "%T").stdout.split() == ["idle", "idle"], lambda: tail(log))
        yield cluster

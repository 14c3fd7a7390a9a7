"""The `doctor` command."""

from multiprocessing.pool import ThreadPool

from clusterctl.cli.cluster_request import cluster_request
from clusterctl.cli.shared_flags import (
    ClusterName,
    HostArguments,
    Hostfile,
    Json,
    Python,
    Requirements,
    Setup,
    Slurm,
    SshConfig,
    UpOptions,
)
from clusterctl.cli.views import terminal
from clusterctl.client.address import HeadAddress, RemoteAddress
from clusterctl.launch.doctor import Finding, examine
from clusterctl.launch.folders import ClusterFolder

HOSTS_AT_ONCE = 32


def doctor(
    hosts: HostArguments = None,
    hostfile: Hostfile = None,
    python: Python = None,
    setup: Setup = None,
    requirements: Requirements = None,
    ssh_config: SshConfig = None,
    slurm: Slurm = None,
    cluster: ClusterName = None,
    json: Json = False,
) -> int:
    """Check that hosts could run nodes, without starting any.

    It tries the login, Python, packages, disk, clock, GPUs and tunnel, and warns where a host kills a user's processes
    at logout. Without hosts it checks the cluster's own, or this machine. It exits 1 if a check fails, and 125 if a
    login does.

    $ clusterctl doctor lab1 lab2
    $ clusterctl doctor --hostfile hosts.txt --setup 'module load python'
    """
    address = HeadAddress.named(cluster)
    folder = ClusterFolder.named(address.name.rpartition(":")[2])
    config = folder.config_or_blank()
    if isinstance(address, RemoteAddress) and not (hosts or hostfile):  # Its hosts are checked from here.
        ours = address.tunnel.remote.login
        theirs = [member._replace(kind="ssh", ssh_config=ours.ssh_config) for member in address.config().members]
        config = config._replace(members=[member for member in theirs if member.host] or [ours])
    given = UpOptions(
        hostfile=hostfile, python=python, setup=setup, requirements=requirements, ssh_config=ssh_config, slurm=slurm
    )
    members = cluster_request(config, hosts, given).members
    failed = set()
    with ThreadPool(min(len(members), HOSTS_AT_ONCE)) as pool:  # Its threads do not hold up Ctrl-C.
        reports = pool.imap(lambda member: examine(member, folder.wheels), members)
        for member, findings in zip(members, reports, strict=True):
            failed |= {finding.check for finding in findings if finding.state == "failed"}
            if json:
                checks = [finding._asdict() for finding in findings]
                terminal.print_json({"host": member.name, "state": _worst(findings), "checks": checks})
            else:
                print(f"{member.name}: {_worst(findings)}", *map(_line, findings), sep="\n", flush=True)
    if "login" in failed:
        return 125
    return 1 if failed else 0


def _worst(findings: list[Finding]) -> str:
    return max((finding.state for finding in findings), key=["ok", "warning", "failed"].index)


def _line(finding: Finding) -> str:
    start = f"  {finding.check:10}{finding.state:9}"
    return start + terminal.harmless(finding.detail).replace("\n", "\n" + " " * len(start))

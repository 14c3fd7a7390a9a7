"""The `up` command."""

from clusterctl.cli import terminal
from clusterctl.cli.operating.health import headline, status_data
from clusterctl.cli.options import ClusterName, HostArguments, Json, UpOptions
from clusterctl.cli.starting import start
from clusterctl.cli.wishes import wish_for
from clusterctl.launch.clusters import ClusterFolder


def up(options: UpOptions, hosts: HostArguments = None, cluster: ClusterName = None, json: Json = False) -> None:
    """Start a cluster, add hosts to it, or resume it.

    It changes nothing that is fine, so it is safe to repeat. Without hosts it means the cluster's own, or this machine
    if there is no cluster yet. A host needs only sshd and Python 3.11 or newer.

    $ clusterctl up -n 4
    $ clusterctl up lab1 lab2 ada@gpu[1-4] -r requirements.txt
    $ clusterctl up --slurm '--partition=short --time=2:00:00' --nodes 4 --min-nodes 1
    """
    folder = ClusterFolder.named(cluster)
    status = start(folder, wish_for(folder, hosts, options))
    if json:
        terminal.print_json(status_data(folder.name, status))
    else:
        terminal.notice(headline(folder.name, status))

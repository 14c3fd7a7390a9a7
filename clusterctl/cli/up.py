"""The `up` command."""

from clusterctl.cli.options import ClusterName, HostArguments, Json, UpOptions
from clusterctl.cli.starting import start
from clusterctl.cli.wishes import wish_for
from clusterctl.launch.clusters import ClusterFolder


def up(options: UpOptions, hosts: HostArguments = None, cluster: ClusterName = None, json: Json = False) -> None:
    """Start a cluster, add hosts to it, or resume it after a crash.

    $ clusterctl up lab1 lab2 lab3
    """
    folder = ClusterFolder.named(cluster)
    start(folder, wish_for(folder, hosts, options))

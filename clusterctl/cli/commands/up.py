"""The `up` command."""

import contextlib
import shlex
import sys
from collections.abc import Sequence
from typing import Annotated, Any

from clusterctl.cli.cluster_request import cluster_request, ssh_config_path
from clusterctl.cli.declaring import option
from clusterctl.cli.shared_flags import ClusterName, HostArguments, Json, UpOptions
from clusterctl.cli.suggestions import complete_hosts
from clusterctl.cli.views import systemd, terminal
from clusterctl.cli.views.starting import start
from clusterctl.cli.views.status import headline, status_data
from clusterctl.client.address import HeadAddress, RemoteAddress
from clusterctl.errors import InvalidRequest
from clusterctl.launch.folders import ClusterConfig, ClusterFolder
from clusterctl.protocol.client import Status
from clusterctl.protocol.stored import NodeSpec

Head = Annotated[
    str | None,
    option(
        "--head HOST",
        "Run the head on this host, or with `local` on this machine. By default, where it last ran.",
        autocompletion=complete_hosts,
    ),
]
PrintUnit = Annotated[
    bool, option("--print-unit", "Start nothing, and print a systemd user unit that runs this at boot.")
]


def up(
    options: UpOptions,
    hosts: HostArguments = None,
    head: Head = None,
    print_unit: PrintUnit = False,
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Start a cluster, add hosts to it, or resume it.

    It changes nothing that is fine, so it is safe to repeat. Without hosts it means those of the project's
    clusterctl.toml, the cluster's own, those of the Slurm allocation that it runs in, or else this machine. A host
    needs only sshd, sh and tar.

    $ clusterctl up -n 4
    $ clusterctl up lab1 lab2 ada@gpu[1-4] -r requirements.txt
    $ clusterctl up lab3 --label big --limit db=2
    $ clusterctl up --head lab1 lab1 lab2 lab3
    $ clusterctl up --slurm '--partition=short --time=2:00:00' --nodes 4 --min-nodes 1
    """
    present = HeadAddress.named(cluster)
    address = _address(present, head, options)
    names_nodes = bool(hosts or options.hostfile or options.nodes or options.slurm is not None)
    if print_unit:
        cluster_request(ClusterConfig(""), hosts, options)
        typed = [word for word in sys.argv[1:] if word != "--print-unit"]
        extra = ["--min-nodes=1"] if options.min_nodes is None else []
        extra.append(f"--cluster={address.name}")
        print(systemd.unit(address.name.rpartition(":")[2], [typed[0], *extra, *typed[1:]]))
        return
    if head and _host_of(address) != _host_of(present):
        _give_up_place(present, head)
    if isinstance(address, RemoteAddress):
        status = _up_there(address, hosts, options, names_nodes=names_nodes)
    else:
        folder = ClusterFolder.named(cluster)
        config = folder.config_or_blank()
        request = cluster_request(config, hosts, options)
        if not names_nodes:
            _recall_hosts(config, "this machine")
        status = start(folder, request)
    terminal.print_outcome(json, status_data(address.name, status), headline(address.name, status))


def _address(present: HeadAddress, head: str | None, options: UpOptions) -> HeadAddress:
    """Say where the head is to be. A host that had it before keeps the options that are not given again."""
    if head is None and not present.is_remote:
        return present
    from clusterctl.launch.remote_head import RemoteHead, one_host

    name = present.name
    given = NodeSpec("", "ssh", python=options.python, setup=options.setup, ssh_config=ssh_config_path(options))
    login = one_host(head, "--head", given) if head and head != "local" else None
    if isinstance(present, RemoteAddress) and (not head or (login and (login.host, login.port) == _host_of(present))):
        old = present.tunnel.remote
        typed: dict[str, Any] = {field: value for field, value in given._asdict().items() if value}
        return RemoteAddress(name, old._replace(login=old.login._replace(**typed)))
    if ":" in name:
        raise InvalidRequest(f"--head {head} contradicts --cluster {name}")
    return RemoteAddress(name, RemoteHead(name, login)) if login else HeadAddress(ClusterFolder.named(name))


def _host_of(address: HeadAddress) -> tuple[str, int | None] | None:
    login = address.tunnel.remote.login if isinstance(address, RemoteAddress) else None
    return (login.host, login.port) if login else None


def _give_up_place(present: HeadAddress, head: str) -> None:
    """Give up the place that the head had, which a cluster that is up cannot do."""
    if isinstance(present, RemoteAddress):
        members, old = present.config().members if present.has_head() else (), present.tunnel.remote
    else:
        members, old = ClusterFolder.named(present.name).config_or_blank().members, None
    if members:
        problem = f"cluster {present.name} is up, with its head on {old.login.name if old else 'this machine'}"
        advice = "First run `clusterctl down`, or give the new one another name with --cluster."
        raise InvalidRequest(f"--head {head}: {problem}\n{advice}")
    if old:
        terminal.notice(f"earlier jobs stay on {old.login.name}, as --cluster {old.login.name}:{old.name}")
    if old and head == "local":
        old.forget()


def _up_there(address: RemoteAddress, hosts: Sequence[str] | None, options: UpOptions, *, names_nodes: bool) -> Status:
    from clusterctl.admin.remote_lifecycle import RemoteCluster

    cluster_request(ClusterConfig(""), hosts, options._replace(min_nodes=None))  # A mistake should cost no login.
    terminal.notice(f"starting the head on {address.tunnel.remote.login.name}")
    with contextlib.ExitStack() as stack:
        cluster = RemoteCluster.installed(address, stack)
        request = cluster_request(cluster.config, hosts, options, fit=cluster.seen_from_there)
        if not names_nodes:
            _recall_hosts(cluster.config, "the head's machine")
        if ":" not in address.name:
            address.tunnel.remote.remember()
        return start(cluster, request)


def _recall_hosts(config: ClusterConfig, where: str) -> None:
    if not config.members and config.former:
        terminal.notice(
            f"starting on {where}. Before `down`, this cluster had {', '.join(config.former)}\n"
            f"`clusterctl up {shlex.join(config.former)}` adds them again, and clusterctl.toml would remember them."
        )

"""This is the `up` command, which turns its options into the members and settings that they ask for."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from clusterctl.admin.lifecycle import ClusterRequest
from clusterctl.base.names import parse_amounts, parse_labels
from clusterctl.base.units import parse_duration, parse_size
from clusterctl.cli.shared_flags import ClusterName, HostArguments, Json, UpOptions
from clusterctl.cli.suggestions import complete_hosts
from clusterctl.cli.views import systemd, terminal
from clusterctl.cli.views.starting import start
from clusterctl.cli.views.status import headline, status_data
from clusterctl.cli.views.terminal import counted
from clusterctl.client.connection import HeadAddress, RemoteAddress
from clusterctl.errors import InvalidRequest
from clusterctl.launch.folders import ClusterConfig, ClusterFolder
from clusterctl.launch.hosts import parse_hosts, read_hostfile
from clusterctl.protocol.client import Status
from clusterctl.protocol.stored import NodeSpec, Settings, Share

_UNDER_SLURM = ("slurm", "srun")

Head = Annotated[
    str | None,
    typer.Option(
        "--head",
        metavar="HOST",
        help="Run the head on this host, or with `local` on this machine. By default, where it last ran.",
        autocompletion=complete_hosts,
    ),
]
PrintUnit = Annotated[
    bool, typer.Option("--print-unit", help="Start nothing, and print a systemd user unit that runs this at boot.")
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
    is_plain = not (hosts or options.hostfile or options.nodes or options.slurm is not None)
    if print_unit:
        cluster_request(ClusterConfig(""), hosts, options)
        typed = [word for word in sys.argv[1:] if word != "--print-unit"]
        extra = [*["--min-nodes=1"] * (options.min_nodes is None), f"--cluster={address.name}"]
        print(systemd.unit(address.name.rpartition(":")[2], [typed[0], *extra, *typed[1:]]))
        return
    if head and _host_of(address) != _host_of(present):
        _leave(present, head)
    if isinstance(address, RemoteAddress):
        status = _up_there(address, hosts, options, is_plain)
    else:
        folder = ClusterFolder.named(cluster)
        request = cluster_request(config := folder.config_or_blank(), hosts, options)
        _recall_hosts(config if is_plain else None, "this machine")
        status = start(folder, request)
    if json:
        terminal.print_json(status_data(address.name, status))
    else:
        terminal.notice(headline(address.name, status))


def _address(present: HeadAddress, head: str | None, options: UpOptions) -> HeadAddress:
    """Say where the head is to be. A host that had it before keeps the options that are not given again."""
    if head is None and not present.is_remote:
        return present
    from clusterctl.launch.remote_head import RemoteHead, one_host

    name = present.name
    given = NodeSpec("", "ssh", python=options.python, setup=options.setup, ssh_config=_ssh_config(options))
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


def _leave(present: HeadAddress, head: str) -> None:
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


def _up_there(address: RemoteAddress, hosts: Sequence[str] | None, options: UpOptions, is_plain: bool) -> Status:
    from clusterctl.admin.remote_lifecycle import RemoteCluster

    cluster_request(ClusterConfig(""), hosts, options._replace(min_nodes=None))  # A mistake should cost no login.
    terminal.notice(f"starting the head on {address.tunnel.remote.login.name}")
    with contextlib.ExitStack() as stack:
        cluster = RemoteCluster.installed(address, stack)
        request = cluster_request(cluster.config, hosts, options, fit=cluster.seen_from_there)
        _recall_hosts(cluster.config if is_plain else None, "the head's machine")
        if ":" not in address.name:
            address.tunnel.remote.remember()
        return start(cluster, request)


def _recall_hosts(config: ClusterConfig | None, where: str) -> None:
    if config and not config.members and config.former:
        terminal.notice(
            f"starting on {where}. Before `down`, this cluster had {', '.join(config.former)}\n"
            f"`clusterctl up {shlex.join(config.former)}` adds them again, and clusterctl.toml would remember them."
        )


def cluster_request(
    config: ClusterConfig,
    hosts: Sequence[str] | None,
    options: UpOptions,
    private: bool = False,
    fit: Callable[[NodeSpec], NodeSpec] | None = None,
) -> ClusterRequest:
    """Make the request. What is not given stays as the cluster has it. `fit` suits a node to the head's machine."""
    present = {member.name: member for member in config.members}
    chosen = members_for(hosts, options, config.members, is_head_here=fit is None)
    named = _distinct([(fit or _fitted)(member) for member in chosen])
    members = [_laid_over(present.get(member.name), member) for member in _with_slurm_options(named, options)]
    if options.min_nodes and options.min_nodes > len(members):
        raise InvalidRequest(f"--min-nodes {options.min_nodes} is more than the {counted(len(members), 'node')} named")
    settings = _settings(options, config.settings if config.members else Settings())
    return ClusterRequest(members, settings, options.min_nodes, private)


def members_for(
    hosts: Sequence[str] | None, options: UpOptions, present: Sequence[NodeSpec] = (), is_head_here: bool = True
) -> list[NodeSpec]:
    """Give the nodes that are named, or else those present, the allocation's or this machine, with the options."""
    given = NodeSpec(
        name="",
        kind="",
        workers=options.workers,
        python=options.python,
        setup=options.setup,
        requirements=_file(options.requirements, "--requirements"),
        ssh_config=_ssh_config(options),
        slurm=options.slurm,
        store_memory=None if options.store_memory is None else parse_size(options.store_memory, "--store-memory"),
        labels=parse_labels(options.label, "--label") if options.label else None,
        nice=options.nice,
    )
    named = parse_hosts(hosts or (), given)
    if options.hostfile is not None:
        named += read_hostfile(Path(options.hostfile).expanduser(), given)
    kind = "local" if options.slurm is None else "slurm"
    if named and kind == "slurm":
        raise InvalidRequest("--slurm chooses the hosts, so name none\nTo have both, run `up` once for each.")
    if named and not options.nodes:
        return named
    if kind == "local" and is_head_here and not (options.nodes or present) and "SLURM_JOB_ID" in os.environ:
        from clusterctl.launch.srun import allocated_nodes

        if allocated := allocated_nodes(given):
            return allocated
    if options.nodes or not (kept := [member for member in present if kind in ("local", member.kind)]):
        return named + [given._replace(name=f"{kind}{n + 1}", kind=kind) for n in range(options.nodes or 1)]
    return [given._replace(name=old.name, kind=old.kind, host=old.host, port=old.port) for old in kept]


def _with_slurm_options(members: list[NodeSpec], options: UpOptions) -> list[NodeSpec]:
    address, idle = options.head_address, options.idle_timeout
    for flag, value, kinds in ("--head-address", address, _UNDER_SLURM), ("--idle-timeout", idle, ["slurm"]):
        if value is not None and not any(member.kind in kinds for member in members):
            raise InvalidRequest(f"{flag} is for Slurm nodes, and there are none\nAdd --slurm, or leave it out.")
    if address is not None and not re.fullmatch(r"\w[\w.-]*|\[?[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*\]?", address):
        raise InvalidRequest(f"--head-address: {address!r} is not a host's name or address\nIt takes no port.")
    address = address and address.strip("[]")
    seconds = None if idle is None else parse_duration(idle, "--idle-timeout")
    members = [member._replace(head_address=address) if member.kind in _UNDER_SLURM else member for member in members]
    return [member._replace(idle_timeout=seconds) if member.kind == "slurm" else member for member in members]


def _ssh_config(options: UpOptions) -> str | None:
    return options.ssh_config if options.ssh_config == "none" else _file(options.ssh_config, "--ssh-config")


def _file(path: str | None, option: str) -> str | None:
    """Make a path absolute, because the head reads it later and from another folder."""
    if path is None:
        return None
    whole = os.path.abspath(os.path.expanduser(path))
    if not os.path.exists(whole) or os.path.isdir(whole):
        raise InvalidRequest(f"{option}: there is no file {path}")
    return whole


def _fitted(member: NodeSpec) -> NodeSpec:
    if member.kind == "ssh":
        return member
    python = member.python
    if python and os.sep in python:  # Resolving its links would leave its virtual environment.
        python = os.path.abspath(os.path.expanduser(python))
    return member._replace(python=python, ssh_config=None)


def _distinct(members: list[NodeSpec]) -> list[NodeSpec]:
    by_name: dict[str, NodeSpec] = {}
    for member in members:
        if by_name.setdefault(member.name, member) != member:
            raise InvalidRequest(f"{member.name} is named twice, with different users or options")
    return list(by_name.values())


def _laid_over(old: NodeSpec | None, new: NodeSpec) -> NodeSpec:
    if old is None:
        return new
    if old.kind != new.kind:
        raise InvalidRequest(f"this cluster already has a {old.kind} node named {old.name}")
    given: dict[str, Any] = {field: value for field, value in new._asdict().items() if value is not None}
    if "@" not in new.host:  # A node's name is enough to mean it, whichever user it logs in as.
        given["host"] = old.host
    return old._replace(**given)


def _settings(options: UpOptions, settings: Settings) -> Settings:
    typed = {field: getattr(options, field) for field in Settings._fields if field != "limits"}
    given: dict[str, Any] = {
        key: parse_duration(value, f"--{key.replace('_', '-')}") if isinstance(value, str) else value
        for key, value in typed.items()
        if value is not None
    }
    sizes = dict(settings.limits) | parse_amounts(options.limit or (), "--limit")
    return settings._replace(**given, limits=tuple(Share(name, size) for name, size in sorted(sizes.items()) if size))

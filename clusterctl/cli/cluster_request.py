"""The members and settings that the options of `up`, `run` and `doctor` ask for.

Only what is typed changes: a node or a setting that the cluster has keeps every value that is not given again. That is
what makes `up` safe to repeat, and why an option that was left out is None here rather than its default.
"""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from clusterctl.admin.lifecycle import ClusterRequest
from clusterctl.base.names import parse_amounts, parse_labels
from clusterctl.base.units import parse_duration, parse_size
from clusterctl.cli.shared_flags import UpOptions
from clusterctl.cli.views.terminal import counted
from clusterctl.errors import InvalidRequest
from clusterctl.launch.folders import ClusterConfig
from clusterctl.launch.hosts import parse_hosts, read_hostfile
from clusterctl.protocol.stored import NodeSpec, Settings, Share

_UNDER_SLURM = ("slurm", "srun")


def cluster_request(
    config: ClusterConfig,
    hosts: Sequence[str] | None,
    options: UpOptions,
    private: bool = False,
    fit: Callable[[NodeSpec], NodeSpec] | None = None,
) -> ClusterRequest:
    """Make the request. What is not given stays as the cluster has it. `fit` suits a node to the head's machine."""
    present = {member.name: member for member in config.members}
    chosen = _members_for(hosts, options, config.members, is_head_here=fit is None)
    named = _distinct([(fit or _for_this_machine)(member) for member in chosen])
    members = [_laid_over(present.get(member.name), member) for member in _with_slurm_options(named, options)]
    if options.min_nodes and options.min_nodes > len(members):
        raise InvalidRequest(f"--min-nodes {options.min_nodes} is more than the {counted(len(members), 'node')} named")
    settings = _settings(options, config.settings if config.members else Settings())
    return ClusterRequest(members, settings, options.min_nodes, private)


def _members_for(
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
        ssh_config=ssh_config_path(options),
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
    kept = [member for member in present if kind == "local" or member.kind == kind]
    if kept and not options.nodes:
        return [given._replace(name=old.name, kind=old.kind, host=old.host, port=old.port) for old in kept]
    return named + [given._replace(name=f"{kind}{n + 1}", kind=kind) for n in range(options.nodes or 1)]


def node_names(word: str) -> list[str]:
    """Give the names that `up` would give the nodes of a host or a range of hosts."""
    return [node.name for node in parse_hosts([word], NodeSpec("", ""))]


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


def ssh_config_path(options: UpOptions) -> str | None:
    return options.ssh_config if options.ssh_config == "none" else _file(options.ssh_config, "--ssh-config")


def _file(path: str | None, option: str) -> str | None:
    """Make a path absolute, because the head reads it later and from another folder."""
    if path is None:
        return None
    whole = os.path.abspath(os.path.expanduser(path))
    if not os.path.exists(whole) or os.path.isdir(whole):
        raise InvalidRequest(f"{option}: there is no file {path}")
    return whole


def _for_this_machine(member: NodeSpec) -> NodeSpec:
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

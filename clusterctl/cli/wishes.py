"""From the options of `up` to the members and settings that they ask for."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clusterctl.cli.options import UpOptions
from clusterctl.cli.terminal import counted
from clusterctl.client.lifecycle import Wish
from clusterctl.errors import InvalidRequest
from clusterctl.launch.clusters import ClusterConfig, ClusterFolder
from clusterctl.launch.hosts import parse_hosts, read_hostfile
from clusterctl.protocol.members import Member, Settings
from clusterctl.protocol.units import parse_duration, parse_size


def wish_for(folder: ClusterFolder, hosts: Sequence[str] | None, options: UpOptions, private: bool = False) -> Wish:
    """What is not given stays as the cluster has it."""
    config = folder.config() if folder.exists() else ClusterConfig("")
    present = {member.name: member for member in config.members}
    members = [_laid_over(present.get(member.name), member) for member in members_for(hosts, options, config.members)]
    if options.min_nodes and options.min_nodes > len(members):
        raise InvalidRequest(f"--min-nodes {options.min_nodes} is more than the {counted(len(members), 'node')} named")
    settings = _settings(options, config.settings if config.members else Settings())
    return Wish(members, settings, options.min_nodes, private)


def members_for(hosts: Sequence[str] | None, options: UpOptions, present: Sequence[Member] = ()) -> list[Member]:
    """Those that are named, or else those that are present, or else this machine, with the options that were given."""
    given = Member(
        name="",
        kind="",
        workers=options.workers,
        python=options.python,
        setup=options.setup,
        requirements=_file(options.requirements, "--requirements"),
        ssh_config=options.ssh_config if options.ssh_config == "none" else _file(options.ssh_config, "--ssh-config"),
        slurm=options.slurm,
        store_memory=None if options.store_memory is None else parse_size(options.store_memory, "--store-memory"),
    )
    named = parse_hosts(hosts or (), given)
    if options.hostfile is not None:
        named += read_hostfile(Path(options.hostfile).expanduser(), given)
    kind = "local" if options.slurm is None else "slurm"
    if named and kind == "slurm":
        raise InvalidRequest("--slurm chooses the hosts, so name none\nTo have both, run `up` once for each.")
    if named and not options.nodes:
        members = named
    elif options.nodes or not (kept := [member for member in present if kind in ("local", member.kind)]):
        members = named + [given._replace(name=f"{kind}{n + 1}", kind=kind) for n in range(options.nodes or 1)]
    else:
        members = [given._replace(name=old.name, kind=old.kind, host=old.host, port=old.port) for old in kept]
    return _distinct([_fitted(member) for member in members])


def _file(path: str | None, option: str) -> str | None:
    """Absolute, because the head reads it later and from another folder."""
    if path is None:
        return None
    whole = os.path.abspath(os.path.expanduser(path))
    if not os.path.exists(whole) or os.path.isdir(whole):
        raise InvalidRequest(f"{option}: there is no file {path}")
    return whole


def _fitted(member: Member) -> Member:
    if member.kind == "ssh":
        return member
    python = member.python
    if python and os.sep in python:  # A path on this machine. Resolving links would leave its virtual environment.
        python = os.path.abspath(os.path.expanduser(python))
    return member._replace(python=python, ssh_config=None)


def _distinct(members: list[Member]) -> list[Member]:
    by_name: dict[str, Member] = {}
    for member in members:
        if by_name.setdefault(member.name, member) != member:
            raise InvalidRequest(f"{member.name} is named twice, with different users or options")
    return list(by_name.values())


def _laid_over(old: Member | None, new: Member) -> Member:
    if old is None:
        return new
    if old.kind != new.kind:
        raise InvalidRequest(f"this cluster already has a {old.kind} node named {old.name}")
    given: dict[str, Any] = {field: value for field, value in new._asdict().items() if value is not None}
    if "@" not in new.host:  # A node's name is enough to mean it, whichever user it logs in as.
        given["host"] = old.host
    return old._replace(**given)


def _settings(options: UpOptions, settings: Settings) -> Settings:
    typed = {field: getattr(options, field) for field in Settings._fields}
    given = {key: parse_duration(text, f"--{key.replace('_', '-')}") for key, text in typed.items() if text is not None}
    return settings._replace(**given)

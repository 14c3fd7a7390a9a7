"""Bringing up and taking down a cluster whose head is on another machine.

The head starts the nodes that it can log in to. The others are started and stopped from here, and dial it directly.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from clusterctl.admin.lifecycle import PRESENT, ClusterRequest, await_nodes, join, rolled_back
from clusterctl.client.address import RemoteAddress, config_in
from clusterctl.client.connection import Connection
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import NodeConfig, home
from clusterctl.launch.launcher import HeadAccess
from clusterctl.launch.ssh import SshLauncher
from clusterctl.protocol.client import Bytes, GetNodeConfig, GetStatus, NodeStatus, Status
from clusterctl.protocol.stored import NodeSpec

HOSTS_AT_ONCE = 32


class RemoteCluster:
    """A cluster with its configuration as the far end last gave it."""

    def __init__(self, address: RemoteAddress, answer: dict[str, Any] | None = None) -> None:
        self._address = address
        self._tunnel = address.tunnel
        self._login = address.tunnel.remote.login
        self._addresses: list[str] = []  # A node tries these to reach the head.
        self._run: Callable[[str], dict[str, Any]] = self._tunnel.ask
        self.config = config_in(answer) if answer else address.config()

    @classmethod
    def installed(cls, address: RemoteAddress, stack: contextlib.ExitStack) -> Self:
        """Send the head's machine this release, and keep the login that can start it until the stack is closed."""
        tunnel, remote = address.tunnel, address.tunnel.remote
        there, run = stack.enter_context(tunnel.installed())
        cluster = cls(address, answer := run("describe"))
        tunnel.remote = remote._replace(entry=answer["entry"])
        cluster._run, cluster._addresses = run, [there, remote.login.host.rpartition("@")[2]]
        return cluster

    def seen_from_there(self, member: NodeSpec) -> NodeSpec:
        """Give a node's options as the head can use them. The node on its own host needs no login."""
        if member.requirements:
            raise InvalidRequest("-r: a head on another machine cannot fetch packages\nGive -r to `submit` instead.")
        is_there = (member.host, member.port) == (self._login.host, self._login.port)
        return member._replace(kind="local" if is_there else member.kind, ssh_config=None)

    def bring_up(self, request: ClusterRequest, progress: Callable[[Status], object]) -> Status:
        """Make it so, or else leave nothing running that this started."""
        before = {member.name for member in self.config.members}
        added: set[str] = set()  # It stays empty until there is a head to remove them from.
        with rolled_back(self._address, added, None if before else lambda: self._tunnel.ask("down", "force")):
            self.config = config_in(self._run("start"))  # A new cluster has only now been given its id.
            added.update({member.name for member in request.members} - before)
            return self._add_nodes(request, added, progress)

    def _add_nodes(self, request: ClusterRequest, added: set[str], progress: Callable[[Status], object]) -> Status:
        """Have the head start the nodes, and start from here those that it cannot."""
        members = {member.name: member for member in request.members}
        starts: dict[str, Future[None]] = {}
        refusals: dict[str, str] = {}  # Why the head has failed to start each.
        with Connection(self._address) as connection, ThreadPoolExecutor(HOSTS_AT_ONCE) as pool:

            def failure(name: str, cause: str) -> str:
                if cause and members[name].kind == "ssh" and name not in starts and not members[name].manual:
                    refusals[name], members[name] = f"from the head, {cause}\n", members[name]._replace(manual=True)
                    join(connection, [members[name]], request.settings)
                    starts[name], cause = pool.submit(self._start, connection, members[name]), ""
                error = starts[name].exception() if name in starts and starts[name].done() else None
                return f"{refusals.get(name, '')}from here, {error}" if error else cause

            try:
                join(connection, request.members, request.settings)
                for node in connection.ask(GetStatus(), Status).nodes:
                    if node.name in members and node.manual and node.state not in PRESENT:
                        starts[node.name] = pool.submit(self._start, connection, members[node.name])
                return await_nodes(connection, request, lambda status: progress(_as_shown(status)), failure)
            except BaseException:
                pool.shutdown(cancel_futures=True)
                self._stop([members[name] for name in added])
                raise

    def take_down(self, discard: bool, force: bool, warn: Callable[[str], object]) -> bool:
        """Say whether anything was up. Raise if a host could not be checked, unless `force` forgets it."""
        try:
            flags = [flag for flag, is_set in (("discard", discard), ("force", force)) if is_set]
            answer = self._tunnel.ask("down", *flags)
            for warning in answer["warnings"]:
                warn(warning)
            self.check_stopped(self.config.members, force)
        finally:
            self._tunnel.close()
        return bool(answer["was_up"])

    def check_stopped(self, members: Sequence[NodeSpec], force: bool) -> None:
        """Stop those of these former members that the head could not."""
        if (problems := self._stop(members)) and not force:
            advice = "Its node may still run there, and exits by itself after --orphan-timeout."
            raise ClusterUnavailable("\n".join(["could not check " + "\n".join(problems), advice]))

    def _start(self, connection: Connection, member: NodeSpec) -> None:
        fields, port, hostname = json.loads(connection.ask(GetNodeConfig(member.name), Bytes).data)
        addresses = [*dict.fromkeys([*self._addresses, hostname])]
        launcher = self._launcher(member)
        config = NodeConfig(**fields)
        launcher.attach(HeadAccess(config, lambda _: port, progress=lambda _: None, replace=False, addresses=addresses))
        launcher.leave()

    def _stop(self, members: Sequence[NodeSpec]) -> list[str]:
        with ThreadPoolExecutor(HOSTS_AT_ONCE) as pool:
            stops = {member.name: pool.submit(self._launcher(member).stop) for member in members if member.manual}
        return [f"{name}: {error}" for name, stop in stops.items() if (error := stop.exception())]

    def _launcher(self, member: NodeSpec) -> SshLauncher:
        ours = member._replace(ssh_config=self._login.ssh_config)
        return SshLauncher(ours, self.config.id, self._tunnel.folder, home() / "wheels")


def _as_shown(status: Status) -> Status:
    """A node that the head has failed to start has yet to fail."""

    def shown(node: NodeStatus) -> NodeStatus:
        is_ours = node.kind == "ssh" and node.state not in PRESENT and (node.failures or node.manual)
        return node._replace(failures=0, cause="starting it from here, since the head cannot") if is_ours else node

    return status._replace(nodes=list(map(shown, status.nodes)))

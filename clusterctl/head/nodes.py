"""The members that `up` asked for: their keys, their supervisors, and their joining and leaving."""

import contextlib
import os
import queue
from collections.abc import Sequence

import zmq

from clusterctl.core.model import DEAD, HEALTHY, SUSPECT, Node
from clusterctl.core.rows import NodeRow
from clusterctl.core.scheduler import Scheduler
from clusterctl.head.server import Server
from clusterctl.head.store import HeadStore
from clusterctl.head.supervisor import Supervisor
from clusterctl.launch.daemons import launcher_for
from clusterctl.launch.folders import ClusterFolder, KeyPair, NodeConfig, head_address
from clusterctl.launch.launcher import Launcher, LaunchError
from clusterctl.protocol.client import Join, Leave
from clusterctl.protocol.model import HEAD, NodeSpec, Ok, RequestError, invalid, unavailable
from clusterctl.protocol.node import Hello
from clusterctl.transport.coroutines import Background, Coroutine, until
from clusterctl.transport.loop import EventLoop
from clusterctl.transport.sockets import Gate, Keys

_PEERS = ""
_RETRY_SECONDS = 5.0


class NodeManager:
    def __init__(
        self, reactor: EventLoop, folder: ClusterFolder, core: Scheduler, switchboard: Server, store: HeadStore
    ) -> None:
        self.config = folder.config()
        self.supervisors: dict[str, Supervisor] = {}
        self._reactor = reactor
        self._folder = folder
        self._core = core
        self._switchboard = switchboard
        self._store = store
        self._ports = [0, 0]
        self._departures: dict[str, Background[str]] = {}
        self._dismissed: set[str] = set()  # Of those, the ones that are not to be replaced...
        self._hurried: set[str] = set()  # ...and the ones whose tasks and values are not waited for.
        self.outdated: set[str] = set()  # An earlier release started these nodes.
        self._gate: Gate | None = None
        switchboard.listen(head_address(self.config), Keys("", ""))

    def resume(self) -> None:
        names = {member.name for member in self.config.members}
        for node in [node for node in self._core.state.nodes.values() if node.name not in names]:
            self._core.members.remove(node)
        if names:  # A cluster that was taken down counts its workers afresh.
            self._core.members.next_index = max(self._core.members.next_index, self.config.next_index)
        for member in self.config.members:
            self._supervise(member)

    def tick(self, work_remains: bool) -> None:
        for supervisor in self.supervisors.values():
            supervisor.tick(work_remains)

    def step(self) -> bool:
        """Whether any node is on its way out."""
        for name, departure in list(self._departures.items()):
            if not departure.step():
                del self._departures[name]
                self._dismissed.discard(name)
                self._hurried.discard(name)
        return bool(self._departures)

    # Joining.

    def join(self, join: Join) -> Ok:
        state = self._core.state
        for member in join.members:
            if member.name in self._departures and member.name not in self.outdated - self._dismissed:
                raise unavailable(f"{member.name} is leaving the cluster\nTry again when it has gone.")
            if self._is_live(member.name):
                _check_agreement(member, self.supervisors[member.name])
        changed = {member.name: member for member in join.members if not self._is_live(member.name)}
        members = {member.name: member for member in self.config.members} | changed
        leftovers = [member for member in self.config.leftovers if member.name not in members]
        passes = list(self.config.passes)
        passes += [KeyPair(name, *Keys.make()) for name in {HEAD, _PEERS, *members} - {each.holder for each in passes}]
        try:
            self._save(members=list(members.values()), leftovers=leftovers, passes=passes, settings=join.settings)
        except OSError as error:
            raise unavailable(str(self._folder.unwritable(error))) from None
        state.settings = join.settings
        if join.agent_socket:  # The one that the head was started with may have ended with its login.
            os.environ["SSH_AUTH_SOCK"] = join.agent_socket
        for member in changed.values():
            self._supervise(member)
        for member in join.members:
            self._core.members.quarantine(state.nodes[member.name], "")
        return Ok()

    def on_hello(self, hello: Hello) -> None:
        """Note that a node has greeted the head. One of an earlier release is emptied, and then started afresh."""
        supervisor = self.supervisors[hello.name]
        supervisor.on_hello()
        if hello.current:
            self.outdated.discard(hello.name)
        else:
            self.outdated.add(hello.name)
            self.retire(supervisor.node, "it is restarted with this release once its tasks have finished")

    def _is_live(self, name: str) -> bool:
        return name in self.supervisors and self.supervisors[name].node.liveness in (HEALTHY, SUSPECT)

    def _supervise(self, member: NodeSpec) -> None:
        if supervisor := self.supervisors.get(member.name):
            supervisor.insist(self._equip(member))
            return
        row = NodeRow(member.name, remote=member.kind != "local")
        node = self._core.state.nodes.get(member.name) or self._core.members.add(row, member.workers)
        self.supervisors[member.name] = Supervisor(self._reactor, self._core, node, self._equip(member), self._listen)

    def _equip(self, member: NodeSpec) -> tuple[NodeSpec, Launcher, NodeConfig]:
        config = self.config
        sizes = member.workers, member.store_memory, config.settings.orphan_timeout
        keys = self._keys(HEAD).public, *self._keys(member.name), *self._keys(_PEERS)
        node = NodeConfig(config.id, member.name, *sizes, config.owner is not None, *keys)
        return member, launcher_for(member, self._folder, config), node

    def _keys(self, holder: str) -> Keys:
        return next(Keys(each.public, each.secret) for each in self.config.passes if each.holder == holder)

    def _identify(self, public: str) -> str | None:
        holder = next((each.holder for each in self.config.passes if each.public == public), None)
        return holder if holder in self.supervisors else None

    def _listen(self, everywhere: bool) -> int:
        """Called from a supervisor's thread."""
        ports: queue.SimpleQueue[int | Exception] = queue.SimpleQueue()

        def bind() -> None:
            try:
                ports.put(self._ports[everywhere] or self._bind(everywhere))
            except (OSError, zmq.ZMQError) as error:
                ports.put(error)

        self._reactor.soon(bind)
        if isinstance(port := ports.get(), Exception):
            raise LaunchError("opening the head's port", str(port))
        return port

    def _bind(self, everywhere: bool) -> int:
        """On the last head's port if possible, which is where nodes under Slurm will look."""
        self._gate = self._gate or Gate(self._reactor, self._identify)
        hosts = ["[::]", "0.0.0.0"] if everywhere else ["127.0.0.1"]
        addresses = [f"tcp://{host}:{port}" for port in (self.config.ports[everywhere], 0) for host in hosts]
        for address in addresses[:-1]:
            with contextlib.suppress(zmq.ZMQError):
                bound = self._switchboard.listen(address, self._keys(HEAD))
                break
        else:
            bound = self._switchboard.listen(addresses[-1], self._keys(HEAD))
        self._ports[everywhere] = int(bound.rpartition(":")[2])
        self._save(ports=[ours or recorded for ours, recorded in zip(self._ports, self.config.ports, strict=True)])
        return self._ports[everywhere]

    def _save(self, **changes: object) -> None:
        config = self.config._replace(next_index=self._core.members.next_index, **changes)  # type: ignore[arg-type]
        self._folder.save(config)
        self.config = config

    # Leaving.

    def leave(self, leave: Leave) -> Coroutine[Ok]:
        for name in leave.nodes:
            if name not in self.supervisors:
                raise invalid(f"there is no node named {name}; the nodes are {', '.join(self.supervisors) or 'none'}")
        if problems := (yield from self.dismiss(leave.nodes, leave.force)):
            raise unavailable(f"could not check {problems}\nIt is out of the cluster. A later `down` tries it again.")
        return Ok()

    def dismiss(self, names: Sequence[str], force: bool) -> Coroutine[str]:
        """Gives the hosts that could not be checked, with the reasons."""
        departures = {}
        for name in names:
            if name not in self._departures:
                self._departures[name] = Background(self._depart(self.supervisors[name]))
            departures[name] = self._departures[name]
        self._dismissed.update(names)
        self._hurried.update(names if force else ())
        problems = []
        for name, departure in departures.items():
            if problem := (yield from departure.wait()):
                problems.append(f"{name}: {problem}")
        return "\n".join(problems)

    def retire(self, node: Node, reason: str) -> None:
        """Empty a node and replace it. It stays a member."""
        if node.name not in self._departures:
            self._departures[node.name] = Background(self._replace(self.supervisors[node.name], reason))

    def _depart(self, supervisor: Supervisor) -> Coroutine[str]:
        node, member = supervisor.node, supervisor.member
        yield from self._empty(node, "it is leaving the cluster")
        self._core.members.remove(node)
        problem = yield from supervisor.stop()
        del self.supervisors[node.name]
        with contextlib.suppress(OSError):  # A full disk must not keep a cluster up.
            self._save(
                members=[other for other in self.config.members if other.name != node.name],
                leftovers=[*self.config.leftovers, member] if problem and node.incarnation else self.config.leftovers,
                passes=[each for each in self.config.passes if each.holder != node.name],
            )
        return problem if node.incarnation else ""

    def _replace(self, supervisor: Supervisor, reason: str) -> Coroutine[str]:
        node, incarnation = supervisor.node, supervisor.node.incarnation
        while True:
            try:
                yield from self._empty(node, reason)
                break
            except RequestError:
                if node.name not in self.outdated:  # Only an allocation that is ending cannot wait for its values.
                    break
                self._core.members.drain(node, reason, returns=True)
                yield from until(lambda: node.name in self._hurried, _RETRY_SECONDS)
        if node.incarnation == incarnation and node.liveness != DEAD:
            yield from supervisor.stop(for_good=False)  # First, or it could greet the head again and be given work.
            self._core.members.on_gone(node, reason)
        self._core.members.drain(node, "")
        return (yield from self._depart(supervisor)) if node.name in self._dismissed else ""

    def _empty(self, node: Node, reason: str) -> Coroutine[None]:
        """Let its tasks finish, and move away the values that only it has."""
        core = self._core
        if node.name in self._hurried:
            return
        core.members.drain(node, reason, returns=node.name in self.outdated - self._dismissed)
        yield from until(lambda: node.name in self._hurried or not (node.tasks() or node in core.members.awaited))
        try:
            if node.name not in self._hurried:
                yield from self._store.save(core.handles.only_on(node.name, besides=self._departures))
        except RequestError:
            core.members.drain(node, "")
            raise


def _check_agreement(member: NodeSpec, supervisor: Supervisor) -> None:
    live = supervisor.member._replace(workers=len(supervisor.node.workers))
    for option, asked, actual in zip(NodeSpec._fields, member, live, strict=True):
        if asked is not None and asked != actual and not (option == "workers" and asked == supervisor.member.workers):
            flag = f"--{option.replace('_', '-')}"
            now = f"without {flag}" if actual is None else f"with {flag} {actual}"
            raise invalid(
                f"{member.name} is running {now}, which contradicts {flag} {asked}\n"
                f"To change that, first run `clusterctl down {member.name}`."
            )

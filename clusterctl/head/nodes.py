"""The members that `up` asked for: their keys, their supervisors, their joining and leaving.

A member is in three places: the saved configuration, a `Supervisor`, and the core. The configuration is saved first on
joining and last on leaving, so a head that dies in between finds every node that may be running.

A node departs in one of three ways: for good, to be replaced as its allocation ends, or to give an idle allocation
back. Each first lets its tasks finish and saves the values that only it has, unless it is hurried. A node has one
departure at a time, so a dismissal during one of the other two takes effect at its end.
"""

import contextlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from clusterctl.core.rows import DEAD, HEALTHY, IDLE, SUSPECT, NodeRow
from clusterctl.core.scheduler import Scheduler
from clusterctl.head.host import Host
from clusterctl.head.store import HeadStore
from clusterctl.head.supervisor import Supervisor
from clusterctl.launch.folders import KeyPair, NodeConfig
from clusterctl.protocol.answers import Ok, RequestError, invalid, unavailable
from clusterctl.protocol.client import Bytes, Join, Leave, PauseNode
from clusterctl.protocol.software import FindRequirements
from clusterctl.protocol.stored import HEAD, Build, NodeSpec
from clusterctl.transport.coroutines import Background, Coroutine, until
from clusterctl.transport.sockets import Keys

# This stands as the holder of the key pair that nodes show to each other.
_PEERS = ""
_RELEASE_AGAIN_SECONDS = 60.0

Builder = Callable[[str, FindRequirements], Coroutine[Build]]


class NodeManager:
    """The node manager keeps the cluster's saved configuration, the supervisors and the core's nodes in step."""

    def __init__(self, host: Host, core: Scheduler, store: HeadStore) -> None:
        self.config = host.folder.config()
        self.supervisors: dict[str, Supervisor] = {}
        self._host = host
        self._core = core
        self._view = core.view
        self._store = store
        self._ports = [0, 0]  # On loopback and on every interface, so `everywhere` is the index. 0 until it listens.
        self._requested: dict[str, str | None] = {}  # The last `up` has named these requirements for running nodes.
        self._departures: dict[str, Background[str]] = {}
        self._dismissed: set[str] = set()  # These departing nodes are not to be replaced.
        self._hurried: set[str] = set()  # The tasks and values of these departing nodes are not waited for.

    def resume(self) -> None:
        """Supervise the configured members, and remove any others that the record has."""
        names = {member.name for member in self.config.members}
        for node in self._view.nodes():
            if node.name not in names:
                self._core.remove_node(node.name)
        if names:  # A cluster that was taken down counts its workers afresh.
            self._core.reserve_indexes(self.config.next_index)
        self._supervise(self.config.members)

    def tick(self, is_wanted: Callable[[str], bool], used: Mapping[str, float]) -> None:
        """`is_wanted` says whether there is work for a node, and `used` when each last had any outside a job."""
        view = self._view
        for name, supervisor in self.supervisors.items():
            patience = supervisor.member.idle_timeout
            supervisor.tick(is_wanted)
            if patience and name not in self._departures and (since := view.idle_since(name)) is not None:
                is_due = view.now - max(since, used.get(name, 0)) > patience
                if is_due and not view.has_work_for(name):
                    self._departures[name] = Background(self._release(name))

    def step(self) -> bool:
        """Carry on with the nodes that are on their way out, and say whether any still is."""
        for name, departure in list(self._departures.items()):
            if not departure.step():
                del self._departures[name]
                self._dismissed.discard(name)
                self._hurried.discard(name)
        return bool(self._departures)

    # Joining.

    def join(self, join: Join) -> Ok:
        for member in join.members:
            if member.name in self._departures and not self._returns(member.name):
                raise unavailable(f"{member.name} is leaving the cluster\nTry again when it has gone.")
            if self._is_live(member.name):
                _check_agreement(member, self.supervisors[member.name].member, self._view.node(member.name).workers)
        _check_labels({member.name: member for member in (*self.config.members, *join.members)})
        changed = {member.name: member for member in join.members if not self._is_live(member.name)}
        members = {member.name: member for member in self.config.members} | changed
        leftovers = [member for member in self.config.leftovers if member.name not in members]
        keyless = {HEAD, _PEERS, *members} - {each.holder for each in self.config.passes}
        passes = [*self.config.passes, *(KeyPair(name, *self._host.make_keys()) for name in keyless)]
        try:
            self._save(members=list(members.values()), leftovers=leftovers, passes=passes, settings=join.settings)
        except OSError as error:
            raise unavailable(str(self._host.folder.unwritable(error))) from None
        self._core.configure(join.settings)
        if join.agent_socket:  # The one that the head was started with may have ended with its login.
            os.environ["SSH_AUTH_SOCK"] = join.agent_socket
        self._supervise(list(changed.values()))
        for member in join.members:
            self._requested.pop(member.name, None)
            self._core.lift_quarantine(member.name)
            if member.name not in changed:
                self._requested[member.name] = member.requirements
                self._amend(member.name, idle_timeout=member.idle_timeout, labels=member.labels)
                self._core.label_node(member.name, member.labels or ())
                self.supervisors[member.name].try_again()  # A node that is only suspect may have lost its login.
        return Ok()

    def requirements(self, name: str, question: FindRequirements, build: Builder) -> Coroutine[Build | Ok]:
        """Give a node its requirements. Another file takes the place of its own only once that has been built."""
        self.check_member(name)
        path = self._requested.get(name) if question.is_trial else None
        if question.is_first:
            path = path or self.supervisors[name].member.requirements
        if not path:
            return Ok()
        made = yield from build(path, question)
        self.check_member(name)
        self._amend(name, requirements=path)
        return made

    def _amend(self, name: str, **changes: Any) -> None:
        self.supervisors[name].member = self.supervisors[name].member._replace(**changes)
        members = [self.supervisors[each.name].member for each in self.config.members]
        if members != list(self.config.members):
            with contextlib.suppress(OSError):
                self._save(members=members)

    def config_for(self, name: str) -> Bytes:
        """Give a member's keys and the head's port to the client that is to start it."""
        self.check_member(name)
        config = self._node_config(self.supervisors[name].member)
        return Bytes(json.dumps([config._asdict(), self._listen(everywhere=True), os.uname().nodename]).encode())

    def identify(self, public: str) -> str | None:
        """Name the member that has this public key, if any has."""
        holder = next((each.holder for each in self.config.passes if each.public == public), None)
        return holder if holder in self.supervisors else None

    def _is_live(self, name: str) -> bool:
        return name in self.supervisors and self._view.liveness(name) in (HEALTHY, SUSPECT)

    def _supervise(self, members: Sequence[NodeSpec]) -> None:
        known, cluster = {node.name for node in self._view.nodes()}, self.config
        for member in members:
            config = self._node_config(member)
            if member.name not in known and member.name not in self.supervisors:
                self._core.add_node(NodeRow(member.name, remote=member.kind != "local"), member.workers)
            self._core.label_node(member.name, member.labels or ())
            if supervisor := self.supervisors.get(member.name):
                supervisor.insist(member, cluster, config)
                continue
            launcher = self._host.launcher(member.name, self._listen)
            self.supervisors[member.name] = Supervisor(self._core, launcher, member, cluster, config)

    def _node_config(self, member: NodeSpec) -> NodeConfig:
        cluster = self.config
        sizes = member.workers, member.store_memory, cluster.settings.orphan_timeout
        keys = self._keys(HEAD).public, *self._keys(member.name), *self._keys(_PEERS)
        config = NodeConfig(cluster.id, member.name, *sizes, cluster.owner is not None, *keys)
        return config._replace(has_chosen_python=bool(member.python), nice=member.nice or 0)

    def _keys(self, holder: str) -> Keys:
        return next(Keys(each.public, each.secret) for each in self.config.passes if each.holder == holder)

    def _listen(self, everywhere: bool) -> int:
        """Give the head's TCP port. It is the last head's if possible, which is where nodes under Slurm will look."""
        ports = self._ports
        if not ports[everywhere]:
            ports[everywhere] = self._host.listen_on_tcp(everywhere, self.config.ports[everywhere], self._keys(HEAD))
            self._save(ports=[ours or recorded for ours, recorded in zip(ports, self.config.ports, strict=True)])
        return ports[everywhere]

    def _save(self, **changes: object) -> None:
        config = self.config._replace(next_index=self._view.next_index, **changes)  # type: ignore[arg-type]
        self._host.folder.save(config)
        self.config = config

    # Leaving.

    def check_member(self, name: str) -> None:
        if name not in self.supervisors:
            raise invalid(f"there is no node named {name}; the nodes are {', '.join(self.supervisors) or 'none'}")

    def pause(self, pause: PauseNode) -> Ok:
        self.check_member(pause.node)
        self._core.pause_node(pause.node, pause.paused)
        return Ok()

    def leave(self, leave: Leave) -> Coroutine[Ok]:
        for name in leave.nodes:
            self.check_member(name)
        if problems := (yield from self.dismiss(leave.nodes, leave.force)):
            raise unavailable(f"could not check {problems}\nIt is out of the cluster. A later `down` tries it again.")
        return Ok()

    def dismiss(self, names: Sequence[str], force: bool) -> Coroutine[str]:
        """Remove nodes for good, and name the hosts that could not be checked, with the reasons."""
        departures = {}
        for name in names:
            if name not in self._departures:
                self._departures[name] = Background(self._depart(name))
            departures[name] = self._departures[name]
        self._dismissed.update(names)
        if force:
            self._hurried.update(names)
        problems = []
        for name, departure in departures.items():
            if problem := (yield from departure.wait()):
                problems.append(f"{name}: {problem}")
        return "\n".join(problems)

    def retire(self, name: str, reason: str) -> None:
        """Empty a node and replace it. It stays a member."""
        if name not in self._departures:
            self._departures[name] = Background(self._replace(name, reason))

    def _returns(self, name: str) -> bool:
        """Say whether a departing node is to come back in another allocation."""
        return name not in self._dismissed

    def _depart(self, name: str) -> Coroutine[str]:
        member = self.supervisors[name].member
        yield from self._empty(name, "it is leaving the cluster")
        joined = self._view.node(name).incarnation
        self._core.remove_node(name)
        problem = yield from self.supervisors[name].stop()
        del self.supervisors[name]
        with contextlib.suppress(OSError):  # A full disk must not keep a cluster up.
            self._save(
                members=[other for other in self.config.members if other.name != name],
                leftovers=[*self.config.leftovers, member] if problem and joined else self.config.leftovers,
                passes=[each for each in self.config.passes if each.holder != name],
            )
        return problem if joined else ""

    def _replace(self, name: str, reason: str) -> Coroutine[str]:
        incarnation = self._view.node(name).incarnation
        with contextlib.suppress(RequestError):  # An allocation that is ending cannot wait for its values.
            yield from self._empty(name, reason)
        node = self._view.node(name)
        if node.incarnation == incarnation and node.liveness != DEAD:
            # It is stopped first, or it could greet the head again and be given work.
            yield from self.supervisors[name].stop(for_good=False)
            if self._view.liveness(name) != DEAD:
                self._core.on_exited(name, reason)
        self._core.drain(name, "")
        return (yield from self._depart(name)) if name in self._dismissed else ""

    def _release(self, name: str) -> Coroutine[str]:
        """Give an idle node's allocation back, unless its values cannot be saved."""
        try:
            yield from self._empty(name, "it is idle")
        except RequestError:
            yield from until(lambda: name in self._hurried, _RELEASE_AGAIN_SECONDS, self._host.clock)
        else:
            self._core.on_released(name)
            self._core.drain(name, "")
            yield from self._cancel_allocation(name)
        return (yield from self._depart(name)) if name in self._dismissed else ""

    def _cancel_allocation(self, name: str) -> Coroutine[None]:
        """Go on trying while Slurm's controller is away, unless the node is asked for or dismissed meanwhile."""

        def is_moot() -> bool:
            return name in self._dismissed or self._view.node(name).state != IDLE

        while problem := (yield from self.supervisors[name].stop(for_good=False)):
            self._core.announce(name, f"could not give back its allocation, and will try again: {problem}")
            yield from until(is_moot, _RELEASE_AGAIN_SECONDS, self._host.clock)
            if is_moot():
                return

    def _empty(self, name: str, reason: str) -> Coroutine[None]:
        """Let a node's tasks finish, and save the values that only departing nodes have, unless it is hurried."""
        view = self._view
        if name in self._hurried:
            return
        self._core.drain(name, reason, self._returns(name))
        while name not in self._hurried and (view.tasks_on(name) or name in view.awaited()):
            yield
        if name in self._hurried:
            return
        going = {name, *self._departures}
        at_risk = [each for each in view.stored_values() if name in each.places and going.issuperset(each.places)]
        try:
            yield from self._store.save(each.value for each in at_risk)
        except RequestError:
            self._core.drain(name, "")
            raise


def _check_labels(members: Mapping[str, NodeSpec]) -> None:
    for member in members.values():
        if clashes := members.keys() & set(member.labels or ()):
            raise invalid(f"{min(clashes)} cannot be both a node and a label of {member.name}\nChoose another label.")


def _check_agreement(member: NodeSpec, running: NodeSpec, workers: int) -> None:
    """Refuse options that contradict those of a node that is running already."""
    for option, asked, actual in zip(NodeSpec._fields, member, running._replace(workers=workers), strict=True):
        can_change = option in ("requirements", "idle_timeout", "labels")
        is_as_before = option == "workers" and asked == running.workers
        if asked not in (None, actual) and not (can_change or is_as_before):
            flag = f"--{option.replace('_', '-')}"
            now = f"without {flag}" if actual is None else f"with {flag} {actual}"
            raise invalid(
                f"{member.name} is running {now}, which contradicts {flag} {asked}\n"
                f"To change that, first run `clusterctl down {member.name}`."
            )

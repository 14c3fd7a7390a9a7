"""The node's loop, and its life: connecting to the head, stating what it has, and ending.

The node's place in the ring, connected to its sockets.
"""

import contextlib
import fcntl
import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clusterctl.base import processes, system
from clusterctl.base.files import log
from clusterctl.base.limits import HEARTBEAT_SECONDS, KILL_GRACE_SECONDS, TICK_SECONDS, TICKS_PER_HEARTBEAT
from clusterctl.base.processes import Process
from clusterctl.core.heartbeat import HeartbeatMember
from clusterctl.launch.folders import ClusterFolder, NodeFolder
from clusterctl.node.dispatch import HeadDispatcher
from clusterctl.node.mailbox import Mailbox
from clusterctl.node.monitor import Monitor, capacity
from clusterctl.node.peers import Peers, Reply
from clusterctl.node.pool import Pool
from clusterctl.node.runner_process import RunnerProcess
from clusterctl.node.slot import Services
from clusterctl.node.staging import Staging
from clusterctl.node.store import NodeStore
from clusterctl.node.workspaces import JobDirectories
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import PARCEL
from clusterctl.protocol.model import HEAD
from clusterctl.protocol.node import (
    Ack,
    Free,
    Health,
    Hello,
    Logged,
    Machine,
    Peer,
    Ping,
    ProbePath,
    ProbeResult,
    Retiring,
    SlotReport,
    Successor,
    Token,
    Welcome,
)
from clusterctl.transport import sockets
from clusterctl.transport.coroutines import Coroutines
from clusterctl.transport.link import BULK, Data, Uplink
from clusterctl.transport.loop import EventLoop, Socket
from clusterctl.transport.transfers import Transfers

TICKS_PER_TRIM = 600
# While every busy worker has plenty queued, reports are left to gather for a share of that time. Each one that is
# passed on alone wakes three processes, which take the CPUs from the tasks.
NAP_SHARE = 0.35
SHORTEST_NAP_SECONDS, LONGEST_NAP_SECONDS = 0.001, 0.02
# A private cluster's node that cannot watch the head's process gives up after this.
PRIVATE_ORPHAN_SECONDS = 60.0


class NodeDaemon:
    def __init__(self, path: Path) -> None:
        self._config = config = NodeFolder.read_config(path)
        self._folder = folder = NodeFolder(path, config.cluster, config.name)
        folder.clear()
        cpus, self._memory = capacity(under_slurm=not config.listen)
        self._reactor = reactor = EventLoop()
        self._chores = chores = Coroutines()
        self._store = store = NodeStore(folder, config)
        self._uplink = uplink = Uplink(reactor, self._dial, self._greet, HEARTBEAT_SECONDS)
        self._peers = peers = Peers(reactor, config, path, self._on_post)
        self._transfers = transfers = Transfers(store, peers.post, time.monotonic)
        workspaces = None if config.head_folder else folder.scratch / "work"
        self._sites = sites = JobDirectories(reactor, chores, uplink, store, transfers, workspaces)
        self._pool = Pool(reactor, config, folder, peers.host, self._on_runner_lost)
        self._logistics = Staging(Peer(config.name, peers.address), uplink, store, transfers, sites)
        services = Services(self._pool, self._logistics, Mailbox(config.name, store, transfers, peers), chores)
        self._orders = HeadDispatcher(config.workers or cpus, services, reactor, uplink, store, transfers, sites)
        self._orders.tidy(time.monotonic())
        self._heartbeat = RingSockets(uplink, peers, self._health)
        self._vitals = Monitor(reactor)
        own = {Welcome: self._on_welcome, ProbePath: self._on_look}
        uplink.expect({**own, **self._orders.handlers(), **self._heartbeat.handlers()})

        self._incarnation = int.from_bytes(os.urandom(7)) + 1
        self._connections = 0
        self._orphan_timeout = config.orphan_timeout
        self._crew: SlotReport | None = None  # As last told to the head.
        self._retiring = ""
        self._ticks = 0
        self._ticked = 0.0
        self._over = ""

    def run(self) -> None:
        reactor, workers = self._reactor, self._orders.workers
        reactor.on_signal(signal.SIGTERM, lambda: self._stop("asked to"))
        reactor.on_signal(signal.SIGWINCH, self._uplink.redial)
        reactor.on_signal(signal.SIGUSR1, self._retire)
        reactor.on_signal(signal.SIGCHLD, self._pool.reap)
        self._pool.reap()
        self._log(f"node {self._config.name} started as process {os.getpid()}, with {len(workers)} workers")
        while not self._over:
            if (now := time.monotonic()) - self._ticked >= TICK_SECONDS:
                self._tick(now)
            self._chores.step()
            self._pool.flush()
            self._uplink.flush(now)
            self._pool.listen(self._logistics.has_room())
            nap = NAP_SHARE * min((worker.backlog(now) for worker in workers if worker.sent), default=0)
            if nap > SHORTEST_NAP_SECONDS and not self._transfers.busy(now):
                time.sleep(min(nap, LONGEST_NAP_SECONDS))
            reactor.turn(0 if self._chores.fresh else self._ticked + TICK_SECONDS - time.monotonic())

    def close(self) -> None:
        self._log(f"stopping: {self._over or 'it failed'}")
        grace = KILL_GRACE_SECONDS if self._orders.busy() else 0
        self._pool.retire_all()
        processes.end(lambda: processes.trees([Process.current()], self._folder.mark), grace)
        self._folder.clear()

    def _tick(self, now: float) -> None:
        self._ticked = now
        for worker in self._orders.busy():
            worker.tick(now, self._uplink.connected)
            self._vitals.enforce_memory(worker)
        self._transfers.tick()
        self._heartbeat.tick(now)
        self._tell_crew()
        if self._ticks % TICKS_PER_HEARTBEAT == 0:
            self._orders.tidy(now)
            self._peers.tick(now)
            self._vitals.watch_gpus(now)
            self._check_head(now)
        if self._ticks % TICKS_PER_TRIM == 0:
            self._sites.trim()
        self._ticks += 1

    # The head.

    def _dial(self, identity: bytes) -> Socket:
        with contextlib.suppress(OSError, ValueError):  # A new tunnel has a new port.
            self._config = NodeFolder.read_config(self._folder.path)
        config = self._config
        keys = sockets.Keys(config.public_key, config.secret_key)
        self._peers.use_relay(sockets.dial(self._reactor, config.head, identity + BULK, keys, config.head_key))
        return sockets.dial(self._reactor, config.head, identity, keys, config.head_key)

    def _greet(self) -> Hello:
        self._connections += 1
        python, gpus = "{}.{}".format(*sys.version_info), [gpu.id for gpu in self._vitals.gpus]
        size = len(self._orders.workers)
        machine = Machine(os.getpid(), python, size, self._memory, gpus, self._peers.address)
        runs = [attempt.holding() for attempt in self._orders.attempts() if attempt.run.task]
        keys = [key for key in self._store.held if not key.startswith(PARCEL)]
        keys += {key for runner in self._pool.runners.values() for key in runner.keys}
        return Hello(self._config.name, self._incarnation, self._connections, machine, runs, keys, current=True)

    def _on_welcome(self, welcome: Welcome) -> None:
        self._orphan_timeout, self._crew = welcome.orphan_timeout, None
        self._orders.on_welcome(welcome)
        self._tell_crew()
        if self._retiring:
            self._uplink.send(Retiring(self._retiring))
        self._log("connected to the head")

    def _on_look(self, look: ProbePath) -> None:
        """In a thread, since a network disk can hang."""
        path, send = look.path, self._uplink.send
        self._reactor.aside(lambda: os.path.exists(path), lambda seen: send(ProbeResult(path, seen is True)))

    def _on_runner_lost(self, runner: RunnerProcess) -> None:
        if runner.keys:
            self._logistics.disown(list(runner.keys))
        if runner.status and runner.status not in (-signal.SIGTERM, -signal.SIGKILL):
            self._log(f"runner {runner.pid} {processes.describe_exit(runner.status)}")

    def _tell_crew(self) -> None:
        filled = self._vitals.filled_gpus(list(self._pool.runners.values()))
        if (crew := SlotReport(self._pool.pids(self._orders.workers), filled)) != self._crew:
            self._crew = crew
            self._uplink.send(crew)

    def _log(self, text: str) -> None:
        self._uplink.keep(Logged(log(text)))

    # Other nodes.

    def _health(self) -> Health:
        busy = sum(bool(worker.sent or worker.waiting) for worker in self._orders.workers)
        return Health(self._config.name, self._incarnation, *self._vitals.load(), busy, self._store.size())

    def _on_post(self, message: Message, data: Data, sender: str, reply: Reply) -> None:
        if isinstance(message, Token):
            self._heartbeat.on_token(message)
        elif isinstance(message, Ack):
            self._heartbeat.on_took(sender, message)
        elif isinstance(message, Free):  # Another rank has taken a parcel.
            self._orders.on_free(Free([key for key in message.keys if key.startswith(PARCEL)]))
        else:
            self._transfers.receive(message, data, sender, reply)

    # Ending.

    def _check_head(self, now: float) -> None:
        config = self._config
        patience = min(self._orphan_timeout, PRIVATE_ORPHAN_SECONDS) if config.private else self._orphan_timeout
        if config.private and config.head_folder:
            if not ClusterFolder(Path(config.head_folder)).head():
                self._stop("the head of its private cluster has ended")
        elif self._uplink.heard and now - self._uplink.heard > patience:
            self._stop(f"it has not heard from the head for {patience:g} s")

    def _retire(self) -> None:
        self._retiring = "its allocation is about to end"
        self._uplink.send(Retiring(self._retiring))
        self._log(self._retiring)

    def _stop(self, reason: str) -> None:
        self._over = reason


def main(path: str) -> None:
    system.raise_descriptor_limit()
    system.adopt_orphans()
    gc.set_threshold(50_000)
    try:
        fcntl.flock(os.open(f"{path}/lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit("another node is running from this folder")
    except OSError:  # Some shared disks have no locks. The launcher has looked for a node already.
        pass
    node = NodeDaemon(Path(path))
    try:
        node.run()
    finally:
        node.close()
    os._exit(0)


class RingSockets:
    def __init__(self, uplink: Uplink, peers: Peers, health: Callable[[], Health]) -> None:
        self._uplink = uplink
        self._peers = peers
        self._health = health
        self._member = HeartbeatMember()

    def handlers(self) -> dict[type, Callable[[Any], object]]:
        """For what the head sends."""
        return {
            Successor: self._on_successor,
            Ping: lambda _: self._uplink.send(Ack(0)),
            Token: self._on_heads_token,
            Ack: lambda took: self.on_took(HEAD, took),
        }

    def on_token(self, token: Token) -> None:
        self._send(self._member.on_token(token, self._health(), time.monotonic()))

    def on_took(self, sender: str, took: Ack) -> None:
        self._member.on_took(sender, took, time.monotonic())

    def tick(self, now: float) -> None:
        self._send(self._member.tick(now))

    def _on_heads_token(self, token: Token) -> None:
        self._uplink.send(Ack(token.round))
        self.on_token(token)

    def _on_successor(self, successor: Successor) -> None:
        self._send(self._member.on_successor(successor.peer, self._peers.can_dial(successor.peer), time.monotonic()))

    def _send(self, outgoing: list[tuple[Peer, Message]]) -> None:
        for peer, message in outgoing:
            if peer.name == HEAD:
                self._uplink.send(message)
            else:
                self._peers.pass_on(peer, message)

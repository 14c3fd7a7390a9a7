"""The node's loop: take the head's orders, keep runners at them, and pass the heartbeat on."""

import contextlib
import fcntl
import gc
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clusterctl import processes, system
from clusterctl.core.ring import RingMember
from clusterctl.launch.nodefolder import NodeFolder
from clusterctl.limits import HEARTBEAT_SECONDS, UNCONFIRMED_BYTES
from clusterctl.node.attempts import Attempt, Logistics
from clusterctl.node.parcels import Parcels
from clusterctl.node.peers import Peers, Reply
from clusterctl.node.pool import Pool
from clusterctl.node.runner import Runner
from clusterctl.node.sites import HOME, Sites
from clusterctl.node.store import Store
from clusterctl.node.vitals import Vitals, stack_of
from clusterctl.node.workers import Services, Worker
from clusterctl.processes import Process
from clusterctl.protocol import messages, posts, sockets
from clusterctl.protocol.chores import Chores
from clusterctl.protocol.codec import Message
from clusterctl.protocol.links import Uplink
from clusterctl.protocol.messages import ERRAND, Free, Peer, Token, Took
from clusterctl.protocol.reactor import Reactor, Socket
from clusterctl.protocol.runners import STACK_SIGNAL
from clusterctl.protocol.transfers import Transfers
from clusterctl.protocol.work import HEAD, TRIAL, Spec

TICK_SECONDS = 0.1
TICKS_PER_ROUND = 5  # Of what is done twice a second...
TICKS_PER_TRIM = 600  # ...and once a minute.
# While every busy worker has well over this much queued, reports are left to gather, which spares a wake-up for each.
NAP_SECONDS = 0.002
_OVERHEAD_SECONDS = 15e-6  # Of a task in its runner.
STACK_SECONDS = 0.2
# A private cluster's node that cannot watch the head's process gives up after this.
PRIVATE_ORPHAN_SECONDS = 60.0


class Node:
    def __init__(self, path: Path) -> None:
        self._config = config = NodeFolder.read_config(path)
        self._folder = folder = NodeFolder(path, config.cluster, config.name)
        folder.clear()
        self._reactor = reactor = Reactor()
        self._incarnation = int.from_bytes(os.urandom(7)) + 1
        self._connections = 0
        self._orphan_timeout = config.orphan_timeout
        self._specs: dict[int, Spec] = {}
        self._ring = RingMember()
        self._chores = Chores()
        self._store = store = Store(folder, config)
        self._uplink = uplink = Uplink(reactor, self._dial, self._greet, self._handlers(), HEARTBEAT_SECONDS)
        self._peers = Peers(reactor, config, path, self._on_post)
        self._transfers = transfers = Transfers(store, self._peers.post, time.monotonic)
        workspaces = None if config.head_folder else folder.scratch / "work"
        self._sites = Sites(reactor, self._chores, uplink, store, transfers, workspaces)
        self._pool = Pool(reactor, config, folder.mark, self._peers.host, self._on_runner_lost)
        self._logistics = Logistics(Peer(config.name, self._peers.address), uplink, store, transfers, self._sites)
        self._services = Services(
            self._pool, self._logistics, Parcels(config.name, store, transfers, self._peers), self._chores
        )
        allotted = os.environ.get("SLURM_CPUS_ON_NODE", "") if not config.listen else ""
        size = config.workers or (int(allotted) if allotted.isdigit() else system.usable_cpus())
        self._workers = [Worker(0, self._services) for _ in range(size)]
        self._by_index: dict[int, Worker] = {}
        self._errands: list[Worker] = []
        self._pool.tend(self._workers, time.monotonic())
        self._vitals = Vitals(reactor)
        self._crew: messages.Crew | None = None  # As last told to the head.
        self._retiring = ""
        self._ticks = 0
        self._ticked = 0.0
        self._over = ""

    def run(self) -> None:
        reactor, uplink = self._reactor, self._uplink
        reactor.on_signal(signal.SIGTERM, lambda: self._stop("asked to"))
        reactor.on_signal(signal.SIGWINCH, uplink.redial)
        reactor.on_signal(signal.SIGUSR1, self._retire)
        reactor.on_signal(signal.SIGCHLD, self._pool.reap)
        self._pool.reap()
        self._log(f"node {self._config.name} started as process {os.getpid()}, with {len(self._workers)} workers")
        while not self._over:
            if (now := time.monotonic()) - self._ticked >= TICK_SECONDS:
                self._tick(now)
            self._chores.step()
            for runner in self._pool.runners.values():
                runner.flush()
            uplink.flush(now)
            if uplink.connected:
                self._logistics.unsent_bytes = 0
            self._pool.listen(uplink.unconfirmed_bytes + self._logistics.unsent_bytes < UNCONFIRMED_BYTES)
            backlogs = [(len(w.sent) - 1) * (w.pace + _OVERHEAD_SECONDS) for w in self._workers if w.sent]
            if backlogs and min(backlogs) > 2 * NAP_SECONDS:
                time.sleep(NAP_SECONDS)
            reactor.turn(0 if self._chores.fresh else self._ticked + TICK_SECONDS - time.monotonic())

    def close(self) -> None:
        self._log(f"stopping: {self._over or 'it failed'}")
        busy = any(runner.user for runner in self._pool.runners.values())
        find = lambda: processes.trees([Process.current()], self._folder.mark)  # noqa: E731
        processes.end(find) if busy else processes.end(find, grace=0)
        self._folder.clear()

    def _tick(self, now: float) -> None:
        self._ticked = now
        self._errands = [errand for errand in self._errands if errand.attempts()]
        for worker in (*self._workers, *self._errands):
            if worker.sent or worker.waiting:
                worker.tick(now, self._uplink.connected)
                self._vitals.enforce_memory(worker)
        self._transfers.tick()
        self._pass_on(self._ring.tick(now))
        self._tell_crew()
        if self._ticks % TICKS_PER_ROUND == 0:
            self._pool.tend(self._workers, now)
            self._peers.tick(now)
            self._vitals.watch_gpus(now)
            sites = [attempt.site for attempt in (*self._logistics.unconfirmed(), *self._attempts())]
            self._sites.prune(self._specs.values(), [*sites, *(r.site for r in self._pool.runners.values() if r.keys)])
            self._check_head(now)
        if self._ticks % TICKS_PER_TRIM == 0:
            self._sites.trim()
        self._ticks += 1

    def _attempts(self) -> list[Attempt]:
        return [attempt for worker in (*self._workers, *self._errands) for attempt in worker.attempts()]

    # The head.

    def _dial(self, identity: bytes) -> Socket:
        with contextlib.suppress(OSError, ValueError):  # A new tunnel has a new port.
            self._config = NodeFolder.read_config(self._folder.path)
        config = self._config
        keys = sockets.Keys(config.public_key, config.secret_key)
        self._peers.use_relay(sockets.dial(self._reactor, config.head, identity + posts.BULK, keys, config.head_key))
        return sockets.dial(self._reactor, config.head, identity, keys, config.head_key)

    def _greet(self) -> messages.Hello:
        self._connections += 1
        python, gpus = "{}.{}".format(*sys.version_info), [gpu.id for gpu in self._vitals.gpus]
        machine = messages.Machine(
            os.getpid(), python, len(self._workers), _memory(self._config.listen), gpus, self._peers.address
        )
        runs = [
            attempt.holding() for attempt in (*self._logistics.unconfirmed(), *self._attempts()) if attempt.run.task
        ]
        keys = [key for key in self._store.held if not key.startswith("g-")]
        keys += {key for runner in self._pool.runners.values() for key in runner.keys}
        return messages.Hello(self._config.name, self._incarnation, self._connections, machine, runs, keys)

    def _check_head(self, now: float) -> None:
        config = self._config
        patience = min(self._orphan_timeout, PRIVATE_ORPHAN_SECONDS) if config.private else self._orphan_timeout
        if config.private and config.head_folder:
            try:
                alive = Process(*json.loads(Path(config.head_folder, "head.json").read_bytes())).alive()
            except OSError:
                alive = False
            if not alive:
                self._stop("the head of its private cluster has ended")
        elif self._uplink.heard and now - self._uplink.heard > patience:
            self._stop(f"it has not heard from the head for {patience:g} s")

    def _handlers(self) -> dict[type, Callable[[Any], object]]:
        return {
            messages.Welcome: self._on_welcome,
            Spec: lambda spec: self._specs.__setitem__(spec.id, spec),
            messages.Forget: self._on_forget,
            messages.Assign: self._on_assign,
            messages.Abort: self._on_abort,
            Free: self._on_free,
            messages.Look: lambda look: self._reactor.aside(
                lambda: os.path.exists(look.path), lambda seen: self._uplink.send(messages.Saw(look.path, seen is True))
            ),
            messages.ShowStack: self._on_show_stack,
            messages.Successor: self._on_successor,
            messages.Knock: lambda _: self._uplink.send(Took(0)),
            Token: self._on_heads_token,
            Took: lambda took: self._ring.on_took(HEAD, took, time.monotonic()),
        }

    def _on_welcome(self, welcome: messages.Welcome) -> None:
        self._orphan_timeout = welcome.orphan_timeout
        self._by_index = dict(zip(welcome.indexes, self._workers, strict=True))
        for index, worker in self._by_index.items():
            worker.index = index
        for id in list(self._specs):  # The head starts from nothing with each connection.
            self._on_forget(messages.Forget(id))
        self._crew = None
        self._tell_crew()
        if self._retiring:
            self._uplink.send(messages.Retiring(self._retiring))
        self._log("connected to the head")

    def _on_forget(self, forget: messages.Forget) -> None:
        self._specs.pop(forget.spec, None)
        for runner in self._pool.runners.values():
            if forget.spec in runner.specs:
                runner.specs.remove(forget.spec)
                runner.order(forget)

    def _on_assign(self, assign: messages.Assign) -> None:
        spec = self._specs[assign.spec]
        if assign.worker == ERRAND:
            self._errands.append(worker := Worker(ERRAND, self._services))
        else:
            worker = self._by_index[assign.worker]
        site = HOME if spec.kind == TRIAL else self._sites.of(spec, self._advance)
        worker.add([Attempt(run, assign, spec, site) for run in assign.runs])
        if assign.worker == ERRAND:
            self._on_forget(messages.Forget(spec.id))

    def _advance(self) -> None:
        for worker in (*self._workers, *self._errands):
            worker.advance()

    def _on_abort(self, abort: messages.Abort) -> None:
        for worker in (*self._workers, *self._errands):
            if attempt := next(
                (attempt for attempt in reversed(worker.attempts()) if attempt.run.id == abort.run), None
            ):
                worker.abort(attempt, abort)

    def _on_free(self, free: Free) -> None:
        for key in free.keys:
            if key.endswith("-"):
                self._transfers.cancel(lambda other, prefix=key: other.startswith(prefix))  # type: ignore[misc]
            for each in self._store.starting_with(key) if key.endswith("-") else [key]:
                self._store.discard(each)
        for runner in self._pool.runners.values():
            if keys := runner.keys.intersection(free.keys):
                runner.keys -= keys
                runner.order(Free(list(keys)))

    def _on_show_stack(self, request: messages.ShowStack) -> None:
        runners = [w.runner for w in self._workers if w.runner and (a := w.running()) and a.run.id == request.run]

        def look() -> str:
            for runner in runners:
                runner.process.send(STACK_SIGNAL)
                time.sleep(STACK_SECONDS)
            return "".join(map(stack_of, runners)) or "it is waiting for its inputs or its runner\n"

        self._reactor.aside(look, lambda text: self._uplink.send(messages.Stack(request.run, str(text))))

    def _on_runner_lost(self, runner: Runner) -> None:
        if runner.keys:
            name = self._config.name
            self._uplink.send(messages.Dropped(list(runner.keys), name, f"its runner on {name} ended"))
        if runner.status and runner.status not in (-signal.SIGTERM, -signal.SIGKILL):
            self._log(f"runner {runner.pid} {processes.describe_exit(runner.status)}")

    def _tell_crew(self) -> None:
        filled = self._vitals.filled_gpus(list(self._pool.runners.values()))
        if (crew := messages.Crew(self._pool.pids(self._workers), filled)) != self._crew:
            self._crew = crew
            self._uplink.send(crew)

    # The ring, and other nodes.

    def _on_successor(self, successor: messages.Successor) -> None:
        self._pass_on(self._ring.on_successor(successor.peer, self._peers.can_dial(successor.peer), time.monotonic()))

    def _on_heads_token(self, token: Token) -> None:
        self._uplink.send(Took(token.round))
        self._on_token(token)

    def _on_token(self, token: Token) -> None:
        gpus = [max(gpu.load, gpu.memory) for gpu in self._vitals.gpus]
        busy = sum(bool(worker.sent or worker.waiting) for worker in self._workers)
        row = messages.Health(
            self._config.name, self._incarnation, *self._vitals.load(), gpus, busy, self._store.size()
        )
        self._pass_on(self._ring.on_token(token, row, time.monotonic()))

    def _pass_on(self, outgoing: list[tuple[Peer, Message]]) -> None:
        for peer, message in outgoing:
            if peer.name == HEAD:
                self._uplink.send(message)
            else:
                self._peers.pass_on(peer, message)

    def _on_post(self, message: Message, data: posts.Data, sender: str, reply: Reply) -> None:
        if isinstance(message, Token):
            self._on_token(message)
        elif isinstance(message, Took):
            self._ring.on_took(sender, message, time.monotonic())
        elif isinstance(message, Free):  # Another rank has taken a parcel.
            self._on_free(Free([key for key in message.keys if key.startswith("g-")]))
        else:
            self._transfers.receive(message, data, sender, reply)

    # Ending.

    def _retire(self) -> None:
        self._retiring = "its allocation is about to end"
        self._uplink.send(messages.Retiring(self._retiring))
        self._log(self._retiring)

    def _stop(self, reason: str) -> None:
        self._over = reason

    def _log(self, text: str) -> None:
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n"
        self._uplink.keep(messages.Logged(line))
        with contextlib.suppress(OSError):
            os.write(2, line.encode(errors="replace"))


def _memory(listen: str) -> int:
    """Under Slurm, where a node is told no address, the allocation may be less than any cgroup says."""
    per_node, per_cpu, cpus = (
        os.environ.get(f"SLURM_{n}", "") for n in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    mebibytes = (
        int(per_node)
        if per_node.isdigit()
        else int(per_cpu) * int(cpus)
        if (per_cpu + cpus).isdigit() and per_cpu
        else 0
    )
    return min(mebibytes << 20, system.usable_memory()) if mebibytes and not listen else system.usable_memory()


def main(path: str) -> None:
    system.raise_descriptor_limit()
    system.adopt_orphans()
    gc.set_threshold(50_000)
    with contextlib.suppress(OSError):  # Some shared disks have no locks. The launcher has looked for a node already.
        try:
            fcntl.flock(
                os.open(os.path.join(path, "lock"), os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB
            )
        except BlockingIOError:
            sys.exit("another node is running from this folder")
    node = Node(Path(path))
    try:
        node.run()
    finally:
        node.close()
    os._exit(0)

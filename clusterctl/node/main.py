"""The node's process: it connects the controller to real sockets, processes and disks, and decides when to end."""

import contextlib
import gc
import os
import signal
import sys
import time
from pathlib import Path

from clusterctl.base import attempts, processes, system
from clusterctl.base.files import log, private_folder, take_lock
from clusterctl.base.limits import HEARTBEAT_SECONDS, KILL_GRACE_SECONDS, TICK_SECONDS, TICKS_PER_HEARTBEAT
from clusterctl.base.processes import Process
from clusterctl.launch.folders import JOB_ENDED, ClusterFolder, NodeFolder
from clusterctl.node.blocks import NodeBlocks
from clusterctl.node.cache import NodeCache
from clusterctl.node.controller import ANSWERS, NodeController, NodeIO
from clusterctl.node.copies import FileIO
from clusterctl.node.datasets import DataSetCache
from clusterctl.node.directories import JobDirectories
from clusterctl.node.environments import JobEnvironments
from clusterctl.node.monitor import Monitor, capacity, stack_of
from clusterctl.node.packages import Packages
from clusterctl.node.peers import Peers
from clusterctl.node.runner_process import ProcessSpawner
from clusterctl.node.store import NodeStore
from clusterctl.node.terminals import Terminals
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.cache import CheckOwn
from clusterctl.protocol.node import Logged, Peer, ProbePath, ProbeResult, ShowStack
from clusterctl.protocol.runner import Configure
from clusterctl.protocol.software import TakeSurvey
from clusterctl.protocol.stored import Environment, Machine
from clusterctl.transport import sockets
from clusterctl.transport.coroutines import Coroutine, Coroutines, run_in_thread
from clusterctl.transport.link import BULK, Uplink
from clusterctl.transport.loop import EventLoop, Socket
from clusterctl.transport.transfers import Transfers

TICKS_PER_TRIM = 600
# While every busy slot has plenty queued, reports are left to gather for a share of that time. Each one that is
# passed on alone wakes three processes, which take the CPUs from the tasks.
NAP_SHARE = 0.35
SHORTEST_NAP_SECONDS, LONGEST_NAP_SECONDS = 0.001, 0.02
# A private cluster's node that cannot watch the head's process gives up after this.
PRIVATE_ORPHAN_SECONDS = 60.0
# A Slurm node that has never reached the head says so after the first of these, and gives up after the second.
HINT_SECONDS, UNREACHED_SECONDS = 3.0, 300.0


class NodeDaemon:
    """A node's process, whose folder is at `path`."""

    def __init__(self, path: Path) -> None:
        self._config = config = NodeFolder.read_config(path)
        self._folder = folder = NodeFolder(path, config.cluster, config.name)
        folder.clear()
        private_folder(folder.scratch)  # Only here, so that a state folder that is deleted does not come back.
        attempts.announce_node(str(path))
        self._loop = loop = EventLoop()
        at_home = bool(config.head_folder)
        link = Uplink(loop, self._dial, lambda: self._controller.greet(), HEARTBEAT_SECONDS, ANSWERS, near=at_home)
        peers = Peers(loop, config, path, lambda *datagram: self._controller.on_datagram(*datagram))
        store, coroutines = NodeStore(folder, config), Coroutines()
        monitor = Monitor(loop, self._log, is_slurm_node=not config.listen)
        transfers = Transfers(store, peers.send, time.monotonic)
        # On the head's machine, the head's own store is the cache.
        cache = folder.scratch / "blocks" if at_home else Path(config.cache)
        blocks = NodeBlocks(loop, link, peers, Peer(config.name, peers.address), cache)
        files = FileIO(loop, link, blocks, remote=bool(peers.host), writers=_open_for_writing)
        directories = JobDirectories(files, coroutines, folder.scratch, at_home)
        datasets = DataSetCache(
            loop, link, blocks, Path(config.cache).with_name("data"), f"{config.cluster}-{config.name}"
        )
        packages = Path(config.cache).with_name("packages")
        if at_home:  # They outlast a private cluster, as a host's do.
            packages = ClusterFolder(Path(config.head_folder)).environments / "checkouts"
        self._packages = Packages(blocks, blocks.ask, packages, config.cluster, config.name)
        environments = JobEnvironments(loop, coroutines, link, self._packages, directories, folder)
        spawner = ProcessSpawner(loop, str(path), folder.mark, config.nice)
        traces = NodeCache(files, folder, directories.code.path)
        self._io = io = NodeIO(
            link,
            peers,
            store,
            transfers,
            directories,
            datasets,
            traces,
            files,
            environments,
            spawner,
            monitor,
            coroutines,
            time.monotonic,
            self._log,
        )
        cpus, memory = capacity(is_slurm_node=not config.listen)
        python = "{}.{}".format(*sys.version_info)
        machine = Machine(os.getpid(), python, config.workers or cpus, memory, (), peers.address)
        code, frozen = str(directories.code.path), f"{folder.scratch}/frozen"
        configure = Configure(Environment(), config.name, peers.host, "", code, (), frozen)
        self._controller: NodeController = NodeController(int.from_bytes(os.urandom(7)) + 1, machine, configure, io)
        self._terminals = Terminals(loop, str(path), self._controller)
        questions = self._controller.questions
        questions[ProbePath] = self._probe
        questions[CheckOwn] = traces.on_check_own
        questions[ShowStack] = self._show_stack
        questions[TakeSurvey] = environments.on_survey
        monitor.find_gpus()  # This can be slow, so it comes once the runners are starting.
        self._ticks = 0
        self._ticked = 0.0
        self._stop_reason = ""
        self._has_hinted = False

    def run(self) -> None:
        """Serve until there is a reason to stop."""
        loop, controller, io = self._loop, self._controller, self._io
        loop.on_signal(signal.SIGTERM, lambda: self._stop("asked to"))
        loop.on_signal(signal.SIGWINCH, io.link.redial)
        loop.on_signal(signal.SIGUSR1, lambda: controller.retire("its allocation is about to end"))
        loop.on_signal(signal.SIGCHLD, controller.pool.reap)
        controller.pool.reap()
        self._log(f"node {self._config.name} started as process {os.getpid()}, with {len(controller.slots)} workers")
        while not self._stop_reason:
            now = time.monotonic()
            if now - self._ticked >= TICK_SECONDS:
                self._tick(now)
            controller.end_turn(now)
            nap = NAP_SHARE * min((slot.backlog(now) for slot in controller.slots if slot.sent), default=0)
            if nap > SHORTEST_NAP_SECONDS and not io.transfers.busy(now):
                time.sleep(min(nap, LONGEST_NAP_SECONDS))
            loop.turn(0 if io.coroutines.fresh else self._ticked + TICK_SECONDS - time.monotonic())

    def close(self) -> None:
        """End every process that the node has started, and remove its values."""
        self._log(f"stopping: {self._stop_reason or 'it failed'}")
        grace = KILL_GRACE_SECONDS if self._controller.busy_slots() else 0
        self._controller.pool.retire_all()
        processes.end(lambda: processes.trees([Process.current()], self._folder.mark), grace)
        self._folder.clear()
        with contextlib.suppress(OSError):
            self._io.datasets.close()
            self._packages.close()
        if not self._config.listen:
            with contextlib.suppress(OSError):
                self._folder.allocation.write_text(f"{os.environ.get('SLURM_JOB_ID')} {JOB_ENDED}")

    def _tick(self, now: float) -> None:
        io, self._ticked = self._io, now
        self._controller.tick(now)
        slots = self._controller.busy_slots()
        io.monitor.measure(slots, now)
        io.monitor.watch_gpus(self._controller.pool.runners, slots, now)
        for slot in slots:
            io.monitor.enforce_memory(slot)
        if self._ticks % TICKS_PER_HEARTBEAT == 0:
            io.peers.tick(now)
            self._terminals.tick(now)
            self._check_head(now)
        if self._ticks % TICKS_PER_TRIM == 0:
            self._controller.trim()
            self._loop.in_thread(self._packages.renew)
        self._ticks += 1

    def _dial(self, identity: bytes) -> Socket:
        with contextlib.suppress(OSError, ValueError):  # A new tunnel has a new port.
            self._config = NodeFolder.read_config(self._folder.path)
        config = self._config
        keys = sockets.Keys(config.public_key, config.secret_key)
        self._io.peers.use_relay(sockets.dial(self._loop, config.head, identity + BULK, keys, config.head_key))
        return sockets.dial(self._loop, config.head, identity, keys, config.head_key)

    def _probe(self, probe: ProbePath) -> Coroutine[ProbeResult]:
        return run_in_thread(self._loop, lambda: ProbeResult(os.path.exists(probe.path)))

    def _show_stack(self, request: ShowStack) -> Coroutine[Ok]:
        runner = self._controller.runner_of(request.run)
        return run_in_thread(self._loop, lambda: Ok(stack_of(runner)))

    def _log(self, text: str) -> None:
        self._io.link.keep(Logged(log(text)))

    def _check_head(self, now: float) -> None:
        """Stop if the head has gone for good."""
        config, heard, timeout = self._config, self._io.link.heard, self._controller.orphan_timeout
        if timeout is None and not config.listen:
            self._check_first_contact(now - heard if heard else 0)
        if timeout is None:
            timeout = config.orphan_timeout
        if config.private:
            timeout = min(timeout, PRIVATE_ORPHAN_SECONDS)
        if config.private and config.head_folder:
            if not ClusterFolder(Path(config.head_folder)).head():
                self._stop("the head of its private cluster has ended")
        elif heard and now - heard > timeout:
            self._stop(f"it has not heard from the head for {timeout:g} s")

    def _check_first_contact(self, seconds: float) -> None:
        """Keep an allocation from being wasted on a node that cannot reach the head."""
        if seconds > UNREACHED_SECONDS:
            self._stop("it has never reached the head")
        elif seconds > HINT_SECONDS and not self._has_hinted:
            self._has_hinted = True
            self._log(f"cannot reach the head at {self._config.head}; `up --head-address` gives it another address")

    def _stop(self, reason: str) -> None:
        self._stop_reason = reason


def _open_for_writing() -> dict[str, bool]:
    return processes.open_for_writing(processes.descendants())


def main(path: str) -> None:
    """Run the node whose folder is at this path, unless one is running from there already."""
    system.raise_descriptor_limit()
    system.keep_freed_memory()
    system.adopt_orphans()
    gc.set_threshold(50_000)
    try:
        take_lock(Path(path, "lock"), wait=False)
    except BlockingIOError:
        sys.exit("another node is running from this folder")
    node = NodeDaemon(Path(path))
    try:
        node.run()
    finally:
        node.close()
    os._exit(0)

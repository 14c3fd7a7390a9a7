"""The head reaches its machine through this module: clocks, sockets, threads, processes and the state folder."""

import contextlib
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base.files import flush, log, private_folder
from clusterctl.base.limits import MIB
from clusterctl.base.processes import Process
from clusterctl.base.system import machine_id
from clusterctl.data import valuefile
from clusterctl.data.blobs import BlobDirectory
from clusterctl.head.server import Server
from clusterctl.head.sessions import Sessions
from clusterctl.launch.daemons import launcher_for, log_out
from clusterctl.launch.folders import ClusterConfig, ClusterFolder, NodeConfig, NodeFolder, head_address
from clusterctl.launch.launcher import Ended, HeadAccess, Launcher, LaunchError, LoginRefused, Stage
from clusterctl.protocol.stored import NodeSpec, Owner
from clusterctl.transport.coroutines import Coroutine, run_in_thread
from clusterctl.transport.link import Data
from clusterctl.transport.loop import EventLoop
from clusterctl.transport.sockets import Keys, SocketError
from clusterctl.transport.transfers import Disk

# The copy of a node's log starts afresh once it is this long.
LOG_BYTES = 4 * MIB


class Attached(NamedTuple):
    """The node runs and knows where the head is."""


class LaunchFailed(NamedTuple):
    """The node could not be started or reached."""

    cause: str


class Refused(NamedTuple):
    """The node's host has refused the login."""

    cause: str


LaunchReport = Stage | Attached | LaunchFailed | Refused | Ended


class LauncherThread:
    """Launchers block, so each node has a thread that takes orders from the loop and reports back to it."""

    def __init__(self, loop: EventLoop, folder: ClusterFolder, name: str, listen: Callable[[bool], int]) -> None:
        self._loop = loop
        self._folder = folder
        self._name = name
        self._listen = listen
        self._launcher: Launcher | None = None
        self._orders: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        threading.Thread(target=self._obey, name=name, daemon=True).start()

    def configure(self, member: NodeSpec, config: ClusterConfig) -> None:
        """Say which node the later orders are about."""
        if self._launcher:
            self._launcher.interrupt()
        self._launcher, self._cluster = launcher_for(member, self._folder, config), config

    def attach(
        self, config: NodeConfig, replace: bool, report: Callable[[LaunchReport], object], only_watch: bool = False
    ) -> None:
        """Make sure that the node runs, and then watch it. With `replace`, one that is running is ended first."""

        def tell(news: LaunchReport) -> None:
            self._loop.soon(lambda: report(news))

        def attach_and_watch(launcher: Launcher) -> None:
            try:
                launcher.attach(HeadAccess(config, self._await_port, tell, replace, only_watch=only_watch))
                tell(Attached())
                tell(launcher.watch() if self._orders.empty() else Ended("interrupted", exited=False))
            except LoginRefused as error:
                tell(Refused(str(error)))
            except Exception as error:
                if not isinstance(error, LaunchError):
                    log(traceback.format_exc())
                tell(LaunchFailed(str(error)))

        self._order(attach_and_watch)

    def stop(self, then: Callable[[str], object], for_good: bool = False) -> None:
        """End the node, and `for_good` its login too. Call back with the reason if that could not be verified."""

        def stop(launcher: Launcher) -> None:
            problem = ""
            try:
                launcher.stop()
            except Exception as error:
                problem = str(error)
            if for_good and launcher.spec.kind == "ssh":
                log_out(self._cluster, launcher.spec)
            self._loop.soon(lambda: then(problem))

        self._order(stop)

    def tick(self) -> None:
        """Interrupt the launcher again if an order is waiting, since it may have missed the first time."""
        if self._launcher and not self._orders.empty():
            self._launcher.interrupt()

    def close(self) -> None:
        self._orders.put(None)

    def _order(self, order: Callable[[Launcher], None]) -> None:
        launcher = self._launcher
        assert launcher is not None
        launcher.interrupt()
        self._orders.put(lambda: order(launcher))

    def _obey(self) -> None:
        while order := self._orders.get():
            order()

    def _await_port(self, everywhere: bool) -> int:
        """Have the loop open the head's port, and wait for its number."""
        ports: queue.SimpleQueue[int | Exception] = queue.SimpleQueue()

        def listen() -> None:
            try:
                ports.put(self._listen(everywhere))
            except (OSError, SocketError) as error:
                ports.put(error)

        self._loop.soon(listen)
        if isinstance(port := ports.get(), Exception):
            raise LaunchError("opening the head's port", str(port))
        return port


class Host:
    """The host is the machine that a head runs on. A simulation gives the head another."""

    def __init__(self, folder: ClusterFolder) -> None:
        self.folder = folder
        self.loop = EventLoop()
        self.time = time.time  # This clock dates what is recorded.
        self.clock = time.monotonic  # This one measures waits.
        self.log = log
        self.make_keys = Keys.make
        self.values = BlobDirectory(folder.values)
        self.disk = Disk()
        self._config = folder.config()  # Only the fields that never change are read from this.
        self._node_stores: dict[str, list[BlobDirectory]] = {}

    def serve(self, sessions: Sessions, identify: Callable[[str], str | None]) -> None:
        """Start taking connections. `identify` names the node that has a public key."""
        self._server = Server(self.loop, sessions, head_address(self._config), identify)

    def listen_on_tcp(self, everywhere: bool, port: int, keys: Keys) -> int:
        return self._server.listen_on_tcp(everywhere, port, keys)

    def send_to_client(self, name: str, frames: Sequence[Data]) -> None:
        self._server.send_to_client(name, frames)

    def touch_sockets(self) -> None:
        """Show whatever clears out /tmp that the sockets are in use."""
        with contextlib.suppress(OSError):
            for path in Path(self._config.sockets).iterdir():
                os.utime(path)

    def launcher(self, name: str, listen: Callable[[bool], int]) -> LauncherThread:
        return LauncherThread(self.loop, self.folder, name, listen)

    def has_exited(self, owner: Owner) -> bool:
        """Say whether a process is known to be gone, which it can be only if it ran on this machine."""
        return owner.machine in (0, machine_id()) and not Process(owner.pid, owner.started).alive()

    def flush_values(self, keys: Sequence[str]) -> Coroutine[None]:
        def work() -> None:
            flush([*filter(None, map(self.values.find, keys)), self.values.path])

        if keys:
            yield from run_in_thread(self.loop, work)

    def is_whole_value(self, key: str) -> bool:
        return valuefile.is_whole(self.values.path / key)

    def find_on_node(self, name: str, key: str) -> Path | None:
        """Find a value in the store of a node on this machine."""
        if name not in self._node_stores:
            folders = NodeFolder(self.folder.node(name), self._config.id, name).value_folders()
            self._node_stores[name] = list(map(BlobDirectory, folders))
        for store in self._node_stores[name]:
            if path := store.find(key):
                return path
        return None

    def append_to_log(self, name: str, text: str) -> None:
        """Add to the copy of a node's log."""
        path = self.folder.log(name)
        with contextlib.suppress(OSError):
            private_folder(path.parent)
            too_long = path.exists() and path.stat().st_size > LOG_BYTES
            with path.open("w" if too_long else "a", errors="replace") as file:
                file.write(text)

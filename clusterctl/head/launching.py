"""A thread for each node's launcher, and what it reports to the node's supervisor."""

import queue
import threading
import traceback
from collections.abc import Callable
from typing import NamedTuple

from clusterctl.base.files import log
from clusterctl.launch.daemons import launcher_for, log_out
from clusterctl.launch.folders import ClusterConfig, ClusterFolder, NodeConfig
from clusterctl.launch.launcher import Ended, HeadAccess, Launcher, LaunchError, LoginRefused, Stage
from clusterctl.protocol.stored import NodeSpec
from clusterctl.transport.loop import EventLoop
from clusterctl.transport.sockets import SocketError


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
                launcher.attach(HeadAccess(config, self._await_port, tell, replace=replace, only_watch=only_watch))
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

"""A simulated head is the real one, on a host whose clock, disk and launchers are stand-ins."""

import sqlite3
from pathlib import Path
from types import SimpleNamespace

from clusterctl.base.limits import TICK_SECONDS
from clusterctl.head.head import Head
from clusterctl.head.launching import Attached, LaunchFailed
from clusterctl.launch.folders import ClusterConfig, ClusterFolder
from clusterctl.launch.launcher import Ended, Stage
from clusterctl.protocol.stored import HEAD
from clusterctl.record.journal import Journal
from tests.core.simulation.network import MemoryStore, Process


class Died(BaseException):
    """A kill of the head in the middle of something. As an `Exception`, the head would catch it and live on."""


class HeadProcess(Process):
    """This process drives the head as the daemon does. It is also the head's `Host`."""

    def __init__(self, cluster):
        super().__init__(cluster.network, HEAD)
        self.cluster = cluster
        self.folder = cluster.folder
        self.values = self.disk = cluster.disk
        self.loop = self
        self.time = self.clock = cluster.network.clock
        self.launchers = {}
        self.dies_before = None  # This can be "commit" or "flush", of the next turn that changes anything.
        self._turn_is_due = False
        self.journal = FaultyJournal(self)
        self.head = Head(self, self.journal)
        cluster.witness.watch(self.head.core)
        self.head.start()
        self.after(0, self.every_tick, lambda: self._turn(tick=True))

    def perform(self, action, arguments):
        try:
            super().perform(action, arguments)
        except Died:
            self.kill()

    def on_frame(self, wire, frame):
        sessions = self.head.sessions
        sessions.receive(sessions.by_identity.get(wire) or sessions.accept(wire, wire, wire.key), frame)
        self.wake()

    def on_datagram(self, wire, frames):
        self.head.sessions.receive_from_node(wire, frames)
        self.wake()

    def wake(self):
        """Have a turn soon, but leave time for more to arrive before it."""
        if not self._turn_is_due:
            self._turn_is_due = True
            self.after(self.network.delay() / 4, self._turn)

    def _turn(self, tick=False):
        self._turn_is_due = False
        if self.head.turn(tick):
            self.wake()
        if self.head.over:
            self.head.finish()
            self.kill()

    # The head asks these of its host.

    def launcher(self, name, listen):
        self.launchers[name] = Launcher(self, name)
        return self.launchers[name]

    def has_exited(self, owner):
        client = self.cluster.clients[owner.pid]
        return not (client.alive or client.key)

    def find_on_node(self, name, key):
        return self.cluster.process(name).store.find(key)

    def flush_values(self, keys):
        yield from ()

    def is_whole_value(self, key):
        return True

    def in_thread(self, work, then=lambda _: None):
        def in_the_loop():
            try:
                result = work()
            except Exception as error:
                result = error
            then(result)
            self.wake()

        self.after(self.network.delay() / 4, in_the_loop)

    def make_keys(self):
        return "public", "secret"

    def _ignore(self, *_):
        pass

    serve = send_to_client = touch_sockets = log = append_to_log = _ignore


class FaultyJournal(Journal):
    """This is the real journal, on a disk that can fill, in a process that can die just before or after a write."""

    def __init__(self, process):
        super().__init__(process.cluster.database)
        self._process = process
        self._cluster = process.cluster

    def write(self, changes, printed):
        self._before_writing()
        super().write(changes, printed)
        self._cluster.witness.on_recorded(self._process.head.core)
        self._after_writing()

    def open_job(self, job, request):
        self._before_writing()
        super().open_job(job, request)
        self._after_writing()

    def archive(self, job, freed):
        self._before_writing()
        super().archive(job, freed)

    def purge(self, job):
        self._before_writing()
        return super().purge(job)

    def _before_writing(self):
        if self._process.dies_before == "commit":
            raise Died
        if self._cluster.disk_full:
            raise sqlite3.OperationalError("database or disk is full")

    def _after_writing(self):
        if self._process.dies_before == "flush":
            raise Died


class StateFolder(ClusterFolder):
    """This state folder holds the cluster's configuration in memory."""

    def __init__(self, settings):
        super().__init__(Path("/simulated/clusters/default"))
        self._config = ClusterConfig("simulated", settings=settings)

    def config(self):
        return self._config

    def save(self, config):
        self._config = config


class ValueFolder(MemoryStore):
    """This stands in for a `BlobDirectory`, and for its path."""

    @property
    def path(self):
        return self

    def __truediv__(self, key):
        return SimpleNamespace(unlink=lambda missing_ok: self.remove(key))

    def exists(self):
        return bool(self)

    def listing(self):
        return dict.fromkeys(sorted(self))

    def reserve(self, key):
        return key

    def remove(self, key):
        super().discard(key)

    def discard(self, key):
        """Give up writing a blob, which has left nothing."""


class Launcher:
    """This stands in for a `LauncherThread`. Like a login, an order waits for as long as the host is out of reach."""

    def __init__(self, head, name):
        self._head = head
        self._cluster = head.cluster
        self._name = name
        self._order = None
        self._watcher = None

    def attach(self, config, replace, report):
        self._order, self._watcher = report, None
        hung = self._head.network.processes.get(self._name) if replace else None
        self._soon(self._attach, hung, report)

    def stop(self, then, for_good=False):
        self._order = self._watcher = None
        self._soon(self._stop, then)

    def on_exit(self):
        if report := self._watcher:
            self._watcher = None
            self._soon(report, Ended("its process exited", exited=True))

    def _ignore(self, *_):
        pass

    configure = tick = close = _ignore

    def _attach(self, hung, report):
        if self._order is not report:
            return
        if self._name in self._cluster.refusing:
            report(LaunchFailed("connection refused"))
        elif not self._reaches():
            self._head.after(TICK_SECONDS, self._soon, self._attach, hung, report)
        else:
            report(Stage("starting the node", False))
            if hung:
                hung.kill()
            self._cluster.launch(self._name)
            self._watcher = report
            report(Attached())

    def _stop(self, then):
        if not self._reaches():
            then("no route to host")
            return
        if node := self._head.network.processes.get(self._name):
            node.kill()
        then("")

    def _reaches(self):
        cuts = self._head.network.cuts
        return not (self._name in self._cluster.down or (HEAD, self._name) in cuts or (self._name, HEAD) in cuts)

    def _soon(self, action, *arguments):
        def in_the_loop():
            action(*arguments)
            self._head.wake()

        self._head.after(self._head.network.delay(), in_the_loop)

"""One client's use of a cluster, from opening its job to shutting down."""

import atexit
import contextlib
import functools
import os
import threading
import time
import weakref
from typing import Any

from clusterctl.client import lifecycle
from clusterctl.client.environment import EnvironmentTracker
from clusterctl.client.handles import Handle, changed
from clusterctl.client.job import ClientJob, Round
from clusterctl.client.submitter import Submitter
from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.client import GetStatus, Status
from clusterctl.protocol.ids import job_of

_sessions: weakref.WeakValueDictionary[int, "Session"] = weakref.WeakValueDictionary()  # Oldest first.


class Session:
    """Its `Cluster`s and handles refer to it. With the last of them it ends, as a standard executor does."""

    def __init__(self, folder: ClusterFolder, private: bool, eager: bool = False, initializer: bytes = b"") -> None:
        self.job = ClientJob(folder, self, eager)
        self.submitter = Submitter(self.job, EnvironmentTracker(self.job, private, initializer))
        self.round = Round(1)
        self.closing = False
        self.private = private
        self._patient = eager  # Like the standard executors, it finishes its work when the program ends.
        self._ending = threading.RLock()
        self._close = functools.partial(_close, self.job, private)
        self._unended = weakref.finalize(self, self.job.callbacks.later, self._close)
        self._unended.atexit = False
        _sessions[id(self)] = self

    def workers(self) -> list[int]:
        """Those that are present, grouped by node."""
        began = time.monotonic()
        while True:
            status = self.job.connection.ask(GetStatus(), Status)
            nodes = [node for node in status.nodes if node.state in ("healthy", "suspect")]
            if workers := [worker.number for node in nodes for worker in node.workers]:
                return workers
            if time.monotonic() - began > status.settings.start_timeout:
                raise ClusterUnavailable(f"the cluster has had no live node for {status.settings.start_timeout:g} s")
            time.sleep(0.1)

    def own_calls(self) -> list[Handle[Any]]:
        return [handle for handle in self.job.unfinished() if job_of(handle._key) == self.job.id]

    def finish(self) -> None:
        """Wait for the calls, and fetch the values that are still referenced. What was kept may go on without us."""
        job = self.job
        if id(self) not in _sessions:
            return
        patient = False
        try:
            awaited = [handle for handle in self.own_calls() if self.private or not handle._kept]
            while awaited:
                with changed:
                    changed.wait_for(awaited.pop().done)
            with changed:
                changed.wait_for(lambda: not job.downloads)
                self.submitter.depot.expire(everything=True)
                remote = list(job.remote)
            for handle in remote:
                if self.private or not handle._kept:
                    handle._secure()
            patient = True
        finally:
            self.end(patient)

    def end(self, patient: bool = True) -> None:
        """Cancel whatever is left. Unless `patient`, as after Ctrl-C, runners get only a moment to exit."""
        self.closing = True
        if id(self) not in _sessions:
            return
        with self._ending:
            if self._unended.detach():
                self._close(patient)
        self.job.callbacks.join()  # Not under the lock, since a callback may be shutting down too.
        _sessions.pop(id(self), None)


def open_sessions() -> list[Session]:
    return [session for session in list(_sessions.values()) if not session.closing]


def _close(job: ClientJob, private: bool, patient: bool = True) -> None:
    try:
        job.close(patient)
    finally:
        if private:
            lifecycle.take_down(job.folder, discard=True)
            job.folder.remove()


@atexit.register
def _at_exit() -> None:
    for session in list(_sessions.values()):
        with contextlib.suppress(ClusterUnavailable):
            session.finish() if session._patient else session.end()


def _after_fork() -> None:
    while _sessions:
        _, session = _sessions.popitem()
        session._unended.detach()
        session.job.disown()


os.register_at_fork(after_in_child=_after_fork)

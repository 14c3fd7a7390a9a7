"""One client's use of a cluster, from opening its job to shutting down."""

import atexit
import contextlib
import os
import threading
import time
from typing import Any

from clusterctl.client import lifecycle
from clusterctl.client.environment import Surroundings
from clusterctl.client.handles import Handle, changed
from clusterctl.client.job import Job, Round
from clusterctl.client.submitter import Submitter
from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.clusters import ClusterFolder
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.questions import GetStatus, Status

OPEN: list["Session"] = []


class Session:
    def __init__(self, folder: ClusterFolder, private: bool, eager: bool = False, initializer: bytes = b"") -> None:
        self.job = Job(folder, eager)
        self.submitter = Submitter(self.job, Surroundings(self.job, private, initializer))
        self.round = Round(1)
        self.closing = False
        self._private = private
        self._patient = eager  # Like the standard executors, it finishes its work when the program ends.
        self._pid = os.getpid()
        self._ending = threading.RLock()
        OPEN.append(self)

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
        try:
            awaited = [handle for handle in self.own_calls() if self._private or not handle._kept]
            while awaited:
                with changed:
                    changed.wait_for(awaited.pop().done)
            with changed:
                changed.wait_for(lambda: not job.downloads)
                self.submitter.depot.expire(everything=True)
                remote = list(job.remote)
            for handle in remote:
                if self._private or not handle._kept:
                    handle._secure()
        finally:
            self.end()

    def end(self) -> None:
        """Cancel whatever is left."""
        self.closing = True
        with self._ending:
            if self in OPEN and self._pid == os.getpid():
                OPEN.remove(self)
                self.job.close(tell_head=not self._private)
                if self._private:
                    lifecycle.take_down(self.job.folder, discard=True)
                    self.job.folder.remove()

    def at_exit(self) -> None:
        if self._pid == os.getpid():
            with contextlib.suppress(ClusterUnavailable):
                self.finish() if self._patient else self.end()


@atexit.register
def _at_exit() -> None:
    for session in OPEN[:]:
        session.at_exit()

"""The feed asks the head on threads of its own, so that keys are answered however slow or silent the head is."""

import subprocess
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from clusterctl.base import processes
from clusterctl.base.limits import HEARTBEAT_SECONDS
from clusterctl.client.address import HeadAddress
from clusterctl.client.api import Client, StatusPoller
from clusterctl.errors import ClusterError, ClusterUnavailable
from clusterctl.protocol.client import Status

# The dashboard says that the head is silent after this long.
_ANSWER_SECONDS = 1.0

Load = Callable[[Client, Status], Any]


class Refresh(NamedTuple):
    """What one refresh has brought."""

    status: Status | None
    trouble: str = ""  # Why there is no status, or no content.
    load: Load | None = None  # What gave the content.
    content: Any = None


class StatusFeed:
    """The feed refreshes twice a second, and whenever it is woken. `load` fetches what the screen on top shows."""

    def __init__(self, address: HeadAddress, deliver: Callable[[Refresh], object]) -> None:
        self.load: Load | None = None
        self._address = address
        self._deliver = deliver
        self._woken = threading.Event()
        self._stopped = False
        self.wake = self._woken.set

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self.wake()

    def act(self, action: Callable[[Client], str], then: Callable[[str, bool], object]) -> None:
        """Do something to the cluster, and call back with what came of it and whether that is a failure."""

        def run() -> None:
            try:
                with Client(self._address) as client:
                    then(action(client), False)
            except (ClusterError, OSError) as error:
                then(str(error), True)
            self.wake()

        threading.Thread(target=run, daemon=True).start()

    def _run(self) -> None:
        with StatusPoller(self._address) as poller:
            while not self._stopped:
                try:
                    self._follow(poller)
                except ClusterUnavailable as absence:
                    self._deliver(Refresh(None, str(absence)))
                    self._rest()

    def _follow(self, poller: StatusPoller) -> None:
        """Refresh for as long as one head answers."""
        status = poller.look(_ANSWER_SECONDS)
        with Client(self._address, answer_seconds=_ANSWER_SECONDS) as client:
            while not self._stopped:
                load = self.load
                try:
                    self._deliver(Refresh(status, "", load, load(client, status) if load else None))
                except ClusterUnavailable:
                    raise
                except ClusterError as error:  # The job may have been removed.
                    self._deliver(Refresh(status, str(error), load))
                self._rest()
                status = poller.look(_ANSWER_SECONDS)

    def _rest(self) -> None:
        self._woken.wait(HEARTBEAT_SECONDS)
        self._woken.clear()


def retry(client: Client, job: str) -> str:
    """Submit a job again. That happens in its own folder and may take long, so it has a process of its own."""
    command = processes.command("cli", "retry", job, "--detach", f"--cluster={client.address.name}")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", text=True)
    if done.returncode:
        raise ClusterError(done.stderr.strip().removeprefix("error: "))
    return f"job {job} is retried as job {done.stdout.strip()}: {done.stderr.strip()}".removesuffix(": ")

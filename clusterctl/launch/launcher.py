"""What the head asks of each way to start a node, and the blocking calls that those share."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.folders import NodeConfig
from clusterctl.protocol.stored import NodeSpec

# A blocking call looks this often whether it has been interrupted.
POLL_SECONDS = 0.05


class LaunchError(ClusterUnavailable):
    """A stage of reaching a host failed. The detail has the failing tool's own words."""

    def __init__(self, stage: str, detail: str) -> None:
        super().__init__(f"{stage}: {detail}")
        self.stage = stage
        self.detail = detail


class LoginRefused(LaunchError):
    """ssh could not log in without something that only the user can give, so trying again is of no use."""


class Stage(NamedTuple):
    """A stage of starting a node, which a launcher reports as it begins."""

    text: str  # This is for people to read.
    # Slurm has queued or suspended the node, or is setting it up, so its silence is no sign of trouble.
    pending: bool = False


class HeadAccess(NamedTuple):
    """What a launcher needs from the head."""

    config: NodeConfig  # The launcher fills in the fields that depend on the host.
    listen: Callable[[bool], int]  # It returns the head's TCP port, on loopback or with True on every interface.
    progress: Callable[[Stage], None]  # It is told each stage as that begins.
    replace: bool  # A node that is already running is hung: end it and start another.
    addresses: Sequence[str] = ()  # If the head is not on this machine, the node dials one of these.
    only_watch: bool = False  # A Slurm node has fallen silent. Find out why, and start nothing.


class Ended(NamedTuple):
    """Why a launcher stopped watching its node."""

    reason: str
    exited: bool  # The node is known to be gone, rather than merely out of reach.


class Launcher(Protocol):
    """A launcher looks after one node. Every method may block, so the head calls them from that node's own thread."""

    spec: NodeSpec

    def attach(self, attachment: HeadAccess) -> None:
        """Make sure that the node runs and knows where the head is, or raise `LaunchError`. It is safe to repeat."""

    def watch(self) -> Ended:
        """After `attach`, wait until the node exits, the way to it is lost, or `interrupt` is called."""

    def interrupt(self) -> None:
        """From another thread, make an `attach` or `watch` in progress return soon. The node is left alone."""

    def stop(self) -> None:
        """End the node and all that it started, or raise `LaunchError`. It needs no earlier `attach`."""


class ManualLauncher:
    """For a node that `up` starts and `down` stops from another machine. It only opens the head's port."""

    def __init__(self, spec: NodeSpec) -> None:
        self.spec = spec
        self._interrupted = threading.Event()

    def attach(self, attachment: HeadAccess) -> None:
        self._interrupted.clear()
        attachment.listen(True)

    def watch(self) -> Ended:
        self._interrupted.wait()
        return Ended("interrupted", exited=False)

    def interrupt(self) -> None:
        self._interrupted.set()

    def stop(self) -> None:
        """Do nothing, since `down` stops the node from its own machine."""


class LaunchStep:
    """A step is one attach, stop or examination. It knows its stage, and another thread can interrupt its waits."""

    def __init__(self, progress: Callable[[Stage], None] | None = None, interrupted: threading.Event | None = None):
        self.stage = "starting"
        self.progress = progress
        self.interrupted = interrupted or threading.Event()

    def begin(self, stage: str, pending: bool = False) -> None:
        """Enter a stage, and report it unless it is the current one."""
        if stage != self.stage and self.progress:
            self.progress(Stage(stage, pending))
        self.stage = stage

    def failure(self, detail: str) -> LaunchError:
        return LaunchError(self.stage, detail)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Make trouble with this machine's files, such as a full disk, a failure of the current stage."""
        try:
            yield
        except OSError as error:
            raise self.failure(str(error)) from error

    def pause(self, seconds: float = 0.0) -> None:
        """Sleep, and raise if the step is interrupted before or meanwhile."""
        if self.interrupted.wait(seconds):
            raise self.failure("interrupted")

    @contextlib.contextmanager
    def holding(self, semaphore: threading.Semaphore) -> Iterator[None]:
        """Hold the semaphore, waiting for it in a way that can be interrupted."""
        while not semaphore.acquire(timeout=POLL_SECONDS):
            self.pause()
        try:
            yield
        finally:
            semaphore.release()

    def run(
        self, command: Sequence[str], seconds: float, environment: Mapping[str, str] | None = None, cwd: str = "/"
    ) -> subprocess.CompletedProcess[str]:
        """Run a tool that has no terminal to prompt on. Its exit status is the caller's to judge."""
        try:
            tool = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                cwd=cwd,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            raise self.failure(f"cannot run {command[0]}: {error.strerror}") from None
        deadline = time.monotonic() + seconds
        with tool:
            try:
                while time.monotonic() < deadline:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        output, errors = tool.communicate(timeout=POLL_SECONDS)
                        return subprocess.CompletedProcess(command, tool.returncode, output, errors.strip())
                    self.pause()
                raise self.failure(f"{command[0]} did not finish within {seconds:.0f} s")
            finally:
                end_group(tool)


def end_group(leader: "subprocess.Popen[str] | subprocess.Popen[bytes]") -> None:
    """Kill a child that leads its own process group, with its helpers, unless it has been waited for."""
    if leader.returncode is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader.pid, signal.SIGKILL)
        leader.wait()

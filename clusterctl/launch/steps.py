"""The blocking calls that launchers make, in forms that another thread can interrupt."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from clusterctl.launch.launcher import LaunchError, Stage

POLL_SECONDS = 0.05


class LaunchStep:
    """One attach, stop or examination: the stage that it has reached, and whether to go on."""

    def __init__(self, progress: Callable[[Stage], None] | None = None, interrupted: threading.Event | None = None):
        self.stage = "starting"
        self.progress = progress
        self.interrupted = interrupted or threading.Event()

    def begin(self, stage: str, pending: bool = False) -> None:
        if stage != self.stage and self.progress:
            self.progress(Stage(stage, pending))
        self.stage = stage

    def failure(self, words: str) -> LaunchError:
        return LaunchError(self.stage, words)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Make trouble with this machine's files, such as a full disk, a failure of the current stage."""
        try:
            yield
        except OSError as error:
            raise self.failure(str(error)) from error

    def pause(self, seconds: float = 0.0) -> None:
        """Raises if interrupted, before or meanwhile."""
        if self.interrupted.wait(seconds):
            raise self.failure("interrupted")

    @contextlib.contextmanager
    def holding(self, turn: threading.Semaphore) -> Iterator[None]:
        while not turn.acquire(timeout=POLL_SECONDS):
            self.pause()
        try:
            yield
        finally:
            turn.release()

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

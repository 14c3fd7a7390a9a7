"""Nodes on this machine."""

import os
import subprocess
import sys
import threading
import zlib
from pathlib import Path

from clusterctl.base import processes
from clusterctl.base.files import size_of
from clusterctl.launch.folders import ClusterConfig, ClusterFolder, NodeFolder, head_address
from clusterctl.launch.launcher import Ended, HeadAccess, LaunchStep
from clusterctl.protocol.stored import NodeSpec

SETUP_SECONDS = 120.0


class LocalLauncher:
    """Runs a node as a detached child of the head."""

    def __init__(self, spec: NodeSpec, cluster: ClusterFolder, config: ClusterConfig) -> None:
        self.spec = spec
        self.folder = NodeFolder(cluster.node(spec.name), config.id, spec.name)
        self._cluster = cluster
        self._config = config
        self._child: subprocess.Popen[bytes] | None = None
        self._log_start = 0
        self._interrupted = threading.Event()
        self._wakeup: int | None = None  # Closing this end of a pipe ends a `watch`.
        self._lock = threading.Lock()

    def attach(self, attachment: HeadAccess) -> None:
        self._interrupted.clear()
        step = LaunchStep(attachment.progress, self._interrupted)
        with step.reporting():
            config = attachment.config._replace(
                head=head_address(self._config),
                listen=f"ipc://{self._config.sockets}/node-{zlib.crc32(self.spec.name.encode()):x}",
                cache=str(self._cluster.files),
                head_folder=str(self._cluster.path),
            )
            variables = self._after_setup(step)
            step.begin("starting the node")
            self._log_start = size_of(self.folder.log)
            python = os.path.expanduser(self.spec.python or sys.executable)
            command = processes.command("node", str(self.folder.path), python=python)
            self._child = self.folder.ensure(config, attachment.replace, command, variables) or self._child

    def watch(self) -> Ended:
        if node := self.folder.running():
            woken, self._wakeup = os.pipe()
            if not self._interrupted.is_set():
                node.wait_unless_readable(woken)
            self._wake_watcher()
            os.close(woken)
            if node.alive():
                return Ended("interrupted", exited=False)
        ending = self.folder.ending(self._child, self._log_start)
        self._child = None
        return Ended(ending, exited=True)

    def interrupt(self) -> None:
        self._interrupted.set()
        self._wake_watcher()

    def stop(self) -> None:
        step = LaunchStep()
        step.begin("stopping the node")
        with step.reporting():
            survivors = self.folder.stop()
        if self._child:
            self._child.poll()
        if survivors:
            raise step.failure(f"these processes would not end: {', '.join(str(p.pid) for p in survivors)}")

    def _wake_watcher(self) -> None:
        with self._lock:
            if self._wakeup is not None:
                os.close(self._wakeup)
            self._wakeup = None

    def _after_setup(self, step: LaunchStep) -> dict[str, str] | None:
        """Run `--setup`, if there is one, and return the environment variables that it leaves."""
        if not self.spec.setup:
            return None
        step.begin("running the setup")
        from clusterctl.launch.agent_client import evaluating

        script = f"{evaluating(self.spec.setup)} >&2 && printf '\\0' && env -0"
        shell = step.run(["bash", "-lc", script], SETUP_SECONDS, cwd=str(Path.home()))
        if shell.returncode:
            raise step.failure(f"it {processes.describe_exit(shell.returncode)}\n{shell.stderr}".strip())
        return dict(line.partition("=")[::2] for line in shell.stdout.split("\0")[1:] if line)

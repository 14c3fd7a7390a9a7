"""Nodes on this machine."""

import os
import select
import shlex
import subprocess
import sys
import threading
import zlib
from pathlib import Path

from clusterctl.base import processes, system
from clusterctl.base.files import size_of
from clusterctl.launch.folders import ClusterConfig, ClusterFolder, NodeFolder, head_address
from clusterctl.launch.launcher import Attachment, Ended
from clusterctl.launch.steps import LaunchStep
from clusterctl.protocol.model import NodeSpec

SETUP_SECONDS = 120.0
# Where the system cannot tell of an exit.
POLL_SECONDS = 0.25


class LocalLauncher:
    def __init__(self, member: NodeSpec, cluster: ClusterFolder, config: ClusterConfig) -> None:
        self.member = member
        self.folder = NodeFolder(cluster.node(member.name), config.id, member.name)
        self._cluster = cluster
        self._config = config
        self._child: subprocess.Popen[bytes] | None = None
        self._log_start = 0
        self._interrupted = threading.Event()
        self._rope: int | None = None  # Closing it ends a `watch`.
        self._lock = threading.Lock()

    def attach(self, attachment: Attachment) -> None:
        self._interrupted.clear()
        errand = LaunchStep(attachment.progress, self._interrupted)
        with errand.reporting():
            config = attachment.config._replace(
                head=head_address(self._config),
                listen=f"ipc://{self._config.sockets}/node-{zlib.crc32(self.member.name.encode()):x}",
                cache=str(self._cluster.files),
                packages=self._requirements(errand),
                head_folder=str(self._cluster.path),
            )
            variables = self._after_setup(errand)
            errand.begin("starting the node")
            self._log_start = size_of(self.folder.log)
            python = os.path.expanduser(self.member.python or sys.executable)
            self._child = self.folder.ensure(config, attachment.replace, python, variables) or self._child

    def watch(self) -> Ended:
        if node := self.folder.running():
            bell, self._rope = os.pipe()
            exit_descriptor = system.exit_descriptor(node.pid)
            poll = select.poll()
            descriptors = [bell] if exit_descriptor is None else [bell, exit_descriptor]
            for descriptor in descriptors:
                poll.register(descriptor, select.POLLIN)
            while node.alive() and not self._interrupted.is_set():
                poll.poll(1000 * POLL_SECONDS if exit_descriptor is None else None)
            self._drop_rope()
            for descriptor in descriptors:
                os.close(descriptor)
            if node.alive():
                return Ended("interrupted", exited=False)
        ending = self.folder.ending(self._child, self._log_start)
        self._child = None
        return Ended(ending, exited=True)

    def interrupt(self) -> None:
        self._interrupted.set()
        self._drop_rope()

    def stop(self) -> None:
        errand = LaunchStep()
        errand.begin("stopping the node")
        with errand.reporting():
            survivors = self.folder.stop()
        if self._child:
            self._child.poll()
        if survivors:
            raise errand.failure(f"these processes would not end: {', '.join(str(p.pid) for p in survivors)}")

    def _drop_rope(self) -> None:
        with self._lock:
            if self._rope is not None:
                os.close(self._rope)
            self._rope = None

    def _requirements(self, errand: LaunchStep) -> tuple[str, ...]:
        if not self.member.requirements:
            return ()
        from clusterctl.launch.bundles import requirements_here

        return requirements_here(self.member.requirements, self._config.id, self._cluster.wheels, errand)

    def _after_setup(self, errand: LaunchStep) -> dict[str, str] | None:
        """The variables that `--setup` leaves."""
        if not self.member.setup:
            return None
        errand.begin("running the setup")
        script = f"eval {shlex.quote(self.member.setup)} >&2 && printf '\\0' && env -0"
        shell = errand.run(["bash", "-lc", script], SETUP_SECONDS, cwd=str(Path.home()))
        if shell.returncode:
            raise errand.failure(f"it {processes.describe_exit(shell.returncode)}\n{shell.stderr}".strip())
        return dict(line.partition("=")[::2] for line in shell.stdout.split("\0")[1:] if line)

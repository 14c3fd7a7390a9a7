"""The part of the agent that starts, watches and stops a node on an SSH host, once the runtime is there."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

from clusterctl.base import processes
from clusterctl.base.files import private_folder, remove, size_of
from clusterctl.base.processes import Process
from clusterctl.launch.folders import NodeConfig, NodeFolder, write_json

# A node that has been gone this long belongs to a cluster that was never taken down.
ABANDONED_SECONDS = 7 * 86400.0
# This file names the agent that is in charge of a node.
_AGENT_FILE = "agent.json"


class RemoteNode:
    """The agent's hold on a node.

    A node has one agent at a time, since an earlier one would take a restart for a crash and end the new node.
    """

    def __init__(self, path: Path, cluster: str, name: str) -> None:
        private_folder(path.parent.parent)
        self.folder = NodeFolder(private_folder(path), cluster, name)
        self.private = False
        self.node: Process | None = None
        self.child: subprocess.Popen[bytes] | None = None
        self.log_start = 0
        if earlier := _read(path / _AGENT_FILE):
            predecessor = Process(*earlier)
            predecessor.send(signal.SIGKILL)
            predecessor.wait(processes.UNKILLABLE_SECONDS)
        write_json(path / _AGENT_FILE, Process.current())

    def start(self, fields: dict[str, Any], replace: bool, bundles: list[str]) -> None:
        """Start the node with that configuration unless it runs already, and claim the bundles that it runs from."""
        config = NodeConfig(**fields)
        self.private = config.private
        os.environ.pop("SSH_CLIENT", None)  # With it, every `bash -c` of a task would run ~/.bashrc.
        self._claim(bundles)
        self.log_start = size_of(self.folder.log)
        self.child = self.folder.ensure(config, replace)
        self.node = self.folder.running() or Process(0, 0.0)  # One that has exited already is reported by `wait`.

    def wait(self, requests: int) -> str | None:
        """Wait until that descriptor has a request, or the node exits. In the second case, return how it exited."""
        if not self.node or not self.node.wait_unless_readable(requests):
            return None
        self.node = None
        return self.folder.ending(self.child, self.log_start)

    def clean_up(self) -> None:
        """End the processes that a node has left behind."""
        self.folder.stop(patient=False)

    def stop(self) -> list[int]:
        """End the node and remove its folder. Return the ids of the processes that would not end."""
        self.node = None
        survivors = self.folder.stop()
        if self.child:
            self.child.poll()
        if not survivors:
            remove(self.folder.path)
        return [process.pid for process in survivors]

    def leave(self) -> None:
        """Stop a private cluster's node, which must not outlive the login."""
        if self.private:
            self.stop()

    def bundles_in_use(self) -> set[str]:
        """Return the bundles that nodes under this home folder run from, and remove abandoned nodes' folders."""
        in_use: set[str] = set()
        for path in self.folder.path.parent.iterdir():
            with contextlib.suppress(OSError):
                claim = _read(path / "claim.json") or {}
                idle = path.stat().st_mtime < time.time() - ABANDONED_SECONDS
                if idle and claim.get("host") == socket.gethostname() and not NodeFolder(path, "", "").running():
                    remove(path)
                else:
                    in_use.update(claim.get("bundles", ()))
        return in_use

    def _claim(self, bundles: list[str]) -> None:
        path = self.folder.path / "claim.json"
        earlier = (_read(path) or {}).get("bundles", []) if self.folder.running() else []
        write_json(path, {"host": socket.gethostname(), "bundles": sorted({*earlier, *bundles})})


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None

"""A node's own folder on its host, through which any process there can find, start and stop it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from clusterctl import processes, system
from clusterctl.processes import Process
from clusterctl.protocol.disk import private_folder, replacing, tail

# A node that is asked to stop first gives its own tasks their grace.
STOP_SECONDS = 6.0


class NodeConfig(NamedTuple):
    """What a node reads when it starts and whenever it dials the head."""

    cluster: str  # The cluster's random id.
    name: str
    workers: int | None  # None: the CPUs that it may use.
    store_memory: int | None
    orphan_timeout: float
    private: bool  # The cluster ends with its head.
    head_key: str
    public_key: str
    secret_key: str
    peer_public_key: str
    peer_secret_key: str
    head: str = ""  # The head's ZeroMQ address, as seen from this host.
    listen: str = ""  # Where peers find this node: an ipc address, or this host's IP address.
    cache: str = ""  # A folder for project files, which several nodes may share.
    packages: tuple[str, ...] = ()  # Folders that go on the tasks' PYTHONPATH.
    head_folder: str = ""  # Set only on the head's own machine.


class NodeFolder:
    def __init__(self, path: Path, cluster: str, name: str) -> None:
        self.path = path
        self.mark = f"{cluster}/{name}/"
        self.log = path / "node.log"
        self.scratch = path / "scratch"  # Spilled values and workspaces, which end with the node.
        memory = system.shared_memory_folder()
        self.memory = Path(memory, f"clusterctl-{cluster}-{name.replace('/', '_')}") if memory else None

    def value_folders(self) -> list[Path]:
        """Where it keeps large values: in shared memory if there is any, and last on disk."""
        return [*filter(None, [self.memory]), self.scratch / "values"]

    @staticmethod
    def read_config(path: Path) -> NodeConfig:
        return NodeConfig(**json.loads((path / "node.json").read_bytes()))

    def write_config(self, config: NodeConfig) -> None:
        with replacing(private_folder(self.path) / "node.json") as file:
            file.write(json.dumps(config._asdict()).encode())

    def note(self, node: Process) -> None:
        with replacing(self.path / "process.json") as file:
            file.write(json.dumps(node).encode())

    def running(self) -> Process | None:
        try:
            node = Process(*json.loads((self.path / "process.json").read_bytes()))
        except (OSError, ValueError):
            return None
        return node if node.alive() else None

    def ensure(
        self, config: NodeConfig, replace: bool, python: str = sys.executable, variables: dict[str, str] | None = None
    ) -> subprocess.Popen[bytes] | None:
        """Point a running node at the head, or else start one, detached. Returns the child if it started one."""
        if replace or not self.running():
            self.stop(patient=False)
        self.write_config(config)
        if node := self.running():
            node.send(signal.SIGWINCH)  # "Dial again". Harmless to a node that has yet to handle signals.
            return None
        with self.log.open("ab") as log:
            child = subprocess.Popen(
                processes.command("node", str(self.path), python=python),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={**(variables or os.environ), processes.MARK: self.mark},
                start_new_session=True,
            )
        self.note(Process.find(child.pid) or Process(child.pid, 0.0))
        return child

    def ending(self, child: subprocess.Popen[bytes] | None, log_start: int) -> str:
        """How the node ended, which only its parent can know, and the last that it logged."""
        how = processes.describe_exit(child.wait()) if child else "exited"
        return f"the node {how}\n{tail(self.log, start=log_start)}".strip()

    def stop(self, patient: bool = True) -> list[Process]:
        """End the node and whatever it left, and clear its values and keys. Returns processes that would not end."""
        if not (self.path / "node.json").exists():
            return []
        roots = [node] if (node := self.running()) else []
        if node and patient:
            node.send(signal.SIGTERM)
            node.send(signal.SIGCONT)
            node.wait(STOP_SECONDS)
        survivors = processes.end(lambda: processes.trees(roots, self.mark), grace=0)
        self.clear()
        if not survivors:
            (self.path / "node.json").unlink(missing_ok=True)
        return survivors

    def clear(self) -> None:
        for folder in filter(None, (self.memory, self.scratch)):
            shutil.rmtree(folder, ignore_errors=True)

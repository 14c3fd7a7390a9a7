"""All that the head uses of its machine: clocks, sockets, threads, processes and the state folder."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from clusterctl.base.files import flush, log, private_folder
from clusterctl.base.limits import MIB
from clusterctl.base.processes import Process
from clusterctl.base.system import machine_id
from clusterctl.data import valuefile
from clusterctl.data.blobs import BlobDirectory
from clusterctl.head.launching import LauncherThread
from clusterctl.head.server import Server
from clusterctl.head.sessions import Sessions
from clusterctl.launch.folders import ClusterFolder, NodeFolder, head_address
from clusterctl.protocol.stored import Owner
from clusterctl.transport.coroutines import Coroutine, run_in_thread
from clusterctl.transport.link import Data
from clusterctl.transport.loop import EventLoop
from clusterctl.transport.sockets import Keys
from clusterctl.transport.transfers import Disk

# The copy of a node's log starts afresh once it is this long.
LOG_BYTES = 4 * MIB


class Host:
    """The host is the machine that a head runs on. A simulation gives the head another."""

    def __init__(self, folder: ClusterFolder) -> None:
        self.folder = folder
        self.loop = EventLoop()
        self.time = time.time  # This clock dates what is recorded.
        self.clock = time.monotonic  # This one measures waits.
        self.log = log
        self.make_keys = Keys.make
        self.values = BlobDirectory(folder.values)
        self.disk = Disk()
        self._config = folder.config()  # Only the fields that never change are read from this.
        self._node_stores: dict[str, list[BlobDirectory]] = {}

    def serve(self, sessions: Sessions, identify: Callable[[str], str | None]) -> None:
        """Start taking connections. `identify` names the node that has a public key."""
        self._server = Server(self.loop, sessions, head_address(self._config), identify)

    def listen_on_tcp(self, everywhere: bool, port: int, keys: Keys) -> int:
        return self._server.listen_on_tcp(everywhere, port, keys)

    def send_to_client(self, name: str, frames: Sequence[Data]) -> None:
        self._server.send_to_client(name, frames)

    def touch_sockets(self) -> None:
        """Show whatever clears out /tmp that the sockets are in use."""
        with contextlib.suppress(OSError):
            for path in Path(self._config.sockets).iterdir():
                os.utime(path)

    def launcher(self, name: str, listen: Callable[[bool], int]) -> LauncherThread:
        return LauncherThread(self.loop, self.folder, name, listen)

    def has_exited(self, owner: Owner) -> bool:
        """Say whether a process is known to be gone, which it can be only if it ran on this machine."""
        return owner.machine in (0, machine_id()) and not Process(owner.pid, owner.started).alive()

    def flush_values(self, keys: Sequence[str]) -> Coroutine[None]:
        def work() -> None:
            flush([*filter(None, map(self.values.find, keys)), self.values.path])

        if keys:
            yield from run_in_thread(self.loop, work)

    def is_whole_value(self, key: str) -> bool:
        return valuefile.is_whole(self.values.path / key)

    def find_on_node(self, name: str, key: str) -> Path | None:
        """Find a value in the store of a node on this machine."""
        if name not in self._node_stores:
            folders = NodeFolder(self.folder.node(name), self._config.id, name).value_folders()
            self._node_stores[name] = list(map(BlobDirectory, folders))
        for store in self._node_stores[name]:
            if path := store.find(key):
                return path
        return None

    def append_to_log(self, name: str, text: str) -> None:
        """Add to the copy of a node's log."""
        path = self.folder.log(name)
        with contextlib.suppress(OSError):
            private_folder(path.parent)
            too_long = path.exists() and path.stat().st_size > LOG_BYTES
            with path.open("w" if too_long else "a", errors="replace") as file:
                file.write(text)

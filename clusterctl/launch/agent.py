"""The agent is the program at the far end of a login. It arrives on stdin, so it needs only the standard library.

Each request is a line of JSON that names a method of `Agent`. Each reply is a line of the marker, a kind and JSON.
`RemoteNode`, which does need the runtime, is imported once that has arrived.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    from clusterctl.launch.remote_node import RemoteNode

# This many unused bundles are kept, which is enough for a few installations with their numpy.
KEPT_BUNDLES = 8
# Anything touched this recently may be about to be used by another login, perhaps on a host with another clock.
RECENT_SECONDS = 3600.0
REACH_SECONDS = 4.0
# This file in a bundle lists the bundle's other files and their sizes.
CONTENTS = ".contents.json"


def prune(folder: Path, in_use: Collection[str] = ()) -> None:
    """Drop all but the latest of a folder's unused entries, and what interrupted transfers left."""
    with contextlib.suppress(OSError):  # Another login is at it too.
        unused = sorted((path.stat().st_mtime, path) for path in folder.iterdir() if path.name not in in_use)
        latest = [path for _, path in unused if not path.name.startswith(".")][-KEPT_BUNDLES:]
        for used, path in unused:
            if path not in latest and used < time.time() - RECENT_SECONDS:
                _discard(path)


def _discard(folder: Path) -> None:
    """Remove a folder, renaming it first so that nobody finds a part of it."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(folder.with_name(f".{os.urandom(6).hex()}")), ignore_errors=True)


def _is_whole(bundle: Path) -> bool:
    """Tell whether a bundle is there, and neither a power cut nor a clean-up of old files has damaged it."""
    try:
        sizes = json.loads((bundle / CONTENTS).read_bytes())
        return all(os.stat(f"{bundle}/{name}").st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _output(*command: str) -> str | None:
    """Return what a command prints, or None if it is missing, fails or hangs."""
    try:
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=10
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return None


class Agent:
    """The agent answers the head's requests until its stdin closes. Its public methods are those requests."""

    def __init__(self, marker: str, requests: BinaryIO) -> None:
        self.marker = marker
        self.requests = requests
        self.base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "clusterctl").absolute()
        self.bundles = self.base / "runtimes"
        self.node: RemoteNode | None = None

    def serve(self) -> None:
        try:
            while request := self._next_request():
                method, arguments = json.loads(request)
                try:
                    self._say("reply", getattr(self, method)(**arguments))
                except (OSError, EOFError, tarfile.TarError) as error:
                    self._say("failed", str(error))
                    return
        finally:
            if self.node:
                self.node.leave()

    def _next_request(self) -> bytes:
        """Wait for a request, and meanwhile report it if the node exits."""
        if self.node and (reason := self.node.wait(self.requests.fileno())):
            self._say("exited", reason)
            self.node.clean_up()
        return self.requests.readline()

    def _say(self, kind: str, value: object) -> None:
        print(f"\n{self.marker} {kind} {json.dumps(value)}", flush=True)

    def describe(self, node: str, probe: str) -> dict[str, Any]:
        """Return the fields of `HostInfo`. `probe` is the source of the module of that name."""
        names: dict[str, Any] = {"__name__": "probe"}
        exec(probe, names)
        connection = os.environ.get("SSH_CONNECTION", "").split()
        return {
            "python": sys.executable,
            "platform": names["platform"](),
            "has_numpy": importlib.util.find_spec("numpy") is not None,
            "has_node": (self.base / "nodes" / node).is_dir(),
            "client_address": connection[0] if len(connection) == 4 else "",
            "address": connection[2] if len(connection) == 4 else "127.0.0.1",
        }

    def clock(self) -> float:
        return time.time()

    def find(self, bundles: list[str]) -> str | None:
        """Return the first of these bundles that is here already."""
        for name in bundles:
            with contextlib.suppress(OSError):
                os.utime(self.bundles / name)  # This comes first, so that nobody prunes it after the check.
                if _is_whole(self.bundles / name):
                    return name
        return None

    def receive(self, bundle: str, modules: list[str]) -> str | None:
        """Store the files that follow the request. If their modules do not load here, drop them and say why."""
        self.base.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.base.stat().st_uid != os.getuid():
            raise PermissionError(f"{self.base} belongs to another user")
        self.base.chmod(0o700)
        partial, target = self.bundles / f".{os.urandom(6).hex()}", self.bundles / bundle
        partial.mkdir(parents=True)
        try:
            self._unpack(partial)
            if problem := self._try_out(partial, modules):
                return problem
            if target.exists() and not _is_whole(target):
                _discard(target)
            try:
                partial.rename(target)
            except OSError:
                if not _is_whole(target):  # Otherwise a host that shares this home was quicker.
                    raise
            return None
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _unpack(self, folder: Path) -> None:
        """Extract the tar archive that follows the request, and list its files."""
        with tarfile.open(fileobj=self.requests, mode="r|") as archive:
            archive.extraction_filter = lambda member, _: member  # It comes from the head that sent this program.
            archive.extractall(folder)
            sizes = {member.name: member.size for member in archive if not member.name.endswith(".pyc")}
        if not self.requests.readline().endswith(b"\n"):  # A newline follows the archive's padding.
            raise EOFError("the transfer was cut short")
        (folder / CONTENTS).write_text(json.dumps(sizes))

    def _try_out(self, folder: Path, modules: list[str]) -> str | None:
        """Import those modules from the folder in another process, and return the error if that fails."""
        if not modules:
            return None
        program = f"import sys; sys.path[0] = sys.argv[1]; sys.dont_write_bytecode = False; import {', '.join(modules)}"
        if sys.dont_write_bytecode:  # Later imports will not save theirs, so every start would compile again.
            program += "; import compileall; compileall.compile_dir(sys.argv[1], quiet=2)"
        trial = subprocess.run(
            [sys.executable, "-c", program, folder], stdin=subprocess.DEVNULL, capture_output=True, cwd="/"
        )
        if trial.returncode == 0:
            return None
        last_line = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return last_line or f"Python ended with status {trial.returncode}"

    def reach(self, host: str, port: int) -> str | None:
        """Return why no ZeroMQ socket answers at that address, or None if one does."""
        try:
            with socket.create_connection((host, port), REACH_SECONDS) as connection:
                return None if connection.recv(1) == b"\xff" else "the head did not answer there"
        except OSError as error:
            return error.strerror or str(error)

    def adopt(self, runtime: str, node: str, cluster: str, name: str) -> None:
        """Take charge of a node's folder, from any earlier login."""
        sys.path.insert(0, str(self.bundles / runtime))
        from clusterctl.launch.remote_node import RemoteNode

        self.node = RemoteNode(self.base / "nodes" / node, cluster, name)

    def start(self, config: dict[str, Any], replace: bool, runtime: str, packages: list[str]) -> None:
        assert self.node
        config |= {"cache": str(self.base / "files"), "packages": [str(self.bundles / name) for name in packages]}
        python = [Path(sys.prefix).name] if Path(sys.prefix).parent.name == self.bundles.name else []
        self.node.start(config, replace, [runtime, *packages, *python])
        prune(self.bundles, self.node.bundles_in_use())

    def run(self, runtime: str, packages: list[str], arguments: list[str]) -> None:
        """Run one of the runtime's programs, which answers in the agent's place. If it fails, so does the agent."""
        path = [*(str(self.bundles / name) for name in packages), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {name: value for name, value in os.environ.items() if name not in ("SSH_CLIENT", "SSH_AUTH_SOCK")}
        variables |= {"PYTHONPATH": os.pathsep.join(path)} if path else {}
        command = [sys.executable, "-P", f"{self.bundles / runtime}/clusterctl/_start.py", *arguments]
        if subprocess.call(command, stdin=subprocess.DEVNULL, env=variables, cwd="/"):
            sys.exit(1)

    def stop(self) -> list[int]:
        """End the node and remove its folder. Return the ids of the processes that would not end."""
        assert self.node
        return self.node.stop()

    def examine(self) -> dict[str, Any]:
        """Return what `doctor` wants to know. None stands for a tool that gave no answer."""
        nearest = next(folder for folder in (self.base, *self.base.parents) if os.path.exists(folder))
        logind = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
        return {
            "folder": str(self.base),
            "writable": os.access(nearest, os.W_OK | os.X_OK),
            "executable": not os.statvfs(nearest).f_flag & getattr(os, "ST_NOEXEC", 0),
            "free_bytes": shutil.disk_usage(nearest).free,
            "has_nvidia_smi": shutil.which("nvidia-smi") is not None,
            "gpus": _output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader"),
            "kills_at_logout": _output("busctl", "get-property", *logind, "KillUserProcesses") == "b true",
            "lingers": _output("loginctl", "show-user", str(os.getuid()), "--property=Linger") == "Linger=yes",
        }


if __name__ == "__main__":
    Agent(sys.argv[1], sys.stdin.buffer).serve()

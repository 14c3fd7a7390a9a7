"""SSH hosts for tests: a real sshd each on loopback, with its own home and a Python that lacks our packages."""

import contextlib
import getpass
import os
import socket
import subprocess
import venv
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from clusterctl.base import processes
from clusterctl.base.files import tail
from clusterctl.base.processes import Process
from tests.servers import required, wait_until

# Everything that a login starts inherits its host's folder in this variable.
HOST_MARK = "TEST_SSH_HOST"
Places = Sequence[tuple[str, list[str]]]


class SshHosts:
    def __init__(
        self, folder: Path, count: int, hidden: Path | None, places: Places, options: dict[str, object]
    ) -> None:
        self.folder = folder
        self.names = [f"host{number}" for number in range(1, count + 1)]
        self.config = folder / "ssh_config"
        self.python = folder / "python/bin/python3"
        self.ports = dict(zip(self.names, _free_ports(count), strict=True))
        # A host is on loopback, unless it is given an address and the words that enter its network namespace.
        self._places = dict(zip(self.names, places or [("127.0.0.1", [])] * count, strict=True))
        self.addresses = {name: (self._places[name][0], port) for name, port in self.ports.items()}
        self.hidden = hidden if hidden and _can_mount() else None  # A folder that is empty as the hosts see it.
        self._options = options
        self._servers: dict[str, subprocess.Popen[bytes]] = {}

    def home(self, name: str) -> Path:
        return self.folder / name / "home"

    def keep_runtimes_in(self, folder: Path) -> None:
        """Share the runtime and NumPy with other hosts, as a shared home does, so that they are sent only once."""
        for name in self.names:
            (cache := self.home(name) / ".cache/clusterctl").mkdir(mode=0o700, parents=True)
            (cache / "runtimes").symlink_to(folder)

    def node_folders(self, name: str) -> list[Path]:
        return list(self.home(name).glob(".cache/clusterctl/nodes/*"))

    def processes(self, name: str) -> list[Process]:
        """What logins to this host have started and is still running."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(HOST_MARK) == str(self.folder / name):
                    found.append(Process.find(process.pid))
        return list(filter(None, found))

    def switch_on(self, name: str) -> None:
        log = self.folder / name / "sshd.log"
        log.write_text("")
        command = [required("sshd"), "-D", "-f", str(self.folder / name / "sshd_config"), "-E", str(log)]
        if self.hidden:
            hide = 'mount -t tmpfs none "$0" && exec "$@"'
            command = ["unshare", "--mount", "sh", "-c", hide, str(self.hidden), *command]
        command = [*self._places[name][1], *command]
        server = self._servers[name] = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        wait_until(lambda: "Server listening" in log.read_text() or server.poll() is not None, lambda: tail(log))
        assert server.poll() is None, tail(log)

    def switch_off(self, name: str) -> None:
        """End the host's sshd, its connections and all its processes. Its home survives."""
        server = self._servers.pop(name, None)
        roots = [root] if server and (root := Process.find(server.pid)) else []
        processes.end(lambda: processes.trees([*roots, *self.processes(name)]), grace=0)
        if server:
            server.wait()

    def write_files(self) -> None:
        venv.create(self.folder / "python", symlinks=True)
        for key in ("host_key", "id"):
            subprocess.run([required("ssh-keygen"), "-qt", "ed25519", "-N", "", "-f", self.folder / key], check=True)
        (self.folder / "known_hosts").write_text(f"* {(self.folder / 'host_key.pub').read_text()}")
        aliases = "".join(
            f"Host {name}\n  HostName {ip}\n  Port {port}\n" for name, (ip, port) in self.addresses.items()
        )
        self.config.write_text(
            f"{aliases}Host *\n  User {getpass.getuser()}\n  IdentitiesOnly yes\n  IdentityAgent none\n"
            f'  IdentityFile "{self.folder}/id"\n  UserKnownHostsFile "{self.folder}/known_hosts"\n'
            "  KexAlgorithms curve25519-sha256\n"  # The default takes a tenth of a second longer.
            "  Ciphers aes128-gcm@openssh.com\n"  # Processors have instructions for it, unlike the default.
        )
        for name in self.names:
            self.home(name).mkdir(parents=True)
            (self.folder / name / "sshd_config").write_text(self._sshd_config(name))

    def _sshd_config(self, name: str) -> str:
        variables = {
            "HOME": self.home(name),
            "PATH": f"{self.python.parent}:/usr/bin:/bin",
            HOST_MARK: self.folder / name,
        }
        settings = {
            "ListenAddress": "{}:{}".format(*self.addresses[name]),
            "HostKey": f'"{self.folder}/host_key"',
            "AuthorizedKeysFile": f'"{self.folder}/id.pub"',
            "SetEnv": " ".join(f'"{variable}={value}"' for variable, value in variables.items()),
            "PidFile": "none",
            **dict.fromkeys(["KbdInteractiveAuthentication", "PasswordAuthentication", "PermitUserRC"], "no"),
            **dict.fromkeys(["StrictModes", "UsePAM"], "no"),
        }
        return "".join(f"{key} {value}\n" for key, value in (settings | self._options).items())


@contextlib.contextmanager
def ssh_hosts(
    folder: Path, count: int, hidden: Path | None = None, places: Places = (), **sshd_options: object
) -> Iterator[SshHosts]:
    """Hosts that `ssh -F hosts.config host1` reaches. All that runs on them ends with the block."""
    required("ssh")
    required("sshd")
    if os.getuid() == 0:
        os.makedirs("/run/sshd", mode=0o755, exist_ok=True)  # Root's sshd insists on it, and only its service makes it.
    hosts = SshHosts(folder.absolute(), count, hidden, places, sshd_options)
    hosts.write_files()
    try:
        for name in hosts.names:
            hosts.switch_on(name)
        yield hosts
    finally:
        for name in hosts.names:
            hosts.switch_off(name)


def _can_mount() -> bool:
    return subprocess.run("unshare --mount true", shell=True, capture_output=True).returncode == 0


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]

"""A head on another machine is reached through ssh, which forwards its private socket to one of ours.

A port of the head's own for clients would need keys to be handed out. With a forward, logging in is the only
credential, and the protocol is the same as at home.

Each cluster's folder has a script, its entry, that says where the socket is and runs `admin/far_end.py`. So a client
needs only a login there, and the host needs nothing on its PATH. The far end answers as the agent does, which runs it
instead where the cluster has no entry of this release yet.

Such a head imitates no disk. A job names its input trees (`head/homes.py`), an accepted attempt records its delivery
(`head/deliveries.py`), and the submitter lands that with the same code as a local head.
"""

import contextlib
import fcntl
import json
import math
import os
import shlex
import socket
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from clusterctl.base.files import private_folder, remove, replacing
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import ANSWER_MARK, checked_name, home
from clusterctl.launch.project_file import ProjectFile
from clusterctl.protocol.codec import PROTOCOL, Malformed, pack, unpack
from clusterctl.protocol.stored import NodeSpec

if TYPE_CHECKING:
    from clusterctl.launch.agent_client import AgentClient
    from clusterctl.launch.ssh import Login

ANSWER_SECONDS = 90.0
# A forwarded socket that stays silent for this long is taken to be on a busy line. ssh itself ends a dead one.
PROBE_SECONDS = 3.0
# A command that waits for the head leaves this long after a refused login, since sshd counts those against us.
REFUSED_SECONDS = 300.0
_FORWARDING = (
    "Its sshd must have AllowTcpForwarding and AllowStreamLocalForwarding at yes or local, DisableForwarding off,\n"
    "and no restrict or no-port-forwarding on your key. Or choose another --head: a node needs none of these."
)
_STATE = '"${CLUSTERCTL_HOME:-${XDG_STATE_HOME:-$HOME/.local/state}/clusterctl}"'


class OutOfReach(ClusterUnavailable):
    """The head's machine cannot be logged in to, which says nothing of the head."""


class Resumable(ClusterUnavailable):
    """The head is not running, and another could take up its nodes."""

    is_restarting = False


class RemoteHead(NamedTuple):
    """Where a cluster's head is. It is a stored format."""

    name: str
    login: NodeSpec  # It has the host, and the options with which `up` finds a Python there.
    entry: str = ""  # Without this path, the cluster is looked for in the usual state folder.

    @classmethod
    def find(cls, cluster: str) -> "RemoteHead | None":
        """Read `HOST:NAME`, or look up a name that `up --head` has given to a cluster elsewhere."""
        host, colon, name = cluster.rpartition(":")
        if colon:
            return cls(checked_name(name), one_host(host, "--cluster"))
        try:
            return unpack(_pointer(checked_name(name)).read_bytes(), cls)
        except (FileNotFoundError, NotADirectoryError):
            return None if os.path.exists(home() / "clusters" / name) else cls._of_project(name)
        except OSError:  # Whatever needs the state folder next will say what is wrong with it.
            return None
        except Malformed:
            raise ClusterUnavailable(f"cannot read {_pointer(name)}\nRemove it, and run `up --head` again.") from None

    @classmethod
    def _of_project(cls, name: str) -> "RemoteHead | None":
        """A machine that has never run `up` can still learn from the project's file where the head is."""
        file = ProjectFile.find()
        head, config = (file.table.get("head"), file.table.get("ssh-config")) if file else (None, None)
        if not file or not isinstance(head, str) or head == "local":
            return None
        if config and config != "none":
            config = os.path.join(file.folder, os.path.expanduser(str(config)))
        return cls(name, one_host(head, f"head in {file.path}", NodeSpec("", "", ssh_config=config)))

    @staticmethod
    def names() -> list[str]:
        return sorted(path.name.removesuffix(".head") for path in home().glob("remotes/*.head"))

    def remember(self) -> None:
        with replacing(private_folder(_pointer(self.name).parent) / _pointer(self.name).name) as file:
            file.write(pack(self))

    def forget(self) -> None:
        _pointer(self.name).unlink(missing_ok=True)


def _pointer(name: str) -> Path:
    return home() / "remotes" / f"{name}.head"


def one_host(word: str, option: str, options: NodeSpec = NodeSpec("", "")) -> NodeSpec:  # noqa: B008
    from clusterctl.launch.hosts import parse_hosts

    hosts = parse_hosts([word], options)
    if len(hosts) != 1 or hosts[0].kind != "ssh":
        raise InvalidRequest(f"{option}: {word} is not one SSH host")
    return hosts[0]


class Tunnel:
    """The tunnel belongs to an ssh master that outlasts a command, so that the next one need not log in."""

    def __init__(self, remote: RemoteHead) -> None:
        self.remote = remote
        login = remote.login
        which = zlib.crc32(pack((str(home()), login.host, login.port, login.ssh_config)))
        self.folder = Path(f"/tmp/clusterctl-{os.getuid()}-{which:x}")  # A socket's path must be short.
        self.socket = self.folder / f"{zlib.crc32(remote.name.encode()):x}"
        self._master = ""  # The last script went through this.
        self._refusal, self._next_login = "", 0.0

    def open(self) -> None:
        """Make sure that a head answers at our socket, or raise."""
        if not (self._is_open() or self._forward_to_head()):
            with self.installed() as (_, run):
                run("revive")  # It refuses a cluster that is up, and takes over the entry of one that is down.
            self._forward_to_head()

    def _forward_to_head(self) -> bool:
        """Say whether the cluster's entry is this release's. If not, nothing is forwarded."""
        with self._locked():
            for verb in "locate", "revive":
                if self._is_open():
                    return True
                if (answer := self._ask(verb)).get("protocol") != PROTOCOL:
                    return False
                self._forward(answer["socket"])
            if not self._is_open():
                raise ClusterUnavailable(f"{self.remote.login.name} does not forward the head's socket\n{_FORWARDING}")
        return True

    @contextlib.contextmanager
    def installed(self) -> Iterator[tuple[str, Callable[[str], dict[str, Any]]]]:
        """Send the head's machine this release. Give its address, and a function that runs a verb of that far end."""
        from clusterctl.launch.launcher import LaunchError
        from clusterctl.launch.ssh import SshLauncher

        name, login = self.remote.name, self.remote.login
        with contextlib.ExitStack() as stack:
            if self.log_in():
                stack.push(lambda failure, *_: self.close() if failure else None)
            try:
                launcher = SshLauncher(login, "head", self.folder, home() / "wheels")
                host, agent, run = stack.enter_context(launcher.runtime())
            except LaunchError as error:
                raise ClusterUnavailable(f"{login.name}, for the head: {error}") from None

            def ask(verb: str) -> dict[str, Any]:
                run("admin.far_end", name, verb)
                return _answer_from(agent, login.name, ANSWER_SECONDS)

            yield host.address, ask

    def ask(self, verb: str, *arguments: str) -> dict[str, Any]:
        """Have the cluster's far end do something, and give its answer."""
        with self._locked():
            return self._ask(verb, *arguments, seconds=math.inf)

    def log_in(self) -> bool:
        """Open the master, through which a `Login` with our folder then goes, and say whether it is new.

        If ssh has to ask the user, it stays open until `close`, however long it is idle.
        """
        from clusterctl.launch import ssh

        with self._locked():
            is_new = not ssh.order_master(ssh.own_master(self.remote.login, self.folder), "check")
            self._run(":", lasting=True).close()
        return is_new

    def close(self) -> None:
        """End our own master, or take our forward off the user's."""
        from clusterctl.launch import ssh

        with self._locked():
            self._cancel_forward()
            ssh.log_out(self.folder)
            if self._master in ("", ssh.own_master(self.remote.login, self.folder)):
                remove(self.folder)

    def _is_open(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(PROBE_SECONDS)
            try:
                private_folder(self.folder)
                probe.connect(str(self.socket))
                return probe.recv(1) == b"\xff"  # ZeroMQ's greeting begins so.
            except OSError as error:
                return isinstance(error, TimeoutError)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            lock = (private_folder(self.folder) / "lock").open("w")
        except OSError as error:
            raise ClusterUnavailable(f"cannot use {self.folder}: {error}") from None
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _ask(self, verb: str, *arguments: str, seconds: float = ANSWER_SECONDS) -> dict[str, Any]:
        name, host = self.remote.name, self.remote.login.name
        entry = shlex.quote(self.remote.entry) if self.remote.entry else f"{_STATE}/clusters/{name}/entry"
        absent = json.dumps({"error": f"there is no cluster named {name} on {host}\n`up --head {host}` starts one."})
        script = f"[ -f {entry} ] && exec sh {entry} {shlex.join([verb, *arguments])}\n"
        script += f"printf '\\n%s\\n' {shlex.quote(ANSWER_MARK + absent)}"
        with contextlib.closing(self._run(script)) as login:
            return _answer_from(login.client, host, seconds)

    def _run(self, script: str, lasting: bool = False) -> "Login":
        """Start a script there. A login may prompt if there is a terminal."""
        from clusterctl.launch import ssh
        from clusterctl.launch.launcher import LaunchError, LaunchStep, LoginRefused

        login, is_early = ssh.Login(self.remote.login, self.folder, script=script), time.monotonic() < self._next_login
        may_prompt = os.isatty(0) and os.isatty(2) and threading.current_thread() is threading.main_thread()
        while True:
            try:
                login.open(LaunchStep(), only_masters=is_early)
                self._master = login.master
                return login
            except LaunchError as error:
                problem = f"cannot reach the head on {login.spec.name}: {error.detail}"
                if not isinstance(error, LoginRefused):
                    raise OutOfReach(self._refusal if is_early else problem) from None
            idle_seconds = None if lasting else ssh.MASTER_IDLE_SECONDS
            if not (may_prompt and ssh.log_in_on_terminal(login.spec, self.folder, idle_seconds)):
                self._refusal = f"{problem}\nOn a terminal, any command such as `clusterctl status` lets ssh ask you."
                self._next_login = time.monotonic() + REFUSED_SECONDS
                raise OutOfReach(self._refusal)
            may_prompt = False

    def _forward(self, target: str) -> None:
        from clusterctl.launch import ssh

        self._cancel_forward()
        self.socket.with_suffix(".target").write_text(target)
        ssh.order_master(self._master, "forward", "-L", f"{self.socket}:{target}")

    def _cancel_forward(self) -> None:
        from clusterctl.launch import ssh

        with contextlib.suppress(FileNotFoundError):
            target = self.socket.with_suffix(".target").read_text()
            ssh.order_master(self._master, "cancel", "-L", f"{self.socket}:{target}")
        self.socket.unlink(missing_ok=True)


def _answer_from(client: "AgentClient", host: str, seconds: float) -> dict[str, Any]:
    """Wait for the far end's answer, and raise if it is an error."""
    from clusterctl.launch.launcher import LaunchError

    try:
        answer: dict[str, Any] = client.expect("answers", seconds)
    except LaunchError as error:
        if client.is_cut():
            raise OutOfReach(f"cannot reach the head on {host}: {error.detail}") from None
        advice = f"`up --head {host}` renews it."
        raise ClusterUnavailable(f"clusterctl does not run on {host}: {error.detail}\n{advice}") from None
    if answer.get("resumable"):
        absence = Resumable(answer["error"])
        absence.is_restarting = answer["restarting"]
        raise absence
    if "error" in answer:
        raise ClusterUnavailable(answer["error"])
    return answer

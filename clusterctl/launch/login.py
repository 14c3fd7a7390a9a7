"""One connection of the system's `ssh`, with a control socket of our own through which to add a tunnel."""

import os
import random
import re
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from clusterctl.launch.conversation import Conversation, Host
from clusterctl.launch.launcher import LaunchError
from clusterctl.launch.waiting import Errand
from clusterctl.protocol.members import Member

# By default sshd starts to refuse connections when ten have yet to log in.
LOGINS_AT_ONCE = 8
LOGIN_ATTEMPTS = 5
CONNECT_SECONDS = 10
# From the start to a shell, which may include a slow directory service or the touch of a security key.
LOGIN_SECONDS = 60.0
TOOL_SECONDS = 20.0

# These override the user's configuration. None of them bears on host keys or on who may log in.
_OPTIONS = {
    "BatchMode": "yes",
    "ClearAllForwardings": "yes",
    "ControlPersist": "no",
    "ForwardX11": "no",
    "LogLevel": "ERROR",
    "RemoteCommand": "none",
    "ServerAliveCountMax": "4",
    "ServerAliveInterval": "2",
}
# Clients before OpenSSH 8.7 reject these.
_NEWER_OPTIONS = {"ForkAfterAuthentication": "no", "SessionType": "default", "StdinNull": "no"}

_TURNED_AWAY = re.compile(r"_exchange_identification|MaxStartups|Connection (closed|reset) by")
_REFUSED_FOR_GOOD = re.compile(r"Permission denied|Host key|authentication failures|open failed|^ssh: ", re.MULTILINE)

_doors: dict[str, threading.Semaphore] = {}


class Login:
    """The connection lasts as long as the agent at its far end, which leaves when our end of its stdin closes."""

    conversation: Conversation

    def __init__(self, member: Member, sockets: Path) -> None:
        self.member = member
        self.socket = sockets / os.urandom(4).hex()
        self._control = ["-S", str(self.socket).replace("%", "%%")]

    def open(self, errand: Errand, node: str, connect_seconds: int = CONNECT_SECONDS) -> Conversation:
        """Log in, up to a shell. Unless this raises, the caller must `close`."""
        errand.begin("logging in")
        settings = self._settings(errand)
        options = _OPTIONS | {key: value for key, value in _NEWER_OPTIONS.items() if key.lower() in settings}
        options["ConnectTimeout"] = str(connect_seconds)
        flags = ["-M", *self._control, "-T", *(f"-o{key}={value}" for key, value in options.items())]
        attempts = 0
        while True:
            attempts += 1
            try:
                with errand.holding(_door(settings)):
                    return self._connect(["ssh", *flags, *self._destination(), "exec sh"], errand, node)
            except LaunchError as error:
                busy = _TURNED_AWAY.search(str(error)) and not _REFUSED_FOR_GOOD.search(str(error).partition(": ")[2])
                if not busy or attempts == LOGIN_ATTEMPTS:
                    raise
            errand.pause(random.uniform(0.1, 0.3) * attempts)

    def route_to_head(self, host: Host, listen: Callable[[bool], int]) -> str:
        """The head's address as the host can reach it: through a tunnel, or directly where those are forbidden."""
        errand, ask = self.conversation.errand, self.conversation.ask
        errand.begin("opening a tunnel")
        forward = ["-O", "forward", "-R", f"127.0.0.1:0:127.0.0.1:{listen(False)}"]
        tunnel = errand.run(["ssh", "-F", os.devnull, *self._control, *forward, "host"], TOOL_SECONDS)
        if tunnel.returncode == 0 and tunnel.stdout.strip().isdigit():
            if not (problem := ask("reach", host="127.0.0.1", port=int(tunnel.stdout))):
                return f"tcp://127.0.0.1:{int(tunnel.stdout)}"
            problems = [f"the tunnel does not carry traffic: {problem}"]
        else:
            ask("clock")  # A connection that has just died is no reason to open the head's port to the network.
            problems = [tunnel.stderr.partition("\n")[0].strip()]
        port = listen(True)
        for address in filter(None, (host.client_address, socket.gethostname())):
            if not (problem := ask("reach", host=address, port=port)):
                return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"
            problems.append(f"nor can the host connect to {address} port {port}: {problem}")
        advice = "Allow remote forwarding in the host's sshd (AllowTcpForwarding), or connections to this machine."
        raise errand.failure("\n".join([*problems, advice]))

    def close(self, patient: bool = False) -> None:
        self.conversation.close(patient)
        self.socket.unlink(missing_ok=True)

    def _connect(self, command: list[str], errand: Errand, node: str) -> Conversation:
        self.conversation = Conversation(command, errand)
        try:
            self.conversation.greet(self.member, node, LOGIN_SECONDS)
        except BaseException:
            self.close()
            raise
        return self.conversation

    def _destination(self) -> list[str]:
        config = ["-F", self.member.ssh_config] if self.member.ssh_config else []
        port = ["-p", str(self.member.port)] if self.member.port else []
        return [*config, *port, "--", self.member.host]

    def _settings(self, errand: Errand) -> dict[str, str]:
        """What the user's configuration makes of this host."""
        listing = errand.run(["ssh", "-G", "-T", *self._destination()], TOOL_SECONDS)
        if listing.returncode:
            raise errand.failure(listing.stderr)
        return {key: value for key, _, value in (line.partition(" ") for line in listing.stdout.splitlines())}


def _door(settings: dict[str, str]) -> threading.Semaphore:
    """The turns at the first sshd on the way, which many hosts may have in common."""
    first = settings.get("proxyjump", "").partition(",")[0] or settings.get("proxycommand")
    key = first or f"{settings.get('hostname')}:{settings.get('port')}"
    return _doors.setdefault(key, threading.Semaphore(LOGINS_AT_ONCE))

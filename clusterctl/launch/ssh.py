"""Nodes on hosts that have only sshd and a Python.

One connection of the system's `ssh`, with a control socket of our own through which to add a tunnel.
"""

from __future__ import annotations

import os
import random
import re
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from clusterctl.base import processes
from clusterctl.launch.agent_client import AgentClient, Host
from clusterctl.launch.bundles import RuntimeBundles, supply
from clusterctl.launch.folders import STOP_SECONDS
from clusterctl.launch.launcher import Attachment, Ended, LaunchError
from clusterctl.launch.steps import LaunchStep
from clusterctl.protocol.model import NodeSpec

# Together these are how long `down` waits for a host that is out of reach.
LIFELINE_SECONDS = 2.0
STOP_CONNECT_SECONDS = 7
# The longest that the host itself may take to give up on a process, and some to spare.
STOPPED_SECONDS = STOP_SECONDS + processes.UNKILLABLE_SECONDS + 10.0


class SshLauncher:
    """The login that attached the node stays open as its lifeline: it carries the tunnel and tells of an exit."""

    def __init__(self, member: NodeSpec, cluster: str, sockets: Path, cache: Path) -> None:
        self.member = member
        self.cluster = cluster
        self.sockets = sockets
        self.cache = cache
        self._node = f"{cluster}-{member.name}"  # Its folder's name on the host.
        self._lifeline: Login | None = None
        self._interrupted = threading.Event()

    def attach(self, attachment: Attachment) -> None:
        self._interrupted.clear()
        errand = LaunchStep(attachment.progress, self._interrupted)
        login = Login(self.member, self.sockets)
        with errand.reporting():
            conversation = login.open(errand, self._node)
            try:
                self._start(login, conversation.start_agent(self.member, self._node), attachment)
            except BaseException:
                login.close()
                raise
        self._drop_lifeline()  # Only now: it may still have worked, and a private node ends with it.
        self._lifeline = login

    def watch(self) -> Ended:
        if not self._lifeline:
            return Ended("there is no connection to the host", exited=False)
        conversation = self._lifeline.conversation
        while "exited" not in conversation.heard:
            if self._interrupted.is_set():
                return Ended("interrupted", exited=False)
            if not conversation.listen():
                words = conversation.last_words()
                self._drop_lifeline()
                return Ended(words, exited=False)
        return Ended(conversation.heard["exited"], exited=True)

    def interrupt(self) -> None:
        self._interrupted.set()

    def stop(self) -> None:
        errand = LaunchStep()
        try:
            with errand.reporting():
                if conversation := self._live_conversation(errand) or self._log_in_to_stop(errand):
                    errand.begin("stopping the node")
                    if survivors := conversation.ask("stop", seconds=STOPPED_SECONDS):
                        raise errand.failure(f"these processes would not end: {', '.join(map(str, survivors))}")
        finally:
            self._drop_lifeline(patient=True)

    def _start(self, login: Login, host: Host, attachment: Attachment) -> None:
        conversation = login.conversation
        supplies = RuntimeBundles(host, self.cache)
        runtime = supply(conversation, supplies.runtime(), "sending the runtime")
        wanted = {
            "sending packages": supplies.requirements(self.member.requirements, self.cluster),
            "sending numpy": supplies.numpy(),
        }
        packages = [supply(conversation, bundles, stage) for stage, bundles in wanted.items() if bundles]
        config = attachment.config._replace(head=login.route_to_head(host, attachment.listen), listen=host.address)
        conversation.errand.begin("starting the node")
        self._keep(conversation, runtime)
        conversation.ask(
            "start", config=config._asdict(), replace=attachment.replace, runtime=runtime, packages=packages
        )

    def _keep(self, conversation: AgentClient, runtime: str) -> None:
        conversation.ask("keep", runtime=runtime, node=self._node, cluster=self.cluster, name=self.member.name)

    def _live_conversation(self, errand: LaunchStep) -> AgentClient | None:
        if not self._lifeline:
            return None
        conversation = self._lifeline.conversation
        conversation.errand = errand
        try:
            conversation.ask("clock", seconds=LIFELINE_SECONDS)
        except LaunchError:
            self._drop_lifeline()
            return None
        return conversation

    def _log_in_to_stop(self, errand: LaunchStep) -> AgentClient | None:
        """None if the host has no such node, which even a host without a Python can tell."""
        login = Login(self.member, self.sockets)
        conversation = login.open(errand, self._node, STOP_CONNECT_SECONDS)
        self._lifeline = login
        try:
            host = conversation.start_agent(self.member, self._node)
        except LaunchError:
            if "vacant" in conversation.heard:
                return None
            raise
        if not host.has_node:
            return None
        self._keep(
            conversation, supply(conversation, RuntimeBundles(host, self.cache).runtime(), "sending the runtime")
        )
        return conversation

    def _drop_lifeline(self, patient: bool = False) -> None:
        if self._lifeline:
            self._lifeline.close(patient)
            self._lifeline = None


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

    conversation: AgentClient

    def __init__(self, member: NodeSpec, sockets: Path) -> None:
        self.member = member
        self.socket = sockets / os.urandom(4).hex()
        self._control = ["-S", str(self.socket).replace("%", "%%")]

    def open(self, errand: LaunchStep, node: str, connect_seconds: int = CONNECT_SECONDS) -> AgentClient:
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

    def _connect(self, command: list[str], errand: LaunchStep, node: str) -> AgentClient:
        self.conversation = AgentClient(command, errand)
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

    def _settings(self, errand: LaunchStep) -> dict[str, str]:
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

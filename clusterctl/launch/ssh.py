"""Nodes on hosts that have only sshd, a shell and tar.

Each node has one connection of the system's `ssh`, with a control socket through which to add a tunnel. That is our
own, unless a master is open already: where a login takes a password or a code, that is the only way in.
"""

import contextlib
import os
import random
import re
import socket
import subprocess
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from clusterctl.base import processes
from clusterctl.base.files import remove
from clusterctl.launch.agent_client import AgentClient, HostInfo
from clusterctl.launch.bundles import RuntimeBundles, send_bundle
from clusterctl.launch.folders import STOP_SECONDS
from clusterctl.launch.launcher import Ended, HeadAccess, LaunchError, LaunchStep, LoginRefused
from clusterctl.launch.wheels import NoWheels
from clusterctl.protocol.stored import NodeSpec

# Together these are how long `down` waits for a host that is out of reach.
OPEN_LOGIN_SECONDS = 2.0
STOP_CONNECT_SECONDS = 7
# This is the longest that the host itself may take to give up on a process, with some to spare.
STOPPED_SECONDS = STOP_SECONDS + processes.UNKILLABLE_SECONDS + 10.0

# By default sshd starts to refuse connections when ten have yet to log in.
LOGINS_AT_ONCE = 8
LOGIN_ATTEMPTS = 5
CONNECT_SECONDS = 10
# Reaching a shell may involve a slow directory service or the touch of a security key.
LOGIN_SECONDS = 60.0
TOOL_SECONDS = 20.0
# A master that has slept through a change of network takes sessions, and never starts them.
MASTER_SECONDS = 15.0
# The connection to a head on another machine stays open for this long after the last command.
MASTER_IDLE_SECONDS = 600

# These override the user's configuration. None of them bears on host keys or on who may log in.
_OPTIONS = {
    "BatchMode": "yes",
    "ClearAllForwardings": "yes",
    "ControlPersist": "no",
    "ForwardX11": "no",
    "LogLevel": "ERROR",
    "ServerAliveCountMax": "4",
    "ServerAliveInterval": "2",
}
# Older clients reject these, so each is given only to one that lists it.
_NEWER_OPTIONS = {"ForkAfterAuthentication": "no", "RemoteCommand": "none", "SessionType": "default", "StdinNull": "no"}

# ssh exits with 255 whatever went wrong, so only its words tell a busy server from one that refuses us.
_TURNED_AWAY = re.compile(r"_exchange_identification|MaxStartups|Connection (closed|reset) by")
_REFUSED_FOR_GOOD = re.compile(r"Host key|open failed|^ssh: ", re.MULTILINE)

_WOULD_PROMPT = re.compile(r"Permission denied \(|Too many authentication failures|Host key verification failed")

T = TypeVar("T")
_login_limits: dict[str, threading.Semaphore] = {}


class NoRuntime(LaunchError):
    """The host's Python can load neither this installation's libraries nor any that an index has."""


class Login:
    """One session on a host. It lasts as long as the agent, which leaves when our end of its stdin closes.

    With a `script`, the shell runs that instead, and a master that the session opens stays for the next one.
    """

    client: AgentClient

    def __init__(self, spec: NodeSpec, sockets: Path, script: str = "") -> None:
        self.spec = spec
        self.master = ""
        self._script = script
        self._sockets = sockets
        self._own_socket = sockets / os.urandom(4).hex()
        self._tunnel: list[str] = []

    def open(self, step: LaunchStep, connect_seconds: int | None = None, only_masters: bool = False) -> AgentClient:
        """Log in, up to a shell. Unless this raises, the caller must `close`."""
        step.begin("logging in")
        settings, lasting = _settings(self.spec, step), own_master(self.spec, self._sockets)
        connect_seconds = connect_seconds or _connect_seconds(settings)
        flags = ["-T", *_options(settings, ConnectTimeout=connect_seconds)]
        for master in filter(os.path.exists, [lasting, settings.get("controlpath", "")]):
            self.master = master
            with contextlib.suppress(LaunchError):  # Without the proxy, ssh would log in afresh if the master is gone.
                session = [*_control(master), "-oControlMaster=no", "-oProxyCommand=false", *flags]
                return self._connect(session, step, MASTER_SECONDS)
        if only_masters:
            raise step.failure("no master is open")
        self.master = lasting if self._script else str(self._own_socket)
        if self._script:
            flags.insert(0, f"-oControlPersist={MASTER_IDLE_SECONDS}")  # ssh takes an option's first value.
            if os.path.exists(lasting) and not order_master(lasting, "check"):
                remove(lasting)
        attempts = 0
        while True:
            attempts += 1
            try:
                with step.holding(_login_limit(settings)):
                    return self._connect(["-M", *_control(self.master), *flags], step, LOGIN_SECONDS + connect_seconds)
            except LaunchError as error:
                if would_prompt(error.detail):
                    raise LoginRefused(error.stage, error.detail) from None
                busy = _TURNED_AWAY.search(error.detail) and not _REFUSED_FOR_GOOD.search(error.detail)
                if not busy or attempts == LOGIN_ATTEMPTS:
                    raise
            step.pause(random.uniform(0.1, 0.3) * attempts)

    def route_to_head(self, host: HostInfo, listen: Callable[[bool], int]) -> str:
        """Return the head's address for the host: through a tunnel, or direct where those are forbidden."""
        step, ask = self.client.step, self.client.ask
        step.begin("opening a tunnel")
        self._tunnel = ["-R", f"127.0.0.1:0:127.0.0.1:{listen(False)}"]
        tunnel = step.run(_order(self.master, "forward", *self._tunnel), TOOL_SECONDS)
        if tunnel.returncode == 0 and tunnel.stdout.strip().isdigit():
            if not (problem := ask("reach", host="127.0.0.1", port=int(tunnel.stdout))):
                return f"tcp://127.0.0.1:{int(tunnel.stdout)}"
            problems = [f"the tunnel does not carry traffic: {problem}"]
        else:
            ask("clock")  # A connection that has just died is no reason to open the head's port to the network.
            problems = [tunnel.stderr.partition("\n")[0].strip()]
        advice = "Allow remote forwarding in the host's sshd (AllowTcpForwarding), or connections to this machine."
        return self.direct_route([host.client_address, socket.gethostname()], listen(True), problems, advice)

    def direct_route(self, addresses: Sequence[str], port: int, problems: list[str], advice: str) -> str:
        """Return the first of these addresses at which the host reaches the head."""
        for address in filter(None, addresses):
            if not (problem := self.client.ask("reach", host=address, port=port)):
                return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"
            who = "nor can the host" if problems else "the host cannot"
            problems.append(f"{who} connect to {address} port {port}: {problem}")
        raise self.client.step.failure("\n".join([*problems, advice]))

    def close(self, graceful: bool = False) -> None:
        if self._script:
            self.client.leave_master()
        self.client.close(graceful)
        self._own_socket.unlink(missing_ok=True)
        # A master that is not ours stays. Unless this is the last login, the next one is given the same tunnel.
        if graceful and self._tunnel and self.master != str(self._own_socket):
            order_master(self.master, "cancel", *self._tunnel)

    def _connect(self, flags: list[str], step: LaunchStep, seconds: float) -> AgentClient:
        self.client = AgentClient(["ssh", *flags, *_destination(self.spec), "exec sh"], step)
        try:
            self.client.greet(seconds, self._script)
        except BaseException:
            self.close()
            raise
        return self.client


def would_prompt(failure: str) -> bool:
    """Tell from a login's failure whether a password, a code, a passphrase or a yes might have got it in."""
    return bool(_WOULD_PROMPT.search(failure))


def log_in_on_terminal(spec: NodeSpec, sockets: Path, idle_seconds: int | None = None) -> bool:
    """Let ssh itself ask the user, and say whether it got in. Its master lasts until `log_out`, or that long idle."""
    with contextlib.suppress(LaunchError, OSError):
        log_out(sockets, spec)
        settings = _settings(spec, LaunchStep())
        options = _options(settings, BatchMode="no", ControlPersist=idle_seconds or "yes", ServerAliveInterval=15)
        command = ["ssh", "-M", *_control(own_master(spec, sockets)), "-T", *options, *_destination(spec), "exit"]
        return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode == 0
    return False


def log_out(sockets: Path, spec: NodeSpec | None = None) -> None:
    """End our lasting master for a host, or all that are in the folder. The user's own are never there.

    Only its socket leads to such a master: it leaves its parent, and overwrites its variables with its title.
    """
    for master in [Path(own_master(spec, sockets))] if spec else sockets.glob("login-*"):
        if master.exists():
            order_master(str(master), "exit")
            remove(master)


def order_master(master: str, verb: str, *words: str) -> bool:
    """Give a master an order, and say whether it obeyed."""
    with contextlib.suppress(LaunchError):
        return LaunchStep().run(_order(master, verb, *words), TOOL_SECONDS).returncode == 0
    return False


def _order(master: str, verb: str, *words: str) -> list[str]:
    return ["ssh", "-F", os.devnull, *_control(master), "-O", verb, *words, "host"]


def _connect_seconds(settings: dict[str, str]) -> int:
    users = settings.get("connecttimeout", "")
    return int(users) if users.isdigit() else CONNECT_SECONDS


def own_master(spec: NodeSpec, sockets: Path) -> str:
    """Give the socket of a master of ours that outlasts its first session."""
    return f"{sockets}/login-{zlib.crc32(f'{spec.host}:{spec.port}'.encode()):x}"


def _control(socket: str) -> list[str]:
    return ["-S", socket.replace("%", "%%")]


def _options(settings: dict[str, str], **changes: object) -> list[str]:
    known = {key: value for key, value in _NEWER_OPTIONS.items() if key.lower() in settings}
    return [f"-o{key}={value}" for key, value in {**_OPTIONS, **known, **changes}.items()]


def _destination(spec: NodeSpec) -> list[str]:
    config = ["-F", spec.ssh_config] if spec.ssh_config else []
    port = ["-p", str(spec.port)] if spec.port else []
    return [*config, *port, "--", spec.host]


def _settings(spec: NodeSpec, step: LaunchStep) -> dict[str, str]:
    """Return what the user's configuration makes of a host."""
    listing = step.run(["ssh", "-G", "-T", *_destination(spec)], TOOL_SECONDS)
    if listing.returncode:
        raise step.failure(listing.stderr)
    return {key: value for key, _, value in (line.partition(" ") for line in listing.stdout.splitlines())}


def _login_limit(settings: dict[str, str]) -> threading.Semaphore:
    """Return the limit on logins at the first sshd on the way, which many hosts may have in common."""
    first = settings.get("proxyjump", "").partition(",")[0] or settings.get("proxycommand")
    key = first or f"{settings.get('hostname')}:{settings.get('port')}"
    return _login_limits.setdefault(key, threading.Semaphore(LOGINS_AT_ONCE))


class SshLauncher:
    """Keeps open the login that attached the node, which carries the tunnel and tells of an exit."""

    def __init__(self, spec: NodeSpec, cluster: str, sockets: Path, cache: Path) -> None:
        self.spec = spec
        self.cluster = cluster
        self.sockets = sockets
        self.cache = cache
        self._node = f"{cluster}-{spec.name}"  # This names the node's folder on the host.
        self._login: Login | None = None
        self._interrupted = threading.Event()
        self._only_sent = False  # The host's own Python has turned out to be of no use.

    def attach(self, attachment: HeadAccess) -> None:
        self._interrupted.clear()
        step = LaunchStep(attachment.progress, self._interrupted)
        with step.reporting():
            login = self._with_any_python(lambda: self._log_in_to_start(step, attachment))
        self._close_login()  # The earlier login stays until here, since a private node would end with it.
        self._login = login

    def watch(self) -> Ended:
        if not self._login:
            return Ended("there is no connection to the host", exited=False)
        client = self._login.client
        while "exited" not in client.received:
            if self._interrupted.is_set():
                return Ended("interrupted", exited=False)
            if not client.listen():
                words = client.exit_reason()
                self._close_login()
                return Ended(words, exited=False)
        return Ended(client.received["exited"], exited=True)

    def leave(self) -> None:
        """Log out, and leave the node running."""
        self._close_login(graceful=True)

    @contextlib.contextmanager
    def runtime(self) -> Iterator[tuple[HostInfo, AgentClient, Callable[..., None]]]:
        """Send the host what a head needs. Give the agent, and a function that has it run one of those programs."""

        def log_in() -> tuple[HostInfo, AgentClient, Callable[..., None]]:
            client = self._log_in(step)
            host = self._start_agent(client)
            bundles = {"runtime": self._send_runtime(client, host), "packages": self._send_numpy(client, host)}
            return host, client, lambda *words: client.request("run", arguments=words, **bundles)

        step = LaunchStep()
        try:
            with step.reporting():
                found = self._with_any_python(log_in)
            yield found
        finally:
            self.leave()

    def interrupt(self) -> None:
        self._interrupted.set()

    def stop(self) -> None:
        step = LaunchStep()
        try:
            with step.reporting():
                if client := self._live_agent(step) or self._with_any_python(lambda: self._log_in_to_stop(step)):
                    step.begin("stopping the node")
                    if survivors := client.ask("stop", seconds=STOPPED_SECONDS):
                        raise step.failure(f"these processes would not end: {', '.join(map(str, survivors))}")
        finally:
            self._close_login(graceful=True)

    def _with_any_python(self, log_in: Callable[[], T]) -> T:
        """If the runtime cannot be had for the host's Python, try again with a copy of ours, which needs no index."""
        try:
            return log_in()
        except NoRuntime as error:
            if self._only_sent or self.spec.python:
                raise
            self._only_sent, problem = True, error
        try:
            return log_in()
        except LaunchError as error:
            self._only_sent = False
            raise LaunchError(
                problem.stage, f"{problem.detail}\nNor could it be sent another Python: {error}"
            ) from None

    def _log_in_to_start(self, step: LaunchStep, attachment: HeadAccess) -> Login:
        client = (login := Login(self.spec, self.sockets)).open(step)
        try:
            self._start(login, self._start_agent(client), attachment)
        except BaseException:
            login.close()
            raise
        return login

    def _send_runtime(self, client: AgentClient, host: HostInfo) -> str:
        try:
            return send_bundle(client, RuntimeBundles(host, self.cache).runtime(), "sending the runtime")
        except NoWheels as error:
            raise NoRuntime(error.stage, error.detail) from None

    def _send_numpy(self, client: AgentClient, host: HostInfo) -> list[str]:
        with contextlib.suppress(NoWheels):  # A job that needs it will then bring its own.
            if numpy := RuntimeBundles(host, self.cache).numpy():
                return [send_bundle(client, numpy, "sending numpy")]
        return []

    def _log_in(self, step: LaunchStep, connect_seconds: int | None = None) -> AgentClient:
        self._close_login()
        client = (login := Login(self.spec, self.sockets)).open(step, connect_seconds)
        self._login = login
        return client

    def _start_agent(self, client: AgentClient) -> HostInfo:
        def send_python(machine: str) -> str:
            from clusterctl.launch import bootstrap

            return bootstrap.send_python(client, bootstrap.platform_of(machine), self.cache.with_name("environments"))

        return client.start_agent(self.spec, self._node, send_python, self._only_sent)

    def _start(self, login: Login, host: HostInfo, attachment: HeadAccess) -> None:
        """Send what the host lacks, open a way to the head, and have the agent start the node."""
        client = login.client
        runtime, packages = self._send_runtime(client, host), self._send_numpy(client, host)
        if attachment.addresses:
            client.step.begin("finding the head")
            advice = "Let the head log in to this host, or let the host connect to the head."
            head = login.direct_route(attachment.addresses, attachment.listen(True), [], advice)
        else:
            head = login.route_to_head(host, attachment.listen)
        config = attachment.config._replace(head=head, listen=host.address)
        client.step.begin("starting the node")
        self._adopt(client, runtime)
        client.ask("start", config=config._asdict(), replace=attachment.replace, runtime=runtime, packages=packages)

    def _adopt(self, client: AgentClient, runtime: str) -> None:
        client.ask("adopt", runtime=runtime, node=self._node, cluster=self.cluster, name=self.spec.name)

    def _live_agent(self, step: LaunchStep) -> AgentClient | None:
        """Return the agent of the open login, if there is one and it still answers."""
        if not self._login:
            return None
        client = self._login.client
        client.step = step
        try:
            client.ask("clock", seconds=OPEN_LOGIN_SECONDS)
        except LaunchError:
            self._close_login()
            return None
        return client

    def _log_in_to_stop(self, step: LaunchStep) -> AgentClient | None:
        """Log in and adopt the node. Return None if there is none, which even a host without a Python can tell."""
        client = self._log_in(step, STOP_CONNECT_SECONDS)
        try:
            host = client.start_agent(self.spec, self._node, only_sent=self._only_sent)
        except LaunchError:
            if "vacant" in client.received:
                return None
            raise
        if not host.has_node:
            return None
        self._adopt(client, self._send_runtime(client, host))
        return client

    def _close_login(self, graceful: bool = False) -> None:
        if self._login:
            self._login.close(graceful)
            self._login = None

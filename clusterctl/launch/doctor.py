"""Checking whether a host could run a node, without starting one or writing anything there."""

import contextlib
import os
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from clusterctl.base.limits import CACHE_BYTES, GIB, MIB
from clusterctl.launch import slurm
from clusterctl.launch.agent_client import SILENCE_SECONDS, AgentClient, Host
from clusterctl.launch.bundles import RuntimeBundles
from clusterctl.launch.launcher import LaunchError
from clusterctl.launch.ssh import Login
from clusterctl.launch.steps import POLL_SECONDS, LaunchStep
from clusterctl.protocol.model import NodeSpec

# The runtime with numpy, and as much again.
NEEDED_BYTES = 128 * MIB
# We do not depend on clocks, but `make` and anyone who compares logs do.
SKEW_SECONDS = 2.0


class Finding(NamedTuple):
    check: str
    state: Literal["ok", "warning", "failed"]
    detail: str


def examine(member: NodeSpec, cache: Path) -> list[Finding]:
    """The findings end early at a failure that makes the rest impossible."""
    findings: list[Finding] = []
    errand = LaunchStep()
    try:
        with errand.reporting():
            for finding in {"local": _local, "ssh": _remote, "slurm": _slurm}[member.kind](member, cache, errand):
                findings.append(finding)  # One by one, so that a failure keeps the earlier ones.
    except LaunchError as error:
        check = "python" if len(findings) == 1 else "login"  # Later on, only the connection can fail.
        findings.append(Finding(check, "failed", str(error).removeprefix("logging in: ")))
    return findings


def _local(member: NodeSpec, cache: Path, errand: LaunchStep) -> Iterator[Finding]:
    member = member._replace(python=member.python or sys.executable)
    with contextlib.closing(AgentClient(["sh"], errand)) as conversation:
        conversation.greet(member, member.name, SILENCE_SECONDS)
        yield Finding("login", "ok", "this machine needs none")
        yield _python(conversation.start_agent(member, member.name))
        yield Finding("packages", "ok", "this installation is used in place")
        facts = conversation.ask("examine")
        yield _disk(facts)
        yield Finding("clock", "ok", "it is the head's own")
        yield _gpus(facts)
        yield Finding("tunnel", "ok", "this machine needs none")
        yield _logout(facts)


def _remote(member: NodeSpec, cache: Path, errand: LaunchStep) -> Iterator[Finding]:
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="clusterctl-", dir="/tmp") as sockets:  # TMPDIR may be too long.
        login = Login(member, Path(sockets))
        conversation = login.open(errand, member.name)
        try:
            yield Finding("login", "ok", f"took {time.monotonic() - began:.1f} s")
            host = conversation.start_agent(member, member.name)
            yield _python(host)
            yield _packages(member, host, cache)
            facts = conversation.ask("examine")
            yield _disk(facts)
            yield _clock(conversation)
            yield _gpus(facts)
            yield _tunnel(login, host)
            yield _logout(facts)
        finally:
            login.close(patient=True)


def _slurm(member: NodeSpec, cache: Path, errand: LaunchStep) -> Iterator[Finding]:
    try:
        yield Finding("sbatch", "ok", slurm.rehearse(member, errand))
    except LaunchError as error:
        yield Finding("sbatch", "failed", str(error).partition(": ")[2])


def _python(host: Host) -> Finding:
    detail = f"{host.python} is {host.platform}"
    if host.platform.minor == sys.version_info.minor:
        return Finding("python", "ok", detail)
    limit = f"command-line jobs work, but Python clients need 3.{sys.version_info.minor} on both sides"
    return Finding("python", "warning", f"{detail}; {limit}")


def _packages(member: NodeSpec, host: Host, cache: Path) -> Finding:
    supplies, errand = RuntimeBundles(host, cache), LaunchStep()
    details = []
    try:
        with errand.reporting():
            needs = {
                "the runtime": supplies.runtime(),
                "numpy": supplies.numpy(),
                "the requirements": supplies.requirements(member.requirements, os.urandom(8).hex()),
            }
            for what, bundles in needs.items():
                if bundles:
                    bundles[0].files(errand)
                    details.append(f"{what} from {'wheels' if bundles[0].fetched else 'this installation'}")
    except LaunchError as error:
        return Finding("packages", "failed", str(error).partition(": ")[2])
    own = "; it has its own numpy" if host.has_numpy else ""
    return Finding("packages", "ok", f"it gets {', '.join(details)}{own}")


def _disk(facts: dict[str, Any]) -> Finding:
    folder, free = facts["folder"], facts["free_bytes"]
    if not facts["writable"]:
        return Finding("disk", "failed", f"cannot write to {folder}; set XDG_CACHE_HOME with --setup")
    detail = f"{free / GIB:.1f} GiB free for {folder}"
    return Finding("disk", "failed" if free < NEEDED_BYTES else "warning" if free < CACHE_BYTES else "ok", detail)


def _clock(conversation: AgentClient) -> Finding:
    asked, theirs, answered = time.time(), conversation.ask("clock"), time.time()
    skew = theirs - min(max(theirs, asked), answered)
    if abs(skew) < SKEW_SECONDS:
        return Finding("clock", "ok", f"within {SKEW_SECONDS:.0f} s of this machine's")
    return Finding("clock", "warning", f"{abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} this machine's")


def _gpus(facts: dict[str, Any]) -> Finding:
    if facts["has_nvidia_smi"] and facts["gpus"] is None:
        return Finding("gpus", "warning", "nvidia-smi is installed, but it fails")
    models = Counter((facts["gpus"] or "").splitlines())
    return Finding("gpus", "ok", ", ".join(f"{count} x {model}" for model, count in models.items()) or "none")


def _logout(facts: dict[str, Any]) -> Finding:
    if facts["kills_at_logout"] and not facts["lingers"]:
        advice = "so a node will not outlive its connection; run `loginctl enable-linger` there"
        return Finding("logout", "warning", f"systemd kills a user's processes at logout, {advice}")
    return Finding("logout", "ok", "nothing suggests that processes are killed at logout")


def _tunnel(login: Login, host: Host) -> Finding:
    asked = []
    with contextlib.ExitStack() as listeners:

        def listen(everywhere: bool) -> int:
            asked.append(everywhere)
            return listeners.enter_context(_stand_in_head("" if everywhere else "127.0.0.1"))

        try:
            address = login.route_to_head(host, listen)
        except LaunchError as error:
            return Finding("tunnel", "failed", str(error).partition(": ")[2])
    if any(asked):
        direct = address.removeprefix("tcp://").rpartition(":")[0]
        return Finding("tunnel", "warning", f"forwarding is forbidden, so the node will connect directly to {direct}")
    return Finding("tunnel", "ok", "a reverse tunnel works")


@contextlib.contextmanager
def _stand_in_head(address: str) -> Iterator[int]:
    """A port that answers with the first byte of ZeroMQ's greeting, and reads nothing."""
    done = threading.Event()

    def answer() -> None:
        while not done.is_set():
            with contextlib.suppress(OSError), server.accept()[0] as connection:
                connection.sendall(b"\xff")

    with socket.create_server((address, 0)) as server:
        server.settimeout(POLL_SECONDS)
        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        try:
            yield server.getsockname()[1]
        finally:
            done.set()
            thread.join()

"""Checks whether a host could run a node, without starting one or writing anything there."""

import contextlib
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
from clusterctl.environments import pythons
from clusterctl.environments.installations import this_interpreter
from clusterctl.environments.uv import Unobtainable
from clusterctl.launch import bootstrap, slurm, srun, wheels
from clusterctl.launch.agent_client import AgentClient, HostInfo
from clusterctl.launch.bundles import RuntimeBundles
from clusterctl.launch.launcher import POLL_SECONDS, LaunchError, LaunchStep
from clusterctl.launch.ssh import Login
from clusterctl.protocol.stored import NodeSpec

# This is room for the runtime with numpy, and as much again.
NEEDED_BYTES = 128 * MIB
# We do not depend on clocks, but `make` and anyone who compares logs do.
SKEW_SECONDS = 2.0


class Finding(NamedTuple):
    """A finding is the result of one check on one host."""

    check: str
    state: Literal["ok", "warning", "failed"]
    detail: str


def examine(spec: NodeSpec, cache: Path) -> list[Finding]:
    """Run every check. The findings end early at a failure that makes the rest impossible."""
    findings: list[Finding] = []
    step = LaunchStep()
    checks = {"local": _local, "ssh": _remote, "slurm": _slurm, "srun": _srun}[spec.kind]
    try:
        with step.reporting():
            for finding in checks(spec, cache, step):
                findings.append(finding)  # They are taken one by one, so that a failure keeps the earlier ones.
    except LaunchError as error:
        check = "python" if len(findings) == 1 else "login"  # Later on, only the connection can fail.
        findings.append(Finding(check, "failed", str(error) if findings else error.detail))
    return findings


def _local(spec: NodeSpec, cache: Path, step: LaunchStep) -> Iterator[Finding]:
    spec = spec._replace(python=spec.python or sys.executable)
    with contextlib.closing(AgentClient(["sh"], step)) as client:
        yield Finding("login", "ok", "this machine needs none")
        yield _python(client.start_agent(spec, spec.name))
        yield Finding("packages", "ok", "this installation is used in place")
        facts = client.ask("examine")
        yield _disk(facts)
        yield Finding("clock", "ok", "it is the head's own")
        yield _gpus(facts)
        yield Finding("tunnel", "ok", "this machine needs none")
        yield _logout(facts)


def _remote(spec: NodeSpec, cache: Path, step: LaunchStep) -> Iterator[Finding]:
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="clusterctl-", dir="/tmp") as sockets:  # TMPDIR may be too long.
        login = Login(spec, Path(sockets))
        client = login.open(step)
        try:
            yield Finding("login", "ok", f"took {time.monotonic() - began:.1f} s")
            host = client.start_agent(spec, spec.name, _refuse_to_send)
            yield _python(host)
            yield _packages(spec, host, cache)
            facts = client.ask("examine")
            yield _disk(facts)
            yield _clock(client)
            yield _gpus(facts)
            yield _tunnel(login, host)
            yield _logout(facts)
        except _NoPython as lack:
            yield _without_python(str(lack), cache, step)
        finally:
            login.close(graceful=True)


def _slurm(spec: NodeSpec, cache: Path, step: LaunchStep) -> Iterator[Finding]:
    try:
        yield Finding("sbatch", "ok", slurm.forecast(spec, step))
    except LaunchError as error:
        yield Finding("sbatch", "failed", error.detail)


def _srun(spec: NodeSpec, cache: Path, step: LaunchStep) -> Iterator[Finding]:
    try:
        version = slurm.run_tool(step, *srun.step_command(spec), spec.python or sys.executable, "--version").strip()
        yield Finding("srun", "ok", f"it runs {version} in Slurm job {spec.allocation}")
    except LaunchError as error:
        yield Finding("srun", "failed", error.detail)


def _python(host: HostInfo) -> Finding:
    note = "" if host.platform.minor == sys.version_info.minor else "; a Python client will send its own"
    return Finding("python", "ok", f"{host.python} is {host.platform}{note}")


def _without_python(machine: str, cache: Path, step: LaunchStep) -> Finding:
    """Say which Python a host would be sent. Trying that there would mean writing to it."""
    host, source = bootstrap.platform_of(machine), "a copy of this machine's"
    try:
        if not pythons.copy_of(this_interpreter(), host, libraries=None):
            pythons.fetch(f"3.{host.minor}", host, cache.with_name("environments") / "pythons", wheels.runner(step))
            source = "conda-forge's"
    except Unobtainable as error:
        return Finding("python", "failed", f"it has no Python 3.11 or later, and {error}")
    return Finding(
        "python", "warning", f"it has no Python 3.11 or later, so `up` sends {source}; the other checks need that"
    )


class _NoPython(Exception):
    """The host would have to be sent a Python, which ends its checks."""


def _refuse_to_send(machine: str) -> str:
    raise _NoPython(machine)


def _packages(spec: NodeSpec, host: HostInfo, cache: Path) -> Finding:
    available, step = RuntimeBundles(host, cache), LaunchStep()
    details = []
    try:
        with step.reporting():
            for what, bundles in ("the runtime", available.runtime()), ("numpy", available.numpy()):
                if not bundles:
                    continue
                try:
                    bundles[0].files(step)
                    details.append(f"{what} from {'wheels' if bundles[0].is_fetched else 'this installation'}")
                except wheels.NoWheels:
                    movable = not spec.python and pythons.copy_of(this_interpreter(), host.platform, libraries=None)
                    if what != "numpy" and not movable:
                        raise
                    means = "each job that needs it" if what == "numpy" else "a copy of this machine's Python"
                    details.append(f"{what} with {means}, for want of wheels")
            if spec.requirements:
                wheels.check(spec.requirements, host.platform)
                details.append("the requirements from wheels")
    except LaunchError as error:
        return Finding("packages", "failed", error.detail)
    own = "; it has its own numpy" if host.has_numpy else ""
    return Finding("packages", "ok", f"it gets {', '.join(details)}{own}")


def _disk(facts: dict[str, Any]) -> Finding:
    folder, free = facts["folder"], facts["free_bytes"]
    if not facts["writable"]:
        return Finding("disk", "failed", f"cannot write to {folder}; set XDG_CACHE_HOME with --setup")
    if not facts["executable"]:
        return Finding("disk", "failed", f"{folder} is on a disk mounted noexec; set XDG_CACHE_HOME with --setup")
    detail = f"{free / GIB:.1f} GiB free for {folder}"
    if free < NEEDED_BYTES:
        return Finding("disk", "failed", detail)
    return Finding("disk", "warning" if free < CACHE_BYTES else "ok", detail)


def _clock(client: AgentClient) -> Finding:
    asked, theirs, answered = time.time(), client.ask("clock"), time.time()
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


def _tunnel(login: Login, host: HostInfo) -> Finding:
    asked = []
    with contextlib.ExitStack() as listeners:

        def listen(everywhere: bool) -> int:
            asked.append(everywhere)
            return listeners.enter_context(_stand_in_head("" if everywhere else "127.0.0.1"))

        try:
            address = login.route_to_head(host, listen)
        except LaunchError as error:
            return Finding("tunnel", "failed", error.detail)
    if any(asked):
        direct = address.removeprefix("tcp://").rpartition(":")[0]
        return Finding("tunnel", "warning", f"forwarding is forbidden, so the node will connect directly to {direct}")
    return Finding("tunnel", "ok", "a reverse tunnel works")


@contextlib.contextmanager
def _stand_in_head(address: str) -> Iterator[int]:
    """Listen on a port that answers with the first byte of ZeroMQ's greeting, and reads nothing."""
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

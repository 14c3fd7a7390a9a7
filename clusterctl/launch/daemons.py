"""Starts a cluster's head, chooses each node's launcher, and ends a cluster without the head's help."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

from clusterctl.base import processes, system
from clusterctl.base.files import replacing, tail
from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.folders import ANSWER_MARK, ClusterConfig, ClusterFolder, HeadMachine, NodeFolder, owns_sockets
from clusterctl.launch.launcher import Launcher, LaunchError, ManualLauncher
from clusterctl.protocol.codec import PROTOCOL
from clusterctl.protocol.stored import NodeSpec

READY = b"ready"
# A head runs under a watchdog, or by itself, or only to answer from the record of a cluster that is down.
WATCHED, ALONE, READER = "watched", "alone", "reader"


def launcher_for(member: NodeSpec, folder: ClusterFolder, config: ClusterConfig) -> Launcher:
    """Make a node's launcher. Each kind is imported only if it is used, which keeps a head quick to start."""
    if member.manual:
        return ManualLauncher(member)
    if member.kind == "ssh":
        from clusterctl.launch.ssh import SshLauncher

        return SshLauncher(member, config.id, Path(config.sockets), folder.wheels)
    if member.kind == "slurm":
        from clusterctl.launch.slurm import SlurmLauncher

        return SlurmLauncher(member, config.id, folder.node(member.name))
    if member.kind == "srun":
        from clusterctl.launch.srun import SrunLauncher

        return SrunLauncher(member, folder, config)
    from clusterctl.launch.local import LocalLauncher

    return LocalLauncher(member, folder, config)


def with_sockets(config: ClusterConfig) -> ClusterConfig:
    """Make sure that there is a folder for sockets. An ipc path holds 107 bytes, so TMPDIR comes last."""
    if owns_sockets(config):
        return config
    places = ["/tmp", os.environ.get("XDG_RUNTIME_DIR"), "/var/tmp", os.environ.get("TMPDIR")]
    place = next((place for place in places if place and os.access(place, os.W_OK)), "/tmp")
    os.mkdir(sockets := os.path.join(place, f"clusterctl-{os.urandom(6).hex()}"), 0o700)
    return config._replace(sockets=sockets)


def start_head(folder: ClusterFolder, config: ClusterConfig, mode: str = WATCHED) -> None:
    """Start a head, under a watchdog unless it is private, and return once it answers. The caller locks the folder."""
    fresh, here = config, HeadMachine(system.machine_id(), os.uname().nodename)
    kill_head(folder)  # The last one's watchdog may be about to start another.
    try:
        folder.save(fresh := with_sockets(config)._replace(machine=here, protocol=PROTOCOL))
        if not config.owner:
            _write_entry(folder, fresh)
        child, problem = spawn_head(folder, fresh, ALONE if config.owner else mode)
    except OSError as error:
        failure = folder.unwritable(error)
    else:
        threading.Thread(target=child.wait, daemon=True).start()
        if not problem:
            return
        child.kill()
        failure = ClusterUnavailable(problem)
    if fresh.sockets != config.sockets:
        shutil.rmtree(fresh.sockets, ignore_errors=True)
    raise failure


def location(config: ClusterConfig) -> dict[str, object]:
    """Tell a client on another machine where the head is, and which release it is of."""
    return {"socket": f"{config.sockets}/head", "protocol": config.protocol}


def _write_entry(folder: ClusterFolder, config: ClusterConfig) -> None:
    """Write the script through which a client on another machine finds the head. That takes no Python if it runs."""
    sockets, found = shlex.quote(config.sockets), ANSWER_MARK + json.dumps(location(config))
    variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    variables["CLUSTERCTL_HOME"] = str(folder.path.parent.parent)
    far_end = ["env", *map("=".join, variables.items()), *processes.command("admin.far_end", folder.name)]
    lines = [f"""[ "$1" = locate ] && [ -O {sockets} ] && exec printf '\\n%s\\n' {shlex.quote(found)}"""]
    with replacing(folder.entry) as file:
        file.write(os.fsencode("\n".join([*lines, f'exec {shlex.join(far_end)} "$@" </dev/null\n'])))


def spawn_head(folder: ClusterFolder, config: ClusterConfig, mode: str) -> tuple[subprocess.Popen[bytes], str]:
    """Give the child, which is the head or its watchdog, and the reason if the head could not start."""
    with folder.head_log.open("ab") as log:
        child = subprocess.Popen(
            processes.command("head", str(folder.path), mode),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            env={**os.environ, processes.MARK: f"{config.id}/head/"},
            start_new_session=True,
        )
    assert child.stdout is not None
    with child.stdout:
        words = child.stdout.read()
    if words != READY:
        return child, words.decode(errors="replace") or f"the head failed\n{tail(folder.head_log)}"
    return child, ""


def kill_head(folder: ClusterFolder) -> None:
    """Kill the head for good, and so first its watchdog."""
    for find in folder.watchdog, folder.head:
        if process := find():
            process.send(signal.SIGKILL)
            process.wait(processes.UNKILLABLE_SECONDS)


def abandon(config: ClusterConfig) -> None:
    """End a cluster that has lost its state folder. Another may have that path by now, so nothing there is touched."""
    nowhere = ClusterFolder(Path(config.sockets, "clusters", "deleted"))
    stop_nodes(nowhere, config, [member for member in config.members if member.kind != "local"])
    sweep(config)
    for member in config.members:
        NodeFolder(nowhere.path, config.id, member.name).clear()


def stop_nodes(folder: ClusterFolder, config: ClusterConfig, members: Sequence[NodeSpec]) -> dict[NodeSpec, str]:
    """Stop them all at once. Give those that could not be checked, and why."""
    failures = {}

    def stop(member: NodeSpec) -> None:
        try:
            launcher_for(member, folder, config).stop()
        except LaunchError as error:
            failures[member] = str(error)

    threads = [threading.Thread(target=stop, args=[member], daemon=True) for member in members]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return failures


def log_out(config: ClusterConfig, member: NodeSpec | None = None) -> None:
    """Close the login for which `up` had ssh ask the user, of one member or of all."""
    if owns_sockets(config):
        from clusterctl.launch import ssh

        ssh.log_out(Path(config.sockets), member)


def sweep(config: ClusterConfig) -> list[processes.Process]:
    """End whatever of the cluster is left on this machine. Give what would not end."""
    survivors = processes.end(lambda: processes.trees(mark=f"{config.id}/"), grace=0)
    log_out(config)
    if owns_sockets(config):
        shutil.rmtree(config.sockets, ignore_errors=True)
    return survivors

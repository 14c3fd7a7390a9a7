"""This brings a cluster up and takes it down, which alone among a client's work needs the state folder."""

import contextlib
import os
import queue
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from clusterctl.base.files import size_of, tail
from clusterctl.base.processes import UNKILLABLE_SECONDS, Process
from clusterctl.client.api import Client
from clusterctl.client.connection import Connection, HeadAddress
from clusterctl.errors import ClusterError, ClusterUnavailable
from clusterctl.launch import daemons
from clusterctl.launch.folders import ClusterConfig, ClusterFolder
from clusterctl.protocol.client import Down, GetStatus, Gone, Join, Leave, NodeStatus, RunAtOnce, Status
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import handle_text
from clusterctl.protocol.model import TRIAL, Error, NodeSpec, Ok, Settings, Spec

# A head that cannot answer a simple question in this time is hung, and `down` goes on without it.
HUNG_SECONDS = 10.0
_PRESENT = ("healthy", "quarantined", "draining")


class ClusterRequest(NamedTuple):
    """This is what `up` is asked for."""

    members: Sequence[NodeSpec]
    settings: Settings = Settings()
    min_nodes: int | None = None
    private: bool = False  # The cluster ends with this process.
    trial: bool = True


def local_members(nodes: int, workers: int | None) -> list[NodeSpec]:
    return [NodeSpec(f"local{n}", "local", workers=workers) for n in range(1, nodes + 1)]


def private_cluster(prefix: str) -> ClusterFolder:
    """Name a folder for a private cluster. Those whose head and owner were both killed are cleared away first."""
    for folder in ClusterFolder.all():
        with contextlib.suppress(ClusterUnavailable):
            config = folder.config()
            if config.owner and not config.owner.alive() and not folder.head():
                daemons.stop_nodes(folder, config, [member for member in config.members if member.kind != "ssh"])
                daemons.sweep(config)
                folder.remove()
    return ClusterFolder.named(f"{prefix}-{os.urandom(3).hex()}")


def bring_up(
    folder: ClusterFolder, request: ClusterRequest, progress: Callable[[Status], object] = lambda _: None
) -> Status:
    """Make it so, or else leave nothing running that this started."""
    with folder.locked():
        _end_outdated_head(folder)
        owner = Process.current() if request.private else None
        config = folder.config() if folder.exists() else ClusterConfig(os.urandom(6).hex(), owner=owner)
        added = {member.name for member in request.members} - {member.name for member in config.members}
        started = not folder.head()
        try:
            if started:
                daemons.start_head(folder, config._replace(settings=request.settings))
            with Connection(HeadAddress(folder)) as connection:
                connection.ask(Join(request.members, request.settings, os.environ.get("SSH_AUTH_SOCK", "")), Ok)
                return _await_nodes(folder, connection, request, progress)
        except BaseException:
            with contextlib.suppress(ClusterUnavailable):
                if started and not config.members:
                    _stop(folder, discard=False, force=True, warn=lambda _: None)
                elif added:
                    with Connection(HeadAddress(folder)) as connection:
                        connection.begin(Leave(sorted(added), force=True)).get()
            if request.private:
                folder.remove()
            raise


def take_down(
    folder: ClusterFolder, discard: bool = False, force: bool = False, warn: Callable[[str], object] = lambda _: None
) -> bool:
    """Say whether anything was up. Raise if a host could not be checked, unless `force` forgets it."""
    if not folder.exists():
        return False
    _end_outdated_head(folder)
    config = folder.config()
    if not (config.owner or discard) and folder.head() and not _answers(folder):
        _kill_head(folder)  # Another head can still save what the nodes hold.
    if not folder.head() and config.members and not config.owner:
        with folder.locked(), contextlib.suppress(ClusterUnavailable):  # Only a head can save values and end jobs.
            if not folder.head():
                daemons.start_head(folder, folder.config())
    was_up = bool(folder.head() or config.members or config.leftovers)
    _stop(folder, discard, force, warn)
    if not config.owner and _has_unfinished_jobs(folder):
        _cancel_on_record(folder)
    return was_up


def make_private(folder: ClusterFolder) -> None:
    """Have a cluster that is down end with this process, once it is brought up again."""
    folder.save(folder.config()._replace(owner=Process.current()))


def end_private(folder: ClusterFolder, keep: bool, notify: Callable[[str], object]) -> None:
    """Take a private cluster down, and remove its folder unless its record is to stay readable."""
    try:
        take_down(folder, discard=not keep, warn=notify)
    finally:
        if keep or folder.config().leftovers:  # `down` needs it to try those hosts again.
            folder.save(folder.config()._replace(owner=None))
            with contextlib.suppress(OSError):
                notify(f"The record is kept: add --cluster {folder.name} to logs, results, get or retry.")
        else:
            folder.remove()


@contextlib.contextmanager
def any_head(address: HeadAddress) -> Iterator[None]:
    """Make sure that there is a head, if need be one without nodes that lasts only as long as the block."""
    folder = address.folder
    with contextlib.ExitStack() as stack:
        if folder and not folder.head():
            stack.enter_context(folder.locked())
        if folder and not folder.head() and not folder.config().members:
            daemons.start_head(folder, folder.config())
            stack.callback(_dismiss_head, folder, Down(discard=False))
        yield


def _end_outdated_head(folder: ClusterFolder) -> None:
    """Kill a head of an earlier release. As after any crash, the next one has its record and adopts its nodes."""
    if folder.has_outdated_head():
        _kill_head(folder)


def _kill_head(folder: ClusterFolder) -> None:
    if head := folder.head():
        head.send(signal.SIGKILL)
        head.wait(UNKILLABLE_SECONDS)


def _answers(folder: ClusterFolder) -> bool:
    with contextlib.suppress(TimeoutError, ClusterUnavailable), Connection(HeadAddress(folder)) as connection:
        connection.ask(GetStatus(), Status, HUNG_SECONDS)
        return True
    return False


def _stop(folder: ClusterFolder, discard: bool, force: bool, warn: Callable[[str], object]) -> None:
    earlier = folder.config().leftovers
    unchecked, unsaved = _dismiss_head(folder, Down(discard))
    if unsaved:
        names = ", ".join(map(handle_text, unsaved[:10])) + (f" and {len(unsaved) - 10} more" if unsaved[10:] else "")
        warn(f"these kept values were not saved, because their nodes did not answer: {names}")
    config = daemons.with_sockets(folder.config())
    failures = daemons.stop_nodes(folder, config, [*config.members, *(m for m in config.leftovers if m in earlier)])
    survivors = daemons.sweep(config)
    fresh = [member for member in config.leftovers if member not in earlier]
    with contextlib.suppress(OSError):
        folder.save(config._replace(members=(), leftovers=() if force else [*fresh, *failures], ports=(0, 0)))
    problems = [unchecked] if unchecked else []
    problems += [f"{member.name}: {why}" for member, why in failures.items()]
    if survivors:
        raise ClusterUnavailable(f"these processes would not end: {', '.join(str(p.pid) for p in survivors)}")
    if problems and not force:
        advice = (
            "Its node may still run there. Run `down` again when it can be reached, or `down --force` to forget it."
        )
        raise ClusterUnavailable("\n".join(["could not check " + "\n".join(problems), advice]))


def _has_unfinished_jobs(folder: ClusterFolder) -> bool:
    with contextlib.suppress(ClusterError), Client(HeadAddress(folder)) as client:
        return any(not job.over for job in client.jobs())
    return False


def _cancel_on_record(folder: ClusterFolder) -> None:
    """The last head was hung, or could not write. Unless another makes up for that, `up` would resume its jobs."""
    with contextlib.suppress(ClusterUnavailable), any_head(HeadAddress(folder)):
        pass
    daemons.sweep(folder.config())
    if _has_unfinished_jobs(folder):
        raise ClusterUnavailable(
            f"every process has ended, but the jobs could not be marked as cancelled in {folder.record}\n"
            "Free some space there and run `down` again, or the next `up` resumes them."
        )


def _dismiss_head(folder: ClusterFolder, down: Down) -> Gone:
    """End the head, or raise if it would rather stay up."""
    if not (head := folder.head()):
        return Gone()
    answer: Message = Gone()
    with contextlib.suppress(TimeoutError, ClusterUnavailable), Connection(HeadAddress(folder)) as connection:
        connection.ask(GetStatus(), Status, HUNG_SECONDS)
        answer = connection.begin(down).get()
        if isinstance(answer, Gone):
            head.wait(HUNG_SECONDS)
    if isinstance(answer, Error) and answer.source == "head":
        raise ClusterUnavailable(answer.message)
    head.send(signal.SIGKILL)
    head.wait(UNKILLABLE_SECONDS)
    return answer if isinstance(answer, Gone) else Gone()


def _await_nodes(
    folder: ClusterFolder, connection: Connection, request: ClusterRequest, progress: Callable[[Status], object]
) -> Status:
    names = {member.name for member in request.members}
    needed = len(names) if request.min_nodes is None else request.min_nodes
    logs = {name: folder.log(name) for name in names}
    log_starts = {name: size_of(log) for name, log in logs.items()}  # What is there already is an earlier node's.
    began = time.monotonic()
    trials: dict[str, Message | None] = {}
    answers: queue.SimpleQueue[tuple[str, Message]] = queue.SimpleQueue()
    while True:
        status = connection.ask(GetStatus(), Status)
        progress(status)
        nodes = [node for node in status.nodes if node.name in names]
        for node in nodes:
            if node.state in _PRESENT and node.name not in trials and not node.outdated:
                trials[node.name] = None if request.trial else Ok()
                if request.trial:
                    trial = RunAtOnce(Spec(0, TRIAL, "trial"), node.name)
                    connection.request(trial, lambda answer, name=node.name: answers.put((name, answer)))  # type: ignore[misc]
        failed = {node.name: why for node in nodes if (why := _failure(node, trials.get(node.name)))}
        ready = [node for node in nodes if _is_ready(node, trials.get(node.name)) and node.name not in failed]
        pending = [node for node in nodes if node not in ready and node.name not in failed]
        late = time.monotonic() - began > request.settings.start_timeout
        # Slurm may take hours over the rest, and they join when they come.
        settled = late or all(node.kind == "slurm" for node in pending)
        if len(ready) >= needed and settled and (status.closed or late):
            return status
        if late or (len(ready) + len(pending) < needed and settled):
            for node in pending if late else ():
                failed[node.name] = _lateness(node, request, tail(logs[node.name], start=log_starts[node.name]))
            raise _refusal(failed, len(ready), request)
        with contextlib.suppress(queue.Empty):
            name, trials[name] = answers.get(timeout=min(0.2, 0.005 + (time.monotonic() - began) / 50))


def _is_ready(node: NodeStatus, trial: Message | None) -> bool:
    """A node of an earlier release is restarted at once if it is idle, but its tasks are not waited for."""
    if node.outdated:
        return node.state in _PRESENT and any(worker.task for worker in node.workers)
    return node.state in _PRESENT and trial is not None


def _failure(node: NodeStatus, trial: Message | None) -> str:
    if isinstance(trial, Error):
        return f"a trial call failed: {trial.message}"
    return node.cause if node.failures and node.state not in _PRESENT else ""


def _lateness(node: NodeStatus, request: ClusterRequest, log: str) -> str:
    stage = f" ({node.cause})" if node.reason else ""
    return f"not ready after {request.settings.start_timeout:g} s{stage}" + (f"\nIts log ends:\n{log}" if log else "")


def _refusal(failed: dict[str, str], ready: int, request: ClusterRequest) -> ClusterUnavailable:
    lines = [f"{name}: {why}" for name, why in failed.items()] or [
        f"only {ready} of {request.min_nodes} nodes are there"
    ]
    advice = f" To go on without {'it' if len(failed) == 1 else 'them'}, add --min-nodes {ready}." if ready else ""
    return ClusterUnavailable("\n".join([*lines, f"Nothing that this started was left running.{advice}"]))

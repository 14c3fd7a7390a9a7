"""Bringing a cluster up and taking it down, which alone among a client's work needs the state folder.

`up` starts a head if there is none, has it `join` the nodes, and waits for a trial call on each (`await_nodes`). If
that fails or is interrupted, it leaves nothing running that it started (`rolled_back`). `remote_lifecycle.py` uses the
same three steps for a head elsewhere.

`down` cannot simply kill the daemons, since nodes may hold the only copy of a kept value. It asks a head to save those,
starts one for that if need be, and only then ends whatever is left. A host that could not be checked is remembered for
the next `down`.

A cluster that is down is read straight from its record. To change it, as `rm` does, or to reach it from another
machine, it gets a *reader*: a head that takes no nodes, and ends when nobody asks any more.
"""

import contextlib
import os
import queue
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.admin.dismissal import HUNG_SECONDS, dismiss
from clusterctl.base.files import private_folder, replacing, size_of, tail
from clusterctl.base.processes import Process
from clusterctl.client.address import HeadAddress
from clusterctl.client.api import Client, unsaved_values
from clusterctl.client.connection import Connection
from clusterctl.errors import ClusterError, ClusterUnavailable
from clusterctl.launch import daemons
from clusterctl.launch.folders import ClusterConfig, ClusterFolder, NodeFolder
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import GetStatus, Gone, Join, Leave, NodeStatus, RunAtOnce, Status
from clusterctl.protocol.codec import Message
from clusterctl.protocol.ids import handle_text
from clusterctl.protocol.stored import TRIAL, Error, NodeSpec, Settings, Spec

# `down` tries this many heads before it gives up saving the kept values.
DOWN_ATTEMPTS = 3
PRESENT = ("healthy", "quarantined", "draining", "paused")
# Only the progress of `up` has these states: a trial call has yet to answer, or `up` has given up on the node.
ON_TRIAL, GIVEN_UP = "on trial", "given up"

# This is called just before ssh takes the terminal to log in to that host.
Prompting = Callable[[NodeSpec], object]
# Given a node and why it has failed to start, if it has, this may try another way. It gives the failure that stands.
Failure = Callable[[str, str], str]


class ClusterRequest(NamedTuple):
    """What `up` is asked for."""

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
            if config.owner and not (config.owner.alive() or folder.head() or folder.is_foreign()):
                daemons.stop_nodes(folder, config, [member for member in config.members if member.kind != "ssh"])
                daemons.sweep(config)
                folder.remove()
    return ClusterFolder.named(f"{prefix}-{os.urandom(3).hex()}")


def bring_up(
    folder: ClusterFolder,
    request: ClusterRequest,
    progress: Callable[[Status], object] = lambda _: None,
    prompting: Prompting | None = None,
) -> Status:
    """Make it so, or else leave nothing running that this started. With `prompting`, ssh may ask for a password."""
    for_slurm = {each.requirements for each in request.members if each.kind == "slurm" and not each.python}
    for path in filter(None, for_slurm):
        from clusterctl.launch import wheels

        wheels.check(path)  # This spares a wait in the queue. Compute nodes are taken to be like this machine.
    with folder.locked():
        owner = Process.current() if request.private else None
        config = folder.config_or_blank()
        request, stale = _in_present_allocation(request, config)
        added = {member.name for member in request.members} - ({member.name for member in config.members} - stale)
        address = HeadAddress(folder)

        def stop_all() -> None:
            _stop(folder, config, _dismiss_head(folder, discard=False) or Gone(), force=True)

        try:
            is_new = ensure_head(folder, request.settings, owner) and not config.members
            with rolled_back(address, added, stop_all if is_new else None), Connection(address) as connection:
                if stale:
                    _remove_nodes(connection, stale)
                starts = {member.name: size_of(folder.log(member.name)) for member in request.members}
                join(connection, request.members, request.settings)
                failure = _prompter(folder, connection, request, prompting)
                # What was in a log already is an earlier node's.
                return await_nodes(connection, request, progress, failure, lambda n: tail(folder.log(n), starts[n]))
        except BaseException:
            if request.private:
                folder.remove()
            raise


@contextlib.contextmanager
def rolled_back(address: HeadAddress, added: set[str], stop_all: Callable[[], object] | None) -> Iterator[None]:
    """If the block fails, remove the nodes that it has added, or with `stop_all` end the cluster that it has begun."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(ClusterUnavailable):
            if stop_all:
                stop_all()
            elif added:
                with Connection(address) as connection:
                    _remove_nodes(connection, added)
        raise


def _remove_nodes(connection: Connection, names: set[str]) -> None:
    """Remove nodes at once. A refusal, as for a host that cannot be checked, is ignored."""
    connection.begin(Leave(sorted(names), force=True)).get()


def _in_present_allocation(request: ClusterRequest, config: ClusterConfig) -> tuple[ClusterRequest, set[str]]:
    """Replace the request's nodes whose Slurm allocation is over, and name the cluster's own such nodes."""
    members = [*config.members, *request.members]
    if not any(member.allocation for member in members):
        return request, set()
    from clusterctl.launch import srun

    ended = srun.ended_allocations(members)
    stale = {member.name for member in config.members if member.allocation in ended}
    return request._replace(members=srun.renewed(request.members, ended)), stale


def ensure_head(folder: ClusterFolder, settings: Settings | None = None, owner: Process | None = None) -> bool:
    """Make sure that a head can take nodes, and say whether it is new. The caller locks the folder."""
    if folder.exists():
        HeadAddress(folder).check_exists()
    config = folder.config() if folder.exists() else ClusterConfig(os.urandom(6).hex(), owner=owner)
    if folder.head() and (config.members or config.owner or folder.watchdog()):  # Any other only reads the record.
        return False
    daemons.start_head(folder, config._replace(settings=settings or config.settings))
    return True


def take_down(
    folder: ClusterFolder, discard: bool = False, force: bool = False, warn: Callable[[str], object] = lambda _: None
) -> bool:
    """Say whether anything was up. Raise if a host could not be checked, unless `force` forgets it."""
    if not folder.exists():
        return False
    folder.check_here()
    config = folder.config()
    was_up = bool((folder.head() and (config.owner or folder.watchdog())) or config.members or config.leftovers)
    if folder.is_of_other_release():
        gone = _dismiss_other_release(folder, discard or bool(config.owner))
    else:
        gone = _dismiss_any_head(folder, discard, warn)
    _stop(folder, config, gone, force, warn)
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
    """Make sure that there is a head, if need be a reader that lasts only as long as the block."""
    folder = address.folder
    with contextlib.ExitStack() as stack:
        if folder and not folder.head():
            stack.enter_context(folder.locked())
        if folder and not folder.head() and not folder.config().members:
            daemons.start_head(folder, folder.config(), daemons.READER)
            stack.callback(lambda: folder.save(folder.config()._replace(machine=None)))
            stack.callback(_dismiss_head, folder, discard=False)
        else:
            stack.close()  # A head that has crashed is waited for, and its watchdog needs the lock to start another.
        yield


def _dismiss_other_release(folder: ClusterFolder, discard: bool) -> Gone:
    """Only that release's own head can talk to its nodes. Without it, they are ended only if nothing is lost."""
    head = folder.head()
    if head and (gone := dismiss(head, folder.config(), discard)):
        head.wait(HUNG_SECONDS)
    else:
        gone = Gone(unsaved=() if discard else _save_from_disks(folder))
    daemons.kill_head(folder)
    return gone


def _save_from_disks(folder: ClusterFolder) -> list[int]:
    """Copy the kept values that nodes on this machine have left. Give the lost ones, or raise if a host has any."""
    config, lost, at_risk = folder.config(), [], []
    hosts = {member.name for member in config.members if member.kind != "local"}
    for handle, node, key in unsaved_values(folder):
        places = NodeFolder(folder.node(node), config.id, node).value_folders()
        if node in hosts:
            at_risk.append(handle)
        elif source := next((place / key for place in places if (place / key).exists()), None):
            with source.open("rb") as value, replacing(private_folder(folder.values) / key) as saved:
                shutil.copyfileobj(value, saved)
        else:
            lost.append(handle)
    if at_risk:
        raise ClusterUnavailable(
            f"another release started cluster {folder.name}, and its head is gone or hung\n"
            f"Only its nodes have these kept values: {_listed(at_risk)}\n"
            "Run `down` with that release to save them, or give them up with `down --discard`."
        )
    return lost


def _listed(handles: Sequence[int]) -> str:
    return ", ".join(map(handle_text, handles[:10])) + (f" and {len(handles) - 10} more" if len(handles) > 10 else "")


def _dismiss_any_head(folder: ClusterFolder, discard: bool, warn: Callable[[str], object]) -> Gone:
    """Have a head end the jobs and save the values, which nothing else can. If it dies meanwhile, start another."""
    for _ in range(DOWN_ATTEMPTS):
        config = folder.config()
        try:
            if config.members and not config.owner and not folder.head():
                with folder.locked():
                    if not folder.head():  # Someone may have started one while we waited for the lock.
                        daemons.start_head(folder, folder.config())
        except ClusterUnavailable as error:
            if not discard:
                warn(f"values that only the nodes hold are lost, since no head can be started: {error}")
            break
        if gone := _dismiss_head(folder, discard):
            return gone
        if discard or config.owner or not folder.config().members:
            break
    else:
        advice = f"The nodes still hold them. See {folder.head_log}, or give them up with `down --discard`."
        raise ClusterUnavailable(f"the head died {DOWN_ATTEMPTS} times while it saved the kept values\n{advice}")
    if folder.watchdog():
        with contextlib.suppress(ClusterUnavailable), folder.locked():  # It may be starting another head.
            daemons.kill_head(folder)
    return Gone()


def _stop(
    folder: ClusterFolder,
    before: ClusterConfig,
    gone: Gone,
    force: bool,
    warn: Callable[[str], object] = lambda _: None,
) -> None:
    """End whatever the head has left of the cluster, as that was `before` it was dismissed."""
    earlier = before.leftovers
    former = [_as_typed(member) for member in before.members if member.kind == "ssh"]
    former += [f"--slurm={member.slurm}" for member in before.members if member.kind == "slurm"][:1]
    unchecked, unsaved = gone
    if unsaved:
        warn(f"these kept values were not saved, because their nodes did not answer: {_listed(unsaved)}")
    config = daemons.with_sockets(folder.config())
    failures = daemons.stop_nodes(folder, config, [*config.members, *(m for m in config.leftovers if m in earlier)])
    survivors = daemons.sweep(config)
    fresh = [member for member in config.leftovers if member not in earlier]
    with contextlib.suppress(OSError):
        down = config._replace(members=(), leftovers=() if force else [*fresh, *failures], ports=(0, 0), machine=None)
        folder.save(down._replace(former=former) if before.members else down)
    problems = [unchecked] if unchecked else []
    problems += [f"{member.name}: {why}" for member, why in failures.items()]
    if survivors:
        raise ClusterUnavailable(f"these processes would not end: {', '.join(str(p.pid) for p in survivors)}")
    if problems and not force:
        advice = (
            "Its node may still run there. Run `down` again when it can be reached, or `down --force` to forget it."
        )
        raise ClusterUnavailable("\n".join(["could not check " + "\n".join(problems), advice]))


def _as_typed(member: NodeSpec) -> str:
    user, at, _ = member.host.rpartition("@")
    return member.name if "@" in member.name else user + at + member.name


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


def _dismiss_head(folder: ClusterFolder, discard: bool) -> Gone | None:
    """End the head, or raise if it would rather stay up. Give None if it did not see that through."""
    if not (head := folder.head()):
        return None
    if gone := dismiss(head, folder.config(), discard):
        head.wait(HUNG_SECONDS)
    if head.alive():
        daemons.kill_head(folder)
    return gone


def join(connection: Connection, members: Sequence[NodeSpec], settings: Settings) -> None:
    agent = "" if connection.address.is_remote else os.environ.get("SSH_AUTH_SOCK", "")
    connection.ask(Join(members, settings, agent), Ok)


def _prompter(
    folder: ClusterFolder, connection: Connection, request: ClusterRequest, prompting: Prompting | None
) -> Failure:
    """If a login has failed for want of an answer, have ssh ask the user for that, once."""
    unasked = {member.name: member for member in request.members if member.kind == "ssh"}

    def failure(name: str, cause: str) -> str:
        if not (prompting and cause and (member := unasked.pop(name, None))):
            return cause
        from clusterctl.launch import ssh

        if not ssh.would_prompt(cause):
            return cause
        prompting(member)
        if not ssh.log_in_on_terminal(member, Path(folder.config().sockets)):
            return cause
        join(connection, [member], request.settings)
        return ""

    return failure


def await_nodes(
    connection: Connection,
    request: ClusterRequest,
    progress: Callable[[Status], object],
    failure: Failure,
    log_of: Callable[[str], str] = lambda _: "",
) -> Status:
    """Wait until enough of the nodes are ready, or raise with the reason for each that is not."""
    names = {member.name for member in request.members}
    needed = len(names) if request.min_nodes is None else request.min_nodes
    began = time.monotonic()
    trials: dict[str, Message | None] = {}
    answers: queue.SimpleQueue[tuple[str, Message]] = queue.SimpleQueue()
    while True:
        status = connection.ask(GetStatus(), Status)
        nodes = [node for node in status.nodes if node.name in names]
        for node in nodes:
            if node.state in PRESENT and node.name not in trials:
                trials[node.name] = None if request.trial else Ok()
                if request.trial:
                    trial = RunAtOnce(Spec(0, TRIAL, "trial"), node.name)
                    connection.request(trial, lambda answer, name=node.name: answers.put((name, answer)))  # type: ignore[misc]
        progress(_as_tried(status, trials, {}))
        asked = time.monotonic()
        failed = {
            node.name: why for node in nodes if (why := failure(node.name, _failure(node, trials.get(node.name))))
        }
        began += time.monotonic() - asked  # The user may have been typing.
        tried = [node for node in nodes if node.state in PRESENT and trials.get(node.name) is not None]
        ready = [node for node in tried if node.name not in failed]
        pending = [node for node in nodes if node not in ready and node.name not in failed]
        late = time.monotonic() - began > request.settings.start_timeout
        # Slurm may take hours over the rest, and they join when they come.
        settled = late or all(node.kind == "slurm" for node in pending)
        if late:
            failed |= {node.name: _lateness(node, request, log_of(node.name)) for node in pending}
        if len(ready) >= needed and settled and (status.closed or late):
            queued = {node.name for node in pending if node.kind == "slurm"}
            progress(_as_tried(status, trials, {name: why for name, why in failed.items() if name not in queued}))
            return status
        if late or (len(ready) + len(pending) < needed and settled):
            progress(_as_tried(status, trials, failed))
            raise _refusal(failed, len(ready), request)
        with contextlib.suppress(queue.Empty):
            name, trials[name] = answers.get(timeout=min(0.2, 0.005 + (time.monotonic() - began) / 50))


def _as_tried(status: Status, trials: dict[str, Message | None], failed: dict[str, str]) -> Status:
    """The head counts a node as healthy until it has been silent for long, so only a trial's answer makes it ready."""

    def shown(node: NodeStatus) -> NodeStatus:
        trial = trials.get(node.name)
        if node.name in failed or isinstance(trial, Error):
            state, cause = GIVEN_UP, failed.get(node.name) or _failure(node, trial)
        elif node.state in PRESENT and trial is None:
            state, cause = ON_TRIAL, "waiting for a trial call"
        else:
            return node
        return node._replace(state=state, cause=cause, failures=0, manual=False)

    return status._replace(nodes=list(map(shown, status.nodes)))


def _failure(node: NodeStatus, trial: Message | None) -> str:
    if isinstance(trial, Error):
        return f"a trial call failed: {trial.message}"
    return node.cause if node.failures and node.state not in PRESENT else ""


def _lateness(node: NodeStatus, request: ClusterRequest, log: str) -> str:
    stage = f" ({node.cause})" if node.reason else ""
    return f"not ready after {request.settings.start_timeout:g} s{stage}" + (f"\nIts log ends:\n{log}" if log else "")


def _refusal(failed: dict[str, str], ready: int, request: ClusterRequest) -> ClusterUnavailable:
    lines = [f"{name}: {why}" for name, why in failed.items()]
    if not failed:
        lines.append(f"only {ready} of {request.min_nodes} nodes are there")
    advice = f" To go on without {'it' if len(failed) == 1 else 'them'}, add --min-nodes {ready}." if ready else ""
    return ClusterUnavailable("\n".join([*lines, f"Nothing that this started was left running.{advice}"]))

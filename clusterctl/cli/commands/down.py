"""The `down` command."""

import functools
import sys
from collections.abc import Sequence
from typing import Annotated

from clusterctl.admin.lifecycle import take_down
from clusterctl.cli.cluster_request import node_names
from clusterctl.cli.declaring import argument, option
from clusterctl.cli.shared_flags import ClusterName, Json
from clusterctl.cli.suggestions import complete_nodes
from clusterctl.cli.views import terminal
from clusterctl.client.address import HeadAddress, RemoteAddress
from clusterctl.client.connection import Connection
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.folders import ClusterFolder
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import GetStatus, Leave, Status
from clusterctl.protocol.stored import NodeSpec

# A head that is slower than this is stopped without the question.
_ANSWER_SECONDS = 2.0

Nodes = Annotated[list[str] | None, argument("NODE", "Remove only these nodes.", complete_nodes)]
Force = Annotated[
    bool, option("--force", "Remove nodes at once. Without nodes: do not ask, and forget unreachable hosts.")
]
Yes = Annotated[bool, option("--yes -y", "Do not ask before cancelling unfinished jobs.")]
Discard = Annotated[bool, option("--discard", "Do not save kept values to the head's disk.")]


def down(
    nodes: Nodes = None,
    force: Force = False,
    yes: Yes = False,
    discard: Discard = False,
    cluster: ClusterName = None,
    json: Json = False,
) -> int:
    """Stop the cluster, or drain and remove some of its nodes.

    Stopping cancels unfinished jobs, saves kept values, and checks on each host that no process remains. Results and
    logs stay readable. A node that is removed first finishes its tasks and hands over its values.

    $ clusterctl down
    $ clusterctl down lab2
    """
    address = HeadAddress.named(cluster)
    if isinstance(address, RemoteAddress):
        from clusterctl.admin.remote_lifecycle import RemoteCluster

        remote = RemoteCluster(address)
        members, stop = remote.config.members, remote.take_down
    else:
        remote, folder = None, ClusterFolder.named(cluster)
        members, stop = folder.config_or_blank().members, functools.partial(take_down, folder)
    if nodes and (members or address.has_head()):
        names = _names(nodes, members)
        if not force:
            terminal.notice(f"draining {', '.join(names)}")
        with Connection(address) as connection:
            connection.ask(Leave(names, force), Ok)
        if remote:
            remote.check_stopped([member for member in members if member.name in names], force=False)
        outcome = f"removed {', '.join(names)}"
    elif force or yes or _confirmed(address):
        names = [member.name for member in members]
        was_up = stop(discard, force, terminal.notice)
        outcome = f"cluster {address.name} is {'down' if was_up else 'not up'}"
    else:
        terminal.notice(f"cluster {address.name} is still up")
        return 1
    terminal.print_outcome(json, {"cluster": address.name, "stopped": names}, outcome)
    return 0


def _names(words: Sequence[str], members: Sequence[NodeSpec]) -> list[str]:
    """A node goes by its name, or by whatever `up` was given for it."""
    known = [member.name for member in members]
    names = []
    for word in words:
        names += [word] if word in known else node_names(word)
    if unknown := [name for name in names if name not in known]:
        raise InvalidRequest(f"there is no node named {unknown[0]}\n`clusterctl status` lists the nodes.")
    return list(dict.fromkeys(names))


def _confirmed(address: HeadAddress) -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return True
    try:
        with Connection(address) as connection:
            jobs = connection.ask(GetStatus(), Status, _ANSWER_SECONDS).jobs
    except (ClusterUnavailable, TimeoutError):
        return True
    if not (unfinished := [job for job in jobs if not job.over]):
        return True
    lines = [f"{job.id}  {terminal.clipped(terminal.one_line(job.name or job.what), 60)}" for job in unfinished]
    terminal.notice("\n".join([f"This would cancel {terminal.counted(len(unfinished), 'unfinished job')}:", *lines]))
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")

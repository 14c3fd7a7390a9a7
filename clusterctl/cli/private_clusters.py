"""The private cluster of `run`, which lasts as long as one command, and which `retry` brings back."""

from collections.abc import Callable

from clusterctl.admin.lifecycle import ClusterRequest, end_private, make_private, private_cluster
from clusterctl.cli.submitting import Conclusion
from clusterctl.cli.views import terminal
from clusterctl.client.address import HeadAddress
from clusterctl.client.api import Client
from clusterctl.launch.folders import ClusterFolder
from clusterctl.sweep.request import Private

Work = Callable[[Client], Conclusion]


def on_new_cluster(prefix: str, asked: ClusterRequest, work: Work) -> int:
    """Do the work on a private cluster, whose record is kept only if there is something to come back for."""
    from clusterctl.cli.views.starting import start

    folder = private_cluster(prefix)
    start(folder, asked)
    keep = False
    try:
        with Client(HeadAddress(folder), terminal.notice) as client:
            try:
                status, summarised = work(client)
                keep = bool(status or summarised)
            except BaseException as error:
                keep = not isinstance(error, BrokenPipeError) and _has_jobs(client)
                raise
    finally:
        end_private(folder, keep, terminal.notice)
    return status


def on_kept_cluster(folder: ClusterFolder, private: Private, work: Work) -> int:
    """Bring a private cluster back for a while. Its record stays."""
    from clusterctl.cli.views.starting import start

    make_private(folder)
    try:
        start(folder, ClusterRequest(*private))
        with Client(HeadAddress(folder), terminal.notice) as client:
            return work(client).status
    finally:
        end_private(folder, True, terminal.notice)


def _has_jobs(client: Client) -> bool:
    return next(client.jobs(), None) is not None

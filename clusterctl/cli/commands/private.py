"""Clusters that last as long as one command."""

import contextlib
from collections.abc import Callable

from clusterctl.base.processes import Process
from clusterctl.cli.commands.submit import Ending
from clusterctl.cli.views import terminal
from clusterctl.cli.views.starting import start
from clusterctl.client.api import Client
from clusterctl.client.lifecycle import ClusterRequest, keep_record, private_cluster, take_down
from clusterctl.launch.folders import ClusterFolder
from clusterctl.sweep.request import Private

Work = Callable[[Client], Ending]


def on_new_cluster(prefix: str, wish: ClusterRequest, work: Work) -> int:
    """Its record is kept only if there is something to come back for."""
    folder = private_cluster(prefix)
    start(folder, wish)
    keep = False
    try:
        with Client(folder) as lookup:
            try:
                status, summarised = work(lookup)
                keep = bool(status or summarised)
            except BaseException as error:
                keep = not isinstance(error, BrokenPipeError) and lookup.record.jobs_ever() > 0
                raise
    finally:
        _end(folder, keep)
    return status


def on_kept_cluster(folder: ClusterFolder, private: Private, work: Work) -> int:
    """Bring one back for a while. Its record stays."""
    folder.save(folder.config()._replace(owner=Process.current()))
    try:
        start(folder, ClusterRequest(*private))
        with Client(folder) as lookup:
            return work(lookup).status
    finally:
        _end(folder, keep=True)


def _end(folder: ClusterFolder, keep: bool) -> None:
    try:
        take_down(folder, discard=not keep, warn=terminal.notice)
    finally:
        if keep or folder.config().leftovers:  # `down` needs it to try those hosts again.
            keep_record(folder)
            with contextlib.suppress(OSError):
                terminal.notice(f"The record is kept: add --cluster {folder.name} to logs, results, get or retry.")
        else:
            folder.remove()

"""The `status` command, which looks once, or again and again for the dashboard or for a log."""

import sys
import time
from typing import Annotated

from clusterctl.cli.declaring import option
from clusterctl.cli.shared_flags import ClusterName, Json
from clusterctl.cli.suggestions import complete_clusters
from clusterctl.cli.views import terminal
from clusterctl.cli.views.nodes import occupancy
from clusterctl.cli.views.status import cluster_state, headline, status_data, status_lines, tally
from clusterctl.client.address import HeadAddress, RemoteAddress
from clusterctl.client.api import ANSWER_SECONDS, StatusPoller
from clusterctl.errors import ClusterUnavailable, InvalidRequest

_LINE_SECONDS = 1.0
# A line says so if the head is silent for this long.
_WATCH_ANSWER_SECONDS = 1.0

Watch = Annotated[
    bool, option("--watch -w", "Show the live dashboard, or off a terminal print a line for each refresh.")
]
All = Annotated[bool, option("--all", "List every cluster instead.")]
Prometheus = Annotated[bool, option("--prometheus", "Print it in Prometheus's text format.")]


def status(
    watch: Watch = False,
    all: All = False,
    prometheus: Prometheus = False,
    cluster: ClusterName = None,
    json: Json = False,
) -> int:
    """Show the cluster's health, ring, nodes and jobs.

    It exits 0 if the cluster is healthy, 1 if it is degraded, and 125 if it is down or does not answer.

    $ clusterctl status
    $ clusterctl status --watch
    $ clusterctl status --json | jq -r '.nodes[].state'
    """
    if all and watch:
        raise InvalidRequest("--watch shows one cluster, so it does not go with --all")
    if prometheus and (watch or all or json):
        raise InvalidRequest("--prometheus does not go with --watch, --all or --json")
    if all:
        _list_clusters(json)
        return 0
    address = HeadAddress.named(cluster)
    if watch:
        address.check_exists()  # A cluster that is down may come up, but a mistyped name never will.
        if terminal.is_terminal(sys.stdout) and not json:
            from clusterctl.cli.dashboard.app import show

            return show(address)
        _watch_in_lines(address, json)
        return 0
    seen = None
    try:
        with StatusPoller(address) as poller:
            seen = poller.look(ANSWER_SECONDS)
    finally:
        if prometheus:  # A scraper must also be told that there is no head.
            from clusterctl.cli.views.prometheus import exposition

            print("\n".join(exposition(address.name, seen)))
    if json:
        terminal.print_json(status_data(address.name, seen))
    elif not prometheus:
        print("\n".join(status_lines(address.name, seen)))
    return 0 if seen.healthy else 1


def _list_clusters(json: bool) -> None:
    rows = [_overview(HeadAddress.named(name)) for name in complete_clusters()]
    if json:
        for row in rows:
            terminal.print_json(dict(zip(("cluster", "state", "nodes", "workers", "busy"), row, strict=True)))
    elif rows:
        terminal.print_table(["CLUSTER", "STATE", "NODES", "WORKERS", "BUSY"], rows, right=["NODES", "WORKERS", "BUSY"])
    else:
        terminal.notice("there are no clusters\n`clusterctl up` starts one.")


def _overview(address: HeadAddress) -> tuple[str, str, int | None, int | None, int | None]:
    try:
        if (folder := address.folder) and not folder.head() and not folder.config().members:
            return address.name, "down", 0, 0, 0
        if isinstance(address, RemoteAddress) and not address.config().members:
            return address.name, "down", 0, 0, 0
        with StatusPoller(address) as poller:
            seen = poller.look(ANSWER_SECONDS)
    except ClusterUnavailable:
        return address.name, "unavailable", None, None, None
    busy, workers = occupancy(seen.nodes)
    return address.name, cluster_state(seen), len(seen.nodes), workers, busy


def _watch_in_lines(address: HeadAddress, json: bool) -> None:
    with StatusPoller(address) as poller:
        while True:
            try:
                status = poller.look(_WATCH_ANSWER_SECONDS)
            except ClusterUnavailable as absence:
                line = str(absence).partition("\n")[0]
                data: dict[str, object] = {"cluster": address.name, "state": "unavailable", "reason": line}
            else:
                line = f"{headline(address.name, status)}; tasks: {tally(status)}"
                data = status_data(address.name, status)
            if json:
                terminal.print_json(data)
            else:
                print(time.strftime("%H:%M:%S"), terminal.one_line(line))
            sys.stdout.flush()
            time.sleep(_LINE_SECONDS)

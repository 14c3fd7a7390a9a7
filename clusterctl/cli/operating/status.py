"""The `status` command."""

import sys
from typing import Annotated

import typer

from clusterctl.cli import terminal
from clusterctl.cli.operating import health
from clusterctl.cli.options import ClusterName, Json
from clusterctl.client.lookout import Lookout
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.clusters import ClusterFolder

# A working head answers within milliseconds, however busy it is.
ANSWER_SECONDS = 5.0

Watch = Annotated[
    bool,
    typer.Option("--watch", "-w", help="Show the live dashboard, or off a terminal print a line for each refresh."),
]
All = Annotated[bool, typer.Option("--all", help="List every cluster instead.")]


def status(watch: Watch = False, all: All = False, cluster: ClusterName = None, json: Json = False) -> int:
    """Show the cluster's health, ring, nodes and jobs.

    It exits 0 if the cluster is healthy, 1 if it is degraded, and 125 if it is down or does not answer.

    $ clusterctl status
    $ clusterctl status --watch
    $ clusterctl status --json | jq -r '.nodes[].state'
    """
    if all and watch:
        raise InvalidRequest("--watch shows one cluster, so it does not go with --all")
    if all:
        _list_clusters(json)
        return 0
    folder = ClusterFolder.named(cluster)
    if watch:
        from clusterctl.cli.operating import watching

        folder.config()  # A cluster that is down may come up, but a mistyped name never will.
        if terminal.is_terminal(sys.stdout) and not json:
            watching.show_dashboard(folder)
        else:
            watching.print_lines(folder, json)
        return 0
    with Lookout(folder) as lookout:
        seen = lookout.look(ANSWER_SECONDS)
    if json:
        terminal.print_json(health.status_data(folder.name, seen))
    else:
        print("\n".join(health.report(folder.name, seen)))
    return 0 if seen.healthy else 1


def _list_clusters(json: bool) -> None:
    rows = [_overview(folder) for folder in ClusterFolder.all()]
    if json:
        for row in rows:
            terminal.print_json(dict(zip(("cluster", "state", "nodes", "workers", "busy"), row, strict=True)))
    elif rows:
        terminal.print_table(["CLUSTER", "STATE", "NODES", "WORKERS", "BUSY"], rows, right=["NODES", "WORKERS", "BUSY"])
    else:
        terminal.notice("there are no clusters\n`clusterctl up` starts one.")


def _overview(folder: ClusterFolder) -> tuple[str, str, int | None, int | None, int | None]:
    try:
        if not folder.head() and not folder.config().members:
            return folder.name, "down", 0, 0, 0
        with Lookout(folder) as lookout:
            seen = lookout.look(ANSWER_SECONDS)
    except ClusterUnavailable:
        return folder.name, "unavailable", None, None, None
    busy, workers = health.occupancy(seen.nodes)
    return folder.name, health.state(seen), len(seen.nodes), workers, busy

"""This is the `status` command, which looks once, or again and again for the dashboard or for a log."""

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from typing import Annotated

import typer

from clusterctl.base.limits import HEARTBEAT_SECONDS
from clusterctl.cli.options import ClusterName, Json
from clusterctl.cli.suggestions import complete_clusters
from clusterctl.cli.views import terminal
from clusterctl.cli.views.status import headline, occupancy, report, state, status_data, tally
from clusterctl.client.api import ANSWER_SECONDS, StatusPoller
from clusterctl.client.connection import HeadAddress, RemoteAddress
from clusterctl.errors import ClusterUnavailable, InvalidRequest

Watch = Annotated[
    bool,
    typer.Option("--watch", "-w", help="Show the live dashboard, or off a terminal print a line for each refresh."),
]
All = Annotated[bool, typer.Option("--all", help="List every cluster instead.")]
Prometheus = Annotated[bool, typer.Option("--prometheus", help="Print it in Prometheus's text format.")]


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
            show_dashboard(address)
        else:
            print_lines(address, json)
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
        print("\n".join(report(address.name, seen)))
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
    return address.name, state(seen), len(seen.nodes), workers, busy


LINE_SECONDS = 1.0
# A key goes unread at most this long while the head is silent.
WATCH_ANSWER_SECONDS = 1.0

_QUIT = (b"q", b"Q", b"\x1b", b"\x04")
# Each key moves the list of nodes by this many rows.
_SCROLL = {b"j": 1, b"k": -1, b"\x1b[B": 1, b"\x1b[A": -1, b"\x1bOB": 1, b"\x1bOA": -1, b"\x1b[6~": 10, b"\x1b[5~": -10}


def print_lines(address: HeadAddress, json: bool) -> None:
    with StatusPoller(address) as poller:
        while True:
            try:
                status = poller.look(WATCH_ANSWER_SECONDS)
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
            time.sleep(LINE_SECONDS)


def show_dashboard(address: HeadAddress) -> None:
    from rich.console import Console

    from clusterctl.cli.views.dashboard import Dashboard

    console, dashboard = Console(), Dashboard(address.name)
    with StatusPoller(address) as poller, _keyboard() as keyboard, console.screen() as screen:
        while True:
            try:
                dashboard.see(poller.look(WATCH_ANSWER_SECONDS))
            except ClusterUnavailable as absence:
                dashboard.miss(str(absence))
            console.size = size = terminal.size(sys.stdout)
            screen.update(dashboard.frame(*size))
            ready = select.select(keyboard, [], [], HEARTBEAT_SECONDS)[0]
            for keys in [os.read(descriptor, 1024) for descriptor in ready]:
                if not keys or keys in _QUIT or keys.endswith(b"q"):
                    return
                dashboard.scroll += sum(rows * keys.count(key) for key, rows in _SCROLL.items())


@contextlib.contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Give descriptors that become readable when a key is pressed or the window is resized."""
    with contextlib.ExitStack() as undo:
        reader, writer = os.pipe()
        undo.callback(os.close, reader)
        undo.callback(os.close, writer)
        previous = signal.signal(signal.SIGWINCH, lambda *_: os.write(writer, b"\0"))
        undo.callback(signal.signal, signal.SIGWINCH, previous)
        if not os.isatty(0):
            yield [reader]
            return
        undo.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, termios.tcgetattr(0))
        tty.setcbreak(0)
        yield [reader, 0]

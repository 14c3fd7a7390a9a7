"""`status --watch`: looking again and again, for the dashboard or for a log."""

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator

from clusterctl.cli import terminal
from clusterctl.cli.operating import health
from clusterctl.client.lookout import Lookout
from clusterctl.errors import ClusterUnavailable
from clusterctl.launch.clusters import ClusterFolder
from clusterctl.limits import HEARTBEAT_SECONDS

LINE_SECONDS = 1.0
# The longest that a key goes unread while the head is silent.
ANSWER_SECONDS = 1.0

_QUIT = (b"q", b"Q", b"\x1b", b"\x04")
# By how many rows each key moves the list of nodes.
_SCROLL = {b"j": 1, b"k": -1, b"\x1b[B": 1, b"\x1b[A": -1, b"\x1bOB": 1, b"\x1bOA": -1, b"\x1b[6~": 10, b"\x1b[5~": -10}


def print_lines(folder: ClusterFolder, json: bool) -> None:
    with Lookout(folder) as lookout:
        while True:
            try:
                status = lookout.look(ANSWER_SECONDS)
            except ClusterUnavailable as absence:
                line = str(absence).partition("\n")[0]
                data: dict[str, object] = {"cluster": folder.name, "state": "unavailable", "reason": line}
            else:
                line = f"{health.headline(folder.name, status)}; tasks: {health.tally(status)}"
                data = health.status_data(folder.name, status)
            if json:
                terminal.print_json(data)
            else:
                print(time.strftime("%H:%M:%S"), terminal.one_line(line))
            sys.stdout.flush()
            time.sleep(LINE_SECONDS)


def show_dashboard(folder: ClusterFolder) -> None:
    from rich.console import Console

    from clusterctl.cli.operating.dashboard import Dashboard

    console, dashboard = Console(), Dashboard(folder.name)
    with Lookout(folder) as lookout, _keyboard() as keyboard, console.screen() as screen:
        while True:
            try:
                dashboard.see(lookout.look(ANSWER_SECONDS))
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
    """Descriptors that become readable when a key is pressed or the window is resized."""
    with contextlib.ExitStack() as undo:
        bell, rope = os.pipe()
        undo.callback(os.close, bell)
        undo.callback(os.close, rope)
        previous = signal.signal(signal.SIGWINCH, lambda *_: os.write(rope, b"\0"))
        undo.callback(signal.signal, signal.SIGWINCH, previous)
        if not os.isatty(0):
            yield [bell]
            return
        undo.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, termios.tcgetattr(0))
        tty.setcbreak(0)
        yield [bell, 0]

"""This is the head's process: it takes the state folder, and runs the head's turns in an event loop."""

import contextlib
import fcntl
import gc
import os
import signal
import sqlite3
import sys
import time
from pathlib import Path

from clusterctl.base import system
from clusterctl.base.files import log
from clusterctl.base.limits import TICK_SECONDS
from clusterctl.errors import ClusterUnavailable
from clusterctl.head.head import Head
from clusterctl.head.host import Host
from clusterctl.launch import daemons
from clusterctl.launch.folders import ClusterFolder
from clusterctl.record import database
from clusterctl.record.journal import Journal
from clusterctl.transport.loop import EventLoop

# The head's last messages have this long to leave before it exits.
LINGER_MS = 1000


def main(path: str) -> None:
    """Run a head. Whoever started it reads one word from its stdout, or else the reason why it could not start."""
    folder = ClusterFolder(Path(path))
    system.raise_descriptor_limit()
    gc.set_threshold(50_000)  # Tasks come and go by the thousand, and hardly any are in cycles.
    try:
        fcntl.flock(os.open(folder.path / "head.lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
        host, config = Host(folder), folder.config()
        with database.reading(folder.record):
            journal = Journal(database.open_to_write(folder.record))
            head = Head(host, journal)
        folder.note_head()
    except (ClusterUnavailable, OSError) as error:
        problem = "another head is running" if isinstance(error, BlockingIOError) else error
        if isinstance(problem, OSError):
            problem = folder.unwritable(problem)
        os.write(1, str(problem).encode(errors="replace"))
        sys.exit(1)
    log(f"head {os.getpid()} started")
    with contextlib.suppress(BrokenPipeError):
        os.write(1, daemons.READY)
    os.dup2(2, 1)
    if config.owner:
        host.loop.on_signal(signal.SIGTERM, lambda: head.end(discard=True))
    _run(head, host.loop)
    with contextlib.suppress(sqlite3.Error):
        journal.close()
    if config.owner and not config.owner.alive():
        daemons.sweep(config)
        folder.remove()
    os._exit(0)


def _run(head: Head, loop: EventLoop) -> None:
    head.start()
    impatient, next_tick = True, 0.0
    while not head.over:
        loop.turn(0 if impatient else next_tick - time.monotonic())
        now = time.monotonic()
        tick = now >= next_tick
        if tick:
            next_tick = now + TICK_SECONDS
        impatient = head.turn(tick)
    head.finish()
    loop.close(LINGER_MS)

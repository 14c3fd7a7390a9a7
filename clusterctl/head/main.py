"""The head's process: it takes the state folder, and runs the head's turns in an event loop."""

import contextlib
import gc
import os
import signal
import sqlite3
import sys
import time
from pathlib import Path

from clusterctl.base import system
from clusterctl.base.files import log, remove, take_lock
from clusterctl.base.limits import TICK_SECONDS
from clusterctl.base.processes import Process
from clusterctl.errors import ClusterUnavailable
from clusterctl.head.head import Head
from clusterctl.head.host import Host
from clusterctl.launch import daemons, watchdog
from clusterctl.launch.folders import ClusterFolder
from clusterctl.record import database
from clusterctl.record.journal import Journal
from clusterctl.transport.loop import EventLoop

# The head's last messages have this long to leave before it exits.
LINGER_MS = 1000
# A network disk can lose sight of a folder for a moment. One that is missing for this long has been deleted.
MISSING_SECONDS = 5.0
_TOUCH_SECONDS = 1.0
# Going down takes several turns that nothing else would set off before the next tick.
_ENDING_SECONDS = 0.005


class _FolderLock:
    """A head's lock on its state folder, which also notices if the folder is deleted."""

    def __init__(self, folder: ClusterFolder) -> None:
        self._path = folder.head_lock
        take_lock(self._path, wait=False)
        self._inode = self._path.stat().st_ino
        os.utime(self._path)
        self._seen = time.monotonic()
        self._misses = 0

    def renew(self, now: float) -> bool:
        """Show other machines that the head is there, and say whether the folder still is."""
        if now - self._seen >= _TOUCH_SECONDS:
            self._seen = now
            try:
                if os.stat(self._path).st_ino != self._inode:
                    return False
                self._misses = 0
                os.utime(self._path)
            except OSError as error:
                if isinstance(error, FileNotFoundError):
                    self._misses += 1
        return self._misses * _TOUCH_SECONDS < MISSING_SECONDS


def main(path: str, mode: str = daemons.ALONE) -> None:
    """Run a head. Whoever started it reads one word from its stdout, or else the reason why it could not start."""
    folder, parent = ClusterFolder(Path(path)), Process.current() if mode == daemons.WATCHED else None
    if parent:
        watchdog.fork_head(folder)
    system.raise_descriptor_limit()
    system.keep_freed_memory()
    gc.set_threshold(50_000)  # Tasks come and go by the thousand, and hardly any are in cycles.
    try:
        folder.check_release()  # Another release's watchdog may have started us, from files that replaced its own.
        lock = _FolderLock(folder)
        host, config = Host(folder), folder.config()
        with database.reading(folder.record):
            journal = Journal(database.open_to_write(folder.record))
            head = Head(host, journal, reader=mode == daemons.READER)
        folder.note_head(parent)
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
    _run(head, host.loop, lock)
    with contextlib.suppress(sqlite3.Error, OSError):
        journal.close()
        database.note_closed(folder.record)
    if config.owner and not config.owner.alive():
        daemons.sweep(config)
        folder.remove()
    elif mode == daemons.READER:
        remove(config.sockets)
    os._exit(0)


def _run(head: Head, loop: EventLoop, lock: _FolderLock) -> None:
    head.start()
    has_more, next_tick = True, 0.0
    while not head.over:
        if has_more:
            loop.turn(0)
        elif head.is_ending:
            loop.turn(_ENDING_SECONDS)
        else:
            loop.turn(min(next_tick - time.monotonic(), head.core.view.next_start - time.time()))
        now = time.monotonic()
        tick = now >= next_tick
        if tick:
            next_tick = now + TICK_SECONDS
            if not lock.renew(now):
                daemons.abandon(head.config)
                os._exit(0)
        has_more = head.turn(tick)
    head.finish()
    loop.close(LINGER_MS)

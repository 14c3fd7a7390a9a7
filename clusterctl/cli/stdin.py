"""This command's own stdin can be passed to a task, and the user is told when it goes unread."""

import array
import contextlib
import fcntl
import os
import stat
import sys
import termios
from collections.abc import Iterator

from clusterctl.base.limits import CHUNK_BYTES
from clusterctl.cli.views import terminal
from clusterctl.sweep.request import Request
from clusterctl.sweep.sources import bounded


def read_stdin() -> Iterator[bytes]:
    if sys.stdin.isatty():
        terminal.notice("Type the command's input, then Ctrl-D.")
    return bounded("stdin", iter(lambda: sys.stdin.buffer.read(CHUNK_BYTES), b""))


def note_unread(request: Request) -> bool:
    """Say so if data is waiting on stdin that the job does not take, and give whether it is. Nothing is consumed."""
    waiting = array.array("i", [0])
    with contextlib.suppress(OSError):
        mode = os.fstat(0).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISREG(mode):
            fcntl.ioctl(0, termios.FIONREAD, waiting)
    if waiting[0]:
        lone = request.is_command and not request.many
        advice = "--stdin passes it to the command, and " * lone + "--each - makes a task of each line."
        terminal.notice(f"the data on stdin is not read: {advice}")
    return bool(waiting[0])

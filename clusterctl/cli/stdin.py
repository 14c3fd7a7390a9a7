"""This command's own stdin: passing it to a task, and noticing when it goes unread."""

import array
import contextlib
import fcntl
import os
import stat
import sys
import termios

from clusterctl.base.limits import CHUNK_BYTES
from clusterctl.cli.views import terminal
from clusterctl.data.snapshots import Snapshots
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.reading import bounded
from clusterctl.sweep.request import Request


def frozen_stdin(request: Request, snapshots: Snapshots) -> str:
    """Give the manifest of the data, which is stored so that every attempt, and a retry, reads the same."""
    if request.stdin and not snapshots.has(request.stdin):
        raise InvalidRequest("the job's stdin is no longer kept\nSubmit it again with --stdin.")
    if not request.stdin and sys.stdin.isatty():
        terminal.notice("Type the command's input, then Ctrl-D.")
    return request.stdin or snapshots.of_stream(bounded("stdin", iter(lambda: sys.stdin.buffer.read(CHUNK_BYTES), b"")))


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

"""Our own stdin: reading it for `--stdin`, and telling the user of data on it that no task will get."""

import array
import contextlib
import fcntl
import os
import re
import select
import stat
import sys
import termios
from collections.abc import Iterator

from clusterctl.base.limits import CHUNK_BYTES
from clusterctl.cli.views import terminal
from clusterctl.errors import InvalidRequest
from clusterctl.sweep.request import Request
from clusterctl.sweep.sources import bounded

# A command with {} and no inputs waits this long for a pipe on its stdin to turn out empty.
_PIPE_SECONDS = 1.0
_ITEM = re.compile(r"(?<!\$)\{1?(?:\.|/|//|/\.)?\}")
# After these options of find and xargs, {} is their own.
_OWN_BRACES = re.compile(r"""\s-(?:exec|execdir|ok)\s.*?[;+]|\bxargs\s[^|;]*?-\w*(?:I\s*["']?\{\}|i\s).*""", re.DOTALL)


def read_stdin() -> Iterator[bytes]:
    if sys.stdin.isatty():
        terminal.notice("Type the command's input, then Ctrl-D.")
    return bounded("stdin", iter(lambda: sys.stdin.buffer.read(CHUNK_BYTES), b""))


def _has_unread_data(patience: float = 0.0) -> bool | None:
    """Tell whether data is waiting on stdin. Give None for a pipe that stays open and silent for that long."""
    waiting = array.array("i", [0])
    with contextlib.suppress(OSError):
        mode = os.fstat(0).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISREG(mode):
            if not select.select([0], [], [], patience)[0]:
                return None
            fcntl.ioctl(0, termios.FIONREAD, waiting)
    return waiting[0] > 0


def refuse_piped_items(request: Request) -> None:
    """Refuse `ls | clusterctl run -- gzip {}`, which is how xargs and GNU parallel take their items."""
    if request.sources.block and (found := _ITEM.search(re.sub(r"\{\{.*?\}\}", "", " ".join(request.words)))):
        advice = f"{{#}} is the block's number. To keep the braces as text, write {{{found[0]}}}."
        raise InvalidRequest(f"{found[0]}: --pipe gives a command no items, only its stdin\n{advice}")
    if not request.is_command or request.columns or request.stdin is not None:
        return
    found = _ITEM.search(_OWN_BRACES.sub("", " ".join(request.words)))
    if found and _has_unread_data(_PIPE_SECONDS) is not False:
        raise InvalidRequest(
            f"{found[0]} would stay as it is, because what is piped in is not read as items\n"
            "For a task a line, add --each -. If the braces are the command's own, add --stdin or </dev/null."
        )


def note_unread(request: Request) -> bool:
    """Say so if data is waiting on stdin that the job does not take, and give whether it is."""
    if waiting := bool(_has_unread_data()):
        advice = "--each - makes a task of each line."
        if request.is_command and not request.many:
            advice = f"--stdin passes it to the command, and {advice}"
        terminal.notice(f"the data on stdin is not read: {advice}")
    return waiting

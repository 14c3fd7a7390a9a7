"""A runner moves into a terminal of its node for `exec`, `shell` and `debug`, and never serves another task."""

import contextlib
import fcntl
import os
import signal
import sys
import termios

from clusterctl.base import attempts
from clusterctl.base.processes import PACKAGE
from clusterctl.errors import ClusterUnavailable
from clusterctl.protocol.stored import COMMAND, Spec
from clusterctl.runner.exceptions import Failure, error_for


def enter(spec: Spec) -> None:
    """Make the spec's terminal this process's own, so that Ctrl-C and job control work as they do anywhere."""
    os.setpgid(0, os.getpgid(os.getppid()))  # The leader of a process group cannot begin a session.
    os.setsid()
    try:
        for stream, path in enumerate(attempts.terminal_paths(attempts.node_folder(), spec.terminal)):
            access = os.O_WRONLY if stream else os.O_RDONLY
            if os.path.islink(path):  # It leads to a pseudo-terminal.
                access = os.O_RDWR
            descriptor = os.open(path, access | os.O_NONBLOCK | os.O_NOCTTY)
            os.set_blocking(descriptor, True)
            os.dup2(descriptor, stream)
            os.close(descriptor)
    except OSError as error:
        raise ClusterUnavailable(f"its terminal is gone: {error.strerror}") from None
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    # What keys or `kill 0` send is meant for the command. It would inherit SIG_IGN, but not a handler.
    signal.signal(signal.SIGQUIT, lambda *_: None)
    if spec.kind == COMMAND:
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: None)
    else:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def post_mortem(exception: BaseException) -> None:
    """Show an exception, and start the debugger where it was raised, unless that was in none of the task's code."""
    import bdb
    import pdb

    cause = exception.__context__ if isinstance(exception, Failure) else exception
    traceback = cause.__traceback__ if cause and not isinstance(cause, bdb.BdbQuit) else None
    while traceback and traceback.tb_frame.f_code.co_filename.startswith((PACKAGE, "<frozen")):
        traceback = traceback.tb_next
    if traceback:
        print(error_for(exception).traceback, end="", file=sys.stderr)
        with contextlib.suppress(Exception, KeyboardInterrupt, SystemExit):  # The task's own error is the outcome.
            pdb.post_mortem(traceback)

"""The user's terminal, joined to one on a node as by ssh."""

import contextlib
import functools
import os
import queue
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator

from clusterctl.base.limits import KIB, MIB
from clusterctl.cli.views import terminal
from clusterctl.client.api import Client
from clusterctl.interactive.terminals import Events, RemoteTerminal
from clusterctl.protocol.stored import STDOUT

_POLL_SECONDS = 1.0


class AttachedTerminal:
    """Our end of the two. The node's is a terminal only if ours is one, and otherwise three pipes."""

    def __init__(self, client: Client, node: str) -> None:
        self._is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
        self._events = Events()
        self.remote = RemoteTerminal(client.connection, self._events, node, _show, self._size())
        self.variables = [f"TERM={os.environ['TERM']}"] if self._is_terminal and "TERM" in os.environ else []

    def relay(self, is_coming: Callable[[], bool] = lambda: True) -> None:
        """Relay until the node's end has ended. Until it has started, `is_coming` is asked now and then."""
        asked = time.monotonic()
        while not (self.remote.started or self.remote.ended):
            self._step()
            if time.monotonic() - asked > _POLL_SECONDS:
                asked = time.monotonic()
                if not self.remote.started and not is_coming():
                    return
        with self._raw():
            threading.Thread(target=self._read_keys, daemon=True).start()
            while not self.remote.ended:
                self._step()

    def _step(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=_POLL_SECONDS)()

    def _size(self) -> list[int]:
        return list(terminal.size(sys.stdout))[::-1] if self._is_terminal else []

    def _read_keys(self) -> None:
        """Pass on what is typed, and then empty bytes for its end. Wait while the node is behind."""
        while True:
            while len(self.remote.unsent) > MIB or self._events.qsize() > 16:
                time.sleep(0.01)
            try:
                data = os.read(sys.stdin.fileno(), 32 * KIB)
            except OSError:
                data = b""
            self._events.put(functools.partial(self.remote.type, data))
            if not data:
                return

    @contextlib.contextmanager
    def _raw(self) -> Iterator[None]:
        """Leave every key, Ctrl-C too, to the node's end."""
        with contextlib.ExitStack() as undo:
            if self._is_terminal:
                undo.callback(termios.tcsetattr, sys.stdin, termios.TCSADRAIN, termios.tcgetattr(sys.stdin))
                tty.setraw(sys.stdin, termios.TCSADRAIN)
                usual = signal.signal(signal.SIGWINCH, lambda *_: self._events.put(self._resize))
                undo.callback(signal.signal, signal.SIGWINCH, usual)
            undo.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.default_int_handler))
            yield

    def _resize(self) -> None:
        self.remote.resize(self._size())


def _show(stream: int, data: bytes) -> None:
    file = sys.stdout if stream == STDOUT else sys.stderr
    file.buffer.write(data)
    file.flush()

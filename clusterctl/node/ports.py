"""A node's end of a connection that `--port` forwards. `interactive/ports.py` tells the whole story."""

import contextlib
import socket

from clusterctl.base import system
from clusterctl.node.channel import TerminalBuffer
from clusterctl.protocol.stored import STDOUT, Error
from clusterctl.protocol.terminal import TerminalOutput
from clusterctl.transport.loop import EventLoop

# On loopback, only a server whose queue of new connections is full takes any time.
_CONNECT_SECONDS = 10.0
_BROKEN = Error("unavailable", "ClusterUnavailable", "the server has dropped the connection", "task")


def connect(port: int) -> socket.socket:
    """Connect to a port on this machine's loopback. This blocks."""
    try:
        return socket.create_connection(("127.0.0.1", port), _CONNECT_SECONDS)
    except ConnectionRefusedError:
        with contextlib.suppress(OSError):  # Some servers take `localhost` to mean only this.
            return socket.create_connection(("::1", port), _CONNECT_SECONDS)
        raise


class ServerConnection(TerminalBuffer):
    """A connection to a task's server. An empty piece says that the server will send no more."""

    def __init__(self, loop: EventLoop, server: socket.socket) -> None:
        super().__init__(loop)
        server.setblocking(False)
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._server = server
        self._is_broken = False
        self._input = self._outputs[STDOUT] = server.fileno()
        self._listen()

    @property
    def has_ended(self) -> bool:
        return self._is_broken

    @property
    def error(self) -> Error | None:
        return _BROKEN if self._is_broken else None

    def type(self, offset: int, data: bytes, eof: bool) -> bool:
        try:
            if not self._is_broken:
                return super().type(offset, data, eof)
        except OSError:  # What the server sent before it hung up is still to be shown.
            self._is_broken = True
        return False

    def close(self) -> None:
        if self._outputs:
            self._loop.ignore(self._server.fileno())
        if self._input is None:
            self._server.close()
        else:
            system.reset_connection(self._server)
        self.pieces.clear()
        super().close()

    def _end_input(self, descriptor: int) -> None:
        self._server.shutdown(socket.SHUT_WR)
        self._input = None

    def _on_output_ended(self, stream: int, cause: OSError | None) -> None:
        self._loop.ignore(self._outputs.pop(stream))
        if cause:
            self._is_broken = True
        elif not self._is_broken:  # After a reset, a read gives what looks like a proper end.
            self.pieces.append(TerminalOutput(stream, b""))

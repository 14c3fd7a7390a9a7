"""A daemon holds one end of a wire (`base/wire.py`), and passes whole messages between it and a link, unread."""

import contextlib
import socket
from collections.abc import Callable

from clusterctl.base.limits import MIB
from clusterctl.base.wire import whole_messages, widen
from clusterctl.transport.loop import EventLoop


class RelayedWire:
    """One end of a wire, which never blocks. `on_data` gets what arrives, and no bytes once the other end has gone."""

    def __init__(self, loop: EventLoop, connected: socket.socket, on_data: Callable[[bytes], object]) -> None:
        self._loop = loop
        self._socket = connected
        self._writer = connected.dup()  # The loop watches a descriptor in only one way.
        self._on_data = on_data
        self._received = bytearray()
        self._unsent = bytearray()
        self._is_ending = False
        connected.setblocking(False)
        widen(connected)
        loop.watch(connected.fileno(), self._read)

    def send(self, data: bytes) -> None:
        """Send data, or with none close the wire once all is sent."""
        if self._writer.fileno() >= 0:
            self._unsent += data
            self._is_ending |= not data
            self._write()

    def close(self) -> None:
        for end in (self._socket, self._writer):
            self._loop.ignore(end.fileno())
            end.close()

    def _write(self) -> None:
        try:
            del self._unsent[: self._writer.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # The reading side will find that out.
            self._unsent.clear()
        if self._unsent:
            self._loop.watch(self._writer.fileno(), self._write, writable=True)
        elif self._is_ending:
            self.close()
        else:
            self._loop.ignore(self._writer.fileno())

    def _read(self) -> None:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._socket.recv(MIB // 4)
        self._received += data
        if size := whole_messages(self._received):
            whole = bytes(memoryview(self._received)[:size])
            del self._received[:size]
            self._on_data(whole)
        if not data:
            self.close()
            self._on_data(b"")

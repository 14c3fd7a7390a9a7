"""The bytes that pass between a client and some descriptors on a node, for a terminal or a forwarded connection."""

import contextlib
import functools
import os
import time

from clusterctl.base.limits import KIB
from clusterctl.node.attempts import LocalAttempt
from clusterctl.protocol.stored import Error
from clusterctl.protocol.terminal import TerminalOutput
from clusterctl.transport.loop import EventLoop

# Past this much that the client has yet to take, the program is held up.
_UNSHOWN_BYTES = 256 * KIB


class TerminalBuffer:
    """Counts what a program has taken, and keeps what it has written until the client has that.

    A subclass opens the descriptors, and says what the end of each direction means.
    """

    def __init__(self, loop: EventLoop) -> None:
        self.attempt: LocalAttempt | None = None  # Closing the channel kills this.
        self.asked = time.monotonic()
        self.taken = 0
        self.pieces: list[TerminalOutput] = []
        self._shown = 0
        self._loop = loop
        self._descriptors: list[int] = []
        self._input: int | None = None
        self._outputs: dict[int, int] = {}

    @property
    def has_ended(self) -> bool:
        raise NotImplementedError

    @property
    def error(self) -> Error | None:
        raise NotImplementedError

    def type(self, offset: int, data: bytes, eof: bool) -> bool:
        """Pass on as much as the program has room for, and say whether that was all."""
        if self._input is None or offset > self.taken:
            return True
        with contextlib.suppress(BlockingIOError):
            self.taken += os.write(self._input, data[self.taken - offset :])
        if (is_all := self.taken >= offset + len(data)) and eof:
            self._end_input(self._input)
        return is_all

    def forget(self, shown: int) -> None:
        """Drop the pieces that the client has had."""
        del self.pieces[: max(0, shown - self._shown)]
        self._shown = max(shown, self._shown)
        self._listen()

    def drain(self) -> bool:
        """Read what a program that has ended wrote last, and say whether that was all."""
        while self._has_room():
            were_read = [self._read(stream) for stream in list(self._outputs)]
            if not any(were_read):
                return True
        return False

    def close(self) -> None:
        for descriptor in self._descriptors:
            self._loop.ignore(descriptor)
            os.close(descriptor)
        self._descriptors, self._outputs, self._input = [], {}, None

    def _end_input(self, descriptor: int) -> None:
        raise NotImplementedError

    def _on_output_ended(self, stream: int, cause: OSError | None) -> None:
        self._loop.ignore(self._outputs[stream])

    def _has_room(self) -> bool:
        return sum(len(piece.data) for piece in self.pieces) < _UNSHOWN_BYTES

    def _listen(self) -> None:
        for stream, descriptor in self._outputs.items():
            if self._has_room():
                self._loop.watch(descriptor, functools.partial(self._read, stream))
            else:
                self._loop.ignore(descriptor)

    def _read(self, stream: int) -> bool:
        try:
            data = os.read(self._outputs[stream], 64 * KIB)
        except BlockingIOError:
            return False
        except OSError as cause:  # A terminal has been hung up, or a connection reset.
            self._on_output_ended(stream, cause)
            return False
        if data:
            self.pieces.append(TerminalOutput(stream, data))
            self._listen()
        else:
            self._on_output_ended(stream, None)
        return bool(data)

"""A node keeps the far end of each `exec`, `shell` and `debug`: a pseudo-terminal or three pipes, and what they show.

A runner finds a terminal's three streams by their paths, which are named pipes or links to the pseudo-terminal.
"""

import contextlib
import functools
import os
import termios
import time
from collections.abc import Sequence
from pathlib import Path

from clusterctl.base import attempts
from clusterctl.base.files import private_folder, remove
from clusterctl.base.limits import KIB, RECONNECT_SECONDS
from clusterctl.data.blobs import checked
from clusterctl.node.attempts import LocalAttempt
from clusterctl.node.controller import NodeController
from clusterctl.node.runner_process import open_pipe
from clusterctl.protocol.answers import host_trouble
from clusterctl.protocol.node import Abort
from clusterctl.protocol.stored import STDERR, STDOUT, Error
from clusterctl.protocol.terminal import Exchange, Exchanged, Shown
from clusterctl.transport.coroutines import Coroutine, node_fault, until
from clusterctl.transport.loop import EventLoop

# Past this much that the client has yet to take, the program is held up.
_UNSHOWN_BYTES = 256 * KIB
_WAIT_SECONDS = 1.0
_CLOSED = Error("cancelled", "Cancelled", "its terminal was closed", "client")
_GONE = Error("unavailable", "ClusterUnavailable", "the node has closed the terminal, or was restarted", "node")


class Terminal:
    """This is one terminal, which is a pseudo-terminal if it is given a size."""

    def __init__(self, loop: EventLoop, paths: Sequence[Path], size: Sequence[int]) -> None:
        self.attempt: LocalAttempt | None = None
        self.asked = time.monotonic()
        self.taken = 0
        self.pieces: list[Shown] = []
        self._shown = 0
        self._loop = loop
        self._paths = paths
        self._descriptors: list[int] = []
        self._outputs: dict[int, int] = {}
        self._is_pty = bool(size)
        try:
            self._input: int | None = self._open_pty(size) if size else self._open_pipes()
        except OSError:
            self.close()
            raise
        self._listen()

    def _open_pty(self, size: Sequence[int]) -> int:
        master, slave = os.openpty()
        self._descriptors += master, slave
        for path in self._paths:
            os.symlink(os.ttyname(slave), private_folder(path.parent) / path.name)
        os.set_blocking(master, False)
        self._outputs[STDOUT] = master
        self.resize(size)
        return master

    def _open_pipes(self) -> int:
        self._descriptors.append(writer := open_pipe(self._paths[0]))
        # What is in a pipe stays there after its writer has closed it only if somebody else has it open.
        self._descriptors.append(os.open(self._paths[0], os.O_RDONLY | os.O_NONBLOCK))
        for stream in STDOUT, STDERR:
            self._outputs[stream] = open_pipe(self._paths[stream])
            self._descriptors.append(self._outputs[stream])
        return writer

    @property
    def has_ended(self) -> bool:
        return bool(self.attempt and self.attempt.outcome)

    def resize(self, size: Sequence[int]) -> None:
        if self._is_pty and self._outputs and len(size) == 2:
            termios.tcsetwinsize(self._outputs[STDOUT], (size[0], size[1]))

    def type(self, offset: int, data: bytes, eof: bool) -> bool:
        """Pass on as much as the program has room for, and say whether that was all."""
        if self._input is None or offset > self.taken:
            return True
        with contextlib.suppress(BlockingIOError):
            self.taken += os.write(self._input, data[self.taken - offset :])
        if (is_all := self.taken >= offset + len(data)) and eof and not self._is_pty:
            self._descriptors.remove(self._input)
            os.close(self._input)
            self._input = None
        return is_all

    def repeat_eof(self) -> None:
        """Let a program go on that has opened /dev/stdin after its end, since that waits for a writer."""
        if self._input is None and self._outputs:
            with contextlib.suppress(OSError):
                os.close(os.open(self._paths[0], os.O_WRONLY | os.O_NONBLOCK))

    def forget(self, shown: int) -> None:
        """Drop the pieces that the client has had."""
        del self.pieces[: max(0, shown - self._shown)]
        self._shown = max(shown, self._shown)
        self._listen()

    def drain(self) -> bool:
        """Read what a program that has ended wrote last, and say whether that was all."""
        while self._has_room():
            if not any([self._read(stream) for stream in self._outputs]):  # noqa: C419
                return True
        return False

    def close(self) -> None:
        for descriptor in self._descriptors:
            self._loop.ignore(descriptor)
            os.close(descriptor)
        self._descriptors, self._outputs, self._input = [], {}, None
        for path in self._paths:
            remove(path)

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
        except OSError:  # The program's session has ended, which hangs up its terminal.
            data = b""
        if data:
            self.pieces.append(Shown(stream, data))
            self._listen()
        else:
            self._loop.ignore(self._outputs[stream])
        return bool(data)


class Terminals:
    """A terminal lasts until its client closes it, or has not asked about it for a while."""

    def __init__(self, loop: EventLoop, node: str, controller: NodeController):
        self._loop = loop
        self._node = node
        self._controller = controller
        self._terminals: dict[str, Terminal] = {}
        controller.questions[Exchange] = self._exchange
        controller.on_terminal_attempt = self._on_attempt

    def tick(self, now: float) -> None:
        for id, terminal in list(self._terminals.items()):
            terminal.repeat_eof()
            if now - terminal.asked > RECONNECT_SECONDS:
                self._kill(terminal)
                self._terminals.pop(id).close()

    def _exchange(self, exchange: Exchange) -> Coroutine[Exchanged]:
        try:
            terminal = self._terminals.get(exchange.terminal) or self._open(exchange)
            return (yield from self._serve(terminal, exchange)) if terminal else _failure(_GONE)
        except (OSError, termios.error) as error:
            return _failure(host_trouble("open a terminal", error))
        except Exception as error:
            return _failure(node_fault("serve the terminal", error))

    def _open(self, exchange: Exchange) -> Terminal | None:
        if exchange.opening is None:
            return None
        paths = [Path(path) for path in attempts.terminal_paths(self._node, checked(exchange.terminal))]
        terminal = self._terminals[exchange.terminal] = Terminal(self._loop, paths, exchange.size)
        spec, payload, run = exchange.opening
        if spec:
            self._controller.start_alone(spec, payload, run)
        return terminal

    def _serve(self, terminal: Terminal, exchange: Exchange) -> Coroutine[Exchanged]:
        terminal.asked = time.monotonic()
        if exchange.close:
            self._kill(terminal)
            yield from until(lambda: terminal.has_ended or not terminal.attempt, _WAIT_SECONDS)
            if terminal.has_ended or not terminal.attempt:
                terminal.close()
                return Exchanged(ended=True)
            return Exchanged()
        if exchange.shown < 0:
            terminal.resize(exchange.size)
            yield from until(lambda: terminal.type(exchange.offset, exchange.typed, exchange.eof), _WAIT_SECONDS)
            return Exchanged(terminal.taken)
        terminal.forget(exchange.shown)
        yield from until(lambda: terminal.pieces or terminal.has_ended, _WAIT_SECONDS)
        outcome = terminal.attempt.outcome if terminal.attempt else None
        ended, started = outcome is not None and terminal.drain(), terminal.attempt is not None
        return Exchanged(terminal.taken, list(terminal.pieces), started, ended, outcome.error if outcome else None)

    def _on_attempt(self, attempt: LocalAttempt) -> None:
        if terminal := self._terminals.get(attempt.spec.terminal):
            terminal.attempt = attempt

    def _kill(self, terminal: Terminal) -> None:
        if terminal.attempt and not terminal.has_ended:
            self._controller.abort(Abort(terminal.attempt.id, _CLOSED))


def _failure(error: Error) -> Exchanged:
    return Exchanged(ended=True, error=error)

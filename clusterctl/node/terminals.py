"""A node keeps the far end of each `exec`, `shell` and `debug`: a pseudo-terminal or three pipes, and what they show.

The client polls a terminal through the head, and says in each `Exchange` how much it has typed and shown. A stream
through the head would break with it, but this way the head can be restarted meanwhile. What runs in a terminal is an
ordinary attempt: outside any job for `exec` and `shell`, and a job of one task for `debug`. So it gets its files,
packages and cleaning up by the usual path. A connection that `--port` forwards is a terminal whose far side is a socket
(`node/ports.py`).

A runner finds a terminal's three streams by their paths, which are named pipes or links to the pseudo-terminal.
"""

import contextlib
import os
import termios
import time
from collections.abc import Sequence
from pathlib import Path

from clusterctl.base import attempts, system
from clusterctl.base.files import private_folder, remove
from clusterctl.base.limits import RECONNECT_SECONDS
from clusterctl.data.blobs import checked
from clusterctl.node.attempts import LocalAttempt
from clusterctl.node.channel import TerminalBuffer
from clusterctl.node.controller import NodeController
from clusterctl.node.ports import ServerConnection, connect
from clusterctl.node.runner_process import open_pipe
from clusterctl.protocol.answers import Ok, RequestError, host_trouble, unavailable
from clusterctl.protocol.node import Abort
from clusterctl.protocol.stored import STDERR, STDOUT, Error
from clusterctl.protocol.terminal import Exchange, Exchanged, GetNetwork, Opening
from clusterctl.transport.coroutines import Coroutine, node_fault, run_in_thread, until
from clusterctl.transport.loop import EventLoop

_WAIT_SECONDS = 1.0
_CLOSED = Error("cancelled", "Cancelled", "its terminal was closed", "client")
_GONE = Error("unavailable", "ClusterUnavailable", "the node has closed the terminal, or was restarted", "node")


class Terminal(TerminalBuffer):
    """One terminal: a pseudo-terminal if it is given a size, and otherwise three pipes."""

    def __init__(self, loop: EventLoop, paths: Sequence[Path], size: Sequence[int]) -> None:
        super().__init__(loop)
        self._paths = paths
        self._is_pty = bool(size)
        try:
            self._input = self._open_pty(size) if size else self._open_pipes()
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

    @property
    def error(self) -> Error | None:
        return self.attempt.outcome.error if self.attempt and self.attempt.outcome else None

    def resize(self, size: Sequence[int]) -> None:
        if self._is_pty and self._outputs and len(size) == 2:
            termios.tcsetwinsize(self._outputs[STDOUT], (size[0], size[1]))

    def repeat_eof(self) -> None:
        """Let a program go on that has opened /dev/stdin after its end, since that waits for a writer."""
        if self._input is None and self._outputs:
            with contextlib.suppress(OSError):
                os.close(os.open(self._paths[0], os.O_WRONLY | os.O_NONBLOCK))

    def close(self) -> None:
        super().close()
        for path in self._paths:
            remove(path)

    def _end_input(self, descriptor: int) -> None:
        if not self._is_pty:
            self._descriptors.remove(descriptor)
            os.close(descriptor)
            self._input = None


class Terminals:
    """A node's terminals and forwarded connections. Each lasts until its client closes it, or stops asking."""

    def __init__(self, loop: EventLoop, node: str, controller: NodeController):
        self._loop = loop
        self._node = node
        self._controller = controller
        self._terminals: dict[str, TerminalBuffer] = {}
        controller.questions[Exchange] = self._exchange
        controller.questions[GetNetwork] = lambda _: Ok(system.network_id())
        controller.on_terminal_attempt = self._on_attempt

    def tick(self, now: float) -> None:
        for id, terminal in list(self._terminals.items()):
            if isinstance(terminal, Terminal):
                terminal.repeat_eof()
            if now - terminal.asked > RECONNECT_SECONDS:
                self._kill(terminal)
                self._terminals.pop(id).close()

    def _exchange(self, exchange: Exchange) -> Coroutine[Exchanged]:
        try:
            if exchange.opening and exchange.opening.port and exchange.terminal not in self._terminals:
                yield from self._connect(exchange.terminal, exchange.opening)
            terminal = self._terminals.get(exchange.terminal) or self._open(exchange)
            return (yield from self._serve(terminal, exchange)) if terminal else _failure(_GONE)
        except RequestError as refusal:
            return _failure(refusal.error)
        except (OSError, termios.error) as error:
            return _failure(host_trouble("open a terminal", error))
        except Exception as error:
            return _failure(node_fault("serve the terminal", error))

    def _open(self, exchange: Exchange) -> Terminal | None:
        if exchange.opening is None:
            return None
        paths = [Path(path) for path in attempts.terminal_paths(self._node, checked(exchange.terminal))]
        terminal = self._terminals[exchange.terminal] = Terminal(self._loop, paths, exchange.size)
        spec, payload, run, _ = exchange.opening
        if spec:
            self._controller.start_alone(spec, payload, run)
        return terminal

    def _connect(self, id: str, opening: Opening) -> Coroutine[None]:
        if not self._controller.runner_of(opening.run):
            raise unavailable("the task is not running there")
        try:
            server = yield from run_in_thread(self._loop, lambda: connect(opening.port))
        except OSError as error:
            raise unavailable(f"nothing answers on port {opening.port}: {error.strerror or error}") from None
        if id in self._terminals:  # The question was repeated meanwhile.
            server.close()
        else:
            self._terminals[id] = ServerConnection(self._loop, server)

    def _serve(self, terminal: TerminalBuffer, exchange: Exchange) -> Coroutine[Exchanged]:
        terminal.asked = time.monotonic()
        if exchange.close:
            self._kill(terminal)
            yield from until(lambda: terminal.has_ended or not terminal.attempt, _WAIT_SECONDS)
            if terminal.has_ended or not terminal.attempt:
                terminal.close()
                return Exchanged(ended=True)
            return Exchanged()
        if exchange.shown < 0:  # The client is typing. It polls for output with other exchanges.
            if isinstance(terminal, Terminal):
                terminal.resize(exchange.size)
            yield from until(lambda: terminal.type(exchange.offset, exchange.typed, exchange.eof), _WAIT_SECONDS)
            return Exchanged(terminal.taken)
        terminal.forget(exchange.shown)
        yield from until(lambda: terminal.pieces or terminal.has_ended, _WAIT_SECONDS)
        ended, started = terminal.has_ended and terminal.drain(), terminal.attempt is not None
        return Exchanged(terminal.taken, list(terminal.pieces), started, ended, terminal.error)

    def _on_attempt(self, attempt: LocalAttempt) -> None:
        if terminal := self._terminals.get(attempt.spec.terminal):
            terminal.attempt = attempt

    def _kill(self, terminal: TerminalBuffer) -> None:
        if terminal.attempt and not terminal.has_ended:
            self._controller.abort(Abort(terminal.attempt.id, _CLOSED))


def _failure(error: Error) -> Exchanged:
    return Exchanged(ended=True, error=error)

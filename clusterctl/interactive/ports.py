"""`--port` makes a task's server reachable on this machine's loopback.

Each connection is relayed as a terminal is, with a socket at the node's end (`node/ports.py`). So it goes wherever the
cluster's own connections go, outlasts the head, and is closed to a client that has only a node's key. The head says
which attempt new connections lead to, and says so again when that changes (`head/ports.py`).

Listening from the start would be the obvious way, but the task may run on this very machine, where its server needs
the port itself. So a port that has the same number at both ends is held only while the task runs on another machine.
"""

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from clusterctl.base import system
from clusterctl.base.limits import KIB
from clusterctl.client.api import Client
from clusterctl.errors import InvalidRequest
from clusterctl.interactive.terminals import Events, RemoteTerminal
from clusterctl.protocol.codec import Message
from clusterctl.protocol.terminal import FindServer, FoundServer, Port
from clusterctl.transport.loop import EventLoop

LOOPBACK = "127.0.0.1"
# Further connections wait to be accepted. Each takes two descriptors, of which macOS gives a process 256.
_CONNECTIONS = 100
# Past this much that one side has yet to take, the other is held up.
_BUFFER_BYTES = 256 * KIB
# When the job is over, its servers' last answers have this long to arrive.
_LAST_ANSWER_SECONDS = 5.0
_TICK_SECONDS = 1.0


def listen(port: Port) -> socket.socket:
    """Take a port on this machine's loopback, or raise `InvalidRequest`."""
    try:
        listener = socket.create_server((LOOPBACK, port.local))
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        advice = f"Choose another for this end, as in --port {port.local % 50000 + 10000}:{port.remote}."
        raise InvalidRequest(f"--port: cannot listen on port {port.local} here: {cause}\n{advice}") from None
    listener.setblocking(False)
    return listener


@contextlib.contextmanager
def forwarding(client: Client, job: int, ports: Sequence[Port]) -> Iterator[None]:
    """Forward the ports to the job's first running task. Raise `InvalidRequest` at once if one of them is taken."""
    forwarder = Forwarder(client, job, ports)
    for port in ports:
        client.notify(f"http://{LOOPBACK}:{port.local} leads to port {port.remote} of job {job}'s first running task")
    thread = threading.Thread(target=forwarder.run, name="clusterctl ports", daemon=True)
    thread.start()
    patience = 0.0
    try:
        yield
        patience = _LAST_ANSWER_SECONDS
    finally:
        forwarder.stop(patience)
        thread.join()


class Forwarder:
    """Listens on the ports, and follows the job. Once `run` has a thread, others may only call `stop`."""

    def __init__(self, client: Client, job: int, ports: Sequence[Port]) -> None:
        self._client = client
        self._job = job
        self._ports = ports
        self._network = system.network_id()
        self._server = client.connection.ask(FindServer(job), FoundServer)
        self._listeners: dict[Port, socket.socket] = {}
        with contextlib.ExitStack() as undo:
            for port in ports:
                if port.local != port.remote or self._server.network != self._network:
                    self._listeners[port] = undo.enter_context(listen(port))
            undo.pop_all()
        self._loop = EventLoop()
        self._events = Events()
        self._relays: list[Relay] = []
        self._said: set[str] = set()
        self._deadline: float | None = None
        self._adjust_listeners()

    def run(self) -> None:
        self._follow()
        ticked = time.monotonic()
        try:
            while not self._is_over():
                self._loop.turn(_TICK_SECONDS)
                while not self._events.empty():
                    self._events.get()()
                if time.monotonic() - ticked > _TICK_SECONDS:
                    ticked = time.monotonic()
                    for relay in self._relays:
                        relay.remote.keep_open()
                self._step_relays()
                self._adjust_listeners()
        finally:
            for relay in self._relays:
                relay.close()
            for listener in self._listeners.values():
                listener.close()
            self._loop.close()

    def stop(self, patience: float) -> None:
        """Take no more connections, and end within that many seconds."""
        self._deadline = time.monotonic() + patience
        self._loop.wake()

    def _is_over(self) -> bool:
        if self._deadline is None:
            return False
        return time.monotonic() >= self._deadline or all(relay.has_answered for relay in self._relays)

    def _follow(self) -> None:
        def on_answer(answer: Message) -> None:
            if isinstance(answer, FoundServer):  # Otherwise the cluster is lost, which the command will report.
                self._server = answer
                self._follow()

        question = FindServer(self._job, self._server.run)
        self._client.connection.request(question, lambda answer: self._loop.soon(lambda: on_answer(answer)))

    def _adjust_listeners(self) -> None:
        is_elsewhere = bool(self._server.run) and self._server.network != self._network
        for port in self._ports:
            is_wanted = self._deadline is None and (port.local != port.remote or is_elsewhere)
            if is_wanted and port not in self._listeners:
                try:
                    self._listeners[port] = listen(port)
                except InvalidRequest as error:
                    self._say_once(str(error))
            elif not is_wanted and port in self._listeners:
                self._loop.ignore(self._listeners[port].fileno())
                self._listeners.pop(port).close()
        for port, listener in self._listeners.items():
            if len(self._relays) < _CONNECTIONS:
                self._loop.watch(listener.fileno(), functools.partial(self._accept, port))
            else:
                self._loop.ignore(listener.fileno())

    def _accept(self, port: Port) -> None:
        try:
            local, _ = self._listeners[port].accept()
        except OSError:  # Whoever connected has given up already.
            return
        if not self._server.run:
            self._say_once(f"--port: job {self._job} has no running task to connect to")
            system.reset_connection(local)
            return
        terminal = functools.partial(RemoteTerminal, self._client.connection, self._events, self._server.node)
        self._relays.append(relay := Relay(self._loop, local, terminal))
        relay.remote.connect(self._server.run, port.remote)

    def _step_relays(self) -> None:
        for relay in list(self._relays):
            if not relay.step():
                if relay.remote.error and not relay.remote.started:
                    self._say_once(f"--port: {relay.remote.node}: {relay.remote.error.message}")
                self._relays.remove(relay)
                relay.close()

    def _say_once(self, text: str) -> None:
        """A browser tries again and again."""
        if text not in self._said:
            self._said.add(text)
            self._client.notify(text)


class Relay:
    """One connection. Each direction ends by itself, and a failure resets it, so that no part passes for the whole."""

    def __init__(self, loop: EventLoop, local: socket.socket, terminal: Callable[..., RemoteTerminal]) -> None:
        local.setblocking(False)
        with contextlib.suppress(OSError):  # macOS refuses this for a connection that has been reset.
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.remote = terminal(self._on_shown, wake=loop.wake)
        self.has_answered = False  # All that the server will ever send has been passed on.
        self._loop = loop
        self._reader, self._writer = local, local.dup()  # The loop watches a descriptor for only one thing.
        self._unwritten = bytearray()
        self._local_has_ended = self._server_has_ended = self._is_broken = False

    def step(self) -> bool:
        """Wait for whatever there is now room for, and say whether the connection goes on."""
        remote = self.remote
        if self._server_has_ended and not (self._unwritten or self.has_answered):
            self.has_answered = True
            with contextlib.suppress(OSError):
                self._writer.shutdown(socket.SHUT_WR)
        if self._is_broken or (remote.ended and not self._unwritten) or (self.has_answered and remote.has_sent_all):
            return False
        remote.hold(len(self._unwritten) >= _BUFFER_BYTES)
        if self._local_has_ended or len(remote.unsent) >= _BUFFER_BYTES:
            self._loop.ignore(self._reader.fileno())
        else:
            self._loop.watch(self._reader.fileno(), self._read)
        if self._unwritten:
            self._loop.watch(self._writer.fileno(), self._write, writable=True)
        else:
            self._loop.ignore(self._writer.fileno())
        return True

    def close(self) -> None:
        self._loop.ignore(self._reader.fileno())
        self._loop.ignore(self._writer.fileno())
        self._writer.close()
        if self.has_answered:
            self._reader.close()
        else:
            system.reset_connection(self._reader)
        self.remote.abandon()

    def _on_shown(self, _: int, data: bytes) -> None:
        self._unwritten += data
        self._server_has_ended |= not data

    def _read(self) -> None:
        try:
            data = self._reader.recv(_BUFFER_BYTES)
        except BlockingIOError:
            return
        except OSError:
            self._is_broken = True
            return
        self._local_has_ended = not data
        self.remote.type(data)

    def _write(self) -> None:
        try:
            del self._unwritten[: self._writer.send(self._unwritten)]
        except BlockingIOError:
            pass
        except OSError:
            self._is_broken = True

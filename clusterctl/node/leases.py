"""A node on a host passes messages between its leased runners and the head (`protocol/leases.py`).

A result must not reach the client before the files that its call wrote. So what a runner says waits until the job's
copy is in step with the folder at home. If that fails, the wire is cut, and the calls run again as ordinary attempts,
which can say why. A call on a resident value must not run again, so its runner is told why (`Distrust`).
"""

import contextlib
import os
import socket
import struct
from collections import deque

from clusterctl.base import system
from clusterctl.node.attempts import LocalAttempt
from clusterctl.node.copies import FileIO
from clusterctl.protocol.answers import RequestError
from clusterctl.protocol.leases import RELAY_PREFIX, Relayed
from clusterctl.transport.coroutines import Coroutine, Coroutines
from clusterctl.transport.relay import RelayedWire

_CREDENTIALS = struct.Struct("iII")
# A leased runner idles while its batch travels. A host further away than this is better fed by the head's queues.
_NEAR_SECONDS = 0.005


def can_lease(io: FileIO) -> bool:
    return not io.remote or (system.LINUX and io.link.round_trip < _NEAR_SECONDS)


class HostLease:
    """The relay for one lease. Its runner dials `address`, an abstract socket, which only Linux has."""

    def __init__(self, io: FileIO, coroutines: Coroutines, attempt: LocalAttempt) -> None:
        self.address = RELAY_PREFIX + os.urandom(16).hex().encode()
        self.attempt = attempt
        self.is_over = False
        self._io = io
        self._coroutines = coroutines
        self._listener = socket.socket(socket.AF_UNIX)
        self._wire: RelayedWire | None = None
        self._held: deque[bytes] = deque()
        try:
            self._listener.bind(self.address)
            self._listener.listen()
        except OSError:
            self.cut()
        else:
            io.loop.watch(self._listener.fileno(), self._accept)

    def on_relayed(self, data: bytes) -> None:
        if self._wire:
            self._wire.send(data)
        if not data:
            self.is_over = True

    def cut(self) -> None:
        """End it at both ends."""
        self._stop_listening()
        if self._wire:
            self._wire.close()
        self._pass_on(b"")

    def tick(self, is_under_way: bool) -> None:
        """Cut it if its attempt has ended without ever having had a runner."""
        if not (is_under_way or self._wire):
            self.cut()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connected = self._listener.accept()[0]
            peer = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] != os.getuid():
                connected.close()
                return
            self._wire = RelayedWire(self._io.loop, connected, self._on_data)
        self._stop_listening()
        # The runner works in a copy, but the client does not know that, and so is not watching its folder.
        is_unwatched = self.attempt.directory.copy and not self.attempt.spec.environment.data
        if is_unwatched or not self._wire:
            self.cut()

    def _on_data(self, data: bytes) -> None:
        copy = self.attempt.directory.copy
        if self._held or (copy and not copy.is_in_step()):
            if not self._held:
                self._coroutines.start(self._land())
            self._held.append(data)
        else:
            self._pass_on(data)

    def _land(self) -> Coroutine[None]:
        copy = self.attempt.directory.copy
        while copy and (covered := len(self._held)):
            try:
                yield from copy.send_all()
            except RequestError as refusal:
                self.attempt.distrust(refusal.error)
            for _ in range(covered):
                self._pass_on(self._held.popleft())

    def _pass_on(self, data: bytes) -> None:
        runner = self.attempt.runner
        unfetched = runner and runner.tracer and runner.tracer.failure  # A call may have taken it for a missing file.
        if data and (unfetched or self.attempt.doubt):
            self.cut()
        elif not self.is_over:
            self.is_over = not data
            self._io.link.send(Relayed(self.attempt.id, data))

    def _stop_listening(self) -> None:
        self._io.loop.ignore(self._listener.fileno())
        self._listener.close()

"""Lets one client at a time hold leases, and recalls them before the head acts on calls that it may not know of."""

import functools
import math
import socket

from clusterctl.base.limits import TICK_SECONDS
from clusterctl.core.rows import DEAD
from clusterctl.core.scheduler import Scheduler
from clusterctl.head.sessions import PeerSession, Sessions
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.leases import Granted, Lease, Recall, Relayed
from clusterctl.protocol.node import Assign
from clusterctl.transport.coroutines import Clock, Coroutine, until
from clusterctl.transport.loop import EventLoop
from clusterctl.transport.relay import RelayedWire

# A client that is stopped, or in a call that holds its GIL, keeps other people's commands waiting for this long.
_RECALL_SECONDS = 1.0


class Leaseholder:
    """A client is the holder from its question until it says that it has relinquished (`core/leases.py`)."""

    def __init__(self, core: Scheduler, sessions: Sessions, clock: Clock) -> None:
        self._core = core
        self._sessions = sessions
        self._clock = clock
        self._holders: dict[PeerSession, float] = {}  # When each was recalled, or infinity if it has not been.

    def grant(self, session: PeerSession, request: Lease) -> Coroutine[Granted]:
        """Wait while the client's earlier calls are getting done, since their workers are the ones to lease."""

        def unsettled() -> int:
            job = self._core.view.job(session.job)
            return job.unsettled if job else 0

        is_alone = not any(self._is_there(each) for each in self._holders if each is not session)
        self._holders.setdefault(session, math.inf)  # It asks once for each resident value, and may have been recalled.
        if not (is_alone and job_of(request.spec) == session.job and self._core.may_lease(session.job)):
            return Granted(0)
        before = math.inf
        while 0 < unsettled() < before:
            before = unsettled()
            yield from until(lambda: not unsettled(), TICK_SECONDS, self._clock)
        is_wanted = self._holders.get(session) == math.inf
        return self._core.grant(request) if is_wanted else Granted(0)

    def on_relinquished(self, session: PeerSession) -> None:
        self._holders.pop(session, None)

    def recall(self, asker: PeerSession) -> Coroutine[None]:
        """Return once the head knows of all the calls that have been submitted so far."""
        for session in list(self._holders):
            self._recall(session)
            while self._is_there(session) and (recalled := self._holders.get(session, math.inf)) < math.inf:
                if session is not asker and self._clock() > recalled + _RECALL_SECONDS:
                    break
                yield

    def tick(self) -> None:
        self._holders = {session: when for session, when in self._holders.items() if self._is_there(session)}
        for session in self._holders:
            if not self._core.may_lease(session.job):
                self._recall(session)

    def _is_there(self, session: PeerSession) -> bool:
        """The job of a client that was killed ends long before its session does."""
        job = self._core.view.job(session.job)
        return session.open and job is not None and job.open

    def _recall(self, session: PeerSession) -> None:
        if self._holders.get(session) == math.inf:
            self._holders[session] = self._clock()
            self._sessions.send(session, Recall())


class _HostRunner:
    def __init__(self, session: PeerSession, address: bytes) -> None:
        self.session = session
        self.address = address
        self.wire: RelayedWire | None = None


class LeaseRelay:
    """The head dials the client for each leased runner on a host. That lasts only as long as the node's connection."""

    def __init__(self, core: Scheduler, sessions: Sessions, loop: EventLoop) -> None:
        self._view = core.view
        self._sessions = sessions
        self._loop = loop
        self._runners: dict[int, _HostRunner] = {}  # By run.

    def expect(self, node: str, assign: Assign) -> None:
        if (session := self._sessions.peers.get(node)) and self._view.node(node).remote:
            self._runners[assign.runs[0].id] = _HostRunner(session, assign.lease)

    def on_relayed(self, relayed: Relayed, node: str) -> None:
        runner = self._runners.get(relayed.run)
        if runner is None or runner.session.node != node:
            return
        try:
            runner.wire = runner.wire or self._dial(relayed.run, runner.address)
        except OSError:
            self._to_node(relayed.run, b"")
            return
        runner.wire.send(relayed.data)
        if not relayed.data:
            del self._runners[relayed.run]

    def tick(self) -> None:
        for run, runner in list(self._runners.items()):
            if not runner.session.open or self._view.liveness(runner.session.node) == DEAD:
                del self._runners[run]
                if runner.wire:
                    runner.wire.send(b"")

    def _dial(self, run: int, address: bytes) -> RelayedWire:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(address)
            return RelayedWire(self._loop, connection.dup(), functools.partial(self._to_node, run))

    def _to_node(self, run: int, data: bytes) -> None:
        if runner := self._runners.get(run):
            self._sessions.send(runner.session, Relayed(run, data))
            if not data:
                del self._runners[run]

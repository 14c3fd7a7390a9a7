"""Nodes and workers, as the head knows them."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from clusterctl.core.rows import NodeRow
from clusterctl.core.tasks import Task
from clusterctl.protocol.messages import Assign, Health, Peer

STARTING, HEALTHY, SUSPECT, DEAD = "starting", "healthy", "suspect", "dead"
DRAINING, QUARANTINED = "draining", "quarantined"
LOADS_KEPT = 16


class Worker:
    def __init__(self, index: int, node: Node) -> None:
        self.index = index
        self.node = node
        self.queue: deque[Task] = deque()  # The first is running, and the rest were sent ahead.
        self.serving: Task | None = None  # A wide task that runs on another worker.
        self.draft: Assign | None = None  # This turn's message, which further runs can join.
        self.streams = 0


class Node:
    def __init__(self, row: NodeRow, now: float) -> None:
        self.name = row.name
        self.remote = row.remote
        self.incarnation = row.incarnation
        self.restarts = row.restarts
        self.machine = row.machine
        self.workers = [Worker(index, self) for index in row.indexes]

        # Whether it is there, and apart from that whether it is wanted.
        self.liveness = STARTING
        self.reason = ""
        self.since = self.heard = now
        self.quarantine = row.quarantine
        self.draining = ""
        self.connection = 0
        self.past_incarnations: deque[int] = deque(maxlen=16)
        self.succeeded = 0.0
        self.strikes = 0

        self.idle = dict.fromkeys(reversed(self.workers))  # The last is used first, since its runner is warm.
        self.taken_gpus: set[str] = set()
        self.filled_gpus: Sequence[str] = ()
        self.taken_memory = 0
        self.shelf: int | None = None  # Where `Vacancies` has it.

        self.pids: Sequence[int | None] = ()
        self.health: Health | None = None
        self.loads: deque[float] = deque(maxlen=LOADS_KEPT)

    @property
    def state(self) -> str:
        if self.liveness != HEALTHY:
            return self.liveness
        return DRAINING if self.draining else QUARANTINED if self.quarantine else HEALTHY

    @property
    def peer(self) -> Peer:
        return Peer(self.name, self.machine.address if self.machine else "")

    def free_gpus(self) -> list[str]:
        gpus = self.machine.gpus if self.machine else ()
        return [gpu for gpu in gpus if gpu not in self.taken_gpus and gpu not in self.filled_gpus]

    def tasks(self) -> list[Task]:
        return [task for worker in self.workers for task in worker.queue]

    def row(self) -> NodeRow:
        indexes = [worker.index for worker in self.workers]
        return NodeRow(self.name, self.remote, indexes, self.incarnation, self.restarts, self.quarantine, self.machine)

"""Tasks that are ready to run, queued by what they need, so that placement looks only at the first of each lane."""

from __future__ import annotations

import heapq
from collections import deque
from typing import NamedTuple

from clusterctl.base.limits import GIB
from clusterctl.core.model import DEAD, HEALTHY, QUARANTINED, Node, State, Task
from clusterctl.protocol.model import Error


class Requirements(NamedTuple):
    cpus: int
    gpus: int
    memory: int
    python: str
    job: int = 0  # One that limits how many of its tasks run at once.
    node: str | None = None
    worker: int | None = None
    among: frozenset[int] | None = None  # The workers that its per-worker inputs exist on.
    devices: tuple[str, ...] = ()  # The GPUs that its resident input's runner has.
    avoid: str = ""  # Where its last attempt failed.
    ranks: tuple[int | str, ...] = ()

    def shortfall(self, node: Node, times: int = 1) -> str:
        """Why that node could not take such tasks even if it were idle; empty if it could."""
        machine = node.machine
        if machine is None:
            return ""
        if self.cpus * times > len(node.workers):
            return f"needs {self.cpus * times} CPUs, and {node.name} has {len(node.workers)}"
        if self.gpus * times > len(machine.gpus):
            return f"needs {self.gpus * times} GPU(s), and {node.name} has {len(machine.gpus)}"
        if self.memory * times > machine.memory:
            wanted, there = self.memory * times / GIB, machine.memory / GIB
            return f"needs {wanted:.1f} GiB of memory, and {node.name} has {there:.1f} GiB"
        if self.python and self.python != machine.python:
            return f"comes from Python {self.python}, and {node.name} has Python {machine.python}"
        if self.among is not None and not any(worker.index in self.among for worker in node.workers):
            return f"takes a per-worker value that no worker of {node.name} has"
        return ""


class ReadyQueue:
    def __init__(self, needs: Requirements, home: str) -> None:
        self.needs = needs
        self.home = home  # The node that it is pinned to, if any.
        self.claim: Node | None = None  # The node being cleared for its first task, if that is wide.
        self._line: deque[Task] = deque()  # Most tasks arrive in order...
        self._heap: list[tuple[int, Task]] = []  # ...and these did not.

    def push(self, task: Task) -> None:
        task.lane = self
        if not self._line or self._line[-1].rank < task.rank:
            self._line.append(task)
        else:
            heapq.heappush(self._heap, (task.rank, task))

    def first(self) -> Task | None:
        line, heap = self._line, self._heap
        while line and line[0].lane is not self:  # A task leaves its lane by forgetting it.
            line.popleft()
        while heap and heap[0][1].lane is not self:
            heapq.heappop(heap)
        if heap and not (line and line[0].rank < heap[0][0]):
            return heap[0][1]
        return line[0] if line else None

    def tasks(self) -> list[Task]:
        return [task for task in (*self._line, *(task for _, task in self._heap)) if task.lane is self]


class ReadyQueues:
    def __init__(self, state: State) -> None:
        self._state = state
        self._lanes: dict[Requirements, ReadyQueue] = {}
        self._by_home: dict[str, dict[ReadyQueue, None]] = {}
        self.stirred: dict[str, None] = {}  # Nodes whose pinned lanes may be able to move.

    def push(self, task: Task, needs: Requirements) -> Error | None:
        """Queue a task, or say why it could never run."""
        lane = self._lanes.get(needs)
        if lane is None:
            if refusal := self.refusal(needs):
                return refusal
            home = self.node_of(needs.node if needs.worker is None else needs.worker)
            lane = self._lanes[needs] = ReadyQueue(needs, home.name if home else "")
            self._by_home.setdefault(lane.home, {})[lane] = None
        lane.push(task)
        if lane.home:
            self.stirred[lane.home] = None
        return None

    def awake(self) -> list[tuple[int, int, ReadyQueue]]:
        """Each lane that might be able to move, after the rank of its first task and a number to break ties."""
        awake: list[tuple[int, int, ReadyQueue]] = []
        homes, self.stirred = {"": None, **self.stirred}, {}
        for home in homes:
            for lane in self._by_home.get(home, ()):
                if task := lane.first():
                    awake.append((task.rank, len(awake), lane))
        return awake

    def close_empty(self) -> None:
        for lane in [lane for lane in self._lanes.values() if not lane.first()]:
            del self._lanes[lane.needs], self._by_home[lane.home][lane]

    def hopeless(self) -> list[tuple[Task, Error]]:
        """Queued tasks that have lost every node they could run on."""
        refusals = [(lane, self.refusal(needs)) for needs, lane in self._lanes.items()]
        return [(task, refusal) for lane, refusal in refusals if refusal for task in lane.tasks()]

    def last_resorts(self) -> list[Node]:
        """Quarantined nodes that are the last ones able to run some queued task."""
        nodes = self._state.nodes.values()
        if not (shunned := [node for node in nodes if node.state == QUARANTINED]):
            return []
        free = (needs for needs, lane in self._lanes.items() if lane.first() and not (lane.home or needs.ranks))
        stuck = [needs for needs in free if all(node.state != HEALTHY or needs.shortfall(node) for node in nodes)]
        return [node for node in shunned if any(not needs.shortfall(node) for needs in stuck)]

    def node_of(self, pin: str | int | None) -> Node | None:
        if isinstance(pin, int):
            worker = self._state.workers.get(pin)
            return worker.node if worker else None
        return self._state.nodes.get(pin or "")

    def refusal(self, needs: Requirements) -> Error | None:
        state = self._state
        pin = needs.node if needs.worker is None else needs.worker
        counts: dict[Node, int] = {}
        for place in needs.ranks or ([] if pin is None else [pin]):
            node = self.node_of(place)
            if node is None:
                what = f"worker {place}" if isinstance(place, int) else f"node named {place}"
                return Error("invalid", "InvalidRequest", f"there is no {what}; the nodes are {', '.join(state.nodes)}")
            if (node.draining and not node.returns) or (
                node.liveness == DEAD and state.now - node.since > state.settings.start_timeout
            ):
                why = node.draining or node.reason
                return Error("unavailable", "ClusterUnavailable", f"it must run on {node.name}: {why}", node=node.name)
            counts[node] = counts.get(node, 0) + 1
        if counts:
            short = next(filter(None, (needs.shortfall(node, times) for node, times in counts.items())), "")
        elif not state.nodes or any(not needs.shortfall(node) for node in state.nodes.values()):
            short = ""
        else:
            largest = max(state.nodes.values(), key=lambda node: _size(node, needs))
            short = needs.shortfall(largest) + ("; no node comes closer" if len(state.nodes) > 1 else "")
        return Error("invalid", "InvalidRequest", f"the {'gang' if needs.ranks else 'task'} {short}") if short else None


def _size(node: Node, needs: Requirements) -> tuple[int, int, int]:
    assert node.machine is not None
    gpus, memory = len(node.machine.gpus), node.machine.memory
    return min(len(node.workers), needs.cpus), min(gpus, needs.gpus), min(memory, needs.memory)
